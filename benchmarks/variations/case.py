"""What describes a variation, and the check of its result."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

import phobos

TYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32, "i8": torch.int8, "i32": torch.int32}
TYPES |= {"f64": torch.float64, "f8e4m3": torch.float8_e4m3fn, "i16": torch.int16}
TOLERANCE = 1e-2


class Case(NamedTuple):
    """The kernel takes `inputs`, and then whatever else it needs for its results. Those are its last parameters."""

    inputs: list
    answer: Callable  # from the inputs in f32
    peer: Callable | dict | None = None  # or several by name. By default, a copy of as many bytes as the tensors have.
    grid: Callable | None = None
    kernel: str | None = None  # by default, the case's own name
    pins: dict | None = None


def normal(*shape, dtype=torch.float16, scale=1.0):
    return (torch.randn(shape) * scale).to(dtype)


def whole(*shape):
    return torch.randint(-127, 128, shape, dtype=torch.int8)


@functools.cache
def kernels_of(file):
    return phobos.load(Path(__file__).parent / f"{file}.ph")


def arguments(kernel, case):
    """All of the kernel's, and what the last of them should hold afterwards."""
    wanted = case.answer(*(x.float() if torch.is_tensor(x) else x for x in case.inputs))
    wanted = [x.clone() for x in (wanted if isinstance(wanted, tuple) else [wanted])]
    types = [TYPES[parameter.dtype.name] for parameter in kernel.header.parameters[len(case.inputs) :]]
    fresh = zip(wanted[len(wanted) - len(types) :], types, strict=True)
    return [*case.inputs, *(torch.full(x.shape, 99, dtype=dtype) for x, dtype in fresh)], wanted


def check(args, wanted, tolerance=TOLERANCE):
    for got, want in zip(args[-len(wanted) :], wanted, strict=True):
        got, want = got.reshape(want.shape).double(), want.double()
        if not (error := float((got - want).norm() / want.norm())) <= tolerance:
            raise phobos.Error(f"a wrong result, with an error of {error:.1e}")

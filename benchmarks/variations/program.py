"""A variation as it is run: some launches, what they should give, and their peers. Every `Case` becomes one."""

import functools
import importlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from case import TOLERANCE, arguments, kernels_of

import phobos

# A family is FAMILY.py, with its kernels in FAMILY.ph, or in a folder of that name if each needs a file of its own.
HERE = Path(__file__).parent
FAMILIES = sorted(
    path.stem for path in HERE.glob("*.py") if path.with_suffix(".ph").exists() or path.with_suffix("").is_dir()
)
SMALL_SIZE, SIZE = 256, 4096


class Launch(NamedTuple):
    kernel: phobos.Kernel
    args: list
    grid: Callable | None = None
    pins: dict | None = None


class Program(NamedTuple):
    launches: list[Launch]
    results: list  # the tensors that are checked
    answer: Callable  # gives what they should hold, and is called before the launches
    peers: Callable | None  # gives {name: work}, of which the fastest counts. None is a copy of the launch's tensors.
    tolerance: float = 0.02  # of the norm of the error over the norm of the answer
    reset: Callable = lambda: None  # runs before the launches, and is timed with them


def cases_of(family):
    return {make.__name__: make for make in importlib.import_module(family).CASES}


def program_of(family, name, small):
    make = cases_of(family)[name]
    if (HERE / family).is_dir():
        return make(small)
    case = make(SMALL_SIZE if small else SIZE)
    kernel = kernels_of(family)[case.kernel or name]
    args, wanted = arguments(kernel, case)

    def peers():
        forms = case.peer if isinstance(case.peer, dict) else {"PyTorch": case.peer}
        return {form: functools.partial(peer, *case.inputs) for form, peer in forms.items()}

    launch = Launch(kernel, args, case.grid, case.pins)
    return Program([launch], args[-len(wanted) :], lambda: wanted, peers if case.peer else None, TOLERANCE)


def answer_of(program):
    wanted = program.answer()
    return [wanted] if torch.is_tensor(wanted) else list(wanted)


def specialization(launch):
    """Equal for the launches that one plan serves, such as the same step in each layer of a model."""
    return launch.kernel, *((x.shape, x.stride()) for x in launch.args if torch.is_tensor(x))


def copy_of(size, times=1):
    """A peer that reads and writes `size` bytes together, and does so `times` on different memory."""
    pairs = [torch.randint(256, (2, size // 32 * 16), dtype=torch.uint8) for _ in range(times)]
    return lambda: [target.copy_(source) for source, target in pairs]


def compiled(function, *args, **options):
    """A peer that calls `function` under `torch.compile`."""
    return functools.partial(torch.compile(function, dynamic=False), *args, **options)

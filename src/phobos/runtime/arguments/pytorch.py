"""What a launch asks of PyTorch. Its private calls are ten times as fast, and each has a public one to fall back on."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any


@functools.cache
def stream_reader() -> Callable[[int], int]:
    """A function from a GPU's ordinal to PyTorch's current stream on it."""
    torch = sys.modules["torch"]
    return getattr(torch._C, "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream)


@functools.cache
def version_bumper() -> Callable[[Sequence[Any]], object]:
    """A function that tells autograd of a write to these tensors."""
    torch = sys.modules["torch"]
    try:
        torch._C._increment_version(())
    except (AttributeError, RuntimeError, TypeError):
        return lambda tensors: [torch.autograd.graph.increment_version(tensor) for tensor in tensors]
    return torch._C._increment_version


def guard(tensors: Sequence[Any]) -> Callable[..., bool]:
    """A test that as many other tensors have the same types, shapes, strides and devices. It holds none of them."""
    try:
        make = sys.modules["torch"]._C._dynamo.guards.TensorGuards
        check = make(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
        if check(*tensors) is True:
            return check
    except (AttributeError, RuntimeError, TypeError):
        pass
    known = [_facts(tensor) for tensor in tensors]
    return lambda *others: not is_tracing() and known == [_facts(other) for other in others]


def _facts(tensor: Any) -> tuple[Any, ...] | None:
    if tensor.layout != sys.modules["torch"].strided:
        return None
    flags = tensor.is_neg(), tensor.requires_grad
    return type(tensor), tensor.dtype, tensor.shape, tensor.stride(), tensor.device, flags


def is_tracing() -> bool:
    """Whether `make_fx`, `torch.export` or `torch.jit.trace` is recording operators on this thread."""
    proxies = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return bool(sys.modules["torch"].jit.is_tracing() or (proxies and proxies.get_proxy_mode()))


def keeps_only_operators() -> bool:
    """Whether the tracer at work would lose the backward pass of an `autograd.Function`."""
    torch = sys.modules["torch"]
    return bool(torch.jit.is_tracing() or torch.compiler.is_exporting())

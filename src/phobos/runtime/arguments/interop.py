"""Turns the arrays and streams of other libraries into plain numbers, without importing those libraries."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from phobos.diagnostics import LaunchError
from phobos.dtypes import DTYPES, DType
from phobos.runtime import driver
from phobos.runtime.arguments import dlpack, pytorch
from phobos.runtime.arguments.array import DeviceArray
from phobos.runtime.arguments.tensor import Tensor, dense_strides, significant_strides

_BY_NAME = {dtype.numpy.name: dtype for dtype in DTYPES.values()}
_BY_NUMPY = {dtype.numpy: dtype for dtype in DTYPES.values()}


def is_torch(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


@functools.cache
def _torch_element(dtype: Any) -> DType | str:
    """Our type for PyTorch's, or else its name."""
    name = str(dtype).removeprefix("torch.")
    return _BY_NAME.get(name, name)


def is_traced(args: Sequence[Any]) -> bool:
    """Whether a tracer of PyTorch is recording a call with these arguments, or they are fake."""
    torch = sys.modules.get("torch")
    if torch is None:
        return False
    tensors = [value for value in args if isinstance(value, torch.Tensor)]
    for tensor in tensors:
        if type(tensor) is not torch.Tensor and torch._subclasses.fake_tensor.is_fake(tensor):
            return True
    return bool(tensors) and pytorch.is_tracing()


def needs_gradient(args: Sequence[Any]) -> bool:
    """Whether autograd would record an operator on these arguments."""
    return any(is_torch(value) and value.requires_grad for value in args) and sys.modules["torch"].is_grad_enabled()


def describe_traced(name: str, value: Any, dtypes: Sequence[DType], stream: int = 0) -> Tensor:
    """Only the type and the shape of a PyTorch tensor. It may have no memory, and its sizes may be symbols.

    With no strides, nothing asks about those sizes, which would fix them.
    """
    reader = _Reader(name, dtypes)
    reader.check_type(_torch_element(value.dtype))
    return Tensor(0, tuple(value.shape), (), reader.dtype, None)


def stream_handle(stream: Any) -> int:
    """Of a PyTorch, CuPy, Numba or cuda-python stream, of one with the CUDA stream protocol, or of a handle."""
    if type(stream) is int and 0 <= stream < 2**64:
        return stream
    for name in ("cuda_stream", "ptr"):
        if isinstance(handle := getattr(stream, name, None), int):
            return handle
    if protocol := getattr(stream, "__cuda_stream__", None):
        match protocol() if callable(protocol) else protocol:
            case (0, handle):
                return stream_handle(handle)
            case other:
                raise LaunchError(f"the `__cuda_stream__` of `stream` must give (0, handle), but gives {other!r}")
    if (torch := sys.modules.get("torch")) and isinstance(stream, torch.Stream) and stream.device.type == "cuda":
        same = torch.cuda.Stream(
            stream_id=stream.stream_id, device_index=stream.device_index, device_type=stream.device_type
        )
        return int(same.cuda_stream)
    handle = getattr(stream, "handle", stream) if "stream" in type(stream).__name__.lower() else stream  # Numba's
    if isinstance(handle, ctypes.c_void_p):
        return handle.value or 0
    is_number = type(handle) is int or isinstance(handle, np.integer)
    if (is_number or type(handle).__name__ in ("CUstream", "cudaStream_t")) and 0 <= int(handle) < 2**64:
        return int(handle)
    raise LaunchError(f"`stream` must be a CUDA stream or its handle, but is {stream!r}")


def needs_stream(value: Any) -> bool:
    """Whether `describe` asks the array's library to order its work before the launch's stream."""
    return not (isinstance(value, np.ndarray | DeviceArray) or is_torch(value)) and (
        is_jax(value) or not hasattr(type(value), "__cuda_array_interface__")
    )


def stream_priority(value: Any) -> int:
    """The launch goes on the current stream of the array for which this is least."""
    if is_torch(value):
        return 0
    return 2 if needs_stream(value) else 1


def is_jax(value: Any) -> bool:
    return type(value).__module__.startswith(("jax.", "jaxlib"))


def describe(name: str, value: Any, dtypes: Sequence[DType], stream: int = 0) -> Tensor:
    """`value` as the tensor parameter `name`, which holds one of `dtypes`."""
    reader = _Reader(name, dtypes)
    try:
        if is_torch(value):
            return reader.torch(value)
        if isinstance(value, np.ndarray):
            return reader.numpy(value)
        if isinstance(value, DeviceArray):
            reader.check_type(_BY_NUMPY[value.dtype])
            return reader.tensor(value.address, value.shape, None, value.ordinal, True, None, value)
        if not is_jax(value) and (interface := getattr(value, "__cuda_array_interface__", None)):
            return reader.cuda_array(value, interface)
        if hasattr(value, "__dlpack__"):
            return reader.dlpack(value, stream)
    except (BufferError, RuntimeError, TypeError, ValueError, KeyError) as error:
        raise LaunchError(f"cannot use `{name}` as a tensor: {error}") from error
    raise LaunchError(
        f"`{name}` must be a tensor of {reader.wanted}, but is of type {type(value).__name__}\n"
        "help: pass a NumPy array, or anything with DLPack or the CUDA array interface"
    )


class _Reader:
    def __init__(self, name: str, dtypes: Sequence[DType]) -> None:
        self.name, self.dtypes = name, dtypes

    @property
    def wanted(self) -> str:
        return " or ".join(map(str, self.dtypes))

    def check_type(self, found: object) -> None:
        if isinstance(found, np.dtype) and not found.isnative:
            raise LaunchError(
                f"`{self.name}` must hold {self.wanted}, but holds {found}, which is big-endian\n"
                f"help: convert it with `.astype('{found.name}')`"
            )
        if not isinstance(found, DType) or found not in self.dtypes:
            raise LaunchError(f"`{self.name}` must hold {self.wanted}, but holds {found}")
        self.dtype = found

    def tensor(self, address: int, shape: Sequence[int], strides: Sequence[int] | None, *rest: Any) -> Tensor:
        shape = tuple(shape)
        if address % self.dtype.bytes and 0 not in shape:
            raise LaunchError(f"`{self.name}` does not start at a multiple of its element's {self.dtype.bytes} bytes")
        strides = significant_strides(shape, dense_strides(shape) if strides is None else strides)
        return Tensor(0 if 0 in shape else address, shape, strides, self.dtype, *rest)

    def in_elements(self, shape: Sequence[int], strides_bytes: Sequence[int] | None) -> list[int] | None:
        if strides_bytes is None:
            return None
        if any(stride % self.dtype.bytes for stride in significant_strides(shape, strides_bytes)):
            raise LaunchError(f"the strides of `{self.name}`, {strides_bytes} bytes, are not whole elements")
        return [stride // self.dtype.bytes for stride in strides_bytes]

    def numpy(self, array: np.ndarray) -> Tensor:
        self.check_type(_BY_NUMPY.get(array.dtype, array.dtype))
        address, read_only = array.__array_interface__["data"]
        strides = self.in_elements(array.shape, array.strides)
        return self.tensor(address, array.shape, strides, None, not read_only, None, array)

    def torch(self, tensor: Any) -> Tensor:
        self.check_type(_torch_element(tensor.dtype))
        ordinal = tensor.get_device() if tensor.is_cuda else None
        if ordinal is None and not tensor.is_cpu:
            raise LaunchError(f"`{self.name}` is on the device `{tensor.device}`, but must be on a GPU or the host")
        if tensor.is_neg():
            raise LaunchError(f"`{self.name}` is a negated view\nhelp: pass `{self.name}.resolve_neg()`")
        if sys.modules["torch"]._C._functorch.is_functorch_wrapped_tensor(tensor):
            raise LaunchError(
                f"`{self.name}` belongs to a `torch.func` transform, such as `vmap` or `grad`, and has no memory\n"
                "help: launch the kernel from a `torch.autograd.Function` that has a rule for the transform"
            )
        address = tensor.data_ptr()
        if not address and tensor.numel():
            raise LaunchError(f"`{self.name}` has no memory: its storage was freed, or it only wraps other tensors")
        stream = None if ordinal is None else pytorch.stream_reader()(ordinal)
        found = self.tensor(address, tensor.shape, tensor.stride(), ordinal, True, stream, tensor)
        # `resize_` can shrink a storage and leave its tensors as they are.
        needed = tensor.storage_offset() * self.dtype.bytes + found.bounds[1] - address
        held = tensor.untyped_storage().nbytes()
        if held < needed and not found.empty:
            raise LaunchError(f"`{self.name}` reaches {needed} bytes into its storage, which has only {held}")
        return found

    def cuda_array(self, value: Any, interface: dict[str, Any]) -> Tensor:
        kind = getattr(value, "dtype", None)  # the interface has no name for bf16
        kind = kind if isinstance(kind, np.dtype) else np.dtype(interface["typestr"])
        self.check_type(_BY_NUMPY.get(kind, kind))
        if interface.get("mask") is not None:
            raise LaunchError(f"`{self.name}` is a masked array")
        (address, read_only), shape = interface["data"], interface["shape"]
        if hasattr(value, "__dlpack_device__"):
            ordinal = value.__dlpack_device__()[1]
        else:
            ordinal = driver.ordinal_of(address) if address else 0
        strides, stream = self.in_elements(shape, interface.get("strides")), interface.get("stream")
        return self.tensor(address, shape, strides, ordinal, not read_only, 0 if stream == 1 else stream, value)

    def dlpack(self, value: Any, stream: int) -> Tensor:
        place, ordinal = value.__dlpack_device__()
        if place not in (dlpack.CPU, dlpack.CUDA_HOST, dlpack.CUDA, dlpack.CUDA_MANAGED):
            raise LaunchError(f"`{self.name}` is neither on the host nor on an NVIDIA GPU")
        on_gpu = place in (dlpack.CUDA, dlpack.CUDA_MANAGED)
        capsule = dlpack.capsule_of(value, stream if on_gpu else None)
        found, writable = dlpack.contents(capsule)
        self.check_type(_BY_NAME.get(found.type_name, found.type_name))
        address, strides = found.data + found.byte_offset, found.strides[: found.ndim] if found.strides else None
        owner = capsule
        if is_jax(value):
            # JAX arrays are immutable, and their capsules do not say so. None can be donated while its capsule lives.
            writable, owner = False, value
        return self.tensor(
            address, found.shape[: found.ndim], strides, ordinal if on_gpu else None, writable, None, owner
        )

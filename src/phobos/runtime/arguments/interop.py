"""Turns the arrays and streams of other libraries into plain numbers, without importing those libraries."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from phobos.diagnostics import LaunchError
from phobos.dtypes import DTYPES, DType
from phobos.runtime import driver
from phobos.runtime.arguments import dlpack, pytorch
from phobos.runtime.arguments.array import DeviceArray
from phobos.runtime.arguments.tensor import Tensor, dense_strides, significant_strides

_BY_NAME = {dtype.numpy.name: dtype for dtype in DTYPES.values()}
_BY_NUMPY = {dtype.numpy: dtype for dtype in DTYPES.values()}


class Library(NamedTuple):
    """What follows from an array's type alone."""

    name: str | None  # "torch", "numpy", "ours", "cupy" or "jax"
    is_plain: bool  # it is no subclass, which might mean something else by the same attributes
    needs_stream: bool  # `describe` asks the library to order its work before the launch's stream
    priority: int  # the launch goes on the current stream of the first array for which this is least


@functools.lru_cache(maxsize=64)
def library_of(kind: Any) -> Library:
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch and issubclass(kind, torch.Tensor):
        return Library("torch", kind is torch.Tensor or kind is torch.nn.Parameter, False, 0)
    for name, base in ("numpy", np.ndarray), ("ours", DeviceArray), ("cupy", cupy and cupy.ndarray):
        if base and issubclass(kind, base):
            return Library(name, kind is base, False, 1)
    if kind.__module__.startswith(("jax.", "jaxlib")):
        return Library("jax", False, True, 2)
    if hasattr(kind, "__cuda_array_interface__"):
        return Library(None, False, False, 1)
    return Library(None, False, True, 2)


def is_torch(value: Any) -> bool:
    return library_of(value.__class__).name == "torch"


def is_jax(value: Any) -> bool:
    return library_of(value.__class__).name == "jax"


@functools.cache
def _torch_element(dtype: Any) -> DType | str:
    """Our type for PyTorch's, or else its name."""
    name = str(dtype).removeprefix("torch.")
    return _BY_NAME.get(name, name)


def is_traced(args: Sequence[Any]) -> bool:
    """Whether a tracer of PyTorch is recording a call with these arguments, or they are fake."""
    has_tensors = False
    for kind in set(map(type, args)):
        library = library_of(kind)
        if library.name == "torch":
            has_tensors = True
            is_fake = sys.modules["torch"]._subclasses.fake_tensor.is_fake
            if not library.is_plain and any(is_fake(value) for value in args if type(value) is kind):
                return True
    return has_tensors and pytorch.is_tracing()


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
    """The handle of a PyTorch, CuPy, Numba or cuda-python stream, or of one with the CUDA stream protocol."""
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


def describe(name: str, value: Any, dtypes: Sequence[DType], stream: int = 0) -> Tensor:
    """`value` as the tensor parameter `name`, which holds one of `dtypes`."""
    library = library_of(value.__class__).name
    if library == "jax" and any(kind.__name__ == "Tracer" for kind in type(value).__mro__):
        cure = "under `jax.jit`, `jax.grad` or `jax.vmap`, call `phobos.jax.op(kernel)`"
        raise LaunchError(f"JAX is tracing `{name}`, so it has no memory yet\nhelp: {cure}")
    try:
        if library == "torch":
            return _describe_torch(name, value, dtypes)
        reader = _Reader(name, dtypes)
        if library == "numpy":
            return reader.numpy(value)
        if library == "ours":
            reader.check_type(_BY_NUMPY[value.dtype])
            return reader.tensor(value.address, value.shape, None, value.ordinal, True, None, value)
        if library != "jax" and (interface := getattr(value, "__cuda_array_interface__", None)):
            return reader.cuda_array(value, interface)
        if hasattr(value, "__dlpack__"):
            return reader.dlpack(value, stream)
    except (BufferError, RuntimeError, TypeError, ValueError, KeyError) as error:
        raise LaunchError(f"cannot use `{name}` as a tensor: {error}") from error
    raise LaunchError(
        f"`{name}` must be a tensor of {reader.wanted}, but is of type {type(value).__name__}\n"
        "help: pass a NumPy array, or anything with DLPack or the CUDA array interface"
    )


def _describe_torch(name: str, tensor: Any, dtypes: Sequence[DType]) -> Tensor:
    """Every new shape comes through here, so it makes few calls."""
    dtype = _torch_element(tensor.dtype)
    if not isinstance(dtype, DType) or dtype not in dtypes:
        raise _Reader(name, dtypes).wrong_type(dtype)
    ordinal = tensor.get_device() if tensor.is_cuda else None
    if ordinal is None and not tensor.is_cpu:
        raise LaunchError(f"`{name}` is on the device `{tensor.device}`, but must be on a GPU or the host")
    if tensor.is_neg():
        raise LaunchError(f"`{name}` is a negated view\nhelp: pass `{name}.resolve_neg()`")
    if sys.modules["torch"]._C._functorch.is_functorch_wrapped_tensor(tensor):
        raise LaunchError(
            f"`{name}` belongs to a `torch.func` transform, such as `vmap` or `grad`, and has no memory\n"
            "help: launch the kernel from a `torch.autograd.Function` that has a rule for the transform"
        )
    address, shape, strides = tensor.data_ptr(), tuple(tensor.shape), tensor.stride()
    stream = None if ordinal is None else pytorch.stream_reader()(ordinal)
    if 0 in shape:
        return Tensor(0, shape, significant_strides(shape, strides), dtype, ordinal, True, stream, tensor)
    if not address:
        raise LaunchError(f"`{name}` has no memory: its storage was freed, or it only wraps other tensors")
    if address % dtype.bytes:
        raise _misaligned(name, dtype)
    if 1 in shape:
        strides = significant_strides(shape, strides)
    found = Tensor(address, shape, strides, dtype, ordinal, True, stream, tensor)
    # `resize_` can shrink a storage and leave its tensors as they are.
    needed = tensor.storage_offset() * dtype.bytes + found.bounds[1] - address
    if (held := tensor.untyped_storage().nbytes()) < needed:
        raise LaunchError(f"`{name}` reaches {needed} bytes into its storage, which has only {held}")
    return found


def _misaligned(name: str, dtype: DType) -> LaunchError:
    return LaunchError(f"`{name}` does not start at a multiple of its element's {dtype.bytes} bytes")


class _Reader:
    def __init__(self, name: str, dtypes: Sequence[DType]) -> None:
        self.name, self.dtypes = name, dtypes

    @property
    def wanted(self) -> str:
        return " or ".join(map(str, self.dtypes))

    def check_type(self, found: object) -> None:
        if not isinstance(found, DType) or found not in self.dtypes:
            raise self.wrong_type(found)
        self.dtype = found

    def wrong_type(self, found: object) -> LaunchError:
        message = f"`{self.name}` must hold {self.wanted}, but holds {found}"
        if isinstance(found, np.dtype) and not found.isnative:
            message += f", which is big-endian\nhelp: convert it with `.astype('{found.name}')`"
        return LaunchError(message)

    def tensor(self, address: int, shape: Sequence[int], strides: Sequence[int] | None, *rest: Any) -> Tensor:
        shape = tuple(shape)
        if address % self.dtype.bytes and 0 not in shape:
            raise _misaligned(self.name, self.dtype)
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

"""Reads and makes DLPack capsules."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

CPU, CUDA, CUDA_HOST, CUDA_MANAGED = 1, 2, 3, 13
_READ_ONLY, _IS_COPIED = 1, 2
_KINDS = {0: "int{}", 1: "uint{}", 2: "float{}", 4: "bfloat{}", 5: "complex{}", 6: "bool"}
_KINDS |= {10: "float8_e4m3fn", 12: "float8_e5m2", 14: "float8_e8m0fnu"}


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )

    @property
    def type_name(self) -> str:
        """As NumPy spells it."""
        name = _KINDS.get(self.code, f"DLPack type {self.code}").format(self.bits)
        return name if self.lanes == 1 else f"{name}x{self.lanes}"


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", DLTensor),
    )


_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def capsule_of(value: Any, stream: int | None) -> Any:
    """The producer makes `stream` wait for its own work on the array."""
    options = {} if stream is None else {"stream": stream or 1}  # DLPack's name for the default stream is 1
    try:
        return value.__dlpack__(max_version=(1, 0), **options)
    except TypeError:
        return value.__dlpack__(**options)


def contents(capsule: Any) -> tuple[DLTensor, bool]:
    """The tensor, and whether it may be written. The capsule stays unconsumed, so it still owns the memory."""
    name = _name_of(capsule)
    address = _pointer_of(capsule, name)
    if name == b"dltensor_versioned":
        managed = _Versioned.from_address(address)
        if managed.version[0] != 1:  # the fields after the deleter may lie anywhere
            raise BufferError(f"its library speaks DLPack {managed.version[0]}, and Phobos only DLPack 1")
        return managed.tensor, not managed.flags & (_READ_ONLY | _IS_COPIED)  # a write to a copy would be lost
    return DLTensor.from_address(address), True


def export(bits: np.ndarray, type_name: str, ordinal: int, max_version: tuple[int, int] | None) -> Any:
    """A capsule for GPU memory, given an integer array over its addresses. NumPy supplies the deleter."""
    capsule = bits.__dlpack__(max_version=max_version) if max_version else bits.__dlpack__()
    tensor, _ = contents(capsule)
    tensor.device_type, tensor.device_id = CUDA, ordinal
    tensor.code = next(code for code, kind in _KINDS.items() if kind.format(tensor.bits) == type_name)
    return capsule

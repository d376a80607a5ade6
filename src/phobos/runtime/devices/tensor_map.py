"""The 128-byte descriptors through which TMA reads and writes a tensor."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

from phobos.runtime import driver
from phobos.runtime.devices import marshal

_MAP_TYPES = {"f16": "FLOAT16", "bf16": "BFLOAT16", "f32": "FLOAT32", "f64": "FLOAT64", "i32": "INT32", "i64": "INT64"}
_MAP_BYTES = 128
# On Blackwell, drivers may set a bit that is only safe for a tensor of 128 KB or more. A smaller one then faults now
# and then. NVIDIA's cure is to clear it, and its notes on driver 595 still list the fault.
_LARGE_TENSOR_BIT, _LARGE_TENSOR_BYTES = 85, 128 << 10
_BLACKWELL = range(10, 13)  # major compute capabilities


def _is_small(slot: marshal.Map) -> bool:
    strides = slot.dtype.bytes, *slot.strides_bytes
    return sum((size - 1) * stride for size, stride in zip(slot.sizes, strides, strict=True)) < _LARGE_TENSOR_BYTES


class TensorMap:
    """Encoded once. After that only its address changes."""

    def __init__(self, slot: marshal.Map, gpu: driver.Gpu) -> None:
        api = driver.api()
        kind = _MAP_TYPES.get(slot.dtype.name, f"UINT{slot.dtype.bits}")
        swizzle = f"{slot.swizzle_bytes}B" if slot.swizzle_bytes else "NONE"
        self.position, self.address = slot.position, 256  # any aligned address, until the first launch
        # The driver wants the map aligned, which the object of cuda-bindings 12.8 is not.
        self._storage = ctypes.create_string_buffer(2 * _MAP_BYTES)
        self.location = ctypes.addressof(self._storage) + -ctypes.addressof(self._storage) % _MAP_BYTES
        rank = len(slot.sizes)
        with gpu:
            gpu.call_bare(
                "cuTensorMapEncodeTiled",
                ctypes.c_void_p(self.location),
                int(getattr(api.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{kind}")),
                rank,
                ctypes.c_void_p(self.address),
                (ctypes.c_uint64 * rank)(*slot.sizes),
                (ctypes.c_uint64 * rank)(*slot.strides_bytes or (16,)),
                (ctypes.c_uint32 * rank)(*slot.box),
                (ctypes.c_uint32 * rank)(*slot.steps),
                int(api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
                int(getattr(api.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}")),
                int(api.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B),
                int(api.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
            )
        if gpu.capability[0] in _BLACKWELL and _is_small(slot):
            ctypes.c_uint8.from_address(self.location + _LARGE_TENSOR_BIT // 8).value &= ~(1 << (_LARGE_TENSOR_BIT % 8))
        self._pointer, self._replace = ctypes.c_void_p(self.location), driver.bare("cuTensorMapReplaceAddress")

    def update(self, inputs: Sequence[Any]) -> int:
        if (address := inputs[self.position]) != self.address:
            if status := self._replace(self._pointer, ctypes.c_void_p(address)):
                return status
            self.address = address
        return 0

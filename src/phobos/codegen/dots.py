"""Hands each product to the unit that its tiling names."""

from __future__ import annotations

from phobos.codegen.emitter import Emitter, emits
from phobos.codegen.fma import multiply_by_fma
from phobos.codegen.llvm import Value
from phobos.codegen.mma import multiply_by_mma
from phobos.codegen.wgmma import multiply_by_wgmma
from phobos.ir.scheduled import decided
from phobos.ir.tile import ops

_UNITS = {"fma": multiply_by_fma, "mma": multiply_by_mma, "wgmma": multiply_by_wgmma}


@emits(ops.DotOp)
def _dot(e: Emitter, op: ops.DotOp) -> list[Value]:
    tiling = decided(op, "tiling")
    if tiling.unit != "mma":
        e.catch_up()
    return _UNITS[tiling.unit](e, op, tiling)

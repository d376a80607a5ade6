"""Hands each MMA to the atom that its tiling names."""

from __future__ import annotations

from phobos.codegen.dmma import multiply_by_dmma
from phobos.codegen.emitter import Emitter, emits
from phobos.codegen.fma import multiply_by_fma
from phobos.codegen.llvm import Value
from phobos.codegen.mma import multiply_by_mma
from phobos.codegen.wgmma import multiply_by_wgmma
from phobos.ir.gpu import ops as gpu

_ATOMS = {"fma": multiply_by_fma, "mma": multiply_by_mma, "dmma": multiply_by_dmma, "wgmma": multiply_by_wgmma}


@emits(gpu.MmaOp)
def _mma(e: Emitter, op: gpu.MmaOp) -> list[Value]:
    tiling = op.tiling.data
    if tiling.atom not in ("mma", "dmma"):  # these two issue the copies among their instructions
        e.catch_up()
    return _ATOMS[tiling.atom](e, op, tiling)

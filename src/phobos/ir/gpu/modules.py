"""A module of the gpu IR: functions that each have a `pgpu.entry`, for the one chip that it names."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.dialects.func import FuncOp

from phobos.ir.builder import integer
from phobos.target import Target, find_target

FORMAT_VERSION = 1


def gpu_module(functions: Sequence[FuncOp], target: Target) -> ModuleOp:
    return ModuleOp(list(functions), {"pgpu.version": integer(FORMAT_VERSION), "pgpu.chip": StringAttr(target.name)})


def functions_of(module: ModuleOp) -> dict[str, FuncOp]:
    return {op.sym_name.data: op for op in module.ops if isinstance(op, FuncOp)}


def target_of(module: ModuleOp) -> Target:
    chip = module.attributes["pgpu.chip"]
    assert isinstance(chip, StringAttr)
    return find_target(chip.data)

"""Removes what is computed twice, and what nothing needs."""

from __future__ import annotations

from collections import ChainMap
from typing import Any

from xdsl.dialects import arith, scf
from xdsl.ir import Block, Operation, SSAValue

from phobos.analysis.job import Job
from phobos.ir.builder import constant_of
from phobos.ir.editing import closure, controls, is_pure, rebranch, recarry, replace, terminator
from phobos.ir.gpu.ops import LocalAllocOp
from phobos.ir.tile import ops
from phobos.ir.tile.quantized import LinesOp, ScaledDotOp
from phobos.ir.tile.threads import GetRunOp
from phobos.ir.walking import blocks_of, enclosing, ops_in, root_of

_READS = ops.LoadOp | ops.GetOp | ops.GatherOp | ops.AllocOp | GetRunOp | LinesOp | ScaledDotOp


def clean_up(job: Job) -> None:
    merge_repeats(job)
    remove_dead(job)


def merge_repeats(job: Job) -> None:
    constant = job.effects.read_only_tensors()

    def visit(block: Block, seen: ChainMap[Any, Operation]) -> None:
        for op in list(block.ops):
            for inner in blocks_of(op):
                visit(inner, seen.new_child())
            is_load = isinstance(op, ops.LoadOp | ops.GetOp | GetRunOp) and root_of(op.memory) in constant
            if not (is_pure(op) or is_load):
                continue
            # repr tells 0.0 from -0.0.
            number = repr(constant_of(op.result)) if isinstance(op, arith.ConstantOp) else None
            key = op.name, tuple(op.operands), tuple(op.attributes.items()), op.result_types, number
            # Reusing a tile from outside a loop would hold its registers or its buffer all through the loop.
            scope = seen.maps[0] if isinstance(op, ops.LoadOp | LocalAllocOp) else seen
            if key in scope:
                replace(op, *scope[key].results)
            else:
                seen[key] = op

    visit(job.kernel.body, ChainMap())


def remove_dead(job: Job) -> None:
    def is_root(op: Operation) -> bool:
        structural = scf.ForOp | scf.WhileOp | scf.IfOp | scf.YieldOp | scf.ConditionOp | ops.WithinOp
        return not (is_pure(op) or isinstance(op, _READS | structural))

    # A `while` may never end, so it stays, with all that it carries.
    roots = [op for op in ops_in(job.kernel.func) if is_root(op) or isinstance(op, scf.WhileOp)]
    needed: list[SSAValue] = [value for op in roots for value in op.operands]
    kept = set(roots)
    for op in roots:
        if isinstance(op, scf.WhileOp):
            needed += [value for block in blocks_of(op) for value in terminator(block).operands]
        for outer in enclosing(op):
            if outer not in kept:
                kept.add(outer)
                needed += controls(outer)
    live = set(closure(needed))

    def erase_dead_in(block: Block) -> None:
        for op in reversed(list(block.ops)):
            if op is block.last_op:
                continue
            if op not in kept and not any(result in live for result in op.results):
                op.detach()
                op.erase(safe_erase=False)
            elif isinstance(op, scf.ForOp):
                body = op.body.block
                keep = [i for i, result in enumerate(op.results) if result in live or body.args[1 + i] in live]
                erase_dead_in(body)
                if len(keep) < len(op.results):
                    recarry(op, keep)
            else:
                for inner in blocks_of(op):
                    erase_dead_in(inner)
                if isinstance(op, scf.IfOp) and not all(result in live for result in op.results):
                    rebranch(op, [i for i, result in enumerate(op.results) if result in live])

    erase_dead_in(job.kernel.body)

"""Loops, branches and barriers. Narrow elements cross a loop's or a branch's edge packed in words."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.dialects import scf
from xdsl.ir import Block, SSAValue

from phobos.codegen import ptx
from phobos.codegen.assembly import run
from phobos.codegen.counters import has_iteration
from phobos.codegen.emitter import Emitter, emits
from phobos.codegen.llvm import Value
from phobos.codegen.words import pack, type_of, unpack, word_types
from phobos.diagnostics import DoesNotFit
from phobos.ir.gpu import marks
from phobos.ir.gpu import ops as gpu
from phobos.ir.kernel import span_of
from phobos.ir.tile import flags, ops
from phobos.ir.types import dtype_of, is_tile, layout_of
from phobos.ir.walking import blocks_of
from phobos.limits import MAX_UNROLLED


def _gather(e: Emitter, values: Sequence[SSAValue]) -> list[Value]:
    return [word for value in values for word in (pack(e[value]) if is_tile(value) else [e[value]])]


def _scatter(e: Emitter, values: Sequence[SSAValue], words: Sequence[Value]) -> None:
    supply = iter(words)
    for value in values:
        if is_tile(value):
            type, count = type_of(dtype_of(value)), layout_of(value).registers
            e.values[value] = unpack([next(supply) for _ in word_types(type, count)], type, count)
        else:
            e.values[value] = next(supply)


@emits(scf.ForOp)
def _for(e: Emitter, loop: scf.ForOp) -> None:
    counter, *carried = loop.body.block.args
    low, high, step, may_wrap = e[loop.lb], e[loop.ub], e[loop.step], not marks.NO_WRAP.of(loop)

    def iteration(at: Value, now: Sequence[Value]) -> list[Value]:
        e.values[counter] = at
        _scatter(e, carried, now)
        return _gather(e, e.emit_block(loop.body.block))

    words, copies = _gather(e, loop.iter_args), flags.UNROLL.get(loop)
    if copies and copies > 1:

        def has_all_copies(now: list[Value]) -> tuple[Value, list[Value]]:
            return has_iteration(now[0], step, high, copies - 1, not marks.UNROLLED_NO_WRAP.of(loop)), now

        def all_copies(now: list[Value]) -> list[Value]:
            at, *rest = now
            for copy in range(copies):
                before = e.f.size
                at, rest = at + step, iteration(at, rest)
                if copy == 1 and (size := (e.f.size - before) * copies) > MAX_UNROLLED:
                    message = f"unrolled, this loop has about {size:,} instructions, and the limit is {MAX_UNROLLED:,}"
                    raise DoesNotFit(span_of(loop), message, "unroll it fewer times")
            return [e.f.step_towards(at - step, step, high, may_wrap), *rest]

        low, *words = e.f.loop([low, *words], has_all_copies, all_copies)
    # LLVM unrolls a short scalar loop well. An iteration on tiles is long enough as it is.
    rolled = copies is not None or any(is_tile(result) for op in loop.walk() for result in op.results)
    _scatter(e, loop.results, e.f.count(low, high, step, words, iteration, rolled, may_wrap))


@emits(scf.WhileOp)
def _while(e: Emitter, loop: scf.WhileOp) -> None:
    before, after = blocks_of(loop)

    def test(now: list[Value]) -> tuple[Value, list[Value]]:
        _scatter(e, before.args, now)
        condition, *passed = e.emit_block(before)
        return e[condition], _gather(e, passed)

    def iteration(passed: list[Value]) -> list[Value]:
        _scatter(e, after.args, passed)
        return _gather(e, e.emit_block(after))

    _scatter(e, loop.results, e.f.loop(_gather(e, loop.operands), test, iteration))


@emits(scf.IfOp)
def _if(e: Emitter, branch: scf.IfOp) -> None:
    then, otherwise = branch.true_region.block, branch.false_region.first_block

    def side(block: Block | None) -> list[Value]:
        if block is otherwise and flags.KEEP_BRANCH.of(branch):
            run(e.f, "bar.warp.sync", -1)  # harmless, but no select can stand for it
        return _gather(e, e.emit_block(block)) if block else []

    _scatter(e, branch.results, e.f.branch(e[branch.cond], lambda: side(then), lambda: side(otherwise)))


@emits(gpu.BarrierOp)
def _barrier(e: Emitter, op: gpu.BarrierOp) -> None:
    e.barrier()


@emits(gpu.WarpBarrierOp)
def _warp_barrier(e: Emitter, op: gpu.WarpBarrierOp) -> None:
    ptx.sync_warp(e.f)


@emits(gpu.ScheduleFenceOp)
def _schedule_fence(e: Emitter, op: gpu.ScheduleFenceOp) -> None:
    ptx.fence_schedule(e.f)


@emits(gpu.ProxyFenceOp)
def _proxy_fence(e: Emitter, op: gpu.ProxyFenceOp) -> None:
    ptx.fence_async_proxy(e.f)


@emits(ops.WithinOp)
def _within(e: Emitter, op: ops.WithinOp) -> None:
    """Only the `cpu` device tests the promise."""

"""Loops, branches and barriers. Narrow elements cross a loop's or a branch's edge packed in words."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.dialects import scf
from xdsl.dialects.builtin import IntegerAttr
from xdsl.ir import Block, Operation, SSAValue

from phobos.codegen.assembly import Out, run
from phobos.codegen.counters import has_iteration
from phobos.codegen.cp_async import fill_rings
from phobos.codegen.emitter import Emitter, emits
from phobos.codegen.llvm import Value
from phobos.codegen.words import pack, type_of, unpack, word_types
from phobos.diagnostics import DoesNotFit
from phobos.ir.editing import find, in_loop
from phobos.ir.kernel import span_of
from phobos.ir.scheduled import SyncOp, decided, layout_of
from phobos.ir.tile import ops
from phobos.ir.types import dtype_of, is_tile
from phobos.ir.walking import blocks_of
from phobos.limits import MAX_UNROLLED


def _gather(e: Emitter, values: Sequence[SSAValue], kept: Sequence[bool]) -> list[Value]:
    chosen = [value for value, keep in zip(values, kept, strict=True) if keep]
    return [word for value in chosen for word in (pack(e[value]) if is_tile(value) else [e[value]])]


def _scatter(e: Emitter, values: Sequence[SSAValue], kept: Sequence[bool], words: Sequence[Value]) -> None:
    supply = iter(words)
    for value, keep in zip(values, kept, strict=True):
        if keep and is_tile(value):
            type, count = type_of(dtype_of(value)), layout_of(value).registers
            e.values[value] = unpack([next(supply) for _ in word_types(type, count)], type, count)
        elif keep:
            e.values[value] = next(supply)


def _kept(e: Emitter, *groups: Sequence[SSAValue]) -> list[bool]:
    return [any(map(e.needs, values)) for values in zip(*groups, strict=True)]


@emits(scf.ForOp)
def _for(e: Emitter, loop: scf.ForOp) -> None:
    counter, *carried = loop.body.block.args
    low, high, step = e[loop.lb], e[loop.ub], e[loop.step]
    may_wrap = not e.bounds.cannot_overstep(loop)
    if decided(loop, "skips_first"):
        low = e.f.step_towards(low, step, high, may_wrap)
    kept = _kept(e, carried, loop.results)

    def turn(at: Value, now: Sequence[Value]) -> list[Value]:
        e.values[counter] = at
        _scatter(e, carried, kept, now)
        return _gather(e, e.emit_block(loop.body.block), kept)

    fill_rings(e, loop)
    words = _gather(e, loop.iter_args, kept)
    unroll = loop.attributes.get("unroll")
    if isinstance(unroll, IntegerAttr) and (copies := unroll.value.data) > 1:

        def turns(now: list[Value]) -> list[Value]:
            at, *rest = now
            for copy in range(copies):
                before = e.f.size
                at, rest = at + step, turn(at, rest)
                if copy == 1 and (size := (e.f.size - before) * copies) > MAX_UNROLLED:
                    message = f"unrolled, this loop has about {size:,} instructions, and the limit is {MAX_UNROLLED:,}"
                    raise DoesNotFit(span_of(loop), message, "unroll it fewer times")
            return [e.f.step_towards(at - step, step, high, may_wrap), *rest]

        low, *words = e.f.loop([low, *words], lambda now: (has_iteration(e, loop, now[0], copies - 1), now), turns)
    # LLVM unrolls a short scalar loop well. A turn on tiles is long enough as it is.
    rolled = unroll is not None or any(is_tile(result) for op in loop.walk() for result in op.results)
    _scatter(e, loop.results, kept, e.f.count(low, high, step, words, turn, rolled, may_wrap))
    _renew_thread(e, loop)


def _renew_thread(e: Emitter, op: Operation) -> None:
    """After a loop, takes a thread's number that LLVM cannot see through.

    Or it would work out the epilogue's addresses once for all of this CTA's tiles, and hold them through the loop.
    """
    if e.job.order.persistent and e.only is None and not in_loop(op) and find(op, scf.ForOp):
        e.thread = run(e.f, "mov.u32", Out("i32"), "%tid.x")[0] % 2 ** (e.job.kernel.threads - 1).bit_length()


@emits(scf.WhileOp)
def _while(e: Emitter, loop: scf.WhileOp) -> None:
    before, after = blocks_of(loop)
    entering, passing = _kept(e, before.args), _kept(e, after.args, loop.results)

    def test(now: list[Value]) -> tuple[Value, list[Value]]:
        _scatter(e, before.args, entering, now)
        condition, *passed = e.emit_block(before)
        return e[condition], _gather(e, passed, passing)

    def turn(passed: list[Value]) -> list[Value]:
        _scatter(e, after.args, passing, passed)
        return _gather(e, e.emit_block(after), entering)

    _scatter(e, loop.results, passing, e.f.loop(_gather(e, loop.operands, entering), test, turn))


@emits(scf.IfOp)
def _if(e: Emitter, branch: scf.IfOp) -> None:
    kept = _kept(e, branch.results)
    then, otherwise = branch.true_region.block, branch.false_region.first_block

    def side(block: Block | None) -> list[Value]:
        if block is otherwise and decided(branch, "stays_a_branch") and e.only is None:
            run(e.f, "bar.warp.sync", -1)  # harmless, but no select can stand for it
        return _gather(e, e.emit_block(block), kept) if block else []

    _scatter(e, branch.results, kept, e.f.branch(e[branch.cond], lambda: side(then), lambda: side(otherwise)))
    _renew_thread(e, branch)


@emits(SyncOp)
def _sync(e: Emitter, op: SyncOp) -> None:
    e.barrier()


@emits(ops.WithinOp)
def _within(e: Emitter, op: ops.WithinOp) -> None:
    """Only the `cpu` device tests the promise."""

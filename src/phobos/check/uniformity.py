"""Infers which scalars differ among threads, refuses what needs them not to, and marks the per-thread ops.

Ensures: an access, a `print` or an `assert` that is not the same in all threads has `per_thread`, and a branch or
a loop whose control is not has `varying`.
"""

from __future__ import annotations

from xdsl.dialects import scf
from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import Block, Operation, SSAValue

from phobos.check.collectives import FOLD_BUFFER
from phobos.check.context import Context, site_of
from phobos.check.dataflow import Mark, Marks, controls
from phobos.diagnostics import MAX_ERRORS, CompileError, Span
from phobos.ir.tile import flags, ops, quantized, threads
from phobos.ir.types import is_tile
from phobos.ir.walking import Structured, access_of, blocks_of

UNIFORM, WARP_UNIFORM, VARYING = range(3)

_FIELDS = {"warp": WARP_UNIFORM, "lane": VARYING, "thread": VARYING}
_SCALAR_EFFECTS = (ops.GetOp, ops.SetOp, threads.GetRunOp, threads.SetRunOp, threads.PrintOp, threads.AssertOp)
_WARP_WIDE = (threads.ShuffleOp, threads.VoteOp, threads.WarpFoldOp)
_HOW = {WARP_UNIFORM: "differs among warps", VARYING: "differs among threads"}


def infer(cx: Context) -> Marks:
    def rule(op: Operation, value: SSAValue, mark: Mark, marks: Marks) -> Mark:
        if is_tile(value):
            return Mark()
        if isinstance(op, ops.ContextOp):
            return Mark(_FIELDS.get(op.field.data, UNIFORM), op)
        if isinstance(op, threads.AtomicOp):
            return Mark(VARYING if _acts_in_each_thread(op, marks) else UNIFORM, op)
        is_broadcast = False
        if isinstance(op, threads.ShuffleOp):
            is_from_one = op.mode.data == "from" and op.width.value.data == 32 and marks[op.lane].level < VARYING
            is_broadcast = is_from_one or marks[op.value].level < VARYING
        if is_broadcast or isinstance(op, threads.VoteOp | threads.WarpFoldOp) or value in cx.same_in_warp:
            return Mark(min(mark.level, WARP_UNIFORM), mark.origin)
        return mark

    return Marks(cx.body, rule)


def _acts_in_each_thread(op: threads.AtomicOp, marks: Marks) -> bool:
    """Whether each thread runs the atomic for itself, and not one thread for the CTA.

    `load_acquire` and `store_release` do so where threads differ in the position, or in whether they get there.
    """
    if op.kind.data in ("load", "store"):
        return bool(marks.highest(op.offsets).level or marks.control(op)[0].level)
    return flags.PER_THREAD.of(op)


def enforce(cx: Context, marks: Marks) -> None:
    """It reports one op under each branch or loop, and one for each origin of a varying operand."""
    errors: dict[Operation | None, CompileError] = {}
    for op in cx.body.walk():
        if isinstance(op, threads.AtomicOp) and _acts_in_each_thread(op, marks):
            op.attributes["per_thread"] = UnitAttr()
            op.attributes.pop("barrier", None)
        control, outer = marks.control(op)
        operands = marks.highest(op.operands)
        if what := _needs_all_threads(cx, op):
            if outer and control.level:
                errors.setdefault(outer, _control_error(op, f"{what} needs all threads of the CTA", control, outer))
            elif operands.level and not isinstance(op, Structured):
                errors.setdefault(operands.origin, _operand_error(op, what, operands))
        elif isinstance(op, _WARP_WIDE) and outer and control.level == VARYING:
            errors.setdefault(outer, _control_error(op, f"{_text(op)} needs all lanes of the warp", control, outer))
        if isinstance(op, _SCALAR_EFFECTS) and (control.level or operands.level):
            op.attributes["per_thread"] = UnitAttr()
    if errors:
        first, *others = {error.diagnostic.span: error for error in errors.values()}.values()
        raise first.with_others(error.diagnostic for error in others[: MAX_ERRORS - 1])
    for op in cx.body.walk():
        if isinstance(op, Structured) and (control := marks.highest(controls(op))).level:
            if any(map(is_tile, op.results)):
                raise _control_error(op, "assigning a tile needs all threads of the CTA", control, op)
            op.attributes["varying"] = UnitAttr()


def _text(op: Operation) -> str:
    return f"`{site_of(op).span.text}`"


def _needs_all_threads(cx: Context, op: Operation) -> str | None:
    """What a message calls the op, if all threads of the CTA must run it. Else None."""
    if isinstance(op, threads.BarrierOp | threads.GridBarrierOp):
        return f"the barrier {_text(op)}" if "barrier" in _text(op) else _text(op)
    if isinstance(op, threads.AtomicOp):
        return None if flags.PER_THREAD.of(op) else "a CTA-wide atomic"
    if isinstance(op, Structured | scf.YieldOp | scf.ConditionOp):
        return None
    if isinstance(op, ops.AllocOp) and cx.memory_names[op.result] == FOLD_BUFFER:
        return None  # the fold's barrier is reported instead
    return "a tile operation" if isinstance(op, ops.AllocOp) or any(map(is_tile, (*op.operands, *op.results))) else None


def _origin(mark: Mark) -> tuple[str, tuple[Span, str]]:
    assert mark.origin
    source = f"`ctx.{mark.origin.field.data}`" if isinstance(mark.origin, ops.ContextOp) else _text(mark.origin)
    span = site_of(mark.origin).span
    return f"{source} on line {span.line}", (span, "the varying value comes from here")


def _control_error(op: Operation, needs: str, control: Mark, outer: Operation) -> CompileError:
    site, (source, note) = site_of(op), _origin(control)
    message = f"{needs}, but it is under control that is not uniform: it {_HOW[control.level]}, because of {source}"
    notes = (site_of(outer).span, "this decides which threads get there"), note
    help = "move it out of the branch or loop; after a `break`, `continue` or `return`, only some threads go on"
    return CompileError(site.span, site.prefix + message, help, (*site.notes, *notes))


def _operand_error(op: Operation, what: str, operand: Mark) -> CompileError:
    site, (source, note) = site_of(op), _origin(operand)
    role = "the slice's offsets" if isinstance(op, ops.SliceOp) else "its scalar operands"
    message = f"{what} needs {role} to be uniform, but one {_HOW[operand.level]}, because of {source}"
    help = "in a tile, `iota(axis)` is each element's position"
    if isinstance(op, threads.AtomicOp) or flags.ATOMIC.of(op):
        help = "`fetch_add` and `fetch_max` act in each thread"
    elif isinstance(op, ops.SliceOp):
        help = "a thread's own slice is a run, which goes to `sum`, `elem`, `word` or `store`"
    return CompileError(site.span, site.prefix + message, help, (*site.notes, note))


Unordered = dict[SSAValue, Operation]  # for each memory, a per-thread store to it that no barrier has followed


def check_barriers(cx: Context) -> None:
    _follow(cx, cx.body, {}, {})


def _follow(cx: Context, block: Block, stores: Unordered, settled: dict[Operation, Unordered]) -> Unordered:
    for op in block.ops:
        access = access_of(op)
        if flags.BARRIER.of(op):
            stores = {}
        elif isinstance(op, ops.AllocOp):
            stores = {memory: store for memory, store in stores.items() if memory is not op.result}
        elif access and isinstance(op, ops.SetOp | threads.SetRunOp) and flags.PER_THREAD.of(op):
            stores = {**stores, access.root: op}
        elif access and isinstance(op, ops.LoadOp | ops.GatherOp | quantized.LinesOp) and access.root in stores:
            site, store = site_of(op), site_of(stores[access.root]).span
            name = cx.memory_names[access.root]
            message = f"this tile operation reads `{name}` after the per-thread store on line {store.line}"
            notes = (*site.notes, (store, "each thread stores here"))
            raise CompileError(site.span, f"{site.prefix}{message}, with no `barrier()` between", "add one", notes)
        elif isinstance(op, scf.IfOp):
            then, otherwise = (_follow(cx, inner, stores, settled) for inner in blocks_of(op))
            stores = then | otherwise
        elif op.regions:
            stores = _follow_loop(cx, op, stores, settled)
    return stores


def _follow_loop(cx: Context, loop: Operation, stores: Unordered, settled: dict[Operation, Unordered]) -> Unordered:
    """It resumes from what earlier visits `settled` on. Or each loop of a nest would double the work."""
    stores = settled.get(loop, {}) | stores
    while True:
        after = stores
        for block in blocks_of(loop):
            after = _follow(cx, block, after, settled)
        if after.keys() <= stores.keys():
            settled[loop] = stores
            return stores
        stores = stores | after

"""Barriers and atomics."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from xdsl.dialects.builtin import StringAttr, UnitAttr
from xdsl.ir import Attribute, SSAValue

from phobos.check import places, tiles, views
from phobos.check.arithmetic import as_read, assignable, calculate
from phobos.check.calls import Call
from phobos.check.context import Context
from phobos.check.values import Constant, Value, Variable, View, describe, shape_text
from phobos.dtypes import F32, I32, I64, DType
from phobos.ir.builder import Builder
from phobos.ir.tile import threads
from phobos.ir.types import value_type
from phobos.syntax import tree

BARRIER_WORDS = "grid barrier"  # the name of the launcher's workspace, which no program can spell


def _marks(*names: str) -> dict[str, Attribute]:
    return dict.fromkeys(names, UnitAttr())


def barrier(cx: Context) -> None:
    cx.builder.make(threads.BarrierOp, **_marks("barrier"))


def _memory(call: Call, dtypes: Sequence[DType], buffers: bool = False) -> View:
    cx, entity = call.cx, call.entities[0]
    if buffers and isinstance(entity, Variable) and entity.shape:
        entity = places.in_memory(cx, entity, call.text(0))
    if views.has_no_axes(entity):
        entity = replace(entity, is_element=False)
    if not isinstance(entity, View) or entity.is_element or not (buffers or views.is_tensor(entity)):
        raise cx.error(f"{call} takes a tensor, but {call.text(0)} is {describe(entity)}")
    if entity.dtype not in dtypes:
        *others, last = (f"`{dtype}`" for dtype in dtypes)
        wanted = f"{', '.join(others)} or {last}" if others else last
        raise cx.error(f"{call} takes a tensor of {wanted}, but {call.text(0)} holds `{entity.dtype}`")
    views.check_writable(cx, entity)
    return entity


def _unravel(call: Call, view: View, position: Value) -> list[SSAValue]:
    """The offsets of the element that is `position` in row-major order."""
    cx, points = call.cx, []
    for size in view.shape[:0:-1]:
        points.append(cx.integer(0) if size == 1 else calculate(cx, "rem", position, size))
        position = calculate(cx, "div", position, size)
    cuts = [views.Cut(call.node.span, point, is_point=True) for point in (position, *points[::-1])]
    return views.offsets_of(cx, views.slice_view(cx, view, cuts))


def _atomic(call: Call, kind: str, view: View, marks: Sequence[str]) -> Value | None:
    cx = call.cx
    if view.dtype == I64:
        cx.needs_wide_index()
    offsets = _unravel(call, view, call.integer(1, "the position"))
    values = [cx.ssa(assignable(cx, call.scalar(position), view.dtype)) for position in range(2, len(call))]
    gives = kind != "store" and not (kind in ("add", "max", "min") and call.is_statement)
    if kind != "load":
        marks = [*marks, "atomic"]
    op = threads.AtomicOp.build(
        operands=[view.memory, offsets, values],
        result_types=[[value_type(view.dtype)] if gives else []],
        attributes={"kind": StringAttr(kind), **_marks(*marks)},
    )
    cx.builder.insert(op)
    return as_read(cx, cx.scalar(op.old[0])) if gives else None


def update(kind: str, call: Call) -> Value | None:
    """`atomic_add`, `atomic_max` and `atomic_min`."""
    cx, target = call.cx, call.entities[0]
    if len(call) == 3:
        view = _memory(call, (I32, I64, F32))
        # A counter may tell other CTAs that data is ready. A float that nobody reads back is only a result.
        is_result = view.dtype == F32 and call.is_statement
        return _atomic(call, kind, view, () if is_result else ("barrier", "synchronizes"))
    if not isinstance(target, View) or not views.is_tensor(target):
        help = f"the forms are `atomic_{kind}(T[slice], tile)` and `atomic_{kind}(t, position, value)`"
        verb = "adds to" if kind == "add" else "changes"
        raise cx.error(f"{call} {verb} a slice of a tensor, but {call.text(0)} is {describe(target)}", help)
    if not target.dtype.is_float and target.dtype not in (I32, I64):
        raise cx.error(f"{call} takes a float type, `i32` or `i64`, but {call.text(0)} holds `{target.dtype}`")
    if target.dtype.is_float and target.dtype.bits == 8:
        raise cx.error(f"{call.text(0)} holds `{target.dtype}`, which is only for storage", "add into an `f32` tensor")
    tiles.store(cx, target, call[1], call.text(0), atomic=kind)
    return None


def ordered(kind: str, call: Call) -> Value | None:
    """`atomic_cas`, `load_acquire` and `store_release`. `uniformity` finds where the last two act in each thread."""
    if kind != "cas":
        call.cx.needs_wide_index()
    return _atomic(call, kind, _memory(call, (I32, I64)), ("barrier", "synchronizes", *_scope(call)))


def _scope(call: Call) -> list[str]:
    """The mark for `<scope gpu>`, which Python writes as `scope="gpu"`."""
    words = []
    for option in call.node.options:
        given = option.value
        words.append(
            given.name if isinstance(given, tree.Name) else given.value if isinstance(given, tree.String) else ""
        )
        if words[-1] not in ("gpu", "sys"):
            raise call.cx.error("the scope is `gpu`, or `sys` for the whole system", span=given.span)
    return ["gpu_scope"] if "gpu" in words else []


def fetch(kind: str, call: Call) -> Value | None:
    return _atomic(call, kind, _memory(call, (I32, I64, F32), buffers=True), ("per_thread",))


def meet(builder: Builder, memory: SSAValue, arrivals: Sequence[SSAValue], rounds: Sequence[SSAValue]) -> None:
    marks = _marks("atomic", "barrier", "synchronizes")
    builder.insert(threads.GridBarrierOp.build(operands=[memory, arrivals, rounds], attributes=marks))


def meet_on_launchers_words(cx: Context) -> None:
    if cx.barrier_words is None:
        with cx.at_start():
            cx.barrier_words = views.workspace(cx, BARRIER_WORDS, I32, (2, 1), [2, 1]).memory
    meet(cx.builder, cx.barrier_words, [cx.ssa(0), cx.ssa(0)], [cx.ssa(1), cx.ssa(0)])


def grid_barrier(call: Call) -> None:
    cx = call.cx
    if not len(call):
        if not cx.header.persistent:
            help = "add `@persistent`, or pass a tensor of two `i32` zeros"
            raise cx.error("`grid_barrier()` without an argument needs a `@persistent` kernel", help)
        return meet_on_launchers_words(cx)
    view = _memory(call, (I32,))
    if all(size == 1 for size in view.shape):
        raise cx.error(f"`grid_barrier` needs two words, but {call.text(0)} is {shape_text(view.shape)}")
    arrivals, rounds = (_unravel(call, view, Constant(cx.index, cx.index, word)) for word in (0, 1))
    return meet(cx.builder, view.memory, arrivals, rounds)

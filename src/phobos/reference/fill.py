"""Warns when out-of-bounds fill, the zeros that a masked load reads past a tensor's edge, changes a result.

Each element of a tile may carry a mark. A load marks its fill, and what is computed from fill is
fill too. When fill wins a `max` or a `min`, or is no longer 0 as it enters a sum or a dot,
the result is marked as spoiled. Only storing a spoiled element draws the warning, since the rows that
pad a tile are often spoiled and then masked away.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from xdsl.ir import Operation

from phobos.diagnostics import Diagnostic
from phobos.dtypes import F32
from phobos.ir.kernel import span_of
from phobos.ir.tile import ops, shapes
from phobos.ir.tile.folds import CombiningOp, FoldOp
from phobos.ir.tile.sorting import SortOp, TakeOp
from phobos.ir.types import is_tile, memory_of, padded_shape, shape_of
from phobos.reference import folds
from phobos.reference.cta import Action, Cta
from phobos.reference.memory import Memory, inside
from phobos.reference.numbers import Array
from phobos.reference.sorting import sorted_positions, taken

# A mark is 0, or a load's number, or from here on a number of a spoiling. Of several, the largest counts.
SPOILED = 1 << 20
# For each kind of fold: what fill does to it, and the value that would do nothing.
_DEEDS = {
    "sum": ("is no longer 0 when it enters this sum", "0.0"),
    "prod": ("enters this product", "1.0"),
    "max": ("wins this maximum", "-inf"),
    "min": ("wins this minimum", "inf"),
}


class Marked(np.ndarray):
    marks: Array = None  # as it stays in what NumPy computes from a marked array


@dataclass
class Watch:
    """What one launch has learned of its fill: the loads that read some, and the results that it spoiled."""

    loads: dict[tuple[Operation, str], int] = field(default_factory=dict)
    spoilings: dict[Diagnostic, int] = field(default_factory=dict)
    stored: set[int] = field(default_factory=set)

    @property
    def warnings(self) -> list[Diagnostic]:
        return [diagnostic for diagnostic, mark in self.spoilings.items() if mark in self.stored]

    def spoil(self, op: Operation, fills: Array, deed: str, neutral: str) -> int:
        """The mark for results that the largest of `fills` has spoiled."""
        if not (fill := int(np.max(fills))):
            return 0
        (load, name), spans = list(self.loads)[fill - 1], []
        if (span := span_of(load)) and span != span_of(op):
            spans.append((span, "this slice reaches past the edge, and reads 0 there"))
        cure = f"mask it first, as in `where(at + iota(-1) < N, x, {neutral})`"
        diagnostic = Diagnostic("warning", span_of(op), f"the out-of-bounds fill of {name} {deed}", cure, tuple(spans))
        return self.spoilings.setdefault(diagnostic, SPOILED + len(self.spoilings))


def _marks(value: Array) -> Array:
    """The value's marks, which broadcast to it. Most are alike along an axis, and then have size 1 on it."""
    marks = value.marks if type(value) is Marked else None
    return np.zeros((1,) * np.ndim(value), np.int32) if marks is None else marks


def _all_marks(value: Array) -> Array:
    return np.broadcast_to(_marks(value), np.shape(value))


def _fills(marks: Array) -> Array:
    return np.where(marks < SPOILED, marks, 0)


def _spoils(marks: Array) -> Array:
    return np.where(marks < SPOILED, 0, marks)


def _all_fill(marks: Array, axis: int) -> Array:
    """The mark of each line that is fill throughout, and so only pads the tile."""
    return _fills(marks).min(axis, keepdims=True)


def _marked(result: Array, marks: Array) -> Array:
    if not np.any(marks):
        return result
    found = np.asarray(result).view(Marked)
    marks = np.asarray(marks, np.int32).reshape((1,) * (found.ndim - np.ndim(marks)) + np.shape(marks))
    for axis, size in enumerate(marks.shape):
        if size > 1 and (marks == (first := marks.take([0], axis))).all():
            marks = first
    found.marks = marks
    return found


def _elementwise(op: ops.ElementwiseOp, watch: Watch, result: Array, args: list[Array], marks: list[Array]) -> Array:
    fn = op.fn.data
    if fn == "select":
        return np.maximum(marks[0], np.where(args[0], marks[1], marks[2]))
    kept = list(marks)
    for own, other in ((0, 1), (1, 0)) if len(args) == 2 else ():
        if not (marks[own] > marks[other]).any():
            continue
        is_real, is_whole = marks[other] == 0, shape_of(op.args[other]) == result.shape
        if fn in ("min", "max", "minimum", "maximum") and is_whole:
            kept[own] = np.where(is_real & (args[other] == result), 0, marks[own])
        elif fn in ("add", "sub") and is_whole:  # fill adds nothing to a running sum
            kept[own] = np.where(is_real & (args[own] == 0) & (args[other] != 0), 0, marks[own])
        elif fn in ("mul", "and") and (is_zero := (marks[other] < SPOILED) & (args[other] == 0)).any():
            kept[own] = np.where(is_zero & (result == 0), marks[other], marks[own])
    return functools.reduce(np.maximum, kept)


def _reduce(op: ops.ReduceOp, watch: Watch, result: Array, args: list[Array], all_marks: list[Array]) -> Array:
    (source,), (marks,), kind, axis = args, all_marks, op.kind.data, op.axis.value.data
    padding = _all_fill(marks, axis)
    deed, neutral = _DEEDS.get(kind, _DEEDS["max"])
    if kind in ("sum", "prod"):
        counting = np.where(source != ops.neutral_of(kind, F32), marks, 0)
    else:
        result = result.reshape((1,) * (source.ndim - result.ndim) + result.shape)
        best = np.take_along_axis(source, result, axis) if kind == "argmax" else result
        wins = np.indices(source.shape)[axis] == result if kind == "argmax" else source == best
        counting = np.where(wins & ~(wins & (marks == 0)).any(axis, keepdims=True), marks, 0)
    culprits = np.where(padding, 0, _fills(counting).max(axis, keepdims=True))
    spoiled = np.where(culprits, watch.spoil(op, culprits, deed, neutral), 0)
    earlier = _spoils(counting).max(axis, keepdims=True)
    marks = np.where(earlier, earlier, np.maximum(spoiled, padding))
    return marks.reshape(marks.shape[-len(shape_of(op.result)) :])


def _combining(op: CombiningOp, action: Action) -> Action:
    """Fill spoils a result if that would be another without it. Each result answers for the fill of its own tile."""
    count, axis = len(op.outs), op.axis.value.data
    deed, neutral = _DEEDS.get(op.kind or "", ("changes this result", "neutral"))

    def so_far(function: np.ufunc, marks: Array) -> Array:
        if isinstance(op, FoldOp):
            return function.reduce(marks, axis, keepdims=True).reshape(op.result_shape())
        flipped = (axis,) if op.is_reverse else ()
        return np.flip(function.accumulate(np.flip(marks, flipped), axis), flipped)

    def run(cta: Cta, *operands: Array) -> Array:
        if Marked not in map(type, operands):
            return action(cta, *operands)
        args = [np.asarray(operand) for operand in operands]
        results, combine = action(cta, *args), folds.combining(op, cta, args[count:])
        all_marks = [_all_marks(operand) for operand in operands[:count]]
        earlier = so_far(np.maximum, _spoils(functools.reduce(np.maximum, all_marks)))
        if isinstance(op, FoldOp):
            paddings = [so_far(np.minimum, _fills(marks)) for marks in all_marks]
        else:
            paddings = list(map(_fills, all_marks))
        padding = functools.reduce(np.maximum, paddings)
        for index, fills in enumerate(map(_fills, all_marks)):
            spoiled: Array = 0
            if fills.any():
                whole = folds.along(op, combine, args[:count])[index]
                skipped = folds.along(op, _skipping(combine), [*args[:count], fills == 0])[index]
                differs = (whole != skipped) & ((whole == whole) | (skipped == skipped))
                culprits = np.where(differs & (padding == 0), so_far(np.maximum, fills), 0)
                spoiled = np.where(culprits, cta.launch.watch.spoil(op, culprits, deed, neutral), 0)
            results[index] = _marked(results[index], np.where(earlier, earlier, np.maximum(spoiled, paddings[index])))
        return results

    return run


def _skipping(combine: folds.Combine) -> folds.Combine:
    """The combiner on values that end with whether they count."""

    def skipping(left: Sequence[Array], right: Sequence[Array]) -> list[Array]:
        rows = zip(combine(left[:-1], right[:-1]), left, right, strict=False)
        return [*(np.where(left[-1], np.where(right[-1], both, a), b) for both, a, b in rows), left[-1] | right[-1]]

    return skipping


def _terms(own: Array, marks: Array, other: Array) -> Array:
    """The marks of a left operand's elements that add something to a row that is not just padding."""
    marks = np.where(_all_fill(marks, 1), 0, marks)
    if not marks.any() or not (marks := np.where(own != 0, marks, 0)).any():
        return np.zeros((1, 1), np.int32)
    # Where both operands are masked, the other factor is 0 throughout.
    return np.where((other != 0).any(axis=1) | ~np.isfinite(own.astype(np.float32)), marks, 0)


def _dot(op: ops.DotOp, watch: Watch, result: Array, args: list[Array], marks: list[Array]) -> Array:
    if result.ndim > 2:
        found = np.zeros(result.shape, np.int32)
        arrays = [np.broadcast_to(array, result.shape[:-2] + array.shape[-2:]) for array in (*args, *marks)]
        for at in np.ndindex(*result.shape[:-2]):
            matrices = [array[at] for array in arrays]
            found[at] = _dot(op, watch, result[at], matrices[:3], matrices[3:])
        return found
    left, right = _terms(args[0], marks[0], args[1]), _terms(args[1].T, marks[1].T, args[0].T).T
    padding = np.maximum(_all_fill(marks[0], 1), _all_fill(marks[1], 0))
    if not (left.any() or right.any() or marks[2].any() or args[2].any()):
        return padding

    def reaching(kind: Callable[[Array], Array]) -> Array:
        return np.maximum(kind(left).max(axis=1, keepdims=True), kind(right).max(axis=0, keepdims=True))

    culprits = np.where(padding, 0, reaching(_fills))
    spoiled = np.where(culprits, watch.spoil(op, culprits, "is no longer 0 when it enters this dot", "0.0"), 0)
    earlier = np.maximum(reaching(_spoils), _spoils(marks[2]))
    if padding.any() and args[2].any():
        padding = np.where((marks[2] > 0) | (args[2] == 0), padding, 0)
    return np.where(earlier, earlier, np.maximum(spoiled, padding))


def _concat(op: shapes.ConcatOp, watch: Watch, result: Array, args: list[Array], marks: list[Array]) -> Array:
    sizes = [padded_shape(part, result.ndim) for part in op.parts]
    return np.concatenate(list(map(np.broadcast_to, marks, sizes)), op.axis.value.data)


def _take(op: TakeOp, watch: Watch, result: Array, args: list[Array], marks: list[Array]) -> Array:
    return np.maximum(taken(op, np.broadcast_to(marks[0], args[0].shape), args[1]), marks[1])


def _reshape(op: ops.ReshapeOp, watch: Watch, result: Array, args: list[Array], marks: list[Array]) -> Array:
    return np.broadcast_to(marks[0], args[0].shape).reshape(result.shape)


_RULES: dict[type[Operation], Callable[..., Array]] = {
    ops.ElementwiseOp: _elementwise,
    ops.ReduceOp: _reduce,
    ops.DotOp: _dot,
    ops.TransposeOp: lambda op, watch, result, args, marks: marks[0].transpose(op.order),
    shapes.FlipOp: lambda op, watch, result, args, marks: np.flip(marks[0], op.axis.value.data),
    shapes.ConcatOp: _concat,
    TakeOp: _take,
    ops.ReshapeOp: _reshape,
}


def _computing(op: Operation, action: Action) -> Action:
    def run(cta: Cta, *operands: Array) -> Array:
        if Marked not in map(type, operands):
            return action(cta, *operands)
        args = [operand.view(np.ndarray) if type(operand) is Marked else operand for operand in operands]
        result = np.asarray(action(cta, *args))
        return _marked(result, _RULES[type(op)](op, cta.launch.watch, result, args, list(map(_marks, operands))))

    return run


def _sorting(op: SortOp, action: Action) -> Action:
    """Fill that comes before a real element spoils the line from there on."""
    axis = op.axis.value.data

    def run(cta: Cta, source: Array) -> list[Array]:
        if type(source) is not Marked:
            return action(cta, source)
        marks = np.take_along_axis(_all_marks(source), sorted_positions(op, np.asarray(source)), axis)
        real_follows = np.flip(np.logical_or.accumulate(np.flip(_fills(marks) == 0, axis), axis), axis)
        culprits = np.maximum.accumulate(np.where(real_follows, _fills(marks), 0), axis)
        neutral = "inf" if op.order.data == "ascending" else "-inf"
        spoiled = np.where(culprits, cta.launch.watch.spoil(op, culprits, "is sorted among real elements", neutral), 0)
        marks = np.maximum(marks, spoiled).take(range(op.kept), axis)
        return [_marked(result, marks.reshape(result.shape)) for result in action(cta, source)]

    return run


def _shadow(cta: Cta, memory: Memory, create: bool = False) -> Memory | None:
    """The same view, of the marks of a buffer's elements."""
    buffers = cta.buffer_marks
    if create and id(memory.array) not in buffers:
        buffers[id(memory.array)] = memory.array, np.zeros(memory.array.shape, np.int32)
    return replace(memory, array=buffers[id(memory.array)][1]) if id(memory.array) in buffers else None


def _loading(op: ops.LoadOp, action: Action) -> Action:
    is_tensor, lengths = memory_of(op.memory).space == "global", op.lengths

    def run(cta: Cta, memory: Memory, *offsets: Array) -> Array:
        result = action(cta, memory, *offsets)
        marks: Array = 0
        if not is_tensor and (shadow := _shadow(cta, memory)):
            marks = action(cta, shadow, *offsets)
        if (is_real := inside(op, lengths, memory, offsets)) is not None:
            loads = cta.launch.watch.loads
            marks = np.where(is_real, marks, loads.setdefault((op, memory.name), len(loads) + 1))
        return _marked(result, marks)

    return run


def _storing(op: ops.StoreOp, action: Action) -> Action:
    is_tensor, lengths = memory_of(op.memory).space == "global", op.lengths

    def run(cta: Cta, memory: Memory, *operands: Array) -> None:
        *offsets, value = operands
        action(cta, memory, *offsets, np.asarray(value))
        if is_tensor and _marks(value).max() >= SPOILED:
            marks, is_real = _all_marks(value), inside(op, lengths, memory, offsets)
            cta.launch.watch.stored.update(np.unique(marks if is_real is None else marks * is_real).tolist())
        elif not (is_tensor or op.atomic) and (shadow := _shadow(cta, memory, create=type(value) is Marked)):
            action(cta, shadow, *offsets, _all_marks(value))

    return run


def _getting(op: ops.GetOp | ops.SetOp, action: Action) -> Action:
    """Scalars carry no marks, so reading a spoiled element counts as storing it."""

    def run(cta: Cta, memory: Memory, *operands: Array) -> Array:
        result, shadow = action(cta, memory, *operands), _shadow(cta, memory)
        if shadow and op.results:
            cta.launch.watch.stored.update(np.unique(action(cta, shadow, *operands)).tolist())
        elif shadow:
            action(cta, shadow, *operands[:-1], np.int32(0))
        return result

    return run


def watched(op: Any, action: Action) -> Action:
    """The op's action, made to carry the marks along."""
    if type(op) in _RULES and is_tile(op.result):
        return _computing(op, action)
    if isinstance(op, SortOp):
        return _sorting(op, action)
    if isinstance(op, CombiningOp):
        return _combining(op, action)
    if isinstance(op, ops.LoadOp):
        return _loading(op, action)
    if isinstance(op, ops.StoreOp):
        return _storing(op, action)
    if isinstance(op, ops.GetOp | ops.SetOp) and memory_of(op.memory).space == "shared":
        return _getting(op, action)
    return action

"""`tile.sort` and `tile.take`."""

from __future__ import annotations

import numpy as np

from phobos.ir.tile.sorting import SortOp, TakeOp
from phobos.ir.types import dtype_of, shape_of
from phobos.reference.cta import Action, Cta, action
from phobos.reference.numbers import Array


def sorted_positions(op: SortOp, source: Array) -> Array:
    """The positions that sort each whole line, however few of them the op keeps."""
    order, axis = op.order.data, op.axis.value.data
    if not dtype_of(op.source).is_float:
        return np.argsort(source if order == "ascending" else ~source, axis, kind="stable")
    numbers = source.astype(np.float64)
    is_nan = np.isnan(numbers)
    ranks = np.where(is_nan, 0, numbers if order == "ascending" else -numbers)
    return np.lexsort((ranks, ~is_nan if order == "descending" else is_nan), axis)


@action(SortOp)
def _sort(op: SortOp) -> Action:
    axis, shape = op.axis.value.data, shape_of(op.keys)

    def run(cta: Cta, source: Array) -> list[Array]:
        source = np.asarray(source)
        positions = sorted_positions(op, source).take(range(op.kept), axis)
        return [np.take_along_axis(source, positions, axis).reshape(shape), positions.astype(np.int32).reshape(shape)]

    return run


def taken(op: TakeOp, source: Array, positions: Array) -> Array:
    axis, rank = op.axis.value.data, max(source.ndim, positions.ndim)
    source, positions = (np.array(tile, ndmin=rank) for tile in (source, positions))
    exists = (positions >= 0) & (positions < source.shape[axis])
    found = np.take_along_axis(source, np.where(exists, positions, 0), axis)
    return np.where(exists, found, np.zeros((), source.dtype)).reshape(shape_of(op.result))


@action(TakeOp)
def _take(op: TakeOp) -> Action:
    return lambda cta, source, positions: taken(op, source, positions)

"""Turns a `tile.take` whose positions are known while compiling into reshapes, slices, a transpose and a flip.

Those are ops on layouts. They rename registers where they can, and layout inference can follow them.

It works when the positions only move *digits*. Write an element's number in the result in a mixed radix. Each digit
must add its own stride to the position in the source:

    positions   0 1 0 1 2 3 2 3       digits, fastest first:  2 of stride 1,  2 of stride 0,  2 of stride 2
    positions   2 3 0 1 6 7 4 5                               2 of stride 1,  2 of stride -2, 2 of stride 4

A stride of 0 repeats, a negative one flips, and the order of the others is a transpose. What no digit reaches is sliced
away. That covers interleaving, bit reversal, `i ^ 16` and the stages of an FFT.

A loop is unrolled first if that makes the positions known.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from xdsl.dialects import scf
from xdsl.ir import SSAValue

from phobos.analysis.constants import Array, known_integers
from phobos.analysis.job import Job
from phobos.frozen import frozen
from phobos.ir.builder import Builder
from phobos.ir.editing import constant_range, find, replace
from phobos.ir.tile.sorting import TakeOp
from phobos.ir.types import dtype_of, padded_shape, shape_of
from phobos.transforms.canonicalize import canonicalize
from phobos.transforms.unrolling import unroll

MOST_REPEATS = 4  # of an element. Each thread holds all of them.
MOST_ITERATIONS = 16
MOST_OPS = 128  # in an iteration


class Digit(NamedTuple):
    size: int
    stride: int


@frozen
class Rearrangement:
    """The source is split into axes, slowest first. A slice of those has one axis for each digit that moves."""

    split: list[int]
    starts: list[int]
    lengths: list[int]
    digits: list[Digit]  # of the result, slowest first


def resolve_permutations(job: Job) -> None:
    loops = [loop for loop in find(job.kernel.func, scf.ForOp) if _has_known_takes(job, loop)]
    for loop in loops:
        job.remark(loop, "layout", "this loop is unrolled, so that the positions that it takes are known")
        unroll(loop, constant_range(loop))
    plans = {op: plan for op in find(job.kernel.func, TakeOp) if (plan := _plan(job, op, {}))}
    for op, plan in plans.items():
        job.remark(op, "layout", "its positions are known, so this is only a change of layout")
        builder = Builder.before(op)
        replace(op, builder.reshape(_rearranged(builder, op.source, plan), shape_of(op.result)))
    if plans:
        canonicalize(job)


def _has_known_takes(job: Job, loop: scf.ForOp) -> bool:
    body, counters = loop.body.block, constant_range(loop)
    takes, is_flat = find(loop, TakeOp), not any(op.regions for op in body.ops)
    if not (takes and is_flat and counters) or counters[MOST_ITERATIONS:] or len(body.ops) > MOST_OPS:
        return False
    needs_counter = not all(_plan(job, op, {}) for op in takes)
    return needs_counter and all(_plan(job, op, {body.args[0]: number}) for op in takes for number in counters)


def _plan(job: Job, op: TakeOp, given: Mapping[SSAValue, int]) -> Rearrangement | None:
    """None unless the positions move digits, in a way that is likely to cost less than taking them one by one."""
    positions = known_integers(op.positions, given)
    source, axis = padded_shape(op.source, len(shape_of(op.result))), op.axis.value.data
    if positions is None or positions.min() < 0 or positions.max() >= source[axis]:
        return None
    coordinates = list(np.indices((1,) * (len(source) - positions.ndim) + positions.shape))
    coordinates[axis] = positions
    numbers = np.ravel_multi_index(coordinates, source, mode="clip").ravel()  # an axis of size 1 broadcasts
    digits = _digits_of(numbers)
    plan = _split_for(digits, int(numbers.min()), math.prod(source)) if digits else None
    if plan is None:
        return None
    repeats = math.prod(digit.size for digit in plan.digits if digit.stride == 0)
    block = math.prod(map(math.gcd, plan.split, plan.starts, plan.lengths))
    has_enough = block >= job.kernel.threads or (repeats == 1 and plan.lengths == plan.split)
    # A layout may not pass through a reshape into other sizes, and each flip may cost as much as the take.
    is_binary = all(size.bit_count() == 1 for size in (*plan.split[1:], *(digit.size for digit in plan.digits[1:])))
    flips = sum(digit.stride < 0 for digit in plan.digits)
    return plan if has_enough and is_binary and repeats <= MOST_REPEATS and flips <= 1 else None


def _digits_of(numbers: Array) -> list[Digit] | None:
    """Slowest first."""
    digits: list[Digit] = []
    while len(numbers) > 1:
        steps = np.diff(numbers)
        (breaks,) = np.nonzero(steps != steps[0])
        size = math.gcd(len(numbers), *(breaks + 1).tolist())
        if size == 1:
            return None
        digits.insert(0, Digit(size, int(steps[0])))
        numbers = numbers[::size]
    return digits


def _split_for(digits: Sequence[Digit], lowest: int, total: int) -> Rearrangement | None:
    """None if the digits' strides do not nest, as those of windows that overlap do not."""
    moving = sorted((Digit(size, abs(stride)) for size, stride in digits if stride), key=lambda digit: -digit.stride)
    split, starts, lengths, outer = [], [], [], total
    for length, stride in (*moving, Digit(1, 1)):
        size = outer // stride
        if outer % stride or lowest // stride % size + length > size:
            return None
        split.append(size)
        starts.append(lowest // stride % size)
        lengths.append(length)
        outer = stride
    count = len(split) - (split[-1] == 1 and bool(moving))
    return Rearrangement(split[:count], starts[:count], lengths[:count], list(digits))


def _rearranged(builder: Builder, source: SSAValue, plan: Rearrangement) -> SSAValue:
    strides = sorted((abs(digit.stride) for digit in plan.digits if digit.stride), reverse=True)
    tile = builder.extract_slice(builder.reshape(source, plan.split), plan.starts, plan.lengths)
    tile = builder.reshape(tile, plan.lengths[: len(strides)] or [1])
    order = [strides.index(abs(digit.stride)) - len(strides) for digit in plan.digits if digit.stride]
    once = [digit.size if digit.stride else 1 for digit in plan.digits]
    tile = builder.reshape(builder.permute(tile, order or [-1]), once)
    for axis, digit in enumerate(plan.digits, -len(plan.digits)):
        if digit.stride < 0:
            tile = builder.flip(tile, axis)
    # Unlike a broadcast, slices pass a layout on in both directions.
    result = builder.fill(0, dtype_of(source), [digit.size for digit in plan.digits])
    for starts in itertools.product(*(range(1 if digit.stride else digit.size) for digit in plan.digits)):
        result = builder.insert_slice(result, starts, tile)
    return result

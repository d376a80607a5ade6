"""Slices with a step. `X[s :+ n : k]` has the positions `s`, `s + k`, .. of its axis, and `k` may be negative.

A view keeps its steps, so that it can be sliced again and written in chunks. Its load or store picks those positions.
"""

from __future__ import annotations

from xdsl.ir import SSAValue

from phobos.check.arithmetic import Operand, calculate, constant_integer
from phobos.check.context import Context
from phobos.check.values import Size, Value, View
from phobos.dtypes import I64
from phobos.intmath import cdiv
from phobos.limits import MAX_TILE_ELEMENTS


def step_of(cx: Context, operand: Operand) -> int:
    step = constant_integer(cx, operand, "a slice's step")
    if not step:
        raise cx.error("a slice's step cannot be 0", "take one position, which broadcasts", operand.span)
    return step


def count_between(cx: Context, start: Value, end: Value, step: int) -> Value:
    """How many positions come before `end`. It is 0 or less if the step leads away from it."""
    low, high = (start, end) if step > 0 else (end, start)
    distance = cx.form(high) - cx.form(low)
    if not distance.terms:
        return cx.integer(cdiv(distance.constant, abs(step)) if distance.constant >= 0 else distance.constant)
    return calculate(cx, "div", calculate(cx, "add", calculate(cx, "sub", high, low), abs(step) - 1), abs(step))


def advanced(cx: Context, view: View, axis: int, by: Value | int) -> Value:
    """The position in the memory of the view's element `by`."""
    step = view.steps.get(axis % len(view.shape), 1)
    return calculate(cx, "add", view.offsets[axis], by if step == 1 else calculate(cx, "mul", by, step))


def reach(cx: Context, view: View, axis: int, size: Size, margin: int = 0) -> Value:
    """How many of the view's elements come before it has left an axis of this size for good, by `margin` positions."""
    step = view.steps[axis]
    end = calculate(cx, "add", size, margin) if step > 0 else cx.integer(-1 - margin)
    fitting = count_between(cx, view.offsets[axis], end, step)
    return calculate(cx, "max", calculate(cx, "min", view.shape[axis], fitting), 0)


def edges(cx: Context, view: View, axis: int, size: Size) -> tuple[Value, Value]:
    """The part of the axis that the view spans, as a half-open range. An end that might wrap stops far outside."""
    is_near = (cx.form(view.shape[axis]) * view.steps[axis]).is_moderate
    length = view.shape[axis] if is_near else reach(cx, view, axis, size, MAX_TILE_ELEMENTS)
    start, end = view.offsets[axis], advanced(cx, view, axis, length)
    return (start, end) if view.steps[axis] > 0 else (calculate(cx, "add", end, 1), calculate(cx, "add", start, 1))


def positions(cx: Context, view: View, axis: int) -> SSAValue:
    """The positions that a view of constant length has on this axis, as a row."""
    build, length, step = cx.builder, view.shape[axis], view.steps[axis]
    assert isinstance(length, int)
    dtype = cx.index if abs(step) * length < 2**30 else I64  # or a position might wrap back into the tensor
    distances = build.elementwise("mul", build.convert(build.iota(-1, length), dtype), build.constant(step, dtype))
    return build.elementwise("add", distances, build.convert(cx.ssa(view.offsets[axis]), dtype))

"""Shuffles, and folds over lanes or over all threads.

A fold over lanes is a butterfly of shuffles, or for integers over a whole warp one op. One over the CTA then meets in
a buffer, with an element for each warp.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection

from xdsl.dialects.builtin import StringAttr

from phobos.check import functions, views
from phobos.check.arithmetic import (
    Operand,
    apply,
    assignable,
    calculate,
    check_number,
    computed_in,
    condition,
    constant_integer,
    convert,
    integer_scalar,
)
from phobos.check.calls import Call
from phobos.check.context import Context
from phobos.check.synchronization import barrier
from phobos.check.values import Binding, Constant, Function, Scalar, Value, describe, retyped
from phobos.check.widths import as_word, is_word
from phobos.dtypes import BOOL, I32, I64
from phobos.ir.builder import integer
from phobos.ir.tile import threads
from phobos.syntax import habits, tree

LANES = 32
FOLD_BUFFER = "the fold"  # a name that no program can spell
MODES = ("from", "xor", "up", "down")

Partial = list[Value]  # what one thread knows of a fold: a value, or for `argmax` a value and its position
Combine = Callable[[Partial, Partial], Partial]


def _options(call: Call, known: Collection[str]) -> dict[str, tree.Expr]:
    options: dict[str, tree.Expr] = {}
    for option in call.node.options:
        if option.name not in known:
            help = f"its options are {', '.join(f'`{name}`' for name in known)}"
            raise call.cx.error(f"{call} has no option `{option.name}`", help, option.span)
        if options.setdefault(option.name, option.value) is not option.value:
            raise call.cx.error(f"`{option.name}` is given twice", span=option.span)
    return options


def _width(call: Call, options: dict[str, tree.Expr]) -> int:
    if "width" not in options:
        return LANES
    width = constant_integer(call.cx, call.evaluate(options["width"]), "`width`")
    if width not in (1, 2, 4, 8, 16, 32):
        raise call.cx.error(f"`width` must be a power of two up to 32, not {width}", span=options["width"].span)
    return width


def _shuffled(cx: Context, value: Value, mode: str, lane: Value, width: int) -> Scalar:
    operands = [cx.ssa(value), cx.ssa(convert(cx, lane, I32))]
    op = cx.builder.make(threads.ShuffleOp, operands, [operands[0].type], mode=StringAttr(mode), width=integer(width))
    return cx.scalar(op.result, value.dtype)


def shuffle(call: Call) -> Value:
    cx, options = call.cx, _options(call, (*MODES, "width"))
    modes = [mode for mode in MODES if mode in options]
    if len(modes) != 1:
        raise cx.error("`shfl` takes one of `from`, `xor`, `up` and `down`", "write it as in `shfl<xor 16>(v)`")
    width, lane = _width(call, options), integer_scalar(cx, call.evaluate(options[modes[0]]), f"`{modes[0]}`")
    if modes[0] in ("up", "down"):
        if isinstance(lane, Constant) and lane.number < 0:
            raise cx.error(f"`{modes[0]}` must be at least 0, not {lane.number}", span=options[modes[0]].span)
        lane = apply(cx, "select", [calculate(cx, "lt", lane, LANES), lane, cx.integer(0)], cx.index)
    elif isinstance(lane, Constant):  # the hardware reads five bits
        lane = calculate(cx, "and", lane, LANES - 1)
    value = call.scalar(0).value
    return as_word(_shuffled(cx, value, modes[0], lane, LANES if modes[0] == "xor" else width), is_word(value))


def _group(call: Call) -> tuple[str, int]:
    """`lane` or `thread`, and how many lanes are folded together."""
    options = _options(call, ("over", "width"))
    over = options.get("over")
    if not isinstance(over, tree.ContextField) or over.field not in ("lane", "thread"):
        message = f"{call} folds over `ctx.lane` or `ctx.thread`"
        name = call.node.callee.name
        help = habits.fold_help(name) or f"write it as in `{name}<over ctx.lane>(x)`"
        raise call.cx.error(message, help, over.span if over else None)
    if over.field == "thread" and "width" in options:
        raise call.cx.error("`width` goes with `over ctx.lane`", span=options["width"].span)
    return over.field, _width(call, options)


def _fold(cx: Context, group: str, width: int, partial: Partial, combine: Combine) -> Partial:
    for step in range(width.bit_length() - 1):
        distance = cx.integer(width >> (step + 1))
        partial = combine(partial, [_shuffled(cx, value, "xor", distance, LANES) for value in partial])
    if width == LANES:
        partial = [cx.scalar(cx.builder.elementwise("copy", cx.ssa(value)), value.dtype) for value in partial]
        cx.same_in_warp.update(map(cx.ssa, partial))
    return _across_warps(cx, partial, combine) if group == "thread" else partial


def _across_warps(cx: Context, partial: Partial, combine: Combine) -> Partial:
    build, warps = cx.builder, cx.header.threads // LANES
    buffers = [views.allocate(cx, value.held, (warps,), FOLD_BUFFER).memory for value in partial]
    first = build.branch(build.elementwise("eq", build.context("lane", cx.index), cx.ssa(0)))
    with build.inside(first.true_region.block):
        for buffer, value in zip(buffers, partial, strict=True):
            build.set(buffer, [build.context("warp", cx.index)], cx.ssa(value))
        build.finish()
    with build.inside(first.false_region.block):
        build.finish()
    barrier(cx)
    columns = [
        [cx.scalar(element, value.dtype) for element in views.read_run(cx, buffer, [cx.ssa(0)], 0, warps)]
        for buffer, value in zip(buffers, partial, strict=True)
    ]
    return functools.reduce(combine, [list[Value](row) for row in zip(*columns, strict=True)])


def _number(call: Call) -> Value:
    operand = call.scalar(0)
    check_number(call.cx, operand, str(call))
    return retyped(convert(call.cx, operand.value, computed_in(operand.value.dtype)), operand.value.dtype)


def _orderable(cx: Context, value: Value) -> Value:
    """The value in a type whose order is that of the numbers."""
    return convert(cx, value, I64) if is_word(value) else value


def fold(fn: str, call: Call) -> Value:
    """`fn` is `add`, `max` or `min`."""
    cx, (group, width), value = call.cx, _group(call), _number(call)
    wide = value if fn == "add" else _orderable(cx, value)

    def combine(a: Partial, b: Partial) -> Partial:
        return [apply(cx, fn, [*a, *b], wide.dtype, wide.held)]

    if wide.held in (I32, I64) and width == LANES:
        lanes = cx.ssa(wide)
        of_warp = cx.scalar(
            cx.builder.make(threads.WarpFoldOp, [lanes], [lanes.type], fn=StringAttr(fn)).result, wide.dtype
        )
        result = _across_warps(cx, [of_warp], combine)[0] if group == "thread" else of_warp
    else:
        (result,) = _fold(cx, group, width, [wide], combine)
    return result if wide is value else as_word(convert(cx, result, value.dtype))


def vote(mode: str, call: Call) -> Value:
    cx, (group, width) = call.cx, _group(call)
    value = condition(cx, call.scalar(0), str(call))

    def combine(a: Partial, b: Partial) -> Partial:
        return [apply(cx, "or" if mode == "any" else "and", [*a, *b], BOOL)]

    if width < LANES:
        return _fold(cx, group, width, [value], combine)[0]
    test = cx.ssa(value)
    value = cx.scalar(cx.builder.make(threads.VoteOp, [test], [test.type], mode=StringAttr(mode)).result)
    return _across_warps(cx, [value], combine)[0] if group == "thread" else value


def argmax(call: Call) -> Value:
    cx, (group, width), value = call.cx, _group(call), _orderable(call.cx, _number(call))

    def combine(a: Partial, b: Partial) -> Partial:
        best = apply(cx, "max", [a[0], b[0]], value.dtype, value.held)  # which passes over a NaN
        a_wins, b_wins = (calculate(cx, "eq", side[0], best) for side in (a, b))
        alone = apply(cx, "select", [a_wins, a[1], b[1]], I32)
        is_tie = calculate(cx, "eq", a_wins, b_wins)
        return [best, apply(cx, "select", [is_tie, calculate(cx, "min", a[1], b[1]), alone], I32)]

    position = cx.scalar(cx.builder.context(group, cx.index))
    return convert(cx, _fold(cx, group, width, [value, convert(cx, position, I32)], combine)[1], cx.index)


def reduce(call: Call) -> Value:
    cx, group, operand, function = call.cx, _group(call), call.scalar(0), call.entities[1]
    if not isinstance(function, Function):
        raise cx.error(f"`reduce` takes a `fn`, but {call.text(1)} is {describe(function)}")
    if len(function.definition.parameters) != 2 or not isinstance(function.definition.body, tree.Expr):
        raise cx.error(f"`reduce` takes a function of the form `fn f(a, b) = e`, which {call.text(1)} is not")

    def combine(a: Partial, b: Partial) -> Partial:
        arguments = [Binding(side[0], operand.span, is_argument=True) for side in (a, b)]
        result = functions.inline(cx, function, arguments, call.node.span)
        if not isinstance(result, Scalar | Constant):
            raise cx.error(f"{call.text(1)} must give a scalar")
        return [assignable(cx, Operand(result, call.node.args[1].span), operand.value.dtype)]

    return _fold(cx, *group, [convert(cx, operand.value, operand.value.dtype)], combine)[0]

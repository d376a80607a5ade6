"""`generate(f)`: the threads share out a tile's units, and each writes those it has computed to a buffer."""

from __future__ import annotations

from dataclasses import replace

from phobos.check import functions, runs, tiles, views
from phobos.check.arithmetic import Operand, assignable, calculate, convert, integer_scalar
from phobos.check.calls import Call
from phobos.check.context import site_of
from phobos.check.synchronization import barrier
from phobos.check.values import Binding, Constant, Function, Scalar, Value, View, counted, describe, shape_text
from phobos.dtypes import I32
from phobos.ir.walking import access_of


def generate(call: Call) -> Value:
    cx, function = call.cx, call.entities[0]
    if not cx.declaring or cx.declaring[0] is not call.node or len(cx.declaring[2]) != 2:
        help = "write it as in `let w: tile<f32>[16, 64] = generate(f)`"
        raise cx.error("`generate` defines a name whose type is a tile with 2 axes", help)
    if not isinstance(function, Function):
        raise cx.error(f"`generate` takes a `fn`, but {call.text(0)} is {describe(function)}")
    if (count := len(function.definition.parameters)) != 2:
        raise cx.error(f"`generate` calls `f(row, unit)`, but {call.text(0)} has {counted(count, 'parameter')}")
    _, dtype, (rows, cols) = cx.declaring
    per_unit = 4 if dtype.bits == 8 else 1
    if cols % per_unit:
        raise cx.error(f"an 8-bit tile is generated four columns at a time, but this one is {shape_text((rows, cols))}")

    build, units, buffer = cx.builder, cols // per_unit, views.allocate(cx, dtype, (rows, cols), "the tile")
    loop = build.loop(build.context("thread", cx.index), cx.ssa(rows * units), cx.ssa(cx.header.threads))
    with build.inside(loop.body.block):
        number = cx.scalar(loop.body.block.args[0])
        row, unit = calculate(cx, "div", number, units), calculate(cx, "rem", number, units)
        value = _unit(call, function, row, unit)
        for op in loop.walk():
            if (access := access_of(op)) and access.writes:
                raise site_of(op).error(f"{call.text(0)} defines a tile, so it may not write to memory")
        _write(call, replace(buffer, offsets=(row, calculate(cx, "mul", unit, per_unit))), value)
        build.finish()
    barrier(cx)
    return tiles.compute(cx, buffer)


def _unit(call: Call, function: Function, row: Value, unit: Value) -> Operand:
    cx, span = call.cx, call.node.args[0].span
    before = [variable.ssa for variable in cx.variables]
    arguments = [Binding(value, span, "a position that `generate` gives") for value in (row, unit)]
    result = functions.inline(cx, function, arguments, call.node.span, gives_value=True)
    for variable, old in zip(cx.variables, before, strict=True):
        if variable.ssa is not old:
            raise cx.error(f"{call.text(0)} defines a tile, so it may not assign `{variable.name}`")
    if result is None:
        raise cx.error(f"the block of {call.text(0)} must end with an expression, which is the element's value")
    value = call.read(result, call.node.args[0])
    if not isinstance(value.value, Scalar | Constant):
        raise cx.error(f"{call.text(0)} must give a scalar, not {describe(result)}")
    return value


def _write(call: Call, place: View, value: Operand) -> None:
    cx = call.cx
    if place.dtype.bits == 8:
        word = convert(cx, integer_scalar(cx, value, "a word of four elements"), I32)
        runs.write_run(cx, place, 1, [cx.ssa(word)], words=True)
    else:
        cx.builder.set(place.memory, views.offsets_of(cx, place), cx.ssa(assignable(cx, value, place.dtype)))

"""`print` and `assert`. A tile goes through a buffer, so the IR has both for scalars only."""

from __future__ import annotations

import math
from collections.abc import Sequence

from xdsl.dialects.builtin import ArrayAttr, StringAttr
from xdsl.ir import SSAValue

from phobos.check import tiles, views
from phobos.check.arithmetic import condition, convert, settle
from phobos.check.calls import Call
from phobos.check.context import Context
from phobos.check.values import Tile, Value
from phobos.check.widths import is_word
from phobos.dtypes import F32, F64, I32, I64
from phobos.ir.tile import threads
from phobos.ir.types import dtype_of

LINE_ELEMENTS = 16
MOST_SCALARS = 24  # the driver's `printf` takes 32 arguments


def _printable(cx: Context, value: SSAValue) -> SSAValue:
    build, dtype = cx.builder, dtype_of(value)
    if dtype.kind == "bool":
        return build.elementwise("select", value, build.constant(1, I64), build.constant(0, I64))
    return build.convert(value, I64 if not dtype.is_float else F64 if dtype == F64 else F32)


def _line(cx: Context, pieces: Sequence[str | SSAValue]) -> None:
    """Each line names its block, as the lines of different blocks arrive in any order."""
    texts, values = [""], []
    for piece in pieces:
        if isinstance(piece, str):
            texts[-1] += piece
        else:
            values.append(_printable(cx, piece))
            texts.append("")
    cx.builder.make(threads.PrintOp, values, texts=ArrayAttr(map(StringAttr, texts)))


def _joined(pieces: Sequence[str | SSAValue], separator: str) -> list[str | SSAValue]:
    return [item for piece in pieces for item in (separator, piece)][1:]


def _rows(cx: Context, label: str, memory: SSAValue, shape: tuple[int, ...], outer: list[SSAValue]) -> None:
    if len(outer) < len(shape) - 1:
        loop = cx.builder.loop(cx.ssa(0), cx.ssa(shape[len(outer)]), cx.ssa(1))
        with cx.builder.inside(loop.body.block):
            _rows(cx, label, memory, shape, [*outer, loop.body.block.args[0]])
            cx.builder.finish()
        return

    def show(start: SSAValue, count: int) -> None:
        elements = views.read_run(cx, memory, [*outer, start], len(outer), count)
        _line(cx, [f"{label}[", *_joined([*outer, start], ", "), ":] ", *_joined(elements, " ")])

    whole, rest = divmod(shape[-1], LINE_ELEMENTS)
    if whole:
        loop = cx.builder.loop(cx.ssa(0), cx.ssa(whole * LINE_ELEMENTS), cx.ssa(LINE_ELEMENTS))
        with cx.builder.inside(loop.body.block):
            show(loop.body.block.args[0], LINE_ELEMENTS)
            cx.builder.finish()
    if rest:
        show(cx.ssa(whole * LINE_ELEMENTS), rest)


def show(call: Call) -> None:
    cx = call.cx
    items = [entity if isinstance(entity, str) else call[i].value for i, entity in enumerate(call.entities)]
    items = [convert(cx, item, I64) if isinstance(item, Value) and is_word(item) else item for item in items]
    plain = [
        item if isinstance(item, str) else cx.ssa(settle(cx, item)) for item in items if not isinstance(item, Tile)
    ]
    if (count := sum(not isinstance(item, str) for item in plain)) > MOST_SCALARS:
        raise cx.error(f"`print` shows up to {MOST_SCALARS} scalars, not {count}")
    shown = [(call.text(i)[1:-1], item) for i, item in enumerate(items) if isinstance(item, Tile)]
    if count or not shown:
        _line(cx, _joined(plain, " "))
    for name, value in shown:
        tile = tiles.compute(cx, value, value.dtype)
        shape, labels = tiles.own_shape(cx, tile), [item for item in items[:1] if isinstance(item, str)]
        label = labels[0] if labels and len(items) == 2 else " ".join([*labels, name])
        _rows(cx, label, views.allocate(cx, tile.dtype, shape, name, tile.ssa).memory, shape, [])


def _everywhere(cx: Context, test: Value) -> SSAValue:
    """Whether a tile of conditions holds throughout."""
    build, tile = cx.builder, tiles.compute(cx, test)
    *leading, cols = tiles.own_shape(cx, tile)
    failed = build.reshape(
        build.elementwise("select", tile.ssa, build.constant(0, I32), build.constant(1, I32)),
        (math.prod(leading), cols),
    )
    buffer = views.allocate(cx, I32, (1, 1), "the test", build.reduce("max", build.reduce("max", failed), -2))
    return build.elementwise("eq", build.get(buffer.memory, views.offsets_of(cx, buffer)), build.constant(0, I32))


def check(call: Call) -> None:
    cx, test = call.cx, condition(call.cx, call[0], "`assert`")
    message = call.entities[1] if len(call) > 1 else call.text(0)[1:-1]
    if not isinstance(message, str):
        raise cx.error(f"the message of `assert` is a string, but {call.text(1)} is not")
    holds = _everywhere(cx, test) if isinstance(test, Tile) else cx.ssa(test)
    cx.builder.make(threads.AssertOp, [holds], message=StringAttr(message))

"""Python's `a if c else b`.

A constant condition checks one side only, and a tile chooses for each element. A scalar evaluates only the side that
it takes, so that `X[i] if i < n else 0.0` stays in bounds. Where neither side touches memory, that is a `select`.
"""

from __future__ import annotations

from dataclasses import replace

from xdsl.dialects import scf
from xdsl.ir import Block, Region
from xdsl.traits import Pure

from phobos.check import arithmetic, expressions, places, tiles, widths
from phobos.check.arithmetic import Operand
from phobos.check.context import Context
from phobos.check.values import Computed, Constant, Entity, Tile, Value, Variable, View
from phobos.ir.types import value_type
from phobos.syntax import tree

_WHAT = "`a if c else b`"


def choose(cx: Context, expr: tree.Conditional) -> Entity:
    given = expressions.evaluate(cx, expr.condition)
    cx.at(expr.condition.span)
    test = arithmetic.condition(cx, given, _WHAT)
    if isinstance(test, Constant):
        side = expr.then if test.number else expr.otherwise
        found = expressions.resolve(cx, side)
        if isinstance(found, View | Variable):
            found = places.read(cx, found, cx.text(side))
        return replace(found, writable=False) if isinstance(found, View) else found

    blocks, sides, before = (Block(), Block()), [], [variable.ssa for variable in cx.variables]
    for block, side in zip(blocks, (expr.then, expr.otherwise), strict=True):
        with cx.builder.inside(block):
            sides.append(expressions.evaluate(cx, side))
    cx.at(expr.span)
    for variable, old in zip(cx.variables, before, strict=True):
        if variable.ssa is not old:
            raise cx.error(f"a side of {_WHAT} assigns `{variable.name}`", "write an `if` statement")
    arithmetic.check_shapes(cx, [given, *sides])
    if isinstance(test, Tile) or all(op.has_trait(Pure) and not op.regions for block in blocks for op in block.ops):
        for block in blocks:
            for op in list(block.ops):
                cx.builder.insert(block.detach_op(op))
        return arithmetic.select(cx, test, sides[0], sides[1], _WHAT)
    return _branch(cx, test, blocks, sides)


def _branch(cx: Context, test: Value, blocks: tuple[Block, Block], sides: list[Operand]) -> Value:
    with cx.builder.inside(trial := Block()):
        like = arithmetic.select(cx, test, sides[0], sides[1], _WHAT)  # only for its type and shape
    trial.drop_all_references()
    shape = tiles.own_shape(cx, like) if isinstance(like, Tile) else ()
    if isinstance(like, Tile) and not shape:
        raise cx.error("nothing here gives `iota` a shape", "count with `ph.arange(n)`")
    values = widths.patterns_as_written([side.value for side in sides])
    for block, side, value in zip(blocks, sides, values, strict=True):
        with cx.builder.inside(block):
            value = arithmetic.convert(cx, value, like.held)
            cx.builder.finish(
                tiles.filled(cx, Operand(value, side.span), like.held, shape, _WHAT) if shape else cx.ssa(value)
            )
    kind = value_type(like.held, shape)
    (result,) = cx.builder.insert(scf.IfOp(cx.ssa(test), [kind], Region(blocks[0]), Region(blocks[1]))).results
    if shape:
        return Computed(like.dtype, like.held, shape, result)
    return widths.as_word(cx.scalar(result, like.dtype), widths.is_word(like))

"""Tuples: shapes, the two sides of `(a, b) = (b, a)`, and the several results of a function or a built-in."""

from __future__ import annotations

from phobos.check import expressions, places, steps, tiles
from phobos.check.arithmetic import constant_integer
from phobos.check.calls import Call
from phobos.check.context import Context
from phobos.check.values import Entity, Tuple, Value, Variable, counted, describe
from phobos.syntax import tree


def evaluate(cx: Context, expr: tree.Tuple) -> Tuple:
    """Each item is computed now, so that a later assignment cannot change it."""
    items = []
    for node in expr.items:
        item = expressions.resolve(cx, node)
        cx.at(node.span)
        if isinstance(item, Value | Variable):
            item = tiles.settled(cx, places.read(cx, item, cx.text(node)))
        items.append(item)
    return Tuple(tuple(items))


def subscript(cx: Context, base: Tuple, expr: tree.Subscript) -> Entity:
    def constant(node: tree.Expr | None) -> int | None:
        return constant_integer(cx, expressions.evaluate(cx, node), "a tuple's subscript") if node else None

    match expr.subscripts:
        case [tree.Range(start=start, end=end, length=None, step=step)]:
            by = steps.step_of(cx, expressions.evaluate(cx, step)) if step else 1
            return Tuple(base.items[constant(start) : constant(end) : by])
        case [tree.Expr() as node]:
            position = constant(node) or 0
            if -len(base.items) <= position < len(base.items):
                return base.items[position]
            raise cx.error(f"{cx.text(expr.base)} is {describe(base)}, which has no item {position}", span=node.span)
    raise cx.error(f"{cx.text(expr.base)} is a tuple, which takes one subscript", span=expr.span)


def unpack(call: Call) -> Tuple:
    found, count = call.entities[0], call.constant(1, "the count of names")
    if not isinstance(found, Tuple) or len(found.items) != count:
        help = "give each value one name"
        if not isinstance(found, Tuple):
            help = "take a tile's parts by slices; `max` gives only the values, and `argmax` their positions"
        raise call.cx.error(f"this assigns {counted(count, 'name')}, but {call.text(0)} is {describe(found)}", help)
    return found

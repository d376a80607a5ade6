"""Rewrites an assignment to a tuple as assignments to its items.

All values are computed before any target is assigned. They wait in a tuple that no program can name:

    (a, b) = (b, a)        let `(a, b)` = _unpack((b, a), 2)
                           a = `(a, b)`[0]
                           b = `(a, b)`[1]
"""

from __future__ import annotations

from collections.abc import Callable

from phobos.diagnostics import Span
from phobos.syntax import tree


def held_items(span: Span, target: str, count: int, value: tree.Expr) -> tuple[tree.Statement, list[tree.Expr]]:
    """The statement that computes a tuple of `count` items, and the expression for each of them."""
    held = tree.Name(value.span, f"({target})")
    checked = tree.Call(value.span, tree.Name(span, "._unpack"), (value, tree.Constant(span, count)))
    sources = value.items if isinstance(value, tree.Tuple) and len(value.items) == count else [value] * count
    items: list[tree.Expr] = [
        tree.Subscript(source.span, held, (tree.Constant(span, position),)) for position, source in enumerate(sources)
    ]
    return tree.Bind(span, True, held, None, checked), items


def unpacked(
    span: Span, target: tree.Expr, value: tree.Expr, assign: Callable[[tree.Expr, tree.Expr], tree.Statement]
) -> list[tree.Statement]:
    """`assign` makes the statement for a target that is no tuple."""
    if not isinstance(target, tree.Tuple):
        return [assign(target, value)]
    holding, items = held_items(span, f"{target.span.line}:{target.span.column}", len(target.items), value)
    parts = (unpacked(span, part, item, assign) for part, item in zip(target.items, items, strict=True))
    return [holding, *(statement for statements in parts for statement in statements)]

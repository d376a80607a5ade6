"""A tensor's size that is a formula of extents, such as the `K / 8` of `tensor<i32>[K / 8, N]`.

Such a size is an extent like any other, whose name is the formula's text. The kernel reads it from the tensor, and the
launcher checks it against the formula. The leaves of these formulas are `["extent", name]`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

from phobos.contract import OPERATORS, Formula, evaluate
from phobos.diagnostics import CompileError
from phobos.limits import MAX_SIZE_OPERATORS
from phobos.syntax import tree

_OPERATORS = {"+": "add", "-": "sub", "*": "mul", "/": "div", "//": "div"}
_FUNCTIONS = ("cdiv", "min", "max", "round_up")
_PARTS = "a size is made of extents, constants, `+ - * /`, `cdiv`, `min` and `max`"


def names_in(size: tree.Expr) -> list[str]:
    """The constants and extents that a size mentions."""
    nodes = list(tree.walk(size))
    callees = {id(node.callee) for node in nodes if isinstance(node, tree.Call)}
    return list(dict.fromkeys(n.name for n in reversed(nodes) if isinstance(n, tree.Name) and id(n) not in callees))


def formula_of(size: tree.Expr, constant: Callable[[tree.Expr], int | None]) -> Formula:
    """`constant` gives the value of a part that has no extent in it, and else None."""
    if (number := constant(size)) is not None:
        return number
    match size:
        case tree.Name():
            return ["extent", size.name]
        case tree.Unary(op="-"):
            return ["sub", 0, formula_of(size.operand, constant)]
        case tree.Binary():
            result = formula_of(size.first, constant)
            for step in size.steps:
                if step.op == "/.":
                    raise CompileError(step.span, "a size is an integer, so it cannot use Python's `/`", "write `//`")
                if step.op not in _OPERATORS:
                    raise CompileError(step.span, f"`{step.op}` cannot be part of a size that has an extent", _PARTS)
                result = _apply(_OPERATORS[step.op], result, formula_of(step.operand, constant), step)
            return result
        case tree.Call(args=(a, b)) if size.callee.name in _FUNCTIONS:
            return _apply(size.callee.name, formula_of(a, constant), formula_of(b, constant), size)
    raise CompileError(size.span, f"`{size.span.text}` is not a size", _PARTS)


def _apply(operator: str, a: Formula, b: Formula, place: tree.Node) -> Formula:
    if operator in ("div", "cdiv", "round_up") and b == 0:
        raise CompileError(place.span, "this size divides by zero")
    if operator == "round_up":
        return _apply("mul", _apply("cdiv", a, b, place), b, place)
    if operator == "cdiv":
        return _apply("div", _apply("add", a, _apply("sub", b, 1, place), place), b, place)
    if operator == "div" and not (_is_never_negative(a) and isinstance(b, int) and b > 0):
        operator = "quot"  # a contract's `div` rounds down, and the language's `/` toward zero
    if _count_operators(a) + _count_operators(b) >= MAX_SIZE_OPERATORS:
        raise CompileError(place.span, f"this size has more than the limit of {MAX_SIZE_OPERATORS} operators")
    return OPERATORS[operator](a, b) if isinstance(a, int) and isinstance(b, int) else [operator, a, b]


def _count_operators(formula: Formula) -> int:
    if isinstance(formula, int) or formula[0] == "extent":
        return 0
    return 1 + _count_operators(formula[1]) + _count_operators(formula[2])


def _is_never_negative(formula: Formula) -> bool:
    if isinstance(formula, int):
        return formula >= 0
    return formula[0] == "extent" or (formula[0] != "sub" and all(map(_is_never_negative, formula[1:])))


def text_of(size: tree.Expr) -> str:
    """The size's text, which is the same in both spellings, however it was spaced."""
    match size:
        case tree.Name():
            return size.name
        case tree.Constant():
            return str(size.value)
        case tree.Unary():
            return size.op + _bracketed(size.operand, _level(size.operand) < 2)
        case tree.Call():
            return f"{size.callee.name}({', '.join(map(text_of, size.args))})"
    assert isinstance(size, tree.Binary)
    text, level = text_of(size.first), _level(size.first)
    for step in size.steps:
        before, level = level, _level(step)
        left = f"({text})" if before < level else text
        text = f"{left} {step.op.replace('//', '/')} {_bracketed(step.operand, _level(step.operand) <= level)}"
    return text


def _level(node: tree.Node) -> int:
    """How tightly its last operator binds."""
    if isinstance(node, tree.Binary):
        return _level(node.steps[-1])
    if isinstance(node, tree.Step):
        return 1 if node.op in ("*", "/", "//", "%") else 0 if node.op in ("+", "-") else -1
    return 2


def _bracketed(size: tree.Expr, needs_brackets: bool) -> str:
    return f"({text_of(size)})" if needs_brackets else text_of(size)


def extents_in(formula: Formula) -> list[str]:
    if isinstance(formula, int):
        return []
    return [formula[1]] if formula[0] == "extent" else [*extents_in(formula[1]), *extents_in(formula[2])]


def value_of(formula: Formula, extents: Mapping[str, Any]) -> Any:
    """The extents are integers, or PyTorch's symbols for them."""
    return evaluate(formula, lambda _, name: extents[name])


def multiple_of(formula: Formula, aligned: Mapping[str, int]) -> int:
    """A number that divides the size, if each extent is a multiple of what `aligned` says."""
    if isinstance(formula, int):
        return abs(formula)
    if formula[0] == "extent":
        return aligned.get(formula[1], 1)
    operator, left, right = formula
    a, b = multiple_of(left, aligned), multiple_of(right, aligned)
    if operator in ("div", "quot"):
        return a // b if isinstance(right, int) and a % b == 0 else 1
    return a * b if operator == "mul" else math.gcd(a, b)

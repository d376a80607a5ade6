"""Reads the arguments of an attribute, such as `@launch(2 * WARPS)`: their forms, and constant integers."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from phobos.diagnostics import CompileError
from phobos.syntax import tree
from phobos.syntax.integers import BINARY, FOLDS

_CALLS: dict[str, Callable[[int, int], int]] = {
    "min": min,
    "max": max,
    "cdiv": lambda a, b: FOLDS["div"](a + b - 1, b),
    "round_up": lambda a, b: FOLDS["div"](a + b - 1, b) * b,
}


class AttributeReader:
    def __init__(self, constants: Mapping[str, int]) -> None:
        self.constants = constants  # the names that an integer may use. It grows as attributes declare more.

    def integer(self, expr: tree.Expr) -> int:
        match expr:
            case tree.Constant(value=int(value)):
                return int(value)
            case tree.Name(name=name) if name in self.constants:
                return self.constants[name]
            case tree.Constant():
                cure = "a float can be a scalar parameter, or a `let` in the body"
                raise CompileError(expr.span, f"`{expr.span.text}` is not a constant integer", cure)
            case tree.Name(name=name):
                help = tree.suggestion(name, self.constants)
                help = help or f"give it a value with `@const({name} = ..)` or `@autotune({name} in [..])`"
                raise CompileError(expr.span, f"`{name}` is not a constant", help)
            case tree.Unary(op="-"):
                return -self.integer(expr.operand)
            case tree.Binary() if all(step.op in BINARY for step in expr.steps):
                result = self.integer(expr.first)
                for step in expr.steps:
                    result = int(FOLDS[BINARY[step.op]](result, self.integer(step.operand)))
                    if abs(result) >= 2**63:
                        raise CompileError(expr.span, "this integer does not fit in 64 bits")
                return result
            case tree.Call(args=(a, b)) if expr.callee.name in _CALLS:
                return _CALLS[expr.callee.name](self.integer(a), self.integer(b))
        raise CompileError(expr.span, f"`{expr.span.text}` is not a constant integer")

    def ranged(self, expr: tree.Expr, what: str, low: int, high: int) -> int:
        value = self.integer(expr)
        if not low <= value <= high:
            bound = f"at least {low}" if value < low and high > 2**30 else f"from {low} to {high}"
            raise CompileError(expr.span, f"{what} must be {bound}, not {value}")
        return value

    def positional(self, attribute: tree.Attribute, least: int, most: int) -> list[tree.Expr]:
        if not least <= len(attribute.args) <= most:
            count = f"{least} to {most} arguments" if least < most else ("no arguments", "1 argument")[most]
            raise CompileError(attribute.span, f"`@{attribute.name}` takes {count}")
        for arg in attribute.args:
            if arg.name:
                raise CompileError(arg.span, f"`@{attribute.name}` takes plain values, without names")
        return [arg.value for arg in attribute.args if arg.value]

    def pairs(self, attribute: tree.Attribute) -> list[tuple[tree.Name, tree.Expr]]:
        for arg in attribute.args:
            if not arg.name or not arg.value:
                raise CompileError(arg.span, f"`@{attribute.name}` takes `NAME = value`")
        return [(arg.name, arg.value) for arg in attribute.args if arg.name and arg.value]

    def lists(self, attribute: tree.Attribute) -> list[tuple[tree.Name, tuple[tree.Expr, ...]]]:
        for arg in attribute.args:
            if not arg.name or not arg.choices:
                raise CompileError(arg.span, f"`@{attribute.name}` takes `NAME in [..]`, with at least one value")
        return [(arg.name, arg.choices) for arg in attribute.args if arg.name and arg.choices]

    def word(self, attribute: tree.Attribute, words: tuple[str, ...]) -> str | None:
        for value in self.positional(attribute, 0, 1):
            if not isinstance(value, tree.Name) or value.name not in words:
                raise CompileError(value.span, f"`@{attribute.name}` takes one of {', '.join(words)}")
            return value.name
        return None

"""The syntax tree. Nodes are plain values, so a program can be pickled."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Iterator, Mapping
from typing import Literal

from phobos.diagnostics import Source, Span
from phobos.frozen import frozen


@frozen
class Node:
    span: Span


@frozen
class Expr(Node):
    pass


@frozen
class Constant(Expr):
    value: bool | int | float


@frozen
class String(Expr):
    value: str


@frozen
class Name(Expr):
    name: str


@frozen
class ContextField(Expr):
    field: str  # what follows `ctx.`


@frozen
class Unary(Expr):
    op: str
    operand: Expr


@frozen
class Step(Node):
    """An operator and its right side. The span is the operator's."""

    op: str
    operand: Expr


@frozen
class Binary(Expr):
    """`first`, then each step applied to the result so far. A long sum thus makes a wide tree, not a deep one."""

    first: Expr
    steps: tuple[Step, ...]


@frozen
class Option(Node):
    """`over ctx.lane` in `sum<over ctx.lane>(x)`."""

    name: str
    value: Expr


@frozen
class Call(Expr):
    """Python's `x.f(a, axis=b)` is a call of `.f` on `x` and `a`, with the option `axis`. `x.T` is a call too."""

    callee: Name
    args: tuple[Expr, ...]
    options: tuple[Option, ...] = ()


@frozen
class Range(Node):
    """`start : end`, or `start :+ length`. Either may end with `: step`."""

    start: Expr | None
    end: Expr | None = None
    length: Expr | None = None
    step: Expr | None = None


@frozen
class NewAxis(Node):
    """Python's `None` as a subscript."""


@frozen
class OtherAxes(Node):
    """Python's `...` as a subscript."""


@frozen
class Subscript(Expr):
    base: Expr
    subscripts: tuple[Expr | Range | NewAxis | OtherAxes, ...]


@frozen
class Tuple(Expr):
    items: tuple[Expr, ...]


@frozen
class Conditional(Expr):
    """`then if condition else otherwise`."""

    condition: Expr
    then: Expr
    otherwise: Expr


@frozen
class Lambda(Expr):
    """An inner function, which sees the names of the place where it is defined."""

    definition: FunctionDef


@frozen
class Type(Node):
    kind: Literal["scalar", "tile", "tensor"]
    element: Name
    sizes: tuple[Expr, ...] = ()


@frozen
class Statement(Node):
    pass


Block = tuple[Statement, ...]


@frozen
class Declare(Statement):
    mutable: bool
    name: Name
    type: Type | None
    value: Expr | None


@frozen
class Bind(Declare):
    """A Python name that its block assigns once. It may name a constant, a type, a tuple or a function."""


@frozen
class Assign(Statement):
    target: Expr
    op: str | None  # `+` for `+=`
    value: Expr


@frozen
class For(Statement):
    name: Name
    bounds: tuple[Expr, ...]
    body: Block
    unroll: Expr | None = None
    is_static: bool = False  # `for<const>`


@frozen
class While(Statement):
    condition: Expr
    body: Block


@frozen
class Arm(Node):
    condition: Expr
    body: Block


@frozen
class If(Statement):
    arms: tuple[Arm, ...]  # the `if`, then each `else if`
    otherwise: Block = ()


@frozen
class Jump(Statement):
    kind: str  # `break`, `continue` or `return`


@frozen
class Evaluate(Statement):
    value: Expr


@frozen
class Unparsed(Statement):
    """What is left of a statement with a syntax error. Only the program of a `ParseError` has any."""

    declared: tuple[str, ...]
    mentioned: tuple[str, ...]
    blocks: tuple[Block, ...]


@frozen
class Argument(Node):
    """An attribute's argument: `value`, `name = value` or `name in [choices]`."""

    name: Name | None
    value: Expr | None = None
    choices: tuple[Expr, ...] | None = None


@frozen
class Listed(Argument):
    """Choices that are never read as a range, as `ph.tuned` gives them."""


@frozen
class FloatDefault(Argument):
    """An argument of `@const`, for Python's `*, eps: float = 1e-5`. Its value is one `Constant`, even if negative."""


@frozen
class Attribute(Node):
    name: str
    args: tuple[Argument, ...] = ()


@frozen
class ParameterDef(Node):
    name: str
    type: Type
    is_optional: bool = False  # a tensor that may be None


@frozen
class KernelDef(Node):
    name: str
    attributes: tuple[Attribute, ...]
    parameters: tuple[ParameterDef, ...]
    body: Block


@frozen
class FunctionDef(Node):
    name: str
    parameters: tuple[str, ...]
    body: Expr | Block


@frozen
class ValueFunction(FunctionDef):
    """A Python function with statements before its `return`. Its block ends with the value, as an `Evaluate`."""


@frozen(eq=False)
class Program:
    source: Source
    kernels: dict[str, KernelDef]
    functions: Mapping[str, FunctionDef]
    unparsed: tuple[str, ...] = ()  # the functions that were left out for a syntax error


def walk(root: Node | Block) -> Iterator[Node]:
    """Every node under `root`, in no special order."""
    stack: list[object] = [root]
    while stack:
        item = stack.pop()
        if isinstance(item, tuple):
            stack.extend(item)
        elif isinstance(item, Node):
            yield item
            stack.extend(vars(item).values())


def blocks_of(statement: Statement) -> tuple[Block, ...]:
    match statement:
        case For() | While():
            return (statement.body,)
        case If():
            return (*(arm.body for arm in statement.arms), statement.otherwise)
        case Unparsed():
            return statement.blocks
    return ()


def suggestion(name: str, known: Iterable[str], prefix: str = "", likeness: float = 0.6) -> str | None:
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    nearest = difflib.get_close_matches(name.lower(), by_lower_case, n=1, cutoff=likeness)
    return f"did you mean `{prefix}{by_lower_case[nearest[0]]}`?" if nearest else None

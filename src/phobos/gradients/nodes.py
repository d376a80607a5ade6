"""The graph that derivation works on: a kernel's values as pure expressions, with symbolic sizes.

The tile IR is of one variant, and its ops stand in an order. Derivation moves values between loops and kernels and
gives them other tile sizes, so it needs neither. Equal expressions are one node, and `is` compares them.

    op                      args                          attr
    const                                                 the number
    symbol                                                a `Symbol` that is fixed for a launch
    var                     its sizes                     a `Symbol`: a position in the grid, a counter or a carry
    add, exp, gelu, ..      the operands
    iota                    size                          axis
    broadcast, reshape      source, sizes
    permute                 source                        the order of the axes
    reduce, flip            source                        (kind, axis); axis
    scan                    sources                       (kind, axis, reverse). A kind may be (a `Combiner`, which).
    extract, insert         source, starts, sizes; source, part, starts
    take, argsort           source, positions; source     (axis,), (axis, descending)
    element                 a [1, 1] tile
    dot                     a, b
    span, pick              start, length, step, low, high; ids, low, high
    place                   a span or a pick for each axis    a `Tensor`
    load, get               place; place, guard
    range                   counter, low, high, step, limits
    fold                    range, term                   `sum`, `max` or `min`
    sums                    range, terms
    loop                    range, carries, firsts, nexts
    result                  sums or loop                  which
    sink                    place, value, guard           whether it adds. It stands for sum(cotangent * value).
    known                   expression, value             derivatives follow the first, and values come from the second
    saved                   the vars it depends on, sizes     what the forward kernel must store

An axis counts from the last, as -1.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal
from weakref import WeakValueDictionary

from phobos.check.values import Site
from phobos.diagnostics import CompileError, LaunchError
from phobos.dtypes import DType
from phobos.frozen import frozen

INDEX = DType("index", "int", 0)  # narrower than any other, so that it never widens a tile
LOOPS = ("fold", "sums", "loop")
_STRUCTURAL = {
    "const", "symbol", "var", "none", "iota", "broadcast", "reshape", "permute", "reduce", "scan", "flip", "extract",
    "insert", "element", "dot", "span", "pick", "place", "take", "argsort", "load", "get", "range", "fold", "sums",
    "loop", "result", "sink", "known", "saved",
}  # fmt: skip


class NoGradient(CompileError, LaunchError):
    """The kernel has something that derivation has no rule for."""


SECOND_DERIVATIVE = "this is a second derivative, of the kernel's own gradient"


def refusal(site: Site | None, reason: str, cure: str | None = None) -> NoGradient:
    own = "give the kernel a rule of your own with `@kernel.backward`"
    help = f"{cure}, or {own}" if cure else own
    message = f"no gradient can be derived: {site.prefix if site else ''}{reason}"
    return NoGradient(site.span if site else None, message, help, site.notes if site else ())


@dataclass(eq=False)
class Symbol:
    name: str
    kind: Literal["extent", "constant", "scalar", "size", "counter", "carry", "cotangent"]
    is_natural: bool = False  # it is never negative
    is_falling: bool = False  # a counter that takes its values from the last, in steps of 1
    is_stride: bool = False  # an extent that counts partial sums, and the CTAs that make them
    below: Node | None = None  # it is less than this
    size: Node | None = None  # the value of a `size` in the forward kernel, or of a `constant` that has only one


@dataclass(eq=False)
class Tensor:
    name: str
    dtype: DType
    shape: tuple[Node, ...]


@dataclass(eq=False)
class Combiner:
    """The function of a scan: vars for its left values and its right ones, and what it gives."""

    name: str
    args: tuple[Node, ...]
    results: tuple[Node, ...]


Shape = tuple["Node", ...]


class Node:
    """Made only by `make`. `name` is the author's, and `site` is where they wrote it."""

    __slots__ = ("__weakref__", "args", "attr", "dtype", "free", "is_literal", "name", "op", "serial", "shape", "site")
    op: str
    args: tuple[Node, ...]
    attr: Any
    dtype: DType
    shape: Shape  # empty for a scalar, and else as the tile IR has it
    free: frozenset[Symbol]  # the vars that it depends on
    is_literal: bool  # nothing in it is particular to one kernel, so it takes no name
    serial: int
    name: str | None
    site: Site | None

    @property
    def is_elementwise(self) -> bool:
        return self.op not in _STRUCTURAL

    def named(self, name: str | None, site: Site | None = None) -> Node:
        """The first name and site stay."""
        if not self.is_literal:
            self.name, self.site = self.name or name, self.site or site
        return self

    def __repr__(self) -> str:
        if self.op in ("const", "symbol", "var"):
            return str(getattr(self.attr, "name", self.attr))
        attr = "" if self.attr is None else f"<{getattr(self.attr, 'name', self.attr)}>"
        return f"{self.op}{attr}({', '.join(arg.name or repr(arg) for arg in self.args)})"


_interned: WeakValueDictionary[Any, Node] = WeakValueDictionary()
_serials = itertools.count()


def make(op: str, args: Iterable[Node], dtype: DType, shape: Shape = (), attr: Any = None) -> Node:
    args = tuple(args)
    key = op, tuple(arg.serial for arg in args), dtype, repr(attr) if op == "const" else attr
    if (node := _interned.get(key)) is not None:
        return node
    node = _interned[key] = Node()
    node.op, node.args, node.attr, node.dtype, node.shape = op, args, attr, dtype, shape
    node.name, node.site, node.serial = None, None, next(_serials)
    node.is_literal = not isinstance(attr, Symbol | Tensor) and all(arg.is_literal for arg in args)
    if op == "var":
        node.free = frozenset([attr])
    else:
        node.free = frozenset().union(*(arg.free for arg in args)) - bound_by(node)
    return node


def loop_parts(loop: Node) -> tuple[Node, Shape, Shape, Shape]:
    """Its range, its carries, their first values and their next ones."""
    count, rest = (len(loop.args) - 1) // 3, loop.args[1:]
    return loop.args[0], rest[:count], rest[count : 2 * count], rest[2 * count :]


def bound_by(node: Node) -> frozenset[Symbol]:
    if node.op == "range":
        return node.args[0].free
    if node.op not in LOOPS:
        return frozenset()
    carries = loop_parts(node)[1] if node.op == "loop" else ()
    return frozenset(var.attr for var in (node.args[0].args[0], *carries))


def walk(roots: Iterable[Node], enters: Callable[[Node], bool] = lambda node: True) -> Iterator[Node]:
    """Each node once, operands first. It does not look into the nodes that `enters` refuses."""
    seen, stack = set[Node](), [(root, False) for root in reversed(list(roots))]
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            yield node
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            if enters(node):
                stack += [(arg, False) for arg in reversed(node.args)]


def contains(root: Node, *ops: str) -> bool:
    return any(node.op in ops for node in walk([root]))


def is_launch_constant(node: Node) -> bool:
    """Whether the launcher can work it out from sizes and integer scalars."""
    allowed = ("const", "symbol", "add", "sub", "mul", "div", "rem", "neg", "min", "max", "cdiv")
    return all(part.op in allowed and part.dtype == INDEX for part in walk([node]))


@frozen
class Store:
    """`loops` are ranges or loops around it, from the outermost."""

    place: Node
    value: Node
    guard: Node
    loops: tuple[Node, ...] = ()
    adds: bool = False
    site: Site | None = None

    @property
    def tensor(self) -> Tensor:
        tensor: Tensor = self.place.attr
        return tensor

    @property
    def nodes(self) -> tuple[Node, ...]:
        return *self.loops, self.guard, self.place, self.value

    def with_nodes(self, change: Callable[[Node], Node]) -> Store:
        loops = tuple(map(change, self.loops))
        return Store(change(self.place), change(self.value), change(self.guard), loops, self.adds, self.site)

"""What has been lifted of a kernel so far: its parameters, a node for each value, and its stores."""

from __future__ import annotations

from dataclasses import dataclass, field

from xdsl.ir import SSAValue

from phobos.check.context import site_of
from phobos.contract import Formula
from phobos.dtypes import DType
from phobos.frozen import frozen
from phobos.gradients import build
from phobos.gradients.build import NONE, TRUE
from phobos.gradients.equal_sizes import size_in_forward
from phobos.gradients.nodes import (
    INDEX,
    Node,
    NoGradient,
    Shape,
    Store,
    Symbol,
    Tensor,
    refusal,
)
from phobos.gradients.rewriting import Rewriter
from phobos.gradients.shapes import ONE, long_axes
from phobos.gradients.tracing import Traced
from phobos.ir.types import dtype_of, shape_of


@dataclass
class Forward:
    traced: Traced
    parameters: dict[str, Tensor | Node] = field(default_factory=dict)
    extents: dict[str, Node] = field(default_factory=dict)
    blocks: dict[int, Node] = field(default_factory=dict)  # the vars for `ctx.block`, by axis
    counts: dict[int, Node] = field(default_factory=dict)  # the symbols for `ctx.blocks`
    stores: list[Store] = field(default_factory=list)

    def rewrite(self, rewriter: Rewriter) -> None:
        self.stores = [store.with_nodes(rewriter) for store in self.stores]


@frozen
class View:
    """A tensor, with the edges and the picks of each axis."""

    tensor: Tensor
    edges: tuple[tuple[Node, Node], ...]
    picks: tuple[Node | None, ...]


class Lifted:
    def __init__(self, traced: Traced) -> None:
        self.traced, self.forward, self.index = traced, Forward(traced), traced.kernel.index
        self.values: dict[SSAValue, Node] = {}
        self.views: dict[SSAValue, View] = {}
        self.buffers: dict[SSAValue, Node] = {}
        self.guard, self.op = TRUE, traced.kernel.func
        for parameter, arg in zip(traced.kernel.parameters, traced.kernel.body.args, strict=False):
            if parameter.shape is None:
                dtype = INDEX if parameter.dtype.kind in ("int", "uint") else parameter.dtype
                scalar = build.symbol(Symbol(parameter.name, "scalar"), dtype)
                self.forward.parameters[parameter.name] = self.values[arg] = scalar
                continue
            sizes = enumerate(parameter.shape)
            shape = tuple(self.extent(size) if isinstance(size, str) else traced.size(arg, at) for at, size in sizes)
            tensor = self.forward.parameters[parameter.name] = Tensor(parameter.name, parameter.dtype, shape)
            self.views[arg] = View(tensor, ((NONE, NONE),) * len(shape), (None,) * len(shape))

    def extent(self, name: str) -> Node:
        if name in self.traced.header.formulas:
            return self.formula(self.traced.header.formulas[name])
        return self.forward.extents.setdefault(name, build.symbol(Symbol(name, "extent", is_natural=True)))

    def formula(self, formula: Formula) -> Node:
        if isinstance(formula, int):
            return build.const(formula)
        if formula[0] == "extent":
            return self.extent(formula[1])
        return build.apply(formula[0], *map(self.formula, formula[1:]))

    def refuse(self, reason: str, cure: str | None = None) -> NoGradient:
        return refusal(site_of(self.op), reason, cure)

    def unknown(self) -> NoGradient:
        if self.op.name.removeprefix("tile.") in ("shuffle", "vote", "get_run", "set_run", "word"):
            return self.refuse("this is per-thread code", "write it in tiles")
        return self.refuse(f"there is no rule for `{site_of(self.op).span.text}`")

    def shape(self, value: SSAValue) -> Shape:
        """With a new symbol for each long axis."""
        sizes = [self.traced.size(value, axis) for axis in range(len(shape_of(value)))]
        return tuple(size if size is ONE else build.symbol(Symbol("", "size", True, size=size)) for size in sizes)

    def dtype(self, value: SSAValue) -> DType:
        return INDEX if dtype_of(value) == self.index and not shape_of(value) else dtype_of(value)

    def fitted(self, node: Node, value: SSAValue) -> Node:
        """The node in the shape of the value. Axes that stay as they are keep their symbols."""
        shape, old = list(self.shape(value)), [size for size in node.shape if size is not ONE]
        axes = long_axes(tuple(shape))
        for pairs in zip(axes, old, strict=False), zip(axes[::-1], old[::-1], strict=False):
            for axis, size in pairs:
                if size_in_forward(shape[axis]) != size_in_forward(size):
                    break
                shape[axis] = size
            if len(axes) == len(old) and [shape[axis] for axis in axes] == old:
                break
        return build.reshape(node, tuple(shape))

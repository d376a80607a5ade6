"""Turns a kernel's tile IR into the graph: its stores, each with the expression of its value.

A branch becomes `where` on its values and a guard on its stores. A subscripted tile becomes a value again. Each long
axis gets a `size` symbol, which axes share if they must be equal, so that `BR` can change where an equal `128` stays.
An op that is not listed here has no rule, and is refused.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from xdsl.dialects import arith, scf
from xdsl.ir import Block, Operation, SSAValue

from phobos.analysis.steps import picks_of
from phobos.check.context import site_of
from phobos.contract import Formula
from phobos.dtypes import F32, I32, I64, DType
from phobos.gradients import build, library, picked_tiles
from phobos.gradients.build import NONE, ONE, TRUE, ZERO
from phobos.gradients.integers import Poly, at_least_zero, inequality, is_position, poly, proves
from phobos.gradients.nodes import (
    INDEX,
    Combiner,
    Node,
    NoGradient,
    Shape,
    Store,
    Symbol,
    Tensor,
    loop_parts,
    refusal,
    walk,
)
from phobos.gradients.spelling import can_spell
from phobos.gradients.tracing import Traced
from phobos.ir.builder import constant_of
from phobos.ir.tile import folds, ops, shapes, sorting, threads
from phobos.ir.types import dtype_of, memory_of, shape_of
from phobos.ir.walking import accesses_in


@dataclass
class Forward:
    traced: Traced
    parameters: dict[str, Tensor | Node] = field(default_factory=dict)
    extents: dict[str, Node] = field(default_factory=dict)
    blocks: dict[int, Node] = field(default_factory=dict)  # the vars for `ctx.block`, by axis
    counts: dict[int, Node] = field(default_factory=dict)  # the symbols for `ctx.blocks`
    stores: list[Store] = field(default_factory=list)

    def rewrite(self, rewriter: build.Rewriter) -> None:
        self.stores = [store.with_nodes(rewriter) for store in self.stores]


def lift(traced: Traced) -> Forward:
    lifter = _Lifter(traced)
    lifter.run(traced.kernel.body)
    forward = lifter.forward
    forward.rewrite(build.Rewriter(_equal_sizes(forward.stores)))
    return forward


@dataclass(frozen=True)
class _View:
    """A tensor, with the edges and the picks of each axis."""

    tensor: Tensor
    edges: tuple[tuple[Node, Node], ...]
    picks: tuple[Node | None, ...]


class _Lifter:
    def __init__(self, traced: Traced) -> None:
        self.traced, self.forward, self.index = traced, Forward(traced), traced.kernel.index
        self.values: dict[SSAValue, Node] = {}
        self.views: dict[SSAValue, _View] = {}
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
            self.views[arg] = _View(tensor, ((NONE, NONE),) * len(shape), (None,) * len(shape))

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
        axes = build.long_axes(tuple(shape))
        for pairs in zip(axes, old, strict=False), zip(axes[::-1], old[::-1], strict=False):
            for axis, size in pairs:
                if _forward_size(shape[axis]) != _forward_size(size):
                    break
                shape[axis] = size
            if len(axes) == len(old) and [shape[axis] for axis in axes] == old:
                break
        return build.reshape(node, tuple(shape))

    def run(self, block: Block) -> list[Node]:
        """Gives what the block yields."""
        for op in block.ops:
            self.op = op
            if isinstance(op, scf.YieldOp):
                return [self.values[value] for value in op.operands]
            results = self.lift(op, [self.values.get(value, NONE) for value in op.operands])
            for value, node in zip(op.results, [results] if isinstance(results, Node) else results, strict=False):
                self.values[value] = node.named(self.traced.names.get(value), site_of(op))
        return []

    def lift(self, op: Any, args: list[Node]) -> Node | Sequence[Node]:
        match op:
            case arith.ConstantOp():
                number, dtype = constant_of(op.result), dtype_of(op.result)
                assert number is not None
                fixed = build.const(number, INDEX if dtype.kind == "int" else dtype)
                return self.traced.formulas.get((op.result, -1), fixed)
            case ops.ContextOp():
                return self.context(op.field.data)
            case ops.ExtentOp():
                return self.extent(op.extent.data)
            case ops.ElementwiseOp():
                return self.elementwise(op, args)
            case ops.IotaOp():
                return build.iota(op.axis.value.data, self.shape(op.result)[op.axis.value.data])
            case ops.ReduceOp():
                return build.reduce(op.kind.data, args[0], op.axis.value.data)
            case folds.ScanOp() | folds.FoldOp():
                return self.scan(op, args)
            case ops.TransposeOp():
                return build.permute(args[0], op.order)
            case shapes.FlipOp():
                return build.flip(args[0], op.axis.value.data)
            case shapes.ConcatOp():
                return self.concat(op, args)
            case sorting.TakeOp():
                return build.take(args[0], args[1], op.axis.value.data)
            case sorting.SortOp():
                axis, order = op.axis.value.data, op.order.data
                keys = build.neg(build.widened(args[0])) if order == "numbers_first" else args[0]
                positions = build.argsort(keys, axis, order == "descending")
                if op.kept < op.length:
                    sizes = build.with_size(positions.shape, axis, build.size_at(self.shape(op.keys), axis))
                    positions = build.extract(positions, (ZERO,) * len(positions.shape), sizes)
                return build.take(args[0], positions, axis), positions
            case ops.ReshapeOp():
                return self.fitted(args[0], op.result)
            case ops.DotOp() if not op.negate:
                product = build.dot(args[0], args[1])
                if build.number_of(args[2]) != 0:
                    product = build.add(build.widened(args[2]), product)
                return build.convert(product, dtype_of(op.result))
            case scf.IfOp():
                return self.branch(op, args[0])
            case scf.ForOp():
                return self.loop(op, args)
            case scf.WhileOp():
                raise self.refuse("this loop's count of iterations is not known", "write a `for` with no `break`")
            case ops.WithinOp() | threads.PrintOp() | threads.AssertOp() | threads.BarrierOp():
                return ()
        return () if op.name == "func.return" else self.access(op, args)

    def scan(self, op: folds.ScanOp | folds.FoldOp, args: list[Node]) -> list[Node]:
        """A fold is the last of a scan. A scalar that the function captures is one more tile, which it passes on."""
        axis, count, shape = op.axis.value.data, len(op.outs), args[0].shape
        if op.kind:
            results = [build.scan(op.kind, args[0], axis, op.is_reverse)]
        else:
            names = [f"{'abcdefgh'[at % 8] * (1 + at // 8)}{side}" for side in (1, 2) for at in range(len(args))]
            sides = [build.var(Symbol(name, "carry"), arg.dtype) for name, arg in zip(names, args * 2, strict=True)]
            left, right, function = sides[: len(args)], sides[len(args) :], op.combiner.data
            self.values.update(zip(function.arguments, (*left[:count], *right[:count], *left[count:]), strict=True))
            for step in function.steps:
                self.values[step.results[0]] = self.lift(step, [self.values[value] for value in step.operands])  # type: ignore[assignment]
            combiner = Combiner(
                "combine", tuple(sides), (*(self.values[value] for value in function.results), *left[count:])
            )
            sources = [build.broadcast(arg, shape) for arg in args]
            results = [build.scans(combiner, at, sources, axis, op.is_reverse) for at in range(count)]
        if isinstance(op, folds.ScanOp):
            return results
        starts = tuple((_forward_size(shape[axis]) - 1).node if at == axis else ZERO for at in range(-len(shape), 0))
        sizes = tuple(ONE if at == axis else shape[at] for at in range(-len(shape), 0))
        return [build.extract(result.named(None, site_of(op)), starts, sizes) for result in results]

    def concat(self, op: shapes.ConcatOp, parts: list[Node]) -> Node:
        axis, shape = op.axis.value.data, self.shape(op.result)
        whole, start = build.full(0, parts[0].dtype, build.with_size(parts[0].shape, axis, shape[axis])), poly(0)
        for part in parts:
            whole = build.insert(whole, part, tuple(start.node if at == axis else ZERO for at in range(-len(shape), 0)))
            start += _forward_size(build.size_at(part.shape, axis))
        return whole

    def context(self, name: str) -> Node:
        kind, _, letter = name.partition(".")
        if kind not in ("block", "blocks"):
            raise self.refuse("this is per-thread code", "write it in tiles")
        axis = "xyz".index(letter) if letter in "xyz" else int(letter)
        if axis not in self.forward.blocks:
            self.forward.blocks[axis] = build.var(Symbol(f"block_{letter}", "counter", is_natural=True))
            self.forward.counts[axis] = build.symbol(Symbol(f"blocks_{letter}", "scalar", is_natural=True))
        return (self.forward.blocks if kind == "block" else self.forward.counts)[axis]

    def elementwise(self, op: ops.ElementwiseOp, args: list[Node]) -> Node:
        fn, dtype, first = op.fn.data, self.dtype(op.result), args[0]
        if fn == "copy":
            return build.broadcast(build.convert(first, dtype), self.shape(op.result))
        if fn == "convert" and first.dtype == INDEX and (dtype == INDEX or (dtype == I32 and self.is_small(first))):
            return first
        if fn == "distance":
            return build.sub(*args)
        if fn == "from_e2m1":  # no built-in decodes one code, so the backward kernel does it by its bits
            spread = build.apply("shr", build.apply("shl", first, build.const(28)), build.const(6))
            small = build.apply("bitcast", build.apply("and", spread, build.const(-0x7E400000)), dtype=F32)
            return build.mul(small, build.const(2.0**126, F32))
        if not (can_spell(fn) or library.has_slopes(fn) or fn in library.PLAIN_CALLS):
            raise self.unknown()
        node = build.apply(fn, *args, dtype=dtype)
        has_distance = any(_is_distance(part) for operand in op.operands for part in _with_operands(operand))
        if has_distance and (form := inequality(build.bare(node))) is not None:
            return build.broadcast(TRUE if proves(form) else at_least_zero(form), node.shape)
        return node

    def is_small(self, scalar: Node) -> bool:
        """Whether it makes no difference to a tile that meets this index if it is cut to 32 bits first."""
        wide = [self.forward.parameters[p.name] for p in self.traced.kernel.parameters if p.dtype == I64]
        is_from_i64 = any((node.attr if node.op == "place" else node) in wide for node in walk([scalar]))
        return self.index == I32 or (is_position(poly(scalar)) and not is_from_i64)

    def branch(self, op: scf.IfOp, test: Node) -> list[Node]:
        guard, buffers, outcomes = self.guard, self.buffers, []
        for region, holds in zip(op.regions, (test, build.apply("not", test)), strict=True):
            self.guard, self.buffers = build.all_of([guard, holds]), dict(buffers)
            values = self.run(region.block) if region.blocks else []
            outcomes.append([*values, *(self.buffers[buffer] for buffer in buffers)])
        merged = [build.select(test, *pair).named(None, site_of(op)) for pair in zip(*outcomes, strict=True)]
        self.guard, self.buffers = guard, dict(zip(buffers, merged[len(op.results) :], strict=True))
        return merged

    def loop(self, op: scf.ForOp, args: list[Node]) -> list[Node]:
        (low, high, step), names, (given, *carried) = args[:3], self.traced.names, op.body.block.args
        # A loop of fixed length from a moving start counts from 0, so that its counter is independent of the others.
        is_relative = bool(low.free) and not (poly(high) - low).free
        counter = build.var(Symbol(names.get(given, "i"), "counter", is_relative or proves(poly(low))))
        self.values[given] = build.add(low, counter) if is_relative else counter
        if is_relative:
            low, high = ZERO, (poly(high) - low).node
        counter.attr.below = high if step is ONE and not high.free else None
        changed = [access.root for access in accesses_in(op) if access.writes and access.root in self.buffers]
        changed = list(dict.fromkeys(changed))
        firsts = [*args[3:], *(self.buffers[buffer] for buffer in changed)]
        titles = [names.get(value) for value in op.results] + [None] * len(changed)
        dtypes = [*map(self.dtype, op.results), *map(dtype_of, changed)]
        carries = [
            build.var(Symbol(title or first.name or "carry", "carry"), dtype, first.shape)
            for title, first, dtype in zip(titles, firsts, dtypes, strict=True)
        ]
        self.values.update(zip(carried, carries, strict=False))
        self.buffers.update(zip(changed, carries[len(carried) :], strict=True))
        stores, count = self.forward.stores, len(self.forward.stores)
        nexts = [*self.run(op.body.block), *(self.buffers[buffer] for buffer in changed)]
        over = build.loop_range(counter, low, high, step).named(None, site_of(op))
        loop = build.loop(over, carries, firsts, nexts).named(None, site_of(op))
        stores[count:] = [replace(store, loops=(loop, *store.loops)) for store in stores[count:]]
        results = [build.result(loop, position) for position in range(len(carries))]
        self.buffers.update(zip(changed, results[len(carried) :], strict=True))
        return results

    def access(self, op: Any, args: list[Node]) -> Node | Sequence[Node]:
        if isinstance(op, ops.AllocOp):
            sizes = [self.traced.size(op.result, axis) for axis in range(len(memory_of(op.result).shape))]
            shape = [size if size is ONE else build.symbol(Symbol("", "size", True, size=size)) for size in sizes]
            self.buffers[op.result] = build.full(0, dtype_of(op.result), build.tile_shape(shape))
            return ()
        memory = op.operands[0] if op.operands else None
        if memory is not None and picks_of(memory)[0] in self.buffers:
            return self.buffer_access(op, args)
        if memory not in self.views:
            raise self.unknown()
        view = self.views[memory]
        rank = len(view.tensor.shape)
        starts = args[1 : 1 + rank]
        match op:
            case ops.FlatOp() if not rank:
                self.views[op.result] = view
            case ops.WindowOp():
                lows = [NONE if low is ZERO else low for low in starts]
                highs = zip(args[1 + rank :], view.tensor.shape, strict=True)
                edges = zip(lows, [NONE if high is size else high for high, size in highs], strict=True)
                self.views[op.result] = replace(view, edges=tuple(edges))
            case ops.PickOp():
                picks = [args[1] if axis == op.axis.value.data else ids for axis, ids in enumerate(view.picks)]
                self.views[op.result] = replace(view, picks=tuple(picks))
            case ops.LoadOp():
                place = self.place(view, op, starts, self.shape(op.result))
                numbers = [at if constant_of(at) is None else constant_of(at) for at in op.offsets]
                loaded = build.load(place).named(self.traced.names.get((op.memory, *numbers)), site_of(op))
                return self.fitted(loaded, op.result)
            case ops.GetOp():
                return build.get(build.place(view.tensor, [build.span(at, ONE) for at in starts]), self.guard)
            case ops.GatherOp():
                long = [size for size in args[1].shape if size is not ONE]
                count = long[0] if len(long) == 1 else build.const(build.known_size(_product(args[1].shape)))
                if count is build.const(-1):
                    raise self.refuse("the positions of this `gather` have two tuned sizes", "use `pick`")
                cuts = [*[build.span(ZERO, ONE)] * (rank - 1), build.pick(build.reshape(args[1], (ONE, count)))]
                return build.reshape(build.load(build.place(view.tensor, cuts)).named(None, site_of(op)), args[1].shape)
            case ops.StoreOp() if op.update in (None, "add"):
                self.store(self.place(view, op, starts, args[-1].shape), args[-1], op.update == "add")
            case ops.SetOp() if not op.per_thread:
                self.store(build.place(view.tensor, [build.span(at, ONE) for at in starts]), args[-1], False)
            case threads.AtomicOp() if op.kind.data == "add" and not any(old.uses for old in op.old):
                if any(size is not ONE for size in view.tensor.shape[:-1]) or "per_thread" in op.attributes:
                    raise self.refuse("this adds at a flat position", "add to a slice: `atomic_add(T[i, j :+ 1], x)`")
                cuts = [build.span(at, ONE) for at in (*[ZERO] * (rank - 1), args[-2])][:rank]
                self.store(build.place(view.tensor, cuts), args[-1], True)
            case _:
                raise self.unknown()
        return ()

    def place(self, view: _View, op: ops.SliceOp, starts: list[Node], shape: Shape) -> Node:
        if op.attributes.keys() - {"axes", "atomic"}:
            raise self.unknown()
        lengths = dict(zip(op.axes, shape, strict=True))
        cuts = [
            _picked(ids, edges) if ids else build.span(start, lengths.get(axis, ONE), ONE, *edges)
            for axis, (start, edges, ids) in enumerate(zip(starts, view.edges, view.picks, strict=True))
        ]
        return build.place(view.tensor, cuts)

    def store(self, place: Node, value: Node, adds: bool) -> None:
        sizes = iter(size for size in value.shape if size is not ONE)
        shape = tuple(size if size is ONE else next(sizes) for size in place.shape)
        value = build.reshape(build.convert(value, place.dtype), shape)
        self.forward.stores.append(Store(place, value, self.guard, (), adds, site_of(self.op)))

    def buffer_access(self, op: Any, args: list[Node]) -> Node | Sequence[Node]:
        if isinstance(op, ops.PickOp):
            return ()
        memory, picked = picks_of(op.operands[0])
        whole, rank = self.buffers[memory], len(memory_of(memory).shape)
        picks = {
            axis - rank: self.values[pick.ids] for axis, pick in picked.items() if axis - rank >= -len(whole.shape)
        }
        if not isinstance(op, ops.LoadOp | ops.StoreOp | ops.GetOp | ops.SetOp):
            raise self.unknown()
        if op.attributes.keys() - {"axes"}:
            raise self.unknown()
        starts = (ZERO, ZERO, *args[1 : 1 + len(op.offsets)])[-len(whole.shape) :]
        if isinstance(op, ops.GetOp):
            return build.element(build.extract(whole, starts, (ONE,) * len(starts)))
        given = self.shape(op.result) if isinstance(op, ops.LoadOp) else args[-1].shape
        pairs = zip(whole.shape, (*[ONE] * len(starts), *given)[-len(starts) :], strict=True)
        sizes = tuple(own if _forward_size(own) == _forward_size(size) else size for own, size in pairs)
        sizes = tuple(whole.shape[axis] if axis in picks else size for axis, size in enumerate(sizes, -len(sizes)))
        if len(picks) < len(picked):
            raise self.unknown()
        if isinstance(op, ops.LoadOp):
            return picked_tiles.read(build.extract(whole, starts, sizes), picks)
        part = build.broadcast(build.convert(args[-1], whole.dtype), (ONE, ONE))
        if picks:
            cuts = {axis: _picked(ids, (NONE, NONE)) for axis, ids in picks.items()}
            if any(cut.op != "span" for cut in cuts.values()):
                raise self.refuse("several of these ids may be equal", "assign a slice with a step, or use `where`")
            steps = {axis: (cut.args[0], cut.args[2]) for axis, cut in cuts.items()}
            part = picked_tiles.written(build.extract(whole, starts, sizes), part, steps)
        self.buffers[memory] = part if sizes == whole.shape else build.insert(whole, part, starts)
        self.buffers[memory].named(self.traced.names.get((memory, *[0] * len(op.offsets))), site_of(op))
        return ()


def _forward_size(size: Node) -> Poly:
    return poly(size.attr.size if size.op == "symbol" and size.attr.kind == "size" else size)


def _picked(ids: Node, edges: tuple[Node, Node]) -> Node:
    """Ids that are evenly spaced are a slice with a step."""
    step, start = poly(ids).split(build.iota(-1, ids.shape[-1])) or (poly(0), poly(0))
    if step.constant and not start.node.shape:
        return build.span(start.node, ids.shape[-1], build.const(step.constant), *edges)
    return build.pick(ids, *edges)


def _product(shape: Shape) -> Node:
    return shape[0] if len(shape) == 1 else build.mul(shape[0], _product(shape[1:]))


def _is_distance(value: SSAValue) -> bool:
    return isinstance(value.owner, ops.ElementwiseOp) and value.owner.fn.data == "distance"


def _with_operands(value: SSAValue) -> Sequence[SSAValue]:
    return [value, *value.owner.operands] if isinstance(value.owner, Operation) else [value]


def _links(node: Node) -> Iterator[tuple[Node, Node]]:
    """Pairs of sizes that are of one axis."""
    pairs: list[tuple[Shape, Shape]] = []
    if node.is_elementwise or node.op in ("broadcast", "insert", "take", "scan"):
        pairs = [(arg.shape, node.shape) for arg in node.args]
    elif node.op == "dot":
        a, b = (arg.shape for arg in node.args)
        pairs = [(a[-1:], b[-2:-1]), (a[:-2], b[:-2])]
    elif node.op == "loop":
        _, carries, _, nexts = loop_parts(node)
        pairs = [(carry.shape, value.shape) for carry, value in zip(carries, nexts, strict=True)]
    for left, right in pairs:
        yield from zip(left[::-1], right[::-1], strict=False)


def _equal_sizes(stores: Sequence[Store]) -> dict[Node, Node]:
    """One symbol for each class of axes. Slices that move with the same counters, and are as long, share one too."""
    parents: dict[Node, Node] = {}
    moving: dict[Hashable, Node] = {}

    def root(size: Node) -> Node:
        while size in parents:
            size = parents[size]
        return size

    links = [pair for store in stores for pair in zip(store.place.shape, store.value.shape, strict=True)]
    for node in walk(node for store in stores for node in store.nodes):
        links += _links(node)
        for axis, cut in enumerate(node.args if node.op == "place" else ()):
            if cut.op == "span":
                start, length = cut.args[:2]
                key = start.free or (node.attr, axis), _forward_size(length)
                links.append((moving.setdefault(key, length), length))
    for pair in links:
        a, b = map(root, pair)
        if a is not b and a.op == b.op == "symbol" and _forward_size(a) == _forward_size(b):
            parents[b] = a
    return {size: root(size) for size in parents}

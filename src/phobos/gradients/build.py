"""Makes nodes, and simplifies each as it is made."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence

from phobos.dtypes import BOOL, F32, I32, DType
from phobos.gradients.nodes import INDEX, Combiner, Node, Shape, Symbol, Tensor, make
from phobos.gradients.shapes import ONE, joint_shape, known_size, long_axes, moved_axes, size_at, tile_shape, with_size
from phobos.syntax.integers import FOLDS

COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")


def const(number: int | float, dtype: DType = INDEX) -> Node:
    return make("const", (), dtype, (), float(number) if dtype.is_float else int(number))


ZERO, TRUE, FALSE = const(0), const(1, BOOL), const(0, BOOL)
NONE = make("none", (), INDEX)  # for a window's edge that is the tensor's own


def symbol(of: Symbol, dtype: DType = INDEX) -> Node:
    return make("symbol", (), dtype, (), of)


def var(of: Symbol, dtype: DType = INDEX, shape: Shape = ()) -> Node:
    return make("var", shape, dtype, shape, of)


def bare(node: Node) -> Node:
    return node.args[0] if node.op == "broadcast" else node


def number_of(node: Node) -> int | float | None:
    """If all its elements are one constant."""
    node = bare(node)
    return node.attr if node.op == "const" else None


def broadcast(node: Node, shape: Shape) -> Node:
    node = bare(node)
    node = node.args[0] if node.op == "element" and shape else node
    shape = joint_shape([node.shape, shape])
    return node if node.shape == shape else make("broadcast", (node, *shape), node.dtype, shape)


def full(number: float, dtype: DType, shape: Shape) -> Node:
    return broadcast(const(number, dtype), shape)


def iota(axis: int, size: Node) -> Node:
    shape = with_size((), axis, size)
    return full(0, I32, shape) if size is ONE else make("iota", [size], I32, shape, axis)


def apply(fn: str, *args: Node, dtype: DType | None = None) -> Node:
    """An elementwise function. A broadcast moves outside it, so that nothing is computed twice."""
    shape, args = joint_shape(arg.shape for arg in args), tuple(map(bare, args))
    if dtype is None:
        dtype = BOOL if fn in COMPARISONS else max((arg.dtype for arg in args[fn == "select" :]), key=lambda t: t.bits)
    inner_shape = joint_shape(arg.shape for arg in args)
    if dtype == INDEX and inner_shape:
        dtype = I32
    return broadcast(_simplified(fn, args, dtype) or make(fn, args, dtype, inner_shape), shape)


def _simplified(fn: str, args: Sequence[Node], dtype: DType) -> Node | None:
    numbers = [number_of(arg) for arg in args]
    first, last = args[0], args[-1]
    if fn == "select":
        return args[1] if first is TRUE or args[1] is last else last if first is FALSE else None
    if fn == "convert":
        if first.dtype == dtype:
            return first
        if first.op == "convert" and first.args[0].dtype == dtype and dtype.is_narrow and first.dtype == F32:
            return first.args[0]
        is_exact = numbers[0] in (0, 1, float("inf"), -float("inf")) and not dtype.is_fp8
        return const(first.attr, dtype) if is_exact and dtype.is_float else None
    if first.dtype == BOOL and fn in ("and", "or"):
        neutral, absorbing = (TRUE, FALSE) if fn == "and" else (FALSE, TRUE)
        if absorbing in args:
            return absorbing
        if first in (neutral, last):
            return last
        return first if last is neutral else None
    if fn in ("neg", "not") and first.op == fn:
        return first.args[0]
    if None not in numbers:
        is_small = all(abs(arg.attr) < 2**15 for arg in args) and (numbers[-1] != 0 or fn not in ("div", "rem"))
        if first.dtype == INDEX and fn in FOLDS and is_small and fn not in ("shl", "popcount"):
            return const(FOLDS[fn](*numbers), dtype)
        if fn in COMPARISONS:
            return const(FOLDS[fn](*numbers), BOOL)
        if fn == "not" and dtype == BOOL:
            return const(not first.attr, BOOL)
        if fn in ("log", "log2") and numbers == [1]:
            return const(0, dtype)
        if dtype.is_float and fn in ("neg", "mul"):
            return const(-first.attr if fn == "neg" else first.attr * last.attr, dtype)
    neutral_number = {"add": 0, "sub": 0, "mul": 1, "div": 1, "cdiv": 1}.get(fn, "")
    if numbers[-1] == neutral_number and first.dtype == dtype:
        return first
    if numbers[0] == neutral_number and fn in ("add", "mul") and last.dtype == dtype:
        return last
    if dtype == INDEX and (fn, first.op) in (("sub", "add"), ("div", "mul")) and last in first.args:
        return first.args[first.args[0] is last]
    if fn == "add" and last.op == "neg" and not last.name:
        return apply("sub", first, last.args[0])
    return first if fn in ("min", "max") and first is last else None


add, sub, mul, div = (functools.partial(apply, fn) for fn in ("add", "sub", "mul", "div"))
neg, select, cdiv = (functools.partial(apply, fn) for fn in ("neg", "select", "cdiv"))


def convert(node: Node, dtype: DType) -> Node:
    return apply("convert", node, dtype=dtype)


def computed_in(dtype: DType) -> DType:
    return F32 if dtype.is_narrow else dtype


def widened(node: Node) -> Node:
    return convert(node, computed_in(node.dtype))


def all_of(conditions: Iterable[Node]) -> Node:
    return functools.reduce(functools.partial(apply, "and"), conditions, TRUE)


def total(terms: Sequence[Node]) -> Node:
    return functools.reduce(add, terms)


def reshape(node: Node, shape: Shape) -> Node:
    """Axes of size 1 come and go at the leaves, so that `X[b, r :+ R, h, :]` is [R, D] in all that is made of it."""
    if node.shape == shape:
        return node
    if not node.shape:
        return broadcast(node, shape)
    if node.op == "reshape":
        return reshape(node.args[0], shape)
    moves = moved_axes(node.shape, shape)
    if moves is not None and node.op == "iota":
        return iota(moves[node.attr], node.args[0])
    if moves is not None and max(len(shape), len(node.shape)) > 2 and (node.is_elementwise or node.op == "broadcast"):
        args = [with_axes_moved(arg, moves) for arg in node.args]
        moved = broadcast(args[0], shape) if node.op == "broadcast" else apply(node.op, *args, dtype=node.dtype)
        return moved.named(node.name, node.site)
    return make("reshape", (node, *shape), node.dtype, shape)


def with_axes_moved(node: Node, moves: Mapping[int, int]) -> Node:
    shape: Shape = ()
    for axis in long_axes(node.shape):
        shape = with_size(shape, moves[axis], node.shape[axis])
    return reshape(node, shape) if shape else node


def permute(node: Node, order: Sequence[int]) -> Node:
    """`order` has the source's axis for each of the result's last ones."""
    order = (*range(-len(node.shape), -len(order)), *order)
    if node.op == "permute":
        inner = (*range(-len(order), -len(node.attr)), *node.attr)
        return permute(node.args[0], [inner[axis] for axis in (*range(-len(inner), -len(order)), *order)])
    shape = tile_shape([size_at(node.shape, axis) for axis in order])
    if not long_axes(node.shape) or order == tuple(range(-len(order), 0)):
        return node
    if node.op == "broadcast":
        return broadcast(permute(node.args[0], order), shape)
    if node.op == "iota":
        return iota(order.index(node.attr) - len(order), node.args[0])
    return make("permute", [node], node.dtype, shape, tuple(order))


def transpose(node: Node) -> Node:
    return permute(node, (-1, -2))


def is_transpose(node: Node) -> bool:
    return node.op == "permute" and node.attr == (*range(-len(node.attr), -2), -1, -2)


def reduce(kind: str, node: Node, axis: int) -> Node:
    if size_at(node.shape, axis) is ONE and kind != "argmax":
        return node
    long = long_axes(node.shape)
    if 1 < len(long) < len(node.shape) and axis in long:  # points make no difference
        inner = reshape(node, tuple(node.shape[own] for own in long))
        return reshape(reduce(kind, inner, long.index(axis) - len(long)), with_size(node.shape, axis, ONE))
    dtype = I32 if kind == "argmax" else node.dtype
    return make("reduce", [node], dtype, with_size(node.shape, axis, ONE), (kind, axis))


def scan(kind: str, node: Node, axis: int, reverse: bool = False) -> Node:
    if size_at(node.shape, axis) is ONE:
        return node
    return make("scan", [node], node.dtype, node.shape, (kind, axis, reverse))


def scans(combiner: Combiner, which: int, sources: Sequence[Node], axis: int, reverse: bool) -> Node:
    source = sources[which]
    return make("scan", sources, source.dtype, source.shape, ((combiner, which), axis, reverse))


def flip(node: Node, axis: int) -> Node:
    return node if size_at(node.shape, axis) is ONE else make("flip", [node], node.dtype, node.shape, axis)


def take(node: Node, positions: Node, axis: int) -> Node:
    return make("take", (node, positions), node.dtype, positions.shape, (axis,))


def argsort(node: Node, axis: int, is_descending: bool = False) -> Node:
    return make("argsort", [node], I32, node.shape, (axis, is_descending))


def dot(a: Node, b: Node) -> Node:
    dtype = computed_in(a.dtype) if a.dtype.is_float else max(a.dtype, I32, key=lambda kind: kind.bits)
    return make("dot", (a, b), dtype, (*joint_shape([a.shape[:-2], b.shape[:-2]]), a.shape[-2], b.shape[-1]))


def element(node: Node) -> Node:
    node = bare(node)
    return make("element", [node], node.dtype) if node.shape else node


def extract(node: Node, starts: Shape, sizes: Shape) -> Node:
    """`starts` and `sizes` have one entry for each axis of the node."""
    if sizes == node.shape:
        return node
    if node.op == "insert":
        base, part, *others = node.args
        lengths = [size_at(part.shape, axis) for axis in range(-len(sizes), 0)]
        if (list(starts), list(sizes)) == (others, lengths):
            return part
        for quartet in zip(starts, sizes, others, lengths, strict=True):
            start, size, other, length = (known_size(item) for item in quartet)
            if min(start, size, other, length) >= 0 and (start + size <= other or other + length <= start):
                return extract(base, starts, sizes)
    if number_of(node) is not None:
        return broadcast(node.args[0], tile_shape(sizes))
    if node.op == "convert":
        return convert(extract(node.args[0], starts, sizes), node.dtype)
    if node.op == "load" and all(cut.op == "span" for cut in node.args[0].args):
        return reshape(load(part_of(node.args[0], starts, sizes)), tile_shape(sizes))
    return make("extract", (node, *starts, *sizes), node.dtype, tile_shape(sizes))


def insert(node: Node, part: Node, starts: Shape) -> Node:
    """What all the parts together hide becomes zeros."""
    if part.shape == node.shape:
        return part
    base, patches = node, [(part, starts)]
    while base.op == "insert":
        patches.insert(0, (base.args[1], base.args[2:]))
        base = base.args[0]
    if number_of(base) != 0 and _cover(patches, node.shape):
        node = full(0, node.dtype, node.shape)
        for earlier, at in patches[:-1]:
            node = insert(node, earlier, at)
    return make("insert", (node, part, *starts), node.dtype, node.shape)


def _cover(patches: Sequence[tuple[Node, Shape]], shape: Shape) -> bool:
    """Whether they lie side by side along one axis, from its start to its end."""
    cut = {
        axis for part, _ in patches for axis in range(-len(shape), 0) if size_at(part.shape, axis) is not shape[axis]
    }
    if len(cut) != 1:
        return False
    axis, end = cut.pop(), 0
    for start, size in sorted((known_size(at[axis]), known_size(size_at(part.shape, axis))) for part, at in patches):
        end = max(end, start + size) if 0 <= start <= end and size > 0 else end
    return end == known_size(shape[axis])


def span(start: Node, length: Node, step: Node = ONE, low: Node = NONE, high: Node = NONE) -> Node:
    """`start :+ length : step`, masked outside the window from `low` to `high`."""
    return make("span", (start, length, step, low, high), INDEX)


def pick(ids: Node, low: Node = NONE, high: Node = NONE) -> Node:
    return make("pick", (ids, low, high), INDEX)


def length_of(cut: Node) -> Node:
    return cut.args[1] if cut.op == "span" else cut.args[0].shape[-1]


def place(tensor: Tensor, cuts: Sequence[Node]) -> Node:
    """Its shape is without the points, but a lone long axis that is not the last stays a column."""
    lengths = [length_of(cut) for cut in cuts]
    long = [length for length in lengths if length is not ONE]
    is_column = len(long) == 1 and lengths[-1] is ONE
    return make("place", cuts, tensor.dtype, tile_shape([*long, ONE] if is_column else long), tensor)


def walkers_of(where: Node) -> dict[int, int]:
    """For each axis of the tensor that is no point, the tile's axis that runs along it."""
    axes = [axis for axis, cut in enumerate(where.args) if length_of(cut) is not ONE]
    return dict(zip(axes, long_axes(where.shape), strict=True))


def part_of(where: Node, starts: Shape, sizes: Shape) -> Node:
    cuts = list(where.args)
    for axis, along in walkers_of(where).items():
        start, _, step, *edges = cuts[axis].args
        cuts[axis] = span(add(start, mul(starts[along], step)), sizes[along], step, *edges)
    return place(where.attr, cuts)


def load(where: Node) -> Node:
    return make("load", [where], where.dtype, where.shape) if where.args else broadcast(get(where), where.shape)


def get(where: Node, guard: Node = TRUE) -> Node:
    """One element, which is only read where `guard` holds."""
    return make("get", (where, guard), where.dtype if where.dtype.is_float or where.dtype == BOOL else INDEX)


def loop_range(counter: Node, low: Node, high: Node, step: Node, limits: Iterable[Node] = ()) -> Node:
    """Nothing comes of the positions at which one of the `limits` is negative."""
    return make("range", (counter, low, high, step, *limits), INDEX)


def fold(kind: str, over: Node, term: Node) -> Node:
    return make("fold", (over, term), term.dtype, term.shape, kind)


def sums(over: Node, terms: Sequence[Node]) -> Node:
    return make("sums", (over, *terms), INDEX)


def loop(over: Node, carries: Sequence[Node], firsts: Sequence[Node], nexts: Sequence[Node]) -> Node:
    return make("loop", (over, *carries, *firsts, *nexts), INDEX)


def result(of: Node, position: int) -> Node:
    example = of.args[1 + position]
    return make("result", [of], example.dtype, example.shape, position)


def known(expression: Node, value: Node) -> Node:
    return make("known", (expression, value), expression.dtype, expression.shape)


def saved(what: object, variables: Iterable[Symbol], dtype: DType, shape: Shape) -> Node:
    counters = sorted((var(variable) for variable in variables), key=lambda node: node.serial)
    return make("saved", (*counters, *shape), dtype, shape, what)

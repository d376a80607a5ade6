"""Writes a launch as a kernel: its attributes, its parameters and its place in the grid."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from phobos.dtypes import DType
from phobos.gradients import build
from phobos.gradients.build import ZERO
from phobos.gradients.integers import as_size
from phobos.gradients.nodes import INDEX, Node, Symbol, Tensor, is_launch_constant, walk
from phobos.gradients.plan import Step
from phobos.gradients.ranges import count_of, counter_of, is_short, step_of, with_tight_ranges
from phobos.gradients.rewriting import Rewriter
from phobos.gradients.scheduling import Launch, reads_of
from phobos.gradients.shapes import ONE
from phobos.gradients.statements import Body, Words

WIDTH = 120


class Kernel(NamedTuple):
    text: str
    step: Step
    call: str  # as a comment shows its launch


@dataclass
class File:
    """What the kernels of one derivation share."""

    words: Words
    index: DType
    index_types: Mapping[Symbol, DType]  # of the integer scalars
    tensors: Sequence[Tensor]  # that exist before the first launch
    extents: dict[str, Node] = field(default_factory=dict)  # new ones, which the launcher works out
    functions: dict[str, str] = field(default_factory=dict)  # definitions, by name
    named: dict[Node, Node] = field(default_factory=dict)

    def declared_size(self, size: Node) -> Node:
        """As a tensor's type can have it."""
        if all(node.op not in ("rem", "neg") and getattr(node.attr, "kind", "") != "scalar" for node in walk([size])):
            return size
        if size not in self.named:
            self.named[size] = build.symbol(Symbol("COUNT", "extent", is_natural=True))
            self.extents[self.words.of(self.named[size].attr)] = size
        return self.named[size]


def _symbols(roots: Sequence[Node], *kinds: str) -> list[Node]:
    """Also those in the sizes that have no names of their own."""
    found = [node for node in walk(roots) if node.op == "symbol"]
    inner = [node.attr.size for node in found if not node.attr.name and node.attr.size]
    own = [node for node in found if node.attr.kind in kinds and node.attr.name]
    return list(dict.fromkeys([*own, *(_symbols(inner, *kinds) if inner else ())]))


def write_kernel(
    file: File,
    name: str,
    launch: Launch,
    attributes: Sequence[str],
    falling: Sequence[Node] = (),
    constants: Sequence[Node] = (),
    is_forward: bool = False,
) -> Kernel:
    """`falling` counters take the CTAs from the last. `constants` are declared even if the body has no use for them."""
    tight = Rewriter(change=with_tight_ranges)
    stores = [store.with_nodes(tight) for store in launch.stores]
    nodes = [node for store in stores for node in store.nodes]
    reads, writes = reads_of(nodes), list(dict.fromkeys(store.tensor for store in stores))
    shapes = {tensor: tuple(map(file.declared_size, tensor.shape)) for tensor in (*file.tensors, *reads, *writes)}
    counts = [count_of(over) for over in launch.grid]
    used = [*nodes, *(bound for over in launch.grid for bound in over.args[1::2])]
    while True:  # an extent must stand alone in the type of some parameter
        sizes = [size for tensor in (*reads, *writes) for size in shapes[tensor]]
        missing = [extent for extent in _symbols([*used, *sizes, *counts], "extent") if extent not in sizes]
        holder = next((tensor for extent in missing for tensor in file.tensors if extent in tensor.shape), None)
        if holder is None:
            break
        reads.append(holder)
    reads.sort(key=lambda tensor: file.tensors.index(tensor) if tensor in file.tensors else len(file.tensors))
    scalars = sorted(_symbols(used, "scalar"), key=lambda scalar: scalar.serial)
    fixed = [node for node in dict.fromkeys([*constants, *_symbols([*used, *sizes], "constant")]) if node.attr.size]

    names = [file.words.of(thing) for thing in (*reads, *(scalar.attr for scalar in scalars), *writes)]
    extents = _symbols([*used, *sizes, *counts], "extent")
    for symbol in (*extents, *_symbols(counts, "scalar")):
        file.words.of(symbol.attr)
    for node in walk(nodes):
        if node.op == "scan" and not isinstance(node.attr[0], str):
            file.words.of(node.attr[0][0])
    words = Words(file.words.taken)
    words.given = dict(file.words.given)
    own = _symbols([*used, *counts, *sizes, *constants], "constant", "size")
    words.given |= {node.attr: node.attr.name for node in own}
    words.taken |= {*words.given.values(), "THREADS", "RESIDENT"}
    body = Body(stores, words, file.index, file.functions, is_forward)

    def parameter(thing: Tensor | Node) -> str:
        if isinstance(thing, Tensor):
            sizes = ", ".join(size_text(size, words) for size in shapes[thing])
            return f"{words.of(thing)}: tensor<{thing.dtype}>[{sizes}]"
        dtype = file.index_types.get(thing.attr, "i32") if thing.dtype == INDEX else thing.dtype
        return f"{words.of(thing.attr)}: {dtype}"

    signature = _wrapped(
        f"kernel {name}(", [*map(parameter, reads), *map(parameter, scalars), *map(parameter, writes)], ") {"
    )
    shares_z = _shares_z(launch, falling)
    _bind_grid(body, launch.grid, falling, shares_z)
    body.block(stores)
    declared = ", ".join(f"{words.of(node.attr)} = {node.attr.size.attr}" for node in fixed)
    text = "\n".join([*([f"@const({declared})"] if fixed else []), *attributes, signature, *body.lines, "}"])
    given = [size for tensor in reads for size in shapes[tensor]]
    pins = [words.of(extent.attr) for extent in extents if extent not in given and extent in sizes]
    grid = (*counts[:2], build.mul(*counts[2:])) if shares_z else tuple(counts) or (ONE,)
    in_grid = tuple(words.of(scalar.attr) for scalar in _symbols(grid, "scalar"))
    count = len(reads) + len(scalars)
    step = Step(name, tuple(names[:count]), tuple(names[count:]), tuple(pins), tuple(map(as_size, grid)), in_grid)
    sizes_of_grid = ", ".join(size_text(size, words) for size in grid)
    return Kernel(text, step, f"{name}[{sizes_of_grid}]({', '.join(names)})")


def size_text(size: Node, words: Words, is_inner: bool = False) -> str:
    """A formula, in which nothing can have a name."""
    assert is_launch_constant(size)
    if size.op == "symbol":
        name: str = words.given.get(size.attr, size.attr.name)
        return name or size_text(size.attr.size, words, is_inner)
    if size.op == "const":
        return str(size.attr)
    if size.op == "neg":
        return f"-{size_text(size.args[0], words, True)}"
    if operator := {"add": "+", "sub": "-", "mul": "*", "div": "/", "rem": "%"}.get(size.op):
        text = f" {operator} ".join(size_text(arg, words, True) for arg in size.args)
        return f"({text})" if is_inner else text
    return f"{size.op}({', '.join(size_text(arg, words) for arg in size.args)})"


def _wrapped(opening: str, items: Sequence[str], closing: str) -> str:
    lines = [opening]
    for position, item in enumerate(items):
        item += closing if position == len(items) - 1 else ","
        if position and len(lines[-1]) + len(item) >= WIDTH:
            lines.append(" " * len(opening) + item)
        else:
            lines[-1] += (" " if position else "") + item
    return "\n".join(lines) if items else opening + closing


def _shares_z(launch: Launch, falling: Sequence[Node]) -> bool:
    """Whether the last two of four axes become one. Only on a grid of three can the launcher split a long sum."""
    sums = [node for node in walk(store.value for store in launch.stores) if node.op == "fold"]
    is_long = any(node.args[1].op == "fold" and not node.args[0].free and not is_short(node.args[0]) for node in sums)
    are_plain = all(
        over.args[1] is ZERO and step_of(over) is ONE and counter_of(over) not in falling for over in launch.grid[2:]
    )
    has_parts = any(getattr(over.args[2].attr, "is_stride", False) for over in launch.grid)
    return len(launch.grid) == 4 and is_long and are_plain and not has_parts


def _bind_grid(body: Body, ranges: Sequence[Node], falling: Sequence[Node], shares_z: bool) -> None:
    for position, over in enumerate(ranges):
        counter, low, _, step = over.args[:4]
        axis = f".{'xyzz'[position]}" if len(ranges) <= 3 or shares_z else f"[{position}]"
        text = f"(ctx.blocks{axis} - 1 - ctx.block{axis})" if counter in falling else f"ctx.block{axis}"
        if shares_z and position >= 2:
            text += f" {'%' if position == 2 else '/'} {body.operand(ranges[2].args[2])}"
        if step is not ONE and low is ZERO and counter not in falling:
            body.names[build.div(counter, step)] = text
        if step is not ONE:
            text += f" * {body.operand(step)}"
        if low is not ZERO:
            text = f"{body.text(low)} + {text}"
        body.line(f"let {body.word(counter.attr)} = {text}")
        body.bound |= counter_of(over).free
        if (high := over.args[2]).op == "symbol" and high.attr.is_stride:
            body.names[high] = f"ctx.blocks{axis}"  # by which the launcher sees that it need not clear the outputs

"""Derives the backward kernels of a kernel, step by step."""

from __future__ import annotations

import sys
import textwrap
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from phobos.check.kernels import Library
from phobos.check.values import Site
from phobos.diagnostics import LaunchError
from phobos.dtypes import F32
from phobos.gradients import build
from phobos.gradients.columns import with_columns
from phobos.gradients.grids import Grid, find_grid
from phobos.gradients.habits import (
    with_bounded_loops,
    with_masks_outside,
    with_plain_guards,
    with_sigmoids,
    without_overwrites,
    without_skipped_masks,
)
from phobos.gradients.hidden_rows import HiddenRows
from phobos.gradients.integers import as_size, is_integer, is_position, poly
from phobos.gradients.lifted import Forward
from phobos.gradients.lifting import lift
from phobos.gradients.losses import loss_of
from phobos.gradients.nodes import Node, Store, Symbol, Tensor, refusal, walk
from phobos.gradients.orientation import oriented
from phobos.gradients.overlaps import check_not_in_place, stored_once
from phobos.gradients.partial_sums import Stride
from phobos.gradients.plan import Derivation, block_name
from phobos.gradients.ranges import counter_of, forward_size, is_free_size
from phobos.gradients.reverse import Reverse
from phobos.gradients.rewriting import Rewriter, substitute
from phobos.gradients.rules import Cotangent
from phobos.gradients.saving import give_tensors
from phobos.gradients.scheduling import Launch, Scheduler, reads_of
from phobos.gradients.shapes import ONE
from phobos.gradients.sharing import with_shared_dots
from phobos.gradients.sizes import sizes_for
from phobos.gradients.source import WIDTH, File, Kernel, size_text, write_kernel
from phobos.gradients.spelling import attribute_text
from phobos.gradients.statements import Words
from phobos.gradients.tilings import tile
from phobos.gradients.tracing import Constants, trace
from phobos.limits import MAX_CHAIN
from phobos.syntax import Program, tree

_KEPT_ATTRIBUTES = ("launch", "aligned", "pipeline", "dynshared", "tune_by")  # by the forward kernel
_SHARED_ATTRIBUTES = ("tensorcore", "precise")  # by all kernels
_FRAMES_PER_OPERATION = 16  # of Python's stack, for the recursive steps: each operation gives a few in the gradient


def derive(
    program: Program,
    name: str,
    wrt: Collection[str] | None,
    constants: Constants,
    index_bits: int,
    functions: Library = "default",
    given_axes: int | None = None,
    may_assume: bool = True,
) -> Derivation:
    """`wrt` is all inputs of floats if it is None. `given_axes` is how many the caller's grid has, if there is one.

    With `may_assume`, the result may hold only for the usual calls, and says for which.
    """
    definition = program.kernels[name]
    try:
        traced = trace(program, name, constants, index_bits, functions)
        if traced.kernel.persistent:
            raise refusal(Site(definition.span), "the kernel is `@persistent`")
        with _stack_for_longest_chain():
            forward = lift(traced)
            _check_chains(forward, Site(definition.span))
            return _Deriver(definition, forward, given_axes).derive(wrt, may_assume)
    except RecursionError as error:
        raise refusal(Site(definition.span), "a chain of operations is too long to follow") from error


@contextmanager
def _stack_for_longest_chain() -> Iterator[None]:
    before = sys.getrecursionlimit()
    sys.setrecursionlimit(before + _FRAMES_PER_OPERATION * MAX_CHAIN)
    try:
        yield
    finally:
        sys.setrecursionlimit(before)


def _check_chains(forward: Forward, kernel: Site) -> None:
    lengths: dict[Node, int] = {}
    for node in walk(node for store in forward.stores for node in store.nodes):
        lengths[node] = 1 + max((lengths[arg] for arg in node.args), default=0)
        if lengths[node] > MAX_CHAIN:
            reason = f"a chain of operations is longer than the limit of {MAX_CHAIN}"
            raise refusal(node.site or kernel, reason, "write repeated steps as a plain loop")


class _Deriver:
    def __init__(self, definition: tree.KernelDef, forward: Forward, given_axes: int | None) -> None:
        self.definition, self.forward, self.traced = definition, forward, forward.traced
        self.firsts = self.traced.header.constants
        check_not_in_place(forward.stores)
        self.grid: Grid = find_grid(forward, given_axes)
        forward.stores = without_overwrites(forward.stores)
        forward.rewrite(with_bounded_loops(forward.stores))
        with_columns(forward)
        forward.rewrite(Rewriter(change=without_skipped_masks))
        forward.rewrite(Rewriter(change=with_sigmoids))
        forward.rewrite(Rewriter(change=with_masks_outside))
        self.outputs = list(dict.fromkeys(store.tensor for store in forward.stores))
        self.tensors = [tensor for tensor in forward.parameters.values() if isinstance(tensor, Tensor)]
        self.strides: list[Stride] = []
        self.assumed: tuple[Node, ...] = ()
        self.outputs.sort(key=self.tensors.index)
        self.inputs = [tensor for tensor in self.tensors if tensor not in self.outputs]

    def wanted(self, wrt: Collection[str] | None) -> list[Tensor]:
        floats = {tensor.name: tensor for tensor in self.inputs if tensor.dtype.is_float}
        for name in wrt or ():
            if name not in floats:
                parameter = self.forward.parameters.get(name)
                cure = tree.suggestion(name, floats) or f"its inputs of floats are: {', '.join(floats) or 'none'}"
                if isinstance(parameter, Node):
                    cure = f"a scalar has none, so make it a tensor with no axes, and read it as `{name}[]`"
                raise LaunchError(f"`{self.definition.name}` has no gradient by `{name}`\nhelp: {cure}")
        return [tensor for name, tensor in floats.items() if wrt is None or name in wrt]

    def pinning(self, names: Collection[str]) -> Rewriter:
        """Gives these tuned names their first values."""
        symbols = {name: self.traced.symbols[name] for name in names}
        given = {
            node: build.symbol(replace(node.attr, size=build.const(self.firsts[name])))
            for name, node in symbols.items()
        }

        def change(old: Node, new: Node) -> Node:
            if new.op == "symbol" and not new.attr.name and new.attr.kind == "constant":
                return build.symbol(replace(new.attr, size=rewriter(new.attr.size)))
            return new

        rewriter = Rewriter(given, change)
        return rewriter

    def derive(self, wrt: Collection[str] | None, may_assume: bool) -> Derivation:
        wanted, tuned = self.wanted(wrt), self.traced.tuned
        roots = [node for store in self.forward.stores for node in store.nodes]
        at_first = self.pinning(tuned)
        sizes = {size: at_first(forward_size(size)) for size in walk(roots) if is_free_size(size)}
        stores = stored_once(self.forward.stores, self.grid.ranges, Rewriter(at_first.done | sizes))
        guarded, hidden_rows = Rewriter(change=with_plain_guards), HiddenRows(stores, may_assume)
        loss = loss_of([store.with_nodes(guarded) for store in stores], hidden_rows)
        self.assumed = tuple(dict.fromkeys(hidden_rows.assumed))
        loss, ranges = tile(loss, self.grid.ranges, self.grid.covers)

        seen = [node for node in walk([loss, *ranges]) if node.op == "symbol" and not is_free_size(node)]
        seen += [node for tensor in self.tensors for node in walk(tensor.shape)]
        used = set(walk(map(forward_size, seen)))
        pinned = [name for name in tuned if self.grid.is_of_first_values or self.traced.symbols[name] in used]
        pin = self.pinning(pinned)
        for tensor in self.tensors:
            tensor.shape = tuple(map(pin, tensor.shape))
        ranges = [pin(over) for over in ranges]
        loss, saves = give_tensors(pin(loss), ranges, self.forward.stores)

        cotangents = {tensor: replace(tensor, name=_d(tensor.name)) for tensor in self.outputs if tensor.dtype.is_float}
        gradients = {tensor: replace(tensor, name=_d(tensor.name)) for tensor in wanted}
        reverse = Reverse(wanted, cotangents)
        reverse.run([(loss, Cotangent(build.const(1, F32)))], tuple(ranges))
        scheduler = Scheduler(reverse.jobs, self.firsts)
        scheduler.add_gradients(reverse.contributions, gradients)
        launches = scheduler.launches(list(gradients.values()))

        read = reads_of([node for launch in launches for store in launch.stores for node in store.nodes])
        saved = [store for tensor, store in saves.items() if tensor in read]
        file = self.file([*cotangents.values(), *gradients.values()], [*self.inputs, *cotangents.values()], pin)
        self.strides = [*filter(None, scheduler.partial_sums.strides.values())]
        kernels = [self.backward_kernel(file, launch, gradients.values()) for launch in launches]
        if saved:
            kernels.insert(0, self.forward_kernel(file, saved, pinned, pin))
        steps, words = [kernel.step for kernel in kernels], file.words
        texts = "\n\n".join(self.width(launches) + kernel.text for kernel in kernels)
        definitions = ["\n".join(file.functions.values())] if file.functions else []
        written = {name for step in steps for name in step.outputs}
        tensors = {name: thing for thing, name in words.given.items() if isinstance(thing, Tensor) and name in written}
        given_grid = tuple(words.of(count.attr) for count in self.grid.given)
        blocks = {var: build.symbol(Symbol(block_name(axis), "scalar")) for axis, var in self.forward.blocks.items()}
        coordinates = [(substitute(node, blocks), count) for node, count in self.grid.coordinates.items()]
        return Derivation(
            "\n\n".join([self.comment(file, kernels, bool(saved), pinned), *definitions, texts]) + "\n",
            steps[0] if saved else None,
            tuple(steps[bool(saved) :]),
            {name: self.firsts[name] for name in pinned},
            {tensor.name: words.of(cotangent) for tensor, cotangent in cotangents.items()},
            {tensor.name: words.of(own) for tensor, own in gradients.items()},
            {name: (tensor.dtype.name, tuple(map(as_size, tensor.shape))) for name, tensor in tensors.items()},
            {name: as_size(size) for name, size in file.extents.items()},
            given_grid,
            tuple(as_size(at_first(count)) for count in self.grid.counts),
            tuple((as_size(at_first(node)), as_size(at_first(count))) for node, count in coordinates),
            tuple(map(as_size, self.assumed)),
        )

    def file(self, named: Sequence[Tensor], present: Sequence[Tensor], pin: Rewriter) -> File:
        words, index = Words(), self.traced.kernel.index
        for name, thing in (*self.forward.parameters.items(), *self.forward.extents.items()):
            words.given[thing if isinstance(thing, Tensor) else thing.attr] = name
            words.taken.add(name)
        for node in self.traced.symbols.values():
            if node.attr.kind == "extent" or pin(node).attr.size:
                words.of(pin(node).attr)
        for tensor in named:
            words.of(tensor)
        scalars = {name: thing for name, thing in self.forward.parameters.items() if isinstance(thing, Node)}
        types = {scalars[p.name].attr: p.dtype for p in self.traced.kernel.parameters if p.name in scalars}
        return File(words, index, types, present)

    def attributes(self, names: Sequence[str]) -> list[str]:
        return [attribute_text(attribute) for attribute in self.definition.attributes if attribute.name in names]

    def width(self, launches: Sequence[Launch]) -> str:
        """Integers must wrap as they do in the kernel itself. The launcher may widen a 32-bit index otherwise."""
        nodes = list(walk(node for launch in launches for store in launch.stores for node in store.nodes))
        is_wide = any(node.op == "dot" and node.args[0].dtype.bits < 32 for node in nodes)
        may_wrap = not all(is_position(poly(node)) for node in nodes if is_integer(node))
        bits = self.traced.kernel.index_bits
        is_needed = self.traced.header.index_bits or (may_wrap and (bits == 64 or is_wide))
        return f"@index_bits({bits})\n" if is_needed else ""

    def forward_kernel(self, file: File, saved: Sequence[Store], pinned: Sequence[str], pin: Rewriter) -> Kernel:
        stores = [*self.forward.stores, *saved]
        nodes = walk([*self.grid.ranges, *(node for store in stores for node in store.nodes)])
        sizes = {node: pin(forward_size(node)) for node in nodes if node.op == "symbol" and not node.attr.name}
        rewriter = Rewriter({name: pin(name) for name in self.traced.symbols.values()} | sizes)
        stores = [store.with_nodes(rewriter) for store in stores]
        for position in range(len(self.forward.stores), len(stores)):
            store = stores[position]
            value = build.broadcast(build.convert(store.value, store.place.dtype), (ONE, ONE))
            stores[position] = replace(store, value=build.reshape(value, store.place.shape))
        launch = Launch(tuple(map(rewriter, self.grid.ranges)), stores)
        lists = [f"{name} in {_listed(values)}" for name, values in self.traced.tuned.items() if name not in pinned]
        attributes = [f"@autotune({', '.join(lists)})"] if lists else []
        attributes += self.attributes((*_KEPT_ATTRIBUTES, *_SHARED_ATTRIBUTES))
        constants = [pin(node) for node in self.traced.symbols.values() if node.attr.kind == "constant"]
        own = replace(file, tensors=self.inputs)
        return write_kernel(
            own, f"{self.definition.name}_forward", launch, attributes, list(self.grid.reversed), constants, True
        )

    def backward_kernel(self, file: File, launch: Launch, gradients: Collection[Tensor]) -> Kernel:
        launch = replace(launch, stores=oriented(with_shared_dots(launch.stores)))
        if sum(over.args[3] is not ONE for over in launch.grid) > 1:  # neighbours in the grid share operands
            launch.grid = tuple(sorted(launch.grid, key=lambda over: over.args[3] is ONE))
        sizes, words = sizes_for(launch, self.firsts, self.traced.kernel.threads), Words(file.words.taken)
        nodes = list(walk([*launch.grid, *(node for store in launch.stores for node in store.nodes)]))
        tensors = [node.attr for node in nodes if node.op == "place"]
        mentioned = walk(
            map(
                forward_size,
                [
                    *(n for n in nodes if n.op == "symbol" and not is_free_size(n)),
                    *(size for tensor in tensors for size in tensor.shape),
                ],
            )
        )
        words.taken -= self.firsts.keys() - {node.attr.name for node in mentioned if node.op == "symbol"}
        stride = next((stride for stride in self.strides if stride.parts in launch.grid), None)
        if stride:
            file.extents.setdefault(file.words.of(stride.parts.args[2].attr), sizes.parts(launch, stride))
            if (step := stride.over.args[3]) in sizes.values:  # the partial sums depend on it, and variants must agree
                launch.tiles = {**launch.tiles, step: sizes.values[step][0]}
        names = {}
        for size in sizes.values:
            ranges = [over for over in nodes if over.op == "range" and size in walk(over.args[3:4])]
            own = getattr(size.attr.size.attr, "name", "") if size.attr.size.op == "symbol" else ""
            wish = f"B{counter_of(ranges[0]).attr.name[0].upper()}" if ranges else "SIZE"
            names[size] = words.new(own if own and own not in words.taken else wish)
        symbols = {size: Symbol(name, "size", True) for size, name in names.items()}
        symbols |= {
            size: Symbol(names[size], "constant", True, size=build.const(n)) for size, n in launch.tiles.items()
        }
        rewriter = Rewriter({size: build.symbol(symbol) for size, symbol in symbols.items()})
        lists = [f"{names[size]} in {_listed(own)}" for size, own in sizes.values.items() if size not in launch.tiles]
        threads = [f"@launch(2 * {names[sizes.rows]})"] if sizes.rows else []
        if sizes.threads:
            lists.append(f"{(count := words.new('THREADS'))} in {_listed(sizes.threads)}")
            if stride and sizes.is_wide:
                lists.append(f"{(resident := words.new('RESIDENT'))} in [2, 1]")
                count += f", {resident}"
            threads = [f"@launch({count})"]
        attributes = [*([f"@autotune({', '.join(lists)})"] if lists else []), *threads]
        attributes += self.attributes(_SHARED_ATTRIBUTES)
        written = list(dict.fromkeys(store.tensor for store in launch.stores))
        titles = [file.words.of(tensor) for tensor in [t for t in written if t in gradients] or written]
        name = file.words.new("_".join([self.definition.name, *titles[:3]]))
        launch = Launch(tuple(map(rewriter, launch.grid)), [store.with_nodes(rewriter) for store in launch.stores])
        has_limits = any(over.op == "range" and over.args[4:] for over in nodes)
        return write_kernel(file, name, launch, attributes, list(self.grid.reversed) if has_limits else [])

    def comment(self, file: File, kernels: Sequence[Kernel], has_forward: bool, pinned: Sequence[str]) -> str:
        name = self.definition.name
        pins = ", ".join(f"{key} = {self.firsts[key]}" for key in pinned)
        lines = [
            f"The gradients of `{name}`. Launch these in order. What a kernel is the first to write starts as zeros."
        ]
        lines += [""] if has_forward else ["", f"  {name}, as it is" + (f", with {pins}" if pins else "")]
        lines += [f"  {kernel.call}" for kernel in kernels]
        sizes = [f"  {key} = {size_text(size, file.words)}" for key, size in file.extents.items()]
        lines += ["", "where", *sizes] if sizes else []
        sides = [poly(form).sides() for form in self.assumed]
        needs = [" >= ".join(size_text(side.node, file.words) for side in pair) for pair in sides]
        needs += ["the kernel's own grid has one CTA for each tile of its outputs"] * bool(self.grid.coordinates)
        lines += ["", f"They take it that {' and '.join(needs)}."] if needs else []
        wrapped = [
            part for line in lines for part in textwrap.wrap(line, WIDTH - 3, subsequent_indent="      ") or [""]
        ]
        return "\n".join(f"// {line}".rstrip() for line in wrapped)


def _d(name: str) -> str:
    return f"d{name}" if name[0].isupper() else f"d_{name}"


def _listed(values: Sequence[int]) -> str:
    """Two rising values would be read as a range."""
    is_range = len(values) == 2 and 0 < 2 * values[0] < values[1]
    return str([*values, *values[1:]] if is_range else list(values))

"""Finds a kernel's outputs, and the stores to them whose reach can be worked out from the grid and the sizes.

An *output* is a tensor that the kernel writes and never reads. One that the launcher allocates must be cleared,
unless its stores cover it. They do if their offsets count through it with no gaps:

    for n in range(0, N, 32) {
      Y[ctx.block.x * 8 :+ 8, n :+ 32] = ..       counts: [grid.x, cdiv(N, 32)]
    }                                             axis 0: 8 from 0, then steps of 8, counts[0] times
                                                  axis 1: 32 from 0, then steps of 32, counts[1] times

A block index may also run backwards, or be split into a quotient and a remainder. Extents may shift a store, as in
`Y[N + n :+ 32]`, and give the edges of its window. Only stores that every CTA makes are described: none under a branch,
none through a `pick`, none that adds. The launcher puts in the numbers. Offsets are taken modulo the index's width,
which is exact for a position inside the tensor.
"""

from __future__ import annotations

from typing import Any

from xdsl.dialects import scf
from xdsl.ir import BlockArgument, Operation

from phobos.analysis.bounds import Affine, Atom, Bounds, loop_of
from phobos.analysis.steps import picks_of, progressions
from phobos.contract import GRID_AXES, Formula
from phobos.frozen import frozen
from phobos.ir.kernel import Kernel
from phobos.ir.tile import flags, ops
from phobos.ir.tile.threads import AtomicOp
from phobos.ir.types import dtype_of
from phobos.ir.walking import Access, accesses_in, enclosing
from phobos.options import Options, TensorClass

MOST_QUOTIENTS = 3  # nested in one bound


@frozen
class _Counter:
    """An atom that takes the values first, first + step, .., `count` of them, whatever the others are."""

    first: int
    step: int
    count: Formula


def find_outputs(kernel: Kernel) -> dict[str, list[dict[str, Any]]]:
    """Each output, in the parameters' order, with those of its stores that can be described. All is plain JSON."""
    accesses: dict[int, list[Access]] = {}
    for access in accesses_in(kernel.func):
        if isinstance(access.root, BlockArgument):
            accesses.setdefault(access.root.index, []).append(access)
    # With options, the ranges take in that the launcher widens the index for a large extent.
    bounds = Bounds(kernel, Options({parameter.name: TensorClass() for parameter in kernel.parameters}))
    outputs = {}
    for index in sorted(accesses):
        if all(map(_only_writes, accesses[index])):
            stores = [_describe(kernel, bounds, access) for access in accesses[index]]
            outputs[kernel.parameters[index].name] = _merged([store for store in stores if store])
    return outputs


def _only_writes(access: Access) -> bool:
    op = access.op
    if isinstance(op, AtomicOp):
        return op.kind.data == "add" and all(old.first_use is None for old in op.old)
    if isinstance(op, ops.StoreOp):
        return op.update in (None, "add")
    return not access.reads and not flags.SYNCHRONIZES.of(op)


def _describe(kernel: Kernel, bounds: Bounds, access: Access) -> dict[str, Any] | None:
    op = access.op
    if not isinstance(op, ops.StoreOp | ops.SetOp):
        return None
    (memory, picks), stepped = picks_of(op.memory), progressions(bounds, op) if isinstance(op, ops.StoreOp) else {}
    window = memory.owner if isinstance(memory.owner, ops.WindowOp) else None
    if (window.memory if window else memory) is not access.root or picks.keys() != stepped.keys():
        return None
    if flags.ATOMIC.of(op) or flags.PER_THREAD.of(op):
        return None
    if any(dtype_of(offset) != kernel.index for offset in op.offsets):
        return None
    starts = [stepped[axis].lowest if axis in stepped else bounds.modular(at) for axis, at in enumerate(op.offsets)]
    falling = {atom for start in starts for atom, scale in start.terms.items() if scale < 0 and loop_of(atom)}
    counters = _counters(kernel, bounds, op, falling)
    if counters is None:
        return None
    for atom in falling:  # from here on it stands for `-1 - counter`
        starts = [start - (Affine.of(atom) * 2 + 1) * start.terms.get(atom, 0) for start in starts]
    lengths = list(op.lengths) if isinstance(op, ops.StoreOp) else [1] * len(starts)
    for axis, positions in stepped.items():  # as a loop over single positions
        counters[f"element {axis}"] = _Counter(0, abs(positions.step), positions.count)
        starts[axis], lengths[axis] = starts[axis] + Affine.of(f"element {axis}"), 1
    forms = list(map(_forwards, starts))
    _split_blocks(kernel, bounds, [atom for form in forms for atom in form.terms], counters)
    _number_steps(bounds, [atom for form in forms for atom in form.terms], counters, falling)
    counts = [counter.count for counter in counters.values()]
    numbers = {atom: number for number, atom in enumerate(counters)}
    axes, shifts = [], []
    for form, length in zip(forms, lengths, strict=True):
        first, steps, shift = form.constant, [], Affine(0)
        for atom, scale in form.terms.items():
            if _formula(kernel, bounds, Affine.of(atom)) is not None:
                shift += Affine.of(atom) * scale
                continue
            # An atom serves one axis. On two, it would walk a diagonal.
            counter = counters.pop(atom, None)
            if counter is None or scale < 0:
                return None
            first += scale * counter.first
            steps.append([scale * counter.step, numbers[atom]])
        axes.append({"first": first, "length": length, "steps": sorted(steps)})
        shifts.append(_formula(kernel, bounds, shift))
    sides = (window.lows, window.highs) if window else ()
    edges = [[_formula(kernel, bounds, bounds.modular(edge)) for edge in side] for side in sides]
    if any(None in side for side in edges):
        return None
    return {"counts": counts, "axes": axes, "shifts": shifts, "edges": edges}


def _merged(stores: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Stores that move alike and lie side by side count as one. Alone, even and odd positions each leave gaps."""
    for axis in range(len(stores[0]["axes"]) if stores else 0):
        stores = _merged_along(stores, axis)
    return stores


def _merged_along(stores: list[dict[str, Any]], axis: int) -> list[dict[str, Any]]:
    def moved_to(store: dict[str, Any], first: int) -> str:
        axes = store["axes"]
        alike = store["counts"], store["shifts"], store["edges"]
        return repr((alike, axes[:axis], first, axes[axis]["steps"], axes[axis + 1 :]))

    kept: list[dict[str, Any]] = []
    by_end: dict[str, dict[str, Any]] = {}
    for store in sorted(stores, key=lambda store: store["axes"][axis]["first"]):
        own = store["axes"][axis]
        if earlier := by_end.pop(moved_to(store, own["first"]), None):
            earlier["axes"][axis]["length"] += own["length"]
        else:
            kept.append(store)
        by_end[moved_to(store, own["first"] + own["length"])] = earlier or store
    return kept


def _forwards(form: Affine) -> Affine:
    """With `block` in place of each `blocks - 1 - block`, which takes the same values."""
    for axis in GRID_AXES:
        block, blocks = Affine.of(f"ctx.block.{axis}"), Affine.of(f"ctx.blocks.{axis}")
        scale = form.terms.get(f"ctx.blocks.{axis}", 0)
        if scale and form.terms.get(f"ctx.block.{axis}") == -scale:
            form += (block - (blocks - 1 - block)) * scale
    return form


def _number_steps(bounds: Bounds, atoms: list[Atom], counters: dict[Atom, _Counter], falling: set[Atom]) -> None:
    """Where `i / step` is among the atoms, and `i` rises from 0, puts a counter for it in place of that of `i`."""
    for atom in atoms:
        op = None if isinstance(atom, str) else atom.owner
        if isinstance(op, ops.ElementwiseOp) and op.fn.data == "div" and op.args[0] not in falling:
            counter = counters.get(op.args[0])
            if counter and counter.first == 0 and bounds.form(op.args[1]) == Affine(counter.step):
                counters[atom] = _Counter(0, 1, counters.pop(op.args[0]).count)


def _split_blocks(kernel: Kernel, bounds: Bounds, atoms: list[Atom], counters: dict[Atom, _Counter]) -> None:
    """Where both `block / n` and `block % n` are among the atoms, puts a counter for each in place of the block's."""
    parts: dict[tuple[str, Atom], tuple[Atom, Formula | None]] = {}
    for atom in atoms:
        op = None if isinstance(atom, str) else atom.owner
        if isinstance(op, ops.ElementwiseOp) and op.fn.data in ("div", "rem"):
            for block in (f"ctx.block.{axis}" for axis in GRID_AXES):
                if bounds.form(op.args[0]) == Affine.of(block):
                    parts[op.fn.data, block] = atom, _formula(kernel, bounds, bounds.form(op.args[1]))
    for block in (f"ctx.block.{axis}" for axis in GRID_AXES):
        if block in counters and ("div", block) in parts and ("rem", block) in parts:
            (quotient, divisor), (remainder, modulus) = parts["div", block], parts["rem", block]
            if divisor is not None and divisor == modulus:
                whole_rows: Formula = ["div", counters.pop(block).count, ["max", divisor, 1]]
                counters[quotient], counters[remainder] = _Counter(0, 1, whole_rows), _Counter(0, 1, divisor)


def _counters(kernel: Kernel, bounds: Bounds, op: Operation, falling: set[Atom]) -> dict[Atom, _Counter] | None:
    """The axes of the grid and the loops around `op`. None if anything else decides whether it runs."""
    counters: dict[Atom, _Counter] = {
        f"ctx.block.{axis}": _Counter(0, 1, ["grid", number]) for number, axis in enumerate(kernel.grid_axes)
    }
    for loop in enclosing(op):
        if not isinstance(loop, scf.ForOp) or flags.VARYING.of(loop):
            return None
        if loop.body.block.args[0] in falling:
            if not (counter := _reversed(kernel, bounds, loop)):
                return None
            counters[loop.body.block.args[0]] = counter
            continue
        first, step = bounds.modular(loop.lb), bounds.modular(loop.step)
        for axis in GRID_AXES:
            # In `range(block.x * T, N, blocks.x * T)`, the CTAs together make the iterations of `range(0, N, T)`.
            block, size = f"ctx.block.{axis}", step.terms.get(f"ctx.blocks.{axis}", 0)
            is_grid_stride = step == Affine.of(f"ctx.blocks.{axis}") * size and first.terms == {block: size}
            if is_grid_stride and block in counters:
                del counters[block]
                first, step = Affine(first.constant), Affine(size)
        end = _formula(kernel, bounds, bounds.form(loop.ub))
        if first.terms or step.terms or step.constant <= 0 or end is None:
            return None
        count: Formula = ["cdiv", ["sub", end, first.constant], step.constant]
        counters[loop.body.block.args[0]] = _Counter(first.constant, step.constant, count)
    return counters


def _reversed(kernel: Kernel, bounds: Bounds, loop: scf.ForOp) -> _Counter | None:
    """The values of `-1 - counter` in rising order. That is the variable of a loop that counts down."""
    highest, below, step = bounds.form(loop.lb) * -1 - 1, bounds.form(loop.ub) * -1 - 1, bounds.form(loop.step)
    last = _formula(kernel, bounds, highest)
    if last is None or below.terms or step.terms or bounds.divisor(highest - highest.constant) % step.constant:
        return None
    first = below.constant + 1 + (highest.constant - below.constant - 1) % step.constant
    return _Counter(first, step.constant, ["cdiv", ["sub", last, first - 1], step.constant])


def _formula(kernel: Kernel, bounds: Bounds, form: Affine, quotients: int = MOST_QUOTIENTS) -> Formula | None:
    """The form as a launcher's formula, if it is over extents, and over quotients of such forms by constants."""
    formula: Formula = form.constant
    for atom, scale in form.terms.items():
        if isinstance(atom, str):
            term = _size_of(kernel, atom)
        else:
            term = _quotient(kernel, bounds, atom.owner, quotients - 1) if quotients else None
        if term is None:
            return None
        formula = ["add", formula, ["mul", term, scale]]
    return formula


def _size_of(kernel: Kernel, extent: str) -> Formula | None:
    for parameter in kernel.parameters:
        if parameter.shape and extent in parameter.shape:
            return ["size", parameter.name, parameter.shape.index(extent)]
    return None


def _quotient(kernel: Kernel, bounds: Bounds, op: object, quotients: int) -> Formula | None:
    """A formula rounds down and a kernel toward zero, so nothing may be negative."""
    if not isinstance(op, ops.ElementwiseOp) or op.fn.data != "div" or not bounds.never_negative(op.args[0]):
        return None
    dividend, divisor = _formula(kernel, bounds, bounds.form(op.args[0]), quotients), bounds.form(op.args[1])
    if dividend is None or divisor.terms or divisor.constant <= 0:
        return None
    return ["div", dividend, divisor.constant]

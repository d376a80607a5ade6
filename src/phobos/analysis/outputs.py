"""Finds a kernel's outputs, and the stores to them whose reach can be worked out from the grid and the sizes.

An *output* is a tensor that the kernel writes and never reads. One that the launcher allocates must be cleared,
unless its stores cover it. They do if their offsets count through it with no gaps:

    for n in range(0, N, 32) {
      Y[ctx.block.x * 8 :+ 8, n :+ 32] = ..       counts: [grid.x, cdiv(N, 32)]
    }                                             axis 0: 8 from 0, then steps of 8, counts[0] times
                                                  axis 1: 32 from 0, then steps of 32, counts[1] times

Only stores that every CTA makes are described: none under a branch, none through a view, none that adds. The launcher
puts in the numbers. Offsets are taken modulo the index's width, which is exact for a position inside the tensor.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from xdsl.dialects import scf
from xdsl.ir import BlockArgument, Operation

from phobos.analysis.bounds import Affine, Atom, Bounds
from phobos.contract import Formula
from phobos.ir.kernel import Kernel
from phobos.ir.tile import ops
from phobos.ir.tile.threads import AtomicOp
from phobos.ir.types import dtype_of
from phobos.ir.walking import Access, accesses_in, enclosing


@dataclass(frozen=True)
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
    bounds, outputs = Bounds(kernel), {}
    for index in sorted(accesses):
        if all(map(_only_writes, accesses[index])):
            stores = [_describe(kernel, bounds, access) for access in accesses[index]]
            outputs[kernel.parameters[index].name] = [store for store in stores if store]
    return outputs


def _only_writes(access: Access) -> bool:
    op = access.op
    if isinstance(op, AtomicOp):
        return op.kind.data == "add" and all(old.first_use is None for old in op.old)
    if isinstance(op, ops.StoreOp):
        return True
    return not access.reads and "synchronizes" not in op.attributes


def _describe(kernel: Kernel, bounds: Bounds, access: Access) -> dict[str, Any] | None:
    op = access.op
    if not isinstance(op, ops.StoreOp | ops.SetOp) or op.memory is not access.root:
        return None
    if "atomic" in op.attributes or "per_thread" in op.attributes:
        return None
    counters = _counters(kernel, bounds, op)
    if counters is None:
        return None
    counts = [counter.count for counter in counters.values()]
    numbers = {atom: number for number, atom in enumerate(counters)}
    lengths = op.lengths if isinstance(op, ops.StoreOp) else [1] * len(op.offsets)
    axes = []
    for offset, length in zip(op.offsets, lengths, strict=True):
        if dtype_of(offset) != kernel.index:
            return None
        form = bounds.modular(offset)
        first, steps = form.constant, []
        for atom, scale in form.terms.items():
            # An atom serves one axis. On two, it would walk a diagonal.
            counter = counters.pop(atom, None)
            if counter is None or scale < 0:
                return None
            first += scale * counter.first
            steps.append([scale * counter.step, numbers[atom]])
        axes.append({"first": first, "length": length, "steps": sorted(steps)})
    return {"counts": counts, "axes": axes}


def _counters(kernel: Kernel, bounds: Bounds, op: Operation) -> dict[Atom, _Counter] | None:
    """The axes of the grid and the loops around `op`. None if anything else decides whether it runs."""
    counters: dict[Atom, _Counter] = {
        f"ctx.block.{axis}": _Counter(0, 1, ["grid", number]) for number, axis in enumerate("xyz")
    }
    for loop in enclosing(op):
        if not isinstance(loop, scf.ForOp) or "varying" in loop.attributes:
            return None
        first, step = bounds.modular(loop.lb), bounds.modular(loop.step)
        for axis in "xyz":
            # In `range(block.x * T, N, blocks.x * T)`, the CTAs together make the iterations of `range(0, N, T)`.
            block, size = f"ctx.block.{axis}", step.terms.get(f"ctx.blocks.{axis}", 0)
            is_grid_stride = step == Affine.of(f"ctx.blocks.{axis}") * size and first.terms == {block: size}
            if is_grid_stride and block in counters:
                del counters[block]
                first, step = Affine(first.constant), Affine(size)
        end = _formula(kernel, bounds.form(loop.ub))
        if first.terms or step.terms or step.constant <= 0 or end is None:
            return None
        count: Formula = ["cdiv", ["sub", end, first.constant], step.constant]
        counters[loop.body.block.args[0]] = _Counter(first.constant, step.constant, count)
    return counters


def _formula(kernel: Kernel, form: Affine) -> Formula | None:
    """Of a form over extents alone."""
    sizes: dict[Atom | int, Formula] = {
        size: ["size", parameter.name, axis]
        for parameter in kernel.parameters
        for axis, size in enumerate(parameter.shape or ())
    }
    formula: Formula = form.constant
    for atom, scale in form.terms.items():
        if atom not in sizes:
            return None
        formula = ["add", formula, ["mul", sizes[atom], scale]]
    return formula

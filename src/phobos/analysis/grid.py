"""Infers the logical grid from how `ctx.block` steps through the tensors.

An access *walks* a tensor's axis when its offset there starts at `step * ctx.block.x + first`, both
constants. The grid covers the longest walk of a written tensor, or with none, of a tensor that is read.
Where the program leaves room for doubt there is no answer, and the caller must give a grid.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce

from xdsl.dialects import scf
from xdsl.ir import BlockArgument, Operation, SSAValue

from phobos.analysis.bounds import Affine, Atom, Bounds, loop_of
from phobos.analysis.steps import progressions
from phobos.contract import Formula
from phobos.frozen import frozen
from phobos.ir.kernel import Kernel
from phobos.ir.tile import ops
from phobos.ir.types import memory_of
from phobos.ir.walking import Access, accesses_in, enclosing

_WITHIN_A_CTA = ("ctx.thread", "ctx.warp", "ctx.lane")


@frozen
class _Use:
    """An axis of a tensor at an offset that depends on one axis of `ctx.block`. `step` is 0 unless it is a walk."""

    access: Access
    extent: Formula
    place: tuple[SSAValue, int]
    step: int
    first: int

    @property
    def blocks(self) -> Formula:
        if isinstance(self.extent, int):
            return max(0, -((self.first - self.extent) // self.step))
        rest: Formula = ["max", ["sub", self.extent, self.first], 0] if self.first else self.extent
        return rest if self.step == 1 else ["cdiv", rest, self.step]


def infer_grid(kernel: Kernel) -> list[Formula] | None:
    """A formula for each axis, or None."""
    if kernel.persistent:
        return [kernel.blocks or ["resident"], 1, 1]
    bounds = Bounds(kernel, may_wrap=False)
    read = {op.field.data for op in kernel.func.walk() if isinstance(op, ops.ContextOp) and _matters(op.result)}
    grid: list[Formula] = []
    for axis in kernel.grid_axes:
        size = _size(list(_uses(kernel, bounds, axis))) if f"block.{axis}" in read else 1
        if size is None:
            return None
        grid.append(size)
    return grid


def _matters(value: SSAValue) -> bool:
    """Whether anything but unused arithmetic depends on the value."""
    pending, seen = [value], {value}
    while pending:
        for use in pending.pop().uses:
            if not isinstance(use.operation, ops.ElementwiseOp):
                return True
            if use.operation.result not in seen:
                seen.add(use.operation.result)
                pending.append(use.operation.result)
    return False


def _size(uses: list[_Use]) -> Formula | None:
    walks = [use for use in uses if use.step]
    stores = [use for use in uses if use.access.writes and not use.access.reads]
    for a in stores:
        # An axis written in several parts, as by a concatenation: covering all of it would make them collide.
        if a.step and any(b.place == a.place and (b.step != a.step or b.first - a.first >= a.step) for b in stores):
            return None
    if written := [walk for walk in walks if walk.access.writes]:
        return _fold("max", written)
    # A scalar read that every CTA makes is not masked, so no larger grid is legal.
    if unmasked := [walk for walk in walks if _always_gets(walk.access)]:
        return _fold("min", unmasked)
    return _fold("max", walks) if walks else None


def _always_gets(access: Access) -> bool:
    return isinstance(access.op, ops.GetOp) and not any(enclosing(access.op))


def _fold(operator: str, walks: list[_Use]) -> Formula:
    distinct = {repr(walk.blocks): walk.blocks for walk in walks}
    return reduce(lambda a, b: [operator, a, b], distinct.values())


def _uses(kernel: Kernel, bounds: Bounds, axis: str) -> Iterator[_Use]:
    block, blocks = f"ctx.block.{axis}", f"ctx.blocks.{axis}"
    for access in accesses_in(kernel.func):
        if not isinstance(access.root, BlockArgument):
            continue
        name, shape = kernel.parameters[access.root.index].name, memory_of(access.op.operands[0]).shape
        for dimension, offset in enumerate(_offsets(bounds, access.op)):
            start, strides = _start(bounds, offset, blocks)
            terms = dict(start.terms)
            step, first = terms.pop(block, 0), start.constant
            if not step:
                continue
            if step < 0 and terms.get(blocks) == -step:  # the same walk, from the far end
                del terms[blocks]
                step, first = -step, first - step
            plain = all(atom in _WITHIN_A_CTA and scale > 0 for atom, scale in terms.items())
            walks = plain and step > 0 and all(stride < step for stride in strides)
            size = shape[dimension]
            extent: Formula = size if isinstance(size, int) else ["size", name, dimension]
            yield _Use(access, extent, (access.root, dimension), step if walks else 0, first)


def _offsets(bounds: Bounds, op: Operation) -> list[Affine]:
    """On each axis, the lowest position of the access."""
    offsets = [bounds.form(offset) for offset in getattr(op, "offsets", ())]
    for axis, positions in progressions(bounds, op).items() if isinstance(op, ops.SliceOp) else ():
        if positions.step != 1:
            offsets[axis] = positions.lowest
    return offsets


def _start(bounds: Bounds, form: Affine, blocks: str) -> tuple[Affine, list[int]]:
    """The form in the first iteration of each loop that raises it, and how far an iteration of each moves it."""
    strides: list[int] = []
    while True:
        for atom, scale in form.terms.items():
            if scale > 0 and (rising := _rising(bounds, atom)):
                break
        else:
            return form, strides
        loop, first, step = rising
        length = bounds.form(loop.ub) - bounds.form(loop.lb)
        once = not length.terms and length.constant <= bounds.form(loop.step).constant
        if step.terms and not (blocks in step.terms or set(step.terms) <= set(_WITHIN_A_CTA)):
            return form + (first - Affine.of(atom)) * scale + Affine.of(atom), strides  # left in, so not a walk
        if not once and all(isinstance(term, str) for term in length.terms):
            strides.append(step.constant * scale)
        form = form + (first - Affine.of(atom)) * scale


def _rising(bounds: Bounds, atom: Atom) -> tuple[scf.ForOp, Affine, Affine] | None:
    """The loop, the first value and the step of a counter, or of a carried variable that never falls."""
    if loop := loop_of(atom):
        return loop, bounds.form(loop.lb), bounds.form(loop.step)
    if isinstance(atom, BlockArgument) and isinstance(owner := atom.block.parent_op(), scf.ForOp):
        assert atom.block.last_op
        step = bounds.form(atom.block.last_op.operands[atom.index - 1]) - Affine.of(atom)
        if atom not in step.terms and bounds.never_negative(step):
            return owner, bounds.form(owner.iter_args[atom.index - 1]), step
    return None

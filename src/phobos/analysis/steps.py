"""Finds the picked positions that are evenly spaced, as those of a slice with a step are."""

from __future__ import annotations

from xdsl.ir import SSAValue

from phobos.analysis.bounds import Affine, Bounds
from phobos.frozen import frozen
from phobos.ir.tile import ops
from phobos.ir.types import dtype_of, is_tile


@frozen
class Progression:
    """The positions `first + step * i` of `ids`, for `i` below `count`. As in any modular form, the sums may wrap."""

    ids: SSAValue
    first: Affine
    step: int
    count: int

    @property
    def lowest(self) -> Affine:
        return self.first + min(0, self.step * (self.count - 1))


def picks_of(memory: SSAValue) -> tuple[SSAValue, dict[int, ops.PickOp]]:
    """The memory beneath its picks, and the pick on each axis."""
    picks = {}
    while isinstance(pick := memory.owner, ops.PickOp):
        picks[pick.axis.value.data], memory = pick, pick.memory
    return memory, picks


def step_of(pick: ops.PickOp) -> int:
    """The step that its author wrote, or else 1. This is for messages, and proves nothing."""
    form = Bounds(may_wrap=False).modular(pick.ids)
    return form.terms[iota] if (iota := _only_iota(form)) else 1


def _only_iota(form: Affine) -> SSAValue | None:
    tiles = [atom for atom in form.terms if not isinstance(atom, str) and is_tile(atom)]
    return tiles[0] if len(tiles) == 1 and isinstance(tiles[0].owner, ops.IotaOp) else None


def progressions(bounds: Bounds, op: ops.SliceOp) -> dict[int, Progression]:
    """The slice's evenly spaced positions, on each axis of the memory that has such."""
    found, picks = {}, picks_of(op.memory)[1]
    leaders = [pick.leader.value.data for pick in picks.values()]
    for axis, pick in picks.items():
        bits, index_bits = dtype_of(pick.ids).bits, dtype_of(op.offsets[axis]).bits
        if bits > index_bits or leaders.count(axis) != 1 or pick.leader != pick.axis:
            continue
        # Narrower ids wrap where an offset would not.
        form = bounds.modular(pick.ids) if bits == index_bits else bounds.form(pick.ids)
        if iota := _only_iota(form):
            step = form.terms[iota]
            found[axis] = Progression(pick.ids, form - Affine.of(iota) * step, step, op.lengths[axis])
    return found


def interleave(bounds: Bounds, a: ops.SliceOp, b: ops.SliceOp, apart_from: int) -> bool:
    """Whether they are slices of one memory that never meet, as even and odd rows. The axis `apart_from` is ignored."""
    theirs = progressions(bounds, b) if picks_of(a.memory)[0] is picks_of(b.memory)[0] else {}
    for axis, own in progressions(bounds, a).items():
        if axis != apart_from and axis in theirs and abs(own.step) == abs(theirs[axis].step):
            gap = own.first - theirs[axis].first
            if not gap.terms and gap.constant % own.step and abs(gap.constant) < abs(own.step):
                return True
    return False

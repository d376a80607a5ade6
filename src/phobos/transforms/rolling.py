"""Keeps a slice that later iterations load again, as when a stencil marches through planes.

                                              a = U[lo - 1]; b = U[lo]
    for z in range(lo, hi):                   for z in range(lo, hi):
        f(U[z - 1], U[z], U[z + 1])               c = U[z + 1]
                                                  f(a, b, c)
                                                  a = b; b = c

It is exact if the kernel never writes the tensor: the offsets have the same bits, and every slice is masked, so the
loads before the loop are harmless even if it has no iteration.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from xdsl.dialects import scf
from xdsl.ir import BlockArgument, SSAValue

from phobos.analysis.bounds import Bounds
from phobos.analysis.job import Job
from phobos.analysis.resources import registers
from phobos.ir.builder import Builder, constant_of
from phobos.ir.editing import backward_slice, clone_ops, defined_in, definer_of, find, recarry, replace
from phobos.ir.tile import flags, ops
from phobos.ir.types import bytes_of, is_tile
from phobos.transforms.cleanup import clean_up
from phobos.transforms.loops import is_invariant

LEAST_USE = 0.5  # the loads that are saved, for each tile that is held

_Chain = dict[ops.LoadOp, int]  # loads of the same slices, each with how many iterations it is behind the first


def roll_loads(job: Job) -> None:
    func, rolled = job.kernel.func, False
    if not job.schedule.merge_overlapping_loads or find(func, ops.DotOp):
        return
    for loop in find(func, scf.ForOp):
        spare_bytes = 4 * registers(job).for_prefetching * job.kernel.threads
        for chain, paces in _chains(job, loop):
            held = max(chain.values())
            held_bytes = held * bytes_of(next(iter(chain)).result)
            if held and len(chain) - 1 >= LEAST_USE * held and held_bytes <= spare_bytes:
                loop, spare_bytes, rolled = _roll(job, loop, chain, paces), spare_bytes - held_bytes, True
    if rolled:
        clean_up(job)


def _chains(job: Job, loop: scf.ForOp) -> list[tuple[_Chain, list[int]]]:
    """Each with how far its slices move in an iteration, on each axis."""
    bounds, counter, step = Bounds(job.kernel, job.options), loop.body.block.args[0], int(constant_of(loop.step) or 0)
    groups: dict[Any, _Chain] = defaultdict(dict)
    for load in [op for op in loop.body.block.ops if isinstance(op, ops.LoadOp)]:
        forms = [bounds.modular(offset) for offset in load.offsets]
        paces = tuple(form.terms.get(counter, 0) * step for form in forms)
        atoms = [atom for form in forms for atom in form.terms if not isinstance(atom, str) and atom is not counter]
        if not any(paces) or any(defined_in(loop, value) for value in (load.memory, *atoms)):
            continue
        if not _is_constant(job, load.memory) or not all(is_invariant(job, loop, at, counter) for at in load.offsets):
            continue
        lead = next(form.constant // pace for form, pace in zip(forms, paces, strict=True) if pace)
        place = [
            (frozenset(form.terms.items()), form.constant - lead * pace)
            for form, pace in zip(forms, paces, strict=True)
        ]
        groups[paces, load.memory, load.axes, load.lengths, *place][load] = lead
    return [
        ({load: max(leads.values()) - lead for load, lead in leads.items()}, list(paces))
        for (paces, *_), leads in groups.items()
    ]


def _is_constant(job: Job, memory: SSAValue) -> bool:
    """Whether it is a tensor that is only read, or a window of one."""
    while isinstance(memory.owner, ops.WindowOp):
        memory = memory.owner.memory
    return isinstance(memory, BlockArgument) and not is_tile(memory) and job.effects.read_only(memory)


def _roll(job: Job, loop: scf.ForOp, chain: _Chain, paces: list[int]) -> scf.ForOp:
    leader, held = min(chain, key=chain.__getitem__), max(chain.values())
    builder, mapping = Builder.before(loop), dict[SSAValue, SSAValue]({loop.body.block.args[0]: loop.lb})
    builder.location = leader.location
    clone_ops(builder, backward_slice(loop, leader.offsets), mapping)
    start = [mapping.get(offset, offset) for offset in leader.offsets]
    earlier = [
        builder.shifted(start, {axis: -ago * pace for axis, pace in enumerate(paces)}) for ago in range(1, held + 1)
    ]
    firsts = [builder.load(leader.memory, offsets, leader.lengths, leader.axes) for offsets in earlier]
    flags.WITH_HALO.set(definer_of(firsts[0]))
    loop = recarry(loop, range(len(loop.results)), [(first, first) for first in firsts])
    body = loop.body.block
    tiles = [leader.result, *body.args[-held:]]
    assert body.last_op
    body.last_op.operands = [*body.last_op.operands[:-held], *tiles[:-1]]
    for load, ago in chain.items():
        if ago:
            replace(load, tiles[ago])
    job.remark(leader, "halo", f"it is kept for {held} more iterations, which would load it again")
    return loop

"""Atomics, grid barriers and workspaces."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from phobos.ir.tile import flags, threads
from phobos.ir.types import memory_of
from phobos.reference.control import Running, Wait
from phobos.reference.cta import Action, Cta, action
from phobos.reference.memory import COMBINE, Memory, atomic_flush, checked, new_workspace
from phobos.reference.numbers import Array

_UPDATES: dict[str, Callable[..., Array]] = {
    **COMBINE,
    "cas": lambda old, expected, new: new if old == expected else old,
    "store": lambda old, new: new,
}


@action(threads.AtomicOp)
def _atomic(op: threads.AtomicOp) -> Action:
    update, rank, per_thread = _UPDATES.get(op.kind.data), len(op.offsets), flags.PER_THREAD.of(op)

    def act(cta: Cta, array: Array, key: tuple[Array, ...], values: tuple[Array, ...]) -> Array:
        old = array[key]
        if update:
            flush = atomic_flush(cta, op.memory) if op.kind.data == "add" else lambda x: x
            array[key] = flush(update(flush(old), *map(flush, values)))
            if array[key] != old:
                cta.launch.changes += 1
        return old

    def run(cta: Cta, memory: Memory, *operands: Array) -> list[Array]:
        key = checked(cta, op, memory, operands[:rank], per_thread)
        if not per_thread:
            return [act(cta, memory.array, key, operands[rank:])][: len(op.old)]
        each = zip(*key, *map(cta.each, operands[rank:]), strict=True)
        olds = [act(cta, memory.array, own[: len(key)], own[len(key) :]) for own in each]
        return [cta.spread(np.array(olds))][: len(op.old)]

    return run


@action(threads.GridBarrierOp)
def _grid_barrier(op: threads.GridBarrierOp) -> Action:
    rank = len(op.arrivals)

    def run(cta: Cta, memory: Memory, *offsets: Array) -> Running:
        arrivals, rounds = (checked(cta, op, memory, word, varies=False) for word in (offsets[:rank], offsets[rank:]))
        words, this_round = memory.array, memory.array[rounds]
        words[arrivals] += 1
        cta.launch.changes += 1
        if words[arrivals] == np.prod(cta.launch.grid):
            words[arrivals], words[rounds] = 0, this_round + 1
        while words[rounds] == this_round:
            yield Wait(op, is_stuck=True)
        return []

    return run


@action(threads.ScratchOp)
def _workspace(op: threads.ScratchOp) -> Action:
    name, kind = op.tensor.data, memory_of(op.result)

    def run(cta: Cta) -> Memory:
        launch = cta.launch
        if name not in launch.tensors:
            workspace = next(workspace for workspace in launch.kernel.scratch if workspace["name"] == name)
            launch.tensors[name] = new_workspace(workspace, launch.grid, launch.tensors)
            shape = launch.tensors[name].shape
            launch.extents |= {
                extent: size for extent, size in zip(kind.shape, shape, strict=True) if isinstance(extent, str)
            }
        return Memory(launch.tensors[name], f"`{name}`")

    return run

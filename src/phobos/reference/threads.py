"""The ops of per-thread code, `print` and `assert`."""

from __future__ import annotations

import sys
from collections.abc import Iterator

import numpy as np

from phobos.ir.tile import flags, threads
from phobos.ir.types import dtype_of
from phobos.reference.cta import Action, Cta, action
from phobos.reference.memory import Memory, checked
from phobos.reference.numbers import Array, bytes_of, word_of


@action(threads.ShuffleOp)
def _shuffle(op: threads.ShuffleOp) -> Action:
    mode, width = op.mode.data, op.width.value.data

    def run(cta: Cta, value: Array, given: Array) -> Array:
        if not value.ndim:
            return value
        own, given = np.arange(cta.threads), given & 31
        first = own - own % width
        source = {"from": first + given % width, "xor": own ^ given, "up": own - given, "down": own + given}[mode]
        return value[np.where((first <= source) & (source < first + width), source, own)]

    return run


@action(threads.WarpFoldOp)
def _warp_fold(op: threads.WarpFoldOp) -> Action:
    fold: np.ufunc = {"add": np.add, "max": np.maximum, "min": np.minimum}[op.fn.data]

    def run(cta: Cta, value: Array) -> Array:
        folded = fold.reduce(np.broadcast_to(value, cta.threads).reshape(-1, 32), axis=1, dtype=value.dtype)
        return np.repeat(folded, 32) if value.ndim else folded[0]

    return run


@action(threads.VoteOp)
def _vote(op: threads.VoteOp) -> Action:
    fold = np.any if op.mode.data == "any" else np.all
    return lambda cta, test: np.repeat(fold(test.reshape(-1, 32), axis=1), 32) if test.ndim else test


@action(threads.WordOp)
def _word(op: threads.WordOp) -> Action:
    return lambda cta, *parts: word_of(*parts)


def _run_keys(
    cta: Cta, op: threads.GetRunOp | threads.SetRunOp, memory: Memory, offsets: tuple[Array, ...], varies: bool
) -> Iterator[tuple[Array, ...]]:
    """The subscripts of each element. In a dense tensor, a run that starts past its row lies in the rows after it."""
    axis, shape = op.axis.value.data, memory.shape
    is_dense = memory.array.flags.c_contiguous and memory.array.size
    is_past = offsets[-1] >= shape[-1] if is_dense and axis == len(shape) - 1 else False
    carries = np.any(is_past)
    for step in range(op.length):
        positions = [offset + step if index == axis else offset for index, offset in enumerate(offsets)]
        for inner in range(axis, 0, -1) if carries else ():
            carry = np.where(is_past, np.maximum(positions[inner], 0) // shape[inner], 0)
            positions[inner - 1] = positions[inner - 1] + carry
            positions[inner] = positions[inner] - carry * shape[inner]
        yield checked(cta, op, memory, positions, varies)


@action(threads.GetRunOp)
def _get_run(op: threads.GetRunOp) -> Action:
    def run(cta: Cta, memory: Memory, *offsets: Array) -> list[Array]:
        varies = any(offset.ndim for offset in offsets)
        found = [memory.array[key] for key in _run_keys(cta, op, memory, offsets, varies)]
        return [cta.spread(element) for element in found] if varies else found

    return run


@action(threads.SetRunOp)
def _set_run(op: threads.SetRunOp) -> Action:
    rank, kind = len(op.offsets), dtype_of(op.memory).numpy

    def run(cta: Cta, memory: Memory, *operands: Array) -> None:
        varies, values = any(operand.ndim for operand in operands), operands[rank:]
        elements = [part.astype(kind) for word in values for part in bytes_of(word)] if op.words else values
        for key, element in zip(_run_keys(cta, op, memory, operands[:rank], varies), elements, strict=True):
            memory.array[key] = cta.each(element) if varies else element
        cta.launch.changes += 1

    return run


@action(threads.BarrierOp)
def _barrier(op: threads.BarrierOp) -> Action:
    return lambda cta: None  # the threads move in step


@action(threads.PrintOp)
def _print(op: threads.PrintOp) -> Action:
    texts = [text.data for text in op.texts]
    formats = [{"f32": ".7g", "f64": ".16g"}.get(dtype_of(value).name, "d") for value in op.values]

    def run(cta: Cta, *values: Array) -> None:
        per_thread = flags.PER_THREAD.of(op)
        for position, thread in enumerate(cta.running if per_thread else [0]):
            shown = [
                format(cta.each(value)[position].item(), spec) for value, spec in zip(values, formats, strict=True)
            ]
            line = "".join(text + number for text, number in zip(texts, [*shown, ""], strict=True))
            sys.stdout.write(f"block {cta.block}{f' thread {thread}' * per_thread}: {line}\n")

    return run


@action(threads.AssertOp)
def _assert(op: threads.AssertOp) -> Action:
    def run(cta: Cta, holds: Array) -> None:
        if (failed := cta.running[~cta.each(holds)]).size:
            raise cta.fault(op, f"assertion `{op.message.data}` failed", thread=int(failed[0]) if holds.ndim else None)

    return run

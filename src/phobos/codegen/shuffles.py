"""Changes a tile's layout without leaving the warp. `layout.shuffles` explains the steps."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from phobos.codegen import ptx
from phobos.codegen.emitter import Emitter
from phobos.codegen.llvm import Value
from phobos.codegen.words import pack, unpack
from phobos.layout.shuffles import Shuffles, Swap

Words = dict[int, Value]  # by the register of their first element


def shuffle_tile(e: Emitter, plan: Shuffles, values: Sequence[Value]) -> list[Value]:
    """The registers of the target layout, from those of the source."""
    is_packed, (needed, *kept) = len(plan.word) > 1, plan.words_sent()
    sent: Words = {}
    for first in sorted(needed):
        parts = [values[first + offset] for offset, _ in plan.word]
        sent[first] = pack(parts)[0] if is_packed else parts[0]
    for swap, registers in zip(plan.before, kept, strict=True):
        sent = _swapped(e, swap, sent, sorted(registers))

    lane = e.f.of(sum(e.thread // bit % 2 * lane_bit for bit, lane_bit in plan.lane))
    arrived: dict[tuple[int, int], Value] = {}
    for read in plan.reads:
        if (key := (read.source, read.lane_xor)) not in arrived:
            word = sent[read.source]
            arrived[key] = word if plan.is_own(read) else ptx.shuffle(word, "idx", lane ^ read.lane_xor)
    received = {read.target: arrived[read.source, read.lane_xor] for read in plan.reads}
    for swap in plan.after:
        received = _swapped(e, swap, received, received)

    found: dict[int, Value] = {}
    for first, word in received.items():
        parts = unpack([word], values[0].type, len(plan.word)) if is_packed else [word]
        found.update((first + offset, part) for (_, offset), part in zip(plan.word, parts, strict=True))
    return [found[register] for register in range(len(found))]


def _swapped(e: Emitter, swap: Swap, words: Words, registers: Iterable[int]) -> Words:
    swaps = (e.thread // swap.thread_bit % 2).equals(1)
    return {register: e.f.select(swaps, words[swap.partner(register)], words[register]) for register in registers}

"""Changes of layout in which every element stays within its warp, by selects and shuffles.

Composing the target layout with the source's inverse tells, for each digit of the target, which digit of the source
it was. A digit that goes from register to register is a renaming, and one that goes from lane to lane only changes the
lane that a shuffle reads. The hard case is a bit that goes from register to lane while another goes the opposite way,
because a lane hands the same register to all who read it. So the lanes with that bit first swap their registers:

              source      odd lanes swap     shuffle register 1     odd lanes swap
    lane 0     a b             a b                  a c                  a c
    lane 1     c d             d c                  d b                  b d

That takes at most one shuffle for each register of the target, however many such pairs of bits there are. Narrow
elements that are together before and after travel in one word.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache

from phobos.frozen import frozen
from phobos.layout.algebra import CTA, LANE, REGISTER, WARP, compose, invert
from phobos.layout.registers import Layout, Mode, places

LANE_BITS = (1, 2, 4, 8, 16)


@frozen
class Swap:
    """Threads with a bit of their number set swap the registers that differ in one bit. Both are place values."""

    thread_bit: int
    register_bit: int

    def partner(self, register: int) -> int:
        return register - self.register_bit if register // self.register_bit % 2 else register + self.register_bit


@frozen
class Read:
    """A word of the target is this one of the source, in the lane that the plan names with `lane_xor` flipped."""

    target: int
    source: int
    lane_xor: int


@frozen
class Shuffles:
    """Swaps, then reads from other lanes, then swaps. A word goes by the register of its first element."""

    word: tuple[tuple[int, int], ...]  # for each of its elements, how far on its source and target registers are
    before: tuple[Swap, ...]
    lane: tuple[tuple[int, int], ...]  # a bit of the thread's number, and the bit that it sets in the lane to read
    reads: tuple[Read, ...]
    after: tuple[Swap, ...]

    def is_own(self, read: Read) -> bool:
        """Whether every lane would read itself."""
        return read.lane_xor == 0 and self.lane == tuple(zip(LANE_BITS, LANE_BITS, strict=True))

    def words_sent(self) -> list[set[int]]:
        """The source's words that are needed before each swap, and last those that are read."""
        needed = [{read.source for read in self.reads}]
        for swap in reversed(self.before):
            needed.insert(0, needed[0] | {swap.partner(register) for register in needed[0]})
        return needed

    @property
    def shuffles(self) -> int:
        return len({(read.source, read.lane_xor) for read in self.reads if not self.is_own(read)})

    @property
    def selects(self) -> int:
        return sum(map(len, self.words_sent()[1:])) + len(self.after) * len(self.reads)


@lru_cache(maxsize=256)
def plan_shuffles(source: Layout, target: Layout, rank: int, element_bits: int) -> Shuffles | None:
    """None if an element has to leave its warp, or if the two layouts cut an axis at places that do not nest."""
    moves = compose(target, invert(source, rank))
    if moves is None or not _stays_in_warps(source, moves):
        return None
    if any(mode.axis in (REGISTER, LANE) and mode.size & (mode.size - 1) for mode in moves.warp):
        return None
    to_lanes = list(_bits(moves.lane, REGISTER))
    to_registers = list(_bits(moves.register, LANE))
    lane = [*_bits(moves.lane, LANE), *((32 * bit, was) for bit, was in _bits(moves.warp, LANE))]
    spare = [bit for bit, _ in _bits(source.lane, None)]  # lanes that differ in these bits hold the same
    before = [Swap(32 * bit, was) for bit, was in _bits(moves.warp, REGISTER)]
    after, paired = [], []
    for lane_bit, source_register_bit in to_lanes:
        if to_registers:
            register_bit, source_lane_bit = next((bit for bit in to_registers if bit[1] == lane_bit), to_registers[0])
            to_registers.remove((register_bit, source_lane_bit))
            after.append(Swap(lane_bit, register_bit))
            paired.append((register_bit, source_register_bit))
        elif spare:  # each of two replicas offers one of the two registers
            source_lane_bit = lane_bit if lane_bit in spare else spare[0]
            spare.remove(source_lane_bit)
        else:
            return None
        before.append(Swap(source_lane_bit, source_register_bit))
        lane.append((lane_bit, source_lane_bit))
    lane += [(bit, bit) for bit in spare]
    word = _word(moves, 32 // element_bits if element_bits in (8, 16) else 1)
    reads, covered = [], set[int]()
    for register, point in enumerate(moves.offsets(4)):
        if register not in covered:
            covered.update(register + offset for _, offset in word)
            swapped = sum(register // bit % 2 * source_bit for bit, source_bit in paired)
            reads.append(Read(register, point[REGISTER] + swapped, point[LANE]))
    return Shuffles(word, tuple(before), tuple(sorted(lane)), tuple(reads), tuple(after))


def _stays_in_warps(source: Layout, moves: Layout) -> bool:
    """Whether each digit that tells the source's warps or CTAs apart is still the same digit of their number."""
    for level, held, modes in (WARP, source.warp, moves.warp), (CTA, source.cta, moves.cta):
        kept = math.prod(mode.size for mode, place in places(modes) if (mode.axis, mode.stride) == (level, place))
        if kept != math.prod(mode.size for mode in held if mode.axis is not None):
            return False
    return not any(mode.axis in (REGISTER, LANE) for mode in moves.cta)


def _bits(modes: Sequence[Mode], axis: int | None) -> Iterator[tuple[int, int]]:
    """The bits of the modes on an axis, whose sizes are powers of two: the place value and the stride of each."""
    for mode, place in places(modes):
        if mode.axis == axis:
            yield from ((place << bit, mode.stride << bit) for bit in range(mode.size.bit_length() - 1))


def _word(moves: Layout, most: int) -> tuple[tuple[int, int], ...]:
    """Up to `most` elements that share a thread in both layouts."""
    word = [(0, 0)]
    for mode, place in places(moves.register):
        if mode.axis == REGISTER:
            digits = range(math.gcd(mode.size, most // len(word)))
            word = [
                (source + digit * mode.stride, target + digit * place) for digit in digits for source, target in word
            ]
    return tuple(word)

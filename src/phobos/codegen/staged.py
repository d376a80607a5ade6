"""A scaled dot on tensor cores. Each iteration puts a step of k in shared memory, and starts loading the next.

The weights are the instruction's left operand: they have more factors, and a row's factor is cheaper
to load than a column's, because four lanes share it.

The accumulator is scaled after every stretch, and that arithmetic is the limit. So the tensor cores add their
integer to the bits of 1.5 * 2^23, which makes it an `f32` with no conversion, and the FMA that
applies the weight's scale also takes that constant away again.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, chain, product

from phobos.codegen import ptx
from phobos.codegen.assembly import At, Out, compute, run
from phobos.codegen.decoding import ONES, Decoded
from phobos.codegen.emitter import Emitter
from phobos.codegen.lines import Quantized, operands_of
from phobos.codegen.llvm import Guard, Number, Value, all_of
from phobos.codegen.numbers import apply
from phobos.codegen.roles import reloaded_thread
from phobos.codegen.shared import SharedTile
from phobos.ir.gpu import marks
from phobos.ir.gpu.quantized import QuantizedStage, Side
from phobos.ir.tile.quantized import ScaledDotOp
from phobos.ir.types import layout_of
from phobos.layout.mma import PART
from phobos.layout.registers import COL, ROW
from phobos.layout.shared import CHUNK_BYTES
from phobos.quant.decoder import RUN

BIAS, BIAS_BITS = 1.5 * 2**23, 0x4B400000


class _Staged:
    """The weights or the activations in one copy of the stage."""

    def __init__(self, stage: QuantizedStage, address: Value, is_left: bool) -> None:
        side = stage.sides[0 if is_left else 1]
        first = address if is_left else address + stage.sides[0].bytes(stage.runs)
        quants, *self.tables = (first + start for start in accumulate([0, *side.sizes_bytes(stage.runs)[:-1]]))
        self.is_left, self.quants = is_left, SharedTile(quants, side.quants(stage.runs))
        self.pitch_bytes, self.length = side.factors_pitch_bytes, side.decoder.stretch_weights

    def write(self, line: Value, first: Value, stretches: Sequence[Decoded]) -> None:
        """`first` is the position of the first weight in the step."""
        words = [word for stretch in stretches for word in stretch.quants]
        for at in range(0, len(words), 4):
            ptx.store(self.quants.at((line, first), (0, 4 * at)), words[at : at + 4])
        # Among sixteen lines, those that one lane needs lie side by side.
        within = line % 8 * 2 + line // 8 % 2 if self.is_left else line % 8 // 2 * 4 + line // 8 % 2 * 2 + line % 2
        place = first // self.length * self.pitch_bytes + ((line & -16) + within) * 4
        for index, stretch in enumerate(stretches):
            # Without its last two bits, a scale times the bias is exact. One that came from an `f16` has none there.
            scale = stretch.scale.cast("bitcast", "i32") & -4 if self.is_left else stretch.scale
            ptx.store(self.tables[0] + place + index * self.pitch_bytes, [scale])
            if stretch.offset is not None:
                ptx.store(self.tables[1] + place + index * self.pitch_bytes, [stretch.offset])

    def matrices(self, lane: Value, origin: tuple[Number, Number], line: int, k: int) -> list[list[Value]]:
        """Sixteen lines of a run: for each half of the lines, a word for each half of the run."""
        name = "ldmatrix.sync.aligned.m8n8.x4.shared.b16"
        down, deep = (lane // 8 % 2, lane // 16) if self.is_left else (lane // 16, lane // 8 % 2)
        address = self.quants.at((origin[0] + lane % 8 + 8 * down, origin[1] + 16 * deep), (line, k))
        words = run(lane.f, name, [Out("i32") for _ in range(4)], At(address))
        return [words[0::2], words[1::2]] if self.is_left else [words[:2], words[2:]]

    def factors(self, lane: Value, origin: tuple[Number, Number], line: int, k: int) -> list[list[Value]]:
        """From each table, those of the lane's two rows or four columns among sixteen."""
        place = self._factors_place(lane, origin, line, k)
        return [ptx.load(table + place, "float", 2 if self.is_left else 4) for table in self.tables]

    def factor_pairs(self, lane: Value, origin: tuple[Number, Number], line: int, k: int) -> list[list[Value]]:
        """Two of those, at a multiple of eight lines. The load is volatile, or ptxas would hold them for later."""
        place, name = self._factors_place(lane, origin, line & -16, k) + line % 16, "ld.volatile.shared.v2.f32"
        return [run(lane.f, name, [Out("float"), Out("float")], At(table + place)) for table in self.tables]

    def _factors_place(self, lane: Value, origin: tuple[Number, Number], line: int, k: int) -> Value:
        count, mine = (2, lane // 4) if self.is_left else (4, lane % 4)
        stretch = lane.f.of(origin[1]) // self.length + k // self.length
        return stretch * self.pitch_bytes + (mine * count + origin[0] + line) * 4


def _integer_sums(e: Emitter, a: Sequence[Sequence[Value]], b: Sequence[Value], first: int) -> list[Value]:
    """The sums of a 16x8 block over one stretch, from `first`. `a` has the upper rows' words, and any lower rows'."""

    def mma(rows: int, a: list[Value], b: Sequence[Value], sums: list[Value]) -> list[Value]:
        name = f"mma.sync.aligned.m{rows}n8k{16 * len(b)}.row.col.s32.s8.s8.s32"
        return run(e.f, name, [Out("i32") for _ in sums], a, list(b), sums)

    if len(a) == 2 and e.target.mma_depth_bytes == RUN:
        return mma(16, [word for pair in zip(*a, strict=True) for word in pair], b, [e.f.of(first)] * 4)
    halves = [[e.f.of(first)] * 2 for _ in a]
    for step, right in enumerate(b):
        halves = [mma(8, [words[step]], [right], sums) for words, sums in zip(a, halves, strict=True)]
    return list(chain(*halves))


def _biased_sums(e: Emitter, a: Sequence[Sequence[Value]], b: Sequence[Value]) -> list[Value]:
    return [total.cast("bitcast", "float") for total in _integer_sums(e, a, b, BIAS_BITS)]


def _add_blocks(
    e: Emitter,
    weights: Sequence[tuple[list[list[Value]], list[list[Value]]]],
    a: Sequence[Value],
    a_scales: Sequence[Value],
    totals: Sequence[Sequence[Value]],
) -> list[list[Value]]:
    """One stretch of eight rows of activations, times the words and the factors of each sixteen rows of weights."""
    less_bias, results = e.f.constant("float", -BIAS), []
    if len(weights[0][1]) > 1:  # an offset multiplies the plain sum of the activations
        plain = [total.binary("fadd", less_bias) for total in _biased_sums(e, [[e.f.of(ONES)] * len(a)] * 2, a)]
    for (words, (scales, *offsets)), before in zip(weights, totals, strict=True):
        after = []
        for (i, j), biased, total in zip(product((0, 1), repeat=2), _biased_sums(e, words, a), before, strict=True):
            scaled = apply("fma", biased, scales[i], scales[i].binary("fmul", less_bias))
            if offsets:
                scaled = apply("fma", plain[j], offsets[0][i], scaled)
            after.append(apply("fma", scaled, a_scales[j], total))
        results.append(after)
    return results


def _multiply_step(e: Emitter, op: ScaledDotOp, left: _Staged, right: _Staged, totals: Sequence[Value]) -> list[Value]:
    layout, lane = layout_of(op.result), e.lane
    points, share = layout.offsets(2), marks.QUANTIZED_STAGE.of(op).runs // layout.extent(PART) * RUN
    sums = dict(zip(points, totals, strict=True))
    rows, cols = (sorted({point[axis] for point in points if point[axis] % 16 == 0}) for axis in (ROW, COL))
    corner = e.coordinates(layout.warp, e.thread // 32, 3)
    w_origin, a_origin = ((corner[axis], corner[PART] * share) for axis in (COL, ROW))

    def add_block(k: int, row: int, col: int) -> None:
        """In the fewest registers: with no bias to hold, and with nothing kept for the next block."""
        w_words, a_words = left.matrices(lane, w_origin, col, k), right.matrices(lane, a_origin, row, k)
        for start in range(0, RUN, left.length):
            part = slice(start // 16, (start + left.length) // 16)
            scales, *offsets = left.factor_pairs(lane, w_origin, col, k + start)
            for first, a in (row, a_words[0][part]), (row + 8, a_words[1][part]):
                (a_scales,) = right.factor_pairs(lane, a_origin, first, k)
                products = _integer_sums(e, [half[part] for half in w_words], a, 0)
                plain = _integer_sums(e, [[e.f.of(ONES)] * len(a)], a, 0) if offsets else []
                for (i, j), whole in zip(product((0, 1), repeat=2), products, strict=True):
                    scaled, point = apply("mul", whole.cast("sitofp", "float"), scales[i]), (first + j, col + 8 * i)
                    if offsets:
                        scaled = apply("fma", plain[j].cast("sitofp", "float"), offsets[0][i], scaled)
                    (sums[point],) = run(e.f, "mov.b32", Out("float"), apply("fma", scaled, a_scales[j], sums[point]))
                ptx.fence_schedule(e.f)

    if marks.QUANTIZED_STAGE.of(op).by_blocks:
        for block in product(range(0, share, RUN), rows, cols):
            add_block(*block)
        return [sums[point] for point in points]
    for k in range(0, share, RUN):
        w_words = [left.matrices(lane, w_origin, col, k) for col in cols]
        a_words = {row: right.matrices(lane, a_origin, row, k) for row in rows}
        a_scales = {row: right.factors(lane, a_origin, row, k)[0] for row in rows}
        for start in range(0, RUN, left.length):
            part = slice(start // 16, (start + left.length) // 16)
            weights = [
                ([half[part] for half in words], left.factors(lane, w_origin, col, k + start))
                for col, words in zip(cols, w_words, strict=True)
            ]
            for row, half in product(rows, (0, 1)):
                blocks = [[(row + 8 * half + j, col + i) for i in (0, 8) for j in (0, 1)] for col in cols]
                before = [[sums[point] for point in block] for block in blocks]
                after = _add_blocks(e, weights, a_words[row][half][part], a_scales[row][2 * half :], before)
                for block_points, values in zip(blocks, after, strict=True):
                    sums.update(zip(block_points, values, strict=True))
    return [sums[point] for point in points]


class _Carrier:
    """A thread's share in bringing one side from memory to the stage. Neighbouring lanes lie along k."""

    def __init__(self, e: Emitter, source: Quantized, side: Side, runs: int) -> None:
        self.e, self.source, self.side, self.runs = e, source, side, runs
        self.units = runs * RUN // side.decoder.unit_weights
        self.unit, self.lines = e.thread % self.units, self._lines(self.units)

    def _lines(self, lanes: int) -> list[tuple[Value, Guard]]:
        """The thread's lines when so many lanes share one, each with whether the stage has it."""
        pace, count = self.e.entry.threads // lanes, self.side.lines
        lines = {first: self.e.thread // lanes + first for first in range(0, count, pace)}
        return [(line, first + pace <= count or line < count) for first, line in lines.items()]

    def _is_padded(self, lanes: int) -> bool:
        return len(self._lines(lanes)) * self.e.entry.threads // lanes > self.source.quants.op.count

    def fetch(self, step: Value) -> list[Value]:
        places = [(line, step * self.units + self.unit) for line, _ in self.lines]
        loaded = self.source.fetch(places, self._is_padded(self.units), with_quants=not self.side.copied)
        return [word for pieces in loaded for word in pieces]

    def write(self, staged: _Staged, step: Value, words: Sequence[Value]) -> None:
        each, source = len(words) // len(self.lines), self.source
        for index, (line, is_staged) in enumerate(self.lines):
            pieces = words[index * each : (index + 1) * each]
            with self.e.f.when(is_staged):
                if self.side.copied:
                    stretches = [Decoded([], source.scale(pieces), None)]
                else:
                    stretches = source.decode(step * self.units + self.unit, pieces)
                staged.write(line, self.unit * source.decoder.unit_weights, stretches)

    def copy(self, staged: _Staged, step: Value, guard: Guard) -> None:
        """Quants that are plain bytes go by `cp.async`, past the registers."""
        f, quants, lanes = self.e.f, self.source.quants, self.runs * RUN // CHUNK_BYTES
        within = self.e.thread % lanes * CHUNK_BYTES
        place = step * (self.runs * RUN) + within
        for line, is_staged in self._lines(lanes) if self.side.copied else ():
            exists = not self._is_padded(lanes) or line < quants.op.count
            inside = all_of([exists, quants.inside(line, place, self.source.units * RUN)])
            present = f.select(inside, f.of(CHUNK_BYTES), 0)
            addresses = At(staged.quants.at((line, within), (0, 0))), At(quants.address(line, place))
            run(f, "cp.async.cg.shared.global", *addresses, CHUNK_BYTES, present, guard=all_of([guard, is_staged]))


def multiply_staged(e: Emitter, op: ScaledDotOp) -> list[Value]:
    f, stage, registers = e.f, marks.QUANTIZED_STAGE.of(op), layout_of(op.result).registers
    a, w = operands_of(e, op)
    # Other ops count on this one's barriers, so it makes an iteration even when K is 0.
    steps = apply("max", (a.units + stage.runs - 1) // stage.runs, f.of(1))

    def sides_of(step: Value) -> list[_Staged]:
        # Opaque, or LLVM would choose between the copies anew in each address.
        address = compute(f, "mov.b32", "i32", e.buffer(op) + step % stage.copies * stage.bytes)
        return [_Staged(stage, address, is_left) for is_left in (True, False)]

    def thread() -> Emitter:
        """If registers are short, each part of an iteration works out its own addresses."""
        return replace(e, thread=reloaded_thread(e)) if stage.is_tight else e

    def new_carriers() -> list[_Carrier]:
        own = thread()
        return [_Carrier(own, source, side, stage.runs) for source, side in zip((w, a), stage.sides, strict=True)]

    def start_copies(step: Value) -> None:
        for carrier, staged in zip(new_carriers(), sides_of(step), strict=True):
            carrier.copy(staged, step, step < steps)
        run(f, "cp.async.commit_group")

    firsts = [new_carriers()[0].fetch(f.of(0))] if op.waits and not stage.is_tight else []
    if op.waits:
        run(f, "griddepcontrol.wait")
    if stage.uses_cp_async:
        start_copies(f.of(0))
    firsts += [carrier.fetch(f.of(0)) for carrier in new_carriers()[len(firsts) :] if not stage.is_tight]

    def iteration(step: Value, now: list[Value]) -> list[Value]:
        (left, right), carriers = sides_of(step), new_carriers()
        if not stage.is_tight:
            split = registers + len(firsts[0])
            words = [now[registers:split], now[split:]]
        else:
            words = [carrier.fetch(step) for carrier in carriers]
        if stage.copies == 1:
            e.barrier()
        carriers[1].write(right, step, words[1])
        carriers[0].write(left, step, words[0])
        following = [word for carrier in carriers if not stage.is_tight for word in carrier.fetch(step + 1)]
        if stage.uses_cp_async:
            run(f, "cp.async.wait_group", 0)
        e.barrier()
        if stage.uses_cp_async:
            start_copies(step + 1)
        return [*_multiply_step(thread(), op, left, right, now[:registers]), *following]

    zeros = [f.constant("float", 0)] * registers
    return f.count(f.of(0), steps, 1, [*zeros, *chain(*firsts)], iteration)[:registers]

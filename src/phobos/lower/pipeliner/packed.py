"""Offers the pipeliner the loads from which a dot's operand is unpacked, so that it stages them as they lie in memory.

    words = load W[k]                           shared = local_alloc (load W[k])        which a copy engine may take
    w = f16(words >> 4 * iota & 15)             words = local_load shared
    acc = dot(w, x, acc)                        w = f16(words >> 4 * iota & 15)

The stage then holds a quarter of the operand's bytes, and each thread reads from it just what its own registers of the
operand come from. Scales and zero points travel in the same stage.

So do the loads of any left operand that `wgmma` takes from registers. They then share one pair of mbarriers, and a
cluster can multicast them.
"""

from __future__ import annotations

from xdsl.dialects import scf
from xdsl.ir import SSAValue

from phobos.analysis.access import width_of
from phobos.analysis.bounds import Bounds
from phobos.analysis.job import Job
from phobos.analysis.resources import shared_bytes_for_pipelines
from phobos.frozen import frozen
from phobos.intmath import round_up
from phobos.ir.builder import Builder
from phobos.ir.editing import find, in_loop, replace, users
from phobos.ir.gpu import marks
from phobos.ir.gpu.ops import DecodeOp, LocalAllocOp, LocalLoadOp
from phobos.ir.gpu.quantized import SUMMED_ROWS
from phobos.ir.tile import ops
from phobos.ir.types import bytes_of, dtype_of, is_shared, is_tile, memory_of, shape_of, value_type
from phobos.layout.boxes import MOST_ELEMENTS
from phobos.layout.registers import COL, ROW
from phobos.layout.shared import SharedLayout
from phobos.lower.pipeliner.obstacles import picked_ids
from phobos.target import REGISTERS_PER_SM
from phobos.transforms.swap import unpacking_of

BUSY_WARPS = 16  # on an SM
UNPACKING_REGISTERS = 32  # for the words that an operand comes from, and the loop's addresses
STREAMED_REGISTERS = 48  # for the parts of both operands that are on their way to an MMA
MOST_DEQUANT_ROWS = 32  # with more, the tensor cores are the limit


@frozen
class Offer:
    original: ops.LoadOp  # it has no users meanwhile
    alloc: LocalAllocOp
    tile: SSAValue  # in the original's place
    dot: ops.DotOp

    def withdraw(self) -> None:
        self.tile.replace_all_uses_with(self.original.result)
        (reader,) = users(self.alloc.result)
        replace(reader, self.alloc.source)
        replace(self.alloc, self.alloc.source)


def offer_packed_loads(job: Job) -> list[Offer]:
    if not job.schedule.stage_packed_operands:
        return []
    bounds, ids, offers = Bounds(job.kernel, job.options), picked_ids(job), list[Offer]()
    for dot in filter(in_loop, find(job.kernel.func, ops.DotOp)):
        for operand in dot.a, dot.b:
            loads = _loads_behind(dot, operand)
            is_packed = all(bytes_of(load.result) < bytes_of(operand) for load in loads)
            is_computed = not is_shared(operand) and marks.TILING.of(dot).atom == "wgmma"
            stage_bytes = bytes_of(dot.b) + sum(bytes_of(load.result) for load in loads)
            if is_packed or (is_computed and 2 * stage_bytes <= shared_bytes_for_pipelines(job)):
                free = [load for load in loads if load.result not in ids and not _is_operand(load)]
                offers += [offer for load in free if (offer := _offer(job, bounds, load, dot))]
    return offers


def ctas_for_unpacking(job: Job, producer_threads: int) -> int:
    """How many CTAs should share an SM, as far as registers allow: 1 unless a loop unpacks and the choice is ours.

    Unpacking is arithmetic, whose latencies only other warps hide. So more CTAs are worth more than more stages.
    """
    kernel, dots = job.kernel, find(job.kernel.func, ops.DotOp)
    streamed = [dot for dot in dots if marks.TILING.of(dot).depth_run]  # their MMAs take each part as it is unpacked
    has_few_rows = all(min(shape_of(dot.result)[ROW:]) <= MOST_DEQUANT_ROWS for dot in dots)
    decodes = has_few_rows and any(in_loop(op) or op.summed or streamed for op in find(kernel.func, DecodeOp))
    unpacks = decodes or any(map(marks.UNPACKED.of, dots))
    if not unpacks or kernel.min_blocks or kernel.max_registers or kernel.co_resident:
        return 1
    carried = [value for loop in find(kernel.func, scf.ForOp) for value in loop.results if is_tile(value)]
    operands = [bytes_of(dot.a) for dot in dots if not is_shared(dot.a) and dot not in streamed]
    for dot in streamed[:1]:
        blocks = marks.TILING.of(dot).layout.without([COL]).registers // 2 if decodes else 1  # of 16 rows, in a warp
        operands.append(min(bytes_of(dot.a), 4 * STREAMED_REGISTERS * blocks * kernel.threads))
    if not dots:
        operands = [4 * kernel.threads * max(map(_decoding_registers, find(kernel.func, DecodeOp)))]
    held_bytes = max(sum(map(bytes_of, tiles)) for tiles in (carried, [dot.result for dot in dots])) + sum(operands)
    needed = round_up(held_bytes // 4 // kernel.threads + UNPACKING_REGISTERS, 8)
    warps = REGISTERS_PER_SM // (32 * needed) // 4 * 4  # each quarter of an SM has its own registers
    busy_warps = BUSY_WARPS if dots else 2 * BUSY_WARPS
    return max(1, min(busy_warps // job.warps, warps // (job.warps + producer_threads // 32)))


def _decoding_registers(op: DecodeOp) -> int:
    """Of a thread: for all its weights, or if it multiplies them at once, for its sums and the units under way."""
    results = marks.RESULT_LAYOUT.of(op).registers
    if not op.summed:
        return results
    return results + 8 + min(op.summed.data.without([COL]).registers, SUMMED_ROWS) * (op.decoder.unit_words + 4)


def _is_operand(load: ops.LoadOp) -> bool:
    return any(isinstance(user, LocalAllocOp) for user in users(load.result))


def _loads_behind(dot: ops.DotOp, operand: SSAValue) -> list[ops.LoadOp]:
    """The loads of tensors in the dot's own block from which the operand is unpacked."""
    while isinstance(op := operand.owner, LocalAllocOp | ops.TransposeOp):
        operand = op.source
    loads = [op for op in unpacking_of(operand, dot.parent) or () if isinstance(op, ops.LoadOp)]
    return [load for load in loads if memory_of(load.memory).space == "global"]


def _offer(job: Job, bounds: Bounds, load: ops.LoadOp, dot: ops.DotOp) -> Offer | None:
    """Copy engines take tiles of two axes, so the load sheds those of size 1."""
    shape, contiguous = shape_of(load.result), width_of(job, bounds, load).axis
    long = [axis for axis in range(-len(shape), 0) if shape[axis] > 1]
    if contiguous is None or len(long) > 2:
        return None
    builder, axes = Builder.after(load), [-1, *(load.axes[axis] for axis in long)][-2:]
    plain = builder.load(load.memory, load.offsets, load.lengths, axes)
    layout = _stage_layout(plain, COL if contiguous == long[-1] else ROW)
    alloc = builder.make(LocalAllocOp, [plain], [value_type(dtype_of(plain), shape_of(plain), layout)])
    tile = builder.reshape(builder.make(LocalLoadOp, [alloc.result], [plain.type]).result, shape)
    load.result.replace_all_uses_with(tile)
    return Offer(load, alloc, tile, dot)


def _stage_layout(tile: SSAValue, axis: int) -> SharedLayout:
    shape, element_bytes, across = list(shape_of(tile)), dtype_of(tile).bytes, ROW + COL - axis
    if shape[across] == 1 and shape[axis] <= MOST_ELEMENTS:
        return SharedLayout.plain(shape, element_bytes, axis)
    shape[across] = round_up(shape[across], 8)
    return SharedLayout.swizzled(shape, element_bytes, axis)

"""MMAs by `wgmma`: a warpgroup multiplies 64 rows at a time, straight from shared memory.

All the instructions of one `pgpu.mma` stay in one piece of assembly, and form one group.
"""

from __future__ import annotations

from collections.abc import Callable

from xdsl.ir import SSAValue

from phobos.codegen.assembly import Instruction, Out, run, run_all
from phobos.codegen.emitter import CONSUMER_BARRIER, Emitter, emits
from phobos.codegen.llvm import Number, Value
from phobos.codegen.matrices import block_points
from phobos.codegen.mma import left_fragments, type_names
from phobos.codegen.words import pack, unpack, word_types
from phobos.ir.editing import is_zero
from phobos.ir.gpu import ops as gpu
from phobos.ir.gpu.ops import MmaWaitOp, PingPongOp
from phobos.ir.types import dtype_of, is_future, is_shared, shape_of
from phobos.layout.mma import DEPTH_BYTES, Tiling
from phobos.layout.registers import COL, ROW

_SWIZZLE_MODES = {128: 1, 64: 2, 32: 3}


def _descriptors(e: Emitter, value: SSAValue, tiling: Tiling, outer_axis: int) -> Callable[[int, int], Value]:
    """The matrix descriptors of this warpgroup's part of the operand."""
    return descriptors(e, value, outer_axis, e.coordinates(tiling.layout.warp, e.warp // 4 * 4, 2)[outer_axis])


def descriptors(
    e: Emitter, value: SSAValue, outer_axis: int, first: Number, bits: int = 0
) -> Callable[[int, int], Value]:
    """Gives the operand's descriptor, with further `bits` set, at an offset from `first` along the result, and along k.

    Bits 0-13 hold the address, 16-29 the distance between panels and 32-45 that between groups of
    eight lines, all in units of 16 bytes. Bits 62-63 name the swizzle.
    """
    tile = e[value]
    layout = tile.layout
    is_transposed = layout.axis == outer_axis
    first_bytes = first // layout.panel * layout.panel_bytes if is_transposed else first * layout.pitch_bytes
    leading = layout.panel_bytes if is_transposed else 16
    low = (((tile.address + first_bytes) & 0x3FFFF) >> 4) + ((leading >> 4) << 16)
    # Opaque, or LLVM would hoist the descriptor of every step out of the loop. Then ptxas runs out of uniform
    # registers, gives up on them for the whole role, and spills.
    low = run(e.f, "mov.b32", Out("i32"), low)[0]
    high = ((((8 * layout.swizzle_bytes) >> 4) | (_SWIZZLE_MODES[layout.swizzle_bytes] << 30)) << 32) | bits

    def at(offset: int, k: int) -> Value:
        moved = low + (layout.offset_bytes(*((k, offset) if is_transposed else (offset, k))) >> 4)
        return moved.cast("zext", "i64") | e.f.constant("i64", high)

    return at


def _own_registers(e: Emitter, words: Callable[[int, int], list[Value]]) -> Callable[[int, int], list[Value]]:
    """Gives each constant word of a left operand, such as a zero of padding, a register of its own.

    The operand is read while the MMA runs, so it must not share a register that other code copies.
    """

    def own(word: Value) -> Value:
        return word if word.number is None else run(e.f, "mov.b32", Out("i32"), int(word.number))[0]

    return lambda row, k: list(map(own, words(row, k)))


def multiply_by_wgmma(e: Emitter, op: gpu.MmaOp, tiling: Tiling) -> list[Value]:
    points, width, dtype = tiling.layout.offsets(2), tiling.instruction_cols, dtype_of(op.a)
    accumulators, starts_at_zero = dict(zip(points, e[op.acc], strict=True)), is_zero(op.acc)
    type, step = e[op.acc][0].type, DEPTH_BYTES // dtype.bytes
    blocks = {
        (row, col): [point for more in range(0, width, 8) for point in block_points(row, col + more, tiling.rows_apart)]
        for row in tiling.block_rows
        for col in range(0, tiling.cols_per_warp, width)
    }
    outs = {
        corner: [Out(word) for word in word_types(type, len(block))]
        if starts_at_zero
        else [Out.tied(word) for word in pack([accumulators[point] for point in block])]
        for corner, block in blocks.items()
    }
    left = _descriptors(e, op.a, tiling, ROW) if is_shared(op.a) else _own_registers(e, left_fragments(e, op.a, tiling))
    right = _descriptors(e, op.b, tiling, COL)
    # The operands' signs. ptxas 13.0 drops a minus on a left operand of which some registers are constants.
    options = [1, -1 if op.negate else 1] if dtype.is_float else []
    if dtype.is_half:
        options += [int(e[x].layout.axis == axis) for x, axis in ((op.a, ROW), (op.b, COL)) if is_shared(x)]
    total, operands = type_names(op)
    name = f"wgmma.mma_async.sync.aligned.m64n{width}k{step}.{total}.{operands}"

    instructions: list[Instruction] = [("wgmma.fence.sync.aligned",)]
    if op.promote:  # a block at a time, while the other warpgroup has the tensor cores
        for (row, col), block in blocks.items():
            part, depths = [Out(type) for _ in block], range(0, shape_of(op.a)[COL], step)
            steps = [(name, part, left(row, k), right(col, k), int(k > 0), *options) for k in depths]
            ending = ("wgmma.commit_group.sync.aligned",), ("wgmma.wait_group.sync.aligned", 0)
            for point, value in zip(block, run_all(e.f, [*instructions, *steps, *ending]), strict=True):
                # In inline PTX, since LLVM would sink a plain addition.
                (accumulators[point],) = run(e.f, "add.rn.f32", Out(type), accumulators[point], value)
        return [accumulators[point] for point in points]
    for k in range(0, shape_of(op.a)[COL], step):
        adds = int(k > 0 or not starts_at_zero)
        instructions += [(name, outs[row, col], left(row, k), right(col, k), adds, *options) for row, col in blocks]
    instructions.append(("wgmma.commit_group.sync.aligned",))
    if not is_future(op.result):
        instructions.append(("wgmma.wait_group.sync.aligned", 0))
    results = unpack(run_all(e.f, instructions), type)
    accumulators = dict(zip((point for block in blocks.values() for point in block), results, strict=True))
    return [accumulators[point] for point in points]


@emits(MmaWaitOp)
def _mma_wait(e: Emitter, op: MmaWaitOp) -> tuple[list[Value], ...]:
    """The values pass through the wait, so that LLVM cannot move a use of them above it."""
    groups = [[Out.tied(word) for word in pack(e[value])] for value in op.futures]
    wait = "wgmma.wait_group.sync.aligned", op.pending.value.data
    words = iter(run_all(e.f, [wait], keep=[out for group in groups for out in group]))
    return tuple(
        unpack([next(words) for _ in group], e[value][0].type, len(e[value]))
        for value, group in zip(op.futures, groups, strict=True)
    )


@emits(PingPongOp)
def _ping_pong(e: Emitter, op: PingPongOp) -> None:
    """Each warpgroup has a named barrier, at which it meets the one before it."""
    if op.waits:
        run(e.f, "bar.sync", e.warp // 4 + CONSUMER_BARRIER + 1, 256)
    else:
        run(e.f, "bar.arrive", (e.warp // 4 + 1) % (e.entry.warps // 4) + CONSUMER_BARRIER + 1, 256)

"""Facts about work on tiles: where they live, and their dots, reductions and changes of layout."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from xdsl.ir import Operation, SSAValue

from phobos.analysis.pressure import registers_of
from phobos.explain.facts import Fact, Scheduled, count, in_registers, listed, memory_name, swizzle_name, tile_name
from phobos.explain.listings import access_bytes
from phobos.intmath import cdiv
from phobos.ir.editing import users
from phobos.ir.gpu import marks
from phobos.ir.gpu.layout_rules import is_renaming, shuffles_of
from phobos.ir.gpu.ops import ConvertLayoutOp, LocalAllocOp, MmaWaitOp
from phobos.ir.tile import ops
from phobos.ir.tile.folds import CombiningOp, ScanOp
from phobos.ir.tile.quantized import ScaledDotOp
from phobos.ir.tile.sorting import TakeOp
from phobos.ir.types import is_shared, layout_of, memory_of, shape_of, shared_layout_of
from phobos.layout.registers import COL, ROW

_MULTIPLIES = ("tcgen05.mma", "wgmma.mma", "mma.", "fma.", "mad.", "dp4a.")


def home_facts(kernel: Scheduled, op: Operation) -> Iterator[Fact]:
    """Where the op's tiles live, if they take shared memory or outlive their line."""
    if isinstance(op, ops.AllocOp):
        kind, size = memory_of(op.result), marks.BUFFER.of(op).bytes
        message = f"{kind.dtype}{list(kind.shape)} lives in {size} bytes of shared memory, since it is indexed"
        yield kernel.fact(op, "tile", message, space="shared", bytes=size)
    elif isinstance(op, LocalAllocOp):
        layout = shared_layout_of(op.result)
        message = f"{tile_name(op.result)} is put in shared memory {swizzle_name(layout)}, for {reader_name(op)}"
        yield kernel.fact(op, "tile", message, space="shared", bytes=layout.bytes)
    elif not op.regions and not isinstance(op, MmaWaitOp):
        for tile in filter(in_registers, op.results):
            if all(kernel.line(user) == kernel.line(op) or isinstance(user, LocalAllocOp) for user in users(tile)):
                continue
            if tile in kernel.in_tensor_memory:
                yield kernel.fact(op, "tile", f"{tile_name(tile)} lives in tensor memory", space="tensor")
            else:
                message = f"{tile_name(tile)} lives in registers: {registers_of(tile)} in each thread"
                yield kernel.fact(op, "tile", message, space="registers", registers=registers_of(tile))


def reader_name(op: LocalAllocOp) -> str:
    return "a `take`" if any(isinstance(user, TakeOp) for user in users(op.result)) else "a dot"


def dot_fact(kernel: Scheduled, op: ops.DotOp) -> Fact:
    tiling, (rows, cols) = marks.TILING.of(op), shape_of(op.result)[ROW:]
    emitted = Counter(code.opcode for code in kernel.emitted(op, *_MULTIPLIES))
    on_tensor_cores = tiling.atom != "fma"
    names = [name for name, _ in emitted.most_common() if ("mma" in name) == on_tensor_cores] or [tiling.atom]
    padded = tiling.layout.extent(ROW), tiling.layout.extent(COL)
    each = padded[0] // tiling.warp_rows, padded[1] // tiling.warp_cols
    left = "shared memory" if is_shared(op.a) else tiling.left_home
    message = (
        f"{names[0]} on {'tensor cores' if on_tensor_cores else 'the FMA units'}: "
        f"{tiling.warp_rows} x {tiling.warp_cols} warps hold {each[0]} x {each[1]} each of {tile_name(op.result)}"
        f"{f', padded to {padded[0]} x {padded[1]}' if padded != (rows, cols) else ''}; "
        f"the left operand is in {left}"
    )
    warps = [tiling.warp_rows, tiling.warp_cols]
    return kernel.fact(
        op, "dot", message, instruction=names[0], tensor_cores=on_tensor_cores, warps=warps, warp_tile=each
    )


def scaled_dot_facts(kernel: Scheduled, op: ScaledDotOp) -> Iterator[Fact]:
    """A scaled dot's instruction, and how it reads its operands. Its pass has a remark on its tiling."""
    if emitted := kernel.emitted(op, "wgmma.mma", "mma.") or kernel.emitted(op, *_MULTIPLIES):
        name = next((code.opcode for code in emitted if code.opcode.startswith("dp4a")), emitted[0].opcode)
        message = f"{name} on {'tensor cores' if 'mma' in name else 'the ordinary units'}"
        yield kernel.fact(op, "dot", message, instruction=name, tensor_cores="mma" in name)
    for prefix, how in ("cp.async.c", "by cp.async"), ("ld.global", "into registers"):
        if sizes := sorted(set(filter(None, map(access_bytes, kernel.emitted(op, prefix)))), reverse=True):
            message = f"the dot reads operands {how}, {listed(list(map(str, sizes)))} bytes at a time"
            yield kernel.fact(op, "load", message, widths_bytes=sizes)


def reduction_fact(kernel: Scheduled, op: ops.ReduceOp | CombiningOp) -> Fact:
    layout, axis = layout_of(op.operands[0]), op.axis.value.data
    lanes = math.prod(mode.size for mode in layout.lane if mode.axis == axis)
    warps = math.prod(mode.size for mode in layout.warp if mode.axis == axis)
    steps = ["within each thread"]
    if lanes > 1:
        steps.append(f"among {lanes} lanes by shuffles")
    if warps > 1:
        steps.append(f"among {warps} warps, which takes shared memory and a barrier")
    kind = op.kind.data if isinstance(op, ops.ReduceOp) else "fold"
    if isinstance(op, ScanOp):
        kind = f"running {op.kind}" if op.kind else "scan"
    message = f"the {kind} of {tile_name(op.operands[0])}: {', then '.join(steps)}"
    return kernel.fact(op, "reduction", message, lanes=lanes, warps=warps)


def conversion_fact(kernel: Scheduled, op: ConvertLayoutOp) -> Fact:
    exchange = marks.EXCHANGE.get(op)
    giver, taker = _anchor(kernel, op.source, [op.source.owner]), _anchor(kernel, op.result, users(op.result))
    how = "by renaming registers, which is free"
    if exchange:
        rounds = cdiv(shape_of(op.source)[exchange.axis], exchange.length)
        how = f"through {exchange.buffer.bytes} bytes of shared memory and {count(2 * rounds - 1, 'barrier')}"
    elif not is_renaming(op) and (plan := shuffles_of(op)):
        how = f"within each warp, by {count(plan.shuffles, 'shuffle')} and {count(plan.selects, 'select')}"
    message = f"{tile_name(op.source)} changes its layout {how}, because {giver} and {taker} need different ones"
    return kernel.fact(op, "conversion", message, through_shared=bool(exchange))


def _anchor(kernel: Scheduled, tile: SSAValue, neighbours: Iterable[Any]) -> str:
    """What gave a tile its layout."""
    for op in [*neighbours, *kernel.ops]:
        if isinstance(op, ops.DotOp | ops.LoadOp | ops.StoreOp | ops.ReduceOp):
            held = op.tile if isinstance(op, ops.SliceOp) else op.result
            layouts = [layout_of(held)]
            if len(shape_of(held)) == 2:
                layouts.append(layout_of(held).transposed())
            if op in neighbours or any(layout.renames(layout_of(tile)) for layout in layouts):
                kinds = {ops.DotOp: "dot", ops.ReduceOp: "reduction"}
                what = kinds.get(type(op)) or f"{'load from' if op.results else 'store to'} "
                what += memory_name(kernel.job, op.memory) if isinstance(op, ops.SliceOp) else ""
                return f"the {what} on line {kernel.line(op)}"
    return f"line {kernel.line(next(op for op in [*neighbours, tile.owner] if isinstance(op, Operation)))}"

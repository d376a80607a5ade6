"""Keeps a tile once where one dot takes all of it and another a part, as with the keys and values of latent attention.

    s = dot_t(q, kv)                  becomes      v = kv[:, :512]
    o = dot(p, kv[:, :512])                        s = dot_t(q[:, :512], v) + dot_t(q[:, 512:], kv[:, 512:])
                                                   o = dot(p, v)

Each operand gets its own place in shared memory, so on the left the first 512 columns are copied and kept twice.
On the right both dots read one tile. The first dot is cut along k, which changes nothing but the order of its sum.

Ensures: an operand that is a part of a load is a load of its own, which a pipeline can bring.
"""

from __future__ import annotations

from itertools import pairwise, product

from xdsl.dialects import scf
from xdsl.ir import SSAValue

from phobos.analysis.bounds import Bounds
from phobos.analysis.job import Job
from phobos.ir.builder import Builder
from phobos.ir.editing import after_definition, ancestor_in, definer_of, find, move_before, replace
from phobos.ir.tile import ops
from phobos.ir.types import dtype_of, shape_of
from phobos.ir.walking import blocks_of
from phobos.layout.mma import DEPTH_BYTES
from phobos.layout.registers import COL, ROW
from phobos.transforms.cleanup import clean_up


def share_operands(job: Job) -> None:
    dots = [dot for dot in find(job.kernel.func, ops.DotOp) if len(shape_of(dot.result)) == 2]
    tiles = dict.fromkeys(_untransposed(operand)[0] for dot in dots for operand in (dot.a, dot.b))
    changed = [_share_with_branches(job, tile) or _load_alone(tile) for tile in list(tiles) if tile.uses]
    if any(changed):
        clean_up(job)
    while len(dots) > 1 and _cut_one(job):
        clean_up(job)


def _untransposed(tile: SSAValue, axis: int = COL) -> tuple[SSAValue, int]:
    """The matrix beneath its transposes, and which of its axes this one is."""
    while isinstance(tile.owner, ops.TransposeOp):
        tile, axis = tile.owner.source, ROW + COL - axis
    return tile, axis


def _share_with_branches(job: Job, tile: SSAValue) -> bool:
    """If the operand is a slice that nothing writes, has the branches beside it take it, and not load it again."""
    load = tile.owner
    if not isinstance(load, ops.LoadOp) or not load.parent or not job.effects.read_only(load.memory):
        return False
    branches = [op for op in load.parent.ops if isinstance(op, scf.IfOp)]
    inside = [op for branch in branches for side in blocks_of(branch) for op in side.ops]
    twins = [op for op in inside if isinstance(op, ops.LoadOp) and _are_alike(op, load)]
    for twin in twins:
        if (branch := ancestor_in(load.parent, twin)).is_before_in_block(load):
            move_before(load, branch)
        replace(twin, tile if twin.axes == load.axes else Builder.before(twin).transpose(tile))
    return bool(twins)


def _are_alike(a: ops.LoadOp, b: ops.LoadOp) -> bool:
    """Whether they read the same matrix, of which one may be the transpose."""
    return list(a.operands) == list(b.operands) and a.lengths == b.lengths and a.axes in (b.axes, b.axes[::-1])


def _load_alone(tile: SSAValue) -> bool:
    """If the tile is some rows or columns of a load, loads just those in its place."""
    if not isinstance(op := tile.owner, ops.ExtractSliceOp) or len(shape_of(op.source)) != 2:
        return False
    cut = [axis for axis in (ROW, COL) if shape_of(tile)[axis] < shape_of(op.source)[axis]]
    if len(cut) != 1 or not is_loaded_in_parts(op.source, cut[0]):
        return False
    replace(op, part_of(op.source, cut[0], int(op.starts.get_values()[cut[0]]), shape_of(tile)[cut[0]]))
    return True


def is_loaded_in_parts(tile: SSAValue, axis: int) -> bool:
    """Whether the matrix is a load, of which any part along this axis can be loaded alone."""
    tile, axis = _untransposed(tile, axis)
    if not isinstance(load := tile.owner, ops.LoadOp) or load.axes[axis] < 0:
        return False
    memory = load.memory
    while isinstance(view := memory.owner, ops.PickOp | ops.WindowOp):
        if isinstance(view, ops.PickOp) and load.axes[axis] in (view.axis.value.data, view.leader.value.data):
            return False
        memory = view.memory
    return True


def part_of(tile: SSAValue, axis: int, start: int, length: int) -> SSAValue:
    """Some rows or columns of a matrix, made where the whole is made."""
    op, builder = tile.owner, after_definition(tile)
    if isinstance(op, ops.TransposeOp):
        return builder.transpose(part_of(op.source, ROW + COL - axis, start, length))
    if isinstance(op, ops.LoadOp) and is_loaded_in_parts(tile, axis):
        lengths = list(op.lengths)
        lengths[op.axes[axis]] = length
        return builder.load(op.memory, builder.shifted(op.offsets, {op.axes[axis]: start}), lengths, op.axes)
    starts, lengths = [0, 0], list(shape_of(tile))
    starts[axis], lengths[axis] = start, length
    return builder.extract_slice(tile, starts, lengths)


def _cut_one(job: Job) -> bool:
    """Cuts the first dot that has an operand of which another operand is a part."""
    dots = [dot for dot in find(job.kernel.func, ops.DotOp) if len(shape_of(dot.result)) == 2]
    bounds = Bounds(job.kernel, job.options)
    for dot, position, other in product(dots, (0, 1), dots):
        whole, axis = _untransposed(dot.operands[position], (COL, ROW)[position])
        for part in [_untransposed(operand)[0] for operand in (other.a, other.b)] if other.parent is dot.parent else []:
            edges = _edges_within(job, bounds, whole, axis, part)
            if edges and not any(edge * dtype_of(whole).bytes % DEPTH_BYTES for edge in edges):
                job.remark(dot, "dot", "cut along k, so that it shares a part of an operand with another dot")
                _cut(dot, position, edges, part)
                return True
    return False


def _edges_within(job: Job, bounds: Bounds, whole: SSAValue, axis: int, part: SSAValue) -> tuple[int, int] | None:
    """Where the part starts and ends, if it is shorter than the whole along this axis, and otherwise the same."""
    big, small, size = whole.owner, part.owner, shape_of(whole)[axis]
    if isinstance(small, ops.ExtractSliceOp) and small.source is whole:
        start, length = int(small.starts.get_values()[axis]), shape_of(part)[axis]
        across = ROW + COL - axis
        return (start, start + length) if shape_of(part)[across] == shape_of(whole)[across] else None
    if not (isinstance(big, ops.LoadOp) and isinstance(small, ops.LoadOp) and is_loaded_in_parts(whole, axis)):
        return None
    if small.memory is not big.memory or small.parent is not big.parent or sorted(small.axes) != sorted(big.axes):
        return None
    gaps = [bounds.difference(own, of) for own, of in zip(small.offsets, big.offsets, strict=True)]
    along = big.axes[axis]
    start, length = gaps[along].constant, small.lengths[along]
    others = [other for other in range(len(gaps)) if other != along]
    is_alike = not any(gaps[other].constant or small.lengths[other] != big.lengths[other] for other in others)
    is_inside = not any(gap.terms for gap in gaps) and length < size and 0 <= start <= size - length
    return (start, start + length) if is_alike and is_inside and job.effects.read_only(big.memory) else None


def _cut(dot: ops.DotOp, position: int, edges: tuple[int, int], part: SSAValue) -> None:
    """Makes a chain of up to three dots, of which the one between the edges reads `part`."""
    whole, axis = _untransposed(dot.operands[position], (COL, ROW)[position])
    big, small = definer_of(whole), definer_of(part)
    is_flipped = isinstance(big, ops.LoadOp) and isinstance(small, ops.LoadOp) and big.axes != small.axes
    if isinstance(small, ops.ExtractSliceOp) or big.is_before_in_block(small):
        early = part_of(whole, axis, edges[0], edges[1] - edges[0])  # the dot may stand before the part
        part = after_definition(early).transpose(early) if is_flipped else early
        replace(small, part)
    is_transposed = is_flipped != (axis != (COL, ROW)[position])
    total, builder = dot.acc, Builder.before(dot)
    for start, end in pairwise(sorted({0, *edges, shape_of(dot.a)[COL]})):
        operands = [part_of(dot.a, COL, start, end - start), part_of(dot.b, ROW, start, end - start), total]
        if (start, end) == edges:
            operands[position] = builder.transpose(part) if is_transposed else part
        piece = builder.insert(dot.clone())
        piece.operands, total = operands, piece.result
    replace(dot, total)

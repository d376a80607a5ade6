"""Plans each dot: its MMA atom, its tiling over warps, and where its operands lie.

Ensures: every `tile.dot` has a `pgpu.tiling`. Its operands are shared tiles, except for a left operand
that can stay in the registers where an earlier dot left it, or where the loop unpacks it.
Beside such a one, a right operand of few columns is read into registers too.
"""

from __future__ import annotations

import math
from dataclasses import replace

from xdsl.ir import Operation, SSAValue

from phobos.analysis.access import contiguous_axis
from phobos.analysis.bounds import Bounds
from phobos.analysis.job import Job
from phobos.analysis.resources import registers
from phobos.dtypes import F32, F64
from phobos.intmath import round_up
from phobos.ir.builder import Builder, integer
from phobos.ir.editing import after_definition, closure, find, flows, in_loop, is_zero, operands_if, users
from phobos.ir.gpu import marks
from phobos.ir.gpu.ops import LocalAllocOp, LocalLoadOp
from phobos.ir.kernel import span_of
from phobos.ir.tile import flags, ops
from phobos.ir.tile.folds import FoldOp
from phobos.ir.tile.quantized import DequantOp
from phobos.ir.types import dtype_of, is_tile, shape_of, value_type
from phobos.layout.boxes import MOST_ELEMENTS
from phobos.layout.mma import DEPTH_BYTES, Tiling, fma_tiling, mma_tiling, wgmma_tiling
from phobos.layout.registers import COL, ROW
from phobos.layout.shared import SharedLayout
from phobos.layout.tensor_memory import tcgen05_tiling
from phobos.lower.left_operands import hoist_invariants, is_made_in_fragments
from phobos.lower.runs import add_up_parts, for_runs, tiling_in_runs
from phobos.lower.tensor_memory.selection import has_room_for_left_operand, why_not_tcgen05
from phobos.target import TARGETS, VECTOR_BYTES
from phobos.transforms.cleanup import clean_up
from phobos.transforms.swap import dequant_behind, unpacking_of


def select_mma(job: Job) -> None:
    dots = find(job.kernel.func, ops.DotOp)
    reached = _reached_from(job, dots)
    chained = {dot for dot in dots if any(dot.a in values for values in reached.values())}
    by_rows = set(chained)
    for dot, values in reached.items():
        alike = [value for value in values if shape_of(value) == shape_of(dot.result)]
        reduced = any(isinstance(user, ops.ReduceOp | FoldOp) for value in alike for user in users(value))
        if reduced or any(other.a in values for other in chained):
            by_rows.add(dot)
    # Dots that share an accumulator must share a tiling.
    by_rows |= {dot for dot in dots for other in by_rows if dot.acc in reached[other] or other.acc in reached[dot]}

    bounds = Bounds(job.kernel, job.options)
    for dot in dots:
        majors = [contiguous_axis(job, bounds, operand) for operand in (dot.a, dot.b)]
        if dot.wants_tensor_cores and not dtype_of(dot.a).is_half:
            majors = [COL, ROW]  # only 16-bit operands can be transposed on the way in
        is_unpacked = _is_unpacked(dot, majors[0])
        in_runs = tiling_in_runs(job, dot, majors) if is_unpacked else None
        is_unpacked = is_unpacked and (bool(in_runs) or not dequant_behind(dot.a))
        tiling = in_runs or _choose_tiling(job, dot, majors, dot in by_rows or is_unpacked)
        if is_unpacked and majors[0] == ROW and tiling.warp_cols == 1 and tiling.atom != "tcgen05":
            tiling = tiling.with_adjacent_rows()
        marks.TILING.set(dot, tiling)
        if _promotes(job, dot):
            marks.PROMOTE.set(dot)
            reason = "the FMA units add it up, because fp8 tensor cores keep only 14 bits of an accumulator"
            job.remark(dot, "dot", reason, "declined", "add `@tensorcore`, if that is enough")
        # With an operand in registers that outlives a loop's iteration, ptxas 13.0 has overwritten it.
        is_fresh = isinstance(dot.a.owner, Operation) and dot.a.owner.parent is dot.parent
        is_computed = tiling.atom in ("wgmma", "tcgen05") and is_made_in_fragments(job, dot, majors[0])
        wants_registers = dot in chained or is_computed or is_unpacked
        has_fragments = dtype_of(dot.a).is_half or ((dot in chained or is_computed) and dtype_of(dot.a).bytes == 1)
        in_registers = wants_registers and is_fresh and has_fragments and tiling.warp_cols == 1
        if in_registers and tiling.atom == "tcgen05":
            in_registers = has_room_for_left_operand(dot, tiling)
        if in_registers:
            hoist_invariants(job, dot)
        else:
            dot.operands[0] = _local_alloc(dot, dot.a, _operand_layout(dot.a, tiling, ROW, majors[0]), COL)
        dot.operands[1] = _local_alloc(dot, dot.b, _operand_layout(dot.b, tiling, COL, majors[1]), ROW)
        home = tiling.left_home if in_registers else "shared memory"
        if tiling.depth_run:
            dot.operands[1] = (
                Builder.before(dot).make(LocalLoadOp, [dot.b], [value_type(dtype_of(dot.b), shape_of(dot.b))]).result
            )
            home += ", and k permuted so that each lane unpacks whole words"
        job.remark(dot, "dot", f"{tiling}, with the left operand in {home}")
    add_up_parts(job)
    clean_up(job)


def _is_unpacked(dot: ops.DotOp, major: int) -> bool:
    """Whether a loop computes the left operand from loads that are cheap to read in its layout."""
    is_long = in_loop(dot) or dequant_behind(dot.a)
    steps = unpacking_of(dot.a, dot.parent) if is_long and dtype_of(dot.a).is_half else None
    if not steps or not any(isinstance(op, ops.ElementwiseOp) for op in steps):
        return False
    has_fields = any(isinstance(op, ops.ReshapeOp | ops.InsertSliceOp | DequantOp) for op in steps)
    has_bytes = any(isinstance(op, ops.LoadOp) and dtype_of(op.result).bytes == 1 for op in steps)
    return has_fields or (flags.SWAPPED.of(dot) and (major == COL or has_bytes))


def _promotes(job: Job, dot: ops.DotOp) -> bool:
    """Whether the tensor cores start from zero, and the accumulator is added in true `f32` afterwards."""
    is_short = dtype_of(dot.a).is_fp8 and job.target.short_fp8_sums
    return is_short and not job.kernel.tensorcore and not is_zero(dot.acc)


def atoms_reading(tile: SSAValue) -> set[str]:
    """The MMA atoms of the dots that take a shared tile. Any other reader counts as `threads`."""
    found: set[str] = set()
    for user in users(tile):
        if isinstance(user, ops.TransposeOp):
            found |= atoms_reading(user.result)
        else:
            found.add(marks.TILING.of(user).atom if isinstance(user, ops.DotOp) else "threads")
    return found


def _reached_from(job: Job, dots: list[ops.DotOp]) -> dict[ops.DotOp, set[SSAValue]]:
    """For each dot, the tiles that are computed from it element by element, or by reordering each row."""
    onward: dict[SSAValue, list[SSAValue]] = {}
    for op in job.kernel.func.walk():
        edges = [(user.operands[index], value) for value, feeds in flows(op) for user, index in feeds]
        if isinstance(op, ops.ElementwiseOp):
            edges = [(arg, op.result) for arg in op.args if shape_of(arg) == shape_of(op.result)]
        elif isinstance(op, ops.DotOp):
            edges = [(op.acc, op.result)]
        elif _reorders_rows(op):
            edges = [(op.operands[0], op.results[0])]
        for source, target in edges:
            onward.setdefault(source, []).append(target)
    return {dot: set(closure([dot.result], lambda value: onward.get(value, []))) for dot in dots}


def _reorders_rows(op: Operation) -> bool:
    """Whether it moves elements only within each row."""
    if isinstance(op, ops.ReshapeOp):
        return shape_of(op.source)[0] == shape_of(op.result)[0]
    return isinstance(op, ops.TransposeOp) and op.order[0] == -len(op.order)


def _choose_tiling(job: Job, dot: ops.DotOp, majors: list[int], by_rows: bool) -> Tiling:
    rows, cols = shape_of(dot.result)
    if not dot.wants_tensor_cores:
        is_warned = any(found.span == span_of(dot) and found.level == "warning" for found in job.kernel.remarks)
        if dtype_of(dot.a).bits == 32 and not is_warned:
            cure = "use f16 or bf16 operands, or add `@tensorcore`" if dtype_of(dot.a) == F32 else "use i8 operands"
            job.remark(dot, "dot", f"no tensor cores: they would not keep all of {dtype_of(dot.a)}", "declined", cure)
        run = VECTOR_BYTES // dtype_of(dot.a).bytes
        row_run = run if majors[0] == ROW else 1
        col_run = run if majors[1] == COL else 1
        tiling = fma_tiling(rows, cols, job.warps, row_run, col_run, by_rows)
        return _on_dmma_if_faster(job, dot, tiling, by_rows) if dtype_of(dot.a) == F64 else tiling
    if job.target.tcgen05:
        if not (obstacle := why_not_tcgen05(job, dot)):
            return tcgen05_tiling(rows, cols, job.warps)
        job.remark(dot, "dot", f"no tcgen05: {obstacle}", "declined", obstacle.cure)
    elif job.target.wgmma:
        spare = registers(job, producer_threads=128).for_one_mma
        widest = min(256, spare * 64 // dtype_of(dot.acc).bits // 64 * 64)
        if _promotes(job, dot):  # one instruction's result must fit beside the accumulator
            widest = min(widest, 128)
        if job.warps % 4:
            reason = f"it needs whole warpgroups, and the kernel has {job.kernel.threads} threads"
            job.remark(dot, "dot", f"no wgmma: {reason}", "declined", "launch a multiple of 128 threads")
        elif rows <= 32:
            reason = f"it takes 64 rows at a time, and the tile has {rows}"
            job.remark(dot, "dot", f"no wgmma: {reason}", "declined", "use 64 rows or more, or swap the operands")
        elif widest <= 0:
            job.remark(dot, "dot", "no wgmma: too few registers", "declined", "launch fewer threads")
        else:
            narrowest = 8 if flags.SWAPPED.of(dot) and majors[1] == ROW else 16  # a swizzle's panels are wider
            return wgmma_tiling(rows, cols, job.warps, widest, narrowest)
    elif job.target.capability == TARGETS["sm_90a"].capability:
        job.remark(dot, "dot", f"no wgmma: {job.target.name} leaves it out", "declined", "compile for sm_90a")
    return mma_tiling(rows, cols, job.warps, by_rows)


def _on_dmma_if_faster(job: Job, dot: ops.DotOp, on_fma: Tiling, by_rows: bool) -> Tiling:
    """The tensor cores round an `f64` as the FMA units do. They are only twice as fast, which padding may undo."""
    if not job.target.f64_mma_shape:
        return on_fma
    rows, cols = shape_of(dot.result)
    tiling = replace(mma_tiling(rows, cols, job.warps, by_rows), atom="dmma")
    if tiling.layout.registers <= 2 * on_fma.layout.registers:
        return tiling
    reason = f"{rows} x {cols} would be padded to 16 x 16 for each of {job.warps} warps"
    job.remark(dot, "dot", f"no tensor cores: {reason}", "declined", "use a larger tile, or launch fewer threads")
    return on_fma


def _operand_layout(operand: SSAValue, tiling: Tiling, outer_axis: int, major: int) -> SharedLayout:
    """An operand's layout in shared memory. It shares `outer_axis` with the result, and is contiguous along `major`."""
    depth_axis, element_bytes = ROW + COL - outer_axis, dtype_of(operand).bytes
    step = (VECTOR_BYTES if tiling.atom == "fma" else DEPTH_BYTES) // element_bytes
    shape = [0, 0]
    shape[depth_axis] = round_up(shape_of(operand)[depth_axis], step)
    shape[outer_axis] = round_up(tiling.layout.extent(outer_axis), 8)
    if tiling.atom == "mma" and outer_axis == ROW and shape[ROW] == 16 * tiling.warp_rows:
        shape[ROW] = round_up(shape_of(operand)[ROW], 16)  # warps that hold only padding read the last block again
    if major == depth_axis:
        layout = SharedLayout.swizzled(shape, element_bytes, major)
        return for_runs(layout, tiling, shape_of(operand)) if tiling.depth_run else layout
    if tiling.atom == "fma":  # lanes read along a line, so there is nothing to swizzle
        panel = shape[major]
        if panel > MOST_ELEMENTS:
            panel = math.gcd(panel, MOST_ELEMENTS)
        return SharedLayout(tuple(shape), element_bytes, major, panel)
    # Each of these MMAs starts at the edge of a panel.
    unit = None
    if tiling.atom in ("wgmma", "tcgen05"):
        unit = 64 if outer_axis == ROW else tiling.instruction_cols
    return SharedLayout.swizzled(shape, element_bytes, major, unit)


def _local_alloc(dot: ops.DotOp, value: SSAValue, layout: SharedLayout, depth_axis: int) -> SSAValue:
    """The operand in shared memory, put there as soon as it is known. A transpose only renames its axes."""
    kind = value_type(dtype_of(value), shape_of(value), layout)
    if isinstance(transpose := value.owner, ops.TransposeOp):
        source = _local_alloc(dot, transpose.source, layout.transposed(), ROW + COL - depth_axis)
        return Builder.before(dot).make(ops.TransposeOp, [source], [kind]).result
    is_fill = any(not is_tile(arg) for arg in operands_if(value, "copy"))
    builder = Builder.before(dot) if is_fill else after_definition(value)
    builder.location = dot.location
    alloc = builder.make(LocalAllocOp, [value], [kind])
    if layout.shape[depth_axis] > shape_of(value)[depth_axis]:
        alloc.padded_axis = integer(depth_axis)
    return alloc.result

"""Chooses the layout of a tile that no instruction dictates: a load's, a store's or a slice's.

The first choice is the layout that suits memory. It gives way where the ops that it would spread to lose more by it:

- Where a scan or a fold in order runs across the lines of memory, each thread takes neighbouring lines.
- A load that is stored to shared memory along its other axis gives each thread a block: see `layout.transposing`.
- Warps take different rows, unless they would repeat much work on a row that is broadcast: see `lower.thread_work`.
- Threads keep off the axes that are reduced, if joining their results would cost more than shorter runs do.
- A layout that stops at a reshape gives way to one that passes through it, in at most twice the registers.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cached_property

from xdsl.ir import SSAValue

from phobos.analysis.access import Width, memory_layout, width_of
from phobos.analysis.bounds import Bounds
from phobos.analysis.job import Job
from phobos.intmath import divisors
from phobos.ir.editing import Loop, closure, users
from phobos.ir.gpu.layout_rules import Slice, in_registers, steps_of
from phobos.ir.gpu.ops import LocalAllocOp, LocalLoadOp
from phobos.ir.gpu.pipelines import StreamedLoadOp
from phobos.ir.tile import ops
from phobos.ir.tile.folds import CombiningOp
from phobos.ir.tile.quantized import ScaledDotOp
from phobos.ir.types import (
    dtype_of,
    elements_of,
    layout_of,
    memory_of,
    shape_of,
    shared_layout_of,
)
from phobos.ir.walking import blocks_of, enclosing
from phobos.layout.algebra import refinement, reshape, resize
from phobos.layout.blocked import candidates, sliceable_layouts, sparing, unpadded
from phobos.layout.mma import FRAGMENT_LANES
from phobos.layout.ordered import in_order, values_exchanged
from phobos.layout.registers import COL, ROW, Layout
from phobos.layout.shared import SharedLayout
from phobos.layout.transposing import in_blocks, load_passes
from phobos.lower.layout_graph import LayoutGraph
from phobos.lower.scratch import plan_staging
from phobos.lower.sums import running_sums
from phobos.lower.thread_work import ACCESS, WORD_BYTES, conversion_work, repeats, thread_work, work_in_loops
from phobos.target import SECTOR_BYTES, VECTOR_BYTES


class Anchors:
    def __init__(self, job: Job, graph: LayoutGraph) -> None:
        self.job, self.graph = job, graph
        self.bounds = bounds = Bounds(job.kernel, job.options)
        self.widths = {op: width_of(job, bounds, op) for op in graph.ops if isinstance(op, ops.LoadOp | ops.StoreOp)}
        # The tiles of scans and of folds in order, each with the axis along which that order runs.
        combining = [op for op in graph.ops if isinstance(op, CombiningOp)]
        self.has_dots = any(isinstance(op, ops.DotOp | ScaledDotOp) for op in graph.ops)
        self.ordered = [(tile, op.axis.value.data) for op in combining for tile in (*op.sources, *op.outs)]

    @cached_property
    def running_sums(self) -> set[ops.ReduceOp]:
        return running_sums(self.job)

    def by_priority(self) -> list[tuple[SSAValue, Width]]:
        """Every tile in registers, with the width of its access. Those that cost most to convert come first."""
        return [*self._leading_atomics(), *sorted(self._candidates(), key=self._priority, reverse=True)]

    def _leading_atomics(self) -> list[tuple[SSAValue, Width]]:
        """The atomic stores that take less than a vector at a time, unless another access is larger or more frequent.

        A load loses little by being narrow. But if a thread had four neighbours and added them one by one, each
        instruction of a warp would touch four times the sectors, and memory works through atomics sector by sector.
        """

        def weight(op: ops.SliceOp) -> tuple[int, int]:
            return sum(isinstance(outer, Loop) for outer in enclosing(op)), elements_of(op.tile)

        deepest, largest = map(max, zip((0, 0), *map(weight, self.widths), strict=True))
        leading = []
        for op, width in self.widths.items():
            if isinstance(op, ops.StoreOp) and op.update:
                run = self.job.target.atomic_run(op.update, dtype_of(op.value))
                if run < width.lines and weight(op) == (deepest, largest):
                    leading.append((op.tile, replace(width, lines=run)))
        return leading

    def _candidates(self) -> list[tuple[SSAValue, Width]]:
        defined: list[SSAValue] = [value for op in self.graph.ops for value in op.results]
        defined += [value for op in self.graph.ops for block in blocks_of(op) for value in block.args]
        accessed = [(op.tile, width) for op, width in self.widths.items()]
        for op in self.graph.ops:
            if isinstance(op, LocalLoadOp):
                accessed.append((op.result, Width((shared := shared_layout_of(op.sources[0])).axis, shared.run)))
            elif isinstance(op, StreamedLoadOp):
                accessed.append((op.result, Width((shared := op.pieces.data.buffer).axis, shared.run)))
            elif isinstance(op, ops.ReshapeOp):  # if nothing else cares, whole vectors serve best
                accessed.append((op.result, Width(lines=VECTOR_BYTES // dtype_of(op.result).bytes)))
        return accessed + [(value, Width()) for value in defined if in_registers(value)]

    @staticmethod
    def _priority(anchor: tuple[SSAValue, Width]) -> tuple[int, ...]:
        # The widest type leads: its vectors are 16 bytes, and those of a narrower one still lie side by side.
        value, width = anchor
        return (
            elements_of(value),
            width.axis is not None,
            width.lines * dtype_of(value).bytes,
            dtype_of(value).bytes,
        )

    def for_anchor(self, anchor: SSAValue, width: Width) -> Layout:
        """The layout that suits memory, unless it stops at a reshape that another, nearly as good, gets through."""
        shape = shape_of(anchor)
        best = self._for_scans(anchor, width, memory_layout(self.job, width, shape))
        best = self._for_transposing(anchor, width, best)
        if best == memory_layout(self.job, width, shape):
            best = self._for_reductions(anchor, width, self._for_broadcasts(anchor, width, best))
        if self.graph.reaches_all(anchor, best):
            return best
        shapes = [shape_of(tile) for tile in self.graph.tied_to(anchor) if elements_of(tile) == math.prod(shape)]
        finest = refinement(shapes)
        other = reshape(unpadded(finest, self.job.warps, width.lines, pads_first_axis=True), finest, shape)
        if other and other.registers <= 2 * best.registers and self.graph.reaches_all(anchor, other):
            return other
        return best

    def _for_broadcasts(self, anchor: SSAValue, width: Width, best: Layout) -> Layout:
        """With more warps along the lines of memory, if that spares each thread a quarter of its work."""
        shape, along = shape_of(anchor), width.axis
        if along is None or self.ordered or all(mode.axis == along or mode.size == 1 for mode in best.warp):
            return best
        order = [along, *(axis for axis in range(-1, -len(shape) - 1, -1) if axis != along)]
        others = candidates(shape, self.job.warps, order, width.lines)
        others = [
            other for other in others if other != best and other.lane == best.lane and other.registers <= best.registers
        ]
        work = {layout: thread_work(self.graph.spreading([(anchor, layout)])) for layout in (best, *others)}
        other = min(work, key=work.__getitem__)
        return other if 4 * work[other] <= 3 * work[best] else best

    def _for_reductions(self, anchor: SSAValue, width: Width, best: Layout) -> Layout:
        """With fewer threads along the axes that are reduced, if that spares each thread a third of its work.

        In `sum<axis 1>(where(edges < x, 1, 0))`, of shape [1024, 32], lanes along the rows would shuffle five times for
        each element. A thread that has whole rows never does. A tile that is not in memory may run along any axis,
        and gives way for a tenth.
        """
        shape = shape_of(anchor)
        reduced = self._reduced_axes(anchor, best)
        if self.ordered or self.has_dots or not reduced:
            return best
        if width.axis is None:
            vector = VECTOR_BYTES // dtype_of(anchor).bytes
            axes = [axis for axis in range(-1, -len(shape) - 1, -1) if axis not in reduced and shape[axis] > 1]
            starts = [(axis, run) for axis in axes for run in divisors(math.gcd(vector, shape[axis]))[::-1]]
        elif any(mode.axis in reduced for mode in best.thread):
            least = min(best.run(width.axis), max(1, WORD_BYTES // dtype_of(anchor).bytes))
            starts = [(width.axis, run) for run in divisors(width.lines)[::-1] if run >= least]
        else:
            return best
        others = [other for axis, run in starts for other in sparing(shape, self.job.warps, axis, run, reduced)]
        others = [other for other in others if other.registers <= best.registers]
        work = {layout: self._work(anchor, layout) for layout in dict.fromkeys((best, *others))}
        other = min(work, key=work.__getitem__)
        return other if work[other] < (2 / 3 if width.axis else 0.9) * work[best] else best

    def _reduced_axes(self, anchor: SSAValue, layout: Layout) -> set[int]:
        """Those along which the tiles that would share the anchor's layout are reduced, and then their results."""

        def reductions(tile: SSAValue) -> list[SSAValue]:
            return [user.result for user in users(tile) if isinstance(user, ops.ReduceOp)]

        alike = [tile for tile, own in self.graph.reached(anchor, layout).items() if own == layout]
        owners = [tile.owner for tile in closure(alike, reductions) if tile not in alike]
        return {op.axis.value.data for op in owners if isinstance(op, ops.ReduceOp)}

    def _work(self, anchor: SSAValue, layout: Layout) -> float:
        """A thread's instructions, with those of its accesses, or of the conversions that these would need."""
        if not self.graph.reaches_all(anchor, layout):
            return math.inf
        layouts = self.graph.spreading([(anchor, layout)])
        accesses = [(op, layouts[op.tile]) for op in self.widths if op.tile in layouts]
        moving = sum(self._access_work(op, own) * repeats(op) for op, own in accesses)
        return work_in_loops(layouts, self.running_sums) + moving

    def _access_work(self, op: ops.LoadOp | ops.StoreOp, own: Layout) -> float:
        width = self.widths[op]
        if self._scatters(op, own):
            return conversion_work(own)
        run = min(own.run(width.axis), width.lines) if width.axis else 1
        return ACCESS * own.registers / (run * min(own.run(ROW), width.rows))

    def _for_transposing(self, anchor: SSAValue, width: Width, best: Layout) -> Layout:
        """Another layout, if a load goes on to shared memory, and the two together then take far fewer passes."""
        shape, along, element_bytes = shape_of(anchor), width.axis, dtype_of(anchor).bytes
        if along is None or len(shape) > 2 or not isinstance(load := anchor.owner, ops.LoadOp | StreamedLoadOp):
            return best
        tied = set(self.graph.tied_to(anchor))
        allocs = [op for op in self.graph.ops if isinstance(op, LocalAllocOp) and op.source in tied]

        def stores(layout: Layout) -> list[tuple[SharedLayout, Layout]]:
            reached = self.graph.reached(anchor, layout)
            return [(shared_layout_of(op.result), reached[op.source]) for op in allocs if op.source in reached]

        def passes(layout: Layout) -> int:
            stored = sum(shared.wavefronts(held) for shared, held in stores(layout))
            if isinstance(load, StreamedLoadOp):
                return stored + load.pieces.data.buffer.wavefronts(layout)
            return stored + load_passes(layout, along, width.start, element_bytes)

        if not allocs or not any(held.run(shared.axis) == 1 for shared, held in stores(best)):
            return best
        others = in_blocks(shape, self.job.warps, along, width.lines)
        others = (layout for layout in others if layout.warp_run(along) * element_bytes >= SECTOR_BYTES)
        other = min((layout for layout in others if self.graph.reaches_all(anchor, layout)), key=passes, default=best)
        return other if 3 * passes(other) <= 2 * passes(best) else best

    def _for_scans(self, anchor: SSAValue, width: Width, best: Layout) -> Layout:
        """Of the layouts that suit memory as well as `best`, the one that is cheapest for the scans it reaches."""
        if not self.ordered:
            return best
        shape, fast_axis = shape_of(anchor), width.axis or COL
        if width.axis and shape[fast_axis] * dtype_of(anchor).bytes < SECTOR_BYTES:  # rows share their sectors
            return best

        def cost(layout: Layout) -> int:
            reached = self.graph.reached(anchor, layout)
            return sum(values_exchanged(reached[tile], axis) for tile, axis in self.ordered if tile in reached)

        axes = [axis for axis in range(-len(shape), 0) if axis != fast_axis and shape[axis] > 1]
        others = [in_order(shape, self.job.warps, fast_axis, width.lines, axis) for axis in axes]
        return min([best, *(layout for layout in others if layout.registers <= best.registers)], key=cost)

    def for_slices(self, op: Slice) -> Layout:
        """For the op's result, a layout whose threads repeat within this slice, and within the others of its tile."""
        whole, steps = shape_of(op.source), steps_of(op)
        tied = self.graph.tied_to(op.result)
        for other in [tile.owner for tile in tied]:
            if isinstance(other, Slice) and shape_of(other.source) == whole:
                finer = steps | {axis: math.gcd(step, steps.get(axis, 0)) for axis, step in steps_of(other).items()}
                if math.prod(_block(whole, finer)) >= self.job.kernel.threads:
                    steps = finer
        accesses = [(access.tile, width) for access, width in self.widths.items() if access.tile in tied]
        leader = max(accesses, key=self._priority)[1] if accesses else Width()
        run = max(VECTOR_BYTES // dtype_of(op.result).bytes, leader.lines)
        rows = max((width.rows for _, width in accesses), default=1)
        candidates = sliceable_layouts(whole, _block(whole, steps), self.job.warps, run, rows)
        layouts = filter(None, (resize(layout, shape_of(op.result), steps) for layout in candidates))

        def slices_served(layout: Layout) -> int:
            return sum(isinstance(tile.owner, Slice) for tile in self.graph.reached(op.result, layout))

        return max(layouts, key=slices_served)

    def for_access(self, op: ops.LoadOp | ops.StoreOp) -> Layout:
        """The tile's own layout, unless that would scatter a warp's accesses."""
        best = memory_layout(self.job, self.widths[op], shape_of(op.tile))
        if op.tile in self.graph.cheap:
            return best
        own = layout_of(op.tile)
        if not self._scatters(op, own) or (isinstance(op, ops.StoreOp) and plan_staging(self.job, self.bounds, op)):
            return own
        return best

    def _scatters(self, op: ops.LoadOp | ops.StoreOp, own: Layout) -> bool:
        """Whether a warp's accesses in this layout would fill only parts of their sectors, and are enough to matter."""
        width, shape, element_bytes = self.widths[op], shape_of(op.tile), dtype_of(op.tile).bytes
        is_small = math.prod(shape) <= 2 * self.job.kernel.threads
        if width.axis is None or memory_of(op.memory).space == "shared" or is_small:
            return False
        if width.rows > 1 and own.thread_period(COL) == 1 and own.warp_run(ROW) >= 32:
            return False
        if own.lane == FRAGMENT_LANES and width.axis == COL:
            return False
        if own.run(width.axis) * element_bytes > SECTOR_BYTES:  # each vector would fill part of a sector of its own
            return True
        return own.warp_run(width.axis) * element_bytes < min(SECTOR_BYTES, shape[width.axis] * element_bytes)


def _block(whole: tuple[int, ...], steps: dict[int, int]) -> tuple[int, ...]:
    return tuple(steps.get(axis, whole[axis]) for axis in range(-len(whole), 0))

"""Gives every tile in registers a layout.

Products, then the largest loads and stores, are anchors. Their layouts spread through elementwise
ops, transposes and the values that loops carry, and from there to what is broadcast or reduced.
Tiles made from `iota` and scalars alone take no part: they are computed again in each layout that
wants them. What still disagrees is converted.

Ensures: each op's operands are in the layouts that `_wanted` names for it.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from functools import partial

from xdsl.ir import Operation, OpResult, SSAValue
from xdsl.rewriter import Rewriter

from phobos.analysis.access import Width, memory_layout, width_of
from phobos.analysis.bounds import Bounds
from phobos.analysis.job import Job
from phobos.diagnostics import DoesNotFit
from phobos.ir.builder import Builder
from phobos.ir.editing import Loop, flows
from phobos.ir.gpu import marks
from phobos.ir.gpu.ops import ConvertLayoutOp, LocalLoadOp
from phobos.ir.kernel import span_of
from phobos.ir.tile import ops
from phobos.ir.types import dtype_of, is_shared, is_tile, layout_of, memory_of, shape_of, shared_layout_of, value_type
from phobos.ir.walking import blocks_of
from phobos.layout.mma import FRAGMENT_LANES
from phobos.layout.registers import COL, Layout
from phobos.limits import MAX_THREAD_ELEMENTS
from phobos.transforms.cleanup import clean_up

Edge = tuple[SSAValue, Callable[[Layout], Layout]]
SECTOR_BYTES = 32
MOST_STEPS = 32  # to compute again for each use


def _in_registers(value: SSAValue) -> bool:
    return is_tile(value) and not is_shared(value)


def _same(layout: Layout) -> Layout:
    return layout


def _retype(value: SSAValue, layout: Layout) -> SSAValue:
    return Rewriter.replace_value_with_new_type(value, value_type(dtype_of(value), shape_of(value), layout))


def _check_size(job: Job, value: SSAValue, layout: Layout) -> None:
    if layout.registers > MAX_THREAD_ELEMENTS:
        op = value.owner if isinstance(value.owner, Operation) else value.owner.parent_op()
        raise DoesNotFit(
            (span_of(op) if op else None) or job.kernel.span,
            f"this {list(shape_of(value))} tile has to be held whole, which gives each thread "
            f"{layout.registers} elements, and the limit is {MAX_THREAD_ELEMENTS}",
            "use a smaller tile, or launch more threads",
        )


def assign_layouts(job: Job) -> None:
    _Assignment(job).apply()
    clean_up(job)


class _Assignment:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.ops = list(job.kernel.func.walk())
        bounds = Bounds(job.kernel, job.options)
        self.widths = {op: width_of(job, bounds, op) for op in self.ops if isinstance(op, ops.LoadOp | ops.StoreOp)}
        self.cheap: dict[SSAValue, int] = {}  # with the number of steps that lead to each
        for op in self.ops:
            if isinstance(op, ops.IotaOp | ops.ElementwiseOp | ops.TransposeOp) and _in_registers(op.result):
                steps = 1 + max((self.cheap.get(arg, MOST_STEPS) for arg in op.operands if is_tile(arg)), default=0)
                self.cheap.update({op.result: steps} if steps <= MOST_STEPS else {})
        self.ties: dict[SSAValue, list[Edge]] = {}
        self.twins: dict[SSAValue, SSAValue] = {}  # a loop's result and its body's argument are the same registers
        self.projections: dict[SSAValue, list[Edge]] = {}
        self.layouts: dict[SSAValue, Layout] = {}

    def apply(self) -> None:
        for op in self.ops:
            self._link(op)
        self._spread([(op.result, marks.TILING.of(op).layout) for op in self.ops if isinstance(op, ops.DotOp)])
        self._spread([(op.results[0], layout) for op in self.ops if (layout := marks.RESULT_LAYOUT.get(op))])
        lefts = [op for op in self.ops if isinstance(op, ops.DotOp) and _in_registers(op.a) and op.a not in self.cheap]
        self._spread([(op.a, self._wanted(op, 0)) for op in lefts])
        for op in self.ops:
            if isinstance(op, ops.ExtractSliceOp | ops.InsertSliceOp) and op.result not in self.layouts:
                cells = op.cells.data
                self._spread([(op.result, cells.layout_like(cells.default, shape_of(op.result)))])
        for value, width in sorted(self._anchors(), key=self._priority, reverse=True):
            if value not in self.layouts and value not in self.cheap:
                self._spread([(value, memory_layout(self.job, width, shape_of(value)))])
        for value, layout in self.layouts.items():
            _check_size(self.job, value, layout)
            _retype(value, layout)
        for op in self.ops:
            if not (op.results and op.results[0] in self.cheap):
                self._reconcile(op)

    def _link(self, op: Operation) -> None:
        def tie(a: SSAValue, b: SSAValue, change: Callable[[Layout], Layout] = _same) -> None:
            if _in_registers(a) and a not in self.cheap and b not in self.cheap:
                self.ties.setdefault(a, []).append((b, change))
                self.ties.setdefault(b, []).append((a, change))

        if isinstance(op, Loop):
            for result, argument in zip(op.results[::-1], blocks_of(op)[-1].args[::-1], strict=False):
                self.twins |= {result: argument, argument: result}
        for value, feeds in flows(op):
            for user, index in feeds:
                tie(value, user.operands[index])
        if isinstance(op, ops.ElementwiseOp):
            for arg in filter(is_tile, op.args):
                if shape_of(arg) == shape_of(op.result):
                    tie(arg, op.result)
                elif arg not in self.cheap:
                    project = partial(Layout.for_operand, shape=shape_of(op.result), operand_shape=shape_of(arg))
                    self.projections.setdefault(op.result, []).append((arg, project))
        elif isinstance(op, ops.ReduceOp):
            self.projections.setdefault(op.source, []).append(
                (op.result, partial(Layout.without, axes=[op.axis.value.data]))
            )
        elif isinstance(op, ops.ExtractSliceOp | ops.InsertSliceOp):
            for arg in [arg for arg in op.operands if arg not in self.cheap]:
                for a, b in (arg, op.result), (op.result, arg):
                    self.ties.setdefault(a, []).append((b, partial(op.cells.data.layout_like, shape=shape_of(b))))
        elif isinstance(op, ConvertLayoutOp):
            self.projections.setdefault(op.source, []).append((op.result, _same))
        elif isinstance(op, ops.TransposeOp):
            tie(op.source, op.result, Layout.transposed)
        elif isinstance(op, ops.DotOp | ops.CumsumOp | ops.GatherOp):
            tie(op.operands[-1], op.result)

    def _anchors(self) -> list[tuple[SSAValue, Width]]:
        defined: list[SSAValue] = [value for op in self.ops for value in op.results]
        defined += [value for op in self.ops for block in blocks_of(op) for value in block.args]
        accessed = [(op.tile, width) for op, width in self.widths.items()]
        for op in self.ops:
            if isinstance(op, LocalLoadOp):
                accessed.append((op.result, Width((shared := shared_layout_of(op.sources[0])).axis, shared.run)))
        return accessed + [(value, Width()) for value in defined if _in_registers(value)]

    @staticmethod
    def _priority(anchor: tuple[SSAValue, Width]) -> tuple[int, ...]:
        # The widest type leads: its vectors are 16 bytes, and those of a narrower one still lie side by side.
        value, width = anchor
        return (
            math.prod(shape_of(value)),
            width.axis is not None,
            width.lines * dtype_of(value).bytes,
            dtype_of(value).bytes,
        )

    def _spread(self, seeds: list[tuple[SSAValue, Layout]]) -> None:
        near, far = deque(seeds), deque[tuple[SSAValue, Layout]]()
        while near or far:
            value, layout = (near or far).popleft()
            if value not in self.layouts:
                self.layouts[value] = layout
                near.extendleft([(self.twins[value], layout)] if value in self.twins else [])
                near += [(other, change(layout)) for other, change in self.ties.get(value, [])]
                far += [(other, change(layout)) for other, change in self.projections.get(value, [])]

    def _current(self, value: SSAValue) -> Layout:
        return memory_layout(self.job, Width(), shape_of(value)) if value in self.cheap else layout_of(value)

    def _for_access(self, op: ops.LoadOp | ops.StoreOp) -> Layout:
        """The tile's own layout, unless that would scatter a warp's accesses."""
        width, shape = self.widths[op], shape_of(op.tile)
        best = memory_layout(self.job, width, shape)
        if op.tile in self.cheap:
            return best
        own, element_bytes = layout_of(op.tile), dtype_of(op.tile).bytes
        if (
            width.axis is None
            or memory_of(op.memory).space == "shared"
            or math.prod(shape) <= 2 * self.job.kernel.threads
        ):
            return own
        if own.lane == FRAGMENT_LANES and width.axis == COL:
            return own
        if own.run(width.axis) * element_bytes > SECTOR_BYTES:  # each vector would fill part of a sector of its own
            return best
        return (
            own
            if own.warp_run(width.axis) * element_bytes >= min(SECTOR_BYTES, shape[width.axis] * element_bytes)
            else best
        )

    def _wanted(self, op: Operation, index: int) -> Layout:
        operand = op.operands[index]
        if isinstance(op, ops.ElementwiseOp):
            return layout_of(op.result).for_operand(shape_of(op.result), shape_of(operand))
        if isinstance(op, ops.TransposeOp):
            return layout_of(op.result).transposed()
        if isinstance(op, ops.CumsumOp | ops.GatherOp):
            return layout_of(op.result)
        if isinstance(op, ops.ExtractSliceOp | ops.InsertSliceOp):
            return op.cells.data.layout_like(layout_of(op.result), shape_of(operand))
        if isinstance(op, ops.DotOp):
            tiling = marks.TILING.of(op)
            return tiling.layout if index == 2 else tiling.left_operand(shape_of(operand)[COL])
        if isinstance(op, ops.StoreOp):
            return self._for_access(op)
        for owner in (op, op.parent_op()):
            for value, feeds in flows(owner) if owner else ():
                if (op, index) in feeds:
                    return layout_of(value)
        return self._current(operand)

    def _reconcile(self, op: Operation) -> None:
        for index, operand in enumerate(op.operands):
            if _in_registers(operand):
                op.operands[index] = self._provide(Builder.before(op), operand, self._wanted(op, index), {})
        if isinstance(op, ops.DotOp):
            self._produce(op.result, marks.TILING.of(op).layout)
        elif isinstance(op, ops.ExtractSliceOp | ops.InsertSliceOp):
            self._produce(op.result, op.cells.data.layout_like(layout_of(op.result), shape_of(op.result)))
        elif layout := marks.RESULT_LAYOUT.get(op):
            self._produce(op.results[0], layout)
        elif isinstance(op, ops.LoadOp):
            self._produce(op.result, self._for_access(op))
        elif isinstance(op, ops.ReduceOp):
            self._produce(op.result, layout_of(op.source).without([op.axis.value.data]))

    def _provide(self, builder: Builder, value: SSAValue, layout: Layout, made: dict[object, SSAValue]) -> SSAValue:
        kind = value_type(dtype_of(value), shape_of(value), layout)
        if value not in self.cheap:
            return value if layout_of(value) == layout else builder.make(ConvertLayoutOp, [value], [kind]).result
        if (value, layout) not in made:
            assert isinstance(value, OpResult)
            copy = type(value.op).create(
                operands=value.op.operands, result_types=[kind], attributes=value.op.attributes
            )
            copy.location = value.op.location
            for index, operand in enumerate(copy.operands):
                if is_tile(operand):
                    copy.operands[index] = self._provide(builder, operand, self._wanted(copy, index), made)
            made[value, layout] = builder.insert(copy).results[0]
        return made[value, layout]

    def _produce(self, result: OpResult, layout: Layout) -> None:
        """Has the op give its result in `layout`, and converts that for its users."""
        if layout_of(result) != layout:
            convert = Builder.after(result.op).make(ConvertLayoutOp, [result], [result.type])
            result.replace_uses_with_if(convert.result, lambda use: use.operation is not convert)
            _retype(result, layout)

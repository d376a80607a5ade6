"""Why a load cannot run ahead, or cannot be given to a copy engine. Each answer has a reason and a cure.

To run early, a load needs two things. Its position must be known early, and its memory must not change meanwhile.
How early depends on who runs it: the kernel's own threads stay within one loop, while a producer knows nothing that
they compute, and may be a whole tile ahead of them. A copy engine also has demands on alignment and shape.
"""

from __future__ import annotations

from functools import cache, cached_property

from xdsl.dialects import scf
from xdsl.ir import BlockArgument, Operation, SSAValue

from phobos.analysis.access import class_of, reaches_end, view_name, width_of
from phobos.analysis.bounds import Bounds
from phobos.analysis.job import Job, Obstacle
from phobos.analysis.resources import LEAST_SPECIALIZED_REGISTERS, registers
from phobos.ir.editing import backward_slice, closure, controls, defined_in, find, is_pure, is_repeatable
from phobos.ir.gpu.attributes import Pages
from phobos.ir.gpu.ops import LocalAllocOp
from phobos.ir.tile import ops
from phobos.ir.types import dtype_of, is_tile, memory_of, shape_of, shared_layout_of
from phobos.ir.walking import enclosing
from phobos.layout.boxes import boxes_of
from phobos.layout.registers import COL
from phobos.lower.pipeliner.pages import MOST_STEP, pages_of
from phobos.lower.pipeliner.synchronous import registers_against_producer
from phobos.target import MAX_THREADS, VECTOR_BYTES

NEEDS_PADDING = Obstacle("the tile's depth has to be padded with zeros", "make the dot's depth a multiple of 32 bytes")
_PAD_ROWS = "pad the rows to a multiple of 16 bytes, and slice at such multiples"


def picked_ids(job: Job) -> dict[SSAValue, None]:
    """The gather indices, and all that they come from. The producer may need those, so they are never staged."""
    return closure([pick.ids for pick in find(job.kernel.func, ops.PickOp)])


def producer_inputs(op: Operation) -> dict[SSAValue, None]:
    """All that decides when the op runs, and where if it reads a slice."""
    offsets = [op.memory, *op.offsets] if isinstance(op, ops.SliceOp) else ()
    return closure([*offsets, *(value for outer in enclosing(op) for value in controls(outer))])


class Obstacles:
    """Each method gives the first obstacle, or None. An instance is good until a write or a loop changes."""

    def __init__(self, job: Job) -> None:
        self.job, self.effects = job, job.effects
        self._written_in = cache(self.effects.written_in)

    @cached_property
    def bounds(self) -> Bounds:
        return Bounds(self.job.kernel, self.job.options)

    # For the kernel's own threads

    def to_running_ahead(self, loop: scf.ForOp, load: ops.SliceOp) -> Obstacle | None:
        """Why a later iteration's load cannot start in this one."""
        position = [load.memory, *load.offsets]
        steps = backward_slice(loop, position)
        for value in [*position, *(operand for op in steps for operand in op.operands)]:
            if isinstance(value, BlockArgument) and defined_in(loop, value) and value is not loop.body.block.args[0]:
                reason = "its position depends on the iteration before"
                return Obstacle(reason, "compute the position from the loop's counter")
        for op in steps:
            is_table = isinstance(op, ops.GetOp) and not self._written_in(loop, op.memory)
            if not (self._gives_ids(op) if any(map(is_tile, op.results)) else is_pure(op) or is_table):
                cure = "compute the position from the loop's counter and from tensors that the loop only reads"
                return Obstacle("its position depends on what the loop computes", cure)
        if self._written_in(loop, load.memory):
            reason = "the loop may write to the same memory, or waits for other CTAs"
            return Obstacle(reason, "write to a tensor that does not overlap it, or after the loop")
        return None

    def _gives_ids(self, op: Operation) -> bool:
        """Whether any thread can compute this tile at any time, as the ids of a slice that is copied ahead must be."""
        if isinstance(op, ops.LoadOp):
            return memory_of(op.memory).space == "global" and self.effects.read_only(op.memory)
        return is_repeatable(op)

    # For either copy engine

    def to_async_copy(self, load: ops.LoadOp, alloc: LocalAllocOp) -> Obstacle | None:
        """Why the slice must pass through registers on its way to shared memory."""
        width = width_of(self.job, self.bounds, load)
        if memory_of(load.memory).space != "global":
            return Obstacle("the slice is not of a tensor", "take the operand straight from a tensor")
        if not isinstance(load.memory, BlockArgument) and width.edges < width.aligned:
            reason = "the view's rows may begin or end inside a vector"
            return Obstacle(reason, "put the view's edges on multiples of 16 bytes")
        if alloc.parent is not load.parent:
            return Obstacle("the tile is used in another block", "load it in the loop or branch that holds its dot")
        if width.axis != shared_layout_of(alloc.result).axis:
            reason = "the tensor is not contiguous along the axis that the dot needs"
            return Obstacle(reason, "make the summed axis the contiguous one")
        if width.aligned * dtype_of(load.result).bytes < 4:
            return Obstacle("the slice's rows are not aligned to 4 bytes", _PAD_ROWS)
        return NEEDS_PADDING if alloc.padded_axis is not None and not self._is_padded_by_tma(load, alloc) else None

    def _is_padded_by_tma(self, load: ops.LoadOp, alloc: LocalAllocOp) -> bool:
        """TMA fills its boxes with zeros past the tensor's end. That is the padding, if the slice ends there too."""
        assert alloc.padded_axis is not None
        axis, layout = alloc.padded_axis.value.data, shared_layout_of(alloc.result)
        if not self.job.target.tma or not isinstance(load.memory, BlockArgument) or axis != layout.axis:
            return False
        return reaches_end(self.bounds, load, load.axes[axis])

    # For a producer

    def to_producer(self, load: ops.LoadOp, alloc: LocalAllocOp) -> Obstacle | None:
        """Why a producer cannot copy a dot's operand: a slice or its pages by TMA, or a view's by `cp.async`."""
        if not isinstance(load.memory, BlockArgument):
            if not self.pages(load, alloc) and (obstacle := self._to_gathering(load)):
                return Obstacle(f"it cannot follow {view_name(load.memory)}, and {obstacle}", obstacle.cure)
        elif obstacle := self._to_tensor_map(load):
            return obstacle
        elif not boxes_of(shape_of(load.result), shared_layout_of(alloc.result)):
            cure = "make the tile's sides multiples of 8 lines and of 32 bytes"
            return Obstacle("the tile does not divide into boxes", cure)
        if not self.effects.may_run_ahead(load):
            reason = "a write to the tensor, or a wait for other CTAs, may come before the load"
            return Obstacle(reason, "write to another tensor, or write and wait only after the last use of the tile")
        has_registers = registers(self.job, producer_threads=32).at_launch >= LEAST_SPECIALIZED_REGISTERS
        if self.job.kernel.threads + 32 > MAX_THREADS or not has_registers:
            cure = "launch fewer threads, or allow them more registers"
            return Obstacle("there is no room for a producer warp", cure)
        return registers_against_producer(self.job)

    def to_following(self, op: Operation) -> Obstacle | None:
        """Why another role cannot tell by itself when the op runs."""
        if all(map(self._producer_knows, producer_inputs(op))):
            return None
        reason = "whether it runs depends on what the kernel computes"
        return Obstacle(reason, "decide that from `ctx.block`, counters and tensors that are only read")

    def pages(self, load: ops.LoadOp, alloc: LocalAllocOp) -> Pages | None:
        """The pages of a picked slice, if TMA can copy it page by page."""
        layout = shared_layout_of(alloc.result)
        most_step = 1 if self.job.options.ahead_of_time else MOST_STEP  # a host's own tensor maps take no steps
        pages = pages_of(self.bounds, load, layout.axis, most_step) if self.job.schedule.tma_pages else None
        if not pages or self._to_tensor_map(load):
            return None
        whole, paged = (boxes_of(shape_of(load.result), layout, height) for height in (None, pages.rows))
        return pages if whole and paged and whole.bytes == paged.bytes else None

    def can_copy_interior(self, load: ops.LoadOp, alloc: LocalAllocOp) -> bool:
        """Whether TMA can copy a window's slice wherever no edge of the window cuts it."""
        memory = load.memory
        while isinstance(memory.owner, ops.WindowOp):
            memory = memory.owner.memory
        has_boxes = boxes_of(shape_of(load.result), shared_layout_of(alloc.result)) is not None
        return isinstance(memory, BlockArgument) and has_boxes and not self._to_tensor_map(load)

    def can_stream(self, load: ops.LoadOp) -> bool:
        """Whether the producer can bring a tile that ends up in registers. If not, it is loaded as any other is."""
        if not isinstance(load.memory, BlockArgument) or len(shape_of(load.result)) > 2:
            return False
        if load.result in picked_ids(self.job):
            return False
        if width_of(self.job, self.bounds, load).axis != COL or self._to_tensor_map(load):
            return False
        return self.effects.may_run_ahead(load)

    def _to_tensor_map(self, load: ops.LoadOp) -> Obstacle | None:
        """Why the producer cannot describe the slice to TMA."""
        if width_of(self.job, self.bounds, load).aligned * dtype_of(load.result).bytes < VECTOR_BYTES:
            return Obstacle("the slice's rows are not aligned to 16 bytes", _PAD_ROWS)
        if not class_of(self.job, load.memory).mappable or len(load.offsets) > 5:
            cure = "pass a tensor of 2 to 5 axes whose strides are positive multiples of 16 bytes"
            return Obstacle("no tensor map can describe the tensor", cure)
        if not all(self._producer_knows(value) or self._is_id(load, value) for value in producer_inputs(load)):
            reason = "its position, or whether it is loaded, depends on what the kernel computes"
            return Obstacle(reason, "decide both from `ctx.block`, counters and tensors that are only read")
        return None

    def _to_gathering(self, load: ops.LoadOp) -> Obstacle | None:
        """A producer warpgroup can copy a view by `cp.async`, into the same stages as TMA fills."""
        kernel = self.job.kernel
        if kernel.threads % 128 or kernel.threads + 128 > MAX_THREADS or kernel.max_registers:
            cure = "launch a multiple of 128 threads, at most 896, with no register cap"
            return Obstacle("there is no room for a producer warpgroup to copy it", cure)
        if not all(self._producer_knows(value) or self._is_id(load, value) for value in producer_inputs(load)):
            cure = "read the ids from a tensor that is only read"
            return Obstacle("its positions depend on what the kernel computes", cure)
        if not self.job.schedule.producer_gathers:
            reason = "the tuner left its copies to the kernel's own threads"
            return Obstacle(reason, "take `gathering` out of `declined`")
        return None

    def _is_id(self, load: ops.LoadOp, value: SSAValue) -> bool:
        """Whether it is a tile that the producer can compute, for a load through a view."""
        is_computed = is_tile(value) and isinstance(value.owner, Operation) and self._gives_ids(value.owner)
        return is_computed and not isinstance(load.memory, BlockArgument)

    def _producer_knows(self, value: SSAValue) -> bool:
        op = value.owner
        if is_tile(value) or (isinstance(op, ops.ContextOp) and not op.field.data.startswith("block")):
            return False
        if isinstance(op, ops.GetOp):
            return isinstance(op.memory, BlockArgument) and self.effects.read_only(op.memory)
        return not isinstance(op, Operation) or bool(op.regions) or is_pure(op)

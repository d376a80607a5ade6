"""The ops of a pipeline: buffers in shared memory, its *stages*, which are filled some iterations ahead of use.

Under TMA a producer fills the stages and the consumers empty them. Each stage has two mbarriers:

                 producer                                          consumers
    producer_acquire   waits for `empty`    <---------------.
                       and tells `full` how many bytes       |
    tma_load           starts copies, which count their ---. |     consumer_wait      waits for `full`
                       bytes on `full` as they land         '|-->  mma, local_load    read the stage
                                                             '---  consumer_release   each warp arrives at `empty`

An mbarrier counts arrivals. When all have come, it flips its *phase*, one bit, and starts to count again. So a waiter
names the phase whose end it wants. Each role keeps a cursor of its own, (stage, phase), which every acquire or wait
moves on. The phase flips whenever the stage wraps. With three stages:

    iteration                 0  1  2  3  4  5  6
    stage                     0  1  2  0  1  2  0
    `full` phase awaited      0  0  0  1  1  1  0
    `empty` phase awaited     1  1  1  0  0  0  1      on a fresh barrier, "phase 1" has ended, so the first three pass

Both roles must therefore pass through a pipeline equally often, and in the same order. The cursors run on from one loop
to the next and from tile to tile, which is how a persistent CTA loads its next tile under the epilogue of the last.

Under `cp.async` there is no producer and no mbarrier. The threads copy a later stage themselves, and wait by
`async_wait` and a barrier. `tensor_memory.py` has the pipelines that MMAs fill or release.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, ClassVar

from xdsl.dialects.builtin import DenseArrayBase, IntegerAttr, UnitAttr, i32
from xdsl.ir import ParametrizedAttribute, SSAValue, TypeAttribute
from xdsl.irdl import (
    attr_def,
    irdl_attr_definition,
    irdl_op_definition,
    operand_def,
    opt_attr_def,
    result_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.traits import Pure

from phobos.ir.gpu.attributes import PagesAttr, PiecesAttr, Stages, StagesAttr
from phobos.ir.syntax import Op
from phobos.ir.tile.ops import SliceOp, require
from phobos.ir.types import LayoutAttr, MemoryType, TileType, is_shared, shape_of, shared_layout_of
from phobos.layout.boxes import Boxes, boxes_of


@irdl_attr_definition
class PipelineType(ParametrizedAttribute, TypeAttribute):
    name = "pgpu.pipeline"


@irdl_op_definition
class PipelineOp(Op):
    """Declares a pipeline. It stands at the top of its function."""

    name = "pgpu.pipeline"
    LEADING: ClassVar = "buffers"
    buffers = attr_def(StagesAttr)
    result = result_def(PipelineType)

    @property
    def spec(self) -> Stages:
        return self.buffers.data

    @property
    def by_tma(self) -> bool:
        return self.spec.engine == "tma"

    @property
    def has_mbarriers(self) -> bool:
        return self.spec.engine != "cp.async"

    def update(self, **changes: Any) -> None:
        self.buffers = StagesAttr(replace(self.spec, **changes))

    def needs_stages(self, count: int) -> None:
        self.update(least_stages=max(self.spec.least_stages, count))

    def verify_(self) -> None:
        spec = self.spec
        if spec.engine == "mma":
            require(spec.stages > 0 and not spec.stage_bytes, "it has at least one stage, of columns and no bytes")
            require(min(spec.stage_columns, spec.first_column) >= 0, "its columns count from 0")
        else:
            require(spec.stages > 0 and spec.stage_bytes > 0, "a pipeline has at least one stage of some bytes")
        require(
            spec.readers == "threads" or (self.by_tma and not spec.multicast),
            "MMAs release only what TMA fills, in one CTA",
        )


def pipeline_of(op: Any) -> PipelineOp:
    """The declaration of the pipeline that an op of this file goes through."""
    declaration = op.pipeline.owner
    assert isinstance(declaration, PipelineOp)
    return declaration


@irdl_op_definition
class InitPipelinesOp(Op):
    """One thread initializes the mbarriers, and all threads of the CTA, or of the cluster, wait for that."""

    name = "pgpu.init_pipelines"
    pipelines = var_operand_def(PipelineType)


@irdl_op_definition
class ProducerAcquireOp(Op):
    """Waits until the next stage is empty, announces that TMA will bring it `bytes`, and gives its number."""

    name = "pgpu.producer_acquire"
    bytes = attr_def(IntegerAttr)
    pipeline = operand_def(PipelineType)
    stage = result_def(i32)


@irdl_op_definition
class ProducerCommitOp(Op):
    """Each thread arrives at the stage's `full` barrier once its `async_copy`s have landed."""

    name = "pgpu.producer_commit"
    pipeline = operand_def(PipelineType)
    stage = operand_def(i32)


@irdl_op_definition
class ProducerTailOp(Op):
    """Waits until every stage is empty. A CTA must outlive its cluster's last arrival at it, or that would fault."""

    name = "pgpu.producer_tail"
    pipeline = operand_def(PipelineType)


@irdl_op_definition
class ConsumerWaitOp(Op):
    """Waits until the next stage is full, and gives its number."""

    name = "pgpu.consumer_wait"
    pipeline = operand_def(PipelineType)
    stage = result_def(i32)


@irdl_op_definition
class ConsumerReleaseOp(Op):
    """Lets the producer refill a stage."""

    name = "pgpu.consumer_release"
    pipeline = operand_def(PipelineType)
    stage = operand_def(i32)


@irdl_op_definition
class StageTileOp(Op):
    """The tile that lies `offset_bytes` into a stage."""

    name = "pgpu.stage_tile"
    offset_bytes = attr_def(IntegerAttr)
    pipeline = operand_def(PipelineType)
    stage = operand_def(i32)
    result = result_def(TileType)
    traits = traits_def(Pure())

    def verify_(self) -> None:
        require(is_shared(self.result), "a tile in a stage has a shared layout")
        end = self.offset_bytes.value.data + shared_layout_of(self.result).bytes
        room = pipeline_of(self).spec.stage_bytes
        require(end <= room, f"the tile ends at byte {end} of a stage that has {room}")


class CopyOp(SliceOp):
    """Starts to copy a slice into `destination`, a tile in shared memory. What is masked becomes 0."""

    @property
    def tile(self) -> SSAValue:
        return self.operands[1 + len(self.offsets)]

    def verify_(self) -> None:
        super().verify_()
        require(is_shared(self.tile), "the destination has a shared layout")


@irdl_op_definition
class TmaLoadOp(CopyOp):
    """By TMA, from one thread. The bytes count on the stage's `full` barrier.

    `corner` is added to the slice's start. Under `multicast`, each CTA of a cluster copies half for both.
    With `pages`, the memory is a `pick`, and each page is a box of its own.
    Under `expects`, it announces its own bytes, which the stage's `producer_acquire` has left out.
    """

    name = "pgpu.tma_load"
    multicast = opt_attr_def(UnitAttr)
    expects = opt_attr_def(UnitAttr)
    corner = opt_attr_def(DenseArrayBase)
    pages = opt_attr_def(PagesAttr)
    memory = operand_def(MemoryType)
    offsets = var_operand_def()
    destination = operand_def(TileType)
    pipeline = operand_def(PipelineType)
    stage = operand_def(i32)

    @property
    def boxes(self) -> Boxes | None:
        height = self.pages.data.rows if self.pages else None
        boxes = boxes_of(shape_of(self.destination), shared_layout_of(self.destination), height)
        return boxes.halved() if boxes and self.multicast else boxes

    def verify_(self) -> None:
        super().verify_()
        require(self.boxes is not None, "the tile does not divide into boxes that TMA can copy")


@irdl_op_definition
class AsyncCopyOp(CopyOp):
    """By `cp.async`, if `guard` holds. Each thread copies the elements that `layout` gives it.

    Under `interleaved` the instructions are spread among those of the next MMA.
    """

    name = "pgpu.async_copy"
    layout = attr_def(LayoutAttr)
    interleaved = opt_attr_def(UnitAttr)
    memory = operand_def(MemoryType)
    offsets = var_operand_def()
    destination = operand_def(TileType)
    guard = operand_def()


@irdl_op_definition
class AsyncCommitOp(Op):
    """Closes a group of `async_copy`s."""

    name = "pgpu.async_commit"
    interleaved = opt_attr_def(UnitAttr)


@irdl_op_definition
class AsyncWaitOp(Op):
    """Waits until at most `pending` of this thread's groups are unfinished. Without it, waits for all its copies."""

    name = "pgpu.async_wait"
    pending = opt_attr_def(IntegerAttr)


# The pipeliner writes these two. They say which slice goes through which pipeline, and leave the rest to the passes
# that expand them, so that those in between can move one op and need not think of two roles.


@irdl_op_definition
class PipelinedLoadOp(SliceOp):
    """The slice, as a shared tile that has been copied ahead to `offset_bytes` in an awaited stage."""

    name = "pgpu.pipelined_load"
    offset_bytes = attr_def(IntegerAttr)
    multicast = opt_attr_def(UnitAttr)
    gathered = opt_attr_def(UnitAttr)  # the producer copies it by `cp.async`, since TMA follows no `pick` or `window`
    at_edges = opt_attr_def(UnitAttr)  # but only where a window's edge cuts it, and by TMA elsewhere
    pages = opt_attr_def(PagesAttr)  # or it is picked in runs, which TMA copies one by one
    memory = operand_def(MemoryType)
    offsets = var_operand_def()
    pipeline = operand_def(PipelineType)
    stage = operand_def(i32)
    result = result_def(TileType)


@irdl_op_definition
class StreamedLoadOp(SliceOp):
    """The slice in registers. It waits for one stage for each of its `pieces`, and gives their numbers too."""

    name = "pgpu.streamed_load"
    pieces = attr_def(PiecesAttr)
    crossing = opt_attr_def(UnitAttr)  # it is streamed so that it runs on through grid barriers
    memory = operand_def(MemoryType)
    offsets = var_operand_def()
    pipeline = operand_def(PipelineType)
    result = result_def(TileType)
    stages = var_result_def(i32)

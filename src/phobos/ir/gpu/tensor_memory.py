"""The ops of `tcgen05`, whose MMAs add to accumulators in tensor memory, and are issued by one thread: the *issuer*.

Accumulators are the stages of a pipeline whose engine is `mma`. The issuer is its producer, and the consumer of the
pipeline that brings the operands. It never waits for an MMA. `mma_commit` has the tensor cores arrive in its place:

        producer                    issuer                              the kernel's threads
                                    producer_acquire  acc   <-----------------------------------.
    for k:                          for k:                                                      |
      producer_acquire  ab  <--.                                                                |
      tma_load  ---------------|->    consumer_wait   ab                                        |
                               |      mma_issue                                                 |
                               '----  mma_commit      ab                                        |
                                    mma_commit        acc   ---------->  consumer_wait     acc  |
                                                                         tmem_load              |
                                                                         consumer_release  acc -'
                                                                         the epilogue

With two stages of accumulators, the next tile's MMAs run under this one's epilogue.

Where an MMA takes something from the threads, the issuer *hands over* to them and waits. That is a pipeline of one
stage with no columns, which the issuer holds at all other times:

                                    mma_commit        handover  ------>  consumer_wait     every MMA so far has ended
                                                                         tmem_scale, tmem_store, publish
                                    producer_acquire  handover  <------  consumer_release
                                    mma_issue

The issuer need not be a role. In the first role, its ops are run by one elected thread, between those of the others.
Each op here brings the `tcgen05.fence`s that order it with an mbarrier, and a load or a store waits for itself.
"""

from __future__ import annotations

from typing import ClassVar

from xdsl.dialects.builtin import IntegerAttr, UnitAttr, i1, i32
from xdsl.ir import SSAValue
from xdsl.irdl import attr_def, irdl_op_definition, operand_def, opt_attr_def, result_def, traits_def
from xdsl.traits import Pure

from phobos.dtypes import BF16, F16, F32, I8, I32, U8
from phobos.ir.gpu.attributes import TilingAttr
from phobos.ir.gpu.pipelines import PipelineType, pipeline_of
from phobos.ir.syntax import Op
from phobos.ir.tile.ops import require, verify_dot
from phobos.ir.types import (
    LayoutAttr,
    TileType,
    dtype_of,
    in_tensor_memory,
    is_shared,
    layout_of,
    shape_of,
    shared_layout_of,
    tensor_memory_layout_of,
)
from phobos.layout.mma import DEPTH_BYTES
from phobos.layout.registers import COL, ROW, Layout
from phobos.layout.tensor_memory import COLUMNS, LEAST_COLUMNS, WIDEST_MMA, accumulator_layout, operand_layout


def _is_in_registers(tile: SSAValue) -> bool:
    return isinstance(tile.type, TileType) and isinstance(tile.type.data.layout, Layout)


def _verify_reach(tile: SSAValue, layout: Layout) -> None:
    require(in_tensor_memory(tile), "its tile lies in tensor memory")
    require(tensor_memory_layout_of(tile).suits(layout), "each warp holds fragments of the lanes that it can reach")


def _verify_move(tile: SSAValue, value: SSAValue) -> None:
    require(_is_in_registers(value), "its value lies in registers")
    _verify_reach(tile, layout_of(value))
    require((shape_of(tile), dtype_of(tile)) == (shape_of(value), dtype_of(value)), "the shape and the type stay")


@irdl_op_definition
class TmemAllocOp(Op):
    """The first warp allocates the CTA's `columns`. All threads wait, and read their address from its `pgpu.buffer`."""

    name = "pgpu.tmem_alloc"
    columns = attr_def(IntegerAttr)

    def verify_(self) -> None:
        columns = self.columns.value.data
        is_allowed = LEAST_COLUMNS <= columns <= COLUMNS and columns.bit_count() == 1
        require(is_allowed, f"`columns` is a power of two from {LEAST_COLUMNS} to {COLUMNS}")


@irdl_op_definition
class TmemDeallocOp(Op):
    """The first role's threads meet, and the first warp frees the columns. No MMA may be running."""

    name = "pgpu.tmem_dealloc"


@irdl_op_definition
class TmemTileOp(Op):
    """The tile that starts at a `column` of a stage."""

    name = "pgpu.tmem_tile"
    column = attr_def(IntegerAttr)
    pipeline = operand_def(PipelineType)
    stage = operand_def(i32)
    result = result_def(TileType)
    traits = traits_def(Pure())

    def verify_(self) -> None:
        require(in_tensor_memory(self.result), "its tile has a `#pgpu.tmem` layout")
        start, room = self.column.value.data, pipeline_of(self).spec.stage_columns
        end = start + tensor_memory_layout_of(self.result).columns
        require(start >= 0 and start % LEAST_COLUMNS == 0, f"`column` is a multiple of {LEAST_COLUMNS}")
        require(end <= room, f"the tile ends at column {end} of a stage that has {room}")


@irdl_op_definition
class TmemLoadOp(Op):
    """What an accumulator holds now, in registers."""

    name = "pgpu.tmem_load"
    tile = operand_def(TileType)
    result = result_def(TileType)

    def verify_(self) -> None:
        _verify_move(self.tile, self.result)
        require(tensor_memory_layout_of(self.tile).cell_elements == 1, "it reads an accumulator, and no operand")


@irdl_op_definition
class TmemStoreOp(Op):
    """Writes an accumulator, or a left operand with zeros in the padding of its depth."""

    name = "pgpu.tmem_store"
    tile = operand_def(TileType)
    value = operand_def(TileType)

    def verify_(self) -> None:
        _verify_move(self.tile, self.value)


@irdl_op_definition
class TmemScaleOp(Op):
    """Multiplies each row of an accumulator by its factor, a few registers of `layout` at a time.

    Under `usually_by_one` a warp first tests whether all of its factors are 1, and then leaves its rows alone.
    """

    name = "pgpu.tmem_scale"
    layout = attr_def(LayoutAttr)
    usually_by_one = opt_attr_def(UnitAttr)
    tile = operand_def(TileType)
    factors = operand_def(TileType)

    def verify_(self) -> None:
        _verify_reach(self.tile, self.layout.data)
        require(dtype_of(self.tile) == dtype_of(self.factors) == F32, "it multiplies `f32`")
        require(shape_of(self.factors) == (shape_of(self.tile)[ROW], 1), "there is one factor for each row")
        wanted = self.layout.data.without([COL])
        require(_is_in_registers(self.factors) and layout_of(self.factors) == wanted, f"the factors lie as {wanted}")


@irdl_op_definition
class PublishOp(Op):
    """A proxy fence, after which MMAs may read what this thread has written of a shared tile."""

    name = "pgpu.publish"
    tile = operand_def(TileType)

    def verify_(self) -> None:
        require(is_shared(self.tile), "its tile lies in shared memory")


@irdl_op_definition
class BufferTileOp(Op):
    """The tile that lies in its `pgpu.buffer`, where another role's `pgpu.local_alloc` has put it."""

    name = "pgpu.buffer_tile"
    result = result_def(TileType)
    traits = traits_def(Pure())

    def verify_(self) -> None:
        require(is_shared(self.result), "its tile has a shared layout")


@irdl_op_definition
class MmaIssueOp(Op):
    """Starts to add a x b to `acc`, or under `negate` to subtract it. Unless it `accumulates`, `acc` counts as 0."""

    name = "pgpu.mma_issue"
    LEADING: ClassVar = "tiling"
    tiling = attr_def(TilingAttr)
    negate = opt_attr_def(UnitAttr)
    a = operand_def(TileType)
    b = operand_def(TileType)
    acc = operand_def(TileType)
    accumulates = operand_def(i1)

    def verify_(self) -> None:
        require(all(len(shape_of(tile)) == 2 for tile in (self.a, self.b, self.acc)), "it multiplies matrices")
        verify_dot(self.a, self.b, self.acc, self.acc)
        tiling, dtype, depth = self.tiling.data, dtype_of(self.a), shape_of(self.a)[COL]
        require(tiling.atom == "tcgen05", "its atom is `tcgen05`")
        accumulators = {F16: (F16, F32), BF16: (F32,), F32: (F32,), I8: (I32,), U8: (I32,)}
        totals = (F32,) if dtype.is_fp8 else accumulators.get(dtype, ())
        require(dtype_of(self.acc) in totals, f"no MMA adds products of {dtype} to {dtype_of(self.acc)}")
        require(not self.negate or dtype.is_float, "only floats can be negated")
        whole, width = accumulator_layout(tiling), tiling.instruction_cols
        is_whole = in_tensor_memory(self.acc) and tensor_memory_layout_of(self.acc) == whole
        require(is_whole and whole.shape[ROW] % 64 == 0, "the accumulator lies in tensor memory, as its tiling has it")
        divides = width in range(16, WIDEST_MMA + 1, 16) and whole.shape[COL] % width == 0
        require(divides, f"`instruction_cols` divides the columns, and is a multiple of 16 up to {WIDEST_MMA}")
        if in_tensor_memory(self.a):
            is_packed = dtype.bytes <= 2 and tensor_memory_layout_of(self.a) == operand_layout(
                tiling, depth, dtype.bytes
            )
            require(is_packed, "a left operand in tensor memory has 8 or 16 bits, packed, on the accumulator's lanes")
        else:
            self._verify_shared(self.a, ROW, whole.shape[ROW], whole.instruction_rows)
        self._verify_shared(self.b, COL, whole.shape[COL], width)

    def _verify_shared(self, operand: SSAValue, outer_axis: int, extent: int, each: int) -> None:
        require(is_shared(operand), "the right operand lies in shared memory, and the left there or in tensor memory")
        layout = shared_layout_of(operand)
        depth_bytes = layout.shape[ROW + COL - outer_axis] * layout.element_bytes
        require(depth_bytes % DEPTH_BYTES == 0, f"an operand's depth is a multiple of {DEPTH_BYTES} bytes")
        require(layout.swizzle_bytes > 0, "`tcgen05` reads swizzled operands")
        require(layout.shape[outer_axis] >= extent, f"an operand is padded to the accumulator's {extent}")
        if layout.axis == outer_axis:
            require(layout.element_bytes == 2, "only 16-bit operands may be contiguous across the depth")
            require(each % layout.panel == 0, "each MMA starts at the edge of a panel")


@irdl_op_definition
class MmaCommitOp(Op):
    """Once all MMAs that were issued before it have ended, an accumulator's stage is full, or an operand's empty."""

    name = "pgpu.mma_commit"
    pipeline = operand_def(PipelineType)
    stage = operand_def(i32)

    def verify_(self) -> None:
        spec = pipeline_of(self).spec
        require(spec.engine == "mma" or spec.readers != "threads", "MMAs neither fill nor read this pipeline")

"""The ops of the `pgpu` dialect that move tiles between threads, multiply them and order their accesses.

Elementwise work, reductions, loads and stores stay ops of the `tile` dialect, on tiles that have layouts. A tile with a
shared layout lies in shared memory, and is as immutable as any other.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import ClassVar

from xdsl.dialects.builtin import IntegerAttr, StringAttr, UnitAttr, i1, i32
from xdsl.ir import SSAValue
from xdsl.irdl import (
    attr_def,
    irdl_op_definition,
    operand_def,
    opt_attr_def,
    result_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.traits import Pure

from phobos.ir.builder import flag, integer
from phobos.ir.gpu.attributes import StagingAttr, TilingAttr
from phobos.ir.gpu.quantized import WindowsAttr
from phobos.ir.syntax import Op
from phobos.ir.tile.ops import FOLDED_BY, SliceOp, require, require_one_of, verify_dot
from phobos.ir.types import (
    LayoutAttr,
    MemoryType,
    TileType,
    dtype_of,
    is_future,
    is_shared,
    layout_of,
    memory_of,
    shape_of,
    shared_layout_of,
)
from phobos.layout.mma import PART
from phobos.layout.registers import Layout
from phobos.quant.decoder import Decoder, decoder_of
from phobos.quant.formats import FORMATS

# Moving tiles between threads


@irdl_op_definition
class ConvertLayoutOp(Op):
    """The same tile in another register layout: through its `pgpu.exchange`, or else within each warp."""

    name = "pgpu.convert_layout"
    source = operand_def(TileType)
    result = result_def(TileType)
    traits = traits_def(Pure())

    def verify_(self) -> None:
        require(shape_of(self.source) == shape_of(self.result), "the shape stays the same")
        require(dtype_of(self.source) == dtype_of(self.result), "the element type stays the same")


@irdl_op_definition
class LocalAllocOp(Op):
    """The same tile in shared memory, with zeros in the padding along `padded_axis`."""

    name = "pgpu.local_alloc"
    padded_axis = opt_attr_def(IntegerAttr)
    source = operand_def(TileType)
    result = result_def(TileType)
    traits = traits_def(Pure())

    def verify_(self) -> None:
        require(is_shared(self.result) and not is_shared(self.source), "it takes registers to shared memory")


@irdl_op_definition
class LocalLoadOp(Op):
    """A shared tile in registers. Several are its pieces, in order along `axis`."""

    name = "pgpu.local_load"
    axis = opt_attr_def(IntegerAttr)
    sources = var_operand_def(TileType)
    result = result_def(TileType)
    traits = traits_def(Pure())

    def verify_(self) -> None:
        require(all(map(is_shared, self.sources)) and not is_shared(self.result), "it takes shared memory to registers")
        require(len(self.sources) == 1 or (bool(self.sources) and self.axis is not None), "pieces need an `axis`")


@irdl_op_definition
class DecodeOp(Op):
    """`tile.dequant` of the blocks in shared tiles, which lie side by side. They start `skew` bytes into each.

    Under `summed`, threads hold the weights in that layout, and multiply them by each row of the last tile. The result
    then has their sums, with a column for each thread along k, and a leading axis if there are several such rows.
    """

    name = "pgpu.decode"
    LEADING: ClassVar = "format"
    format = attr_def(StringAttr)
    cut = attr_def(WindowsAttr)
    summed = opt_attr_def(LayoutAttr)
    skew = operand_def(i32)
    tiles = var_operand_def(TileType)
    result = result_def(TileType)
    traits = traits_def(Pure())

    @property
    def windows(self) -> Sequence[SSAValue]:
        return self.tiles[:-1] if self.summed else self.tiles

    @property
    def decoder(self) -> Decoder:
        return decoder_of(FORMATS[self.format.data])

    def verify_(self) -> None:
        require(self.format.data in FORMATS, f"there is no format `{self.format.data}`")
        require(all(map(is_shared, self.tiles)) and not is_shared(self.result), "it takes shared memory to registers")
        weights = len(self.windows) * self.cut.data.blocks * self.decoder.format.block_weights
        matched = self.tiles[-1] if self.summed else self.result
        require(shape_of(matched)[-1] == weights, f"the windows hold rows of {weights} weights")


@irdl_op_definition
class SubviewOp(Op):
    """The part of a shared tile from `start` on, along `axis`. `start` is a multiple of the part's length."""

    name = "pgpu.subview"
    axis = attr_def(IntegerAttr)
    source = operand_def(TileType)
    start = operand_def(i32)
    result = result_def(TileType)
    traits = traits_def(Pure())

    def verify_(self) -> None:
        require(is_shared(self.source) and is_shared(self.result), "it takes a shared tile to a shared tile")
        layout = shared_layout_of(self.source)
        require(shared_layout_of(self.result) == layout, "the part has the layout of the whole")
        require(layout.panel == layout.shape[layout.axis] and not layout.swizzle_bytes, "the tile is one plain panel")
        require(-len(layout.shape) <= self.axis.value.data < 0, "`axis` counts from the last axis, as -1")


@irdl_op_definition
class ThreadReduceOp(Op):
    """Each thread's own share of a `tile.reduce`. Its replicas differ, until a `pgpu.join` combines them."""

    name = "pgpu.thread_reduce"
    LEADING: ClassVar = "kind"
    kind = attr_def(StringAttr)
    axis = attr_def(IntegerAttr)
    source = operand_def(TileType)
    result = result_def(TileType)
    traits = traits_def(Pure())

    def verify_(self) -> None:
        require(self.kind.data in FOLDED_BY, f"threads have no shares of a reduction `{self.kind.data}`")


@irdl_op_definition
class JoinOp(Op):
    """Combines the shares that `pgpu.thread_reduce`s of tiles in the layout `reduced` have left in the threads.

    `kinds` names each operand's reduction, as in "sum, max". Under `transposing` they share their shuffles.
    """

    name = "pgpu.join"
    LEADING: ClassVar = "kinds"
    kinds_attr = attr_def(StringAttr, attr_name="kinds")
    axis = attr_def(IntegerAttr)
    reduced = attr_def(LayoutAttr)
    transposing = opt_attr_def(UnitAttr)
    sources = var_operand_def(TileType)
    joined = var_result_def(TileType)
    traits = traits_def(Pure())

    @classmethod
    def of(
        cls, shares: Sequence[SSAValue], kinds: Sequence[str], reduced: Layout, axis: int, transposing: bool = False
    ) -> JoinOp:
        attributes = {"kinds": StringAttr(", ".join(kinds)), "axis": integer(axis), "reduced": LayoutAttr(reduced)}
        types = [share.type for share in shares]
        return cls.create(operands=shares, result_types=types, attributes=attributes | flag("transposing", transposing))

    @property
    def kinds(self) -> list[str]:
        return self.kinds_attr.data.split(", ")

    def verify_(self) -> None:
        require(len(self.kinds) == len(self.sources) == len(self.joined), "each operand has a kind and a result")
        require(all(kind in FOLDED_BY for kind in self.kinds), "the kinds are `sum`, `prod`, `max` and `min`")
        require(len({*self.operand_types, *self.result_types}) == 1, "its operands and results have one type")


@irdl_op_definition
class TmaStoreOp(SliceOp):
    """Each warp passes its part of `value` through `staging`, and starts TMA on it. Under `atomic` TMA adds it."""

    name = "pgpu.tma_store"
    staging = attr_def(StagingAttr)
    atomic = opt_attr_def(UnitAttr)
    memory = operand_def(MemoryType)
    offsets = var_operand_def()
    value = operand_def(TileType)


@irdl_op_definition
class PrefetchOp(SliceOp):
    """Asks L2 for the slice. The result only has a type, whose layout says which thread asks for which run of a row."""

    name = "pgpu.prefetch"
    memory = operand_def(MemoryType)
    offsets = var_operand_def()
    result = result_def(TileType)

    def verify_(self) -> None:
        super().verify_()
        require(not self.result.uses, "its result holds nothing")
        require(memory_of(self.memory).space == "global", "it takes a tensor")


@irdl_op_definition
class TmaStoreWaitOp(Op):
    """Waits until this thread's stores by TMA have `read` their buffers, or have `written` their tensors."""

    name = "pgpu.tma_store_wait"
    LEADING: ClassVar = "until"
    until = attr_def(StringAttr)

    def verify_(self) -> None:
        require_one_of(self.until, "read", "written")


# Matrix multiplication


@irdl_op_definition
class MmaOp(Op):
    """acc + a x b, or under `negate` acc - a x b, by the MMA atom and on the warps that `tiling` names.

    A result whose type is a future is still being computed by `wgmma`. Only `pgpu.mma_wait`, and the accumulator of
    another MMA, may take it. Under `promote` the tensor cores start from zero, and the FMA units add to `acc`.
    If the tiling has warps along k, `acc` has a leading axis, with a partial sum for each of them.
    """

    name = "pgpu.mma"
    LEADING: ClassVar = "tiling"
    tiling = attr_def(TilingAttr)
    tf32 = opt_attr_def(UnitAttr)
    negate = opt_attr_def(UnitAttr)
    promote = opt_attr_def(UnitAttr)
    a = operand_def(TileType)
    b = operand_def(TileType)
    acc = operand_def(TileType)
    result = result_def(TileType)
    traits = traits_def(Pure())

    def verify_(self) -> None:
        verify_dot(self.a, self.b, self.acc, self.result)
        parts = self.tiling.data.layout.extent(PART)
        is_plain = all(len(shape_of(tile)) == 2 for tile in (self.a, self.b))
        require(is_plain and math.prod(shape_of(self.acc)[:-2]) == parts, "it multiplies matrices, and takes no batch")
        if run := self.tiling.data.depth_run:
            is_on_halves = self.tiling.data.atom == "mma" and dtype_of(self.a).is_half
            require(is_on_halves and not (is_shared(self.a) or is_shared(self.b)), "runs are for halves in registers")
            is_whole = run % 4 == 0 and shape_of(self.a)[-1] % (2 * self.tiling.data.lane_strides[1] * parts) == 0
            require(
                is_whole and self.tiling.data.warp_cols == 1, "each warp takes whole rows, and each lane whole runs"
            )
        else:
            require(is_shared(self.b), "the right operand lies in shared memory")
        require(self.tiling.data.atom == "wgmma" or not is_future(self.result), "only `wgmma` gives a future")
        require(not self.negate or dtype_of(self.a).is_half, "only half-precision operands can be negated")


@irdl_op_definition
class MmaWaitOp(Op):
    """Waits until at most `pending` MMAs are in flight, and gives the finished values of `futures`."""

    name = "pgpu.mma_wait"
    pending = attr_def(IntegerAttr)
    futures = var_operand_def(TileType)
    finished = var_result_def(TileType)

    def verify_(self) -> None:
        require(len(self.futures) == len(self.finished), "there is one result for each operand")
        require(not any(map(is_future, self.finished)), "what it gives is no future")


@irdl_op_definition
class PingPongOp(Op):
    """`wait` waits for the token that admits a warpgroup to the tensor cores, and `pass` hands it to the next."""

    name = "pgpu.ping_pong"
    LEADING: ClassVar = "action"
    action = attr_def(StringAttr)

    @property
    def waits(self) -> bool:
        return self.action.data == "wait"

    def verify_(self) -> None:
        require_one_of(self.action, "wait", "pass")


# Ordering


@irdl_op_definition
class BarrierOp(Op):
    """All threads of the first role meet. The compiler placed it, for a `reason`."""

    name = "pgpu.barrier"
    reason = opt_attr_def(StringAttr)


@irdl_op_definition
class WarpBarrierOp(Op):
    """The lanes of each warp meet."""

    name = "pgpu.warp_barrier"


@irdl_op_definition
class ScheduleFenceOp(Op):
    """ptxas moves no instruction across it, so the loads before it are all under way together. It orders no memory."""

    name = "pgpu.schedule_fence"


@irdl_op_definition
class ProxyFenceOp(Op):
    """Orders this thread's own accesses to shared memory with those of TMA and `wgmma`, the *async proxy*."""

    name = "pgpu.proxy_fence"


# Loops


@irdl_op_definition
class NextCounterOp(Op):
    """`counter + step`, where `counter < end`. Under `may_wrap` it stops at `end`."""

    name = "pgpu.next_counter"
    may_wrap = opt_attr_def(UnitAttr)
    counter = operand_def()
    step = operand_def()
    end = operand_def()
    result = result_def()
    traits = traits_def(Pure())


@irdl_op_definition
class HasIterationOp(Op):
    """Whether `counter + ahead * step < end`. Under `may_wrap` it is worked out without that sum."""

    name = "pgpu.has_iteration"
    ahead = attr_def(IntegerAttr)
    may_wrap = opt_attr_def(UnitAttr)
    counter = operand_def()
    step = operand_def()
    end = operand_def()
    result = result_def(i1)
    traits = traits_def(Pure())


@irdl_op_definition
class SpliceOp(Op):
    """Each run of `run` elements along `axis` is that of `first` without its first `by`, and then those of `second`."""

    name = "pgpu.splice"
    axis = attr_def(IntegerAttr)
    run = attr_def(IntegerAttr)
    by = attr_def(IntegerAttr)
    first = operand_def(TileType)
    second = operand_def(TileType)
    result = result_def(TileType)
    traits = traits_def(Pure())

    def verify_(self) -> None:
        axis, run, by = (number.value.data for number in (self.axis, self.run, self.by))
        require(self.first.type == self.second.type == self.result.type, "the operands have the result's type")
        require(0 < by < run and layout_of(self.result).run(axis) % run == 0, "each thread holds whole runs")


@irdl_op_definition
class OpaqueOp(Op):
    """The same tile, in a way that neither LLVM nor ptxas sees through. What is computed from it is computed anew."""

    name = "pgpu.opaque"
    source = operand_def(TileType)
    result = result_def(TileType)
    traits = traits_def(Pure())

    def verify_(self) -> None:
        require(self.source.type == self.result.type, "the result has the operand's type")
        require(8 <= dtype_of(self.source).bits < 32, "it takes elements that are packed into words")


@irdl_op_definition
class ReloadThreadIdOp(Op):
    """The rest of the block takes its thread's number from a read that LLVM cannot see through.

    Without it, LLVM works out an epilogue's addresses once for all of a CTA's tiles, and holds them in registers
    through the main loop.
    """

    name = "pgpu.reload_thread_id"

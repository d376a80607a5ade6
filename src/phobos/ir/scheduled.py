"""The ops that only passes build, and the way a pass attaches a decision to an op.

A tile whose layout is a `SharedLayout` lies in shared memory. It is as immutable as any other.
"""

from __future__ import annotations

from typing import Any

from xdsl.ir import Data, Operation, SSAValue
from xdsl.irdl import (
    IRDLOperation,
    irdl_attr_definition,
    irdl_op_definition,
    operand_def,
    result_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.parser import AttrParser
from xdsl.printer import Printer
from xdsl.traits import Pure

from phobos.ir.tile.ops import SliceOp
from phobos.ir.types import MemoryType, TileType
from phobos.layout.registers import Layout
from phobos.layout.shared import SharedLayout


@irdl_attr_definition
class Decision(Data[Any]):
    """A Python value, which prints as its description."""

    name = "tile.decision"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Any:
        with parser.in_angle_brackets():
            return parser.parse_str_literal()

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f'<"{self.data}">')


def decide(op: Operation, **decisions: Any) -> None:
    op.attributes.update({key: Decision(value) for key, value in decisions.items()})


def decided(op: Operation, key: str, default: Any = None) -> Any:
    attribute = op.attributes.get(key)
    return attribute.data if isinstance(attribute, Decision) else default


def is_shared(value: SSAValue) -> bool:
    return isinstance(value.type, TileType) and isinstance(value.type.data.layout, SharedLayout)


def layout_of(value: SSAValue) -> Layout:
    assert isinstance(value.type, TileType) and isinstance(value.type.data.layout, Layout)
    return value.type.data.layout


def shared_layout_of(value: SSAValue) -> SharedLayout:
    assert isinstance(value.type, TileType) and isinstance(value.type.data.layout, SharedLayout)
    return value.type.data.layout


@irdl_op_definition
class ConvertLayoutOp(IRDLOperation):
    """The same tile in another register layout: through shared memory if there is an `exchange`."""

    name = "tile.convert_layout"
    source = operand_def(TileType)
    result = result_def(TileType)
    traits = traits_def(Pure())


@irdl_op_definition
class LocalAllocOp(IRDLOperation):
    """The same tile in shared memory, with zeros in the padding along `depth_axis`."""

    name = "tile.share"
    source = operand_def(TileType)
    result = result_def(TileType)
    traits = traits_def(Pure())


@irdl_op_definition
class LocalLoadOp(IRDLOperation):
    """A shared tile, in registers."""

    name = "tile.unshare"
    source = operand_def(TileType)
    result = result_def(TileType)
    traits = traits_def(Pure())


@irdl_op_definition
class ExtractSliceOp(IRDLOperation):
    """The slice of a tile that begins at `starts`, and is made of whole `cells`."""

    name = "tile.part"
    source = operand_def(TileType)
    result = result_def(TileType)
    traits = traits_def(Pure())


@irdl_op_definition
class InsertSliceOp(IRDLOperation):
    """The tile with `part` in place of such a slice."""

    name = "tile.patch"
    source = operand_def(TileType)
    part = operand_def(TileType)
    result = result_def(TileType)
    traits = traits_def(Pure())


@irdl_op_definition
class JoinSumsOp(IRDLOperation):
    """The sum of the shares that a reduction of a tile in the layout `summed` has left in its threads."""

    name = "tile.join"
    source = operand_def(TileType)
    result = result_def(TileType)
    traits = traits_def(Pure())


@irdl_op_definition
class ConsumerWaitOp(IRDLOperation):
    """Waits until the next stage of `ring` is full, and gives that stage's number."""

    name = "tile.acquire"
    stage = result_def()


@irdl_op_definition
class PipelinedLoadOp(SliceOp):
    """The slice, which a ring has copied ahead of time into an acquired stage."""

    name = "tile.fetch"
    memory = operand_def(MemoryType)
    offsets = var_operand_def()
    stage = operand_def()
    result = result_def(TileType)


@irdl_op_definition
class StreamedLoadOp(SliceOp):
    """The slice in registers, read from the next `stages` of `ring`, into which its `pieces` were copied."""

    name = "tile.receive"
    memory = operand_def(MemoryType)
    offsets = var_operand_def()
    result = result_def(TileType)
    stages = var_result_def()


@irdl_op_definition
class ConsumerReleaseOp(IRDLOperation):
    """Lets the producer refill a stage of `ring`, which was read `by_threads` or else by `wgmma` alone."""

    name = "tile.release"
    stage = operand_def()


@irdl_op_definition
class MmaWaitOp(IRDLOperation):
    """Waits until at most `pending` asynchronous products are running, and gives the finished `values`."""

    name = "tile.await"
    values = var_operand_def()
    finished = var_result_def()


@irdl_op_definition
class PingPongOp(IRDLOperation):
    """Under `take`, waits for this warpgroup's turn at the tensor cores. Else passes the turn to the next."""

    name = "tile.turn"


@irdl_op_definition
class SyncOp(IRDLOperation):
    """A barrier that the compiler placed, for a `reason`."""

    name = "tile.sync"

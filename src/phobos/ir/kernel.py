"""A checked kernel: its function in the tile IR, and what its header says."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Literal

from xdsl.dialects.builtin import FileLineColLoc, IntAttr, StringAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation

from phobos.contract import GRID_AXES, Requirement, Scratch
from phobos.diagnostics import Remark, Span
from phobos.dtypes import DType, index_dtype
from phobos.frozen import frozen
from phobos.ir.tile.threads import GridBarrierOp, GridWaitOp


@frozen
class Parameter:
    name: str
    dtype: DType
    shape: tuple[int | str, ...] | None  # None for a scalar; a name is an extent read at launch


@dataclass
class Kernel:
    """`func` takes one argument for each parameter: a global memory, or a scalar of the parameter's own type."""

    name: str
    span: Span
    func: FuncOp
    parameters: tuple[Parameter, ...]
    index_bits: int
    constants: dict[str, int] = field(default_factory=dict)  # tuned names, and extents fixed for this variant
    aligned: dict[str, int] = field(default_factory=dict)  # extent: what it is promised to be a multiple of
    threads: int = 256
    min_blocks: int | None = None
    max_registers: int | None = None
    pipeline: Literal["default", "required", "off"] = "default"
    pipeline_depth: int | None = None
    dynamic_shared: bool = False
    tensorcore: bool = False  # it trades precision for the tensor cores' speed
    remarks: list[Remark] = field(default_factory=list)
    persistent: bool = False  # all its CTAs are resident at once
    blocks: int | None = None  # the constant grid of `@persistent(n)`
    scratch: tuple[Scratch, ...] = ()  # the tensors of its `tile.scratch` ops, in the ABI's order
    requirements: list[Requirement] = field(default_factory=list)
    wanted_extents: tuple[str, ...] = ()  # it runs without these as constants, but is faster with them
    folded_axes: int = 0  # if its logical grid is folded onto the hardware's x axis: how many axes that grid has
    precise: bool = False  # no pass may change how a result is rounded
    absent: tuple[str, ...] = ()  # the optional tensors that are None in this variant, and so are no parameters

    @property
    def body(self) -> Block:
        return self.func.body.block

    @property
    def index(self) -> DType:
        return index_dtype(self.index_bits)

    @property
    def grid_axes(self) -> str:
        return GRID_AXES[: self.folded_axes or 3]

    @property
    def co_resident(self) -> bool:
        """Whether a launch must have all its CTAs on the GPU at once."""
        return self.persistent or any(isinstance(op, GridBarrierOp | GridWaitOp) for op in self.func.walk())

    def copy(self) -> Kernel:
        return replace(self, func=self.func.clone(), remarks=list(self.remarks))


def location_of(span: Span) -> FileLineColLoc:
    """An MLIR location that also remembers the whole span. Clones of an op share it."""
    location = FileLineColLoc(StringAttr(span.source.name), IntAttr(span.line), IntAttr(span.column))
    vars(location)["span"] = span
    return location


def span_of(op: Operation) -> Span | None:
    return vars(op.location).get("span")

"""What a function of the gpu IR says about itself: all that its PTX entry and its launch contract need."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import field
from typing import Literal

from phobos.contract import GRID_AXES, Formula, Requirement, Scratch
from phobos.dtypes import DType, index_dtype
from phobos.frozen import frozen
from phobos.ir.gpu.attributes import TileOrder
from phobos.ir.records import record_attribute
from phobos.options import TensorClass


@frozen
class Entry:
    names: tuple[str, ...]  # of the function's arguments. The last are its workspaces.
    threads: int  # of the first role, which holds the kernel's tiles. Those of further roles come on top.
    index_bits: Literal[32, 64]
    reads: tuple[str, ...] = ()
    writes: tuple[str, ...] = ()
    absent: tuple[str, ...] = ()  # the optional tensors that it was compiled without
    precise: bool = False  # its functions of `f32` are within 2 ulp, and its atomics keep subnormals

    # What it assumes about its arguments
    tensors: Mapping[str, TensorClass] = field(default_factory=dict)
    overlaps: frozenset[tuple[str, str]] = frozenset()
    aligned: Mapping[str, int] = field(default_factory=dict)
    requirements: tuple[Requirement, ...] = ()
    traps_on_entry: bool = True  # if an assumption fails. A launcher that tests them itself can do without.

    # What it takes of an SM
    shared_bytes: int = 0
    dynamic_shared: bool = False
    min_blocks: int | None = None
    max_registers: int | None = None

    # How it is launched
    grid: tuple[Formula, ...] | None = None  # the logical one, if it follows from the arguments
    order: TileOrder = field(default_factory=TileOrder)
    spread: int = 1  # the CTAs of a cluster that stand for each one of the logical grid
    folded_axes: int = 0  # of the logical grid, if the launch has them all along x
    co_resident: bool = False
    workspaces: tuple[Scratch, ...] = ()
    prepasses: tuple[str, ...] = ()  # functions of the module to launch first

    # How it was made
    constants: Mapping[str, int] = field(default_factory=dict)
    optional: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.folded_axes not in (0, *range(3, len(GRID_AXES) + 1)):
            raise ValueError(f"a folded grid has 3 to {len(GRID_AXES)} axes")
        if self.spread not in (1, 2, 4, 8, 16) or (self.spread > 1 and self.order != TileOrder()):
            raise ValueError("a kernel is spread over 2, 4, 8 or 16 CTAs, and then runs in the grid's own order")

    @property
    def cluster(self) -> int:
        """How many CTAs a cluster has."""
        return 2 if self.order.clustered else self.spread

    @property
    def grid_axes(self) -> str:
        return GRID_AXES[: self.folded_axes or 3]

    @property
    def takes_grid(self) -> bool:
        """Whether the launch has a grid of its own, along x, and passes the logical one as arguments."""
        return self.order.is_linear or bool(self.folded_axes)

    @property
    def index(self) -> DType:
        return index_dtype(self.index_bits)

    @property
    def warps(self) -> int:
        return self.threads // 32


EntryAttr = record_attribute("pgpu.entry", Entry)
TensorClassAttr = record_attribute("pgpu.tensor_class", TensorClass)

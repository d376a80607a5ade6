"""The values that attributes of the gpu IR hold. Layouts and tilings are in `phobos.layout`."""

from __future__ import annotations

from typing import Literal

from phobos.frozen import frozen
from phobos.intmath import cdiv
from phobos.ir.records import record_attribute
from phobos.layout.boxes import boxes_of
from phobos.layout.mma import Tiling
from phobos.layout.registers import COL, ROW, Layout, Mode
from phobos.layout.shared import SharedLayout

Engine = Literal["cp.async", "tma", "mma"]  # what fills a stage

# How a slice is kept inside its memory, on one axis.
#   none                the slice is provably inside
#   whole               it is all inside or all outside, so one test does
#   start, end, both    each element is tested against these edges
#   unsigned            it cannot straddle 0, so a negative start is read as unsigned and one test serves both edges
Mask = Literal["none", "whole", "start", "end", "both", "unsigned"]


@frozen
class Width:
    """How wide the accesses to a slice can be. Each count is in elements, a power of two, and at most 16 bytes."""

    axis: int | None = None  # the tile's axis that is contiguous in memory
    lines: int = 1  # every line of the memory starts at a multiple of this
    start: int = 1  # so does the slice, provably
    edges: int = 1  # and the masks' edges lie on multiples of this
    rows: int = 1  # so many short rows fill whole vectors, if a test finds that they lie end to end

    @property
    def aligned(self) -> int:
        return min(self.lines, self.start)


@frozen
class SliceAccess:
    """What has been proved about a slice. One that has no such mark is masked everywhere and moved by elements."""

    masks: tuple[Mask, ...]  # for each axis of the memory
    width: Width = Width()
    far_axes: tuple[int, ...] = ()  # on these the distance from the slice's start to an edge may not fit 64 bits
    near_axes: tuple[int, ...] = ()  # and on these it fits 32

    @classmethod
    def unknown(cls, rank: int, is_masked: bool) -> SliceAccess:
        return cls(("both" if is_masked else "none",) * rank, far_axes=tuple(range(rank)))


@frozen
class Buffer:
    """The shared memory that an op has for itself."""

    bytes: int
    offset_bytes: int = 0


@frozen
class Stages:
    """The buffers of a pipeline. A stage holds one tile for each load that goes through it."""

    engine: Engine
    stage_bytes: int
    stages: int = 1
    offset_bytes: int = 0
    barriers_offset_bytes: int = 0  # of a `full` and an `empty` mbarrier for each stage. `cp.async` has none.
    multicast: bool = False  # the other CTA of a cluster also writes to it
    async_copies: int = 0  # how many tiles of a stage a producer warpgroup copies by `cp.async`, beside TMA
    paged: bool = False  # TMA copies some tile of a stage page by page
    readers: Literal["threads", "mma", "both"] = "threads"  # who releases a stage: each warp, `tcgen05`, or both
    # The stages that MMAs fill are accumulators, which take columns of tensor memory and no bytes.
    stage_columns: int = 0
    first_column: int = 0
    # These three guide the choice of `stages`.
    in_loop: bool = True
    least_stages: int = 1
    most_stages: int | None = None

    @property
    def bytes(self) -> int:
        return self.stages * self.stage_bytes


@frozen
class Pieces:
    """A tile that is cut along `axis`, so that each piece fits a stage. The last may be shorter than its buffer."""

    axis: int
    buffer: SharedLayout

    @property
    def length(self) -> int:
        return self.buffer.shape[self.axis]

    def shapes(self, whole: tuple[int, ...]) -> list[tuple[int, ...]]:
        shapes = []
        for index in range(cdiv(whole[self.axis], self.length)):
            shape = list(whole)
            shape[self.axis] = min(self.length, whole[self.axis] - index * self.length)
            shapes.append(tuple(shape))
        return shapes

    def are_boxes(self, whole: tuple[int, ...]) -> bool:
        """Whether TMA can copy each piece."""
        return all(boxes_of(shape, self.buffer) for shape in self.shapes(whole))


@frozen
class Pages:
    """The lines of a picked slice, in runs of `rows`. Within a run, the ids on `axis` count up and all others stay."""

    rows: int
    axis: int  # of the tensor
    step: int = 1  # by which they count

    def layout(self, lines: int, warps: int) -> Layout:
        """The ids' layout, along ROW. Every thread holds an id of each page, so any one thread can copy all pages."""
        lanes = min(self.rows, 32)
        return Layout((Mode(lines // lanes, ROW, lanes),), (Mode(lanes, ROW, 1), Mode(32 // lanes)), (Mode(warps),))


@frozen
class Exchange:
    """A change of layout through a buffer that holds `length` positions of `axis` at a time."""

    buffer: SharedLayout
    axis: int
    length: int


@frozen
class Staging:
    """A store of accumulator fragments that each warp first gathers into whole rows, in `copies` buffers of its own."""

    buffer: SharedLayout
    copies: int = 1
    by_tma: bool = False

    def __str__(self) -> str:
        return f"{'TMA' if self.by_tma else 'vectors'} from {self.buffer}"

    def rows(self, fragments: Layout) -> Layout:
        """The layout that gives each warp the same elements, and each lane 16 bytes of a row."""
        buffer = self.buffer
        lanes = buffer.panel // buffer.run
        rows = 32 // lanes
        # The buffer holds one block of 16 rows by one panel. The registers that count such blocks stay as they are.
        blocks = []
        for mode in fragments.register:
            block = buffer.panel if mode.axis == COL else 16
            end, stride = mode.size * mode.stride, max(mode.stride, block)
            if end > block:
                blocks.append(Mode(end // stride, mode.axis, stride))
        return Layout(
            (Mode(buffer.run, COL, 1), Mode(16 // rows, ROW, rows), *blocks),
            (Mode(lanes, COL, buffer.run), Mode(rows, ROW, 1)),
            fragments.warp,
        )


@frozen
class TileOrder:
    """The tile scheduler: the order in which the CTAs of the logical grid, the *tiles*, run.

    They run along `axes[0]` first, but only `group` far if that is given. With axes (0, 1, 2) and a group of 2:

               y = 0   1   2
        x = 0      0   2   4
            1      1   3   5
            2      6   8  10
            3      7   9  11
    """

    axes: tuple[int, int, int] = (0, 1, 2)
    group: int | None = None
    clustered: bool = False  # neighbours on `axes[0]` form a cluster of two, which multicasts if their number is even
    persistent: bool = False  # each real CTA runs several tiles
    uneven: bool = False  # the tiles differ in length
    backwards: int | None = None  # an axis that is walked from its end
    longest_first: bool = False  # tiles get shorter along `axes[1]`, and groups reach across `axes[2]`
    stream_k: bool = False  # in the last two rounds of persistent CTAs, two may share a tile: see `pgpu.part`

    @property
    def is_linear(self) -> bool:
        """Whether the launch has a grid of its own, along x, and takes the logical one as arguments."""
        return self.clustered or self.persistent


AccessAttr = record_attribute("pgpu.access", SliceAccess)
BufferAttr = record_attribute("pgpu.buffer", Buffer)
ExchangeAttr = record_attribute("pgpu.exchange", Exchange)
PagesAttr = record_attribute("pgpu.pages", Pages)
PiecesAttr = record_attribute("pgpu.pieces", Pieces)
StagesAttr = record_attribute("pgpu.stages", Stages)
StagingAttr = record_attribute("pgpu.staging", Staging)
TileOrderAttr = record_attribute("pgpu.tile_order", TileOrder)
TilingAttr = record_attribute("pgpu.tiling", Tiling)
WidthAttr = record_attribute("pgpu.width", Width)

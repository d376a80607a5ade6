"""One kernel on its way through the passes: its IR, its schedule, and what its `pgpu.entry` will say."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Literal

from xdsl.ir import Operation

from phobos.analysis.effects import Effects
from phobos.contract import Formula, Scratch
from phobos.diagnostics import Remark
from phobos.frozen import frozen
from phobos.intmath import ceil_power_of_two
from phobos.ir.builder import Builder
from phobos.ir.gpu.attributes import Stages, StagesAttr, TileOrder
from phobos.ir.gpu.pipelines import PipelineOp, PipelineType
from phobos.ir.kernel import Kernel, span_of
from phobos.ir.tile import flags
from phobos.ir.walking import enclosing
from phobos.layout.tensor_memory import LEAST_COLUMNS
from phobos.options import Options
from phobos.schedule import Schedule
from phobos.schedule.coarsening import Coarsening
from phobos.schedule.holding import Passes
from phobos.schedule.splits import Workload
from phobos.target import STATIC_SHARED_BYTES, Target


@frozen
class Obstacle:
    """Why a fast path is closed, and the change that would open it."""

    reason: str
    cure: str

    def __str__(self) -> str:
        return self.reason


@frozen
class Prepass:
    """A kernel to launch first."""

    kernel: Kernel
    options: Options
    grid: list[Formula]
    step: str  # the optional step that made it


@dataclass
class Job:
    kernel: Kernel
    options: Options
    target: Target
    schedule: Schedule

    # What the passes have decided about its launch
    producer_threads: int = 0
    issuer_threads: int = 0  # of the role that issues the MMAs of `tcgen05`
    order: TileOrder = field(default_factory=TileOrder)
    spread: int = 1  # the CTAs of a cluster that share the tiles of each of the author's
    shared_bytes: int = 0
    shares_the_sm: bool = False  # with more of its CTAs, by the optional step `sharing`
    workspaces: list[Scratch] = field(default_factory=list)  # the kernel's last parameters
    prepasses: list[Prepass] = field(default_factory=list)
    workload: Workload | None = None  # of the loops that a launcher may have split
    passes: Passes | None = None  # the loops over a row that a launcher may have written out
    coarsening: Coarsening | None = None  # if a launcher may have one CTA do the work of several
    split_obstacle: Obstacle | None = None  # if it has loops, and none of them can be

    _remarked: set[Remark] = field(default_factory=set)

    def with_schedule(self, schedule: Schedule) -> Job:
        """A copy of a job that has not been lowered."""
        return replace(self, kernel=self.kernel.copy(), schedule=schedule, _remarked=set())

    @property
    def pipelines(self) -> list[PipelineOp]:
        """The pipelines whose stages lie in shared memory."""
        return [op for op in self.kernel.body.ops if isinstance(op, PipelineOp) and op.spec.engine != "mma"]

    @property
    def accumulators(self) -> list[PipelineOp]:
        """The pipelines whose stages lie in tensor memory."""
        return [op for op in self.kernel.body.ops if isinstance(op, PipelineOp) and op.spec.engine == "mma"]

    @property
    def tensor_memory_columns(self) -> int:
        """How many a CTA allocates: a power of two, or 0."""
        used = sum(pipeline.spec.stages * pipeline.spec.stage_columns for pipeline in self.accumulators)
        return max(LEAST_COLUMNS, ceil_power_of_two(used)) if used else 0

    @property
    def first_work(self) -> Operation:
        """The first op after the declarations of the pipelines."""
        return next(op for op in self.kernel.body.ops if not isinstance(op, PipelineOp))

    @property
    def extra_threads(self) -> int:
        """The threads that are launched beyond the kernel's own."""
        return self.producer_threads + self.issuer_threads

    def add_pipeline(self, stages: Stages) -> PipelineOp:
        body, earlier = self.kernel.body, self.pipelines
        builder = Builder.after(earlier[-1]) if earlier else Builder(body, body.first_op)
        return builder.at(self.kernel.span).make(PipelineOp, (), [PipelineType()], buffers=StagesAttr(stages))

    @property
    def has_async_producer(self) -> bool:
        """Whether the producer also copies by `cp.async`, which takes a whole warpgroup."""
        return any(pipeline.spec.async_copies for pipeline in self.pipelines)

    @property
    def warps(self) -> int:
        return self.kernel.threads // 32

    @property
    def is_dynamic(self) -> bool:
        return self.kernel.dynamic_shared or self.shared_bytes > STATIC_SHARED_BYTES

    @property
    def effects(self) -> Effects:
        return Effects(self.kernel, self.options)

    def remark(
        self,
        op: Operation | None,
        topic: str,
        message: str,
        level: Literal["chose", "declined", "note", "warning"] = "chose",
        help: str | None = None,
    ) -> None:
        versions = [outer for outer in enclosing(op) if flags.SAME_IN_ALL_CTAS.of(outer)] if op else []
        if op and level == "declined" and any(branch.regions[1].is_ancestor(op) for branch in versions):
            message = f"in the form for unaligned slices, {message}"
        remark = Remark((span_of(op) if op else None) or self.kernel.span, topic, message, help, level)
        if remark not in self._remarked:
            self._remarked.add(remark)
            self.kernel.remarks.append(remark)

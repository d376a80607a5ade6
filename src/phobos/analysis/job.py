"""One kernel on its way through the passes, with the decisions that concern it as a whole."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Literal

from xdsl.ir import Operation, SSAValue

from phobos.analysis.effects import Effects
from phobos.contract import Formula, Scratch
from phobos.diagnostics import Remark
from phobos.ir.builder import Builder
from phobos.ir.gpu.attributes import Stages, StagesAttr, TileOrder
from phobos.ir.gpu.pipelines import PipelineOp, PipelineType
from phobos.ir.kernel import Kernel, Parameter, span_of
from phobos.ir.tile import flags
from phobos.ir.types import Memory, MemoryType
from phobos.ir.walking import enclosing
from phobos.options import Options, TensorClass
from phobos.target import REGISTERS_PER_SM, STATIC_SHARED_BYTES, Target

MOST_CONSUMER_REGISTERS = 232
LEAST_PRODUCER_REGISTERS = 32
GATHERING_REGISTERS = 64  # a producer that copies by `cp.async` holds an address for each of its rows


@dataclass(frozen=True)
class Obstacle:
    """Why a fast path is closed, and the change that would open it."""

    reason: str
    cure: str

    def __str__(self) -> str:
        return self.reason


@dataclass(frozen=True)
class Prepass:
    """A kernel to launch first."""

    kernel: Kernel
    options: Options
    grid: list[Formula]


@dataclass
class Job:
    kernel: Kernel
    options: Options
    target: Target
    shared_limit_bytes: int
    lean: bool = False  # shared memory is short: leave out whatever trades it for speed

    producer_threads: int = 0
    order: TileOrder = field(default_factory=TileOrder)
    shared_bytes: int = 0
    scratch: list[Scratch] = field(default_factory=list)  # the kernel's last parameters
    prepare: list[Prepass] = field(default_factory=list)
    optional: list[str] = field(default_factory=list)
    _remarked: set[Remark] = field(default_factory=set)

    def with_budget(self, shared_limit_bytes: int, lean: bool) -> Job:
        """A copy of a job that has not been lowered."""
        copy = Job(self.kernel.copy(), self.options, self.target, shared_limit_bytes, lean)
        copy.scratch, copy.prepare, copy.optional = list(self.scratch), list(self.prepare), list(self.optional)
        return copy

    @property
    def pipelines(self) -> list[PipelineOp]:
        return [op for op in self.kernel.body.ops if isinstance(op, PipelineOp)]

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

    def launch_registers(self, extra_threads: int = 0) -> int:
        """The most registers that each thread can start with."""
        # Each quarter of an SM has its own register file, so warps count in fours.
        threads = -(-(self.kernel.threads + extra_threads) // 128) * 128 * (self.kernel.min_blocks or 1)
        return min(255, self.kernel.max_registers or 255, REGISTERS_PER_SM // threads // 8 * 8)

    @property
    def consumer_registers(self) -> int:
        """The most that each of the kernel's own threads can have, once a producer warpgroup has given up its own."""
        first, threads = self.launch_registers(self.producer_threads), self.kernel.threads
        if self.producer_threads < 128:
            return first
        kept = GATHERING_REGISTERS if self.has_async_producer else LEAST_PRODUCER_REGISTERS
        pool = first * (threads + 128) - 128 * kept
        return max(first, min(MOST_CONSUMER_REGISTERS, pool // threads // 8 * 8))

    def add_tensor(self, parameter: Parameter, facts: TensorClass) -> SSAValue:
        assert parameter.shape
        kernel = self.kernel
        tensor = kernel.body.insert_arg(
            MemoryType(Memory(parameter.shape, parameter.dtype, "global")), len(kernel.parameters)
        )
        kernel.func.update_function_type()
        kernel.parameters += (parameter,)
        self.options = replace(self.options, tensors={**self.options.tensors, parameter.name: facts})
        return tensor

    def takes(self, step: str) -> bool:
        """Whether to take an optional step, which the contract then lists."""
        if step in self.options.declined:
            return False
        if step not in self.optional:
            self.optional.append(step)
        return True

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

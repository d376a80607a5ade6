"""One kernel on its way through the passes, with the decisions that concern it as a whole."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Literal

from xdsl.ir import Operation, SSAValue

from phobos.analysis.effects import Effects
from phobos.contract import Formula, Scratch
from phobos.diagnostics import Remark
from phobos.ir.kernel import Kernel, Parameter, span_of
from phobos.ir.types import Memory, MemoryType
from phobos.ir.walking import enclosing
from phobos.options import Options, TensorClass
from phobos.target import REGISTERS_PER_SM, STATIC_SHARED_BYTES, Target

MOST_CONSUMER_REGISTERS = 232
LEAST_PRODUCER_REGISTERS = 32
GATHERING_REGISTERS = 64  # a producer that copies by `cp.async` holds an address for each of its rows

Engine = Literal["cp.async", "tma"]


@dataclass(eq=False)
class Ring:
    """Stages in shared memory that are filled ahead of their use. A stage holds one tile for each fetch."""

    number: int
    engine: Engine
    stage_bytes: int
    in_loop: bool
    least_depth: int = 1
    depth: int = 1
    offset_bytes: int = 0
    barriers_offset_bytes: int = 0
    multicast: bool = False  # the other CTA of a pair also writes to it
    gathers: int = 0  # how many of its tiles the whole producer warpgroup copies by `cp.async`, beside TMA

    def __str__(self) -> str:
        return f"ring {self.number}: {self.engine}"


@dataclass(frozen=True)
class TileOrder:
    """The order in which logical CTAs run: along `axes[0]` first, but only `band` far if that is given."""

    axes: tuple[int, int, int] = (0, 1, 2)
    band: int | None = None
    paired: bool = False  # neighbours on `axes[0]` form a cluster, when their number is even
    persistent: bool = False  # each real CTA runs several logical ones
    uneven: bool = False  # they differ in length
    backwards: int | None = None  # an axis that is walked from its end

    @property
    def is_linear(self) -> bool:
        """Whether the launch has a grid of its own, along x, and takes the logical one as arguments."""
        return self.paired or self.persistent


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

    rings: list[Ring] = field(default_factory=list)
    producer_threads: int = 0
    order: TileOrder = TileOrder()
    shared_bytes: int = 0
    scratch: list[Scratch] = field(default_factory=list)  # the kernel's last parameters
    prepare: list[Prepass] = field(default_factory=list)
    optional: list[str] = field(default_factory=list)
    _remarked: set[Remark] = field(default_factory=set)

    def with_budget(self, shared_limit_bytes: int, lean: bool) -> Job:
        """A copy of a job that has no rings yet."""
        copy = Job(self.kernel.copy(), self.options, self.target, shared_limit_bytes, lean)
        copy.scratch, copy.prepare, copy.optional = list(self.scratch), list(self.prepare), list(self.optional)
        return copy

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
        kept = GATHERING_REGISTERS if any(ring.gathers for ring in self.rings) else LEAST_PRODUCER_REGISTERS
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
        versions = [outer for outer in enclosing(op) if "is_alike_in_all_ctas" in outer.attributes] if op else []
        if op and level == "declined" and any(branch.regions[1].is_ancestor(op) for branch in versions):
            message = f"in the form for unaligned slices, {message}"
        remark = Remark((span_of(op) if op else None) or self.kernel.span, topic, message, help, level)
        if remark not in self._remarked:
            self._remarked.add(remark)
            self.kernel.remarks.append(remark)

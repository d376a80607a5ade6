"""Lets a launch start before the launches before it have ended. `ir/gpu/launches.py` has a picture.

`Options.early` names the tensors that none of those launches writes. An op is *late* if it reads any other tensor,
writes a tensor, prints or asserts. Each role gets a wait just before its first late op, and the early reads that follow
are then moved above it: into registers and by `cp.async` in `hoisting.py`, and by TMA in `pipeliner/first_stages.py`.

If that first late op is a branch or an outer loop, the wait goes inside it, where the reads are. Another stands
after it, for the paths that passed none.

Needs: the roles have been split.
Ensures: each thread passes a wait before any late op, and the first role passes one before it ends.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

from xdsl.dialects import scf
from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import Block, Operation, SSAValue

from phobos.analysis.effects import tensor_uses
from phobos.analysis.job import Job
from phobos.dtypes import BOOL
from phobos.ir.builder import Builder
from phobos.ir.editing import Loop, definer_of, find, in_loop, is_pure, replace, terminator
from phobos.ir.gpu import marks
from phobos.ir.gpu.launches import DependencyWaitOp, IsFirstTileOp, LaunchDependentsOp
from phobos.ir.gpu.pipelines import ProducerAcquireOp, TmaLoadOp
from phobos.ir.gpu.roles import ElectOp, ForEachTileOp, WarpSpecializeOp
from phobos.ir.gpu.tensor_memory import TmemAllocOp
from phobos.ir.kernel import Kernel
from phobos.ir.tile import flags, threads
from phobos.ir.tile.quantized import LinesOp, ScaledDotOp
from phobos.ir.types import memory_of, value_type
from phobos.ir.walking import access_of, blocks_of, ops_after
from phobos.lower.hoisting import hoist_reads
from phobos.lower.pipeliner.first_stages import fill_first_stages
from phobos.target import MUCH_SHARED_BYTES

TOPIC = "launch"
SMALL_REGISTERS = 4  # for the late loads that start straight after the wait


def overlaps_prepasses(job: Job) -> bool:
    """Whether a call's launches overlap. They do not ahead of time, where each chip's ABI fixes them."""
    is_allowed = job.schedule.overlap_prepasses and job.target.dependent_launch and not job.options.ahead_of_time
    return is_allowed and bool(job.prepasses)


def early_tensors(job: Job, kernel: Kernel) -> frozenset[str] | None:
    """`Options.early` for the job and for its prepasses. `kernel` is as its author wrote it.

    A prepass and its kernel are consecutive launches too. So if there is a prepass, a tensor that the kernel writes is
    early for neither.
    """
    given = job.options.early
    if not job.target.dependent_launch or (given is None and not overlaps_prepasses(job)):
        return None
    if not job.prepasses:
        return given
    read, written = tensor_uses(kernel)
    changing = written.union(*(pair for pair in job.options.overlaps if written.intersection(pair)))
    return frozenset(read if given is None else read & given) - changing


def place_dependency_waits(job: Job) -> None:
    kernel, names = job.kernel, job.options.early
    if names is None:
        return
    if kernel.co_resident:
        job.remark(None, TOPIC, "it does not start early: its CTAs must all start together", "declined")
        return
    placer = _Placer(job, [arg for arg, p in zip(kernel.body.args, kernel.parameters, strict=True) if p.name in names])
    placer.mark_late_loads()
    specialized = find(kernel.func, WarpSpecializeOp)
    first, *others = [role.body.block for role in specialized[0].roles] if specialized else [kernel.body]
    if not placer.place(first, []):
        Builder.before(terminator(first)).at(kernel.span).make(DependencyWaitOp)
    for block in others:
        placer.place(block, [])
    # A later launch that has started holds SMs. The kernel on another stream that this one waits for may need those.
    if not any(op.kind.data == "load" for op in find(kernel.func, threads.AtomicOp)) and not job.effects.ctas_may_wait:
        for builder in _places_to_launch_dependents(job):
            builder.make(LaunchDependentsOp)


def _places_to_launch_dependents(job: Job) -> list[Builder]:
    """Where to let the next launch start: as early as possible, so that it can load under several short launches.

    A kernel with much shared memory does so only after its own wait. On an H200, doing it sooner has cost a chain of
    launches up to 17%, and a split-K GEMM 20%.
    """
    function = job.kernel.func
    if job.shared_bytes > MUCH_SHARED_BYTES:
        return [Builder.after(wait) for wait in find(function, DependencyWaitOp)]
    if allocs := find(function, TmemAllocOp):  # the next launch could take the columns, and wait for this one for ever
        return [Builder.after(allocs[0])]
    roles = find(function, WarpSpecializeOp)
    return [Builder.before(roles[0] if roles else next(iter(job.kernel.body.ops)))]


class _Placer:
    def __init__(self, job: Job, early: Sequence[SSAValue]) -> None:
        self.job, self.early = job, set(early)

    def _is_late(self, op: Operation) -> bool:
        if (access := access_of(op)) and memory_of(access.root).space == "global":
            return access.writes or access.root not in self.early
        return isinstance(op, threads.PrintOp | threads.AssertOp)

    def _has_late(self, op: Operation) -> bool:
        return any(map(self._is_late, op.walk()))

    def _is_early(self, op: Operation) -> bool:
        access = access_of(op)
        return bool(access and not access.writes and access.root in self.early)

    def mark_late_loads(self) -> None:
        """`ld.global.nc` promises that nothing writes the memory during the launch, and ptxas moves it above a wait."""
        for op in self.job.kernel.func.walk():
            if isinstance(op, marks.READ_ONLY.on) and self._is_late(op):
                marks.READ_ONLY.set(op, False)

    def place(self, block: Block, repeaters: Sequence[Operation]) -> bool:
        """Returns whether every path through the block now waits. `repeaters` are the loops around it."""
        late = next((op for op in block.ops if self._has_late(op)), None)
        for op in itertools.takewhile(lambda op: op is not late, block.ops):
            self._keep_early(filter(self._is_early, op.walk()))
        if late is None:
            return False
        if self._goes_inside(late):
            repeats = isinstance(late, scf.ForOp) or (isinstance(late, ForEachTileOp) and self.job.order.persistent)
            for inner in blocks_of(late):
                self.place(inner, [*repeaters, late] if repeats else repeaters)
            if not isinstance(late, ElectOp) or any(map(self._has_late, ops_after(late))):
                Builder.after(late).make(DependencyWaitOp)
            return True
        if dot := self._dot_that_can_wait(late):
            dot.waits = UnitAttr()
            self._keep_early(definer_of(lines) for lines in dot.lines[2:])
            Builder.after(dot).make(DependencyWaitOp)  # it may have no iteration
            return True
        cause = next(filter(self._is_late, late.walk()))
        if isinstance(late, TmaLoadOp) and isinstance(acquire := late.stage.owner, ProducerAcquireOp):
            late = acquire if acquire.parent is block else late  # so that the other tiles of its stage can go first
        builder = Builder.before(late)
        builder.location = cause.location
        wait = builder.make(DependencyWaitOp)
        self.job.remark(cause, TOPIC, f"waits here for the launch before: {self._reason(cause)}")
        reads = hoist_reads(self.job, wait, self.early, is_repeated=bool(repeaters))
        if any(pipeline.by_tma for pipeline in self.job.pipelines):
            reads += fill_first_stages(self.job, wait, self.early, _is_first_pass(Builder.before(wait), repeaters))
        self._keep_early(reads)
        # Without `ld.nc`, ptxas leaves a load behind each barrier. An epilogue would wait for memory once more.
        anchor = Builder.after(wait).make(DependencyWaitOp)
        hoist_reads(self.job, anchor, set(self.job.kernel.body.args) - self.early, bool(repeaters), SMALL_REGISTERS)
        replace(anchor)
        return True

    def _keep_early(self, reads: Iterable[Operation]) -> None:
        for read in reads:
            self.job.remark(read, TOPIC, f"`{self._name(read)}` starts to load before the wait for the launch before")
            if isinstance(read, marks.READ_ONLY.on) and not in_loop(read):
                marks.READ_ONLY.set(read, False)  # ptxas 13.0 moves an `ld.nc` down to its first use, past the wait

    def _dot_that_can_wait(self, late: Operation) -> ScaledDotOp | None:
        """A quantized dot has its loop inside it. So it waits by itself, if its activations are the first late read."""
        if not isinstance(late, LinesOp):
            return None
        dot = next(op for op in ops_after(late) if not (is_pure(op) or isinstance(op, LinesOp)))
        if not isinstance(dot, ScaledDotOp) or any(self._is_late(definer_of(lines)) for lines in dot.lines[2:]):
            return None
        return dot

    def _goes_inside(self, op: Operation) -> bool:
        """Whether the wait goes into the op. It stays before an innermost loop or branch, whose reads move out."""
        if isinstance(op, ElectOp | ForEachTileOp):
            return True
        if not isinstance(op, scf.IfOp | scf.ForOp) or flags.VARYING.of(op) or not any(map(self._is_early, op.walk())):
            return False
        nested = Loop | scf.IfOp if isinstance(op, scf.IfOp) else Loop
        return any(isinstance(inner, nested) and inner is not op for inner in op.walk())

    def _name(self, op: Operation) -> str | None:
        access = access_of(op)
        return self.job.effects.name(access.root) if access else None

    def _reason(self, op: Operation) -> str:
        if not (access := access_of(op)):
            return "it prints or asserts"
        return f"it writes `{self._name(op)}`" if access.writes else f"an earlier launch may write `{self._name(op)}`"


def _is_first_pass(builder: Builder, repeaters: Sequence[Operation]) -> SSAValue:
    found = builder.constant(1, BOOL)
    for loop in repeaters:
        if isinstance(loop, scf.ForOp):
            is_first = builder.elementwise("eq", loop.body.block.args[0], loop.lb)
        else:
            is_first = builder.make(IsFirstTileOp, [], [value_type(BOOL)]).result
        found = builder.elementwise("and", found, is_first)
    return found

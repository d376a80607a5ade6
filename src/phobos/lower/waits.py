"""Waits for each `wgmma` product as late as its block allows, so that what follows it runs meanwhile."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.dialects import scf
from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Block, BlockArgument, Operation, SSAValue

from phobos.analysis.pressure import registers_of
from phobos.ir.builder import Builder, integer
from phobos.ir.editing import (
    Loop,
    is_pure,
)
from phobos.ir.gpu import marks
from phobos.ir.gpu.ops import MmaWaitOp, PingPongOp
from phobos.ir.gpu.pipelines import ConsumerReleaseOp, ConsumerWaitOp, PipelinedLoadOp, StreamedLoadOp, pipeline_of
from phobos.ir.tile import ops
from phobos.ir.types import is_shared, is_tile
from phobos.ir.walking import access_of


def needs_no_barrier(op: Operation) -> bool:
    if isinstance(op, ConsumerWaitOp):
        return pipeline_of(op).by_tma
    access = access_of(op)
    if access:
        return not access.writes and isinstance(access.root, BlockArgument)
    is_plain = is_pure(op) or bool(op.regions) or isinstance(op, ConsumerReleaseOp | scf.YieldOp | scf.ConditionOp)
    return is_plain and not marks.BUFFER.get(op) and "barrier" not in op.attributes


def held_registers(value: SSAValue) -> int:
    return registers_of(value) if is_tile(value) and not is_shared(value) else 0


def ping_pong(builder: Builder, action: str) -> None:
    builder.make(PingPongOp, action=StringAttr(action))


def wait_for_mmas(builder: Builder, values: Sequence[SSAValue], pending: int) -> Sequence[SSAValue]:
    """Gives the finished values, which take over all uses that the running ones have."""
    wait = builder.make(MmaWaitOp, values, [value.type for value in values], pending=integer(pending))
    for value, finished in zip(values, wait.results, strict=True):
        value.replace_uses_with_if(finished, lambda use: use.operation is not wait)
    return wait.results


def _stages_of(dot: ops.DotOp) -> list[SSAValue]:
    sources = [x.owner.source if isinstance(x.owner, ops.TransposeOp) else x for x in (dot.a, dot.b)]
    return [source.owner.stage for source in sources if isinstance(source.owner, PipelinedLoadOp)]


def _awaited_pipeline(op: Operation) -> object:
    return pipeline_of(op) if isinstance(op, ConsumerWaitOp | StreamedLoadOp) else None


def _may_pass(op: Operation) -> bool:
    """Whether products can stay running across the op, if it does not use their results."""
    if isinstance(op, PingPongOp):
        return not op.waits
    if isinstance(op, ops.DotOp):
        return marks.TILING.of(op).atom == "wgmma" and not marks.IN_FLIGHT.of(op)
    inner = [other for other in op.walk() if other is not op]
    is_short = not isinstance(op, Loop) and not any(isinstance(other, ops.DotOp | Loop) for other in inner)
    return is_short and op.next_op is not None and all(map(needs_no_barrier, op.walk()))


def postpone_waits(block: Block) -> None:
    running: list[ops.DotOp] = []
    releases: list[ConsumerReleaseOp] = []  # of stages that a running product reads

    def is_read(release: ConsumerReleaseOp) -> bool:
        return any(release.stage in _stages_of(dot) for dot in running)

    for op in list(block.ops):
        if isinstance(op, ConsumerReleaseOp) and is_read(op):
            releases.append(op)
            op.detach()
            continue
        used = {operand.owner for inner in op.walk() for operand in inner.operands} if running else set()
        # A stage that is still held could be the one that the op would wait for.
        held = {pipeline_of(release) for release in releases}
        may_pass = (
            _may_pass(op) and not any(_awaited_pipeline(inner) in held for inner in op.walk()) if running else True
        )
        count = max((i + 1 for i, dot in enumerate(running) if dot in used or not may_pass), default=0)
        if count:
            finished, builder = running[:count], Builder.before(op)
            del running[:count]
            if finished == [op.prev_op] and not running:
                marks.IN_FLIGHT.set(finished[0], False)
            else:
                wait_for_mmas(builder, [dot.result for dot in finished], len(running))
            for release in [release for release in releases if not is_read(release)]:
                releases.remove(builder.insert(release))
        if isinstance(op, ops.DotOp) and _may_pass(op):
            marks.IN_FLIGHT.set(op)
            running.append(op)


def remaining_iterations(builder: Builder, loop: scf.ForOp, state: Sequence[SSAValue]) -> scf.ForOp:
    """An empty loop for all the iterations but the first, of a loop that has at least one."""
    rest = builder.loop(loop.lb, loop.ub, loop.step, state)
    marks.PEELED.set(rest)
    return rest

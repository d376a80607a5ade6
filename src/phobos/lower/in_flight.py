"""In a loop that only accumulates, starts each turn's products before those of the last turn have finished."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.dialects import scf
from xdsl.ir import SSAValue

from phobos.ir.builder import Builder
from phobos.ir.editing import clone_ops, find, replace, terminator
from phobos.ir.gpu import marks
from phobos.ir.gpu.pipelines import ConsumerReleaseOp, ConsumerWaitOp, pipeline_of
from phobos.ir.tile import flags, ops
from phobos.ir.types import is_shared
from phobos.lower.waits import needs_no_barrier, remaining_iterations, wait_for_mmas


def only_accumulates(loop: scf.ForOp) -> bool:
    """Whether all the loop's products take their operands from TMA rings, and only add to sums that it carries."""
    *body, end = loop.body.block.ops
    summed = {dot for index in range(len(end.operands)) for dot in _chain(loop, index)}
    for op in body:
        if isinstance(op, ops.DotOp):
            is_plain = marks.TILING.of(op).atom == "wgmma" and is_shared(op.a) and not marks.PROMOTE.of(op)
            if op not in summed or not is_plain:
                return False
        elif op.regions or not needs_no_barrier(op):
            return False
    return bool(summed and find(loop, ConsumerWaitOp))


def _chain(loop: scf.ForOp, index: int) -> list[ops.DotOp]:
    """The products that add to a carried value, in order, if nothing else touches it."""
    body, dots = loop.body.block, list[ops.DotOp]()
    value = terminator(body).operands[index]
    while isinstance(dot := value.owner, ops.DotOp) and dot.parent is body and value.has_one_use():
        dots.insert(0, dot)
        value = dot.acc
    return dots if value is body.args[1 + index] and value.has_one_use() else []


def keep_mmas_in_flight(loop: scf.ForOp) -> None:
    """A stage is released one turn late, when the products that read it are known to have finished.

    So the first turn stands before the loop. There a sum that starts from zero is simply overwritten.
    """
    body, count, dots = loop.body.block, len(loop.results), find(loop, ops.DotOp)
    summed = [index for index in range(count) if _chain(loop, index)]
    releases = [release for release in find(loop, ConsumerReleaseOp) if isinstance(release.stage.owner, ConsumerWaitOp)]
    for dot in dots:
        marks.IN_FLIGHT.set(dot)
    for release in releases:
        pipeline_of(release).needs_stages(2)
    *work, end = (op for op in body.ops if op not in releases)
    handed = [*end.operands, *(release.stage for release in releases)]

    def start_turn(counter: SSAValue, state: Sequence[SSAValue]) -> list[SSAValue]:
        mapping: dict[SSAValue, SSAValue] = dict(zip(body.args, [counter, *state[:count]], strict=True))
        clone_ops(builder, work, mapping)
        return [mapping.get(value, value) for value in handed]

    def release_stages(state: Sequence[SSAValue]) -> None:
        clone_ops(builder, releases, dict(zip(handed[count:], state[count:], strict=True)))

    builder = Builder.before(loop)
    branch = builder.branch(builder.elementwise("lt", loop.lb, loop.ub), loop.result_types)
    flags.KEEP_BRANCH.set(branch)
    with builder.inside(branch.false_region.block):
        builder.finish(*loop.iter_args)
    with builder.inside(branch.true_region.block):
        rest = remaining_iterations(builder, loop, start_turn(loop.lb, loop.iter_args))
        rest.attributes.update(loop.attributes)
        counter, *state = rest.body.block.args
        with builder.inside(rest.body.block):
            following = start_turn(counter, state)
            wait_for_mmas(builder, [], len(dots))
            release_stages(state)
            builder.finish(*following)
        sums = dict(zip(summed, wait_for_mmas(builder, [rest.results[index] for index in summed], 0), strict=True))
        release_stages(rest.results)
        builder.finish(*(sums.get(index, rest.results[index]) for index in range(count)))
    replace(loop, *branch.results)

"""Copies products' operands ahead of their use, into rings of stages in shared memory.

Needs: products are planned.
Ensures: a slice that is only shared has become a `tile.fetch` wherever TMA or `cp.async` can copy
it. The rings' depths are still open.
"""

from __future__ import annotations

from xdsl.dialects import scf
from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import BlockArgument, Operation, SSAValue

from phobos.analysis.access import VECTOR_BYTES, class_of, width_of
from phobos.analysis.bounds import Bounds
from phobos.analysis.job import Job, Obstacle
from phobos.analysis.resources import LEAST_SPECIALIZED_REGISTERS, MOST_CONSUMER_REGISTERS, registers
from phobos.dtypes import I32
from phobos.ir.builder import Builder, integer
from phobos.ir.editing import (
    Loop,
    ancestor_in,
    closure,
    controls,
    find,
    in_loop,
    is_pure,
    move_before,
    operands_if,
    positions,
    replace,
    users,
)
from phobos.ir.gpu import marks
from phobos.ir.gpu.attributes import Engine, Stages
from phobos.ir.gpu.ops import LocalAllocOp, LocalLoadOp
from phobos.ir.gpu.pipelines import ConsumerReleaseOp, ConsumerWaitOp, PipelinedLoadOp, PipelineOp, pipeline_of
from phobos.ir.tile import ops
from phobos.ir.types import dtype_of, is_tile, memory_of, shape_of, shared_layout_of, value_type
from phobos.ir.walking import enclosing
from phobos.layout.blocked import round_up
from phobos.layout.boxes import boxes_of
from phobos.lower.mma import atoms_reading
from phobos.lower.prefetch import gives_ids, why_not_ahead
from phobos.target import MAX_THREADS
from phobos.transforms.cleanup import remove_dead

Pair = tuple[ops.LoadOp, LocalAllocOp]


def pipeline(job: Job) -> None:
    if job.kernel.pipeline == "off":
        job.remark(None, "pipeline", "no loop prefetches: the kernel forbids it", "declined", "remove `@pipeline(off)`")
        return
    bounds = Bounds(job.kernel, job.options)
    pairs = [
        (load, share)
        for share in find(job.kernel.func, LocalAllocOp)
        if isinstance(load := share.source.owner, ops.LoadOp)
    ]
    _note_computed_operands(job)
    pairs = [pair for pair in pairs if _accepts(job, pair, "asynchronous copy", _why_not_copied(job, bounds, *pair))]
    has_tma = job.target.tma and job.target.warp_specialization
    by_tma = [pair for pair in pairs if has_tma and _accepts(job, pair, "TMA", _why_not_tma(job, bounds, *pair))]
    if any(in_loop(load) for load, _ in pairs) and not any(in_loop(load) for load, _ in by_tma):
        for pair in by_tma:
            _accepts(job, pair, "TMA", Obstacle("a producer would have no loop to feed", "see the loop's loads"))
        by_tma = []

    # Tiles that one product uses first and last share a stage, and so a pair of barriers.
    groups: dict[tuple[Operation, ...], list[Pair]] = {}
    for load, share in by_tma:
        groups.setdefault(_uses_span(share), []).append((load, share))
    for group in sorted(groups.values(), key=lambda group: not in_loop(group[0][0])):
        first, last = _read_back_all(job, group)
        by_threads = any(atoms_reading(share.result) != {"wgmma"} for _, share in group)
        wait = _build_pipeline(job, "tma", group, first)
        release = Builder.after(last).make(ConsumerReleaseOp, [wait.pipeline, wait.stage])
        marks.READ_BY_THREADS.set(release, by_threads)
    if by_tma:
        job.producer_threads = _producer_threads(job)

    loops: dict[scf.ForOp, list[Pair]] = {}
    for load, share in pairs:
        loop = load.parent_op()
        wanted = job.target.cp_async and (load, share) not in by_tma and isinstance(loop, scf.ForOp)
        if wanted and isinstance(loop, scf.ForOp) and not why_not_ahead(job, loop, load):
            loops.setdefault(loop, []).append((load, share))
    for loop, group in loops.items():
        # Groups of copies complete in order, so of two nested loops only the inner one gets a ring.
        if not any(other is not loop and loop.is_ancestor(other) for other in loops):
            _build_pipeline(job, "cp.async", group, _read_back_all(job, group)[0])
        else:
            for pair in group:
                _accepts(job, pair, "cp.async", Obstacle("an inner loop has the ring", "load it in the inner loop"))
    remove_dead(job)


def _note_computed_operands(job: Job) -> None:
    for share in find(job.kernel.func, LocalAllocOp) if job.target.cp_async else ():
        for load in [value.owner for value in operands_if(share.source, "convert")]:
            if isinstance(load, ops.LoadOp) and in_loop(load) and memory_of(load.memory).space == "global":
                reason, cure = "it is converted on its way to the product", f"store it as {dtype_of(share.source)}"
                job.remark(load, "pipeline", f"no asynchronous copy: {reason}", "declined", cure)


def _accepts(job: Job, pair: Pair, what: str, reason: Obstacle | None) -> bool:
    if reason:
        job.remark(pair[0], "pipeline", f"no {what}: {reason}", "declined", reason.cure)
    return reason is None


def _why_not_copied(job: Job, bounds: Bounds, load: ops.LoadOp, share: LocalAllocOp) -> Obstacle | None:
    width = width_of(job, bounds, load)
    if memory_of(load.memory).space != "global":
        return Obstacle("the slice is not of a tensor", "take the operand straight from a tensor")
    if not isinstance(load.memory, BlockArgument) and width.edges < width.aligned:
        return Obstacle(
            "the view's rows may begin or end inside a vector", "put the view's edges on multiples of 16 bytes"
        )
    if share.parent is not load.parent:
        return Obstacle("the tile is used in another block", "load it in the loop or branch that holds its product")
    if width.axis != shared_layout_of(share.result).axis:
        return Obstacle(
            "the tensor is not contiguous along the axis that the product needs",
            "make the summed axis the contiguous one",
        )
    if width.aligned * dtype_of(load.result).bytes < 4:
        return Obstacle(
            "the slice's rows are not aligned to 4 bytes",
            "pad the rows to a multiple of 16 bytes, and slice at such multiples",
        )
    if share.padded_axis is not None:
        return Obstacle(
            "the tile's depth has to be padded with zeros", "make the product's depth a multiple of 32 bytes"
        )
    return None


def why_not_boxed(job: Job, bounds: Bounds, load: ops.LoadOp) -> Obstacle | None:
    """Why the producer cannot describe the slice to TMA, if it cannot."""
    if width_of(job, bounds, load).aligned * dtype_of(load.result).bytes < VECTOR_BYTES:
        return Obstacle(
            "the slice's rows are not aligned to 16 bytes",
            "pad the rows to a multiple of 16 bytes, and slice at such multiples",
        )
    if not class_of(job, load.memory).mappable or len(load.offsets) > 5:
        return Obstacle(
            "no tensor map can describe the tensor",
            "pass a tensor of 2 to 5 axes whose strides are positive multiples of 16 bytes",
        )
    if not all(_producer_knows(job, value) for value in producer_inputs(load)):
        return Obstacle(
            "its position, or whether it is loaded, depends on what the kernel computes",
            "decide both from `ctx.block`, counters and tensors that are only read",
        )
    return None


def _why_not_tma(job: Job, bounds: Bounds, load: ops.LoadOp, share: LocalAllocOp) -> Obstacle | None:
    if not isinstance(load.memory, BlockArgument):
        if reason := _why_not_gathered(job, load, share):
            return Obstacle(f"it takes neither `pick` nor `window`, and {reason}", reason.cure)
    elif reason := why_not_boxed(job, bounds, load):
        return reason
    elif not boxes_of(shape_of(load.result), shared_layout_of(share.result)):
        return Obstacle(
            "the tile does not divide into boxes", "make the tile's sides multiples of 8 lines and of 32 bytes"
        )
    if not job.effects.may_run_ahead(load):
        return Obstacle(
            "a write to the tensor, or a wait for other CTAs, may come before the load",
            "write to another tensor, or write and wait only after the last use of the tile",
        )
    has_registers = registers(job, producer_threads=32).at_launch >= LEAST_SPECIALIZED_REGISTERS
    if job.kernel.threads + 32 > MAX_THREADS or not has_registers:
        return Obstacle("there is no room for a producer warp", "launch fewer threads, or allow them more registers")
    return None


def _why_not_gathered(job: Job, load: ops.LoadOp, share: LocalAllocOp) -> Obstacle | None:
    """A producer warpgroup can copy a view by `cp.async`, into the same stages as TMA fills."""
    kernel = job.kernel
    if kernel.threads % 128 or kernel.threads + 128 > MAX_THREADS or kernel.max_registers:
        return Obstacle(
            "there is no room for a producer warpgroup to copy it",
            "launch a multiple of 128 threads, at most 896, with no register cap",
        )
    for value in producer_inputs(load):
        is_id = is_tile(value) and isinstance(value.owner, Operation) and gives_ids(job, value.owner)
        if not (is_id or _producer_knows(job, value)):
            return Obstacle(
                "its positions depend on what the kernel computes", "read the ids from a tensor that is only read"
            )
    declined = Obstacle("the tuner left its copies to the kernel's own threads", "take `gathering` out of `declined`")
    return None if job.schedule.producer_gathers else declined


def picked_ids(job: Job) -> dict[SSAValue, None]:
    """With all that they are computed from. The producer may need those, and cannot wait for a stage."""
    return closure([pick.ids for pick in find(job.kernel.func, ops.PickOp)])


def producer_inputs(op: Operation) -> dict[SSAValue, None]:
    """All that decides when the op runs, and where if it reads a slice."""
    offsets = [op.memory, *op.offsets] if isinstance(op, ops.SliceOp) else ()
    return closure([*offsets, *(value for outer in enclosing(op) for value in controls(outer))])


def _producer_knows(job: Job, value: SSAValue) -> bool:
    op = value.owner
    if is_tile(value) or (isinstance(op, ops.ContextOp) and not op.field.data.startswith("block")):
        return False
    if isinstance(op, ops.GetOp):
        return isinstance(op.memory, BlockArgument) and job.effects.read_only(op.memory)
    return not isinstance(op, Operation) or bool(op.regions) or is_pure(op)


def _producer_threads(job: Job) -> int:
    """A whole warpgroup if it has registers to hand to the others, and else one warp."""
    kernel = job.kernel
    if job.has_async_producer:
        return 128
    is_short = registers(job, producer_threads=128).at_launch < MOST_CONSUMER_REGISTERS and not kernel.max_registers
    return 128 if kernel.threads % 128 == 0 and kernel.threads + 128 <= MAX_THREADS and is_short else 32


def _uses_span(share: LocalAllocOp) -> tuple[Operation, Operation]:
    """The first and the last op of its own block that read a shared tile."""
    assert share.parent
    readers = [
        reader
        for user in users(share.result)
        for reader in (users(user.result) if isinstance(user, ops.TransposeOp) else [user])
    ]
    order = positions(share.parent)
    ranked = sorted((ancestor_in(share.parent, reader) for reader in readers), key=order.__getitem__)
    return ranked[0], ranked[-1]


def _read_back_all(job: Job, group: list[Pair]) -> tuple[Operation, Operation]:
    """Gives the first and the last op that then read the group's tiles."""
    for pair in group:
        _read_back(job, *pair)
    block = group[0][1].parent
    assert block
    ends = sorted((op for _, share in group for op in _uses_span(share)), key=positions(block).__getitem__)
    return ends[0], ends[-1]


def _read_back(job: Job, load: ops.LoadOp, share: LocalAllocOp) -> None:
    """Where a product's operand is also needed in registers, has it read from the stage, and not loaded again."""
    assert load.parent
    others = [ancestor_in(load.parent, user) for user in users(load.result) if not isinstance(user, LocalAllocOp)]
    if others and in_loop(load) and load.result not in picked_ids(job):
        builder = Builder.before(min(others, key=positions(load.parent).__getitem__))
        builder.location = load.location
        copy = builder.make(LocalLoadOp, [share.result], [load.result.type]).result
        load.result.replace_uses_with_if(copy, lambda use: not isinstance(use.operation, LocalAllocOp))


def _pipeline_for(job: Job, engine: Engine, group: list[Pair]) -> PipelineOp:
    """Loops that never run together use the same TMA pipelines, which can then be deeper. So does a dot beside them."""
    load, free = group[0][0], list[PipelineOp]()
    stage_bytes = sum(round_up(shared_layout_of(share.result).bytes, 1024) for _, share in group)
    if engine == "tma" and all(isinstance(load.memory, BlockArgument) for load, _ in group):
        free = [other for other in job.pipelines if other.spec.in_loop and not other.spec.async_copies]
    if free and in_loop(load):
        own = _innermost_loop(load)
        waits = [op for op in find(job.kernel.func, ConsumerWaitOp) if in_loop(op)]
        busy = {pipeline_of(op) for op in waits if own.is_ancestor(op) or _innermost_loop(op).is_ancestor(own)}
        free = [other for other in free if other not in busy]
    elif free:
        (reader, *others) = {op for _, share in group for op in _uses_span(share)}
        free = [other for other in free if other.spec.stage_bytes >= stage_bytes and not others and not reader.regions]
    if not free:
        return job.add_pipeline(Stages(engine, stage_bytes, in_loop=in_loop(load)))
    nearest = min(free, key=lambda other: abs(other.spec.stage_bytes - stage_bytes))
    nearest.update(stage_bytes=max(nearest.spec.stage_bytes, stage_bytes))
    return nearest


def _innermost_loop(op: Operation) -> Operation:
    return next(outer for outer in enclosing(op) if isinstance(outer, Loop))


def _build_pipeline(job: Job, engine: Engine, group: list[Pair], first_reader: Operation) -> ConsumerWaitOp:
    chosen, offset_bytes = _pipeline_for(job, engine, group), 0
    assert first_reader.parent
    order = positions(first_reader.parent)
    wait = Builder.before(first_reader).make(ConsumerWaitOp, [chosen.result], [value_type(I32)])
    for load, share in group:
        layout, reader = shared_layout_of(share.result), _uses_span(share)[0]
        builder = Builder.before(reader)
        builder.location = load.location
        operands = [*load.operands, chosen.result, wait.stage]
        fetch = builder.make(
            PipelinedLoadOp, operands, [share.result.type], axes=load.axes_attr, offset_bytes=integer(offset_bytes)
        )
        offset_bytes += round_up(layout.bytes, 1024)
        how: str = "TMA" if engine == "tma" else engine
        if engine == "tma" and not isinstance(load.memory, BlockArgument):
            how = "the producer's cp.async"
            fetch.gathered = UnitAttr()
            chosen.update(async_copies=chosen.spec.async_copies + 1)
        for user in users(share.result):
            if isinstance(user, ops.TransposeOp) and order.get(user, len(order)) < order[reader]:
                move_before(user, reader)
        replace(share, fetch.result)
        job.remark(load, "pipeline", f"copied ahead by {how} into {layout}")
    return wait

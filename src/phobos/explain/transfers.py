"""Facts about loads, stores and pipelines. Widths are read from the PTX, and reasons come from the analyses."""

from __future__ import annotations

from collections.abc import Iterator

from xdsl.ir import Operation, SSAValue

from phobos.analysis.access import (
    class_of,
    is_picked_by_author,
    is_whole,
    may_straddle_zero,
    open_edges,
    picked_axes,
    width_of,
)
from phobos.analysis.steps import picks_of, step_of
from phobos.explain.facts import Fact, Scheduled, count, in_registers, listed, memory_name, swizzle_name
from phobos.explain.listings import access_bytes
from phobos.ir.gpu import marks
from phobos.ir.gpu.pipelines import ConsumerWaitOp, PipelinedLoadOp, StreamedLoadOp, pipeline_of
from phobos.ir.kernel import span_of
from phobos.ir.tile import flags, ops
from phobos.ir.tile.threads import GetRunOp, SetRunOp
from phobos.ir.types import dtype_of, layout_of, memory_of, shared_layout_of
from phobos.target import STATIC_SHARED_BYTES, VECTOR_BYTES


def slice_facts(kernel: Scheduled, op: ops.SliceOp) -> Iterator[Fact]:
    # A slice that is loaded an iteration ahead is there twice, and the second may need more masks.
    copies = [other for other in kernel.slices[span_of(op)] if (type(other), other.memory) == (type(op), op.memory)]
    masks = max((_masks(kernel, one) for one in copies), key=lambda found: len(listed(found)))
    name = memory_name(kernel.job, op.memory)
    staging = marks.STAGING.get(op)
    if isinstance(op, PipelinedLoadOp):
        by_tma = pipeline_of(op).by_tma and not op.gathered
    else:
        by_tma = isinstance(op, StreamedLoadOp) or bool(staging and staging.by_tma)
    widths = [] if by_tma else _widths(kernel, op, op.memory)
    if widths and len(copies) < sum(type(other) is type(op) for other in kernel.slices[span_of(op)]):
        widths = _own_widths(kernel, op, widths)
    topic = "load" if op.results else "store"
    how = ["by TMA"] if by_tma else [f"{count(widths[0], 'byte')} at a time"] if widths else []
    if isinstance(op, PipelinedLoadOp):
        how[:1] = ["by TMA" if by_tma else f"by cp.async, {''.join(how)}"]
        if op.at_edges:
            how[0] = f"by TMA, or where an edge of its window cuts it {how[0]}"
        how.append(f"into shared memory {swizzle_name(shared_layout_of(op.result))}")
    if flags.ATOMIC.of(op):
        how.insert(0, {"max": "raised", "min": "lowered"}.get(getattr(op, "update", ""), "added") + " atomically")
    if staging:
        how.append("after each warp gathers whole rows in shared memory")
    if widths[1:]:
        how.append(f"or {widths[-1]} in a tile whose edge splits a vector")
    masked = "masked by the hardware" if by_tma else "masked"
    masking = f"{masked} at {listed(masks)}" if masks else "no masks"
    tile = f"{dtype_of(op.tile)}{list(op.lengths)}"
    message = f"{tile} {'from' if op.results else 'to'} {name}: {', '.join(how)}; {masking}"
    yield kernel.fact(op, topic, message, memory=name.strip("`"), widths_bytes=widths, tma=by_tma, masks=masks)
    if widths and not flags.ATOMIC.of(op) and (why := _why_narrow(kernel, op, widths[0])):
        details = {"memory": name.strip("`"), "width_bytes": widths[0]}
        yield Fact(kernel.place(op), topic, f"{name}: no 16-byte accesses: {why[0]}", "declined", why[1], details)


def run_facts(kernel: Scheduled, op: GetRunOp | SetRunOp) -> Iterator[Fact]:
    name = memory_name(kernel.job, op.memory)
    topic, widths = "load" if op.results else "store", _widths(kernel, op, op.memory)
    if widths:
        message = f"a run of {op.length} {'from' if op.results else 'to'} {name}: "
        message += f"{count(widths[0], 'byte')} at a time; no masks"
        yield kernel.fact(op, topic, message, memory=name.strip("`"), widths_bytes=widths, tma=False, masks=[])


def pipeline_facts(kernel: Scheduled, op: ConsumerWaitOp) -> Iterator[Fact]:
    spec = pipeline_of(op).spec
    loads = [other for other in kernel.ops if isinstance(other, PipelinedLoadOp) and other.pipeline is op.pipeline]
    names = listed(list(dict.fromkeys(memory_name(kernel.job, load.memory) for load in loads)))
    message = f"{count(spec.stages, 'stage')} of {spec.stage_bytes} bytes, for {names}"
    if spec.engine == "tma":
        message += ", filled by the producer and guarded by mbarriers"
    at = loads[0] if loads else op
    yield kernel.fact(at, "stages", message, engine=spec.engine, depth=spec.stages, stage_bytes=spec.stage_bytes)
    if spec.in_loop and spec.stages == 1 and not kernel.job.kernel.pipeline_depth:
        is_static = kernel.job.schedule.shared_limit_bytes == STATIC_SHARED_BYTES
        cure = "use smaller tiles, or add `@dynshared`" if is_static else "use smaller tiles"
        yield kernel.declined(at, "stages", "no copy runs ahead: only one stage fits", cure)
    if spec.engine != "tma":
        message = "a barrier in each iteration, because one stage must be full and the last free"
        yield kernel.fact(at, "barrier", message)


def _masks(kernel: Scheduled, op: ops.SliceOp) -> list[str]:
    kind, found = memory_of(op.memory), []
    for axis, size in enumerate(kind.shape):
        low, high = (False, False) if axis in picked_axes(op.memory) else open_edges(kernel.bounds, op, axis)
        if low and op.lengths[axis] > 1 and not may_straddle_zero(kernel.bounds, op, axis):
            low, high = False, True
        name = size if isinstance(size, str) else f"axis {axis}"
        if op.lengths[axis] > 1 and is_whole(kernel.bounds, op, axis):
            name += " (whole tiles)"
        if low:
            found.append(f"both ends of {name}" if high else f"the start of {name}")
        elif high:
            found.append(name)
    view = op.memory.owner
    while isinstance(view, ops.ViewOp):
        if isinstance(view, ops.WindowOp):
            found.append("its window")
        elif isinstance(view, ops.PickOp):
            found.append("each id" if step_of(view) == 1 else f"each step along axis {view.axis.value.data}")
        view = view.memory.owner
    return found


def _widths(kernel: Scheduled, op: Operation, memory: SSAValue) -> list[int]:
    """The sizes of the op's accesses in bytes, the widest first."""
    space = memory_of(memory).space
    prefixes = ["cp.async.c"] if isinstance(op, PipelinedLoadOp) else [f"ld.{space}"]
    if not op.results:
        prefixes = [f"{name}.{space}" for name in ("st", "st.relaxed.gpu", "red", "atom")]
    return sorted({size for code in kernel.emitted(op, *prefixes) if (size := access_bytes(code))}, reverse=True)


def _own_widths(kernel: Scheduled, op: ops.SliceOp, widths: list[int]) -> list[int]:
    """The widths of this slice alone, where several share a place, as they do in a function of the library."""
    width, element_bytes = width_of(kernel.job, kernel.bounds, op), dtype_of(op.tile).bytes
    if width.rows > 1:
        return widths
    most = width.aligned if isinstance(op, PipelinedLoadOp) else width.lines
    if width.axis and in_registers(op.tile) and not marks.STAGING.get(op):
        most = min(most, layout_of(op.tile).run(width.axis))
    least = most if isinstance(op, PipelinedLoadOp) else min(most, width.start, width.edges)
    return [size for size in widths if size in (most * element_bytes, least * element_bytes)]


def _why_narrow(kernel: Scheduled, op: ops.SliceOp, width_bytes: int) -> tuple[str, str] | None:
    """The reason and the cure, if the memory is what keeps a thread from taking more at once."""
    facts, kind, width = class_of(kernel.job, op.memory), memory_of(op.memory), width_of(kernel.job, kernel.bounds, op)
    element_bytes, unit = kind.dtype.bytes, facts.unit_axis
    whole, possible = VECTOR_BYTES // element_bytes, width.aligned if isinstance(op, PipelinedLoadOp) else width.lines
    is_small = in_registers(op.tile) and layout_of(op.tile).registers * element_bytes <= width_bytes
    if is_small or width_bytes >= VECTOR_BYTES or possible >= whole or width_bytes < possible * element_bytes:
        return None
    if kind.shape[-1 if unit is None else unit] == 1:  # a column, whose rows nothing says are adjacent
        return None
    if unit is None:
        return "no axis is known to be contiguous", "pass a tensor with a stride of 1, and leave out `--any-layout`"
    if unit in picked_axes(op.memory):
        if not is_picked_by_author(op.memory):  # these are ids, read once for each of the rows that a reshape joins
            return None
        if (step := step_of(picks_of(op.memory)[1][unit])) != 1:
            cure = "access the positions between as well, in the same block, or step along another axis"
            return f"axis {unit}, the contiguous one, has a step of {step}", cure
        cure = "where the ids are consecutive, use a plain slice"
        cure += ", or pick along another axis" if len(kind.shape) > 1 else ""
        cure += ", or `take` from a whole slice" if op.results else ", or scatter into a tile and store that whole"
        return f"axis {unit}, the contiguous one, is picked", cure
    if width.axis is None:
        return f"the slice has length 1 on axis {unit}, the contiguous one", f"slice along axis {unit} too"
    if op.lengths[unit] % whole and op.lengths[unit] == kind.shape[unit]:  # no other slice would do better
        return f"its rows have {op.lengths[unit]} elements", f"pad them to a multiple of {whole}, and the slice too"
    if op.lengths[unit] % whole:
        return f"the slice's length is {op.lengths[unit]}", f"make it a multiple of {whole}"
    if kernel.bounds.divisor(op.offsets[unit]) % whole:
        reason = f"the slice is not known to start at a multiple of {whole} elements"
        return reason, f"start it at a multiple of {whole} on axis {unit}"
    extent, aligned = kind.shape[unit], count(min(facts.address_multiple, facts.stride_multiple), "byte")
    if not kernel.job.options.ahead_of_time:
        cure = f"pass a tensor that starts at a multiple of 16 bytes, and pad its rows to a multiple of {whole}"
    elif isinstance(extent, str):
        cure = f"add `@aligned({extent} = {whole})`"
    else:
        cure = f"pad its rows to a multiple of {whole}"
    return f"its rows are aligned to {aligned}", cure

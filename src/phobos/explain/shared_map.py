"""What lies where in a kernel's shared memory, from the allocator's own list of buffers."""

from __future__ import annotations

from phobos.analysis.buffers import LiveBuffer, buffers_of
from phobos.analysis.job import Job
from phobos.explain.facts import count, listed, memory_name, tile_name
from phobos.explain.tiles import reader_name
from phobos.frozen import frozen
from phobos.ir.gpu.ops import ConvertLayoutOp, JoinOp, LocalAllocOp
from phobos.ir.gpu.pipelines import PipelinedLoadOp, StreamedLoadOp, pipeline_of
from phobos.ir.kernel import span_of
from phobos.ir.tile import ops
from phobos.ir.tile.folds import CombiningOp
from phobos.ir.tile.quantized import ScaledDotOp
from phobos.ir.tile.sorting import SortOp
from phobos.ir.types import memory_of


@frozen
class Region:
    """Regions that are never needed at the same time may overlap."""

    offset_bytes: int
    size_bytes: int
    what: str
    line: int


def _purpose(job: Job, buffer: LiveBuffer) -> str:
    op = buffer.op
    if buffer.pipeline:
        loads = [load for load in job.kernel.func.walk() if isinstance(load, PipelinedLoadOp | StreamedLoadOp)]
        loads = [load for load in loads if pipeline_of(load) is buffer.pipeline]
        tiles = dict.fromkeys(memory_name(job, load.memory) for load in loads)
        return f"{count(buffer.pipeline.spec.stages, 'stage')} of {listed(list(tiles))}"
    if isinstance(op, ops.StoreOp):
        return f"rows on their way to {memory_name(job, op.memory)}"
    if isinstance(op, ops.AllocOp):
        return f"the tile {memory_of(op.result).dtype}{list(memory_of(op.result).shape)}"
    if isinstance(op, LocalAllocOp):
        return f"{tile_name(op.result)}, an operand of {reader_name(op)}"
    if isinstance(op, SortOp):
        return "the keys of a sort"
    if isinstance(op, ScaledDotOp):
        return "the operands of a quantized dot"
    if isinstance(op, ConvertLayoutOp | ops.ReshapeOp):
        return f"{tile_name(op.source)}, while it changes its layout"
    if isinstance(op, ops.ReduceOp | CombiningOp | JoinOp):
        return "partial results of warps"
    return "a value on its way to other threads"


def shared_map(job: Job) -> list[Region]:
    regions = []
    for buffer in buffers_of(job):
        line = (span_of(buffer.op) or job.kernel.span).line
        regions.append(Region(buffer.offset_bytes, buffer.bytes, _purpose(job, buffer), line))
        if buffer.pipeline and buffer.pipeline.by_tma:
            spec = buffer.pipeline.spec
            regions.append(Region(spec.barriers_offset_bytes, 16 * spec.stages, "the mbarriers of a pipeline", line))
    if job.accumulators:
        start, what = job.accumulators[0].spec.barriers_offset_bytes, "the mbarriers and the address of tensor memory"
        regions.append(Region(start, job.shared_bytes - start, what, job.kernel.span.line))
    return sorted(dict.fromkeys(regions), key=lambda region: (region.offset_bytes, region.line))

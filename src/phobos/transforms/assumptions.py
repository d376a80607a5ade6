"""What PTX compiled ahead of time takes for granted, and what that costs."""

from __future__ import annotations

import math
from dataclasses import replace

from phobos.analysis.access import run_width, runs_in, width_of
from phobos.analysis.bounds import Bounds
from phobos.analysis.job import Job
from phobos.ir.editing import find
from phobos.ir.tile import ops
from phobos.ir.tile.quantized import LinesOp
from phobos.ir.types import dtype_of
from phobos.ir.walking import root_of
from phobos.options import TensorClass
from phobos.target import KB, STATIC_SHARED_BYTES


def trim_assumptions(job: Job) -> None:
    """Drops those that no access would use, or that a constant extent rules out. The entry traps on the rest."""
    if not job.options.ahead_of_time:
        return
    bounds = Bounds(job.kernel, job.options)
    wide = {root_of(op.memory) for op in find(job.kernel.func, ops.SliceOp) if width_of(job, bounds, op).lines > 1}
    wide |= {root_of(op.memory) for op in runs_in(job) if run_width(job, bounds, op) > 1}
    wide |= {root_of(op.memory) for op in find(job.kernel.func, LinesOp) if dtype_of(op.memory).bytes == 1}
    tensors = dict(job.options.tensors)
    for parameter, tensor in zip(job.kernel.parameters, job.kernel.body.args, strict=True):
        facts, element_bytes = tensors.get(parameter.name), parameter.dtype.bytes
        if not facts or facts.unit_axis is None or not parameter.shape:
            continue
        if tensor not in wide:
            tensors[parameter.name] = TensorClass(facts.unit_axis, element_bytes, element_bytes)
        elif isinstance(extent := parameter.shape[facts.unit_axis], int):
            row_bytes = math.gcd(extent * element_bytes, 16)
            tensors[parameter.name] = replace(
                facts,
                stride_multiple=row_bytes,
                extent_multiple=row_bytes // element_bytes,
                mappable=facts.mappable and row_bytes == 16,
            )
        elif len(parameter.shape) > 1:  # rows are dense, so a promise about their length holds for their stride too
            row_bytes = math.gcd(job.kernel.aligned.get(extent, 1) * element_bytes, 16)
            tensors[parameter.name] = replace(facts, stride_multiple=max(facts.stride_multiple, row_bytes))
    job.options = replace(job.options, tensors=tensors)


def note_costs(job: Job) -> None:
    kernel = job.kernel
    if not job.options.ahead_of_time:
        return
    if job.is_dynamic and not kernel.dynamic_shared:
        message = f"`{kernel.name}` does not fit in 48 KB, so its shared memory is dynamic"
        job.remark(None, "memory", message, "note", f"launch it with {job.shared_bytes} bytes, as the contract says")
    is_shallow = any(ring.in_loop and ring.depth < 3 for ring in job.rings) and not kernel.pipeline_depth
    if job.shared_limit_bytes == STATIC_SHARED_BYTES and (job.lean or is_shallow):
        cure = f"`@dynshared` lets it use the {job.target.shared_bytes // KB} KB of {job.target.name}"
        job.remark(None, "memory", f"48 KB of shared memory leaves `{kernel.name}` little to prefetch", "note", cure)
    for parameter in kernel.parameters:
        facts = job.options.tensors.get(parameter.name)
        if facts and parameter.shape and facts.stride_multiple < facts.address_multiple == 16:
            extent, whole = parameter.shape[-1], 16 // parameter.dtype.bytes
            if isinstance(extent, str):
                message = f"`{parameter.name}` moves {facts.stride_multiple} bytes at a time, and not 16"
                cure = f"`@aligned({extent} = {whole})` promises rows that are whole multiples of 16 bytes"
                job.remark(None, "access", message, "note", cure)

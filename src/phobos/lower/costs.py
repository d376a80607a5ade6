"""Tells what compiling ahead of time has cost a kernel, and how to get it back."""

from __future__ import annotations

from phobos.analysis.job import Job
from phobos.target import KB, STATIC_SHARED_BYTES


def note_costs(job: Job) -> None:
    kernel = job.kernel
    if not job.options.ahead_of_time:
        return
    if job.is_dynamic and not kernel.dynamic_shared:
        message = f"`{kernel.name}` does not fit in 48 KB, so its shared memory is dynamic"
        job.remark(None, "memory", message, "note", f"launch it with {job.shared_bytes} bytes, as the contract says")
    is_shallow = any(one.spec.in_loop and one.spec.stages < 3 for one in job.pipelines) and not kernel.pipeline_depth
    if job.schedule.shared_limit_bytes == STATIC_SHARED_BYTES and (job.schedule.least_stages == 1 or is_shallow):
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

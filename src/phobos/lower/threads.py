"""Prepares the ops of `ir.tile.threads` for code generation."""

from __future__ import annotations

import math

from phobos.analysis.access import run_width, runs_in
from phobos.analysis.bounds import Bounds
from phobos.analysis.job import Job
from phobos.ir import editing
from phobos.ir.gpu import marks
from phobos.ir.gpu.attributes import Buffer
from phobos.ir.tile import flags, threads
from phobos.ir.types import dtype_of
from phobos.target import VECTOR_BYTES


def plan_threads(job: Job) -> None:
    """Ensures: a run has its `width`, and a CTA-wide atomic has a buffer to hand its result to all threads."""
    bounds = Bounds(job.kernel, job.options)
    for op in runs_in(job):
        width = run_width(job, bounds, op)
        marks.RUN_WIDTH.set(op, width)
        element_bytes = dtype_of(op.memory).bytes
        if width < math.gcd(op.length, VECTOR_BYTES // element_bytes):
            message = f"this run moves {width * element_bytes} bytes at a time: it is not provably aligned to more"
            cure = "start it at a multiple of its length, in contiguous rows whose length `@aligned` promises"
            job.remark(op, "access", message, "declined", cure)
    for atomic in editing.find(job.kernel.func, threads.AtomicOp):
        if atomic.old and not flags.PER_THREAD.of(atomic):
            marks.BUFFER.set(atomic, Buffer(dtype_of(atomic.memory).bytes))

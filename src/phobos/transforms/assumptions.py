"""What PTX compiled ahead of time takes for granted."""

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

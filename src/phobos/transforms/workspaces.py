"""Makes each workspace, a tensor that a persistent kernel declares, a parameter after the author's own."""

from __future__ import annotations

import math
from dataclasses import replace

from phobos.analysis.job import Job
from phobos.ir import editing
from phobos.ir.kernel import Parameter
from phobos.ir.tile import threads
from phobos.ir.types import memory_of
from phobos.options import TensorClass
from phobos.target import VECTOR_BYTES


def pass_workspaces(job: Job) -> None:
    kernel, tensors = job.kernel, dict(job.options.tensors)
    declared = {op.tensor.data: op for op in editing.find(kernel.func, threads.ScratchOp)}
    for workspace in kernel.scratch:
        op = declared[workspace["name"]]
        kind, last = memory_of(op.result), memory_of(op.result).shape[-1]
        row_bytes = math.gcd((last if isinstance(last, int) else 1) * kind.dtype.bytes, VECTOR_BYTES)
        tensors[workspace["name"]] = TensorClass(len(kind.shape) - 1, VECTOR_BYTES, row_bytes)
        kernel.parameters += (Parameter(workspace["name"], kind.dtype, kind.shape),)
        editing.replace(op, kernel.body.insert_arg(op.result.type, len(kernel.body.args)))
        job.workspaces.append(workspace)
    if kernel.scratch:
        kernel.func.update_function_type()
        job.options = replace(job.options, tensors=tensors)

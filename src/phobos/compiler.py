"""The phases that turn checked kernels into PTX and launch contracts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from phobos.analysis.effects import describe_parameters
from phobos.analysis.grid import infer_grid
from phobos.analysis.job import Job
from phobos.analysis.pressure import note_pressure
from phobos.codegen import Module, emit_entry, to_ptx
from phobos.contract import Contract, Formula
from phobos.diagnostics import CompileError, DoesNotFit, Remark
from phobos.ir.dialect import mlir_text
from phobos.ir.kernel import Kernel
from phobos.lower.allocation import allocate, leave_tight_budget
from phobos.lower.barriers import place_barriers
from phobos.lower.gather_indices import lay_out_gather_indices
from phobos.lower.layouts import assign_layouts
from phobos.lower.mma import select_mma
from phobos.lower.overlap import overlap
from phobos.lower.pipeline import pipeline
from phobos.lower.prefetch import prefetch
from phobos.lower.quantized import plan_quantized
from phobos.lower.scratch import plan_scratch
from phobos.lower.streams import stream_epilogue_loads, stream_loads
from phobos.lower.sums import defer_sums, free_sums
from phobos.lower.threads import plan_threads
from phobos.lower.tile_scheduler import choose_tile_order
from phobos.options import Options
from phobos.target import STATIC_SHARED_BYTES, Target
from phobos.transforms.assumptions import note_costs, trim_assumptions
from phobos.transforms.canonicalize import canonicalize
from phobos.transforms.contraction import contract_multiplies
from phobos.transforms.division import approximate_divisions
from phobos.transforms.factors import take_out_factors
from phobos.transforms.joins import join_rows
from phobos.transforms.legalize_dots import legalize_dots
from phobos.transforms.loops import normalize_loops
from phobos.transforms.narrow_operands import narrow_operands
from phobos.transforms.prepass_compute import compute_in_prepass
from phobos.transforms.prepass_decode import decode_in_prepass
from phobos.transforms.prepass_pack import pack_in_prepass
from phobos.transforms.promotion import promote_buffers
from phobos.transforms.redundancies import remove_redundancies
from phobos.transforms.scaled_loops import join_scaled_loops
from phobos.transforms.scores import fold_scales
from phobos.transforms.strip_mining import strip_mine
from phobos.transforms.swap import swap_operands
from phobos.transforms.trip_counts import find_trip_counts
from phobos.transforms.unrolling import unroll_short_loops
from phobos.transforms.versions import version_on_alignment
from phobos.transforms.workspaces import pass_workspaces

Show = Callable[[str, str], None]
Pass = Callable[[Job], None]

TRANSFORMS: tuple[Pass, ...] = (
    pass_workspaces,
    canonicalize,
    unroll_short_loops,
    promote_buffers,
    remove_redundancies,
    narrow_operands,
    join_rows,
    find_trip_counts,
    normalize_loops,
    join_scaled_loops,
    trim_assumptions,
    contract_multiplies,
    approximate_divisions,
    strip_mine,
    pack_in_prepass,
    legalize_dots,
    decode_in_prepass,
    compute_in_prepass,
    swap_operands,
    take_out_factors,
    version_on_alignment,
    fold_scales,
    canonicalize,
)
LOWERING: tuple[Pass, ...] = (
    plan_quantized,
    select_mma,
    pipeline,
    leave_tight_budget,
    stream_loads,
    prefetch,
    choose_tile_order,
    free_sums,
    assign_layouts,
    lay_out_gather_indices,
    stream_epilogue_loads,
    defer_sums,
    plan_scratch,
    plan_threads,
    overlap,
    allocate,
    place_barriers,
    note_pressure,
    note_costs,
)


@dataclass(frozen=True)
class Output:
    ptx: str
    contracts: list[Contract]  # one for each kernel
    remarks: list[Remark]
    jobs: list[Job]  # as scheduled: each kernel, and after it the kernels that prepare for it


def compile_kernels(jobs: Sequence[tuple[Kernel, Options]], target: Target, show: Show | None = None) -> Output:
    """One PTX module for the kernels, which are left unchanged. `show(phase, text)` sees the IR after each phase."""
    module, remarks, scheduled = Module(jobs[0][0].span), list[Remark](), list[Job]()

    def build(kernel: Kernel, options: Options, grid: list[Formula] | None) -> Contract:
        job = schedule(kernel, options, target, show)
        scheduled.append(job)
        contract = emit_entry(module, job, describe_parameters(kernel), grid)
        contract["prepare"] = [build(step.kernel, step.options, step.grid) for step in job.prepare]
        remarks.extend(job.kernel.remarks)
        return contract

    contracts = [build(kernel, options, infer_grid(kernel)) for kernel, options in jobs]
    return Output(to_ptx(module, target, show), contracts, remarks, scheduled)


def schedule(kernel: Kernel, options: Options, target: Target, show: Show | None = None) -> Job:
    """Runs the passes on a copy, in the first budget of shared memory that it fits."""
    stays_static = options.ahead_of_time and not kernel.dynamic_shared
    limits = [STATIC_SHARED_BYTES, target.shared_bytes] if stays_static else [target.shared_bytes]
    if show:
        show("check", mlir_text([kernel], target.name))
    rewritten = _run(TRANSFORMS, Job(kernel.copy(), options, target, target.shared_bytes), show)
    for limit in limits:
        for lean in (False, True):
            try:
                return _run(LOWERING, rewritten.with_budget(limit, lean), show)
            except DoesNotFit as error:
                refusal = error
    raise refusal


def _run(passes: Sequence[Pass], job: Job, show: Show | None) -> Job:
    for run_pass in passes:
        try:
            run_pass(job)
        except RecursionError:
            message = f"`{job.kernel.name}` has a chain of operations that is too long to follow"
            raise CompileError(job.kernel.span, message, "write the repeated steps as a loop") from None
        if show:
            show(run_pass.__name__.replace("_", "-"), mlir_text([job.kernel], job.target.name))
    return job

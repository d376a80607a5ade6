"""The phases that turn checked kernels into PTX and launch contracts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from phobos.codegen import Module, emit_entry, to_ptx
from phobos.contract import Contract, Formula
from phobos.diagnostics import CompileError, DoesNotFit, Remark
from phobos.ir.dialect import mlir_text
from phobos.ir.kernel import Kernel
from phobos.options import Options
from phobos.passes.assumptions import note_costs, trim_assumptions
from phobos.passes.effects import describe_parameters
from phobos.passes.grid import infer_grid
from phobos.passes.job import Job
from phobos.passes.rewrites.contraction import contract_multiplies
from phobos.passes.rewrites.counting import count_turns
from phobos.passes.rewrites.decode_once import decode_once
from phobos.passes.rewrites.factors import take_out_factors
from phobos.passes.rewrites.habits import drop_habits
from phobos.passes.rewrites.joins import join_rows
from phobos.passes.rewrites.legalize import legalize_products
from phobos.passes.rewrites.loops import normalize_loops
from phobos.passes.rewrites.narrow_operands import narrow_operands
from phobos.passes.rewrites.precompute import precompute_operands
from phobos.passes.rewrites.promotion import promote_buffers
from phobos.passes.rewrites.quotients import roughen_quotients
from phobos.passes.rewrites.restage import restage
from phobos.passes.rewrites.scaled_loops import join_scaled_loops
from phobos.passes.rewrites.scores import shorten_scores
from phobos.passes.rewrites.simplify import simplify
from phobos.passes.rewrites.swap import swap_operands
from phobos.passes.rewrites.sweep import sweep
from phobos.passes.rewrites.unrolling import unroll_short_loops
from phobos.passes.rewrites.versions import version_on_alignment
from phobos.passes.scheduling.barriers import place_barriers
from phobos.passes.scheduling.layouts import assign_layouts
from phobos.passes.scheduling.memory import allocate, leave_tight_budget
from phobos.passes.scheduling.order import order_blocks
from phobos.passes.scheduling.overlap import overlap
from phobos.passes.scheduling.picks import lay_out_picks
from phobos.passes.scheduling.pipeline import pipeline
from phobos.passes.scheduling.prefetch import prefetch
from phobos.passes.scheduling.pressure import note_pressure
from phobos.passes.scheduling.products import plan_products
from phobos.passes.scheduling.quantized import plan_quantized
from phobos.passes.scheduling.receive import receive_streams, receive_tails
from phobos.passes.scheduling.scratch import plan_scratch
from phobos.passes.scheduling.sums import defer_sums, free_sums
from phobos.passes.threads import pass_scratch, plan_threads
from phobos.target import STATIC_SHARED_BYTES, Target

Show = Callable[[str, str], None]
Pass = Callable[[Job], None]

REWRITES: tuple[Pass, ...] = (
    pass_scratch,
    simplify,
    unroll_short_loops,
    promote_buffers,
    drop_habits,
    narrow_operands,
    join_rows,
    count_turns,
    normalize_loops,
    join_scaled_loops,
    trim_assumptions,
    contract_multiplies,
    roughen_quotients,
    sweep,
    restage,
    legalize_products,
    decode_once,
    precompute_operands,
    swap_operands,
    take_out_factors,
    version_on_alignment,
    shorten_scores,
    simplify,
)
SCHEDULING: tuple[Pass, ...] = (
    plan_quantized,
    plan_products,
    pipeline,
    leave_tight_budget,
    receive_streams,
    prefetch,
    order_blocks,
    free_sums,
    assign_layouts,
    lay_out_picks,
    receive_tails,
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
    rewritten = _run(REWRITES, Job(kernel.copy(), options, target, target.shared_bytes), show)
    for limit in limits:
        for lean in (False, True):
            try:
                return _run(SCHEDULING, rewritten.with_budget(limit, lean), show)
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

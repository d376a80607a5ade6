"""The phases that turn checked kernels into PTX and launch contracts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp

from phobos.analysis.grid import infer_grid
from phobos.analysis.job import Job
from phobos.analysis.pressure import note_pressure
from phobos.analysis.resources import pipelines_may_fit
from phobos.codegen import translate
from phobos.codegen.emitter import Untranslatable
from phobos.codegen.translation import Translation
from phobos.contract import Contract, Formula
from phobos.diagnostics import CompileError, Remark, Source
from phobos.frozen import frozen
from phobos.ir.gpu.modules import gpu_module
from phobos.ir.gpu.verify import verify_module
from phobos.ir.kernel import Kernel
from phobos.ir.text import parse_module, tile_text
from phobos.lower.allocation import allocate, fits_shared_memory
from phobos.lower.barriers import place_barriers
from phobos.lower.chosen import taken_schedule
from phobos.lower.costs import note_costs
from phobos.lower.dependent_launch import early_tensors, place_dependency_waits
from phobos.lower.dequant import plan_dequants
from phobos.lower.early_loads import load_early
from phobos.lower.eviction import hint_eviction
from phobos.lower.finish import gpu_function
from phobos.lower.gather_indices import lay_out_gather_indices
from phobos.lower.grid_barriers import split_grid_barriers
from phobos.lower.joined_elements import join_elements
from phobos.lower.later_ctas import expand_prefetches, prefetch_for_later_ctas
from phobos.lower.later_threads import expand_thread_prefetches, prefetch_for_later_threads
from phobos.lower.layouts import assign_layouts
from phobos.lower.legalize import legalize
from phobos.lower.merged_reductions import merge_reductions
from phobos.lower.mma import select_mma
from phobos.lower.narrow_scalars import narrow_scalars
from phobos.lower.pipeliner.ahead import expand_async_copies, prefetch
from phobos.lower.pipeliner.batches import batch_loads
from phobos.lower.pipeliner.behind import overlap
from phobos.lower.pipeliner.crossing import stream_through_barriers
from phobos.lower.pipeliner.operands import pipeline
from phobos.lower.pipeliner.streams import stream_epilogue_loads, stream_loads
from phobos.lower.promoted import split_promoted
from phobos.lower.proofs import record_proofs
from phobos.lower.quantized import plan_quantized
from phobos.lower.rematerialization import rematerialize
from phobos.lower.scratch import plan_scratch
from phobos.lower.splices import splice_shifted_loads
from phobos.lower.stream_k import cut_loop, hand_over
from phobos.lower.sums import defer_sums, free_sums
from phobos.lower.takes import stage_takes
from phobos.lower.tensor_memory.columns import plan_tensor_memory
from phobos.lower.tensor_memory.issuer import place_issuer, plan_issuer
from phobos.lower.tensor_memory.protocol import expand_tensor_memory
from phobos.lower.threads import plan_threads
from phobos.lower.tile_scheduler import choose_tile_order
from phobos.lower.warp_specialization import specialize_warps
from phobos.options import Options
from phobos.schedule.heuristics import propose
from phobos.target import Target
from phobos.transforms.assumptions import trim_assumptions
from phobos.transforms.batches import split_batches
from phobos.transforms.canonicalize import canonicalize
from phobos.transforms.cleanup import remove_dead
from phobos.transforms.coarsening import coarsen
from phobos.transforms.concats import expand_concats
from phobos.transforms.contraction import contract_multiplies
from phobos.transforms.division import approximate_divisions
from phobos.transforms.factors import take_out_factors
from phobos.transforms.flattening import flatten_nests
from phobos.transforms.halos import merge_overlapping_loads
from phobos.transforms.held_rows import hold_rows
from phobos.transforms.hoist_to_prepass import hoist_to_prepass
from phobos.transforms.joins import join_rows
from phobos.transforms.legalize_dots import legalize_dots
from phobos.transforms.loops import normalize_loops
from phobos.transforms.narrow_operands import narrow_operands
from phobos.transforms.narrow_shuffles import narrow_shuffles
from phobos.transforms.offsets import slice_by_offsets
from phobos.transforms.permutations import resolve_permutations
from phobos.transforms.promotion import promote_buffers
from phobos.transforms.redundancies import remove_redundancies
from phobos.transforms.rolling import roll_loads
from phobos.transforms.roots import shorten_roots
from phobos.transforms.scaled_dots import fit_scaled_dots
from phobos.transforms.scaled_loops import join_scaled_loops
from phobos.transforms.scores import fold_scales
from phobos.transforms.selections import shorten_sorts
from phobos.transforms.shared_halos import share_halos
from phobos.transforms.shared_operands import share_operands
from phobos.transforms.split_reduction import split_reduction
from phobos.transforms.spreading import spread_over_cluster
from phobos.transforms.steps import widen_steps
from phobos.transforms.strided_loops import unroll_strided_loops
from phobos.transforms.strip_mining import strip_mine
from phobos.transforms.swap import swap_operands
from phobos.transforms.thread_count import set_thread_count
from phobos.transforms.trip_counts import find_trip_counts
from phobos.transforms.unrolling import unroll_scalar_loads, unroll_short_loops
from phobos.transforms.versions import version_on_alignment
from phobos.transforms.workspaces import pass_workspaces

Show = Callable[[str, str], None]
Watch = Callable[[str, Job], None]
Pass = Callable[[Job], None]

TRANSFORMS: tuple[Pass, ...] = (
    set_thread_count,
    pass_workspaces,
    canonicalize,
    split_batches,
    unroll_short_loops,
    expand_concats,
    shorten_sorts,
    slice_by_offsets,
    widen_steps,
    promote_buffers,
    resolve_permutations,
    remove_redundancies,
    narrow_operands,
    join_rows,
    find_trip_counts,
    normalize_loops,
    share_operands,
    join_scaled_loops,
    trim_assumptions,
    contract_multiplies,
    approximate_divisions,
    spread_over_cluster,
    strip_mine,
    hoist_to_prepass,
    split_reduction,
    hold_rows,
    legalize_dots,
    flatten_nests,
    swap_operands,
    take_out_factors,
    fit_scaled_dots,
    version_on_alignment,
    fold_scales,
    narrow_shuffles,
    canonicalize,
    roll_loads,
    merge_overlapping_loads,
    share_halos,
    shorten_roots,
    unroll_scalar_loads,
    unroll_strided_loops,
    coarsen,
)
# The lowering has three parts. After each of the first two, a schedule that does not fit gives way to the next.
PIPELINING: tuple[Pass, ...] = (
    plan_quantized,
    select_mma,
    plan_dequants,
    split_promoted,
    batch_loads,
    pipeline,
    plan_issuer,
)
PLANNING: tuple[Pass, ...] = (
    stream_loads,
    stream_through_barriers,
    cut_loop,
    hint_eviction,
    prefetch,
    choose_tile_order,
    free_sums,
    assign_layouts,
    lay_out_gather_indices,
    splice_shifted_loads,
    stream_epilogue_loads,
    defer_sums,
    merge_reductions,
    rematerialize,
    load_early,
    prefetch_for_later_ctas,
    prefetch_for_later_threads,
    stage_takes,
    plan_scratch,
    join_elements,
    plan_threads,
    hand_over,
    overlap,
    plan_tensor_memory,
)
ALLOCATION: tuple[Pass, ...] = (
    allocate,
    place_barriers,
    note_pressure,
    note_costs,
)
# These write out what has been planned, as ops of the gpu IR.
EXPANSION: tuple[Pass, ...] = (
    expand_prefetches,
    expand_thread_prefetches,
    record_proofs,
    expand_async_copies,
    narrow_scalars,
    expand_tensor_memory,
    legalize,
    specialize_warps,
    place_issuer,
    place_dependency_waits,
    split_grid_barriers,
    remove_dead,
)
# These change how results are rounded, so a `@precise` kernel goes without them.
INEXACT: frozenset[Pass] = frozenset(
    {
        join_scaled_loops,
        contract_multiplies,
        approximate_divisions,
        flatten_nests,
        take_out_factors,
        fold_scales,
        free_sums,
        defer_sums,
    }
)


@frozen
class Output:
    ptx: str
    contracts: list[Contract]  # one for each kernel
    remarks: list[Remark]
    jobs: list[Job]  # as scheduled: each kernel, and after it the kernels that prepare for it


def compile_kernels(jobs: Sequence[tuple[Kernel, Options]], target: Target, show: Show | None = None) -> Output:
    """One PTX module for the kernels, which are left unchanged. `show(phase, text)` sees the IR after each phase."""
    watch = (lambda phase, job: show(phase, tile_text([job.kernel], target.name))) if show else None
    module, scheduled = lower_kernels(jobs, target, watch)
    translation = translate(module, show)
    for job in scheduled:
        if job.kernel.name in translation.remarks:
            job.kernel.remarks.append(translation.remarks[job.kernel.name])
    remarks = [remark for job in scheduled for remark in job.kernel.remarks]
    return Output(translation.ptx, translation.contracts, remarks, scheduled)


def compile_gpu_ir(source: Source, show: Show | None = None) -> Translation:
    """Compiles the text of a module at the `gpu` stage, whether Phobos printed it or someone wrote it."""
    module, places = parse_module(source)
    verify_module(module, places.get)
    try:
        return translate(module, show)
    except Untranslatable as error:
        message = f"`{error.op.name}` cannot be translated with these operands and attributes"
        raise CompileError(places[error.op], message, "compare it with what `phobos emit --stage gpu` prints") from None


def lower_kernels(
    jobs: Sequence[tuple[Kernel, Options]], target: Target, watch: Watch | None = None
) -> tuple[ModuleOp, list[Job]]:
    """The gpu IR of the kernels, and their jobs as planned. `watch(phase, job)` sees each job after each pass."""
    functions, scheduled = list[FuncOp](), list[Job]()

    def lower(kernel: Kernel, options: Options, grid: list[Formula] | None) -> None:
        job = schedule(kernel, options, target, watch)
        job.options = replace(job.options, early=early_tensors(job, kernel))
        scheduled.append(job)
        expanded = _run(EXPANSION, replace(job, kernel=job.kernel.copy()), watch)
        job.kernel.remarks = expanded.kernel.remarks
        functions.append(gpu_function(expanded, kernel, grid, taken_schedule(job).steps))
        for prepass in job.prepasses:
            lower(prepass.kernel, replace(prepass.options, early=job.options.early), prepass.grid)

    for kernel, options in jobs:
        lower(kernel, options, infer_grid(kernel))
    return gpu_module(functions, target), scheduled


def schedule(kernel: Kernel, options: Options, target: Target, watch: Watch | None = None) -> Job:
    """Runs the passes on a copy, under the first of the proposed schedules that fits in shared memory.

    The transforms run once for all proposals. The last proposal is not tested here, so `allocate` reports what is too
    large for it.
    """
    target = target.ahead_of_time if options.ahead_of_time else target
    *preferred, last = propose(kernel, options, target)
    transformed = Job(kernel.copy(), options, target, preferred[0])
    if watch:
        watch("check", transformed)
    _run(TRANSFORMS, transformed, watch)
    for proposal in preferred:
        job = _run(PIPELINING, transformed.with_schedule(proposal), watch)
        if pipelines_may_fit(job) and fits_shared_memory(_run(PLANNING, job, watch)):
            return _run(ALLOCATION, job, watch)
    return _run((*PIPELINING, *PLANNING, *ALLOCATION), transformed.with_schedule(last), watch)


def _run(passes: Sequence[Pass], job: Job, watch: Watch | None) -> Job:
    for run_pass in passes:
        if job.kernel.precise and run_pass in INEXACT:
            continue
        try:
            run_pass(job)
        except RecursionError:
            message = f"`{job.kernel.name}` has a chain of operations that is too long to follow"
            raise CompileError(job.kernel.span, message, "write the repeated steps as a loop") from None
        if watch:
            watch(run_pass.__name__.replace("_", "-"), job)
    return job

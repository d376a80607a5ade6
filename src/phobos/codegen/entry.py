"""One kernel's entry: its parameters, the roles of its warps, and its launch contract."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, replace

from phobos.analysis.bounds import Bounds
from phobos.analysis.job import Job
from phobos.codegen import ptx, tma
from phobos.codegen.abi import Signature
from phobos.codegen.assembly import run
from phobos.codegen.emitter import Emitter
from phobos.codegen.llvm import Function, Value
from phobos.codegen.module import MOST_INTEGER_STEPS, Module, quoted
from phobos.codegen.pipelines import drain_rings, start_cursors
from phobos.codegen.tile_scheduler import LOGICAL_GRID, launch_grid, run_blocks
from phobos.codegen.wgmma import taking_turns
from phobos.contract import VERSION, Argument, Contract, Formula, Parameter
from phobos.ir.editing import find
from phobos.ir.scheduled import decided
from phobos.ir.tile import ops


def emit_entry(module: Module, job: Job, parameters: list[Parameter], grid: list[Formula] | None) -> Contract:
    """`parameters` and `grid` are those of the kernel as its author wrote it."""
    kernel, order = job.kernel, job.order
    f = module.start(kernel.name, kernel.span)
    thread = f.special("tid.x")
    warp = thread // 32
    if job.producer_threads or any(decided(dot, "tiling").unit == "wgmma" for dot in find(kernel.func, ops.DotOp)):
        warp = ptx.shuffle(warp, "idx", 0)  # so that ptxas knows it to be uniform, and keeps it in a uniform register
    e = Emitter(job, f, Bounds(kernel, job.options), _shared_memory(module, f, job), thread, warp)
    signature = Signature(e)
    signature.bind_parameters()
    if order.is_linear:
        blocks = [signature.add("i32", "i32", formula) for formula in LOGICAL_GRID]
    else:
        blocks = [f.special(f"nctaid.{axis}") for axis in "xyz"]
    if order.paired:
        e.pairing = (blocks[order.axes[0]] % 2).equals(0)
    start_cursors(e)
    if job.producer_threads:
        _run_roles(e, blocks)
    else:
        run_blocks(e, blocks)

    attributes = {"nvvm.maxntid": str(kernel.threads + job.producer_threads)}
    if kernel.min_blocks or find(kernel.func, ops.DotOp):
        attributes["nvvm.minctasm"] = str(kernel.min_blocks or 1)
    if kernel.max_registers:
        attributes["nvvm.maxnreg"] = str(kernel.max_registers)
    if order.paired:
        attributes["nvvm.cluster_dim"] = "2,1,1"
    module.finish(f, kernel.name, kernel.span, signature.parameters(), attributes)
    if (steps := module.integer_steps[kernel.name]) > MOST_INTEGER_STEPS:
        message = f"`{kernel.name}` has {steps:,} steps of integer arithmetic, and past {MOST_INTEGER_STEPS:,} LLVM"
        message += " leaves out its strength reduction, which would be slow to compile"
        job.remark(None, "length", message, "note", "write repeated steps as a loop, or unroll less")
    return _contract(job, parameters, signature.arguments + e.tensor_maps, grid)


def _shared_memory(module: Module, f: Function, job: Job) -> Value:
    if not job.shared_bytes:
        return f.of(0)
    if job.is_dynamic:
        name, definition = "@__dynamic_shared", "external addrspace(3) global [0 x i8]"
    else:
        name = "@" + quoted(f"__shared_of_{job.kernel.name}")
        definition = f"internal addrspace(3) global [{job.shared_bytes} x i8] undef"
    module.globals[name] = f"{name} = {definition}, align 1024"
    return f.value("i32", f"ptrtoint ptr addrspace(3) {name} to i32")


def _run_roles(e: Emitter, blocks: Sequence[Value]) -> None:
    f, job, threads = e.f, e.job, e.job.kernel.threads

    def meet() -> None:
        if job.order.paired:
            run(f, "barrier.cluster.arrive.relaxed")
            run(f, "barrier.cluster.wait")
        else:
            run(f, "bar.sync", 0)

    # `setmaxnreg` only deals out again what the CTA was given at its launch.
    pool = job.launch_registers(128) * (threads + 128)
    more = job.consumer_registers
    trades = more > job.launch_registers(job.producer_threads)

    def produce() -> list[Value]:
        if trades:
            run(f, "setmaxnreg.dec.sync.aligned.u32", (pool - more * threads) // 128 // 8 * 8)
        with tma.elected(e):
            run_blocks(replace(e, values=dict(e.values), only=tma.producer_part(job)), blocks)
            drain_rings(e)
        if any(ring.gathers for ring in job.rings):
            run(f, "cp.async.wait_all")
        return []

    def consume() -> list[Value]:
        if trades:
            run(f, "setmaxnreg.inc.sync.aligned.u32", more)
        with taking_turns(e):
            run_blocks(e, blocks)
        if any((staging := decided(op, "staging")) and staging.by_tma for op in find(job.kernel.func, ops.StoreOp)):
            run(f, "cp.async.bulk.wait_group.read", 0)
        return []

    with f.when(e.thread.equals(0)):
        tma.initialize_barriers(e)
        prefetches = f.reserve()
    meet()
    f.branch(e.warp >= job.warps, produce, consume)
    with f.resume(prefetches):
        tma.prefetch_maps(e)


def _contract(job: Job, parameters: list[Parameter], arguments: list[Argument], grid: list[Formula] | None) -> Contract:
    kernel, options = job.kernel, job.options
    names = [parameter["name"] for parameter in parameters]
    return {
        "version": VERSION,
        "entry": kernel.name,
        "chip": job.target.name,
        "index_bits": kernel.index_bits,
        "threads": kernel.threads + job.producer_threads,
        "static_shared_bytes": 0 if job.is_dynamic else job.shared_bytes,
        "dynamic_shared_bytes": job.shared_bytes if job.is_dynamic else 0,
        "parameters": parameters,
        "arguments": arguments,
        "assumptions": {
            "tensors": {name: asdict(facts) for name, facts in options.tensors.items() if name in names},
            "overlaps": sorted(map(list, options.overlaps)),
            "aligned": kernel.aligned,
            "sizes": kernel.requirements,
        },
        "constants": kernel.constants,
        "grid": grid,
        "launch_grid": launch_grid(job.order),
        "co_resident": kernel.co_resident,
        "cluster": 2 if job.order.paired else 1,
        "scratch": job.scratch,
        "prepare": [],
        "optional": job.optional,
    }

"""One function of the gpu IR, as a PTX entry."""

from __future__ import annotations

from xdsl.dialects.func import FuncOp

from phobos.codegen import ptx, tma
from phobos.codegen.abi import Signature
from phobos.codegen.emitter import Emitter
from phobos.codegen.llvm import Function, Value
from phobos.codegen.module import Module, quoted
from phobos.codegen.tile_scheduler import logical_grid, scheduled_grid, unfolded
from phobos.contract import Argument
from phobos.ir.editing import find
from phobos.ir.gpu import marks
from phobos.ir.gpu import ops as gpu
from phobos.ir.gpu.attributes import TileOrder
from phobos.ir.gpu.entry import Entry
from phobos.ir.gpu.roles import RoleOp
from phobos.ir.gpu.tensor_memory import MmaIssueOp
from phobos.ir.kernel import span_of
from phobos.target import Target


def launched_threads(function: FuncOp) -> int:
    roles = find(function, RoleOp)
    return 32 * sum(role.warps.value.data for role in roles) if roles else marks.ENTRY.of(function).threads


def emit_entry(module: Module, function: FuncOp, target: Target) -> list[Argument]:
    """Gives the entry's `.param`s, as the contract lists them."""
    entry, name, span = marks.ENTRY.of(function), function.sym_name.data, span_of(function)
    assert span
    threads = launched_threads(function)
    atoms = {op.tiling.data.atom for op in function.walk() if isinstance(op, gpu.MmaOp | MmaIssueOp)}
    f = module.start(name, span)
    thread = f.special("tid.x")
    warp = thread // 32
    if threads > entry.threads or atoms & {"wgmma", "tcgen05"}:
        warp = ptx.shuffle(warp, "idx", 0)  # so that ptxas knows it to be uniform, and keeps it in a uniform register
    e = Emitter(function, entry, target, f, _shared_memory(module, f, name, entry), thread, warp)
    e.has_roles = threads > entry.threads
    signature = Signature(e)
    signature.bind_parameters()
    if entry.takes_grid:
        grid = [signature.add("i32", "i32", formula) for formula in logical_grid(entry)]
    else:
        grid = [f.special(f"nctaid.{axis}") for axis in "xyz"]
        grid[0] //= entry.spread
    e.context = {f"blocks.{axis}": size for axis, size in zip(entry.grid_axes, grid, strict=True)}
    if entry.order == TileOrder() and entry.folded_axes:
        e.context |= unfolded(f.special("ctaid.x") // entry.spread, entry.grid_axes, e.context)
    elif entry.order == TileOrder():
        e.context |= {f"block.{axis}": f.special(f"ctaid.{axis}") for axis in "xyz"}
        e.context["block.x"] //= entry.spread
    if entry.order.clustered:
        e.multicasts = (scheduled_grid(e)[entry.order.axes[0]] % 2).equals(0)
    e.emit_block(function.body.block)
    tma.prefetch_maps(e)

    attributes = {"nvvm.maxntid": str(threads)}
    if entry.min_blocks or atoms:
        attributes["nvvm.minctasm"] = str(entry.min_blocks or 1)
    if entry.max_registers:
        attributes["nvvm.maxnreg"] = str(entry.max_registers)
    if entry.cluster > 1:
        attributes["nvvm.cluster_dim"] = f"{entry.cluster},1,1"
    module.finish(f, name, span, signature.parameters(), attributes)
    return signature.arguments + e.tensor_maps


def _shared_memory(module: Module, f: Function, kernel: str, entry: Entry) -> Value:
    if not entry.shared_bytes:
        return f.of(0)
    if entry.dynamic_shared:
        name, definition = "@__dynamic_shared", "external addrspace(3) global [0 x i8]"
    else:
        name = "@" + quoted(f"__shared_of_{kernel}")
        definition = f"internal addrspace(3) global [{entry.shared_bytes} x i8] undef"
    module.globals[name] = f"{name} = {definition}, align 1024"
    return f.value("i32", f"ptrtoint ptr addrspace(3) {name} to i32")

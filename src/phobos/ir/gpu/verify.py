"""Checks what one op of the gpu IR cannot check by itself: layouts, futures, roles, buffers and the entry.

Code generation trusts all of this, so IR that was written by hand goes through here first. It proves no protocol: a
missing barrier or release is for the simulator to find.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from xdsl.dialects import arith, func, scf
from xdsl.dialects.builtin import IntegerAttr, ModuleOp, StringAttr
from xdsl.ir import BlockArgument, Operation, SSAValue
from xdsl.utils.exceptions import VerifyException

from phobos.diagnostics import CompileError, Span
from phobos.dtypes import F64
from phobos.ir.editing import ancestor_in, definer_of, find, users
from phobos.ir.gpu import clusters, marks, pipelines
from phobos.ir.gpu import ops as gpu
from phobos.ir.gpu import tensor_memory as tmem
from phobos.ir.gpu.attributes import TileOrder
from phobos.ir.gpu.layout_rules import why_invalid
from phobos.ir.gpu.modules import FORMAT_VERSION, functions_of, target_of
from phobos.ir.gpu.roles import ElectOp, ForEachTileOp, RoleOp, SetRegistersOp, WarpSpecializeOp
from phobos.ir.kernel import span_of
from phobos.ir.marks import verify_marks
from phobos.ir.syntax import Op
from phobos.ir.tile import flags, ops, quantized, sorting, threads
from phobos.ir.tile.folds import CombiningOp
from phobos.ir.tile.ops import require
from phobos.ir.types import (
    MemoryType,
    TileType,
    dtype_of,
    in_tensor_memory,
    is_future,
    is_shared,
    layout_of,
    shape_of,
    shared_layout_of,
    tensor_memory_layout_of,
)
from phobos.ir.walking import access_of, blocks_of
from phobos.layout.mma import DEPTH_BYTES
from phobos.layout.registers import COL, ROW, Layout
from phobos.limits import MAX_THREAD_ELEMENTS
from phobos.target import MAX_THREADS, STATIC_SHARED_BYTES, TARGETS, Target

Locate = Callable[[Operation], Span | None]

_BORROWED = scf.ForOp | scf.WhileOp | scf.IfOp | scf.YieldOp | scf.ConditionOp | arith.ConstantOp | func.ReturnOp
_UNFINISHED = ops.DotOp | quantized.DequantOp | threads.ScratchOp | pipelines.PipelinedLoadOp | pipelines.StreamedLoadOp
_READS_SHARED = gpu.MmaOp | gpu.LocalLoadOp | ops.TransposeOp | gpu.DecodeOp | pipelines.CopyOp
_READS_SHARED |= sorting.TakeOp | gpu.SubviewOp
_NEEDS_BUFFER = ops.AllocOp | clusters.MailboxOp | gpu.LocalAllocOp | gpu.TmaStoreOp
_READS_SHARED |= tmem.MmaIssueOp | tmem.PublishOp
_NEEDS_BUFFER |= tmem.TmemAllocOp | tmem.BufferTileOp
_MOVES_TMEM = tmem.TmemLoadOp | tmem.TmemStoreOp | tmem.TmemScaleOp
_NEEDS_TMA = pipelines.InitPipelinesOp | pipelines.TmaLoadOp | gpu.TmaStoreOp | SetRegistersOp | ElectOp
# What takes all threads of the first role, and so cannot stand in another role or in one elected thread.
_COLLECTIVE = gpu.MmaOp | gpu.BarrierOp | gpu.PingPongOp | pipelines.ConsumerReleaseOp | ops.ReduceOp | ops.StoreOp
_COLLECTIVE |= sorting.SortOp | clusters.AllGatherOp | CombiningOp | gpu.JoinOp
_COLLECTIVE |= _MOVES_TMEM | tmem.TmemDeallocOp


def verify_ops(root: Operation, locate: Locate = span_of) -> None:
    """Each op by its own declaration, with its marks. This holds after every pass."""
    for op in root.walk():
        _check(op, locate, _verify_op)


def verify_module(module: ModuleOp, locate: Locate = span_of) -> None:
    """Raises a CompileError at the first op that is wrong."""
    _check(module, locate, _verify_header)
    for function in functions_of(module).values():
        verify_ops(function, locate)
        checker = _Function(module, function)
        _check(function, locate, checker.verify_entry)
        for op in function.body.walk():
            _check(op, locate, checker.verify)


def _check(op: Operation, locate: Locate, verify: Callable[[Operation], None]) -> None:
    try:
        verify(op)
    except VerifyException as error:
        reason = str(error).strip().splitlines()[-1].strip("|- ")
        raise CompileError(locate(op), f"`{op.name}` is not valid: {reason}") from None
    except (LookupError, ArithmeticError) as error:  # of a rule that met a type or a layout that it has no case for
        raise CompileError(locate(op), f"`{op.name}` is not valid with these operands and attributes") from error


def _verify_op(op: Operation) -> None:
    require(isinstance(op, Op | _BORROWED | func.FuncOp), "Phobos does not use this op")
    op.verify_()
    op.verify(verify_nested_ops=False)
    verify_marks(op)


def _verify_header(module: Operation) -> None:
    assert isinstance(module, ModuleOp)
    require("pgpu.chip" in module.attributes, "it names no `pgpu.chip`; `phobos emit --stage gpu` prints one that does")
    chip, version = module.attributes["pgpu.chip"], module.attributes.get("pgpu.version")
    require(isinstance(chip, StringAttr) and chip.data in TARGETS, f"the chips are {', '.join(TARGETS)}")
    is_known = isinstance(version, IntegerAttr) and version.value.data == FORMAT_VERSION
    require(is_known, f"this Phobos reads `pgpu.version = {FORMAT_VERSION}`")
    require(
        len(functions_of(module)) == len(list(module.ops)) > 0, "it holds functions with distinct names, and no more"
    )


def _around(op: Operation) -> list[Operation]:
    parent = op.parent_op()
    return [parent, *_around(parent)] if parent else []


class _Function:
    def __init__(self, module: ModuleOp, function: func.FuncOp) -> None:
        self.module, self.function = module, function
        self.target: Target = target_of(module)

    def verify_entry(self, function: Operation) -> None:
        require(marks.ENTRY.get(function) is not None, "it has no `pgpu.entry`")
        self.entry = entry = marks.ENTRY.of(function)
        arguments = self.function.args
        require(len(set(entry.names)) == len(arguments), f"the entry must name {len(arguments)} distinct arguments")
        tensors = {
            name for name, value in zip(entry.names, arguments, strict=True) if isinstance(value.type, MemoryType)
        }
        for name in (*entry.reads, *entry.writes, *entry.tensors):
            require(name in tensors, f"the entry speaks of `{name}`, which is no tensor of the function")
        require(
            entry.threads % 32 == 0 and 0 < entry.threads <= MAX_THREADS, "`threads` is a multiple of 32, up to 1024"
        )
        most = self.target.shared_bytes if entry.dynamic_shared else STATIC_SHARED_BYTES
        kind = "dynamic" if entry.dynamic_shared else "static"
        require(entry.shared_bytes <= most, f"{self.target.name} has {most} bytes of {kind} shared memory")
        require(entry.spread == 1 or self.target.clusters, f"{self.target.name} has no clusters")
        require(sorted(entry.order.axes) == [0, 1, 2], "the order's `axes` are 0, 1 and 2, in any order")
        later = list(functions_of(self.module))
        later = later[later.index(self.function.sym_name.data) + 1 :]
        require(set(entry.prepasses) <= set(later), "its prepasses are functions that follow it in the module")
        self.extents = {
            size for value in arguments if isinstance(value.type, MemoryType) for size in value.type.data.shape
        }

    def verify(self, op: Operation) -> None:
        require(not isinstance(op, _UNFINISHED), "the lowering replaces it, and the gpu IR has none")
        for plan in marks.PLANS:
            require(plan.name not in op.attributes, f"`{plan.name}` is a plan of the lowering, and the gpu IR has none")
        for value in (*op.results, *(argument for block in blocks_of(op) for argument in block.args)):
            self._verify_layout(value)
        for value in op.operands:
            self._verify_use(op, value)
        self._verify_place(op)
        self._verify_memory(op)
        self._verify_tensor_memory(op)
        if isinstance(op, gpu.MmaOp):
            self._verify_mma(op)
        if isinstance(op, clusters.AllGatherOp):
            self._verify_gather(op)
        if reason := why_invalid(op):
            raise VerifyException(reason)
        if isinstance(op, ops.ExtentOp):
            require(op.extent.data in self.extents, f"no tensor has an extent `{op.extent.data}`")

    def _verify_layout(self, value: SSAValue) -> None:
        if not isinstance(value.type, TileType):
            return
        layout, shape = value.type.data.layout, shape_of(value)
        require(layout is not None, "every tile has a layout")
        if isinstance(layout, Layout):
            room = [layout.extent(axis) for axis in range(-len(shape), 0)]
            warps = math.prod(mode.size for mode in layout.warp)
            role = next((outer for outer in _around(definer_of(value)) if isinstance(outer, RoleOp)), None)
            wanted = role.warps.value.data if role else self.entry.warps
            require(warps == wanted, f"a layout counts {warps} warps, and there are {wanted}")
            require(not layout.cta, "a layout has `cta` modes, and each CTA of a cluster has tiles of its own")
            held = f"a layout gives each thread {layout.registers:,} elements"
            require(layout.registers <= MAX_THREAD_ELEMENTS, f"{held}, and the limit is {MAX_THREAD_ELEMENTS:,}")
            require(layout.is_one_to_one(), "the modes of a layout leave gaps on an axis, or overlap")
        elif in_tensor_memory(value):
            room = list(tensor_memory_layout_of(value).shape)
            require(isinstance(value.owner, tmem.TmemTileOp), "only `pgpu.tmem_tile` gives a tile in tensor memory")
        else:
            room = list(shared_layout_of(value).shape)
            element_bytes = shared_layout_of(value).element_bytes
            require(element_bytes == dtype_of(value).bytes, f"a shared layout is for elements of {element_bytes} bytes")
        fits = len(room) == len(shape) and all(size <= most for size, most in zip(shape, room, strict=True))
        require(fits, f"a tile is {list(shape)}, and its layout covers {room}")

    def _verify_use(self, op: Operation, value: SSAValue) -> None:
        definer = definer_of(value)
        scope = value.block if isinstance(value, BlockArgument) else definer.parent
        inner = next((outer for outer in (op, *_around(op)) if outer.parent is scope), None)
        is_defined = inner is not None and (isinstance(value, BlockArgument) or definer.is_before_in_block(inner))
        require(is_defined, "an operand is not defined before it, or is defined in another region")
        if is_future(value):
            is_accumulator = isinstance(op, gpu.MmaOp) and value is op.acc
            takes_futures = is_accumulator or isinstance(op, gpu.MmaWaitOp | scf.ForOp | scf.YieldOp)
            require(takes_futures, "an operand is still being computed; `pgpu.mma_wait` gives its value")
        if is_shared(value):
            require(isinstance(op, _READS_SHARED), "an operand is in shared memory; `pgpu.local_load` reads it")
        if in_tensor_memory(value):
            takes_it = isinstance(op, _MOVES_TMEM | tmem.MmaIssueOp)
            require(takes_it, "an operand is in tensor memory; `pgpu.tmem_load` reads it")

    def _verify_place(self, op: Operation) -> None:
        around = _around(op)
        role = next((outer for outer in around if isinstance(outer, RoleOp)), None)
        is_few = any(isinstance(outer, ElectOp) for outer in around) or bool(role and role.prev_op)
        if isinstance(op, _COLLECTIVE) or flags.KEEP_BRANCH.of(op):
            require(not is_few, "it takes all threads of the first role")
        if isinstance(op, _NEEDS_TMA):
            require(self.target.tma, f"{self.target.name} does not have it")
        if isinstance(op, SetRegistersOp):
            require(self.target.register_trading, f"{self.target.name} does not have it")
        if isinstance(op, pipelines.PipelineOp | pipelines.InitPipelinesOp | WarpSpecializeOp):
            require(around[0] is self.function, "it stands directly in the function")
        if isinstance(op, WarpSpecializeOp):
            first = op.roles[0].warps.value.data
            require(first == self.entry.warps, f"the first role has {first} warps, and the entry {self.entry.warps}")
            require(32 * sum(role.warps.value.data for role in op.roles) <= MAX_THREADS, "a CTA has at most 32 warps")
        if isinstance(op, pipelines.PipelineOp) and op.has_mbarriers:
            is_ready = any(isinstance(user, pipelines.InitPipelinesOp) for user in users(op.result))
            require(is_ready, "no `pgpu.init_pipelines` names it")
            require(self.entry.order.clustered or not op.spec.multicast, "multicast needs an order that is `clustered`")
        if isinstance(op, ops.ContextOp) and op.field.data.startswith("block.") and self.entry.order != TileOrder():
            is_scheduled = any(isinstance(outer, ForEachTileOp) for outer in around)
            require(is_scheduled, "the entry has an `order`, so `block` is known only in a `pgpu.for_each_tile`")

    def _verify_memory(self, op: Operation) -> None:
        if (access := access_of(op)) and isinstance(access.root, BlockArgument):
            name, is_passed = self.entry.names[access.root.index], len(self.entry.names) - len(self.entry.workspaces)
            if access.root.index < is_passed:
                require(not access.writes or name in self.entry.writes, f"the entry's `writes` lack `{name}`")
                require(access.writes or name in self.entry.reads, f"the entry's `reads` lack `{name}`")
            if isinstance(op, pipelines.TmaLoadOp | gpu.TmaStoreOp):
                is_mappable = name in self.entry.tensors and self.entry.tensors[name].mappable
                is_whole = op.memory is access.root or "pages" in op.attributes
                require(is_mappable and is_whole, f"TMA takes `{name}` only whole, and if it is `mappable`")
        if isinstance(op, ops.SliceOp) and (proved := marks.ACCESS.get(op)):
            require(len(proved.masks) == len(op.offsets), "`pgpu.access` has one mask for each axis")
        if isinstance(op, _NEEDS_BUFFER) or marks.EXCHANGE.get(op) or marks.STAGING.get(op):
            require(marks.BUFFER.get(op) is not None, "it needs a `pgpu.buffer`")
        ends = [buffer.offset_bytes + buffer.bytes] if (buffer := marks.BUFFER.get(op)) else []
        if isinstance(op, pipelines.PipelineOp):
            ends = [
                op.spec.offset_bytes + op.spec.bytes,
                op.spec.barriers_offset_bytes + 16 * op.spec.stages * op.has_mbarriers,
            ]
        for end in ends:
            require(
                end <= self.entry.shared_bytes, f"it reaches byte {end} of {self.entry.shared_bytes} `shared_bytes`"
            )
        if isinstance(op, pipelines.ProducerAcquireOp):
            loads = [user for user in users(op.stage) if isinstance(user, pipelines.TmaLoadOp)]
            brought, told = sum(load.boxes.bytes for load in loads if load.boxes), op.bytes.value.data
            require(told == brought, f"it announces {told} bytes, and its loads bring {brought}")

    def _verify_gather(self, op: clusters.AllGatherOp) -> None:
        require(1 < op.ctas == self.entry.spread, f"it gathers from {op.ctas} CTAs, which must be the entry's `spread`")
        require(not find(self.function, RoleOp), "it cannot stand in a kernel with roles")
        mailboxes = find(self.function, clusters.MailboxOp)
        require(len(mailboxes) == 1 and mailboxes[0].parent_op() is self.function, "it needs one `pgpu.mailbox`")
        (mailbox,) = mailboxes
        require(mailbox.is_before_in_block(ancestor_in(self.function.body.block, op)), "its mailbox comes after it")
        needed = clusters.MBARRIERS_BYTES + 2 * op.box_bytes
        require(needed <= marks.BUFFER.of(mailbox).bytes, f"it needs a mailbox of {needed} bytes")

    def _verify_tensor_memory(self, op: Operation) -> None:
        if isinstance(op, tmem.TmemAllocOp):
            require(self.target.tcgen05, f"{self.target.name} has no tensor memory")
            require(op.parent_op() is self.function, "it stands directly in the function")
            counts = [len(find(self.function, kind)) for kind in (tmem.TmemAllocOp, tmem.TmemDeallocOp)]
            require(counts == [1, 1], "a function has one of it, and one `pgpu.tmem_dealloc`")
        if isinstance(op, tmem.TmemDeallocOp):
            is_once = isinstance(op.parent_op(), func.FuncOp | RoleOp)
            require(is_once, "it stands directly in the function or in its first role")
        if isinstance(op, tmem.TmemTileOp | tmem.TmemDeallocOp | tmem.MmaCommitOp):
            outermost = [op, *_around(op)][_around(op).index(self.function)]
            allocs = [other for other in self.function.body.ops if isinstance(other, tmem.TmemAllocOp)]
            require(
                any(alloc.is_before_in_block(outermost) for alloc in allocs), "no `pgpu.tmem_alloc` comes before it"
            )
            if isinstance(op, tmem.TmemTileOp):
                spec, columns = pipelines.pipeline_of(op).spec, allocs[0].columns.value.data
                end = spec.first_column + spec.stages * spec.stage_columns
                require(end <= columns, f"its pipeline reaches column {end} of the {columns} that are allocated")
        if isinstance(op, tmem.MmaIssueOp) and not dtype_of(op.a).is_float:
            require(self.target.tcgen05_i8, f"{self.target.name} has no `tcgen05` for integers")

    def _verify_mma(self, op: gpu.MmaOp) -> None:
        tiling = op.tiling.data
        require(tiling.atom != "tcgen05", "`tcgen05` adds in tensor memory, by `pgpu.mma_issue`")
        require(tiling.atom != "wgmma" or self.target.wgmma, f"{self.target.name} has no `wgmma`")
        require(tiling.atom != "dmma" or bool(self.target.f64_mma_shape), f"{self.target.name} has no `dmma`")
        require(0 < tiling.instruction_cols <= 256, "`instruction_cols` is from 1 to 256")
        is_f64 = dtype_of(op.a) == F64
        require(tiling.atom == "fma" or is_f64 == (tiling.atom == "dmma"), "`dmma` is for `f64`, and for nothing else")
        if not is_shared(op.a) and not tiling.depth_run:
            require(dtype_of(op.a).bytes <= 2, "a left operand in registers has 8 or 16 bits")
            wanted = tiling.left_operand(shape_of(op.a)[COL], dtype_of(op.a).bytes) if tiling.warp_cols == 1 else None
            require(layout_of(op.a) == wanted, "a left operand in registers lies as an accumulator of whole rows does")
        for operand, depth_axis in (op.a, COL), (op.b, ROW):
            if is_shared(operand) and tiling.atom != "fma":
                layout = shared_layout_of(operand)
                depth_bytes = layout.shape[depth_axis] * layout.element_bytes
                require(depth_bytes % DEPTH_BYTES == 0, f"an operand's depth is a multiple of {DEPTH_BYTES} bytes")
                require(tiling.atom != "wgmma" or layout.swizzle_bytes > 0, "`wgmma` reads swizzled operands")

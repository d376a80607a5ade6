"""The tensors that a persistent kernel declares, and whether they are held in shared or in device memory."""

from __future__ import annotations

import math
from dataclasses import replace

from phobos.check import expressions, views
from phobos.check.arithmetic import integer_scalar
from phobos.check.context import Context, site_of
from phobos.check.dataflow import Marks
from phobos.check.persistent import of_store
from phobos.check.requirements import formula_of
from phobos.check.synchronization import BARRIER_WORDS
from phobos.check.values import View
from phobos.contract import Formula
from phobos.diagnostics import CompileError, Remark
from phobos.dtypes import DType
from phobos.ir.formulas import is_too_long
from phobos.ir.tile import ops, threads
from phobos.ir.types import memory_of
from phobos.ir.walking import access_of, root_of
from phobos.limits import MAX_FORMULA, MAX_FORMULA_DEPTH
from phobos.syntax import tree

SHARED_WORKSPACE_BYTES = 32 * 1024  # unless `@shared` insists; what is left of 48 KB is for the tiles


def declare(cx: Context, statement: tree.Declare, declared: tree.Type, dtype: DType) -> View:
    name = statement.name.name
    if not cx.header.persistent:
        help = "the CTA's own array is a `tile`; other device memory is a parameter"
        raise cx.error("only a `@persistent` kernel can declare a tensor", help, declared.span)
    if statement.value:
        help = f"write `var {name}: {declared.span.text}`, and then assign its slices"
        raise cx.error("a workspace is declared without a value", help, statement.value.span)
    unique = f"{name}.{len(cx.workspaces)}" if name in cx.memory_names.values() else name
    shape, formulas = list[int | str](), list[Formula]()
    for axis, size in enumerate(declared.sizes):
        ssa = cx.ssa(integer_scalar(cx, expressions.evaluate(cx, size), "a tensor's size"))
        if is_too_long(ssa):
            limit = f"{MAX_FORMULA:,} operators, nested {MAX_FORMULA_DEPTH} deep"
            message = f"with its names written out, {cx.text(size)} is longer than the limit of {limit}"
            raise cx.error(message, "compute the size on the host, and pass a tensor of that size", size.span)
        formula = formula_of(cx, ssa, with_grid=True)
        if formula is None:
            help = "it may use constants, extents and `ctx.blocks.x`"
            raise cx.error(f"the launcher cannot compute {cx.text(size)}", help, size.span)
        if isinstance(formula, int) and formula < 1:
            raise cx.error(f"the sizes of a workspace must be positive, and this one is {formula}", span=size.span)
        extent = ssa.owner.extent.data if isinstance(ssa.owner, ops.ExtentOp) else f"{unique}.size{axis}"
        shape.append(formula if isinstance(formula, int) else extent)
        formulas.append(
            formula if isinstance(formula, int) or isinstance(ssa.owner, ops.ExtentOp) else ["max", formula, 0]
        )
    cx.at(statement.span)
    with cx.at_start():
        view = views.workspace(cx, unique, dtype, tuple(shape), formulas)
    cx.memory_names[view.memory] = name
    return replace(view, name=name)


def place(cx: Context, marks: Marks) -> None:
    """Moves to shared memory what every CTA writes alike. `marks` has what differs among them."""
    declared = [op for op in cx.body.ops if isinstance(op, threads.ScratchOp) and op.tensor.data != BARRIER_WORDS]
    names = {cx.memory_names[op.result] for op in declared}
    for name, (_, span) in cx.header.placements.items():
        if name not in names:
            raise CompileError(span, f"the kernel declares no workspace called `{name}`", tree.suggestion(name, names))
    room = SHARED_WORKSPACE_BYTES
    for op in declared:
        name, kind, site = cx.memory_names[op.result], memory_of(op.result), site_of(op)
        wish, reason = cx.header.placements.get(name, ("", None))[0], _why_not_shared(cx, marks, op)
        if wish == "shared" and reason:
            message = f"`{name}` cannot be held in shared memory: {reason}"
            raise CompileError(cx.header.placements[name][1], message, notes=((site.span, "it is declared here"),))
        size = 0 if reason else math.prod(map(int, kind.shape)) * kind.dtype.bytes
        if wish == "shared" or not (wish or reason or size > room):
            room -= size
            _hold_in_shared(cx, op)
            cx.remarks.append(Remark(site.span, "workspace", f"each CTA holds its own `{name}` in shared memory"))
        elif not wish:
            message = f"`{name}` is in device memory: {reason or 'it is too large for shared memory'}"
            cure = "only a small workspace of constant shape that every CTA writes alike can be shared"
            cx.remarks.append(Remark(site.span, "workspace", message, cure, "declined"))


def _why_not_shared(cx: Context, marks: Marks, workspace: threads.ScratchOp) -> str | None:
    if not all(isinstance(size, int) for size in memory_of(workspace.result).shape):
        return "its shape is not constant"
    for op in cx.body.walk():
        access = access_of(op)
        if access and access.root is workspace.result:
            if isinstance(op, threads.AtomicOp | threads.GridBarrierOp):
                return f"line {site_of(op).span.line} uses it to order CTAs"
            if access.writes and of_store(marks, op).level:
                return f"what line {site_of(op).span.line} writes to it depends on the CTA"
    return None


def _hold_in_shared(cx: Context, workspace: threads.ScratchOp) -> None:
    """A buffer, behind a window so that its slices are still masked."""
    kind = memory_of(workspace.result)
    shape = [int(size) for size in kind.shape]
    with cx.before(workspace):
        buffer = views.allocate(cx, kind.dtype, shape, cx.memory_names[workspace.result]).memory
        masked = cx.builder.window(buffer, [cx.ssa(0) for _ in shape], [*map(cx.ssa, shape)])
    derived = [op for op in cx.body.walk() if isinstance(op, ops.ViewOp) and root_of(op.memory) is workspace.result]
    for use in list(workspace.result.uses):
        use.operation.operands[use.index] = masked if isinstance(use.operation, ops.SliceOp | ops.WindowOp) else buffer
    for op in derived:
        with cx.before(op):
            if isinstance(op, ops.PickOp):
                new = cx.builder.pick(op.memory, op.axis.value.data, op.ids)
            elif isinstance(op, ops.WindowOp):
                new = cx.builder.window(op.memory, op.lows, op.highs)
            else:
                new = cx.builder.flat(op.memory)
        op.result.replace_all_uses_with(new)
        op.detach()
        op.erase()
    del cx.workspaces[workspace.tensor.data]
    workspace.detach()
    workspace.erase()

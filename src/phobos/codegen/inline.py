"""Emits an `asm`, from the lines that the simulator has read out of its text."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import lru_cache

from phobos import toolkit
from phobos.codegen.assembly import compute_block
from phobos.codegen.emitter import Emitter
from phobos.codegen.llvm import Value
from phobos.codegen.module import ptx_version
from phobos.codegen.words import type_of
from phobos.diagnostics import CompileError
from phobos.ir.kernel import span_of
from phobos.ir.tile import ops
from phobos.ir.tile.functions import ASM
from phobos.ir.types import dtype_of
from phobos.target import Target


@lru_cache(maxsize=256)
def _objection(lines: tuple[str, ...], widths: tuple[int, ...], target: Target) -> str | None:
    """What `ptxas`, if it is installed, has against these lines. Only it knows which forms a chip has."""
    registers = [f".reg .{'pred' if width == 1 else f'b{width}'} %a{n};" for n, width in enumerate(widths)]
    body = "\n".join([*registers, *lines]).replace("$", "%a")
    head = ".version {}.{}\n.target {}\n.address_size 64\n".format(*ptx_version(body, target), target.name)
    try:
        toolkit.assemble(f"{head}.visible .entry probe() {{\n{body}\nret;\n}}\n", target.name)
    except toolkit.ToolError as error:
        if found := re.search(r", line (\d+); (?:error|fatal) *: (.*)", str(error)):
            return found[2] if int(found[1]) > head.count("\n") else None  # else it is too old for the chip
    return None


def emit_asm(e: Emitter, op: ops.ElementwiseOp, args: Sequence[Sequence[Value]]) -> list[Value]:
    from phobos.sim.inline import BadText, snippet  # the simulator is slow to import, and few kernels need it

    widths = tuple(dtype_of(value).bits for value in (op.result, *op.args))
    try:  # the gpu IR may have been written by hand
        lines = tuple(snippet(op.fn.data.removeprefix(ASM), widths).lines)
    except BadText as error:
        raise CompileError(span_of(op), f"in this `asm`, {error.args[0]}", error.args[1]) from None
    if objection := _objection(lines, widths, e.target):
        raise CompileError(span_of(op), f"ptxas refuses this `asm` for {e.target.name}: {objection}")
    return [compute_block(e.f, lines, type_of(dtype_of(op.result)), row) for row in zip(*args, strict=True)]

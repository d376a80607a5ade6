"""The `tile` dialect as a whole, and its text."""

from __future__ import annotations

import io
from collections.abc import Sequence

from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import Dialect
from xdsl.irdl import IRDLOperation
from xdsl.printer import Printer

from phobos.ir import scheduled
from phobos.ir.builder import integer
from phobos.ir.kernel import Kernel
from phobos.ir.tile import ops, quantized, threads
from phobos.ir.types import MemoryType, TileType

_MODULES = (ops, quantized, scheduled, threads)
TILE = Dialect(
    "tile",
    [
        op
        for module in _MODULES
        for op in vars(module).values()
        if isinstance(op, type) and issubclass(op, IRDLOperation) and op.__module__ == module.__name__
        if "name" in vars(op)
    ],
    [TileType, MemoryType, scheduled.Decision],
)


def mlir_text(kernels: Sequence[Kernel], chip: str, generic: bool = False) -> str:
    """The kernels as one verified module. `generic` gives the form that needs no knowledge of any dialect."""
    functions = [kernel.func.clone() for kernel in kernels]
    for function, kernel in zip(functions, kernels, strict=True):
        function.attributes["tile.threads"] = integer(kernel.threads)
    index_bits = max((kernel.index_bits for kernel in kernels), default=32)
    module = ModuleOp(list(functions), {"tile.chip": StringAttr(chip), "tile.index_bits": integer(index_bits)})
    module.verify()
    text = io.StringIO()
    Printer(text, print_generic_format=generic).print_op(module)
    return text.getvalue() + "\n"

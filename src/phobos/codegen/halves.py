"""`a * b`, `a + b`, `a - b` and `a * b + c` on half-precision tiles, two elements to an instruction.

The IR widens the operands to `f32` and rounds the result. A packed `fma` rounds once too, from the exact value.
An `f32` operand counts as a half if it is a whole number that the half holds, as `f32(nibble) - 8.0` is.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from xdsl.ir import SSAValue

from phobos.codegen import whole_numbers
from phobos.codegen.assembly import compute
from phobos.codegen.emitter import Emitter
from phobos.codegen.llvm import Value
from phobos.codegen.numbers import convert
from phobos.codegen.provenance import exact_range
from phobos.codegen.words import pack, unpack
from phobos.dtypes import BF16, F32
from phobos.ir.editing import operands_if
from phobos.ir.gpu import marks
from phobos.ir.tile import ops
from phobos.ir.types import dtype_of, is_tile, layout_of, shape_of


def _as_fma(total: SSAValue) -> list[list[SSAValue | float]]:
    """The ways to write it as `a * b + c`, the one that saves the most first."""
    ways: list[list[SSAValue | float]] = []
    if terms := operands_if(total, "add"):
        for product, addend in terms, terms[::-1]:
            is_ours = product.has_one_use() and shape_of(product) == shape_of(total)
            ways += [[*factors, addend] for factors in [operands_if(product, "mul")] if factors and is_ours]
        ways.append([terms[0], 1.0, terms[1]])
    if terms := operands_if(total, "sub"):
        ways.append([terms[1], -1.0, terms[0]])
    if factors := operands_if(total, "mul"):
        ways.append([*factors, -0.0])
    return ways


def _before_renaming(tile: SSAValue) -> SSAValue:
    """The tile that has the same registers, before the reshapes and transposes that are its only users."""
    while isinstance(op := tile.owner, ops.ReshapeOp | ops.TransposeOp):
        if marks.BUFFER.get(op) or not op.source.has_one_use():
            break
        tile = op.source
    return tile


def packed_fma(
    e: Emitter, op: ops.ElementwiseOp, spread: Callable[[Emitter, SSAValue, SSAValue], Sequence[Value]]
) -> list[Value] | None:
    """The result of a conversion, if it can be had this way."""
    dtype, total = dtype_of(op.result), op.args[0]
    if not (dtype.is_half and is_tile(op.result)) or (dtype == BF16 and not e.target.bf16):
        return None
    if not total.has_one_use() or dtype_of(total) != F32 or shape_of(total) != shape_of(op.result):
        return None
    total = _before_renaming(total)
    count = layout_of(op.result).registers

    def halves(wide: SSAValue | float) -> Sequence[Value]:
        if isinstance(wide, float):
            return convert([e.f.constant("float", wide)] * count, F32, dtype, e.target)
        values = spread(e, wide, total)
        nodes = [e.provenance.of(value, F32) for value in values]
        if all(node.fn == "convert" and node.args[0].dtype == dtype for node in nodes):
            return [node.args[0].value for node in nodes]
        if all(node.fn and node.range and node.range in exact_range(dtype) for node in nodes):
            return whole_numbers.convert(e, values, F32, dtype) or []
        return []

    for way in _as_fma(total):
        if all(operands := [halves(wide) for wide in way]):
            rows = zip(*map(pack, operands), strict=True)
            return unpack([compute(e.f, f"fma.rn.{dtype}x2", "i32", *row) for row in rows], "i16", count)
    return None

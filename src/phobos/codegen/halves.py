"""`a * b`, `a + b`, `a - b` and `a * b + c` on half-precision tiles, two elements to an instruction.

The IR widens the operands to `f32` and rounds the result. A packed `fma` rounds once too, from the exact value.
An `f32` operand counts as a half if that holds all its values, as it does those of an fp8 or of `f32(nibble) - 8.0`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from operator import or_

from xdsl.ir import SSAValue

from phobos.codegen import ptx, whole_numbers
from phobos.codegen.assembly import Out, compute, run
from phobos.codegen.emitter import Emitter, emits
from phobos.codegen.llvm import Value
from phobos.codegen.numbers import convert
from phobos.codegen.provenance import exact_range
from phobos.codegen.widening import permute
from phobos.codegen.words import pack, unpack
from phobos.dtypes import BF16, F8E8M0, F16, F32
from phobos.ir.editing import operands_if, users
from phobos.ir.gpu import marks
from phobos.ir.gpu.ops import MmaOp, OpaqueOp
from phobos.ir.tile import ops
from phobos.ir.types import dtype_of, is_tile, layout_of, shape_of

BF16_ONES = 0x3F803F80
MOST_HELD_PAIRS = 32
LEAST_SHARING = 8  # pairs to a scale, for it to be worth testing and enlarging that


def _as_fma(total: SSAValue) -> list[list[SSAValue | float]]:
    """The ways to write it as `a * b + c`, the one that saves the most first."""
    ways: list[list[SSAValue | float]] = []
    if terms := operands_if(total, "add"):
        for product, addend in terms, terms[::-1]:
            is_ours = product.has_one_use() and shape_of(product) == shape_of(total)
            if is_ours and (factors := operands_if(product, "mul")):
                ways.append([*factors, addend])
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


def _cheaper_factors(e: Emitter, wide: Sequence[Sequence[Value]], words: list[list[Value]]) -> list[list[Value]]:
    """Pairs of `bf16` with the same products, where one side is fields and the other a few scales.

    The fields are converted in one step fewer if they may come out too small, and the scales make up for that.
    A large scale would overflow, so a warp that meets one enlarges the fields instead.
    """
    f = e.f
    for values, scales in (wide[0], words[1]), (wide[1], words[0]):
        distinct = list({str(scale): scale for scale in scales}.values())
        if LEAST_SHARING * len(distinct) <= len(scales) and (shrunk := whole_numbers.shrunk(e, values)):
            break
    else:
        return words
    fields, exponent = shrunk
    factor, zero = (pack(convert([f.constant("float", x)] * 2, F32, BF16, e.target))[0] for x in (2.0**exponent, -0.0))

    # An exponent that would overflow carries into the sign.
    carries = reduce(or_, [(scale & 0x7F807F80) + (exponent + 1) * 0x00800080 for scale in distinct])
    are_small = ptx.vote((carries & f.of(0x80008000)).equals(0), "all")
    growth = f.select(are_small, factor, f.of(BF16_ONES))
    new = {str(scale): compute(f, "fma.rn.bf16x2", "i32", scale, growth, zero) for scale in distinct}

    def rarely() -> list[Value]:  # with effects, or LLVM would run both sides and select
        return [run(f, "fma.rn.bf16x2", Out("i32"), pair, factor, zero)[0] for pair in fields]

    return [f.branch(are_small, lambda: fields, rarely), [new[str(scale)] for scale in scales]]


def _by_short_scales(e: Emitter, factors: Sequence[Sequence[Value]], products: Sequence[Value]) -> list[Value] | None:
    """The `f32` products as pairs of `bf16`, where one side is 4-bit floats and the other a few `f32` scales.

    Such scales are nearly always powers of two, however they were computed. If a warp finds that each of its own is a
    `bf16`, and small as `_cheaper_factors` needs, it multiplies in pairs. Otherwise it rounds the products.
    """
    f = e.f
    for values, scales in factors, factors[::-1]:
        bits = {str(scale): scale.cast("bitcast", "i32") for scale in scales}
        is_shared = 2 * LEAST_SHARING * len(bits) <= len(scales)
        if is_shared and whole_numbers.e2m1_codes(e, values) and (shrunk := whole_numbers.shrunk(e, values)):
            break
    else:
        return None
    fields, exponent = shrunk
    factor, zero = (pack(convert([f.constant("float", x)] * 2, F32, BF16, e.target))[0] for x in (2.0**exponent, -0.0))

    def times(a: Value, b: Value) -> Value:
        return compute(f, "fma.rn.bf16x2", "i32", a, b, zero)

    def usually() -> list[Value]:
        halves = [bits[str(scale)] for scale in scales]
        pairs = [permute(low, high, 0x7632) for low, high in zip(halves[::2], halves[1::2], strict=True)]
        return [times(small, times(pair, factor)) for small, pair in zip(fields, pairs, strict=True)]

    def rarely() -> list[Value]:
        return [run(f, "mov.b32", Out("i32"), word)[0] for word in pack(convert(products, F32, BF16, e.target))]

    faults = reduce(or_, [(word & 0x7F80FFFF) + ((exponent + 1) << 23) for word in bits.values()]) & f.of(0x8000FFFF)
    return f.branch(ptx.vote(faults.equals(0), "all"), usually, rarely)


def _is_streamed(tile: SSAValue) -> bool:
    """Whether MMAs take it a few registers at a time, and it is too large to be held whole across a branch."""
    is_large = layout_of(tile).registers > 2 * MOST_HELD_PAIRS
    return is_large and any(isinstance(op, MmaOp) and op.tiling.data.depth_run for op in users(tile))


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
        source, *others = {node.args[0].dtype if node.fn == "convert" else F32 for node in nodes}
        if not others and (source == dtype or source.is_fp8) and (source, dtype) != (F8E8M0, F16):
            return convert([node.args[0].value for node in nodes], source, dtype, e.target)
        are_whole = all(node.fn and node.range and node.range in exact_range(dtype) for node in nodes)
        if are_whole or all(node.fn == "from_e2m1" for node in nodes):
            return whole_numbers.convert(e, values, F32, dtype) or []
        return []

    for way in _as_fma(total):
        if all(operands := [halves(wide) for wide in way]):
            a, b, c = map(pack, operands)
            may_branch = dtype == BF16 and not _is_streamed(op.result)
            if may_branch and not isinstance(way[0], float) and not isinstance(way[1], float):
                a, b = _cheaper_factors(e, [spread(e, way[0], total), spread(e, way[1], total)], [a, b])
            rows = zip(a, b, c, strict=True)
            return unpack([compute(e.f, f"fma.rn.{dtype}x2", "i32", *row) for row in rows], "i16", count)
    if dtype == BF16 and (factors := operands_if(total, "mul")):
        words = _by_short_scales(e, [spread(e, factor, total) for factor in factors], e[total])
        return unpack(words, "i16", count) if words else None
    return None


@emits(OpaqueOp)
def _opaque(e: Emitter, op: OpaqueOp) -> list[Value]:
    """ptxas sees through a `mov`, so each word has a zero added to it that only the launch knows."""
    values, zero = e[op.source], compute(e.f, "mov.u32", "i32", "%dynamic_smem_size") >> 24
    words = [run(e.f, "add.u32", Out("i32"), word, zero)[0] for word in pack(values)]
    return unpack(words, values[0].type, len(values))

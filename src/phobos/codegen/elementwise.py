"""The ops that need nothing from another thread: scalars, elementwise functions, `iota`, transposes and parts."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from itertools import chain
from typing import Any

from xdsl.dialects import arith
from xdsl.ir import SSAValue

from phobos.codegen import numbers, positions, ptx
from phobos.codegen.assembly import run
from phobos.codegen.emitter import Emitter, emits
from phobos.codegen.halves import packed_fma
from phobos.codegen.llvm import Guard, Value, all_of
from phobos.codegen.shared import SharedTile
from phobos.codegen.words import type_of
from phobos.ir.builder import constant_of
from phobos.ir.editing import operands_if
from phobos.ir.scheduled import ExtractSliceOp, InsertSliceOp, decided, is_shared, layout_of
from phobos.ir.tile import ops
from phobos.ir.types import Shape, dtype_of, is_tile, shape_of
from phobos.layout.registers import Layout
from phobos.transforms.contraction import contracted_factors


@emits(arith.ConstantOp)
def _constant(e: Emitter, op: arith.ConstantOp) -> Value:
    number = constant_of(op.result)
    assert number is not None
    return e.f.constant(type_of(dtype_of(op.result)), number)


@emits(ops.ContextOp)
def _context(e: Emitter, op: ops.ContextOp) -> Value:
    field = op.field.data
    value = e.context[field] if field.startswith("block") else getattr(e, field)
    return value.resized(type_of(dtype_of(op.result)), signed=False)


@emits(ops.ExtentOp)
def _extent(e: Emitter, op: ops.ExtentOp) -> Value:
    return e.extents[op.extent.data]


@emits(ops.IotaOp)
def _iota(e: Emitter, op: ops.IotaOp) -> list[Value]:
    layout, rank, axis = layout_of(op.result), len(shape_of(op.result)), op.axis.value.data
    first = e.f.of(e.origin(layout, rank)[axis])
    return [first + point[axis] for point in layout.offsets(rank)]


@emits(ops.TransposeOp)
def _transpose(e: Emitter, op: ops.TransposeOp) -> Any:
    source = e[op.source]
    return SharedTile(source.address, source.layout.transposed()) if is_shared(op.source) else source


def _registers_under(op: ExtractSliceOp | InsertSliceOp, part: SSAValue) -> list[int]:
    """For each register of the part, that of the whole."""
    registers, (top, left) = layout_of(op.source).registers_at(2), decided(op, "starts")
    return [registers[top + row, left + col] for row, col in layout_of(part).offsets(2)]


@emits(ExtractSliceOp)
def _part(e: Emitter, op: ExtractSliceOp) -> list[Value]:
    return [e[op.source][register] for register in _registers_under(op, op.result)]


@emits(InsertSliceOp)
def _patch(e: Emitter, op: InsertSliceOp) -> list[Value]:
    new = dict(zip(_registers_under(op, op.part), e[op.part], strict=True))
    return [new.get(register, value) for register, value in enumerate(e[op.source])]


@lru_cache(maxsize=1024)
def _sources(layout: Layout, shape: Shape, operand_shape: Shape) -> list[int]:
    """For each register of a result, the register of an operand that broadcasts to it."""
    rank, operand = len(operand_shape), layout.for_operand(shape, operand_shape)
    kept = [size == full for size, full in zip(operand_shape, shape[-rank:], strict=True)]
    registers = operand.registers_at(rank)
    return [
        registers[tuple(at * keep for at, keep in zip(point[-rank:], kept, strict=True))]
        for point in layout.offsets(len(shape))
    ]


def spread(e: Emitter, operand: SSAValue, result: SSAValue) -> Sequence[Value]:
    """The operand's element for each register of the result."""
    if not is_tile(operand):
        return [e[operand]] * (layout_of(result).registers if is_tile(result) else 1)
    values = e[operand]
    return [values[index] for index in _sources(layout_of(result), shape_of(result), shape_of(operand))]


@emits(ops.ElementwiseOp)
def _elementwise(e: Emitter, op: ops.ElementwiseOp) -> Any:
    fn, dtype = op.fn.data, dtype_of(op.result)
    args = [spread(e, arg, op.result) for arg in op.args]
    if fn == "convert":
        results = packed_fma(e, op, spread) or numbers.convert(args[0], dtype_of(op.args[0]), dtype, e.job.target)
    elif fn == "bitcast":
        results = [value.cast("bitcast", type_of(dtype)) for value in args[0]]
    elif decided(op, "rough"):
        results = [
            numbers.divide_approximately(a, b, decided(op, "by_one_or_more")) for a, b in zip(*args, strict=True)
        ]
    elif decided(op, "skips_ones"):
        results = _scale_unless_by_one(e, *(args if shape_of(op.args[0]) == shape_of(op.result) else args[::-1]))
    elif fn == "select" and _shortcut_operands(op):
        results = _shortcut(e, op, args[0], args[2])
    elif fn in ("add", "sub") and any(map(contracted_factors, op.args)):
        results = _contracted(e, op, args)
    elif decided(op, "contracted"):
        results = [numbers.apply("contracted mul", a, b) for a, b in zip(*args, strict=True)]
    elif decided(op, "on_positions"):
        results = positions.compare(e, op, *args)
    elif fn == "distance":
        results = [positions.distance(e, op, a, b) for a, b in zip(*args, strict=True)]
    else:
        results = [numbers.apply(fn, *row) for row in zip(*args, strict=True)]
    if decided(op, "is_likely"):
        _vote_early(e, results, args[0], args[1][0])
    return results if is_tile(op.result) else results[0]


def _holds_in_warp(e: Emitter, conditions: Sequence[Value], test: Guard | None = None) -> Value:
    """Whether all the conditions hold in all lanes. `test` is a cheaper way to ask that for this lane."""
    distinct = dict.fromkeys(conditions)
    key = "holds in warp", frozenset(map(str, distinct))
    return e.f.once(key, lambda: ptx.vote(e.f.of(all_of(distinct) if test is None else test, "i1"), "all"))


def _vote_early(e: Emitter, conditions: Sequence[Value], sizes: Sequence[Value], bound: Value) -> None:
    """Votes on `sizes <= bound` where it is computed, so that the branch on it does not wait.

    Only the largest size is compared, or a predicate for each would be held until then. That passes over a NaN,
    which makes either side of the branch give NaN.
    """
    level = list(dict.fromkeys(sizes))
    while len(level) > 1:
        pairs = zip(level[::2], level[1::2], strict=False)
        level = [numbers.apply("max", a, b) for a, b in pairs] + level[len(level) // 2 * 2 :]
    _holds_in_warp(e, conditions, numbers.apply("le", level[0], bound))


def _scale_unless_by_one(e: Emitter, values: Sequence[Value], factors: Sequence[Value]) -> list[Value]:
    are_ones = [numbers.apply("eq", factor, e.f.constant(factor.type, 1)) for factor in dict.fromkeys(factors)]
    return e.f.branch(
        _holds_in_warp(e, are_ones),
        lambda: values,
        lambda: [numbers.apply("mul", value, factor) for value, factor in zip(values, factors, strict=True)],
    )


def _contracted(e: Emitter, op: ops.ElementwiseOp, args: Sequence[Sequence[Value]]) -> list[Value]:
    """`a * b + c`, `a * b - c` or `c - a * b`, as an `fma`."""
    side = 0 if contracted_factors(op.args[0]) else 1
    a, b = (spread(e, factor, op.result) for factor in contracted_factors(op.args[side]))
    c = args[1 - side]
    if op.fn.data == "sub" and side == 0:
        c = [numbers.apply("neg", value) for value in c]
    elif op.fn.data == "sub":
        a = [numbers.apply("neg", value) for value in a]
    return [numbers.apply("fma", *row) for row in zip(a, b, c, strict=True)]


def _shortcut_operands(op: ops.ElementwiseOp) -> Sequence[SSAValue]:
    """If the op selects `fma(x, slope, offset * factor)`, those four."""
    args = operands_if(op.args[1], "fma") if decided(op, "is_shortcut") else ()
    factors = operands_if(args[2], "mul") if args else ()
    return (*args[:2], *factors) if factors else ()


def _shortcut(e: Emitter, op: ops.ElementwiseOp, conditions: Sequence[Value], general: Sequence[Value]) -> list[Value]:
    """`where(condition, fma(x, slope, offset * factor), general)`, whose `general` is right everywhere, but dearer.

    It is computed only if the condition fails somewhere in the warp: LLVM sinks it into that side of a branch. The
    arithmetic of the shortcut stays after the branch, among its users, and takes no registers before. The rare side
    hands it finished results, and operands that leave those as they are.
    """
    xs, *others = (spread(e, arg, op.result) for arg in _shortcut_operands(op))
    shared = [list(dict.fromkeys(values)) for values in others]
    neutrals = [
        e.f.constant("float", number) for number, values in zip((1, -0.0, 1), shared, strict=True) for _ in values
    ]

    def rarely() -> list[Value]:
        run(e.f, "bar.warp.sync", -1)  # harmless, and it keeps LLVM from making selects of the branch
        return [*general, *neutrals]

    joined = iter(e.f.branch(_holds_in_warp(e, conditions), lambda: [*xs, *chain(*shared)], rarely))
    new_xs = [next(joined) for _ in xs]
    slopes, offsets, factors = ({value: next(joined) for value in values} for values in shared)
    return [
        numbers.apply("fma", x, slopes[slope], numbers.apply("mul", offsets[offset], factors[factor]))
        for x, slope, offset, factor in zip(new_xs, *others, strict=True)
    ]

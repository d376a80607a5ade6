"""The ops that need nothing from another thread: scalars, elementwise functions, `iota`, transposes and slices."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from xdsl.dialects import arith
from xdsl.ir import SSAValue

from phobos.codegen import numbers, positions, votes, whole_numbers
from phobos.codegen.elementary import ACCURATE, accurately
from phobos.codegen.emitter import Emitter, emits
from phobos.codegen.halves import packed_fma
from phobos.codegen.inline import emit_asm
from phobos.codegen.integer_quotients import divide_by_multiplying
from phobos.codegen.llvm import Value
from phobos.codegen.quotients import divide_by_reciprocals
from phobos.codegen.shared import SharedTile, moved
from phobos.codegen.to_integers import to_integers
from phobos.codegen.words import type_of
from phobos.ir.builder import constant_of
from phobos.ir.editing import contracted_factors
from phobos.ir.gpu import marks
from phobos.ir.gpu.ops import SpliceOp
from phobos.ir.tile import flags, ops
from phobos.ir.tile.functions import ASM
from phobos.ir.types import Shape, dtype_of, is_shared, is_tile, layout_of, shape_of
from phobos.layout.registers import Layout, points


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
    values = [first + point[axis] for point in layout.offsets(rank)]
    if not layout.cta:
        firsts = np.resize(points(layout.thread, rank)[:, axis], max(e.entry.threads, 128))  # a producer may have 128
        for value, point in zip(values, layout.offsets(rank), strict=True):
            e.provenance.record_iota(value, dtype_of(op.result), firsts + point[axis])
    return values


@emits(ops.TransposeOp)
def _transpose(e: Emitter, op: ops.TransposeOp) -> Any:
    source = e[op.source]
    return SharedTile(source.address, source.layout.transposed()) if is_shared(op.source) else source


def _registers_under(op: ops.ExtractSliceOp | ops.InsertSliceOp, part: SSAValue) -> list[int]:
    """For each register of the part, that of the whole."""
    starts = [int(start) for start in op.starts.get_values()]
    registers = layout_of(op.source).registers_at(len(starts))
    return [registers[tuple(map(operator.add, starts, point))] for point in layout_of(part).offsets(len(starts))]


@emits(ops.ExtractSliceOp)
def _extract_slice(e: Emitter, op: ops.ExtractSliceOp) -> list[Value]:
    return [e[op.source][register] for register in _registers_under(op, op.result)]


@emits(ops.InsertSliceOp)
def _insert_slice(e: Emitter, op: ops.InsertSliceOp) -> list[Value]:
    new = dict(zip(_registers_under(op, op.part), e[op.part], strict=True))
    return [new.get(register, value) for register, value in enumerate(e[op.source])]


@emits(SpliceOp)
def _splice(e: Emitter, op: SpliceOp) -> list[Value]:
    axis, run, by = (number.value.data for number in (op.axis, op.run, op.by))
    layout, rank = layout_of(op.result), len(shape_of(op.result))
    registers, values = layout.registers_at(rank), []
    for point in layout.offsets(rank):
        is_second = point[axis] % run + by >= run
        values.append(e[op.operands[is_second]][registers[moved(point, axis, by - run * is_second)]])
    return values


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
        results = _converted(e, op, args[0])
    elif fn == "bitcast":
        results = [value.cast("bitcast", type_of(dtype)) for value in args[0]]
    elif e.entry.precise and fn in ACCURATE:
        results = [accurately(fn, *row) for row in zip(*args, strict=True)]
    elif fn.startswith(ASM):
        results = emit_asm(e, op, args)
    elif flags.APPROXIMATE.of(op):
        results = [
            numbers.divide_approximately(a, b, flags.DIVISOR_AT_LEAST_ONE.of(op)) for a, b in zip(*args, strict=True)
        ]
    elif marks.SHARED_DIVISOR.of(op) and not dtype.is_float:
        results = [divide_by_multiplying(fn, a, b) for a, b in zip(*args, strict=True)]
    elif marks.SHARED_DIVISOR.of(op):
        results = divide_by_reciprocals(args[0], args[1], marks.WHOLE_DIVIDEND.of(op))
    elif flags.NEVER_SUBNORMAL.of(op):
        results = [numbers.root_of_normal(fn, value) for value in args[0]]
    elif flags.USUALLY_BY_ONE.of(op):
        results = votes.scale_unless_by_one(e, *(args if shape_of(op.args[0]) == shape_of(op.result) else args[::-1]))
    elif fn == "select" and (operands := votes.shortcut_operands(op)):
        results = votes.shortcut(e, args[0], [spread(e, operand, op.result) for operand in operands], args[2])
    elif fn in ("add", "sub") and any(map(contracted_factors, op.args)):
        results = _contracted(e, op, args)
    elif flags.CONTRACT.of(op):
        results = [numbers.apply("contracted mul", a, b) for a, b in zip(*args, strict=True)]
    elif flags.ON_POSITIONS.of(op):
        results = positions.compare(e, op, *args)
    elif fn == "distance":
        results = [positions.distance(e, op, a, b) for a, b in zip(*args, strict=True)]
    else:
        results = [numbers.apply(fn, *row) for row in zip(*args, strict=True)]
    if run := marks.ALIKE_RUN.get(op):
        results = positions.by_runs(op, results, run)
    if flags.USUALLY_TRUE.of(op):
        votes.vote_on_sizes(e, op, results, args[0], args[1][0])
    typed = list(zip(args, map(dtype_of, op.args), strict=True))
    e.provenance.record(fn, results, dtype, typed, tuple(shape_of(arg) != shape_of(op.result) for arg in op.args))
    return results if is_tile(op.result) else results[0]


def _converted(e: Emitter, op: ops.ElementwiseOp, values: Sequence[Value]) -> list[Value]:
    source, target = dtype_of(op.args[0]), dtype_of(op.result)
    by_bits = whole_numbers.convert(e, values, source, target) if is_tile(op.result) and target.is_float else None
    fused = by_bits or (None if e.entry.precise else packed_fma(e, op, spread))
    return fused or to_integers(e, op, spread) or numbers.convert(values, source, target, e.target)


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

"""The ops that compute: constants, elementwise functions and dots."""

from __future__ import annotations

import numpy as np
from xdsl.dialects import arith
from xdsl.ir import SSAValue

from phobos.contract import GRID_AXES
from phobos.dtypes import F32, I8
from phobos.ir.builder import constant_of
from phobos.ir.editing import contracted_factors
from phobos.ir.tile import ops, shapes
from phobos.ir.types import dtype_of, padded_shape, shape_of
from phobos.reference import numbers
from phobos.reference.cta import Action, Cta, action
from phobos.reference.numbers import Array


@action(arith.ConstantOp)
def _constant(op: arith.ConstantOp) -> Action:
    number = dtype_of(op.result).numpy.type(constant_of(op.result))
    return lambda cta: number


@action(ops.ContextOp)
def _context(op: ops.ContextOp) -> Action:
    kind, (group, _, axis) = dtype_of(op.result).numpy, op.field.data.partition(".")
    if axis:
        return lambda cta: kind.type((cta.block if group == "block" else cta.launch.grid)[GRID_AXES.index(axis)])
    size, count = {"thread": (1, 1024), "warp": (32, 32), "lane": (1, 32)}[group]
    return lambda cta: np.arange(cta.threads, dtype=kind) // size % count


@action(ops.ExtentOp)
def _extent(op: ops.ExtentOp) -> Action:
    return lambda cta: dtype_of(op.result).numpy.type(cta.launch.extents[op.extent.data])


@action(ops.ElementwiseOp)
def _elementwise(op: ops.ElementwiseOp) -> Action:
    function, shape = numbers.function(op.fn.data, dtype_of(op.result)), shape_of(op.result)
    if op.fn.data in ("add", "sub") and any(map(contracted_factors, op.args)):
        return _contracted(op)
    if not shape or shape in map(shape_of, op.args):
        return lambda cta, *args: function(*args)
    return lambda cta, *args: np.broadcast_to(function(*args), shape)


def _contracted(op: ops.ElementwiseOp) -> Action:
    """A sum with a product that is `tile.contract` rounds once, and so cannot overflow in between."""
    side = 0 if contracted_factors(op.args[0]) else 1
    factors, subtracts, shape = contracted_factors(op.args[side]), op.fn.data == "sub", shape_of(op.result)

    def run(cta: Cta, *args: Array) -> Array:
        (a, b), other = (cta.values[factor] for factor in factors), args[1 - side]
        if subtracts:
            a, other = (a, -other) if side == 0 else (-a, other)
        total = numbers.fma(a, b, other)
        return np.broadcast_to(total, shape) if shape else total

    return run


@action(ops.IotaOp)
def _iota(op: ops.IotaOp) -> Action:
    positions = np.indices(shape_of(op.result), np.int32)[op.axis.value.data]
    return lambda cta: positions


@action(ops.TransposeOp)
def _transpose(op: ops.TransposeOp) -> Action:
    return lambda cta, source: source.transpose(op.order)


@action(shapes.FlipOp)
def _flip(op: shapes.FlipOp) -> Action:
    return lambda cta, source: np.flip(source, op.axis.value.data)


@action(shapes.ConcatOp)
def _concat(op: shapes.ConcatOp) -> Action:
    sizes = [padded_shape(part, len(shape_of(op.result))) for part in op.parts]
    return lambda cta, *parts: np.concatenate(list(map(np.reshape, parts, sizes)), op.axis.value.data)


@action(ops.ReshapeOp)
def _reshape(op: ops.ReshapeOp) -> Action:
    return lambda cta, source: source.reshape(shape_of(op.result))


def _subscripts(op: ops.ExtractSliceOp | ops.InsertSliceOp, part: SSAValue) -> tuple[slice, ...]:
    starts, shape = map(int, op.starts.get_values()), padded_shape(part, len(op.starts))
    return tuple(slice(start, start + length) for start, length in zip(starts, shape, strict=True))


@action(ops.ExtractSliceOp)
def _extract_slice(op: ops.ExtractSliceOp) -> Action:
    key = _subscripts(op, op.result)
    return lambda cta, source: source[key].reshape(shape_of(op.result))


@action(ops.InsertSliceOp)
def _insert_slice(op: ops.InsertSliceOp) -> Action:
    key = _subscripts(op, op.part)

    def run(cta: Cta, source: Array, part: Array) -> Array:
        result = np.array(source)
        result[key] = part
        return result

    return run


@action(ops.DotOp)
def _dot(op: ops.DotOp) -> Action:
    total, operands = dtype_of(op.result), dtype_of(op.a)
    # BLAS is far faster than NumPy's integer matmul, and sums of products of bytes are exact in `f64`.
    through = np.dtype(np.float64) if operands == I8 else F32.numpy if operands.is_narrow else operands.numpy

    def run(cta: Cta, a: Array, b: Array, acc: Array) -> Array:
        if op.tf32:
            a, b = numbers.round_to_tf32(a), numbers.round_to_tf32(b)
        product = a.astype(through) @ b.astype(through)
        if op.negate:
            product = -product
        return (acc + (product if total.is_float else product.astype(np.int64))).astype(total.numpy)

    return run

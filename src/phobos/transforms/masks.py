"""Tests a condition on `iota` once for a whole tile.

A comparison holds everywhere if it holds between the greatest element of one side and the least of the other. Those
follow from the corners of each step of arithmetic, provided that no step wraps. Where `Bounds` cannot prove that of a
32-bit step, its corners are computed in 64 bits, and the test also asks that they fit.
"""

from __future__ import annotations

from functools import partial, reduce

from xdsl.ir import SSAValue

from phobos.analysis.bounds import Bounds
from phobos.dtypes import I32, I64
from phobos.frozen import frozen
from phobos.ir.builder import Builder
from phobos.ir.editing import closure, operands_if
from phobos.ir.tile import flags, ops
from phobos.ir.tile.intervals import Interval
from phobos.ir.types import dtype_of, is_tile, shape_of

STEPS = ("copy", "convert", "add", "sub", "mul", "min", "max")
MOST_STEPS = 64  # in a condition. The test for a longer one would not be cheap.
FEW_STEPS = 8  # in one side. So few cannot add up `iota`s to 2^30.


@frozen
class _Corners:
    """An integer tile's least and greatest element, if all the `conditions` hold."""

    least: SSAValue
    most: SSAValue
    conditions: tuple[SSAValue, ...] = ()


def always(builder: Builder, condition: SSAValue, truth: bool = True) -> SSAValue | None:
    """A scalar that, if it is true, says that every element has this truth. None if there is no cheap one."""
    if len(_tiles_under(condition)) > MOST_STEPS:
        return None
    return _Tester(builder).always(condition, truth)


def _tiles_under(value: SSAValue) -> list[SSAValue]:
    def sources(tile: SSAValue) -> list[SSAValue]:
        args = operands_if(tile, *STEPS, "and", "or", "not", "lt", "le", "gt", "ge")
        return [arg for arg in args if is_tile(arg)]

    return list(closure([value], sources))


class _Tester:
    def __init__(self, builder: Builder) -> None:
        self.builder, self.bounds = builder, Bounds()
        self._tests: dict[tuple[SSAValue, bool], SSAValue | None] = {}
        self._corners: dict[SSAValue, _Corners | None] = {}

    def always(self, condition: SSAValue, truth: bool) -> SSAValue | None:
        if (condition, truth) not in self._tests:
            self._tests[condition, truth] = self._build_test(condition, truth)
        return self._tests[condition, truth]

    def _build_test(self, condition: SSAValue, truth: bool) -> SSAValue | None:
        builder, op = self.builder, condition.owner
        if not is_tile(condition):
            return condition if truth else builder.elementwise("not", condition)
        if not isinstance(op, ops.ElementwiseOp):
            return None
        fn = op.fn.data
        if fn in ("copy", "not"):
            return self.always(op.args[0], truth == (fn == "copy"))
        if fn in ("and", "or"):
            a, b = (self.always(arg, truth) for arg in op.args)
            return a and b and builder.elementwise("and" if (fn == "and") == truth else "or", a, b)
        if fn not in ("lt", "le", "gt", "ge"):
            return None
        low, high = map(self.corners, op.args if (fn[0] == "l") == truth else op.args[::-1])
        if not low or not high:
            return None
        conditions = dict.fromkeys(low.conditions + high.conditions)
        is_short = all(len(_tiles_under(arg)) <= FEW_STEPS for arg in op.args)
        if not conditions and is_short and dtype_of(op.args[0]) == I32:
            flags.ON_POSITIONS.set(op)
        test = builder.elementwise("lt" if (fn[1] == "t") == truth else "le", low.most, high.least)
        return reduce(partial(builder.elementwise, "and"), conditions, test)

    def corners(self, value: SSAValue) -> _Corners | None:
        if value not in self._corners:
            self._corners[value] = self._build_corners(value)
        return self._corners[value]

    def _build_corners(self, value: SSAValue) -> _Corners | None:
        builder, op, dtype = self.builder, value.owner, dtype_of(value)
        if dtype not in (I32, I64):
            return None
        if not is_tile(value):
            return _Corners(value, value)
        if isinstance(op, ops.IotaOp):
            last = shape_of(value)[op.axis.value.data] - 1
            return _Corners(builder.constant(0, dtype), builder.constant(last, dtype))
        args = [found for arg in operands_if(value, *STEPS) if (found := self.corners(arg))]
        if not isinstance(op, ops.ElementwiseOp) or len(args) < len(op.args):
            return None
        conditions = tuple(dict.fromkeys(condition for arg in args for condition in arg.conditions))
        ends = [(arg.least, arg.most) for arg in args]
        if self.bounds.cannot_overflow(op):
            least, most = self._apply(op.fn.data, ends)
        elif dtype == I32:
            wide = [(builder.convert(least, I64), builder.convert(most, I64)) for least, most in ends]
            least, most = self._apply(op.fn.data, wide)
            conditions += (
                builder.elementwise("ge", least, builder.constant(Interval.of(I32).low, I64)),
                builder.elementwise("le", most, builder.constant(Interval.of(I32).high, I64)),
            )
        else:
            return None
        return _Corners(builder.convert(least, dtype), builder.convert(most, dtype), conditions)

    def _apply(self, fn: str, args: list[tuple[SSAValue, SSAValue]]) -> tuple[SSAValue, SSAValue]:
        if len(args) == 1:
            return args[0]
        apply, (a, b) = self.builder.elementwise, args
        if fn != "mul":
            b = b[::-1] if fn == "sub" else b
            return apply(fn, a[0], b[0]), apply(fn, a[1], b[1])
        products = [apply("mul", x, y) for x in a for y in b]
        return reduce(partial(apply, "min"), products), reduce(partial(apply, "max"), products)

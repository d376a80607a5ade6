"""Compares positions exactly, although `iota` has 32 bits and the index may have 64.

    col + iota(1) <= row + iota(0)    is emitted as    iota(1) <= iota(0) + distance(row, col)

The scalars meet once, in 64 bits. Their distance stops at a number that no sum of `iota`s reaches, so the
elements are compared in 32 bits and nothing wraps.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import field
from functools import partial, reduce

from xdsl.ir import SSAValue

from phobos.check.context import Context
from phobos.check.values import Constant, Iota, Mapped, Scalar, Value
from phobos.dtypes import I32, I64
from phobos.frozen import frozen
from phobos.ir.tile.functions import FARTHEST

MOST_SCALARS = 16


@frozen
class _Position:
    """A constant, plus multiples of `iota`s, plus 64-bit scalars with their signs."""

    constant: int = 0
    iotas: Mapping[tuple[int, int], int] = field(default_factory=dict)  # by axis and size
    scalars: tuple[tuple[SSAValue, int], ...] = ()

    def __add__(self, other: _Position) -> _Position:
        iotas = {key: self.iotas.get(key, 0) + other.iotas.get(key, 0) for key in {**self.iotas, **other.iotas}}
        return _Position(self.constant + other.constant, iotas, self.scalars + other.scalars)

    def __mul__(self, factor: int) -> _Position:
        iotas = {key: scale * factor for key, scale in self.iotas.items()}
        return _Position(self.constant * factor, iotas, tuple((ssa, sign * factor) for ssa, sign in self.scalars))

    @property
    def reach(self) -> int:
        """The most that the `iota`s add or take away."""
        return sum(abs(scale) * (size - 1) for (_, size), scale in self.iotas.items())


def compare(
    cx: Context, parts: Iterable[Value], shape: tuple[int, ...], starts: Mapping[int, Value]
) -> SSAValue | None:
    """The last of `parts`, a comparison in 64 bits, if both of its sides are positions in the frame `shape`."""
    *operands, test = parts
    assert isinstance(test, Mapped)
    found: dict[Value, _Position] = {}
    for part in operands:
        position = _of_iota(cx, part, shape, starts) if isinstance(part, Iota) else _of_part(part, found)
        if position is None or len(position.scalars) > MOST_SCALARS or position.reach >= FARTHEST // 4:
            return None
        if part.held == I32 and abs(position.constant) >= FARTHEST:  # this sum may be meant to wrap
            return None
        found[part] = position
    left, right = (found[arg] for arg in test.args)
    if not left.scalars and not right.scalars and max(abs(left.constant), abs(right.constant)) < FARTHEST:
        return None

    build, fn = cx.builder, test.fn
    if not left.iotas:
        left, right, fn = right, left, {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}.get(fn, fn)
    edge = build.elementwise("distance", _scalar_part(cx, right), _scalar_part(cx, left), dtype=I32)
    if right.iotas:
        edge = build.elementwise("add", _tile_part(cx, right), edge)
    return build.elementwise(fn, _tile_part(cx, left), edge)


def _of_iota(cx: Context, iota: Iota, shape: tuple[int, ...], starts: Mapping[int, Value]) -> _Position | None:
    axis = iota.axis - len(shape) if iota.axis >= 0 else iota.axis
    along = _Position(iotas={(axis, shape[axis]): 1})
    if axis not in starts:
        return along
    return along + _Position(scalars=((cx.ssa(starts[axis]), 1),)) if starts[axis].held == I64 else None


def _of_part(part: Value, found: Mapping[Value, _Position]) -> _Position | None:
    if part.held not in (I32, I64):
        return None
    if isinstance(part, Constant):
        return _Position(int(part.number))
    if isinstance(part, Scalar):
        return _Position(scalars=((part.ssa, 1),)) if part.held == I64 else None
    if not isinstance(part, Mapped):
        return None
    match part.fn, [found[arg] for arg in part.args]:
        case "convert", [a] if part.held == I64:
            return a
        case "add", [a, b]:
            return a + b
        case "sub", [a, b]:
            return a + b * -1
        case "neg", [a]:
            return a * -1
        # A multiple of a run-time number is more likely a hash than a position.
        case "mul", [a, b] if not (a.scalars or b.scalars or (a.iotas and b.iotas)):
            return a * b.constant if a.iotas else b * a.constant
    return None


def _scalar_part(cx: Context, position: _Position) -> SSAValue:
    total = cx.builder.constant(position.constant, I64)
    for scalar, sign in position.scalars:
        total = cx.builder.elementwise("add" if sign > 0 else "sub", total, scalar)
    return total


def _tile_part(cx: Context, position: _Position) -> SSAValue:
    build, terms = cx.builder, []
    for (axis, size), scale in position.iotas.items():
        iota = build.iota(axis, size)
        term = iota if abs(scale) == 1 else build.elementwise("mul", iota, build.constant(abs(scale), I32))
        terms.append((term, scale >= 0))
    added = [term for term, is_added in terms if is_added] or [build.constant(0, I32)]
    total = reduce(partial(build.elementwise, "add"), added)
    return reduce(partial(build.elementwise, "sub"), (term for term, is_added in terms if not is_added), total)

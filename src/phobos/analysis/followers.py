"""Finds the tiles that a loop carries along with a running maximum, so that parts of the loop can be merged later.

    higher = max(top, rowmax(s))                                      better = x > best
    total = total * exp(top - higher) + rowsum(exp(s - higher))       at = where(better, here, at)
    top = higher                                                      best = max(best, x)

On the left, `total * exp(top)` is a plain sum, whatever `top` is. So two parts' totals add up once they are scaled to
one `top`, which is how flash decoding merges them. On the right, a later part's `at` wins only if its `best` is better.

Every use of the maximum is accounted for, so nothing else in the loop can tell from which one a part has started.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal

from xdsl.dialects import scf
from xdsl.ir import Operation, SSAValue

from phobos.dtypes import F32
from phobos.frozen import frozen
from phobos.ir.builder import constant_of
from phobos.ir.editing import (
    closure,
    defined_in,
    definer_of,
    is_pure,
    is_zero,
    operands_if,
    splat_of,
    terminator,
    users,
)
from phobos.ir.tile import ops
from phobos.ir.types import dtype_of, elements_of, is_tile, padded_shape, shape_of
from phobos.layout.registers import COL, ROW


@frozen
class Followers:
    """Tiles are named by their places among those that the loop carries."""

    leader: int
    combiner: str  # of the leader: `max` or `min`
    places: tuple[int, ...]
    # Sums have terms `exponential((x - leader) * factors)`. Without one, the followers are chosen with the leader.
    exponential: str | None = None
    factors: tuple[SSAValue, ...] = ()
    differences: tuple[ops.ElementwiseOp, ...] = ()  # each `x - leader`
    signs: tuple[SSAValue, ...] = ()  # scalars that must be positive at run time, for the leader to bound each `x`


def find_followers(loop: scf.ForOp, places: Sequence[int]) -> Followers | None:
    """If one of the tiles at these places leads, and all the others follow it."""
    carried = loop.body.block.args[1:]
    if not all(is_tile(carried[place]) and dtype_of(carried[place]).bits > 1 for place in places):
        return None
    for leader in places:
        others = tuple(place for place in places if place != leader)
        if others and (found := _chosen(loop, leader, others) or _Rescaling(loop, leader, others).find()):
            return found
    return None


def _chosen(loop: scf.ForOp, leader: int, places: tuple[int, ...]) -> Followers | None:
    """The comparison must be strict, or an empty part would win a tie. A first `best` of NaN would lose a step."""
    carried, end = loop.body.block.args[1:], terminator(loop.body.block)
    best, following, first = carried[leader], end.operands[leader], splat_of(loop.iter_args[leader])
    choices = [operands_if(end.operands[place], "select") for place in places]
    if first is None or math.isnan(first) or not all(choices):
        return None
    better = choices[0][0]
    sides = operands_if(better, "gt") or operands_if(better, "lt")[::-1]
    if best not in sides:
        return None
    combiner, rival = ("max", sides[0]) if sides[1] is best else ("min", sides[1])
    joined = operands_if(following, combiner)
    is_joined = best in joined and (rival in joined or rival is following)
    if not is_joined and list(operands_if(following, "select")) != [better, rival, best]:
        return None
    for place, (condition, _, old) in zip(places, choices, strict=True):
        is_private = old.has_one_use() and end.operands[place].has_one_use()
        if condition is not better or old is not carried[place] or not is_private:
            return None
    selects = {following.owner, *(end.operands[place].owner for place in places)}
    is_closed = (
        len(users(best)) == 2
        and len(users(following)) == 1 + (rival is following)
        and all(use.operation in selects and use.index == 0 for use in better.uses)
    )
    return Followers(leader, combiner, places) if is_closed else None


# What a value is to the running maximum. A `weight` and a `sum` are multiples of `exp(-higher)`.
_Role = Literal["top", "higher", "unset", "gap", "drop", "shrink", "old", "weight", "sum"]


class _Rescaling:
    """Gives a role to each value that depends on the leader or on a follower, and fails at an op that has none."""

    def __init__(self, loop: scf.ForOp, leader: int, places: tuple[int, ...]) -> None:
        self.loop, self.leader, self.places, self.block = loop, leader, places, loop.body.block
        carried, self.end = self.block.args[1:], terminator(self.block)
        self.top, self.higher = carried[leader], self.end.operands[leader]
        self.roles: dict[SSAValue, _Role] = {carried[place]: "old" for place in places}
        self.roles[self.top] = "top"
        self.place_of: dict[SSAValue, int] = {carried[place]: place for place in places}
        self.maxima = closure([self.higher], lambda value: operands_if(value, "max"))
        self.factors: dict[SSAValue, tuple[SSAValue, ...]] = {}  # of a gap or a drop
        self.exponentials: set[tuple[str, tuple[SSAValue, ...]]] = set()
        self.signs: list[SSAValue] = []
        self.differences: list[ops.ElementwiseOp] = []

    def find(self) -> Followers | None:
        if self.top not in self.maxima or any(dtype_of(value) != F32 for value in self.roles):
            return None
        for op in list(self.block.ops)[:-1]:
            if any(operand in self.roles for inner in op.walk() for operand in inner.operands):
                if op.regions or not (role := self._role_of(op)):
                    return None
                self.roles[op.results[0]] = role
        wanted = {self.leader: "higher", **dict.fromkeys(self.places, "sum")}
        for place, value in enumerate(self.end.operands):
            if self.roles.get(value) != wanted.get(place) or self.place_of.get(value, place) != place:
                return None
        if len(self.exponentials) != 1:
            return None
        return Followers(
            self.leader, "max", self.places, *self.exponentials.pop(), tuple(self.differences), tuple(self.signs)
        )

    def _role_of(self, op: Operation) -> _Role | None:
        roles = [self.roles.get(operand) for operand in op.operands]
        if isinstance(op, ops.ElementwiseOp):
            return self._on_the_maximum(op, roles) or self._in_an_exponent(op, roles) or self._linear(op, roles)
        if isinstance(op, ops.ReduceOp) and op.kind.data == "sum" and roles == ["weight"]:
            return "weight" if self._is_constant_along(op.axis.value.data) else None
        if isinstance(op, ops.TransposeOp | ops.ReshapeOp) and roles == ["weight"]:
            return "weight" if elements_of(self.top) == 1 else None
        if isinstance(op, ops.DotOp) and roles[:2] in (["weight", None], [None, "weight"]):
            if not self._is_constant_along(COL if roles[0] else ROW):
                return None
            if roles[2] == "sum":
                self.place_of[op.result] = self.place_of[op.acc]
                return "sum"
            return "weight" if roles[2] == "weight" or is_zero(op.acc) else None
        return None

    def _is_constant_along(self, axis: int) -> bool:
        return padded_shape(self.top, max(-axis, len(shape_of(self.top))))[axis] == 1

    def _on_the_maximum(self, op: ops.ElementwiseOp, roles: list[_Role | None]) -> _Role | None:
        """`max(top, ..)`, and the usual guard `where(higher == -inf, 0, higher)`."""
        fn = op.fn.data
        if fn == "max" and op.result in self.maxima and set(roles) == {"top", None}:
            return "higher" if op.result is self.higher else "top"
        if fn == "eq" and roles == ["higher", None] and splat_of(op.args[1]) == -math.inf:
            return "unset"
        return "higher" if fn == "select" and roles == ["unset", None, "higher"] else None

    def _in_an_exponent(self, op: ops.ElementwiseOp, roles: list[_Role | None]) -> _Role | None:
        """A `gap` is `x - higher`, and the `drop` is `top - higher`."""
        fn, args = op.fn.data, op.args
        if fn == "sub" and roles[1] == "higher" and (args[0] is self.top or (not roles[0] and self._bounds(args[0]))):
            self.factors[op.result] = ()
            self.differences.append(op)
            return "drop" if roles[0] else "gap"
        if (scaled := self._scaled(op.result)) and scaled[0] in self.factors:
            self.factors[op.result] = (*self.factors[scaled[0]], scaled[1])
            return self.roles[scaled[0]]
        if fn in ("exp", "exp2") and args[0] in self.factors:
            self.exponentials.add((fn, self.factors[args[0]]))
            return "shrink" if roles == ["drop"] else "weight"
        return None

    def _bounds(self, x: SSAValue) -> bool:
        """Whether the maximum takes in `x`. Else an exponential could overflow in a part that lacks the largest."""
        for value in map(_unguarded, self.maxima):
            if x in closure([value], _maximized):
                return True
            ours, theirs = self._scaled(x), self._scaled(value)
            if ours and theirs and ours[1] is theirs[1] and ours[0] in closure([theirs[0]], _maximized):
                self.signs += [ours[1]] if constant_of(ours[1]) is None else []
                return True
        return False

    def _scaled(self, value: SSAValue) -> tuple[SSAValue, SSAValue] | None:
        """The tile and the scalar that it is the product of, if that is positive or the same in all iterations.

        A scalar of unknown sign needs a maximum that starts at -inf, as a part's does.
        """
        args = operands_if(value, "mul")
        if sum(map(is_tile, args)) != 1:
            return None
        factor, tile = sorted(args, key=is_tile)
        if (number := constant_of(factor)) is not None:
            return (tile, factor) if 0 < number < math.inf else None
        is_fixed = all(is_pure(definer_of(part)) for part in closure([factor]) if defined_in(self.loop, part))
        return (tile, factor) if is_fixed and splat_of(self.loop.iter_args[self.leader]) == -math.inf else None

    def _linear(self, op: ops.ElementwiseOp, roles: list[_Role | None]) -> _Role | None:
        fn, args = op.fn.data, op.args
        is_sum = (fn, set(roles)) in (("mul", {"old", "shrink"}), ("add", {"sum", "weight"}))
        if is_sum:
            self.place_of[op.result] = next(self.place_of[arg] for arg in args if arg in self.place_of)
            return "sum"
        if fn == "select":
            is_linear = not roles[0] and all(self.roles.get(arg) == "weight" or is_zero(arg) for arg in args[1:])
        elif fn in ("add", "sub", "neg", "copy", "convert"):
            is_linear = set(roles) == {"weight"} and dtype_of(op.result).is_float
        else:
            is_linear = (fn == "mul" and set(roles) == {"weight", None}) or (fn, roles) == ("div", ["weight", None])
        return "weight" if is_linear else None


def _unguarded(value: SSAValue) -> SSAValue:
    """The `x` of `where(x == -inf, .., x)`, which is no larger. Any other value is itself."""
    guard = operands_if(value, "select")
    test = operands_if(guard[0], "eq") if guard else ()
    return guard[2] if test and test[0] is guard[2] and splat_of(test[1]) == -math.inf else value


def _maximized(value: SSAValue) -> Sequence[SSAValue]:
    op = value.owner
    return [op.source] if isinstance(op, ops.ReduceOp) and op.kind.data == "max" else ()

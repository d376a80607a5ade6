"""Proves that two accesses to a tensor never bring two different CTAs of a persistent grid to one element.

On some axis, each position is `step * ctx.block.x + [low, high)` plus a multiple of `step * blocks`,
as when work is dealt out by `range(ctx.block.x, U, ctx.blocks.x)`. If both accesses have that step and their
ranges fit in it together, every position belongs to one CTA.

That argument takes each axis alone, and integers that do not wrap. So two accesses that pass it are still in doubt
if one is a run that may start past its row, or if a position may wrap and land in another CTA's share.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from enum import IntEnum

from xdsl.dialects import scf
from xdsl.ir import Block, BlockArgument, Operation, SSAValue

from phobos.frozen import frozen
from phobos.intmath import cdiv, round_up
from phobos.ir.builder import constant_of
from phobos.ir.tile import ops, threads
from phobos.ir.tile.quantized import LinesOp
from phobos.ir.types import dtype_of, memory_of
from phobos.ir.walking import enclosing
from phobos.quant.products import GROUP

ONE, BLOCK = "1", "block.x"
MOST_UNIT_ELEMENTS = 2**16  # a loop that deals out larger units than this is not trusted to stop before it wraps
_Run = threads.GetRunOp | threads.SetRunOp
_Addressed = ops.SliceOp | ops.GetOp | ops.SetOp | threads.AtomicOp | LinesOp | _Run
Sum = Counter[Hashable]  # coefficients by atom; the constant is that of ONE


class Sharing(IntEnum):
    """Whether two CTAs may meet at an element."""

    NEVER = 0
    DOUBTFUL = 1  # only if a position wraps, or a run starts past its row
    POSSIBLE = 2


@frozen
class _Reach:
    """The positions `step * block + fixed + [low, high)`, each plus any multiple of each of `strides`."""

    step: int
    low: int
    high: int
    strides: tuple[int, ...]
    fixed: frozenset[tuple[Hashable, int]]  # terms that are the same throughout the launch
    is_counted: bool  # each stride is multiplied by a loop's counter or a thread's number, and not by data


def _plus(a: Sum, b: Sum, factor: int = 1) -> Sum:
    return Sum({atom: scale for atom in a.keys() | b.keys() if (scale := a[atom] + b[atom] * factor)})


def _number(form: Sum) -> int | None:
    return form[ONE] if form.keys() <= {ONE} else None


def _is_renumbered(memory: SSAValue) -> bool:
    """Whether offsets into this view are not positions in its tensor."""
    while isinstance(memory.owner, ops.WindowOp):
        memory = memory.owner.memory
    return isinstance(memory.owner, ops.ViewOp)


class Ownership:
    def __init__(self, body: Block, blocks: int, threads: int) -> None:
        self.blocks = blocks
        self._forms: dict[SSAValue, Sum] = {}
        # Atoms that run from 0 to below a limit.
        self._limits: dict[Hashable, int] = {"thread": threads, "warp": threads // 32, "lane": 32}
        self._counters: set[Hashable] = set(self._limits)
        for op in body.walk():  # in order, so that a long chain needs no deep recursion
            if isinstance(op, ops.ElementwiseOp) and dtype_of(op.result).kind == "int":
                self._form(op.result)

    def _form(self, value: SSAValue) -> Sum:
        if value not in self._forms:
            self._forms[value] = self._derive(value)
        return self._forms[value]

    def _derive(self, value: SSAValue) -> Sum:
        op, number = value.owner, constant_of(value)
        if isinstance(number, int):
            return _plus(Sum(), Sum({ONE: number}))
        if isinstance(op, ops.ContextOp):
            return Sum({op.field.data: 1})
        if isinstance(op, ops.ExtentOp):
            return Sum({("fixed", op.extent.data): 1})
        if isinstance(value, BlockArgument) and isinstance(loop := value.block.parent_op(), scf.ForOp):
            step, length = _number(self._form(loop.step)), _number(_plus(self._form(loop.ub), self._form(loop.lb), -1))
            if value.index == 0 and step:
                self._counters.add(value)
                if length is not None and length >= 0:  # an end below the start may have wrapped to far above it
                    self._limits[value] = max(1, cdiv(length, step))
                return _plus(self._form(loop.lb), Sum({value: step}))
        if isinstance(value, BlockArgument) and value.block.parent_op() is None:
            return Sum({("fixed", value): 1})
        if isinstance(op, ops.ElementwiseOp) and op.fn.data in ("add", "sub", "mul"):
            a, b = map(self._form, op.args)
            if op.fn.data != "mul":
                return _plus(a, b, 1 if op.fn.data == "add" else -1)
            for form, factor in (a, _number(b)), (b, _number(a)):
                if factor is not None:
                    return _plus(Sum(), form, factor)
        return Sum({value: 1})

    def _length(self, op: _Addressed, axis: int) -> int | None:
        """How many positions from its offset on the op may touch. None if it is not bounded by a constant."""
        if isinstance(op, ops.SliceOp):
            return op.lengths[axis]
        if isinstance(op, _Run) and axis == op.axis.value.data:
            return op.length
        if isinstance(op, LinesOp) and axis == op.axes[0]:
            return round_up(op.count, GROUP) if op.grouped else op.count
        if isinstance(op, LinesOp) and axis == op.axes[1]:
            return None if op.grouped else _number(self._form(op.length))  # grouped blocks lie all over their rows
        return 1

    def _reach(self, op: _Addressed, axis: int) -> _Reach | None:
        form, length = self._form(op.offsets[axis]), self._length(op, axis)
        if length is None:
            return None
        low, high, strides, fixed = form[ONE], form[ONE] + max(length, 1), [], set()
        is_counted = True
        for atom, scale in form.items():
            if atom in self._limits and (form[BLOCK] == 0 or scale % (form[BLOCK] * self.blocks)):
                far = scale * (self._limits[atom] - 1)
                low, high = low + min(far, 0), high + max(far, 0)
            elif isinstance(atom, tuple):
                fixed.add((atom, scale))
            elif atom not in (ONE, BLOCK):
                strides.append(scale)
                is_counted &= atom in self._counters
        return _Reach(form[BLOCK], low, high, tuple(strides), frozenset(fixed), is_counted)

    def _ends(self, reach: _Reach) -> tuple[int, int]:
        """The lowest position over all CTAs and one past the highest, less the strides and the fixed terms."""
        far = reach.step * (self.blocks - 1)
        return reach.low + min(0, far), reach.high + max(0, far)

    def _only_block(self, op: Operation) -> int | None:
        """The one CTA that gets here, as under `if ctx.block.x == 0`."""
        for outer in enclosing(op):
            test = outer.cond.owner if isinstance(outer, scf.IfOp) and outer.true_region.is_ancestor(op) else None
            if isinstance(test, ops.ElementwiseOp) and test.fn.data == "eq":
                gap = _plus(self._form(test.args[0]), self._form(test.args[1]), -1)
                if gap.keys() <= {ONE, BLOCK} and abs(gap[BLOCK]) == 1:
                    return -gap[ONE] * gap[BLOCK]
        return None

    def sharing(self, a: Operation, b: Operation) -> Sharing:
        only_block = self._only_block(a)
        if self.blocks == 1 or (only_block is not None and only_block == self._only_block(b)):
            return Sharing.NEVER
        if not isinstance(a, _Addressed) or not isinstance(b, _Addressed):
            return Sharing.POSSIBLE
        if _is_renumbered(a.memory) or _is_renumbered(b.memory):
            return Sharing.POSSIBLE
        by_axis = [self._on_axis(a, b, axis) for axis in range(len(a.offsets))]
        if not (self._may_leave_row(a) or self._may_leave_row(b)):
            return min(by_axis, default=Sharing.POSSIBLE)
        rows = [[_number(self._form(offset)) for offset in op.offsets[:-1]] for op in (a, b)]
        is_one_row = all(self._length(op, axis) == 1 for op in (a, b) for axis in range(len(rows[0])))
        if is_one_row and rows[0] == rows[1] and None not in rows[0]:  # then the last axis numbers all elements
            return by_axis[-1]
        return max(min(by_axis), Sharing.DOUBTFUL)

    def _may_leave_row(self, op: _Addressed) -> bool:
        *leading, width = memory_of(op.memory).shape or (1,)
        if not isinstance(op, _Run) or op.axis.value.data != len(leading) or all(size == 1 for size in leading):
            return False
        reach = self._reach(op, len(leading))
        if not reach or reach.strides or reach.fixed:
            return True
        last_start = self._ends(reach)[1] - op.length
        return last_start >= (width if isinstance(width, int) else 1)

    def _on_axis(self, first: _Addressed, second: _Addressed, axis: int) -> Sharing:
        a, b = self._reach(first, axis), self._reach(second, axis)
        if not a or not b or a.fixed != b.fixed:
            return Sharing.POSSIBLE
        modulus = 2 ** min(dtype_of(op.offsets[axis]).bits for op in (first, second))
        (a_low, a_high), (b_low, b_high) = self._ends(a), self._ends(b)
        wraps = max(a_high, b_high) - min(a_low, b_low) > modulus
        strides, period = a.strides + b.strides, a.step * self.blocks
        is_apart = not strides and (a_high <= b_low or b_high <= a_low)
        fits = a.step == b.step and max(a.high, b.high) - min(a.low, b.low) <= abs(a.step)
        if not (is_apart or (fits and all(stride % period == 0 for stride in strides))):
            return Sharing.POSSIBLE
        if strides and modulus % period:  # wrapping would change which CTA a position belongs to
            is_modest = modulus > 2**32 or max(map(abs, strides)) <= MOST_UNIT_ELEMENTS * self.blocks
            wraps |= not (a.is_counted and b.is_counted and is_modest)
        return Sharing.DOUBTFUL if wraps else Sharing.NEVER

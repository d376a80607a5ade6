"""How a property spreads through the values of a checked kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from xdsl.dialects import scf
from xdsl.ir import Block, Operation, SSAValue

from phobos.frozen import frozen
from phobos.ir.walking import blocks_of, enclosing


def end_of(block: Block) -> Sequence[SSAValue]:
    assert block.last_op
    return block.last_op.operands


def controls(op: Operation) -> Sequence[SSAValue]:
    """The values that decide how often the blocks of a branch or a loop run."""
    if isinstance(op, scf.WhileOp):
        return end_of(op.before_region.block)[:1]
    return op.operands[: 3 if isinstance(op, scf.ForOp) else 1]


def _definitions(op: Operation) -> Iterator[tuple[SSAValue, list[SSAValue]]]:
    """Each value that the op defines, with those that it is made from or chosen by."""
    if isinstance(op, scf.IfOp):
        for result, *sides in zip(op.results, *map(end_of, blocks_of(op)), strict=True):
            yield result, [op.cond, *sides]
    elif isinstance(op, scf.ForOp):
        counter, *carried = op.body.block.args
        yield counter, [op.lb, op.step]
        for arg, result, first, last in zip(carried, op.results, op.iter_args, end_of(op.body.block), strict=True):
            yield arg, [first, last]
            yield result, [arg, *controls(op)]
    elif isinstance(op, scf.WhileOp):
        before, after = blocks_of(op)
        test, *passed = end_of(before)
        for arg, first, last in zip(before.args, op.operands, end_of(after), strict=True):
            yield arg, [first, last]
        for arg, result, value in zip(after.args, op.results, passed, strict=True):
            yield arg, [value]
            yield result, [value, test]
    else:
        for result in op.results:
            yield result, list(op.operands)


@frozen
class Mark:
    """How much of a property a value has, and the op that first gave it that."""

    level: int = 0
    origin: Operation | None = None


class Marks:
    """A value has the highest mark among those it is made from, unless `rule(op, value, that mark, self)` differs."""

    def __init__(self, body: Block, rule: Callable[[Operation, SSAValue, Mark, Marks], Mark]) -> None:
        self._marks: dict[SSAValue, Mark] = {}
        steps = [(op, *definition) for op in body.walk() for definition in _definitions(op)]
        changed = True
        while changed:
            changed = False
            for op, value, sources in steps:
                mark = rule(op, value, self.highest(sources), self)
                if mark.level > self[value].level:
                    self._marks[value], changed = mark, True

    def __getitem__(self, value: SSAValue) -> Mark:
        return self._marks.get(value, _UNMARKED)

    def highest(self, values: Sequence[SSAValue]) -> Mark:
        return max(map(self.__getitem__, values), key=lambda mark: mark.level, default=_UNMARKED)

    def control(self, op: Operation) -> tuple[Mark, Operation | None]:
        """The highest mark of what decides whether `op` runs, and the branch or loop that has it."""
        found = [(self.highest(controls(outer)), outer) for outer in enclosing(op)]
        return max(found[::-1], key=lambda pair: pair[0].level, default=(_UNMARKED, None))


_UNMARKED = Mark()

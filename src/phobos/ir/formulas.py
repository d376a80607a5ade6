"""Writes a kernel's integer arithmetic as a formula that a launcher can evaluate."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence

from xdsl.ir import SSAValue

from phobos.contract import Formula
from phobos.ir.builder import constant_of
from phobos.ir.tile import ops
from phobos.ir.walking import post_order
from phobos.limits import MAX_FORMULA, MAX_FORMULA_DEPTH

_OPERATORS = ("add", "sub", "mul", "div", "min", "max")


def _operands(value: SSAValue) -> Sequence[SSAValue]:
    op = value.owner
    return op.args if isinstance(op, ops.ElementwiseOp) and op.fn.data in _OPERATORS else ()


def is_too_long(value: SSAValue) -> bool:
    """A formula is a tree, so it spells out a value each time that it is used."""
    operators, depths = Counter[SSAValue](), Counter[SSAValue]()
    for part in post_order([value], _operands):
        if args := _operands(part):
            operators[part] = 1 + sum(operators[arg] for arg in args)
            depths[part] = 1 + max(depths[arg] for arg in args)
    return operators[value] > MAX_FORMULA or depths[value] > MAX_FORMULA_DEPTH


def to_formula(
    value: SSAValue,
    leaf: Callable[[SSAValue], Formula | None],
    quotient: Callable[[SSAValue, Formula, Formula], Formula | None],
) -> Formula | None:
    """None if it is too long, or if `leaf` or `quotient` has none for a part.

    `leaf` gets what is neither a constant nor arithmetic. `quotient` gets a dividend, and the formulas of both sides.
    """
    if is_too_long(value):
        return None
    found: dict[SSAValue, Formula] = {}
    for part in post_order([value], _operands):
        op, number, sides = part.owner, constant_of(part), [found[arg] for arg in _operands(part)]
        formula: Formula | None
        if not isinstance(op, ops.ElementwiseOp) or not sides:
            formula = number if isinstance(number, int) else leaf(part)
        elif op.fn.data == "div":
            formula = quotient(op.args[0], *sides)
        else:
            formula = [op.fn.data, *sides]
        if formula is None:
            return None
        found[part] = formula
    return found[value]

"""Tests that two sizes agree, as early as they are known: when compiling, at launch, or else in the kernel."""

from __future__ import annotations

from xdsl.dialects.builtin import StringAttr
from xdsl.ir import SSAValue

from phobos.check.context import Context
from phobos.check.values import Size, Value
from phobos.contract import GRID_AXES, Formula, Requirement
from phobos.ir.formulas import to_formula
from phobos.ir.tile import ops, threads


def require(cx: Context, given: Value | Size, wanted: Value | Size, message: str, words: tuple[str, str]) -> None:
    """The message has `{given}` and `{wanted}` in it. Where their values cannot be shown, the two `words` stand in."""
    forms = cx.form(given), cx.form(wanted)
    if forms[0] == forms[1]:
        return
    if not forms[0].terms and not forms[1].terms:
        raise cx.error(filled(message, forms[0].constant, forms[1].constant))
    sides = [cx.ssa(given), cx.ssa(wanted)]
    left, right = (formula_of(cx, side) for side in sides)
    if left is not None and right is not None:
        span = cx.site.span
        found = Requirement(given=left, wanted=right, message=f"{span.source.name}:{span.line}: {message}")
        if found not in cx.requirements:
            cx.requirements.append(found)
        return
    shown = [word if form.terms else form.constant for word, form in zip(words, forms, strict=True)]
    text = StringAttr(filled(message, *shown))
    cx.builder.make(threads.AssertOp, [cx.builder.elementwise("eq", *sides)], message=text)


def filled(message: str, given: object, wanted: object = "") -> str:
    """Not by `str.format`: the message quotes source text, in which a comment may have braces."""
    return message.replace("{given}", str(given)).replace("{wanted}", str(wanted))


def formula_of(cx: Context, value: SSAValue, with_grid: bool = False) -> Formula | None:
    """How a launcher finds the value from the tensors' shapes, and perhaps from the grid, if it can."""

    def leaf(part: SSAValue) -> Formula | None:
        op = part.owner
        if with_grid and isinstance(op, ops.ContextOp) and op.field.data.startswith("blocks"):
            return ["grid", GRID_AXES.index(op.field.data[-1])]
        if not isinstance(op, ops.ExtentOp):
            return None
        name = op.extent.data
        sizes = (["size", p.name, p.shape.index(name)] for p in cx.header.parameters if p.shape and name in p.shape)
        return next(sizes, None)

    def quotient(_: SSAValue, left: Formula, right: Formula) -> Formula | None:
        if isinstance(right, int) and right > 0:
            return ["div", left, right]
        # A workspace has no other way to be sized. An empty tensor's extent must not stop the launcher.
        return ["div", left, ["max", right, 1]] if with_grid else None

    return to_formula(value, leaf, quotient)

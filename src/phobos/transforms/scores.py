"""Shortens the arithmetic that follows a dot, which is what keeps tensor cores waiting in attention.

    s = where(mask, dot(..) * scale, -inf)       raw = dot(..), scaled and masked only if the mask fails somewhere
    top = rowmax(s)                              top = rowmax(raw) * scale
    p = exp(s - top)                             p = exp2(fma(raw, scale * log2(e), -top * log2(e)))

Each rule looks at one op, and at how its operand was made from a tile of scores. Whoever else uses `s` still gets
`raw * scale`, so a value stays the same for all its users.

| Rule | Holds if | Otherwise, at run time |
|---|---|---|
| Skip a mask | It is true for the whole tile | The tile is scaled and masked, and the factors become 1 |
| Scale after `rowmax` | The factors are positive: rounding keeps order, so it is exact | The tile is scaled first |
| Join the factors in `tanh` | They are moderate | The same |
| One `fma` into `exp2` | They are moderate, and `top` is small | That row's exponents are computed as written |

The last rule moves the exponent by a few ulps of `top`, which `MOST_OFFSET` holds to about 1e-4. Then `p` is not
exactly 1 at the maximum, so the rule is used only if `p` is summed or rounded to a narrow float before anyone sees it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce

from xdsl.dialects import scf
from xdsl.ir import Operation, SSAValue

from phobos.analysis.job import Job
from phobos.analysis.precision import APPROXIMATE, CONTINUOUS, Precision
from phobos.analysis.pressure import crowds_dots
from phobos.dtypes import BOOL, F32
from phobos.frozen import frozen
from phobos.ir.builder import Builder, constant_of
from phobos.ir.editing import (
    after_definition,
    definer_of,
    feeds_of,
    find,
    in_loop,
    inputs,
    move_before,
    operands_if,
    splat_of,
)
from phobos.ir.marks import Flag
from phobos.ir.tile import flags, ops
from phobos.ir.types import dtype_of, is_tile, shape_of
from phobos.transforms.cleanup import clean_up
from phobos.transforms.masks import always

# A factor is moderate between these. The product of `MOST_FACTORS` such is still a normal `f32`.
LEAST_FACTOR, GREATEST_FACTOR = 2.0**-30, 2.0**30
MOST_FACTORS = 4
MOST_OFFSET = 256.0  # in the exponent of `exp2`
LOG2_E = math.log2(math.e)


def fold_scales(job: Job) -> None:
    dots = [dot for dot in find(job.kernel.func, ops.DotOp) if in_loop(dot) and dtype_of(dot.result) == F32]
    if not dots:
        return
    for dot in dots:
        _start_later_dots_first(dot)
        _mark_conditional_rescale(job, dot)
    rewriter = _Rewriter(job, dots)
    for op in list(job.kernel.func.walk()):
        if isinstance(op, ops.ElementwiseOp | ops.ReduceOp):
            rewriter.visit(op)
    clean_up(job)


def _mark_conditional_rescale(job: Job, dot: ops.DotOp) -> None:
    """An online softmax scales its accumulator by `exp(old - new)`, which is 1 in most iterations."""
    for factor in operands_if(dot.acc, "mul"):
        is_exponential = any(operands_if(value, "exp") for value in [factor, *inputs(factor)])
        if is_exponential and shape_of(factor)[-1:] == (1,) and job.schedule.conditional_rescale:
            flags.USUALLY_BY_ONE.set(definer_of(dot.acc))
            job.remark(dot, "scores", "conditional rescale: a warp skips it when all of its rows are scaled by 1")


def _start_later_dots_first(dot: ops.DotOp) -> None:
    """Moves the arithmetic on a dot below the next one, if both meet in it. That one can then run meanwhile.

    A third dot that takes this arithmetic goes below the meeting, or its operand would be held beside both results.
    """
    arithmetic: dict[Operation, None] = {}
    takers: list[Operation] = []
    later: list[Operation] = []  # the dots that do not depend on this one, and the arithmetic on those
    op = dot.next_op
    while op and not op.regions:
        owners = {operand.owner for operand in op.operands}
        if not owners.isdisjoint(takers):
            return
        if isinstance(op, ops.DotOp) and op.a.owner in arithmetic and owners.isdisjoint(later):
            is_rounded_for_it = operands_if(op.a, "convert") and op.a.has_one_use()
            takers += [definer_of(op.a), op] if is_rounded_for_it else [op]
        elif dot in owners or not owners.isdisjoint(arithmetic):
            if not isinstance(op, ops.ElementwiseOp | ops.ReduceOp):
                return
            if not owners.isdisjoint(later):
                earlier = [other for other in arithmetic if other.is_before_in_block(later[0])]
                _move_after(earlier, later[0])
                _move_after(takers, op)
                return
            arithmetic[op] = None
        elif isinstance(op, ops.DotOp) or (isinstance(op, ops.ElementwiseOp) and not owners.isdisjoint(later)):
            later.append(op)
        op = op.next_op


def _move_after(steps: Sequence[Operation], anchor: Operation) -> None:
    following = anchor.next_op
    assert following
    for op in steps:
        move_before(op, following)


@frozen
class _Factor:
    """A multiplication or a division by a scalar, as `op` does it."""

    op: ops.ElementwiseOp
    by: SSAValue

    def apply(self, builder: Builder, value: SSAValue) -> SSAValue:
        result = builder.elementwise("div" if self.op.fn.data == "div" else "mul", value, self.by)
        assert isinstance(result.owner, Operation)
        result.owner.attributes.update({key: mark for key, mark in self.op.attributes.items() if key != "fn"})
        return result


@frozen
class _Form:
    """A tile that is exactly `(scores * inner + offset) * outer`, rounded after each step. The offset broadcasts."""

    dot: ops.DotOp
    scores: SSAValue
    inner: tuple[_Factor, ...] = ()
    slope: SSAValue | None = None  # all of `inner` in one number, once they are known to be positive and moderate
    offset: SSAValue | None = None
    sign: float = 1.0  # -1 if the offset is subtracted
    outer: tuple[_Factor, ...] = ()


def _scaled(builder: Builder, value: SSAValue, factors: Sequence[_Factor]) -> SSAValue:
    for factor in factors:
        value = factor.apply(builder, value)
    return value


def _marked(value: SSAValue, flag: Flag) -> SSAValue:
    flag.set(definer_of(value))
    return value


def _are_moderate(builder: Builder, numbers: Sequence[SSAValue]) -> SSAValue:
    """Whether all these scalars are positive and moderate."""
    tests = []
    for number in numbers:
        if not LEAST_FACTOR <= (constant_of(number) or 0) <= GREATEST_FACTOR:
            tests.append(builder.elementwise("ge", number, builder.constant(LEAST_FACTOR, F32)))
            tests.append(builder.elementwise("le", number, builder.constant(GREATEST_FACTOR, F32)))
    return reduce(lambda a, b: builder.elementwise("and", a, b), tests) if tests else builder.constant(1, BOOL)


def _unless(builder: Builder, condition: SSAValue, form: _Form, compute: Callable[[], SSAValue]) -> _Form:
    """The same form while the condition holds. Else `compute` gives the whole tile, and the factors become 1."""
    branch, one = builder.branch(condition, [form.scores.type]), builder.constant(1.0, F32)
    flags.KEEP_BRANCH.set(branch)
    with builder.inside(branch.true_region.block):
        builder.finish(form.scores)
    with builder.inside(branch.false_region.block):
        builder.finish(compute())
    inner = tuple(_Factor(factor.op, builder.elementwise("select", condition, factor.by, one)) for factor in form.inner)
    slope = builder.elementwise("select", condition, form.slope or _scaled(builder, one, form.inner), one)
    return _Form(form.dot, branch.results[0], inner, slope)


class _Rewriter:
    """Visits the ops in order, and keeps the form of each tile that was computed from a dot."""

    def __init__(self, job: Job, dots: Sequence[ops.DotOp]) -> None:
        self.job = job
        self.forms: dict[SSAValue, _Form] = {dot.result: _Form(dot, dot.result) for dot in dots}
        precision = Precision(job.kernel)

        def hides_last_bits(value: SSAValue) -> bool:
            return precision.is_narrowed(value) or precision.steps[value].kind in {"sum", "dot", *APPROXIMATE}

        self.unseen = precision.ending_only_in(hides_last_bits, CONTINUOUS) - precision.stepping

    def visit(self, op: ops.ElementwiseOp | ops.ReduceOp) -> None:
        forms = [form for operand in op.operands if (form := self._form(operand))]
        if not forms:
            return
        builder = Builder.before(op)
        if isinstance(op, ops.ReduceOp):
            short = self._maximum(builder, op)
        else:
            self.forms[op.result] = self._extended(builder, op) or _Form(forms[0].dot, op.result)
            rules = {"select": self._mask, "tanh": self._tanh, "exp": self._exponential, "exp2": self._exponential}
            short = rules[op.fn.data](builder, op) if op.fn.data in rules else None
        if short:
            op.result.replace_all_uses_with(short)
            if isinstance(op, ops.ElementwiseOp):
                self.forms.setdefault(short, _Form(forms[0].dot, short))
            message = "masks and scale factors after this dot are skipped wherever they change nothing"
            self.job.remark(forms[0].dot, "scores", message)

    def _form(self, value: SSAValue) -> _Form | None:
        if value not in self.forms and isinstance(value.owner, scf.IfOp):
            for feed in feeds_of(value):
                if feed in self.forms:
                    self.forms[value] = _Form(self.forms[feed].dot, value)
        return self.forms.get(value)

    def _without_offset(self, value: SSAValue) -> _Form:
        form = self.forms[value]
        return _Form(form.dot, value) if form.offset else form

    def _extended(self, builder: Builder, op: ops.ElementwiseOp) -> _Form | None:
        """The form of the op's result, if that is its operand's with one more step."""
        fn = op.fn.data
        if fn not in ("add", "sub", "mul", "div", "neg") or dtype_of(op.result) != F32:
            return None
        if fn == "neg":
            main, other = op.args[0], builder.constant(-1.0, F32)
        else:
            main, other = op.args if op.args[0] in self.forms or fn in ("sub", "div") else op.args[::-1]
        if main not in self.forms or shape_of(main) != shape_of(op.result) or shape_of(other) == shape_of(main):
            return None
        if fn in ("add", "sub"):
            return replace(self._without_offset(main), offset=other, sign=1.0 if fn == "add" else -1.0)
        form, factor = self.forms[main], _Factor(op, other)
        if is_tile(other) or len(form.inner + form.outer) == MOST_FACTORS:
            return None
        if form.offset:
            return replace(form, outer=(*form.outer, factor))
        return replace(form, inner=(*form.inner, factor), slope=None)

    def _made_positive(self, value: SSAValue) -> _Form:
        """The value's form, with factors that are positive and moderate. Any others are applied at once."""
        form = self._without_offset(value)
        if form.inner and not form.slope:
            builder, written = after_definition(value), form
            are_fine = _are_moderate(builder, [factor.by for factor in form.inner])
            form = _unless(builder, are_fine, form, lambda: _scaled(builder, written.scores, written.inner))
            same = _scaled(builder, form.scores, form.inner)
            value.replace_all_uses_with(same)
            self.forms[same] = self.forms[value] = form
        return form

    def _mask(self, builder: Builder, op: ops.ElementwiseOp) -> SSAValue | None:
        mask, *sides = op.args
        truth = sides[0] in self.forms
        side, fill = sides if truth else sides[::-1]
        if not is_tile(mask) or mask in self.forms or side not in self.forms or side.type != op.result.type:
            return None

        def masked(tile: SSAValue) -> SSAValue:
            return builder.elementwise("select", mask, *((tile, fill) if truth else (fill, tile)))

        form = self._without_offset(side)
        if is_idle := always(builder, mask, truth):
            if form.inner and not form.slope:
                are_fine = _are_moderate(builder, [factor.by for factor in form.inner])
                is_idle = builder.elementwise("and", is_idle, are_fine)
            written = form
            form = _unless(builder, is_idle, form, lambda: masked(_scaled(builder, written.scores, written.inner)))
        elif form.inner and splat_of(fill) == -math.inf:  # a positive factor leaves it as it is
            form = self._made_positive(side)
            form = replace(form, scores=masked(form.scores))
        else:
            return None
        result = _scaled(builder, form.scores, form.inner)
        self.forms[result] = form
        return result

    def _maximum(self, builder: Builder, op: ops.ReduceOp) -> SSAValue | None:
        if op.kind.data != "max" or not self._without_offset(op.source).inner:
            return None
        form = self._made_positive(op.source)
        return _scaled(builder, builder.reduce("max", form.scores, op.axis.value.data), form.inner)

    def _tanh(self, builder: Builder, op: ops.ElementwiseOp) -> SSAValue | None:
        inner = self._without_offset(op.args[0]).inner
        if len(inner) < 2 and not any(factor.op.fn.data == "div" for factor in inner):
            return None
        form = self._made_positive(op.args[0])
        assert form.slope
        return builder.elementwise("tanh", builder.elementwise("mul", form.scores, form.slope))

    def _exponential(self, builder: Builder, op: ops.ElementwiseOp) -> SSAValue | None:
        form, is_natural = self.forms[op.args[0]], op.fn.data == "exp"
        if not form.offset or op.result not in self.unseen or not (is_natural or form.inner or form.outer):
            return None
        # An offset for each column is held whole across the test, where it could else be read as it is needed.
        if is_tile(form.offset) and shape_of(form.offset)[-1] > 1 and crowds_dots(self.job, op, form.offset):
            return None

        def constant(number: float) -> SSAValue:
            return builder.constant(number, F32)

        base = constant(LOG2_E if is_natural else 1.0)
        outer = _scaled(builder, base, form.outer)
        untested = form.outer if form.slope else form.inner + form.outer
        are_fine = _are_moderate(builder, [builder.elementwise("abs", factor.by) for factor in untested])
        # One comparison for each row also tests the factors. A NaN fails it.
        bound = builder.elementwise("div", constant(MOST_OFFSET), builder.elementwise("abs", outer))
        bound = builder.elementwise("select", are_fine, bound, constant(-1.0))
        is_small = _marked(
            builder.elementwise("le", builder.elementwise("abs", form.offset), bound), flags.USUALLY_TRUE
        )

        slope = builder.elementwise("mul", form.slope, outer) if form.slope else _scaled(builder, outer, form.inner)
        offset = builder.elementwise("mul", form.offset, builder.elementwise("mul", outer, constant(form.sign)))
        short = form.scores, slope, offset
        written = op.args[0], base, constant(-0.0)
        either = [builder.elementwise("select", is_small, a, b) for a, b in zip(short, written, strict=True)]
        exponent = builder.elementwise(
            "select", is_small, builder.elementwise("fma", *short), builder.elementwise("fma", *either)
        )
        return builder.elementwise("exp2", _marked(exponent, flags.SHORTCUT))

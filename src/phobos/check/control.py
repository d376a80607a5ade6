"""Branches and loops, as `scf` ops that carry the variables which change in them.

`break`, `continue` and `return` clear flags of `Flow`. What follows such a jump runs under a test of
the flags, and a loop that one may end is an `scf.while`. Every other counted loop is an `scf.for`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from xdsl.dialects import scf
from xdsl.ir import Block, Region, SSAValue

from phobos.check import expressions, functions, statements
from phobos.check.arithmetic import calculate, condition, constant_integer, integer_scalar
from phobos.check.context import Context, Flag, Flow
from phobos.check.values import Binding, Constant, Entity, Function, Scalar, Tile, Value, Variable
from phobos.check.widths import as_from_i64, is_from_i64
from phobos.diagnostics import Remark
from phobos.dtypes import BOOL
from phobos.ir.builder import constant_of, integer
from phobos.ir.types import value_type
from phobos.limits import MAX_BRANCHES, MAX_COPIES, MAX_UNROLL
from phobos.syntax import tree

COUNT_DOWN = "only a step that is a negative constant counts down"


def jump(cx: Context, kind: str) -> None:
    if kind == "return" and cx.calls:
        raise cx.error("a function cannot `return`", "put the rest of its body under an `if`")
    if kind != "return" and not cx.loops:
        raise cx.error(f"`{kind}` cannot leave a loop of the caller's" if cx.calls else f"`{kind}` is outside any loop")
    cx.flow = Flow(False, kind == "continue", kind != "return")


def _flag(cx: Context, flag: Flag) -> SSAValue:
    return cx.builder.constant(flag, BOOL) if isinstance(flag, bool) else flag


def _in_reach(cx: Context, *code: tree.Node | tree.Block) -> list[Variable]:
    """The variables that this code may use. To follow all the others too would make a long kernel slow to check."""
    entities, pending = set[Entity](), [(list(code), cx.scope)]
    while pending:
        roots, scope = pending.pop()
        bindings = filter(None, map(scope.get, functions.names_reached(roots, [cx.program])))
        new = {binding.entity for binding in bindings if isinstance(binding.entity, Variable | Function)} - entities
        entities |= new
        pending += [([found.definition.body], found.scope or scope) for found in new if isinstance(found, Function)]
    return [variable for variable in cx.variables if variable in entities]


def _test(cx: Context, expr: tree.Expr, what: str) -> Value:
    operand = expressions.evaluate(cx, expr)
    cx.at(expr.span)
    if isinstance(operand.value, Tile):
        help = "`where(c, a, b)` chooses for each element, and `t[0, 0]` is one element"
        raise cx.error(f"{what} takes a scalar condition, but {operand.described}", help)
    return condition(cx, operand, what)


def branch(cx: Context, arms: Sequence[tree.Arm], otherwise: tree.Block) -> None:
    for position, arm in enumerate(arms):
        test = _test(cx, arm.condition, "`if`")
        if not isinstance(test, Constant):
            rest = arms[position + 1 :]
            variables = _in_reach(cx, arm.body, *rest, otherwise)
            return _fork(
                cx,
                cx.ssa(test),
                variables,
                partial(statements.run_scoped, cx, arm.body),
                partial(branch, cx, rest, otherwise),
            )
        if test.number:
            return statements.run_scoped(cx, arm.body)
    return statements.run_scoped(cx, otherwise)


def unless_left(cx: Context, rest: tree.Block, run: Callable[[], None] | None = None) -> None:
    """Runs `rest` if the statement before it did not jump. `run` checks it, if it is not the end of this block."""
    flow = cx.flow
    assert not isinstance(flow.iteration, bool)

    def stay_left() -> None:
        cx.flow = Flow(False, *(False if flag is flow.iteration else flag for flag in (flow.loop, flow.kernel)))

    _fork(cx, flow.iteration, _in_reach(cx, rest), run or partial(statements.run_rest, cx, rest), stay_left)
    if isinstance(guard := cx.builder.block.last_op, scf.IfOp):
        cx.guards.add(guard)


def _fork(
    cx: Context, test: SSAValue, variables: list[Variable], then: Callable[[], None], otherwise: Callable[[], None]
) -> None:
    site = cx.site
    cx.branches += 1
    if cx.branches > MAX_BRANCHES:
        help = "each `else if`, and each `if` that jumps, nests what follows it; a loop or a table is flat"
        raise cx.error(f"branches are nested more than {MAX_BRANCHES} deep", help)
    before, blocks = [variable.ssa for variable in variables], (Block(), Block())
    outcomes: list[list[Flag]] = []
    for block, side in zip(blocks, (then, otherwise), strict=True):
        _set(variables, before)
        cx.flow = Flow()
        with cx.builder.inside(block):
            side()
        outcomes.append([*(variable.ssa for variable in variables), cx.flow.iteration, cx.flow.loop, cx.flow.kernel])
    cx.branches -= 1
    cx.at(site)

    pairs = list(zip(*outcomes, strict=True))
    merged: dict[tuple[Flag, Flag], Flag] = {(a, b): a for a, b in pairs if a is b}
    merged[True, False] = test
    if (False, True) in pairs:
        merged[False, True] = cx.builder.elementwise("not", test)
    carried = [pair for pair in dict.fromkeys(pairs) if pair not in merged]
    if carried or any(block.first_op for block in blocks):
        for position, block in enumerate(blocks):
            with cx.builder.inside(block):
                values = [_flag(cx, pair[position]) for pair in carried]
                cx.builder.finish(*values)
        op = cx.builder.insert(scf.IfOp(test, [value.type for value in values], Region(blocks[0]), Region(blocks[1])))
        merged.update(zip(carried, op.results, strict=True))
    *after, iteration, loop, kernel = (merged[pair] for pair in pairs)
    _set(variables, [_flag(cx, value) for value in after])
    cx.flow = Flow(iteration, loop, kernel)


def _set(variables: Sequence[Variable], values: Sequence[SSAValue]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.ssa = value


@dataclass
class _Body:
    """One iteration of a loop, not yet ended. The block's last arguments are the variables that it changes."""

    block: Block
    variables: list[Variable]
    firsts: list[SSAValue]
    lasts: list[SSAValue]
    flow: Flow


def _enter(variables: list[Variable], block: Block) -> list[SSAValue]:
    """Makes each variable an argument of the block, and gives the values that they had."""
    before = [variable.ssa for variable in variables]
    _set(variables, [block.insert_arg(value.type, len(block.args)) for value in before])
    return before


def _drop(block: Block, args: Sequence[SSAValue], values: Sequence[SSAValue], kept: Sequence[bool]) -> None:
    for arg, value, is_kept in zip(args, values, kept, strict=True):
        if not is_kept:
            arg.replace_all_uses_with(value)
            block.erase_arg(next(own for own in block.args if own is arg))


def _iteration(
    cx: Context, block: Block, reached: list[Variable], body: tree.Block, names: dict[str, Binding]
) -> _Body:
    site, before = cx.site, _enter(reached, block)
    args = [variable.ssa for variable in reached]
    cx.loops += 1
    with cx.builder.inside(block), cx.scoped():
        cx.scope.update(names)
        statements.run(cx, body)
    cx.loops -= 1
    cx.at(site)
    changed = [variable.ssa is not arg for variable, arg in zip(reached, args, strict=True)]
    same = {arg: value for arg, value, moves in zip(args, before, changed, strict=True) if not moves}
    variables = [variable for variable, moves in zip(reached, changed, strict=True) if moves]
    lasts = [same.get(variable.ssa, variable.ssa) for variable in variables]
    flags = (flag if isinstance(flag, bool) else same.get(flag, flag) for flag in vars(cx.flow).values())
    flow, cx.flow = Flow(*flags), Flow()
    _drop(block, args, before, changed)
    _set(reached, before)
    return _Body(block, variables, [variable.ssa for variable in variables], lasts, flow)


def counted_loop(cx: Context, loop: tree.For) -> None:
    given = [integer_scalar(cx, expressions.evaluate(cx, bound), "a bound of `range`") for bound in loop.bounds]
    low, high = given[:2] if len(given) > 1 else (cx.integer(0), given[0])
    step = given[2] if len(given) > 2 else cx.integer(1)
    if isinstance(step, Constant) and step.number in (0, -(2 ** (cx.index.bits - 1))):
        raise cx.error(f"a loop's step cannot be {step.number}", span=loop.bounds[2].span)
    if (
        isinstance(low, Constant)
        and isinstance(high, Constant)
        and low.number > high.number
        and isinstance(step, Scalar)
    ):
        message = f"this loop never runs: it counts up, and {low.number} is above {high.number}"
        cx.warn(cx.site_at(loop.bounds[2].span), "loop", message, COUNT_DOWN)
    copies = constant_integer(cx, expressions.evaluate(cx, loop.unroll), "the count of `unroll`") if loop.unroll else 1
    if loop.unroll and not 1 <= copies <= MAX_UNROLL:
        raise cx.error(f"the count of `unroll` must be from 1 to {MAX_UNROLL}, not {copies}", span=loop.unroll.span)
    # A loop that is unrolled has one more copy, for the iterations that are left over.
    outer, cx.copies = cx.copies, cx.copies * (copies + 1 if copies > 1 else 1)
    if loop.unroll and cx.copies > MAX_COPIES:
        message = f"this and the loops around it make {cx.copies:,} copies, and the limit is {MAX_COPIES:,}"
        raise cx.error(message, "unroll only the innermost loop", loop.unroll.span)
    cx.at(loop.span)
    block = Block(arg_types=[value_type(cx.index)])
    variable: SSAValue = block.args[0]
    from_i64 = is_from_i64(low) or is_from_i64(step)
    if isinstance(step, Constant) and step.number < 0:
        # The IR's loops count up. `-1 - i` reverses the order of all integers, and unlike `-i` it never wraps.
        low, high, step = calculate(cx, "sub", -1, low), calculate(cx, "sub", -1, high), cx.integer(-int(step.number))
        with cx.builder.inside(block):
            variable = cx.builder.elementwise("sub", cx.ssa(-1), variable)
    bounds = [cx.ssa(bound) for bound in (low, high, step)]
    number = cx.scalar(variable, form=cx.forms.counter(variable))
    counter = Binding(as_from_i64(number, from_i64), loop.name.span, "a loop's variable")
    body = _iteration(cx, block, _in_reach(cx, loop.body), loop.body, {loop.name.name: counter})
    cx.copies = outer
    if body.flow.loop is not True:
        if copies > 1:
            message = "this loop is not unrolled, because it may end early"
            help = "skip the iterations with an `if` instead"
            cx.remarks.append(Remark(cx.site.span, "unroll", message, help, "note"))
        return _counted_while(cx, body, *bounds)
    with cx.builder.inside(block):
        cx.builder.finish(*body.lasts)
    op = cx.builder.insert(scf.ForOp(bounds[0], bounds[1], bounds[2], body.firsts, block))
    if copies > 1:
        op.attributes["unroll"] = integer(copies)
    return _set(body.variables, op.results)


def _counted_while(cx: Context, body: _Body, low: SSAValue, high: SSAValue, step: SSAValue) -> None:
    """A counted loop that a jump may end, as an `scf.while`.

    It carries the count of iterations, so that the passes see the counter as `low + iterations * step`.
    """
    build, block, iterations = cx.builder, body.block, body.block.args[0]
    uses = list(iterations.uses)
    # Another iteration follows while `counter < last`. Unlike `counter + step < high`, that cannot wrap.
    lowest = cx.ssa(-(2 ** (cx.index.bits - 1)))
    last = build.elementwise("sub", build.elementwise("max", high, build.elementwise("add", lowest, step)), step)
    if constant_of(step) is None:
        is_positive = build.elementwise("gt", step, cx.ssa(0))
        last = build.elementwise("select", is_positive, last, lowest)
        # An empty loop, on which `cpu` reports a step that is not positive. The compiler removes it.
        probe = build.loop(low, build.elementwise("select", is_positive, low, high), step, [])
        with build.inside(probe.body.block):
            build.finish()
    with build.inside(block):
        build.anchor = block.first_op
        counter = build.elementwise("add", low, build.elementwise("mul", iterations, step))
    for use in uses:
        use.operation.operands[use.index] = counter
    body.lasts = [counter if value is iterations else value for value in body.lasts]
    with build.inside(block):
        goes_on = build.elementwise("and", _flag(cx, body.flow.loop), build.elementwise("lt", counter, last))
        lasts = [build.elementwise("add", iterations, cx.ssa(1)), *body.lasts]
    firsts = [cx.ssa(0), *body.firsts]
    before = Block(arg_types=[value.type for value in firsts])
    results = _while(cx, body, before, firsts, lasts, (build.elementwise("lt", low, high), goes_on), None)
    _set(body.variables, results[1:])


def while_loop(cx: Context, loop: tree.While) -> None:
    before, reached = Block(), _in_reach(cx, loop)
    values = _enter(reached, before)
    args = [variable.ssa for variable in reached]
    with cx.builder.inside(before):
        test = cx.ssa(_test(cx, loop.condition, "`while`"))
    _set(reached, values)
    cx.at(loop.span)
    body = _iteration(cx, Block(), reached, loop.body, {})
    changed = [variable in body.variables for variable in reached]
    test = next(
        (value for arg, value, moves in zip(args, values, changed, strict=True) if arg is test and not moves), test
    )
    _drop(before, args, values, changed)
    going = None
    if body.flow.loop is not True:
        with cx.builder.inside(body.block):
            goes_on = _flag(cx, body.flow.loop)
        going = _flag(cx, True), goes_on
    _set(body.variables, _while(cx, body, before, body.firsts, body.lasts, going, test))


def _while(
    cx: Context,
    body: _Body,
    before: Block,
    firsts: list[SSAValue],
    lasts: list[SSAValue],
    going: tuple[SSAValue, SSAValue] | None,
    test: SSAValue | None,
) -> list[SSAValue]:
    """Ends both blocks of an `scf.while`, and gives the final values of `firsts`.

    It repeats while `going` (at first, and after each iteration) and then `test` hold.
    """
    build, count, boolean = cx.builder, len(firsts), value_type(BOOL)
    if returns := body.flow.kernel is not True:
        with build.inside(body.block):
            lasts = [*lasts, _flag(cx, body.flow.kernel)]
        firsts = [*firsts, _flag(cx, True)]
        for block in before, body.block:
            block.insert_arg(boolean, count)
    passed = list(before.args)
    with build.inside(before):
        if going:
            firsts, lasts = [*firsts, going[0]], [*lasts, going[1]]
            flag = before.insert_arg(boolean, len(before.args))
            test = _only_if(cx, before, flag, test) if test else flag
        assert test
        build.insert(scf.ConditionOp(test, *passed))
    with build.inside(body.block):
        build.finish(*lasts)
    op = build.insert(scf.WhileOp(firsts, [value.type for value in passed], Region(before), Region(body.block)))
    if returns:
        cx.flow = Flow(op.results[count], op.results[count], op.results[count])
    return list(op.results[:count])


def _only_if(cx: Context, block: Block, flag: SSAValue, test: SSAValue) -> SSAValue:
    """`flag && test`, where the ops of `block` compute `test` and must not run once the loop is left."""
    steps = [block.detach_op(op) for op in list(block.ops)]
    choice = cx.builder.branch(flag, [flag.type])
    choice.true_region.block.add_ops(steps)
    with cx.builder.inside(choice.true_region.block):
        cx.builder.finish(test)
    with cx.builder.inside(choice.false_region.block):
        cx.builder.finish(flag)
    return choice.results[0]

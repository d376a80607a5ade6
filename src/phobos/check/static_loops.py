"""`for<const>`: a loop that is written out while the kernel is checked, so that its variable is a constant."""

from __future__ import annotations

from functools import partial

from phobos.check import control, expressions, statements
from phobos.check.arithmetic import constant_integer
from phobos.check.context import Context, Flow
from phobos.check.values import Binding
from phobos.limits import MAX_COPIES, MAX_UNROLL, MAX_WRITTEN_OUT
from phobos.syntax import tree


def static_loop(cx: Context, loop: tree.For) -> None:
    what = "a bound of a loop that is written out"
    bounds = [constant_integer(cx, expressions.evaluate(cx, bound), what) for bound in loop.bounds]
    if bounds[2:] == [0]:
        raise cx.error("a loop's step cannot be 0", span=loop.bounds[2].span)
    numbers = range(*bounds)
    cx.at(loop.span)
    if numbers[MAX_UNROLL:]:
        raise cx.error(f"this loop is written out more than the limit of {MAX_UNROLL:,} times", "use a plain loop")
    outer, cx.copies = cx.copies, cx.copies * max(1, len(numbers))
    if cx.copies > MAX_COPIES:
        message = f"this and the loops around it make {cx.copies:,} copies, and the limit is {MAX_COPIES:,}"
        raise cx.error(message, "write out only the innermost loop")
    cx.written_out += len(numbers) * sum(1 for _ in tree.walk(loop.body))
    if cx.written_out > MAX_WRITTEN_OUT:
        message = f"written out, the loops of this kernel have more than the limit of {MAX_WRITTEN_OUT:,} nodes"
        raise cx.error(message, "use a plain loop")
    # Between iterations, `cx.flow.iteration` says whether the loop goes on. After a `break` that is decided at run
    # time, each later iteration stands under its own test of that flag.
    for number in numbers:
        iteration = partial(_iteration, cx, loop, number)
        if cx.flow.iteration is True:
            iteration()
        elif cx.flow.iteration is not False:
            control.unless_left(cx, loop.body, iteration)
    cx.copies = outer
    cx.flow = Flow(cx.flow.kernel, cx.flow.kernel, cx.flow.kernel)


def _iteration(cx: Context, loop: tree.For, number: int) -> None:
    cx.loops += 1
    with cx.scoped():
        cx.scope[loop.name.name] = Binding(cx.integer(number), loop.name.span, "a loop's variable")
        statements.run(cx, loop.body)
    cx.loops -= 1
    cx.flow = Flow(cx.flow.loop, cx.flow.loop, cx.flow.kernel)

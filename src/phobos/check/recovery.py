"""Goes on after a statement that is wrong, so that one compile finds every independent mistake.

    let a = X[i :+ 8, 0]      // error: `X` has one axis. `a` becomes unknown.
    let b = a + 1             // Silent, since mending `a` may mend it. `b` becomes unknown too.
    let c = exp(1, 2)         // error: this one stands by itself

The IR of a kernel with a mistake is never used, so a statement that fails may leave ops behind.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

from phobos.check.context import Context, NeedsExtent
from phobos.check.values import Binding
from phobos.diagnostics import MAX_ERRORS, CompileError, Span
from phobos.limits import MAX_BRANCHES, MAX_COPIES, MAX_EXPANSION, MAX_WRITTEN_OUT
from phobos.syntax import tree

Check = Callable[[Context, tree.Statement], None]
# What a statement sets while it is checked, and would have set back.
_STATE = ("scope", "flow", "branches", "loops", "copies", "statement", "declaring", "in_sum")


class FollowsMistake(Exception):
    """This cannot be checked until a mistake that has been reported is mended."""


class _GivesUp(Exception):
    pass


@contextmanager
def collecting(cx: Context) -> Iterator[None]:
    """Raises all the mistakes that the statements inside have made, as one error."""
    with suppress(_GivesUp):
        yield
    if cx.mistakes:
        raise cx.mistakes[0].with_others(error.diagnostic for error in cx.mistakes[1:])
    if cx.has_gaps:
        raise FollowsMistake


def check_or_skip(cx: Context, statement: tree.Statement, check: Check) -> None:
    if cx.in_library:  # its mistakes are those of the author's call
        return check(cx, statement)
    state = {name: getattr(cx, name) for name in _STATE}
    calls, variables, statements = len(cx.calls), len(cx.variables), cx.statements
    try:
        return check(cx, statement)
    except NeedsExtent:
        if not cx.has_gaps:
            raise
    except CompileError as error:
        _note(cx, error)
    except FollowsMistake:
        pass
    vars(cx).update(state)
    del cx.calls[calls:], cx.variables[variables:]
    cx.expansions.clear()
    cx.has_gaps = True
    if isinstance(statement, tree.Declare):
        forget(cx, [statement.name.name], statement.name.span)
    elif isinstance(statement, tree.Assign) and isinstance(statement.target, tree.Name):
        if not statement.op and statement.target.name not in cx.scope:  # it was meant as a declaration
            forget(cx, [statement.target.name], statement.target.span)
    elif cx.statements == statements + 1:  # it failed before its blocks
        _check_blocks(cx, statement, check)


def forget(cx: Context, names: Iterable[str], span: Span) -> None:
    cx.scope.update(dict.fromkeys(names, Binding("", span, is_unknown=True)))


def _note(cx: Context, error: CompileError) -> None:
    """A function that is called twice, or a loop that is written out, makes the same mistake again."""
    new = error.diagnostic
    earlier = [mistake.diagnostic for mistake in cx.mistakes if mistake.diagnostic.span == new.span]
    if not any(old.message == new.message or old.notes == new.notes for old in earlier):
        cx.mistakes.append(error)
    is_past_limit = cx.expanded > MAX_EXPANSION or cx.branches > MAX_BRANCHES or cx.copies > MAX_COPIES
    if is_past_limit or cx.written_out > MAX_WRITTEN_OUT or len(cx.mistakes) >= MAX_ERRORS:
        raise _GivesUp


def _check_blocks(cx: Context, statement: tree.Statement, check: Check) -> None:
    """Checks the blocks of a loop or a branch whose head is wrong. They may not run, so their jumps do not count."""
    if isinstance(statement, tree.Unparsed):
        forget(cx, statement.declared, statement.span)
        forget(cx, [name for name in statement.mentioned if name not in cx.scope], statement.span)
    names = [statement.name.name] if isinstance(statement, tree.For) else []
    flow, cx.loops = cx.flow, cx.loops + 1
    for block in tree.blocks_of(statement):
        with cx.scoped():
            forget(cx, names, statement.span)
            for inner in block:
                check_or_skip(cx, inner, check)
                cx.flow = flow
    cx.loops -= 1


def without_culprit(definition: tree.KernelDef, error: CompileError) -> tuple[tree.KernelDef, set[str]] | None:
    """The kernel without the parameter or the attribute that the error is in, and the names which that gave it."""
    items: tuple[tree.ParameterDef | tree.Attribute, ...] = (*definition.attributes, *definition.parameters)
    culprit = next((item for item in items if any(n.span == error.diagnostic.span for n in tree.walk(item))), None)
    if culprit is None:
        return None
    names = {node.name for node in tree.walk(culprit) if isinstance(node, tree.Name | tree.ParameterDef)}
    attributes = tuple(attribute for attribute in definition.attributes if attribute is not culprit)
    parameters = tuple(parameter for parameter in definition.parameters if parameter is not culprit)
    return tree.KernelDef(definition.span, definition.name, attributes, parameters, definition.body), names

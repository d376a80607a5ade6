"""Inlines the calls of a program's functions and of the library's."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Sequence
from dataclasses import replace

from phobos.check import expressions, places, statements
from phobos.check.context import Context, Inlining
from phobos.check.values import Binding, Entity, Function, Tile, Tuple, Value, Variable, View, is_place
from phobos.diagnostics import CompileError, Span
from phobos.limits import MAX_EXPANSION, MAX_NESTING
from phobos.syntax import Program, tree

_BEING_COUNTED = -1
_INLINED = "every call is inlined; repeat the work with a loop"


def _find(cx: Context, name: str, in_library: bool) -> Function | None:
    if not in_library and name in cx.program.functions:
        return Function(cx.program.functions[name], in_library=False)
    if cx.library and name in cx.library.functions and (in_library or not name.startswith("_")):
        return Function(cx.library.functions[name], in_library=True)
    return None


def find(cx: Context, name: str) -> Function | None:
    return _find(cx, name, cx.in_library)


def names(cx: Context) -> list[str]:
    return [name for name in (*cx.program.functions, *(cx.library.functions if cx.library else ())) if find(cx, name)]


def names_reached(roots: Iterable[tree.Node | tree.Block], programs: Sequence[Program]) -> set[str]:
    """All that occur under the roots, and in the functions that those name."""
    found, pending = set[str](), list(roots)
    while pending:
        for name in {node.name for node in tree.walk(pending.pop()) if isinstance(node, tree.Name)} - found:
            found.add(name)
            pending += [program.functions[name].body for program in programs if name in program.functions]
    return found


def _expansion(cx: Context, function: Function, chain: tuple[str, ...] = ()) -> int:
    """The nodes in one call, counted without expanding anything."""
    definition = function.definition
    if id(definition) not in cx.expansions:
        chain, count = (*chain, definition.name), 0
        if len(chain) > MAX_NESTING:
            raise cx.error(f"calls are nested more than {MAX_NESTING} deep")
        cx.expansions[id(definition)] = _BEING_COUNTED
        for node in tree.walk(definition.body):
            count += 1
            if not isinstance(node, tree.Call) or node.callee.name in definition.parameters:
                continue
            if callee := _callee(cx, function, node.callee.name):
                if cx.expansions.get(id(callee.definition)) == _BEING_COUNTED:
                    cycle = chain[chain.index(node.callee.name) :]
                    raise _recursion(node.span, cycle, ((cx.site.span, f"in this call of `{chain[0]}`"),))
                count += _expansion(cx, callee, chain)
        cx.expansions[id(definition)] = count
    return cx.expansions[id(definition)]


def _callee(cx: Context, caller: Function, name: str) -> Function | None:
    """An inner function sees those that were defined around it."""
    if caller.scope is not None and name in caller.scope:
        entity = caller.scope[name].entity
        return entity if isinstance(entity, Function) else None
    return _find(cx, name, caller.in_library)


def _recursion(span: Span, cycle: Sequence[str], notes: tuple[tuple[Span, str], ...]) -> CompileError:
    through = " through " + ", ".join(f"`{name}`" for name in cycle[1:]) if cycle[1:] else ""
    help = "every call is inlined, so there is no recursion; write a loop"
    return CompileError(span, f"`{cycle[0]}` calls itself{through}", help, notes)


def call(cx: Context, function: Function, node: tree.Call, is_statement: bool = False) -> Entity | None:
    definition = function.definition
    is_block = isinstance(definition.body, tuple)
    arguments = [_argument(cx, arg, name, is_block) for arg, name in zip(node.args, definition.parameters, strict=True)]
    gives_value = isinstance(definition, tree.ValueFunction) and not is_statement
    if not gives_value and function.scope is None:
        return inline(cx, function, arguments, node.span)
    copied = _copied_parameters(definition, arguments)
    arguments = [replace(argument, by_value=False) for argument in arguments]
    return inline(cx, function, arguments, node.span, gives_value, copied)


def _copied_parameters(definition: tree.FunctionDef, arguments: Sequence[Binding]) -> list[tree.Name]:
    """Those whose assignment the caller does not see, by Python's rules: only `+=` and the like change a tile."""
    given, copied = dict(zip(definition.parameters, arguments, strict=True)), {}
    for node in tree.walk(definition.body):
        if isinstance(node, tree.Assign) and isinstance(node.target, tree.Name) and node.target.name in given:
            argument = given[node.target.name]
            if node.op is None or argument.by_value or not is_place(argument.entity):
                copied[node.target.name] = node.target
    return list(copied.values())


def _argument(cx: Context, arg: tree.Expr, parameter: str, is_block: bool) -> Binding:
    entity, span = expressions.resolve(cx, arg), cx.origin(arg)
    if isinstance(arg, tree.Name):
        outer = cx.scope.get(arg.name) or Binding(entity, span, "a constant")
        return Binding(entity, span, outer.fixed, is_argument=True, by_value=outer.by_value)
    cx.at(arg.span)
    if not is_block:
        return Binding(
            places.read(cx, entity, cx.text(arg)) if isinstance(entity, View) else entity, span, is_argument=True
        )
    if isinstance(entity, View | Variable):
        return Binding(entity, span, is_argument=True)
    # What only `iota` makes a tile gets its shape where the body uses it.
    if isinstance(entity, Value) and not (isinstance(entity, Tile) and not entity.shape):
        entity = places.frozen(cx, parameter, id(arg), entity) if isinstance(entity, Tile) else entity
    return Binding(entity, span, is_argument=True, by_value=True)


def needs_reference(cx: Context, name: tree.Name, binding: Binding, verb: str) -> CompileError:
    argument = binding.span.text
    message = f"the function {verb} `{name.name}`, so its argument must be a name or a slice, not `{argument}`"
    return cx.error(message, f"store it first: `var {name.name} = {argument}`", name.span)


def inline(
    cx: Context,
    function: Function,
    arguments: Sequence[Binding],
    span: Span,
    gives_value: bool = False,
    copied: Sequence[tree.Name] = (),
) -> Entity | None:
    """`gives_value` takes the value of the expression that ends a block. `copied` parameters become variables."""
    definition = function.definition
    cx.at(span)
    if (count := _expansion(cx, function)) > MAX_EXPANSION:
        message = f"this call of `{definition.name}` expands to {count:,} nodes, and the limit is {MAX_EXPANSION:,}"
        raise cx.error(message, _INLINED)
    cx.expanded += sum(1 for _ in tree.walk(definition.body))
    if cx.expanded > MAX_EXPANSION:
        raise cx.error(f"the calls of this kernel expand to more than the limit of {MAX_EXPANSION:,} nodes", _INLINED)
    active = [outer.function for outer in cx.calls]
    if depths := [depth for depth, outer in enumerate(active) if outer.definition is definition]:
        raise _recursion(cx.site.span, [outer.definition.name for outer in active[depths[0] :]], cx.site.notes)

    outer_scope, loops, result = cx.scope, cx.loops, None
    with cx.scoped():
        if function.in_library:
            cx.scope = ChainMap()
        elif function.scope is not None:
            cx.scope = function.scope.new_child()
        cx.scope.update(zip(definition.parameters, arguments, strict=True))
        cx.calls.append(Inlining(function, span))
        cx.loops = 0
        for name in copied:
            value = places.read(cx, cx.scope[name.name].entity, cx.text(name))
            cx.scope[name.name] = Binding(places.copy_of(cx, name.name, id(name), value), name.span)
        body = definition.body
        if isinstance(body, tree.Expr):
            # A call that is all of the body may be a statement.
            result = expressions.call(cx, body) if isinstance(body, tree.Call) else expressions.resolve(cx, body)
        elif not gives_value:
            statements.run(cx, body)
        elif body and isinstance(last := body[-1], tree.Evaluate):
            statements.run(cx, body[:-1])
            result = expressions.resolve(cx, last.value)
            if not isinstance(result, Tuple):
                result = places.read(cx, result, cx.text(last.value))
        cx.calls.pop()
    cx.scope, cx.loops = outer_scope, loops
    cx.at(span)
    if cx.observer and function.in_library and isinstance(result, Value):
        return cx.observer.library_call(cx, definition.name, [argument.entity for argument in arguments], result)
    return result

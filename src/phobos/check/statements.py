"""Checks statements in order, and declarations and assignments among them."""

from __future__ import annotations

from dataclasses import replace

from xdsl.ir import Operation

from phobos.check import control, expressions, functions, methods, places, static_loops, tiles, views, workspaces
from phobos.check.arithmetic import Operand, constant_integer, readable
from phobos.check.context import Context
from phobos.check.idle_conversions import must_be_copied
from phobos.check.recovery import FollowsMistake, check_or_skip
from phobos.check.values import Binding, Computed, Constant, Entity, Function, Tuple, Variable, View, is_place
from phobos.diagnostics import CompileError
from phobos.dtypes import DTYPES, DType
from phobos.ir.tile.threads import AtomicOp
from phobos.syntax import habits, tree
from phobos.syntax.headers import element_type


def run(cx: Context, statements: tree.Block) -> None:
    """In the current scope. Whatever follows a statement that may jump runs under one test."""
    for position, statement in enumerate(statements):
        check_or_skip(cx, statement, _statement)
        if cx.flow.iteration is not True:
            if cx.flow.iteration is not False and statements[position + 1 :]:
                control.unless_left(cx, statements[position + 1 :])
            return


def run_scoped(cx: Context, statements: tree.Block) -> None:
    with cx.scoped():
        run(cx, statements)


def run_rest(cx: Context, statements: tree.Block) -> None:
    """The end of the current block, in a region of its own. An inner function from before it still sees its names."""
    count = len(cx.variables)
    run(cx, statements)
    del cx.variables[count:]


def _statement(cx: Context, statement: tree.Statement) -> None:
    cx.statements += 1
    outer, cx.statement = cx.statement, cx.statements
    cx.at(statement.span)
    match statement:
        case tree.Declare():
            is_tensor = statement.type and statement.type.kind == "tensor"
            fixed = "a tensor" if is_tensor else None if statement.mutable else "a `let`"
            cx.scope[statement.name.name] = Binding(_declared(cx, statement), statement.name.span, fixed)
        case tree.Assign():
            _assign(cx, statement)
        case tree.For(is_static=True):
            static_loops.static_loop(cx, statement)
        case tree.For():
            control.counted_loop(cx, statement)
        case tree.While():
            control.while_loop(cx, statement)
        case tree.If():
            control.branch(cx, statement.arms, statement.otherwise)
        case tree.Jump():
            control.jump(cx, statement.kind)
        case tree.Evaluate(value=tree.Call() as call):
            last = cx.builder.block.last_op
            if expressions.call(cx, call, is_statement=True) is not None and not _acted_since(cx, last):
                _warn_unused(cx, statement)
        case tree.Evaluate():
            expressions.evaluate(cx, statement.value)
            _warn_unused(cx, statement)
        case tree.Unparsed():
            raise FollowsMistake
    if cx.observer:
        cx.observer.after_statement(cx)
    cx.statement = outer


def _acted_since(cx: Context, last: Operation | None) -> bool:
    op = cx.builder.block.last_op
    while op and op is not last and not isinstance(op, AtomicOp):
        op = op.prev_op
    return op is not last


def _warn_unused(cx: Context, statement: tree.Evaluate) -> None:
    help = "`==` compares, and `=` assigns" if "==" in statement.span.text else "assign it, as in `x = f(x)`"
    if statement.span.text.startswith("-"):
        help = habits.CONTINUED_LINE
    cx.warn(cx.site_at(statement.span), "unused", "this value is not used", help)


def _element_type(cx: Context, declared: tree.Type) -> DType:
    binding = cx.scope.get(declared.element.name)
    if binding and isinstance(binding.entity, DType):
        return binding.entity
    if binding and binding.is_unknown and declared.element.name not in DTYPES:
        raise FollowsMistake
    try:
        return element_type(declared.element, {} if cx.in_library else cx.header.bound_types)
    except CompileError as error:
        raise cx.error(error.diagnostic.message, error.diagnostic.help, declared.element.span) from None


def _type(cx: Context, declared: tree.Type) -> tuple[DType, tuple[int, ...]]:
    dtype = _element_type(cx, declared)
    shape = tuple(constant_integer(cx, expressions.evaluate(cx, size), "a tile's size") for size in declared.sizes)
    cx.at(declared.span)
    views.check_tile_size(cx, shape)
    return dtype, shape


def _declared(cx: Context, statement: tree.Declare) -> Entity:
    name, key = statement.name.name, id(statement)
    if statement.type and statement.type.kind == "tensor":
        return workspaces.declare(cx, statement, statement.type, _element_type(cx, statement.type))
    declared = _type(cx, statement.type) if statement.type else None
    if statement.value is None:
        assert declared
        return _typed(places.variable(cx, name, key, *declared, None))

    cx.declaring = (statement.value, *declared) if declared else None
    entity = expressions.resolve(cx, statement.value)
    cx.at(statement.span)
    if isinstance(statement, tree.Bind) and isinstance(entity, Function | Tuple | DType):
        return entity
    if isinstance(entity, Tuple) and not statement.mutable and not declared:
        return entity
    is_view = not statement.mutable and is_place(entity) and declared in (None, (entity.dtype, entity.shape))
    if is_view and not must_be_copied(cx, key, statement.value, entity):
        return entity
    if isinstance(entity, View) and entity.masked and entity.window and entity.window.fill:
        message = f"`{name}` is a copy of what lies inside this window, so the fill is never read"
        cx.warn(cx.site, "window", message, "name the window with `let`; in Python, assign its name only once")
    source = Operand(places.read(cx, entity, cx.text(statement.value)), cx.origin(statement.value))
    value = source.value
    if declared and declared[1]:
        value = Computed(declared[0], *declared, tiles.filled(cx, source, *declared, f"`{name}`"))
    elif declared:
        value = places.scalar_for(cx, source, declared[0], f"`{name}`")
        value = replace(value, digits=None) if isinstance(value, Constant) else value
    if not statement.mutable:
        return places.frozen(cx, name, key, readable(cx, value))
    new = places.copy_of(cx, name, key, value, is_typed=bool(declared))
    is_unchanged = isinstance(statement, tree.Bind) and ("is assigned", key) not in cx.learned
    if is_unchanged and isinstance(new, Variable) and not new.shape and not new.dtype.is_float:
        new.known = tiles.settled(cx, value)
    return _typed(new) if declared else new


def _typed(new: Variable | View) -> Variable | View:
    if isinstance(new, Variable):
        new.typed = True
    return new


def _check_name(cx: Context, name: tree.Name) -> None:
    binding = cx.scope.get(name.name)
    if binding is None:
        help = tree.suggestion(name.name, cx.scope) or f"declare it with `var {name.name} = ..`"
        raise cx.error(f"unknown name `{name.name}`", help, name.span)
    if binding.by_value:
        raise functions.needs_reference(cx, name, binding, "assigns")
    if binding.fixed:
        shown = binding.span.text if binding.is_argument else name.name
        help = "declare it with `var`" if binding.fixed == "a `let`" else f"make a copy: `var {shown} = {shown}`"
        if isinstance(binding.entity, View) and binding.entity.writable:
            rank = 0 if views.has_no_axes(binding.entity) else len(binding.entity.shape)
            help = f"`{shown}[{', '.join(':' * rank)}]` is its elements, which can be assigned"
        raise cx.error(f"`{shown}` is {binding.fixed}, which cannot be assigned", help, name.span)


def _assign(cx: Context, statement: tree.Assign) -> None:
    if isinstance(statement.target, tree.Name):
        _check_name(cx, statement.target)
    target, text = expressions.resolve(cx, statement.target), cx.text(statement.target)
    source = expressions.evaluate(cx, statement.value)
    cx.at(statement.span)
    if statement.op:
        old = Operand(places.read(cx, target, text), cx.origin(statement.target))
        source = Operand(expressions.binary(cx, statement.op, old, source), source.span)
    if isinstance(target, Variable) and source.value.dtype.is_float:
        _warn_if_truncated(cx, statement, target)
    if isinstance(target, Variable) and not statement.op:
        _warn_if_converted_back(cx, statement, target, source)
    places.write(cx, target, source, text)


def _warn_if_converted_back(cx: Context, statement: tree.Assign, target: Variable, source: Operand) -> None:
    """In PyTorch, `x = x.float()` changes the type of `x`."""
    value = statement.value
    converts = isinstance(value, tree.Call) and value.callee.name in methods.CONVERSIONS
    if converts and source.value.dtype.bits > target.dtype.bits and not target.typed:
        message = f"`{target.name}` is declared outside this block, so it stays `{target.dtype}`"
        cx.warn(cx.site, "conversion", message, "convert it where it is first assigned, or use a new name")


def _warn_if_truncated(cx: Context, statement: tree.Assign, target: Variable) -> None:
    """`var total = 0` followed by `total += x` is an integer sum, which its author seldom means."""
    if target.dtype.kind != "int" or target.typed or target.shape or not isinstance(statement.target, tree.Name):
        return
    names = {node.name for node in tree.walk(statement.value) if isinstance(node, tree.Name)}
    if statement.op or (statement.target.name in names and not names & {"round", "floor", "ceil"}):
        help = f"start it as a float, as in `var {target.name} = 0.0`; or, if this is meant, convert with `i32(x)`"
        cx.warn(cx.site, "truncation", f"`{target.name}` is an integer, so this drops the fraction", help)

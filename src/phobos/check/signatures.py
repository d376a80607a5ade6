"""Binds a kernel's extents and parameters: sizes that are formulas, tensors with no axes, and tensors that are None."""

from __future__ import annotations

from dataclasses import replace

from phobos.check import views
from phobos.check.arithmetic import as_read, calculate
from phobos.check.calls import Call
from phobos.check.constants import literal
from phobos.check.context import Context, NeedsExtent
from phobos.check.values import Absent, Binding, Constant, Entity, Scalar, Value, View, describe
from phobos.contract import Formula, Requirement
from phobos.ir.types import Memory, MemoryType, value_type
from phobos.syntax import Parameter, sizes, tree


def bind_extents(cx: Context) -> None:
    header = cx.header
    for name, span in header.unbound.items():
        message = f"no axis has the size `{name}` alone, so the arguments do not give it"
        error = NeedsExtent(span, message, f"give it with `--set {name}=..`, or declare it with `@const({name} = ..)`")
        error.extent = name
        raise error
    for name in header.extents:
        cx.scope[name] = Binding(views.extent(cx, name), header.span, "an extent")
    for name, formula in header.formulas.items():
        cx.forms.extent(name, frozenset(sizes.extents_in(formula)))
    for name, formula in header.formulas.items():
        # Where the body computes `K / 8` again, it gets the tensor's own size, and a loop up to it needs no mask.
        # That is exact if the dividend does not wrap, which an extent plus a small constant cannot.
        match formula:
            case ["div", ["extent", _], int()] | ["div", ["add", ["extent", _], int()], int()]:
                dividend, divisor = _computed(cx, formula[1]), formula[2]
                if cx.form(dividend).is_moderate and 1 < divisor < 2**20:
                    cx.named_sizes[cx.form(calculate(cx, "div", dividend, divisor))] = views.extent(cx, name)


def _computed(cx: Context, formula: Formula) -> Value:
    if isinstance(formula, int):
        return cx.integer(formula)
    if formula[0] == "extent":
        return views.extent(cx, formula[1])
    return calculate(cx, formula[0], *(_computed(cx, part) for part in formula[1:]))


def bind_parameters(cx: Context, definition: tree.KernelDef) -> None:
    present = {parameter.name: parameter for parameter in cx.header.parameters}
    for written in definition.parameters:
        cx.at(written.span)
        if parameter := present.get(written.name):
            what = "a parameter" if parameter.shape is None else "a tensor"
            cx.scope[parameter.name] = Binding(_argument(cx, parameter), written.span, what)
            continue
        cx.scope[written.name] = Binding(Absent(written.name), written.span, "a tensor")
        for size in written.type.sizes:
            if isinstance(size, tree.Name) and size.name not in cx.scope:
                cx.scope[size.name] = Binding(Absent(written.name, is_extent=True), size.span, "an extent")


def _argument(cx: Context, parameter: Parameter) -> Value:
    shape = parameter.shape
    kind = value_type(parameter.dtype) if shape is None else MemoryType(Memory(shape, parameter.dtype, "global"))
    arg = cx.body.insert_arg(kind, len(cx.body.args))
    arg.name_hint = parameter.name
    if shape is None:
        return as_read(cx, cx.scalar(arg))
    tensor = views.whole(cx, arg, parameter.name)
    if not shape:
        return replace(views.flattened(cx, tensor), is_element=True)
    for axis, size in enumerate(shape):
        if size in cx.header.formulas:
            message = (
                f"axis {axis} of `{parameter.name}` must have size `{size}`, which is {{wanted}}, but has {{given}}"
            )
            wanted = _over_tensors(cx, cx.header.formulas[str(size)])
            cx.requirements.append(Requirement(given=["size", parameter.name, axis], wanted=wanted, message=message))
    return tensor


def _over_tensors(cx: Context, formula: Formula) -> Formula:
    """As a contract has it, with an axis of a tensor for each extent."""
    if isinstance(formula, int):
        return formula
    if formula[0] != "extent":
        return [formula[0], _over_tensors(cx, formula[1]), _over_tensors(cx, formula[2])]
    name = formula[1]
    return next(["size", p.name, p.shape.index(name)] for p in cx.header.parameters if p.shape and name in p.shape)


def aligned_extents(cx: Context) -> dict[str, int]:
    """What `@aligned` promises, and what follows for the formulas."""
    aligned = cx.header.aligned
    multiples = {name: sizes.multiple_of(formula, aligned) for name, formula in cx.header.formulas.items()}
    return aligned | {name: multiple for name, multiple in multiples.items() if 1 < multiple < 2**31}


def present(call: Call) -> Value:
    entity = call.entities[0]
    if isinstance(entity, Absent) and entity.is_extent:
        raise call.cx.error(f"{call} takes a tensor, but {call.text(0)} is an extent", f"test `{entity.tensor}`")
    return literal(call.cx, not isinstance(entity, Absent))


def settles(cx: Context, op: str, side: Value, *parts: tree.Node) -> bool:
    """Whether one side of `&&` or `||`, whose code is `parts`, decides it by a test of `present`."""
    if not (cx.header.absent and isinstance(side, Constant) and op == ("||" if side.number else "&&")):
        return False
    nodes = [node for part in parts for node in tree.walk(part)]
    return any(isinstance(node, tree.Call) and node.callee.name == "present" for node in nodes)


def refuse_absent(cx: Context, entity: Entity, expr: tree.Expr) -> None:
    if isinstance(entity, Absent):
        cure = f"use it only under `if present({entity.tensor})`, or in Python `if {entity.tensor} is not None`"
        raise cx.error(f"{cx.text(expr)} is {describe(entity)}", cure, expr.span)


def only_element(cx: Context, base: Entity, expr: tree.Subscript) -> Entity:
    """`X[]`, or any subscript of a tensor with no axes."""
    text = cx.text(expr.base)
    if any(not isinstance(item, tree.OtherAxes) for item in expr.subscripts):
        cure = f"its element is `{text[1:-1]}[]`, or in Python `{text[1:-1]}[()]`"
        raise cx.error(f"{text} has no axes, so it takes no subscript", cure, expr.span)
    if not (isinstance(base, Scalar) or (isinstance(base, View) and base.is_element)):
        raise cx.error(f"there is no subscript, but {text} is {describe(base)}", "`:` is a whole axis", expr.span)
    return base

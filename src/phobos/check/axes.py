"""The axes and flags of a call: `<axis 1, reverse>` in a `.ph` file, and `axis=1, reverse=True` in Python.

A built-in declares them as keyword-only parameters. A method gets them among its arguments, and also knows PyTorch's
`dim` and `keepdim`. The functions here read both.
"""

from __future__ import annotations

from collections.abc import Sequence

from phobos.check.arithmetic import Operand, constant_integer
from phobos.check.calls import Builtin, Call
from phobos.check.context import Context
from phobos.check.values import Constant, Size, shape_text
from phobos.syntax import tree

_PYTORCH_NAMES = {"axis": "dim", "keepdims": "keepdim"}


def check_options(cx: Context, node: tree.Call, builtin: Builtin) -> None:
    known = [parameter.arg for parameter in builtin.parameters.kwonlyargs]
    for position, option in enumerate(node.options):
        if not known:
            raise cx.error(f"`{builtin.name}` takes no options", span=option.span)
        if option.name not in known:
            help = f"it takes {', '.join(f'`{name}`' for name in known)}"
            raise cx.error(f"`{builtin.name}` has no option `{option.name}`", help, option.span)
        if option.name != "axis" and any(earlier.name == option.name for earlier in node.options[:position]):
            raise cx.error(f"`{option.name}` is given twice", span=option.span)


def _given(call: Call, name: str) -> list[Operand]:
    """Each value of an option. A tuple gives several."""
    if (position := call.position(name, _PYTORCH_NAMES.get(name, name))) is not None:
        return call.items(position)
    nodes = [option.value for option in call.node.options if option.name == name]
    items = [item for node in nodes for item in (node.items if isinstance(node, tree.Tuple) else [node])]
    return [call.evaluate(item) for item in items]


def is_given(call: Call) -> bool:
    return call.position("axis", "dim") is not None or any(option.name == "axis" for option in call.node.options)


def _missing(call: Call, count: str) -> Exception:
    name = call.node.callee.name
    return call.cx.error(f"{call} takes {count}", f"write `{name}<axis -1>(..)` or, in Python, `axis=-1`")


def several(call: Call, shape: Sequence[Size], of: int = 0) -> list[int]:
    """The call's axes of `shape`, counted from the first and in the order given. It is the shape of argument `of`."""
    cx, found = call.cx, list[int]()
    for operand in _given(call, "axis"):
        axis = constant_integer(cx, operand, "an axis")
        if not -len(shape) <= axis < len(shape):
            help = f"its axes are 0 to {len(shape) - 1}, and -1 is the last" if shape[1:] else "its one axis is 0"
            message = f"{call.text(of)} is {shape_text(tuple(shape))}, which has no axis {axis}"
            raise cx.error(message, help if shape else "`iota` has a shape only once it is assigned")
        if axis % len(shape) in found:
            raise cx.error(f"{call} takes distinct axes, but is given axis {axis % len(shape)} twice")
        found.append(axis % len(shape))
    if not found:
        raise _missing(call, "at least one axis")
    return found


def one(call: Call, shape: Sequence[Size], default: int | None = None, of: int = 0) -> int:
    """As `several`, for a call that takes one axis. Without a default, it must be given."""
    if default is not None and shape and not is_given(call):
        return default % len(shape)
    if not is_given(call) or len(found := several(call, shape, of)) != 1:
        raise _missing(call, "one axis")
    return found[0]


def flag(call: Call, name: str, default: bool = False) -> bool:
    """Such as `reverse`. In Python it is any constant."""
    match _given(call, name):
        case []:
            return default
        case [Operand(value=Constant(number=number))]:
            return bool(number)
        case given:
            raise call.cx.error(f"`{name}` must be a constant, but {given[0]} is not")

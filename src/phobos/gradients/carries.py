"""Reads how an iteration changes a carry."""

from __future__ import annotations

from phobos.dtypes import DType
from phobos.gradients import build
from phobos.gradients.nodes import Node


def linear(node: Node, carry: Node) -> tuple[Node | None, Node] | None:
    """`factor` and `term` of `carry * factor + term`. A factor of 1 is None."""
    zero = build.const(0, build.computed_in(carry.dtype))
    if node is carry:
        return None, zero
    depends = [carry.attr in arg.free for arg in node.args]
    if node.op == "convert" and node.dtype.is_float == node.args[0].dtype.is_float:
        inner = linear(node.args[0], carry)
        return inner and (inner[0], build.convert(inner[1], build.computed_in(node.dtype)))
    if node.op == "select" and depends == [False, True, True]:
        a, b = linear(node.args[1], carry), linear(node.args[2], carry)
        return (a[0], build.select(node.args[0], a[1], b[1])) if a and b and a[0] is b[0] else None
    if node.op not in ("add", "sub", "mul") or sum(depends) != 1 or (node.op == "sub" and depends[1]):
        return None
    own, other = node.args if depends[0] else node.args[::-1]
    if not (inner := linear(own, carry)):
        return None
    factor, term = inner
    if node.op != "mul":
        other = other if node.op == "add" else build.neg(other)
        return factor, other if build.number_of(term) == 0 else build.add(term, other)
    return None if factor else (other, term if build.number_of(term) == 0 else build.mul(term, other))


def candidates(node: Node, kind: str) -> list[Node]:
    """The operands of nested calls of `max`, or of `min`."""
    is_nested = node.op in (kind, f"{kind}imum")
    return [leaf for arg in node.args for leaf in candidates(arg, kind)] if is_nested else [node]


def is_exact(node: Node, within: DType | None = None) -> bool:
    """Whether any kernel computes the same bits for it. With a type, it must be an element of a tensor of that."""
    if node.op in ("load", "get"):
        return within in (None, node.dtype)
    if node.op == "select":
        return all(is_exact(arg, within) for arg in node.args[1:])
    chooses = node.op in ("convert", "broadcast", "reshape", "permute", "neg", "abs", "max", "min", "relu")
    if within is None and node.op in ("add", "sub", "mul"):  # unless they might be fused into one rounding
        chooses = node.op == "mul" or all(arg.op != "mul" for arg in node.args)
    chooses |= node.op == "reduce" and node.attr[0] in ("max", "min")
    return node.op in ("const", "symbol") or (chooses and all(is_exact(arg, within) for arg in node.args))

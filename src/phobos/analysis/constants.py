"""Works out the integer tiles that are known while compiling: those made of `iota` and constants alone."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from phobos.ir.builder import constant_of
from phobos.ir.tile import ops
from phobos.ir.types import dtype_of, shape_of
from phobos.ir.walking import post_order

Array = Any  # of `int64`
LARGEST = 2**31  # below it, no step wraps at either width, or overflows here

_FUNCTIONS: dict[str, Callable[..., Array]] = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative, "abs": np.abs},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "min": np.minimum, "max": np.maximum},
    **{"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
    **{"eq": np.equal, "ne": np.not_equal, "select": np.where, "copy": np.asarray, "convert": np.asarray},
    **{"shl": np.left_shift, "shr": np.right_shift, "rem": np.fmod, "div": lambda a, b: (a - np.fmod(a, b)) // b},
}
_Evaluated = ops.ElementwiseOp | ops.ReshapeOp | ops.TransposeOp


def known_integers(root: SSAValue, given: Mapping[SSAValue, int]) -> Array | None:
    """Its elements, if `given` holds. None if it depends on more, or if a step is unspecified or may wrap."""
    found: dict[SSAValue, Array] = {}
    for value in post_order([root], lambda value: value.owner.operands if isinstance(value.owner, _Evaluated) else ()):
        dtype = dtype_of(value)
        if dtype.kind not in ("int", "bool") or dtype.bits in (8, 16):
            return None
        result = given[value] if value in given else _evaluate(value, found)
        if result is None:
            return None
        found[value] = np.broadcast_to(np.asarray(result, np.int64), shape_of(value))
        if found[value].min() <= -LARGEST or found[value].max() >= LARGEST:
            return None
    return found[root]


def _evaluate(value: SSAValue, found: Mapping[SSAValue, Array]) -> Array | None:
    op = value.owner
    if isinstance(op, ops.IotaOp):
        return np.indices(shape_of(value))[op.axis.value.data]
    if isinstance(op, ops.ReshapeOp):
        return found[op.source].reshape(shape_of(value))
    if isinstance(op, ops.TransposeOp):
        return found[op.source].transpose(op.order)
    if not isinstance(op, ops.ElementwiseOp):
        return constant_of(value)
    fn, args = op.fn.data, [found[arg] for arg in op.args]
    if fn in ("div", "rem") and not args[1].all():
        return None
    if fn in ("shl", "shr") and not 0 <= args[1].min() <= args[1].max() < 32:
        return None
    return _FUNCTIONS[fn](*args) if fn in _FUNCTIONS else None

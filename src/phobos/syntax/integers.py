"""The language's integer arithmetic on Python's integers, for folding constants."""

from __future__ import annotations

import operator
from collections.abc import Callable

from phobos.intmath import truncated_div

# The operators, under the names that the tile IR has for them.
BINARY = {
    **{"+": "add", "-": "sub", "*": "mul", "/": "div", "//": "div", "%": "rem"},
    **{"<<": "shl", ">>": "shr", "&": "and", "|": "or", "^": "xor"},
    **{"<": "lt", "<=": "le", ">": "gt", ">=": "ge", "==": "eq", "!=": "ne"},
}


def _divide(a: int, b: int) -> int:
    """Truncates toward zero. Dividing by zero is unspecified, and gives 0."""
    return truncated_div(a, b) if b else 0


# Results are not wrapped: the caller knows the width.
FOLDS: dict[str, Callable[..., int]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "xor")},
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")},
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "div": _divide,
    "rem": lambda a, b: a - b * _divide(a, b),
    "shl": lambda a, b: a << b if 0 <= b < 64 else 0,
    "shr": lambda a, b: a >> (b if 0 <= b < 64 else 63),
    "min": min,
    "max": max,
    "popcount": lambda a: (a & 0xFFFFFFFF).bit_count(),
}

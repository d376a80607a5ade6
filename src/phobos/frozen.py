"""`@frozen` declares a value: a dataclass that is compared and hashed by its fields, and never changed.

`@dataclass(frozen=True)` would do, but it writes and compiles six methods for each class. With the compiler's two
hundred classes, that is a tenth of a cold compile. Here it writes only `__init__`, and the other methods are closures.
It is mypy that refuses an assignment to a field, so an instance is also quicker to make.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import Any, TypeVar, dataclass_transform, overload

T = TypeVar("T")


@overload
def frozen(cls: type[T], /) -> type[T]: ...
@overload
def frozen(*, eq: bool) -> Callable[[type[T]], type[T]]: ...
@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def frozen(cls: Any = None, /, *, eq: bool = True) -> Any:
    """With `eq=False`, an instance equals only itself. A method that the class defines itself stays."""
    if cls is None:
        return functools.partial(frozen, eq=eq)
    cls.__doc__ = cls.__doc__ or cls.__name__  # or `dataclass` would take long to word one
    dataclass(cls, eq=False, repr=False)
    methods = {"__repr__": _repr, **(_comparisons(cls) if eq else {})}
    for name, method in methods.items():
        if vars(cls).get(name) is None:
            setattr(cls, name, method)
    return cls


def _comparisons(cls: Any) -> dict[str, Callable[..., Any]]:
    names = [part.name for part in fields(cls) if part.compare]
    # `attrgetter` gives a tuple only for several names.
    values = attrgetter(*names) if len(names) > 1 else lambda self: tuple([getattr(self, name) for name in names])

    def equals(self: Any, other: Any) -> Any:
        return values(self) == values(other) if type(other) is type(self) else NotImplemented

    return {"__eq__": equals, "__hash__": lambda self: hash(values(self))}


def _repr(self: Any) -> str:
    shown = [f"{part.name}={getattr(self, part.name)!r}" for part in fields(self) if part.repr]
    return f"{type(self).__qualname__}({', '.join(shown)})"

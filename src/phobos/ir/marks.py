"""Typed attributes that a pass puts on ops which do not declare them, such as `pgpu.tiling` on a `tile.dot`.

MLIR calls these discardable attributes. Each is declared once, with its type and the ops that may carry it, and
`verify_marks` refuses any other.
"""

from __future__ import annotations

from typing import Any, Generic, TypeVar

from xdsl.dialects.builtin import IntegerAttr, UnitAttr, i64
from xdsl.ir import Attribute, Data, Operation
from xdsl.irdl import IRDLOperation
from xdsl.utils.exceptions import VerifyException

from phobos.ir.records import attribute_of

T = TypeVar("T")

_DECLARED: dict[str, Flag | Mark[Any]] = {}


class Flag:
    """A mark that an op has or lacks."""

    def __init__(self, name: str, on: Any) -> None:
        self.name, self.on = name, on
        _DECLARED[name] = self

    def of(self, op: Operation) -> bool:
        return self.name in op.attributes

    def set(self, op: Operation, present: bool = True) -> None:
        if present:
            op.attributes[self.name] = UnitAttr()
        else:
            op.attributes.pop(self.name, None)

    def accepts(self, attribute: Attribute) -> bool:
        return isinstance(attribute, UnitAttr)


class Mark(Generic[T]):
    """A mark with a value: an integer, or a record."""

    def __init__(self, name: str, kind: type[T], on: Any) -> None:
        self.name, self.kind, self.on = name, kind, on
        _DECLARED[name] = self

    def get(self, op: Operation) -> T | None:
        attribute: Any = op.attributes.get(self.name)
        if attribute is None:
            return None
        return attribute.value.data if self.kind is int else attribute.data

    def of(self, op: Operation) -> T:
        """The value, which the op must have."""
        value = self.get(op)
        assert value is not None, f"`{op.name}` has no `{self.name}`"
        return value

    def set(self, op: Operation, value: T | None) -> None:
        if value is None:
            op.attributes.pop(self.name, None)
        else:
            op.attributes[self.name] = IntegerAttr(value, i64) if isinstance(value, int) else attribute_of(value)

    def accepts(self, attribute: Attribute) -> bool:
        if self.kind is int:
            return isinstance(attribute, IntegerAttr)
        return isinstance(attribute, Data) and isinstance(attribute.data, self.kind)


def verify_marks(op: Operation) -> None:
    """Every attribute is one of the op's own, or a mark that is declared for it."""
    own = op.get_irdl_definition().attributes if isinstance(op, IRDLOperation) else {}
    for name, attribute in op.attributes.items():
        if name in own:
            continue
        mark = _DECLARED.get(name)
        if mark is None or not isinstance(op, mark.on):
            allowed = [*own, *(name for name, mark in _DECLARED.items() if isinstance(op, mark.on))]
            raise VerifyException(f"it has no attribute `{name}`; it may have {', '.join(allowed) or 'none'}")
        if not mark.accepts(attribute):
            raise VerifyException(f"`{name}` cannot be {attribute}")

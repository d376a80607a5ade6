"""Makes an MLIR attribute of a frozen dataclass. Its text follows from the fields' types, and parses back.

    Staging(buffer=SharedLayout(..), copies=2, by_tma=True)
    #pgpu.staging<buffer = #shared0, copies = 2, by_tma = true>

A field that has its default is left out. A field whose class is an attribute too prints as that attribute, and so can
be an alias. Any other dataclass prints as its values in order, such as `(2, -1, 1)`.
"""

from __future__ import annotations

import dataclasses
import types
import typing
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, Literal, TypeVar

from xdsl.ir import Attribute, Data
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from phobos.dtypes import DTYPES, DType

T = TypeVar("T")

_ATTRIBUTES: dict[type, type[Data[Any]]] = {}


def record_attribute(attribute_name: str, record: type[T]) -> type[Data[T]]:
    """Defines the attribute that holds instances of a dataclass."""

    class Record(Data[Any]):
        name = attribute_name

        @classmethod
        def parse_parameter(cls, parser: AttrParser) -> T:
            return _parse_fields(parser, record)

        def print_parameter(self, printer: Printer) -> None:
            _print_fields(printer, self.data)

    Record.__name__ = Record.__qualname__ = f"{record.__name__}Attr"
    _ATTRIBUTES[record] = irdl_attr_definition(Record)
    return _ATTRIBUTES[record]


def record_attributes() -> list[type[Attribute]]:
    return list(_ATTRIBUTES.values())


def attribute_of(record: Any) -> Attribute:
    return _ATTRIBUTES[type(record)](record)


@cache
def _hints(record: Any) -> dict[str, Any]:
    return typing.get_type_hints(record)


def _default(field: dataclasses.Field[Any]) -> Any:
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def _print_fields(printer: Printer, record: Any) -> None:
    def print_field(name: str) -> None:
        printer.print_string(f"{name} = ")
        _print(printer, getattr(record, name))

    given = [field.name for field in dataclasses.fields(record) if getattr(record, field.name) != _default(field)]
    with printer.in_angle_brackets():
        printer.print_list(given, print_field)


def _print(printer: Printer, value: Any) -> None:
    def print_item(item: Any) -> None:
        _print(printer, item)

    def print_entry(entry: tuple[str, Any]) -> None:
        printer.print_identifier_or_string_literal(entry[0])
        printer.print_string(" = ")
        _print(printer, entry[1])

    if value is None or isinstance(value, int | DType):
        printer.print_string(str(value).lower())
    elif isinstance(value, str):
        printer.print_string_literal(value)
    elif type(value) in _ATTRIBUTES:
        printer.print_attribute(attribute_of(value))
    elif dataclasses.is_dataclass(value):
        with printer.in_parens():
            printer.print_list([getattr(value, field.name) for field in dataclasses.fields(value)], print_item)
    elif isinstance(value, Mapping):
        with printer.in_braces():
            printer.print_list(value.items(), print_entry)
    else:
        with printer.in_square_brackets():
            printer.print_list(sorted(value) if isinstance(value, frozenset) else value, print_item)


def _parse_fields(parser: AttrParser, record: Any) -> Any:
    start, hints = parser.pos, _hints(record)

    def parse_field() -> tuple[str, Any]:
        at, name = parser.pos, parser.parse_identifier()
        if name not in hints:
            parser.raise_error(f"no field `{name}` here; the fields are {', '.join(hints)}", at)
        parser.parse_punctuation("=")
        return name, _parse(parser, hints[name])

    return _build(parser, start, record, dict(parser.parse_comma_separated_list(parser.Delimiter.ANGLE, parse_field)))


def _build(parser: AttrParser, start: int, record: Any, given: dict[str, Any]) -> Any:
    for field in dataclasses.fields(record):
        if field.name not in given and _default(field) is dataclasses.MISSING:
            parser.raise_error(f"the field `{field.name}` is missing", start)
    try:
        return record(**given)
    except ValueError as error:
        parser.raise_error(str(error), start)


def _parse(parser: AttrParser, hint: Any) -> Any:
    """A value of the type that `hint` names."""
    origin, arguments, start = typing.get_origin(hint), typing.get_args(hint), parser.pos
    if origin in (typing.Union, types.UnionType):
        kinds = [kind for kind in arguments if kind is not type(None)]
        if len(kinds) < len(arguments) and parser.parse_optional_keyword("none"):
            return None
        return _parse(parser, kinds[0] if len(kinds) == 1 else Any)
    if origin is Literal:
        if (value := _parse(parser, Any)) not in arguments:
            parser.raise_error(f"expected one of {', '.join(map(_quoted, arguments))}", start)
        return value
    if origin is tuple and arguments[-1] is not ...:
        return tuple(_parse_in_order(parser, "[]", arguments, least=len(arguments)))
    if origin in (tuple, list, frozenset):
        return origin(parser.parse_comma_separated_list(parser.Delimiter.SQUARE, lambda: _parse(parser, arguments[0])))
    if origin in (dict, Mapping):
        return _parse_entries(parser, lambda key: arguments[1])
    if typing.is_typeddict(hint):
        entries = _parse_entries(parser, lambda key: _hints(hint).get(key, Any))
        if unknown := set(entries) - set(_hints(hint)):
            parser.raise_error(f"no key `{min(unknown)}` here; the keys are {', '.join(_hints(hint))}", start)
        return entries
    if hint in _ATTRIBUTES:
        attribute = parser.parse_attribute()
        if not isinstance(attribute, _ATTRIBUTES[hint]):
            parser.raise_error(f"expected a `#{_ATTRIBUTES[hint].name}`", start)
        return attribute.data
    if hint is DType:
        if (name := parser.parse_identifier()) not in DTYPES:
            parser.raise_error(f"`{name}` is no element type", start)
        return DTYPES[name]
    if hasattr(hint, "__dataclass_fields__"):
        hints = _hints(hint)
        values = _parse_in_order(parser, "()", tuple(hints.values()), least=1)
        return _build(parser, start, hint, dict(zip(hints, values, strict=False)))
    return _parse_plain(parser, hint)


def _quoted(choice: object) -> str:
    return f'"{choice}"' if isinstance(choice, str) else str(choice)


def _parse_in_order(parser: AttrParser, brackets: str, hints: tuple[Any, ...], least: int) -> list[Any]:
    parser.parse_characters(brackets[0])
    values = [_parse(parser, hints[0])]
    for hint in hints[1:]:
        if len(values) < least:
            parser.parse_punctuation(",")
        elif not parser.parse_optional_punctuation(","):
            break
        values.append(_parse(parser, hint))
    parser.parse_characters(brackets[1])
    return values


def _parse_entries(parser: AttrParser, hint_of: Callable[[str], Any]) -> dict[str, Any]:
    def parse_entry() -> tuple[str, Any]:
        key = parser.parse_identifier_or_str_literal()
        parser.parse_punctuation("=")
        return key, _parse(parser, hint_of(key))

    return dict(parser.parse_comma_separated_list(parser.Delimiter.BRACES, parse_entry))


def _parse_plain(parser: AttrParser, hint: Any) -> Any:
    """A boolean, an integer or a string. Without a type to go by, also a list of them, as a formula is."""
    if hint is bool:
        return parser.parse_boolean()
    if hint is int:
        return parser.parse_integer(allow_boolean=False)
    if hint is str:
        return parser.parse_str_literal()
    if (number := parser.parse_optional_integer(allow_boolean=False)) is not None:
        return number
    if (text := parser.parse_optional_str_literal()) is not None:
        return text
    return parser.parse_comma_separated_list(parser.Delimiter.SQUARE, lambda: _parse_plain(parser, Any))

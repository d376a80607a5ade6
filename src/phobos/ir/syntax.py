"""The one textual form that all ops of both dialects share. It follows from an op's declaration.

    %t = tile.load %A[%row, %col] {axes = array<i32: 0, 1>} : !tile.value<f16[128, 64]>
    %s = tile.elementwise add %x, %y : f32
    pgpu.role attributes {warps = 4 : i64} { .. }

After the name come the op's `LEADING` attribute, if it has one, then its operands, other attributes, region and the
types of its results. A group of operands stands in brackets, unless the op has no others. A region's `pgpu.yield`
is left out.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar, Self

from xdsl.dialects.builtin import DenseArrayBase, StringAttr, i32
from xdsl.ir import Attribute, Block, Region, SSAValue
from xdsl.irdl import IRDLOperation, VariadicDef, irdl_op_definition, traits_def
from xdsl.parser import Parser, UnresolvedOperand
from xdsl.printer import Printer
from xdsl.traits import IsTerminator

from phobos.ir.concrete import Concrete

_SEGMENTS = "operandSegmentSizes"


class Op(IRDLOperation, metaclass=Concrete):
    LEADING: ClassVar[str | None] = None

    def print(self, printer: Printer) -> None:
        rest = {name: value for name, value in self.attributes.items() if name not in (self.LEADING, _SEGMENTS)}
        if self.LEADING:
            printer.print_string(" ")
            leading = self.attributes[self.LEADING]
            if isinstance(leading, StringAttr):
                printer.print_identifier_or_string_literal(leading.data)
            else:
                printer.print_attribute(leading)
        self._print_operands(printer)
        printer.print_op_attributes(rest, print_keyword=bool(self.regions))
        for region in self.regions:
            printer.print_string(" ")
            printer.print_region(region, print_empty_block=False, print_block_terminators=False)
        if self.results:
            printer.print_string(" : ")
            printer.print_list(self.result_types, printer.print_attribute)

    def _print_operands(self, printer: Printer) -> None:
        groups = self.get_irdl_definition().operands
        for position, (name, declaration) in enumerate(groups):
            values = getattr(self, name)
            if not isinstance(declaration, VariadicDef):
                printer.print_string(", " if position else " ")
                printer.print_operand(values)
            elif len(groups) > 1:
                printer.print_string("" if name == "offsets" else ", ")
                with printer.in_square_brackets():
                    printer.print_list(values, printer.print_operand)
            elif values:
                printer.print_string(" ")
                printer.print_list(values, printer.print_operand)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        definition, attributes = cls.get_irdl_definition(), dict[str, Attribute]()
        if cls.LEADING:
            word = parser.parse_optional_identifier_or_str_literal()
            attributes[cls.LEADING] = parser.parse_attribute() if word is None else StringAttr(word)
        groups = cls._parse_operands(parser)
        if _SEGMENTS in definition.attributes:
            attributes[_SEGMENTS] = DenseArrayBase.from_list(i32, [len(group) for group in groups])
        if not definition.regions or parser.parse_optional_keyword("attributes"):
            attributes |= parser.parse_optional_attr_dict()
        regions = [_with_terminator(parser.parse_region()) for _ in definition.regions]
        types: Sequence[Attribute] = []
        if parser.parse_optional_punctuation(":"):
            types = parser.parse_comma_separated_list(parser.Delimiter.NONE, parser.parse_type)
        operands = [value for group in groups for value in group]
        return cls.create(operands=operands, result_types=types, attributes=attributes, regions=regions)

    @classmethod
    def _parse_operands(cls, parser: Parser) -> list[list[SSAValue]]:
        declared, groups = cls.get_irdl_definition().operands, list[list[SSAValue]]()
        for position, (name, declaration) in enumerate(declared):
            if position and name != "offsets":
                parser.parse_punctuation(",", f" and then the operand `{name}`")
            if not isinstance(declaration, VariadicDef):
                named = [parser.parse_unresolved_operand(f"expected the operand `{name}`")]
            elif len(declared) > 1:
                named = parser.parse_comma_separated_list(parser.Delimiter.SQUARE, parser.parse_unresolved_operand)
            else:
                first, later = parser.parse_optional_unresolved_operand, parser.parse_unresolved_operand
                named = parser.parse_optional_undelimited_comma_separated_list(first, later) or []
            groups.append([_defined(parser, operand) for operand in named])
        return groups


def _defined(parser: Parser, operand: UnresolvedOperand) -> SSAValue:
    """An operand is defined before its use, so the text need not repeat its type."""
    values = parser.ssa_values.get(operand.operand_name, ())
    if operand.index >= len(values):
        parser.raise_error(f"the operand `{operand.span.text}` is not defined before this", operand.span)
    return values[operand.index]


@irdl_op_definition
class YieldOp(Op):
    """Ends the region of a `pgpu` op."""

    name = "pgpu.yield"
    traits = traits_def(IsTerminator())


def _with_terminator(region: Region) -> Region:
    if not region.blocks:
        region.add_block(Block())
    if not isinstance(region.blocks[-1].last_op, YieldOp):
        region.blocks[-1].add_op(YieldOp.create())
    return region

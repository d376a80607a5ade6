"""The text of both dialects: printing a module, and parsing one.

Layouts and other long attributes are printed once, as aliases. In the gpu IR an op also has its place in the source, as
`loc("file":line:column)`, wherever that differs from the op's before it. PTX keeps these places, so printed IR compiles
to the same bytes. In a function that has none, an op's place is its own line.
"""

from __future__ import annotations

import io
import re
from collections.abc import Sequence
from functools import cache

from xdsl.context import Context
from xdsl.dialects import arith, builtin, func, scf
from xdsl.dialects.builtin import FileLineColLoc, ModuleOp, StringAttr
from xdsl.ir import Attribute, Dialect, Operation, TypeAttribute
from xdsl.parser import Parser, ParserState
from xdsl.printer import Printer
from xdsl.utils.exceptions import ParseError, VerifyException
from xdsl.utils.lexer import Input
from xdsl.utils.mlir_lexer import MLIRLexer, MLIRToken, MLIRTokenKind, StringLiteral

from phobos.diagnostics import CompileError, Source, Span
from phobos.ir import syntax
from phobos.ir.builder import integer
from phobos.ir.gpu import clusters, launches, marks, pipelines, roles, stream_k, tensor_memory
from phobos.ir.gpu import ops as gpu
from phobos.ir.kernel import Kernel, Parameter, location_of, span_of
from phobos.ir.records import record_attributes
from phobos.ir.tile import folds, ops, quantized, shapes, sorting, threads
from phobos.ir.types import MemoryType, TileType, dtype_of

# The attributes that get aliases, with the stem of their names.
_ALIASED = {"pgpu.layout": "layout", "pgpu.shared": "shared", "pgpu.tiling": "mma", "pgpu.access": "access"}
_ALIASED |= {"pgpu.tensor_class": "class", "pgpu.entry": "entry", "pgpu.tmem": "tmem", "tile.combiner": "combiner"}


@cache
def _context() -> Context:
    modules = (
        ops,
        folds,
        quantized,
        shapes,
        sorting,
        threads,
        gpu,
        roles,
        launches,
        clusters,
        pipelines,
        stream_k,
        tensor_memory,
        syntax,
    )
    classes = {kind for module in modules for kind in vars(module).values() if isinstance(kind, type)}
    kinds: list[type[Operation]] = [kind for kind in classes if issubclass(kind, syntax.Op) and "name" in vars(kind)]
    assert marks.ENTRY  # importing the marks has defined the last of the records
    attributes: list[type[Attribute]] = [TileType, MemoryType, pipelines.PipelineType, folds.CombinerAttr]
    attributes += record_attributes()
    context = Context()
    for dialect in (builtin.Builtin, func.Func, arith.Arith, scf.Scf):
        context.load_dialect(dialect)
    for prefix in ("tile", "pgpu"):
        own_ops = [kind for kind in kinds if kind.name.startswith(f"{prefix}.")]
        context.load_dialect(Dialect(prefix, own_ops, [kind for kind in attributes if kind.name.startswith(prefix)]))
    return context


class ModulePrinter(Printer):
    """Prints to `text`, and gathers the definitions of the aliases that it uses."""

    def __init__(self, generic: bool = False, places: bool = False) -> None:
        self.text = io.StringIO()
        super().__init__(self.text, print_generic_format=generic)
        self.definitions: list[str] = []
        self._aliases: dict[str, str] = {}  # by the attribute's own text
        self._places, self._last_place = places, ""

    def print_attribute(self, attribute: Attribute) -> None:
        if self.print_generic_format or attribute.name not in _ALIASED:
            return super().print_attribute(attribute)
        inner = ModulePrinter()
        inner.definitions, inner._aliases = self.definitions, self._aliases
        Printer.print_attribute(inner, attribute)
        spelled, stem = inner.text.getvalue(), f"#{_ALIASED[attribute.name]}"
        if spelled not in self._aliases:
            self._aliases[spelled] = f"{stem}{sum(name.startswith(stem) for name in self._aliases.values())}"
            self.definitions.append(f"{self._aliases[spelled]} = {spelled}")
        self.print_string(self._aliases[spelled])

    def print_op(self, op: Operation) -> None:
        span = span_of(op) if self._places else None
        is_new = span is not None and (str(span) != self._last_place or isinstance(op, func.FuncOp))
        if is_new:
            self._last_place = str(span)
        super().print_op(op)
        if is_new:
            self.print_string(" ")
            self.print_attribute(op.location)


def module_text(module: ModuleOp, generic: bool = False, places: bool = False) -> str:
    """`generic` gives the form that needs no knowledge of any dialect."""
    printer = ModulePrinter(generic, places)
    printer.print_op(module)
    return "\n".join([*printer.definitions, printer.text.getvalue()]) + "\n"


def tile_text(kernels: Sequence[Kernel], chip: str, generic: bool = False) -> str:
    """The kernels as one verified module, at any stage before the finished gpu IR."""
    functions = [kernel.func.clone() for kernel in kernels]
    for function, kernel in zip(functions, kernels, strict=True):
        function.attributes["tile.threads"] = integer(kernel.threads)
    index_bits = max((kernel.index_bits for kernel in kernels), default=32)
    module = ModuleOp(list(functions), {"tile.chip": StringAttr(chip), "tile.index_bits": integer(index_bits)})
    module.verify()
    return module_text(module, generic)


class _Lexer(MLIRLexer):
    """All our strings are UTF-8 text. xDSL's own pattern takes exponential time on one that is not closed."""

    _unescaped_characters_regex = re.compile(r'"(?:[^"\\\n\v\f]|\\(?:["nt\\]|[0-9A-Fa-f]{2}))*"')

    def _lex_string_literal(self, start_pos: int) -> MLIRToken:
        literal = super()._lex_string_literal(start_pos).span
        assert isinstance(literal, StringLiteral)
        try:
            literal.bytes_contents.decode()
        except UnicodeDecodeError:
            raise ParseError(literal, "this string is not UTF-8") from None
        return MLIRToken(MLIRTokenKind.STRING_LIT, literal)


class _Parser(Parser):
    """Notes the offset in the text at which each op starts."""

    def __init__(self, source: Source) -> None:
        super().__init__(_context(), "")
        self._parser_state = ParserState(_Lexer(Input(source.text, source.name)))
        self.starts: dict[Operation, int] = {}

    def parse_operation(self) -> Operation:
        start = self.pos
        op = super().parse_operation()
        self.starts[op] = start
        return op

    def parse_optional_type(self) -> TypeAttribute | None:
        """xDSL would allocate all of a constant whose type is `i1000000000000` or a tensor of that size."""
        start, found = self.pos, super().parse_optional_type()
        if isinstance(found, builtin.ShapedType) or (isinstance(found, builtin.IntegerType) and found.bitwidth > 64):
            self.raise_error("Phobos does not use this type", start)
        return found

    def _get_op_by_name(self, name: str) -> type[Operation]:
        if not self.ctx.get_optional_op(name, dialect_stack=self._parser_state.dialect_stack):
            self.raise_error(f"there is no op `{name}`", self.lexer.input.content.rfind(name, 0, self.pos))
        return super()._get_op_by_name(name)


def _span_at(source: Source, offset: int, length: int = 1) -> Span:
    line_start = source.text.rfind("\n", 0, offset) + 1
    return Span(source, source.text.count("\n", 0, offset) + 1, offset - line_start + 1, length)


def parse_module(source: Source) -> tuple[ModuleOp, dict[Operation, Span]]:
    """The module, not yet verified, and where each of its ops stands in the text."""
    try:
        parser = _Parser(source)
        module = parser.parse_module()
    except ParseError as error:
        raise CompileError(_span_at(source, error.span.start, error.span.len), error.msg) from None
    except VerifyException as error:  # of an attribute, such as `256 : i8`. The parser stands just after it.
        end = len(source.text[: parser.pos].rstrip())
        raise CompileError(_span_at(source, end - 1), str(error).strip().splitlines()[-1]) from None
    except RecursionError:
        raise CompileError(_span_at(source, parser.pos), "this is nested too deeply") from None
    written, last = dict[Operation, Span](), _span_at(source, 0)
    for op in module.walk():  # a terminator that the text leaves out counts as the op before it
        written[op] = last = _span_at(source, parser.starts[op]) if op in parser.starts else last
    for function in module.ops:
        _restore_places(function, written)
    return module, written


def _restore_places(function: Operation, written: dict[Operation, Span]) -> None:
    has_places = isinstance(function.location, FileLineColLoc)
    place = written[function]
    for op in function.walk():
        if isinstance(given := op.location, FileLineColLoc):
            place = Span(Source(given.filename.data, ""), given.line.data, given.column.data)
        elif not has_places:
            place = written[op]
        op.location = location_of(place)


def parse_kernels(source: Source) -> list[Kernel]:
    """The kernels of a module that `tile_text` printed. Their parameters are called what their arguments are."""
    module, written = parse_module(source)
    module.verify()
    kernels = []
    for function in module.ops:
        assert isinstance(function, func.FuncOp)
        parameters = tuple(
            Parameter(
                value.name_hint or "",
                dtype_of(value),
                value.type.data.shape if isinstance(value.type, MemoryType) else None,
            )
            for value in function.args
        )
        index_bits, threads = module.attributes["tile.index_bits"], function.attributes.pop("tile.threads")
        assert isinstance(index_bits, builtin.IntegerAttr) and isinstance(threads, builtin.IntegerAttr)
        kernel = Kernel(function.sym_name.data, written[function], function, parameters, index_bits.value.data)
        kernel.threads = threads.value.data
        kernels.append(kernel)
    for kernel in kernels:
        kernel.func.detach()
    return kernels

"""The state of one attempt at checking a kernel."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

from xdsl.ir import Block, Operation, SSAValue

from phobos.check.dataflow import Marks
from phobos.check.forms import Form, Forms
from phobos.check.values import Binding, Constant, Entity, Function, Scalar, Site, Size, Value, Variable
from phobos.contract import Requirement, Scratch
from phobos.diagnostics import CompileError, Remark, Span
from phobos.dtypes import DType, index_dtype
from phobos.frozen import frozen
from phobos.ir.builder import Builder
from phobos.ir.kernel import location_of
from phobos.ir.tile.threads import ScratchOp
from phobos.ir.types import dtype_of
from phobos.syntax import Header, Program, tree

Flag = bool | SSAValue


class NeedsExtent(CompileError):
    """The kernel needs the value of an extent to be among its constants."""

    extent: str


class NeedsWideIndex(Exception):
    """Ends a survey: the kernel has something that widens its module's index."""


@frozen
class Flow:
    """Whether control is still in the iteration, the loop and the kernel. All hold where a statement starts."""

    iteration: Flag = True
    loop: Flag = True
    kernel: Flag = True


@frozen
class Inlining:
    function: Function
    call: Span


class Observer(Protocol):
    """Sees what the IR does not keep: the author's names, and the calls of the library."""

    def after_statement(self, cx: Context) -> None: ...

    def library_call(self, cx: Context, name: str, arguments: Sequence[Entity], result: Value) -> Value:
        """What stands for the call: its inlined `result`, or another value."""


def site_of(op: Operation) -> Site:
    site: Site = vars(op.location)["site"]
    return site


class Context:
    def __init__(
        self, program: Program, library: Program | None, header: Header, index_bits: int, learned: set[Hashable]
    ) -> None:
        self.program = program
        self.library = library
        self.header = header
        self.index = index_dtype(index_bits)
        self.surveying = False  # this attempt only asks whether the index must be wide
        # What attempts have found out too late to act on: the key of a tile that needs a buffer, or a fact such as
        # ("is assigned", key). An attempt that adds to it is repeated.
        self.learned = learned
        self.observer: Observer | None = None

        self.body = Block()
        self.builder = Builder(self.body)
        self.forms = Forms()
        self.remarks: list[Remark] = []
        self.mistakes: list[CompileError] = []
        self.has_gaps = False  # a statement was skipped, so the IR is not whole
        self.scope: ChainMap[str, Binding] = ChainMap()
        self.variables: list[Variable] = []  # those that are alive and may change, hidden ones too
        self.calls: list[Inlining] = []
        self.expansions: dict[int, int] = {}  # by a function's id: the nodes in one call of it
        self.expanded = 0  # nodes, in the calls so far
        self.written_out = 0  # nodes, in the iterations of `for<const>` loops so far
        self.copies = 1  # how many of this statement unrolling makes
        self.flow = Flow()
        self.branches = 0  # how many enclose this statement
        self.loops = 0  # how many enclose this statement, within its function
        self.site = Site(header.span)
        self.statements = 0  # checked so far
        self.statement = 0  # the number of this one
        self.declaring: tuple[tree.Expr, DType, tuple[int, ...]] | None = None  # a value, and its declared type
        self.ones_may_vary = 1 in header.constants.values()  # a size of 1 may be larger in another variant
        self.has_dot = False  # so far
        self.in_sum = False  # slices are runs, and are widened as they are read

        self.named_sizes: dict[Form, Scalar] = {}  # quotients that are the size of a tensor's axis
        self.memory_names: dict[SSAValue, str] = {}
        self.uniformity: Marks | None = None  # once the whole body is built
        self.same_in_warp: set[SSAValue] = set()  # the results of folds
        self.runs: dict[Hashable, list[SSAValue]] = {}  # the last reading of each
        self.idle_conversions: list[tuple[Hashable, SSAValue, int]] = []  # a `let`, its memory and its statement
        self.guards: set[Operation] = set()  # the branches around statements that follow a jump
        self.workspaces: dict[str, Scratch] = {}
        self.requirements: list[Requirement] = []
        self.wanted_extents: set[str] = set()  # see `Kernel`
        self.barrier_words: SSAValue | None = None

    @property
    def in_library(self) -> bool:
        return bool(self.calls) and self.calls[-1].function.in_library

    def site_at(self, span: Span) -> Site:
        """A place in a library function becomes the author's call of it."""
        calls, prefix, inner = self.calls, "", []
        first = next((i for i, call in enumerate(calls) if call.function.in_library), None)
        if first is not None and self.in_library:
            prefix = f"in `{calls[first].function.definition.name}`: "
            if not span.source.name.startswith("<std"):
                inner = [(span, "in this line of the library")]
            span, calls = calls[first].call, calls[:first]
        own = [call for call in calls if not call.function.in_library or call is calls[first or 0]]
        notes = [(call.call, f"in this call of `{call.function.definition.name}`") for call in reversed(own)]
        return Site(span, (*inner, *notes), prefix, self.statement)

    def at(self, place: Span | Site) -> None:
        """Makes this the place of the next ops and errors."""
        self.site = place if isinstance(place, Site) else self.site_at(place)
        self.builder.location = location_of(self.site.span)
        vars(self.builder.location)["site"] = self.site

    def error(self, message: str, help: str | None = None, span: Span | None = None) -> CompileError:
        return (self.site_at(span) if span else self.site).error(message, help)

    def warn(self, site: Site, topic: str, message: str, help: str | None = None) -> None:
        remark = Remark(site.span, topic, site.prefix + message, help, "warning")
        if remark not in self.remarks:
            self.remarks.append(remark)

    def text(self, node: tree.Node) -> str:
        """The node in backquotes. In the library, a parameter shows as the author's argument."""
        return f"`{self.origin(node).text}`"

    def origin(self, node: tree.Node) -> Span:
        binding = self.scope.get(node.name) if self.in_library and isinstance(node, tree.Name) else None
        return binding.span if binding and binding.is_argument else node.span

    @contextmanager
    def scoped(self) -> Iterator[None]:
        scope, count = self.scope, len(self.variables)
        self.scope = scope.new_child()
        yield
        self.scope = scope
        del self.variables[count:]

    @contextmanager
    def before(self, op: Operation) -> Iterator[None]:
        """Builds in front of `op`, at its place in the source."""
        assert op.parent
        with self.builder.inside(op.parent):
            self.builder.anchor = op
            self.at(site_of(op))
            yield

    @contextmanager
    def at_start(self) -> Iterator[None]:
        """Builds at the top of the kernel, where all that follows can use the result."""
        with self.builder.inside(self.body):
            self.builder.anchor = next((op for op in self.body.ops if not isinstance(op, ScratchOp)), None)
            yield

    def needs_wide_index(self) -> None:
        if self.surveying:
            raise NeedsWideIndex

    def integer(self, number: int) -> Constant:
        return Constant(self.index, self.index, number)

    def scalar(self, ssa: SSAValue, dtype: DType | None = None, form: Form | None = None) -> Scalar:
        return Scalar(dtype or dtype_of(ssa), dtype_of(ssa), ssa, form or self.forms.atom(ssa))

    def size_value(self, size: Size) -> Value:
        return self.integer(size) if isinstance(size, int) else size

    def form(self, value: Value | Size) -> Form:
        if isinstance(value, Constant) and value.held.is_float:
            return self.forms.atom(repr(value.number), frozenset())
        if isinstance(value, int | Constant):
            return Form(value if isinstance(value, int) else int(value.number))
        assert isinstance(value, Scalar)
        return value.form

    def ssa(self, value: Value | Size) -> SSAValue:
        """A scalar's SSA value, in the type that it is held in."""
        if isinstance(value, int):
            return self.builder.constant(value, self.index)
        if isinstance(value, Constant):
            return self.builder.constant(self.number(value), value.held)
        assert isinstance(value, Scalar)
        return value.ssa

    def number(self, constant: Constant) -> int | float:
        if constant.misfit:
            text = constant.misfit.span.text
            fault = "too small" if constant.number == 0 else "too large"
            help = "a literal keeps its digits only beside an `f64`"
            if constant.number:
                help += "; infinity is `inf`"
            raise constant.misfit.error(f"`{text}` is {fault} for an `f32`", help)
        return constant.number

    def ask_for_extents(self, value: Value, site: Site | None = None) -> None:
        """Raises `NeedsExtent` if fixing an extent would bring this scalar closer to being a constant."""
        if isinstance(value, Scalar) and (names := value.form.extents):
            name = min(names)
            help = f"give it with `--set {name}=..`, or declare it with `@const({name} = ..)`"
            error = (site or self.site).error(f"the extent `{name}` is needed as a constant here", help, NeedsExtent)
            assert isinstance(error, NeedsExtent)
            error.extent = name
            raise error

"""The state of one kernel's code generation, and the table of what emits each op.

An SSA value of the gpu IR stands for one of these:

    a scalar                     Value
    a tile in registers          list[Value], one for each register of its layout
    a tile in shared memory      shared.SharedTile
    a tile in tensor memory      Value, its address
    a tensor or a buffer         memories.Memory
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from xdsl.dialects import scf
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation, SSAValue

from phobos.codegen.assembly import compute, run
from phobos.codegen.llvm import Function, Guard, Number, Value, Variable, all_of
from phobos.codegen.provenance import Provenance
from phobos.contract import Argument
from phobos.diagnostics import CompileError, Span
from phobos.dtypes import I32, I64
from phobos.intmath import cdiv
from phobos.ir.editing import is_pure
from phobos.ir.gpu import marks
from phobos.ir.gpu.entry import Entry
from phobos.ir.kernel import span_of
from phobos.ir.tile.ops import ElementwiseOp
from phobos.ir.types import dtype_of, is_tile
from phobos.layout.registers import Layout, Mode, Point, places
from phobos.target import Target

OpT = TypeVar("OpT", bound=Operation)
Emit = Callable[["Emitter", OpT], Any]

_EMITTERS: dict[type[Operation], Emit[Any]] = {}
CONSUMER_BARRIER = 1  # the kernel's own barrier, when there are producer threads that take no part
MOST_PATHS = 4096  # through the integer arithmetic that LLVM sees in one piece; a good hash has hundreds


class Untranslatable(Exception):
    """An op is not as its emitter expects. If the lowering wrote it, that is our bug."""

    def __init__(self, op: Operation) -> None:
        super().__init__(f"cannot translate `{op.name}`")
        self.op = op


def emits(*kinds: type[Operation]) -> Callable[[Emit[OpT]], Emit[OpT]]:
    """Registers the function for these ops. It returns the op's result, or a tuple if there are several."""

    def register(emit: Emit[OpT]) -> Emit[OpT]:
        _EMITTERS.update(dict.fromkeys(kinds, emit))
        return emit

    return register


@dataclass
class Emitter:
    function: FuncOp
    entry: Entry
    target: Target
    f: Function
    shared: Value  # the address of the CTA's shared memory
    thread: Value
    warp: Value
    values: dict[SSAValue, Any] = field(default_factory=dict)
    extents: dict[str, Value] = field(default_factory=dict)
    context: dict[str, Value] = field(default_factory=dict)  # `block.x` to `blocks.z`, as `i32`
    tensor_maps: list[Argument] = field(default_factory=list)
    # By pipeline: the next stage, and its phase.
    cursors: dict[Operation, tuple[Variable, Variable]] = field(default_factory=dict)
    issuer_cursors: dict[Operation, tuple[Variable, Variable]] = field(default_factory=dict)  # as it fills accumulators
    tensor_memory: Value | None = None  # the address of the CTA's columns
    multicasts: Value | None = None  # whether the two CTAs of this launch's clusters share their copies
    map_prefetches: int | None = None  # the place in the function that is reserved for prefetching the tensor maps
    postponed: list[Callable[[], object]] = field(default_factory=list)  # copies to issue among the next MMAs
    paths: dict[SSAValue, int] = field(default_factory=dict)  # from an elementwise result back to other values
    provenance: Provenance = field(default_factory=Provenance)
    has_roles: bool = False
    first_warp: int = 0  # of the current role
    is_elected: bool = False  # only one thread gets here

    def __getitem__(self, value: SSAValue) -> Any:
        return self.values[value]

    @property
    def name(self) -> str:
        return self.function.sym_name.data

    @property
    def span(self) -> Span:
        span = span_of(self.function)
        assert span
        return span

    def emit(self, op: Operation) -> None:
        if type(op) not in _EMITTERS:
            raise CompileError(span_of(op), f"`{op.name}` is not an op of the finished gpu IR")
        self.f.at(span_of(op))
        if isinstance(op, scf.ForOp):  # LLVM sees through a counter, to where it starts
            self.paths[op.body.block.args[0]] = self.paths.get(op.lb, 1)
        try:
            result = _EMITTERS[type(op)](self, op)
        except (AssertionError, ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise Untranslatable(op) from error
        if result is not None:
            self.values.update(zip(op.results, result if isinstance(result, tuple) else (result,), strict=True))
        if isinstance(op, ElementwiseOp):
            self._limit_paths(op)

    def _limit_paths(self, op: ElementwiseOp) -> None:
        """Now and then hides an integer from LLVM behind a `mov`, which ptxas removes.

        In a loop, LLVM 22 takes twice as long for each further step of `j = j / 2 + (j + 1) / 2`.
        """
        paths, dtype = sum(self.paths.get(arg, 1) for arg in op.args), dtype_of(op.result)
        if paths <= MOST_PATHS or dtype not in (I32, I64):
            self.paths[op.result] = paths
            return
        values = self[op.result] if is_tile(op.result) else [self[op.result]]
        hidden = [compute(self.f, f"mov.b{dtype.bits}", value.type, value) for value in values]
        self.values[op.result] = hidden if is_tile(op.result) else hidden[0]

    def emit_block(self, block: Block) -> Sequence[SSAValue]:
        """Emits the block's ops, and gives the operands of its terminator."""
        (*body, end), thread = block.ops, self.thread
        for op in body:
            if not (is_pure(op) or "interleaved" in op.attributes):
                self.catch_up()
            self.emit(op)
        self.catch_up()
        self.thread = thread  # an op may have taken it anew, for the rest of its block
        return end.operands

    def catch_up(self, parts: int = 1) -> None:
        """Issues the postponed copies, or with `parts`, the first of so many equal shares of them."""
        for _ in range(cdiv(len(self.postponed), parts)):
            self.postponed.pop(0)()

    @property
    def lane(self) -> Value:
        return self.thread % 32

    def barrier(self) -> None:
        if self.has_roles:
            run(self.f, "bar.sync", CONSUMER_BARRIER, self.entry.threads)
        else:
            run(self.f, "bar.sync", 0)

    def buffer(self, op: Operation) -> Value:
        """The address of the shared memory that was set aside for the op."""
        return self.shared + marks.BUFFER.of(op).offset_bytes

    def digits(self, modes: Sequence[Mode], number: Value) -> list[tuple[Mode, Value]]:
        return [(mode, number // place % mode.size) for mode, place in places(modes)]

    def coordinates(self, modes: Sequence[Mode], number: Value, rank: int) -> list[Number]:
        point: list[Number] = [0] * rank
        for mode, digit in self.digits(modes, number):
            if mode.axis is not None:
                point[mode.axis] += digit * mode.stride
        return point

    def origin(self, layout: Layout, rank: int) -> list[Number]:
        """The coordinates of this thread's first register. An elected thread holds the first thread's elements."""
        return [0] * rank if self.is_elected else self.coordinates(layout.thread, self.thread, rank)

    def is_first_replica(self, layout: Layout) -> Guard:
        return all_of(digit.equals(0) for mode, digit in self.digits(layout.thread, self.thread) if mode.axis is None)

    def within(self, layout: Layout, shape: Sequence[int], axes: Collection[int]) -> Callable[[Point], Guard]:
        """Tells whether the register with this offset holds an element, and not padding, as far as `axes` go."""
        origin = self.origin(layout, len(shape))
        reach = {axis: layout.thread_reach(axis) for axis in axes if layout.extent(axis) > shape[axis]}

        def test(point: Point) -> Guard:
            rooms = [(axis, shape[axis] - point[axis]) for axis in reach]
            return all_of(room > 0 and (reach[axis] < room or origin[axis] < room) for axis, room in rooms)

        return test

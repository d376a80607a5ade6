"""Finds the *chains*: `tcgen05` dots that add to one accumulator, which nothing else reads before the last of them.

    acc = 0                                 the chain begins
    for k:                                  a step that holds others
        s = dot(q, k, 0)                        another chain, of one step
        acc = dot(p, v, acc * shrink)           a step, with a scale for each row
    out = acc / total                       the chain has ended, and its accumulator is loaded

A chain begins and ends in one block. Every dot is in exactly one, if only by itself.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from xdsl.dialects import scf
from xdsl.ir import Block, Operation, OpResult, SSAValue

from phobos.dtypes import F32
from phobos.frozen import frozen
from phobos.ir.editing import is_zero, operands_if, terminator
from phobos.ir.gpu import marks
from phobos.ir.tile import ops
from phobos.ir.types import dtype_of, is_shared, shape_of
from phobos.ir.walking import blocks_of
from phobos.layout.mma import Tiling
from phobos.layout.registers import ROW


@frozen
class Add:
    op: ops.DotOp
    factors: SSAValue | None = None  # if the dot's `acc` is the accumulator times these


@frozen
class Carry:
    op: scf.ForOp | scf.IfOp
    place: int  # among its results
    blocks: tuple[Sequence[Step], ...]


Step = Add | Carry


def _adds_in(steps: Sequence[Step]) -> Iterator[Add]:
    for step in steps:
        if isinstance(step, Add):
            yield step
        else:
            for inner in step.blocks:
                yield from _adds_in(inner)


@frozen
class Chain:
    first: SSAValue
    steps: Sequence[Step]
    last: SSAValue

    @property
    def adds(self) -> list[Add]:
        return list(_adds_in(self.steps))

    @property
    def dots(self) -> list[ops.DotOp]:
        return [add.op for add in self.adds]

    @property
    def tiling(self) -> Tiling:
        return marks.TILING.of(self.dots[0])

    @property
    def is_written_by_threads(self) -> bool:
        """Whether they store its first value, scale it, or put an operand beside it."""
        return not is_zero(self.first) or any(add.factors or not is_shared(add.op.a) for add in self.adds)


def find_chains(root: Operation) -> list[Chain]:
    """The longest there are, from the last to the first. A dot that is marked `pgpu.unchained` stays alone."""
    chains, taken = list[Chain](), set[SSAValue]()
    for op in _backwards(root):
        for result in op.results:
            assert op.parent
            if result not in taken and (steps := (trace := _trace(result, op.parent)).steps):
                first = trace.first
                if isinstance(add := steps[0], Add):  # the threads can scale what is still in their registers
                    steps, first = [replace(add, factors=None), *steps[1:]], add.op.acc
                chains.append(Chain(first, steps, result))
                taken.update(_results_of(steps))
    return chains


def tiles_in_tensor_memory(root: Operation) -> set[SSAValue]:
    """The values of chains that no register ever holds."""
    found: set[SSAValue] = set()
    for chain in find_chains(root):
        results = list(_results_of(chain.steps))
        found.update(tile for tile in results if tile is not chain.last)
        for tile in results:
            if isinstance(tile, OpResult) and isinstance(loop := tile.op, scf.ForOp):
                found.add(loop.body.block.args[1 + tile.index])
        found.update(add.op.acc for add in chain.adds if add.factors)
        found.update([chain.first] if is_zero(chain.first) else [])
    return found


def _backwards(root: Operation) -> Iterator[Operation]:
    """Later ops first, and each before those that it holds."""
    for block in reversed(blocks_of(root)):
        for op in reversed(block.ops):
            yield op
            yield from _backwards(op)


def _results_of(steps: Sequence[Step]) -> Iterator[SSAValue]:
    for step in steps:
        if isinstance(step, Add):
            yield step.op.result
        else:
            yield step.op.results[step.place]
            for inner in step.blocks:
                yield from _results_of(inner)


@frozen
class _Trace:
    first: SSAValue
    uses: int  # how often the steps use `first`
    steps: Sequence[Step] = ()

    @property
    def is_only_user(self) -> bool:
        return len(list(self.first.uses)) == self.uses


def _trace(last: SSAValue, block: Block) -> _Trace:
    """Goes back from a value, as far as the steps of one block lead."""
    trace = _Trace(last, uses=1)
    while earlier := _step_to(trace.first, block):
        steps = [*earlier.steps, *trace.steps]
        dots = [add.op for add in _adds_in(steps)]
        # MMAs run in order only if they have the same shape and kind.
        are_alike = len({(marks.TILING.of(dot), dtype_of(dot.a).bytes) for dot in dots}) == 1
        is_lone_dot = len(steps) == 1 and isinstance(steps[0], Add)
        if not are_alike or (any(map(marks.UNCHAINED.of, dots)) and not is_lone_dot):
            break
        trace = replace(earlier, steps=steps)
        if not trace.is_only_user:
            break
    return trace


def _step_to(value: SSAValue, block: Block) -> _Trace | None:
    """The one step that gives the value."""
    if not isinstance(value, OpResult) or value.op.parent is not block:
        return None
    op = value.op
    if isinstance(op, ops.DotOp) and marks.TILING.of(op).atom == "tcgen05":
        before, factors = _unscaled(op)
        return _Trace(before, 1, [Add(op, factors)])
    if not isinstance(op, scf.ForOp | scf.IfOp):
        return None
    yielded = {inner: terminator(inner).operands[value.index] for inner in blocks_of(op)}
    traces = [_trace(last, inner) for inner, last in yielded.items()]
    is_read_inside = any(
        trace.steps and not last.has_one_use() for trace, last in zip(traces, yielded.values(), strict=True)
    )
    if is_read_inside or not any(trace.steps for trace in traces):
        return None
    step = Carry(op, value.index, tuple(trace.steps for trace in traces))
    if isinstance(op, scf.ForOp):
        is_closed = traces[0].first is op.body.block.args[1 + value.index] and traces[0].is_only_user
        return _Trace(op.iter_args[value.index], 1, [step]) if is_closed else None
    is_common = traces[0].first is traces[1].first
    return _Trace(traces[0].first, sum(trace.uses for trace in traces), [step]) if is_common else None


def _unscaled(dot: ops.DotOp) -> tuple[SSAValue, SSAValue | None]:
    """The dot's accumulator, and the factors if its rows are scaled for this dot alone."""
    args, shape = operands_if(dot.acc, "mul"), shape_of(dot.acc)
    if args and dot.acc.has_one_use() and dtype_of(dot.acc) == F32 and dot.acc.owner.parent is dot.parent:
        for tile, factors in (args, args[::-1]):
            if shape_of(tile) == shape and shape_of(factors) == (shape[ROW], 1) != shape:
                return tile, factors
    return dot.acc, None

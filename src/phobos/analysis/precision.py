"""Where the last bits of a float matter.

Fusing `a * b + c`, approximating a quotient and folding a scale into `exp2` each move a value by an ulp or so. Mostly
that is only rounding. In two places it is more:

- **Cancellation.** A softmax computes `exp(x - max(x))`. With `x` near -1e30, one ulp is 1e23: unless both `x` are
  the same bits, the difference is not 0 and the exponential is infinite. The maximum may come from an earlier loop, or
  from another kernel, so whatever leads up to either side must be computed as it is written.
- **Steps.** `floor`, a comparison or a conversion to an integer turns an ulp into a whole unit.

The passes ask this analysis before they trade a last bit for speed.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cached_property

from xdsl.ir import Operation, SSAValue

from phobos.frozen import frozen
from phobos.ir.editing import closure, flows, operands_if, splat_of
from phobos.ir.kernel import Kernel
from phobos.ir.tile import ops
from phobos.ir.tile.functions import ASM, COMPARISONS, PASSING_OVER_NAN
from phobos.ir.tile.shapes import FlipOp
from phobos.ir.tile.sorting import SortOp, TakeOp
from phobos.ir.tile.threads import ShuffleOp
from phobos.ir.types import dtype_of, is_tile, shape_of
from phobos.ir.walking import root_of

APPROXIMATE = frozenset({"exp", "exp2", "log", "log2", "tanh", "sin", "cos", "pow", "sqrt", "rsqrt"})
SCALING = frozenset({"mul", "div", "neg", "abs", "copy"})
SUMMING = frozenset({"add", "sub", "fma", "sum", "dot"})
CHOOSING = frozenset({"select", "min", "max", "flow"})
CONTINUOUS = SCALING | SUMMING | CHOOSING

_ACCURATE = frozenset({"expm1", "log1p", "atan2", "erf", "erfc", "copysign"})  # they hide no error, but pass one on
_EXPONENTIALS = ("exp", "exp2", "expm1")
_FOR_POSITIVES = frozenset({"sqrt", "rsqrt", "log", "log2", "log1p", "pow"})
# What may lie between a score and its maximum, apart from sums.
_SIGNED = (SCALING - {"abs"}) | CHOOSING | {"convert", "load"}


@frozen
class Step:
    """How a value is made. Moving it is a `copy`, and passing it through a loop or a branch is a `flow`."""

    kind: str
    sources: Sequence[SSAValue]


def kind_of(op: Operation) -> str:
    if isinstance(op, ops.ElementwiseOp):
        return PASSING_OVER_NAN.get(op.fn.data, op.fn.data)
    if isinstance(op, ops.ReduceOp):
        return op.kind.data
    if isinstance(op, ops.TransposeOp | ops.ReshapeOp | ops.ExtractSliceOp | ops.InsertSliceOp | ShuffleOp):
        return "copy"
    if isinstance(op, TakeOp | FlipOp):
        return "copy"
    if isinstance(op, SortOp):  # its keys are extremes
        return "max"
    return "dot" if isinstance(op, ops.DotOp) else ""


class Precision:
    """The float arithmetic of a kernel, as a graph. Make a new one after changing the kernel."""

    def __init__(self, kernel: Kernel) -> None:
        self._ops = list(kernel.func.walk())
        self.steps: dict[SSAValue, Step] = {}
        self._made_from: dict[tuple[Operation, int], list[SSAValue]] = {}
        for op in self._ops:
            for value, feeds in flows(op):
                self._add(value, "flow", feeds)
            if kind := kind_of(op):
                self._add(op.results[0], kind, [(op, index) for index in range(len(op.operands))])
        self._link_through_memory()

    def _link_through_memory(self) -> None:
        """What is loaded may be anything that the kernel stores there. A store still counts as a use that is seen."""
        stored: dict[SSAValue, list[SSAValue]] = {}
        for op in self._ops:
            if isinstance(op, ops.StoreOp | ops.SetOp):
                stored.setdefault(root_of(op.memory), []).append(op.value)
        for op in self._ops:
            if isinstance(op, ops.LoadOp | ops.GetOp | ops.GatherOp) and dtype_of(op.result).is_float:
                self.steps[op.result] = Step("load", stored.get(root_of(op.memory), ()))

    def _add(self, value: SSAValue, kind: str, uses: Sequence[tuple[Operation, int]]) -> None:
        if dtype_of(value).is_float:
            uses = [(user, index) for user, index in uses if dtype_of(user.operands[index]).is_float]
            self.steps[value] = Step(kind, [user.operands[index] for user, index in uses])
            for use in uses:
                self._made_from.setdefault(use, []).append(value)

    def _made_with(self, value: SSAValue) -> Iterator[SSAValue | None]:
        """The floats that are made straight from this one, and None for each other use, such as a store."""
        for use in value.uses:
            yield from self._made_from.get((use.operation, use.index), [None])

    def leading_to(self, ends: Iterable[SSAValue], kinds: Collection[str]) -> set[SSAValue]:
        """The ends, and the values from which some path of such steps reaches one."""

        def sources(value: SSAValue) -> Sequence[SSAValue]:
            step = self.steps.get(value)
            return step.sources if step and step.kind in kinds else ()

        return set(closure(list(ends), sources))

    def ending_only_in(self, is_end: Callable[[SSAValue], bool], kinds: Collection[str]) -> set[SSAValue]:
        """The values from which all paths reach an end, by such steps alone."""
        found, pending = set(self.steps), list(self.steps)

        def is_on_the_way(later: SSAValue | None) -> bool:
            return later is not None and (is_end(later) or (later in found and self.steps[later].kind in kinds))

        while pending:
            value = pending.pop()
            if value in found and not all(map(is_on_the_way, self._made_with(value))):
                found.remove(value)
                pending += self.steps[value].sources
        return found

    def carrying_errors_of(self, origins: Collection[str]) -> set[SSAValue]:
        """The values whose last bits already hold the error of such a step."""
        found = {value for value, step in self.steps.items() if step.kind in origins}
        pending = list(found)
        while pending:
            for later in self._made_with(pending.pop()):
                if later is None or later in found:
                    continue
                step = self.steps[later]
                choices = (source in found or splat_of(source) is not None for source in step.sources)
                if step.kind in SCALING | SUMMING or (step.kind in CHOOSING and all(choices)):
                    found.add(later)
                    pending.append(later)
        return found

    def is_narrowed(self, value: SSAValue) -> bool:
        return bool(operands_if(value, "convert")) and dtype_of(value).is_narrow

    @cached_property
    def extremes(self) -> list[SSAValue]:
        """The maxima and minima of data. A clamp, such as a ReLU, is none: nobody subtracts it from its source."""

        def is_clamp(value: SSAValue) -> bool:
            sources = self.steps[value].sources
            return any(splat_of(source) is not None or is_tile(source) != is_tile(value) for source in sources)

        return [value for value, step in self.steps.items() if step.kind in ("max", "min") and not is_clamp(value)]

    @cached_property
    def cancelling(self) -> set[SSAValue]:
        """The values that lead up to an extreme, to a sum with what may be one, or to a sum inside an exponential."""

        def scaled_or_moved(value: SSAValue) -> list[SSAValue]:
            return [later for later in self._made_with(value) if later and self.steps[later].kind in _SIGNED]

        exponents = [step.sources[0] for step in self.steps.values() if step.kind in _EXPONENTIALS and step.sources]
        exponents_and_parts = self.leading_to(exponents, _SIGNED)
        from_extremes = closure(self.extremes, scaled_or_moved)
        weights = self.carrying_errors_of({"exp", "exp2"})

        def may_cancel(value: SSAValue, step: Step) -> bool:
            if any(source in from_extremes for source in step.sources):
                return True
            if value in exponents_and_parts:  # but the plain sum under a `sigmoid` takes no maximum away
                return step.kind == "sub" or self._may_take_extreme(value)
            return step.kind == "sub" and self._may_take_extreme(value) and step.sources[0] not in weights

        sums = [value for value, step in self.steps.items() if step.kind in ("add", "sub") and may_cancel(value, step)]
        return self.leading_to([*self.extremes, *sums], _SIGNED | {"add", "sub"})

    def _may_take_extreme(self, total: SSAValue) -> bool:
        """Whether a side of this sum may be a maximum or a minimum that another kernel has found.

        Among tiles, such a side broadcasts. Among scalars, it is an argument or has been loaded.
        """
        step = self.steps[total]
        sides = [side for side in step.sources if splat_of(side) is None]
        if is_tile(total):
            return any(shape_of(side) != shape_of(total) for side in sides)
        taken = sides[1:] if step.kind == "sub" else sides
        return any(side not in self.steps or self.steps[side].kind == "load" for side in taken)

    @cached_property
    def stepping(self) -> set[SSAValue]:
        """The values that lead up to a function which jumps at numbers that a quotient can be exactly."""
        ends = [arg for op in self._ops if _jumps(op) for arg in op.operands]
        # A root or a logarithm jumps to NaN below 0, where an ulp can take a difference.
        roots = [source for step in self.steps.values() if step.kind in _FOR_POSITIVES for source in step.sources]
        ends += self.differences(self.leading_to(roots, CONTINUOUS))
        return self.leading_to(ends, CONTINUOUS | APPROXIMATE | _ACCURATE | {"load"})

    def differences(self, values: Iterable[SSAValue]) -> list[SSAValue]:
        """Those of the values that are made by subtracting, or by adding a negative constant."""

        def is_difference(step: Step) -> bool:
            return step.kind == "sub" or (step.kind == "add" and any((splat_of(x) or 0) < 0 for x in step.sources))

        return [value for value in values if value in self.steps and is_difference(self.steps[value])]


def _jumps(op: Operation) -> bool:
    if isinstance(op, SortOp):  # an ulp may change its positions
        return True
    kind = kind_of(op)
    if kind in COMPARISONS:  # an error in the last bits can change the sign only of a logarithm or of a difference
        is_sign = any(splat_of(arg) in (0, math.inf, -math.inf) for arg in op.operands)
        return not is_sign or any(operands_if(arg, "log", "log2", "sub") for arg in op.operands)
    if kind == "convert":
        return not dtype_of(op.results[0]).is_float
    return kind in ("floor", "ceil", "rem", "bitcast") or kind.startswith(ASM)

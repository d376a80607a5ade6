"""Checks a kernel for derivation, and finds how the numbers in its IR follow from its constants.

The IR of a variant has 128 where the author wrote `BR`. So the kernel is checked in each variant, the ops are laid
side by side, and each number gets the simplest formula that gives it in all of them:

    BR, BC      128, 64    128, 128    64, 64    64, 128
    a number    191        255         127       191        is    BR + BC - 1

A name that changes more than numbers, or that no formula explains, keeps its first value.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from xdsl.ir import Operation, SSAValue

from phobos.check import NeedsExtent, check_kernel
from phobos.check.arithmetic import apply, computed_in, convert
from phobos.check.context import Context
from phobos.check.kernels import Library
from phobos.check.places import read
from phobos.check.values import Constant, Entity, Scalar, Tile, Value, Variable, View
from phobos.diagnostics import CompileError
from phobos.dtypes import DType
from phobos.gradients import build, library
from phobos.gradients.integers import evaluate
from phobos.gradients.nodes import Node, Symbol
from phobos.ir.builder import constant_of
from phobos.ir.kernel import Kernel
from phobos.ir.types import MemoryType, dtype_of, memory_of, shape_of
from phobos.syntax import Header, Program, header

MOST_VARIANTS = 32  # that are checked. Tuned names beyond them keep their first values.
STAND_INS = (1000, 1536, 64)  # for an extent that the kernel needs as a constant, and that nobody has given

Constants = Mapping[str, int | str]


class _Observer:
    def __init__(self) -> None:
        self.names: dict[Hashable, str] = {}
        self._library_names: set[Hashable] = set()

    def after_statement(self, cx: Context) -> None:
        for name, binding in cx.scope.items():
            entity = binding.entity
            if isinstance(entity, View):
                starts = [at.ssa if isinstance(at, Scalar) else getattr(at, "number", None) for at in entity.offsets]
                key: Hashable = entity.memory, *starts
            elif isinstance(entity, Variable | Scalar):
                key = entity.ssa
            else:
                continue
            if binding.fixed in ("a tensor", "an extent") or not name.isidentifier():
                continue
            if key not in self.names or (key in self._library_names and not cx.in_library):
                self.names[key] = name
                (self._library_names.add if cx.in_library else self._library_names.discard)(key)

    def library_call(self, cx: Context, name: str, arguments: Sequence[Entity], result: Value) -> Value:
        if not (library.has_slopes(name) or name in library.PLAIN_CALLS) or isinstance(result, Constant):
            return result
        values = [read(cx, argument, name) for argument in arguments]
        if all(isinstance(value, Constant) for value in values) or (name == "cdiv" and isinstance(result, Tile)):
            return result
        if name in library.PLAIN_CALLS and name != "stop_gradient":
            return apply(cx, name, values, result.dtype, result.held)
        if not result.dtype.is_float:
            return result
        held = computed_in(result.dtype)
        values += [result] if name.startswith("_") else []  # backward kernels cannot call it
        return apply(cx, name, [convert(cx, value, held) for value in values], result.dtype, held)


@dataclass
class Traced:
    kernel: Kernel  # with the first values
    header: Header
    names: dict[Hashable, str]  # of values, and of slices by their memory and offsets
    symbols: dict[str, Node] = field(default_factory=dict)  # the constants that formulas may have
    tuned: dict[str, tuple[int, ...]] = field(default_factory=dict)  # those of them that may take other values
    formulas: dict[tuple[SSAValue, int], Node] = field(default_factory=dict)  # by axis; -1 for a constant's value

    def size(self, value: SSAValue, axis: int) -> Node:
        return self.formulas.get((value, axis)) or build.const(int(_numbers_of(value)[axis]))


class _Unexplained(Exception):
    """Its argument is the name of a constant."""


def trace(program: Program, name: str, given: Constants, index_bits: int, functions: Library) -> Traced:
    """Extents that the kernel needs as constants stay names if they are not given."""
    definition, unknown = program.kernels[name], dict[str, int]()

    def check(constants: Constants, observer: _Observer) -> Kernel:
        return check_kernel(program, name, {**given, **unknown, **constants}, index_bits, functions, observer)

    missing: dict[str, NeedsExtent] = {}
    while True:
        try:
            kernel = check({}, observer := _Observer())
            break
        except NeedsExtent as needed:
            unknown[needed.extent], missing[needed.extent] = STAND_INS[0], needed
    facts = header(definition, {**given, **unknown})
    tuned = {key: values for key, values in facts.tuned.items() if key not in given and len(values) > 1}
    while math.prod(map(len, tuned.values())) > MOST_VARIANTS:
        tuned.popitem()

    changes = [dict(zip(tuned, values, strict=True)) for values in itertools.product(*tuned.values())][1:]
    for key, value in facts.constants.items():
        others = STAND_INS[1:] if key in unknown else () if key in tuned or value < 2 else (2 * value,)
        changes += [{key: other} for other in others]
    variants = [(facts.constants, kernel)]
    for change in changes:
        try:
            variants.append((facts.constants | change, check(change, _Observer())))
        except CompileError:
            continue
    while True:
        traced = Traced(kernel, facts, observer.names)
        for key, value in facts.constants.items():
            values = tuple(dict.fromkeys(constants[key] for constants, _ in variants))
            is_open = len(values) > 1 and (key in tuned or key in unknown)
            kind = Symbol(key, "constant", min(values) > 0, size=None if is_open else build.const(value))
            traced.symbols[key] = build.symbol(Symbol(key, "extent", True) if key in unknown else kind)
            if is_open and key in tuned:
                traced.tuned[key] = values
            elif key in unknown and not is_open:
                raise missing[key]
        try:
            _explain(traced, variants)
            return traced
        except _Unexplained as error:
            (key,) = error.args
            variants = [variant for variant in variants if variant[0][key] == facts.constants[key]]


def _numbers_of(value: SSAValue) -> dict[int, float]:
    sizes = memory_of(value).shape if isinstance(value.type, MemoryType) else shape_of(value)
    numbers: dict[int, float] = {axis: size for axis, size in enumerate(sizes) if isinstance(size, int)}
    return numbers if (number := constant_of(value)) is None else {-1: number}


def _values_in(kernel: Kernel) -> Iterator[SSAValue]:
    for op in kernel.func.walk():
        yield from op.results
        yield from (arg for region in op.regions for block in region.blocks for arg in block.args)


def _outline(kernel: Kernel) -> list[Hashable]:
    """All but its numbers. Which sizes are 1 counts, since those broadcast."""
    order = {value: position for position, value in enumerate(_values_in(kernel))}

    def of(op: Operation) -> Hashable:
        attributes = [str(item) for item in op.attributes.items() if item[0] not in ("unroll", "what")]
        ones = [size == 1 for value in op.results for size in shape_of(value)]
        return op.name, *map(order.get, op.operands), *attributes, *ones

    return [of(op) for op in kernel.func.walk()]


def _explain(traced: Traced, variants: list[tuple[dict[str, int], Kernel]]) -> None:
    first, outline = variants[0][0], _outline(traced.kernel)
    settings = [constants for constants, _ in variants]

    def blame(constants: dict[str, int]) -> _Unexplained:
        return _Unexplained([key for key in first if constants[key] != first[key]][-1])

    for constants, other in sorted(variants[1:], key=lambda variant: len(variant[0].items() - first.items())):
        if _outline(other) != outline:
            raise blame(constants)
    found: dict[Hashable, Node | None] = {}
    for twins in zip(*(_values_in(other) for _, other in variants), strict=True):
        for axis in _numbers_of(twins[0]):
            numbers = tuple(_numbers_of(twin)[axis] for twin in twins)
            if len(set(map(repr, numbers))) == 1:
                continue
            dtype = dtype_of(twins[0]) if isinstance(numbers[0], float) else None
            if (numbers, dtype) not in found:
                found[numbers, dtype] = _formula(numbers, dtype, settings, traced.symbols)
            if (formula := found[numbers, dtype]) is None:
                raise blame(next(c for c, number in zip(settings, numbers, strict=True) if number != numbers[0]))
            traced.formulas[twins[0], axis] = formula


def _formula(
    numbers: Sequence[float], dtype: DType | None, settings: list[dict[str, int]], symbols: Mapping[str, Node]
) -> Node | None:
    first = settings[0]
    steps: dict[str, tuple[float, int]] = {}  # for each name that matters: how the number moves, and how the name does
    for constants, number in zip(settings, numbers, strict=True):
        changed = [key for key in first if constants[key] != first[key]]
        if len(changed) == 1 and number != numbers[0]:
            steps.setdefault(changed[0], (number - numbers[0], constants[changed[0]] - first[changed[0]]))
    names = [symbols[key] for key in steps]
    bases = [*names, *(make(a, b) for a, b in itertools.permutations(names, 2) for make in (build.mul, build.div))]
    if dtype:
        for base, power in itertools.product(bases, (1, -1, -0.5, 0.5)):
            if min(sizes := [evaluate(base, constants) for constants in settings]) <= 0:
                continue
            factor = numbers[0] / sizes[0] ** power
            if all(math.isclose(a, factor * size**power, rel_tol=3e-7) for a, size in zip(numbers, sizes, strict=True)):
                is_one, size = math.isclose(factor, 1, rel_tol=3e-7), build.convert(base, dtype)
                size = size if abs(power) == 1 else build.apply("sqrt", size)
                return (build.mul if power > 0 else build.div)(build.const(1 if is_one else factor, dtype), size)
        return None

    def term(key: str, moved: int, by: int) -> Node:
        if moved % by:
            return build.div(build.mul(symbols[key], build.const(abs(moved) // math.gcd(moved, by))), _ratio(moved, by))
        return build.mul(symbols[key], build.const(moved // by))

    linear = build.total([build.ZERO, *(term(key, int(moved), by) for key, (moved, by) in steps.items())])
    scaled = [build.mul(base, build.const(int(numbers[0]) // (evaluate(base, first) or 1))) for base in bases]
    for candidate in (linear, *bases, *scaled):
        rests = {
            int(number) - evaluate(candidate, constants) for number, constants in zip(numbers, settings, strict=True)
        }
        if len(rests) == 1:
            rest = rests.pop()
            return (build.add if rest >= 0 else build.sub)(candidate, build.const(abs(rest)))
    return None


def _ratio(moved: int, by: int) -> Node:
    return build.const(abs(by) // math.gcd(moved, by) * (1 if (moved < 0) == (by < 0) else -1))

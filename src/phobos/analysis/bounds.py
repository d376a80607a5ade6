"""What is known about each integer: an affine form, a divisor, and a range.

A form is a constant plus a sum of coefficient * atom. An atom is an extent's name, a field of
`ctx` such as `ctx.block.x`, or any SSA value that is not affine in others, a loop's counter for one.

Integers wrap, and forms do not. So a value has two of them. For `128 * ctx.block.x + 5`:

                 at 64 bits               at 32 bits
    modular      128 * ctx.block.x + 5    128 * ctx.block.x + 5    has the value's bits: for distances and alignment
    form         128 * ctx.block.x + 5    the value, as an atom    equals the value: for signs and for masks

They are the same where the range of the first fits the type. Ranges start from types, from the bounds of loops,
and from the limits on grids and extents that every launch keeps.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import field
from itertools import zip_longest
from typing import TypeVar

from xdsl.dialects import scf
from xdsl.ir import BlockArgument, SSAValue

from phobos.contract import GRID_AXES
from phobos.dtypes import I64
from phobos.frozen import frozen
from phobos.ir.builder import constant_of, wrap
from phobos.ir.editing import feeds_of
from phobos.ir.kernel import Kernel
from phobos.ir.tile import ops
from phobos.ir.tile.intervals import Interval, result_of
from phobos.ir.types import dtype_of, shape_of
from phobos.limits import MAX_EXTENT
from phobos.options import Options
from phobos.target import GRID_LIMITS, MAX_NARROW_EXTENT

Atom = str | SSAValue
T = TypeVar("T")
MOST_TERMS = 64  # a longer sum counts as unknown, or each step of it would cost more than the last
MOST_DEPTH = 48  # steps of arithmetic to look back through. Beyond them a value counts as unknown.


@frozen
class Affine:
    constant: int = 0
    terms: Mapping[Atom, int] = field(default_factory=dict)

    @classmethod
    def of(cls, size: int | Atom) -> Affine:
        return cls(size) if isinstance(size, int) else cls(0, {size: 1})

    def __add__(self, other: Affine | int) -> Affine:
        other = Affine(other) if isinstance(other, int) else other
        terms = {atom: self.terms.get(atom, 0) + other.terms.get(atom, 0) for atom in {**self.terms, **other.terms}}
        return Affine(self.constant + other.constant, {atom: scale for atom, scale in terms.items() if scale})

    def __mul__(self, factor: int) -> Affine:
        return Affine(self.constant * factor, {atom: scale * factor for atom, scale in self.terms.items() if factor})

    def __sub__(self, other: Affine | int) -> Affine:
        return self + other * -1

    def wrapped(self, bits: int) -> Affine:
        """The form with the smallest numbers that has the same low bits."""
        terms = {atom: wrap(scale, bits) for atom, scale in self.terms.items()}
        return Affine(wrap(self.constant, bits), {atom: scale for atom, scale in terms.items() if scale})


def loop_of(atom: Atom) -> scf.ForOp | None:
    """The loop whose counter this is."""
    if isinstance(atom, BlockArgument) and atom.index == 0 and isinstance(loop := atom.block.parent_op(), scf.ForOp):
        return loop
    return None


class Bounds:
    """Answers are cached, so make a new one after changing what a value means.

    With `may_wrap=False` the answers say what the author meant. They are for guesses, and prove nothing.
    """

    def __init__(self, kernel: Kernel | None = None, options: Options | None = None, may_wrap: bool = True) -> None:
        self._depth = 0
        self._may_wrap = may_wrap
        self._modular: dict[SSAValue, Affine] = {}
        self._forms: dict[SSAValue, Affine] = {}
        self._divisors: dict[Atom, int] = dict(kernel.aligned.items()) if kernel else {}
        self._ranges: dict[Atom, Interval] = _context_ranges(kernel)
        self._narrowest: dict[SSAValue, Interval] = {}  # by both the value's form and its last step
        self._any_extent = Interval(0, MAX_EXTENT) & Interval.of(kernel.index if kernel else I64)
        if kernel and options:
            self._learn_extents(kernel, options)

    def _learn_extents(self, kernel: Kernel, options: Options) -> None:
        for parameter in kernel.parameters:
            facts = options.tensors.get(parameter.name)
            if not (facts and parameter.shape):
                continue
            if facts.unit_axis is not None and isinstance(extent := parameter.shape[facts.unit_axis], str):
                self._divisors[extent] = math.lcm(self._divisors.get(extent, 1), facts.extent_multiple)
            # The launcher widens the index for a longer axis, and makes no tensor map of it.
            if not options.ahead_of_time and (facts.mappable or kernel.index_bits == 32):
                names = [size for size in parameter.shape if isinstance(size, str)]
                self._ranges.update(dict.fromkeys(names, Interval(0, MAX_NARROW_EXTENT)))

    def _deeper(self, find: Callable[[], T], unknown: T) -> T:
        """Calls `find` one level deeper, or gives `unknown` past `MOST_DEPTH`."""
        self._depth += 1
        found = find() if self._depth <= MOST_DEPTH else unknown
        self._depth -= 1
        return found

    # Forms

    def form(self, value: SSAValue) -> Affine:
        """A form that equals the value."""
        if value not in self._forms:
            form = self.modular(value)
            is_atom = form == Affine.of(value) or not form.terms
            is_exact = is_atom or not self._may_wrap or self.range(form) in Interval.of(dtype_of(value))
            self._forms[value] = form if is_exact else Affine.of(value)
        return self._forms[value]

    def modular(self, value: SSAValue) -> Affine:
        """A form that differs from the value by a multiple of 2^bits."""
        if value not in self._modular:
            form = self._deeper(lambda: self._derive(value), Affine.of(value))
            self._modular[value] = form.wrapped(dtype_of(value).bits) if _is_index(value) else form
        return self._modular[value]

    def may_wrap(self, value: SSAValue) -> bool:
        """Whether the value may differ from its modular form."""
        return self.form(value) != self.modular(value)

    def difference(self, a: SSAValue, b: SSAValue) -> Affine:
        """The modular form of `a - b`. If that is a constant, the two are at least so far apart."""
        return (self.modular(a) - self.modular(b)).wrapped(dtype_of(a).bits)

    def _derive(self, value: SSAValue) -> Affine:
        op, number = value.owner, constant_of(value)
        if isinstance(number, int):
            return Affine(number)
        if isinstance(op, ops.ExtentOp):
            return Affine.of(op.extent.data)
        if isinstance(op, ops.ContextOp):
            return Affine.of(f"ctx.{op.field.data}")
        if isinstance(op, ops.ElementwiseOp) and all(_is_index(arg) for arg in (*op.args, value)):
            fn, forms = op.fn.data, [self.modular(arg) for arg in op.args]
            a, b = forms[0], forms[1] if len(forms) > 1 else Affine()
            if fn in ("add", "sub"):
                total = a + b if fn == "add" else a - b
                return total if len(total.terms) <= MOST_TERMS else Affine.of(value)
            if fn == "neg":
                return a * -1
            if fn == "mul" and not (a.terms and b.terms):
                return a * b.constant if a.terms else b * a.constant
            if fn == "div" and not b.terms and b.constant:
                a, by = self.form(op.args[0]), b.constant
                if math.gcd(a.constant, *a.terms.values()) % by == 0:
                    return Affine(a.constant // by, {atom: scale // by for atom, scale in a.terms.items()})
            if fn == "shl" and not b.terms and 0 <= b.constant < 31:
                return a * (1 << b.constant)
            if fn == "convert" and dtype_of(value).bits > dtype_of(op.args[0]).bits:
                return self.form(op.args[0])
            if fn == "copy" or (fn == "convert" and self._may_wrap):
                return a
        return Affine.of(value)

    # Divisors

    def divisor(self, value: SSAValue | Affine) -> int:
        """A number that divides the value; 0 if the value is 0."""
        form = value if isinstance(value, Affine) else self.modular(value)
        divisor = self._divisor_of_terms(form)
        for atom, scale in form.terms.items():
            # A loop that counts down has `-1 - counter`. It is a multiple of what divides its first value and step.
            if scale < 0 and form.constant and (loop := loop_of(atom)):
                first = self._divisor_of_terms(form + (self.modular(loop.lb) - Affine.of(atom)) * scale)
                found = math.gcd(first, scale * self.divisor(loop.step))
                divisor = math.lcm(divisor, _after_wrapping(found, loop.lb) if self.may_wrap(loop.lb) else found)
        if isinstance(value, Affine) or divisor == _power_of_two_in(divisor) or not self.may_wrap(value):
            return divisor
        return _after_wrapping(divisor, value)

    def _divisor_of_terms(self, form: Affine) -> int:
        return math.gcd(form.constant, *(scale * self._atom_divisor(atom) for atom, scale in form.terms.items()))

    def _atom_divisor(self, atom: Atom) -> int:
        if isinstance(atom, str) or atom in self._divisors:
            return self._divisors.get(atom, 1)
        self._divisors[atom] = 1  # a variable's step may depend on the variable
        self._divisors[atom] = self._deeper(lambda: self._find_divisor(atom), 1)
        return self._divisors[atom]

    def _find_divisor(self, atom: SSAValue) -> int:
        op = atom.owner
        if self.modular(atom) != Affine.of(atom):
            return self.divisor(atom)
        if loop := loop_of(atom):
            return math.gcd(self.divisor(loop.lb), self.divisor(loop.step))
        if _feeds(atom):
            return _after_wrapping(math.gcd(*map(self.divisor, self._parts(atom))), atom)
        if not isinstance(op, ops.ElementwiseOp) or not all(_is_index(arg) for arg in op.args[-2:]):
            return 1
        fn, parts = op.fn.data, [self.divisor(arg) for arg in op.args[-2:]]
        if fn == "mul":
            product = parts[0] * parts[1]
            is_kept = product == 1 or not self._may_wrap or self.cannot_overflow(op)
            return product if is_kept else _after_wrapping(product, atom)
        if fn in ("min", "max", "select", "rem"):
            return math.gcd(*parts)
        if fn == "and":
            return max(map(_power_of_two_in, parts))
        if fn in ("convert", "shl"):
            return _after_wrapping(parts[0], atom)
        if fn == "div" and (by := constant_of(op.args[1])) and parts[0] % by == 0:
            return abs(parts[0] // int(by))
        return 1

    def _parts(self, atom: SSAValue) -> list[Affine]:
        """The first values and the steps of a variable that loops and branches pass on. It is a sum of them."""
        parts, web = [], [atom]
        for value in web:
            for form in map(self.modular, _feeds(value)):
                passed = [term for term, scale in form.terms.items() if not isinstance(term, str) and scale == 1]
                if len(web) < MOST_DEPTH and (earlier := next(filter(_feeds, passed), None)):
                    if dtype_of(earlier) != dtype_of(atom):  # it wraps at another width
                        parts.append(form)
                        continue
                    form -= Affine.of(earlier)
                    if earlier not in web:
                        web.append(earlier)
                parts.append(form)
        return parts

    # Ranges

    def never_negative(self, value: SSAValue | Affine) -> bool:
        """Whether the value is provably at least 0."""
        return self.range(value).low >= 0

    def range(self, value: SSAValue | Affine) -> Interval:
        """The values that an integer scalar, any element of a tile, or a form may have."""
        if isinstance(value, Affine):
            return Interval(self._least(value), -self._least(value * -1))
        if value not in self._narrowest:
            self._narrowest[value] = self.range(self.form(value)) & self._atom_range(value)
        return self._narrowest[value]

    def cannot_overflow(self, op: ops.ElementwiseOp) -> bool:
        """Whether this one step of integer arithmetic is exact, whether or not its operands have wrapped."""
        exact = self._unwrapped(op)
        return exact is not None and exact in Interval.of(dtype_of(op.result))

    def cannot_overstep(self, loop: scf.ForOp, steps: int = 1) -> bool:
        """Whether the counter can be advanced by so many steps from any iteration, the last too, without wrapping."""
        last, step = max(self.range(loop.lb).high, self.range(loop.ub).high - 1), self.range(loop.step)
        return step.low >= 0 and last + steps * step.high <= Interval.of(dtype_of(loop.lb)).high

    def _least(self, form: Affine) -> int:
        """A lower bound of the form.

        Counters are replaced by the bounds of their loops one by one, innermost first, so that other terms can cancel
        with those. In `for k in range(0, K)`, the form `K - k` becomes `K - (K - 1)`, which is 1.
        """
        least = self._least_of_terms(form)
        while counters := [(loop, atom) for atom in form.terms if (loop := loop_of(atom))]:
            loop, atom = next(
                (loop, atom)
                for loop, atom in counters
                if not any(other is not loop and loop.is_ancestor(other) for other, _ in counters)
            )
            scale, bound = form.terms[atom], self.form(loop.lb)
            if scale < 0:
                bound = self.form(loop.ub) - max(1, math.gcd(self._atom_divisor(atom), self.divisor(loop.ub)))
            form += (bound - Affine.of(atom)) * scale
            least = max(least, self._least_of_terms(form))
        for axis in GRID_AXES:
            if (scale := form.terms.get(f"ctx.block.{axis}", 0)) < 0:
                form += (Affine.of(f"ctx.blocks.{axis}") - 1 - Affine.of(f"ctx.block.{axis}")) * scale
                least = max(least, self._least_of_terms(form))
        return least

    def _least_of_terms(self, form: Affine) -> int:
        ranges = [(self._atom_range(atom), scale) for atom, scale in form.terms.items()]
        return form.constant + sum(scale * (found.low if scale > 0 else found.high) for found, scale in ranges)

    def _atom_range(self, atom: Atom) -> Interval:
        if isinstance(atom, str):
            return self._ranges.get(atom, self._any_extent).multiples_of(self._atom_divisor(atom))
        if atom not in self._ranges:
            anything = self._ranges[atom] = Interval.of(dtype_of(atom))  # a variable may depend on itself
            found = self._deeper(lambda: self._find_range(atom), None)
            if found is None or found not in anything:
                found = anything
            self._ranges[atom] = found.multiples_of(self._atom_divisor(atom))
        return self._ranges[atom]

    def _find_range(self, atom: SSAValue) -> Interval | None:
        op = atom.owner
        if loop := loop_of(atom):
            low = self.range(loop.lb).low
            return Interval(low, max(low, self.range(loop.ub).high - 1))
        if isinstance(op, ops.IotaOp):
            return Interval(0, shape_of(atom)[op.axis.value.data] - 1)
        if isinstance(op, ops.ElementwiseOp):
            return self._unwrapped(op)
        if isinstance(op, ops.ExtentOp | ops.ContextOp) or constant_of(atom) is not None:
            return self.range(self.modular(atom))
        ranges = [self.range(source) for source in _sources(atom)]
        return functools.reduce(operator.or_, ranges) if ranges else None

    def _unwrapped(self, op: ops.ElementwiseOp) -> Interval | None:
        if any(dtype_of(arg).is_float for arg in op.args):
            return None
        args = [self.range(arg) if _is_index(arg) else Interval.of(dtype_of(arg)) for arg in op.args]
        return result_of(op.fn.data, args, dtype_of(op.result).bits)


def _context_ranges(kernel: Kernel | None) -> dict[Atom, Interval]:
    threads = kernel.threads if kernel else 1024
    counts = {"ctx.lane": 32, "ctx.warp": threads // 32, "ctx.thread": threads}
    ranges: dict[Atom, Interval] = {name: Interval(0, count - 1) for name, count in counts.items()}
    limits = GRID_LIMITS if kernel and not kernel.folded_axes else ()
    for axis, limit in zip_longest(GRID_AXES, limits, fillvalue=GRID_LIMITS[0]):
        ranges[f"ctx.block.{axis}"] = Interval(0, limit - 1)
        ranges[f"ctx.blocks.{axis}"] = Interval(1, limit)
    if kernel and kernel.blocks:
        ranges["ctx.block.x"] = Interval(0, kernel.blocks - 1)
    return ranges


def _power_of_two_in(number: int) -> int:
    return number & -number


def _after_wrapping(divisor: int, value: SSAValue) -> int:
    """Wrapping subtracts a multiple of 2^bits, which keeps only the divisors that it has itself."""
    return math.gcd(divisor, 1 << (dtype_of(value).bits - 2)) if divisor else 0


def _is_index(value: SSAValue) -> bool:
    return dtype_of(value).kind == "int" and dtype_of(value).bits >= 32


def _feeds(value: SSAValue) -> list[SSAValue]:
    return feeds_of(value) if _is_index(value) else []


def _sources(value: SSAValue) -> list[SSAValue]:
    """The values that loops and branches pass on, unchanged, as this one. Empty if they are too many to follow."""
    sources, web = [], [value]
    for passed in web:
        if len(web) > MOST_DEPTH:
            return []
        for feed in _feeds(passed):
            if not _feeds(feed):
                sources.append(feed)
            elif feed not in web:
                web.append(feed)
    return sources

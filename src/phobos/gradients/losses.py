"""Makes one number of the kernel, its *loss*, and says what kind each carry of a loop is.

The loss is the sum of each stored value times its cotangent, so its derivatives are the gradients. In it, a loop is
written as what its carries are:

    sum             c = c + term                        c0 + sums(term)
    shifted sum     c = c * exp(m - next_m) + term      c0 * exp(m0 - M) + sums(term at M), if the shift M cancels
    maximum         c = max(c, term)                    max(c0, fold(term))
    recurrence      any other                           a loop whose carries the forward kernel saves

Values that are dear to recompute are marked as `saved`. Only those that a backward kernel reads are stored in the end.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from phobos.check.values import Site
from phobos.dtypes import F32, DType
from phobos.gradients import build
from phobos.gradients.build import TRUE
from phobos.gradients.carries import candidates, is_exact, linear
from phobos.gradients.hidden_rows import HiddenRows, with_infinite_masks
from phobos.gradients.integers import is_integer, poly
from phobos.gradients.nodes import Node, Store, Symbol, bound_by, contains, loop_parts, make, walk
from phobos.gradients.rewriting import Rewriter, substitute
from phobos.gradients.shapes import known_size
from phobos.gradients.shifted_sums import (
    ShiftedSums,
    divisors_among,
    in_two_parts,
    is_positive,
    rest_of_shift,
    saved_shift,
    share_of,
    under_one_shift,
)
from phobos.gradients.shifts import STAYS, cancelling_maxima, response

MOST_CHEAP_ITERATIONS = 16  # of a loop with no dot, whose result is recomputed and not saved
LONG_ROW = 512  # elements
_ROW_NAMES = {"reduce": "total", "rsqrt": "inverse", "sqrt": "root", "log": "logarithm"}
LOSS = build.const(0, F32)


@dataclass(eq=False)
class Save:
    value: Node  # in the forward kernel
    name: str
    dtype: DType  # to store it in
    site: Site | None
    is_needed: bool = True  # or it could be recomputed


def loss_of(stores: Sequence[Store], hidden_rows: HiddenRows) -> Node:
    recurrences: set[Node] = set()
    unmoved: set[Node] = set()  # the loops whose shift must stay as it is, since other saved values depend on it
    while True:
        writer = _Writer(stores, recurrences, unmoved, hidden_rows)
        loss = writer.sinks(())
        stuck = {loop for shift, loop in writer.shifts.items() if response(loss, shift) != STAYS}
        knowns = [node for node in walk([loss]) if node.op == "known"]
        shared = {
            loop
            for shift, loop in writer.shifts.items()
            if any(writer.shares.get(node) is not loop and response(node, shift) != STAYS for node in knowns)
        }
        if not stuck and shared <= unmoved:
            break
        recurrences |= stuck
        unmoved |= shared
    frozen = cancelling_maxima(loss)
    loss = Rewriter(change=lambda old, new: writer.frozen(old, new) if old in frozen else new)(loss)
    return in_two_parts(loss, writer.rests)


class _Writer:
    def __init__(
        self, stores: Sequence[Store], recurrences: set[Node], unmoved: set[Node], hidden_rows: HiddenRows
    ) -> None:
        self.stores, self.recurrences, self.unmoved = stores, recurrences, unmoved
        self.hidden_rows = hidden_rows
        self.rests: dict[Node, Node] = {}  # of the shifts that are saved in two parts
        self.shares: dict[Node, Node] = {}  # the shifted sums, each with its loop
        self.rewrite = Rewriter(change=self.change)
        self.results: dict[Node, list[Node]] = {}  # by the forward kernel's loop. The last is the loss of its stores.
        self.shifts: dict[Node, Node] = {}  # each with its loop
        self.origins: dict[Node, Node] = {}  # the forward kernel's node for each new one
        self.sums: dict[Node, DType] = {}  # the forward kernel's nodes that are saved sums, and the types they take
        self.rows: set[Node] = set()  # those that are saved for each row
        nodes = list(walk(node for store in stores for node in store.nodes))
        self.uses = Counter(arg for node in nodes for arg in node.args)
        self.divisors = divisors_among(nodes)
        self.loops = {symbol: node for node in nodes if node.op == "loop" for symbol in bound_by(node)}
        self.carrying = {symbol for symbol, loop in self.loops.items() if loop_parts(loop)[1]}  # others only store

    def sinks(self, loops: tuple[Node, ...]) -> Node:
        """The loss of the stores inside these loops."""
        inside = [store for store in self.stores if store.loops[: len(loops)] == loops and store.place.dtype.is_float]
        terms = [LOSS]
        for store in inside:
            if store.loops == loops:
                args = [self.rewrite(node) for node in (store.place, store.value, store.guard)]
                terms.append(make("sink", args, F32, (), store).named(None, store.site))
        for loop in dict.fromkeys(store.loops[len(loops)] for store in inside if store.loops != loops):
            self.rewrite(loop)
            terms.append(self.results[loop][-1])
        return build.total(terms)

    def saved(self, value: Node, name: str | None, dtype: DType | None = None, is_needed: bool = True) -> Node:
        counters, pending = set[Symbol](), list(value.free)
        while pending:  # a carry depends on all that its loop does
            if (loop := self.loops.get(symbol := pending.pop())) and loop.args[0].args[0].attr is not symbol:
                pending += [*loop.free, loop.args[0].args[0].attr]
            else:
                counters.add(symbol)
        save = Save(value, name or "value", dtype or value.dtype, value.site, is_needed)
        return build.saved(save, counters, value.dtype, value.shape).named(name)

    def change(self, old: Node, new: Node) -> Node:
        if old.op == "loop":
            path = next((s.loops[: s.loops.index(old) + 1] for s in self.stores if old in s.loops), None)
            self.results[old] = self.classify(old, new, self.sinks(path) if path else LOSS)
        elif old.op == "result":
            new = self.results[old.args[0]][old.attr].named(old.name, old.site)
        elif old.op in ("add", "sub", "mul") and (dtype := self.goes_on_with_sum(old)):
            self.sums[old] = dtype
            name = old.name or next(arg.name for arg in old.args if arg in self.sums)
            new = build.known(new, self.saved(old.named(name), name, dtype, is_needed=False))
        elif self.is_row_value(old):
            self.rows.add(old)
            is_mean = old.op == "div" and old.args[0].op == "reduce" and not old.args[1].shape
            name = old.named("mean" if is_mean else None).name or _ROW_NAMES.get(old.op, "row_value")
            new = build.known(new, self.saved(old, name, is_needed=False))
        self.origins.setdefault(new, old)
        return new

    def is_row_value(self, node: Node) -> bool:
        """A long row's sum, or what is made of such sums alone. To recompute one, the CTA's threads must meet."""
        if node.free & self.loops.keys() or not node.dtype.is_float:
            return False
        if node.op == "reduce":
            return node.attr[0] == "sum" and self.is_long(node)
        tiles = [arg for arg in node.args if arg.shape]
        return node.is_elementwise and bool(tiles) and all(tile in self.rows for tile in tiles)

    def is_long(self, reduction: Node) -> bool:
        return not 0 <= known_size(reduction.args[0].shape[reduction.attr[1]]) < LONG_ROW

    def frozen(self, maximum: Node, new: Node) -> Node:
        """In place of a maximum that cancels."""
        old = self.origins.get(maximum)
        if old and old.op == "reduce" and not old.free & self.loops.keys() and self.is_long(old):
            new = build.known(new, self.saved(old, old.name or "top", is_needed=False))
        return build.apply("stop_gradient", new)

    def goes_on_with_sum(self, node: Node) -> DType | None:
        """A bias or a scale is saved with the sum. Rounding before the bias could put it across a kink."""
        for own, other in node.args, node.args[::-1]:
            is_plain = node.op != "mul" or not contains(other, "load", "get", "var")
            if own in self.sums and self.uses[own] == 1 and own.shape == node.shape and is_plain:
                return None if node.free & self.carrying else self.sums[own]
        return None

    def classify(self, old: Node, new: Node, sinks: Node) -> list[Node]:
        over, carries, firsts, nexts = loop_parts(new)
        return self.as_folds(old, over, carries, firsts, nexts, sinks) or self.as_recurrence(old, new, sinks)

    def as_recurrence(self, old: Node, new: Node, sinks: Node) -> list[Node]:
        """Its last carry stands for the loss, and adds up its next values."""
        over, carries, firsts, nexts = loop_parts(new)
        body, known = list(walk([*nexts, sinks])), {}
        for carry, own in zip(carries, loop_parts(old)[1], strict=True):
            halves = [node.dtype for node in body if node.op == "convert" and node.args[0] is carry]
            dtype = next((half for half in halves if half.is_half), None)
            known[carry] = build.known(carry, self.saved(own.named(None, old.site), carry.attr.name, dtype))
        rewriter, total = Rewriter(known), build.var(Symbol("loss", "carry"), F32)
        loop = build.loop(over, [*carries, total], [*firsts, LOSS], [*map(rewriter, (*nexts, sinks))])
        results = [build.result(loop.named(None, old.site), at) for at in range(len(carries) + 1)]
        for at, carry in enumerate(carries):
            last = self.saved(build.result(old, at).named(None, old.site), f"last_{carry.attr.name}")
            results[at] = build.known(results[at], last)
        return results

    def as_folds(
        self, old: Node, over: Node, carries: Sequence[Node], firsts: Sequence[Node], nexts: Sequence[Node], sinks: Node
    ) -> list[Node] | None:
        symbols, (counter, low, high, step) = {carry.attr for carry in carries}, over.args
        first_of, next_of = dict(zip(carries, firsts, strict=True)), dict(zip(carries, nexts, strict=True))
        ends = {carry: build.result(old, at).named(None, old.site) for at, carry in enumerate(carries)}
        results: dict[Node, Node] = {}

        given: dict[Node, Node] = {}
        for carry in filter(is_integer, carries):  # a position that steps along
            stride = poly(next_of[carry]) - carry
            if not stride.free & {*symbols, counter.attr}:
                count = build.apply("max", build.cdiv(build.sub(high, low), step), build.ZERO)
                times = stride.over(poly(step))
                moved = times * build.sub(counter, low) if times else stride * build.div(build.sub(counter, low), step)
                given[carry] = (moved + first_of[carry]).node
                results[carry] = build.add(first_of[carry], build.mul(count, stride.node))
        next_of = {carry: substitute(value, given) for carry, value in next_of.items() if carry not in given}
        sinks = substitute(sinks, given)

        guard, tests = TRUE, {value.args[0] if value.op == "select" else None for value in next_of.values()}
        if len(tests) == 1 and (test := tests.pop()) and not test.shape and not test.free & symbols:
            for side, holds in (1, test), (2, build.apply("not", test)):  # an `if` around the whole iteration
                if guard is TRUE and all(value.args[3 - side] is carry for carry, value in next_of.items()):
                    guard, next_of = holds, {carry: value.args[side] for carry, value in next_of.items()}

        parts = {carry: found for carry, value in next_of.items() if (found := linear(value, carry))}
        shifted = {carry: factor for carry, (factor, _) in parts.items() if factor}
        if shifted and old in self.recurrences:
            return None
        terms, starts = {carry: term for carry, (_, term) in parts.items()}, dict(first_of)
        shares: dict[Node, Node] = {}  # the value of each shifted sum under the saved shift
        for shift in [carry for carry in next_of if any(carry.attr in factor.free for factor in shifted.values())]:
            own = {carry: (factor, terms[carry]) for carry, factor in shifted.items() if shift.attr in factor.free}
            results[shift] = self.saved(saved_shift(ends[shift]).named(None, old.site), "shift")
            plain = under_one_shift(shift, next_of[shift], results[shift], own, first_of)
            if plain is None or shift in shifted:
                return None
            self.shifts[results[shift]] = old
            may_be_huge = self.hidden_rows.are_possible(next_of[shift], over, guard)
            shares |= self.shares_under(results[shift], shift, plain, ends, may_be_huge)
            terms |= {carry: term if may_be_huge else with_infinite_masks(term) for carry, term in plain.terms.items()}
            starts |= plain.firsts
            terms.pop(shift, None)
        terms = {carry: term for carry, term in terms.items() if carry not in shifted or carry in shares}
        if any(term.free & symbols for term in (*terms.values(), sinks)):
            return None

        is_dear = not (over.free | old.free) & self.carrying and not _is_cheap(over, terms.values())
        guarded = [build.select(guard, term, build.const(0, term.dtype)) for term in terms.values()]
        wide = [build.broadcast(term, carry.shape) for carry, term in zip(terms, guarded, strict=True)]
        sums = build.sums(over, [*wide, sinks]).named(None, old.site)
        for at, (carry, term) in enumerate(terms.items()):
            value = build.add(build.widened(starts[carry]), build.result(sums, at).named(carry.attr.name))
            value, dtype = build.convert(value, carry.dtype), _operand_type(term) or carry.dtype
            if carry in shares:
                value = build.known(value, shares[carry])
                self.shares[value] = old
            elif is_dear:
                self.sums[ends[carry]] = dtype
                value = build.known(value, self.saved(ends[carry], carry.attr.name, dtype, is_needed=False))
            results[carry] = value
        for carry in next_of:
            if carry not in results:
                if not (best := self.as_extreme(over, carry, first_of[carry], next_of[carry], guard, symbols)):
                    return None
                is_kept = is_dear or (not _is_cheap(over, [best]) and not old.free & self.loops.keys())
                kept = self.saved(ends[carry], carry.attr.name, is_needed=False)
                results[carry] = build.known(best, kept) if is_kept else best
        return [*(results[carry] for carry in carries), build.result(sums, len(terms))]

    def shares_under(
        self, saved: Node, shift: Node, sums: ShiftedSums, ends: dict[Node, Node], may_be_huge: bool
    ) -> dict[Node, Node]:
        """Moves the saved shift to where the total is 1, if there is a total and nothing else needs the shift."""
        loop, scalars = ends[shift].args[0], sums.rate.scalars
        firsts = loop_parts(loop)[2]
        totals = [
            carry
            for carry, term in sums.terms.items()
            if (carry.shape, carry.dtype) == (shift.shape, shift.dtype) and ends[carry] in self.divisors
            if is_positive(term) and (is_positive(firsts[ends[carry].attr]) or firsts[ends[carry].attr].op == "result")
        ]
        if not totals or loop in self.unmoved or not all(scalar in self.origins for scalar in scalars):
            return {carry: self.saved(ends[carry], carry.attr.name) for carry in sums.terms}
        total, rate = totals[0], replace(sums.rate, scalars=tuple(self.origins[scalar] for scalar in scalars))
        if may_be_huge:
            rest = rest_of_shift(ends[total], rate).named(None, loop.site)
            self.rests[saved] = self.saved(rest, f"log_{total.attr.name}")
        else:
            saved.attr.value = saved_shift(ends[shift], ends[total], rate)
        shares = {
            carry: self.saved(
                share_of(ends[carry], ends[total]).named(None, loop.site), carry.attr.name, _operand_type(term)
            )
            for carry, term in sums.terms.items()
        }
        return shares | {total: build.full(1, total.dtype, total.shape)}

    def as_extreme(
        self, over: Node, carry: Node, first: Node, after: Node, guard: Node, symbols: set[Symbol]
    ) -> Node | None:
        while after.op == "convert":
            after = after.args[0]
        kind = after.op.removesuffix("imum")
        if kind not in ("max", "min") or not carry.dtype.is_float:
            return None
        others = [leaf for leaf in candidates(after, kind) if leaf is not build.widened(carry)]
        if len(others) != len(candidates(after, kind)) - 1 or any(leaf.free & symbols for leaf in others):
            return None
        term = self.comparable(others[0], kind)
        for other in others[1:]:
            term = build.apply(kind, term, self.comparable(other, kind))
        term = build.select(guard, term, build.const(-math.inf if kind == "max" else math.inf, term.dtype))
        best = build.fold(kind, over, build.broadcast(term, carry.shape)).named(carry.attr.name, over.site)
        if carry.dtype.is_narrow and not all(is_exact(leaf, carry.dtype) for leaf in others):
            return None
        return build.convert(build.apply(after.op, build.widened(first), best), carry.dtype)

    def comparable(self, term: Node, kind: str) -> Node:
        """Ties are found by `==`, so a term that another kernel might round differently is saved."""
        if term.op == "reduce" and term.attr[0] == kind:
            return build.reduce(kind, self.comparable(term.args[0], kind), term.attr[1])
        if is_exact(term) or (term.op == "fold" and term.attr == kind):
            return term
        return build.known(term, self.saved(self.origins.get(term, term), term.name or "term"))


def _is_cheap(over: Node, terms: Iterable[Node]) -> bool:
    _, low, high, step = over.args
    length, stride = (poly(high) - low).constant, poly(step).constant
    is_short = length is not None and stride is not None and length <= MOST_CHEAP_ITERATIONS * stride
    return is_short and not any(contains(term, "dot") for term in terms)


def _operand_type(term: Node) -> DType | None:
    """Of the dot that it is, or that an inner loop sums."""
    if term.op == "dot":
        return term.args[0].dtype if term.args[0].dtype.is_half else None
    if term.op == "result" and term.args[0].op == "sums":
        return _operand_type(term.args[0].args[1 + term.attr])
    return next(filter(None, map(_operand_type, term.args)), None) if term.op in ("add", "mul") else None

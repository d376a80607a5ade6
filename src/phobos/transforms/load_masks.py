"""Makes the author's mask on a slice a part of its load, so that a copy engine can bring the slice to a dot.

    where(k + iota(1) < K, A[m :+ 128, k :+ 64], 0)       the slice itself, which is masked at K already
    where(t + iota(0) < hi, X[t :+ 64, n :+ 128], 0)      a slice of a window that ends at `hi`
    where(ids < count, X[pick(ids), k :+ 64], 0)          a slice whose masked ids are -1

Outside its tensor an element is 0 whatever the mask says. So a test only has to be understood for those inside, where
a sum that has the bits of the element's position cannot have wrapped. Any other sum must be proved not to wrap.
"""

from __future__ import annotations

from functools import partial, reduce

from xdsl.ir import BlockArgument, SSAValue

from phobos.analysis.bounds import Affine, Bounds
from phobos.analysis.job import Job
from phobos.analysis.steps import picks_of
from phobos.dtypes import I32, I64
from phobos.frozen import frozen
from phobos.ir.builder import Builder
from phobos.ir.editing import closure, is_zero, operands_if, replace
from phobos.ir.tile import ops
from phobos.ir.tile.intervals import Interval
from phobos.ir.types import dtype_of, is_tile, memory_of, shape_of
from phobos.ir.walking import root_of

_COMPARISONS = {"lt": (1, 1), "le": (1, 0), "gt": (-1, 1), "ge": (-1, 0)}  # the order of the sides, and the least gap


@frozen
class _Edge:
    """The positions on one axis of the memory that are below `place`, or else those from `place` on."""

    axis: int
    place: Affine
    is_high: bool


def fold_mask(job: Job, select: ops.ElementwiseOp) -> bool:
    condition, kept, fill = select.args
    loaded = (operands_if(kept, "convert") or [kept])[0]
    load = loaded.owner
    if not isinstance(load, ops.LoadOp) or not is_zero(fill) or kept.type != select.result.type:
        return False
    base = picks_of(load.memory)[0]
    if not isinstance(root_of(base), BlockArgument) or isinstance(base.owner, ops.FlatOp):
        return False
    tests = _Tests(Bounds(job.kernel, job.options), load)
    parts = closure([condition], lambda test: operands_if(test, "and"))
    needed = [test for test in parts if not operands_if(test, "and") and not tests.holds_inside(test)]
    if not needed:
        job.remark(select, "access", "this mask is left out: the slice reads as 0 outside its tensor anyway")
        replace(select, kept)
        return True
    if not _only_feeds_dots(select.result) or not job.effects.read_only(base):
        return False
    on_ids = {test: axis for test in needed if (axis := tests.leader_along(test)) is not None}
    edges = [tests.edge(test) for test in needed if test not in on_ids]
    if None in edges:
        return False
    builder = Builder.before(select)
    builder.location = load.location
    memory = _masked(job, builder, load, [edge for edge in edges if edge], on_ids)
    job.remark(select, "access", "this mask is a part of the load, so the slice can be copied ahead")
    replace(select, builder.convert(builder.load(memory, load.offsets, load.lengths, load.axes), dtype_of(kept)))
    return True


def _only_feeds_dots(tile: SSAValue) -> bool:
    def is_step(result: SSAValue) -> bool:
        return isinstance(result.owner, ops.TransposeOp) or bool(operands_if(result, "convert"))

    def steps_from(value: SSAValue) -> list[SSAValue]:
        return [result for use in value.uses for result in use.operation.results if is_step(result)]

    uses = [use for value in closure([tile], steps_from) for use in value.uses]
    return all(
        use.index < 2 if isinstance(use.operation, ops.DotOp) else any(map(is_step, use.operation.results))
        for use in uses
    )


class _Tests:
    """What comparisons mean for the elements of a load that are inside its tensor."""

    def __init__(self, bounds: Bounds, load: ops.LoadOp) -> None:
        self.bounds, self.load = bounds, load
        self.picks = picks_of(load.memory)[1]
        led = {pick.leader.value.data for pick in self.picks.values()} | self.picks.keys()
        self.sizes = {axis: Affine.of(n) for axis, n in enumerate(memory_of(load.memory).shape) if axis not in led}
        self.steps = {
            axis: Affine.of(f"iota {load.walker(axis)}" if load.lengths[axis] > 1 else 0) for axis in self.sizes
        }
        self.places = {axis: bounds.form(load.offsets[axis]) + step for axis, step in self.steps.items()}

    def holds_inside(self, test: SSAValue) -> bool:
        gaps = [gap for axis, place in self.places.items() for gap in (place, self.sizes[axis] - place - 1)]
        return self._gap(test) in gaps

    def edge(self, test: SSAValue) -> _Edge | None:
        """If the test bounds the position on one axis by scalars."""
        gap = self._gap(test) or Affine()
        for axis, step in self.steps.items():
            for sign in (1, -1) if step.terms else ():
                rest = gap - step * sign
                place = self.bounds.form(self.load.offsets[axis]) + (rest + 1 if sign < 0 else rest * -1)
                is_scalar = not any(
                    atom.startswith("iota ") if isinstance(atom, str) else is_tile(atom) for atom in rest.terms
                )
                if is_scalar and self.bounds.range(place) in Interval.of(I64):
                    return _Edge(axis, place, is_high=sign < 0)
        return None

    def leader_along(self, test: SSAValue) -> int | None:
        """A picked axis of the memory, if the test differs only from one of its ids to the next."""
        long_axes = [axis for axis in range(-len(shape_of(test)), 0) if shape_of(test)[axis] > 1]
        found = [axis for axis, pick in self.picks.items() if long_axes == [self.load.walker(pick.leader.value.data)]]
        return found[0] if found else None

    def _gap(self, test: SSAValue) -> Affine | None:
        """A form that is at least 0 exactly where the test holds."""
        test, is_transposed = _unwrapped(test, False)
        for fn, (order, least) in _COMPARISONS.items():
            if (args := operands_if(test, fn)[::order]) and dtype_of(args[0]).kind == "int":
                low, high = (self._inside(*_unwrapped(arg, is_transposed)) for arg in args)
                return self._without_distance(high - low - least)
        return None

    def _inside(self, value: SSAValue, is_transposed: bool) -> Affine:
        """A form that equals the value there. What has the bits of a position in the tensor is that position."""
        bounds, bits = self.bounds, dtype_of(value).bits
        modular = _named(bounds.modular(value), is_transposed)
        for axis, place in self.places.items():
            offset = self.load.offsets[axis]
            fits = bits <= dtype_of(offset).bits and bounds.range(self.sizes[axis]) in Interval.of(dtype_of(value))
            if fits and modular == (bounds.modular(offset) + self.steps[axis]).wrapped(bits):
                return place
        # A sum may be exact although an operand has wrapped.
        is_exact_sum = isinstance(op := value.owner, ops.ElementwiseOp) and bounds.cannot_overflow(op)
        terms = (is_exact_sum and operands_if(value, "add")) or [value]
        return _named(sum(map(bounds.form, terms), Affine()), is_transposed)

    def _without_distance(self, gap: Affine) -> Affine:
        """A form with the same sign. Positions are compared through a `distance`, which stops beyond all `iota`s."""
        for atom, scale in gap.terms.items():
            if not isinstance(atom, str) and abs(scale) == 1 and (args := operands_if(atom, "distance")):
                return gap + (self.bounds.form(args[0]) - self.bounds.form(args[1]) - Affine.of(atom)) * scale
        return gap


def _unwrapped(value: SSAValue, is_transposed: bool) -> tuple[SSAValue, bool]:
    """The same numbers, before they were widened or transposed."""
    op = value.owner
    if isinstance(op, ops.TransposeOp) and len(op.order) == 2:
        return _unwrapped(op.source, not is_transposed)
    narrow = [arg for arg in operands_if(value, "convert") if (dtype_of(arg), dtype_of(value)) == (I32, I64)]
    return _unwrapped(narrow[0], is_transposed) if narrow else (value, is_transposed)


def _named(form: Affine, is_transposed: bool) -> Affine:
    """With each `iota` named by its axis."""
    total = Affine(form.constant)
    for atom, scale in form.terms.items():
        if not isinstance(atom, str) and isinstance(atom.owner, ops.IotaOp):
            axis = atom.owner.axis.value.data
            atom = f"iota {-3 - axis if is_transposed else axis}"
        total += Affine.of(atom) * scale
    return total


def _masked(job: Job, builder: Builder, load: ops.LoadOp, edges: list[_Edge], on_ids: dict[SSAValue, int]) -> SSAValue:
    """The load's memory, seen through the edges, and without the ids that fail a test."""
    memory, picks = picks_of(load.memory)
    value_of = partial(_value_of, job, builder)
    for edge in edges:
        lows = [Affine()] * len(load.offsets)
        highs = [Affine.of(size) for size in memory_of(memory).shape]
        (highs if edge.is_high else lows)[edge.axis] = edge.place
        memory = builder.window(memory, list(map(value_of, lows)), list(map(value_of, highs)))
    for axis, pick in reversed(picks.items()):
        ids = pick.ids
        for test in [test for test, tested in on_ids.items() if tested == axis]:
            nowhere = builder.constant(-1, dtype_of(ids))
            ids = builder.elementwise("select", builder.reshape(test, shape_of(ids)), ids, nowhere)
        memory = builder.make(ops.PickOp, [memory, ids], [memory.type], **pick.attributes).result
    return memory


def _value_of(job: Job, builder: Builder, form: Affine) -> SSAValue:
    """In 64 bits."""

    def term(atom: str | SSAValue, scale: int) -> SSAValue:
        if isinstance(atom, str):
            field, index = atom.removeprefix("ctx."), job.kernel.index
            atom = builder.extent(atom, index) if field == atom else builder.context(field, index)
        return builder.elementwise("mul", builder.convert(atom, I64), builder.constant(scale, I64))

    terms = [term(atom, scale) for atom, scale in form.terms.items()]
    return reduce(partial(builder.elementwise, "add"), terms, builder.constant(form.constant, I64))

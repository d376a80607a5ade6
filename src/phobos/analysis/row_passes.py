"""Finds out whether a kernel's loops are *passes* over one row, and whether other CTAs could share their iterations.

    for v in range(0, V, 4096):                     All loops have the same bounds, and no loop or branch inside.
        top = max(top, rowmax(X[row, v :+ 4096]))   A tensor that they write is touched only by them, and an iteration
    for v in range(0, V, 4096):                     has the same slice of it in each.
        Y[row, v :+ 4096] = X[row, v :+ 4096] - top

So iterations meet only in what a loop carries. CTAs can share them if each carried tile is a *recurrence* whose steps
can be composed: a running maximum, a minimum, or a sum that may be scaled down on the way, as an online softmax's is.
Its terms may depend on other recurrences, but not in a circle.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from graphlib import CycleError, TopologicalSorter

from xdsl.dialects import func, scf
from xdsl.ir import Operation, SSAValue

from phobos.analysis.bounds import Affine, Bounds
from phobos.analysis.job import Job, Obstacle
from phobos.analysis.magnitudes import is_at_most_one
from phobos.analysis.reductions import count_iterations
from phobos.frozen import frozen
from phobos.ir.builder import constant_of
from phobos.ir.editing import Loop, block_axes, closure, defined_in, find, in_loop, is_pure, terminator, users
from phobos.ir.tile import flags, ops
from phobos.ir.tile.quantized import ScaledDotOp
from phobos.ir.types import dtype_of, is_tile, memory_of, shape_of
from phobos.ir.walking import root_of

MOST_CARRIED_ELEMENTS = 32  # of a tile that the CTAs exchange
LONGEST_STEP = 2**20  # so that no counter wraps


@frozen
class Recurrence:
    """One of the tiles that a loop carries."""

    index: int
    combiner: str  # `add`, `max` or `min`
    factors: tuple[SSAValue, ...] = ()  # by which an iteration scales it
    reduction: ops.ReduceOp | None = None  # if nothing else sees it, and it is too large to exchange before that


def find_passes(job: Job) -> list[scf.ForOp] | Obstacle:
    everything = list(job.kernel.func.walk())
    loops = find(job.kernel.func, scf.ForOp)
    if not loops or not all(map(_is_plain, everything)) or any(op.regions and in_loop(op) for op in everything):
        reason = "the kernel has more than loops of loads, stores and arithmetic on tiles"
        return Obstacle(reason, "keep dots, branches, inner loops and per-thread code out of it")
    bounds, first = Bounds(job.kernel, job.options), loops[0]
    start, step = constant_of(first.lb), constant_of(first.step)
    is_counted = start is not None and 0 <= start <= LONGEST_STEP and step is not None and 0 < step <= LONGEST_STEP
    is_a_size = not any(isinstance(atom, SSAValue) for atom in bounds.form(first.ub).terms)
    is_a_size &= count_iterations(job, first) is not None
    if not is_counted or not is_a_size or any(loop.operands[:3] != first.operands[:3] for loop in loops):
        return Obstacle("its loops do not all count alike", "run each from 0 to one size, in the same constant step")
    if any(isinstance(op, ops.GetOp) and _moves(op) for op in everything):
        return Obstacle("a loop reads single elements, which have no mask", "read slices")
    for store in filter(in_loop, find(job.kernel.func, ops.StoreOp)):
        if not _is_private(job, bounds, store):
            reason = f"`{job.effects.name(root_of(store.memory))}` is written in a loop, and used elsewhere"
            return Obstacle(reason, "touch it only in the loops, at one slice, and store that last")
    if _reads_what_is_written_outside(job, filter(in_loop, everything)):
        return Obstacle("a loop reads a tensor that is written outside the loops", "write that result elsewhere")
    return loops


def _reads_what_is_written_outside(job: Job, steps: Iterable[Operation]) -> bool:
    writes = [op for op in job.kernel.func.walk() if isinstance(op, ops.StoreOp | ops.SetOp) and not in_loop(op)]
    reads = [op for op in steps if isinstance(op, ops.LoadOp | ops.GetOp)]
    return any(job.effects.may_alias(root_of(a.memory), root_of(b.memory)) for a in writes for b in reads)


def _is_plain(op: Operation) -> bool:
    if isinstance(op, ops.DotOp | ScaledDotOp) or flags.PER_THREAD.of(op) or flags.VARYING.of(op):
        return False
    if isinstance(op, ops.SetOp):
        return not in_loop(op)
    if isinstance(op, ops.ContextOp):
        return op.field.data.startswith("block")
    structure = func.FuncOp | func.ReturnOp | scf.ForOp | scf.IfOp | scf.YieldOp
    return is_pure(op) or isinstance(op, structure | ops.LoadOp | ops.StoreOp | ops.GetOp)


def _loop_around(op: Operation) -> scf.ForOp:
    loop = op.parent_op()
    assert isinstance(loop, scf.ForOp)
    return loop


def _moves(op: Operation) -> bool:
    """Whether its operands may change from one iteration to the next."""
    return in_loop(op) and not closure(op.operands).keys().isdisjoint(_loop_around(op).body.block.args)


def place_of(bounds: Bounds, op: ops.SliceOp) -> tuple[object, ...]:
    """Equal for the slices that are the same in the same iteration of their loops."""
    counter = _loop_around(op).body.block.args[0]
    forms = [bounds.modular(offset) for offset in op.offsets]
    terms = [frozenset((atom is counter or atom, scale) for atom, scale in form.terms.items()) for form in forms]
    return op.memory, op.lengths, op.axes, tuple(terms), tuple(form.constant for form in forms)


def _is_private(job: Job, bounds: Bounds, store: ops.StoreOp) -> bool:
    """Whether each iteration has its own part of the tensor, and no load in it follows the store."""
    loop, root, effects = _loop_around(store), root_of(store.memory), job.effects
    counter, step = loop.body.block.args[0], int(constant_of(loop.step) or 0)

    def leaves_its_slice(offset: SSAValue, length: int) -> bool:
        terms = bounds.modular(offset).terms
        is_fixed = all(atom is counter or isinstance(atom, str) or not defined_in(loop, atom) for atom in terms)
        return is_fixed and length <= abs(terms.get(counter, 0)) * step <= LONGEST_STEP

    if store.memory is not root or effects.overlap(root, root):
        return False
    if not any(map(leaves_its_slice, store.offsets, store.lengths)):
        return False
    for op in job.kernel.func.walk():
        is_access = isinstance(op, ops.SliceOp | ops.GetOp | ops.SetOp)
        if is_access and op is not store and effects.may_alias(root_of(op.operands[0]), root):
            if not isinstance(op, ops.SliceOp) or not in_loop(op) or place_of(bounds, op) != place_of(bounds, store):
                return False
            if op.parent is store.parent and store.is_before_in_block(op):
                return False
    return True


def loads_by_place(job: Job, loops: Sequence[scf.ForOp]) -> list[list[ops.LoadOp]]:
    """The loads of the CTA's own row. Those of one slice in different passes are together."""
    bounds, places = Bounds(job.kernel, job.options), dict[object, list[ops.LoadOp]]()
    for load in (load for loop in loops for load in find(loop, ops.LoadOp)):
        if _moves(load) and block_axes(closure(load.operands)):
            places.setdefault(place_of(bounds, load), []).append(load)
    return list(places.values())


def ends_at_edge(bounds: Bounds, store: ops.StoreOp) -> bool:
    """Whether the tensor's own mask hides this slice in any iteration past the loop's end."""
    loop = _loop_around(store)
    counter, end = Affine.of(loop.body.block.args[0]), bounds.form(loop.ub)
    sides = zip(store.offsets, memory_of(store.memory).shape, strict=True)
    return any(bounds.modular(offset) == counter and Affine.of(size) == end for offset, size in sides)


def find_recurrences(job: Job, loops: Sequence[scf.ForOp]) -> dict[scf.ForOp, list[Recurrence]] | Obstacle:
    """If CTAs can share the iterations. Each recurrence comes after those that it depends on."""
    if job.kernel.precise:
        return Obstacle("`@precise` keeps the order of its iterations", "remove `@precise`")
    if _reads_what_is_written_outside(job, job.kernel.func.walk()):
        return Obstacle("it reads a tensor that it writes outside its loops", "write that result to another tensor")
    found = {loop: _in_order(loop) for loop in loops}
    if None in found.values():
        reason = "a loop carries something other than a small running sum, maximum or minimum"
        return Obstacle(reason, "carry only those")
    return {loop: recurrences or [] for loop, recurrences in found.items()}


def _made_from(loop: Loop, value: SSAValue) -> dict[SSAValue, None]:
    """Within one iteration."""

    def sources(part: SSAValue) -> Sequence[SSAValue]:
        return part.owner.operands if isinstance(part.owner, Operation) and defined_in(loop, part) else ()

    return closure([value], sources)


def _in_order(loop: scf.ForOp) -> list[Recurrence] | None:
    carried, nexts = loop.body.block.args[1:], terminator(loop.body.block).operands
    needs = {
        index: [other for other, value in enumerate(carried) if other != index and value in _made_from(loop, following)]
        for index, following in enumerate(nexts)
    }
    try:
        found = [_recurrence(loop, index) for index in TopologicalSorter(needs).static_order()]
    except CycleError:
        return None
    return None if None in found else list(filter(None, found))


def _recurrence(loop: scf.ForOp, index: int) -> Recurrence | None:
    carried, value = loop.body.block.args[1 + index], terminator(loop.body.block).operands[index]
    combiners, factors, chain = set[str](), list[SSAValue](), list[SSAValue]([carried])
    while value is not carried:
        op = value.owner
        if not isinstance(op, ops.ElementwiseOp) or len(op.args) != 2 or value.type != carried.type:
            return None
        fn, sides = op.fn.data, [at for at, arg in enumerate(op.args) if carried in _made_from(loop, arg)]
        if len(sides) != 1 or (fn, sides) == ("sub", [1]):
            return None
        if fn == "mul":
            factors.append(op.args[1 - sides[0]])
        combiners.add("add" if fn in ("sub", "mul") else fn)
        chain.append(value)
        value = op.args[sides[0]]
    combiner = combiners.pop() if len(combiners) == 1 else None
    if combiner not in ("add", "max", "min") or not is_tile(carried) or dtype_of(carried).bits < 32:
        return None
    if factors and not (dtype_of(carried).is_float and all(map(is_at_most_one, factors))):
        return None
    if math.prod(shape_of(carried)) <= MOST_CARRIED_ELEMENTS:
        return Recurrence(index, combiner, tuple(factors))
    readers = users(loop.results[index])
    reduction = readers[0] if len(readers) == 1 else None
    if factors or not isinstance(reduction, ops.ReduceOp) or not all(part.has_one_use() for part in chain):
        return None
    is_small = math.prod(shape_of(reduction.result)) <= MOST_CARRIED_ELEMENTS
    is_alike = ops.FOLDED_BY.get(reduction.kind.data) == combiner
    return Recurrence(index, combiner, reduction=reduction) if is_small and is_alike else None

"""Turns vectors of consecutive offsets, as one writes them in Triton, into slices.

    X[pick(at + arange(n))]                            X[at :+ n]
    gather(X, at + arange(n))                          the same
    X[pick(where(cols < width, at + cols, -1))]        the same in a window, which ends where the test first fails
    X[pick((at + arange(n)) % N)]                      the same, if what has wrapped only reaches masked stores

A slice moves in vectors or by TMA, and picked elements move one by one. An `i32` id that passes 2^31 becomes negative
and is masked, so on an axis that may be longer a window ends there.
"""

from __future__ import annotations

from xdsl.ir import BlockArgument, SSAValue

from phobos.analysis.access import class_of
from phobos.analysis.bounds import Affine, Bounds
from phobos.analysis.demand import stores_reached
from phobos.analysis.job import Job
from phobos.analysis.steps import picks_of
from phobos.dtypes import I32, I64
from phobos.ir.builder import Builder
from phobos.ir.editing import closure, find, operands_if, replace, splat_of
from phobos.ir.tile import ops
from phobos.ir.tile.intervals import Interval
from phobos.ir.types import dtype_of, elements_of, is_tile, memory_of, shape_of
from phobos.layout.registers import COL
from phobos.transforms.canonicalize import canonicalize
from phobos.transforms.steps import first_of, is_arithmetic, tiles_behind

NARROW = Interval.of(I32)


def slice_by_offsets(job: Job) -> None:
    func = job.kernel.func
    if not find(func, ops.PickOp) and not find(func, ops.GatherOp):
        return
    while _rewrite_some(job, Bounds(job.kernel, job.options)):
        canonicalize(job)


def _rewrite_some(job: Job, bounds: Bounds) -> bool:
    func = job.kernel.func
    changes = [_slice_picked(job, bounds, op) for op in find(func, ops.SliceOp)]
    changes += [_slice_gathered(job, bounds, op) for op in find(func, ops.GatherOp)]
    return any(changes) or any(_drop_wrap(job, bounds, op) for op in find(func, ops.ElementwiseOp))


def _consecutive(bounds: Bounds, ids: SSAValue) -> SSAValue | None:
    """The ids before they were widened, if they are a row of a scalar plus `iota`. That sum may wrap."""
    narrow = [arg for arg in operands_if(ids, "convert") if (dtype_of(arg), dtype_of(ids)) == (I32, I64)]
    ids = narrow[0] if narrow else ids
    if dtype_of(ids) not in (I32, I64) or not is_tile(ids) or not 1 < shape_of(ids)[COL] == elements_of(ids):
        return None
    steps = bounds.modular(ids) - _scalar_part(bounds.modular(ids))
    tiles = tiles_behind(ids)
    is_iota = any(isinstance(tile.owner, ops.IotaOp) and steps == Affine.of(tile) for tile in tiles)
    return ids if is_iota and all(map(is_arithmetic, tiles)) else None


def _scalar_part(form: Affine) -> Affine:
    terms = {atom: scale for atom, scale in form.terms.items() if isinstance(atom, str) or not is_tile(atom)}
    return Affine(form.constant, terms)


def _is_tensor(memory: SSAValue) -> bool:
    """Or a window of one."""
    while isinstance(memory.owner, ops.WindowOp):
        memory = memory.owner.memory
    return isinstance(memory, BlockArgument)


def _slice_gathered(job: Job, bounds: Bounds, op: ops.GatherOp) -> bool:
    ids, index = _consecutive(bounds, op.positions), job.kernel.index
    if not ids or not _is_tensor(op.memory) or dtype_of(ids).bits > index.bits:
        return False
    builder, rank = Builder.before(op), len(memory_of(op.memory).shape)
    offsets = [builder.constant(0, index), builder.convert(first_of(builder, ids), index)]
    job.remark(op, "access", "these positions are consecutive, so they are a slice")
    replace(op, builder.load(op.memory, offsets[-rank:], shape_of(ids)[-rank:]))
    return True


def _slice_picked(job: Job, bounds: Bounds, op: ops.SliceOp) -> bool:
    """Rewrites at most one axis. Rows that are masked stay picked, which moves them as fast as a window would."""
    memory, picks = picks_of(op.memory)
    for axis, pick in picks.items() if _is_tensor(memory) else ():
        kept, tests = _unmasked(pick.ids) if axis == class_of(job, memory).unit_axis else (pick.ids, [])
        ids, index = _consecutive(bounds, kept), dtype_of(op.offsets[axis])
        if not ids or dtype_of(ids).bits > index.bits or shape_of(ids) != shape_of(pick.ids):
            continue
        limits = [limit for test in tests if (limit := _limit(bounds, test, ids))]
        if len(limits) < len(tests) or any(other.leader != other.axis for other in picks.values()):
            continue
        builder = Builder.before(op)
        first = first_of(builder, ids)
        ends = [_end(builder, first, *limit) for limit in limits]
        if dtype_of(ids) == I32 and bounds.range(Affine.of(memory_of(memory).shape[axis])) not in NARROW:
            ends.append(builder.constant(NARROW.high + 1, I64))
        for end in ends:
            memory = _window_up_to(builder, job, memory, axis, end)
        for other in reversed(picks.values()):
            memory = memory if other is pick else builder.pick(memory, other.axis.value.data, other.ids)
        op.operands[0], op.operands[1 + axis] = memory, builder.convert(first, index)
        job.remark(op, "access", "these ids are consecutive, so they are a slice")
        return True
    return False


def _unmasked(ids: SSAValue) -> tuple[SSAValue, list[SSAValue]]:
    """The ids, and the tests that must hold for one not to be negative."""
    args = operands_if(ids, "select")
    if not args or (splat_of(args[2]) or 0) >= 0:
        return ids, []
    parts = closure(args[:1], lambda test: operands_if(test, "and"))
    return args[1], [test for test in parts if not operands_if(test, "and")]


def _limit(bounds: Bounds, test: SSAValue, ids: SSAValue) -> tuple[SSAValue, SSAValue] | None:
    """The sides of `consecutive < scalar`, if that holds for the first few ids and for no others that matter."""
    sides = operands_if(test, "lt") or operands_if(test, "gt")[::-1]
    if not sides or is_tile(sides[1]) or not (counted := _consecutive(bounds, sides[0])):
        return None
    if (dtype_of(counted), dtype_of(ids)) != (I32, I32) or bounds.range(sides[1]) not in Interval(-(2**62), 2**62):
        return None
    alignment, count = bounds.divisor(_scalar_part(bounds.modular(counted))) | 2**31, elements_of(counted)
    stays_in_order = counted is ids or not bounds.may_wrap(counted) or alignment & -alignment >= count
    return (counted, sides[1]) if stays_in_order else None


def _end(builder: Builder, first: SSAValue, counted: SSAValue, limit: SSAValue) -> SSAValue:
    """The position at which `counted` reaches its limit."""
    first, start, limit = (builder.convert(value, I64) for value in (first, first_of(builder, counted), limit))
    return builder.elementwise("add", first, builder.elementwise("sub", limit, start))


def _window_up_to(builder: Builder, job: Job, memory: SSAValue, axis: int, end: SSAValue) -> SSAValue:
    def size_of(size: int | str) -> SSAValue:
        if isinstance(size, int):
            return builder.constant(size, I64)
        return builder.convert(builder.extent(size, job.kernel.index), I64)

    highs = [end if at == axis else size_of(size) for at, size in enumerate(memory_of(memory).shape)]
    return builder.window(memory, [builder.constant(0, I64)] * len(highs), highs)


def _drop_wrap(job: Job, bounds: Bounds, op: ops.ElementwiseOp) -> bool:
    """`ids % N` and `min(ids, N - 1)` change no position inside an axis of N. What has such a position's bits is it."""
    fn = op.fn.data
    if fn not in ("rem", "min") or is_tile(op.args[1]) or not (ids := _consecutive(bounds, op.args[0])):
        return False
    size, bits = bounds.form(op.args[1]) + int(fn == "min"), dtype_of(ids).bits
    stores = stores_reached(op.result, COL) if bounds.range(size) in Interval.of(dtype_of(ids)) else None

    def masks_the_rest(store: ops.StoreOp, axis: int) -> bool:
        offset, (memory, picks) = store.offsets[axis], picks_of(store.memory)
        is_sliced = _is_tensor(memory) and axis not in picks and bits <= dtype_of(offset).bits
        is_aligned = bounds.modular(offset).wrapped(bits) == _scalar_part(bounds.modular(ids))
        return is_sliced and is_aligned and Affine.of(memory_of(memory).shape[axis]) == size

    if not stores or not all(masks_the_rest(*store) for store in stores):
        return False
    job.remark(op, "access", "this is left out: it changes only elements that are never stored")
    replace(op, op.args[0])
    return True

"""Exchanges 32 bits between lanes where a 64-bit index needs no more.

Under a 64-bit index, an `i32` element is an `i64` once it is read as a scalar, and each shuffle of it is two. LLVM
drops the high half of arithmetic that nobody reads, but cannot see through a shuffle.

A shuffle, a minimum or a maximum is exact in 32 bits if its operand fits them. A shuffle or a sum is exact if only the
low half of its result is read, since the low half of a sum, a product or a bit operation comes from low halves alone.
"""

from __future__ import annotations

from xdsl.ir import Operation, SSAValue

from phobos.analysis.bounds import Bounds
from phobos.analysis.job import Job
from phobos.dtypes import I32, I64
from phobos.ir.builder import Builder, constant_of
from phobos.ir.editing import closure, flows, replace
from phobos.ir.tile import ops
from phobos.ir.tile.intervals import Interval
from phobos.ir.tile.threads import ShuffleOp, WarpFoldOp
from phobos.ir.types import dtype_of, value_type

_LOW_FROM_LOW = ("add", "sub", "mul", "neg", "and", "or", "xor", "not", "copy", "select")


def narrow_shuffles(job: Job) -> None:
    everything = list(job.kernel.func.walk())
    exchanges = [op for op in everything if isinstance(op, ShuffleOp | WarpFoldOp) and dtype_of(op.result) == I64]
    if not exchanges:
        return
    bounds, whole = Bounds(job.kernel, job.options), _read_whole(everything)

    def is_exact(op: ShuffleOp | WarpFoldOp) -> bool:
        is_sum, fits = isinstance(op, WarpFoldOp) and op.fn.data == "add", bounds.range(op.value) in Interval.of(I32)
        return (fits and not is_sum) or (op.result not in whole and _passes_low_half(op, 0))

    for op in list(filter(is_exact, exchanges)):
        builder = Builder.before(op)
        operands = [builder.convert(op.value, I32), *op.operands[1:]]
        narrow = builder.make(type(op), operands, [value_type(I32)], **op.attributes)
        replace(op, builder.convert(narrow.results[0], I64))


def _passes_low_half(op: Operation, index: int) -> bool:
    """Whether the high half of this operand reaches only the high half of the result."""
    if isinstance(op, ops.ElementwiseOp):
        return op.fn.data in _LOW_FROM_LOW or (op.fn.data, index) == ("shl", 0)
    return isinstance(op, ShuffleOp) or (isinstance(op, WarpFoldOp) and op.fn.data == "add")


def _drops_high_half(op: Operation) -> bool:
    if not isinstance(op, ops.ElementwiseOp):
        return False
    if op.fn.data == "convert":
        return dtype_of(op.result).kind in ("int", "uint") and dtype_of(op.result).bits <= 32
    return op.fn.data == "and" and any(
        isinstance(mask, int) and 0 <= mask < 2**32 for mask in map(constant_of, op.args)
    )


def _read_whole(everything: list[Operation]) -> dict[SSAValue, None]:
    """The values whose high half may matter."""
    sources: dict[SSAValue, list[SSAValue]] = {}  # those whose high halves matter if this one's does
    passed_on = set[tuple[Operation, int]]()
    for op in everything:
        for value, feeds in flows(op):
            sources[value] = [user.operands[index] for user, index in feeds]
            passed_on.update(feeds)
    read = []
    for op in everything:
        for index, operand in enumerate(op.operands):
            if (op, index) in passed_on or _drops_high_half(op):
                continue
            if _passes_low_half(op, index):
                sources.setdefault(op.results[0], []).append(operand)
            else:
                read.append(operand)
    return closure(read, lambda value: sources.get(value, []))

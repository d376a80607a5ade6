"""Has a launch before the kernel convert or transpose a product's operand once, into scratch.

TMA can do neither, and tensor cores transpose only 16-bit operands. So otherwise every CTA that needs a value
would load it into registers, and change it again.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from xdsl.ir import BlockArgument, SSAValue
from xdsl.rewriter import Rewriter

from phobos.analysis.access import class_of
from phobos.analysis.job import Job
from phobos.contract import Formula
from phobos.dtypes import DType
from phobos.ir.builder import Builder
from phobos.ir.editing import find, operands_if
from phobos.ir.kernel import Parameter
from phobos.ir.tile import flags, ops
from phobos.ir.types import dtype_of, memory_of
from phobos.layout.registers import COL, ROW
from phobos.options import TensorClass
from phobos.transforms.cleanup import clean_up
from phobos.transforms.legalize_dots import round_to_tf32
from phobos.transforms.prepasses import is_reread, prepass, serves_many_rows


@dataclass(frozen=True)
class _Copy:
    tensor: BlockArgument
    dtype: DType
    tf32: bool
    unit_axis: int

    def __str__(self) -> str:
        return "tf32" if self.tf32 else self.dtype.name


def pack_in_prepass(job: Job) -> None:
    if not job.target.prepasses or not job.schedule.prepack_operands:
        return
    copies: dict[_Copy, SSAValue] = {}
    for dot in find(job.kernel.func, ops.DotOp):
        for position in (0, 1):
            load = (operands_if(dot.operands[position], "convert") or [dot.operands[position]])[0].owner
            if isinstance(load, ops.LoadOp) and (copy := _wanted(job, dot, position, load)):
                if copy not in copies:
                    copies[copy] = _add_copy(job, copy)
                new = Builder.before(load).insert(load.clone({load.memory: copies[copy]}))
                dot.operands[position] = Rewriter.replace_value_with_new_type(new.result, dot.operands[position].type)
                flags.ALREADY_TF32.set(new, copy.tf32)
                change = "transposes" if _transposes(job, copy) else "rounds" if _narrows(copy) else "converts"
                job.remark(load, "restage", f"a launch before the kernel {change} this tensor to {copy} once")
    clean_up(job)


def _transposes(job: Job, copy: _Copy) -> bool:
    return copy.unit_axis != class_of(job, copy.tensor).unit_axis


def _narrows(copy: _Copy) -> bool:
    return copy.tf32 or dtype_of(copy.tensor).bits > copy.dtype.bits


def _wanted(job: Job, dot: ops.DotOp, position: int, load: ops.LoadOp) -> _Copy | None:
    if not dot.wants_tensor_cores or not is_reread(job, load) or not isinstance(load.memory, BlockArgument):
        return None
    facts, dtype = class_of(job, load.memory), dtype_of(dot.operands[position])
    if not facts.mappable or facts.unit_axis is None or not job.effects.read_only(load.memory):
        return None
    depth_axis = load.axes[(COL, ROW)[position]]
    unit_axis = facts.unit_axis if dtype.is_half or depth_axis < 0 else depth_axis
    copy = _Copy(load.memory, dtype, dot.tf32 is not None, unit_axis)
    if dtype.is_half and _narrows(copy):
        return copy
    # A host that launches PTX by itself is asked for scratch only in the case above.
    is_worthwhile = serves_many_rows(dot, position) and not job.options.ahead_of_time
    is_changed = copy.tf32 or dtype != dtype_of(load.memory) or _transposes(job, copy)
    return copy if is_worthwhile and is_changed else None


def _add_copy(job: Job, copy: _Copy) -> SSAValue:
    kernel, facts = job.kernel, class_of(job, copy.tensor)
    source = kernel.parameters[copy.tensor.index]
    assert source.shape and facts.unit_axis is not None
    suffix = f"{copy}_along_{copy.unit_axis}" if _transposes(job, copy) else str(copy)
    scratch = Parameter(f"{source.name}.{suffix}", copy.dtype, source.shape)
    axes = list(dict.fromkeys([copy.unit_axis, facts.unit_axis, *reversed(range(len(source.shape)))]))
    sizes: list[Formula] = [["size", source.name, axis] for axis in range(len(axes))]

    line = 128 // copy.dtype.bytes
    strides: dict[int, Formula] = {axes[0]: 1, axes[1]: ["mul", ["cdiv", sizes[axes[0]], line], line]}
    for inner, outer in pairwise(axes[1:]):
        strides[outer] = ["mul", strides[inner], sizes[inner]]
    in_order = [strides[axis] for axis in sorted(strides)]
    job.scratch.append({"name": scratch.name, "dtype": copy.dtype.name, "shape": sizes, "strides": in_order})
    multiple = 1 if _transposes(job, copy) else facts.extent_multiple
    tensor = job.add_tensor(scratch, TensorClass(copy.unit_axis, 16, 16, multiple, True))

    tile = (line, 128 // source.dtype.bytes) if _transposes(job, copy) else (256, 8)
    lengths = dict(zip(axes, [*tile, *[1] * len(axes)], strict=False))
    count: Formula = 1
    for axis, length in lengths.items():
        count = ["mul", count, ["cdiv", sizes[axis], length]]
    with prepass(job, "rounding", f"{source.name}_to_{suffix}", (source, scratch), [count, 1, 1]) as (builder, pair):
        _copy_tile(builder, pair, lengths, kernel.index, copy.tf32)
    return tensor


def _copy_tile(builder: Builder, pair: Sequence[SSAValue], lengths: dict[int, int], index: DType, tf32: bool) -> None:
    """The CTAs lie along x alone, and walk the tensor's axes in the order of `lengths`, which is their tile."""
    (source, scratch), axes = pair, list(lengths)
    number, offsets = builder.context("block.x", index), {}
    for axis in axes:
        size, length = memory_of(source).shape[axis], builder.constant(lengths[axis], index)
        extent = builder.extent(size, index) if isinstance(size, str) else builder.constant(size, index)
        padded = builder.elementwise("add", extent, builder.constant(lengths[axis] - 1, index))
        tiles = builder.elementwise("div", padded, length)
        offsets[axis] = builder.elementwise("mul", builder.elementwise("rem", number, tiles), length)
        number = builder.elementwise("div", number, tiles)
    starts, walked = [offsets[axis] for axis in sorted(axes)], axes[1::-1]
    tile = builder.load(source, starts, [lengths[axis] for axis in sorted(axes)], walked)
    tile = builder.convert(tile, dtype_of(scratch))
    builder.store(scratch, starts, round_to_tf32(builder, tile) if tf32 else tile, walked)

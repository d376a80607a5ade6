"""The kernels that run before a kernel, each to fill one workspace. `hoist_to_prepass.py` decides which are wanted.

A `Workspace` says all that there is to one: its tensor, and the grid and the body of the kernel that fills it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import TypeVar

from xdsl.dialects import scf
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Attribute, Block, BlockArgument, Region, SSAValue

from phobos.analysis.access import class_of
from phobos.analysis.job import Job, Prepass
from phobos.contract import GRID_AXES, Formula
from phobos.dtypes import DType
from phobos.frozen import frozen
from phobos.ir.builder import Builder, constant_of
from phobos.ir.editing import backward_slice, clone_ops
from phobos.ir.kernel import Kernel, Parameter
from phobos.ir.tile import ops
from phobos.ir.tile.quantized import dequant
from phobos.ir.types import Memory, MemoryType, dtype_of, memory_of, shape_of, value_type
from phobos.options import Options, TensorClass
from phobos.quant.decoder import Decoder
from phobos.target import CACHE_LINE_BYTES
from phobos.transforms.legalize_dots import round_to_tf32

T = TypeVar("T")

GROUP = 16  # of the positions that `interleaved` reorders
DECODED_ROWS, DECODED_UNITS = 8, 32  # by one CTA
DENSE_ROWS = TensorClass(unit_axis=1, address_multiple=16, stride_multiple=16, extent_multiple=8, mappable=True)


@frozen
class Workspace:
    parameter: Parameter
    sizes: list[Formula]
    strides: list[Formula]
    facts: TensorClass

    # The prepass that fills it
    suffix: str  # of its name
    sources: Sequence[Parameter]
    grid: list[Formula]
    fill: Callable[[Builder, Sequence[SSAValue], SSAValue], None]  # builds its body, given the sources and the tensor


def add_workspace(job: Job, workspace: Workspace, step: str) -> SSAValue:
    """The workspace's tensor. On its first use it becomes the kernel's last parameter, and its prepass is added."""
    kernel, parameter = job.kernel, workspace.parameter
    names = [other.name for other in kernel.parameters]
    if parameter.name in names:
        return kernel.body.args[names.index(parameter.name)]

    tensor = add_tensor(job, parameter, workspace.sizes, workspace.strides, workspace.facts)
    job.prepasses.append(Prepass(_prepass(kernel, workspace), Options(job.options.tensors), workspace.grid, step))
    return tensor


def add_tensor(
    job: Job, parameter: Parameter, sizes: list[Formula], strides: list[Formula], facts: TensorClass
) -> SSAValue:
    """Gives the kernel one more parameter, which the host allocates."""
    kernel = job.kernel
    tensor = kernel.body.insert_arg(_type_of(parameter), len(kernel.parameters))
    kernel.func.update_function_type()
    kernel.parameters += (parameter,)
    job.options = replace(job.options, tensors={**job.options.tensors, parameter.name: facts})
    job.workspaces.append({"name": parameter.name, "dtype": parameter.dtype.name, "shape": sizes, "strides": strides})
    return tensor


def _prepass(kernel: Kernel, workspace: Workspace) -> Kernel:
    name = f"{kernel.name}__{workspace.suffix.replace('.', '_')}"
    parameters = (*workspace.sources, workspace.parameter)
    types = [_type_of(parameter) for parameter in parameters]
    body = Block(arg_types=types)
    builder = Builder(body).at(kernel.span)
    workspace.fill(builder, body.args[:-1], body.args[-1])
    builder.insert(ReturnOp())
    func = FuncOp(name, (types, []), Region(body))
    return Kernel(
        name, kernel.span, func, parameters, kernel.index_bits, aligned=kernel.aligned, precise=kernel.precise
    )


def _type_of(parameter: Parameter) -> Attribute:
    if parameter.shape is None:
        return value_type(parameter.dtype)
    return MemoryType(Memory(parameter.shape, parameter.dtype, "global"))


def times(builder: Builder, value: SSAValue, factor: int) -> SSAValue:
    return builder.elementwise("mul", value, builder.constant(factor, dtype_of(value)))


def interleaved(builder: Builder, tile: SSAValue) -> SSAValue:
    """The matrix with each 16 columns reordered, so that an accumulator lies as an 8-bit left operand must.

        lane % 4                    0            1            2            3
        in an accumulator     0 1 8 9    2 3 10 11    4 5 12 13    6 7 14 15
        in an operand         0 1 2 3    4 5  6  7    8 9 10 11  12 13 14 15

    The result has the upper row's columns in the lower row's places. So for an accumulator it only renames registers.
    A dot whose operands are both reordered along k sums the same products.
    """
    rows, cols = shape_of(tile)
    digits = builder.reshape(tile, (rows, cols // GROUP, 2, 4, 2))
    return builder.reshape(builder.permute(digits, (-5, -4, -2, -3, -1)), (rows, cols))


def packed(job: Job, tensor: BlockArgument, dtype: DType, tf32: bool, unit_axis: int, interleaves: bool) -> Workspace:
    """A copy of the tensor in another type, or with another contiguous axis. Its lines start on 128 bytes.

    A copy that `interleaves` that axis has whole groups along it, filled up with zeros.
    """
    source, facts, index = job.kernel.parameters[tensor.index], class_of(job, tensor), job.kernel.index
    assert source.shape and facts.unit_axis is not None
    transposes = unit_axis != facts.unit_axis
    suffix = "tf32" if tf32 else dtype.name
    if transposes:
        suffix += f"_along_{unit_axis}"

    # From the copy's fastest axis to its slowest. The CTAs lie along x alone, and walk the axes in this order too.
    axes = list(dict.fromkeys([unit_axis, facts.unit_axis, *reversed(range(len(source.shape)))]))
    sizes: list[Formula] = [["size", source.name, axis] for axis in range(len(axes))]
    line, shape = CACHE_LINE_BYTES // dtype.bytes, list(source.shape)
    extent_multiple = 1 if transposes else facts.extent_multiple
    if interleaves:
        suffix, extent_multiple = f"{suffix}_interleaved", GROUP
        sizes[unit_axis] = ["mul", ["cdiv", sizes[unit_axis], GROUP], GROUP]
        shape[unit_axis] = f"{source.name}.{suffix}.depth"
    strides: dict[int, Formula] = {axes[0]: 1, axes[1]: ["mul", ["cdiv", sizes[axes[0]], line], line]}
    for inner, outer in pairwise(axes[1:]):
        strides[outer] = ["mul", strides[inner], sizes[inner]]

    lengths = dict.fromkeys(axes, 1)  # of a CTA's tile
    lengths[axes[0]], lengths[axes[1]] = (line, CACHE_LINE_BYTES // source.dtype.bytes) if transposes else (256, 8)
    ctas: Formula = 1
    for axis, length in lengths.items():
        ctas = ["mul", ctas, ["cdiv", sizes[axis], length]]

    def fill(builder: Builder, sources: Sequence[SSAValue], copy: SSAValue) -> None:
        starts, walked = _tile_start(builder, sources[0], lengths, index), axes[1::-1]
        tile = builder.load(sources[0], starts, [lengths[axis] for axis in sorted(axes)], walked)
        tile = builder.convert(interleaved(builder, tile) if interleaves else tile, dtype)
        builder.store(copy, starts, round_to_tf32(builder, tile) if tf32 else tile, walked)

    return Workspace(
        Parameter(f"{source.name}.{suffix}", dtype, tuple(shape)),
        sizes,
        [strides[axis] for axis in sorted(strides)],
        replace(DENSE_ROWS, unit_axis=unit_axis, extent_multiple=extent_multiple),
        suffix=f"{source.name}_to_{suffix}",
        sources=[source],
        grid=[ctas, 1, 1],
        fill=fill,
    )


def _tile_start(builder: Builder, tensor: SSAValue, lengths: dict[int, int], index: DType) -> list[SSAValue]:
    """Where this CTA's tile starts on each axis, if the CTAs walk the axes in the order of `lengths`."""
    number, starts = builder.context("block.x", index), {}
    for axis in lengths:
        size, length = memory_of(tensor).shape[axis], builder.constant(lengths[axis], index)
        extent = builder.extent(size, index) if isinstance(size, str) else builder.constant(size, index)
        padded = builder.elementwise("add", extent, builder.constant(lengths[axis] - 1, index))
        tiles = builder.elementwise("div", padded, length)
        starts[axis] = builder.elementwise("mul", builder.elementwise("rem", number, tiles), length)
        number = builder.elementwise("div", number, tiles)
    return [starts[axis] for axis in sorted(starts)]


def decoded(job: Job, tensor: BlockArgument, decoder: Decoder, dtype: DType) -> Workspace:
    """The weights of a tensor whose rows are quantized blocks."""
    source, format, index = job.kernel.parameters[tensor.index], decoder.format, job.kernel.index
    name = f"{source.name}.{format.name}.{dtype}"
    # Never empty, so that a tensor map can describe it.
    rows: Formula = ["max", ["size", source.name, 0], 1]
    cols: Formula = ["mul", ["max", ["cdiv", ["size", source.name, 1], format.block_bytes], 1], format.block_weights]

    def fill(builder: Builder, sources: Sequence[SSAValue], copy: SSAValue) -> None:
        def start(axis: str, step: int) -> SSAValue:
            return times(builder, builder.context(f"block.{axis}", index), step)

        blocks = DECODED_UNITS // decoder.units
        row, width = start("x", DECODED_ROWS), blocks * format.block_bytes
        quants = builder.load(sources[0], [row, start("y", width)], [DECODED_ROWS, width])
        weights = dequant(builder, format.name, quants)
        builder.store(copy, [row, start("y", blocks * format.block_weights)], builder.convert(weights, dtype))

    return Workspace(
        Parameter(name, dtype, (f"{name}.rows", f"{name}.cols")),
        [rows, cols],
        [cols, 1],
        DENSE_ROWS,
        suffix=name,
        sources=[source],
        grid=[["cdiv", rows, DECODED_ROWS], ["cdiv", cols, DECODED_UNITS * decoder.unit_weights], 1],
        fill=fill,
    )


@frozen
class Mosaic:
    """The tiles that a loop computes as a dot's operand, side by side: one for each iteration and block."""

    operand: SSAValue
    loop: scf.ForOp
    iterations: Formula
    block_field: str  # the one part of `ctx.block` that the operand depends on
    axes: tuple[int, int]  # the operand's or both swapped, so that the rows are those that its loads bring
    depth_axis: int  # of the operand: 1 for a left one, and 0 for a right one

    @property
    def depth_and_width(self) -> tuple[int, int]:
        return shape_of(self.operand)[self.depth_axis], shape_of(self.operand)[1 - self.depth_axis]

    def arranged(self, along_depth: T, along_width: T) -> list[T]:
        """In the order of the workspace's axes."""
        return [along_depth if axis == self.depth_axis else along_width for axis in self.axes]

    def start(self, builder: Builder, iteration: SSAValue, block: SSAValue) -> list[SSAValue]:
        depth, width = self.depth_and_width
        return self.arranged(times(builder, iteration, depth), times(builder, block, width))


def computed(job: Job, name: str, mosaic: Mosaic) -> Workspace:
    """Each CTA of its prepass computes one tile, by a clone of the operand's backward slice."""
    kernel, index, operand = job.kernel, job.kernel.index, mosaic.operand
    depth, width = mosaic.depth_and_width
    blocks: Formula = ["grid", GRID_AXES.index(mosaic.block_field[-1])]
    extents = f"{name}.depth", f"{name}.width"
    in_order: list[Formula] = [["mul", mosaic.iterations, depth], ["mul", blocks, width]]
    sizes = mosaic.arranged(*in_order)

    def fill(builder: Builder, sources: Sequence[SSAValue], tensor: SSAValue) -> None:
        iterations = builder.elementwise("div", builder.extent(extents[0], index), builder.constant(depth, index))
        block = builder.elementwise("div", builder.context("block.x", index), iterations)
        iteration = builder.elementwise("rem", builder.context("block.x", index), iterations)
        steps = backward_slice(kernel.func, [operand])
        mapping: dict[SSAValue, SSAValue] = dict(zip(kernel.body.args, [*sources, tensor], strict=True))
        mapping |= {op.result: block for op in steps if isinstance(op, ops.ContextOp)}
        mapping[mosaic.loop.body.block.args[0]] = times(builder, iteration, int(constant_of(mosaic.loop.step) or 0))
        clone_ops(builder, [op for op in steps if not isinstance(op, ops.ContextOp)], mapping)
        builder.store(tensor, mosaic.start(builder, iteration, block), mapping[operand], mosaic.axes)

    return Workspace(
        Parameter(name, dtype_of(operand), tuple(mosaic.arranged(*extents))),
        sizes,
        [sizes[1], 1],
        DENSE_ROWS,
        suffix=name,
        sources=kernel.parameters,
        grid=[["mul", mosaic.iterations, blocks], 1, 1],
        fill=fill,
    )

"""`dequant`, and the matmuls of quantized activations and weights."""

from __future__ import annotations

from functools import partial, reduce

from xdsl.ir import SSAValue

from phobos.check import packing, places, views
from phobos.check.arithmetic import calculate, convert
from phobos.check.calls import Builtin, Call, by_name
from phobos.check.requirements import filled, require
from phobos.check.values import Computed, Size, Tile, Value, Variable, View, describe, has_axes, shape_text
from phobos.dtypes import F16, F32, I8, U8, DType
from phobos.frozen import frozen
from phobos.ir.tile import ops, quantized
from phobos.ir.types import memory_of
from phobos.ir.walking import root_of
from phobos.quant.decoder import RUN
from phobos.quant.formats import FILE_FORMATS, GGUF_TYPES, HALF_FORMATS, PLAIN_TYPES
from phobos.quant.products import GROUP, PRODUCTS, Product
from phobos.syntax import tree


def _dequant(call: Call) -> Value:
    cx, name, operand = call.cx, call.entities[0], call.tile(1)
    if not isinstance(name, str):
        raise cx.error(f"{call} takes a GGUF type first, such as `Q4_K`, but {call.text(0)} is {describe(name)}")
    if name not in GGUF_TYPES:
        help = tree.suggestion(name.upper(), GGUF_TYPES) or f"the types are {', '.join(GGUF_TYPES)}"
        raise cx.error(f"{call} does not know the type `{name}`", help)
    if operand.value.dtype not in (U8, I8):
        raise cx.error(f"{call} takes `u8` or `i8` bytes, but {operand.described}")
    dtype = call.dtype(2) if len(call) > 2 else F32
    if dtype not in (F16, F32):
        raise cx.error(f"{call} computes in `f32` or `f16`, and not in `{dtype}`", f"write `{dtype}(dequant(..))`")
    if name in PLAIN_TYPES:
        return convert(cx, packing.resized(call, operand, PLAIN_TYPES[name]), dtype)
    (tile, rows, width), format = call.matrix(operand, operand.value.dtype), FILE_FORMATS[name]
    if width % format.block_bytes:
        message = f"a block of `{name}` has {format.block_bytes} bytes, but {operand} has {width} columns"
        raise cx.error(message, f"take a multiple of {format.block_bytes}, for {format.block_weights} weights each")
    shape = rows, width // format.block_bytes * format.block_weights
    views.check_tile_size(cx, shape)
    weights = quantized.dequant(cx.builder, HALF_FORMATS[name].name if dtype == F16 else name, tile.ssa)
    return convert(cx, Computed(F32, F32, shape, weights), dtype)


@frozen
class _Operand:
    view: View
    text: str
    transposed: bool = False

    @property
    def count(self) -> Size:
        return self.view.shape[-1 if self.transposed else -2]

    @property
    def length(self) -> Size:
        return self.view.shape[-2 if self.transposed else -1]


def _typed(call: Call, position: int, role: str, dtype: DType) -> Tile | Variable:
    entity = call.entities[position]
    if not has_axes(entity) or entity.dtype != dtype:
        raise call.cx.error(f"{call} takes `{dtype}` {role}, but {call.text(position)} is {describe(entity)}")
    if any(size != 1 for size in entity.shape[:-2]):
        raise call.cx.error(f"{call} takes {role} with 2 axes, but {call.text(position)} is {shape_text(entity.shape)}")
    return entity


def _operand(call: Call, position: int, role: str, dtype: DType, transposed: bool = False) -> _Operand:
    """A plain slice is read where it lies. Anything else is first put in a buffer."""
    cx, text = call.cx, call.text(position)
    view = places.in_memory(cx, _typed(call, position, role, dtype), text)
    if view.window or not views.is_dense(view) or len(view.shape) < 2 or isinstance(view.memory.owner, ops.FlatOp):
        tile, rows, cols = call.matrix(call[position], dtype)
        view = views.allocate(cx, dtype, (rows, cols), text[1:-1], tile.ssa)
    return _Operand(view, text, transposed)


def _count(call: Call, operand: _Operand) -> int:
    if not isinstance(operand.count, int):
        call.cx.ask_for_extents(operand.count)
        raise call.cx.error(f"the number of rows of {operand.text} is known only at run time", "write `start :+ 64`")
    return operand.count


def _rounded_down(call: Call, size: Value | Size, multiple: int) -> Value:
    return calculate(call.cx, "mul", calculate(call.cx, "div", size, multiple), multiple)


def _check_multiple(call: Call, size: Value | Size, multiple: int, message: str) -> None:
    form = call.cx.form(size)
    if any(scale % multiple for _, scale in form.terms):
        require(call.cx, size, _rounded_down(call, size, multiple), message, ("another number", ""))
    elif form.constant % multiple:
        raise call.cx.error(filled(message, f"{form.constant % multiple} past one" if form.terms else form.constant))


def _check_grouped(call: Call, operand: _Operand, block: int) -> None:
    cx, view = call.cx, operand.view
    whole, start = views.whole(cx, view.memory, view.name), f"{call} takes rows that are interleaved in {GROUP}s"
    message = f"{start}: {operand.text} must start at column {GROUP * block} * b for block b, not at {{given}}"
    _check_multiple(call, view.offsets[-1], GROUP * block, message)
    if cx.form(view.shape[-1]) != cx.form(whole.shape[-1]):
        message = f"{start}: the rows of `{view.name}` must be whole blocks of {block}, but have {{given}} columns"
        _check_multiple(call, whole.shape[-1], block, message)
    message = f"{start}: {operand.text} must start at a row that is a multiple of {GROUP}, not {{given}}"
    _check_multiple(call, view.offsets[-2], GROUP, message)
    message = f"{start}: `{view.name}` must be padded to a multiple of {GROUP} rows, but has {{given}}"
    _check_multiple(call, whole.shape[-2], GROUP, message)


def _warn_if_not_interleaved(call: Call, a: _Operand, w: _Operand, product: Product) -> None:
    """A start that is computed as for plain rows passes the other checks, if it is a multiple of eight blocks."""
    cx, weights, block = call.cx, product.format.block_weights, product.decoder.block_bytes
    k, column = a.view.offsets[-1], cx.form(w.view.offsets[-1])
    is_plain = column * weights == cx.form(k) * block or column == cx.form(calculate(cx, "div", k, weights)) * block
    if is_plain and column != cx.form(0):
        message = f"{w.text} starts at another block than {a.text}, because its rows are interleaved in {GROUP}s"
        help = f"block b of the weights starts at column {GROUP * block} * b, and its scale at column {GROUP} * b"
        cx.warn(cx.site, "quantized", message, help)


def _warn_if_copied_in_part(call: Call, operand: _Operand) -> None:
    """A copy takes the bytes that its slice names, and those of a part of K lie elsewhere."""
    memory = operand.view.memory
    stores = [use.operation for use in memory.uses if isinstance(use.operation, ops.StoreOp)]
    for store in stores if isinstance(memory.owner, ops.AllocOp) else ():
        load = store.value.owner
        if isinstance(load, ops.LoadOp) and load.lengths[-1] != memory_of(root_of(load.memory)).shape[-1]:
            message = f"{operand.text} is a copy of rows that are interleaved in {GROUP}s, so it must hold whole rows"
            help = f"for a part of K, give {call} a plain slice of the tensor, or name one with `let`"
            call.cx.warn(call.cx.site, "quantized", message, help)


def _check_tables(call: Call, product: Product) -> None:
    for position, role in enumerate(product.table_names, 4):
        table = product.table(role)
        *leading, size = _typed(call, position, f"entries in its `{role}` table", I8).shape
        start = f"the `{role}` table of {call} is [1, {table.size}], but {call.text(position)} has {{given}}"
        require(call.cx, size, table.size, f"{start} columns", ("other", ""))
        require(call.cx, leading[-1] if leading else 1, 1, f"{start} rows", ("more", ""))


def _lines(call: Call, operand: _Operand, count: int, block: int, grouped: bool) -> SSAValue:
    cx, view = call.cx, operand.view
    rank = len(memory_of(view.memory).shape)
    axes = (rank - 1, rank - 2) if operand.transposed else (rank - 2, rank - 1)
    offsets, length = views.offsets_of(cx, view), cx.ssa(operand.length)
    if grouped:  # the program's column counts the blocks of all eight rows, and the op's those of one
        first_block = calculate(cx, "div", view.offsets[-1], GROUP * block)
        offsets[-1] = cx.ssa(calculate(cx, "mul", first_block, block))
    return quantized.lines(cx.builder, view.memory, offsets, axes, count, length, block, grouped)


def _product(product: Product, call: Call) -> Value:
    cx, decoder, weights = call.cx, product.decoder, product.format.block_weights
    if product.on_tensor_cores:
        cx.needs_wide_index()
    a, a_scales = _operand(call, 0, "activations", I8), _operand(call, 1, "scales for its activations", F32)
    w = _operand(call, 2, "weights", I8)
    scales = _operand(call, 3, "scales for its weights", F16 if product.grouped else F32, product.scales_transposed)
    shape = _count(call, a), _count(call, w)
    views.check_tile_size(cx, shape)

    _check_multiple(
        call, a.length, weights, f"K is a multiple of {weights} in {call}, but {a.text} has {{given}} columns"
    )
    blocks = calculate(cx, "div", a.length, weights)
    # Each with its count of lines, and its elements for one block.
    operands = [(a, shape[0], weights), (a_scales, shape[0], weights // RUN)]
    operands += [(w, shape[1], decoder.block_bytes), (scales, shape[1], 1)]
    for operand, count, block in operands[1:]:
        across, along = ("columns", "rows") if operand.transposed else ("rows", "columns")
        start, rate = f"{call} needs {{wanted}}", f"{block} for each {weights} columns of {a.text}"
        message = f"{start} {along} in {operand.text}, {rate}, but it has {{given}}"
        require(cx, operand.length, calculate(cx, "mul", blocks, block), message, ("another number", "as many"))
        require(cx, operand.count, count, f"{start} {across} in {operand.text}, but it has {{given}}", ("others", ""))
    if product.grouped:
        _check_grouped(call, w, decoder.block_bytes)
        _check_grouped(call, scales, 1)
        _warn_if_not_interleaved(call, a, w, product)
        _warn_if_copied_in_part(call, w)
        _warn_if_copied_in_part(call, scales)
    _check_tables(call, product)

    read = operands if product.format.scale_at is not None else operands[:3]
    # PTX that is launched without the contract's tests must still stay inside every operand.
    counts = [calculate(cx, "div", operand.length, block) for operand, _, block in read]
    fewest = cx.ssa(reduce(partial(calculate, cx, "min"), counts))
    lines = [_lines(call, *operand, product.grouped and position > 1) for position, operand in enumerate(read)]
    return Computed(F32, F32, shape, quantized.scaled_dot(cx.builder, product.format.name, fewest, lines))


def _builtin(product: Product) -> Builtin:
    parameters = ", ".join(f"{name}: Tile" for name in ("a", "a_scales", "w", "w_scales", *product.table_names))
    return Builtin(
        f"{product.name}({parameters}) -> Tile",
        f"The `f32` matmul of `i8` activations with the transpose of `{product.format.name}` weights.",
        partial(_product, product),
        widens_index=product.on_tensor_cores,
    )


BUILTINS = by_name(
    Builtin(
        "dequant(type: str, blocks: Tile, dtype: DType = ...) -> Tile",
        'The `f32` weights of rows of whole blocks of a GGUF type, such as "Q4_K", as a file stores them. '
        "With `f16`, the scales and the weights are rounded to that, which is faster.",
        _dequant,
    ),
    *map(_builtin, PRODUCTS.values()),
)

"""Runs, which are short slices that belong to one thread, and the operations on the bytes of words."""

from __future__ import annotations

import functools

from xdsl.ir import SSAValue

from phobos.check import places, tiles, views
from phobos.check.arithmetic import (
    apply,
    as_index,
    assignable,
    check_number,
    check_shapes,
    computed_in,
    convert,
    settle,
)
from phobos.check.calls import Call
from phobos.check.context import Context
from phobos.check.values import Constant, Entity, Iota, Mapped, Tile, Value, Variable, View, describe, shape_text
from phobos.check.widths import as_word
from phobos.dtypes import I8, I32, U32
from phobos.frozen import frozen
from phobos.ir.builder import flag, integer
from phobos.ir.tile import threads
from phobos.ir.types import value_type
from phobos.limits import MAX_RUN
from phobos.syntax import habits

EACH_BYTE = 0x01010101


@frozen
class Run:
    view: View
    axis: int
    length: int

    def read(self, cx: Context) -> list[SSAValue]:
        """The run's elements. They are loaded once for all its `word`s and `elem`s, unless memory may have changed."""
        place = views.identity(cx, self.view)
        if place not in cx.runs or not views.is_current(cx, cx.runs[place][0]):
            offsets = views.offsets_of(cx, self.view)
            cx.runs[place] = views.read_run(cx, self.view.memory, offsets, self.axis, self.length)
        return cx.runs[place]


def _run_of(call: Call, entity: Entity, text: str) -> Run:
    cx = call.cx
    if not isinstance(entity, View | Variable) or not entity.shape:
        raise cx.error(f"{call} takes a run, such as `W[j, k :+ 16]`, but {text} is {describe(entity)}")
    view = places.in_memory(cx, entity, text)
    views.check_not_picked(cx, view)
    shape = views.constant_shape(cx, view)
    spans = [axis for axis, size in enumerate(shape) if size != 1] or [len(shape) - 1]
    if len(spans) > 1:
        help = "`sum<axis -1>(t)` or `rowsum(t)` adds up the rows of a tile" if call.node.callee.name == "sum" else None
        raise cx.error(f"a run has one span and points elsewhere, but {text} is {shape_text(shape)}", help)
    if not 1 <= shape[spans[0]] <= MAX_RUN:
        raise cx.error(f"a run has 1 to {MAX_RUN} elements, but {text} has {shape[spans[0]]}")
    return Run(view, spans[0], shape[spans[0]])


def _word_op(cx: Context, fn: str, *args: SSAValue) -> Value:
    if fn == "pack":
        return cx.scalar(cx.builder.make(threads.WordOp, args, [value_type(I32)]).result)
    return cx.scalar(cx.builder.elementwise(fn, *args))


def _unsigned(cx: Context, word: Value) -> Value:
    return as_word(word) if cx.index == I32 else as_index(cx, convert(cx, word, U32))


def _word_argument(call: Call, position: int) -> SSAValue:
    return call.cx.ssa(convert(call.cx, call.integer(position, "a word"), I32))


def element(call: Call) -> Value:
    run, position = _run_of(call, call.entities[0], call.text(0)), call.constant(1, "the position in `elem`")
    if not 0 <= position < run.length:
        raise call.cx.error(f"{call.text(0)} has {run.length} elements, so there is no element {position}")
    return as_index(call.cx, call.cx.scalar(run.read(call.cx)[position]))


def word(call: Call) -> Value:
    cx, run = call.cx, _run_of(call, call.entities[0], call.text(0))
    if run.view.dtype.bits != 8:
        raise cx.error(f"`word` takes a run of 8-bit elements, but {call.text(0)} holds `{run.view.dtype}`")
    position = call.constant(1, "the position in `word`") if len(call) > 1 else 0
    if not 0 <= position < run.length // 4:
        raise cx.error(f"{call.text(0)} has {run.length} bytes, so there is no word {position}")
    return _unsigned(cx, _word_op(cx, "pack", *run.read(cx)[4 * position :][:4]))


def write_run(cx: Context, view: View, axis: int, values: list[SSAValue], words: bool) -> None:
    operands = view.memory, views.offsets_of(cx, view), values
    cx.builder.insert(
        threads.SetRunOp.build(operands=operands, attributes={"axis": integer(axis), **flag("words", words)})
    )


def store(call: Call) -> None:
    cx, run, count = call.cx, _run_of(call, call.entities[0], call.text(0)), len(call) - 1
    views.check_writable(cx, run.view)
    has_words = run.view.dtype.bits == 8 and run.length % 4 == 0
    if count == run.length:
        values = [cx.ssa(assignable(cx, call.scalar(1 + i), run.view.dtype)) for i in range(count)]
    elif has_words and count * 4 == run.length:
        values = [_word_argument(call, 1 + i) for i in range(count)]
    else:
        wanted = f"{run.length} values" + (f" or {run.length // 4} words" if has_words else "")
        raise cx.error(f"{call.text(0)} has {run.length} elements, so `store` takes {wanted}, not {count}")
    write_run(cx, run.view, run.axis, values, words=count != run.length)


def _on_words(fn: str, call: Call) -> Value:
    """An `i32`, from the low 32 bits of each argument."""
    operands = [call[position] for position in range(len(call))]
    check_shapes(call.cx, operands)
    for operand in operands:
        if operand.value.dtype.kind not in ("int", "uint"):
            raise call.cx.error(f"{call} takes integers, but {operand.described}", "`bitcast(x, i32)` gives its bits")
    return apply(call.cx, fn, [convert(call.cx, settle(call.cx, operand.value), I32) for operand in operands], I32)


def dp4a(call: Call) -> Value:
    total = _on_words("dp4a", call)
    return total if isinstance(total, Tile) else as_index(call.cx, total)


def byteperm(call: Call) -> Value:
    picked = _on_words("byteperm", call)
    return picked if isinstance(picked, Tile) else _unsigned(call.cx, picked)


def total(call: Call) -> Value:
    """`sum(e)`. The runs in `e` were widened as it was evaluated."""
    cx, operand = call.cx, call[0]
    check_number(cx, operand, "`sum`")
    parts = list(tiles.parts_of(operand.value))
    leaves = [part for part in parts if isinstance(part, Tile) and not isinstance(part, Mapped | Iota)]
    if not all(isinstance(part, View) for part in leaves):
        raise cx.error(f"`sum` adds up a thread's runs, but {operand} is a tile of the CTA", habits.fold_help("sum"))
    runs: dict[Tile, Run] = {part: _run_of(call, part, f"`{part.name}`") for part in leaves if isinstance(part, View)}
    if not runs:
        raise cx.error(f"`sum` adds up runs, but {operand.described}", "`sum<over ctx.lane>(x)` adds up across lanes")
    length, *others = {run.length for run in runs.values()}
    if others:
        raise cx.error(f"the runs in `sum` must have one length, and these have {sorted([length, *others])}")
    return as_index(cx, _Sum(cx, {part: run.read(cx) for part, run in runs.items()}, length).of(operand.value))


@frozen
class _Bytes:
    """Words whose bytes are the elements of an expression, as signed or as unsigned numbers, or either."""

    words: list[Value]
    signed: bool
    unsigned: bool


class _Sum:
    def __init__(self, cx: Context, elements: dict[Tile, list[SSAValue]], length: int) -> None:
        self.cx, self.elements, self.length = cx, elements, length

    def of(self, root: Value) -> Value:
        cx = self.cx
        if root.held == I32 and self.length % 4 == 0 and (pairs := self.products(root)):
            result: Value = Constant(I32, I32, 0)
            for x, y in pairs:
                result = _word_op(cx, "dp4a", cx.ssa(x), cx.ssa(y), cx.ssa(result))
            return result
        dtype, parts = I32 if root.held.is_short else computed_in(root.held), list(tiles.parts_of(root))
        terms = [convert(cx, self.at(parts, position), dtype) for position in range(self.length)]
        return functools.reduce(lambda a, b: apply(cx, "add", [a, b], dtype), terms)

    def at(self, parts: list[Value], position: int) -> Value:
        """The last of `parts`, at one position of the runs."""
        found: dict[Value, Value] = {}
        for part in parts:
            if isinstance(part, Mapped):
                found[part] = apply(self.cx, part.fn, [found[arg] for arg in part.args], part.dtype, part.held)
            elif isinstance(part, Iota):
                found[part] = Constant(I32, I32, position)
            else:
                found[part] = self.cx.scalar(self.elements[part][position]) if isinstance(part, Tile) else part
        return found[parts[-1]]

    def products(self, value: Value) -> list[tuple[Value, Value]]:
        """Pairs of words whose `dp4a`s add up to the sum of `value`, or none."""
        pairs, pending = list[tuple[Value, Value]](), [value]
        room = 2 * len(list(tiles.parts_of(value)))  # nested sums that reuse each other have far more terms than parts
        while pending:
            term = pending.pop()
            if isinstance(term, Mapped) and term.fn == "add":
                pending += term.args[::-1]
            elif room and (found := self.term_products(term)):
                pairs += found
                room -= 1
            else:
                return []
        return pairs

    def term_products(self, value: Value) -> list[tuple[Value, Value]]:
        if isinstance(value, Mapped) and value.fn == "mul":
            a, b = map(self.bytes, value.args)
        else:
            a, b = self.bytes(value), _Bytes([Constant(I32, I32, EACH_BYTE)] * (self.length // 4), True, True)
        return list(zip(a.words, b.words, strict=True)) if a and b and a.signed and b.signed else []

    def bytes(self, value: Value) -> _Bytes | None:
        cx = self.cx
        if not isinstance(value, Mapped) or value.held != I32:
            return None
        if value.fn == "convert" and isinstance(run := value.args[0], View) and run.dtype.bits == 8:
            words = [_word_op(cx, "pack", *self.elements[run][i : i + 4]) for i in range(0, self.length, 4)]
            return _Bytes(words, run.dtype == I8, run.dtype != I8)
        if value.fn not in ("and", "shr"):
            return None
        tile, scalar = value.args[::-1] if value.fn == "and" and isinstance(value.args[1], Tile) else value.args
        inner = None if isinstance(scalar, Tile) else self.bytes(tile)
        if inner is None:
            return None
        return self.shifted(inner, scalar) if value.fn == "shr" else self.masked(inner, scalar)

    def compute(self, fn: str, a: Value | int, b: Value | int) -> Value:
        return apply(self.cx, fn, [Constant(I32, I32, x) if isinstance(x, int) else x for x in (a, b)], I32)

    def masked(self, inner: _Bytes, mask: Value) -> _Bytes | None:
        number = mask.number if isinstance(mask, Constant) else None
        is_small = number is not None and 0 <= number < 128
        signed = is_small or (inner.signed and (inner.unsigned or (number is not None and -128 <= number < 0)))
        unsigned = inner.unsigned or (number is not None and 0 <= number < 256)
        each = self.compute("mul", self.compute("and", mask, 0xFF), EACH_BYTE)
        if not (signed or unsigned):
            return None
        return _Bytes([self.compute("and", word, each) for word in inner.words], signed, unsigned)

    def shifted(self, inner: _Bytes, distance: Value) -> _Bytes:
        distance = self.compute("min", distance, 8 if inner.unsigned else 7)
        kept = self.compute("shr", 0xFF, distance)
        each = self.compute("mul", kept, EACH_BYTE)
        words = [self.compute("and", self.compute("shr", word, distance), each) for word in inner.words]
        if inner.unsigned:
            return _Bytes(words, inner.signed or (isinstance(distance, Constant) and distance.number > 0), True)
        signs = [self.compute("and", self.compute("shr", word, 7), EACH_BYTE) for word in inner.words]
        fills = [self.compute("mul", sign, self.compute("xor", kept, 0xFF)) for sign in signs]
        return _Bytes([self.compute("or", *pair) for pair in zip(words, fills, strict=True)], True, False)

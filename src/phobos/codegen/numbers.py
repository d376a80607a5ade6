"""The elementwise functions and the conversions, on one element at a time."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from phobos.codegen import fp8
from phobos.codegen.assembly import compute
from phobos.codegen.elementary import ACCURATE, accurately
from phobos.codegen.elementary.angles import less_whole_turns
from phobos.codegen.elementary.reals import Real
from phobos.codegen.llvm import BITS, Value
from phobos.codegen.widening import byte_to_f32, bytes_to_f16
from phobos.codegen.words import Part, type_of, unpack
from phobos.dtypes import BF16, F8E8M0, F16, F32, DType
from phobos.target import Target

LOG2_E = math.log2(math.e)
_SUFFIXES = {"float": "f32", "double": "f64"}


def _f32(like: Value, number: float) -> Value:
    return like.f.constant("float", float(np.float32(number)))


def _intrinsic(name: str) -> Callable[..., Value]:
    return lambda a, *rest: a.f.intrinsic(f"{name}.{_SUFFIXES.get(a.type, a.type)}", a.type, a, *rest)


def _approximate(name: str) -> Callable[[Value], Value]:
    return lambda a: compute(a.f, f"{name}.f32", "float", a)


def _binary(name: str) -> Callable[[Value, Value], Value]:
    return lambda a, b: a.binary(name, b)


def _comparison(name: str) -> Callable[[Value, Value], Value]:
    return lambda a, b: a.f.pure("i1", f"{name} {a.typed}, {b}")


_multiply, _less, _at_least = _binary("fmul"), _comparison("fcmp olt"), _comparison("fcmp oge")
_exp2, _log2 = _approximate("ex2.approx.ftz"), _approximate("lg2.approx")


def _circular(name: str) -> Callable[[Value], Value]:
    return lambda a: _approximate(f"{name}.approx")(less_whole_turns(Real(a)).value)


def _power(a: Value, b: Value) -> Value:
    """2^(b log2 a). That exponent is 0 times inf for `pow(0, 0)`, `pow(inf, 0)` and `pow(1, inf)`, which are all 1."""
    result = _exp2(_multiply(_log2(a), b))
    is_plain_base = a.number is not None and 0 < a.number < math.inf and a.number != 1
    is_plain_exponent = b.number is not None and 0 < abs(b.number) < math.inf
    if is_plain_base or is_plain_exponent:
        return result
    equals, zero, one = _comparison("fcmp oeq"), _f32(a, 0), _f32(a, 1)
    return a.f.select(equals(a, one) | (equals(b, zero) & ~_less(a, zero)), one, result)


def _float_remainder(a: Value, b: Value) -> Value:
    """Exact, by long division. LLVM's `frem` loses all its digits when the quotient is large."""
    f, size, unit = a.f, _intrinsic("fabs")(a), _intrinsic("fabs")(b)
    is_defined = _less(size, f.constant(a.type, math.inf)) & _less(f.constant(a.type, 0), unit)
    two, half = f.constant(a.type, 2), f.constant(a.type, 0.5)
    (largest,) = f.loop(
        [unit],
        lambda now: (is_defined & _at_least(size, now[0].binary("fmul", two)), now),
        lambda now: [now[0].binary("fmul", two)],
    )

    def take(now: list[Value]) -> list[Value]:
        left, step = now
        return [f.select(_at_least(left, step), left.binary("fsub", step), left), step.binary("fmul", half)]

    left, _ = f.loop([size, largest], lambda now: (is_defined & _at_least(now[0], unit), now), take)
    return f.select(is_defined, _intrinsic("copysign")(left, a), f.constant(a.type, math.nan))


def _divide(name: str) -> Callable[[Value, Value], Value]:
    """LLVM may delete code that divides by zero or overflows, and the language only leaves the value open.

    A divisor of 0 counts as 1, and `ir.tile.intervals` relies on that.
    """

    def divide(a: Value, b: Value) -> Value:
        if b.number not in (None, 0, -1):
            return a.binary(name, b)
        is_special = b.binary("add", 1).compare("ule", 1)
        result = a.binary(name, a.f.select(is_special, a.f.constant(a.type, 1), b))
        return a.f.select(b.equals(-1), a.f.constant(a.type, 0).binary("sub", result), result)

    return divide


def _shift(name: str) -> Callable[[Value, Value], Value]:
    return lambda a, b: a.binary(name, b & (BITS[a.type] - 1))


def _from_e2m1(code: Value) -> Value:
    """With its sign on top and its other bits around the point, it reads as an `f32` that is 2^126 times too small."""
    small = (code << 28).binary("ashr", 6) & code.f.of(0x81C00000)
    return _multiply(small.cast("bitcast", "float"), _f32(code, 2.0**126))


_EITHER: dict[str, Callable[..., Value]] = {"copy": lambda a: a, "select": lambda c, a, b: c.f.select(c, a, b)}
_ON_FLOATS: dict[str, Callable[..., Value]] = {
    **_EITHER,
    "add": _binary("fadd contract"),
    "sub": _binary("fsub"),
    "mul": _multiply,
    "contracted mul": _binary("fmul contract"),  # a reduction's additions may take it in
    **{name: _comparison(f"fcmp o{name}") for name in ("lt", "le", "gt", "ge", "eq")},
    "ne": _comparison("fcmp une"),
    "div": _binary("fdiv"),
    "rem": _float_remainder,
    "min": _intrinsic("minnum"),
    "max": _intrinsic("maxnum"),
    "neg": lambda a: a.f.pure(a.type, f"fneg {a.typed}"),
    "abs": _intrinsic("fabs"),
    "fma": _intrinsic("fma"),
    "round": _intrinsic("rint"),
    "floor": _intrinsic("floor"),
    "ceil": _intrinsic("ceil"),
    **{name: _intrinsic(name) for name in ("copysign", "minimum", "maximum")},
}
# On `f32`, by the hardware's approximations.
_FAST: dict[str, Callable[..., Value]] = {
    "exp": lambda a: _exp2(_multiply(a, _f32(a, LOG2_E))),
    "exp2": _exp2,
    "log": lambda a: _multiply(_log2(a), _f32(a, math.log(2))),
    "log2": _log2,
    "pow": _power,
    **{name: _approximate(f"{name}.approx") for name in ("tanh", "sqrt", "rsqrt")},
    **{name: _circular(name) for name in ("sin", "cos")},
}
_ON_INTEGERS: dict[str, Callable[..., Value]] = {
    **_EITHER,
    "add": operator.add,
    "sub": operator.sub,
    **{name: _binary(name) for name in ("mul", "and", "or", "xor")},
    **{name: _comparison(f"icmp s{name}") for name in ("lt", "le", "gt", "ge")},
    **{name: _comparison(f"icmp {name}") for name in ("eq", "ne")},
    "div": _divide("sdiv"),
    "rem": _divide("srem"),
    "min": _intrinsic("smin"),
    "max": _intrinsic("smax"),
    "neg": lambda a: a.f.constant(a.type, 0).binary("sub", a),
    "abs": lambda a: _intrinsic("abs")(a, a.f.constant("i1", 0)),
    "not": lambda a: ~a,
    "shl": _shift("shl"),
    "shr": _shift("ashr"),
    "popcount": _intrinsic("ctpop"),
    "dp4a": lambda *words: compute(words[0].f, "dp4a.s32.s32", "i32", *words),
    "byteperm": lambda x, y, picks: compute(x.f, "prmt.b32", "i32", x, y, picks & 0x7777),  # bit 3 would spread a sign
    "from_e2m1": _from_e2m1,
}


def apply(fn: str, *args: Value) -> Value:
    """A function of `ir.tile.functions`, other than a conversion."""
    if fn in ACCURATE:
        return _FAST[fn](*args) if fn in _FAST and args[0].type == "float" else accurately(fn, *args)
    return (_ON_FLOATS if args[-1].type in _SUFFIXES else _ON_INTEGERS)[fn](*args)


def root_of_normal(fn: str, a: Value) -> Value:
    """The `sqrt` or `rsqrt` of an `f32` that is not subnormal."""
    return _approximate(f"{fn}.approx.ftz")(a)


def divide_approximately(a: Value, b: Value, by_one_or_more: bool) -> Value:
    """Within two units of an `f32`'s last place. Both are first scaled so that 1 / b is a normal number."""
    f, reciprocal = a.f, _approximate("rcp.approx.ftz")
    if b.number is not None and 2.0**-126 <= abs(b.number) <= 2.0**126:
        return _multiply(a, _f32(a, 1 / b.number))
    if by_one_or_more and a.number == 1:
        return reciprocal(b)
    scale = _f32(a, 0.25)
    if not by_one_or_more:
        size = _intrinsic("fabs")(b)
        scale = f.select(_less(_f32(a, 2.0**126), size), scale, _f32(a, 1))
        scale = f.select(_less(size, _f32(a, 2.0**-126)), _f32(a, 2.0**24), scale)
    return a.binary("fmul", scale).binary("fmul", reciprocal(b.binary("fmul", scale)))


def convert(values: Sequence[Value], source: DType, target: DType, chip: Target) -> list[Value]:
    if source == target:
        return list(values)
    if source == F8E8M0:
        return convert([fp8.from_exponent(value) for value in values], F32, target, chip)
    if source.is_fp8:
        return convert(fp8.to_f16(values, source, chip), F16, target, chip)
    parts = [value for value in values if isinstance(value, Part)]
    if source.bits == 8 and target.is_float and len(parts) == len(values):
        if target == F16 and (halves := bytes_to_f16(parts, source.kind == "int")):
            return halves
        return convert([byte_to_f32(part.word, part.index, source.kind == "int") for part in parts], F32, target, chip)
    if source.is_half:
        values, source = [_widen(value, source) for value in values], F32
    if target == F8E8M0:
        return [fp8.to_exponent(_to_odd_f32(value, source)) for value in values]
    if target.is_fp8:
        return fp8.from_f32([_to_odd_f32(value, source) for value in values], target, chip)
    if target.is_half:
        return _narrow([_to_odd_f32(value, source) for value in values], target, chip)
    return [_convert(value, source, target) for value in values]


def _convert(value: Value, source: DType, target: DType) -> Value:
    type, signed = type_of(target), source.kind == "int"
    if not source.is_float:
        return value.cast("sitofp" if signed else "uitofp", type) if target.is_float else value.resized(type, signed)
    if target.is_float:
        return value.cast("fpext" if target.bits > source.bits else "fptrunc", type)
    if source == F32 and target.bits == 32:  # this instruction saturates by itself, and gives 0 for a NaN
        return value.f.intrinsic(f"nvvm.f2{'i' if target.kind == 'int' else 'ui'}.rz", type, value)
    return value.f.intrinsic(f"fpto{'s' if target.kind == 'int' else 'u'}i.sat.{type}.{source}", type, value)


def _widen(value: Value, source: DType) -> Value:
    if source == F16:
        return compute(value.f, "cvt.f32.f16", "float", value)
    if isinstance(value, Part):
        return (value.word & -0x10000 if value.index else value.word << 16).cast("bitcast", "float")
    return (value.cast("zext", "i32") << 16).cast("bitcast", "float")


def _to_odd_f32(value: Value, source: DType) -> Value:
    """Rounded toward zero, with the last bit set if that was inexact. Rounding this again is rounding once."""
    if source == F32 or source.bits <= 16:
        return _convert(value, source, F32)
    name = source.name.replace("i", "s")
    rounded = compute(value.f, f"cvt.rz.f32.{name}", "float", value)
    is_inexact = apply("ne", _convert(rounded, F32, source), value)
    return (rounded.cast("bitcast", "i32") | is_inexact.cast("zext", "i32")).cast("bitcast", "float")


def _narrow(values: Sequence[Value], target: DType, chip: Target) -> list[Value]:
    f = values[0].f
    if all(value.number is not None for value in values):
        with np.errstate(over="ignore", invalid="ignore"):
            bits = np.array([value.number for value in values], np.float32).astype(target.numpy).view(np.int16)
        return [f.constant("i16", number) for number in bits.tolist()]
    if target == BF16 and not chip.bf16:
        return [_round_to_bf16(value) for value in values]
    paired = len(values) // 2 * 2 if chip.packed_convert else 0
    words = [compute(f, f"cvt.rn.{target}x2.f32", "i32", values[i + 1], values[i]) for i in range(0, paired, 2)]
    return unpack(words, "i16") + [compute(f, f"cvt.rn.{target}.f32", "i16", value) for value in values[paired:]]


def _round_to_bf16(value: Value) -> Value:
    bits = value.cast("bitcast", "i32")
    rounded = (bits + ((bits >> 16) & 1) + 0x7FFF) >> 16
    return value.f.select(apply("eq", value, value), rounded, 0x7FFF).cast("trunc", "i16")

"""Each scalar instruction against its definition in Python's exact integers and fractions, on edge and random values.

A case is the opcode, the types of its result and its sources, and the definition.
"""

import math
import operator
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from support.ptx import HEADER, on_both

SAMPLES = 512
FLOATS = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64}
UNSPECIFIED = None


def width(name):
    return 32 if name in ("pred", "small") else int(name.lstrip("bfsu"))


def dtype_of(name):
    return np.dtype(FLOATS.get(name) or f"{'i' if name[0] == 's' else 'u'}{width(name) // 8}")


def samples(name, rng):
    """Half are drawn from the edges of the type, so that edges meet each other."""
    dtype = dtype_of(name)
    if name in ("pred", "small"):
        return rng.integers(0, 2 if name == "pred" else 70, SAMPLES).astype(dtype)
    if name in FLOATS:
        info = ml_dtypes.finfo(dtype)
        edges = [0, 0.5, 1, 1.5, 2.5, 263, 65519, 65520, 2**31, 2**32, 2.0**63, math.inf, math.nan]
        edges += [float(x) for x in (info.max, info.tiny, info.smallest_subnormal, info.eps)]
        usual = rng.standard_normal(SAMPLES) * 4.0 ** rng.integers(-5, 6, SAMPLES)
        chosen = np.where(rng.random(SAMPLES) < 0.5, rng.choice(edges, SAMPLES) * rng.choice([-1, 1], SAMPLES), usual)
        with np.errstate(over="ignore"):
            return chosen.astype(dtype)
    top = 1 << width(name) - 1
    edges = np.array([0, 1, 2, 7, 127, 128, top - 1, top, 2 * top - 7, 2 * top - 1], "u8")
    usual = rng.integers(0, 2 * top - 1, SAMPLES, "u8") >> rng.choice(np.array([0, 0, 5, 11], "u8"), SAMPLES)
    return np.where(rng.random(SAMPLES) < 0.5, rng.choice(edges, SAMPLES), usual).astype(dtype)


def evaluate(run, opcode, types, inputs, pack=1):
    """Runs one instruction. With `pack`, a register holds that many neighbouring values."""
    lines, names = [], []
    for i, name in enumerate(types):
        bits = width(name) * pack
        lines += [f".reg .b{max(bits, 16)} v{i}; .reg .pred p{i}; .reg .b64 at{i};"]
        lines += [f"ld.param.u64 at{i}, [a{i}]; mad.wide.u32 at{i}, t, {bits // 8}, at{i}; ld.b{bits} v{i}, [at{i}];"]
        lines += [f"setp.ne.b32 p{i}, v{i}, 0;"] * (name == "pred")
        names.append(f"p{i}" if name == "pred" else f"v{i}")
    opcode, _, constant = opcode.partition(" ")
    lines += [f"{opcode} {', '.join(names + constant.split())};", "selp.b32 v0, 1, 0, p0;" * (types[0] == "pred")]
    lines += [f"st.b{width(types[0]) * pack} [at0], v0;"]
    parameters = ", ".join(f".param .u64 a{i}" for i in range(len(types)))
    ptx = f"{HEADER}.visible .entry k({parameters}) {{ .reg .b32 t; mov.u32 t, %tid.x;\n" + "\n".join(lines) + "\n}\n"
    result = np.zeros(SAMPLES, dtype_of(types[0]))
    run(ptx, "k", result, *inputs, threads=SAMPLES // pack)
    return result


def results(run, opcode, signature):
    """Each sample's result and sources, as Python's numbers."""
    types, rng = signature.split(), np.random.default_rng(0)
    inputs = [samples(name, rng) for name in types[1:]]
    got = evaluate(run, opcode, types, inputs, pack=2 if opcode.endswith("x2") else 1)
    columns = [
        (x.astype("f8") if name in FLOATS else x).tolist() for x, name in zip([got, *inputs], types, strict=True)
    ]
    return zip(*columns, strict=True)


def check(run, opcode, signature, definition):
    name = signature.split()[0]
    for got, *sources in results(run, opcode, signature):
        if (want := definition(*sources)) is UNSPECIFIED:
            continue
        if name in FLOATS:
            assert repr(got) == repr(float(want)), sources  # tells the zeros apart, and no NaNs
        else:
            assert (got - want) % 2 ** width(name) == 0, (sources, got, want)


def cases(*rows):
    return pytest.mark.parametrize(("opcode", "signature", "definition"), rows, ids=[row[0] for row in rows])


def quotient(a, b):
    return math.trunc(Fraction(a, b)) if b else UNSPECIFIED


def clamp(value, low, high):
    return min(max(value, low), high)


def signed(value, bits):
    return (value + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1) if bits else 0


def permuted(a, b, selector):
    source = (b << 32 | a).to_bytes(8, "little")
    picks = [selector >> 4 * i & 15 for i in range(4)]
    return int.from_bytes(bytes(source[n] if n < 8 else 255 * (source[n - 8] > 127) for n in picks), "little")


def bytes_of(word, name):
    return np.array([word], "u4").view(name).tolist()


def integer_cases(t):
    bits, binary = int(t[1:]), f"{t} {t} {t}"
    yield f"add.{t}", binary, operator.add
    yield f"min.{t}", binary, min
    yield f"div.{t}", binary, quotient
    yield f"rem.{t}", binary, lambda a, b: a - b * quotient(a, b) if b else UNSPECIFIED
    yield f"mul.hi.{t}", binary, lambda a, b: a * b >> bits
    yield f"mad.lo.{t}", f"{binary} {t}", lambda a, b, c: a * b + c
    yield f"shr.{t}", f"{t} {t} small", operator.rshift
    yield f"shr.{t} 5", f"{t} {t}", lambda a: a >> 5
    yield f"setp.lt.{t}", f"pred {t} {t}", operator.lt
    if bits < 64:
        wide = f"{t[0]}{2 * bits}"
        yield f"mul.wide.{t}", f"{wide} {t} {t}", operator.mul
        yield f"mad.wide.{t}", f"{wide} {t} {t} {wide}", lambda a, b, c: a * b + c
    if bits > 16:
        fit = signed if t[0] == "s" else lambda value, n: value % 2**n
        yield f"bfe.{t}", f"{t} {t} small small", lambda a, at, n: fit(a >> at, n)
        yield f"bfind.{t}", f"u32 {t}", lambda a: max(a, ~a).bit_length() - 1


@on_both
@cases(
    *(case for name in ("s16", "u16", "s32", "u32", "s64", "u64") for case in integer_cases(name)),
    ("sub.s64", "s64 s64 s64", operator.sub),
    ("max.u32", "u32 u32 u32", max),
    ("max.s16x2", "s16 s16 s16", max),
    ("add.s16x2", "s16 s16 s16", operator.add),
    ("min.relu.s32", "s32 s32 s32", lambda a, b: max(min(a, b), 0)),
    ("add.sat.s32", "s32 s32 s32", lambda a, b: clamp(a + b, -(2**31), 2**31 - 1)),
    ("neg.s16", "s16 s16", operator.neg),
    ("abs.s32", "s32 s32", abs),
    ("dp4a.s32.u32", "s32 u32 u32 s32", lambda a, b, c: c + int(np.dot(bytes_of(a, "i1"), bytes_of(b, "u1")))),
    ("and.b16", "u16 u16 u16", operator.and_),
    ("or.b64", "u64 u64 u64", operator.or_),
    ("xor.pred", "pred pred pred", operator.xor),
    ("not.pred", "pred pred", operator.not_),
    ("not.b32", "u32 u32", operator.invert),
    ("lop3.b32 0xCA", "u32 u32 u32 u32", lambda a, b, c: a & b | ~a & c),
    ("shl.b16", "u16 u16 small", operator.lshift),
    ("shl.b64", "u64 u64 small", operator.lshift),
    ("shl.b32 33", "u32 u32", lambda a: 0),
    ("shf.l.wrap.b32", "u32 u32 u32 small", lambda a, b, n: (b << 32 | a) << n % 32 >> 32),
    ("shf.r.clamp.b32", "u32 u32 u32 small", lambda a, b, n: (b << 32 | a) >> min(n, 32)),
    ("bfi.b32", "u32 u32 u32 small small", lambda a, b, at, n: b & ~(2**n - 1 << at) | a % 2**n << at),
    ("szext.clamp.s32", "s32 s32 small", signed),
    ("szext.wrap.u32", "u32 u32 small", lambda a, n: a % 2 ** (n % 32)),
    ("bmsk.clamp.b32", "u32 small small", lambda at, n: 2**n - 1 << at),
    ("prmt.b32", "u32 u32 u32 u32", permuted),
    ("prmt.b32 0x7770U", "u32 u32 u32", lambda a, b: permuted(a, b, 0x7770)),
    ("prmt.b32 0x9991U", "u32 u32 u32", lambda a, b: permuted(a, b, 0x9991)),
    ("prmt.b32.f4e", "u32 u32 u32 small", lambda a, b, n: (b << 32 | a) >> n % 4 * 8),
    ("popc.b64", "u32 u64", int.bit_count),
    ("clz.b32", "u32 u32", lambda a: 32 - a.bit_length()),
    ("brev.b32", "u32 u32", lambda a: int(f"{a:032b}"[::-1], 2)),
    ("selp.b64", "u64 u64 u64 pred", lambda a, b, p: a if p else b),
    ("setp.hs.u32", "pred u32 u32", operator.ge),
    ("setp.ne.and.b32", "pred u32 u32 pred", lambda a, b, p: a != b and p),
    ("set.gt.u32.s32", "u32 s32 s32", lambda a, b: -(a > b)),
    ("cvt.s64.s32", "s64 s32", int),
    ("cvt.u64.u16", "u64 u16", int),
    ("cvt.u16.u64", "u16 u64", int),
    ("cvt.s32.s8", "s32 u32", lambda a: signed(a, 8)),
    ("cvt.sat.u8.s32", "u32 s32", lambda a: clamp(a, 0, 255)),
    ("cvt.pack.sat.u8.s32.b32", "u32 s32 s32 u32", lambda a, b, c: c << 16 | clamp(a, 0, 255) << 8 | clamp(b, 0, 255)),
)
def test_integers(run, opcode, signature, definition):
    check(run, opcode, signature, definition)


def rounded(exact, name, mode="rn"):
    """A number as the nearest value of a type, in the direction of the mode."""
    if exact == 0 or (isinstance(exact, float) and not math.isfinite(exact)):
        return exact
    info, size = ml_dtypes.finfo(FLOATS[name]), abs(Fraction(exact))
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    step = Fraction(2) ** (max(exponent - (size < Fraction(2) ** exponent), info.minexp) - info.nmant)
    inward = mode in ("rz", "rm" if exact > 0 else "rp")
    size = step * (round if mode == "rn" else math.floor if inward else math.ceil)(size / step)
    result = float(size) if size <= float(info.max) else float(info.max) if inward else math.inf
    return result if exact > 0 else -result


def once(function, name, mode="rn"):
    """The function with one rounding. Zeros, infinities and NaNs follow from the host's arithmetic."""

    def definition(*sources):
        with np.errstate(all="ignore"):
            try:
                exact = function(*map(Fraction, sources))
            except (ValueError, OverflowError, ZeroDivisionError):
                tame = [math.copysign(1, x) if x and math.isfinite(x) and len(sources) == 3 else x for x in sources]
                return float(function(*map(np.float64, tame)))
            return rounded(exact, name, mode) if exact else float(function(*map(np.float64, sources)))

    return definition


def fma(a, b, c):
    return a * b + c


def flushed(x):
    return x * 0 if abs(x) < 2**-126 else x


def extreme(choose):
    def definition(*sources):
        return choose((x for x in sources if x == x), key=lambda x: (x, math.copysign(1, x)), default=math.nan)

    return definition


def float_cases(t):
    name = t.removesuffix("x2")
    binary = f"{name} {name} {name}"
    yield f"add.rn.{t}", binary, once(operator.add, name)
    yield f"sub.{t}", binary, once(operator.sub, name)
    yield f"mul.rn.{t}", binary, once(operator.mul, name)
    yield f"fma.rn.{t}", f"{binary} {name}", once(fma, name)
    yield f"min.{t}", binary, extreme(min)
    yield f"max.{t}", binary, extreme(max)
    yield f"neg.{t}", f"{name} {name}", operator.neg
    yield f"abs.{t}", f"{name} {name}", abs


@on_both
@cases(
    *(case for name in ("f16", "f16x2", "bf16", "bf16x2", "f32", "f64") for case in float_cases(name)),
    ("div.rn.f32", "f32 f32 f32", once(operator.truediv, "f32")),
    ("div.rn.f64", "f64 f64 f64", once(operator.truediv, "f64")),
    ("rcp.rn.f32", "f32 f32", once(lambda a: 1 / a, "f32")),
    ("sqrt.rn.f32", "f32 f32", lambda a: math.nan if a < 0 else rounded(math.sqrt(a), "f32")),
    ("add.rz.f32", "f32 f32 f32", once(operator.add, "f32", "rz")),
    ("add.rm.f32", "f32 f32 f32", lambda a, b: -once(operator.add, "f32", "rp")(-a, -b)),
    ("mul.rm.f32", "f32 f32 f32", once(operator.mul, "f32", "rm")),
    ("fma.rp.f32", "f32 f32 f32 f32", once(fma, "f32", "rp")),
    ("add.ftz.f32", "f32 f32 f32", lambda a, b: flushed(once(operator.add, "f32")(flushed(a), flushed(b)))),
    ("max.NaN.f32", "f32 f32 f32", lambda a, b: extreme(max)(a, b) if a == a and b == b else math.nan),
    ("copysign.f32", "f32 f32 f32", lambda a, b: math.copysign(b, a)),
    ("selp.f32", "f32 f32 f32 pred", lambda a, b, p: a if p else b),
    ("setp.lt.f32", "pred f32 f32", operator.lt),
    ("setp.ge.bf16", "pred bf16 bf16", operator.ge),
    ("setp.ne.f16", "pred f16 f16", lambda a, b: a < b or a > b),
    ("setp.neu.f64", "pred f64 f64", operator.ne),
    ("setp.leu.f32", "pred f32 f32", lambda a, b: not a > b),
    ("setp.nan.f32", "pred f32 f32", lambda a, b: math.isnan(a) or math.isnan(b)),
    ("testp.finite.f32", "pred f32", math.isfinite),
)
def test_floats(run, opcode, signature, definition):
    check(run, opcode, signature, definition)


def to_float(mode, result, source):
    return f"cvt.{mode}.{result}.{source}", f"{result} {source}", lambda a: rounded(a, result, mode)


WHOLE = {"rzi": math.trunc, "rni": round, "rmi": math.floor, "rpi": math.ceil}


def to_integer(mode, result, source):
    info = np.iinfo(dtype_of(result))
    for_nan = 1 << info.bits - 1 if source == "f64" or info.bits == 64 else 0

    def definition(a):
        return WHOLE[mode](clamp(a, info.min, info.max)) if a == a else for_nan

    return f"cvt.{mode}.{result}.{source}", f"{result} {source}", definition


def to_whole(mode, name):
    return (
        f"cvt.{mode}.{name}.{name}",
        f"{name} {name}",
        lambda a: math.copysign(WHOLE[mode](a), a) if a - a == 0 else a,
    )


@on_both
@cases(
    *(to_float("rn", result, source) for result in FLOATS for source in ("s16", "s32", "u32", "s64", "u64")),
    *(to_float("rn", *pair.split()) for pair in ("f16 f32", "bf16 f32", "f32 f64", "f16 f64", "bf16 f64", "bf16 f16")),
    *(to_float(mode, *pair.split()) for mode in ("rz", "rm", "rp") for pair in ("f16 f32", "f32 s64", "f64 s64")),
    *(to_integer("rzi", result, source) for result in ("s16", "s32", "u32", "s64", "u64") for source in FLOATS),
    *(to_integer(mode, "s32", "f32") for mode in ("rni", "rmi", "rpi")),
    *(to_whole(mode, name) for mode in WHOLE for name in ("f16", "f32", "f64")),
    ("cvt.f32.f16", "f32 f16", float),
    ("cvt.f32.bf16", "f32 bf16", float),
    ("cvt.f64.f32", "f64 f32", float),
    ("cvt.sat.f32.f32", "f32 f32", lambda a: min(a, 1) if a > 0 else 0),
    ("cvt.rn.relu.f16.f32", "f16 f32", lambda a: 0 if a <= 0 else rounded(a, "f16")),
    ("cvt.rn.satfinite.f16.f32", "f16 f32", lambda a: rounded(clamp(a, -65504, 65504), "f16")),
)
def test_conversions(run, opcode, signature, definition):
    check(run, opcode, signature, definition)


@on_both
@pytest.mark.parametrize("name", ["f16", "bf16"])
def test_a_packed_conversion_puts_its_first_source_high(run, name):
    high, low = np.arange(SAMPLES, dtype="f4") / 3, np.arange(SAMPLES, dtype="f4") * -7
    got = evaluate(run, f"cvt.rn.{name}x2.f32", ["u32", "f32", "f32"], [high, low])
    np.testing.assert_array_equal(got, np.stack([low, high], axis=1).astype(FLOATS[name]).view("u4").ravel())


@on_both
def test_a_long_integer_is_rounded_once(run):
    """Rounded to f64 first, it would land on a tie."""
    got = evaluate(run, "cvt.rn.f32.s64", ["f32", "s64"], [np.full(SAMPLES, 2**60 + 2**36 + 1)])
    np.testing.assert_array_equal(got, 2**60 + 2**37)


@on_both
def test_tf32_rounds_ties_away_from_zero(run):
    x = (1 + np.arange(SAMPLES, dtype="f4") * 2**-12) * np.resize(np.float32([1, 1, -1]), SAMPLES)
    got = evaluate(run, "cvt.rna.tf32.f32", ["f32", "f32"], [x])
    np.testing.assert_array_equal(got, np.sign(x) * np.floor(abs(x) * 1024 + 0.5) / 1024)


@on_both
@cases(
    ("ex2.approx.ftz.f32", "f32 f32", np.exp2),
    ("lg2.approx.f32", "f32 f32", np.log2),
    ("sin.approx.f32", "f32 f32", np.sin),
    ("cos.approx.ftz.f32", "f32 f32", np.cos),
    ("tanh.approx.f32", "f32 f32", np.tanh),
    ("rcp.approx.ftz.f32", "f32 f32", np.reciprocal),
    ("sqrt.approx.f32", "f32 f32", np.sqrt),
    ("rsqrt.approx.f32", "f32 f32", lambda a: a**-0.5),
    ("div.full.f32", "f32 f32 f32", np.divide),
    ("div.approx.ftz.f32", "f32 f32 f32", np.divide),
)
def test_approximations(run, opcode, signature, definition):
    types = signature.split()
    inputs = [np.random.default_rng(i).uniform(0.1, 3, SAMPLES).astype("f4") for i in range(len(types) - 1)]
    np.testing.assert_allclose(
        evaluate(run, opcode, types, inputs), definition(*inputs), rtol=5e-4 if "tanh" in opcode else 2e-6, atol=2e-6
    )


@on_both
@pytest.mark.parametrize(("name", "dtype"), [("e4m3", ml_dtypes.float8_e4m3fn), ("e5m2", ml_dtypes.float8_e5m2)])
def test_fp8_goes_to_the_nearest_finite_value_and_back(run, name, dtype):
    codes = np.arange(256, dtype="u1")
    codes = codes[np.isfinite(codes.view(dtype))]
    codes = codes[(codes % 2).argsort(kind="stable")]  # `argmin` takes the first of a tie, which must be even
    values = codes.view(dtype).astype("f8")
    x = np.nan_to_num(samples("f32", np.random.default_rng(0))).clip(-1e6, 1e6)
    nearest = values[abs(x[:, None] - values).argmin(axis=1)]
    packed = evaluate(run, f"cvt.rn.satfinite.{name}x2.f32", ["u16", "f32", "f32"], [-x, x])
    halves = evaluate(run, f"cvt.rn.f16x2.{name}x2", ["u32", "u16"], [packed])
    np.testing.assert_array_equal(halves.view("f2").reshape(-1, 2), np.stack([nearest, -nearest], axis=1))

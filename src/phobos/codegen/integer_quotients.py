"""`i32` quotients and remainders that share a divisor which is known only at run time.

A GPU has no integer division, and ptxas spends about 14 instructions on each. A compiler that knows the divisor d
multiplies instead, by a fixed-point reciprocal. Here each thread works that out as it runs, once for all its elements:

    bits = ceil(log2 |d|), at least 1
    m = floor(2^(31 + bits) / |d|) + 1
    n / |d| = floor(n * m / 2^(31 + bits)), plus 1 if n is negative

That is exact for every n and d: m is too large by at most 1, so the product is off by at most 2^-bits, and two
quotients by |d| are no closer than that. As in `numbers`, a divisor of 0 counts as 1.
"""

from __future__ import annotations

from phobos.codegen.assembly import compute
from phobos.codegen.llvm import Value
from phobos.codegen.numbers import apply

SHRINK = 1 - 2.0**-21  # outweighs the errors of an `f32` estimate, so that it is never too large


def divide_by_multiplying(fn: str, n: Value, d: Value) -> Value:
    """`fn` is "div" or "rem". What depends on `d` alone is pure, and so is written once."""
    f = n.f
    size = f.unsigned("max", apply("abs", d), 1)
    bits = 32 - f.intrinsic("ctlz.i32", "i32", (size - 1) | 1, f.constant("i1", 0))
    # m is 2^32 more than its low word is as an `i32`, which adds n to the high word of the product.
    high = compute(f, "mad.hi.s32", "i32", n, _scaled_reciprocal(size, bits) + 1, n)
    quotient = high.binary("ashr", bits - 1) + (n >> 31)
    return quotient * (d.binary("ashr", 31) | 1) if fn == "div" else n - quotient * size


def _scaled_reciprocal(size: Value, bits: Value) -> Value:
    """The low word of floor(2^(31 + bits) / size), by long division in three steps.

    The first estimate is short by less than 2^12, and the second, of what that leaves, by at most 1.
    """
    f = size.f
    inverse = compute(f, "rcp.approx.ftz.f32", "float", size.cast("uitofp", "float"))
    inverse = apply("mul", inverse, f.constant("float", SHRINK))
    power = ((bits + 31 + 127) << 23).cast("bitcast", "float")
    first = apply("mul", power, inverse).cast("fptoui", "i32")
    taken = first.resized("i64", signed=False) * size.resized("i64", signed=False)
    left = f.constant("i64", 2**31).binary("shl", bits.resized("i64")) - taken
    second = apply("mul", left.cast("uitofp", "float"), inverse).cast("fptoui", "i32")
    third = (left.resized("i32") - second * size).compare("uge", size)
    return first + second + third.cast("zext", "i32")

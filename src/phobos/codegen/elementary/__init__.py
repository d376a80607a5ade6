"""The elementary functions to within 2 ulp, on `f32` and `f64`, from multiply-adds and operations on bits.

Each has the same three steps: reduce the argument to a short interval, evaluate a polynomial there, and undo the
reduction. One algorithm serves both types, and only the polynomial's length differs.
"""

from __future__ import annotations

from collections.abc import Callable

from phobos.codegen.elementary import angles, error_function, exponentials, logarithms
from phobos.codegen.elementary.reals import Real
from phobos.codegen.llvm import Value

ACCURATE: dict[str, Callable[..., Real]] = {
    "exp": exponentials.exp,
    "exp2": exponentials.exp2,
    "expm1": exponentials.expm1,
    "tanh": exponentials.tanh,
    "log": logarithms.log,
    "log2": logarithms.log2,
    "log1p": logarithms.log1p,
    "pow": logarithms.power,
    "sin": angles.sin,
    "cos": angles.cos,
    "atan2": angles.atan2,
    "erf": error_function.erf,
    "erfc": error_function.erfc,
    "sqrt": Real.sqrt,
    "rsqrt": lambda x: 1 / x.sqrt(),
}


def accurately(fn: str, *args: Value) -> Value:
    return ACCURATE[fn](*map(Real, args)).value

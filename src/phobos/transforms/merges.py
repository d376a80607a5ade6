"""Merges what two parts of a split loop have carried. `analysis/followers.py` says why that is the loop's result."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce

import numpy as np
from xdsl.dialects import scf
from xdsl.ir import SSAValue

from phobos.analysis.followers import Followers
from phobos.analysis.reductions import Reduction
from phobos.dtypes import F32
from phobos.ir.builder import Builder
from phobos.ir.editing import backward_slice, clone_ops
from phobos.ir.types import dtype_of

LOWEST = float(np.finfo(np.float32).min)


def merge(
    builder: Builder, reduction: Reduction, earlier: Sequence[SSAValue], later: Sequence[SSAValue]
) -> list[SSAValue]:
    do, followers = builder.elementwise, reduction.followers
    merged = [do(*step) for step in zip(reduction.combiners, earlier, later, strict=True)]
    if not followers:
        return merged
    tops = earlier[followers.leader], later[followers.leader]
    if not followers.exponential:
        is_better = do("lt" if followers.combiner == "max" else "gt", *tops)
        for place in followers.places:
            merged[place] = do("select", is_better, later[place], earlier[place])
        return merged
    shift, factors = _finite(builder, merged[followers.leader]), _outside(builder, reduction.loop, followers.factors)
    exponents = [reduce(partial(do, "mul"), factors, do("sub", top, shift)) for top in tops]
    shrinks = [do(followers.exponential, exponent) for exponent in exponents]
    for place in followers.places:
        merged[place] = do("fma", later[place], shrinks[1], do("mul", earlier[place], shrinks[0]))
    return merged


def keep_differences_finite(followers: Followers) -> None:
    """A part may have only masked scores where the whole loop has others. Its `-inf - -inf` would be NaN."""
    for difference in followers.differences:
        difference.operands[1] = _finite(Builder.before(difference), difference.args[1])


def usable_parts(builder: Builder, reduction: Reduction, parts: SSAValue) -> SSAValue:
    """Under a negative `scale`, `rowmax(s) * scale` bounds nothing. The first part then takes the whole loop."""
    do, signs = builder.elementwise, reduction.followers.signs if reduction.followers else ()
    for scalar in _outside(builder, reduction.loop, signs):
        parts = do("select", do("gt", scalar, builder.constant(0, F32)), parts, builder.constant(1, dtype_of(parts)))
    return parts


def _outside(builder: Builder, loop: scf.ForOp, scalars: Sequence[SSAValue]) -> list[SSAValue]:
    """The scalars, computed again if the loop computes them."""
    copies: dict[SSAValue, SSAValue] = {}
    clone_ops(builder, backward_slice(loop, scalars), copies)
    return [copies.get(scalar, scalar) for scalar in scalars]


def _finite(builder: Builder, top: SSAValue) -> SSAValue:
    return builder.elementwise("max", top, builder.constant(LOWEST, F32))

"""Merges what two parts of a split loop have carried. `analysis/followers.py` says why that is the loop's result."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from xdsl.ir import SSAValue

from phobos.analysis.followers import Followers
from phobos.analysis.reductions import Reduction
from phobos.dtypes import F32
from phobos.ir.builder import Builder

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
    shift, factor = _finite(builder, merged[followers.leader]), builder.constant(followers.factor, F32)
    shrinks = [do(followers.exponential, do("mul", do("sub", top, shift), factor)) for top in tops]
    for place in followers.places:
        merged[place] = do("fma", later[place], shrinks[1], do("mul", earlier[place], shrinks[0]))
    return merged


def keep_differences_finite(followers: Followers) -> None:
    """A part may have only masked scores where the whole loop has others. Its `-inf - -inf` would be NaN."""
    for difference in followers.differences:
        difference.operands[1] = _finite(Builder.before(difference), difference.args[1])


def _finite(builder: Builder, top: SSAValue) -> SSAValue:
    return builder.elementwise("max", top, builder.constant(LOWEST, F32))

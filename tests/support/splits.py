"""The launcher splits only long loops. Tests and fuzzers, whose loops are short, choose for it."""

import math
from contextlib import contextmanager
from unittest import mock

from phobos.intmath import cdiv
from phobos.options import Split
from phobos.runtime.compile import splits as forms
from phobos.schedule import splits


@contextmanager
def forced_split(split):
    """Meanwhile each launch that can have this split does."""

    def choose(workload, grid, *_):
        if not workload["hands_over" if split.streams else "reduces"]:
            return None
        return split if not split.whole or split.axis not in workload["reads_grid"] else None

    with mock.patch.object(splits, "choose_split", choose), mock.patch.object(forms, "choose_holding", lambda *_: None):
        yield


def forced_coarsening(last_axis=False):
    """Meanwhile each launch that can be coarsened is, however small its grid."""

    def choose(offer, grid, sms, held):
        axis = offer["axes"][-last_axis]
        factor = math.gcd(offer["most"], grid[axis])
        return Split(1, axis, held=held, coarsened=factor) if factor > 1 else None

    return mock.patch.object(forms, "choose_coarsening", choose)


def forced_holding(ctas, spare=0):
    """Meanwhile each launch that can hold its rows does, in so many CTAs if it can, with `spare` iterations."""

    def choose(passes, tiles, sms, evaluate):
        parts = ctas if passes["spreads"] else 1
        held = cdiv(evaluate(passes["iterations"]) + spare, parts)
        return Split(parts, held=held) if 0 < held <= 8 else None

    return mock.patch.multiple(forms, choose_holding=choose, splits=mock.Mock(**{"choose_split.return_value": None}))

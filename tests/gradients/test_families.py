"""The gradients of kernels of many kinds, against finite differences."""

import numpy as np
import pytest
from gradients.families import FAMILIES
from support.gradients import assert_matches_differences, in_f64, only_kernel, random_arguments


@pytest.mark.filterwarnings("ignore:(?s).*out-of-bounds fill")
@pytest.mark.parametrize("name", FAMILIES)
def test_the_gradients_match_differences(name):
    family, rng = FAMILIES[name], np.random.default_rng(0)
    kernel = only_kernel(in_f64(family.source))
    args = random_arguments(rng, *family.args)
    assert_matches_differences(kernel[family.grid] if family.grid else kernel, args, rng, family.step, pins=family.pins)
    # Without atomics, every run gives the same bits.
    derivation = [*kernel._variants.derived.values()][-1].derivation
    assert ("atomic_add" in derivation.source) == family.adds
    assert [part for part in family.has if part not in derivation.source] == []

"""A few generated kernels. `python -m fuzz.gradients` takes more."""

import pytest
from fuzz.gradients import check


@pytest.mark.parametrize("seed", [64, 285])
def test_derived_gradients_match_differences(seed):
    assert check(seed) is None

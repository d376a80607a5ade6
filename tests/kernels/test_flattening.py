"""A nest of loops around a dot whose operand passes through registers becomes one loop."""

import numpy as np
import pytest
from support.arrays import assert_same
from support.launching import launch
from support.passes import after, up_to

from phobos.transforms.flattening import flatten_nests

NEST = """@launch(32) kernel test(A: tensor<f16>[16, K], B: tensor<f16>[K, N], C: tensor<f32>[16, 16]) {{
  var acc: tile<f32>[16, 16] = 1.0
  for r in range(-1, 4, 2) {{
    for s in range(2) {{
      for k in range(8, {end}, 16) {{
        acc = {update}
      }}
    }}
  }}
  C[:, :] = acc
}}"""
DOT = "dot(A[:, k :+ 16], abs(B[k :+ 16, 2 * r + s :+ 16]))"


@pytest.mark.parametrize("depth", [8, 48])
def test_each_iteration_of_the_nest_runs_once(device, depth):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-3, 4, shape).astype(np.float16) for shape in ((16, depth), (depth, 24)))
    c, padded = np.zeros((16, 16), np.float32), np.pad(abs(b).astype(np.float32), ((0, 0), (2, 0)))
    steps = launch(NEST.format(end="K", update=f"acc + {DOT}"), device, a, b, c, grid=(1,), declined=())
    assert device == "cpu" or "flattening" in steps
    assert_same(c, 1 + sum(a[:, 8:] @ padded[8:, start : start + 16] for start in (0, 1, 4, 5, 8, 9)))


@pytest.mark.parametrize(
    ("end", "update", "loops"),
    [
        ("K", f"acc + {DOT}", 1),
        ("K", f"acc * 0.5 + {DOT}", 3),
        ("K - s", f"acc + {DOT}", 3),
        ("K", "acc + dot(A[:, k :+ 16], B[k :+ 16, 8 * (r + s) :+ 16])", 3),
    ],
)
def test_a_nest_stays_if_its_order_matters_or_it_is_ragged_or_copied(end, update, loops):
    assert after(up_to(flatten_nests), NEST.format(end=end, update=update)).count("scf.for") == loops

"""An operand that tensor cores cannot transpose, and that no copy engine brings, is transposed in registers."""

import json

import numpy as np
import pytest
from support.arrays import TYPES, assert_same
from support.launching import kernel_of, launch

SOURCE = """@launch(128) @tensorcore(tf32)
kernel test(A: tensor<{0}>[64, K], B: tensor<{0}>[K, N], C: tensor<{1}>[64, N]) {{
  var acc: tile<{1}>[64, 128] = 0
  for k in range(0, K, {3}) {{ acc += dot(A[:, k :+ {3}], B[k :+ {3}, {2} :+ 128]) }}
  C[:, 0 :+ 128] = acc
}}"""


@pytest.mark.on("sim", "cuda")
@pytest.mark.parametrize(
    ("dtype", "wide", "start", "ways"), [("f32", "f32", 0, 1), ("f32", "f32", 1, 1), ("i8", "i32", 0, 2)]
)
def test_it_is_right_and_has_few_bank_conflicts(device, dtype, wide, start, ways):
    if device in ("sim:sm_75", "sim:sm_80"):
        pytest.skip("the layout is the same on every chip")
    rng, source = np.random.default_rng(0), SOURCE.format(dtype, wide, start, 64 if dtype == "i8" else 32)
    a, b = (rng.integers(-3, 4, shape).astype(TYPES[dtype]) for shape in ((64, 48), (48, 112)))
    c = np.zeros((64, 112), TYPES[wide])
    launch(source, device, a, b, c, grid=(1,), declined=["rounding"])
    assert_same(c, a.astype(c.dtype) @ np.pad(b[:, start:], ((0, 0), (0, start))).astype(c.dtype))

    plan = kernel_of(source).prepare(a, b, c, grid=(1,), device="sim:sm_90a", declined=["rounding"])
    (line,) = json.loads(plan.explain(line=4, format="json"))["kernels"][0]["lines"]
    assert [fact["ways"] for fact in line["facts"] if fact["topic"] == "banks"] == [ways]

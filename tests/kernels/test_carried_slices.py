"""Rows of a tile that a loop updates, and slices that it loads again in every iteration."""

import numpy as np
import pytest
from support.arrays import assert_same, blank
from support.launching import launch
from support.passes import after, up_to

from phobos.transforms.loops import normalize_loops


def moments(start, more=""):
    return f"""@launch(64)
    kernel test(X: tensor<f32>[M, 32], W: tensor<f32>[2, 32], Y: tensor<f32>[3, 32]) {{
      var sums: tile<f32>[3, 32] = {start}
      for m in range(0, M, 8) {{
        let x = X[m :+ 8, :] * W[1, :]
        sums[0, :] += sum<axis 0>(x)
        if m > 0 {{ sums[2, :] += sum<axis 0>(x * x) }}
        {more}
      }}
      Y[:, :] = sums
    }}"""


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("start", "rows"),
    [
        ("0.0", 21),
        pytest.param("X[0 :+ 3, :] + 1.0", 21, marks=pytest.mark.thorough),
        pytest.param("1.0", 0, marks=pytest.mark.thorough),
    ],
)
def test_each_row_is_carried_by_itself(device, data, start, rows):
    x, w, y = data.whole((rows, 32), "f32"), data.whole((2, 32), "f32"), blank((3, 32), np.float32)
    launch(moments(start), device, x, w, y, grid=(1,))
    first = x[:3] + 1 if "X" in start else np.float32(start)
    scaled = x * w[1]
    assert_same(y, first + np.stack([scaled.sum(0), np.zeros(32, np.float32), (scaled[8:] ** 2).sum(0)]))


def loop_of(source):
    text = after(up_to(normalize_loops), source).text
    return text[text.index("scf.for") : text.rindex("scf.yield" if "iter_args" in text else "}")]


def test_the_loop_touches_only_what_changes():
    loop = loop_of(moments("0.0"))
    assert loop.count("tile.load") == 1 and "tile.store" not in loop


@pytest.mark.parametrize(
    "more", ["sums[0 :+ 2, :] *= 2.0", "sums[m % 3, :] *= 2.0", "fetch_add(sums, ctx.thread, 1.0); barrier()"]
)
def test_rows_that_may_meet_stay_in_memory(more):
    assert "tile.store" in loop_of(moments("0.0", more))


def test_a_slice_that_the_loop_writes_is_loaded_again():
    assert loop_of(moments("0.0", "W[0 :+ 2, :] = x[0 :+ 2, :]")).count("tile.load %W") == 1

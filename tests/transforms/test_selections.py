"""A sort is shortened to what is read of it, and a gather from a tile is a take."""

import numpy as np
import pytest
from support.arrays import assert_same, blank
from support.launching import launch
from support.passes import after, up_to

from phobos.transforms.promotion import promote_buffers
from phobos.transforms.strip_mining import strip_mine

SOURCE = """@launch(32)
kernel test(X: tensor<f32>[2, 300], Y: tensor<f32>[2, 2, 6], n: i32) {
  let x = X[:, :]
  BODY
}"""
FIRST = "let (keys, values) = sort<descending>(x, -x); Y[0, :, :] = keys[:, 0 :+ 6]; Y[1, :, :] = values[:, 3 :+ 6]"


def promoted(body):
    return after(up_to(promote_buffers), SOURCE.replace("BODY", body))


def test_only_what_is_read_is_sorted(device, data):
    promoted(FIRST).has("tile.sort descending .. : f32[2, 9], i32[2, 9]", "tile.take .. : f32[2, 9]")
    launch(SOURCE.replace("BODY", FIRST), device, x := data.normal((2, 300)), y := blank((2, 2, 6)), 0, grid=(1,))
    assert_same(y, [-np.sort(-x)[:, :6], np.sort(-x)[:, 3:9]])


@pytest.mark.parametrize(
    "body",
    [
        "Y[0, :, :] = sort(x)[:, n :+ 6]",
        "Y[0, :, :] = sort(x)[:, 294 :+ 6]",
        "let s = sort(x); Y[0, :, :] = s[:, 0 :+ 6] + rowsum(s)",
        "var s = sort(x); s[0, 100] = 1.0; Y[0, :, :] = s[:, 0 :+ 6]",
        "Y[0, :, :] = take<axis 0>(x, argsort(x))[:, 0 :+ 6]",
    ],
)
def test_a_sort_that_is_or_may_be_needed_whole(body):
    promoted(body).has("tile.sort .. : f32[2, 300], i32[2, 300]")


def test_a_gather_from_a_tile_needs_no_buffer(device, data):
    body = "var t = X[0, 0 :+ 16] * 2.0; for i in range(n) { t = gather(t, 15 - iota(1) + 0 * i32(t)) + t * i }"
    body += "; Y[0, :, :] = gather(t, i32(x[:, 0 :+ 6]) & 15)"
    promoted(body).has("tile.take").lacks("tile.gather")
    x, y = data.whole((2, 300)), np.zeros((2, 2, 6), np.float32)
    launch(SOURCE.replace("BODY", body), device, x, y, 2, grid=(1,))
    assert_same(y[0], 2 * (x[0, :16] + x[0, 15::-1])[np.int32(x[:, :6]) & 15])


@pytest.mark.parametrize(("length", "k"), [(2051, 7), (2600, 1)])
def test_a_selection_from_a_row_too_long_to_hold(device, data, length, k):
    source = f"""@launch(32)
    kernel test(X: tensor<f32>[1, {length}], V: tensor<f32>[1, {k}], C: tensor<i32>[1, {k}]) {{
      var x = X[:, :]
      topk(V[:, :], C[:, :], x)
    }}"""
    assert "strip-mined 1024 at a time" in after(up_to(strip_mine), source).remarks
    x, values, columns = np.full((1, length), np.nan, np.float32), blank((1, k)), blank((1, k), "i32")
    x[0, [5, 1030, 2000, length - 2, length - 1]] = [-np.inf, 2, 1, 2, -np.inf]
    launch(source, device, x, values, columns, grid=(1,))
    assert_same(columns[0], [1030, length - 2, 2000, 5, length - 1, 0, 1][:k])
    assert_same(values, x[:, columns[0]])


def test_many_lines_are_sorted_a_few_at_a_time(device, data):
    source = """@launch(32)
    kernel test(X: tensor<f32>[530, 16], Y: tensor<f32>[530, 16]) { Y[:, :] = sort(X[:, :], -X[:, :])[1] }"""
    assert "strip-mined" in after(up_to(strip_mine), source).remarks
    launch(source, device, x := data.normal((530, 16)), y := blank(x.shape), grid=(1,))
    assert_same(y, -np.sort(x))

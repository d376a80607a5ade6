"""Tensors with any strides, alignment and overlap, and tensors too large for 32-bit offsets."""

import numpy as np
import pytest
from support.arrays import assert_same, blank, guarded, wide
from support.launching import kernel_of, launch

import phobos

PLACEMENTS = {
    "dense": lambda shape, dtype: blank(shape, dtype),
    "offset by one": lambda shape, dtype: blank(shape, dtype, shift=1),
    "row stride 65": lambda shape, dtype: blank((shape[0], 65), dtype)[:, : shape[1]],
    "row stride 68": lambda shape, dtype: blank((shape[0], 68), dtype)[:, : shape[1]],
    "transposed": lambda shape, dtype: blank(shape[::-1], dtype).T,
    "every second column": lambda shape, dtype: blank((shape[0], 2 * shape[1]), dtype)[:, ::2],
    "rows reversed": lambda shape, dtype: blank(shape, dtype)[::-1],
    "both reversed": lambda shape, dtype: blank(shape, dtype)[::-1, ::-1],
}

SCALE = """
@launch(128)
kernel test(X: tensor<f32>[M, N], Y: tensor<f32>[M, N]) {
  let r = ctx.block.x * 32
  let c = ctx.block.y * 32
  Y[r :+ 32, c :+ 32] = X[r :+ 32, c :+ 32] * 2.0 + 1.0
}"""

PRODUCT = """
@launch(128)
kernel test(A: tensor<T>[M, K], B: tensor<T>[K, N], C: tensor<T>[M, N]) {
  let m = ctx.block.x * 64
  let n = ctx.block.y * 32
  var acc: tile<f32>[64, 32] = 0.0
  for k in range(0, K, 16) {
    acc += dot(A[m :+ 64, k :+ 16], B[k :+ 16, n :+ 32])
  }
  C[m :+ 64, n :+ 32] = acc
}"""


def placed(values, placement):
    array = PLACEMENTS[placement](values.shape, values.dtype)
    array[...] = values
    return array


def test_elementwise_code_takes_every_view(device, data):
    """One kernel meets them all, so a variant compiled for one must never be used for another."""
    x = data.whole((40, 64), high=99)
    for placement, make in PLACEMENTS.items():
        y = make(x.shape, "f32")
        launch(SCALE, device, placed(x, placement), y)
        assert_same(y, x * 2 + 1, placement)


def test_an_input_may_have_stride_zero(device, data):
    for shape in [(1, 64), (40, 1), (1, 1)]:
        x, y = np.broadcast_to(data.whole(shape, high=99), (40, 64)), blank((40, 64))
        launch(SCALE, device, x, y)
        assert_same(y, x * 2 + 1)


@pytest.mark.parametrize(
    ("dtype", "placements"),
    [
        ("f16", ("offset by one", "dense", "row stride 68")),
        ("f16", ("row stride 68", "row stride 65", "offset by one")),
        ("f16", ("transposed", "transposed", "transposed")),
        ("f16", ("every second column", "rows reversed", "both reversed")),
        ("f32", ("transposed", "offset by one", "every second column")),
        ("f32", ("both reversed", "transposed", "row stride 65")),
    ],
)
def test_products_take_every_view(device, data, dtype, placements):
    a, b = placed(data.whole((72, 56), dtype), placements[0]), placed(data.whole((56, 40), dtype), placements[1])
    c = PLACEMENTS[placements[2]]((72, 40), dtype)
    launch(PRODUCT.replace("<T>", f"<{dtype}>"), device, a, b, c)
    assert_same(c, wide(a) @ wide(b))


def test_a_product_of_one_array_with_itself(device, data):
    a, c = data.whole((72, 56), "f16"), blank((72, 72), "f16")
    launch(PRODUCT.replace("<T>", "<f16>"), device, a, a.T, c)
    assert_same(c, wide(a) @ wide(a).T)


def test_in_place_and_interleaved_arguments(device, data):
    x = data.whole((40, 64))
    want = x * 2 + 1
    launch(SCALE, device, x, x)
    assert_same(x, want)
    launch(SCALE, device, x[:, ::2], x[:, 1::2])
    assert_same(x[:, ::2], want[:, ::2])
    assert_same(x[:, 1::2], want[:, ::2] * 2 + 1)


def test_arguments_that_overlap_in_part(device):
    source = """
    kernel test(From: tensor<f32>[M, 256], To: tensor<f32>[M, 256]) {
      for i in range(M) {
        To[i, :] = From[i, :] + 1.0
      }
    }"""
    rows = guarded(np.zeros((7, 256)), "f32")
    launch(source, device, rows[:-1], rows[1:], grid=(1,))
    assert_same(rows, np.arange(7)[:, None])


ROW_NUMBERS = """
kernel test(X: tensor<i8>[M, N]) {
  let r = ctx.block.x * 4
  let c = ctx.block.y * 4096
  X[r :+ 4, c :+ 4096] += i8((r + iota(0)) % 100)
}"""


@pytest.mark.on("cuda")
def test_a_tensor_past_two_to_the_31(device):
    torch = pytest.importorskip("torch")
    for shape in [(8, 65536), (40000, 65536)]:
        x = torch.ones(shape, dtype=torch.int8, device="cuda")
        kernel_of(ROW_NUMBERS)(x, device=device)
        for extreme in (x.amin(1), x.amax(1)):
            assert_same(extreme.cpu().numpy(), 1 + np.arange(shape[0]) % 100)


def test_a_small_view_that_spans_two_to_the_31(device):
    buffer = np.zeros(2**31 + 16, np.int8)  # the system backs only the pages that are touched
    x = np.lib.stride_tricks.as_strided(buffer, (3, 16), (2**30, 1))
    kernel_of(ROW_NUMBERS)(guarded(np.zeros((3, 16)), "i8"), device=device)
    kernel_of(ROW_NUMBERS)(x, device=device)
    assert_same(x, np.arange(3)[:, None])


def test_a_promise_about_no_extent_is_only_a_warning(device):
    y = np.zeros(4, np.float32)
    kernel = phobos.parse("@aligned(SPARE = 8, N = 4) kernel test(Y: tensor<f32>[N]) { Y[:] = 3.0 }").test
    with pytest.warns(phobos.PerformanceWarning, match="no tensor has an extent called `SPARE`"):
        kernel(y, device=device)
    assert (y == 3).all()


def test_a_big_endian_array_is_refused_with_a_cure(device):
    kernel = kernel_of("@types(T in [f16, f32]) kernel test(Y: tensor<T>[2]) { Y[:] += 1.0 }")
    with pytest.raises(phobos.LaunchError, match=r"big-endian\nhelp: .*astype\('float32'\)"):
        kernel(np.ones(2, ">f4"), device=device)

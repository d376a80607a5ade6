"""Kinds of fault that tile compilers are known for. Those about strides and size are in test_arguments.py."""

import numpy as np
import pytest
from support.arrays import assert_same, blank, guarded, wide
from support.launching import check_expressions, check_scalar_expressions, example, kernel_of, launch

import phobos


@pytest.mark.parametrize("threads", [32, 160, 512])
def test_odd_widths_never_show_padding(device, threads):
    inputs, cases = {}, {}
    for width in (3, 33, 96, 200):
        inputs[f"count{width}"] = guarded(np.tile(np.arange(1, width + 1), (2, 1)), "i32")
        cases[f"rowsum(count{width})"] = np.full((2, 1), width * (width + 1) // 2, np.int32)
    check_expressions(device, inputs, cases, threads=threads)


@pytest.mark.parametrize(("width", "threads"), [(3, 512), (33, 32), (96, 160), (200, 64)])
def test_the_largest_negative_value_is_found_in_every_column(device, width, threads):
    source = f"""
    @launch({threads})
    kernel test(X: tensor<f32>[M, {width}], Top: tensor<f32>[M, 1], At: tensor<i32>[M, 1]) {{
      var x = X[ctx.block.x * 25 :+ 25, :]
      Top[ctx.block.x * 25 :+ 25, :] = rowmax(x)
      At[ctx.block.x * 25 :+ 25, :] = rowargmax(x)
    }}"""
    top, at = blank((width, 1)), blank((width, 1), "i32")
    launch(source, device, guarded(np.eye(width) * 7 - 9, "f32"), top, at)
    assert_same(top, -2)
    assert_same(at[:, 0], np.arange(width))


def test_the_fill_is_zero_even_under_rowmax(device):
    source = """
    kernel test(X: tensor<f32>[1, N], Y: tensor<f32>[2, 1]) {
      Y[0, :] = rowmax(X[:, 0 :+ 128])
      Y[1, :] = rowmax(where(iota(1) < N, X[:, 0 :+ 128], -inf))
    }"""
    y = blank((2, 1))
    launch(source, device, guarded([[-5] * 100], "f32"), y, grid=(1,))
    assert_same(y, [[0], [-5]])


def ones_product(dtype, attributes=""):
    return f"""
    @launch(128) {attributes}
    kernel test(A: tensor<{dtype}>[M, K], B: tensor<{dtype}>[K, N], C: tensor<f32>[M, N], first: i32, end: i32) {{
      var acc: tile<f32>[64, 32] = 7.0
      for k in range(first * 32, end, 32) {{
        acc += dot(A[0 :+ 64, k :+ 32], B[k :+ 32, 0 :+ 32])
      }}
      C[0 :+ 64, 0 :+ 32] = acc
    }}"""


@pytest.mark.parametrize("dtype", ["f16", "f32"])
def test_a_product_ignores_the_neighbours_of_its_views(device, dtype):
    for depth in (40, 37):
        a, b = (guarded(np.ones(shape), dtype, frame=True) for shape in ((16, depth), (depth, 16)))
        c = blank((16, 16), frame=True)
        launch(ones_product(dtype), device, a, b, c, 0, depth, grid=(1,))
        assert_same(c, 7 + depth)


@pytest.mark.parametrize(("dtype", "stages"), [*(("f16", stages) for stages in range(1, 6)), ("f32", 3)])
def test_short_loops_at_every_depth(device, dtype, stages):
    source = ones_product(dtype, f"@pipeline({stages})")
    whole = [(depth, 0, depth, 7 + depth) for depth in (0, 1, 32, 33, 160)]
    for depth, first, end, want in [*whole, (160, 2, 160, 7 + 96), (160, 3, 32, 7), (160, 0, -64, 7)]:
        a, b = (guarded(np.ones(shape), dtype, frame=True) for shape in ((64, depth), (depth, 32)))
        c = blank((64, 32))
        launch(source, device, a, b, c, first, end, grid=(1,))
        assert_same(c, want, f"K = {depth}, from tile {first} to {end}")


def test_no_load_is_prefetched_past_a_store(device, data):
    source = """
    kernel test(X: tensor<f32>[M, 512]) {
      for i in range(M - 1) {
        X[i + 1, :] = X[i, :] + 1.0
      }
    }"""
    x = data.whole((9, 512))
    want = x[0] + np.arange(9)[:, None]
    launch(source, device, x, grid=(1,))
    assert_same(x, want)


def test_no_operand_is_prefetched_past_a_store(device, data):
    source = """
    @launch(128)
    kernel test(X: tensor<f16>[T, 64, 64], P: tensor<f16>[64, 64]) {
      for i in range(T - 1) {
        X[i + 1, :, :] = dot(P[:, :], X[i, :, :])
      }
    }"""
    x, rotation = data.whole((5, 64, 64), "f16", high=99), guarded(np.roll(np.eye(64), 1, 0), "f16")
    want = [np.roll(x[0], i, 0) for i in range(5)]
    launch(source, device, x, rotation, grid=(1,))
    assert_same(x, want)


def test_a_stored_tile_can_be_read_back_transposed(device, data):
    source = """
    kernel test(X: tensor<f32>[64, 64], T: tensor<f32>[64, 64], Y: tensor<f32>[64, 64]) {
      T[:, :] = X[:, :]
      Y[:, :] = transpose(T[:, :])
    }"""
    x, y = data.normal((64, 64)), blank((64, 64))
    launch(source, device, x, blank((64, 64)), y, grid=(1,))
    assert_same(y, x.T)


def test_scratch_is_reused_without_a_race(device, data):
    source = """
    @launch(128)
    kernel test(X: tensor<i32>[24, 24], Y: tensor<i32>[24, 24]) {
      var t = X[:, :]
      for turn in range(50) {
        t = transpose(t) + iota(1)
        if t[3, 5] % 3 == 0 {
          t = (t + rowsum(t)) % 1000
        }
      }
      Y[:, :] = t
    }"""
    x, y = data.whole((24, 24), "i32", 0, 99), blank((24, 24), "i32")
    launch(source, device, x, y, grid=(1,))
    taken = 0
    for _ in range(50):
        x = x.T + np.arange(24)
        if x[3, 5] % 3 == 0:
            x, taken = (x + x.sum(1, keepdims=True)) % 1000, taken + 1
    assert 0 < taken < 50
    assert_same(y, x)


def test_a_load_sees_a_store_through_another_name(device, data):
    source = """
    kernel test(A: tensor<f32>[N], B: tensor<f32>[N], Seen: tensor<f32>[N]) {
      var a = A[0 :+ 1024]
      B[0 :+ 1024] = a + 1.0
      Seen[0 :+ 1024] = A[0 :+ 1024]
    }"""
    a, seen = data.whole(1000), blank(1000)
    old = a.copy()
    launch(source, device, a, blank(1000), seen, grid=(1,))
    assert_same(seen, old)
    launch(source, device, a, a, seen, grid=(1,))
    assert_same(seen, old + 1)


def test_empty_tensors(device, data):
    launch(example("saxpy_fp32", "saxpy"), device, blank(0), blank(0), blank(0), 2.0)
    gemm, pins = example("gemm_fp16", "gemm"), {"TILE_M": 64, "TILE_N": 64}
    for m, n, k in [(0, 64, 64), (64, 0, 64), (64, 64, 0)]:
        c = data.whole((m, n), "f16")
        launch(gemm, device, data.whole((m, k), "f16"), data.whole((k, n), "f16"), c, 1.0, 0.0, pins=pins)
        assert_same(c, 0)


def test_division_truncates_in_every_form(device, data):
    source = """
    @launch(32)
    kernel test(Y: tensor<i32>[3, 3, 4], X: tensor<f32>[24], Picked: tensor<f32>[7, 4], seven: i32, two: i32) {
      var sevens: tile<i32>[4] = seven
      Y[0, 0, :] = -7 / 2; Y[0, 1, :] = 7 / -2; Y[0, 2, :] = -7 % 2
      Y[1, 0, :] = -seven / two; Y[1, 1, :] = seven / -two; Y[1, 2, :] = -seven % two
      Y[2, 0, :] = -sevens / 2; Y[2, 1, :] = sevens / -two; Y[2, 2, :] = -sevens % 2
      for i in range(7) {
        Picked[i, :] = X[(6 * i + 4) % 20 :+ 4]
      }
    }"""
    y, x, picked = blank((3, 3, 4), "i32"), data.normal(24), blank((7, 4))
    launch(source, device, y, x, picked, 7, 2, grid=(1,))
    assert_same(y, [[-3], [-3], [-1]])
    assert_same(picked, [x[(6 * i + 4) % 20 :][:4] for i in range(7)])


@pytest.mark.parametrize("check", [check_expressions, check_scalar_expressions], ids=["vector", "scalar"])
def test_conversions_round_at_the_edges(device, check):
    x = guarded([0, 263, 65519, 70000], "f32")
    x.view(np.uint32)[0] = 0xFFFFFFFF
    cases = {
        "f32(bf16(x))": np.float32([np.nan, 264, 65536, 70144]),
        "f32(f16(x))": np.float32([np.nan, 263, 65504, np.inf]),
        "f32(bf16(263.0))": np.float32([264] * 4),
        "f32(f16(65519.0))": np.float32([65504] * 4),
        "f32(f16(70000.0))": np.float32([np.inf] * 4),
    }
    check(device, {"x": x}, cases)


def test_f32_products_are_not_quietly_rounded(device):
    a, identity = guarded(np.full((64, 64), 1 + 2**-12), "f32"), guarded(np.eye(64), "f32")
    check_expressions(device, {"a": a, "identity": identity}, {"dot(a, identity)": a}, threads=128)


def test_scalar_arguments_keep_their_values(device):
    source = """
    @launch(32)
    kernel test(F: tensor<f64>[5, 2], I: tensor<i64>[3, 2], h: f16, b: bf16, f: f32, d: f64, c: i8, n: i32, l: i64) {
      var ones: tile<f64>[2] = 1.0
      F[0, :] = h; F[1, :] = b; F[2, :] = f; F[3, :] = d; F[4, :] = ones * 0.1
      I[0, :] = c; I[1, :] = n; I[2, :] = l
    }"""
    for large in (5, 2**40):
        floats, integers = blank((5, 2), "f64"), blank((3, 2), "i64")
        launch(source, device, floats, integers, 3.5, -1.25, 0.1, 0.1, -7, -(2**31), large, grid=(1,))
        assert_same(floats, [[3.5], [-1.25], [float(np.float32(0.1))], [0.1], [0.1]])
        assert_same(integers, [[-7], [-(2**31)], [large]])


@pytest.mark.parametrize(
    ("m", "n", "k", "dtype"), [(1, 5, 17, "f16"), (5, 17, 1, "f16"), (17, 1, 5, "f32"), (64, 64, 16, "f16")]
)
def test_two_products_share_one_accumulator(device, data, m, n, k, dtype):
    source = f"""
    @launch(128)
    kernel test(A: tensor<{dtype}>[{m}, K], B: tensor<{dtype}>[K, {n}], C: tensor<f32>[{m}, {n}]) {{
      var acc = dot(A[:, 0 :+ {k}], B[0 :+ {k}, :])
      for k in range({k}, K, {k}) {{
        acc += dot(A[:, k :+ {k}], B[k :+ {k}, :])
      }}
      C[:, :] = acc
    }}"""
    a, b, c = data.whole((m, 4 * k), dtype), data.whole((4 * k, n), dtype), blank((m, n))
    launch(source, device, a, b, c, grid=(1,))
    assert_same(c, wide(a) @ wide(b))


@pytest.mark.parametrize("bands", [(20, 4), (17, 3)], ids=["20x4", "17x3"])
def test_ragged_bands_visit_every_tile_once(device, data, bands):
    source = """
    @launch(128)
    kernel test(A: tensor<f16>[M, K], B: tensor<f16>[N, K], C: tensor<f32>[M, N]) {
      let m = ctx.block.x * 64
      let n = ctx.block.y * 16
      var acc: tile<f32>[64, 16] = 0.0
      for k in range(0, K, 16) {
        acc += dot_t(A[m :+ 64, k :+ 16], B[n :+ 16, k :+ 16])
      }
      C[m :+ 64, n :+ 16] += acc + (ctx.block.x * 10 + ctx.block.y + ctx.blocks.x * 1000 + ctx.blocks.y * 100000)
    }"""
    m, n = 64 * bands[0], 16 * bands[1]
    a, b, c = data.whole((m, 16), "f16"), data.whole((n, 16), "f16"), data.whole((m, n))
    i, j = np.indices((m, n))
    want = c + wide(a) @ wide(b).T + i // 64 * 10 + j // 16 + bands[0] * 1000 + bands[1] * 100000
    launch(source, device, a, b, c)
    assert_same(c, want)


@pytest.mark.on("cuda")
def test_a_tall_grid_works(device):
    source = "@launch(32)\nkernel test(Y: tensor<i32>[N]) { Y[ctx.block.y :+ 1] = ctx.block.y }"
    y = blank(70000, "i32")
    launch(source, device, y)
    assert_same(y, np.arange(70000))


def test_tiles_too_big_for_the_chip_are_listed_against_its_limit():
    source = """
    @pipeline(8)
    kernel test(A: tensor<f16>[M, K], B: tensor<f16>[K, N], C: tensor<f16>[M, N]) {
      var acc: tile<f16>[256, 256] = 0.0
      for k in range(0, K, 128) {
        acc += dot(A[0 :+ 256, k :+ 128], B[k :+ 128, 0 :+ 256])
      }
      C[0 :+ 256, 0 :+ 256] = acc
    }"""
    with pytest.raises(phobos.CompileError, match=r"(?s)shared memory.*(232,?448|227 KB)"):
        kernel_of(source).compile(chip="sm_90a")


@pytest.mark.parametrize("dtype", ["f16", "f32"])
def test_a_conversion_is_a_value_even_if_it_changes_no_type(device, dtype):
    source = f"""
    kernel test(X: tensor<{dtype}>[4], Y: tensor<f32>[3, 4]) {{
      var t = X[:]
      t[0 :+ 2] = 5
      let (of_tile, of_slice) = (f32(t), f32(X[:]))
      let in_loop = f32(X[:])
      t[0 :+ 2] = 7
      for i in range(2) {{
        Y[2, :] = in_loop
        X[:] = 9
      }}
      Y[0, :] = of_tile
      Y[1, :] = of_slice
    }}"""
    y = blank((3, 4))
    launch(source, device, guarded(np.ones(4), dtype), y, grid=1)
    assert y.tolist() == [[5, 5, 1, 1], [1, 1, 1, 1], [1, 1, 1, 1]]


@pytest.mark.parametrize("device", ["sim:sm_103a", "sim:sm_121a"])
def test_a_maximum_on_chips_whose_max_takes_three_inputs(device, data):
    x = data.normal((4, 512))
    check_expressions(device, {"x": x}, {"rowmax(x)": x.max(axis=1, keepdims=True)})

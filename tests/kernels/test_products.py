"""Products of every type, size and orientation, alone and chained."""

import numpy as np
import pytest
from support.arrays import assert_close, assert_same, blank, guarded, masked_slice, wide
from support.launching import check_expressions, launch


def tiled_product(left, right, total, tile, threads, attributes=""):
    m, n, k = tile
    return f"""
    @launch({threads}) {attributes}
    kernel test(A: tensor<{left}>[M, K], B: tensor<{right}>[K, N], C: tensor<{total}>[M, N]) {{
      let m = ctx.block.x * {m}
      let n = ctx.block.y * {n}
      var acc: tile<{total}>[{m}, {n}] = 0
      for k in range(0, K, {k}) {{
        acc += dot(A[m :+ {m}, k :+ {k}], B[k :+ {k}, n :+ {n}])
      }}
      C[m :+ {m}, n :+ {n}] = acc
    }}"""


@pytest.mark.parametrize(
    ("left", "right", "total", "tile", "threads", "attributes"),
    [
        ("f16", "f16", "f32", (64, 64, 32), 128, ""),
        ("f16", "f16", "f32", (48, 40, 24), 96, ""),
        ("f16", "f16", "f32", (16, 8, 16), 32, "@pipeline(off)"),
        ("f16", "f16", "f32", (128, 64, 16), 1024, ""),
        ("f16", "f16", "f32", (64, 24, 128), 256, "@dynshared"),
        ("f16", "f16", "f16", (64, 32, 64), 128, "@pipeline"),
        ("bf16", "bf16", "f32", (64, 48, 32), 128, ""),
        ("i8", "i8", "i32", (64, 32, 64), 128, ""),
        ("i8", "i8", "i32", (20, 12, 40), 64, ""),
        ("f32", "f32", "f32", (64, 64, 8), 256, ""),
        ("f32", "f32", "f32", (33, 21, 13), 96, ""),
        ("f64", "f64", "f64", (32, 32, 8), 64, ""),
        ("f16", "f32", "f32", (32, 32, 16), 128, ""),
        ("f16", "bf16", "f32", (32, 32, 16), 32, ""),
        ("f32", "f32", "f32", (64, 64, 32), 128, "@tensorcore"),
        ("f32", "bf16", "f32", (64, 32, 32), 128, "@tensorcore"),
        ("f32", "f32", "f32", (64, 32, 32), 128, "@tensorcore(tf32)"),
    ],
    ids=lambda value: "x".join(map(str, value)) if isinstance(value, tuple) else None,
)
def test_a_tiled_product(device, data, left, right, total, tile, threads, attributes):
    largest = 127 if left == "i8" else 3
    a, b = data.whole((70, 144), left, -largest, largest), data.whole((144, 48), right, -largest, largest)
    c = blank((70, 48), total, frame=True)
    launch(tiled_product(left, right, total, tile, threads, attributes), device, a, b, c)
    assert_same(c, wide(a) @ wide(b))


@pytest.mark.parametrize(
    ("dtype", "shape", "threads"),
    [
        ("f16", (64, 32, 48), 128),
        ("f16", (7, 19, 3), 256),
        ("bf16", (32, 16, 16), 64),
        ("f32", (24, 40, 10), 96),
        ("f32", (1, 1, 100), 32),
        ("f64", (5, 9, 6), 64),
        ("i8", (64, 16, 32), 128),
    ],
    ids=lambda value: "x".join(map(str, value)) if isinstance(value, tuple) else None,
)
def test_either_side_transposed(device, data, dtype, shape, threads):
    m, n, k = shape
    a, b = data.whole((m, k), dtype), data.whole((k, n), dtype)
    want = (wide(a) @ wide(b)).astype({"i8": np.int32, "f64": np.float64}.get(dtype, np.float32))
    cases = {
        "dot(a, b)": want,
        "dot_t(a, bt)": want,
        "dot(transpose(at), b)": want,
        "dot_t(transpose(in_at[:, :]), transpose(in_b[:, :]))": want,
        "transpose(dot(bt, at))": want,
    }
    inputs = {"a": a, "b": b, "at": guarded(a.T), "bt": guarded(b.T)}
    check_expressions(device, inputs, cases, threads=threads)


@pytest.mark.parametrize(("dtype", "rows", "threads"), [("f16", 64, 128), ("f16", 20, 64), ("f32", 20, 64)])
def test_products_stand_anywhere_in_an_expression(device, data, dtype, rows, threads):
    inputs = {name: data.whole(shape, dtype, -2, 2) for name, shape in (("a", (rows, 16)), ("b", (16, 16)))}
    a, b = wide(inputs["a"]), wide(inputs["b"])
    ab = a @ b
    cases = {
        f"dot({dtype}(dot(a, b)), b)": ab @ b,
        f"dot(a, {dtype}(dot_t(b, b)))": a @ b @ b.T,
        f"dot(transpose({dtype}(dot(a, b))), a)": ab.T @ a,
        "dot(a + 1.0, tril(b)) - 2.0 * dot_t(a, b)": (a + 1) @ np.tril(b) - 2 * a @ b.T,
        "rowsum(dot(a, b) * a)": (ab * a).sum(1, keepdims=True),
        "rowargmax(dot(a, b))": ab.argmax(1, keepdims=True),
        "transpose(rowmax(transpose(dot(a, b))))": ab.max(0, keepdims=True),
        "cumsum(tril(dot(a, b)))": np.tril(ab).cumsum(0),
    }
    check_expressions(device, inputs, {text: np.float32(want) for text, want in cases.items()}, threads=threads)


def test_padding_is_neutral_after_elementwise_code(device, data):
    """Whatever pads these tiles to a tensor core's size has become infinite or NaN by the time it is used."""
    a, b = data.whole((5, 11), "f16", 1, 2), data.whole((11, 9), "f16", 1, 2)
    product = (2 / wide(a)) @ (2 / wide(b))
    cases = {
        "dot(2.0 / a, 2.0 / b)": product,
        "rowsum(1.0 / dot(a, b))": (1 / (wide(a) @ wide(b))).sum(1, keepdims=True),
        "rowmax(-dot(2.0 / a, 2.0 / b))": (-product).max(1, keepdims=True),
    }
    check_expressions(device, {"a": a, "b": b}, {text: np.float32(x) for text, x in cases.items()}, tolerance=1e-5)


@pytest.mark.parametrize(("attribute", "want"), [("", 2), ("(bf16)", 0), ("(tf32)", 2)])
def test_tensorcore_chooses_the_rounding(device, attribute, want):
    """The operands may be rounded, but no more coarsely than was allowed, and the sum stays in f32."""
    source = tiled_product("f32", "f32", "f32", (64, 16, 16), 128, f"@tensorcore{attribute}")
    large = 4096.0 if attribute == "" else 2.0**100  # beyond f16
    a, c = guarded(np.full((64, 16), large * (1 + want * 2**-11)), "f32"), blank((64, 16))
    launch(source, device, a, guarded(np.ones((16, 16)), "f32"), c)
    assert_same(c, 16 * wide(a))


def test_a_product_loop_can_end_early(device, data):
    source = """
    @launch(128)
    kernel test(A: tensor<f16>[M, K], B: tensor<f16>[K, 32], Keep: tensor<i32>[T, S], C: tensor<f32>[M, 32]) {
      let m = ctx.block.x * 64
      if ctx.block.x == 3 { return }
      var acc: tile<f32>[64, 32] = 0.0
      for step in range(S) {
        let keep = Keep[ctx.block.x, step]
        if keep < 0 { break }
        if keep == 0 { continue }
        acc += dot(A[m :+ 64, step * 32 :+ 32], B[step * 32 :+ 32, :])
      }
      C[m :+ 64, :] = acc
    }"""
    a, b, c = data.whole((256, 160), "f16"), data.whole((160, 32), "f16"), guarded(np.full((256, 32), 5), "f32")
    keep = guarded([[1, 1, 1, 1, 1], [0, 1, -1, 1, 1], [-1, 1, 1, 1, 1], [1, 1, 1, 1, 1]], "i32")
    launch(source, device, a, b, keep, c, grid=(4,))
    used = np.kron((keep > 0) & (np.minimum.accumulate(keep, 1) >= 0), np.ones((64, 32)))
    assert_same(c[:192], ((wide(a) * used) @ wide(b))[:192])
    assert_same(c[192:], 5)


def test_a_cta_computes_several_tiles(device, data):
    source = """
    @launch(128)
    kernel test(A: tensor<f16>[M, K], B: tensor<f16>[K, N], C: tensor<f16>[M, N]) {
      for m in range(ctx.block.x * 64, M, ctx.blocks.x * 64) {
        for n in range(0, N, 32) {
          var acc: tile<f32>[64, 32] = 0.0
          for k in range(0, K, 32) {
            acc += dot(A[m :+ 64, k :+ 32], B[k :+ 32, n :+ 32])
          }
          C[m :+ 64, n :+ 32] = acc
        }
      }
    }"""
    a, b, c = data.whole((150, 88), "f16"), data.whole((88, 72), "f16"), blank((150, 72), "f16")
    launch(source, device, a, b, c, grid=(2,))
    assert_same(c, wide(a) @ wide(b))


def test_operands_at_negative_and_unaligned_offsets(device, data):
    source = """
    @launch(128)
    kernel test(X: tensor<f16>[L, C], W: tensor<f16>[3, C, 32], Y: tensor<f32>[L, 32], shift: i32) {
      let at = ctx.block.x * 64
      var acc: tile<f32>[64, 32] = 0.0
      for tap in range(3) {
        acc += dot(X[at + tap - 1 :+ 64, shift :+ 32], W[tap, 0 :+ 32, :])
      }
      Y[at :+ 64, :] = acc
    }"""
    x, w = data.whole((100, 32), "f16", frame=True), data.whole((3, 32, 32), "f16")
    for shift in (0, 3, -8):
        y = blank((100, 32))
        launch(source, device, x, w, y, shift)
        assert_same(y, sum(wide(masked_slice(x, (tap - 1, shift), x.shape)) @ wide(w[tap]) for tap in range(3)))


@pytest.mark.parametrize("dtype", ["f16", "f32"])
def test_a_state_feeds_the_next_iterations_product(device, data, dtype):
    """Linear attention: the accumulator of one product is the right operand of another."""
    source = f"""
    @launch(128)
    kernel test(Q: tensor<{dtype}>[N, 16], K: tensor<{dtype}>[N, 16], V: tensor<{dtype}>[N, 16],
                O: tensor<f32>[N, 16]) {{
      var state: tile<f32>[16, 16] = 0.0
      for at in range(0, N, 64) {{
        let q = Q[at :+ 64, :]
        let k = K[at :+ 64, :]
        let v = V[at :+ 64, :]
        O[at :+ 64, :] = dot(q, {dtype}(state)) + dot({dtype}(tril(dot_t(q, k))), v)
        state += dot(transpose(k), v)
      }}
    }}"""
    q, k, v = (data.whole((150, 16), dtype, -2, 2) for _ in range(3))
    o = blank((150, 16))
    launch(source, device, q, k, v, o, grid=(1,))
    assert_same(o, np.tril(wide(q) @ wide(k).T) @ wide(v))


def test_a_matrix_times_a_vector(device, data):
    a, x, y = data.normal((50, 300)), data.normal((300, 1)), blank((50, 1))
    launch(tiled_product("f32", "f32", "f32", (32, 1, 64), 128), device, a, x, y)
    assert_close(y, wide(a) @ wide(x), 1e-5)

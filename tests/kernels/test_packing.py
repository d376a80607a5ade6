"""`unpack`, `pack`, `bitcast` between widths, and the operations on the bytes of words."""

from typing import Annotated

import ml_dtypes
import numpy as np
import pytest
from support.arrays import TYPES, assert_same, blank, guarded
from support.checking import assert_refused
from support.launching import check_expressions, launch

import phobos
import phobos.lang as ph
from phobos import quant

E2M1 = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def any_bits(data, shape, name):
    dtype = np.dtype(TYPES[name])
    return guarded(np.frombuffer(data.rng.bytes(np.prod(shape) * dtype.itemsize), dtype).reshape(shape))


def unpacked(words, field, axis=-1):
    count, words = int(field[1]), np.ascontiguousarray(np.moveaxis(words, axis, -1))
    bits = np.unpackbits(words.view(np.uint8), -1, bitorder="little").reshape(*words.shape[:-1], -1, count)
    weights = 1 << np.arange(count)
    weights[-1] *= -1 if field[0] == "i" else 1
    codes = np.moveaxis(bits @ weights, -1, axis).astype(np.int32)
    return E2M1[codes] if field[0] == "f" else codes


def test_unpack_and_pack_reverse_each_other(device, data):
    inputs = {
        "a": any_bits(data, (4, 16), "u8"),
        "b": any_bits(data, (3, 5), "i32"),
        "c": any_bits(data, (2, 3, 4), "i16"),
        "d": any_bits(data, (6,), "i64"),
        "e": any_bits(data, (2, 8), "u32"),
    }
    cases = {}
    for name, field, axis, word in [
        ("a", "u4", -1, "u8"),
        ("a", "f4e2m1", 0, "u8"),
        ("b", "i4", 0, "i32"),
        ("b", "f4e2m1", 1, "i32"),
        ("c", "i2", 1, "i16"),
        ("d", "u2", 0, "i64"),
        ("e", "u1", -1, "u32"),
    ]:
        call = f"unpack<axis {axis}>({name}, {field})"
        cases |= {
            call: unpacked(inputs[name], field, axis),
            f"pack<axis {axis}>({call}, {field}, {word})": inputs[name],
        }
    check_expressions(device, inputs, cases)


def test_pack_rounds_to_nearest_even_and_saturates(device, data):
    ties = np.arange(-64, 64, dtype=np.float32) / 4
    edges = np.resize(np.array([np.inf, -np.inf, 1e30, -1e30, -0.0, 1e-45, -1e-45, 0.1], np.float32), 128)
    x = guarded([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), edges])
    n = guarded(np.resize([-(2**40), -9, -8, 7, 8, 15, 16, 2**32], (1, 16)), "i64")
    nearest = x.clip(-6, 6).astype(ml_dtypes.float4_e2m1fn).astype(np.float32)
    cases = {
        "unpack(pack(x, i4, i8), i4)": np.rint(x).clip(-8, 7),
        "unpack(pack(x, u2, u16), u2)": np.rint(x).clip(0, 3),
        "bitcast(unpack(pack(x, f4e2m1, i32), f4e2m1), i32)": nearest.view(np.int32),
        "unpack(pack(f64(x), f4e2m1, u8), f4e2m1)": nearest,
        "unpack(pack(x > 1.0, u1, u8), u1)": (x > 1).astype(np.int32),
        "unpack(pack(n, u4, u8), u4)": n.clip(0, 15),
        "unpack(pack(f32(n) * 0.0 * inf, i4, u8), i4)": 0 * n,
        "unpack(pack(f32(n) * 0.0 * inf, f4e2m1, u8), f4e2m1)": 0 * n + 6,
    }
    check_expressions(device, {"x": x, "n": n}, cases)


def test_bitcast_rescales_the_last_axis(device, data):
    inputs = {"a": any_bits(data, (4, 32), "u8"), "h": data.normal((3, 8), "f16"), "d": data.normal((2, 2, 3), "f64")}
    pairs = [("a", "i16"), ("a", "u32"), ("a", "i64"), ("h", "f32"), ("h", "i8"), ("d", "u32"), ("d", "bf16")]
    cases = {f"bitcast({name}, {to})": inputs[name].view(TYPES[to]) for name, to in pairs}
    cases["dequant(BF16, a)"] = quant.dequantize("BF16", inputs["a"])
    assert_same(cases["dequant(BF16, a)"], inputs["a"].view(TYPES["bf16"]))
    check_expressions(device, inputs, cases)


def test_byteperm_and_dp4a_take_tiles(device, data):
    x, y, selector = any_bits(data, (4, 32), "i32"), any_bits(data, (1, 32), "u32"), any_bits(data, (4, 1), "i32")
    left, right = (np.broadcast_to(side, x.shape)[..., None].copy().view(np.int8) for side in (x, y))
    picks = selector[..., None] >> np.arange(0, 16, 4) & 7
    cases = {
        "dp4a(x, y, s)": (left.astype(np.int32) * right).sum(-1, np.int32) + selector,
        "byteperm(x, y, s)": np.take_along_axis(np.dstack([left, right]), picks, -1).copy().view(np.int32)[..., 0],
        "byteperm(x, 0, 0x0123)": x.byteswap(),
    }
    check_expressions(device, {"x": x, "y": y, "s": selector}, cases)


@ph.kernel
def mx_linear(
    X: Annotated[ph.Tensor, ph.bf16, "M K"],
    W: Annotated[ph.Tensor, ph.u8, "N K//2"],
    S: Annotated[ph.Tensor, ph.f8e8m0, "N K//32"],
    Y: Annotated[ph.Tensor, ph.f32, "M N"],
) -> None:
    n = ph.ctx.block.x * 64
    acc = ph.zeros((16, 64))
    for k in range(0, X.shape[1], 128):
        w = ph.unpack(W[n : n + 64, k // 2 : k // 2 + 64], ph.f4e2m1, axis=1).reshape(64, 4, 32)
        scaled = w * S[n : n + 64, k // 32 : k // 32 + 4].reshape(64, 4, 1)
        acc += X[0:16, k : k + 128] @ scaled.reshape(64, 128).to(ph.bf16).T
    Y[0:16, n : n + 64] = acc


def test_a_product_with_mxfp4_weights_in_python(device, data):
    x, w, y = data.whole((5, 192), "bf16"), any_bits(data, (70, 96), "u8"), blank((5, 70))
    exponents = data.whole((70, 6), "i32")
    launch(mx_linear, device, x, w, guarded(2.0**exponents, "f8e8m0"), y)
    assert_same(y, x.astype(np.float64) @ (unpacked(w, "f4e2m1") * np.repeat(2.0**exponents, 32, 1)).T)


@pytest.mark.parametrize("field", ["i4", "f4e2m1"])
def test_a_gradient_passes_by_unpacked_weights(data, field):
    kernel = phobos.parse(f"""
    kernel test(X: tensor<f32>[M, K], W: tensor<u8>[N, K / 2], Y: tensor<f32>[M, N]) {{
      let m = ctx.block.x * 16
      let n = ctx.block.y * 16
      var acc: tile<f32>[16, 16] = 0.0
      for k in range(0, K, 32) {{ acc += dot_t(X[m :+ 16, k :+ 32], f32(unpack(W[n :+ 16, k / 2 :+ 16], {field}))) }}
      Y[m :+ 16, n :+ 16] = acc
    }}""").test
    x, w, dy = data.whole((20, 48)), any_bits(data, (18, 24), "u8"), data.whole((20, 18))
    _, pullback = phobos.vjp(kernel, x, w, wrt=("X",), device="cpu")
    assert_same(pullback(dy)[0], dy @ unpacked(w, field))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("let q = unpack(t, u4)", "`unpack` takes integers, but `t` is an `f32` tile"),
        ("let q = unpack(n, u4)", "`unpack` takes a tile"),
        ("let q = unpack(i32(t), u8)", "takes a type of field second, but `u8` is a type"),
        ("let q = unpack<axis 2>(i32(t), u4)", "has no axis 2"),
        ("let q = pack<axis 0>(t, u1, i32)", "joins 32 elements into one of 32 bits, but `t` is [8, 16]"),
        ("let q = pack(t, u4, f32)", "`pack` makes integers"),
        ("let q = bitcast(B[0 :+ 2, 0 :+ 6], f32)", "joins 4 elements into one of 32 bits"),
        ("let q = bitcast(a, f16)", "of 32 bits, and `f16` has 16"),
        ("let q = bitcast(t > 0, u8)", "`bitcast` takes and gives numbers"),
        ("var q: tile<u4>[4, 4]", "read them as in `unpack(t, u4)`"),
        ("let q = dp4a(t, 1, 0)", "`dp4a` takes integers"),
    ],
)
def test_mistakes(body, message):
    assert_refused(body, message)

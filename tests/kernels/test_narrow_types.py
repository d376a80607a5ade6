"""`i16` and `f8e8m0`."""

import numpy as np
import pytest
from support.arrays import TYPES, assert_same, blank, guarded
from support.launching import check_expressions, launch

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def test_i16_wraps_like_the_other_integers(device, data):
    a, b = (data.whole((8, 32), "i16", -(2**15), 2**15 - 1) for _ in range(2))
    a[0, :2] = -(2**15), 2**15 - 1
    c, wide = data.whole((8, 32), "i8", -128, 127), a.astype(np.int32)
    cases = {
        "i32(a * b + 7)": np.int32(a * b + np.int16(7)),
        "abs(a) >> 3 ^ -b": np.abs(a) >> 3 ^ -b,
        "i32(-a)": np.int32(-a),
        "i32(where(a < 0, -a, a))": np.int32(np.abs(a)),
        "i32(a * c)": np.int32(a * c),
        "a / 5 + a % 7": np.trunc(a / 5).astype(np.int16) + np.fmod(a, 7),
        "where(a < 40000 && a > c, a, b)": np.where(a > c, a, b),
        "rowsum(a)": wide.sum(1, np.int32, keepdims=True),
        "rowmax(a)": a.max(1, keepdims=True),
        "rowargmax(a)": np.int32(a.argmax(1, keepdims=True)),
        "dot_t(a, c)": wide @ c.T,
        "transpose(a)": a.T,
        "i16(f32(a) * 1.5)": np.trunc(a * 1.5).clip(-(2**15), 2**15 - 1).astype(np.int16),
        "bf16(a)": a.astype(TYPES["bf16"]),
    }
    check_expressions(device, {"a": a, "b": b, "c": c}, cases)


def test_every_f8e8m0_reads_as_its_power_of_two(device):
    s = guarded(np.arange(256, dtype=np.uint8).view(TYPES["f8e8m0"]).reshape(4, 64))
    powers = np.float32([*(2.0 ** np.arange(-127, 128)), np.nan]).reshape(4, 64)
    with_fewer_exponents = np.where(powers > 65504, 2.0**127, np.where(powers < 2.0**-24, 2.0**-127, powers))
    cases = {
        "s * 0.5": powers / 2,
        "bf16(s)": powers.astype(TYPES["bf16"]),
        "f32(f8e8m0(f16(s)))": np.float32(with_fewer_exponents),
        "f32(sort<axis 0, descending>(s))": powers[::-1],
        "dot_t(f32(s[1:2, :]), f32(f16(s[1:2, :] * 0.0 + where(iota(1) == 0, 1.0, 0.0))))": powers[1:2, :1],
        "rowmax(s)": np.fmax.reduce(powers, 1, keepdims=True),
    }
    check_expressions(device, {"s": s}, cases)


def test_f8e8m0_takes_the_nearest_power_of_two_to_the_magnitude(device):
    least = 2.0**-127
    codes = {0: 0, 1e-45: 0, 1.49 * least: 0, 1.5 * least: 1, 2.99 * least: 1, 1: 127, 1.4999999: 127, 1.5: 128}
    codes |= {3: 129, -8: 130, 3e38: 254, np.inf: 254, np.nan: 255}
    want = np.uint8([*codes.values()])
    cases = {"bitcast(f8e8m0(x), u8)": want, "bitcast(f8e8m0(f64(x) * 1.000000000001), u8)": want}
    check_expressions(device, {"x": guarded([*codes], "f32")}, cases)


def test_scalars_and_edges(device):
    source = """
    kernel test(S: tensor<f8e8m0>[N], H: tensor<i16>[N], Y: tensor<f32>[3, 4], s: f8e8m0, h: i16) {
      Y[0, :] = S[0 :+ 4]
      Y[1, :] = H[0 :+ 4] + h
      Y[2, :] = S[1] * s + f32(H[1])
    }"""
    y = blank((3, 4))
    launch(source, device, guarded([1, 8], "f8e8m0"), guarded([3, -300], "i16"), y, 0.25, -1000, grid=(1,))
    assert_same(y, [[1, 8, 2.0**-127, 2.0**-127], [-997, -1300, -1000, -1000], [-298] * 4])

"""`permute`, `flip`, `concat`, tiles of a given shape, and slices of computed tiles of any rank."""

import numpy as np
import pytest
from support.arrays import assert_same, blank, wide
from support.checking import assert_refused
from support.launching import check_expressions, launch
from support.python import define


@pytest.mark.parametrize(("shape", "dtype", "threads"), [((4, 8, 16), "f16", 64), ((3, 5, 6), "f64", 32)])
def test_axes_are_permuted(device, data, shape, dtype, threads):
    x = data.whole(shape, dtype)
    cases = {
        "permute(x, 2, 0, 1)": x.transpose(2, 0, 1),
        "permute(x + x, 1, -1, 0)": (x + x).transpose(1, 2, 0),
        "permute(permute(x - x[0, :, :], 1, 0, 2), 0, 2, 1)": (x - x[0]).transpose(1, 2, 0),
        "permute(x[:, 1, :] + x[:, 2, :], 1, 2, 0)": (x[:, 1:2] + x[:, 2:3]).transpose(1, 2, 0),
    }
    check_expressions(device, {"x": x}, cases, threads=threads)


@pytest.mark.parametrize(
    ("shape", "dtype", "threads"),
    [
        ((4, 4, 64), "f16", 64),  # registers, lanes and warps each have an axis
        ((2, 3, 200), "i8", 64),  # padding
        ((3, 5, 7), "f64", 96),
        ((1, 1, 512), "f32", 128),
    ],
)
def test_any_axis_is_flipped(device, data, shape, dtype, threads):
    x = data.whole(shape, dtype)
    cases = {f"flip<axis {axis}>(x)": np.flip(x, axis) for axis in (0, 1, -1)}
    cases["flip<axis 0, axis 2>(flip<axis 0>(-x)) + x"] = x - np.flip(x, 2)
    check_expressions(device, {"x": x}, cases, threads=threads)


@pytest.mark.parametrize(("shape", "threads"), [((2, 8, 32), 64), ((3, 5, 6), 32)])
def test_tiles_are_joined(device, data, shape, threads):
    x, y = data.whole(shape, "f32"), data.whole(shape, "f16")
    cases = {f"-concat<axis {axis}>(x, y, x)": -np.concatenate([x, y, x], axis) for axis in (0, 1, -1)}
    cases["concat<axis 0>(concat<axis 0>(x[1, :, :], x), y)"] = np.concatenate([x[1:2], x, y])
    cases["concat<axis 2>(x[:, :, 1:], x[:, :, :1])"] = np.roll(x, -1, 2)
    cases["where(concat<axis 1>(x > 0.0, y > 0.0), 1, 0)"] = (np.concatenate([x, y], 1) > 0).astype(np.int32)
    columns = ", ".join(f"reshape({name}, {x.size}, 1)" for name in "xy")
    cases[f"reshape(concat<axis 1>({columns}), {2 * x.size})"] = np.stack([x, y], -1).ravel()
    check_expressions(device, {"x": x, "y": y}, cases, threads=threads)


def test_the_result_of_a_dot_is_rearranged(device, data):
    a, b = data.whole((32, 16), "f16"), data.whole((16, 16), "f16")
    c = (wide(a) @ wide(b)).astype(np.float32)
    cases = {
        "flip<axis 0, axis 1>(dot(a, b))": c[::-1, ::-1],
        "-concat<axis 1>(dot(a, b), 2.0 * dot(a, b))": -np.hstack([c, 2 * c]),
        "permute(reshape(dot(a, b), 2, 16, 16), 1, 0, 2)": c.reshape(2, 16, 16).transpose(1, 0, 2),
        "dot(concat<axis 1>(a, a), concat<axis 0>(b, b))": 2 * c,
    }
    check_expressions(device, {"a": a, "b": b}, cases)


def test_tiles_are_made_and_expressions_sliced(device, data):
    x = data.whole((2, 8, 32), "f32")
    cases = {
        "arange(5) * 2": np.arange(5, dtype=np.int32) * 2,
        "concat<axis 0>(zeros(i32, 3), full(7, 2), arange(2))": np.array([0, 0, 0, 7, 7, 0, 1], np.int32),
        "full(x[0, 0, 1], 2, 3) + zeros(f16, 4, 1, 1)": np.full((4, 2, 3), x[0, 0, 1]),
        "sort<axis 1>(zeros(f32, 8, 32), x[1, :, :])[1]": x[1],
        "(x + 1.0)[1, :, :]": x[1:] + 1,
        "(x * x)[:, 4:, 16:][1, :, 3]": (x * x)[1:, 4:, 19:20],
        "transpose((x + x)[0, 2:6, :])": 2 * x[0, 2:6].T,
    }
    check_expressions(device, {"x": x}, cases)


def test_a_tile_of_three_axes_is_assigned_in_parts(device, data):
    source = """
    @launch(32)
    kernel test(X: tensor<f32>[4, 8, 16], Y: tensor<f32>[4, 8, 16], n: i32) {
      var t = X[:, :, :]
      for i in range(n) {
        t[1, :, :] += t[0, :, :]
        t[2:, :, 8:] = permute(t[:2, :, :8], 0, 2, 1) + t[2:, :, 8:]
      }
      Y[:, :, :] = t
    }"""
    x, y = data.whole((4, 8, 16), "f32"), blank((4, 8, 16))
    launch(source, device, x, y, 2, grid=(1,))
    for _ in range(2):
        x[1] += x[0]
        x[2:, :, 8:] += x[:2, :, :8].transpose(0, 2, 1)
    assert_same(y, x)


def test_python_spells_them_as_functions_and_methods(device, data):
    module = define("""
    @ph.kernel
    def test(X: Annotated[ph.Tensor, ph.f32, "2 3 4"], Y: Annotated[ph.Tensor, ph.f32, "16 2 3"]) -> None:
        x = X[:, :, :]
        a, b = ph.permute(x, 2, 0, 1), x.flip(-1).permute((2, 0, 1))
        c = ph.flip(x, axis=(0, 1)).transpose(0, 2).transpose(1, 2)
        Y[:, :, :] = ph.concat(ph.cat([a, b], dim=0), ph.concat((c, a), axis=0), axis=0)
    """)
    x, y = data.whole((2, 3, 4), "f32"), blank((16, 2, 3))
    launch(module.test, device, x, y, grid=(1,))
    assert_same(y, np.concatenate([x, x[..., ::-1], x[::-1, ::-1], x], 2).transpose(2, 0, 1))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("let u = permute(t, 0, 0)", "`permute` takes each axis once, but is given 0, 0"),
        ("let u = permute(t, 1)", "`t` is [8, 16]: name all of 0 to 1"),
        ("let u = permute(t, 2, 0)", "`t` is [8, 16], which has no axis 2"),
        ("let u = permute(t, n, 0)", "an axis must be a constant"),
        ("let u = flip(t)", "`flip` takes at least one axis"),
        ("let u = flip<axis -3>(t)", "which has no axis -3"),
        ("let u = concat(t, t)", "`concat` takes one axis"),
        ("let u = concat<axis 0>(t, H[:, :])", "`t` is [8, 16] and `H[:, :]` is [64, 64], which differ on axis 1"),
        ("let u = concat<axis 0>(t, a)", "`concat` takes tiles, but `a` is an `f32` scalar"),
        ("let u = concat<axis 0>(t, t > 0.0)", "is a `bool`"),
        ("let u = zeros(8, 8)", "`zeros` takes a type"),
        ("let u = zeros(f32, 0)", "sizes must be positive"),
        ("let u = full(t, 8)", "`full` takes a scalar"),
        ("let u = arange(n)", "known only at run time"),
    ],
)
def test_a_wrong_call_is_refused(body, message):
    assert_refused(body, message)


@pytest.mark.parametrize("bits", [32, 64])
@pytest.mark.on("cpu", "cuda")
def test_full_keeps_an_integer_that_no_i32_holds(device, bits):
    fills = {
        "4000000000": 4_000_000_000,
        "-2 * 2000000000": -4_000_000_000,
        "1 << 40": 2**40,
        "-2147483647 - 1": -(2**31),
    }
    lines = "\n".join(f"Y[{row}, :] = full({text}, 2) / 2" for row, text in enumerate(fills))
    y = np.zeros((4, 2), np.int64)
    launch(f"@index_bits({bits}) kernel test(Y: tensor<i64>[4, 2]) {{\n{lines}\n}}", device, y, grid=(1,))
    assert y.tolist() == [[fill // 2] * 2 for fill in fills.values()]

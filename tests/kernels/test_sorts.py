"""`sort`, `argsort`, `take` and `topk`, against Python's own stable sort and NumPy."""

import math
import re
import warnings

import numpy as np
import pytest
from support.arrays import assert_same, blank
from support.checking import assert_refused
from support.launching import check_expressions, kernel_of, launch, tensor_type
from support.lowering import jobs_of, verified_gpu_ir
from support.python import define

from phobos.codegen import translate
from phobos.compiler import compile_gpu_ir
from phobos.diagnostics import CompileError, Source
from phobos.dtypes import DTYPES
from phobos.ir.text import module_text


def awkward(data, dtype, shape):
    """Many ties, among them the type's extremes."""
    kind = DTYPES[dtype]
    if kind.is_float:
        special = [0.0, -0.0, math.nan, -math.nan, math.inf, -math.inf, kind.largest, -kind.largest, 1e-42, 1.0, -1.0]
        common = data.rng.normal(size=shape)
    else:
        limits = np.iinfo(kind.numpy)
        special = [limits.min, limits.max, 0, 1, limits.max - 1]
        common = data.rng.integers(limits.min, limits.max, shape)
    return np.where(data.rng.random(shape) < 0.4, data.rng.choice(special, shape), common).astype(kind.numpy)


def stable_order(keys, axis, descending=False, nan=1):
    """A NaN is above all numbers, or with `nan=-1` below."""

    def order(line):
        numbers = line.tolist() if line.dtype.kind in "iub" else line.astype(float).tolist()
        ranks = [(nan, 0) if number != number else (0, number) for number in numbers]
        return sorted(range(len(line)), key=ranks.__getitem__, reverse=descending)

    return np.apply_along_axis(order, axis, keys).astype(np.int32)


def assert_identical(got, want):
    """The sign of a zero counts too."""
    assert_same(got, want)
    assert_same(np.signbit(got.astype(float)) & (got == 0), np.signbit(want.astype(float)) & (want == 0))


@pytest.mark.parametrize(
    ("dtype", "shape", "axis", "descending", "threads"),
    [
        ("f32", (2, 256), 1, False, 64),  # a line in each warp
        ("f32", (1, 700), -1, True, 128),  # across warps, with padding
        ("f16", (1, 288), 1, True, 96),  # three warps, of three registers
        ("bf16", (37, 6), 0, False, 64),
        ("f64", (1, 100), 1, True, 64),
        ("i64", (3, 20), 1, False, 32),
        ("i32", (3, 5, 8), 1, True, 64),
        ("u32", (16, 7), 1, False, 64),
        ("u8", (130,), 0, True, 64),
        ("i8", (9, 1, 4), 0, False, 32),
        ("f8e4m3", (2, 33), 1, False, 32),
        ("f32", (4, 1), 1, False, 32),
    ],
)
def test_sort_is_stable(device, data, dtype, shape, axis, descending, threads):
    keys, values = awkward(data, dtype, shape), data.rng.normal(size=shape).astype(np.float16)
    outputs = blank(shape, keys.dtype), blank(shape, "f16"), blank(shape, "i32")
    types = [tensor_type(array) for array in (keys, values, *outputs)]
    whole, options = ", ".join(":" * len(shape)), f"axis {axis}{', descending' * descending}"
    source = f"""@launch({threads})
    kernel test({", ".join(f"{name}: {kind}" for name, kind in zip("KVABC", types, strict=True))}) {{
      (A[{whole}], B[{whole}]) = sort<{options}>(K[{whole}], V[{whole}])
      C[{whole}] = argsort<{options}>(K[{whole}])
    }}"""
    launch(source, device, keys, values, *outputs, grid=(1,))
    order = stable_order(keys, axis, descending)
    assert_same(outputs[2], order)
    assert_identical(outputs[0], np.take_along_axis(keys, order, axis))
    assert_same(outputs[1], np.take_along_axis(values, order, axis))


def test_integers_alone_and_values_that_broadcast(device, data):
    t, u = awkward(data, "i32", (1, 150)), awkward(data, "u16", (5, 6))
    cases = {
        "sort(t)": np.sort(t),
        "argsort<descending>(t > 0)": stable_order(t > 0, 1, descending=True),
        "sort<axis 0, descending>(u)": np.sort(u, 0)[::-1],
        "sort<axis 0>(u, iota(0) * 2)[1]": stable_order(u, 0) * 2,
    }
    check_expressions(device, {"t": t, "u": u}, cases)


def taken(t, positions, axis):
    size = t.shape[axis]
    is_inside = (positions >= -size) & (positions < size)
    return np.where(is_inside, np.take_along_axis(t, np.where(is_inside, positions, 0), axis), 0).astype(t.dtype)


def test_take_counts_from_the_end_and_gives_zero_outside(device, data):
    def positions(size, *shape):
        return data.rng.integers(-size - 3, size + 3, shape, np.int32)

    inputs = {
        "t": data.rng.normal(size=(6, 40)).astype(np.float32),
        "i": positions(40, 6, 9),
        "j": positions(6, 11, 40),
    }
    inputs |= {"table": awkward(data, "f16", (1, 16)), "k": positions(16, 8, 24)}
    inputs |= {"cube": awkward(data, "i64", (3, 5, 4)), "m": positions(5, 3, 2, 1)}
    inputs |= {"far": np.int64([[2**32, -(2**32) - 1, 2**63 - 1, -(2**63), -1, 3]]), "big": np.uint32([[2**32 - 1, 2]])}
    t, i, j, table, k, cube, m, far, big = inputs.values()
    cases = {
        "take<axis 1>(t, i)": taken(t, i, 1),
        "take<axis 0>(t, j)": taken(t, j, 0),
        "take(table, k)": taken(table, k, 1),
        "take<axis 0>(table, k[:, 0 :+ 16] / 8)": taken(table, np.int32(k[:, :16] / 8), 0),
        "take<axis -2>(cube, m)": taken(cube, m, 1),
        "take(t, far)": taken(t, far, 1),
        "take(t, big)": taken(t, np.int64(big), 1),
        "take<axis 0>(t, -2)": t[4:5],
        "take(t, 39 - iota(1))": t[:, ::-1],
    }
    check_expressions(device, inputs, cases)


@pytest.mark.parametrize(
    ("dtype", "rows", "length", "k", "threads"),
    [
        ("f32", 1, 1000, 50, 256),  # bisection, by the whole CTA
        ("f32", 2, 400, 40, 32),  # two lines in a thread, and more keys wanted than there are threads
        ("bf16", 3, 2048, 9, 192),  # teams that share their barriers
        ("i32", 8, 264, 5, 64),  # teams that share a warp
        ("f32", 4, 60, 2, 64),  # passes
        ("f64", 1, 300, 3, 96),
        ("f32", 2, 40, 17, 64),  # a network
        ("f32", 2, 5, 8, 32),  # more than there are
    ],
)
def test_topk(device, data, dtype, rows, length, k, threads):
    rising = np.broadcast_to(np.arange(length), (rows, length))
    blocks = [awkward(data, dtype, (rows, length)), data.rng.normal(size=(rows, length)) * 100, rising, 0 * rising]
    if dtype != "i32":
        blocks.append(np.where(rising % 97 == 3, -np.inf, np.nan))
    t = np.concatenate([block.astype(blocks[0].dtype) for block in blocks])
    values, columns, left = blank((len(t), k), dtype), blank((len(t), k), "i32"), t.copy()
    source = f"""@launch({threads})
    kernel test(T: {tensor_type(t)}, V: {tensor_type(values)}, C: {tensor_type(columns)}) {{
      let r = ctx.block.x * {rows}
      var t = T[r :+ {rows}, :]
      topk(V[r :+ {rows}, :], C[r :+ {rows}, :], t)
      T[r :+ {rows}, :] = t
    }}"""
    launch(source, device, left, values, columns, grid=(len(blocks),))
    order = stable_order(t, 1, descending=True, nan=-1)[:, :k]
    assert_same(columns[:, :length], order)
    assert_identical(values[:, :length], np.take_along_axis(t, order, 1))
    assert (columns[:, length:] == length - 1).all() and (values[:, length:] == -np.inf).all()
    np.put_along_axis(t, order, -(2**31) if dtype == "i32" else -1e30, 1)
    assert_same(left, t)


@pytest.mark.parametrize("k", [0, 3, 64, 65, 83])
def test_topk_with_a_length_that_is_known_at_run_time(device, data, k):
    source = """@launch(32)
    kernel test(T: tensor<f32>[2, 80], V: tensor<f32>[2, 90], C: tensor<i32>[2, 90], k: i32) {
      topk(V[:, 1 :+ k], C[:, 1 :+ k], T[:, :])
    }"""
    t, values, columns = awkward(data, "f32", (2, 80)), np.zeros((2, 90), np.float32), np.zeros((2, 90), np.int32)
    launch(source, device, left := t.copy(), values, columns, k, grid=(1,))
    order = stable_order(t, 1, descending=True, nan=-1)[:, :k]

    def padded(first, fill):
        return np.pad(np.pad(first, [(0, 0), (0, max(0, k - 80))], constant_values=fill), [(0, 0), (1, 89 - k)])

    assert_same(values, padded(np.take_along_axis(t, order, 1), -np.inf))
    assert_same(columns, padded(order, 79))
    np.put_along_axis(t, order, -1e30, 1)
    assert_same(left, t)


def test_in_python(device, data):
    kernel = define("""
@ph.kernel
@ph.launch(32)
def k(X: Annotated[ph.Tensor, "T", "6 9"], Y: Annotated[ph.Tensor, "T", "4 6 9"]) -> None:
    x = X[:, :]
    keys, places = x.sort(dim=0, descending=True)
    Y[0, :, :] = keys
    Y[1, :, :] = x.take_along_dim(places, dim=0)
    Y[2, :, :] = ph.sort(-x, x, axis=0)[1]
    Y[3, :, :] = ph.take(x, ph.argsort(x, axis=0, descending=True), axis=0)
""").k
    kernel[1](x := data.normal((6, 9)), y := blank((4, 6, 9)), device=device)
    assert_same(y, [np.sort(x, 0)[::-1]] * 4)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("t = sort<axis 2>(t)", "`t` is [8, 16], which has no axis 2"),
        ("t = sort<axis 0, axis 1>(t)", "`sort` takes one axis"),
        ("t = sort(a)", "`sort` takes a tile"),
        ("let (x, y) = sort(t, H[:, :])", "but it is [64, 64] and `t` is [8, 16]"),
        ("let (x, y) = sort(t)", "this assigns 2 names"),
        ("t = take(t, t)", "must be integers"),
        ("t = take<axis 0>(t, B[:, :])", "differ on another axis than 0"),
    ],
)
def test_a_mistake(line, message):
    assert_refused(line, message)


@pytest.mark.parametrize(("row", "is_spoiled"), [("X[:, 0 :+ 8]", True), ("window(X[:, :], inf)[:, 0 :+ 8]", False)])
def test_cpu_warns_of_fill_that_is_sorted_among_the_elements(row, is_spoiled):
    source = f"kernel test(X: tensor<f32>[1, N], Y: tensor<f32>[1, N]) {{ Y[:, 0 :+ 8] = sort({row}) }}"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        kernel_of(source)[1](np.float32([[3, 1, 2]]), blank((1, 3)), device="cpu")
    assert ["is sorted among real elements" in str(found.message) for found in caught] == [True] * is_spoiled


MIXED = """@launch(64)
kernel test(X: tensor<f32>[1, 512], V: tensor<f32>[1, K], C: tensor<i32>[1, K], Y: tensor<f32>[1, 512]) {
  var x = X[:, :]
  Y[:, :] = sort(x, exp(x))[1] + take(X[:, 0 :+ 8], i32(x))
  topk(V[:, :], C[:, :], x)
}"""


def test_the_gpu_ir_parses_back_and_is_verified():
    text = module_text(module := verified_gpu_ir(jobs_of(MIXED.replace("K", "9"), "sm_80"), "sm_80"), places=True)
    assert compile_gpu_ir(Source("test.mlir", text)).ptx == translate(module).ptx
    with pytest.raises(CompileError, match=r"`tile.sort` is not valid: it needs a `pgpu.buffer` of \d+ bytes"):
        compile_gpu_ir(Source("test.mlir", re.sub(r"(tile.sort .*?), pgpu.buffer = #[^>]*>", r"\1", text)))


def test_explain_names_the_methods_and_a_launch_fixes_the_extent_that_topk_wants():
    args = blank((1, 512)), blank((1, 9)), blank((1, 9), "i32"), blank((1, 512))
    report = str(kernel_of(MIXED).prepare(*args, grid=(1,), device="sim:sm_80").explain())
    for words in "by a network", "bisects for the first 9", "by 1 shuffle for each", "for a `take`":
        assert words in " ".join(report.split())

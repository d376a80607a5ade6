"""Dots by `tcgen05`, in the simulator, which also reports races on tensor memory and columns that are not freed."""

import dataclasses

import numpy as np
import pytest
from fuzz import accumulators
from support.arrays import TYPES, assert_close
from support.launching import example, kernel_of, launch

from phobos import target

DEVICE = "sim:sm_100a"


@pytest.fixture(autouse=True)
def one_sm(monkeypatch):
    """So that a persistent CTA runs several tiles, and its pipelines wrap."""
    monkeypatch.setitem(target.TARGETS, "sm_100a", dataclasses.replace(target.SM_100A, sms=1))


def whole(shape, dtype, seed):
    return np.random.default_rng(seed).integers(-2, 3, shape).astype(TYPES[dtype])


def product(dtype="f16", total="f32", rows=128, cols=32, threads=256, first="0", step="acc += DOT", attributes=""):
    dot = f"dot_t(A[m :+ {rows}, k :+ 32], B[:, k :+ 32])"
    return f"""@launch({threads}) {attributes}
    kernel test(A: tensor<{dtype}>[M, K], B: tensor<{dtype}>[{cols}, K], C: tensor<{total}>[M, {cols}], end: i32) {{
      let m = ctx.block.x * {rows}
      var acc: tile<{total}>[{rows}, {cols}] = {first}
      for k in range(0, end, 32) {{ {step.replace("DOT", dot)} }}
      C[m :+ {rows}, :] = acc
    }}"""


def check(settings, want=lambda a, b, c: a @ b.T, m=300, k=96, end=96):
    dtype, total, cols = settings.get("dtype", "f16"), settings.get("total", "f32"), settings.get("cols", 32)
    a, b, c = whole((m, k), dtype, 1), whole((cols, k), dtype, 2), whole((m, cols), total, 3)
    wanted = want(*(array.astype(np.float64) for array in (a, b, c)))
    plan = kernel_of(product(**settings)).prepare(a, b, c, end, device=DEVICE, tune=False)
    plan(a, b, c, end)
    assert "tcgen05.mma" in plan.ptx and "mma.sync" not in plan.ptx
    assert np.array_equal(c, wanted)
    return c


@pytest.mark.parametrize(
    "settings",
    [
        {"total": "f16", "rows": 64},  # two warpgroups share the columns
        {"dtype": "bf16", "rows": 192, "threads": 384},  # three MMAs of 64 rows
        {"dtype": "f32", "attributes": "@tensorcore", "rows": 256, "threads": 128, "cols": 16},
        {"dtype": "f8e4m3", "cols": 272},  # more columns than one MMA takes
        {"dtype": "i8", "total": "i32", "rows": 100, "cols": 24},  # padding on both sides
    ],
    ids=lambda settings: settings.get("dtype", "f16"),
)
def test_each_type_and_each_way_to_share_the_rows(settings):
    check(settings)


def test_persistent_ctas_alternate_in_two_accumulators_and_an_empty_loop_leaves_the_first_value():
    check({"rows": 64, "first": "-0.0"}, m=700)
    assert np.signbit(check({"rows": 64, "first": "-0.0"}, lambda a, b, c: 0 * c, m=700, end=0)).all()


def test_an_accumulator_that_starts_from_a_tile_and_passes_through_a_branch():
    settings = {"first": "C[m :+ 128, :]", "step": "if k != 32 { acc -= DOT }"}
    check(settings, lambda a, b, c: c - a @ b.T + a[:, 32:64] @ b[:, 32:64].T)


@pytest.mark.parametrize("k", [90, 91], ids=["cp.async", "through registers"])
def test_one_of_the_kernels_threads_issues_where_no_producer_can_copy(k):
    check({}, m=130, k=k)


def test_a_scale_of_infinity_spoils_an_accumulator_that_is_still_zero():
    source = product(step="acc = acc * f32(C[m :+ 128, 0 :+ 1]) + DOT")
    a, b, c = whole((128, 64), "f16", 1), whole((32, 64), "f16", 2), whole((128, 32), "f32", 3)
    c[5, 0] = np.inf
    with np.errstate(invalid="ignore"):
        want = (0 * c[:, :1] + a[:, :32].astype("f") @ b[:, :32].T) * c[:, :1] + a[:, 32:].astype("f") @ b[:, 32:].T
    launch(source, DEVICE, a, b, c, 64)
    assert np.array_equal(c, want, equal_nan=True) and np.isnan(c[5]).all()


def test_attention():
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal((1, 200, 32)).astype(np.float16) for _ in range(3))
    k[0, 150] = 4 * q[0, 3]  # a late maximum, which rescales one warp's rows and leaves the others alone
    out = np.zeros_like(q)
    launch(example("flash_attention_fp16", "flash_attention"), DEVICE, q, k, v, out, 0.2, pins={"D": 32, "BR": 128})
    weights = np.exp(0.2 * q[0].astype(float) @ k[0].T.astype(float))
    assert_close(out[0], weights / weights.sum(1, keepdims=True) @ v[0], 5e-3)


@pytest.mark.parametrize("seed", range(3))
def test_generated_chains(seed):
    accumulators.check(seed, DEVICE)

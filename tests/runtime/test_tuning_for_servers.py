"""Tuning that a server can afford, and that changes only speed. The GPU is the mock's."""

import shutil
import warnings
from pathlib import Path
from typing import Annotated

import ml_dtypes
import numpy as np
import pytest
from runtime.sources import fresh

import phobos
import phobos.lang as ph
from phobos import CompileError, DeviceArray, LaunchError, PerformanceWarning
from phobos.runtime.compile import build, cache
from phobos.runtime.tune import agreement
from phobos.runtime.tune.comparing import Expected, compare

pytestmark = pytest.mark.usefixtures("autotune")

DOUBLE = """
@autotune(R in [8, 16, 32]) @launch(32) ATTRIBUTE
kernel double(X: tensor<f32>[M, N], Y: tensor<f32>[M, N]) {
  let m = ctx.block.x * R
  let n = ctx.block.y * 32
  Y[m :+ R, n :+ 32] = 2.0 * X[m :+ R, n :+ 32]
}"""
# With T = 64 it skips half of the elements.
FLAWED = """
@autotune(T in [VALUES]) @launch(32)
kernel double(X: tensor<f32>[N], Y: tensor<f32>[N]) {
  let at = ctx.block.x * T
  Y[at :+ min(T, 32)] = 2.0 * X[at :+ min(T, 32)]
}"""
APPEND = """
@autotune(T in [32, 64, 128]) @launch(32)
kernel append(X: tensor<f32>[N], KC: tensor<f32>[SLOTS, N], Y: tensor<f32>[N]) {
  let at = ctx.block.x * T
  KC[1, at :+ T] = X[at :+ T]
  KC[2, at :+ T] += X[at :+ T]
  Y[at :+ T] = KC[2, at :+ T]
}"""
X = np.arange(128, dtype=np.float32)


def double(attribute=""):
    return phobos.parse(DOUBLE.replace("ATTRIBUTE", attribute)).double


def flawed(values, reference=None):
    return phobos.Kernel(phobos.parse(FLAWED.replace("VALUES", values)).double.unit, "double", reference)


def favour_fewest_ctas(gpu):
    gpu.seconds = lambda launch: 1e-3 * (1 + launch.grid[0])


def searches():
    return len(list(cache.entries("tuned")))


def test_only_the_named_extents_start_a_search(gpu):
    gpu.simulate = False
    kernel = double("@tune_by(N)")
    for rows in (64, 1, 3, 500):
        kernel(DeviceArray((rows, 32)))
    assert searches() == 1
    kernel(DeviceArray((64, 128)))
    assert searches() == 2
    for shape in [(8, 8), (99, 99)]:
        double("@tune_by()")(DeviceArray(shape))
    assert searches() == 3


def test_a_python_kernel_takes_a_key_and_a_reference(gpu):
    @ph.kernel(key=("N",), reference=lambda x, y: {"Y": 2 * x.numpy()})
    @ph.launch(32)
    def twice(
        X: Annotated[ph.Tensor, ph.f32, "M N"], Y: Annotated[ph.Tensor, ph.f32, "M N"], *, BY: int = ph.tuned(3, 2)
    ) -> None:
        Y[ph.ctx.block.x, 0:32] = BY * X[ph.ctx.block.x, 0:32]

    with pytest.warns(PerformanceWarning, match="dropped BY=3"):
        for rows in (4, 1):
            x = X.reshape(4, 32)[:rows]
            assert np.array_equal(twice(DeviceArray.from_numpy(x)).numpy(), 2 * x)
    assert searches() == 1


def test_a_reference_gets_none_and_the_constants_that_it_names(gpu):
    def scale(
        X: Annotated[ph.Tensor, ph.f32, "N"],
        B: Annotated[ph.Tensor, ph.f32, "N"] | None,
        Y: Annotated[ph.Tensor, ph.f32, "N"],
        *,
        T: int = ph.tuned(32, 64),
        by: float = 1.0,
    ) -> None:
        at = ph.ctx.block.x * T
        Y[at : at + T] = by * X[at : at + T]

    x = DeviceArray.from_numpy(X)
    with pytest.raises(LaunchError, match="give it the same parameters"):
        ph.kernel(reference=lambda x: {})(scale)(x, None)
    kernel = ph.kernel(reference=lambda x, b, by: {"Y": by * x.numpy() if b is None else 0 * X})(scale)
    assert np.array_equal(kernel(x, None, by=2.5).numpy(), 2.5 * X) and searches() == 1


def test_a_cached_launch_serves_only_its_own_float_constant(gpu):
    @ph.kernel
    def fill(
        X: Annotated[ph.Tensor, ph.f32, "4"], B: Annotated[ph.Tensor, ph.f32, "4"] | None, *, value: float = 1.0
    ) -> None:
        X[:] = value

    x = DeviceArray((4,))
    for value in 0.0, -0.0, np.float32(2.5), 0.0:
        fill(x, None, value=value, pins={"B": None})
        assert x.to_bytes() == np.full(4, value, np.float32).tobytes()
    seen = {}
    fill[lambda meta: seen.update(meta) or (1,)](x, None, value=0.5)
    assert seen["value"] == 0.5


def test_a_size_that_the_kept_variant_cannot_take_gets_the_first_values(gpu):
    favour_fewest_ctas(gpu)
    kernel = double("@tune_by(N) @aligned(M = R)")
    assert kernel.prepare(DeviceArray((64, 32))).pins == {"R": 32}
    plan = kernel.prepare(DeviceArray((24, 32)))
    assert (plan.pins, plan.trials, searches()) == ({"R": 8}, [], 1)


@pytest.mark.parametrize("name", ["R", "Q", "3"])
def test_tuning_goes_only_by_extents(name):
    with pytest.raises(CompileError, match=f"no tensor has one called `{name}`"):
        double(f"@tune_by({name})")(np.zeros((8, 8), np.float32))


def test_under_nearest_a_call_never_searches(gpu, monkeypatch):
    monkeypatch.setattr("phobos.schedule.coarsening.LEAST_WARPS", 10**9)  # so that the grid tells the rows of a CTA
    monkeypatch.setenv("PHOBOS_AUTOTUNE", "nearest")
    gpu.simulate, kernel = False, double()

    def rows_of_a_cta(rows, columns=32):
        gpu.launches.clear()
        kernel(DeviceArray((rows, columns)))
        (launch,) = gpu.launches
        return rows // launch.grid[0]

    assert rows_of_a_cta(64) == 8 and searches() == 0
    for rows, best in [(64, 16), (4096, 32)]:
        gpu.seconds = lambda launch, ctas=rows // best: 1e-3 if launch.grid[0] == ctas else 2e-3
        assert kernel.prepare(DeviceArray((rows, 32))).pins == {"R": best}
    assert [rows_of_a_cta(rows) for rows in (64, 32, 256, 1024, 16384)] == [16, 16, 16, 32, 32]
    assert rows_of_a_cta(128, 31) == 16 and searches() == 2


def test_a_variant_that_disagrees_with_the_first_is_dropped(gpu):
    favour_fewest_ctas(gpu)
    with pytest.warns(PerformanceWarning, match=r"dropped T=64: its `Y` disagrees with that of T=16 in 64 of 128"):
        y = flawed("16, 64, 32")(DeviceArray.from_numpy(X))
    assert np.array_equal(y.numpy(), 2 * X) and gpu.launches[-1].grid[0] == 4


@pytest.mark.parametrize(
    "reference",
    [lambda x, y: {"Y": 2 * np.asarray(x, np.float64)}, lambda x: {"Y": DeviceArray.from_numpy(2 * x.numpy())}],
)
def test_a_reference_can_overrule_the_first_values(gpu, reference):
    favour_fewest_ctas(gpu)
    with pytest.warns(PerformanceWarning, match="dropped T=64: its `Y` disagrees with the reference"):
        plan = flawed("64, 16, 32", reference).prepare(DeviceArray.from_numpy(X), DeviceArray.zeros(128))
    assert plan.pins == {"T": 32} and [trial.pins for trial in plan.trials if trial.error] == [{"T": 64}]


@pytest.mark.filterwarnings("ignore::phobos.PerformanceWarning")
@pytest.mark.parametrize(
    ("result", "message"),
    [
        ({"Y": 3 * X}, "disagrees with the reference"),
        (2 * X, r"must return \{name: array\}"),
        ({"Z": X}, "returns `Z`, but the kernel's tensors are `X`, `Y`"),
        ({"Y": X[:3]}, r"the shape \(3,\), but it has \(128,\)"),
    ],
)
def test_a_reference_that_no_variant_can_meet_is_an_error(gpu, result, message):
    with pytest.raises(LaunchError, match=message):
        flawed("16, 32", lambda x, y: result)(DeviceArray.from_numpy(X))
    assert searches() == 0


def test_both_ends_of_a_large_tensor_are_compared(gpu, monkeypatch):
    monkeypatch.setattr(agreement, "END_BYTES", 64)
    with pytest.warns(PerformanceWarning, match=r"its `Y\[112:128\]` disagrees"):
        flawed("32, 64")(DeviceArray.from_numpy(X))


@pytest.mark.parametrize(("dtype", "tolerance"), [("f4", 2e-4), ("f2", 2e-2), (ml_dtypes.bfloat16, 5e-2), ("f8", 1e-9)])
def test_the_quick_comparison_gives_the_verdict_of_run_check(dtype, tolerance):
    values = np.array([0, -0.0, 1, -1, 1.999, 2, 300, np.inf, -np.inf, np.nan, *np.ones(30)])
    expected = values.astype(dtype)
    others = [*values[:10], *(value * (1 + share * tolerance) for value in (1, 300) for share in (0.1, 0.9, 1.5, 99))]
    for at in range(10):
        for other in others:
            found = expected.copy()
            found[at] = other
            assert (Expected(expected, tolerance).difference(found) is None) == compare(found, expected, tolerance)[0]


@pytest.mark.parametrize("has_reference", [False, True])
def test_a_tensor_that_may_be_overwritten_needs_no_copy(gpu, has_reference):
    def reference(x, kc, y):
        return {"Y": kc.numpy()[2] + x.numpy()}

    favour_fewest_ctas(gpu)
    kernel = phobos.Kernel(phobos.parse(APPEND).append.unit, "append", reference if has_reference else None)
    x, kc, y = DeviceArray.from_numpy(X), DeviceArray.zeros((64, 128)), DeviceArray.zeros(128)
    gpu.free_bytes = 4096
    with pytest.warns(PerformanceWarning, match="no room for a copy of `KC`, `Y`\nhelp: .*overwrite"):
        assert kernel.prepare(x, kc, y).pins == {"T": 32}
    with warnings.catch_warnings(action="error"):
        assert kernel.prepare(x, kc, y, overwrite=("KC",)).pins == {"T": 128}
    assert np.array_equal(kc.numpy()[1], X) and not y.numpy().any()
    with pytest.raises(LaunchError, match="`overwrite` names `CK`, which is no tensor"):
        kernel.prepare(x, kc, y, overwrite="CK")


def test_a_parameter_called_overwrite_keeps_its_name():
    kernel, x = phobos.parse("kernel k(X: tensor<i32>[1], overwrite: i32) { X[0] = overwrite }").k, np.zeros(1, "i4")
    kernel.prepare(x, overwrite=1)(x, overwrite=5)
    assert x == 5 and kernel.prepare(x, 1, overwrite=["X"]).pins == {}


def test_a_result_survives_an_upgrade_while_its_variant_compiles(gpu, monkeypatch):
    favour_fewest_ctas(gpu)
    gpu.simulate, x, compile_job = False, DeviceArray(256), build.compile_job
    assert fresh().bump.prepare(x).pins == {"TILE": 256}
    monkeypatch.setattr(cache, "compiler_digest", lambda: "a later one")
    plan = fresh().bump.prepare(x)
    assert (plan.pins, plan.trials) == ({"TILE": 256}, [])

    def refusing(job):
        if job.constants["TILE"] == 256:
            raise phobos.DoesNotFit(None, "too large now")
        return compile_job(job)

    monkeypatch.setattr(cache, "compiler_digest", lambda: "a still later one")
    monkeypatch.setattr(build, "compile_job", refusing)
    monkeypatch.setattr("phobos.runtime.compile.workers.compile_job", refusing)
    assert [bool(fresh().bump.prepare(x).trials) for _ in range(2)] == [True, False]
    assert fresh().bump.prepare(x).pins == {"TILE": 128} and searches() == 1


def test_a_result_of_the_first_release_goes_to_the_first_program_that_it_fits(gpu, cache_dir):
    stored = Path(__file__).with_name("stored")
    shutil.copytree(stored / "cache", cache_dir)
    gpu.simulate, text = False, (stored / "kernels.ph").read_text()
    favour_fewest_ctas(gpu)

    def prepare(text):
        plan = phobos.parse(text).scale.prepare(DeviceArray(256), DeviceArray(256), 1.0)
        return plan.pins["TILE"], bool(plan.trials)

    assert [prepare(text), prepare(text + "\nfn edited() = 1"), prepare(text)] == [
        (128, False),
        (256, True),
        (128, False),
    ]


@pytest.mark.on("cuda")
def test_on_a_real_gpu_variants_are_held_to_a_reference_in_pytorch(device):
    torch = pytest.importorskip("torch")
    x = torch.randn(1 << 20, device="cuda")
    for values, reference in [("16, 64, 32", None), ("64, 16, 32", lambda x, y: {"Y": 2 * x})]:
        with pytest.warns(PerformanceWarning, match="dropped T=64"):
            assert torch.equal(flawed(values, reference)(x), 2 * x)


def test_the_tuner_takes_none_a_formula_and_a_tensor_with_no_axes(gpu):
    kernel = phobos.parse(
        """@autotune(T in [32, 64]) @launch(32)
        kernel halve(X: tensor<f32>[N], bias: tensor<f32>[N]?, Y: tensor<f32>[N / 2], Total: tensor<f32>[]) {
          var x = X[ctx.block.x * T :+ T]
          if present(bias) { x += bias[ctx.block.x * T :+ T] }
          Y[ctx.block.x * T :+ T] = x
          if ctx.block.x == 0 { Total[] = X[1] }
        }"""
    ).halve
    x = DeviceArray.from_numpy(np.arange(129, dtype=np.float32))
    for bias, factor in (None, 1), (x, 2):
        with warnings.catch_warnings(action="error"):
            plan = kernel.prepare(x, bias)
        y, total = plan(x, bias)
        assert len(plan.trials) >= 2 and y.numpy().tolist() == [factor * i for i in range(64)] and total.numpy() == 1

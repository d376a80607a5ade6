"""The tuner, on a mock of the driver whose clock makes a chosen variant the fastest."""

import random
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from runtime.sources import TEXT, fresh

import phobos
from phobos import DeviceArray, DoesNotFit, PerformanceWarning
from phobos.runtime import driver, timer
from phobos.runtime.compile import build, cache, workers
from phobos.runtime.devices.function import Function
from phobos.runtime.tune import search
from phobos.runtime.tune.race import race

pytestmark = pytest.mark.usefixtures("autotune")


def favour(gpu, blocks):
    """Makes launches of this many CTAs the fastest."""
    gpu.seconds = lambda launch: 2e-3 if launch.grid[0] == blocks else 4e-3


def kept():
    return [result["pins"] for _, result in cache.entries("tuned")]


@pytest.mark.parametrize("place", [DeviceArray.from_numpy, np.asarray])
def test_tuning_in_place_is_as_if_the_winner_alone_ran_once(gpu, place):
    favour(gpu, 4)
    x = place(np.arange(256, dtype=np.float32))
    fresh().bump(x, device="cuda")
    assert np.array_equal(np.asarray(x), np.arange(256) + 1)
    assert kept() == [{"TILE": 64}] and gpu.launches[-1].grid == (4, 1, 1)


def test_variants_that_cannot_be_built_are_skipped(gpu):
    source = """
    @autotune(T in [48, 1024, 32, 64]) @launch(T) @aligned(N = T)
    kernel bump(X: tensor<f32>[N]) { X[ctx.block.x * T :+ T] += 1.0 }
    """
    favour(gpu, 3)
    x = DeviceArray.zeros(192)
    plan = phobos.parse(source).bump.prepare(x)
    assert plan.pins == {"T": 64} and not x.numpy().any()
    assert {trial.pins["T"] for trial in plan.trials if trial.error} == {48, 1024}


def test_an_atomic_sum_is_counted_once(gpu):
    source = """
    @autotune(T in [32, 0, 64, 128]) @launch(32)
    kernel total(X: tensor<f32>[1, N], S: tensor<f32>[1, 1]) { atomic_add(S[:, :], rowsum(X[:, ctx.block.x * T :+ T])) }
    """
    favour(gpu, 2)
    total = DeviceArray.zeros((1, 1))
    phobos.parse(source).total(DeviceArray.from_numpy(np.ones((1, 128), np.float32)), total)
    assert total.numpy() == 128 and kept() == [{"T": 64}]


def test_if_no_variant_fits_the_error_says_why(gpu):
    source = """
    @autotune(R in [512, 1024]) @pipeline(8)
    kernel big(A: tensor<f16>[M, K], C: tensor<f32>[M, M]) {
      var total: tile<f32>[64, 64] = 0.0
      for k in range(0, K, R) { total += dot_t(A[0 :+ 64, k :+ R], A[64 :+ 64, k :+ R]) }
      C[0 :+ 64, 0 :+ 64] = total
    }
    """
    with pytest.raises(DoesNotFit, match="bytes"):
        phobos.parse(source).big(DeviceArray.zeros((128, 64), "f16"), DeviceArray.zeros((128, 128)))
    assert kept() == []


@pytest.mark.filterwarnings("ignore::phobos.PerformanceWarning")
@pytest.mark.parametrize(("widths", "timed"), [("96, 16, 80", {16}), ("96, 80", {96, 80})])
def test_variants_that_will_spill_are_loaded_only_if_all_do(gpu, widths, timed):
    source = f"""
    @autotune(W in [{widths}]) @launch(32, 1, 64)
    kernel total(X: tensor<f32>[M, N], Y: tensor<f32>[32, N]) {{
      var sum: tile<f32>[32, W] = 0.0
      for m in range(0, M, 32) {{ sum += X[m :+ 32, ctx.block.x * W :+ W] }}
      Y[:, ctx.block.x * W :+ W] = sum
    }}
    """
    gpu.simulate = False
    plan = phobos.parse(source).total.prepare(DeviceArray((64, 480)), DeviceArray((32, 480)), declined=())
    assert {trial.pins["W"] for trial in plan.trials if not trial.error} == timed
    assert gpu.calls.count("cuModuleLoadDataEx") == len(timed) + 1  # with the tuner's own pause


def test_a_compiler_fault_in_one_variant_is_a_warning(gpu, monkeypatch):
    monkeypatch.setattr(
        workers, "compile_job", lambda job: build.compile_job(job) if job.constants["TILE"] > 32 else [][0]
    )
    with pytest.warns(PerformanceWarning, match="skipped TILE=32: internal error: IndexError"):
        assert fresh().bump.prepare(DeviceArray.zeros(256)).pins["TILE"] > 32


def test_a_result_is_kept_for_its_bucket_through_edits_that_change_nothing(gpu):
    gpu.simulate = False
    favour(gpu, 2)
    assert fresh().bump.prepare(DeviceArray(256)).pins == {"TILE": 128}
    favour(gpu, 1)
    moved = phobos.parse("// a comment\n" + TEXT, "elsewhere.ph").bump
    plan = moved.prepare(DeviceArray(132))
    assert (plan.pins, plan.trials) == ({"TILE": 128}, [])
    assert moved.prepare(DeviceArray(260)).trials
    assert moved.prepare(DeviceArray(256), retune=True).pins == {"TILE": 256}
    assert fresh().bump.prepare(DeviceArray(256)).pins == {"TILE": 256}
    assert phobos.parse(TEXT.replace("+= 1.0", "+= 2.0")).bump.prepare(DeviceArray(256)).trials


def test_every_row_count_takes_a_handful_of_compiles_and_tunings(gpu, compiles):
    gpu.simulate = False
    kernel = fresh().double
    for rows in range(1, 501):
        kernel(DeviceArray((rows, 32)), DeviceArray((rows, 32)))
    assert len(compiles) <= 4 and len(kept()) == 10


def test_pins_literal_grids_and_the_environment_stop_the_search(gpu, monkeypatch):
    gpu.simulate = False
    kernel, x = fresh().bump, DeviceArray(256)
    kernel(x, pins={"TILE": 96}), kernel[8](x)
    assert kernel.prepare(x, tune=False).pins == {"TILE": 32}
    monkeypatch.setenv("PHOBOS_AUTOTUNE", "0")
    fresh().bump(x)
    assert [launch.grid[0] for launch in gpu.launches] == [3, 8, 8] and kept() == []


def test_a_grid_function_sees_each_variant(gpu):
    favour(gpu, 2)
    x = DeviceArray.zeros(256)
    fresh().bump[lambda meta: phobos.cdiv(meta["N"], meta["TILE"])](x)
    assert (x.numpy() == 1).all() and kept() == [{"TILE": 128}]


def test_a_kernel_that_prints_is_not_tuned(gpu, capsys):
    source = 'fn show(x) { print("tile", x) }\n@autotune(T in [1, 8]) kernel k(X: tensor<f32>[N]) { show(T) }'
    phobos.parse(source).k(DeviceArray(4))
    assert capsys.readouterr().out.count("tile") == 1


def test_threads_tune_once_and_never_stop_another_from_waiting_for_the_gpu(gpu):
    gpu.simulate = False
    kernel = fresh().bump
    with ThreadPoolExecutor(8) as threads:
        plans = list(threads.map(lambda x: kernel.prepare(x), [DeviceArray(256) for _ in range(8)]))
    assert sum(bool(plan.trials) for plan in plans) == 1 and "cuStreamBeginCapture" not in gpu.calls


def test_empty_arguments_are_not_tuned(gpu):
    kernels, c = fresh(), DeviceArray.from_numpy(np.ones((8, 8), np.float32))
    kernels.bump(DeviceArray(0))
    kernels.product(DeviceArray((8, 0), "f16"), DeviceArray((0, 8), "f16"), c)
    assert not c.numpy().any() and kept() == []


def test_nothing_is_tuned_during_capture_but_it_is_afterwards(gpu):
    favour(gpu, 1)
    x, card = DeviceArray.zeros(256), driver.gpu()
    stream, kernel = driver.Stream(card), fresh().bump
    driver.Graph(card, stream.handle, lambda: kernel(x, stream=stream))
    assert [launch.grid[0] for launch in gpu.launches] == [8] and kept() == []
    kernel(x)
    driver.Graph(card, stream.handle, lambda: fresh().bump(x, stream=stream))
    assert [launch.grid[0] for launch in gpu.launches[-2:]] == [1, 1]


def test_a_written_tensor_too_large_to_copy_means_the_first_values(gpu):
    x = DeviceArray.zeros(256)
    gpu.free_bytes = 100
    with pytest.warns(PerformanceWarning, match="first values: the GPU has no room for a copy of `X`"):
        fresh().bump(x)
    assert (x.numpy() == 1).all() and gpu.launches[-1].grid[0] == 8 and kept() == []


def test_a_fault_while_tuning_names_the_variant(gpu):
    kernel = phobos.parse("@autotune(I in [0, 900, 1]) kernel wild(X: tensor<f32>[N]) { X[I] = 1.0 }").wild
    with pytest.raises(phobos.KernelError, match="while tuning `wild` with I=900"):
        kernel(DeviceArray(4))


def test_optional_steps_are_left_out_where_that_is_faster(gpu):
    def seconds(launch):
        return 2e-3 * (1.02 if launch.function.cluster > 1 else 1) if launch.function.entry == "product" else 0.0

    gpu.simulate, gpu.seconds = False, seconds
    arguments = DeviceArray((512, 64), "f16"), DeviceArray((64, 512), "f16"), DeviceArray((512, 512))
    assert fresh().product.prepare(*arguments, declined=()).contract["cluster"] == 2
    plan = fresh().product.prepare(*arguments)
    assert plan.contract["cluster"] == 1 and len(plan.declined) == 1
    assert fresh().product.prepare(*arguments).declined == plan.declined


def test_omissions_that_win_are_combined():
    costs = {"a": 1.03, "b": 0.9, "c": 1.01, "d": 1.0}

    class Imagined(search.Search):
        def __init__(self):
            self.trials = []

        def admit(self, trials):
            self.trials += trials
            return trials

        def race(self, trials):
            for trial in trials:
                trial.seconds = np.prod([cost for step, cost in costs.items() if step not in trial.declined])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(search.Trial, "optional", property(lambda trial: set(costs) - trial.declined))
        found = Imagined()
        assert found.decline_steps([search.Trial({})]).declined == {"a", "c"}
    assert len(found.trials) == 5


def test_a_race_tells_apart_variants_one_percent_apart(monkeypatch):
    monkeypatch.setattr(timer, "WARM_UP_SECONDS", 0)
    monkeypatch.setattr(timer, "REST_SECONDS", 0)
    noise, bursts = random.Random(0), []

    def burst(milliseconds):
        def sample(heat):
            bursts.append(milliseconds)
            return 1e-3 * heat * milliseconds * (1 + noise.gauss(0, 0.005) + 0.3 * (noise.random() < 0.05))

        return SimpleNamespace(calls=2, estimate=lambda: sample(0.9), sample=lambda: sample(1))

    winners = [np.argmin(race([burst(s) for s in (1.01, 1.5, 1.0, 1.02, 2.0)])) for _ in range(50)]
    assert winners.count(2) >= 49 and bursts.count(2.0) == 2 * 50


def test_an_executor_compiles_for_the_tuner(gpu):
    class Counting(ThreadPoolExecutor):
        jobs = 0

        def submit(self, *args):
            self.jobs += 1
            return super().submit(*args)

    gpu.simulate = False
    with Counting(2) as executor:
        fresh().bump.prepare(DeviceArray(256), executor=executor)
    assert executor.jobs == 4


def test_worker_processes_compile_and_outlive_a_death():
    variants = fresh().bump._variants
    job = build.Job(variants.unit, "bump", {"TILE": 32}, 32, "sm_80", build.Options())
    wrong = build.Job(phobos.parse("kernel k() { x = 1 }").k.unit, "k", {}, 32, "sm_80", build.Options())
    pool = workers.Workers()
    try:
        assert pool.compile(job).ptx == build.compile_job(job).ptx
        with pytest.raises(phobos.CompileError, match="<string>:1:14: error: unknown name `x`"):
            pool.compile(wrong)
        pool._started[0].kill()
        with pytest.raises(phobos.CompileError, match="process ended"):
            pool.compile(job)
        assert pool.compile(job).contract["entry"] == "bump"
    finally:
        pool.close()


def test_progress_shows_only_on_a_terminal(gpu, capsys, monkeypatch):
    gpu.simulate = False
    with warnings.catch_warnings(action="error"):
        fresh().bump(DeviceArray(256))
    assert capsys.readouterr().err == ""
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    fresh().bump(DeviceArray(512))
    assert "tuning bump" in capsys.readouterr().err


def test_the_winner_tries_other_launch_bounds_and_keeps_none_that_spills(gpu, monkeypatch):
    def budget(ptx):
        return int(ptx.partition(".minnctapersm")[2].split()[0]) if ".minnctapersm" in ptx else 0

    def attribute(function, name):
        return 68 if name == "NUM_REGS" else 16 * (budget(texts[function]) == 5)

    def recording(gpu, ptx, entry):
        texts[function := load(gpu, ptx, entry)] = ptx
        return function

    texts, load = {}, search.load
    monkeypatch.setattr(search, "load", recording)
    monkeypatch.setattr(Function, "attribute", lambda f, name: attribute(f, name) if f in texts else 0)
    monkeypatch.setattr(search.Search, "race", lambda _, trials: by_budget(trials))

    def by_budget(trials):
        for trial in trials:
            trial.seconds = 1 / (trial.launch_bounds.min_blocks or 1)
        return sorted(trials, key=lambda trial: trial.seconds)

    gpu.simulate = False
    source = "@autotune(T in [256, 512]) kernel bump(X: tensor<f32>[N]) { X[ctx.block.x * T :+ T] += 1.0 }"
    plan, again = (phobos.parse(source).bump.prepare(DeviceArray(512)) for _ in range(2))
    assert [trial.launch_bounds for trial in plan.trials[2:]] == [(128, None), *((None, n) for n in (3, 4, 5, 2))]
    assert (plan.launch_bounds, budget(plan.ptx), again.ptx, again.trials) == ((None, 4), 4, plan.ptx, [])


def test_warpgroups_that_share_the_rows_of_a_dot_are_also_tried_as_one(gpu, monkeypatch):
    def by_threads(_, trials):
        for trial in trials:
            trial.seconds = trial.launch_bounds.threads or 256
        return sorted(trials, key=lambda trial: trial.seconds)

    monkeypatch.setattr(search.Search, "race", by_threads)
    gpu.simulate = False
    source = """kernel square(X: tensor<f16>[M, 64], Y: tensor<f16>[M, 64]) {
      Y[ctx.block.x * 64 :+ 64, :] = dot(X[ctx.block.x * 64 :+ 64, :], X[0 :+ 64, :])
    }"""
    plan = phobos.parse(source).square.prepare(*(DeviceArray((128, 64), "f16") for _ in range(2)))
    assert (plan.launch_bounds.threads, plan.contract["threads"]) == (128, 160)

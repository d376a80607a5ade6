"""Tunes, checks and times one benchmark. This runs in a worker."""

from __future__ import annotations

import functools
import io
import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass
from typing import Any

from phobos import environment
from phobos.diagnostics import CompileError, Error, KernelError, LaunchError
from phobos.runtime import driver
from phobos.runtime.compile import workers
from phobos.runtime.compile.build import Compiled
from phobos.runtime.devices.function import load as load_function
from phobos.runtime.gradients.calls import Itself, Launch, run_now
from phobos.runtime.gradients.passes import passes_of
from phobos.runtime.module import load
from phobos.runtime.plan import Plan
from phobos.runtime.pullbacks import matched_call
from phobos.runtime.timer import Burst, Form, Timer, fastest, interleaved
from phobos.tools.kbench import peers, training
from phobos.tools.kbench.by_hand import ByHand
from phobos.tools.kbench.catalog import Benchmark
from phobos.tools.kbench.data import Tensor
from phobos.tools.kbench.jobs import Job
from phobos.tools.kbench.results import Result, Timing, Variant
from phobos.tools.kbench.worker import GpuLock


@dataclass(frozen=True)
class Settings:
    pins: Mapping[str, int]  # each kernel takes those that it tunes
    declined: frozenset[str] | None  # None lets the tuner choose
    chip: str | None
    triton: bool
    compilers: int  # how many processes may compile for this worker
    gpu_lock: GpuLock


class _Compilers(ThreadPoolExecutor):
    """Compiles for the tuner in processes that outlast one benchmark, since starting one costs more than a job."""

    def __init__(self, count: int) -> None:
        super().__init__(count)
        self.processes = workers.Workers()

    def submit(self, _: Callable[..., Any], /, *args: Any, **named: Any) -> Future[Any]:
        return super().submit(self.processes.compile, *args, **named)


_compilers = functools.cache(_Compilers)


@functools.cache
def _peers() -> peers.Peers:
    return peers.Peers(driver.gpu())


def blank_result(benchmark: Benchmark) -> Result:
    job = benchmark.job
    return Result(benchmark.name, dict(job.sizes), job.precision, job.flops, job.traffic_bytes)


def measure(benchmark: Benchmark, settings: Settings) -> Result:
    """Raises if the process may be of no further use. Any other failure is in the result."""
    environment.logger()  # so that it keeps the real standard error; the tuner's own progress bar does not
    result = blank_result(benchmark)
    with warnings.catch_warnings(record=True) as caught, redirect_stderr(io.StringIO()), driver.gpu():
        warnings.simplefilter("always")
        try:
            (_TrainingRun if isinstance(benchmark.job, training.Training) else _Run)(benchmark, settings, result).run()
        except (CompileError, LaunchError) as error:
            result.failure = str(error)
    ours = [str(warning.message) for warning in caught if warning.category.__module__.startswith("phobos")]
    result.warnings = list(dict.fromkeys(ours))
    return result


class _Run:
    def __init__(self, benchmark: Benchmark, settings: Settings, result: Result) -> None:
        self.benchmark, self.job, self.settings, self.result = benchmark, benchmark.job, settings, result
        self.peers = _peers()
        self.timer: Timer = self.peers.timer
        self.args: dict[str, Any] = {
            role: value.on_gpu(self.timer.gpu) if isinstance(value, Tensor) else value
            for role, value in self.job.arguments.items()
        }

    def run(self) -> None:
        job, result = self.job, self.result
        ours = self.tuned()
        with self.settings.gpu_lock(f"running {' and '.join(map(str, result.winners))}"):
            ours.work()  # the launch that is checked then meets whatever an earlier one left behind
            self.refill_output()
            ours.work()
            self.timer.gpu.synchronize()
        result.error = self.error(None)
        if not result.error <= job.tolerance:
            found = f"an error of {result.error:.1e} where {job.tolerance:.1e} is allowed"
            reason = found if result.error < float("inf") else "some elements are unwritten, NaN or far too large"
            result.failure = f"wrong result from {' and '.join(map(str, result.winners))}: {reason}"
            return
        self.time(ours)

    def vendor(self, job: Job, args: Mapping[str, Any]) -> list[Form]:
        return self.peers.vendor(job, args)

    def time(self, ours: Form) -> None:
        job, result = self.job, self.result
        offers = {peers.peer_name(job): self.vendor}
        if self.settings.triton and peers.has_triton_version(job):
            offers["Triton"] = self.peers.triton
        timings: dict[str, Timing] = {}

        @contextmanager
        def optional(name: str) -> Iterator[None]:
            """A peer that is missing or fails leaves the other columns as they are."""
            try:
                yield
            except ImportError as error:
                timings[name] = Timing(name, note=f"missing: {error}")
            except KernelError:
                raise
            except Exception as error:  # other people's code may raise anything
                timings[name] = Timing(name, note=f"failed: {error}")

        forms = {}
        for name, offer in offers.items():
            with optional(name):
                forms[name] = self.checked(offer(job, self.args))
        with self.settings.gpu_lock("timing beside the peer"):
            bursts = {"phobos": Burst(self.timer, ours)}
            for name in forms:
                with optional(name):
                    bursts[name] = fastest(self.timer, forms[name])
            times = interleaved(list(bursts.values()))

        result.ours = Timing("phobos", statistics.median(times[0]), rounds=tuple(times[0]))
        for name, rounds in list(zip(bursts, times, strict=True))[1:]:
            ratio = statistics.median(theirs / own for own, theirs in zip(times[0], rounds, strict=True))
            timings[name] = Timing(name, statistics.median(rounds), ratio, bursts[name].form.name, tuple(rounds))
        result.peer, result.triton = timings[peers.peer_name(job)], timings.get("Triton")

    def tuned(self) -> Form:
        settings, started = self.settings, time.perf_counter()
        kernels, chip = load(self.benchmark.path), self.benchmark.chip or settings.chip
        steps = []
        for launch in self.job.launches:
            args = [self.args[role] for role in launch.roles]
            if launch.setup_from:
                setup = load(self.benchmark.path.with_stem(launch.setup_from))[launch.kernel]
                setup.prepare(*args, pins=launch.pins, tune=False)(*args, stream=self.timer.stream)
                self.timer.gpu.synchronize()
                continue
            kernel = kernels[launch.kernel]
            pins = {name: value for name, value in settings.pins.items() if name in kernel.header.tuned}
            plan = kernel.prepare(
                *args,
                pins={**pins, **launch.pins},
                device=f"cuda:{chip}" if chip else "cuda",
                retune=True,
                declined=settings.declined,
                executor=_compilers(settings.compilers),
                gpu_lock=settings.gpu_lock,
            )
            self.note_variants(launch.kernel, plan, list(kernel.header.tuned))
            steps.append(functools.partial(plan, *args, stream=self.timer.stream))
        self.result.tuning_seconds = time.perf_counter() - started

        def work() -> None:
            for step in steps:
                step()

        return Form("phobos", work, self.timer.graph)

    def note_variants(self, kernel: str, plan: Plan, tuned: Sequence[str]) -> None:
        assert plan.ptx and plan.contract
        constants = {name: plan.pins[name] for name in tuned}
        costs = self.costs(Compiled(plan.ptx, plan.contract, []))
        self.result.winners.append(Variant(kernel, constants, sorted(plan.declined), **costs))
        for trial in sorted(plan.trials, key=lambda trial: trial.seconds):
            found = {"skipped": str(trial.error)} if trial.error else {"seconds": trial.seconds}
            costs = self.costs(trial.variant.compiled) if trial.variant and trial.variant.compiled else {}
            self.result.variants.append(
                Variant(kernel, constants | trial.pins, sorted(trial.declined), **(costs | found))
            )

    def costs(self, compiled: Compiled) -> dict[str, Any]:
        contract = compiled.contract
        function = load_function(self.timer.gpu, compiled.ptx, contract)
        return {
            "taken": contract["optional"],
            "threads": contract["threads"],
            "registers": function.attribute("NUM_REGS"),
            "local_bytes": function.attribute("LOCAL_SIZE_BYTES"),
            "shared_bytes": contract["static_shared_bytes"] + contract["dynamic_shared_bytes"],
        }

    def refill_output(self) -> None:
        self.timer.gpu.synchronize()
        for role in self.job.results:
            self.job.tensor(role).fill(self.timer.gpu, self.args[role])

    def error(self, returned: Any) -> float:
        """Of the results that a peer returned, or with None, of those in the arguments."""
        outs = [self.args[role] for role in self.job.results]
        if returned is None:
            return self.job.error(*(out.numpy() for out in outs))
        return self.job.error(*map(peers.on_host, returned if isinstance(returned, tuple) else [returned], outs))

    def checked(self, forms: Sequence[Form]) -> list[Form]:
        """Those of a peer's forms that run and are right, for a wrong call to a library could have any speed."""
        good, reason = [], ""
        for form in forms:
            try:
                self.refill_output()
                returned = form.work()
                if peers.computes_the_result(self.job):
                    error = self.error(returned)
                    if not error <= 2 * self.job.tolerance:
                        raise Error(f"a wrong result, with an error of {error:.1e}")
                good.append(form)
            except KernelError:
                raise
            except Exception as error:
                reason = f"{form.name}: {error}"
        if not good:
            raise Error(reason)
        return good


class _TrainingRun(_Run):
    """Both passes, on PyTorch's tensors. Each launch is tuned when it is first met."""

    job: training.Training

    def run(self) -> None:
        job, result, started = self.job, self.result, time.perf_counter()
        try:
            torch = self.peers.torch
        except ImportError as error:
            raise LaunchError(f"its gradients are checked against PyTorch's, and {error}") from None
        self.args = {name: x if isinstance(x, int | float) else torch.from_dlpack(x) for name, x in self.args.items()}
        self.kernels = load(self.benchmark.path)
        self.device = f"cuda:{self.settings.chip}" if self.settings.chip else "cuda"
        kernel = self.kernels[job.kernel]
        inputs = {name: x for name, x in self.args.items() if name != "cotangent"}
        matched, constants = matched_call(kernel, (), inputs | job.constants, None)
        passes = passes_of(Itself(kernel, matched, constants, None, self.device), job.wrt)
        self.plans: dict[str, Plan] = {}

        def work() -> tuple[Any, ...]:
            outputs, kept = passes.forward([matched.values[name] for name in passes.itself.inputs], self.runner)
            gradients = passes.backward(kept, [self.args["cotangent"]], self.runner)
            return *outputs, *(gradients[name] for name in job.wrt)

        ours = work()
        result.tuning_seconds = time.perf_counter() - started
        if isinstance(job, ByHand):
            works = {"written out": functools.partial(job.written_out, self.run_by_hand, self.args)}
        else:
            both_ways, formulas = functools.partial(training.both_ways, torch, job), training.formulas(torch, job)
            works = {name: functools.partial(both_ways, formula, self.args) for name, formula in formulas.items()}
        self.forms = [Form(name, work, self.peers.torch_graph) for name, work in works.items()]
        theirs: Any = self.forms[0].work()
        pairs = zip(ours, theirs, strict=True)
        result.error = max(float((got.float() - want.float()).norm() / want.float().norm()) for got, want in pairs)
        if not result.error <= job.tolerance:
            result.failure = f"wrong result: an error of {result.error:.1e} where {job.tolerance:.1e} is allowed"
            return
        self.time(Form("phobos", work, self.peers.torch_graph))

    def run_by_hand(self, name: str, *args: Any) -> None:
        kernel = self.kernels[name]
        if name not in self.plans:
            names = [parameter.name for parameter in kernel.header.parameters]
            self.prepare(Launch(kernel, None, {}, self.device), dict(zip(names, args, strict=True)))
        self.plans[name](*args)

    def runner(self, launch: Launch, inputs: Mapping[str, Any], given: Mapping[str, Any], new: Any) -> dict[str, Any]:
        kernel = launch.kernel
        if kernel.name not in self.plans:
            self.note_variants(kernel.name, self.prepare(launch, {**inputs, **given}), list(kernel.header.tuned))
        return run_now(self.plans[kernel.name], inputs, given, new)

    def prepare(self, launch: Launch, args: Mapping[str, Any]) -> Plan:
        kernel, settings = launch.kernel, self.settings
        pins = {name: value for name, value in settings.pins.items() if name in kernel.header.tuned}
        self.plans[kernel.name] = kernel.prepare(
            **args,
            grid=launch.grid,
            pins={**pins, **launch.pins},
            device=launch.device,
            retune=True,
            declined=settings.declined,
            executor=_compilers(settings.compilers),
            gpu_lock=settings.gpu_lock,
        )
        return self.plans[kernel.name]

    def vendor(self, job: Job, args: Mapping[str, Any]) -> list[Form]:
        return self.forms

    def checked(self, forms: Sequence[Form]) -> list[Form]:
        return list(forms)

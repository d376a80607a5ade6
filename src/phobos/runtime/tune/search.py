"""Finds the fastest variant by timing.

Every combination is compiled, in parallel, and checked against the others. Then they race. The best few try leaving out
each of the compiler's optional steps. An omission that wins is kept, and the others that won are tried on top of it.
Last, the winner tries half the threads, and other budgets of registers: see `occupancy.py`.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from dataclasses import replace

from phobos import environment
from phobos.diagnostics import CompileError, DoesNotFit, KernelError, LaunchError
from phobos.options import LaunchBounds
from phobos.runtime import forks
from phobos.runtime.arguments.call import check_against, check_header
from phobos.runtime.compile import build, specialization
from phobos.runtime.compile.build import Compiled, Job
from phobos.runtime.compile.variants import Variant, warn
from phobos.runtime.compile.workers import Workers, compile_or_explain, worker_count
from phobos.runtime.devices.function import load
from phobos.runtime.timer import Burst
from phobos.runtime.tune.agreement import Judge
from phobos.runtime.tune.comparing import tolerance_of
from phobos.runtime.tune.occupancy import FEW_REGISTERS, counts_to_try, is_open
from phobos.runtime.tune.progress import progress_bar
from phobos.runtime.tune.race import race
from phobos.runtime.tune.request import Request, Trial
from phobos.runtime.tune.sandbox import Sandbox

FINALISTS = 3
FINALIST_SLACK = 1.25  # an optional step may cost this much, so a variant this much slower may yet win
LATER_SLACK = 1.05  # the same, once each has left out its worst step
BY_THE_LAUNCHER = frozenset(["splitting", "holding"])  # the steps that change which constants are best
WIN = 0.996  # a smaller gain is noise

_timing = forks.lock()  # threads that tune at the same time would disturb each other's figures


class _Spills(DoesNotFit):
    """Such a variant is slow, and takes the driver seconds to assemble. It is tried only if no other runs."""


class _Disagrees(LaunchError):
    """The variant computes something else than the reference, or than the first variant."""


class Search:
    """`base` is the first variant that takes the call."""

    def __init__(self, request: Request, base: Variant) -> None:
        self.request, self.base = request, base
        self.variants, self.device, self.call = request.variants, request.device, request.call
        self.executor, self.workers = request.executor, Workers()
        self.in_parallel = self.allows_spills = False
        self.trials: list[Trial] = []
        self._bursts: dict[Trial, Burst] = {}
        self._sandbox: Sandbox | None = None
        self._judge: Judge | None = None
        self._arguments_drift = False  # a launch changes what the next one reads, since the tuner may overwrite it

    def __enter__(self) -> Search:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.workers.close()
        if self._sandbox and kind is not KernelError:  # after a fault the driver refuses every call
            self._sandbox.close()
        self._bursts.clear()
        self._judge = None

    def run(self, combinations: list[dict[str, int]], declined: frozenset[str] | None) -> Trial:
        """The optional steps are searched only if `declined` is None."""
        admitted = self.admit([Trial(pins, declined or frozenset()) for pins in combinations])
        if not admitted and (spilling := [trial for trial in self.trials if isinstance(trial.error, _Spills)]):
            self.allows_spills, self.trials = True, [trial for trial in self.trials if trial not in spilling]
            admitted = self.admit([Trial(trial.pins, trial.declined) for trial in spilling])
        unsplit = [Trial(trial.pins, steps) for trial in admitted if (steps := BY_THE_LAUNCHER & trial.optional)]
        if unsplit and declined is None:  # other constants may be best without a split
            admitted += self.admit(unsplit)
        ranked = self.race(admitted)
        if not ranked:
            raise next(trial.error for trial in self.trials if trial.error)
        best = ranked[0]
        if declined is None:
            best = self.decline_steps([t for t in ranked[:FINALISTS] if t.seconds <= FINALIST_SLACK * best.seconds])
            best = self.bound_launch(best)
        for trial in self.trials:
            outcome = f"skipped: {trial.error}" if trial.error else f"{trial.seconds * 1e6:.1f} us"
            environment.logger().debug("%s with %s: %s", self.variants.name, trial, outcome)
        self.report_failures()
        return best

    def decline_steps(self, finalists: list[Trial]) -> Trial:
        untried = {trial: trial.optional for trial in finalists}
        while any(untried.values()):
            rivals = {
                trial: {step: Trial(trial.pins, trial.declined | {step}) for step in sorted(steps)}
                for trial, steps in untried.items()
            }
            self.race([*untried, *self.admit([rival for found in rivals.values() for rival in found.values()])])
            untried = {}
            for trial, found in rivals.items():
                wins = {step: rival for step, rival in found.items() if rival.seconds < WIN * trial.seconds}
                best = min(wins.values(), key=lambda rival: rival.seconds, default=trial)
                untried[best] = {step for step in best.optional if step in wins or step not in trial.optional}
            bar = LATER_SLACK * min(trial.seconds for trial in untried)
            untried = {trial: steps for trial, steps in untried.items() if trial.seconds <= bar}
        return min(untried, key=lambda trial: trial.seconds)

    def bound_launch(self, best: Trial) -> Trial:
        """Chooses what `@launch` leaves open: the threads, and then the CTAs on an SM."""
        assert best.variant and best.variant.compiled
        compiled, steps = best.variant.compiled, best.optional | best.declined
        has_choices = is_open(compiled) and self.attribute(best, "NUM_REGS") > FEW_REGISTERS
        # Two warpgroups that neither keep MMAs in flight nor ping-pong may do better as two CTAs.
        is_in_step = "wgmma.mma_async" in compiled.ptx and not steps & {"lookahead", "turns"}
        threads = (
            self.variants.header(best.variant.job.constants).threads if is_in_step else compiled.contract["threads"]
        )
        is_unbounded = not any(attribute.name == "launch" for attribute in self.variants.definition.attributes)
        if is_unbounded and (has_choices or is_in_step):
            best = self.challenge(best, [LaunchBounds(threads // 2)])
            # A small tile leaves most of its threads idle, so it goes on for as long as it gains.
            while has_choices and (won := best.launch_bounds.threads) and won < threads and won % 64 == 0:
                threads, best = won, self.challenge(best, [LaunchBounds(won // 2)])
        if not has_choices:
            return best
        threads = best.launch_bounds.threads or threads
        counts = counts_to_try(threads, self.attribute(best, "NUM_REGS"), self.device.target)
        return self.challenge(best, [best.launch_bounds._replace(min_blocks=count) for count in counts])

    def challenge(self, best: Trial, others: list[LaunchBounds]) -> Trial:
        """Bounds that make ptxas spill are not taken, as the author would be warned of what they did not choose."""
        rivals = self.admit([Trial(best.pins, best.declined, launch_bounds=bounds) for bounds in others])
        local_bytes = self.attribute(best, "LOCAL_SIZE_BYTES")
        rivals = [rival for rival in rivals if self.attribute(rival, "LOCAL_SIZE_BYTES") <= local_bytes]
        rivals = [rival for rival in rivals if rival.keeps_its_threads]
        first = self.race([best, *rivals])[0] if rivals else best
        return first if first.seconds < WIN * best.seconds else best

    def attribute(self, trial: Trial, name: str) -> int:
        assert trial.variant and trial.variant.compiled
        return load(self.device.gpu, trial.variant.compiled.ptx, trial.variant.compiled.contract).attribute(name)

    def report_failures(self) -> None:
        """A variant that does not fit is expected. One that the compiler or the driver fails on is not."""
        for trial in self.trials:
            error = trial.error
            if isinstance(error, CompileError) and not isinstance(error, DoesNotFit) and not error.diagnostic.span:
                warn(f"tuning `{self.variants.name}` skipped {trial}: {error.diagnostic.message}")
                return

    def race(self, trials: list[Trial]) -> list[Trial]:
        """The fastest comes first."""
        if not trials:
            return []
        with self.exclusive(f"racing {len(trials)} variants"):
            times = race([self._bursts[trial] for trial in trials])
        for trial, seconds in zip(trials, times, strict=True):
            trial.seconds = seconds
        return sorted(trials, key=lambda trial: trial.seconds)

    def admit(self, trials: list[Trial]) -> list[Trial]:
        """Compiles, launches and checks them, and returns those that are right."""
        self.trials += trials
        self.in_parallel |= len(trials) > 2 and worker_count() > 1  # for one or two, starting workers costs more
        started = time.perf_counter()
        with progress_bar(f"tuning {self.variants.name}", 2 * len(trials)) as advance:
            threads = ThreadPoolExecutor(len(trials) if self.executor else worker_count())
            try:
                for loaded in as_completed([threads.submit(self.load, trial) for trial in trials]):
                    loaded.result()
                    advance()
            finally:
                threads.shutdown(wait=False, cancel_futures=True)
            environment.logger().debug("loaded %d variants in %.1f s", len(trials), time.perf_counter() - started)
            for trial in trials:
                if trial.variant:
                    self.try_out(trial, trial.variant)
                advance()
        return [trial for trial in trials if not trial.error]

    def load(self, trial: Trial) -> None:
        try:
            constants = {**self.base.job.constants, **trial.pins}
            check_header(self.call, self.variants.header(constants))
            options = replace(self.base.job.options, declined=trial.declined, launch_bounds=trial.launch_bounds)
            job = replace(self.base.job, constants=constants, options=options)
            compiled = self.build(job)
            self.variants.remember(job, compiled)
            summary = replace(self.base.summary, parameters=compiled.contract["parameters"])
            assumed = compiled.contract["assumptions"]
            check_against(self.call, summary.parameters, assumed["aligned"], assumed.get("sizes", ()))
            if specialization.overlaps_of(self.call, summary.written) - options.overlaps:
                raise LaunchError("these constants write a tensor that overlaps another, and the first values do not")
            if compiled.spills and not self.allows_spills:
                raise _Spills(None, "its tiles do not fit in the registers")
            variant = Variant(job, summary, compiled)
            if compiled.workload:
                grid = self.device.grid(variant, self.call, self.request.grid)
                variant = self.device.split(variant, self.call, grid, self.build)
            assert variant.compiled
            load(self.device.gpu, variant.compiled.ptx, variant.compiled.contract)
            trial.variant = variant
        except (CompileError, LaunchError) as error:
            trial.error = error

    def build(self, job: Job) -> Compiled:
        return build.cached(job) or build.keep(job, self.compile(job))

    def compile(self, job: Job) -> Compiled:
        if self.executor:
            return self.executor.submit(compile_or_explain, job).result()
        return self.workers.compile(job) if self.in_parallel else compile_or_explain(job)

    @contextmanager
    def exclusive(self, activity: str) -> Iterator[None]:
        """No other search uses the GPU meanwhile."""
        with _timing, self.request.gpu_lock(activity):
            yield

    def try_out(self, trial: Trial, variant: Variant) -> None:
        """Checks the variant's results, and makes its burst."""
        sandbox, judge = self.set_up()
        environment.logger().debug("launching %s with %s", self.variants.name, trial)
        try:
            launch = sandbox.launcher(variant, self.request.grid)

            def run() -> None:
                with self.exclusive(f"timing {trial}"):
                    sandbox.run_once(launch)

            if objection := judge.objection(str(trial), run):
                raise _Disagrees(f"tuning `{self.variants.name}` dropped {trial}: {objection}")
            with self.exclusive(f"timing {trial}"):
                self._bursts[trial] = sandbox.burst(launch)
        except LaunchError as error:
            trial.error = error
        except KernelError as error:
            raise KernelError(f"while tuning `{self.variants.name}` with {trial}, {error}") from None
        if isinstance(trial.error, _Disagrees):
            warn(str(trial.error))

    def set_up(self) -> tuple[Sandbox, Judge]:
        """Makes the copies at the first call, and consults the reference whenever its answer may have changed."""
        request, is_first = self.request, self._sandbox is None
        if self._sandbox is None or self._judge is None:
            uses = [p for trial in self.trials if trial.variant for p in trial.variant.summary.parameters]
            read = {parameter["name"] for parameter in uses if parameter.get("read")}
            written = {parameter["name"] for parameter in uses if parameter.get("written")}
            copied = written - request.overwrite
            with self.exclusive("copying the arguments"):
                self._sandbox = Sandbox(self.device, self.call, read, copied, request.allocated)
            tensors = self._sandbox.call.tensors
            tolerance = tolerance_of(self.base.job, [tensor.dtype.numpy for tensor in tensors.values()])
            compared = {name: tensor for name, tensor in tensors.items() if name in written}
            self._judge = Judge(self.device.gpu, compared, tolerance)
            self._arguments_drift = bool(read & written & request.overwrite) and self.call.ordinal is not None
        if request.reference and (is_first or self._arguments_drift):
            self._judge.adopt_reference(request.consult_reference(self.base.summary.outputs), self.call.tensors)
        return self._sandbox, self._judge

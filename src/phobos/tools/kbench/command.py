"""The command line of `phobos kbench`, and the order in which benchmarks run."""

from __future__ import annotations

import argparse
import os
import queue
import shlex
import sys
import tempfile
import threading
import time
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import phobos
from phobos.diagnostics import Error
from phobos.intmath import cdiv
from phobos.runtime import driver
from phobos.runtime.compile.workers import worker_count
from phobos.runtime.module import load
from phobos.target import find_target, runs_on
from phobos.tools.common import UsageError, assignments, chip_argument, integer, split_settings, write_whole
from phobos.tools.kbench import catalog, peers, report
from phobos.tools.kbench.catalog import Benchmark
from phobos.tools.kbench.measure import Settings, blank_result, measure
from phobos.tools.kbench.peaks import GpuFacts, gpu_facts
from phobos.tools.kbench.results import Result
from phobos.tools.kbench.worker import Failed, GpuLock, Worker

NO_GPU = "kbench needs an NVIDIA GPU, and there is none; `phobos run FILE.ph` runs a kernel without one"
BENCHMARK_SECONDS = 900
# Each worker holds its own arguments, the tuner's copies and a few libraries on the GPU.
WORKER_BYTES = 4 << 30


def _positive(text: str) -> float:
    try:
        if 0 < float(text) < float("inf"):
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"`{text}` is not a positive number")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "phobos-kbench", description="Tune, check and time the bundled kernels beside the vendor's."
    )
    add = parser.add_argument
    add("--version", action="version", version=f"phobos {phobos.__version__}")
    add("--list", action="store_true", help="list the benchmarks, and run none")
    groups = ", ".join(catalog.GROUPS)
    names = f"run only these, with commas: names, patterns such as 'flash*', or the groups {groups}"
    add("--bench", action="append", default=[], metavar="NAME", help=names)
    add("--sweep", action="store_true", help="run the half-precision product over many shapes")
    add("--autotune", action="append", default=[], metavar='"DIM=VAL ..."', help="pin tuned names")
    add("--size", action="append", default=[], metavar='"DIM=VAL ..."', help="change sizes")
    steps = "leave out these optional steps of the compiler, with commas, or `none` (default: the tuner chooses)"
    add("--decline", metavar="STEPS", help=steps)
    add("--chip", type=chip_argument, help="run this chip's PTX (default: the best that the GPU runs)")
    add("--csv", nargs="?", type=Path, const=Path("phobos-kbench.csv"), metavar="PATH", help="write the rates as CSV")
    add("--json", type=Path, metavar="PATH", help="write everything as JSON, every tuned variant included")
    for precision in report.PRECISIONS:
        add(f"--peak-{precision}", type=_positive, metavar="TFLOPS", help=f"the GPU's {precision} peak, in TFLOP/s")
    add("--variants", action="store_true", help="also print each variant that the tuner tried")
    add("--no-triton", action="store_true", help="leave out Triton's column")
    add("--jobs", type=int, metavar="N", help="benchmarks in progress at once; only one times at any moment")
    add("--hang", type=int, default=20, metavar="SECONDS", help="the longest that one may hold the GPU (default: 20)")
    return parser


def main(argv: Sequence[str]) -> int:
    parser = _parser()
    options = parser.parse_args(argv, argparse.Namespace(command=shlex.join([parser.prog, *argv])))
    try:
        return _run(options)
    except UsageError as error:
        parser.error(str(error))


def _numbers(texts: Sequence[str], known: Collection[str], whose: str) -> dict[str, int]:
    words = split_settings(texts)
    numbers = {name: integer(name, text) for name, text in assignments(words, known, whose).items()}
    for name, number in numbers.items():
        if number < 1:
            raise UsageError(f"`{name}` must be positive, not {number}")
    return numbers


def _tuned_names(benchmarks: Sequence[Benchmark]) -> list[str]:
    modules = [load(path) for path in dict.fromkeys(benchmark.path for benchmark in benchmarks)]
    return sorted({name for module in modules for kernel in module for name in module[kernel].header.tuned})


def _run(options: argparse.Namespace) -> int:
    names = [name.strip() for text in options.bench for name in text.split(",")] + ["sweep"] * options.sweep
    benchmarks = catalog.select(names)
    sizes = _numbers(options.size, sorted({name for b in benchmarks for name in b.job.sizes}), "--size")
    pins = _numbers(options.autotune, _tuned_names(benchmarks), "--autotune")
    benchmarks = [benchmark.resized(sizes) for benchmark in benchmarks]
    for flag in ("jobs", "hang"):
        if (value := getattr(options, flag)) is not None and value < 1:
            raise UsageError(f"--{flag} must be positive, not {value}")
    if options.list:
        print(report.listing(benchmarks))
        return 0
    for path in filter(None, (options.csv, options.json)):
        if path.is_dir() or not path.parent.is_dir():
            raise Error(f"cannot write {path}: {'it is a folder' if path.is_dir() else 'its folder does not exist'}")

    if not driver.gpu_count():
        raise Error(NO_GPU)
    gpu = _gpu(options)
    if not names:
        capability = driver.gpu().capability
        benchmarks = [b for b in benchmarks if not b.chip or runs_on(find_target(b.chip), capability)]
    roomy = max(1, driver.gpu().free_bytes // WORKER_BYTES)
    jobs = min(len(benchmarks), options.jobs or min(roomy, max(1, worker_count() * 3 // 4)))
    steps = options.decline and frozenset(options.decline.replace(",", " ").split()) - {"none"}
    triton = not options.no_triton and peers.triton_is_installed()
    triton = triton and any(peers.has_triton_version(benchmark.job) for benchmark in benchmarks)
    compilers = min(worker_count(), cdiv(2 * worker_count(), jobs))

    with tempfile.TemporaryDirectory(prefix="phobos-kbench-") as folder:
        gpu_lock = GpuLock(os.path.join(folder, "gpu.lock"), options.hang)
        settings = Settings(pins, steps if options.decline else None, gpu.chip, triton, compilers, gpu_lock)
        results = _show(benchmarks, settings, jobs, gpu, options)
    return int(any(result.failure for result in results))


def _gpu(options: argparse.Namespace) -> GpuFacts:
    gpu = gpu_facts()
    if options.chip and not runs_on(options.chip, driver.gpu().capability):
        raise Error(f"the {gpu.name} cannot run PTX for {options.chip.name}; its own chip is {gpu.chip}")
    given = {precision: getattr(options, f"peak_{precision}") for precision in report.PRECISIONS}
    peaks = gpu.peak_flops | {precision: 1e12 * peak for precision, peak in given.items() if peak}
    return replace(gpu, chip=options.chip.name if options.chip else gpu.chip, peak_flops=peaks)


def _show(
    benchmarks: Sequence[Benchmark], settings: Settings, jobs: int, gpu: GpuFacts, options: argparse.Namespace
) -> list[Result]:
    """Prints and saves each result as it comes, so that a run that is cut short keeps what it found."""
    table, started = report.Table(gpu, [benchmark.name for benchmark in benchmarks], settings.triton), time.monotonic()
    print(f"{report.describe_gpu(gpu)}\n\n{table.heading()}", flush=True)
    results: list[Result] = []
    order = {benchmark.name: position for position, benchmark in enumerate(benchmarks)}
    with report.Progress(len(benchmarks)) as progress, _running(benchmarks, settings, jobs) as finished:
        for _ in benchmarks:
            result = finished.get()
            results = sorted([*results, result], key=lambda result: order[result.benchmark])
            with progress.step():
                print("\n".join([table.row(result), *table.variants(result) * options.variants]), flush=True)
                for note in report.notes(result):
                    print(note, file=sys.stderr)
            texts = {
                options.csv: report.as_csv(gpu, results),
                options.json: report.as_json(options.command, gpu, results),
            }
            write_whole({path: text.encode() for path, text in texts.items() if path})
    if len(results) > 1:
        print(f"\n{report.summary(results)}. It took {time.monotonic() - started:.0f} s.")
    return results


@contextmanager
def _running(benchmarks: Sequence[Benchmark], settings: Settings, jobs: int) -> Iterator[queue.SimpleQueue[Result]]:
    """While one worker times, the others compile and check. Results arrive in the order that they finish."""
    waiting, stopped = iter(benchmarks), threading.Event()
    finished: queue.SimpleQueue[Result] = queue.SimpleQueue()

    def serve(worker: Worker) -> None:
        while not stopped.is_set() and (benchmark := next(waiting, None)):
            try:
                finished.put(worker.call(measure, benchmark, settings))
            except Exception as error:
                failure = str(error) if isinstance(error, Failed) else f"{type(error).__name__}: {error}"
                finished.put(replace(blank_result(benchmark), failure=failure))

    os.environ.setdefault("OMP_NUM_THREADS", "1")  # or each worker's NumPy would start a thread for every core
    with ThreadPoolExecutor(jobs) as threads, ExitStack() as workers:
        for _ in range(jobs):
            threads.submit(serve, workers.enter_context(Worker(BENCHMARK_SECONDS)))
        try:
            yield finished
        finally:
            stopped.set()

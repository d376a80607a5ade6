"""Results as a table, as CSV and as JSON."""

from __future__ import annotations

import csv
import io
import json
import math
import statistics
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict

import rich.console
import rich.progress

from phobos import environment
from phobos.tools.common import table
from phobos.tools.kbench.catalog import Benchmark
from phobos.tools.kbench.peaks import GpuFacts
from phobos.tools.kbench.peers import peer_name
from phobos.tools.kbench.results import Result, Timing

JSON_VERSION = 1
CSV_COLUMNS = ("benchmark", "impl", "precision", "gflops", "peak_gflops", "pct_of_peak")
PRECISIONS = ("fp32", "fp16tc", "fp16tcf32acc")


def listing(benchmarks: Sequence[Benchmark]) -> str:
    rows = [
        (b.name, b.path.name, peer_name(b.job), " ".join(f"{name}={size}" for name, size in b.job.sizes.items()))
        for b in benchmarks
    ]
    return "\n".join(table(rows))


class Progress:
    """A bar on a terminal's standard error, which makes way for each row of the table."""

    def __init__(self, total: int) -> None:
        parts = rich.progress
        self.bar = parts.Progress(
            *("tuning and timing", parts.BarColumn(), parts.MofNCompleteColumn(), parts.TimeElapsedColumn()),
            console=rich.console.Console(stderr=True, no_color=not environment.color()),
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self.task, self.shown = self.bar.add_task("", total=total), sys.stderr.isatty()

    def __enter__(self) -> Progress:
        if self.shown:
            self.bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self.shown:
            self.bar.stop()

    @contextmanager
    def step(self) -> Iterator[None]:
        self.__exit__()
        yield
        self.bar.advance(self.task)
        self.__enter__()


def describe_gpu(gpu: GpuFacts) -> str:
    peaks = [
        f"{name} {gpu.peak_flops[name] / 1e12:.1f} TFLOP/s"
        if name in gpu.peak_flops
        else f"{name} unknown (give --peak-{name})"
        for name in PRECISIONS
    ]
    return (
        f"{gpu.name}: {gpu.sm_count} SMs at {gpu.clock_hz / 1e6:.0f} MHz, running {gpu.chip} code\n"
        f"Peaks: {', '.join(peaks)}, memory {gpu.bytes_per_second / 1e9:.0f} GB/s"
    )


class Table:
    def __init__(self, gpu: GpuFacts, names: Sequence[str], triton: bool) -> None:
        self.gpu, self.triton = gpu, triton
        self.name_width = max(map(len, [*names, "benchmark"]))

    def heading(self) -> str:
        return self._line("benchmark", "phobos", "of peak", "peer", "", "ratio", "triton", "error", "constants")

    def row(self, result: Result) -> str:
        if result.failure or not result.ours or not result.peer:
            reason = (result.failure or "").strip().split("\n")[0]
            return f"{result.benchmark:{self.name_width}}  FAILED: {reason}"
        return self._line(
            result.benchmark,
            _rate(result, result.ours),
            self._share(result, result.ours),
            result.peer.name,
            _rate(result, result.peer),
            "-" if result.peer.ratio is None else f"{result.peer.ratio:.3f}",
            _rate(result, result.triton) if result.triton else "-",
            f"{result.error:.0e}",
            "; ".join(map(str, result.winners)),
        )

    def variants(self, result: Result) -> list[str]:
        return [
            f"    {'skipped':>12}  {variant}: {variant.skipped.splitlines()[0]}"
            if variant.skipped
            else f"    {(variant.seconds or 0) * 1e6:9.1f} us  {variant.registers:3} registers"
            f"  {variant.local_bytes:4} B local  {variant.shared_bytes:6} B shared  {variant}"
            for variant in result.variants
        ]

    def _line(self, *cells: str) -> str:
        name, ours, share, peer, theirs, ratio, triton, error, constants = cells
        third = f"  {triton:>13}" if self.triton else ""
        left = f"{name:{self.name_width}}  {ours:>13}  {share:>7}  {peer:7} {theirs:>13}  {ratio:>6}"
        return f"{left}{third}  {error:>5}  {constants}"

    def _share(self, result: Result, timing: Timing) -> str:
        if result.traffic_bytes:
            work, peak = float(result.traffic_bytes), float(self.gpu.bytes_per_second)
        else:
            work, peak = result.flops, self.gpu.peak_flops.get(result.precision, 0.0)
        return f"{work / timing.seconds / peak:.0%}" if peak and timing.seconds else "-"


def _rate(result: Result, timing: Timing) -> str:
    if timing.seconds is None:
        return timing.note.partition(":")[0]
    if result.traffic_bytes:
        return f"{result.traffic_bytes / timing.seconds / 1e9:.0f} GB/s"
    return f"{result.flops / timing.seconds / 1e12:.1f} TFLOP/s"


def notes(result: Result) -> list[str]:
    """What the table has no room for."""
    lines = [text if "warning: " in text else f"warning: {text}" for text in result.warnings]
    lines += [
        f"warning: {t.name} on {result.benchmark} {t.note}" for t in result.timings if t.note.startswith("failed")
    ]
    return [*lines, result.failure] if result.failure and "\n" in result.failure.strip() else lines


def summary(results: Sequence[Result]) -> str:
    ratios = {result.benchmark: result.peer.ratio for result in results if result.peer and result.peer.ratio}
    if not ratios:
        return "No ratios to sum up"
    worst = min(ratios, key=ratios.__getitem__)
    mean = statistics.geometric_mean(ratios.values())
    return f"Geometric mean {mean:.3f} over {len(ratios)} of {len(results)} rows; minimum {ratios[worst]:.3f}, {worst}"


def as_csv(gpu: GpuFacts, results: Sequence[Result]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(CSV_COLUMNS)
    for result in results:
        peak = gpu.peak_flops.get(result.precision)
        for timing in result.timings:
            if timing.seconds:
                rate = result.flops / timing.seconds
                against_peak = (f"{peak / 1e9:.1f}", f"{100 * rate / peak:.2f}") if peak else ("", "")
                writer.writerow((result.benchmark, timing.name, result.precision, f"{rate / 1e9:.1f}", *against_peak))
    return text.getvalue()


def as_json(command: str, gpu: GpuFacts, results: Sequence[Result]) -> str:
    rows = [asdict(result) for result in results]
    for row in rows:
        if row["error"] is not None and not math.isfinite(row["error"]):  # JSON has no infinity
            row["error"] = None
    return (
        json.dumps({"version": JSON_VERSION, "command": command, "card": asdict(gpu), "results": rows}, indent=2) + "\n"
    )

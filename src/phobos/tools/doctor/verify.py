"""`phobos doctor --verify`: runs the cases in child processes, and writes the report and the record."""

from __future__ import annotations

import argparse
import json
import queue
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from phobos import environment
from phobos.diagnostics import Error, LaunchError
from phobos.runtime import driver
from phobos.runtime.compile.workers import worker_count
from phobos.runtime.devices.chips import record_verification, runnable_chips
from phobos.runtime.devices.cuda import Cuda
from phobos.runtime.devices.device import parse_device
from phobos.runtime.devices.host import Sim
from phobos.target import find_target
from phobos.tools.common import UsageError, write_whole
from phobos.tools.doctor.cases import Case, all_cases, run_case
from phobos.tools.doctor.findings import examine
from phobos.tools.kbench.worker import Failed, Worker

REPORT_VERSION = 1
PROGRAMS = 200  # a run with fewer makes no chip a default
TIMEOUT_SECONDS = 120
MOST_JOBS = 4
MOST_FAILURES = 10  # more would say nothing new, and each may be a wait for a kernel that hangs


class Result(NamedTuple):
    name: str
    status: str
    detail: str
    seconds: float


def verify(options: argparse.Namespace) -> int:
    for name in ("timeout", "jobs"):
        if getattr(options, name) == 0:
            raise UsageError(f"--{name} must be at least 1")
    path = options.report or Path("phobos-verify.json")
    if path.is_dir() or not path.parent.is_dir():
        raise Error(f"cannot write {path}: {'it is a folder' if path.is_dir() else 'its folder does not exist'}")
    device = _open(options.device or "cuda")
    programs = PROGRAMS if options.programs is None else options.programs
    every = all_cases(isinstance(device, Cuda), programs)
    cases = [case for case in every if fnmatchcase(case.name, options.only or "*")]
    if not cases:
        raise UsageError(f"no case matches `{options.only}`; the first is `{every[0].name}`, and `*` is any text")

    print(f"running {len(cases)} cases on {device} and on cpu", file=sys.stderr)
    results, jobs = list[Result](), min(len(cases), options.jobs or min(MOST_JOBS, worker_count()))
    for result in _run(cases, str(device), jobs, options.timeout or TIMEOUT_SECONDS):
        results.append(result)
        reason = result.detail.partition("\n")[0]
        print(f"{result.status:7}  {result.name}{': ' * bool(reason)}{reason}", flush=True)

    counts = Counter(result.status for result in results)
    is_whole = len(results) == len(every) and programs >= PROGRAMS
    report = {
        "version": REPORT_VERSION,
        "device": str(device),
        "passed": not counts["failed"],
        "whole": is_whole,
        "machine": [[finding.topic.strip(), finding.state] for finding in examine()],
        "cases": [result._asdict() for result in results],
    }
    left = f", and {len(cases) - len(results)} were not run" if len(results) < len(cases) else ""
    print(f"\n{counts['passed']} passed, {counts['failed']} failed, {counts['skipped']} too large for the chip{left}")
    if isinstance(device, Cuda) and not device.target.is_default:
        print(_record(device, not counts["failed"], is_whole))
    write_whole({path: json.dumps(report, indent=1).encode()})
    print(f"The report is in {path}.{' Please attach it to a bug report.' * bool(counts['failed'])}")
    return int(bool(counts["failed"]))


def _open(name: str) -> Cuda | Sim:
    try:
        kind, ordinal, target = parse_device(name)
    except LaunchError as error:
        raise UsageError(str(error)) from None
    if kind == "cpu":
        raise UsageError("`cpu` is what the device is compared with; name a GPU, or `sim:CHIP`")
    if kind == "sim":
        return Sim(target or find_target(environment.chip()))
    return Cuda.open(ordinal or 0, target or runnable_chips(driver.gpu(ordinal or 0))[0])


def _run(cases: Sequence[Case], device: str, jobs: int, timeout_seconds: int) -> Iterator[Result]:
    """In the order of the cases. A child that faults, dies or runs out of time fails its case, and is replaced."""
    idle, failures = queue.SimpleQueue[Worker](), 0

    def run_one(case: Case) -> Result:
        worker, started = idle.get(), time.monotonic()
        try:
            status, detail = worker.call(run_case, case, device)
        except Failed as error:
            status, detail = "failed", str(error)
        finally:
            idle.put(worker)
        return Result(case.name, status, detail, round(time.monotonic() - started, 2))

    # On the way out the cases that wait are dropped, then the children are ended, and so the threads are freed.
    with ThreadPoolExecutor(jobs) as threads, ExitStack() as stack:
        for _ in range(jobs):
            idle.put(stack.enter_context(Worker(timeout_seconds)))
        stack.callback(threads.shutdown, wait=False, cancel_futures=True)
        for result in threads.map(run_one, cases):
            yield result
            if result.status == "failed":
                failures += 1
            if failures == MOST_FAILURES:
                return


def _record(device: Cuda, passed: bool, is_whole: bool) -> str:
    """Any failure takes the default away, but only a whole run gives it."""
    gpu, chip = device.gpu, device.target.name
    if passed and not is_whole:
        return f"Only a run of all the cases makes {chip} the default."
    if not record_verification(gpu, device.target, passed):
        return "The result could not be recorded, so the default chip is unchanged."
    return f"{chip} is {'now' if passed else 'not'} the default on the {gpu.name}."

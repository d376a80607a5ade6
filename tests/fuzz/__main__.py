"""Checks the results of generated programs, and shrinks those that fail: `make fuzz ARGS="--device sim:sm_80"`."""

import argparse
import os
import queue
import sys
import tempfile
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from fuzz.blame import blame
from fuzz.compare import INVALID, SLOW, TOO_BIG, Fault, compare
from fuzz.families import SHARES, generate
from fuzz.shrink import shrink

import phobos
from phobos.runtime.devices.device import parse_device
from phobos.tools.kbench.worker import Failed, Worker

VERIFIED_ONE_IN = 8  # of the programs that pass: these have their IR verified after every pass
REPRODUCER = '''"""Seed {seed} on {device}. Run it with `PYTHONPATH=tests python FILE`."""

from math import inf, nan

from fuzz.compare import compare
from fuzz.program import Case, Contents, Tensor

SOURCE = """\\
{case.source}"""
TENSORS = (
{tensors})

fault = compare(Case(SOURCE, TENSORS, {case.scalars}, {case.grid}, {case.family!r}), {device!r}, {chip!r})
print(fault.detail if fault else "passes")
'''


def parse_arguments():
    parser = argparse.ArgumentParser(prog="fuzz", description=__doc__)
    add = parser.add_argument
    add("--device", default="sim:sm_75,sim:sm_80,sim:sm_90a", help="several, with commas, take the seeds in turn")
    add("--count", type=int, default=2000, help="how many programs")
    add("--seed", type=int, default=0, help="the first program's seed; the others follow it")
    add("--family", default=",".join(SHARES), help="the kinds of program, with commas (%(default)s)")
    add("--jobs", type=int, default=os.cpu_count() or 1, help="how many processes")
    add("--seconds", type=float, default=float("inf"), help="start no program after this long")
    add("--shrink", type=float, metavar="SECONDS", help="the time for each kind of fault (60; on a GPU, 10), or 0")
    add("--timeout", type=float, metavar="SECONDS", help="after which a program counts as hung (120; on a GPU, 40)")
    add("--ptxas", action="store_true", help="also assemble each program for the simulated chip")
    add("--out", type=Path, default=Path("build/fuzz"), help="where a script goes for each program that fails")
    add("--show", action="store_true", help="print the programs instead of running them")
    options = parser.parse_args()
    for name in options.device.split(","):
        try:
            parse_device(name)
        except phobos.Error as error:
            parser.error(str(error))
    options.family = tuple(options.family.split(","))
    if not set(options.family) <= set(SHARES):
        parser.error(f"the families are {', '.join(SHARES)}")
    on_gpu = "cuda" in options.device
    if on_gpu and not options.show and not phobos.gpu_count():
        parser.error("there is no GPU")
    if options.jobs < 1:
        parser.error("--jobs must be positive")
    if options.shrink is None:
        options.shrink = 10 if on_gpu else 60
    options.timeout = options.timeout or (40 if on_gpu else 120)
    return options


class Batch:
    def __init__(self, options, workers):
        self.options, self.devices = options, options.device.split(",")
        self.deadline = time.monotonic() + options.seconds
        self.idle = queue.SimpleQueue()
        for worker in workers:
            self.idle.put(worker)
        self.finished = []  # the family of each program
        self.faults = defaultdict(list)  # by family and kind, the seeds and what each reported

    def target(self, seed):
        device = self.devices[seed % len(self.devices)]
        return device, device.removeprefix("sim:") if self.options.ptxas and device.startswith("sim:") else None

    def attempt(self, program, seed):
        return self.in_worker(compare, program.case(), *self.target(seed))

    def culprit(self, case, seed, fault):
        """A line that names the pass at fault, if one can be found."""
        device, _ = self.target(seed)
        if device == "cpu" or fault.kind in (INVALID, SLOW, TOO_BIG):
            return ""
        if found := self.in_worker(blame, case, device, fault.declined):
            return f"\nAt fault: {found.kind}"
        return "\nEvery transform is right on cpu, and the IR is valid after every pass"

    def in_worker(self, function, *args):
        worker = self.idle.get()
        try:
            return worker.call(function, *args)
        except Failed as failure:
            return Fault(str(failure).split("\n")[0], str(failure))
        finally:
            self.idle.put(worker)

    def program(self, seed):
        return generate(seed, self.options.family)

    def save(self, case, seed, suffix=""):
        (device, chip), path = self.target(seed), self.options.out / f"seed_{seed}{suffix}.py"
        tensors = "".join(f"    {tensor},\n" for tensor in case.tensors)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(REPRODUCER.format(seed=seed, device=device, chip=chip, case=case, tensors=tensors))
        return path

    def test(self, seed):
        if time.monotonic() > self.deadline:
            return
        program = self.program(seed)
        fault, (device, _) = self.attempt(program, seed), self.target(seed)
        if not fault and device != "cpu" and seed % VERIFIED_ONE_IN == 0:
            fault = self.in_worker(blame, program.case(), device, (), False)
        if fault:
            self.faults[program.family, fault.kind].append((seed, fault))
            if fault.kind != TOO_BIG:
                verdict = fault.kind + self.culprit(program.case(), seed, fault)
                self.save(program.case(), seed).with_suffix(".txt").write_text(f"{verdict}\n{fault.detail}\n")
                print(f"seed {seed} on {device}, {program.family}: {verdict}", flush=True)
        self.finished.append(program.family)
        if (count := len(self.finished)) % 500 == 0:
            print(f"{count} programs", file=sys.stderr, flush=True)

    def report(self, key):
        """Shrinks the shortest program of a family with one kind of fault."""
        _, kind = key
        seed, fault = min(self.faults[key], key=lambda found: len(self.program(found[0]).case().source))

        def still_fails(program):
            nonlocal fault
            found = self.attempt(program, seed)
            if same := found is not None and found.kind == kind:
                fault = found
            return same

        case = shrink(self.program(seed), still_fails, 0 if kind in (INVALID, SLOW) else self.options.shrink).case()
        print(f"\n=== {kind}: {self.save(case, seed, '_shrunk')}\n{case.source}{fault.detail}", flush=True)

    def summary(self, too_big):
        lines = [", ".join(f"{count} {family}" for family, count in Counter(self.finished).most_common())]
        for (family, kind), found in sorted(self.faults.items()):
            lines.append(f"{len(found)} {family}, {kind}: seeds {sorted(seed for seed, _ in found)[:6]}")
        ran, failed = len(self.finished), sum(map(len, self.faults.values()))
        verdict = f"{ran} programs: {ran - failed - too_big} pass, {failed} fail, {too_big} {TOO_BIG}"
        return "\n".join(["", *lines, verdict])


def main():
    options = parse_arguments()
    seeds = range(options.seed, options.seed + options.count)
    if options.show:
        print("\n".join(f"// seed {seed}\n{generate(seed, options.family).case().source}" for seed in seeds))
        return 0

    with ExitStack() as stack:
        os.environ["PHOBOS_CACHE_DIR"] = stack.enter_context(tempfile.TemporaryDirectory(prefix="phobos-fuzz-"))
        os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
        batch = Batch(
            options, [stack.enter_context(Worker(options.timeout)) for _ in range(min(options.jobs, options.count))]
        )
        threads = stack.enter_context(ThreadPoolExecutor(options.jobs))
        stack.callback(threads.shutdown, wait=False, cancel_futures=True)  # so that an interrupt ends the batch
        list(threads.map(batch.test, seeds))
        too_big = sum(len(batch.faults.pop((family, TOO_BIG), [])) for family in SHARES)
        if options.shrink:
            list(threads.map(batch.report, list(batch.faults)))
    print(batch.summary(too_big))
    return 1 if batch.faults else 0


if __name__ == "__main__":
    sys.exit(main())

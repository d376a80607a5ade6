"""Times kernels that differ from the examples, on a GPU: `python benchmarks/variations [FAMILY or NAME ...]`."""

import os
import queue
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from measure import measure
from program import FAMILIES, cases_of

from phobos.tools.kbench.worker import Failed, GpuLock, Worker

CAP = 1.2  # on each ratio in the second mean, so that a weak peer cannot hide a slow kernel
HANG_SECONDS = 20
CASE_SECONDS = 300


def summary(ratios):
    mean, capped = statistics.geometric_mean(ratios), statistics.geometric_mean(min(ratio, CAP) for ratio in ratios)
    return f"geometric mean {mean:.3f}, or {capped:.3f} with each ratio capped at {CAP}, lowest {min(ratios):.3f}"


def main():
    cases = [(family, name) for family in FAMILIES for name in cases_of(family)]
    cases = [case for case in cases if set(case) & set(sys.argv[1:] or case)]
    if unknown := set(sys.argv[1:]) - {word for case in cases for word in case}:
        sys.exit(f"no such variation: {', '.join(sorted(unknown))}")
    count, idle = max(1, min(len(cases), (os.cpu_count() or 1) * 3 // 4)), queue.SimpleQueue()
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # the workers fill the cores already
    with ExitStack() as stack:
        gpu_lock = GpuLock(stack.enter_context(tempfile.NamedTemporaryFile()).name, HANG_SECONDS)
        for _ in range(count):
            idle.put(stack.enter_context(Worker(CASE_SECONDS)))

        def ratio_of(case):
            worker = idle.get()
            try:
                ratio, seconds, peer, chosen = worker.call(measure, *case, gpu_lock)
                print(
                    f"| {case[0]} | {case[1]} | {ratio:.3f} | {seconds * 1e6:.0f} us | {peer} | {chosen} |", flush=True
                )
                return ratio
            except Failed as error:
                print(f"| {case[0]} | {case[1]} | failed | | | {error} |", flush=True)
                return None
            finally:
                idle.put(worker)

        print("| Family | Kernel | Ratio | Time | Peer | Constants |\n|---|---|--:|--:|---|---|")
        with ThreadPoolExecutor(count) as threads:
            found = dict(zip(cases, threads.map(ratio_of, cases), strict=True))
    print()
    for family in dict(cases):
        if ratios := [ratio for case, ratio in found.items() if case[0] == family and ratio]:
            print(f"{family}: {summary(ratios)}")
    if ratios := [ratio for ratio in found.values() if ratio]:
        print(f"{len(ratios)} of {len(found)} ran: {summary(ratios)}")
    sys.exit(None in found.values())


if __name__ == "__main__":
    main()

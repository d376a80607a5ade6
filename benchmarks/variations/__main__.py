"""Times kernels that differ from the examples, on a GPU: `python benchmarks/variations [FAMILY or NAME ...]`."""

import importlib
import os
import queue
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from measure import measure

from phobos.tools.kbench.worker import Failed, GpuLock, Worker

FAMILIES = [importlib.import_module(path.stem) for path in sorted(Path(__file__).parent.glob("*.ph"))]
HANG_SECONDS = 20
CASE_SECONDS = 300


def main():
    cases = [(family.__name__, case.__name__) for family in FAMILIES for case in family.CASES]
    cases = [case for case in cases if set(case) & set(sys.argv[1:] or case)]
    if unknown := set(sys.argv[1:]) - {word for case in cases for word in case}:
        sys.exit(f"no such variation: {', '.join(sorted(unknown))}")
    count, idle = max(1, min(len(cases), (os.cpu_count() or 1) * 3 // 4)), queue.SimpleQueue()
    with ExitStack() as stack:
        gpu_lock = GpuLock(stack.enter_context(tempfile.NamedTemporaryFile()).name, HANG_SECONDS)
        for _ in range(count):
            idle.put(stack.enter_context(Worker(CASE_SECONDS)))

        def ratio_of(case):
            worker = idle.get()
            try:
                ratio, seconds, chosen = worker.call(measure, *case, gpu_lock)
                print(f"| {case[1]} | {ratio:.3f} | {seconds * 1e6:.0f} us | {chosen} |", flush=True)
                return ratio
            except Failed as error:
                print(f"| {case[1]} | failed | | {error} |", flush=True)
                return None
            finally:
                idle.put(worker)

        print("| Kernel | Ratio | Time | Constants |\n|---|--:|--:|---|")
        with ThreadPoolExecutor(count) as threads:
            found = dict(zip(cases, threads.map(ratio_of, cases), strict=True))
    print()
    for family in dict(cases):
        if ratios := [ratio for case, ratio in found.items() if case[0] == family and ratio]:
            print(f"{family}: geometric mean {statistics.geometric_mean(ratios):.3f}, lowest {min(ratios):.3f}")
    sys.exit(None in found.values())


if __name__ == "__main__":
    main()

"""The time and memory of a cold compile for Hopper, beside Triton's for the same kernel and tiles. It needs no GPU.

Each compile is a new process with an empty cache, and goes from source to machine code: both run ptxas, ours to
look for spills. Python then takes a while to exit, so the last column has the ratio up to the machine code alone.
Run it as `python benchmarks/compile_time.py`.
"""

import argparse
import importlib.util
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

EXAMPLES = Path(__file__).parents[1] / "examples"
KERNELS = {
    "product": ("matmul.ph", "matmul", {"TILE_M": 128, "TILE_N": 256, "TILE_K": 64}),
    "attention": ("flash_attention_fp16.ph", "flash_attention", {"BR": 128, "BC": 128, "D": 128}),
}


def with_phobos(kernel):
    import phobos

    file, name, pins = KERNELS[kernel]
    phobos.load(EXAMPLES / file)[name].compile(chip="sm_90a", pins=pins)


def with_triton(kernel):
    """Specialized as a launch on large, dense f16 tensors would be."""
    import triton
    import triton_kernels
    from triton.backends.compiler import GPUTarget

    if kernel == "product":
        function, config = triton_kernels.matmul_kernel, triton_kernels.MATMUL_CONFIGS[0]
        pointers, floats, constants = ("A", "B", "C"), ("alpha", "beta"), {"a_col": 1, "b_col": 1, "SCALED": False}
    else:
        function, config = triton_kernels.attention_kernel, triton_kernels.ATTENTION_CONFIGS[0]
        pointers, floats, constants = ("Q", "K", "V", "Out"), ("scale",), {"D": 128, "CAUSAL": False}
    names = function.arg_names
    constants |= {name: value for name, value in config.items() if name in names}
    types = dict.fromkeys(names, "i32") | dict.fromkeys(pointers, "*fp16") | dict.fromkeys(floats, "fp32")
    aligned = {(i,): [["tt.divisibility", 16]] for i, name in enumerate(names) if name not in (*floats, *constants)}
    source = triton.compiler.ASTSource(function, types | dict.fromkeys(constants, "constexpr"), constants, aligned)
    options = {name: value for name, value in config.items() if name not in names}
    triton.compile(source, GPUTarget("cuda", 90, 32), options)


COMPILERS = {"phobos": with_phobos, "triton": with_triton}


def cold(compiler, kernel):
    """The seconds of one process, imports included, its peak megabytes, and the seconds until it had compiled."""
    with tempfile.TemporaryDirectory() as folder:
        search_path = os.pathsep.join(map(os.path.abspath, sys.path))
        settings = os.environ | {"PHOBOS_CACHE_DIR": folder, "TRITON_CACHE_DIR": folder, "PYTHONPATH": search_path}
        started = time.perf_counter()
        command = [sys.executable, Path(__file__).resolve(), "--one", compiler, kernel]
        with subprocess.Popen(command, cwd=folder, env=settings, stdout=subprocess.PIPE) as child:
            child.stdout.readline()
            compiled = time.perf_counter()
            _, status, usage = os.wait4(child.pid, 0)
            child.returncode = os.waitstatus_to_exitcode(status)
        if child.returncode:
            sys.exit(f"{compiler} failed to compile the {kernel}")
        return time.perf_counter() - started, usage.ru_maxrss / 1024, compiled - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="how often each is compiled; the median counts")
    parser.add_argument("--one", nargs=2, metavar=("COMPILER", "KERNEL"), help="compile once, in this process")
    options = parser.parse_args()
    if options.one:
        COMPILERS[options.one[0]](options.one[1])
        return print("compiled", flush=True)
    from phobos import toolkit  # not above, since its import would count in Triton's time

    if not toolkit.find("ptxas"):
        sys.exit("ptxas is not installed; `pip install nvidia-cuda-nvcc` has it")

    compilers = [name for name in COMPILERS if importlib.util.find_spec(name)]
    with tempfile.TemporaryDirectory() as bytecode:
        # Both get Python's bytecode, as after `pip install`, however they were installed.
        os.environ.update(PYTHONPYCACHEPREFIX=bytecode, PYTHONDONTWRITEBYTECODE="")
        for compiler in compilers:
            cold(compiler, "attention")
        report(compilers, max(1, options.rounds))


def report(compilers, count):
    print("| Kernel | Phobos | Triton | Ratio of times | Without the exit |\n|---|---|---|---|---|")
    for kernel in KERNELS:
        rounds = [[cold(compiler, kernel) for compiler in compilers] for _ in range(count)]
        medians = [[*map(statistics.median, zip(*runs, strict=True))] for runs in zip(*rounds, strict=True)]
        cells = [f"{seconds:.2f} s, {megabytes:.0f} MB" for seconds, megabytes, _ in medians]
        cells += [f"{medians[0][at] / medians[1][at]:.2f}" for at in (0, 2)] if medians[1:] else ["missing", "-", "-"]
        print(f"| {kernel} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

"""What a launch costs the host, beside Triton's, and how soon a new process launches from the disk cache.

    python benchmarks/launch.py

It needs a GPU, PyTorch and Triton. The exit status is 1 if a target is missed.
"""

import os
import statistics
import subprocess
import sys
import time
from typing import Annotated

import torch
import triton
import triton.language as tl

import phobos
import phobos.lang as ph

SIZE, ROUNDS, CALLS = 4096, 41, 200
START_TARGET_SECONDS = 0.3
NEW_SHAPE_TARGET_SECONDS = 0.0002

SOURCE = """
@autotune(TILE in [1024, 2048])
kernel add(X: tensor<f32>[N], Y: tensor<f32>[N], Z: tensor<f32>[N]) {
  let at = ctx.block.x * TILE
  Z[at :+ TILE] = X[at :+ TILE] + Y[at :+ TILE]
}
"""
START = f"""
import sys, time
from cuda.bindings import driver
driver.cuInit(0)
driver.cuDevicePrimaryCtxRetain(0)
started = time.perf_counter()
import phobos
x = phobos.DeviceArray.zeros({SIZE})
phobos.parse({SOURCE!r}).add(x, x, phobos.DeviceArray({SIZE}))
x.numpy()
print(time.perf_counter() - started, *sorted({{"xdsl", "llvmlite"}} & set(sys.modules)))
"""


Vector = Annotated[ph.Tensor, ph.f32, "N"]


@ph.kernel
def python_add(X: Vector, Y: Vector, Z: Vector, *, TILE: int = ph.tuned(1024, 2048)) -> None:
    at = ph.ctx.block.x * TILE
    Z[at : at + TILE] = X[at : at + TILE] + Y[at : at + TILE]


@triton.jit
def triton_add(x, y, z, n, TILE: tl.constexpr):
    at = tl.program_id(0) * TILE + tl.arange(0, TILE)
    tl.store(z + at, tl.load(x + at, at < n) + tl.load(y + at, at < n), at < n)


def launch_seconds(launches):
    """Medians over interleaved rounds. One is too short to fill the driver's queue, so the GPU never holds it up."""
    samples = {name: [] for name in launches}
    for _ in range(ROUNDS):
        for name, launch in launches.items():
            torch.cuda.synchronize()
            started = time.perf_counter()
            for _ in range(CALLS):
                launch()
            samples[name].append((time.perf_counter() - started) / CALLS)
    return {name: statistics.median(times) for name, times in samples.items()}


def new_shape_seconds(kernel, tensors):
    """Each size has the specialization and the tuning bucket of the first."""
    kernel(*tensors)
    samples = []
    for size in range(SIZE - 4, SIZE - 4 * CALLS, -4):
        arguments = [tensor[:size] for tensor in tensors]
        started = time.perf_counter()
        kernel(*arguments)
        samples.append(time.perf_counter() - started)
    return statistics.median(samples)


def start_seconds():
    """The first process fills the cache, and writes the bytecode that an installed package has."""
    settings = {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}
    command = [sys.executable, "-c", START]
    _, *runs = (subprocess.check_output(command, text=True, env=settings).split() for _ in range(4))
    return statistics.median(float(seconds) for seconds, *_ in runs), {name for run in runs for name in run[1:]}


def compare(rows, is_right):
    """Prints each row's time as a share of the first's, and returns whether all meet their targets."""
    for name, (launch, _) in rows.items():
        assert is_right(launch), f"{name} is wrong"
    seconds = launch_seconds({name: launch for name, (launch, _) in rows.items()})
    peer, met = next(iter(seconds.values())), True
    for name, (_, target) in rows.items():
        ratio = seconds[name] / peer
        if target and ratio > target:
            met = False
        print(f"{name:42}{seconds[name] * 1e6:6.1f} us {ratio:5.2f}" + (f"  (target {target})" if target else ""))
    return met


def main():
    x, y, z = torch.randn(3, SIZE, device="cuda")
    add = phobos.parse(SOURCE).add
    plan, operator, grid = add.prepare(x, y, z), phobos.torch.op(add), (SIZE // 1024,)
    returning = phobos.torch.op(add, returns="Z")

    def writes_the_sum(launch):
        z.fill_(float("nan"))
        launch()
        return torch.equal(z, x + y)

    def triton_returning():
        out = torch.empty(SIZE, dtype=x.dtype, device=x.device)
        triton_add[grid](x, y, out, SIZE, TILE=1024)
        return out

    in_place = {  # each with its target, as a share of Triton's time
        "Triton, with a fixed grid and no tuning": (lambda: triton_add[grid](x, y, z, SIZE, TILE=1024), None),
        "kernel(x, y, z)": (lambda: add(x, y, z), 0.6),
        "the same, spelled in Python": (lambda: python_add(x, y, z), 0.6),
        "kernel[grid](x, y, z)": (lambda: add[grid](x, y, z), 0.6),
        "plan(x, y, z)": (lambda: plan(x, y, z), 0.5),
        "phobos.torch.op": (lambda: operator(x, y, z), 1.0),
        "torch.add(x, y, out=z)": (lambda: torch.add(x, y, out=z), None),
    }
    allocating = {
        "Triton, after a torch.empty": (triton_returning, None),
        "z = kernel(x, y)": (lambda: add(x, y), 0.6),
        "phobos.torch.op that returns z": (lambda: returning(x, y), 1.0),
        "z = torch.add(x, y)": (lambda: torch.add(x, y), None),
    }
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, Triton {triton.__version__}")
    met = [compare(in_place, writes_the_sum), compare(allocating, lambda launch: torch.equal(launch(), x + y))]
    for name, tensors in {"kernel(x, y, z)": (x, y, z), "z = kernel(x, y)": (x, y)}.items():
        seconds = new_shape_seconds(add, tensors)
        met.append(seconds < NEW_SHAPE_TARGET_SECONDS)
        print(f"the first {name} with a new shape: {seconds * 1e3:.3f} ms (target {NEW_SHAPE_TARGET_SECONDS * 1e3})")
    start, compilers = start_seconds()
    print(f"import and first launch from the cache: {start:.2f} s (target {START_TARGET_SECONDS})")
    print(f"compiler packages imported meanwhile: {', '.join(compilers) or 'none'}")
    return int(not all(met) or start > START_TARGET_SECONDS or bool(compilers))


if __name__ == "__main__":
    sys.exit(main())

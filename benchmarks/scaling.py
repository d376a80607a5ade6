"""How a compile's time grows with the source: ten times the source should cost about ten times the time.

It needs no GPU. Run it as `python benchmarks/scaling.py`. A time is the CPU time from text to PTX, without ptxas.
"""

import argparse
import os

from phobos.runtime.compile.assumed import ahead_of_time
from phobos.runtime.compile.build import Job, compile_job
from phobos.runtime.module import parse
from phobos.target import find_target


def kernel(first, step, last, count, functions="", name="test"):
    """`step` is repeated, with its number in place of `#`."""
    steps = "\n".join(step.replace("#", str(number)) for number in range(count))
    definitions = "\n".join(functions.replace("#", str(number)) for number in range(count))
    parameters = "X: tensor<f32>[M, N], H: tensor<f16>[M, N], I: tensor<i32>[N], Y: tensor<f32>[M, N]"
    return f"{definitions}\nkernel {name}({parameters}) {{\n{first}\n{steps}\n{last}\n}}\n"


TILE, STORE = "var t = X[0 :+ 16, 0 :+ 64]", "Y[0 :+ 16, 0 :+ 64] = t"
SOURCES = {
    "floats": lambda n: kernel("var s = X[0, 0]", "s = s * 1.5 + #.0", "Y[0, 0] = s", n),
    "integers": lambda n: kernel("var i = I[0]", "i = i * 3 % 1000 + 1", "Y[0, i] = 1.0", n),
    "tiles": lambda n: kernel(TILE, "t = t * 1.5 + #.0", STORE, n),
    "one sum": lambda n: kernel(f"{TILE}\nt = t +", "t * #.0 +", f"t\n{STORE}", n),
    "functions": lambda n: kernel(TILE, "t = f#(t)", STORE, n, "fn f#(x) = x * x + #.0"),
    "copies": lambda n: kernel("", "Y[# :+ 1, 0 :+ 256] = X[# :+ 1, 0 :+ 256]", "", n // 4),
    "branches": lambda n: kernel("var s = 0.0", "if I[#] > 0 { s += X[#, 0] }", "Y[0, 0] = s", n // 4),
    "variables": lambda n: kernel("var s = 0.0", "var v# = X[#, 0]; if v# > s { s = v# }", "Y[0, 0] = s", n // 4),
    "one loop": lambda n: kernel(f"{TILE}\nfor k in range(N) {{", "t += X[# :+ 16, k :+ 64]", f"}}\n{STORE}", n // 10),
    "loops": lambda n: kernel(TILE, "for k in range(0, N, 64) { t += X[# :+ 16, k :+ 64] }", STORE, n // 20),
    "reductions": lambda n: kernel(TILE, "t = t - rowmax(t) * #.0", STORE, n // 10),
    "products": lambda n: kernel(TILE, "t += dot(H[# :+ 16, 0 :+ 16], H[# :+ 16, 64 :+ 64])", STORE, n // 20),
    "kernels": lambda n: "".join(kernel(TILE, f"t *= {i}.5", STORE, 1, name=f"test{i}") for i in range(n // 10)),
}


def cpu_seconds():
    """With that of the process in which LLVM compiles a very long kernel."""
    return sum(os.times()[:4])


def seconds(source, chip):
    started, target = cpu_seconds(), find_target(chip)
    module = parse(source)
    kernels = [module[name] for name in module]
    bits = kernels[0].unit.index_bits({}, None)
    for each in kernels:
        options = ahead_of_time(each.header.parameters, target, any_layout=False)
        compile_job(Job(each.unit, each.name, {}, bits, target.name, options))
    return cpu_seconds() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", metavar="KIND", help=f"among {', '.join(SOURCES)} (default: all)")
    parser.add_argument("--size", type=int, default=200, help="about how many lines the smaller sources have")
    parser.add_argument("--chip", default="sm_80")
    options = parser.parse_args()
    if unknown := set(options.kinds) - set(SOURCES):
        parser.error(f"there is no kind `{min(unknown)}`")
    seconds(SOURCES["products"](20), options.chip)  # imports
    print("| Source | Lines | Time | Ten times as long | Ratio |\n|---|---|---|---|---|")
    for kind in options.kinds or SOURCES:
        small, large = (SOURCES[kind](size) for size in (options.size, 10 * options.size))
        first, second = seconds(small, options.chip), seconds(large, options.chip)
        lines = len([line for line in small.splitlines() if line])
        print(f"| {kind} | {lines} | {first:.2f} s | {second:.2f} s | {second / first:.1f} |", flush=True)


if __name__ == "__main__":
    main()

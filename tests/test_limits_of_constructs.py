"""Sorts, tuples, written-out loops, inline PTX, the gpu IR, gradients and graphs each refuse an absurd size.

The commands share one process, whose memory and CPU time are capped. test_limits.py has the core of the language.
"""

import json
import re
import subprocess
import sys

import numpy as np
import pytest
from support.graphs import K, whole_numbers
from support.launching import EXAMPLES

import phobos

CAPPED = """
import contextlib, io, json, resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
from phobos.tools.cli import main
for command, path in json.loads(sys.argv[1]):
    with contextlib.redirect_stderr(io.StringIO()) as said:
        status = main([command, path])
    print(json.dumps([status, said.getvalue()]), flush=True)
"""


def kernel(body, parameters="X: tensor<f32>[M, N], Y: tensor<f32>[M, N]"):
    return "compile", "ph", f"kernel test({parameters}) {{\n{body}\n}}\n"


def in_python(body, before=""):
    head = f"from typing import Annotated\nimport phobos.lang as ph\n{before}\n"
    head += "@ph.kernel\ndef test(X: Annotated[ph.Tensor, ph.f32, 'M N']):\n"
    return "compile", "py", head + "".join(f"    {line}\n" for line in body.splitlines())


def gpu_ir(old, new):
    return "compile", "mlir", (EXAMPLES / "gpu_ir/gemm_sm90a.mlir").read_text().replace(old, new)


def chain(steps):
    return "let x = X[ctx.block.x, 0 :+ 8]\n" + "let x = sin(x)\n" * steps + "Y[ctx.block.x, 0 :+ 8] = x"


INNER = "def f0(x): return x + 1.0\n" + "".join(f"def f{i + 1}(x): return f{i}(f{i}(x))\n" for i in range(40))
SQUARES = "let i = ctx.block.x\n" + "let i = i * i + i + N\n" * 30
PAST = {
    "sorted keys": (kernel("Y[0, :4096] = (sort(X[0, :500000]))[:, :4096]"), "limit is 512"),
    "sorted tiles": (kernel(f"let s = sort({'X[0, :8], ' * 17})"), "1 to 16 arguments"),
    "scanned tiles": (kernel(f"let s = scan<axis 1>({'X[0, :8], ' * 65} max)"), "2 to 65 arguments"),
    "joined tiles": (kernel(f"let s = concat<axis 1>({'X[0, :8], ' * 65})"), "1 to 64 arguments"),
    "joining again": (kernel("let x = X[0, :1]\n" + "let x = concat<axis 1>(x, x)\n" * 60), "limit is 4,194,304"),
    "rank": (kernel(f"let x = zeros(f32, {'1, ' * 33})"), "2 to 33 arguments"),
    "iterations": (kernel("for<const> i in range(1000000000) { Y[i, 0] = 1.0 }"), "limit of 1,024"),
    "nested loops": (kernel("for<const> i in range(1000) {\n" * 5 + "}" * 5), "limit is 4,096"),
    "long loop": (kernel("for<const> i in range(1024) {\n" + "Y[i, 0] += 1.0\n" * 200 + "}"), "limit of 250,000"),
    "long size": (kernel("", f"X: tensor<f32>[N, {'N + ' * 2000}1]"), "limit of 256"),
    "doubling size": (kernel("", f"X: tensor<f32>[N, {'cdiv(N, ' * 50}N{')' * 50}]"), "limit of 256"),
    "asm text": (kernel(f'Y[0, 0] = asm(f32, "{"mov.b32 $0, $1;" * 5000}", X[0, 0])'), "limit is 65,536"),
    "asm registers": (kernel('Y[0, 0] = asm(f32, ".reg .b32 r<9999>; mov.b32 $0, $1;", X[0, 0])'), "limit of 1,024"),
    "parts": (in_python("a = X[0, 0:100000].unbind(1)"), "limit is 4,096"),
    "inner functions": (in_python(INNER + "X[0, 0] = f40(X[0, 1])"), "limit is 100,000"),
    "outer tuple": (in_python("a = T", "T = 1.0\nfor _ in range(50): T = (T, T)"), "limit of 4,096"),
    "deep tuple": (in_python("a = T", "T = 1.0\nfor _ in range(2000): T = (T,)"), "64 levels"),
    "outer integer": (in_python("a = T", "T = -(10**10000)"), "does not fit in 64 bits"),
    "regions": (gpu_ir("pgpu.reload_thread_id", "pgpu.elect {" * 5000 + "}" * 5000), "nested too deeply"),
    "registers": (gpu_ir("(32, -1, 8)]", f"({2**30}, -1, 8)]"), "limit is 2,048"),
    "instruction": (gpu_ir("instruction_cols = 256", f"instruction_cols = {2**30}"), "from 1 to 256"),
    "narrow integer": (gpu_ir("256 : i64", "256 : i8"), "out of range for type i8"),
    "wide integer": (gpu_ir("0 : i64", "0 : i100000000000"), "does not use this type"),
    "dense constant": (gpu_ir("0.0 : f32", "dense<0.0> : tensor<1000000000xf32>"), "does not use this type"),
    "gradient": (("grad", *kernel(chain(600))[1:]), "limit of 512"),
    "position": (("grad", *kernel(SQUARES + "Y[ctx.block.x, :8] = X[i, :8]")[1:]), "limit of 4,096"),
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder, commands = tmp_path_factory.mktemp("limits"), []
    for number, ((command, suffix, text), _) in enumerate(PAST.values()):
        (folder / f"k{number}.{suffix}").write_text(text)
        commands.append((command, f"k{number}.{suffix}"))
    done = subprocess.run([sys.executable, "-c", CAPPED, json.dumps(commands)], cwd=folder, stdout=subprocess.PIPE)
    return dict(zip(PAST, map(json.loads, done.stdout.splitlines()), strict=False))


@pytest.mark.parametrize("name", PAST)
def test_past_a_limit_the_refusal_is_clear_and_cheap(outcomes, name):
    status, said = outcomes[name]
    headline = said.partition("\n")[0]
    assert status == 1 and re.match(r"k\d+\.\w+:\d+:\d+: error: ", headline) and PAST[name][1] in headline, headline
    assert len(said) < 20_000


def test_a_chain_that_is_too_long_for_pythons_usual_stack_has_its_gradient():
    x, steps = np.linspace(0.1, 1.5, 8, dtype=np.float32)[None], 150
    y, pullback = phobos.vjp(phobos.parse(kernel(chain(steps))[2]).test, x)
    value, slope = x.astype(np.float64), 1.0
    for _ in range(steps):
        value, slope = np.sin(value), slope * np.cos(value)
    np.testing.assert_allclose(pullback(np.ones_like(y))[0], slope, rtol=1e-3)


def test_graphs_that_call_graphs_stop_growing(monkeypatch):
    monkeypatch.setattr("phobos.runtime.launch.recording.MAX_GRAPH_CALLS", 16)
    with phobos.Graph() as inner:
        K.total(whole_numbers(1, 8))
    with pytest.raises(phobos.LaunchError, match="more than the limit of 16 calls"):
        for _ in range(60):
            with phobos.Graph() as outer:
                inner(), inner()
            inner = outer
    assert len(inner) == 16

"""Past each limit the refusal is clear, and comes in seconds and little memory. Just below it, a program compiles."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.launching import launch
from support.ptxas import assemble

import phobos
from phobos import limits
from phobos.tools.cli import compile_main

CAPPED = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
from phobos.tools.cli import compile_main
sys.exit(compile_main(sys.argv[1:]))
"""


def kernel(body, before="", parameters="X: tensor<f32>[M, N]"):
    return f"{before}\nkernel test({parameters}) {{\n{body}\n}}\n"


def doubling(depth, parameters="x", call="f{0}(f{0}(x))", first="x + 1.0"):
    functions = [f"fn f{level + 1}({parameters}) = {call.format(level)}" for level in range(depth)]
    return "\n".join([f"fn f0({parameters}) = {first}", *functions])


PAST = {
    "file": (kernel("X[0, 0] += 1.0\n" * 100_000), "1,048,576 bytes"),
    "brackets": (kernel(f"X[0, 0] = {'(' * 100_000}1.0{')' * 100_000}"), "64 levels"),
    "blocks": (kernel("if M > 0 {\n" * 10_000 + "}\n" * 10_000), "64 levels"),
    "prefixes": (kernel(f"X[0, 0] = {'- ' * 100_000}1.0"), "64 levels"),
    "calls": (kernel("X[0, 0] = f999(1.0)", doubling(999, call="f{0}(x)")), "64 deep"),
    "branches": (kernel("if M == 0 { X[0, 0] = 1.0 }" + " else if M == N { X[0, 0] = 2.0 }" * 5000), "128 deep"),
    "one call": (kernel("X[0, 0] = f50(X[0, 1])", doubling(50)), "limit is 100,000"),
    "many calls": (kernel("X[0, 0] = f9(1.0)\n" * 5000, doubling(9, first="x")), "100,000 nodes"),
    "passed functions": (
        kernel("X[0, 0] = f10(g9, 1.0)", doubling(10, "g, x", "f{0}(g, f{0}(g, x))", "g(x)") + "\n")
        + doubling(9, first="x").replace("f", "g").replace("gn ", "fn "),
        "100,000 nodes",
    ),
    "unroll": (kernel("for<unroll 1000000> i in range(M) { X[i, 0] = 1.0 }"), "1 to 1024"),
    "nested unroll": (kernel("for<unroll 64> i in range(M) {\n" * 8 + "X[i, 0] = 1.0" + "}" * 8), "limit is 4,096"),
    "long unroll": (kernel("for<unroll 1024> i in range(M) {\n" + "X[i, 0] += 1.0\n" * 200 + "}"), "limit is 200,000"),
    "run": (kernel("X[0, 0] = sum(X[1, 0 :+ 1000000])"), "1 to 1024"),
    "tile": (kernel("var t: tile<f32>[1000000, 1000000] = 0.0"), "limit is 4,194,304"),
    "broadcast": (kernel("X[0:+1000000, 0:+1] = rowsum(X[0:+1000000, 0:+1] * X[0:+1, 0:+1000000])"), "4,194,304"),
    "held tile": (kernel("X[0 :+ 2048, 0 :+ 2048] = cumsum(transpose(X[0 :+ 2048, 0 :+ 2048]))"), "limit is 2048"),
    "batch": (kernel("let z = zeros(f32, 999, 9, 9); X[:999, :81] = reshape(dot(z, z), 999, 81)"), "limit is 256"),
    "rank": (kernel("", parameters=f"X: tensor<f32>[{'1, ' * 1000}]"), "limit is 32"),
    "arguments": (kernel("", parameters=", ".join(f"X{i}: tensor<f32>[M, N]" for i in range(500))), "limit is 4,096"),
    "search": (kernel("", f"@autotune({', '.join(f'T{i} in [1, 1024]' for i in range(30))})"), "limit is 4,096"),
}


@pytest.mark.parametrize("name", PAST)
def test_past_a_limit_the_refusal_is_clear_and_cheap(name, tmp_path):
    source, words = PAST[name]
    (tmp_path / "k.ph").write_text(source)
    done = subprocess.run([sys.executable, "-c", CAPPED, "k.ph"], cwd=tmp_path, capture_output=True, text=True)
    headline = done.stderr.partition("\n")[0]
    assert done.returncode == 1 and re.match(r"(k.ph:\d+:\d+: )?error: ", headline) and words in headline, headline
    assert len(done.stderr) < 20_000


def test_an_endless_file_is_not_read_to_its_end():
    with pytest.raises(phobos.CompileError, match="larger than the limit"):
        phobos.load("/dev/zero")


def test_the_manual_states_each_limit():
    table = (Path(__file__).parents[1] / "docs/language.md").read_text().partition("## Limits")[2].partition("\n## ")[0]
    values = [value for name, value in vars(limits).items() if name.startswith("MAX_")]
    assert sorted(int(number.replace(",", "")) for number in re.findall(r"\| ([\d,]+)", table)) == sorted(values)


@pytest.mark.on("sim", "cuda")
def test_a_very_long_kernel_is_right(device):
    """It takes the paths that keep a compile's time in proportion to its source."""
    steps, rows = 850, 70
    body = ["var i = I[0]", *["i = i * 3 % 1000 + 1"] * steps, "I[0] = i"]
    body += [f"X[{row} :+ 1, :] = X[{row} :+ 1, :] + {row}.0" for row in range(rows)]
    source = kernel("\n".join(body), "@launch(32)", f"I: tensor<i32>[1], X: tensor<f32>[{rows}, 32]")
    i, x, want = np.array([7], np.int32), np.zeros((rows, 32), np.float32), 7
    for _ in range(steps):
        want = want * 3 % 1000 + 1
    launch(source, device, i, x, grid=(1,))
    assert i[0] == want and (x == np.arange(rows)[:, None]).all()


@pytest.mark.parametrize(("steps", "is_long"), [(100, False), (400, True)])
def test_a_kernel_that_is_too_long_for_all_of_llvm_is_told_so(steps, is_long, tmp_path, capsys):
    path = tmp_path / "k.ph"
    path.write_text(kernel("var i = I[0]\n" + "i = i * 3 % 1000 + 1\n" * steps + "I[0] = i", "", "I: tensor<i32>[1]"))
    assert compile_main([str(path)]) == 0
    ptx, said = capsys.readouterr()
    assert bool(re.search(r"k.ph:2:8: note: `test` has 1,2\d\d steps .* strength reduction", said)) == is_long
    assemble(ptx, "sm_75")


def test_a_long_kernel_compiles_where_no_process_can_start(monkeypatch):
    monkeypatch.setattr("phobos.codegen.module.MOST_INTEGER_STEPS", 0)
    monkeypatch.setattr(sys, "executable", None)
    assemble(phobos.parse(kernel("X[M - 1, N - 2] = 3.0")).test.compile().ptx, "sm_75")


@pytest.mark.on("sim", "cuda")
def test_a_deep_nest_of_loops_has_its_barriers(device):
    depth, x = 24, np.arange(64, dtype=np.float32).reshape(8, 8)
    trips = [2 if level in (0, 7, depth - 1) else 1 for level in range(depth)]
    loops = "".join(f"for i in range({count} * one) {{ X[:, :] = transpose(X[:, :]) + 1.0\n" for count in trips)
    turns, got = np.cumprod(trips).sum(), x.copy()
    launch(kernel(loops + "}" * depth, "@launch(64)", "X: tensor<f32>[8, 8], one: i32"), device, got, 1, grid=(1,))
    assert (got == (x.T if turns % 2 else x) + turns).all()


SPEAKS = (
    'kernel {}(X: tensor<f32>[64]) {{\nassert(X[0] == 0.0, "\u00e9%s\\")\nif X[1] > 0.0 {{ print("%n", X[1]) }}\n}}'
)


@pytest.mark.parametrize("name", ["_", "WARP_SZ", "A7", "function_name", "vprintf", "__assertfail", "__nvvm_reflect"])
def test_a_name_that_ptx_reserves_is_refused(name):
    with pytest.raises(phobos.CompileError, match=rf"1:8: error: a kernel cannot be called `{name}`"):
        phobos.parse(SPEAKS.format(name))[name].compile()


@pytest.mark.parametrize("name", ["main", "memcpy", "sqrt", "malloc", "sm_80", "_1", "k" * 3000], ids=lambda n: n[:9])
def test_other_kernel_names_assemble(name):
    assemble(phobos.parse(SPEAKS.format(name))[name].compile().ptx, "sm_75")


@pytest.mark.parametrize(
    "name", ["a b'c\".ph", "caf\u00e9.ph", "a\nb\\.ph", "\udcff.ph", "\ud800", "", "//*;{.ph"], ids=ascii
)
def test_any_file_name_assembles_and_simulates(name, capfd):
    test = phobos.parse(SPEAKS.format("test"), name).test
    assemble(test.compile().ptx, "sm_75")
    with pytest.raises(phobos.KernelError, match=":2: error: "):
        test[1](np.ones(64, np.float32), device="sim:sm_80")
    assert capfd.readouterr().err == ""

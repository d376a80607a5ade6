"""The typed style: its signatures are those of the `.ph` spelling, and Python's checkers understand it."""

import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.python import PRELUDE, define

import phobos
from phobos import CompileError
from phobos.dtypes import DTYPES
from phobos.tools.cli import main

BOTH = pytest.mark.parametrize("prelude", [PRELUDE, "import phobos.lang as ph\n"], ids=["postponed", "evaluated"])


@BOTH
def test_a_signature_is_that_of_its_twin(prelude):
    text = """
    WIDTH = 24
    Vector = Annotated[ph.Tensor, "T", " N "]

    @ph.kernel
    @ph.types(U=[ph.i8, ph.i32])
    @ph.launch("2 * BM")
    def k(
        A: Annotated[ph.Tensor, ph.f16, "M 2*D D//8"], B: Vector, C: Annotated[ph.Tensor, "U", f"1 {WIDTH}"],
        E: "Annotated[ph.Tensor, 'bf16', 'N']", x: float, n: int, on: bool, m: Annotated[int, ph.i32],
        y: Annotated[float, "T"], *, BM: int = ph.tuned(16, 128), D: int = WIDTH, FLAG: bool = True,
    ) -> None: ...
    """
    twin = f"""
    @types(T in [{", ".join(DTYPES)}], U in [i8, i32]) @autotune(BM in [16, 128, 128])
    @const(D = 24, FLAG = 1) @launch(32)
    kernel k(A: tensor<f16>[M, 48, 3], B: tensor<T>[N], C: tensor<U>[1, 24], E: tensor<bf16>[N],
             x: f32, n: i64, on: bool, m: i32, y: T) {{}}
    """
    ours, theirs = define(text, prelude=prelude).k.header, phobos.parse(twin).k.header
    assert vars(ours) | {"span": None} == vars(theirs) | {"span": None} and ours.tuned == {"BM": (16, 128)}


SCALE = """
N = 100

@ph.kernel
def k(X: Annotated[ph.Tensor, "T", "N"], *, GAIN: int = 2) -> None:
    first: Annotated[ph.Tile, "T", "4"] = X[0:4]
    result: ph.Tile = first * GAIN + N
    X[0:4] = result
"""


@pytest.mark.parametrize("dtype", ["f16", "f64", "i32"])
def test_the_arguments_bind_a_type_and_an_extent_hides_no_global(dtype, device):
    kernel, x = pickle.loads(pickle.dumps(define(SCALE).k)), np.ones(5, DTYPES[dtype].numpy)
    kernel(x, device=device, pins={"GAIN": 3})
    assert x.tolist() == [103, 103, 103, 103, 1]
    assert kernel.compile(pins={"T": dtype}).contract["parameters"][0]["dtype"] == dtype


SHIFT = """
@ph.kernel
def k(
    X: Annotated[ph.Tensor, "T", "N"], Y: Annotated[ph.Tensor, "T", "N"],
    *, TILE: int = ph.tuned(32, 64), gain: float = 1, shift: float = -0.1, NEGATE: bool = False, device: int = 0,
) -> None:
    at = ph.ctx.block.x * TILE
    y = X[at : at + TILE] * gain + shift + device
    Y[at : at + TILE] = -y if NEGATE else y
"""


def test_a_call_sets_constants_by_their_keywords(device):
    kernel, x = define(SHIFT).k, np.arange(40.0)
    assert np.array_equal(kernel(x, device=device), x - 0.1)
    assert np.array_equal(kernel(x, device=device, gain=0.5, shift=2, TILE=8), x / 2 + 2)
    assert np.array_equal(kernel(x, device=device, gain=0.25, NEGATE=True, pins={"device": 3}, shift=0), -x / 4 - 3)
    pins = kernel.prepare(x, x.copy(), device=device, tune=False, pins={"gain": 0.5}).pins
    assert (pins["gain"], pins["shift"]) == (0.5, -0.1)
    assert np.array_equal(kernel(x, device=device, pins=pins), x / 2 - 0.1)
    with pytest.raises(phobos.LaunchError, match="`gain` must be pinned to a number"):
        kernel(x, device=device, gain=None)


def test_the_commands_set_types_and_floats(tmp_path, capsys):
    (path := tmp_path / "k.py").write_text(f"from typing import Annotated\nimport phobos.lang as ph\n{SHIFT}")
    settings = ["--set", "T=f32", "--set", "gain=2.5"]
    assert main(["compile", str(path), *settings]) == 0 and "0f40200000" in capsys.readouterr().out
    assert main(["run", str(path), "T=f32", "gain=2.5", "--device", "sim:sm_80", "--check"]) == 0


@BOTH
def test_a_factory_gives_types_and_defaults(prelude):
    text = """
    def make(dtype, size):
        @ph.kernel
        def k(X: Annotated[ph.Tensor, dtype, f"{size}"], *, STEP: int = size + 1) -> None:
            X[:] += STEP
        return k
    """
    define(text, prelude=prelude).make(phobos.lang.i32, 2)(x := np.zeros(2, np.int32))
    assert x.tolist() == [3, 3]


@pytest.mark.parametrize(
    ("parameters", "cure"),
    [
        ("X: ph.Tensor", "Annotated[ph.Tensor, ph.f32"),
        ('X: Annotated[ph.Tensor, "M N"]', "Annotated[ph.Tensor, ph.f32"),
        ('X: Annotated[ph.Tensor, "M N", "T"]', "the type comes before"),
        ('X: Annotated[ph.Tensor, T, "N"]', "in quotes"),
        ('X: Annotated[ph.Tensor, "float16", "N"]', "write `f16`"),
        ('X: Annotated[ph.Tensor, ph.f32, "M, N"]', "only spaces"),
        ('X: Annotated[ph.Tensor, ph.f32, "2 * N"]', "a formula has none"),
        ('X: Annotated[ph.Tensor, ph.f32, "K K/8"]', "write `//`"),
        ('X: Annotated[ph.Tensor, ph.f32, "N"] | None = None', "drop the `= None`"),
        ('X: Annotated[ph.Tensor, "T", "B T"]', "rename one"),
        ('X: Annotated[ph.Tensor, ph.f32, "N"] | int', "may be `| None`"),
        ('X: Annotated[ph.Tile, ph.f32, "4"]', "device memory"),
        ("*, BM: int", "ph.tuned(64, 128)"),
        ("*, eps: float = ph.tuned(0.5, 1.5)", "a tuned one is an integer"),
        ("*, dtype=ph.f16", "annotation names a type"),
        ("BM: int = ph.tuned(1, 2)", "after `*`"),
    ],
)
def test_a_wrong_signature_gets_a_cure(parameters, cure):
    with pytest.raises(CompileError) as caught:
        define(f"@ph.kernel\ndef k({parameters}) -> None: ...").k.compile()
    assert cure in str(caught.value) and caught.value.diagnostic.span.line == 5


CHECKED = """\
from typing import Annotated

import phobos.lang as ph


@ph.kernel
@ph.launch(64)
@ph.persistent
@ph.pipeline(2)
@ph.tensorcore(ph.bf16)
def k(X: Annotated[ph.Tensor, ph.f32, "M N"], ids: Annotated[ph.Tensor, ph.i32, "M"], n: int) -> None:
    x, total, best = X[ph.pick(ids[0:4]), :], 0.0, -ph.inf
    for i in ph.unroll(2, range(ph.cdiv(n, 4), ids[0], ph.ctx.threads)):
        total += ph.exp(X[i, 0]) + x.sum() + ph.f32(i)
        best = ph.max(best, ph.sum(total, over=ph.ctx.lane))
    X[:, :] = ph.where((x > 0) & ~(x == 2), 2.0 * x @ x.T, -abs(x) ** 2).sum(axis=1, keepdims=True).to(X.dtype)
    ph.exp("x")  # wrong
    ph.dot(x)  # wrong
    ph.rowsum(1.0)  # wrong
    ph.zeros((4, 4), "f32")  # wrong
    x.sum(axes=1)  # wrong
    x.exq()  # wrong
    ph.exq(x)  # wrong
    X[0.5, :] = x  # wrong
"""


@pytest.mark.parametrize("checker", ["mypy", "pyright"])
def test_a_checker_finds_the_mistakes_and_nothing_else(checker, tmp_path):
    pytest.importorskip(checker)
    (tmp_path / "k.py").write_text(CHECKED)
    options = ["--strict", "--follow-imports=silent"] if checker == "mypy" else ["--pythonpath", sys.executable]
    environment = os.environ | {
        "PYRIGHT_PYTHON_IGNORE_WARNINGS": "1",
        "PYTHONPATH": str(Path(phobos.__file__).parents[1]),
    }
    command = [sys.executable, "-m", checker, *options, "k.py"]
    found = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    wrong = {number for number, line in enumerate(CHECKED.splitlines(), 1) if line.endswith("# wrong")}
    assert set(map(int, re.findall(r"k\.py:(\d+):[\d -]* error", found.stdout))) == wrong, found.stdout + found.stderr

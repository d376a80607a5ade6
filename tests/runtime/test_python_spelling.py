"""A kernel spelled in Python is the same program as its `.ph` twin."""

from __future__ import annotations

import dataclasses
import importlib
import math
import pickle
import re
import sys
import textwrap

import numpy as np
import pytest
from runtime.sources import ROOT
from support.python import PRELUDE, define

import phobos
import phobos.lang as ph
from phobos import CompileError
from phobos.syntax import tree
from phobos.syntax.python_values import Word

SIGNATURE = "def k(X: ph.tensor[ph.f32][M, N], n: ph.i32):"


def with_body(body):
    return define(f"@ph.kernel\n{SIGNATURE}\n{textwrap.indent(body, '    ')}\n").k


def outline(item):
    """The tree without its spans. Python's two divisions are the language's one."""
    if isinstance(item, tree.Node):
        fields = [getattr(item, field.name) for field in dataclasses.fields(item) if field.name != "span"]
        kind = "FunctionDef" if isinstance(item, tree.FunctionDef) else type(item).__name__
        return (kind, *map(outline, fields))
    return (
        tuple(map(outline, item)) if isinstance(item, tuple) else "/" if item in ("//", "/.") else repr(item).strip("'")
    )


def outlines(kernel):
    program = kernel.unit.program
    return {name: outline(item) for name, item in (program.kernels | program.functions).items()}


STATEMENTS = {
    "a = 1\na = 2\nb: ph.let = a\nb: ph.let = -1.5": "var a = 1; a = 2; let b = a; let b = -1.5",
    "a: ph.f32 = 1\nb: ph.var = True\nc: ph.let[ph.i64] = 0x10": "var a: f32 = 1; var b = true; let c: i64 = 16",
    "t: ph.var[ph.tile[ph.f16][4, 2 * 8]] = 0.0": "var t: tile<f16>[4, 2 * 8] = 0.0",
    "t: ph.tile[ph.i8][3]": "var t: tile<i8>[3]",
    "T: ph.var[ph.tensor[ph.f32][4, 8]]\nph.grid_barrier()": "var T: tensor<f32>[4, 8]; grid_barrier()",
    "X[n:+4, :] = X[n + 1 :+ 2 * 2, 0:N] + X[:n, n:]": "X[n :+ 4, :] = X[n + 1 :+ 2 * 2, 0:N] + X[:n, n:]",
    "n += n // 2\nn //= 3\nn <<= 1\nX[0, 0] /= 2.0": "var n = n; n += n / 2; n /= 3; n <<= 1; X[0, 0] /= 2.0",
    "a = n * 2 + 1 - (n % 3 | 1) * n >> ~n": "var a = n * 2 + 1 - (n % 3 | 1) * n >> ~n",
    "a = (n + 1) * 2": "var a = (n + 1) * 2",
    "a = not (n < 1) and (n != 2) or (n & 7 == 1)": "var a = (!(n < 1) && (n != 2)) || ((n & 7) == 1)",
    "a = 0 <= n < N": "var a = (0 <= n) && (n < N)",
    "a = X[:, :] @ ph.transpose(X[:, :])": "var a = dot(X[:, :], transpose(X[:, :]))",
    "a = max(abs(n), ph.min(n, 2))": "var a = max(abs(n), min(n, 2))",
    "a = -math.inf\nb = float('inf')\nc = ph.inf": "var a = -inf; var b = inf; var c = inf",
    "a = 2**4 + math.sqrt(4)": "var a = 16 + 2.0",
    "for i in range(n):\n  continue\nfor i in ph.unroll(4, range(0, n, 2)):\n  break": (
        "for i in range(n) { continue }; for<unroll 4> i in range(0, n, 2) { break }"
    ),
    "while n > 0:\n  pass\nif n:\n  return\nelif n > 1:\n  a = 1\nelse:\n  a = 2": (
        "while n > 0 {}; if n { return } else if n > 1 { var a = 1 } else { var a = 2 }"
    ),
    "a = 0\nif n:\n  a = 1\nelse:\n  if n:\n    a: ph.let = 2": "var a = 0; if n { a = 1 } else { if n { let a = 2 } }",
    "a = ph.ctx.block.x * ph.ctx.blocks.z + ph.ctx.lane": "var a = ctx.block.x * ctx.blocks.z + ctx.lane",
    "a = ph.sum(n, over=ph.ctx.lane, width=8)": "var a = sum<over ctx.lane, width 8>(n)",
    "a = ph.shfl(n, xor=16) + ph.shfl(n, from_=0)": "var a = shfl<xor 16>(n) + shfl<from 0>(n)",
    "a = ph.clamp(n, hi=2, lo=1)": "var a = clamp(n, 1, 2)",
    "print('n is', n)\nassert n > 0, 'why'": 'print("n is", n); assert(n > 0)',
    "S: ph.let = ph.window(X[0:n, :], 1.0)\na = X[ph.pick(ph.iota(0)), :]": (
        "let S = window(X[0:n, :], 1.0); var a = X[pick(iota(0)), :]"
    ),
    "'''What it does.'''\na = ph.bitcast(ph.f8e4m3(n), ph.i8)": "var a = bitcast(f8e4m3(n), i8)",
}


@pytest.mark.parametrize("python", STATEMENTS)
def test_statements_build_the_same_tree(python):
    twin = phobos.parse(f"kernel k(X: tensor<f32>[M, N], n: i32) {{ {STATEMENTS[python]} }}").k
    assert outlines(with_body(python)) == outlines(twin)


ATTRIBUTES = {
    "autotune(A=[1, 8], B=(4,), C=range(3))": "autotune(A in [1, 8], B in [4], C in [0, 1, 2])",
    "const(A=1, B=-2)": "const(A = 1, B = -2)",
    "types(T=[ph.f16, 'bf16'])": "types(T in [f16, bf16])",
    "launch('2 * T', 2, 128)": "launch(2 * T, 2, 128)",
    "launch(64, max_regs=40)": "launch(64, 0, 40)",
    "aligned(M='BM', N=8)": "aligned(M = BM, N = 8)",
    "tensorcore": "tensorcore",
    "tensorcore(ph.bf16)": "tensorcore(bf16)",
    "pipeline()": "pipeline",
    "pipeline('off')": "pipeline(off)",
    "pipeline(False)": "pipeline(off)",
    "pipeline(3)": "pipeline(3)",
    "persistent": "persistent",
    "persistent(4)": "persistent(4)",
    "index_bits(64)": "index_bits(64)",
    "dynshared": "dynshared",
    "shared('A', 'B')": "shared(A, B)",
    "global_('A')": "global(A)",
    "grid_barriers(2)": "grid_barriers(2)",
    "registers('t')": "registers(t)",
    "padstage": "padstage",
    "swizzle('on')": "swizzle(on)",
    "cluster(C=[1, 2])": "cluster(C in [1, 2])",
}


def test_attributes_build_the_same_tree():
    decorators = "".join(f"@ph.{python}\n" for python in ATTRIBUTES)
    twin = phobos.parse("".join(f"@{text}\n" for text in ATTRIBUTES.values()) + "kernel k() {}").k
    assert outlines(define(f"@ph.kernel\n{decorators}def k(): ...").k) == outlines(twin)


def test_functions_build_the_same_tree():
    python = """
    @ph.kernel
    def k(W: ph.tensor[ph.i8][4, 4]):
        total = 0
        accumulate(ph.reduce(1, add, over=ph.ctx.thread))
        w: ph.let[ph.tile[ph.i8][4, 4]] = ph.generate(decode)

    @ph.fn
    def add(a, b=1):
        "Defined below its caller."
        return a + b

    @ph.fn(uses=("total",))
    def accumulate(x):
        own = add(x)
        total = add(b=total, a=own)

    @ph.fn(uses=("W",))
    def decode(row, unit):
        byte: ph.let = W[row, unit]
        return byte & 15
    """
    twin = """
    kernel k(W: tensor<i8>[4, 4]) {
      var total = 0
      accumulate(reduce<over ctx.thread>(1, add))
      let w: tile<i8>[4, 4] = generate(decode)
    }
    fn add(a, b) = a + b
    fn accumulate(x) { var own = add(x, 1); total = add(own, total) }
    fn decode(row, unit) { let byte = W[row, unit]; byte & 15 }
    """
    assert outlines(define(python).k) == outlines(phobos.parse(twin).k)


def test_both_spellings_give_the_same_ptx():
    twin = """
    @autotune(BM in [128, 64], BN in [128, 256, 64]) @const(BK = 64)
    kernel linear(X: tensor<f16>[M, K], W: tensor<f16>[N, K], bias: tensor<f32>[1, N], Y: tensor<f16>[M, N]) {
      let m = ctx.block.x * BM
      let n = ctx.block.y * BN
      var total: tile<f32>[BM, BN] = 0.0
      for k in range(0, K, BK) { total += dot_t(X[m :+ BM, k :+ BK], W[n :+ BN, k :+ BK]) }
      Y[m :+ BM, n :+ BN] = relu(total + bias[:, n :+ BN])
    }
    """
    kernels = phobos.load(ROOT / "examples/python/linear.py").linear, phobos.parse(twin).linear
    ours, theirs = (kernel.compile("sm_90a", {"BM": 64, "BN": 64}) for kernel in kernels)

    def instructions(ptx):
        return [line for line in re.sub(r"//.*", "", ptx).splitlines() if not re.match(r"\s*(\.loc|\.file|$)", line)]

    assert instructions(ours.ptx) == instructions(theirs.ptx) and ours.contract == theirs.contract
    assert "linear.py" in ours.ptx


@ph.kernel
@ph.autotune(TILE=[64, 256])
@ph.launch(32)
def leaky(X: ph.tensor[ph.f32][N], Y: ph.tensor[ph.f32][N], slope: ph.f32):
    """Keeps what is positive."""
    at = ph.ctx.block.x * TILE
    x = X[at:+TILE]
    Y[at:+TILE] = ph.where(x > 0.0, x, slope * x)


def test_a_kernel_runs_and_pickles(device, data):
    for kernel in (leaky, pickle.loads(pickle.dumps(leaky))):
        x, y = data.whole(100), data.whole(100)
        kernel(x, slope=0.5, Y=y, device=device)
        assert np.array_equal(y, np.where(x > 0, x, x / 2))
    assert leaky.__doc__ == "Keeps what is positive."


def result_of(kernel, size=4):
    kernel(x := np.ones(size, np.float32))
    return x[0]


def test_a_factory_captures_numbers_and_types():
    def make(factor, dtype, size):
        @ph.kernel
        def scale(X: ph.tensor[dtype][2 * size]):
            X[:] *= factor

        return scale

    assert [result_of(make(factor, ph.f32, 2)) for factor in (2, np.float32(-0.5))] == [2, -0.5]
    assert make(1, ph.f16, 3).header.parameters[0].shape == (6,)


def test_types_may_be_made_outside_and_without_the_future_import():
    cell = define("""
    Vector = ph.tensor[ph.f32]["N"]
    Rows = ph.tensor[ph.f16]
    from phobos.lang import f32, tensor

    @ph.kernel
    def k(A: Vector, B: Rows[4, "N"], C: "tensor[f32][N]", s: f32): ...
    """)
    twin = phobos.parse("kernel k(A: tensor<f32>[N], B: tensor<f16>[4, N], C: tensor<f32>[N], s: f32) {}").k
    assert outlines(cell.k) == outlines(twin)


def test_a_changed_constant_or_function_runs_at_the_next_call():
    cell = define("""
    FACTOR, TABLE = 2.0, {"shift": 0}

    class Config:
        gain = 1

    @ph.fn
    def change(x):
        return x * FACTOR * Config.gain + TABLE["shift"]

    @ph.kernel
    def k(X: ph.tensor[ph.f32][4]):
        X[:] = change(X[:])
    """)
    results = [result_of(cell.k)]
    unit = cell.k.unit
    cell.FACTOR = float("2")
    assert cell.k.unit is unit
    for owner, name, value in [(cell, "FACTOR", 3.0), (cell.Config, "gain", 2), (cell, "TABLE", {"shift": 1})]:
        setattr(owner, name, value)
        results.append(result_of(cell.k))
    cell.change = define("@ph.fn\ndef change(x):\n    return -x", "<other cell>").change
    assert [*results, result_of(cell.k)] == [2, 3, 6, 7, -1]


def test_the_source_is_the_one_that_was_imported(tmp_path, monkeypatch):
    text = f"{PRELUDE}@ph.kernel\ndef k(X: ph.tensor[ph.f32][4]):\n    X[:] += 10.0\n"
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "edited_kernels.py").write_text(text)
    first = (module := importlib.import_module("edited_kernels")).k
    (tmp_path / "edited_kernels.py").write_text("\n" + text.replace("10.0", "20.0"))
    assert [result_of(first), result_of(importlib.reload(module).k)] == [11, 21]


def test_a_scripts_own_size_does_not_fix_an_extent():
    cell = define("""
    N = 8

    @ph.kernel
    def k(X: ph.tensor[ph.f32][N]):
        row = X[:]
        X[:] = row + N
    """)
    assert [result_of(cell.k, size) for size in (3, 8)] == [4, 9]
    assert cell.k.compile().contract["parameters"][0]["shape"] == [8]


def test_pythons_names_do_not_collide_with_the_languages():
    cell = define("""
    @ph.fn
    def relu(x):
        return 2.0 * ph.relu(x)

    @ph.kernel
    def k(cos: ph.tensor[ph.f32][4]):
        max = ph.max(cos[:], 3.0)
        cos[:] = relu(ph.max(max, 1.0)) * ph.cos(0.0)
    """)
    assert result_of(cell.k) == 6


def test_integer_division_truncates():
    cell = define("@ph.kernel\ndef k(X: ph.tensor[ph.f32][4]):\n    X[:] = -7 // 2 + ph.f32(1) / 4")
    assert result_of(cell.k) == -2.75


REFUSED = [
    ("a = n / 2", "/", "`/` on two integers"),
    ("n /= 2", None, "`/` on two integers"),
    ("a = X[0, 0] // 2", "//", "`//` takes integers"),
    ("a = [i for i in range(3)]", "[i for i in range(3)]", "a comprehension"),
    ("a = [1, 2]", None, "container"),
    ("a = b = 1", "a = b = 1", "`a = b = c`"),
    ("a = n is 4.0", "4.0", "`is`"),
    ("a = X[0, ::0]", "0", "step cannot be 0"),
    ("a = math.gamma(n)", "math.gamma", "is Python's"),
    ("a = math", "math", "of type module"),
    ("a = math.nan", "math.nan", "NaN"),
    ("a = tl.exp(n)", "tl", "unknown name `tl`"),
    ("a = ph.program_id(0)", "ph.program_id", "ph.ctx.block.x"),
    ("a = ph.exq(1.0)", "ph.exq", "did you mean `exp`"),
    ("a = ph.ctx.threed", "ph.ctx.threed", "did you mean `thread`"),
    ("a = ph.exp(y=1.0)", "ph.exp(y=1.0)", "cannot be called like this"),
    ("é = 1; a = é + missing", "missing", "unknown name `missing`"),
    ("a = b; b = 1", "b", "used before it is assigned"),
    ("if n:\n  b = 1\na = b", "b", "lives only in the block"),
    ("a: ph.let = 1\na = 2", None, "`a`"),
    ("a: ph.let", "a: ph.let", "needs a value"),
    ("a: ph.tile[4] = 0", "ph.tile[4]", "element type and then its sizes"),
    ("a: str = 0", "str", "ph.f32"),
    ("a = 0 < ph.atomic_add(X, 0, 1.0) < 2", "ph.atomic_add(X, 0, 1.0)", "would happen twice"),
    ("for i in [1, 2]: pass", "[1, 2]", "only a `range`"),
    ("while n: pass\nelse: n = 1", "n = 1", "`else` after a loop"),
    ("return n", "return n", "no value"),
    ("import os", "import os", "`import`"),
    ("with n: pass", "with n: pass", "`with`"),
    ("del n", "del n", "`del`"),
]


@pytest.mark.parametrize(("body", "marked", "message"), REFUSED)
def test_mistakes_are_refused_where_they_stand(body, marked, message):
    with pytest.raises(CompileError) as caught:
        with_body(body)(np.ones((2, 2), np.float32), 1)
    span = caught.value.diagnostic.span
    assert message in str(caught.value)
    assert (span.source.name, span.line) == ("<cell>", PRELUDE.count("\n") + 3 + body.count("\n"))
    assert marked is None or span.text == marked


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("@ph.kernel\ndef k(X): ...", "5:7: error: `X` needs a type"),
        ("@ph.kernel\ndef k(*X): ...", "variable count of parameters"),
        ("@ph.kernel\ndef k(n: ph.i32 = 1): ...", "ph.const"),
        ("@ph.kernel\nasync def k(): ...", "`async`"),
        ("@ph.kernel\n@ph.launch(33)\ndef k(): ...", "5:12: error: a CTA has a multiple of 32 threads"),
        ("@ph.kernel\n@ph.autotune(T=[1.5])\ndef k(): ...", "5:14: error: .* is not a constant integer"),
        ("@ph.launch(32)\n@ph.kernel\ndef k(): ...", "must stand below"),
        ("@ph.fn\n@ph.launch(32)\ndef k(): ...", "belongs to a kernel"),
        ("k = ph.kernel(lambda: 1)", "made by `def`"),
        ("exec('@ph.kernel\\ndef k(): ...')", "has not kept the source of `k`"),
        ("@ph.fn\ndef f(x): return f(x)\n@ph.kernel\ndef k(): a = f(1)", "itself|recurs"),
        ("import numpy\nW = numpy.ones(2)\n@ph.kernel\ndef k(): a = W[0]", "pass it as a parameter"),
        (
            "@ph.fn\ndef f(x): return x + y\n@ph.kernel\ndef k(): a = f(1)",
            r"(?s)5:22: error: unknown name `y`.*7:14: note",
        ),
    ],
)
def test_wrong_definitions_are_refused(text, message):
    with pytest.raises(CompileError, match=message):
        define(text).k()


def test_the_languages_names_say_so_when_called_from_python():
    for function in (ph.exp, ph.f32, define("@ph.fn\ndef f(x): return x").f):
        with pytest.raises(phobos.Error, match="kernel"):
            function(math.pi)


def test_every_built_in_and_library_function_is_declared_for_editors():
    from phobos.check import builtins, standard_library

    library = {name: item for name, item in standard_library().functions.items() if not name.startswith("_")}
    public = {name for name in builtins.BUILTINS if not name.startswith("_")} - {"assert"}
    assert (public | set(library)) - {name for name, value in vars(ph).items() if isinstance(value, Word)} == set()
    assert [name for name in public | set(library) if not getattr(ph, name).__doc__] == []


@ph.fn
def larger(a, b):
    return ph.max(a, b)


@ph.fn(uses=("ids",))
def position(row, unit):
    first: ph.let = ids[0]
    return ph.f32(first + row + unit)


@ph.kernel
@ph.persistent(2)
@ph.global_("partial")
@ph.types(T=[ph.f32, ph.f16])
@ph.const(SHIFT=1)
@ph.launch(32)
def everything(
    X: ph.tensor[T][8, 32], ids: ph.tensor[ph.i32][2], Y: ph.tensor[T][5, 32], counter: ph.tensor[ph.i32][1]
):
    partial: ph.tensor[ph.f32][2, 1]
    partial[ph.ctx.block.x, :] = ph.rowsum(ph.f32(X[ph.ctx.block.x, :]))
    if ph.ctx.block.x == 0:
        Y[0:+2, :] = X[ph.pick(ids[:]), :] + T(partial[1, 0])
        table: ph.let[ph.tile[ph.f32][1, 32]] = ph.generate(position)
        Y[2, :] = table
        own = ph.f32(X[0, ph.ctx.lane])
        assert 0 <= ph.ctx.lane < 32
        Y[3, ph.ctx.lane] = ph.reduce(own, larger, over=ph.ctx.lane) + ph.shfl(own, xor=SHIFT)
        Y[4, ph.ctx.lane] = ph.sum(own, over=ph.ctx.lane, width=8)
        ph.fetch_add(counter, 0, 1)


def test_the_whole_language_runs_from_python(device, data):
    x, y, counter = data.whole((8, 32), "f16"), data.whole((5, 32), "f16"), np.zeros(1, np.int32)
    everything(x, np.array([5, 2], np.int32), y, counter, device=device)
    lanes = np.arange(32)
    rest = [5 + lanes, x[0].max() + x[0, lanes ^ 1], x[0].reshape(4, 8).sum(1).repeat(8)]
    assert np.array_equal(y, [*(x[[5, 2]] + x[1].sum()), *rest]) and counter == 32


def test_a_window_that_is_assigned_once_is_a_view(device):
    @ph.kernel
    def shifted(X: ph.tensor[ph.f32][6], Y: ph.tensor[ph.f32][2, 4], n: ph.i32):
        for row in range(1):
            w = ph.window(X[0:2], -9.0)
            at: ph.tile[ph.i32][4] = ph.iota(0) - 1
            Y[row, :] = w[ph.pick(at)]
        w = ph.window(X[1:n], 7.0)
        Y[1, :] = w[0:+4]
        w[1:+4] = 0.0

    x, y = np.arange(1, 7, dtype=np.float32), np.ones((2, 4), np.float32)
    shifted(x, y, 4, device=device)
    assert y.tolist() == [[-9, 1, 2, -9], [2, 3, 4, 7]]
    assert x.tolist() == [1, 2, 0, 0, 5, 6]


def test_a_window_that_is_assigned_again_is_a_copy():
    @ph.kernel
    def doubled(X: ph.tensor[ph.f32][2], Y: ph.tensor[ph.f32][2]):
        w = ph.window(X[:], -9.0)
        w *= 2.0
        Y[:] = w

    x, y = np.float32([1, 2]), np.zeros(2, np.float32)
    with pytest.warns(phobos.PerformanceWarning, match="the fill is never read"):
        doubled(x, y)
    assert (x.tolist(), y.tolist()) == ([1, 2], [2, 4])

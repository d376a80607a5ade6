"""A value that is used twice at each step of a chain costs a compile no more than one that is used once.

Each program has 2^40 paths or so through its values or its loops, so a walk that follows them all never ends.
"""

import subprocess
import sys

import numpy as np
import pytest
from support.arrays import assert_same, blank
from support.launching import launch

STEPS = 40
MOST_CPU_SECONDS = 120  # for programs that take a few together
MOST_PTX_LINES = 50_000

# One child takes all the programs, since starting it costs more than they do.
CHILD = f"""
import pathlib, resource, sys, warnings
resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))
resource.setrlimit(resource.RLIMIT_CPU, ({MOST_CPU_SECONDS}, {MOST_CPU_SECONDS}))
import phobos
warnings.simplefilter("ignore")
for path in map(pathlib.Path, sys.argv[1:]):
    try:
        said = phobos.load(path).test.compile(chip="sm_90a").ptx
    except phobos.CompileError as error:
        said = str(error)
    path.with_suffix(".out").write_text(said)
"""


def chain(step, count=STEPS):
    return "\n".join(step.replace("#", str(i)) for i in range(count))


def nest(head, tail, depth=STEPS):
    return f"{head}\n" * depth + f"{tail} }}\n" * depth


def on_rows(body, attributes=""):
    parameters = "X: tensor<f32>[M, N], Y: tensor<f32>[M, N], I: tensor<i32>[G], B: tensor<i8>[G], f: i32"
    return f"{attributes} @launch(32)\nkernel test({parameters}) {{\n{body}\n}}"


def matmul(before="", inside="", lo="0", hi="K", left="A[m :+ 64, k :+ 64]", right="B[n :+ 64, k :+ 64]", guard="true"):
    return f"""
    @launch(128)
    kernel test(A: tensor<f16>[M, K], B: tensor<f16>[N, K], C: tensor<f32>[M, N], I: tensor<i32>[G], f: i32) {{
      let m = ctx.block.x * 64
      let n = ctx.block.y * 64
      var acc: tile<f32>[64, 64] = 0.0
      {before}
      for k in range({lo}, {hi}, 64) {{
        {inside}
        if {guard} {{ acc += dot_t({left}, {right}) }}
      }}
      C[m :+ 64, n :+ 64] = acc
    }}"""


SEARCH = "var at: tile<i32>[1, 32] = 0\n" + chain("at = where(I[pick(at + #)] <= I[0 :+ 32], at + #, at)")
SUMS = f"""
var t: tile<f32>[32, 1] = 0.0
for j in range(0, N, 32) {{ {chain("if f > # { t += rowsum(X[0 :+ 32, j + # :+ 32]) }")} }}
Y[0 :+ 32, 0] = t"""
JOINED_ROWS = f"""
@launch(32)
kernel test(X: tensor<f32>[P, 4, 32], I: tensor<i32>[4], Y: tensor<f32>[16, 32]) {{
  var pages = I[:]
  {chain("pages = max(pages - 1, pages / 2)")}
  Y[:, :] = reshape(X[pick(pages), :, :], 16, 32)
}}"""
SCALED = f"""
kernel test(A: tensor<i8>[M, K], AS: tensor<f32>[M, S], W: tensor<i8>[N, K], WS: tensor<f32>[N, S],
            Y: tensor<f32>[64, 64]) {{
  var acc: tile<f32>[64, 64] = 0.0
  for k in range(0, K, 32) {{
    var j = k
    {chain("j = j / 2 + (j + 1) / 2")}
    acc += f32(dot_t(A[0 :+ 64, j :+ 32], W[0 :+ 64, j :+ 32])) * AS[0 :+ 64, k / 32] * transpose(WS[0 :+ 64, k / 32])
  }}
  Y[:, :] = acc
}}"""
TWICE = "fn twice(a) = a + a\n"
LONG_SIZE = "var size = G\n" + chain("size = max(size, size - 1)")
MIXED = "a = a * b + #\nb = a ^ b >> 3"

PROGRAMS = {
    "binary_search_by_picks": on_rows(f"{SEARCH}\nI[0 :+ 32] = at"),
    "long_chain_of_ids": on_rows(f"var at = I[0 :+ 32]\n{chain('at = at ^ #', 600)}\nY[0, 0 :+ 32] = X[0, pick(at)]"),
    "conditional_running_sums": on_rows(SUMS),
    "loop_bound": matmul("var end = m\n" + chain("end = where(I[#] <= m, end + #, end)"), hi="end"),
    "loop_start": matmul("var at = f\n" + chain("at = max(at + f, at - f)"), lo="at"),
    "guard_of_a_loop": matmul(inside="var go = k < f\n" + chain("go = go && (go && k < f + #)"), guard="go"),
    "redundant_mask": matmul(
        inside="var keep: tile<bool>[1, 64] = k + iota(1) < K\n" + chain("keep = keep && keep"),
        left="where(keep, A[m :+ 64, k :+ 64], 0.0)",
    ),
    "converted_offset": matmul(
        inside="var j = k\n" + chain("j = i32(j + 1) + i32(j + 2)"),
        left="where(k + iota(1) < K, A[m :+ 64, j :+ 64], 0.0)",
    ),
    "computed_operand": matmul(LONG_SIZE, hi="size", right="f16(B[n :+ 64, k :+ 64] * 3.0)"),
    "gathered_operand": matmul(
        inside="var ids = I[k :+ 64]\n" + chain("ids = max(ids - 1, ids / 2)"), right="B[pick(ids), k :+ 64]"
    ),
    "tile_in_two_layouts": matmul(
        f"var t: tile<f32>[64, 64] = iota(0) + iota(1)\n{chain('t = t + transpose(t)', 24)}\nacc = t", left="f16(t)"
    ),
    "ids_of_joined_rows": JOINED_ROWS,
    "offset_in_a_scaled_loop": SCALED,
    "sum_of_a_run": TWICE + on_rows(f"I[0] = sum({'twice(' * STEPS}B[0 :+ 8]{')' * STEPS})"),
    "nested_calls": TWICE + on_rows(f"Y[0, :] = {'twice(' * STEPS}X[0, :] + iota(-1){')' * STEPS}"),
    "strip_mined_row": on_rows(f"var t = X[0, 0 :+ 65536]\n{chain('t = t * t + t')}\nY[0, 0 :+ 1] = rowsum(t)"),
    "hashed_offset": on_rows(f"var a = ctx.block.x\nvar b = f\n{chain(MIXED)}\nY[a, b :+ 32] = X[b, a :+ 32]"),
    "halves_in_a_loop": matmul(inside="var j = k\n" + chain("j = j / 2 + (j + 1) / 2"), left="A[m :+ 64, j :+ 64]"),
    "squared_constant": on_rows(f"let a = f + 3 - f\n{chain('let a = a * a')}\nY[0, a :+ 32] = 1.0"),
    "squared_multiple": on_rows(f"var a = 2 * ctx.block.x\n{chain('a = a * a')}\nY[0, a :+ 32] = 1.0"),
    "nest_of_thread_stores": on_rows(nest("for i in range(f) { barrier()", "I[ctx.thread] = i")),
    "nest_of_grid_barriers": on_rows(
        nest("for i in range(f) { grid_barrier()", "I[ctx.block.x] = i", 30), "@persistent(2)"
    ),
    "nest_of_breaks": on_rows(nest("for i in range(N) { if i > f { break }", "Y[i, 0 :+ 32] += 1.0", 24)),
    "size_of_scratch": on_rows(f"{LONG_SIZE}\nvar T: tensor<f32>[size]\nT[0] = 1.0", "@persistent"),
}
REFUSALS = {"size_of_scratch": "limit of 10,000 operators"}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chains")
    for name, source in PROGRAMS.items():
        (folder / f"{name}.ph").write_text(source)
    subprocess.run([sys.executable, "-c", CHILD, *(f"{name}.ph" for name in PROGRAMS)], cwd=folder)
    return {path.stem: path.read_text() for path in folder.glob("*.out")}


@pytest.mark.parametrize("name", PROGRAMS)
def test_shared_values_are_visited_once(results, name):
    assert name in results, "the compile of this program, or of the first that fails, did not end"
    assert REFUSALS.get(name, ".entry test") in results[name]
    assert results[name].count("\n") < MOST_PTX_LINES


def test_binary_search_by_picks(device, data):
    steps = [f"at = where(E[pick(at + {1 << i})] <= V[:], at + {1 << i}, at)" for i in reversed(range(11))]
    source = f"""kernel test(V: tensor<f32>[32], E: tensor<f32>[2048], Y: tensor<i32>[32]) {{
      var at: tile<i32>[1, 32] = 0
      {"; ".join(steps)}
      Y[:] = at
    }}"""
    edges, values, found = np.sort(data.normal(2048)), data.normal(32), blank(32, "i32")
    launch(source, device, values, edges, found, grid=(1,))
    assert_same(found, np.maximum(np.searchsorted(edges, values, "right") - 1, 0))


def test_conditional_running_sums(device, data):
    x, y = data.whole((32, 64)), blank((32, 64))
    launch(on_rows(SUMS), device, x, y, blank(1, "i32"), blank(1, "i8"), 3, grid=(1,))
    assert_same(y[:, 0], sum(x[:, start:].sum(1) for start in range(3)))


def test_sum_of_a_run_that_is_doubled(device, data):
    source = TWICE + on_rows(f"I[0] = sum({'twice(' * 12}B[0 :+ 8]{')' * 12})")
    x, total, run = blank((1, 1)), blank(8, "i32"), data.whole(8, "i8", -128, 127)
    launch(source, device, x, x.copy(), total, run, 0, grid=(1,))
    assert total[0] == run.sum() << 12

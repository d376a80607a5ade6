"""What is known of a loop: whether it only reduces, what it costs, and which of its dots share an accumulator."""

import pytest
from support.passes import job_of, through
from xdsl.dialects import scf

from phobos.analysis.chains import find_chains
from phobos.analysis.job import Obstacle
from phobos.analysis.reductions import find_reductions
from phobos.analysis.workload import cost_of
from phobos.contract import evaluate
from phobos.ir.editing import find
from phobos.lower.mma import select_mma


def looping(step, start="0"):
    return f"""kernel test(X: tensor<f32>[16, K], Y: tensor<f32>[16, 16], n: i32) {{
      var t: tile<f32>[16, 16] = 0.0
      for k in range({start}, K, 16) {{
        let x = X[:, k :+ 16]
        {step}
      }}
      Y[:, :] = t
    }}"""


def with_k(formula, k):
    return evaluate(formula, lambda *_: k)


@pytest.mark.parametrize(
    ("step", "combiner"), [("t += x", "add"), ("t = max(t, x)", "max"), ("if k != n { t += x * x }", "add")]
)
def test_a_loop_that_only_reduces(step, combiner):
    (found,) = find_reductions(job_of(looping(step))).values()
    assert found.combiners == (combiner,) and with_k(found.iterations, 100) == 7


@pytest.mark.parametrize(
    ("step", "start", "reason"),
    [
        ("t = t * 0.5 + x", "0", "not a plain sum"),
        ("t = f32(f16(t + x))", "0", "not a plain sum"),
        ("t += x; Y[:, :] = x", "0", "writes or synchronizes"),
        ("t += x", "n", "cannot count"),
    ],
)
def test_a_loop_that_does_more(step, start, reason):
    (found,) = find_reductions(job_of(looping(step, start))).values()
    assert isinstance(found, Obstacle) and reason in str(found)


def test_a_loop_costs_its_bytes_in_every_iteration():
    job = job_of(looping("t += x"))
    (loop,) = find(job.kernel.func, scf.ForOp)
    assert with_k(cost_of(job, loop).loaded_bytes, 100) == 7 * 16 * 16 * 4


@pytest.mark.parametrize(
    ("step", "lengths"),
    [
        ("t += dot(x, x); t += dot_t(x, x)", [2]),
        ("t += dot(dot_t(x, x), x)", [1, 1]),
        ("t += dot(x, x); Y[:, :] = t; t += dot_t(x, x)", [1, 1]),  # the store reads it between them
    ],
)
def test_dots_form_a_chain_while_nothing_else_reads_their_accumulator(step, lengths):
    source = "@launch(128) @tensorcore(f16) " + looping(step).replace("16", "64")
    func = through(select_mma, source, "sm_100a").job.kernel.func
    assert [len(chain.dots) for chain in find_chains(func)] == lengths

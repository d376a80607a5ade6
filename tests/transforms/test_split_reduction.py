"""Which loops can be split, and what the two new kernels keep of the author's."""

import pytest
from support.passes import Printed, after, up_to

from phobos.contract import evaluate
from phobos.options import Split
from phobos.transforms.split_reduction import split_reduction


def kernel(body="acc += x", first="", last="Y[m :+ 16, :] = acc", bounds="0, K, 64", dtype="f32"):
    return f"""@launch(32) kernel test(X: tensor<f32>[M, K], Y: tensor<f32>[M, 64], I: tensor<i32>[2], n: i32) {{
      let m = ctx.block.x * 16
      var acc: tile<{dtype}>[16, 64] = 1.0
      {first}
      for k in range({bounds}) {{
        let x = X[m :+ 16, k :+ 64]
        {body}
      }}
      {last}
    }}"""


def split(source, **options):
    return after(up_to(split_reduction), source, **options).job


def test_the_parts_keep_the_loop_and_the_fix_up_the_rest():
    job = split(kernel(last="Y[m :+ 16, :] = tanh(acc)"), split=Split(4))
    parts, fix_up = (Printed(job, prepass.kernel) for prepass in job.prepasses)
    parts.has("%zero = tile.elementwise copy f32(-0.0)", "%sum = scf.for .. = %zero", "tile.store .., %sum")
    parts.lacks("tanh", "f32(1.0)")
    fix_up.has("%first = tile.elementwise copy f32(1.0) : f32[2, 64]", "%sum = scf.for .. = %first", "tanh %sum")
    assert parts.count("tile.store") == fix_up.count("tile.store") == 1


LEFT_ALONE = {
    "a recurrence": kernel("acc = acc * 0.5 + x"),
    "a change of sign": kernel("acc = x - acc"),
    "a doubling": kernel("acc += acc + x"),
    "a reset": kernel("if k == n { acc = x } else { acc += x }"),
    "two combiners": kernel("acc = max(acc + x, x)"),
    "a sum that is read": kernel("acc += x * rowmax(acc)"),
    "a narrow sum": kernel(dtype="f16"),
    "a store in the loop": kernel("acc += x; X[m :+ 16, k :+ 64] = x * 2.0"),
    "a count before it": kernel(first="atomic_add(I, 0, 1)"),
    "a wait after it": kernel(last="while load_acquire(I, 0) < m { }; Y[m :+ 16, :] = acc"),
    "a step that is no constant": kernel(bounds="0, K, n"),
    "a length that may wrap": kernel(bounds="n, K, 64"),
}


@pytest.mark.parametrize("name", LEFT_ALONE)
def test_a_loop_that_does_more_than_reduce_is_left_alone(name):
    assert split(LEFT_ALONE[name]).workload is None


@pytest.mark.parametrize(("end", "iterations"), [("n", 10), ("I[0]", 10), ("K / 2 + m", 5)])
def test_a_loop_that_cannot_be_counted_is_guessed_from_its_tensors_or_its_first_cta(end, iterations):
    workload = split(kernel(bounds=f"0, {end}, 64")).workload
    assert workload["needs_few_tiles"] and evaluate(workload["iterations"], lambda *_: 640) == iterations


def with_a_maximum(body):
    first = "var top: tile<f32>[16, 1] = -inf"
    return kernel(f"let higher = max(top, rowmax(x)); {body}; top = higher", first, "Y[m :+ 16, :] = acc + top")


@pytest.mark.parametrize(
    ("body", "follows"),
    [
        ("acc = acc * exp(top - higher) + exp(x - higher) * x", True),
        ("acc = where(x > 0.0, exp2((x - higher) * 3.0), 0.0) + exp2((top - higher) * 3.0) * acc", True),
        ("let safe = where(higher == -inf, 0.0, higher); acc = acc * exp(top - safe) + exp(x - safe)", True),
        ("acc = acc * exp((top - higher) * f32(n)) + exp((x - higher) * f32(n))", True),
        ("acc = acc * exp((top - higher) * f32(k)) + exp((x - higher) * f32(k))", False),
        ("acc = where(higher > top, x, acc)", True),
        ("acc += exp(x - higher)", False),
        ("acc = acc * exp(top - higher) + x", False),
        ("acc = acc * exp(top - higher) + exp2(x - higher)", False),
        ("acc = acc * exp(top - higher) + exp(x - higher) * higher", False),
        ("acc = acc * exp(top - higher) + exp(x - higher) * exp(x - higher)", False),
        ("acc = acc * exp(top - higher) + exp(x + 100.0 - higher)", False),
        ("acc = acc * exp(top - higher) + colsum(exp(x - higher))", False),
        ("acc = acc * exp(top - higher) + where(x > 0.0, exp(x - higher), 1.0)", False),
        ("acc = where(rowmax(x) >= top, x, acc)", False),
        ("acc = where(higher > top, x - top, acc)", False),
        ("acc = where(higher > top, x, acc + 1.0)", False),
    ],
)
def test_a_tile_follows_a_maximum_only_if_parts_can_be_merged(body, follows):
    assert bool(split(with_a_maximum(body)).workload) == follows


def test_of_two_passes_only_the_first_is_split():
    first = "var mean: tile<f32>[16, 1] = 0.0; for j in range(0, K, 64) { mean += rowsum(X[m :+ 16, j :+ 64]) }"
    assert split(kernel("acc += x - mean", first)).workload["sum_bytes"] == 16 * 4


@pytest.mark.parametrize(
    ("last", "strips"),
    [
        ("Y[m :+ 16, :] += acc / rowsum(acc)", 8),
        ("Y[m :+ 16, :] = acc + Y[m + 1 :+ 16, :]", 1),
        ("Y[m :+ 16, :] = acc + Y[m, 0]", 1),
        ("Y[m :+ 16, :] = acc - colsum(acc)", 1),
        ("Y[m :+ 16, :] = acc; atomic_add(I, 0, 1)", 1),
    ],
)
def test_the_fix_up_is_cut_into_strips_only_if_they_are_independent(last, strips):
    assert split(kernel(last=last)).workload["strips"] == strips


def test_each_field_of_ctx_is_replaced_even_as_the_first_op():
    source = """func.func @test(%X: global f32[8, 64]) {
      %x = tile.context "block.x" : i32
      %xs = tile.context "blocks.x" : i32
      %zero = arith.constant 0 : i32
      %one = arith.constant 1 : i32
      %first = tile.load %X[%x, %zero] : f32[1, 64]
      %sum = scf.for %k = %zero to %one step %one iter_args(%total = %first) -> (f32[1, 64]) : i32 {
        %row = tile.load %X[%k, %xs] : f32[1, 64]
        %next = tile.elementwise add %total, %row : f32[1, 64]
        scf.yield %next : f32[1, 64]
      }
      tile.store %X[%x, %zero], %sum
    }"""
    job = after(split_reduction, source, split=Split(2)).job
    parts = Printed(job, job.prepasses[0].kernel)
    parts.has("%size = tile.elementwise and .., i32(65535)", "tile.load .., %size]")

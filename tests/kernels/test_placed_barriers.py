"""Generated persistent kernels give what running their statements one after another does.

`cpu` runs each CTA as far as it can before the next, so a missing grid barrier changes the result.
`sim` sees it as a race.
"""

import random

import numpy as np
import pytest
from support.arrays import assert_same, guarded
from support.launching import launch

SIZE = 64


def statement(rng, blocks):
    """Its text, and its effect on a dictionary of arrays. No CTA of one statement touches what another writes."""
    target, source = rng.sample("ABC", 2)
    step, length = rng.choice([(4, 4), (4, 4), (4, 2), (8, 4)])
    first = rng.choice((0, 0, step - length, 1))
    read_step, read_first = rng.choice([(step, first)] * 3 + [(step, 0), (4, 1), (0, 40), (-4, 24)])
    head, units = rng.choice(
        [
            ("for u in range(ctx.block.x, 7, ctx.blocks.x) {", range(7)),
            ("for u in range(ctx.block.x + 1, 6, ctx.blocks.x) {", range(1, 6)),
            ("if true { let u = ctx.block.x;", range(blocks)),
            (f"if ctx.block.x == {rng.randrange(2)} {{ let u = 2;", [2]),
        ]
    )
    written = f"{target}[{step} * u + {first} :+ {length}]"
    read = f"{source}[{read_step} * u + {read_first} :+ {length}]"

    def act(arrays):
        for u in units:
            part = arrays[target][step * u + first :][:length]
            part[:] = (part * 3 + arrays[source][read_step * u + read_first :][:length] + u) % 1009

    return f"{head} {written} = ({written} * 3 + {read} + u) % 1009 }}", act


def test_generated_persistent_kernels(device):
    for seed in range(60 if device == "cpu" else 3):
        rng = random.Random(seed)
        blocks = rng.choice((2, 3))
        texts, acts = zip(*(statement(rng, blocks) for _ in range(4)), strict=True)
        start, end = sorted(rng.choices(range(5), k=2))
        body = "\n".join([*texts[:start], "for turn in range(2) {", *texts[start:end], "}", *texts[end:]])
        parameters = ", ".join(f"{name}: tensor<i32>[{SIZE}]" for name in "ABC")
        source = f"@persistent({blocks}) @launch(32) kernel test({parameters}) {{\n{body}\n}}"
        want = {name: np.arange(SIZE) * (7 + position) for position, name in enumerate("ABC")}
        got = [guarded(array, "i32") for array in want.values()]
        launch(source, device, *got)
        for act in (*acts[:end], *acts[start:]):
            act(want)
        assert_same(np.array(got), list(want.values()), source)


def test_before_a_quantized_product(device):
    source = """
    @persistent(2)
    kernel test(A: tensor<i8>[2, 64], AS: tensor<f32>[2, 2], W: tensor<i8>[16, 64], WS: tensor<f32>[16, 2],
                Y: tensor<f32>[2, 16]) {
      let b = ctx.block.x
      A[1, b * 32 :+ 32] = 1
      Y[:, b * 8 :+ 8] = qdot_t(A[:, :], AS[:, :], W[b * 8 :+ 8, :], WS[b * 8 :+ 8, :])
    }"""
    a, w, y = np.zeros((2, 64), np.int8), np.ones((16, 64), np.int8), np.zeros((2, 16), np.float32)
    launch(source, device, a, np.ones((2, 2), np.float32), w, np.ones((16, 2), np.float32), y)
    assert y.tolist() == [[0] * 16, [64] * 16]


def test_before_a_flat_slice_of_run_time_length(device):
    source = """
    @persistent(2)
    kernel test(X: tensor<f32>[2, 24], Y: tensor<f32>[48], n: i32) {
      for u in range(ctx.block.x, 3, 2) { X[:, u * 8 :+ 8] = 1.0 }
      for u in range(ctx.block.x, 6, 2) { Y[u * 8 :+ 8] = flat(X)[0, u * 8 : min(u * 8 + 8, n)] }
    }"""
    y = np.zeros(48, np.float32)
    launch(source, device, np.zeros((2, 24), np.float32), y, 48)
    assert (y == 1).all()


def test_before_a_run_that_starts_in_another_ctas_row(device):
    source = """
    @persistent(2)
    kernel test(X: tensor<i32>[R, C], Y: tensor<i32>[2]) {
      X[ctx.block.x, 0 :+ 4] = ctx.block.x + 1
      Y[ctx.block.x] = sum(X[ctx.block.x, C :+ 4])
    }"""
    y = np.zeros(2, np.int32)
    launch(source, device, np.zeros((3, 4), np.int32), y)
    assert y.tolist() == [8, 0]


@pytest.mark.parametrize("rows", [2, 16])
def test_a_quantized_product_masks_scratch_that_is_held_in_shared_memory(device, rows):
    source = f"""
    @persistent(2) @launch(64) @shared(A, AS)
    kernel test(W: tensor<i8>[16, 128], WS: tensor<f32>[16, 4], Y: tensor<f32>[{rows}, 16]) {{
      var A: tensor<i8>[{rows - 1}, 64]
      var AS: tensor<f32>[{rows - 1}, 2]
      A[:, :] = 1
      AS[:, :] = 0.5
      let n = ctx.block.x * 8
      Y[:, n :+ 8] = qdot_t(A[0 :+ {rows}, 0 :+ 128], AS[0 :+ {rows}, 0 :+ 4], W[n :+ 8, :], WS[n :+ 8, :])
    }}"""
    y = np.ones((rows, 16), np.float32)
    launch(source, device, np.ones((16, 128), np.int8), np.ones((16, 4), np.float32), y)
    assert y.tolist() == [[32] * 16] * (rows - 1) + [[0] * 16]

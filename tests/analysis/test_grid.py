"""The grid that follows from how `ctx.block` steps through the tensors."""

import pytest
from support.passes import job_of

from phobos.analysis.grid import infer_grid

ROWS = ["size", "Y", 0]


def grid_of(body):
    return infer_grid(job_of(f"kernel test(X: tensor<f32>[L], Y: tensor<f32>[M, 100], n: i32) {{ {body} }}").kernel)


@pytest.mark.parametrize(
    ("body", "grid"),
    [
        ("Y[0, 0] = 1.0", [1, 1, 1]),
        ("Y[ctx.block.y, ctx.block.x * 32 :+ 32] = 1.0", [4, ROWS, 1]),
        ("Y[ctx.block.x * 8 :+ 8, 0] = X[ctx.block.x * 4]", [["cdiv", ROWS, 8], 1, 1]),  # what is written decides
        ("Y[0, 0] = X[ctx.block.x]", [["size", "X", 0], 1, 1]),
        ("Y[ctx.blocks.x - 1 - ctx.block.x, :] = 1.0", [ROWS, 1, 1]),
    ],
)
def test_the_grid_covers_the_walk(body, grid):
    assert grid_of(body) == grid


@pytest.mark.parametrize("body", ["Y[ctx.block.x * n, :] = 1.0", "Y[ctx.block.x / 2, :] = 1.0"])
def test_there_is_no_grid_without_a_constant_step(body):
    assert grid_of(body) is None

"""Products of `f64`, which run on tensor cores where those are faster."""

import re

import numpy as np
import pytest
from support.arrays import assert_same, blank, guarded
from support.launching import kernel_of, launch
from support.ptxas import assemble

LOOP = """
@launch({threads})
kernel test(A: tensor<f64>[{a}], B: tensor<f64>[{b}], C: tensor<f64>[M, N]) {{
  let m = ctx.block.x * {rows}
  let n = ctx.block.y * {cols}
  var acc: tile<f64>[{rows}, {cols}] = 0.0
  for k in range(0, K, {depth}) {{ acc += dot({left}, {right}) }}
  C[m :+ {rows}, n :+ {cols}] = acc
}}
"""


def source(order, rows, cols, depth, threads):
    """`order` is BLAS's: `t` for an operand that is stored transposed."""
    m, n, k = f"m :+ {rows}", f"n :+ {cols}", f"k :+ {depth}"
    a, left = ("K, M", f"transpose(A[{k}, {m}])") if order[0] == "t" else ("M, K", f"A[{m}, {k}]")
    b, right = ("N, K", f"transpose(B[{n}, {k}])") if order[1] == "t" else ("K, N", f"B[{k}, {n}]")
    return LOOP.format(a=a, b=b, left=left, right=right, rows=rows, cols=cols, depth=depth, threads=threads)


@pytest.mark.parametrize(
    ("order", "tile"),
    [("nn", (64, 32, 32, 128)), ("nt", (32, 32, 16, 64)), ("tn", (40, 24, 28, 128)), ("tt", (16, 32, 5, 32))],
)
def test_all_53_bits_of_a_ragged_product_are_right(device, data, order, tile):
    a, b = (data.rng.integers(-(2**23), 2**23, shape) for shape in ((70, 50), (50, 38)))
    stored = [guarded(x.T if how == "t" else x, "f64", frame=True) for x, how in zip((a, b), order, strict=True)]
    c = blank((70, 38), "f64", frame=True)
    launch(source(order, *tile), device, *stored, c)
    assert_same(c, a @ b)


def test_infinities_and_subnormals_stay_in_their_rows(device):
    a, b, c = guarded(np.ones((20, 6))), guarded(np.ones((6, 20))), blank((20, 20), "f64")
    a[1, 5], a[2, 0], a[3] = np.inf, np.nan, 5e-324
    launch(source("nn", 32, 32, 6, 64), device, a, b, c)
    assert_same(c, a.sum(1, keepdims=True))


@pytest.mark.parametrize(
    ("chip", "tile", "shapes"),
    [
        ("sm_90a", (128, 128, 16, 256), {"m16n8k8"}),
        ("sm_80", (128, 128, 16, 256), {"m8n8k4"}),
        ("sm_86", (32, 32, 16, 128), set()),
        ("sm_90a", (2, 128, 16, 256), set()),
    ],
)
def test_the_tensor_cores_are_used_where_they_gain(chip, tile, shapes):
    arrays = [blank((128, 128), "f64") for _ in range(3)]
    ptx = kernel_of(source("nn", *tile)).prepare(*arrays, device=f"sim:{chip}").ptx
    assert set(re.findall(r"mma\.sync\.aligned\.(\w+)", ptx)) == shapes
    assert assemble(ptx, chip) == []

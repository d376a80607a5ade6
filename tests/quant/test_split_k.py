"""Products over a part of K. Packed rows are interleaved in eights, so block b starts at 8 * b blocks."""

import numpy as np
import pytest
from support.checking import checked
from support.launching import kernel_of, launch
from support.quantized import BUILTINS, assert_near, operands, product, random_blocks, weights_of

import phobos
from phobos import quant
from phobos.quant.products import PRODUCTS


def split_kernel(builtin, rows, first, blocks, interleaving=8):
    """Each CTA multiplies 8 rows of weights by `blocks` * 256 of k, from `first` * 256 on, into its own slice of Y."""
    found, tables = PRODUCTS[builtin], range(len(quant.tables(builtin)))
    each = 256 // found.format.block_weights
    size, start = found.decoder.block_bytes * each, f"b * {interleaving if found.grouped else 1}"
    along = f"{start} * {each} :+ {blocks} * {each}"
    return f"""
    @launch(64)
    kernel test(A: tensor<i8>[M, K], AS: tensor<f32>[M, R], W: tensor<i8>[P, B],
                S: tensor<{"f16" if found.grouped else "f32"}>[S0, S1],
                {"".join(f"T{i}: tensor<i8>[1, L{i}], " for i in tables)} Y: tensor<f32>[PARTS, M, N], step: i32) {{
      let n = ctx.block.x * 8
      let b = {first}
      Y[ctx.block.y, 0 :+ {rows}, n :+ 8] = {builtin}(
        A[0 :+ {rows}, b * 256 :+ {blocks} * 256], AS[0 :+ {rows}, b * 8 :+ {blocks} * 8],
        W[n :+ 8, {start} * {size} :+ {blocks} * {size}],
        S[{f"{along}, n :+ 8" if found.scales_transposed else f"n :+ 8, {along}"}],
        {"".join(f"T{i}, " for i in tables)})
    }}"""


def check_parts(device, builtin, rows, first, blocks, ranges, layout=np.asarray):
    """`ranges` has the part of K that each CTA along y takes. K is 768."""
    args, out = operands(builtin, rows, 16, 768)[0], np.full((len(ranges), rows, 16), np.nan, np.float32)
    source = split_kernel(builtin, rows, first, blocks)
    launch(source, device, *map(layout, args), out, 2, grid=(2, len(ranges)))
    weights, k = weights_of(BUILTINS[builtin], random_blocks(BUILTINS[builtin], 16, 768)), np.arange(768)
    assert_near(out, np.array([product(*args[:2], weights * ((low <= k) & (k < high))) for low, high in ranges]))


@pytest.mark.on("cpu")
@pytest.mark.parametrize("builtin", BUILTINS)
def test_every_builtin(device, builtin):
    check_parts(device, builtin, 2, "ctx.block.y * step", "step", [(0, 512), (512, 768)])


@pytest.mark.parametrize(
    ("builtin", "rows", "first", "blocks", "ranges"),
    [
        ("q4k_qdot_i8_t", 1, "1", "1", [(256, 512)]),
        ("q6k_qdot_i8_t", 2, "ctx.block.y * step", "step", [(0, 512), (512, 768), (0, 0)]),
        ("iq3s_qgemm_t", 8, "ctx.block.y * 2 - 1", "2", [(0, 256), (256, 768)]),
        ("q80_qgemm_t", 16, "ctx.block.y * step", "step", [(0, 512), (512, 768)]),
    ],
)
def test_constant_and_run_time_starts(device, builtin, rows, first, blocks, ranges):
    check_parts(device, builtin, rows, first, blocks, ranges)


def with_gaps(array):
    return np.pad(array, ((0, 0), (0, 16)), constant_values=77)[:, :-16]


@pytest.mark.parametrize("layout", [with_gaps, np.asfortranarray])
def test_rows_that_are_not_dense(device, layout):
    check_parts(device, "q6k_qdot_i8_t", 1, "ctx.block.y * 2 - 1", "2", [(0, 256), (256, 768)], layout)


def test_blocks_outside_the_weights_are_zeros(device):
    """The activations do not hide them here, and the rows after these must not be read in their place."""
    source = """
    @launch(32)
    kernel test(A: tensor<i8>[1, 256], AS: tensor<f32>[1, 8], W: tensor<i8>[P, B], S: tensor<f16>[P, NB],
                Y: tensor<f32>[3, 8]) {
      let b = ctx.block.x - 1
      Y[ctx.block.x, :] = q4k_qdot_i8_t(A, AS, W[8 :+ 8, b * 1152 :+ 144], S[8 :+ 8, b * 8 :+ 1])
    }"""
    (args, want), out = operands("q4k_qdot_i8_t", 1, 24, 256), np.ones((3, 8), np.float32)
    launch(source, device, *args, out, grid=(3,))
    assert_near(out, want[:, 8:16] * [[0], [1], [0]])


def test_ahead_of_time_a_part_is_loaded_in_vectors():
    compiled = kernel_of(split_kernel("q4k_qdot_i8_t", 1, "ctx.block.y * 2", "2")).compile(chip="sm_80")
    assert "ld.global.v4" in compiled.ptx.replace(".nc", "") and "__assertfail" not in compiled.ptx


def test_a_start_that_ignores_the_interleaving_draws_a_warning():
    with pytest.warns(phobos.PerformanceWarning, match="starts at another block"):
        kernel_of(split_kernel("q4k_qdot_i8_t", 1, "ctx.block.y * 8", "8", interleaving=1)).compile(chip="sm_80")


@pytest.mark.parametrize(("columns", "warns"), [(288, True), (144, False)])
def test_a_copy_of_a_part_of_the_rows_draws_a_warning(columns, warns):
    source = f"""
    kernel test(A: tensor<i8>[1, 256], AS: tensor<f32>[1, 8], W: tensor<i8>[8, {columns}], S: tensor<f16>[8, 1],
                Y: tensor<f32>[1, 8]) {{
      var w = W[:, 0 :+ 144]
      Y[:, :] = q4k_qdot_i8_t(A, AS, w, S)
    }}"""
    assert ["`w` is a copy" in remark.message for remark in checked(source).remarks] == [True] * warns

"""Few rows of activations by `dequant`, whose weights stay in the registers of the thread that decodes them."""

import re

import numpy as np
import pytest
from support.arrays import TYPES, assert_same, blank, guarded
from support.launching import kernel_of, launch
from support.ptxas import assemble
from support.quantized import SCALES_AT, assert_near, operands, product_kernel, random_blocks, sizes, weights_of

import phobos

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::phobos.PerformanceWarning")

# Each has the accumulator's shape, a step of the loop, and the result.
SPELLINGS = {
    "dot_t": ("ROWS, COLS", "acc += dot_t(x, {T}(w))", "acc"),
    "transposed": ("ROWS, COLS", "acc = acc + dot(x, {T}(transpose(w)))", "acc"),
    "weights first": ("COLS, ROWS", "acc += dot_t({T}(w), x)", "transpose(acc)"),
    "halved": ("ROWS, COLS", "acc = (2.0 * acc + 2.0 * dot_t(x, {T}(w))) * 0.5", "acc"),
    "in f32": ("ROWS, COLS", "acc += dot_t(x, w)", "acc"),
    "row sum": ("COLS, 1", "acc += rowsum(w * x)", "transpose(acc)"),
}


def linear(name, spelling, dtype, rows, cols, step):
    (weights, size), (shape, body, result) = sizes(name), SPELLINGS[spelling]
    return f"""@const(ROWS = {rows}, COLS = {cols}) @launch(128)
    kernel test(X: tensor<{dtype}>[M, K], W: tensor<u8>[N, B], Y: tensor<f32>[M, N]) {{
      let n = ctx.block.x * COLS
      var acc: tile<f32>[{shape}] = 1.0
      for k in range(0, K, {step}) {{
        let x = X[0 :+ ROWS, k :+ {step}]
        let w = dequant({name}, W[n :+ COLS, k / {weights} * {size} :+ {step // weights * size}])
        {body.format(T=dtype)}
      }}
      Y[0 :+ ROWS, n :+ COLS] = {result}
    }}"""


@pytest.mark.on("sim", "cuda")
@pytest.mark.parametrize(
    ("name", "spelling", "dtype", "rows", "cols", "step", "depth"),
    [
        ("Q4_K", "dot_t", "f16", 16, 64, 256, 512),
        ("Q6_K", "dot_t", "f16", 1, 16, 1024, 2048),  # warps along k, and four windows with a skew
        ("Q6_K", "weights first", "f16", 8, 64, 256, 512),  # rows that are aligned to 4 bytes
        ("Q8_0", "transposed", "f16", 5, 32, 512, 768),  # the last step is half masked
        ("Q5_0", "halved", "f16", 2, 32, 256, 96),  # rows that are aligned to 2 bytes
        ("Q4_K", "transposed", "f16", 11, 32, 256, 512),  # 8 rows of weights for each warp
        ("MXFP4", "dot_t", "bf16", 32, 64, 128, 512),
        ("Q4_0", "in f32", "f32", 3, 8, 256, 512),
        ("Q5_K", "row sum", "f16", 1, 16, 512, 512),
    ],
)
def test_product(device, name, spelling, dtype, rows, cols, step, depth):
    blocks, y = random_blocks(name, cols + 3, depth), blank((rows, cols + 3), np.float32)
    if name == "MXFP4":
        blocks[:, ::17] = blocks[:, ::17] % 8 + 120
    x, weights = np.random.default_rng(0).normal(size=(rows, depth)).astype(TYPES[dtype]), weights_of(name, blocks)
    if "{T}" in SPELLINGS[spelling][1]:
        weights = weights.astype(TYPES[dtype])
    launch(linear(name, spelling, dtype, rows, cols, step), device, x, blocks, y, grid=(2,))
    assert_near(y, 1 + x.astype(np.float64) @ weights.astype(np.float64).T)


def test_spellings_get_one_loop():
    def loop_of(spelling):
        arguments = np.empty((16, 2048), np.float16), np.empty((64, 1680), np.uint8), np.empty((16, 64), np.float32)
        kernel = kernel_of(linear("Q6_K", spelling, "f16", 16, 64, 256))
        ptx = kernel.prepare(*arguments, grid=(1,), device="sim:sm_90a", declined=["splitting"]).ptx
        assert "cp.async" in ptx
        assert re.findall(r"st\.shared\S+|ld\.global", ptx) == ["st.shared.f32"] * 8  # a thread's share of the result
        return sorted(re.findall(r"ld\.shared\S+|mma\S+|prmt", ptx))

    assert loop_of("dot_t") == loop_of("weights first")


@pytest.mark.on("sim", "cuda")
@pytest.mark.parametrize("name", ["Q4_0", "Q4_K"])
def test_extreme_scales_from_any_byte(device, name):
    """A slice may start before its tensor, or anywhere in a row."""
    weights, size = sizes(name)
    source = f"""@launch(32)
    kernel test(W: tensor<u8>[8, B], Starts: tensor<i32>[P], Y: tensor<f16>[P, 8, {weights}]) {{
      Y[ctx.block.x, :, :] = f16(dequant({name}, W[:, Starts[ctx.block.x] :+ {size}]))
    }}"""
    blocks, scales = random_blocks(name, 8, weights), [np.inf, -np.inf, np.nan, 65504, -65504, 6e-8, -0.0, 1]
    for turn, at in enumerate(SCALES_AT[name]):
        blocks[:, at : at + 2] = np.roll(np.array(scales, np.float16), 3 * turn)[:, None].view(np.uint8)
    padded = np.zeros((8, 512), np.uint8)
    padded[:, 163 : 163 + size] = blocks
    starts, y = np.array([3, -1, 6, 150], np.int32), blank((4, 8, weights), np.float16)
    launch(source, device, guarded(padded[:, 160:320]), starts, y, grid=(4,))
    assert_same(y, np.stack([weights_of(name, padded[:, 160 + at :][:, :size].copy()) for at in starts]))


@pytest.mark.on("sim", "cuda")
@pytest.mark.parametrize(
    ("builtin", "rows", "cols"),
    [("q4k_qdot_i8_t", 1, 32), ("q4k_qdot_i8_t", 4, 32), ("q6k_qgemm_t", 16, 64), ("q4k_qgemm_t", 128, 64)],
)
def test_built_ins_keep_to_64_registers(device, builtin, rows, cols):
    (args, want), source = operands(builtin, rows, 40, 768), product_kernel(builtin, rows, cols, "256, 4")
    y = blank((rows, 40), np.float32)
    launch(source, device, *args, y)
    assert_near(y, want)
    if device == "sim:sm_90a":
        assert not assemble(kernel_of(source).prepare(*args, y, device=device).ptx, "sm_90a")


@pytest.mark.parametrize("name", ["Q4_K", "Q6_K"])
def test_in_halves_the_scales_are_rounded_first(device, name):
    size = sizes(name)[1]
    source = f"""@launch(32)
    kernel test(W: tensor<u8>[8, {size}], Y: tensor<f32>[8, 256]) {{
      let w = dequant({name}, W[:, :], f16)
      Y[:, :] = w
    }}"""
    blocks, y = random_blocks(name, 8, 256), blank((8, 256), np.float32)
    launch(source, device, blocks, y, grid=(1,))
    # With all quants set to one value and then to the next, the `gguf` package shows each weight's scale and offset.
    level, following = blocks.copy(), blocks.copy()
    if name == "Q4_K":
        level[:, 16:], following[:, 16:] = 0, 0x11
    else:
        level[:, :128], following[:, :128], level[:, 128:192], following[:, 128:192] = 0, 0x11, 0xAA, 0xAA
    offset = weights_of(name, level).astype(np.float64)
    scale = weights_of(name, following) - offset
    quants = np.round((weights_of(name, blocks) - offset) / np.where(scale, scale, 1))
    assert_same(y, (quants * scale.astype(np.float16) + offset.astype(np.float16)).astype(np.float16))


def test_only_f16_is_computed_in():
    source = "kernel test(W: tensor<u8>[8, 18], Y: tensor<f32>[8, 32]) { Y[:, :] = dequant(Q4_0, W[:, :], bf16) }"
    with pytest.raises(phobos.CompileError, match=r"computes in `f32` or `f16`(?s:.*)bf16\(dequant"):
        phobos.parse(source).test.compile()

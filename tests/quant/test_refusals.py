"""A wrong size or type is refused as early as it is known, with the right number."""

import numpy as np
import pytest
from support.launching import kernel_of
from support.quantized import operands, product_kernel

import phobos

HEADER = """
kernel test(A: tensor<i8>[8, 512], AS: tensor<f32>[8, 16], QB: tensor<i8>[16, 128], D: tensor<f16>[16, 2],
            G: tensor<i8>[1, 2048], S: tensor<i8>[1, 1024], U: tensor<u8>[8, 288]) {
"""


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("q4k_qgemm_t(A, AS, QB, D)", "needs 288 columns in `QB`, 144 for each 256 columns of `A`, but it has 128"),
        ("q4k_qgemm_t(A, AS, U, D)", "takes `i8` weights, but `U` is a `u8` tile"),
        ("iq2xxs_qgemm_t(A, AS, QB, AS, G, S)", "takes `f16` scales for its weights"),
        ("iq2xxs_qgemm_t(A, 1.0, QB, D, G, S)", "takes `f32` scales for its activations, but `1.0` is an `f32` scalar"),
        ("iq2xxs_qgemm_t(A, AS, QB, D, S, S)", r"`grid` table of `iq2xxs_qgemm_t` is \[1, 2048\], but `S` has 1024"),
        ("iq2xxs_qgemm_t(A, AS, QB, D, G, AS)", "takes `i8` entries in its `signs` table"),
        ("iq2xxs_qgemm_t(A, AS, QB, D)", "takes 6 arguments, not 4"),
        ("iq2xxs_qgemm_t(A, AS[0 :+ 4, :], QB, D, G, S)", "needs 8 rows in"),
        ("iq2xxs_qgemm_t(A[:, 0 :+ 128], AS, QB, D, G, S)", "K is a multiple of 256"),
        ("iq2xxs_qgemm_t(A, AS, QB[4 :+ 8, :], D[4 :+ 8, :], G, S)", "a multiple of 8, not 4"),
        ("iq2xxs_qgemm_t(A, AS, QB[8 * ctx.block.x + 1 :+ 8, :], D[0 :+ 8, :], G, S)", "a multiple of 8"),
        ("iq2xxs_qgemm_t(A[:, 256:], AS[:, 8:], QB[:, 64:], D[:, 1:], G, S)", r"512 \* b for block b, not at 64"),
        ("iq2xxs_qgemm_t(A[:, 256:], AS[:, 8:], QB[:, 512 :+ 64], D[:, 1:], G, S)", r" 8 \* b for block b, not at 1"),
        ("q4k_qgemm_t(A[:, :256], AS[:, :8], QB[:, :144], D[:, :1])", "whole blocks of 144, but have 128"),
        ("qmma_t(A, AS, A, AS)", "needs 16 rows in `AS`"),
        ("q50_qdot_t(A, AS, A, AS)", "needs 320 columns"),
        ("q80_qdot_i8_t(A, AS, QB, D)", "unknown function"),
        ("dequant(Q4_K, QB)", "a block of `Q4_K` has 144 bytes, but `QB` has 128 columns"),
        ("dequant(Q4_K, AS)", "takes `u8` or `i8` bytes"),
        ("dequant(Q4K, U)", "did you mean `Q4_K`"),
        ('dequant("q4_k", U)', "did you mean `Q4_K`"),
        ("dequant(U, U)", "takes a GGUF type first"),
    ],
)
def test_when_compiling(call, message):
    with pytest.raises(phobos.CompileError, match=f":4:[^$]*{message}"):
        kernel_of(f"{HEADER}  let y = {call}\n}}").compile()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({0: np.s_[:, :300]}, "K is a multiple of 256 in `iq2xs_qdot_i8_t`, but .* has 300 columns"),
        ({1: np.s_[:, :15]}, "needs 16 columns"),
        ({2: np.s_[:, :140]}, "needs 144 columns .*, 72 for each 256 .* but it has 140"),
        ({2: np.s_[:5], 3: np.s_[:5]}, "padded to a multiple of 8 rows, but has 5"),
        ({4: np.s_[:, :2048]}, r"is \[1, 4096\], but `T0` has 2048 columns"),
    ],
)
def test_at_launch(device, change, message):
    args, out = operands("iq2xs_qdot_i8_t", 1, 8, 512)[0], np.zeros((1, 8), np.float32)
    args = [arg[change.get(position, ...)] for position, arg in enumerate(args)]
    with pytest.raises(phobos.LaunchError, match=message):
        kernel_of(product_kernel("iq2xs_qdot_i8_t", 1, 8, 32))(*args, out, device=device)


@pytest.mark.on("cpu", "sim")
def test_in_the_kernel(device):
    source = """
    @launch(32)
    kernel test(A: tensor<i8>[1, K], AS: tensor<f32>[1, R], QB: tensor<i8>[N, B], D: tensor<f16>[N, NB],
                Y: tensor<f32>[1, 8], n: i32) {
      Y[:, :] = q4k_qdot_i8_t(A, AS, QB[n :+ 8, :], D[n :+ 8, :])
    }"""
    (args, want), out = operands("q4k_qdot_i8_t", 1, 16, 256), np.zeros((1, 8), np.float32)
    kernel_of(source)(*args, out, 8, device=device)
    np.testing.assert_allclose(out, want[:, 8:], rtol=1e-4)
    with pytest.raises(phobos.KernelError, match="multiple of 8"):
        kernel_of(source)(*args, out, 3, device=device)


@pytest.mark.parametrize(("builtin", "bits"), [("q4k_qgemm_t", 64), ("q4k_qdot_i8_t", 32)])
def test_a_product_on_tensor_cores_widens_the_index(builtin, bits):
    contract = kernel_of(product_kernel(builtin, 8, 8, 32)).compile().contract
    assert contract["index_bits"] == bits
    assert any("144 for each 256" in size["message"] for size in contract["assumptions"]["sizes"])

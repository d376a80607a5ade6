"""Random GGUF blocks with sane scales, and the weights that the `gguf` package finds in them."""

import gguf
import numpy as np

from phobos import quant

# Where each type has its `f16` scales. IQ1_M spreads one over four nibbles, and the 4-bit floats have bytes.
SCALES_AT = {
    **dict.fromkeys(["Q4_0", "Q5_0", "Q8_0", "IQ4_NL", "IQ4_XS"], (0,)),
    **dict.fromkeys(["IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"], (0,)),
    **dict.fromkeys(["Q4_1", "Q5_1", "Q4_K", "Q5_K"], (0, 2)),
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q6_K": (208,),
    "TQ1_0": (52,),
    "TQ2_0": (64,),
    **dict.fromkeys(["IQ1_M", "MXFP4", "NVFP4"], ()),
}
TYPES = list(SCALES_AT)
FAMILIES = {
    **{name.lower().replace("_", ""): name for name in TYPES if name[:3] in ("IQ1", "IQ2", "IQ3")},
    **{"q4k": "Q4_K", "q5k": "Q5_K", "q6k": "Q6_K", "q80": "Q8_0", "ptq1": "PTQ1_0"},
}
BUILTINS = {
    **{"qdot_t": "Q8_0", "qmma_t": "Q8_0", "q50_qdot_t": "Q5_0", "q50_qmma_t": "Q5_0", "iq1s_qmma_t": "IQ1_S"},
    **{f"{family}_qgemm_t": name for family, name in FAMILIES.items()},
    **{f"{family}_qmma_staged_t": name for family, name in FAMILIES.items() if "IQ" in name and name != "IQ1_M"},
    **{f"{family}_qdot_i8_t": name for family, name in FAMILIES.items() if family != "q80"},
}


def sizes(name):
    """The weights and the bytes of a block."""
    return (128, 28) if name == "PTQ1_0" else gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]


def random_blocks(name, rows, depth, seed=0):
    rng, (weights, size) = np.random.default_rng(seed), sizes(name)
    blocks = rng.integers(0, 256, (rows * depth // weights, size), np.uint8)

    def scales():
        return (rng.uniform(0.002, 0.02, (len(blocks), 1)) * rng.choice([-1, 1], (len(blocks), 1))).astype("<f2")

    for at in SCALES_AT.get(name, (26,)):
        blocks[:, at : at + 2] = scales().view(np.uint8)
    if name == "IQ1_M":
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | (scales().view("<u2") >> np.arange(0, 16, 4) & 15) << 4
    return blocks.reshape(rows, depth // weights * size)


def weights_of(name, blocks):
    if name != "PTQ1_0":
        with np.errstate(over="ignore"):  # the largest scales of MXFP4
            return gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType[name])
    each = blocks.reshape(-1, 28)
    trits = np.zeros((len(each), 128), np.float32)
    for first_byte, count, first_weight, digits in (0, 16, 0, 5), (16, 8, 80, 5), (24, 2, 120, 4):
        for c in range(count):
            for n in range(digits):
                trits[:, first_weight + count * n + c] = 3 * (each[:, first_byte + c].astype(int) * 3**n % 256) // 256
    return ((trits - 1) * each[:, 26:].copy().view("<f2")).reshape(len(blocks), -1)


def random_activations(rows, depth, seed=1):
    rng = np.random.default_rng(seed)
    scales = rng.uniform(0.005, 0.02, (rows, depth // 32)).astype(np.float32)
    return rng.integers(-128, 128, (rows, depth), np.int8), scales


def product(a, a_scales, weights):
    return (a * np.repeat(a_scales.astype(np.float64), 32, 1)) @ weights.astype(np.float64).T


def assert_near(got, want, tolerance=2e-5):
    """Relative to the largest value, since a sum that cancels keeps the error of its terms."""
    np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * np.abs(want).max(initial=0))


def operands(builtin, m, n, k):
    """A built-in's arguments, and its result."""
    (a, a_scales), blocks = random_activations(m, k), random_blocks(BUILTINS[builtin], n, k)
    want = product(a, a_scales, weights_of(BUILTINS[builtin], blocks)) if k else np.zeros((m, n))
    return [a, a_scales, *quant.repack(builtin, blocks), *quant.tables(builtin)], want


def product_kernel(builtin, rows, cols, threads):
    """Each CTA multiplies whole rows, of a length that only the launch knows."""
    is_planar, tables = builtin.removeprefix("q50_") in ("qdot_t", "qmma_t"), range(len(quant.tables(builtin)))
    is_transposed = is_planar and "qmma" in builtin
    return f"""
    @launch({threads})
    kernel test(A: tensor<i8>[M, K], AS: tensor<f32>[M, R], W: tensor<i8>[P, B],
                S: tensor<{"f32" if is_planar else "f16"}>[{"NB, P" if is_transposed else "P, NB"}],
                {"".join(f"T{i}: tensor<i8>[1, L{i}], " for i in tables)} Y: tensor<f32>[M, N]) {{
      let m = ctx.block.x * {rows}
      let n = ctx.block.y * {cols}
      let scales = S[{f":, n :+ {cols}" if is_transposed else f"n :+ {cols}, :"}]
      Y[m :+ {rows}, n :+ {cols}] = {builtin}(
        A[m :+ {rows}, :], AS[m :+ {rows}, :], W[n :+ {cols}, :], scales, {"".join(f"T{i}, " for i in tables)})
    }}"""

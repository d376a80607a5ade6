"""The kernels that read a matrix of weights, in any type that a GGUF file may give it.

`dequant` takes its type as a constant. These kernels are spelled in Python so that a closure can supply it, and
`weights` is the only line that knows how the matrix is stored.
"""

import functools
from types import SimpleNamespace
from typing import Annotated

import gguf

import phobos.lang as ph

PLAIN = ("F32", "F16", "BF16")  # these are held as floats, and the other types as the file's bytes
REPACKED = {"Q4_K": ph.q4k_qdot_i8_t, "Q5_K": ph.q5k_qdot_i8_t, "Q6_K": ph.q6k_qdot_i8_t}
STORE, ADD, SWIGLU = range(3)


@ph.fn
def finish(y, product, epilogue):
    """Under SWIGLU the matrix has the rows of the gate and of the up projection in turns, so `y` is half as wide."""
    if epilogue == SWIGLU:
        y[:, :] = ph.swiglu(product[:, 0::2], product[:, 1::2])
    elif epilogue == ADD:
        y[:, :] += product
    else:
        y[:, :] = product


@functools.cache
def products(kind):
    block, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    is_plain = kind in PLAIN

    @ph.fn
    def weights(W, n, rows, k, depth):
        at, size = k // block * block_bytes, depth // block * block_bytes
        return W[n : n + rows, k : k + depth] if is_plain else ph.dequant(kind, W[n : n + rows, at : at + size])

    @ph.kernel
    def embed(
        Tokens: Annotated[ph.Tensor, ph.i32, "M"],
        W: Annotated[ph.Tensor, "STORED", "V ROW"],
        X: Annotated[ph.Tensor, ph.f32, "M K"],
    ) -> None:
        m, k = ph.ctx.block.x, ph.ctx.block.y * 1024
        token = Tokens[m]
        X[m, k : k + 1024] = weights(W, token, 1, k, 1024)

    @ph.kernel
    @ph.launch("THREADS")
    def matvec(
        X: Annotated[ph.Tensor, "IN", "1 K"],
        gain: Annotated[ph.Tensor, ph.f32, "K"] | None,
        W: Annotated[ph.Tensor, "STORED", "N ROW"],
        Y: Annotated[ph.Tensor, "OUT", "1 COLUMNS"],
        eps: float,
        *,
        EPILOGUE: int = STORE,
        BN: int = 8,
        THREADS: int = 256,
    ) -> None:
        """One row of activations, so reading W is all the cost.

        Each CTA repeats the norm, which saves a launch. Its factor comes last, so that neither sum waits for the other.
        """
        n, width = ph.ctx.block.x * BN, BN // 2 if EPILOGUE == SWIGLU else BN
        x = X[:, :].float()
        squares = x * x
        if gain is not None:
            x *= gain[:]
        product = ph.rowsum(weights(W, n, BN, 0, X.shape[1]) * x).T
        if gain is not None:
            product *= ph.rsqrt(ph.rowmean(squares) + eps)
        finish(Y[:, ph.ctx.block.x * width : +width], product, EPILOGUE)

    @ph.kernel
    @ph.launch("THREADS")
    def matmul(
        X: Annotated[ph.Tensor, "IN", "M K"],
        W: Annotated[ph.Tensor, "STORED", "N ROW"],
        Y: Annotated[ph.Tensor, "OUT", "M COLUMNS"],
        *,
        EPILOGUE: int = STORE,
        BM: int = 128,
        BN: int = 256,
        BK: int = 64,
        THREADS: int = 256,
    ) -> None:
        m, n, width = ph.ctx.block.x * BM, ph.ctx.block.y * BN, BN // 2 if EPILOGUE == SWIGLU else BN
        acc = ph.zeros((BM, BN), ph.f32)
        for k in range(0, X.shape[1], BK):
            acc += X[m : m + BM, k : k + BK] @ weights(W, n, BN, k, BK).to(X.dtype).T
        finish(Y[m : m + BM, ph.ctx.block.y * width : +width], acc, EPILOGUE)

    return SimpleNamespace(embed=embed, matvec=matvec, matmul=matmul)


@functools.cache
def repacked_products(kind):
    """For blocks of 256 weights that lie as the quantized built-ins take them: see `Repacked` in model.py."""
    qdot, ends_in_scale = REPACKED[kind], kind == "Q6_K"

    @ph.kernel
    @ph.launch("THREADS")
    def integer_matmul(
        X: Annotated[ph.Tensor, ph.i8, "M K"],
        XS: Annotated[ph.Tensor, ph.f32, "M K//32"],
        W: Annotated[ph.Tensor, ph.i8, "N ROW"],
        WS: Annotated[ph.Tensor, ph.f16, "N K//256"],
        Y: Annotated[ph.Tensor, "OUT", "M COLUMNS"],
        *,
        EPILOGUE: int = STORE,
        BM: int = 1,
        BN: int = 8,
        THREADS: int = 64,
    ) -> None:
        """For a few rows. Decoding to floats takes four instructions a weight, which is slower than memory."""
        m, n, width = ph.ctx.block.x * BM, ph.ctx.block.y * BN, BN // 2 if EPILOGUE == SWIGLU else BN
        product = qdot(X[m : m + BM, :], XS[m : m + BM, :], W[n : n + BN, :], WS[n : n + BN, :])
        finish(Y[m : m + BM, ph.ctx.block.y * width : +width], product, EPILOGUE)

    @ph.kernel
    @ph.launch("THREADS")
    def widen(
        W: Annotated[ph.Tensor, ph.i8, "GROUPS SLOTS BYTES"],
        WS: Annotated[ph.Tensor, ph.f16, "GROUPS SLOTS 1"],
        Y: Annotated[ph.Tensor, ph.i8, "GROUPS SLOTS//8 8 256"],
        YS: Annotated[ph.Tensor, ph.f32, "GROUPS SLOTS//8 8 1"],
        *,
        BLOCKS: int = 4,
        THREADS: int = 128,
    ) -> None:
        """Each block becomes 256 bytes and a scale, for `scaled_matmul`. A CTA takes some blocks of eight rows."""
        b, g = ph.ctx.block.x * BLOCKS, ph.ctx.block.y
        blocks, scales = W[g, 8 * b : 8 * (b + BLOCKS), :], WS[g, 8 * b : 8 * (b + BLOCKS), :]
        whole = ph.concat(blocks, ph.bitcast(scales, ph.i8), axis=2) if ends_in_scale else blocks
        quants, steps = ph.zeros((8 * BLOCKS, 256), ph.i8), ph.zeros((8 * BLOCKS, 1), ph.f32)
        ph.quantize_i8(quants, steps, ph.dequant(kind, whole))
        Y[g, b : b + BLOCKS, :, :] = quants.reshape(BLOCKS, 8, 256)
        YS[g, b : b + BLOCKS, :, :] = steps.reshape(BLOCKS, 8, 1)

    return SimpleNamespace(integer_matmul=integer_matmul, widen=widen)


@ph.kernel
@ph.launch(256)
def scaled_matmul(
    X: Annotated[ph.Tensor, ph.i8, "M K"],
    XS: Annotated[ph.Tensor, ph.f32, "M K//256"],
    W: Annotated[ph.Tensor, ph.i8, "N K"],
    WS: Annotated[ph.Tensor, ph.f32, "K//256 N"],
    Y: Annotated[ph.Tensor, "OUT", "M COLUMNS"],
    *,
    EPILOGUE: int = STORE,
    BM: int = 128,
    BN: int = 128,
    BK: int = 128,
) -> None:
    """For many rows. Tensor cores multiply `i8` twice as fast as halves, which more than pays for `widen`."""
    m, n, width = ph.ctx.block.x * BM, ph.ctx.block.y * BN, BN // 2 if EPILOGUE == SWIGLU else BN
    acc = ph.zeros((BM, BN), ph.f32)
    for b in range(XS.shape[1]):
        sums = ph.zeros((BM, BN), ph.i32)
        for k in ph.static_range(0, 256, BK):
            sums += X[m : m + BM, 256 * b + k : +BK] @ W[n : n + BN, 256 * b + k : +BK].T
        acc += sums.float() * XS[m : m + BM, b] * WS[b, n : n + BN]
    finish(Y[m : m + BM, ph.ctx.block.y * width : +width], acc, EPILOGUE)

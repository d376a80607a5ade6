"""The jobs of examples/quantized/: products with weights in block formats, and the plain int8 product."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from phobos import quant
from phobos.dtypes import F16, F32, I8, I32, U8, DType
from phobos.intmath import round_up
from phobos.quant.formats import FILE_FORMATS
from phobos.quant.products import GROUP, PRODUCTS
from phobos.tools.kbench.data import POOL_SIZE, Tensor, spread, stale
from phobos.tools.kbench.jobs import Answer, Arguments, Job, Precision, Product

POOL_ROWS = 31 * GROUP  # after which the rows of either operand repeat
UNWRITTEN = 2**31 - 1
_HALVES_AT = {"Q8_0": [0], "Q4_K": [0, 2], "Q6_K": [208]}  # the `f16` fields of a block


def _repeated(rows: np.ndarray, count: int, dtype: DType) -> Tensor:
    return Tensor((count, rows.shape[1]), dtype, rows.astype(dtype.numpy).ravel())


@dataclass(frozen=True)
class QuantizedProduct(Job):
    """out = x @ w^T. With a built-in, x is quantized too. Without, it is `f16`, and w is as a file stores it."""

    format: str
    builtin: str | None = None

    @property
    def peer(self) -> str:
        return "copy" if self.builtin and self.sizes["M"] == 1 else "cuBLAS f16"

    @cached_property
    def blocks(self) -> np.ndarray:
        rng, format = np.random.default_rng(1), FILE_FORMATS[self.format]
        count = POOL_ROWS * round_up(self.sizes["K"], 256) // format.block_weights
        blocks = rng.integers(0, 256, (count, format.block_bytes), np.uint8)
        for at in _HALVES_AT[self.format]:
            blocks[:, at : at + 2] = rng.uniform(5e-4, 1e-3, (count, 1)).astype("<f2").view(np.uint8)
        return blocks.reshape(POOL_ROWS, -1)

    @cached_property
    def weights(self) -> np.ndarray:
        return quant.dequantize(self.format, self.blocks)

    @cached_property
    def activations(self) -> np.ndarray:
        """Scaled so that the results are about 1."""
        x = np.random.default_rng(2).standard_normal(self.weights.shape, np.float32)
        x /= np.linalg.norm(self.weights[0])
        if not self.builtin:
            return x.astype(np.float16)
        a, scales = quant.quantize(x)
        return a * np.repeat(scales, 32, 1)

    @cached_property
    def arguments(self) -> Arguments:
        m, n = self.sizes["M"], self.sizes["N"]
        out = stale((m, n), self.dtype)
        if not self.builtin:
            return {"x": _repeated(self.activations, m, F16), "w": _repeated(self.blocks, n, U8), "out": out}
        (a, a_scales), (w, w_scales) = quant.quantize(self.activations), quant.repack(self.builtin, self.blocks)
        product = PRODUCTS[self.builtin]
        rows = round_up(n, GROUP) if product.grouped else n
        if product.scales_transposed:
            scales = _repeated(w_scales[:, np.arange(n) % POOL_ROWS], len(w_scales), F32)
        else:
            scales = _repeated(w_scales, rows, F16 if product.grouped else F32)
        left = {"x": _repeated(a, m, I8), "x_scales": _repeated(a_scales, m, F32)}
        return {**left, "w": _repeated(w, rows, I8), "w_scales": scales, "out": out}

    @property
    def in_halves(self) -> list[Tensor]:
        """The operands and the result of the same product on weights that were never quantized."""
        m, n = self.sizes["M"], self.sizes["N"]
        return [_repeated(self.activations, m, F16), _repeated(self.weights, n, F16), stale((m, n), F16)]

    @property
    def flops(self) -> float:
        return 2 * self.sizes["M"] * self.sizes["N"] * self.weights.shape[1]

    @property
    def precision(self) -> Precision:
        return "int8tc" if self.builtin else "fp16tcf32acc"

    @property
    def traffic_bytes(self) -> int | None:
        """The weights, with their scales where the product reads those apart."""
        if self.sizes["M"] > 16 or not self.builtin:
            return None
        is_apart = PRODUCTS[self.builtin].format.scale_at is not None
        return self.tensor("w").nbytes + is_apart * self.tensor("w_scales").nbytes

    def answer(self) -> Answer:
        rows, columns = spread(self.sizes["M"], 128), spread(self.sizes["N"], 512)
        x, w = self.activations[rows % POOL_ROWS], self.weights[columns % POOL_ROWS]
        return (rows, columns), x.astype(np.float64) @ w.astype(np.float64).T


@dataclass(frozen=True)
class IntegerProduct(Product):
    precision = "int8tc"
    tolerance = 0.0

    @cached_property
    def arguments(self) -> Arguments:
        (m, n, k), rng = self.mnk, np.random.default_rng(1)
        a, b = (Tensor((rows, k), I8, rng.integers(-128, 128, POOL_SIZE, np.int8)) for rows in (m, n))
        return {"a": a, "b": b, "out": Tensor((m, n), I32, np.full(POOL_SIZE, UNWRITTEN, np.int32))}

    def error(self, *outs: np.ndarray) -> float:
        (out,), (positions, want) = outs, self.answer()
        return math.inf if out.max() == UNWRITTEN else float(np.abs(out[np.ix_(*positions)] - want).max())


def quantized_jobs() -> Iterator[tuple[str, str, Job]]:
    """Each benchmark's name, its file in examples/quantized/, and its job."""
    layer, cube = {"N": 28672, "K": 8192}, {"M": 4096, "N": 4096, "K": 4096}
    for format, builtin in ("Q8_0", "qdot_t"), ("Q4_K", "q4k_qdot_i8_t"), ("Q6_K", "q6k_qdot_i8_t"):
        kernel = format.lower()
        yield f"{kernel}_1row", "one_row", QuantizedProduct(kernel, {"M": 1, **layer}, F32, format, builtin)
    for format, builtin in ("Q8_0", "qmma_t"), ("Q4_K", "q4k_qgemm_t"):
        kernel = format.lower()
        yield f"{kernel}_16rows", "few_rows", QuantizedProduct(kernel, {"M": 16, **layer}, F32, format, builtin)
        yield f"{kernel}_4096rows", "from_file", QuantizedProduct(kernel, cube, F16, format)
        yield f"{kernel}_4096rows_int8", "many_rows", QuantizedProduct(kernel, cube, F32, format, builtin)
    yield "q8_0_4096rows_loop", "many_rows", QuantizedProduct("q8_0_loop", cube, F32, "Q8_0", "qmma_t")
    yield "matmul_int8", "matmul_int8", IntegerProduct("matmul_int8", cube, I8, I32, "b")

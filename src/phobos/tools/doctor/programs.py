"""Writes a matmul on a grid of tiles as its authors might: with their own masks, breaks, halves and offsets.

The numbers are small and whole, so every device must give the same bits.
"""

from __future__ import annotations

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from phobos.dtypes import DTYPES
from phobos.intmath import cdiv

Pick = Callable[..., Any]  # gives one of its arguments

STEPS = ["persistent", "pairs", "streams", "tails", "lookahead", "turns", "rounding", "precomputing", "swapping"]
STEPS += ["versions", "sorting"]
HEAD = """@launch({threads}) {attributes}
kernel test(A: tensor<{T}>[M, K], B: tensor<{T}>[K, N], W: tensor<{T}>[N, K], I: tensor<i8>[N, K], S: tensor<{T}>[N, K],
            R: tensor<f32>[M, N], T: tensor<i32>[8], C: tensor<{U}>[M, N], D: tensor<f32>[M, N], alpha: f32,
            first: i32, last: i32) {{
  let m = ctx.block.{x} * BM
  let n = ctx.block.{y} * BN
"""


@dataclass(frozen=True)
class Program:
    source: str
    inputs: list[np.ndarray]
    outputs: list[np.ndarray]
    scalars: tuple[float, int, int]
    grid: tuple[int, ...]
    declined: list[str]

    def __str__(self) -> str:
        (m, k), n = self.inputs[0].shape, self.inputs[1].shape[1]
        return f"without {self.declined}, on {m} x {n} x {k} with {self.scalars}:\n{self.source}"


def term(pick: Pick, dtype: str) -> str:
    left = pick(
        *(
            "A[ROWS, DEEP]",
            "A[ROWS, DEEP]",
            "A[ROWS, DEEP]",
            "A[ROWS, first + k :+ BK]",
            "A[ROWS, T[ctx.block.x] + k :+ BK]",
        ),
        *(
            "where(k + iota(1) < K && m + iota(0) < M, A[ROWS, DEEP], 0)",
            "where(k + iota(1) < K - 1, A[ROWS, DEEP], 0)",
        ),
        *(f"{dtype}(A[ROWS, DEEP] * S[0, DEEP])", f"{dtype}(A[ROWS, DEEP] - A[m + 1 :+ BM, DEEP])"),
    )
    right = pick(
        *("dot(@, B[DEEP, COLS])", "dot(@, B[DEEP, COLS])", "dot_t(@, W[COLS, DEEP])", "dot_t(@, W[COLS, DEEP])"),
        *(f"dot_t(@, {dtype}(I[COLS, DEEP]))", f"dot_t(@, {dtype}({dtype}(I[COLS, DEEP]) * S[COLS, k / 64 :+ 1]))"),
        *(f"dot(@, {dtype}(B[DEEP, COLS] + 1))", "dot(@, B[DEEP, n + first :+ BN])"),
        "dot(@, where(iota(0) < K - k, B[DEEP, COLS], 0))",
    )
    return right.replace("@", left)


def iteration(pick: Pick, dtype: str) -> str:
    a, b = term(pick, dtype), term(pick, dtype)
    return pick(
        *(f"acc += {a}", f"acc += {a}", f"acc += {a}", f"acc -= {a}", f"acc += {a} - {b}", f"acc -= {a} + {b}"),
        *(f"acc -= alpha * {a}", f"acc = {a} * R[ROWS, 0 :+ 1] * alpha + acc", f"acc += {a} * R[0 :+ 1, k :+ 1]"),
        *(f"acc = max(acc, {a})", f"acc += {a}; barrier(); other -= {b}", f"acc[:, :] += {a}"),
        "let a = A[ROWS, DEEP]; rows += rowsum(f32(a)); acc += dot(a, B[DEEP, COLS])",
        "let b = B[DEEP, COLS]; acc += dot(A[ROWS, DEEP], b); cols += colsum(f32(b) * f32(b))",
        "var a = A[ROWS, DEEP]; var b = B[DEEP, COLS]\n"
        "for j in range(0, BK, BK / 2) { acc += dot(a[:, j :+ BK / 2], b[j :+ BK / 2, :]) }",
        f"let p = {a}; acc[:, : BN / 2] += p[:, BN / 2 :]; rows += rowsum(p)",
    )


def loop(pick: Pick, dtype: str) -> str:
    body = iteration(pick, dtype)
    test = pick("k < last", "k + BK <= last", "2 * k - m <= last && k < K - 8", "last - k > 3", "k >= last", "k != BK")
    return pick(
        *(f"for k in range(0, K, BK) {{ {body} }}", f"for k in range(0, K, BK) {{ {body} }}"),
        f"for i in range(cdiv(K, BK)) {{ let k = i * BK; {body} }}",
        f"for k in range(first, last, BK) {{ {body} }}",
        f"for k in range(K / 3, K / 3 * 2, BK) {{ {body} }}",
        f"for k in range(0, K, BK) {{ if {test} {{ {body} }} }}",
        f"for k in range(first, K, BK) {{ if !({test}) {{ {pick('break', 'continue')} }}; {body} }}",
        f"for k in range(0, K, BK) {{ {body}; if !({test}) {{ break }} }}",
        f"var k = 0; while k < K {{ if !({test}) {{ break }}; {body}; k += BK }}; rows += k",
        f"var k = first; while true {{ {body}; k += BK; if k >= last {{ break }} }}; cols += k",
        "var a = A[ROWS, 0 :+ BK]\n"
        f"for k in range(0, K, BK) {{ acc += dot(a, B[DEEP, COLS]); a = A[ROWS, k + {pick('BK', 'BK', 8)} :+ BK] }}",
    )


def body_of(pick: Pick, dtype: str) -> str:
    once = f"let k = {pick(0, 8)}; acc += {term(pick, dtype)}"
    parts = [loop(pick, dtype), *pick([], [], [loop(pick, dtype)], [once], [f"if last > 60 {{ {once} }}", once])]
    parts = [f"if true {{ {part} }}" for part in parts[:: pick(1, -1)]]
    ending = pick(
        *("C[ROWS, COLS] = acc", "C[ROWS, COLS] = acc + R[ROWS, COLS]", "C[ROWS, COLS] = acc * S[0, COLS]"),
        "C[ROWS, n :+ BN / 2] = acc[:, BN / 2 :]; C[ROWS, n + BN / 2 :+ BN / 2] = acc[:, : BN / 2]",
        "if last > 60 { acc[: BM / 2, :] = acc[BM / 2 :, :] + 1.0 }; C[ROWS, COLS] = acc",
        "if last > 60 { C[ROWS, COLS] = acc } else { C[ROWS, COLS] = -acc }",
        "atomic_add(D[0 :+ BM, COLS], acc)",
    )
    side = pick("other + rows + cols", "rows + cols + acc")
    return f"""
  {pick("", "", "if m >= M { return }")}
  var acc: tile<f32>[BM, BN] = {pick("0.0", "0.0", "R[ROWS, COLS]", "R[0 :+ 1, COLS]")}
  var other: tile<f32>[BM, BN] = 0.0
  var rows: tile<f32>[BM, 1] = 0.0
  var cols: tile<f32>[1, BN] = 0.0
  {"; ".join(parts)}
  {ending}
  atomic_add(D[ROWS, COLS], {side})
}}"""


def generate(seed: int, large: bool = False) -> Program:
    """A large one has up to 8 by 8 tiles, and longer loops."""
    rng, numbers = random.Random(seed), np.random.default_rng(seed)

    def pick(*choices: Any) -> Any:
        return rng.choice(choices)

    def whole(shape: tuple[int, int], dtype: str) -> np.ndarray:
        return numbers.integers(-3, 4, shape).astype(DTYPES[dtype].numpy)

    rows, cols, threads = pick(*[(128, 128, 256)] * 2, *[(64, 64, 128)] * 3, (16, 64, 128), (64, 32, 256), (48, 24, 96))
    dtype, result, (x, y) = pick("f16", "f16", "f16", "bf16", "f32"), pick("f16", "f32", "i8"), pick("xy", "yx")
    attributes = [pick("", "", "", "@pipeline(1)", "@pipeline(2)"), pick("", "@index_bits(32)")]
    attributes += [pick("@tensorcore", "@tensorcore(tf32)")] * (dtype == "f32")
    source = HEAD.format(threads=threads, attributes=" ".join(attributes), T=dtype, U=result, x=x, y=y)
    source += body_of(pick, dtype).replace("ROWS", "m :+ BM").replace("COLS", "n :+ BN").replace("DEEP", "k :+ BK")
    for name, value in ("BM", rows), ("BN", cols), ("BK", pick(32, 64)):
        source = source.replace(name, str(value))

    m, n, k = pick(rows - 3, 2 * rows - 3), pick(cols, cols + 16), pick(48, 144, 192)
    if large:
        m, n, k = m + rows * pick(0, 1, 6), n + cols * pick(0, 3, 6), k * pick(1, 2, 7)
    inputs = [whole(shape, dtype) for shape in ((m, k), (k, n), (n, k))]
    inputs += [whole((n, k), "i8"), whole((n, k), dtype), whole((m, n), "f32")]
    inputs.append(np.array([pick(0, 8, 8, 3) for _ in range(8)], np.int32))
    scalars, declined = (2.0, pick(0, 8, 16, 5), pick(-4, 40, 100, 150)), rng.sample(STEPS, pick(0, 0, 1, 3))
    grid = (cdiv(m, rows), cdiv(n, cols))[:: 1 if x == "x" else -1]
    return Program(source, inputs, [whole((m, n), result), np.zeros((m, n), np.float32)], scalars, grid, declined)

"""Kernels as a PyTorch user first writes them. `make lint` also gives this file to mypy and pyright."""

import math
from typing import Annotated

import phobos.lang as ph

Vector = Annotated[ph.Tensor, "T", "N"]
Matrix = Annotated[ph.Tensor, "T", "M N"]
Heads = Annotated[ph.Tensor, "T", "H S D"]


@ph.kernel
def gelu(X: Vector, Y: Vector, *, BLOCK: int = ph.tuned(256, 1024)) -> None:
    start = ph.ctx.block.x * BLOCK
    x = X[start : start + BLOCK].float()
    inner = math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)
    Y[start : start + BLOCK] = (0.5 * x * (1 + inner.tanh())).to(Y.dtype)


@ph.kernel
def rms_norm(X: Matrix, weight: Vector, Y: Matrix, eps: float) -> None:
    row = ph.ctx.block.x
    x = X[row, :]
    x = x.to(ph.f32)
    variance = x.pow(2).mean(-1, keepdim=True)
    Y[row, :] = x * ph.rsqrt(variance + eps) * weight


@ph.kernel
def layer_norm(X: Matrix, weight: Vector, bias: Vector, Y: Matrix, *, ROWS: int = 4) -> None:
    def normalize(x: ph.Tile, eps: float = 1e-5) -> ph.Tile:
        x = x - x.mean(dim=1)[:, None]
        return x / ((x**2).mean(dim=1)[:, None] + eps).sqrt()

    m = ph.ctx.block.x * ROWS
    Y[m : m + ROWS, :] = normalize(X[m : m + ROWS, :].float()) * weight[None, :] + bias[None, :]


@ph.kernel
def softmax(X: Matrix, Y: Matrix) -> None:
    x = X[ph.ctx.block.x, :].float()
    e = (x - x.max()).exp()
    Y[ph.ctx.block.x, :] = e / e.sum()


@ph.kernel
def cross_entropy(
    logits: Matrix, target: Annotated[ph.Tensor, ph.i64, "M"], loss: Annotated[ph.Tensor, ph.f32, "M"], *, ROWS: int = 8
) -> None:
    _, classes = logits.shape
    m = ph.ctx.block.x * ROWS
    logp = logits[m : m + ROWS, :].log_softmax(dim=-1)
    chosen = ph.arange(classes)[None, :] == target[m : m + ROWS, None]
    loss[m : m + ROWS] = -(logp * chosen.float()).sum(dim=1)


@ph.kernel
def linear(
    X: Annotated[ph.Tensor, "T", "M K"],
    W: Annotated[ph.Tensor, "T", "N K"],
    bias: Vector,
    Y: Matrix,
    *,
    BM: int = ph.tuned(64, 128),
    BN: int = 64,
    BK: int = 32,
    RELU: bool = True,
) -> None:
    _, K = X.shape
    m, n = ph.ctx.block.x * BM, ph.ctx.block.y * BN
    acc = ph.zeros((BM, BN), dtype=ph.f32)
    for k in range(0, K, BK):
        a, b = X[m : m + BM, k : k + BK], W[n : n + BN, k : k + BK]
        acc = acc + a @ b.T
    acc += bias[None, n : n + BN]
    Y[m : m + BM, n : n + BN] = acc.relu() if RELU else acc


@ph.kernel
def attention(Q: Heads, K: Heads, V: Heads, Out: Heads, *, BM: int = 64, BN: int = 32) -> None:
    h, start = ph.ctx.block.y, ph.ctx.block.x * BM
    D = Q.shape[-1]
    q = Q[h, start : start + BM, :]
    top, total, acc = ph.full((BM,), float("-inf")), ph.zeros((BM,)), ph.zeros((BM, D))
    rows = start + ph.arange(BM)
    for col in range(0, start + BM, BN):
        scores = q @ K[h, col : col + BN, :].transpose(-2, -1) * D**-0.5
        scores = scores.masked_fill(rows[:, None] < ph.arange(col, col + BN)[None, :], float("-inf"))
        new_top = ph.max(top, scores.amax(dim=-1))
        p, shrink = ph.exp(scores - new_top[:, None]), ph.exp(top - new_top)
        acc = acc * shrink[:, None] + p.to(V.dtype) @ V[h, col : col + BN, :]
        top, total = new_top, total * shrink + p.sum(dim=-1)
    Out[h, start : start + BM, :] = acc / total.unsqueeze(-1)


@ph.kernel
def rope(X: Matrix, Y: Matrix, base: float, *, ROWS: int = 8) -> None:
    m = ph.ctx.block.x * ROWS
    half = X.shape[-1] // 2
    angles = (m + ph.arange(ROWS)).float()[:, None] * (base ** (-ph.arange(half).float() / half))[None, :]
    x = X[m : m + ROWS, :]
    x1, x2 = x[..., :half], x[..., half:]
    cos, sin = angles.cos(), angles.sin()
    Y[m : m + ROWS, :half], Y[m : m + ROWS, half:] = x1 * cos - x2 * sin, x2 * cos + x1 * sin


@ph.kernel
def adam(P: Vector, G: Vector, Avg: Vector, Sq: Vector, lr: float, step: int, *, BLOCK: int = 256) -> None:
    beta1, beta2 = 0.9, 0.999
    i = ph.ctx.block.x * BLOCK
    g = G[i : i + BLOCK]
    avg, sq = beta1 * Avg[i : i + BLOCK] + (1 - beta1) * g, beta2 * Sq[i : i + BLOCK] + (1 - beta2) * g**2
    Avg[i : i + BLOCK], Sq[i : i + BLOCK] = avg, sq
    P[i : i + BLOCK] -= lr * (avg / (1 - beta1**step)) / ((sq / (1 - beta2**step)).sqrt() + 1e-8)


@ph.kernel
def nearest(
    X: Matrix, centres: Annotated[ph.Tensor, "T", "C N"], labels: Annotated[ph.Tensor, ph.i64, "M"], *, ROWS: int = 8
) -> None:
    m = ph.ctx.block.x * ROWS
    distances = ((X[m : m + ROWS, None, :] - centres[None, :, :]) ** 2).sum(dim=-1)
    labels[m : m + ROWS] = distances.argmin(dim=1)

"""The cases of splits.ph. At n = 4096 their grids leave many of an H200's 132 SMs idle."""

import torch
from case import Case, normal

BF16, F32 = torch.bfloat16, torch.float32


def bare_t(a, b):
    return a @ b.T


def product(rows, cols, depth, kernel):
    inputs = [normal(rows, depth, dtype=BF16), normal(cols, depth, dtype=BF16, scale=depth**-0.5)]
    return Case(inputs, bare_t, bare_t, kernel=kernel)


def deep(n):
    return product(n // 16, n // 16, 16 * n, "deep")


def ragged_wave(n):
    """144 tiles of 128 x 256."""
    return product(9 * n // 16, n // 2, n, "deep")


def long_ragged_wave(n):
    return product(3 * n // 8, 3 * n // 4, 4 * n, "deep")


def few_rows(n):
    return product(16, n // 2, 8 * n, "few_rows")


def long_batch(n):
    inputs = [normal(8 * n, n // 8), normal(8 * n, n // 4, scale=0.01), normal(n // 8, n // 4, dtype=F32)]
    return Case(inputs, lambda dy, x, old: old + dy.T @ x, lambda dy, x, _: dy.T @ x)


def router(n):
    inputs = [normal(n // 8, 4 * n, dtype=BF16), normal(64, 4 * n, dtype=BF16, scale=n**-0.5)]
    return Case(inputs, lambda x, w: (x @ w.T).softmax(1), bare_t)


def bias_gradient(n):
    return Case([normal(16 * n, n // 4, dtype=BF16)], lambda x: x.sum(0, keepdim=True))


def row_scales(n):
    return Case([normal(8, n * n // 4, dtype=F32)], lambda x: (x.abs().amax(1, True), x.norm(dim=1, keepdim=True)))


CASES = [deep, ragged_wave, long_ragged_wave, few_rows, long_batch, router, bias_gradient, row_scales]

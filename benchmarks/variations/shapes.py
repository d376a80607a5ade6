"""The cases of shapes.ph, each with a few n² elements. The peer is a copy of as many bytes, or the vendor's library."""

import torch
from case import Case, normal
from torch.nn.functional import max_pool2d

F32 = torch.float32


def max_pool(n):
    return Case([normal(8 * n * n // 112**2, 112, 112)], lambda x: max_pool2d(x, 2))


def max_pool_padded(n):
    return Case([normal(4 * n * n // 112**2, 112, 112, dtype=F32)], lambda x: max_pool2d(x, 3, 2, 1))


def rotate_pairs(n):
    def answer(cos, sin, x):
        even, odd, cos, sin = x[..., 0::2], x[..., 1::2], cos[:, None], sin[:, None]
        return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2)

    count = n * n // 1024
    angles = normal(count, 64, dtype=F32)
    return Case([angles.cos(), angles.sin(), normal(count, 32, 128)], answer)


def reverse_rows(n):
    return Case([normal(4 * n, n)], lambda x: x.flip(1))


def heads_first(n):
    return Case([normal(4, n, n // 64, 64)], lambda x: x.permute(0, 2, 3, 1).contiguous())


def _small_products(n, size):
    inputs = [normal(2 * n * n // size**2, size, size) for _ in range(2)]
    return Case(inputs, torch.bmm, torch.bmm, kernel="small_products")


def products_of_32(n):
    return _small_products(n, 32)


def products_of_64(n):
    return _small_products(n, 64)


def paired_products(n):
    def answer(a, w):
        return a @ w.mT

    return Case([normal(n // 128, n // 4, n // 4) for _ in range(2)], answer, answer)


def fourier(n):
    def answer(x):
        return torch.view_as_real(torch.fft.fft(torch.view_as_complex(x)))

    return Case([normal((n // 128) ** 2 * n // 256, 1024, 2, dtype=F32)], answer, answer)


def unit_vectors(n):
    return Case([normal(n * n, 3)], lambda p: p * (p.square().sum(1, keepdim=True) + 1e-6).rsqrt())


CASES = [
    max_pool,
    max_pool_padded,
    rotate_pairs,
    reverse_rows,
    heads_first,
    products_of_32,
    products_of_64,
    paired_products,
    fourier,
    unit_vectors,
]

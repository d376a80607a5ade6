"""The cases of precision.ph. The peer is PyTorch, and so cuBLAS for a product, or else a copy of as many bytes."""

import torch
from case import Case, normal

F64, BF16 = torch.float64, torch.bfloat16
E2M1 = 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0


def double_product(n):
    return Case([normal(n, n, dtype=F64), normal(n, n, dtype=F64)], torch.mm, torch.mm)


def double_update(n):
    inputs = [normal(n, n, dtype=F64) for _ in range(3)]
    return Case(inputs, lambda a, b, c: c - a @ b.T, lambda a, b, c: a @ b.T)


def double_exp(n):
    return Case([normal(n * n, dtype=F64)], torch.exp, torch.exp)


def double_sine(n):
    return Case([normal(n * n, dtype=F64, scale=100.0)], torch.sin, torch.sin)


def _nibbles(words):
    return (words[..., None] >> 4 * torch.arange(2 * words.element_size()) & 15).flatten(-2)


def _e2m1(codes):
    return torch.tensor([*E2M1, *(-size for size in E2M1)])[codes]


def mx_weights(n):
    count = n * n // 512  # at full size, more than L2 holds
    w = torch.randint(256, (count, n // 2), dtype=torch.uint8)
    exponents = torch.randint(120, 128, (count, n // 32), dtype=torch.uint8)
    weights = _e2m1(_nibbles(w)) * (2.0 ** (exponents - 127.0)).repeat_interleave(32, 1)
    return Case([normal(16, n, dtype=BF16), w, exponents.view(torch.float8_e8m0fnu)], lambda x, *_: x @ weights.T)


def mx_quantize(n):
    """Each block starts with 4 and has nothing larger, so its scale is 1 and the input's own codes must come back."""
    codes = torch.randint(256, (n, n), dtype=torch.uint8) & 0xEE
    codes[:, ::16] = E2M1.index(4.0)
    x = _e2m1(_nibbles(codes)).to(BF16)
    scales = torch.empty((n, n // 16), dtype=torch.uint8)
    return Case([x, scales.view(torch.float8_e8m0fnu), torch.empty_like(codes)], lambda *_: codes.float())


def unpacked_rows(n):
    count = n * n // 512
    w, s = torch.randint(-(2**31), 2**31, (n // 8, count), dtype=torch.int32), normal(n // 128, count, scale=0.01)
    weights = ((_nibbles(w.T).T + 8) % 16 - 8) * s.float().repeat_interleave(128, 0)
    return Case([normal(16, n), w, s], lambda x, *_: x @ weights)


CASES = [double_product, double_update, double_exp, double_sine, mx_weights, mx_quantize, unpacked_rows]

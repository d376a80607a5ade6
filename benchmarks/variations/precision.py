"""The cases of precision.ph. The peer is PyTorch, and so cuBLAS for a product, or else a copy of as many bytes."""

import torch
from case import Case, normal

F64 = torch.float64


def double_product(n):
    return Case([normal(n, n, dtype=F64), normal(n, n, dtype=F64)], torch.mm, torch.mm)


def double_update(n):
    inputs = [normal(n, n, dtype=F64) for _ in range(3)]
    return Case(inputs, lambda a, b, c: c - a @ b.T, lambda a, b, c: a @ b.T)


def double_exp(n):
    return Case([normal(n * n, dtype=F64)], torch.exp, torch.exp)


def double_sine(n):
    return Case([normal(n * n, dtype=F64, scale=100.0)], torch.sin, torch.sin)


CASES = [double_product, double_update, double_exp, double_sine]

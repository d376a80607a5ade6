"""The cases of streams.ph. The peer is a copy."""

import torch
from case import Case, normal
from torch.nn import functional

from phobos import cdiv


def norm_in_passes(n):
    inputs = [normal(2 * n, 2 * n), normal(2 * n), normal(2 * n)]
    return Case(inputs, lambda x, w, b: functional.layer_norm(x, w.shape, w, b))


def _log_probabilities(rows, n):
    logits = normal(max(2, rows), n * 501 // 16, dtype=torch.bfloat16, scale=3)
    return Case([logits], lambda x: x.log_softmax(1), kernel="log_probabilities")


def many_distributions(n):
    return _log_probabilities(n**3 // 2**26, n)


def few_distributions(n):
    return _log_probabilities(n * n // 2**20, n)


def thread_scale(n):
    return Case([torch.randn(n**3 // 1024)], lambda x: 2 * x + 1, grid=lambda meta: (cdiv(meta["N"], meta["THREADS"]),))


def thread_stencil(n):
    def answer(u):
        framed = functional.pad(u[None], (1, 1, 1, 1), mode="replicate")[0]
        return (framed[:-2, 1:-1] + framed[2:, 1:-1] + framed[1:-1, :-2] + framed[1:-1, 2:]) / 4

    def grid(meta):
        return cdiv(meta["W"], 32), cdiv(meta["H"], meta["THREADS"] // 32)

    return Case([torch.randn(n * n // 2048, n * n // 2048)], answer, grid=grid)


CASES = [norm_in_passes, many_distributions, few_distributions, thread_scale, thread_stencil]

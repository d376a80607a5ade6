"""The cases of sorts.ph. The peers are `torch.sort` and `torch.topk`."""

import torch
from case import Case, normal

VOCABULARY = 128256  # at n = 4096


def _largest(k):
    """Unlike `torch.topk`, this gives ties in the order of their columns."""
    return lambda x: tuple(found[:, :k].float() for found in x.sort(stable=True, descending=True))


def sorted_rows(n):
    def answer(x):
        return tuple(found.float() for found in x.sort(stable=True))

    return Case([normal(n**3 // 2**22, 1024, dtype=torch.float32)], answer, lambda x: x.sort(stable=True))


def top_of_rows(n):
    return Case([normal(n**3 // 2**23, 4096, dtype=torch.float32)], _largest(64), lambda x: x.topk(64))


def top_by_merging(n):
    logits = normal(max(2, n * n // 2**18), VOCABULARY * n // 4096, dtype=torch.float32, scale=3)
    return Case([logits], _largest(50), lambda x: x.topk(50))


def top_of_long_rows(n):
    return top_by_merging(n)


def top_in_two_stages(n):
    return top_by_merging(n)


CASES = [sorted_rows, top_of_rows, top_by_merging, top_of_long_rows, top_in_two_stages]

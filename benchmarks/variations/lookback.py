"""The cases of lookback.ph. The peers are CUB's scan, through `torch.cumsum`, and `torch.compile`."""

import functools

import torch
from case import Case, normal


def _prefix_sum(n, **pins):
    count = 4 * n * n
    state = torch.zeros(count // (32 * pins["THREADS"]), 16, dtype=torch.int64)
    inputs = [torch.randint(-127, 128, (count,), dtype=torch.int32), state]
    return Case(
        inputs,
        lambda x, _: x.cumsum(0),
        lambda x, _: torch.cumsum(x, 0, dtype=torch.int32),
        lambda meta: meta["N"] // (32 * meta["THREADS"]),
        "prefix_sum",
        pins=pins,
    )


def prefix_sum(n):
    return _prefix_sum(n, THREADS=512, CTAS=2)


def prefix_sum_of_small_tiles(n):
    return _prefix_sum(n, THREADS=256, CTAS=4)


def prefix_sum_by_release(n):
    return _prefix_sum(n, THREADS=512, CTAS=2, ORDERED=1)


@functools.cache
def _compiled_scatter():
    return torch.compile(lambda ids, dy, table: table.index_add_(0, ids, dy))


def scatter_add(n):
    inputs = [torch.randint(12 * n, (16 * n,), dtype=torch.int32), normal(16 * n, n // 4, dtype=torch.float32)]
    return Case(
        [*inputs, torch.zeros(12 * n, n // 4)],
        lambda ids, dy, table: table.index_add(0, ids.long(), dy),
        lambda *args: _compiled_scatter()(*args),
    )


CASES = [prefix_sum, prefix_sum_of_small_tiles, prefix_sum_by_release, scatter_add]

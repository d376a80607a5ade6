"""The cases of folds.ph. The peer is a copy of as many bytes."""

import torch
from case import Case, normal


def _block(n):
    return [normal(n // 16, n // 16, n // 4, dtype=torch.float32)]


def sum_axis_0(n):
    return Case(_block(n), lambda x: x.sum(0, keepdim=True))


def max_axis_1(n):
    return Case(_block(n), lambda x: x.amax(1, keepdim=True))


def argmax_axis_2(n):
    return Case(_block(n), lambda x: x.argmax(2, keepdim=True).float())


def cumsum_axis_0(n):
    return Case(_block(n), lambda x: x.cumsum(0))


def cumsum_axis_1(n):
    return Case(_block(n), lambda x: x.cumsum(1))


def cumsum_axis_2(n):
    return Case(_block(n), lambda x: x.cumsum(2))


def recurrence(n):
    def answer(a, x):
        h = x.clone()
        for t in range(1, 2 * n):
            h[:, t].addcmul_(a[:, t], h[:, t - 1])
        return h

    return Case([torch.rand(4, 2 * n, n // 2), normal(4, 2 * n, n // 2, dtype=torch.float32)], answer)


CASES = [sum_axis_0, max_axis_1, argmax_axis_2, cumsum_axis_0, cumsum_axis_1, cumsum_axis_2, recurrence]

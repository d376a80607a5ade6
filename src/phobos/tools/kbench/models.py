"""The jobs of examples/models/: the kernels of a language model, at the sizes that models have."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from phobos.dtypes import BF16, F8E4M3, F16, F32, I32, I64, DType
from phobos.intmath import cdiv
from phobos.tools.kbench.data import Tensor, normal, spread, stale
from phobos.tools.kbench.jobs import Answer, Arguments, Job, Launch


def exactly(values: np.ndarray, dtype: DType) -> Tensor:
    return Tensor(values.shape, dtype, values.astype(dtype.numpy).ravel())


def _log_sum_exp(x: np.ndarray) -> np.ndarray:
    top = x.max(-1, keepdims=True)
    return top + np.log(np.exp(x - top).sum(-1, keepdims=True))


@dataclass(frozen=True)
class ModelJob(Job):
    """One with several results, or with a peer of its own."""

    peer = "compile"  # torch.compile

    @property
    @abstractmethod
    def answers(self) -> list[Answer]: ...

    def answer(self) -> Answer:
        return self.answers[0]

    def sized(self, names: str) -> tuple[int, ...]:
        return tuple(self.sizes[name] for name in names.split())

    def values(self, role: str) -> np.ndarray:
        """Of a tensor that `exactly` made."""
        return self.tensor(role).pool.reshape(self.tensor(role).shape)


@dataclass(frozen=True)
class GroupedAttention(ModelJob):
    peer = "cuDNN"
    results: ClassVar[tuple[str, ...]] = ("out", "lse")
    precision = "fp16tcf32acc"

    @property
    def scale(self) -> float:
        return float(self.sizes["D"] ** -0.5)

    @cached_property
    def arguments(self) -> Arguments:
        queries, keys = self.sized("B L HEADS D"), self.sized("B L G D")
        q, k, v = (normal(shape, self.dtype, seed) for seed, shape in enumerate((queries, keys, keys), 1))
        lse = stale(self.sized("B HEADS L"), F32)
        return {"q": q, "k": k, "v": v, "out": stale(queries, self.dtype), "lse": lse, "scale": self.scale}

    @property
    def launches(self) -> list[Launch]:
        return [Launch("attention", tuple(self.arguments), {"D": self.sizes["D"]})]

    @property
    def flops(self) -> float:
        return 2 * math.prod(self.sized("B HEADS L L D"))

    def head(self, role: str, head: int) -> np.ndarray:
        """Of the last sequence, as [L, D]."""
        return self.tensor(role).at(np.array([self.sizes["B"] - 1]), None, np.array([head]), None)[0, :, 0]

    def scores(self, head: int, rows: np.ndarray) -> np.ndarray:
        """In `f32`, which is far more exact than the results, and twice as fast."""
        q, k = self.head("q", head)[rows], self.head("k", head * self.sizes["G"] // self.sizes["HEADS"])
        scores = (q * self.scale).astype(np.float32) @ k.astype(np.float32).T
        return np.where(np.arange(len(k)) <= rows[:, None], scores, -np.inf)

    @cached_property
    def answers(self) -> list[Answer]:
        batch, length, count, groups, depth = self.sized("B L HEADS G D")
        last, rows, heads = np.array([batch - 1]), spread(length, 128), spread(count, 4)
        scores = np.array([self.scores(head, rows) for head in heads])
        lse = _log_sum_exp(scores)
        out = np.exp(scores - lse) @ np.array([self.head("v", head * groups // count) for head in heads])
        return [
            ((last, rows, heads, np.arange(depth)), out.swapaxes(0, 1)[None]),
            ((last, heads, rows), lse[None, ..., 0]),
        ]


@dataclass(frozen=True)
class AttentionBackward(GroupedAttention):
    results = ("out", "dk", "dv")

    @cached_property
    def arguments(self) -> Arguments:
        forward = GroupedAttention("attention", self.sizes, self.dtype).arguments
        queries, keys = self.sized("B L HEADS D"), self.sized("B L G D")
        gradients = {"do": normal(queries, self.dtype, 4), "dk": stale(keys, self.dtype), "dv": stale(keys, self.dtype)}
        return {**forward, **gradients, "o": forward["out"], "delta": forward["lse"]}

    @property
    def launches(self) -> list[Launch]:
        pins = {"D": self.sizes["D"]}
        return [
            Launch("attention", ("q", "k", "v", "o", "lse", "scale"), pins, setup_from="attention"),
            Launch("query_gradient", ("q", "k", "v", "o", "do", "lse", "delta", "out", "scale"), pins),
            Launch("key_value_gradients", ("q", "k", "v", "do", "lse", "delta", "dk", "dv", "scale"), pins),
        ]

    @property
    def flops(self) -> float:
        """Of the five products that the job needs, however many the kernels make."""
        return 2.5 * super().flops

    @property
    def tolerance(self) -> float:
        return 4 * super().tolerance  # a row's terms nearly cancel, and each is rounded first

    @cached_property
    def answers(self) -> list[Answer]:
        batch, length, count, groups, depth = self.sized("B L HEADS G D")
        k, v = (self.head(role, groups - 1).astype(np.float32) for role in "kv")
        heads, rows = np.arange(count - count // groups, count), spread(length, 128)
        dq, dk, dv = [], np.zeros((len(rows), depth)), np.zeros((len(rows), depth))
        for head in heads.tolist():
            scores, do = self.scores(head, np.arange(length)), self.head("do", head).astype(np.float32)
            p, dp = np.exp(scores - _log_sum_exp(scores)), do @ v.T
            ds = p * (dp - (p * dp).sum(1, keepdims=True)) * np.float32(self.scale)
            dq.append(ds[rows] @ k)
            dk += ds[:, rows].T @ self.head("q", head)
            dv += p[:, rows].T @ do
        last, columns = np.array([batch - 1]), np.arange(depth)
        of_keys = last, rows, np.array([groups - 1]), columns
        of_queries = last, rows, heads, columns
        return [(of_queries, np.stack(dq, 1)[None]), (of_keys, dk[None, :, None]), (of_keys, dv[None, :, None])]


@dataclass(frozen=True)
class PagedDecode(ModelJob):
    """Lengths are spread evenly up to L, and pages lie in random order."""

    peer = "copy"
    precision = "fp16tcf32acc"
    scale = 0.1

    @cached_property
    def arguments(self) -> Arguments:
        batch, longest, groups, group, depth, page, span = self.sized("B L G GROUP D PAGE SPAN")
        random = np.random.default_rng(0)
        lengths = random.integers(1, longest + 1, batch)
        is_used = np.arange(cdiv(longest, page)) * page < lengths[:, None]
        pages = np.full(is_used.shape, -1)
        pages[is_used] = random.permutation(is_used.sum())
        cache, parts = (int(is_used.sum()) * page, groups, depth), (batch, groups, cdiv(longest, span), group)
        return {
            "q": normal((batch, groups, group, depth), self.dtype, 1),
            **{"k": normal(cache, self.dtype, 2), "v": normal(cache, self.dtype, 3)},
            **{"pages": exactly(pages, I32), "lengths": exactly(lengths, I32)},
            **{"parts": stale((*parts, depth), F32), "lse": stale((*parts, 1), F32), "scale": self.scale},
            "out": stale((batch, groups, group, depth), self.dtype),
        }

    @property
    def launches(self) -> list[Launch]:
        pins = {name: self.sizes[name] for name in ("D", "GROUP", "SPAN")}
        return [
            Launch("decode_parts", tuple(self.arguments)[:-1], {**pins, "PAGE": self.sizes["PAGE"]}),
            Launch("merge_parts", ("parts", "lse", "lengths", "out"), pins),
        ]

    @property
    def flops(self) -> float:
        return self.traffic_bytes * self.sizes["GROUP"]

    @property
    def traffic_bytes(self) -> int:
        return 2 * int(self.values("lengths").sum()) * math.prod(self.sized("G D")) * self.dtype.bytes

    @cached_property
    def answers(self) -> list[Answer]:
        batch, groups, group, depth, page = self.sized("B G GROUP D PAGE")
        sequences, heads, wants = spread(batch, 8), spread(groups, 2), []
        for b in sequences:
            tokens = np.arange(self.values("lengths")[b])
            slots = self.values("pages")[b, tokens // page] * page + tokens % page
            k, v = (self.tensor(role).at(slots, heads, None).swapaxes(0, 1) for role in "kv")
            scores = self.tensor("q").at(b[None], heads, None, None)[0] @ k.swapaxes(1, 2) * self.scale
            wants.append(np.exp(scores - _log_sum_exp(scores)) @ v)
        return [((sequences, heads, np.arange(group), np.arange(depth)), np.array(wants))]


@dataclass(frozen=True)
class Experts(ModelJob):
    """Each of M tokens goes to TOP of the E experts, of which some are a few times as popular as others."""

    peer = "PyTorch"
    precision = "fp16tcf32acc"

    @cached_property
    def arguments(self) -> Arguments:
        tokens, n, k, experts, top = self.sized("M N K E TOP")
        random = np.random.default_rng(0)
        liking = random.gumbel(size=(tokens, experts)) + 0.5 * random.standard_normal(experts)
        chosen = np.argsort(-liking)[:, :top].ravel()
        starts = np.concatenate([[0], np.bincount(chosen, minlength=experts).cumsum()])
        return {
            "x": normal((tokens, k), self.dtype, 1),
            **{"tokens": exactly(np.argsort(chosen, kind="stable") // top, I32), "starts": exactly(starts, I32)},
            "w": normal((experts, n, k), self.dtype, 2, scale=k**-0.5),
            "out": stale((tokens * top, n), self.dtype),
        }

    @property
    def flops(self) -> float:
        return 2 * math.prod(self.sized("M TOP N K"))

    @cached_property
    def answers(self) -> list[Answer]:
        rows, columns = spread(len(self.values("tokens")), 64), spread(self.sizes["N"], 64)
        x = self.tensor("x").at(self.values("tokens")[rows], None)
        w = self.tensor("w").at(np.searchsorted(self.values("starts"), rows, "right") - 1, columns, None)
        return [((rows, columns), np.einsum("rk,rck->rc", x, w))]


@dataclass(frozen=True)
class NormForward(ModelJob):
    results = ("out", "scale")
    eps = 1e-5

    @cached_property
    def arguments(self) -> Arguments:
        m, n = self.sized("M N")
        inputs = {"x": normal((m, n), self.dtype, 1), "w": normal((1, n), self.dtype, 2, scale=0.5)}
        return {**inputs, "out": stale((m, n), self.dtype), "scale": stale((m, 1), F32), "eps": self.eps}

    @property
    def launches(self) -> list[Launch]:
        return [Launch("forward", tuple(self.arguments), {"N": self.sizes["N"]})]

    @property
    def flops(self) -> float:
        return self.traffic_bytes

    @property
    def traffic_bytes(self) -> int:
        return 2 * self.tensor("x").nbytes

    @cached_property
    def answers(self) -> list[Answer]:
        rows, columns = spread(self.sizes["M"], 128), np.arange(self.sizes["N"])
        x = self.tensor("x").at(rows, None)
        scale = ((x * x).mean(1, keepdims=True) + self.eps) ** -0.5
        return [((rows, columns), x * scale * self.tensor("w").at(None, None)), ((rows, columns[:1]), scale)]


@dataclass(frozen=True)
class NormBackward(NormForward):
    results = ("out", "dw")

    @cached_property
    def arguments(self) -> Arguments:
        m, n, parts = self.sized("M N PARTS")
        return {
            **{"x": normal((m, n), self.dtype, 1), "w": normal((1, n), self.dtype, 2, scale=0.5)},
            "scale": exactly(np.random.default_rng(0).uniform(0.9, 1.1, (m, 1)), F32),
            "dy": normal((m, n), self.dtype, 3, scale=m**-0.5),
            **{"out": stale((m, n), self.dtype), "parts": stale((parts, n), F32), "dw": stale((1, n), self.dtype)},
        }

    @property
    def launches(self) -> list[Launch]:
        first = Launch("backward", tuple(self.arguments)[:-1], {"N": self.sizes["N"]})
        return [first, Launch("weight_gradient", ("parts", "dw"))]

    @property
    def traffic_bytes(self) -> int:
        return 3 * self.tensor("x").nbytes

    @cached_property
    def answers(self) -> list[Answer]:
        rows, columns, scale = spread(self.sizes["M"], 128), spread(self.sizes["N"], 64), self.values("scale")
        normed = self.tensor("x").at(rows, None) * scale[rows]
        weighted = self.tensor("dy").at(rows, None) * self.tensor("w").at(None, None)
        dx = (weighted - normed * (weighted * normed).mean(1, keepdims=True)) * scale[rows]
        dw = (self.tensor("dy").at(None, columns) * self.tensor("x").at(None, columns) * scale).sum(0, keepdims=True)
        return [((rows, np.arange(self.sizes["N"])), dx), ((rows[:1], columns), dw)]


@dataclass(frozen=True)
class CrossEntropy(ModelJob):
    results = ("out", "loss")
    scale = 16.0  # as training in f16 scales its loss

    @cached_property
    def arguments(self) -> Arguments:
        m, classes = self.sized("M C")
        return {
            "logits": normal((m, classes), self.dtype, 1, scale=2.0),
            "labels": exactly(np.random.default_rng(0).integers(0, classes, m), I64),
            **{"loss": stale((m, 1), F32), "out": stale((m, classes), self.dtype), "scale": self.scale},
        }

    @property
    def flops(self) -> float:
        return 2 * self.traffic_bytes

    @property
    def traffic_bytes(self) -> int:
        return 2 * self.tensor("logits").nbytes

    @cached_property
    def answers(self) -> list[Answer]:
        rows, classes = spread(self.sizes["M"], 16), np.arange(self.sizes["C"])
        x, is_label = self.tensor("logits").at(rows, None), classes == self.values("labels")[rows, None]
        lse, columns = _log_sum_exp(x), spread(len(classes), 1024)
        gradient = (np.exp(x - lse) - is_label) * self.scale
        return [((rows, columns), gradient[:, columns]), ((rows, classes[:1]), lse - x[is_label][:, None])]


@dataclass(frozen=True)
class ScaledProduct(ModelJob):
    peer = "PyTorch"
    precision = "fp8tc"

    fast_sums: bool = False  # both sides leave the whole sum to the tensor cores

    @cached_property
    def arguments(self) -> Arguments:
        m, n, k = self.sized("M N K")
        random = np.random.default_rng(0)
        return {
            **{"a": normal((m, k), F8E4M3, 1, scale=64), "b": normal((n, k), F8E4M3, 2, scale=64)},
            "rows": exactly(random.uniform(0.5, 1, (m, 1)) / 64, F32),
            "columns": exactly(random.uniform(0.5, 1, (1, n)) / 64 / math.sqrt(k), F32),
            "out": stale((m, n), self.dtype),
        }

    @property
    def flops(self) -> float:
        return 2 * math.prod(self.sized("M N K"))

    @property
    def tolerance(self) -> float:
        return super().tolerance + self.fast_sums * 2e-2 * math.sqrt(self.sizes["K"] / 8192)

    @cached_property
    def answers(self) -> list[Answer]:
        rows, columns = spread(self.sizes["M"], 128), spread(self.sizes["N"], 128)
        product = self.tensor("a").at(rows, None) @ self.tensor("b").at(columns, None).T
        return [((rows, columns), product * self.values("rows")[rows] * self.values("columns")[:, columns])]


def model_jobs() -> Iterator[tuple[str, str, Job]]:
    """Each with its benchmark's name, and its file under examples/models/."""
    heads, rows = {"B": 4, "L": 4096, "HEADS": 32, "G": 8, "D": 128}, {"M": 16384, "N": 4096}
    cache = {"B": 64, "L": 8192, "G": 8, "GROUP": 4, "D": 128, "PAGE": 16, "SPAN": 512}
    many = {"M": 8192, "N": 2048, "K": 2048, "E": 64, "TOP": 8}
    few = {"M": 8192, "N": 4096, "K": 4096, "E": 8, "TOP": 2}
    cube = dict.fromkeys("MNK", 8192)
    for dtype, label in (F16, "fp16"), (BF16, "bf16"):
        jobs: list[tuple[str, str, Job]] = [
            ("attention_gqa", "attention", GroupedAttention("attention", heads, dtype)),
            ("attention_backward", "attention_backward", AttentionBackward("query_gradient", heads, dtype)),
            ("paged_decode", "paged_decode", PagedDecode("decode_parts", cache, dtype)),
            ("experts_64", "experts", Experts("experts", many, dtype)),
            ("experts_8", "experts", Experts("experts", few, dtype)),
            ("rms_norm_forward", "rms_norm", NormForward("forward", rows, dtype)),
            ("rms_norm_backward", "rms_norm", NormBackward("backward", {**rows, "PARTS": 264}, dtype)),
            ("cross_entropy", "cross_entropy", CrossEntropy("cross_entropy", {"M": 2048, "C": 128256}, dtype)),
            ("fp8_matmul", "scaled_matmul", ScaledProduct("scaled_matmul", cube, dtype)),
            ("fp8_matmul_fast", "scaled_matmul", ScaledProduct("scaled_matmul_fast", cube, dtype, fast_sums=True)),
        ]
        yield from ((f"{name}_{label}", file, job) for name, file, job in jobs)

"""The jobs of benchmarks/by_hand/: a derived backward pass, against the same one written out in Phobos."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from phobos.dtypes import BF16, F32, I32
from phobos.intmath import cdiv
from phobos.tools.kbench.data import Tensor, normal
from phobos.tools.kbench.jobs import Arguments, Precision
from phobos.tools.kbench.training import Training

CHUNK = 64  # of linear attention

Run = Callable[..., None]  # takes a kernel's name and all its arguments
Empty = Callable[..., Any]  # takes a shape, and gives an f32 array


@dataclass(frozen=True)
class ByHand(Training):
    peer: str = "by hand"
    stem: str = ""  # of its file

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        names = {
            "norm": {"X": "M N", "W": "1 N", "Bias": "1 N"},
            "linear": {"X": "M K", "W": "N K", "Bias": "1 N"},
            "linear_loss": {"X": "M K", "W": "N K"},
            "attention": {"Q": "B L HEADS 128", "K": "B L G 128", "V": "B L G 128"},
            "linear_attention": {"Q": "B L HEADS 128", "K": "B L HEADS 128", "V": "B L HEADS 128", "G": "B HEADS L"},
        }
        return {name: self.sized(axes) for name, axes in names[self.stem].items()}

    @cached_property
    def arguments(self) -> Arguments:
        sizes, shapes, rng = self.sizes, self.shapes, np.random.default_rng(0)
        scales = {"W": sizes.get("K", 1) ** -0.5}
        if self.stem == "linear_attention":
            scales |= dict.fromkeys("QK", 128**-0.25)
        found: Arguments = {}
        for seed, (name, shape) in enumerate(shapes.items(), 1):
            found[name] = normal(shape, self.dtype, seed, scales.get(name, 1.0))
        found["cotangent"] = normal(shapes.get("Q") or self.sized("M N"), self.dtype, 9)
        if self.stem == "norm":
            found["eps"] = 1e-5
        if self.stem == "attention":
            found |= {"scale": 128**-0.5, "cap": 30.0, "span": sizes["SPAN"]}
        if self.stem == "linear_attention":
            found["G"] = Tensor(shapes["G"], F32, rng.uniform(-0.1, 0, 4093).astype(np.float32))
        if self.stem == "linear_loss":
            found["Labels"] = Tensor(self.sized("M 1"), I32, rng.integers(sizes["N"], size=4093, dtype=np.int32))
            found["cotangent"] = normal(self.sized("M 1"), F32, 9)
        return found

    @property
    def flops(self) -> float:
        if "K" in self.sizes:
            return 6 * math.prod(self.sized("M N K"))
        elements = math.prod(self.tensor("cotangent").shape)
        if self.stem == "attention":
            span = min(self.sizes["SPAN"], self.sizes["L"])
            return 14 * elements * span * (1 - span / 2 / self.sizes["L"])
        return elements * (12 * (128 + CHUNK) if self.stem == "linear_attention" else 1)

    @property
    def precision(self) -> Precision:
        return "fp32" if self.stem == "norm" else "fp16tcf32acc"

    @property
    def traffic_bytes(self) -> int | None:
        return 5 * self.tensor("cotangent").nbytes if self.stem == "norm" else None

    def written_out(self, run: Run, args: Mapping[str, Any]) -> tuple[Any, ...]:
        """The output, and then the gradients."""
        cotangent = args["cotangent"]
        output = cotangent.new_empty(cotangent.shape)
        gradients = [args[name].new_empty(s) for name, s in self.shapes.items()]

        def empty(*shape: int) -> Any:
            import torch

            return cotangent.new_empty(shape, dtype=torch.float32)

        _PASSES[self.stem](run, empty, output, *gradients, **{name.lower(): value for name, value in args.items()})
        return output, *gradients


def _norm(run: Run, empty: Empty, y: Any, d_x: Any, d_w: Any, d_bias: Any, **args: Any) -> None:
    x, w = args["x"], args["w"]
    (mean, scale), parts = empty(2, len(x), 1), empty(2, min(len(x), 264), x.shape[1])
    run("forward", x, w, args["bias"], y, mean, scale, args["eps"])
    run("backward", x, w, mean, scale, args["cotangent"], d_x, *parts)
    run("add_parts", *parts, d_w, d_bias)


def _linear(run: Run, empty: Empty, y: Any, d_x: Any, d_w: Any, d_bias: Any, **args: Any) -> None:
    x, w = args["x"], args["w"]
    (z, d_z), parts = y.new_empty(2, *y.shape), empty(64, len(w))
    run("forward", x, w, args["bias"], y, z)
    run("epilogue_gradient", z, args["cotangent"], d_z, parts)
    run("add_parts", parts, d_bias)
    run("x_gradient", w, d_z, d_x)
    run("w_gradient", x, d_z, d_w)


def _linear_loss(run: Run, empty: Empty, loss: Any, d_x: Any, d_w: Any, **args: Any) -> None:
    x, w, labels = args["x"], args["w"], args["labels"]
    shift, d_z = empty(len(x), 1), x.new_empty(len(x), len(w))
    run("loss", x, w, labels, loss, shift)
    run("logit_gradient", x, w, labels, shift, args["cotangent"], d_z)
    run("x_gradient", w, d_z, d_x)
    run("w_gradient", x, d_z, d_w)


def _attention(run: Run, empty: Empty, o: Any, d_q: Any, d_k: Any, d_v: Any, **args: Any) -> None:
    qkv, d_o, scalars = [args[name] for name in "qkv"], args["cotangent"], (args["scale"], args["cap"], args["span"])
    batch, length, heads, _ = o.shape
    shift, d_total = empty(2, batch, heads, length)
    run("forward", *qkv, o, shift, *scalars)
    run("q_gradient", *qkv, o, shift, d_o, d_total, d_q, *scalars)
    run("kv_gradients", *qkv, shift, d_o, d_total, d_k, d_v, *scalars)


def _linear_attention(run: Run, empty: Empty, o: Any, *gradients: Any, **args: Any) -> None:
    inputs, d_o = [args[name] for name in "qkvg"], args["cotangent"]
    batch, length, heads, depth = o.shape
    states, d_states = o.new_empty(2, batch, heads, cdiv(length, CHUNK), depth, depth)
    run("forward", *inputs, o, states)
    run("state_gradients", args["q"], args["g"], d_o, d_states)
    run("input_gradients", *inputs, states, d_states, d_o, *gradients)


_PASSES: dict[str, Callable[..., None]] = {
    "norm": _norm,
    "linear": _linear,
    "attention": _attention,
    "linear_attention": _linear_attention,
    "linear_loss": _linear_loss,
}


def jobs_by_hand() -> Iterator[ByHand]:
    sizes = {
        "norm": {"M": 16384, "N": 4096},
        "linear": {"M": 8192, "N": 8192, "K": 4096},
        "attention": {"B": 2, "L": 8192, "HEADS": 32, "G": 8, "SPAN": 1024},
        "linear_attention": {"B": 8, "L": 4096, "HEADS": 16},
        "linear_loss": {"M": 16384, "N": 32000, "K": 2048},
    }
    return (ByHand("layer", own, BF16, stem=stem) for stem, own in sizes.items())

"""PyTorch's fastest ways to do the jobs of examples/models/. Each form gives the job's results, in their order."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from functools import partial
from itertools import pairwise
from typing import Any

from phobos.runtime.timer import Work
from phobos.tools.kbench import models

Tensors = Mapping[str, Any]
# A form's name, its work, and whether a CUDA graph can hold it. Those that cannot are long enough to need none.
Offer = tuple[str, Work, bool]


def offers(torch: Any, job: models.ModelJob, t: Tensors) -> list[Offer]:
    if isinstance(job, models.GroupedAttention):
        return _attention(torch, job, t)
    if isinstance(job, models.Experts):
        return _experts(torch, job, t)
    if isinstance(job, models.ScaledProduct):
        product = partial(torch._scaled_mm, t["a"], t["b"].T, t["rows"], t["columns"], out_dtype=t["out"].dtype)
        return [("_scaled_mm", partial(product, use_fast_accum=job.fast_sums), True)]
    function, roles = _FORMULAS[type(job)]
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # kbench's workers already fill the cores
    compiled = torch.compile(function, dynamic=False)
    return [("compiled", partial(compiled, *(t[role] for role in roles.split())), True)]


def _attention(torch: Any, job: models.GroupedAttention, t: Tensors) -> list[Offer]:
    from torch.nn.attention import SDPBackend, sdpa_kernel

    is_backward = isinstance(job, models.AttentionBackward)
    inputs = [t[role].requires_grad_(is_backward) for role in "qkv"]

    def forward() -> Any:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            by_head = (tensor.transpose(1, 2) for tensor in inputs)
            attend = torch.nn.functional.scaled_dot_product_attention
            return attend(*by_head, is_causal=True, scale=job.scale, enable_gqa=True).transpose(1, 2)

    if is_backward:
        return [("backward", partial(torch.autograd.grad, forward(), inputs, t["do"], retain_graph=True), False)]
    return [("forward", forward, True)]


def _experts(torch: Any, job: models.Experts, t: Tensors) -> list[Offer]:
    edges = job.values("starts").tolist()

    def grouped() -> Any:
        return torch._grouped_mm(t["x"].index_select(0, t["tokens"]), t["w"].transpose(1, 2), t["starts"][1:])

    def one_by_one() -> None:
        """The host has to know the groups' sizes for this, and gets them for nothing."""
        rows = t["x"].index_select(0, t["tokens"])
        for w, (start, end) in zip(t["w"], pairwise(edges), strict=True):
            torch.mm(rows[start:end], w.T, out=t["out"][start:end])

    return [("_grouped_mm", grouped, False), ("mm for each expert", one_by_one, True)]


def _norm_forward(x: Any, w: Any, eps: float) -> Any:
    scale = (x.float().square().mean(1, keepdim=True) + eps).rsqrt()
    return (x * scale * w).to(x.dtype), scale


def _norm_backward(x: Any, w: Any, scale: Any, dy: Any) -> Any:
    normed, weighted = x * scale, dy.float() * w
    dx = (weighted - normed * (weighted * normed).mean(1, keepdim=True)) * scale
    return dx.to(x.dtype), (dy * normed).sum(0, keepdim=True).to(x.dtype)


def _cross_entropy(logits: Any, labels: Any, scale: float) -> Any:
    import torch

    log_p = logits.float().log_softmax(1)
    is_label = torch.arange(logits.shape[1], device=logits.device) == labels[:, None]
    return ((log_p.exp() - is_label.float()) * scale).to(logits.dtype), -log_p.gather(1, labels[:, None])


_FORMULAS: dict[type[models.ModelJob], tuple[Callable[..., Any], str]] = {
    models.NormForward: (_norm_forward, "x w eps"),
    models.NormBackward: (_norm_backward, "x w scale dy"),
    models.CrossEntropy: (_cross_entropy, "logits labels scale"),
}

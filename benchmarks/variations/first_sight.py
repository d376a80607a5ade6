"""The cases of first_sight.ph. The peer is the same job's fastest form in PyTorch without compiling, or a copy."""

import functools
import math

import torch
from case import Case, normal, whole
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from phobos import cdiv

BF16 = torch.bfloat16


def channels_first(x):
    return x.permute(0, 3, 1, 2)


def tree_attention(n):
    def answer(q, k, v, _):
        return (q @ k.mT * 128**-0.5 + mask).softmax(-1) @ v

    def peer(backend, q, k, v, _):
        with sdpa_kernel(backend):
            return functional.scaled_dot_product_attention(q, k, v, mask)

    batch, heads, prefix = n // 256, n // 128, n // 2
    # Node i of a binary tree is numbered i + 1, so that a shift gives an ancestor.
    nodes = torch.arange(1, 65)
    tree = torch.stack([nodes[:, None] >> up == nodes for up in range(7)]).any(0)
    mask = functional.pad(torch.where(tree, 0.0, -math.inf), (prefix, 0)).to(BF16)[None, None]
    inputs = [normal(batch, heads, length, 128, dtype=BF16) for length in (64, prefix + 64, prefix + 64)]
    backends = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "PyTorch": SDPBackend.EFFICIENT_ATTENTION}
    peers = {name: functools.partial(peer, backend) for name, backend in backends.items()}
    return Case([*inputs, tree.to(torch.int8)], answer, peers)


def absorb_queries(n):
    def peer(q, w):
        return torch.bmm(q.transpose(0, 1), w, out=out.transpose(0, 1)).transpose(0, 1)

    tokens, heads = n // 4, max(2, n * n // 131072)
    out = torch.empty(tokens, heads, 512, dtype=BF16)
    inputs = [normal(tokens, heads, 128, dtype=BF16), normal(heads, 128, 512, dtype=BF16, scale=0.1)]
    return Case(inputs, lambda q, w: torch.einsum("thd,hdn->thn", q, w), peer)


def ternary_linear(n):
    """The peers have their weights decoded already, and the one in bf16 its activations too."""
    tokens, width, outputs = n // 2, n * 5 // 8, n * n * 27 // 32768
    codes = torch.randint(3, (outputs, width))
    packed = sum(codes[:, i::4] << 2 * i for i in range(4)).to(torch.uint8)
    x, scales, w = whole(tokens, width), (1 + torch.rand(tokens, 1)) / 4096, (codes - 1).to(torch.int8)
    wide_x, wide_w, out = (x * scales).to(BF16), w.to(BF16), torch.empty(tokens, outputs, dtype=BF16)
    peers = {
        "cuBLAS in i8": lambda *_: torch.mul(torch._int_mm(x, w.T), scales, out=out),
        "cuBLAS in bf16": lambda *_: functional.linear(wide_x, wide_w),
    }
    return Case([x, packed, scales], lambda x, _, scales: x @ w.float().T * scales, peers)


def page_bounds(n):
    def answer(q, least, greatest):
        return torch.maximum(q[:, :, None] * least, q[:, :, None] * greatest).sum(3)

    batch, heads, pages = max(1, n // 512), n // 128, n // 2
    least, greatest = (sign * normal(batch, heads, pages, 128).abs() for sign in (-1, 1))
    return Case([normal(batch, heads, 128), least, greatest], answer)


def mean_pool(n):
    def answer(hidden, mask):
        return functional.normalize((hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))

    texts, tokens = max(2, n * n // 65536), n // 8
    mask = torch.arange(tokens) < torch.randint(tokens // 2, tokens + 1, (texts, 1))
    return Case([normal(texts, tokens, n // 4, dtype=BF16), mask.int()], answer)


def filter_gradient(n):
    def peer(x, dy):
        operands = channels_first(dy), channels_first(x), channels_first(weights[x.dtype])
        options = None, (1, 1), (1, 1), (1, 1), False, (0, 0), 1, (False, True, False)
        return torch.ops.aten.convolution_backward(*operands, *options)[1].permute(0, 2, 3, 1)

    def grid(meta):
        return cdiv(channels, meta["BF"]), cdiv(channels, meta["BC"]), 9

    batch, side, channels = n // 128, max(12, n // 128), n // 8
    weights = {dtype: torch.zeros(channels, 3, 3, channels, dtype=dtype) for dtype in (BF16, torch.float32)}
    return Case([normal(batch, side, side, channels, dtype=BF16) for _ in range(2)], peer, peer, grid)


def pairwise_sigmoid_loss(n):
    """The peer takes several launches, and writes the logits."""

    def peer(images, texts, scale, bias, _):
        logits = torch.addmm(biases.to(images.dtype), images, texts.T, alpha=scale)
        logits.diagonal().neg_()
        return functional.softplus(logits).sum(1, keepdim=True, dtype=torch.float32)

    def grid(meta):
        return cdiv(pairs, meta["BM"]), cdiv(pairs, meta["BN"])

    pairs, width = n * 2 if n > 256 else 200, n * 9 // 32
    biases = torch.full((pairs,), -10.0, dtype=BF16)
    images = functional.normalize(torch.randn(pairs, width))
    texts = functional.normalize(images + 8 * functional.normalize(torch.randn(pairs, width)))
    return Case([images.to(BF16), texts.to(BF16), 64.0, -10.0, torch.zeros(pairs, 1)], peer, peer, grid)


def softmax_backward(n):
    def answer(p, dp, scale):
        return scale * p * (dp - (p * dp).sum(1, keepdim=True))

    rows, keys = n**3 // 2**21, n // 2
    return Case([(2 * torch.randn(rows, keys)).softmax(1).to(BF16), normal(rows, keys, dtype=BF16), 0.125], answer)


def factored_moments(n):
    def answer(g, weight, rows, columns):
        squares = weight * g * g
        return rows + squares.mean(1, keepdim=True), columns + squares.mean(0, keepdim=True)

    height, width = n, n * n * 7 // 8192
    return Case([torch.randn(height, width), 0.2, torch.rand(height, 1) / 10, torch.rand(1, width) / 10], answer)


def lion(n):
    """The answer is not rounded. The random rounding is well within the tolerance, and a step is far beyond it."""

    def answer(g, rate, decay, _, p, momentum):
        return p * (1 - rate * decay) - rate * (0.9 * momentum + 0.1 * g).sign(), 0.99 * momentum + 0.01 * g

    size = n**3 * 7 // 8192
    g, p = normal(size, dtype=BF16), normal(size, dtype=BF16, scale=0.02)
    return Case([g, 0.003, 0.1, 12345, p, torch.randn(size) / 10], answer)


def up_convolution(n):
    def peer(x, k, bias):
        return functional.conv_transpose2d(channels_first(x), channels_first(k), bias, stride=2).permute(0, 2, 3, 1)

    def grid(meta):
        return 4 * cdiv(filters, meta["BF"]), cdiv(side, meta["TH"]) * cdiv(side, 16), batch

    batch, side, channels, filters = n // 256, max(12, n // 64), n // 8, n // 16
    inputs = [normal(batch, side, side, channels), normal(channels, 2, 2, filters, scale=0.05), normal(filters)]
    return Case(inputs, peer, peer, grid)


def distances(n):
    """Both peers take several launches."""

    def by_product(x, y):
        squares = torch.addmm((y * y).sum(1), x, y.T, alpha=-2)
        return squares.add_((x * x).sum(1, keepdim=True)).clamp_(min=0).sqrt_()

    inputs = [torch.randn(rows, 128) for rows in (n * n // 2048, n)]
    return Case(inputs, torch.cdist, {"torch.cdist": torch.cdist, "torch.addmm": by_product})


def gaussian_blur(n):
    def answer(x, taps):
        x = functional.pad(x, (3, 3, 3, 3))
        across = sum(taps[i] * x[:, :, i : i + width] for i in range(7))
        return sum(taps[i] * across[:, i : i + height] for i in range(7))

    planes, height, width = max(1, n * 3 // 512), n * 1080 // 4096, n * 1920 // 4096
    return Case([torch.randn(planes, height, width), (-(torch.arange(-3, 4) ** 2) / 4.5).softmax(0)], answer)


def box_iou(n):
    def answer(a, b):
        sides = torch.minimum(a[:, None, 2:], b[:, 2:]) - torch.maximum(a[:, None, :2], b[:, :2])
        shared = sides.clamp(min=0).prod(2)
        return shared / ((a[:, 2:] - a[:, :2]).prod(1)[:, None] + (b[:, 2:] - b[:, :2]).prod(1) - shared)

    def boxes(count):
        corner = 800 * torch.rand(count, 2)
        return torch.cat([corner, corner + 16 + 300 * torch.rand(count, 2)], 1)

    return Case([boxes(n * n // 2048), boxes(n * 2)], answer)


def jpeg_blocks(n):
    """The image is the luma of some frames of 3840 x 2160, one below another."""

    def answer(pixels, basis, steps):
        blocks = (pixels - 128).view(height // 8, 8, width // 8, 8)
        return (torch.einsum("ui,ricj,vj->rcuv", basis, blocks, basis) / steps).round()

    height, width = max(16, n**3 * 8 * 2160 // 4096**3), n * 3840 // 4096
    i = torch.arange(8.0)
    basis = torch.cos((2 * i + 1) * i[:, None] * math.pi / 16) / 2
    basis[0] /= math.sqrt(2)
    return Case([torch.randint(256, (height, width), dtype=torch.uint8), basis, 4 + 3 * (i + i[:, None])], answer)


CASES = [
    *(tree_attention, absorb_queries, ternary_linear, page_bounds, mean_pool),
    *(filter_gradient, pairwise_sigmoid_loss, softmax_backward, factored_moments, lion),
    *(up_convolution, distances, gaussian_blur, box_iou, jpeg_blocks),
]

"""The cases of second_sight.ph. The peer is the fastest form in PyTorch without compiling, or else a copy."""

import torch
from case import Case, normal
from torch.nn import functional

from phobos import cdiv

BF16 = torch.bfloat16


def nf4_linear(n):
    """The peer is the bare product, on weights that are already decoded."""
    outputs = n * n * 7 // 8192
    table = torch.linspace(-1, 1, 16).tan() / 1.56  # like NF4's, it is densest near 0
    codes, scales = torch.randint(16, (outputs, n)), (1 + torch.rand(outputs, n // 64)) / 32
    w = (table[codes] * scales.repeat_interleave(64, 1)).to(BF16)
    packed = (codes[:, 0::2] + 16 * codes[:, 1::2]).to(torch.uint8)
    inputs = [normal(n // 8, n, dtype=BF16), packed, scales, table]
    return Case(inputs, lambda x, *_: x @ w.float().T, lambda x, *_: functional.linear(x, w))


def indexer(n):
    """The peer is a plain product of as many operations."""

    def answer(q, keys, weights):
        return sum((q[:, h] @ keys.T).relu() * weights[:, h, None] for h in range(heads))

    tokens, heads = n // 4, n // 64
    inputs = [normal(tokens, heads, 128, dtype=BF16), normal(n, 128, dtype=BF16), torch.randn(tokens, heads)]
    wide_keys = normal(n, heads * 128, dtype=BF16)
    return Case(inputs, answer, lambda q, *_: functional.linear(q.flatten(1), wide_keys))


def delta_step(n):
    def answer(q, k, v, gate, beta, state):
        state = state * gate.exp()[..., None, None]
        delta = (v - (state * k[..., None]).sum(2)) * beta[..., None]
        state = state + k[..., None] * delta[:, :, None]
        return state, (state * q[..., None]).sum(2)

    shape = (max(2, n * n // 131072), n // 128)
    vectors = [normal(*shape, 128, dtype=BF16, scale=scale) for scale in (0.09, 0.09, 1)]
    return Case([*vectors, -torch.rand(shape), torch.rand(shape), torch.randn(*shape, 128, 128)], answer)


def min_p(n):
    def answer(logits, counts, temperature, least):
        p = ((logits - 0.1 * counts - 0.5 * (counts > 0)) / temperature[:, None]).softmax(1)
        p = p * (p >= least[:, None] * p.amax(1, keepdim=True))
        return p / p.sum(1, keepdim=True)

    rows, words = max(2, n * n // 65536), n * 125 // 4
    counts = (torch.randint(200, (rows, words)) - 196).clamp(min=0).int()
    return Case([3 * torch.randn(rows, words), counts, 0.7 + torch.rand(rows), 0.02 + torch.rand(rows) / 10], answer)


def expert_combine(n):
    def answer(rows, slots, gates, shared):
        return shared + (rows[slots.long()] * gates[..., None]).sum(1)

    tokens, width = n * n // 4096, n * 7 // 4
    slots = torch.randperm(8 * tokens).view(tokens, 8).int()
    rows, shared = normal(8 * tokens, width, dtype=BF16), normal(tokens, width, dtype=BF16)
    return Case([rows, slots, torch.rand(tokens, 8), shared], answer)


def window_attention(n):
    def answer(qkv, bias):
        q, k, v = qkv.permute(2, 0, 3, 1, 4)
        return ((q @ k.mT * 32**-0.5 + bias).softmax(-1) @ v).transpose(1, 2)

    return Case([normal(n**3 // 2**23, 49, 3, 4, 32), normal(4, 49, 49)], answer)


def chunk_states(n):
    def answer(x, keys, dt, decay):
        dt, decay = dt.unflatten(2, (-1, 256)), decay.unflatten(2, (-1, 256))
        scale = ((decay[..., -1:] - decay).exp() * dt).permute(0, 2, 3, 1)
        x = x.unflatten(1, (-1, 256)) * scale[..., None]
        return torch.einsum("bclhp,bcln->bchpn", x, keys.unflatten(1, (-1, 256)))

    batch, heads = max(1, n // 512), n // 64
    dt = torch.rand(batch, heads, n) / 10
    decay = (-dt * torch.rand(heads, 1)).unflatten(2, (-1, 256)).cumsum(3).flatten(2)
    return Case([normal(batch, n, heads, 64, dtype=BF16), normal(batch, n, 128, dtype=BF16), dt, decay], answer)


def distillation(n):
    def answer(student, teacher):
        student, teacher = (student / 2).log_softmax(1), (teacher / 2).log_softmax(1)
        return (teacher.exp() * (teacher - student)).sum(1, keepdim=True)

    return Case([normal(max(2, n**3 // 2**24), n * 125 // 16, dtype=BF16, scale=3) for _ in range(2)], answer)


def flow_warp(n):
    def answer(frames, flow):
        x = (torch.arange(width) + flow[:, 0]) / (width - 1)
        y = (torch.arange(height)[:, None] + flow[:, 1]) / (height - 1)
        return functional.grid_sample(frames, torch.stack([x, y], 3) * 2 - 1, padding_mode="border", align_corners=True)

    def grid(meta):
        return cdiv(width, meta["THREADS"]), height, batch

    batch, height, width = max(1, n // 512), n * n * 1080 // 4096**2, n * 1920 // 4096
    flow = functional.interpolate(8 * torch.randn(batch, 2, 9, 16), (height, width), mode="bilinear")
    return Case([torch.randn(batch, 3, height, width), flow], answer, grid=grid)


def normalize_images(n):
    pixels = torch.randint(256, (max(2, n**3 // 2**26), min(224, n // 7) ** 2, 3), dtype=torch.uint8)
    inputs = [pixels, torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])]
    return Case(inputs, lambda pixels, mean, deviation: ((pixels / 255 - mean) / deviation).mT)


def black_scholes(n):
    def answer(spot, strike, years, sigma):
        spread, discounted = sigma * years.sqrt(), strike * (-0.02 * years).exp()
        d1 = (spot / discounted).log() / spread + spread / 2
        cdf = torch.special.ndtr
        return spot * cdf(d1) - discounted * cdf(d1 - spread), discounted * cdf(spread - d1) - spot * cdf(-d1)

    ranges = (5, 30), (1, 100), (0.25, 10), (0.1, 0.5)
    return Case([low + (high - low) * torch.rand(n**3 // 4096) for low, high in ranges], answer)


def cholesky(n):
    def peer(a):
        return torch.linalg.cholesky_ex(a).L

    root = torch.randn(n**3 // 2**22, 32, 32)
    return Case([root @ root.mT + 8 * torch.eye(32)], peer, peer)


def correlation(n):
    """The peer is the bare product, on columns that are not standardized."""

    def answer(x, mean, inverse_deviation):
        z = (x - mean) * inverse_deviation
        return z.T @ z / len(z)

    features = n * n // 4096
    x = (torch.randn(n, features) * (0.5 + torch.rand(features)) + torch.randn(features)).half()
    deviation, mean = torch.std_mean(x.float(), 0, correction=0, keepdim=True)
    return Case([x, mean, 1 / deviation], answer, lambda x, *_: x.T @ x)


def group_totals(n):
    def answer(day, flag, status, quantity, price, discount, tax, totals):
        net = price * (1 - discount)
        columns = torch.stack([quantity, price, net, net * (1 + tax), torch.ones_like(net)])
        groups = torch.where(day <= 2400, flag * 2 + status, -1)
        return totals + torch.stack([(columns * (groups == group)).sum(1) for group in range(6)])

    rows = n**3 // 2048
    keys = [torch.randint(2526, (rows,)).int(), *(torch.randint(count, (rows,), dtype=torch.int8) for count in (3, 2))]
    return Case([*keys, *(most * torch.rand(rows) for most in (5, 10, 0.1, 0.08)), torch.zeros(6, 5)], answer)


def binary_search(n):
    def peer(keys, values):
        return torch.searchsorted(keys, values, out_int32=True)

    def grid(meta):
        return (cdiv(meta["N"], meta["THREADS"]),)

    return Case([torch.randn(n * n // 16).sort().values, torch.randn(n**3 // 16384)], peer, peer, grid)


CASES = [
    *(nf4_linear, indexer, delta_step, min_p, expert_combine),
    *(window_attention, chunk_states, distillation, flow_warp, normalize_images),
    *(black_scholes, cholesky, correlation, group_totals, binary_search),
]

"""The cases of practice.ph. The peer is the fastest form in PyTorch without compiling, or else a copy."""

import itertools

import torch
from case import Case, normal, whole
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from phobos import cdiv

BF16, F32, F64 = torch.bfloat16, torch.float32, torch.float64


def ragged(count, length):
    """The starts of `count` segments, and the end of the last. They are `length` long on average."""
    return [0, *(i * length + (i * i * 37) % (length // 2) - length // 4 for i in range(1, count)), count * length]


def lora_expand(n):
    def answer(x, w, _, __, y):
        segments = enumerate(itertools.pairwise(starts))
        return y + 0.5 * torch.cat([x[lo:hi] @ w[request % 8].T for request, (lo, hi) in segments])

    def grid(meta):
        longest = max(hi - lo for lo, hi in itertools.pairwise(starts))
        return cdiv(longest, meta["BM"]), cdiv(n, meta["BN"]), requests

    requests = n // 128
    starts = ragged(requests, n // 8)
    x, w, y = normal(starts[-1], 16, dtype=BF16), normal(8, n, 16, dtype=BF16), normal(starts[-1], n, dtype=BF16)
    return Case([x, w, torch.tensor(starts).int(), torch.arange(requests).int() % 8, y], answer, grid=grid)


def delta_states(n):
    def answer(*inputs):
        state, states, values = torch.zeros(*g.shape[::2], 128, 128), [], []
        for k, w, u, gate in zip(*(x.transpose(1, 2).split(64, 2) for x in inputs), strict=True):
            states.append(state)
            values.append(u - w @ state)
            last = gate[..., -1, None, None]
            state = state * last.exp() + k.mT @ (values[-1] * (last - gate[..., None]).exp())
        return torch.stack(states, 1), torch.cat(values, 2).transpose(1, 2)

    batch, tokens, heads = max(1, n // 512), n // 2, n // 128
    g = (-torch.rand(batch, tokens // 64, 64, heads) / 32).cumsum(2).flatten(1, 2)
    return Case([*(normal(*g.shape, 128, dtype=BF16, scale=scale) for scale in (0.09, 0.04, 1)), g], answer)


def expert_gradient(n):
    """The peer is the batched product, with as many tokens for each expert."""

    def answer(dy, x, *_):
        return torch.stack([dy[lo:hi].T @ x[lo:hi] for lo, hi in itertools.pairwise(starts)])

    def peer(dy, x, *_):
        return dy.unflatten(0, (experts, -1)).mT @ x.unflatten(0, (experts, -1))

    experts = max(2, n // 512)
    starts = ragged(experts, n // 2)
    dy, x = normal(starts[-1], n // 2, dtype=BF16), normal(starts[-1], n // 2, dtype=BF16)
    return Case([dy, x, torch.tensor(starts).int()], answer, peer)


def max_sim(n):
    """The documents are nearly full, since the copy counts all of their bytes."""

    def answer(q, docs, lengths):
        scores = q[:, None] @ docs.mT
        return scores.masked_fill(torch.arange(180) >= lengths[..., None, None], -torch.inf).amax(3).sum(2)

    queries, candidates = max(2, n // 256), n * n // 32768
    lengths = torch.randint(170, 181, (queries, candidates)).int()
    return Case([normal(queries, 32, 128), normal(queries, candidates, 180, 128), lengths], answer)


def triangle_attention(n):
    """The peer has the bias, but neither the mask nor the gate."""

    def answer(q, k, v, bias, mask, gate):
        return functional.scaled_dot_product_attention(q, k, v, bias - 1e9 * (1 - mask[:, None, None])) * gate.sigmoid()

    def peer(q, k, v, bias, *_):
        return functional.scaled_dot_product_attention(q, k, v, bias[None])

    backends = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "xFormers": SDPBackend.EFFICIENT_ATTENTION}
    rows, length = max(1, n * n // 65536), max(128, n // 8)
    q, k, v, gate = (normal(rows, 4, length, 32, dtype=BF16) for _ in range(4))
    inputs = [q, k, v, normal(4, length, length, dtype=BF16), (torch.rand(rows, length) < 0.9).byte(), gate]
    return Case(inputs, answer, {name: sdpa_kernel(backend)(peer) for name, backend in backends.items()})


def speech_convolution(n):
    """The peer is the bare convolution."""

    def convolve(x, w):
        return functional.conv2d(x.mT[:, :, None], w, stride=(1, 2), padding=(0, 1))[:, :, 0].mT

    def answer(x, _, bias, position):
        return functional.gelu(convolve(x, taps.float()) + bias) + position

    batch, frames, width = max(1, n // 256), n * 375 // 1024, n * 5 // 16
    w = normal(3, width, width, scale=width**-0.5)
    taps = w.permute(2, 1, 0)[:, :, None].contiguous(memory_format=torch.channels_last)
    inputs = [normal(batch, 2 * frames, width), w, normal(width), normal(frames, width)]
    return Case(inputs, answer, {"cuDNN": lambda x, *_: convolve(x, taps)})


def spectral_laplacian(n):
    def answer(u, g, d):
        def along(axis, matrix, x):
            return (x.movedim(axis, -1) @ matrix.T).movedim(-1, axis)

        slopes = [along(axis, d, u) for axis in (3, 2, 1)]
        metric = (0, 1, 2), (1, 3, 4), (2, 4, 5)
        fluxes = [sum(g[:, i] * slope for i, slope in zip(row, slopes, strict=True)) for row in metric]
        return sum(along(axis, d.T, flux) for axis, flux in zip((3, 2, 1), fluxes, strict=True))

    elements = n**3 // 2**22
    return Case([normal(*shape, dtype=F64) for shape in [(elements, 8, 8, 8), (elements, 6, 8, 8, 8), (8, 8)]], answer)


def interaction(n):
    def answer(x):
        i, j = torch.tril_indices(27, 27, -1)
        return functional.pad(torch.cat([x[:, 0], (x @ x.mT)[:, i, j]], 1), (0, 1))

    return Case([normal(n**3 // 2**20, 27, 128, scale=0.3)], answer)


def modulate(n):
    def answer(x, branch, modulation):
        gate, scale, shift = modulation.split(1, 1)
        x = x + gate * branch
        return x, functional.layer_norm(x, [1152], eps=1e-6) * (1 + scale) + shift

    images, tokens = n // 128, n * n // 16384
    return Case([normal(images, rows, 1152, dtype=BF16) for rows in (tokens, tokens, 3)], answer)


def token_bitmask(n):
    def answer(logits, _):
        return logits.masked_fill((bits[..., None] >> torch.arange(32) & 1).flatten(1) == 0, -100)

    rows, words = n * n // 32768, n * 1187 // 1024
    bits = torch.randint(-(2**31), 2**31, (rows, words)).int()
    return Case([normal(rows, 32 * words, dtype=BF16), bits], answer)


def cast_transpose(n):
    def answer(x, scale, _):
        y = (x * scale).to(torch.float8_e4m3fn).float()
        return x.abs().max(), y, y.T

    return Case([normal(n * n // 1024, n, dtype=BF16), torch.full((1,), 50.0), torch.zeros(1, 1)], answer)


def adam_8bit(n):
    def answer(g, p, m, r, m_scale, r_scale):
        g, p, m, r = (x.view(-1, 256) for x in (g, p, m, r))
        m = 0.9 * m * m_scale[:, None] + 0.1 * g
        r = (0.99 * (r * r_scale[:, None]) ** 2 + 0.01 * g * g).sqrt()
        m_scale, r_scale = (x.abs().amax(1, keepdim=True) / 127 for x in (m, r))
        return p - 0.1 * m / (r + 1e-8), (m / m_scale).round(), (r / r_scale).round(), m_scale, r_scale

    size = n**3 // 1024
    scales = [(1 + torch.rand(size // 256)) / 127 for _ in range(2)]
    return Case([normal(size, dtype=BF16), normal(size, dtype=BF16), whole(size), whole(size).abs(), *scales], answer)


def causal_conv_backward(n):
    def answer(x, dy, w):
        later = [functional.pad(dy[:, 3 - tap :], (0, 0, 0, 3 - tap)) for tap in range(4)]
        parts = [(x * dy).unflatten(1, (-1, 128)).sum(2) for dy in later]
        return sum(dy * w[:, tap] for tap, dy in enumerate(later)), torch.stack(parts, 3)

    batch, width = max(1, n // 1024), n * 3 // 4
    return Case([*(normal(batch, n, width, dtype=BF16) for _ in range(2)), torch.randn(width, 4)], answer)


def project_splats(n):
    def answer(means, rotations, sizes, focal):
        w, x, y, z = functional.normalize(rotations).unbind(1)
        cross = torch.stack([0 * w, -z, y, z, 0 * w, -x, -y, x, 0 * w], 1).view(-1, 3, 3)
        rotation = torch.eye(3) + 2 * w[:, None, None] * cross + 2 * (cross[..., None] * cross[:, None]).sum(2)
        centres = means[:, :2] / means[:, 2:]
        axes = (rotation[:, :2] - centres[..., None] * rotation[:, 2:]) * (focal * sizes / means[:, 2:])[:, None]
        u, v = axes.unbind(1)
        a, b, c = (u * u).sum(1) + 0.3, (u * v).sum(1), (v * v).sum(1) + 0.3
        determinant, middle = a * c - b * b, (a + c) / 2
        radii = 3 * (middle + (middle**2 - determinant).clamp(min=0.1).sqrt()).sqrt()
        return focal * centres, torch.stack([c, -b, a], 1) / determinant[:, None], radii.ceil()

    count = n**3 // 12000
    inputs = [torch.rand(count, 3) + 2, torch.randn(count, 4), (1 + torch.rand(count, 3)) / 50, 800.0]
    return Case(inputs, answer, grid=lambda meta: cdiv(count, meta["THREADS"]))


def wave_step(n):
    def answer(u, before, speed):
        weights = [-205 / 72, 8 / 5, -1 / 5, 8 / 315, -1 / 560]
        framed = functional.pad(u, (4,) * 6)
        shifts = itertools.product(range(-4, 5), range(3))
        laplacian = sum(weights[abs(r)] * framed.roll(r, axis) for r, axis in shifts)
        return 2 * u - before + speed * laplacian[4:-4, 4:-4, 4:-4]

    shape = (n // 32, n // 8, n // 8)
    return Case([torch.randn(shape), torch.randn(shape), torch.rand(shape) / 10], answer)


CASES = [
    *(lora_expand, delta_states, expert_gradient, max_sim, triangle_attention, speech_convolution, spectral_laplacian),
    *(interaction, modulate, token_bitmask, cast_transpose, adam_8bit, causal_conv_backward, project_splats, wave_step),
]

"""The cases of assorted.ph. The peer is the fastest form in PyTorch without compiling, or else a copy."""

import torch
from case import Case, normal
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from phobos import cdiv

BF16, F32, F64 = torch.bfloat16, torch.float32, torch.float64


def cross_entropy(n):
    def answer(x, labels):
        labels = labels.long()[:, None]
        loss = x.logsumexp(1, keepdim=True) - x.gather(1, labels)
        return loss, x.softmax(1).scatter_add(1, labels, -torch.ones_like(loss))

    rows, words = n * n // 4096, n * 125 // 16
    return Case([normal(rows, words, dtype=BF16, scale=3), torch.randint(words, (rows,)).int()], answer)


def swiglu_backward(n):
    def answer(dy, g, u):
        return dy * u * g.sigmoid() * (1 + g * (1 - g.sigmoid())), dy * functional.silu(g)

    return Case([normal(n * n // 4096, n * 7 // 2, dtype=BF16) for _ in range(3)], answer)


def state_update(n):
    def answer(x, dt, a, b, c, state):
        dt = functional.softplus(dt)[..., None, None]
        state = state * (dt * a[:, None, None]).exp() + dt * x[..., None] * b[:, None, None]
        return state, (state * c[:, None, None]).sum(-1)

    batch, heads = n // 64, n // 32
    inputs = [normal(batch, heads, 64, dtype=BF16), normal(batch, heads, dtype=F32), -0.1 - torch.rand(heads)]
    inputs += [normal(batch, 128, dtype=BF16), normal(batch, 128, dtype=BF16), normal(batch, heads, 64, 128, dtype=F32)]
    return Case(inputs, answer)


def merge_states(n):
    def answer(first, first_lse, second, second_lse):
        return torch.lerp(second, first, (first_lse - second_lse).sigmoid().T[..., None])

    tokens = n * n // 1024
    return Case([x for _ in range(2) for x in (normal(tokens, 32, 128, dtype=BF16), torch.randn(32, tokens))], answer)


def silu_quantize(n):
    def answer(x):
        gate, up = x.chunk(2, 1)
        y = (functional.silu(gate) * up).unflatten(1, (-1, 128))
        scales = y.abs().amax(2) / 448
        return (y / scales[..., None]).flatten(1).to(torch.float8_e4m3fn).float(), scales

    return Case([normal(n * n // 1024, 2 * n, dtype=BF16)], answer)


def upsample(n):
    def answer(x):
        return functional.interpolate(x.permute(0, 3, 1, 2), scale_factor=2, mode="bilinear").permute(0, 2, 3, 1)

    return Case([normal(n // 256, n // 32, n // 32, 128)], answer)


def lattice_boltzmann(n):
    def answer(f):
        speeds = [(q % 3 - 1, q // 3 - 1) for q in range(9)]
        framed = functional.pad(f, (1, 1, 1, 1))
        f = torch.stack([framed[q, 1 - y : 1 - y + side, 1 - x : 1 - x + side] for q, (x, y) in enumerate(speeds)])
        cx, cy = torch.tensor(speeds).T[..., None, None]
        rho = f.sum(0)
        ux, uy = (f * cx).sum(0) / rho, (f * cy).sum(0) / rho
        cu = 3 * (cx * ux + cy * uy)
        weights = (4 - 3 * cx.abs()) * (4 - 3 * cy.abs()) / 36
        return f + 1.2 * (weights * rho * (1 + cu + cu * cu / 2 - 1.5 * (ux * ux + uy * uy)) - f)

    side = n // 2
    return Case([0.5 + torch.rand(9, side, side)], answer)


def ell_product(n):
    """The matrix is that of a 27-point stencil on a cube."""
    side = n // 32
    steps = torch.arange(-1, 2)
    offsets = (steps[:, None, None] * side**2 + steps[:, None] * side + steps).reshape(27, 1)
    columns = ((torch.arange(side**3) + offsets) % side**3).int()
    inputs = [normal(27, side**3, dtype=F64), columns, normal(1, side**3, dtype=F64)]
    return Case(inputs, lambda values, _, x: (values * x[0, columns.long()]).sum(0, keepdim=True))


def tridiagonal(n):
    """The copy counts eight passes over memory, the scratch included. The algorithm makes nine."""

    def answer(lower, diagonal, upper, right, _):
        x = torch.zeros_like(right)
        for _ in range(12):  # Jacobi's iteration, which at least halves the error
            framed = functional.pad(x, (0, 0, 1, 1))
            x = (right - lower * framed[:-2] - upper * framed[2:]) / diagonal
        return x

    shape = (n // 32, n * n // 64)
    bands = [-torch.rand(shape), 4 + torch.rand(shape), -torch.rand(shape)]
    return Case([*bands, torch.randn(shape), torch.zeros(shape)], answer)


def retention(n):
    def answer(q, k, v, decays):
        distance = torch.arange(n)[:, None] - torch.arange(n)
        heads = zip(q, k, v, decays, strict=True)
        return torch.stack([(q @ k.T * (-decay * distance.abs()).exp()).tril() @ v for q, k, v, decay in heads])

    heads = max(2, n * n // 131072)
    return Case([*(normal(heads, n, 128, dtype=BF16, scale=0.3) for _ in range(3)), torch.rand(heads) / 16], answer)


def embedding_bag(n):
    def peer(table, _, weights, __):
        return functional.embedding_bag(ids, table, offsets[:-1], mode="sum", per_sample_weights=weights)

    bags, rows = n * n // 1024, n * n // 16
    offsets = (torch.arange(bags + 1) * 40 + functional.pad(torch.randint(-19, 20, (bags - 1,)), (1, 1))).int()
    ids = torch.randint(rows, (bags * 40,)).int()
    return Case([torch.randn(rows, 128), ids, torch.rand(bags * 40), offsets], peer, peer)


def expert_rows(n):
    """The peer is the bare batched product, on rows that are already in order."""

    def answer(x, w, _, __, gates):
        products = (x[slots // 2].view(experts, -1, n) @ w.mT).flatten(0, 1)
        return products[slots.argsort()] * gates

    tokens, experts = n, max(2, n // 512)
    slots = torch.randperm(2 * tokens)
    owners = torch.arange(2 * tokens // 128) * 128 * experts // (2 * tokens)
    x, w = normal(tokens, n, dtype=BF16), normal(experts, n, n, dtype=BF16, scale=n**-0.5)
    in_order = x[slots // 2].view(experts, -1, n)
    inputs = [x, w, slots.int(), owners.int(), torch.rand(2 * tokens, 1)]
    return Case(inputs, answer, lambda _, w, *__: in_order @ w.mT)


def newton_schulz(n):
    def peer(a):
        return torch.baddbmm(a, a, a, beta=-4.775, alpha=2.0315)

    return Case([normal(max(2, n // 512), n // 2, n // 2, dtype=BF16, scale=n**-0.5)], peer, peer)


def patch_embedding(n):
    def convolution(x, w, bias):
        return functional.conv2d(x, w.view(-1, 3, 16, 16), bias, stride=16).flatten(2).mT

    def product(x, w, bias):
        patches = x.view(len(x), 3, -1, 16, 16, 16).permute(0, 2, 4, 1, 3, 5).reshape(len(x), -1, 768)
        return functional.linear(patches, w, bias)

    inputs = [normal(max(1, n * n // 131072), 3, 256, 256), normal(n // 4, 768, scale=0.03), normal(n // 4)]
    return Case(inputs, product, {"cuDNN": convolution, "cuBLAS": product})


def vision_attention(n):
    def answer(qkv):
        return functional.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4)).transpose(1, 2)

    backends = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "FA2": SDPBackend.FLASH_ATTENTION}
    qkv = normal(max(1, n * n // 524288), min(729, n - 60), 3, max(2, n // 256), 72, dtype=BF16)
    return Case([qkv], answer, {name: sdpa_kernel(backend)(answer) for name, backend in backends.items()})


def wrapped_offsets(n):
    inputs = [normal(n - 96, n * 45 // 64 // 8 * 8), normal(n * 45 // 64 // 8 * 8, n * 5 // 4)]
    return Case(inputs, torch.mm, torch.mm, lambda meta: (cdiv(meta["M"], meta["BM"]) * cdiv(meta["N"], meta["BN"]),))


def long_decode(n):
    def answer(q, k, v, *_):
        k, v = (x[table].transpose(1, 2).flatten(2, 3) for x in (k, v))
        return (q @ k.mT * 128**-0.5).softmax(-1) @ v

    batch, groups, pages = 2, max(1, n // 512), n * n // 32768
    table = torch.randperm(batch * pages).view(batch, pages)
    inputs = [normal(batch, groups, 8, 128, dtype=BF16)]
    inputs += [normal(batch * pages, groups, 64, 128, dtype=BF16) for _ in "kv"]
    return Case([*inputs, table.int(), torch.full((batch,), pages * 64).int()], answer)


def penalized_draw(n):
    def answer(x, counts, noise, knobs):
        a, b, c = knobs.T[..., None]
        x = torch.where(counts > 0, torch.where(x > 0, x / a, x * a), x) - b * counts
        return (x / c - noise.log()).argmax(1, keepdim=True)

    shape = (n // 128, 151936 * n // 4096)
    return Case(
        [torch.randn(shape), (torch.rand(shape) > 0.99).int(), torch.rand(shape) + 1e-6, 1 + torch.rand(shape[0], 3)],
        answer,
    )


def head_norm(n):
    inputs = [normal(n * n // 2048, 32, 128, dtype=BF16), normal(128, dtype=BF16)]
    return Case(inputs, lambda x, w: functional.rms_norm(x, w.shape, w, 1e-6))


def group_quantize(n):
    def answer(x):
        scale = x.view(-1, 128).abs().amax(1, keepdim=True) / 448
        return (x.view(-1, 128) / scale).flatten().to(torch.float8_e4m3fn).float(), scale.flatten()

    return Case([normal(n * n // 4096 * 7168, dtype=BF16)], answer)


def bucketize(n):
    return Case([normal(2 * n * n, dtype=F32), normal(32, dtype=F32).sort().values], torch.bucketize)


def assign_points(n):
    def answer(points, centres):
        return (points[:, None] - centres).square().sum(2).argmin(1, keepdim=True)

    return Case([normal(n * n // 2, 4, dtype=F32), normal(16, 4, dtype=F32)], answer)


def tiny_products(n):
    inputs = [normal(n * n // 8, 4, 4, dtype=F32) for _ in range(2)]
    return Case(inputs, lambda a, b: (a[..., None] * b[:, None]).sum(2))


def instance_norm(n):
    return Case([normal(n // 32, n // 8, 28, 28)], functional.instance_norm)


def transform_points(n):
    inputs = [normal(rows, 3, dtype=F32) for rows in (n * n, 3, 1)]
    return Case(inputs, lambda points, rotation, shift: points @ rotation.T + shift)


CASES = [
    *(cross_entropy, swiglu_backward, state_update, merge_states, silu_quantize, upsample, lattice_boltzmann),
    *(ell_product, tridiagonal, retention, embedding_bag, expert_rows, newton_schulz, patch_embedding),
    *(vision_attention, wrapped_offsets, long_decode, penalized_draw, head_norm, group_quantize),
    *(bucketize, assign_points, tiny_products, instance_norm, transform_points),
]

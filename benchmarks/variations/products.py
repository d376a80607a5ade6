"""The cases of products.ph, each with about the operations of n³.

Where PyTorch has no fused form, it is timed on the bare product, and is spared the rest of the work.
"""

import torch
from case import Case, normal, whole
from torch.nn.functional import conv1d, conv2d, gelu, layer_norm, silu

BF16, F32 = torch.bfloat16, torch.float32


def pair(n, dtype=torch.float16):
    return [normal(n, n, dtype=dtype), normal(n, n, dtype=dtype, scale=n**-0.5)]


def bare(a, b, *_):
    return a @ b


def bare_t(a, b, *_):
    return a @ b.mT


def tiles(n, meta):
    return -(-n // 128) * -(-n // meta["BN"])


def bias_gelu(n):
    return Case(
        [*pair(n, BF16), normal(n, dtype=BF16)],
        lambda x, w, bias: gelu(x @ w.T + bias, approximate="tanh"),
        lambda x, w, bias: torch._addmm_activation(bias, x, w.T, use_gelu=True),
    )


def residual_first(n):
    return Case([*pair(n), normal(n, n)], lambda a, b, r: a @ b + r, lambda a, b, r: r.addmm_(a, b, beta=0.5))


def gated(n):
    x, both = pair(n)
    return Case([x, *both.chunk(2)], lambda x, g, u: silu(x @ g.T) * (x @ u.T), lambda x, *_: x @ both.T)


def transposed_result(n):
    return Case(pair(n), lambda a, b: b.T @ a.T, lambda a, b: b.T @ a.T)


def rank_four(n):
    inputs = [normal(2, 4, n // 2, n // 2), normal(2, 4, n // 2, n // 2, scale=0.02)]
    return Case(inputs, bare_t, bare_t, lambda meta: (8, -(-n // 2 // meta["BN"]), -(-n // 256)))


def one_block_axis(n):
    return Case(pair(n), bare, bare, lambda meta: (tiles(n, meta),))


def own_tile_loop(n):
    count = torch.cuda.get_device_properties().multi_processor_count if torch.cuda.is_available() else 2
    return Case(pair(n), bare, bare, lambda _: (count,))


def scaled_input(n):
    x, w = pair(n)
    return Case([x, normal(1, n), w], lambda x, s, w: x * s @ w.T, lambda x, _, w: x @ w.T)


def low_rank(n):
    inputs = [*pair(n), normal(n, 32), normal(n, 32), normal(n, 1, dtype=F32)]
    return Case(inputs, lambda x, w, low, up, s: (x @ w.T + low @ up.T) * s, bare_t)


def library_loop(n):
    bias = normal(n)
    return Case(
        [*pair(n), bias.float()[None]],
        lambda a, b, bias: gelu(a @ b + bias),
        lambda a, b, _: torch._addmm_activation(bias, a, b, use_gelu=True),
    )


def own_bands(n):
    return one_block_axis(n)


def complex_parts(n):
    a, b = pair(n)
    parts = [
        part.contiguous() for part in (a[:, : n // 2], a[:, n // 2 :], b[: n // 2, : n // 2], b[n // 2 :, n // 2 :])
    ]
    return Case(parts, lambda ar, ai, br, bi: (ar @ br - ai @ bi, ar @ bi + ai @ br), lambda *_: a @ b)


def two_loops(n):
    x, w = pair(n)
    parts = [part.contiguous() for parts in zip(x.chunk(2, 1), w.chunk(2, 1), strict=True) for part in parts]
    return Case(parts, lambda x, w, h, u: torch.tanh(x @ w.T + h @ u.T), lambda *_: x @ w.T)


def scaled_turns(n):
    return Case(
        [*pair(n), 0.5, normal(n, n)],
        lambda a, b, alpha, c: c - alpha * a @ b,
        lambda a, b, alpha, c: c.addmm_(a, b, alpha=-alpha),
    )


def atomic_parts(n):
    side = n // 4
    inputs = [normal(side, 16 * n), normal(16 * n, side, scale=0.01), torch.zeros(side, side)]
    return Case(inputs, bare, bare, lambda meta: (-(-side // 128), -(-side // meta["BN"]), 4))


def weight_gradient(n):
    return Case(pair(n, BF16), lambda dy, x: (dy.T @ x, dy.sum(0, keepdim=True)), lambda dy, x: dy.T @ x)


def normed_input(n):
    return Case(pair(n), lambda x, w: x @ w.T * x.square().mean(1, keepdim=True).rsqrt(), bare_t)


def byte_products(n):
    inputs = [whole(n, n), whole(n, n), normal(n, 1, dtype=F32), normal(1, n, dtype=F32)]
    return Case(inputs, lambda a, b, sa, sb: a @ b.T * sa * sb, lambda a, b, *_: torch._int_mm(a, b.T))


def byte_weights(n):
    x, halves = pair(n)
    return Case(
        [x, whole(n, n), normal(1, n, dtype=F32, scale=0.01)], lambda x, w, s: x @ w.T * s, lambda *_: x @ halves.T
    )


def log_partition(n):
    inputs = [normal(4 * n, n // 4), normal(n, n // 4, scale=0.05)]
    return Case(inputs, lambda x, w: (x @ w.T).logsumexp(1, keepdim=True), bare_t)


def nearest_centre(n):
    (a, b), centres = pair(n), normal(2 * n, 128)
    inputs = [normal(n * n // 256, 128), centres, centres.float().square().sum(1)[None]]
    return Case(inputs, lambda x, c, norms: (norms - 2 * x @ c.T).amin(1, keepdim=True), lambda *_: a @ b)


def skipped_blocks(n):
    a, b = normal(n, 2 * n), normal(2 * n, n, scale=0.02)
    used = ((torch.arange(-(-n // 128))[:, None] // 2 + torch.arange(-(-n // 32))) % 2).int()
    mask = used.repeat_interleave(128, 0).repeat_interleave(64, 1)[:n, : 2 * n]
    return Case([a, b, used], lambda a, b, _: a * mask @ b, lambda a, b, _: a[:, :n] @ b[:n])


def early_exit(n):
    return Case(pair(n), bare, bare)


def convolution(n):
    (a, b), channels = pair(n), n // 4
    return Case(
        [normal(4, n, channels), normal(4, channels, channels, scale=0.02)],
        lambda x, w: conv1d(x.mT, w.permute(1, 2, 0), padding=2).mT[:, :n],
        lambda *_: a @ b.T,
    )


def two_results(n):
    return Case(
        [*pair(n, BF16), normal(1, n, dtype=BF16)],
        lambda x, w, bias: (x @ w.T + bias, silu(x @ w.T + bias)),
        lambda x, w, bias: torch.addmm(bias[0], x, w.T),
    )


def normed_result(n):
    inputs = [normal(n * n // 256, n), normal(256, n, scale=0.02), normal(1, 256, dtype=F32), normal(1, 256, dtype=F32)]
    return Case(inputs, lambda x, w, g, b: layer_norm(x @ w.T, [256], g[0], b[0]), bare_t)


def two_layers(n):
    a, b = pair(n)
    inputs = [normal(n * n // 256, 128), normal(n, 128, scale=0.1), normal(1, n, dtype=F32), normal(n, 128, scale=0.1)]
    return Case(inputs, lambda x, u, bias, v: (x @ u.T + bias).relu() @ v, lambda *_: a @ b)


def three_results(n):
    inputs = [normal(n, n), normal(3, n * 5 // 16, n, scale=0.02)]
    return Case(inputs, lambda x, w: tuple(x @ w.mT), lambda x, w: x @ w.flatten(0, 1).T)


def gated_halves(n):
    def answer(x, w):
        gate, up = (x @ w.T).unflatten(1, (-1, 2, 64)).unbind(2)
        return (silu(gate) * up).flatten(1)

    return Case(pair(n), answer, bare_t, lambda meta: (-(-n // 128), -(-n // meta["BN"])))


def rotated_result(n):
    def answer(x, w, cos, sin):
        low, high = (x @ w.T).unflatten(1, (-1, 2, 64)).unbind(2)
        cos, sin = cos[:, None], sin[:, None]
        return torch.stack([low * cos - high * sin, high * cos + low * sin], 2).flatten(1)

    return Case([*pair(n), normal(n, 64, dtype=F32), normal(n, 64, dtype=F32)], answer, bare_t)


def ten_bits(n):
    def peer(a, b):
        torch.backends.cuda.matmul.allow_tf32 = True
        product = a @ b.T
        torch.backends.cuda.matmul.allow_tf32 = False
        return product

    return Case(pair(n, F32), bare_t, peer)


def row_statistics(n):
    def answer(x, w, r, *_):
        y = x @ w.T + r
        return y, y.square().sum(1, keepdim=True)

    inputs = [*pair(n), normal(n, n), normal(n, n), torch.zeros(n, 1)]
    return Case(inputs, answer, lambda x, w, r, *_: r.addmm_(x, w.T, beta=0.5))


def through_activation(n):
    return Case(
        [*pair(n, BF16), normal(n, n, dtype=BF16)],
        lambda dy, w, z: dy @ w * z.sigmoid() * (1 + z * (1 - z.sigmoid())),
        lambda dy, w, z: z.addmm_(dy, w, beta=0.5),
    )


def summed_operand(n):
    return Case([*pair(n), normal(n, n, scale=0.02)], lambda a, b, d: a @ (b + d), lambda a, b, d: a @ (b + d))


def plain_tiles(n):
    return Case(pair(n), bare, bare)


def views_of_views(n):
    return Case([normal(8, n // 2, n // 2), normal(8, n // 2, n // 2, scale=0.02)], bare, bare)


def equal_parts(n):
    inputs = [normal(n // 2, 4 * n), normal(4 * n, n // 2, scale=0.02)]
    return Case(inputs, lambda a, b: a.unflatten(1, (2, -1)).transpose(0, 1) @ b.unflatten(0, (2, -1)), bare)


def given_offsets(n):
    inputs = [normal(n, n + 64), normal(n, n + 128, scale=0.02), 64, 128]

    def product(a, b, first_k, first_n):
        return a[:, first_k:] @ b[:, first_n:]

    return Case(inputs, product, product)


def backwards(n):
    def product(a, b, *_):
        return a.transpose(0, 1) @ b.transpose(0, 1)

    inputs = [normal(n // 2, 8, n // 2, dtype=BF16, scale=scale) for scale in (1, 0.02)] + [torch.randn(8, n // 2)]
    return Case(inputs, lambda a, b, bias: (product(a, b) + bias[..., None]).transpose(0, 1), product)


def stacked_sums(n):
    return Case(pair(n), bare, bare)


def half_steps(n):
    return Case(pair(n), bare, bare)


def own_prefetch(n):
    return Case(pair(n), bare, bare)


def last_step_apart(n):
    return Case(pair(n), bare, bare)


def chosen_epilogue(n):
    return Case(
        [*pair(n), normal(1, n), 2],
        lambda x, w, bias, _: (x @ w.T + bias).relu(),
        lambda x, w, bias, _: torch._addmm_activation(bias[0], x, w.T),
    )


def column_statistics(n):
    inputs = [*pair(n), normal(n, n), torch.zeros(1, n)]
    return Case(inputs, lambda x, w, *_: (x @ w.T, (x @ w.T).square().sum(0)[None]), bare_t)


def bytes_out(n):
    return Case(pair(n), lambda x, w: (x @ w.T * 40).clamp(-127, 127).round(), bare_t)


def group_scales(n):
    x, halves = pair(n)
    inputs = [x, whole(n, n), normal(n, -(-n // 128), scale=0.01)]
    return Case(inputs, lambda x, w, s: x @ (w * s.repeat_interleave(128, 1)[:, :n]).T, lambda *_: x @ halves.T)


def untransposed_bytes(n):
    return Case([whole(n, n), whole(n, n)], bare, lambda a, b: torch._int_mm(a, b.T))


def image_convolution(n):
    def convolve(x, filters):
        return conv2d(x.permute(0, 3, 1, 2), filters, padding=1).permute(0, 2, 3, 1)

    side, channels = max(16, n // 64), n // 16
    x, f = normal(n // 256, side, side, channels), normal(3, 3, 2 * channels, channels, scale=0.02)
    filters = f.permute(2, 3, 0, 1).contiguous(memory_format=torch.channels_last)
    return Case(
        [x, f],
        lambda x, f: convolve(x, f.permute(2, 3, 0, 1)),
        lambda x, _: convolve(x, filters),
        lambda meta: (side // 8 * side // 16, -(-2 * channels // meta["BN"]), len(x)),
    )


def many_threads(n):
    return Case(pair(n), bare, bare)


def few_threads(n):
    return Case(pair(n), bare, bare)


def own_masks(n):
    return Case(pair(n), bare, bare)


def single_linear(n):
    return Case(
        [*pair(n, F32), normal(n, dtype=F32)],
        lambda x, w, bias: (x @ w.T + bias).relu(),
        lambda x, w, bias: torch._addmm_activation(bias, x, w.T),
    )


def single_batched(n):
    return Case([normal(8, n // 2, n // 2, dtype=F32) for _ in "ab"], lambda a, b: a.mT @ b, lambda a, b: a.mT @ b)


def one_step(n):
    return Case([normal(2 * n, 128) for _ in "xw"], bare_t, bare_t)


def narrow_result(n):
    inputs = [normal(8 * n, n, dtype=BF16), normal(16, n, dtype=BF16, scale=0.02)]
    return Case(inputs, lambda x, w: (x @ w.T).softmax(1), bare_t)


def small_batches(n):
    return Case([normal(n * n // 1024, 64, 64) for _ in "ab"], bare, bare)


def lower_half(n):
    a, b = pair(n)
    return Case([a], lambda a: (a @ a.T).tril(), lambda a: a[: n * 17 // 32] @ b.T)


def triangular(n):
    a, b = pair(n)
    return Case([a.tril(), b], bare, lambda a, b: a[: n // 2] @ b)


def dropped_out(n):
    inputs = [*pair(n), normal(n, n), 1.0]
    return Case(inputs, lambda x, w, r, _: x @ w.T + r, lambda x, w, r, _: r.addmm_(x, w.T, beta=0.5))


def wide_addends(n):
    return Case(
        [*pair(n), normal(n, n), normal(n, n, dtype=F32)],
        lambda x, w, gate, y: y + x @ w.T * gate,
        lambda x, w, _, y: torch.addmm(y, x, w.T, out_dtype=F32, out=y),
    )


def split_heads(n):
    x, w = pair(n)
    return Case(
        [x.unflatten(0, (2, -1)), w],
        lambda x, w: (x @ w.T).unflatten(2, (-1, 64)).transpose(1, 2),
        bare_t,
        lambda meta: (-(-n // 256), -(-n // meta["BN"]), 2),
    )


def counted_tiles(n):
    return Case(pair(n), bare, bare)


def signalled_tiles(n):
    return Case([*pair(n), torch.zeros(2, dtype=torch.int32)], bare, bare)


CASES = [
    *(bias_gelu, residual_first, gated, transposed_result, rank_four, one_block_axis, own_tile_loop, scaled_input),
    *(low_rank, library_loop, own_bands, complex_parts, two_loops, scaled_turns, atomic_parts, weight_gradient),
    *(normed_input, byte_products, byte_weights, log_partition, nearest_centre, skipped_blocks, early_exit),
    *(convolution, two_results, normed_result, two_layers, three_results, gated_halves, rotated_result, ten_bits),
    *(row_statistics, through_activation, summed_operand, plain_tiles, views_of_views),
    *(equal_parts, given_offsets, backwards, stacked_sums, half_steps, own_prefetch, last_step_apart, chosen_epilogue),
    *(column_statistics, bytes_out, group_scales, untransposed_bytes, image_convolution, many_threads, few_threads),
    *(own_masks, single_linear, single_batched, one_step, narrow_result, small_batches, lower_half, triangular),
    *(dropped_out, wide_addends, split_heads, counted_tiles, signalled_tiles),
]

"""training/attention_bias_dropout.ph in Triton, with the same hash, as one of its peers."""

import triton
import triton.language as tl


@triton.jit
def attend(Q, K, V, Bias, Out, scale, seed, H: tl.constexpr, L: tl.constexpr, BR: tl.constexpr, BC: tl.constexpr):
    head = tl.program_id(0) * H + tl.program_id(2)
    rows, d = tl.program_id(1) * BR + tl.arange(0, BR)[:, None], tl.arange(0, 128)
    q = tl.load(Q + (head * L + rows) * 128 + d)
    top, total, acc = tl.full((BR,), -1e30, tl.float32), tl.zeros((BR,), tl.float32), tl.zeros((BR, 128), tl.float32)
    for col in range(0, L, BC):
        cols = col + tl.arange(0, BC)
        at = (head * L + cols[:, None]) * 128 + d
        s = tl.dot(q, tl.trans(tl.load(K + at))) * scale + tl.load(Bias + (tl.program_id(2) * L + rows) * L + cols)
        higher = tl.maximum(top, tl.max(s, 1))
        p, shrink = tl.exp(s - higher[:, None]), tl.exp(top - higher)
        total = total * shrink + tl.sum(p, 1)
        x = (((head * L + rows) * L + cols) ^ seed).to(tl.uint32)
        x = (x ^ x >> 16) * 0x7FEB352D
        x = (x ^ x >> 15) * 0x846CA68B
        kept = tl.where((x ^ x >> 16) & 0x7FFFFF >= 838861, p, 0.0)
        acc = tl.dot(kept.to(tl.bfloat16), tl.load(V + at), acc * shrink[:, None])
        top = higher
    tl.store(Out + (head * L + rows) * 128 + d, acc / (0.9 * total[:, None]))

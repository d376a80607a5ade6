"""Forward kernels of many kinds, each with arguments of ragged sizes. The tests widen their floats to `f64`."""

from typing import NamedTuple

import numpy as np


class Family(NamedTuple):
    source: str
    args: tuple  # as `random_arguments` takes them
    grid: tuple | None = None
    pins: dict | None = None
    adds: bool = False  # its gradients need atomics
    step: float = 1e-6  # of the differences. The library computes some things in `f32`.
    has: tuple = ()  # parts of the derived source that show a fast form


def ids(high, *shape, low=0):
    return lambda rng: rng.integers(low, high, shape).astype(np.int32)


def positive(*shape):
    return lambda rng: rng.uniform(0.5, 1.5, shape)


def attention(score, tensors="", before="", first="0", last="row + BR", start="-inf, 0.0", after=""):
    top, total = start.split(", ")
    return f"""
@autotune(BR in [8, 16], BC in [4, 8])
kernel attend(Q: tensor<bf16>[B, L, H, 16], K: tensor<bf16>[B, S, G, 16], V: tensor<bf16>[B, S, G, 16], {tensors}
              O: tensor<bf16>[B, L, H, 16], scale: f32) {{
  let h = ctx.block.x
  let b = ctx.block.y
  let row = (ctx.blocks.z - 1 - ctx.block.z) * BR
  let g = h / (H / G)
  {before}
  var top: tile<f32>[BR, 1] = {top}
  var total: tile<f32>[BR, 1] = {total}
  var acc: tile<f32>[BR, 16] = 0.0
  for col in range({first}, {last}, BC) {{
    let qk = dot_t(Q[b, row :+ BR, h, :], K[b, col :+ BC, g, :]) * scale
    let s = {score.replace("KEY", "col + iota(-1)").replace("QUERY", "row + iota(-2)")}
    let higher = max(top, rowmax(s))
    let p = exp(s - higher)
    total = total * exp(top - higher) + rowsum(p)
    acc = acc * exp(top - higher) + dot(bf16(p), V[b, col :+ BC, g, :])
    top = higher
  }}
  O[b, row :+ BR, h, :] = acc / total {after}
}}"""


CAUSAL = "col + iota(-1) <= row + iota(-2)"
QKV = (1, 11, 2, 16), (1, 11, 1, 16), (1, 11, 1, 16)
CROSS = (2, 9, 1, 16), (2, 6, 1, 16), (2, 6, 1, 16)

FAMILIES = {
    "gating, with both halves in one tensor": Family(
        """@autotune(BM in [4, 8], BN in [8, 16])
        kernel k(X: tensor<bf16>[M, 2 * N], Gain: tensor<f32>[N], Y: tensor<bf16>[M, N]) {
          let m = ctx.block.x * BM
          let n = ctx.block.y * BN
          Y[m :+ BM, n :+ BN] = swiglu(f32(X[m :+ BM, n :+ BN]), X[m :+ BM, N + n :+ BN]) * Gain[n :+ BN]
        }""",
        ((5, 22), (11,)),
    ),
    "rows of run-time length": Family(
        """kernel k(X: tensor<f32>[M, N], S: tensor<f32>[], Y: tensor<f32>[M, N]) {
          Y[ctx.block.x, :] = tanh(X[ctx.block.x, :] * S[])
        }""",
        ((3, 7), ()),
    ),
    "layer norm of several rows, whose filler has no variance": Family(
        """kernel k(X: tensor<bf16>[M, N], W: tensor<bf16>[N], Bias: tensor<bf16>[N], Y: tensor<bf16>[M, N]) {
          var x = f32(X[ctx.block.x * 4 :+ 4, :])
          layer_norm(x, W[:], Bias[:], 0.0)
          Y[ctx.block.x * 4 :+ 4, :] = x
        }""",
        ((6, 520), (520,), (520,)),
    ),
    "a softmax of long rows, which saves their sums": Family(
        """kernel k(X: tensor<f32>[M, N], Y: tensor<f32>[M, N], temperature: f32) {
          var x = X[ctx.block.x, :] / temperature
          softmax(x)
          Y[ctx.block.x, :] = x
        }""",
        ((2, 600), 0.7),
    ),
    "a batch of dots": Family(
        """kernel k(A: tensor<f32>[B, 3, 4, 5], W: tensor<f32>[5, 6], C: tensor<f32>[3, 2, 6],
                    Y: tensor<f32>[B, 3, 4, 2]) {
          Y[ctx.block.x, :, :, :] = dot_t(tanh(dot(A[ctx.block.x, :, :, :], W[:, :])), C[:, :, :])
        }""",
        ((2, 3, 4, 5), (5, 6), (3, 2, 6)),
    ),
    "a grid of four axes": Family(
        """kernel k(X: tensor<f32>[A, B, C, D], W: tensor<f32>[B, D], Y: tensor<f32>[A, B, C, D]) {
          let (a, b, c, d) = (ctx.block[0], ctx.block[1], ctx.block[2], ctx.block[3] * 4)
          Y[a, b, c, d :+ 4] = sin(X[a, b, c, d :+ 4] * W[b, d :+ 4])
        }""",
        ((2, 2, 3, 5), (2, 5)),
    ),
    "a norm in two passes": Family(
        """@autotune(STEP in [8, 16])
        kernel k(X: tensor<bf16>[M, N], W: tensor<bf16>[1, N], Y: tensor<bf16>[M, N]) {
          let row = ctx.block.x
          var squares: tile<f32>[1, 1] = 0.0
          for n in range(0, N, STEP) { squares += rowsum(square(f32(X[row, n :+ STEP]))) }
          let scale = rsqrt(squares / N + 1e-5)
          for n in range(0, N, STEP) { Y[row, n :+ STEP] = X[row, n :+ STEP] * scale * W[:, n :+ STEP] }
        }""",
        ((3, 19), (1, 19)),
    ),
    "a group norm that sums whole tiles": Family(
        """kernel k(X: tensor<f32>[B, L, C], W: tensor<f32>[C], Y: tensor<f32>[B, L, C]) {
          let b = ctx.block.x
          let c = ctx.block.y * 4
          var sums: tile<f32>[8, 4] = 0.0
          for l in range(0, L, 8) { sums += X[b, l :+ 8, c :+ 4] }
          let mean = colsum(rowsum(sums)) / (4 * L)
          for l in range(0, L, 8) { Y[b, l :+ 8, c :+ 4] = silu(X[b, l :+ 8, c :+ 4] - mean) * W[c :+ 4] }
        }""",
        ((2, 11, 8), (8,)),
    ),
    "a softmax in two passes": Family(
        """kernel k(X: tensor<f32>[M, N], Y: tensor<f32>[M, N]) {
          let row = window(X[ctx.block.x, :], -inf)
          var top: tile<f32>[1, 1] = -inf
          var total: tile<f32>[1, 1] = 0.0
          for n in range(0, N, 8) {
            let higher = max(top, rowmax(row[0, n :+ 8]))
            total = total * exp2(top - higher) + rowsum(exp2(row[0, n :+ 8] - higher))
            top = higher
          }
          for n in range(0, N, 8) { Y[ctx.block.x, n :+ 8] = exp2(row[0, n :+ 8] - top) / total }
        }""",
        ((2, 19),),
    ),
    "a shift that does not cancel": Family(
        """kernel k(X: tensor<f32>[M, N], Top: tensor<f32>[M, 1], Total: tensor<f32>[M, 1]) {
          var top: tile<f32>[1, 1] = -inf
          var total: tile<f32>[1, 1] = 0.0
          for n in range(0, N, 8) {
            let higher = max(top, rowmax(X[ctx.block.x, n :+ 8]))
            total = total * exp(top - higher) + rowsum(exp(X[ctx.block.x, n :+ 8] - higher))
            top = higher
          }
          Top[ctx.block.x, :] = top
          Total[ctx.block.x, :] = total
        }""",
        ((2, 19),),
    ),
    "a positive sum that is not the total, and is 0 in some rows": Family(
        """kernel k(X: tensor<f32>[4, N], Sink: tensor<f32>[4, 1], Y: tensor<f32>[4, 1]) {
          var (some, total, top) = (zeros(f32, 4, 1), full(f32(1.0), 4, 1), Sink[:, :])
          for n in range(0, N, 4) {
            let s = where(n + iota(-1) < iota(-2), X[:, n :+ 4], -inf)
            let higher = max(top, rowmax(s))
            some = some * exp(top - higher) + rowsum(exp(s - higher))
            total = total * exp(top - higher) + rowsum(exp(s - higher))
            top = higher
          }
          Y[:, :] = cos(some / total + Sink[:, :])
        }""",
        ((4, 5), (4, 1)),
    ),
    "a later sum under the same shift": Family(
        """kernel k(X: tensor<f32>[M, N], Y: tensor<f32>[M, 1]) {
          let row = window(X[ctx.block.x, :], -inf)
          var top: tile<f32>[1, 1] = -inf
          var total: tile<f32>[1, 1] = 0.0
          for n in range(0, N, 8) {
            let higher = max(top, rowmax(row[0, n :+ 8]))
            total = total * exp(top - higher) + rowsum(exp(row[0, n :+ 8] - higher))
            top = higher
          }
          var mean: tile<f32>[1, 1] = 0.0
          for n in range(0, N, 8) { mean += rowsum(exp(row[0, n :+ 8] - top) * X[ctx.block.x, n :+ 8]) }
          Y[ctx.block.x, :] = mean / total
        }""",
        ((2, 19),),
    ),
    "a projection fused with cross-entropy": Family(
        """kernel k(X: tensor<bf16>[M, K], W: tensor<bf16>[N, K], Labels: tensor<i32>[M, 1], Loss: tensor<f32>[M, 1]) {
          let m = ctx.block.x * 4
          var label = Labels[m :+ 4, :]
          var top: tile<f32>[4, 1] = -inf
          var total: tile<f32>[4, 1] = 0.0
          var chosen: tile<f32>[4, 1] = 0.0
          for n in range(0, N, 8) {
            var z: tile<f32>[4, 8] = 0.0
            matmul_t(z, X, W, m, n, 4)
            mask_cols(z, N - n, -inf)
            chosen += rowsum(where(iota(-1) == label - n, z, 0.0))
            let higher = max(top, rowmax(z))
            total = total * exp(top - higher) + rowsum(exp(z - higher))
            top = higher
          }
          Loss[m :+ 4, :] = top + log(total) - chosen
        }""",
        ((6, 7), (11, 7), ids(11, 6, 1)),
    ),
    "a loss that all CTAs add to": Family(
        """kernel k(X: tensor<f32>[M, N], T: tensor<f32>[M, N], Loss: tensor<f32>[1, 1]) {
          let m = ctx.block.x * 4
          atomic_add(Loss[:, :], colsum(binary_cross_entropy_with_logits(X[m :+ 4, :], T[m :+ 4, :])))
        }""",
        ((6, 5), (6, 5)),
    ),
    "a gated pair of dots": Family(
        """@autotune(BM in [4, 8], BN in [8, 4], BK in [4])
        kernel k(X: tensor<bf16>[M, K], Gate: tensor<bf16>[N, K], Up: tensor<bf16>[K, N], Y: tensor<bf16>[M, N]) {
          let m = ctx.block.x * BM
          let n = ctx.block.y * BN
          var (gate, up) = (zeros(f32, BM, BN), zeros(f32, BM, BN))
          for k in range(0, K, BK) {
            gate += dot_t(X[m :+ BM, k :+ BK], Gate[n :+ BN, k :+ BK])
            up += dot(X[m :+ BM, k :+ BK], Up[k :+ BK, n :+ BN])
          }
          Y[m :+ BM, n :+ BN] = geglu_tanh(gate, up)
        }""",
        ((5, 6), (9, 6), (6, 9)),
    ),
    "a batched matmul with a shared operand": Family(
        """kernel k(A: tensor<bf16>[B, M, K], W: tensor<bf16>[K, N], C: tensor<bf16>[B, M, N], alpha: f32) {
          var acc: tile<f32>[4, 8] = 0.0
          matmul(acc, A[ctx.block.z, :, :], W, ctx.block.x * 4, ctx.block.y * 8, 4)
          C[ctx.block.z, ctx.block.x * 4 :+ 4, ctx.block.y * 8 :+ 8] = relu(acc * alpha)
        }""",
        ((2, 5, 6), (6, 9), 0.5),
    ),
    "small weights that every CTA holds": Family(
        """kernel k(X: tensor<bf16>[M, 8], A: tensor<bf16>[8, 40], B: tensor<bf16>[40, 8], Y: tensor<bf16>[M, 8]) {
          let x = X[ctx.block.x * 4 :+ 4, :]
          Y[ctx.block.x * 4 :+ 4, :] = dot(bf16(softplus(dot(x, A[:, :]))), B[:, :]) + x
        }""",
        ((9, 8), (8, 40), (40, 8)),
    ),
    "a convolution by dots": Family(
        """kernel k(X: tensor<bf16>[B, L, C], W: tensor<bf16>[T, C, N], Y: tensor<bf16>[B, L, N]) {
          let l = ctx.block.x * 4
          let n = ctx.block.y * 8
          var acc: tile<f32>[4, 8] = 0.0
          for tap in range(T) {
            for c in range(0, C, 4) {
              acc += dot(X[ctx.block.z, l + tap - T / 2 :+ 4, c :+ 4], W[tap, c :+ 4, n :+ 8])
            }
          }
          Y[ctx.block.z, l :+ 4, n :+ 8] = gelu(acc)
        }""",
        ((2, 7, 5), (3, 5, 3)),
    ),
    "a convolution by dots on two axes, whose weights' long sums can be split": Family(
        """kernel k(X: tensor<bf16>[H, L, C], W: tensor<bf16>[2, S, C, N], Y: tensor<bf16>[H, L, N]) {
          let (l, n, h) = (ctx.block.x * 4, ctx.block.y * 4, ctx.block.z)
          var acc: tile<f32>[4, 4] = 0.0
          for r in range(2) {
            for s in range(S) {
              for c in range(0, C, 4) { acc += dot(X[h + r, l + s :+ 4, c :+ 4], W[r, s, c :+ 4, n :+ 4]) }
            }
          }
          Y[h, l :+ 4, n :+ 4] = acc
        }""",
        ((2, 5, 3), (2, 3, 3, 2)),
        has=("ctx.block.z % 2",),
    ),
    "a depthwise convolution with a stride": Family(
        """kernel k(X: tensor<bf16>[L, D], Taps: tensor<f32>[3, D], Y: tensor<bf16>[cdiv(L, 2), D]) {
          let l = ctx.block.x * 4
          let d = ctx.block.y * 4
          var acc: tile<f32>[4, 4] = 0.0
          for tap in range(3) { acc += X[2 * l + tap - 1 :+ 4 : 2, d :+ 4] * Taps[tap, d :+ 4] }
          Y[l :+ 4, d :+ 4] = silu(acc)
        }""",
        ((11, 5), (3, 5)),
        has=("dTapsParts3",),
    ),
    "max pooling over windows that overlap": Family(
        """kernel k(X: tensor<f32>[H, W, C], Y: tensor<f32>[H / 2, W / 2, C]) {
          let c = ctx.block.z * 4
          var best: tile<f32>[1, 4] = -inf
          for i in range(3) {
            for j in range(3) { best = max(best, X[2 * ctx.block.x + i, 2 * ctx.block.y + j, c :+ 4]) }
          }
          Y[ctx.block.x, ctx.block.y, c :+ 4] = best
        }""",
        ((5, 4, 3),),
    ),
    "a mean and a maximum up to a length": Family(
        """kernel k(X: tensor<f32>[B, L, D], W: tensor<f32>[D], Lengths: tensor<i32>[B], Mean: tensor<f32>[B, D],
                    Most: tensor<f32>[B, D]) {
          let b = ctx.block.x
          let d = ctx.block.y * 4
          var total: tile<f32>[1, 4] = 0.0
          var most: tile<f32>[1, 4] = -1e30
          for l in range(0, min(Lengths[b], L), 4) {
            let x = X[b, l :+ 4, d :+ 4] * W[d :+ 4] + 1.0
            total += colsum(where(l + iota(-2) < Lengths[b], x, 0.0))
            most = max(most, colmax(where(l + iota(-2) < Lengths[b], x, -inf)))
          }
          Mean[b, d :+ 4] = total / Lengths[b]
          Most[b, d :+ 4] = most
        }""",
        ((2, 10, 5), (5,), np.array([10, 3], np.int32)),
    ),
    "embedding bags": Family(
        """kernel k(Table: tensor<bf16>[V, D], Ids: tensor<i32>[N], Weights: tensor<f32>[N], Ends: tensor<i32>[B + 1],
                    Y: tensor<bf16>[B, D]) {
          let d = ctx.block.y * 4
          var total: tile<f32>[1, 4] = 0.0
          for at in range(Ends[ctx.block.x], Ends[ctx.block.x + 1]) { total += Table[Ids[at], d :+ 4] * Weights[at] }
          Y[ctx.block.x, d :+ 4] = total
        }""",
        ((4, 6), ids(4, 7), (7,), np.array([0, 3, 3, 7], np.int32)),
        pins={"B": 3},
        adds=True,
    ),
    "picked rows, and a table": Family(
        """kernel k(Table: tensor<bf16>[V, D], Ids: tensor<i32>[B, N], Gains: tensor<f32>[4], Y: tensor<bf16>[B, D]) {
          var total: tile<f32>[1, 8] = 0.0
          for n in range(0, N, 4) {
            let own = where(n + iota(-1) < N, Ids[ctx.block.x, n :+ 4], -1)
            total += colsum(Table[pick(own), 0 :+ 8] * transpose(gather(Gains, own & 3)))
          }
          Y[ctx.block.x, 0 :+ 8] = total
        }""",
        ((5, 6), ids(5, 2, 7, low=-1), (4,)),
        adds=True,
    ),
    "causal attention with a sink": Family(
        attention("where(KEY <= QUERY, qk, -inf)", "Sinks: tensor<f32>[H],", start="Sinks[h], 1.0"), (*QKV, (2,), 0.3)
    ),
    "a window with a soft cap and a finite mask": Family(
        attention(
            "where(KEY <= QUERY && KEY > QUERY - span, 2.0 * tanh(qk / 2.0), -1e30)",
            "span: i32,",
            first="max(row - span + 1, 0) / BC * BC",
            start="-1e30, 0.0",
        ),
        (*QKV, 3, 0.3),
    ),
    "cross-attention with a pair bias and a gate": Family(
        attention(
            "where(KEY < S, qk + Bias[h, row :+ BR, col :+ BC], -inf)",
            "Bias: tensor<bf16>[H, L, S], Gate: tensor<f32>[B, L, H],",
            last="S",
            after="* sigmoid(Gate[b, row :+ BR, h])",
        ),
        (*CROSS, (1, 9, 6), (2, 9, 1), 0.3),
    ),
    "attention up to a length, with a slope": Family(
        attention(
            "where(KEY < length, qk - Slopes[h] * abs(KEY - (QUERY)), -inf)",
            "Slopes: tensor<f32>[H], Lengths: tensor<i32>[B],",
            before="let length = Lengths[b]",
            last="length",
        ),
        (*CROSS, (1,), np.array([6, 2], np.int32), 0.3),
    ),
    "attention that masks only the diagonal's tiles": Family(
        attention("qk").replace("let s = qk", f"var s = qk\n if col + BC > row + 1 {{ s = where({CAUSAL}, s, -inf) }}"),
        (*QKV, 0.3),
    ),
    "attention in two loops, of which one has no mask": Family(
        """fn visit(is_masked) {
          var s = dot_t(q, K[col :+ 2, :])
          if is_masked { s = where(col + iota(-1) <= row + iota(-2), s, -inf) }
          let higher = max(top, rowmax(s))
          let safe = where(higher == -inf, 0.0, higher)
          total = total * exp(top - safe) + rowsum(exp(s - safe))
          acc = acc * exp(top - safe) + dot(bf16(exp(s - safe)), V[col :+ 2, :])
          top = higher
        }
        kernel k(Q: tensor<bf16>[L, 8], K: tensor<bf16>[L, 8], V: tensor<bf16>[L, 8], O: tensor<bf16>[L, 8]) {
          let row = ctx.block.x * 4
          let q = bf16(Q[row :+ 4, :] * 0.3)
          var (top, total, acc) = (full(f32(-inf), 4, 1), zeros(f32, 4, 1), zeros(f32, 4, 8))
          for col in range(0, row, 2) { visit(false) }
          for col in range(row, row + 4, 2) { visit(true) }
          O[row :+ 4, :] = acc / total
        }""",
        ((11, 8), (11, 8), (11, 8)),
        adds=True,
    ),
    "attention whose tiles are its mask": Family(attention("qk"), (*QKV, 0.3)),
    "the library's attention, on a folded grid": Family(
        """kernel k(Q: tensor<bf16>[B, H, L, 8], K: tensor<bf16>[B, H, S, 8], V: tensor<bf16>[B, H, S, 8],
                    O: tensor<bf16>[B, H, L, 8]) {
          let (b, h, row) = (ctx.block.y / H, ctx.block.y % H, ctx.block.x * 4)
          var q: tile<bf16>[4, 8] = Q[b, h, row :+ 4, :]
          var acc: tile<f32>[4, 8] = 0.0
          attention(acc, q, K[b, h, :, :], V[b, h, :, :], 0.25, 4, 4)
          O[b, h, row :+ 4, :] = acc
        }""",
        ((2, 2, 5, 8), (2, 2, 6, 8), (2, 2, 6, 8)),
        grid=(2, 4),
        step=1e-2,
    ),
    "sigmoid attention": Family(
        """kernel k(Q: tensor<bf16>[L, 8], K: tensor<bf16>[L, 8], V: tensor<bf16>[L, 8], Bias: tensor<f32>[1],
                    O: tensor<bf16>[L, 8]) {
          let row = ctx.block.x * 8
          var acc: tile<f32>[8, 8] = 0.0
          for col in range(0, row + 8, 4) {
            let weights = sigmoid(dot_t(Q[row :+ 8, :], K[col :+ 4, :]) + Bias[0])
            acc += dot(bf16(where(col + iota(-1) <= row + iota(-2), weights, 0.0)), V[col :+ 4, :])
          }
          O[row :+ 8, :] = acc
        }""",
        ((11, 8), (11, 8), (11, 8), (1,)),
    ),
    "sigmoid attention that masks its scores": Family(
        """@autotune(BR in [8, 4], BC in [4, 2])
        kernel k(Q: tensor<bf16>[L, 8], K: tensor<bf16>[L, 8], V: tensor<bf16>[L, 8], O: tensor<bf16>[L, 8]) {
          let row = ctx.block.x * BR
          var acc: tile<f32>[BR, 8] = 0.0
          for col in range(0, row + BR, BC) {
            let s = dot_t(Q[row :+ BR, :], K[col :+ BC, :]) - log(f32(L))
            acc += dot(bf16(sigmoid(where(col + iota(-1) > row + iota(-2), -1e30, s))), V[col :+ BC, :])
          }
          O[row :+ BR, :] = acc
        }""",
        ((11, 8), (11, 8), (11, 8)),
        has=("@autotune(BC in", "for row in range(col, L, BR)"),
    ),
    "a convolution with a stride, in a loop over its filters": Family(
        """kernel k(X: tensor<bf16>[L, C], W: tensor<bf16>[4, C, N], Gate: tensor<f32>[L, 1],
                    Y: tensor<bf16>[L / 3, N]) {
          let l = ctx.block.x * 4
          for n in range(0, N, 2) {
            var acc: tile<f32>[4, 2] = 0.0
            for tap in range(1, 4) {
              for c in range(0, C, 4) { acc += dot(X[3 * l + 2 * tap - 3 :+ 4 : 3, c :+ 4], W[tap, c :+ 4, n :+ 2]) }
            }
            Y[l :+ 4, n :+ 2] = sin(acc) * Gate[l :+ 4, :]
          }
        }""",
        ((16, 5), (4, 5, 3), (16, 1)),
        has=("Acc[l :+ ",),
    ),
    "average pooling with a stride, whose taps are flipped": Family(
        """kernel k(X: tensor<f32>[H, W], Y: tensor<f32>[H / 2, W / 3]) {
          var total: tile<f32>[1, 4] = 0.0
          for i in range(-1, 2) {
            for j in range(5) { total += X[2 * ctx.block.x + i, 12 * ctx.block.y + 2 - j :+ 4 : 3] * f32(i + j) }
          }
          Y[ctx.block.x, 4 * ctx.block.y :+ 4] = total
        }""",
        ((5, 16),),
        has=(", 2, 2) {", ", 5, 3) {"),
    ),
    "a weighted mean and a maximum, whose tiles differ": Family(
        """kernel k(X: tensor<f32>[L, D], W: tensor<f32>[L, 1], Mean: tensor<f32>[1, D], Top: tensor<f32>[1, D]) {
          let d = ctx.block.x * 4
          var (total, count, top) = (zeros(f32, 1, 4), zeros(f32, 1, 1), full(f32(-inf), 1, 4))
          for l in range(0, L, 3) {
            total += colsum(X[l :+ 3, d :+ 4] * W[l :+ 3, :])
            count += colsum(square(W[l :+ 3, :]))
            top = max(top, colmax(where(l + iota(-2) < L, X[l :+ 3, d :+ 4], -inf)))
          }
          Mean[:, d :+ 4] = total / count
          Top[:, d :+ 4] = top
        }""",
        ((7, 6), (7, 1)),
    ),
    "one tensor as queries and as keys": Family(
        """kernel k(X: tensor<f32>[L, 8], Y: tensor<f32>[L, 8]) {
          var acc: tile<f32>[4, 8] = 0.0
          for col in range(0, L, 4) {
            acc += dot(tanh(dot_t(X[ctx.block.x * 4 :+ 4, :], X[col :+ 4, :])), X[col :+ 4, :])
          }
          Y[ctx.block.x * 4 :+ 4, :] = acc
        }""",
        ((7, 8),),
    ),
    "linear attention in chunks": Family(
        """@const(C = 4)
        kernel k(Q: tensor<bf16>[H, L, 8], K: tensor<bf16>[H, L, 8], V: tensor<bf16>[H, L, 8], G: tensor<f32>[H, L],
                 First: tensor<f32>[8, 8], O: tensor<bf16>[H, L, 8], Last: tensor<f32>[H, 8, 8]) {
          let h = ctx.block.x
          var state = First[:, :]
          for at in range(0, L, C) {
            let (q, k, v) = (Q[h, at :+ C, :], K[h, at :+ C, :], V[h, at :+ C, :])
            let decay = cumsum(transpose(-abs(G[h, at :+ C])))
            let whole = rowsum(-abs(G[h, at :+ C]))
            let fade = where(iota(-1) <= iota(-2), exp(decay - transpose(decay)), 0.0)
            O[h, at :+ C, :] = dot(q, bf16(state)) * exp(decay) + dot(bf16(dot_t(q, k) * fade), v)
            state = state * exp(whole) + dot(transpose(bf16(k * exp(whole - decay))), v)
          }
          Last[h, :, :] = state
        }""",
        ((2, 10, 8), (2, 10, 8), (2, 10, 8), (2, 10), (8, 8)),
    ),
    "linear attention whose values are shared among CTAs": Family(
        """kernel k(Q: tensor<f32>[L, 3], V: tensor<f32>[L, D], O: tensor<f32>[L, D]) {
          let d = ctx.block.x * 2
          var state = zeros(f32, 3, 2)
          for at in range(0, L, 4) {
            O[at :+ 4, d :+ 2] = dot(Q[at :+ 4, :], state)
            state = 0.5 * state + dot(transpose(Q[at :+ 4, :]), V[at :+ 4, d :+ 2])
          }
        }""",
        ((14, 3), (14, 5)),
        has=("for step in range(m",),
    ),
    "a sigmoid that is written out, on picked pairs and under tiles that are its mask": Family(
        """kernel k(X: tensor<f32>[2 * L, 4], K: tensor<f32>[L, 4], Y: tensor<f32>[L, 4]) {
          let row = ctx.block.x * 4
          var ids: tile<i32>[4, 1] = 2 * (row + iota(0))
          var acc = X[pick(ids + 1), :]
          for col in range(0, row + 4, 2) {
            acc += dot(3.0 / (exp(-dot_t(X[pick(ids), :], K[col :+ 2, :])) + 1.0), K[col :+ 2, :])
          }
          Y[row :+ 4, :] = acc
        }""",
        ((22, 4), (11, 4)),
        has=("sigmoid_slope(", "range(cdiv("),
    ),
    "a nonlinear recurrence of two carries, backwards": Family(
        """kernel k(X: tensor<f32>[T, D], W: tensor<f32>[D], Y: tensor<f32>[T, D]) {
          let d = ctx.block.x * 4
          var (h, c) = (zeros(f32, 1, 4), zeros(f32, 1, 4))
          for t in range(T - 1, -1, -1) {
            (h, c) = (tanh(c + X[t, d :+ 4]), h * W[d :+ 4])
            Y[t, d :+ 4] = h
          }
        }""",
        ((5, 6), (6,)),
    ),
    "a recurrence by scans": Family(
        """fn link(a1, x1, a2, x2) = (a1 * a2, a2 * x1 + x2)
        kernel k(A: tensor<f32>[T, D], X: tensor<f32>[T, D], Y: tensor<f32>[T, D]) {
          let d = ctx.block.x * 4
          var last: tile<f32>[1, 4] = 0.0
          for t in range(0, T, 4) {
            let (decay, own) = scan<axis 0>(sigmoid(A[t :+ 4, d :+ 4]), X[t :+ 4, d :+ 4], link)
            let h = own + decay * last
            Y[t :+ 4, d :+ 4] = h
            last = h[3, :]
          }
        }""",
        ((10, 5), (10, 5)),
    ),
    "a scan from the end, whose first tile feeds its second": Family(
        """fn merge(n1, s1, n2, s2) = (n1 + n2, s1 + s2 + n1 * n2 * weight)
        kernel k(X: tensor<f32>[3, 5], W: tensor<f32>[1], Y: tensor<f32>[3, 5], Z: tensor<f32>[3, 1]) {
          let weight = W[0]
          let (_, pairs) = scan<axis 1, reverse>(X[:, :], sin(X[:, :]), merge)
          Y[:, :] = pairs
          Z[:, :] = reduce<axis 1>(X[:, :], X[:, :], merge)[1]
        }""",
        ((3, 5), (1,)),
    ),
    "ops along axes": Family(
        """kernel k(X: tensor<f32>[B, 3, 4, 6], Ids: tensor<i32>[3, 4, 2], Y: tensor<f32>[B, 4, 8, 3]) {
          var x: tile<f32>[3, 4, 6] = X[ctx.block.x, :, :, :]
          let mixed = sort<axis 2, descending>(cumprod<axis 1, reverse>(x)) * prod<axis 0>(x) + cummax<axis 2>(x)
          let joined = concat<axis 2>(flip<axis 1>(mixed), take<axis 2>(x, Ids[:, :, :]))
          Y[ctx.block.x, :, :, :] = permute(joined - min<axis 1>(joined), 1, 2, 0)
        }""",
        ((2, 3, 4, 6), ids(6, 3, 4, 2)),
    ),
    "steps in tiles, and a batch": Family(
        """kernel k(X: tensor<f32>[B, 2, 4, 6], W: tensor<f32>[B, 2, 4, 3], Y: tensor<f32>[B, 2, 4, 4]) {
          var x = X[ctx.block.x, :, :, :] * 2.0
          x[0, :, 1::2, 5::-3] = x[0, :, ::2, 1 :+ 2 : 4] * x[0, :, 2:, :2]
          Y[ctx.block.x, :, :, :] = dot_t(x[0, :, ::-1, ::2], W[ctx.block.x, :, :, :])
        }""",
        ((2, 2, 4, 6), (2, 2, 4, 3)),
    ),
    "rotary embedding": Family(
        """kernel k(X: tensor<bf16>[L, H, 8], Angles: tensor<f32>[L, 4], Y: tensor<bf16>[L, H, 8]) {
          let l = ctx.block.y * 4
          var x: tile<f32>[4, 8] = X[l :+ 4, ctx.block.x, :]
          rope(x, cos(Angles[l :+ 4, :]), sin(Angles[l :+ 4, :]))
          Y[l :+ 4, ctx.block.x, :] = x
        }""",
        ((6, 2, 8), (6, 4)),
    ),
    "branches, dropout, and a store that many CTAs make": Family(
        """kernel k(X: tensor<f32>[M, N], Kinds: tensor<i32>[M], Y: tensor<f32>[M, N], First: tensor<f32>[M, 1]) {
          let row = ctx.block.x
          let n = ctx.block.y * 4
          First[row, :] = exp(X[row, 0 :+ 1])
          if Kinds[row] == 0 { return }
          var x = X[row, n :+ 4]
          if Kinds[row] == 1 { x = x * x } else { x = dropout(x, 0.5, 7, row * N + n + iota(-1)) }
          Y[row, n :+ 4] = x
        }""",
        ((4, 6), np.array([0, 1, 2, 2], np.int32)),
    ),
    "a loop that strides over the grid": Family(
        """kernel k(X: tensor<f32>[M, 8], W: tensor<f32>[1, 8], Y: tensor<f32>[M, 8]) {
          for row in range(ctx.block.x, M, ctx.blocks.x) { Y[row, :] = pow(X[row, :], W[:, :]) }
        }""",
        (positive(5, 8), (1, 8)),
        grid=(2,),
    ),
    "a finite mask that hides whole rows": Family(
        attention("where(KEY <= QUERY && KEY >= Starts[b], qk, -1e30)", "Starts: tensor<i32>[B],"),
        (*QKV, np.array([3], np.int32), 0.3),
    ),
    "a finite window that the call leaves empty": Family(
        attention("where(KEY <= QUERY && KEY > QUERY - span, qk, -1e30)", "span: i32,"), (*QKV, 0, 0.3)
    ),
    "a bias by distance, gathered from a tensor and from a tile": Family(
        """@autotune(BR in [4, 8], BC in [2, 4])
        kernel k(X: tensor<f32>[M, N], Near: tensor<f32>[5], Far: tensor<f32>[2, 5], Y: tensor<f32>[M, N]) {
          let m = ctx.block.x * BR
          let n = ctx.block.y * BC
          let at: tile<i32>[BR, BC] = clamp(n + iota(1) - m - iota(0), -2, 2) + 2
          Y[m :+ BR, n :+ BC] = X[m :+ BR, n :+ BC] * gather(Near, at) * gather(Far[1, :], at)
        }""",
        ((6, 5), (5,), (2, 5)),
        adds=True,
    ),
    "a matmul whose tiles are taken in groups": Family(
        """kernel k(X: tensor<f32>[M, K], W: tensor<f32>[K, N], Y: tensor<f32>[M, N]) {
          let each = 2 * cdiv(N, 4)
          let first = ctx.block.x / each * 2
          let rows = min(cdiv(M, 4) - first, 2)
          let m = (first + ctx.block.x % each % rows) * 4
          let n = ctx.block.x % each / rows * 4
          var acc = zeros(f32, 4, 4)
          matmul(acc, X, W, m, n, 4)
          Y[m :+ 4, n :+ 4] = tanh(acc)
        }""",
        ((9, 5), (5, 6)),
        grid=(6,),
    ),
    "a folded grid that leaves out some tiles": Family(
        """kernel k(X: tensor<f32>[M, N], Y: tensor<f32>[M, N]) {
          let m = ctx.block.x / 2
          let n = ctx.block.x % 2 * 4
          Y[m, n :+ 4] = tanh(X[m, n :+ 4])
        }""",
        ((3, 7),),
        grid=(5,),
    ),
    "a number for each CTA beside its tile": Family(
        """kernel k(X: tensor<f32>[B, 12], Y: tensor<f32>[B, 12], Tops: tensor<f32>[B, 3]) {
          let (g, b) = (ctx.block.x, ctx.block.y)
          let x = tanh(X[b, g * 4 :+ 4])
          Y[b, g * 4 :+ 4] = x
          Tops[b, g] = rowmax(x)[0, 0]
        }""",
        ((2, 12),),
        grid=(3, 2),
    ),
    "bags that end by a `break` and by a `while`": Family(
        """kernel k(Ids: tensor<i32>[B, L], Table: tensor<f32>[V, 4], Y: tensor<f32>[B, 4]) {
          let b = ctx.block.x
          var acc = zeros(f32, 1, 4)
          var count = 0
          for i in range(L + 1) {
            if Ids[b, i] < 0 { break }
            acc += Table[Ids[b, i], :]
            count += 1
          }
          var at = b
          while at < V {
            acc += sin(Table[at, :])
            at += 2
          }
          Y[b, :] = acc / (count + at)
        }""",
        (np.array([[1, 2, 2, -1], [4, -1, 3, 0]], np.int32), (5, 4)),
        adds=True,
    ),
    "a `break` that bounds its loop": Family(
        """kernel k(X: tensor<f32>[M, N], Y: tensor<f32>[M, 1]) {
          var total = zeros(f32, 1, 1)
          for n in range(0, N, 2) {
            if n > ctx.block.x { break }
            total += rowsum(sin(X[ctx.block.x, n :+ 2]))
          }
          Y[ctx.block.x, :] = total
        }""",
        ((4, 5),),
    ),
    "a recurrence through each chunk, inside one over the chunks": Family(
        """kernel k(A: tensor<f32>[L, 4], X: tensor<f32>[L, 4], Y: tensor<f32>[L, 4], Z: tensor<f32>[L, 4]) {
          var h = zeros(f32, 1, 4)
          for at in range(0, L, 3) {
            var x = X[at :+ 3, :]
            let gate = tanh(h)
            for t in range(at, min(at + 3, L)) {
              h = sigmoid(A[t, :] + gate) * h + x[t - at, :]
              x[t - at, :] = h * h
              Y[t, :] = h
            }
            Z[at :+ 3, :] = x
          }
        }""",
        ((8, 4), (8, 4)),
    ),
    "a recurrence of complex numbers, by a scan": Family(
        """fn link(ar, ai, xr, xi, br, bi, yr, yi) =
          (ar * br - ai * bi, ar * bi + ai * br, br * xr - bi * xi + yr, br * xi + bi * xr + yi)
        kernel k(A: tensor<f32>[2, 5, 2], X: tensor<f32>[5, 2], Y: tensor<f32>[5, 2]) {
          let (_a, _b, re, im) = scan<axis -2>(A[0, :, :], A[1, :, :], X[:, :], 0.0, link)
          Y[:, :] = re * im
        }""",
        ((2, 5, 2), (5, 2)),
    ),
    "a recurrence up to a length in the data, and a default that is stored over": Family(
        """kernel k(X: tensor<f32>[B, L, 2], Lens: tensor<i32>[B], Y: tensor<f32>[B, L, 2], First: tensor<f32>[B, 2]) {
          let b = ctx.block.x
          First[b, :] = X[b, 0, :]
          if Lens[b] > 2 { First[b, :] = sin(X[b, 1, :]) }
          var h = zeros(f32, 1, 2)
          for t in range(Lens[b]) {
            h = tanh(h + X[b, t, :])
            Y[b, t, :] = h
          }
        }""",
        ((3, 4, 2), np.array([2, 6, 0], np.int32)),
    ),
    "a step that the call gives, and a late `break`": Family(
        """kernel k(X: tensor<f32>[M, 2], Y: tensor<f32>[M, 2], step: i32) {
          for m in range(0, M, step) {
            Y[m, :] = sin(X[m, :])
            if m > 2 { break }
          }
        }""",
        ((7, 2), 2),
    ),
    "a grid that covers only a part": Family(
        """kernel k(X: tensor<f32>[N], Y: tensor<f32>[N]) {
          Y[ctx.block.x * 4 :+ 4] = sqrt(X[ctx.block.x * 4 :+ 4])
        }""",
        (positive(11),),
        grid=(2,),
    ),
}

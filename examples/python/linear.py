"""`relu(X @ W^T + bias)` on tensor cores, spelled in Python. It needs only NumPy.

python examples/python/linear.py
phobos run examples/python/linear.py --device sim:sm_90a --check
"""

from typing import Annotated

import numpy as np

import phobos
import phobos.lang as ph


@ph.kernel
def linear(
    X: Annotated[ph.Tensor, ph.f16, "M K"],
    W: Annotated[ph.Tensor, ph.f16, "N K"],
    bias: Annotated[ph.Tensor, ph.f32, "1 N"],
    Y: Annotated[ph.Tensor, ph.f16, "M N"],
    *,
    BM: int = ph.tuned(128, 64),
    BN: int = ph.tuned(128, 256, 64),
    BK: int = 64,
) -> None:
    m, n = ph.ctx.block.x * BM, ph.ctx.block.y * BN
    acc = ph.zeros((BM, BN), ph.f32)
    for k in range(0, X.shape[1], BK):
        acc += X[m : m + BM, k : k + BK] @ W[n : n + BN, k : k + BK].T
    Y[m : m + BM, n : n + BN] = ph.relu(acc + bias[:, n : n + BN])


def main() -> None:
    random = np.random.default_rng(0)
    x, w = (random.standard_normal(shape).astype(np.float16) for shape in [(300, 200), (500, 200)])
    bias, y = random.standard_normal((1, 500), np.float32), np.empty((300, 500), np.float16)
    device = "cuda" if phobos.gpu_count() else "cpu"
    linear(x, w, bias, y, device=device)
    expected = np.maximum(x.astype(np.float32) @ w.T + bias, 0)
    print(f"on {device}, the largest error is {np.abs(y - expected).max():.3f}, in values up to {expected.max():.1f}")


if __name__ == "__main__":
    main()

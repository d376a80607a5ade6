"""A fused, differentiable PyTorch operator: `silu(gate) * up`, with a kernel for each direction.

python examples/python/swiglu.py                    trains through it, on the GPU if there is one
phobos compile examples/python/swiglu.py --chip 80  prints the PTX of both kernels
"""

from collections.abc import Callable
from typing import Annotated, Any

import torch

import phobos
import phobos.lang as ph

ROWS = 4
Matrix = Annotated[ph.Tensor, "T", "M N"]


@ph.kernel
@ph.types(T=[ph.f32, ph.f16, ph.bf16])
def forward(gate: Matrix, up: Matrix, out: Matrix, *, COLS: int = ph.tuned(256, 512, 1024)) -> None:
    m, n = ph.ctx.block.x * ROWS, ph.ctx.block.y * COLS
    out[m : m + ROWS, n : n + COLS] = gate[m : m + ROWS, n : n + COLS].float().silu() * up[m : m + ROWS, n : n + COLS]


@ph.kernel
@ph.types(T=[ph.f32, ph.f16, ph.bf16])
def backward(
    gate: Matrix, up: Matrix, d_out: Matrix, d_gate: Matrix, d_up: Matrix, *, COLS: int = ph.tuned(256, 512, 1024)
) -> None:
    m, n = ph.ctx.block.x * ROWS, ph.ctx.block.y * COLS
    g = gate[m : m + ROWS, n : n + COLS].float()
    d = d_out[m : m + ROWS, n : n + COLS].float()
    s = g.sigmoid()
    d_gate[m : m + ROWS, n : n + COLS] = d * up[m : m + ROWS, n : n + COLS] * s * (1.0 + g * (1.0 - s))
    d_up[m : m + ROWS, n : n + COLS] = d * g * s


forward_op, backward_op = phobos.torch.op(forward), phobos.torch.op(backward)


class SwiGLU(torch.autograd.Function):
    """The inputs may be any views, such as the two halves of one projection. Neither is copied."""

    @staticmethod
    def forward(ctx: Any, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        out = gate.new_empty(gate.shape)
        forward_op(gate, up, out)
        ctx.save_for_backward(gate, up)
        return out

    @staticmethod
    def backward(ctx: Any, *d_outputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        (gate, up), (d_out,) = ctx.saved_tensors, d_outputs
        d_gate, d_up = gate.new_empty(gate.shape), up.new_empty(up.shape)
        backward_op(gate, up, d_out, d_gate, d_up)
        return d_gate, d_up


swiglu: Callable[..., torch.Tensor] = SwiGLU.apply


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    x, target = torch.randn(64, 32, device=device), torch.randn(64, 48, device=device)
    projection = torch.nn.Linear(32, 96, device=device)
    optimizer = torch.optim.Adam(projection.parameters(), lr=0.02)
    for step in range(41):
        loss = (swiglu(*projection(x).chunk(2, dim=1)) - target).square().mean()
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
        if step % 10 == 0:
            print(f"step {step:2} on {device}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()

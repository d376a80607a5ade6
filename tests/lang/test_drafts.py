"""Kernels that are written from PyTorch habit compute what PyTorch does."""

import pytest
from lang import drafts

torch = pytest.importorskip("torch")
F = torch.nn.functional


def random(*shapes, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def check(kernel, device, want, *inputs, after=(), tolerance=1e-4, **options):
    got = torch.zeros_like(want)
    kernel(*inputs, got, *after, device=device, **options)
    torch.testing.assert_close(got, want, atol=tolerance, rtol=tolerance)


def test_gelu(device):
    (x,) = random(700)
    check(drafts.gelu, device, F.gelu(x, approximate="tanh"), x, tolerance=2e-3)


def test_rms_norm(device):
    x, weight = random((3, 100), 100, dtype=torch.float16)
    x *= 300  # whose squares only fit an `f32`
    want = F.rms_norm(x.float(), (100,), weight.float(), 1e-6).half()
    check(drafts.rms_norm, device, want, x, weight, after=[1e-6], tolerance=2e-3)


def test_layer_norm(device):
    x, weight, bias = random((10, 72), 72, 72)
    check(drafts.layer_norm, device, F.layer_norm(x, (72,), weight, bias), x, weight, bias)


def test_softmax(device):
    (x,) = random((3, 333))
    check(drafts.softmax, device, x.softmax(1), x)


def test_cross_entropy(device):
    (logits,), target = random((11, 50)), torch.arange(11) * 4
    check(drafts.cross_entropy, device, F.cross_entropy(logits, target, reduction="none"), logits, target)


@pytest.mark.parametrize("relu", [True, False])
def test_linear(device, relu):
    x, w, bias = random((70, 40), (72, 40), 72, dtype=torch.float16)
    want = F.linear(x.float(), w.float(), bias.float()).half()
    check(drafts.linear, device, want.relu() if relu else want, x, w, bias, tolerance=2e-3, pins={"RELU": relu})


def test_attention(device):
    q, k, v = random(*[(2, 100, 32)] * 3, dtype=torch.float16)
    want = F.scaled_dot_product_attention(q.float(), k.float(), v.float(), is_causal=True).half()
    check(drafts.attention, device, want, q, k, v, tolerance=3e-3)


def test_rope(device):
    (x,) = random((12, 32))
    turned = torch.complex(*x.chunk(2, 1)) * torch.exp(
        1j * torch.outer(torch.arange(12), 1e4 ** -(torch.arange(16) / 16))
    )
    check(drafts.rope, device, torch.cat([turned.real, turned.imag], 1), x, after=[1e4])


def test_adam(device):
    theirs, gradient = random(300, 300)
    ours, state, theirs.grad = theirs.clone(), torch.zeros(2, 300), gradient
    optimizer = torch.optim.Adam([theirs], lr=0.1)
    for step in 1, 2:
        optimizer.step()
        drafts.adam(ours, gradient, *state, 0.1, step, device=device)
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-3)


def test_nearest(device):
    x, centres = random((20, 12), (5, 12))
    check(drafts.nearest, device, torch.cdist(x, centres).argmin(1), x, centres)

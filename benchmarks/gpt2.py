"""Times GPT-2's forward pass on Phobos kernels beside eager PyTorch and `torch.compile`, each under a CUDA graph.

    python benchmarks/gpt2.py --batch 8 --length 1024

The weights are seeded random. Each result is first compared with PyTorch's in f32. Both peers get
the padded vocabulary and cuDNN's attention, which are their fastest.
"""

import argparse
import runpy
import statistics
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from phobos.runtime import driver
from phobos.runtime.timer import Burst, Form, Timer, interleaved, unrecorded

GPT2 = runpy.run_path(Path(__file__).parents[1] / "examples" / "models" / "gpt2.py")["GPT2"]
CONFIG = {"n_embd": 768, "n_head": 12, "n_layer": 12, "n_positions": 1024, "vocab_size": 50257}
CONFIG |= {"layer_norm_epsilon": 1e-5}
PARTS = {
    "ln_1": (1,),
    "attn.c_attn": (1, 3),
    "attn.c_proj": (1, 1),
    "ln_2": (1,),
    "mlp.c_fc": (1, 4),
    "mlp.c_proj": (4, 1),
}


def random_weights(dtype):
    def normal(*shape):
        return 0.03 * torch.randn(shape, device="cuda")

    torch.manual_seed(0)
    width = CONFIG["n_embd"]
    weights = {"wte.weight": normal(CONFIG["vocab_size"], width), "wpe.weight": normal(CONFIG["n_positions"], width)}
    layers = {f"h.{layer}.{part}": widths for layer in range(CONFIG["n_layer"]) for part, widths in PARTS.items()}
    for name, widths in (layers | {"ln_f": (1,)}).items():
        weights[f"{name}.weight"] = normal(*(width * count for count in widths)) + (len(widths) == 1)
        weights[f"{name}.bias"] = normal(width * widths[-1])
    return {name: tensor.to(dtype) for name, tensor in weights.items()}


def block(x, pending, ln_1, c_attn, c_proj, ln_2, c_fc, mlp_proj):
    """It leaves its last sum to the next block, where the compiler can fuse it with the norm."""
    batch, length, width = x.shape
    x = x + pending
    qkv = F.linear(F.layer_norm(x, (width,), *ln_1), *c_attn)
    q, k, v = qkv.view(batch, length, 3, CONFIG["n_head"], -1).permute(2, 0, 3, 1, 4)
    mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).reshape(x.shape)
    x = x + F.linear(mixed, *c_proj)
    hidden = F.gelu(F.linear(F.layer_norm(x, (width,), *ln_2), *c_fc), approximate="tanh")
    return x, F.linear(hidden, *mlp_proj)


def in_pytorch(model, run_block, dtype):
    def parameters(name):
        weight, bias = (tensor.to(dtype) for tensor in model.parameters(name))
        return weight.t().contiguous(), bias

    layers = [[parameters(f"h.{layer}.{part}") for part in PARTS] for layer in range(CONFIG["n_layer"])]
    words, places, ln_f = model.words.to(dtype), model.weights["wpe.weight"].to(dtype), parameters("ln_f")

    def forward(ids):
        x = F.embedding(ids, words)
        pending = places[: ids.shape[1]].expand(x.shape).contiguous()
        with sdpa_kernel(SDPBackend.MATH if dtype == torch.float32 else SDPBackend.CUDNN_ATTENTION):
            for layer in layers:
                x, pending = run_block(x, pending, *layer)
        return F.linear(F.layer_norm(x + pending, x.shape[-1:], *ln_f), words)[..., : CONFIG["vocab_size"]]

    return forward


def captured(forward, ids):
    """The graph, and the logits that it writes."""
    for _ in range(2):
        forward(ids)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = forward(ids)
    graph.replay()
    return graph, logits


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--length", type=int, default=1024)
    parser.add_argument("--type", choices=["float16", "bfloat16"], default="float16")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("error: this benchmark needs a GPU, and a PyTorch that can use it")
    dtype = getattr(torch, options.type)
    model = GPT2(random_weights(dtype), CONFIG)
    ids = torch.randint(CONFIG["vocab_size"], (options.batch, options.length), device="cuda")
    want = in_pytorch(model, block, torch.float32)(ids)

    forms = {"phobos": model, "eager": in_pytorch(model, block, dtype)}
    forms["torch.compile"] = in_pytorch(model, torch.compile(block, dynamic=False), dtype)
    graphs = {name: captured(forward, ids) for name, forward in forms.items()}
    errors = {name: float((logits - want).abs().max() / want.std()) for name, (_, logits) in graphs.items()}
    if not errors["phobos"] <= 2 * errors["eager"]:
        sys.exit(f"error: the logits are wrong; the largest errors, relative to a typical logit, are {errors}")

    timer = Timer(driver.gpu(), torch.cuda.current_stream().cuda_stream)
    bursts = [Burst(timer, Form(name, graph.replay, unrecorded)) for name, (graph, _) in graphs.items()]
    rounds = dict(zip(graphs, interleaved(bursts), strict=True))
    print(f"{torch.cuda.get_device_name()}: {options.batch} x {options.length} tokens in {options.type}")
    for name in forms:
        median = 1e3 * statistics.median(rounds[name])
        ratio = statistics.median(theirs / ours for theirs, ours in zip(rounds[name], rounds["phobos"], strict=True))
        print(f"{name:14} {median:7.3f} ms  ratio {ratio:.3f}  largest error {errors[name]:.1e}")


if __name__ == "__main__":
    main()

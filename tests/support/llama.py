"""Tiny seeded models of the Llama and Qwen3 architectures, as files, and their logits in NumPy."""

import sys

import gguf
import numpy as np
from support.launching import EXAMPLES
from support.quantized import SCALES_AT, random_blocks

sys.path.append(str(EXAMPLES))  # for `import llama`

KV_HEADS, HEAD_SIZE, VOCABULARY, CONTEXT, EPS, BASE = 2, 32, 75, 160, 1e-5, 500.0
FEW_ROWS = 64


def write_gguf(path, architecture, fields, tensors):
    """`tensors` has a GGUF type and the stored rows for each name."""
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in fields.items():
        key = key if key.startswith("tokenizer.") else f"{architecture}.{key}"
        add = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string, bool: writer.add_bool}
        add.get(type(value), writer.add_array)(key, value)
    for name, (kind, data) in tensors.items():
        full_name = name if name.endswith(".bias") else f"{name}.weight"
        writer.add_tensor(full_name, data, raw_dtype=gguf.GGMLQuantizationType[kind])
    for step in writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close:
        step()
    return path


def stored(kind, weights):
    return kind, gguf.quants.quantize(np.float32(weights), gguf.GGMLQuantizationType[kind])


def distance(got, want):
    return float(np.sqrt(np.mean((got - want) ** 2)) / want.std())


def side_by_side(rows, head_size):
    """As a Llama file has the two rows that RoPE turns together."""
    return rows.reshape(-1, 2, head_size // 2, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape)


def in_8_bits(x, run):
    runs = x.reshape(-1, run)
    scales = np.abs(runs).max(1, keepdims=True) / 127
    return (np.round(runs / scales) * scales).reshape(x.shape)


class Tiny:
    """`kinds` has the types of the matrices that are not `kind`. Without `output` there, the embeddings are tied."""

    def __init__(self, architecture="llama", kind="F16", layers=1, width=64, heads=4, **kinds):
        self.architecture, self.layers, self.heads, rng = architecture, layers, heads, np.random.default_rng(0)
        q, kv, hidden = heads * HEAD_SIZE, KV_HEADS * HEAD_SIZE, 256
        layer = {"attn_q": (q, width), "attn_k": (kv, width), "attn_v": (kv, width), "attn_output": (width, q)}
        layer |= {"ffn_gate": (hidden, width), "ffn_up": (hidden, width), "ffn_down": (width, hidden)}
        layer |= {"attn_norm": (width,), "ffn_norm": (width,)}
        if architecture == "qwen3":
            layer |= {"attn_q_norm": (HEAD_SIZE,), "attn_k_norm": (HEAD_SIZE,)}
        shapes = {f"blk.{number}.{name}": shape for number in range(layers) for name, shape in layer.items()}
        shapes |= {name: (VOCABULARY, width) for name in ["token_embd", "output"][: 1 + ("output" in kinds)]}
        shapes |= {"output_norm": (width,)}

        self.tensors = {}
        for seed, (name, shape) in enumerate(shapes.items()):
            own = kinds.get(name.rpartition(".")[2], kind)
            if len(shape) == 1:
                self.tensors[name] = stored("F32", rng.uniform(0.5, 1.5, shape))
            elif own.endswith("_K"):  # which the `gguf` package cannot encode
                self.tensors[name] = own, small_blocks(own, *shape, seed)
            else:
                self.tensors[name] = stored(own, rng.standard_normal(shape) * shape[1] ** -0.5)
        if architecture == "llama":
            self.tensors["rope_freqs"] = stored("F32", np.linspace(1, 8, HEAD_SIZE // 2))
        self.fields = {"block_count": layers, "embedding_length": width, "feed_forward_length": hidden}
        self.fields |= {"attention.head_count": heads, "attention.head_count_kv": KV_HEADS, "context_length": CONTEXT}
        self.fields |= {"attention.key_length": HEAD_SIZE, "attention.value_length": HEAD_SIZE}
        self.fields |= {"attention.layer_norm_rms_epsilon": EPS, "rope.freq_base": BASE}

    def write(self, folder):
        return write_gguf(folder / "tiny.gguf", self.architecture, self.fields, self.tensors)

    def weights(self, name):
        kind, data = self.tensors[name]
        return np.float64(gguf.quants.dequantize(data, gguf.GGMLQuantizationType[kind]))

    def turned(self, x):
        """In a Llama file neighbours are turned together, and in a Qwen3 file the two halves of a head."""
        frequencies = BASE ** -(np.arange(0, HEAD_SIZE, 2) / HEAD_SIZE)
        first, second = np.s_[..., : HEAD_SIZE // 2], np.s_[..., HEAD_SIZE // 2 :]
        if self.architecture == "llama":
            first, second, frequencies = np.s_[..., 0::2], np.s_[..., 1::2], frequencies / self.weights("rope_freqs")
        z = (x[first] + 1j * x[second]) * np.exp(1j * np.outer(np.arange(x.shape[1]), frequencies))
        return np.concatenate([z.real, z.imag], -1)

    def logits(self, tokens, is_repacked=False):
        """After the last of the tokens. Repacked K-quants meet activations of 8 bits, which are scaled in runs of 32.

        Before its last token, a long prompt has runs of 256, and so have the weights.
        """

        def norm(x, name):
            return x / np.sqrt((x * x).mean(-1, keepdims=True) + EPS) * self.weights(name)

        def linear(x, name):
            weights = self.weights(name)
            if not (is_repacked and self.tensors[name][0].endswith("_K")):
                return x @ weights.T
            y = in_8_bits(x, 32) @ weights.T
            if len(x) - 1 > FEW_ROWS:
                y[:-1] = in_8_bits(x[:-1], 256) @ in_8_bits(weights, 256).T
            return y

        x, length = self.weights("token_embd")[tokens], len(tokens)
        for blk in (f"blk.{number}" for number in range(self.layers)):
            h = norm(x, f"{blk}.attn_norm")
            q, k, v = (linear(h, f"{blk}.attn_{part}").reshape(length, -1, HEAD_SIZE).swapaxes(0, 1) for part in "qkv")
            if self.architecture == "qwen3":
                q, k = norm(q, f"{blk}.attn_q_norm"), norm(k, f"{blk}.attn_k_norm")
            k, v = (part.repeat(self.heads // KV_HEADS, 0) for part in (k, v))
            p = np.exp(self.turned(q) @ self.turned(k).mT / np.sqrt(HEAD_SIZE)) * np.tri(length)
            x += linear((p / p.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(length, -1), f"{blk}.attn_output")
            gate, up = (linear(norm(x, f"{blk}.ffn_norm"), f"{blk}.ffn_{part}") for part in ("gate", "up"))
            x += linear(gate / (1 + np.exp(-gate)) * up, f"{blk}.ffn_down")
        return linear(norm(x[-1:], "output_norm"), "output" if "output" in self.tensors else "token_embd")[0]


def small_blocks(kind, rows, depth, seed):
    """Random blocks, with their scales lowered until the weights are of the size that a model has."""
    blocks = random_blocks(kind, rows, depth, seed).reshape(rows * depth // 256, -1)
    size = gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType[kind]).std()
    for at in SCALES_AT[kind]:
        blocks[:, at : at + 2].view(np.float16)[:] *= np.float16(depth**-0.5 / size)
    return blocks.reshape(rows, -1)

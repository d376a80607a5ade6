"""Reads a model from a GGUF file, or from the safetensors of a folder or of a name on huggingface.co."""

import json
import math
from pathlib import Path

import gguf
import numpy as np
import torch

from .model import Config, Error, Matrix, Model, shapes

ARCHITECTURES = ("llama", "qwen3")
# Many GGUF files name only one of their stop tokens, and leave the others to be known by their text.
ENDS = {"<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>"}
FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def load(source, device="cpu", repack=True):
    try:
        config, tensors, found = read_gguf(Path(source)) if is_gguf(source) else read_safetensors(str(source))
    except KeyError as error:
        raise Error(f"{source} does not give its `{error.args[0]}`") from None
    check_shapes(source, config, found)
    return Model(config, tensors, device, repack)


def is_gguf(source):
    return Path(source).is_file() or str(source).endswith(".gguf")


def require(source, what, value, known):
    if value not in known:
        raise Error(f"{source} has the {what} `{value}`, but this engine runs only {', '.join(map(str, known))}")


def check_shapes(source, config, found):
    """A tensor that is not expected, such as a bias or an expert, is part of a computation that we would leave out."""
    wanted = shapes(config, found.get("token_embd", [0])[0])
    for name, shape in found.items():
        if name not in wanted:
            raise Error(f"{source} has the tensor `{name}`, which this engine has no use for")
        if shape != wanted[name]:
            raise Error(f"`{name}` of {source} is {list(shape)}, but the model's sizes make it {list(wanted[name])}")
    if missing := [name for name in wanted if name not in found and name != "output"]:
        raise Error(f"{source} lacks the tensor `{missing[0]}`")


def frequencies(base, head_size):
    return float(base) ** -(torch.arange(0, head_size, 2).double() / head_size)


class Reader(gguf.GGUFReader):
    """It reads each token and merge by itself. Slices of a plain buffer make that ten times as fast as a `memmap`'s."""

    def _get(self, offset, dtype, count=1, override_order=None):
        return np.frombuffer(self.data, dtype, int(count), int(offset))


def open_gguf(path):
    with open(path, "rb") as file:
        if file.read(4) != b"GGUF":
            raise Error(f"{path} is not a GGUF file; for safetensors, name the model's folder")
    try:
        return Reader(path, "c")
    except (IndexError, ValueError, OverflowError) as error:
        if "GGMLQuantizationType" in str(error) or "version" in str(error):
            raise Error(f"{path} is newer than the `gguf` package: {error}") from None
        raise Error(f"{path} is cut off or damaged: it ends after {path.stat().st_size} bytes") from None


def read_gguf(path):
    """The config, the tensors and their shapes."""
    readers = [open_gguf(path)]
    fields = {key: field.contents() for key, field in readers[0].fields.items() if len(field.types) == 1}
    for number in range(2, fields.get("split.count", 1) + 1):
        readers.append(open_gguf(path.with_name(path.name.replace("-00001-of-", f"-{number:05}-of-"))))
    architecture = fields["general.architecture"]
    require(path, "architecture", architecture, ARCHITECTURES)
    own = {key.removeprefix(f"{architecture}."): value for key, value in fields.items()}

    tensors, found = {}, {}
    for tensor in (tensor for reader in readers for tensor in reader.tensors):
        name, kind = tensor.name.removesuffix(".weight"), tensor.tensor_type.name
        data = torch.from_numpy(np.asarray(tensor.data))
        tensors[name] = Matrix(kind, data.view(FLOATS[kind]) if kind in FLOATS else data)
        found[name] = tuple(reversed(tensor.shape.tolist()))
    for kind, name in {matrix.kind: name for name, matrix in tensors.items()}.items():
        try:
            Matrix(kind, tensors[name].data[:1]).floats()
        except ValueError:
            raise Error(f"`{name}` of {path} has the type {kind}, which Phobos does not decode") from None

    heads = own["attention.head_count"]
    head_size = own.get("attention.key_length", own["embedding_length"] // heads)
    require(path, "count of turned dimensions", own.get("rope.dimension_count", head_size), [head_size])
    require(path, "RoPE scaling", scaling := own.get("rope.scaling.type", "linear"), ["none", "linear"])
    slowing = (own.get("rope.scaling.factor") or 1) if scaling == "linear" else 1
    if found.pop("rope_freqs", None):  # Llama 3's factor for each frequency
        slowing = slowing * tensors.pop("rope_freqs").data
    stops = [own.get(f"tokenizer.ggml.{end}_token_id") for end in ("eos", "eot", "eom")]
    if vocabulary := readers[0].get_field("tokenizer.ggml.tokens"):
        stops += [token for token, text in enumerate(vocabulary.contents()) if text in ENDS]
    config = Config(
        layers=own["block_count"],
        width=own["embedding_length"],
        hidden=own["feed_forward_length"],
        heads=heads,
        kv_heads=own.get("attention.head_count_kv", heads),
        head_size=head_size,
        context=own["context_length"],
        eps=own["attention.layer_norm_rms_epsilon"],
        frequencies=frequencies(own.get("rope.freq_base", 10000), head_size) / slowing,
        has_head_norms=architecture == "qwen3",
        stop_tokens=frozenset(stops) - {None},
    )
    if architecture == "llama":
        check_shapes(path, config, found)
        tensors |= {name: in_halves(tensors[name], head_size) for name in tensors if name.endswith(("_q", "_k"))}
    return config, tensors, found


def in_halves(matrix, head_size):
    """llama.cpp puts the two rows that RoPE turns together side by side. Our kernels have them half a head apart."""
    pairs = matrix.data.view(-1, head_size // 2, 2, matrix.data.shape[1])
    return Matrix(matrix.kind, pairs.transpose(1, 2).flatten(0, 2))


def locate(source, file):
    """Raises FileNotFoundError if the folder or the repository does not have it."""
    if Path(source).is_dir():
        if not Path(source, file).exists():
            raise FileNotFoundError(f"the folder {source} has no {file}; for a GGUF model, name the file itself")
        return Path(source, file)
    import huggingface_hub

    try:
        return Path(huggingface_hub.hf_hub_download(source, file))
    except (huggingface_hub.errors.EntryNotFoundError, OSError, ValueError) as error:
        raise FileNotFoundError(f"{source} is no folder, and huggingface.co gave no {file} for that name") from error


def read_json(source, file):
    try:
        return json.loads(locate(source, file).read_text("utf-8"))
    except json.JSONDecodeError as error:
        raise Error(f"{file} of {source} is cut off or damaged: {error}") from None


def read_safetensors(source):
    """The config, the tensors and their shapes."""
    import safetensors.torch

    own = read_json(source, "config.json")
    require(source, "architecture", own["model_type"], ARCHITECTURES)
    require(source, "activation", own.get("hidden_act", "silu"), ["silu"])
    require(source, "setting use_sliding_window of", bool(own.get("use_sliding_window")), [False])
    try:
        stops = read_json(source, "generation_config.json")["eos_token_id"]
    except (FileNotFoundError, KeyError):
        stops = own.get("eos_token_id")
    heads = own["num_attention_heads"]
    head_size = own.get("head_dim") or own["hidden_size"] // heads
    config = Config(
        layers=own["num_hidden_layers"],
        width=own["hidden_size"],
        hidden=own["intermediate_size"],
        heads=heads,
        kv_heads=own.get("num_key_value_heads") or heads,
        head_size=head_size,
        context=own["max_position_embeddings"],
        eps=own["rms_norm_eps"],
        frequencies=scaled_frequencies(source, own, head_size),
        has_head_norms=own["model_type"] == "qwen3",
        stop_tokens=frozenset(stops if isinstance(stops, list) else [stops]) - {None},
    )

    try:
        shards = set(read_json(source, "model.safetensors.index.json")["weight_map"].values())
    except FileNotFoundError:
        shards = {"model.safetensors"}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, config.layers)  # Llama's names are among them
    kinds, tensors = {dtype: kind for kind, dtype in FLOATS.items()}, {}
    for shard in sorted(shards):
        try:
            stored = safetensors.torch.load_file(locate(source, shard))
        except safetensors.SafetensorError as error:
            raise Error(f"{shard} of {source} is cut off or damaged: {error}") from None
        for name, data in stored.items():
            if not name.endswith("rotary_emb.inv_freq"):  # old checkpoints store what the config implies
                require(source, "element type", data.dtype, kinds)
                tensors[names.get_name(name.removesuffix(".weight")) or name] = Matrix(kinds[data.dtype], data)
    return config, tensors, {name: tuple(matrix.data.shape) for name, matrix in tensors.items()}


def scaled_frequencies(source, own, head_size):
    rope = own.get("rope_parameters") or own.get("rope_scaling") or {}
    plain = frequencies(rope.get("rope_theta") or own.get("rope_theta", 10000), head_size)
    scaling = rope.get("rope_type") or rope.get("type", "default")
    require(source, "RoPE scaling", scaling, ["default", "linear", "llama3"])
    if scaling != "llama3":
        return plain / (rope["factor"] if scaling == "linear" else 1)
    # A pair that turned many times within the context of training keeps its pace, and one that hardly turned is slowed.
    turns = plain * rope["original_max_position_embeddings"] / (2 * math.pi)
    kept = (turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])
    return torch.lerp(plain / rope["factor"], plain, kept.clamp(0, 1))

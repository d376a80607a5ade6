"""The command of examples/llama/ on a GPU, on two seeded layers of real models' shapes, against `transformers`."""

import importlib
import re

import gguf
import numpy as np
import pytest
from support.llama import distance, side_by_side, small_blocks, stored, write_gguf

torch = pytest.importorskip("torch")

from llama.checkpoint import load  # noqa: E402
from llama.engine import Engine, Sampler  # noqa: E402

pytestmark = [
    pytest.mark.download,
    pytest.mark.on("cuda"),
    pytest.mark.filterwarnings("ignore::phobos.PerformanceWarning"),
]
LAYERS, VOCABULARY, CONTEXT, EPS, BASE = 2, 49152, 1024, 1e-5, 1e5
# The architecture, the width, the MLP's width, the heads, those of keys and values, and their size
MODELS = {"SmolLM2-135M": ("llama", 576, 1536, 9, 3, 64), "Qwen3-0.6B": ("qwen3", 1024, 3072, 16, 8, 128)}
TOKENS = [*map(chr, range(48, 123)), "ab", "cd", *(f"<{number}>" for number in range(77, VOCABULARY))]
PROMPTS = ["".join(np.random.default_rng(length).choice(TOKENS[17:43], length)) for length in (300, 5)]


def seeded_model(architecture, width, hidden, heads, kv_heads, size):
    import transformers

    sizes = {"hidden_size": width, "intermediate_size": hidden, "num_hidden_layers": LAYERS, "vocab_size": VOCABULARY}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": size}
    sizes |= {"max_position_embeddings": CONTEXT, "rms_norm_eps": EPS, "tie_word_embeddings": True}
    rope = {"rope_type": "default", "rope_theta": BASE}
    config = transformers.AutoConfig.for_model(architecture, rope_parameters=rope, **sizes)
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
    for weights in model.parameters():
        weights.uniform_(0.5, 1.5) if weights.ndim == 1 else weights.normal_(std=weights.shape[1] ** -0.5)
    return model


def q4_k_m(name, depth):
    """As llama.cpp chooses. Where rows are no whole blocks of 256, it falls back on blocks of 32."""
    is_fine = name.endswith(("token_embd", "0.attn_v", "0.ffn_down"))
    return ("Q4_K", "Q6_K")[is_fine] if depth % 256 == 0 else ("Q5_0", "Q8_0")[is_fine]


def quantized(model, path, architecture, width, hidden, heads, kv_heads, size):
    """Writes the file, and gives the model the weights that are in it."""
    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, LAYERS), {}
    for seed, (name, weights) in enumerate(model.named_parameters()):
        name = names.get_name(name.removesuffix(".weight"))
        kind = "F32" if weights.ndim == 1 else q4_k_m(name, weights.shape[1])
        data = small_blocks(kind, *weights.shape, seed) if kind.endswith("_K") else stored(kind, weights.cpu())[1]
        weights.copy_(torch.from_numpy(gguf.quants.dequantize(data, gguf.GGMLQuantizationType[kind])))
        is_permuted = architecture == "llama" and name.endswith(("_q", "_k"))
        tensors[name] = kind, side_by_side(data, size) if is_permuted else data
    fields = {"block_count": LAYERS, "embedding_length": width, "feed_forward_length": hidden}
    fields |= {"attention.head_count": heads, "attention.head_count_kv": kv_heads, "attention.key_length": size}
    fields |= {"attention.layer_norm_rms_epsilon": EPS, "rope.freq_base": BASE, "context_length": CONTEXT}
    return write_gguf(path, architecture, fields | tokenizer_fields(), tensors)


def tokenizer_fields():
    own = {"model": "gpt2", "pre": "gpt-2", "tokens": TOKENS, "merges": ["a b", "c d"], "add_bos_token": False}
    template = "{{ messages[0].content }}A"
    return {f"tokenizer.ggml.{key}": value for key, value in own.items()} | {"tokenizer.chat_template": template}


@pytest.mark.parametrize("form", ["folder", "Q4_K_M"])
@pytest.mark.parametrize("name", MODELS)
def test_the_command_and_its_logits(device, name, form, tmp_path, capsys):
    chat, model = importlib.import_module("llama.chat"), seeded_model(*MODELS[name])
    if form == "folder":
        model.bfloat16().save_pretrained(source := tmp_path / "model")
        chat.load_tokenizer(write_gguf(tmp_path / "words.gguf", "llama", tokenizer_fields(), {})).save_pretrained(
            source
        )
        model = type(model).from_pretrained(source, dtype=torch.float32).cuda().requires_grad_(False)
    else:
        source = quantized(model, tmp_path / "model.gguf", *MODELS[name])
    prompts = [[TOKENS.index(letter) for letter in prompt + "A"] for prompt in PROMPTS]

    for count in 1, 2:
        chat.main([str(source), *PROMPTS[:count], "--tokens=20", "--temperature=0", "--device", device])
        for prompt, answer in zip(prompts[:count], capsys.readouterr().out.split(), strict=True):
            made = [TOKENS.index(piece) for piece in re.findall(r"<\d+>|ab|cd|.", answer)]
            want = model(torch.tensor([prompt + made[:-1]]).cuda()).logits[0, len(prompt) - 1 :]
            assert len(made) == 20 and (want.amax(1) - want[range(20), made]).max() < 0.1 * want.std()

        engine = Engine(load(source, device), count)
        engine.start(prompts[:count])
        engine.step(Sampler(temperature=0))()
        for prompt, logits in zip(prompts[:count], engine.logits.cpu().numpy(), strict=True):
            assert distance(logits, model(torch.tensor([prompt]).cuda()).logits[0, -1].cpu().numpy()) < 0.03

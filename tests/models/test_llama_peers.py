"""The engine of examples/llama/ against `transformers` and llama.cpp, on `cpu`. These run only under `-m download`."""

import importlib
import json
import shutil
import subprocess

import gguf
import numpy as np
import pytest
from support.llama import FEW_ROWS, VOCABULARY, Tiny, distance, side_by_side, stored, write_gguf

torch = pytest.importorskip("torch")

from llama.checkpoint import load, locate  # noqa: E402
from llama.engine import Engine, Sampler  # noqa: E402
from llama.model import Error  # noqa: E402

pytestmark = [pytest.mark.download, pytest.mark.filterwarnings("ignore::phobos.PerformanceWarning")]
needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-debug"), reason="needs llama.cpp's programs on PATH")
NAME, TEXT = "HuggingFaceTB/SmolLM2-135M-Instruct", "Alan Turing thought that computers would"
LONG_TEXT = (
    "The harbour town woke slowly in winter. Fishermen mended their nets by lamplight, the baker carried the first "
    "loaves up the hill, and the ferry waited at the pier for the fog to lift. By nine o'clock the children had "
    "gathered outside the school, stamping their feet against the cold, and their teacher came out to ring the"
)


@pytest.fixture
def chat():
    """Not imported with this file, since it imports `transformers`."""
    return importlib.import_module("llama.chat")


def our_logits(source, prompt, dtype=None, repack=True):
    engine = Engine(load(source, repack=repack), context=128, dtype=dtype)
    engine.start([prompt])
    engine.step(Sampler(temperature=0))()
    return engine.logits[0].numpy()


def logits_of_transformers(source, prompt):
    import transformers

    with torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        return model(torch.tensor([prompt])).logits[0, -1].numpy()


def run_llama_cpp(path, text):
    """Its tokens for the text, and the logits after the last."""
    command = ["llama-debug", "-m", path, "-p", text, "-c", "128", "-t", "1", "--no-warmup", "--save-logits"]
    subprocess.run([*command, "--logits-output-dir", path.parent], check=True, capture_output=True)
    tokens = np.fromfile(path.with_name(f"llamacpp-{path.stem}-tokens.bin"), np.int32)
    return tokens.tolist(), np.fromfile(path.with_name(f"llamacpp-{path.stem}.bin"), np.float32)


def test_the_real_model_gives_what_transformers_gives(chat):
    prompt = chat.encode(chat.load_tokenizer(NAME), TEXT, raw=True)
    np.testing.assert_allclose(our_logits(NAME, prompt, torch.float32), logits_of_transformers(NAME, prompt), atol=2e-3)


@pytest.mark.parametrize("architecture", ["llama", "qwen3"])
def test_a_folder_of_shards_with_the_scaled_frequencies_of_llama_3(architecture, tmp_path):
    import transformers

    rope = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 32}
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"head_dim": 32, "num_hidden_layers": 2, "vocab_size": VOCABULARY, "max_position_embeddings": 256}
    rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(architecture, rope_parameters=rope, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        parameter.data.normal_(float(parameter.ndim == 1), 0.15)
    model.save_pretrained(tmp_path, max_shard_size="200KB")
    prompt = list(range(3, 43))
    assert distance(our_logits(tmp_path, prompt, torch.float32), logits_of_transformers(tmp_path, prompt)) < 1e-4

    shard = next(tmp_path.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(Error, match="is cut off"):
        load(tmp_path)


def with_tokenizer(tiny):
    """Its tokens are the characters from `0` on, one merge and an end."""
    tokens = [*map(chr, range(48, 46 + VOCABULARY)), "ab", "<end>"]
    own = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": tokens,
        "merges": ["a b"],
        "token_type": [1] * len(tokens[1:]) + [3],
    }
    own |= {"bos_token_id": VOCABULARY - 1, "eos_token_id": VOCABULARY - 1, "add_bos_token": False}
    tiny.fields |= {f"tokenizer.ggml.{key}": value for key, value in own.items()}
    return tiny


@needs_llama_cpp
@pytest.mark.parametrize("architecture", ["llama", "qwen3"])
def test_a_tiny_file_in_parts_means_what_it_does_to_llama_cpp(architecture, tmp_path):
    path = with_tokenizer(Tiny(architecture, layers=2)).write(tmp_path)
    prompt, want = run_llama_cpp(path, "Somelettersthatfillupaprompt")
    command = ["llama-gguf-split", "--split-max-tensors", "16", path, tmp_path / "part"]
    subprocess.run(command, check=True, capture_output=True)
    assert distance(our_logits(tmp_path / "part-00001-of-00002.gguf", prompt), want) < 5e-3


def test_the_command_answers_a_batch_through_the_chat_template(chat, tmp_path, capsys):
    tiny = with_tokenizer(Tiny(output="F16"))
    tiny.fields["tokenizer.chat_template"] = "{% for m in messages %}{{ m.role[0] + m.content }}<end>{% endfor %}A"
    path = tiny.write(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("another model's")
    tokenizer, answers = chat.load_tokenizer(path), []
    for text in ["sHi<end>uab<end>A", "sHi<end>uHello<end>A"]:
        tokens = tokenizer.encode(text)
        for _ in range(3):
            tokens.append(int(tiny.logits(tokens).argmax()))
        answers.append(tokenizer.decode(tokens[-3:]))
    chat.main([str(path), "ab", "Hello", "--system=Hi", "--tokens=3", "--temperature=0", "--device=cpu"])
    printed = capsys.readouterr()
    assert printed.out.split() == answers and "20 tokens of prompt" in printed.err and "tokens a second" in printed.err


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """The real model as llama.cpp's converter writes it, which conda-forge does not ship."""
    import safetensors.torch

    config, tokenizer = (
        json.loads(locate(NAME, f"{name}.json").read_text("utf-8")) for name in ("config", "tokenizer")
    )
    layers, heads, size = config["num_hidden_layers"], config["num_attention_heads"], 64
    fields = {"block_count": layers, "context_length": config["max_position_embeddings"], "rope.dimension_count": size}
    fields |= {"embedding_length": config["hidden_size"], "feed_forward_length": config["intermediate_size"]}
    fields |= {"attention.head_count": heads, "attention.head_count_kv": config["num_key_value_heads"]}
    fields |= {
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "rope.freq_base": float(config["rope_theta"]),
    }
    tokens = sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get)
    controls = {added["content"] for added in tokenizer["added_tokens"]}
    own = {
        "model": "gpt2",
        "pre": "smollm",
        "tokens": tokens,
        "token_type": [3 if t in controls else 1 for t in tokens],
    }
    own |= {"merges": [m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]]}
    own |= {"bos_token_id": config["bos_token_id"], "eos_token_id": config["eos_token_id"], "add_bos_token": False}
    fields |= {f"tokenizer.ggml.{key}": value for key, value in own.items()}

    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers), {}
    for name, data in safetensors.torch.load_file(locate(NAME, "model.safetensors")).items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            data = side_by_side(data, size)
        own = stored("F32", data.float().numpy()) if data.ndim == 1 else ("BF16", data.view(torch.uint8).numpy())
        tensors[names.get_name(name.removesuffix(".weight"))] = own
    return write_gguf(tmp_path_factory.mktemp("gguf") / "BF16.gguf", "llama", fields, tensors)


@needs_llama_cpp
@pytest.mark.parametrize("kind", ["Q8_0", "Q4_K_M"])
def test_a_file_that_llama_cpp_quantized_gives_its_logits(chat, converted, kind):
    """llama.cpp rounds the activations to 8 bits beside quantized weights, but not once those are widened to f16."""
    path, widened = converted.with_stem(kind), converted.with_stem(f"{kind}-widened")
    for files in (converted, path, kind), (path, widened, "F16"):
        subprocess.run(["llama-quantize", "--allow-requantize", *files, "1"], check=True, capture_output=True)
    (prompt, theirs), (_, exact), (_, unquantized) = (run_llama_cpp(file, TEXT) for file in (path, widened, converted))
    assert chat.encode(chat.load_tokenizer(path), TEXT, raw=True) == prompt
    assert distance(our_logits(path, prompt, repack=False), exact) < 5e-3
    ours = our_logits(path, prompt)
    assert distance(ours, theirs) < 2 * distance(theirs, unquantized) and ours.argmax() == theirs.argmax()
    assert distance(ours, exact) < distance(theirs, exact)


@needs_llama_cpp
def test_a_prompt_that_is_long_enough_to_widen_its_weights(converted):
    path = converted.with_stem("long")
    subprocess.run(["llama-quantize", converted, path, "Q4_K_M", "1"], check=True, capture_output=True)
    (prompt, theirs), (_, unquantized) = (run_llama_cpp(file, LONG_TEXT) for file in (path, converted))
    ours = our_logits(path, prompt)
    assert len(prompt) > FEW_ROWS + 1 and distance(ours, theirs) < distance(theirs, unquantized) / 2

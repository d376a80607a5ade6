"""The engine of examples/llama/, on tiny seeded models against NumPy."""

import numpy as np
import pytest
from support.arrays import assert_close
from support.llama import CONTEXT, VOCABULARY, Tiny, in_8_bits

torch = pytest.importorskip("torch")

from llama import engine as engines  # noqa: E402
from llama.checkpoint import load  # noqa: E402
from llama.engine import Engine, Sampler  # noqa: E402
from llama.linear import Linear  # noqa: E402
from llama.model import Error  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::phobos.PerformanceWarning")
GREEDY = Sampler(temperature=0)


def prompts_of(*lengths):
    return [np.random.default_rng(length).integers(0, VOCABULARY, length).tolist() for length in lengths]


def check_generation(tiny, folder, device, prompts, count, tolerance, sampler=GREEDY):
    """Each step's logits are the reference's for the tokens so far, and the token drawn is among their best."""
    engine = Engine(load(tiny.write(folder), device), len(prompts))
    engine.start(prompts)
    for _ in range(count):
        engine.step(sampler)()
        for prompt, logits, token in zip(prompts, engine.logits.cpu().numpy(), engine.tokens.tolist(), strict=True):
            assert_close(logits, tiny.logits(prompt), tolerance)
            assert token in np.argsort(-logits)[: sampler.top_k if sampler.temperature else 1]
            prompt.append(token)


def test_a_tiny_llama(device, tmp_path):
    check_generation(Tiny(), tmp_path, device, prompts_of(21), 2, 1e-2, Sampler(top_k=4))


@pytest.mark.on("cpu", "cuda")
@pytest.mark.parametrize("repack", [False, True], ids=["decoded", "in 8 bits"])
def test_a_batch_of_qwen3_from_a_file_of_mixed_types(device, tmp_path, repack):
    """The longest prompt has its weights widened."""
    tiny = Tiny("qwen3", "Q4_K", 1, 256, 8, attn_k="Q8_0", attn_v="Q6_K", ffn_down="Q5_K", output="Q5_0")
    engine = Engine(load(tiny.write(tmp_path), device, repack), 3, dtype=torch.float32 if repack else None)
    engine.start(prompts := prompts_of(70, 1, 6))
    engine.step(GREEDY)()
    for prompt, logits in zip(prompts, engine.logits.cpu().numpy(), strict=True):
        assert_close(logits, tiny.logits(prompt, repack), 2e-2)


@pytest.mark.on("sim", "cuda")
def test_many_rows_meet_widened_weights(device, tmp_path):
    tiny = Tiny(kind="F16", ffn_down="Q6_K")
    engine = Engine(load(tiny.write(tmp_path), device), dtype=torch.float32)
    x, y = np.random.default_rng(0).standard_normal((70, 256), np.float32), engine.zeros(70, 64)
    linear, down, weights = Linear(engine), engine.model.layers[0].down, tiny.weights("blk.0.ffn_down")
    quants, steps = (array.cpu().numpy() for array in linear.widened(down, 256))
    np.testing.assert_allclose(steps[0], np.abs(weights).max(1) / 127, rtol=1e-6)
    assert np.abs(quants - weights / steps.T).max() < 0.5001  # these weights often lie halfway
    linear(y.new_tensor(x), [down], y)
    assert_close(y.cpu().numpy(), in_8_bits(x, 256) @ (quants * steps.T).T, 1e-5)


@pytest.mark.on("cpu", "cuda")
def test_a_long_prompt_goes_in_chunks_and_its_cache_is_dealt_out(device, tmp_path, monkeypatch):
    monkeypatch.setattr(engines, "PROMPT_CHUNK", 64)
    monkeypatch.setattr(engines.Tiles, "parts", lambda *_: 3)
    monkeypatch.setattr(engines.Tiles, "token", lambda *_: {"BC": 32})
    check_generation(Tiny(layers=2, heads=6, ffn_up="F32"), tmp_path, device, prompts_of(96, 31), 2, 1e-2)


@pytest.mark.on("cpu", "cuda")
@pytest.mark.parametrize(("top_k", "top_p", "kept"), [(4, 1.0, 4), (4, 0.62, 2), (0, 0.62, 3)])
def test_the_draws_follow_the_kept_probabilities(device, tmp_path, monkeypatch, top_k, top_p, kept):
    monkeypatch.setattr(engines, "LOGITS_CHUNK", 32)
    engine, favourites = Engine(load(Tiny().write(tmp_path), device), batch=100, context=1), [74, 3, 40, 4, 41]
    probabilities = np.array([0.35, 0.25, 0.2, 0.1, 0.09])
    engine.logits[:] = -30.0
    engine.logits[:, favourites] = engine.logits.new_tensor(0.5 * np.log(probabilities) - 9)
    drawn = []
    for _ in range(2):
        engine.sample(Sampler(0.5, top_k, top_p, seed=1))
        drawn.append(engine.tokens.tolist())
    assert set(np.ravel(drawn)) == set(favourites[:kept]) and engine.positions.tolist() == [2] * 100
    shares = [np.mean(np.array(drawn) == token) for token in favourites[:kept]]
    np.testing.assert_allclose(shares, probabilities[:kept] / probabilities[:kept].sum(), atol=0.07)
    assert drawn[0] != drawn[1]


@pytest.mark.on("cpu", "cuda")
def test_a_sequence_ends_at_a_stop_token_or_with_a_full_context(device, tmp_path):
    tiny, prompts = Tiny(output="F16"), prompts_of(2, 7, 3)
    answers = [list(prompt) for prompt in prompts]
    for answer in answers * 4:
        answer.append(int(tiny.logits(answer).argmax()))
    tiny.fields["tokenizer.ggml.eot_token_id"] = answers[2][4]
    steps = list(Engine(load(tiny.write(tmp_path), device), 3, context=8).generate(prompts, 4, GREEDY))
    got = [[step[sequence] for step in steps if sequence in step] for sequence in range(3)]
    assert got == [answers[0][2:], answers[1][7:9], answers[2][3:4]]


@pytest.mark.parametrize("size", [3, 30, 400, 1000, -1])
def test_a_file_that_is_cut_off(tmp_path, size):
    path = Tiny().write(tmp_path)
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(Error, match="is not a GGUF file" if size == 3 else r"tiny.gguf is cut off"):
        load(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda m: setattr(m, "architecture", "gemma3"),
            "the architecture `gemma3`, but this engine runs only llama, qwen3",
        ),
        (lambda m: m.fields.update({"rope.scaling.type": "yarn"}), "the RoPE scaling `yarn`"),
        (lambda m: m.fields.pop("block_count"), "does not give its `block_count`"),
        (
            lambda m: m.fields.update(feed_forward_length=32),
            r"is \[256, 64\], but the model's sizes make it \[32, 64\]",
        ),
        (lambda m: m.tensors.update(output=("I8", np.ones((75, 64), np.int8))), "the type I8, which Phobos does not"),
        (lambda m: m.tensors.pop("blk.0.ffn_up"), "lacks the tensor `blk.0.ffn_up`"),
        (lambda m: m.tensors.update({"blk.0.attn_q.bias": m.tensors["output_norm"]}), "the tensor `blk.0.attn_q.bias`"),
    ],
)
def test_a_model_that_the_engine_would_get_wrong_is_refused(tmp_path, change, message):
    change(tiny := Tiny())
    with pytest.raises(Error, match=message):
        load(tiny.write(tmp_path))


def test_prompts_and_settings_that_are_refused(tmp_path):
    model = load(Tiny().write(tmp_path))
    for attempt, message in [
        (lambda: Engine(model, context=8).start(prompts_of(9)), "9 tokens, but the context holds 8; .* up to 160"),
        (lambda: Engine(model).start([[]]), "the prompt is empty"),
        (lambda: Engine(model).start([[VOCABULARY]]), "has token 75"),
        (lambda: Engine(model, context=CONTEXT + 1), "a context of 1 to 160 tokens"),
        (lambda: Sampler(temperature=-1), "temperature"),
        (lambda: Sampler(top_k=-1), "top-k"),
        (lambda: Sampler(top_p=1.5), "top-p"),
    ]:
        with pytest.raises(Error, match=message):
            attempt()

"""The command: text to tokens by the model's own tokenizer and chat template, and tokens to text as they come."""

import argparse
import random
import sys
import tempfile
import time
import warnings
from pathlib import Path

import jinja2
import torch
import transformers
from tokenizers.decoders import DecodeStream

import phobos

from .checkpoint import is_gguf, load
from .engine import Engine, Sampler
from .model import Error

TYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32}


def parser():
    parser = argparse.ArgumentParser(
        "llama", description="Generate text with a Llama or Qwen3 model, on Phobos kernels."
    )
    add = parser.add_argument
    add("model", help="a GGUF file, a folder, or a name on huggingface.co")
    add("prompts", nargs="+", metavar="prompt", help="several are answered as one batch")
    add("--system", metavar="TEXT", help="a system message")
    add("--raw", action="store_true", help="continue the text as it is, without the chat template")
    add("--tokens", type=int, default=256, help="the most to generate for a prompt (default: %(default)s)")
    add("--context", type=int, help="the tokens that the cache holds (default: 4096, or the model's limit if lower)")
    add("--temperature", type=float, default=Sampler.temperature, help="0 is greedy (default: %(default)s)")
    add("--top-k", type=int, default=Sampler.top_k, help="0 sets no limit (default: %(default)s)")
    add("--top-p", type=float, default=Sampler.top_p, help="(default: %(default)s)")
    add("--seed", type=int, default=random.getrandbits(31), help="(default: a random one)")
    add("--type", choices=TYPES, help="of the activations and the cache (default: the fastest for the weights)")
    add("--no-repack", dest="repack", action="store_false", help="never round activations to 8 bits, which is slower")
    add("--device", default="cuda" if phobos.gpu_count() else "cpu", help="(default: %(default)s)")
    return parser


def load_tokenizer(source):
    try:
        if not is_gguf(source):
            return transformers.AutoTokenizer.from_pretrained(source)
        with tempfile.TemporaryDirectory() as empty:  # the file's own folder may hold another model's tokenizer
            return transformers.PreTrainedTokenizerFast.from_pretrained(empty, gguf_file=str(Path(source).resolve()))
    except (KeyError, OSError, TypeError, ValueError) as error:
        raise Error(f"{source} has no tokenizer that `transformers` can read: {str(error).splitlines()[0]}") from None


def encode(tokenizer, prompt, system=None, raw=False):
    """A base model has no template, and continues the text."""
    try:
        f"{prompt}{system}".encode()
    except UnicodeEncodeError:
        raise Error("the prompt is not valid text in this terminal's encoding") from None
    if raw or not tokenizer.chat_template:
        if system is not None:
            raise Error("a system message needs a chat template, and none is in use")
        return tokenizer.encode(prompt, verbose=False)
    messages = [] if system is None else [{"role": "system", "content": system}]
    messages.append({"role": "user", "content": prompt})
    try:
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    except jinja2.TemplateError as error:
        raise Error(f"the model's chat template refuses these messages: {error}") from None
    return tokenizer.encode(text, add_special_tokens=False, verbose=False)


def stream(tokenizer, steps, batch):
    """Prints the first answer as it comes, and the others after it. Gives the time and the size of each step."""
    decoders = [DecodeStream(skip_special_tokens=True) for _ in range(batch)]  # these wait for whole characters
    answers, log = [""] * batch, []
    for fresh in steps:
        log.append((time.perf_counter(), len(fresh)))
        for sequence, token in fresh.items():
            piece = decoders[sequence].step(tokenizer.backend_tokenizer, token) or ""
            answers[sequence] += piece
            if sequence == 0:
                print(piece, end="", flush=True)
    print("", *answers[1:], sep="\n\n")
    return log


def main(arguments=None):
    options = parser().parse_args(arguments)
    warnings.simplefilter("ignore", phobos.PerformanceWarning)  # they are for a kernel's author
    sampler = Sampler(options.temperature, options.top_k, options.top_p, options.seed)
    if options.tokens < 1:
        raise Error(f"--tokens is 1 or more, not {options.tokens}")
    model = load(options.model, options.device, options.repack)
    tokenizer = load_tokenizer(options.model)
    prompts = [encode(tokenizer, prompt, options.system, options.raw) for prompt in options.prompts]
    engine = Engine(model, len(prompts), options.context, TYPES.get(options.type))

    began = time.perf_counter()
    log = stream(tokenizer, engine.generate(prompts, options.tokens, sampler), len(prompts))
    times, counts = [at for at, _ in log] or [time.perf_counter()], [count for _, count in log]
    report = f"{sum(map(len, prompts))} tokens of prompt in {times[0] - began:.2f} s; {sum(counts)} generated"
    if len(log) > 1:
        report += f", at {sum(counts[1:]) / (times[-1] - times[0]):.2f} tokens a second"
    if max(map(len, prompts)) + len(log) > engine.context:
        report += "; the context is full"
    print(report, file=sys.stderr)

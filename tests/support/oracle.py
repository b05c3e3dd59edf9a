"""What "exact" means: `transformers` in fp32, fed the same tokens."""

import functools
import json
import random
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

TOLERANCE = 2e-3


def random_prompt(length, seed=0):
    rng = random.Random(f"{length}/{seed}")
    return [rng.randrange(3, 1000) for _ in range(length)]


def model_class(folder):
    wrapped = "text_config" in json.loads(Path(folder, "config.json").read_text())
    return AutoModelForImageTextToText if wrapped else AutoModelForCausalLM


@functools.lru_cache(maxsize=4)
def _model(folder):
    config = AutoConfig.from_pretrained(folder)
    # The scan's chunk doesn't change its result, and transformers' cost grows with its square.
    for key in ("chunk_size", "mamba_chunk_size"):
        if hasattr(config, key):
            setattr(config, key, 16)
    return model_class(folder).from_pretrained(folder, config=config, dtype=torch.float32).eval()


def reference_logits(folder, prompt, output):
    """[len(output), vocabulary]: those that each output token was drawn from."""
    return _logits(folder, (*prompt, *output[:-1]), len(output)).clone()


@functools.lru_cache(maxsize=64)
@torch.no_grad()
def _logits(folder, tokens, count):
    output = _model(folder)(torch.tensor([tokens]), use_cache=False, logits_to_keep=count)
    return output.logits[0, -count:]


def reference_logprobs(folder, prompt, output):
    return reference_logits(folder, prompt, output).log_softmax(-1)


def logprob_error(folder, prompt, output, logprobs):
    expected = reference_logprobs(folder, prompt, output)[range(len(output)), output]
    return (expected - torch.tensor(logprobs)).abs().max().item()


def assert_exact(folder, prompt, output, logprobs, greedy=True):
    """Each log-probability matches, and a greedy token is the best one or in a near-tie with it."""
    assert len(output) == len(logprobs) > 0
    table = reference_logprobs(folder, prompt, output)
    expected = table[range(len(output)), output]
    error = (expected - torch.tensor(logprobs)).abs().max().item()
    assert error <= TOLERANCE, f"log-probabilities are off by {error} ({len(prompt)}-token prompt)"
    if greedy:
        assert (table.amax(-1) - expected).max().item() <= TOLERANCE, "a token isn't the likeliest"

"""What each precision costs SmolLM2-135M in quality, and what it gains in speed.

Run `python -m benchmarks.quantization` from a checkout. The engines take turns at each timing, so a
change in the machine's speed affects them all.
"""

import argparse
import statistics
import time
from contextlib import ExitStack, closing
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerFast
from transformers.utils import logging

from baton.engine.engine import Engine
from baton.engine.step import Scores
from baton.sampling.params import Sample, SamplingParams
from benchmarks.spread import spread
from tests.support.engine import Driver, make_engine
from tests.support.models import smollm

SETTINGS = {
    "16-bit": {},
    "fp32 products": dict(dtype="bfloat16", kv_cache_dtype="float16"),
    "int8": dict(quantization="int8"),
    "FP8 cache": dict(kv_cache_dtype="fp8"),
}
PASSAGE, PROMPT, OUTPUT = 512, 32, 128


def passages(text: str, count: int) -> list[list[int]]:
    """Spread evenly over the text."""
    tokens = PreTrainedTokenizerFast.from_pretrained(smollm()).encode(text, verbose=False)
    spacing = len(tokens) // count
    if spacing < PASSAGE:
        raise SystemExit(f"The text has {len(tokens)} tokens, and {count * PASSAGE} are needed")
    return [tokens[index * spacing :][:PASSAGE] for index in range(count)]


@torch.no_grad()
def fp32_scores(model: PreTrainedModel, passage: list[int]) -> tuple[Tensor, Tensor]:
    """For each token but the first, its log-probability and the likeliest token in its place."""
    table = model(torch.tensor([passage[:-1]]), use_cache=False).logits[0].log_softmax(1)
    return table[range(len(table)), passage[1:]], table.argmax(1)


class Scorer(Driver):
    def deliver_scores(self, scores: Scores) -> None:
        self._scored += scores.samples

    def scores(self, passage: list[int]) -> tuple[Tensor, Tensor]:
        self._scored: list[Sample] = []
        params = SamplingParams(prompt_logprobs=1, prompt_length=len(passage))
        self.submit(str(len(self.samples)), passage, 1, params)
        self.drain()
        logprobs = torch.tensor([sample.logprob for sample in self._scored])
        return logprobs, torch.tensor([sample.top[0][0] for sample in self._scored])


def stacked(scores: list[tuple[Tensor, Tensor]]) -> list[Tensor]:
    return [torch.stack(each) for each in zip(*scores, strict=True)]


def compare_quality(engines: dict[str, Engine], texts: list[list[int]]) -> None:
    model = AutoModelForCausalLM.from_pretrained(smollm(), dtype=torch.float32).eval()
    exact, likeliest = stacked([fp32_scores(model, passage) for passage in texts])
    print(f"\n{exact.numel()} tokens in {len(texts)} passages")
    print(f"{'':<14}perplexity  over fp32's (standard error)  same top token  error: mean, largest")
    print(f"{'fp32':<14}{(-exact.mean()).exp():>10.3f}")
    for name, engine in engines.items():
        logprobs, chosen = stacked(list(map(Scorer(engine).scores, texts)))
        losses, errors = (exact - logprobs).mean(1), (exact - logprobs).abs()
        error = losses.std() / len(texts) ** 0.5
        print(
            f"{name:<14}{(-logprobs.mean()).exp():>10.3f}{losses.mean().expm1():>+13.2%} "
            f"({error:.2%}){(chosen == likeliest).float().mean():>25.2%}"
            f"{errors.mean():>13.4f}{errors.max():>9.3f}"
        )


def tokens_per_second(engine: Engine, prompt: list[int], count: int) -> tuple[float, float]:
    """Of one stream: its prompt's tokens, and then those after its first."""
    driver = Driver(engine)
    driver.submit("stream", prompt, count, SamplingParams())
    start = time.perf_counter()
    while not driver.samples["stream"]:
        driver.step()
    first = time.perf_counter()
    driver.drain()
    return len(prompt) / (first - start), (count - 1) / (time.perf_counter() - first)


def compare_speed(engines: dict[str, Engine], passage: list[int], rounds: int) -> None:
    decodes, prefills = ({name: [] for name in engines} for _ in range(2))
    for index in range(rounds):
        for name in list(engines)[:: -1 if index % 2 else 1]:
            decodes[name].append(tokens_per_second(engines[name], passage[:PROMPT], OUTPUT)[1])
            prefills[name].append(tokens_per_second(engines[name], passage, 1)[0])
    titles = f"One stream, {PROMPT} in, {OUTPUT} out", f"One prompt of {PASSAGE}"
    for title, rates in zip(titles, (decodes, prefills), strict=True):
        print(f"\n{title}: tokens/s, and over 16-bit's (quartiles)")
        for name, own in rates.items():
            ratios = [rate / base for rate, base in zip(own, rates["16-bit"], strict=True)]
            print(f"{name:<14}{statistics.median(own):>10.1f}    {spread(ratios)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="by default, Python's language reference")
    parser.add_argument("--passages", type=int, default=16, help="0 skips the quality")
    parser.add_argument("--rounds", type=int, default=9, help="0 skips the speed")
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    logging.disable_progress_bar()
    manual = "\n".join(dict.fromkeys(topics.values()))
    text = options.text.read_text(encoding="utf-8") if options.text else manual
    texts = passages(text, max(options.passages, 1))
    shared = dict(dtype="auto", threads=options.threads, max_num_seqs=1, max_model_len=2 * PASSAGE)
    with ExitStack() as stack:
        engines = {}
        for name, changes in SETTINGS.items():
            engines[name] = stack.enter_context(closing(make_engine(smollm(), **shared | changes)))
            engines[name].warm_up()
        if options.rounds:
            compare_speed(engines, texts[0], options.rounds)
        if options.passages:
            compare_quality(engines, texts)


if __name__ == "__main__":
    main()

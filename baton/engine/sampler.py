"""Sampling as a function of seed, position and logits, and its log-probabilities."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from baton.kernels.interface import Kernels, SamplingBatch
from baton.kernels.upload import to_device
from baton.sampling.logits_processor import LogitsProcessor
from baton.sampling.params import Fault, Sample, SamplingParams

_COLDEST = 1e-6  # Below this a temperature is greedy in all but name, and its inverse overflows.
_NOT_FINITE = Fault(
    "model",
    "the model's logits for this request aren't finite; if its keys or values overflow a float16 "
    "cache, serve it with --kv-cache-dtype bfloat16",
)


def _scramble(words: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's output function (Steele, Lea and Flood)."""
    words = words + np.uint64(0x9E3779B97F4A7C15)
    words = (words ^ words >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ words >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return words ^ words >> np.uint64(31)


def sampling_batch(
    params: Sequence[SamplingParams], positions: ArrayLike, vocab_size: int
) -> SamplingBatch:
    seeds = np.array([one.seed for one in params], np.uint64)
    keys = _scramble(_scramble(seeds) ^ np.array(positions, np.uint64))
    temperature = np.array([one.temperature for one in params], np.float32)
    return SamplingBatch(
        temperature=np.where(temperature < _COLDEST, np.float32(0), temperature),
        top_k=np.array([min(one.top_k or vocab_size, vocab_size) for one in params], np.int64),
        top_p=np.array([one.top_p for one in params], np.float32).clip(min=1e-30),
        keys=keys.view(np.uint32).reshape(-1, 2),
    )


@dataclass(frozen=True, slots=True)
class Sampled:
    """Tokens and what was asked about them, on their way to the host."""

    counts: Sequence[int | None]
    """For each row, how many alternatives to report."""
    faults: dict[int, Fault]
    tokens: Tensor
    best_logits: Tensor
    logprobs: list[Tensor]
    """For the rows that asked: their own log-probabilities, the top values, and the top tokens."""

    def read(self) -> list[Sample]:
        """Call once the device has finished the step."""
        tokens, best = self.tokens.tolist(), self.best_logits.tolist()
        reports = zip(*(tensor.tolist() for tensor in self.logprobs), strict=True)
        samples = []
        for row, (token, count) in enumerate(zip(tokens, self.counts, strict=True)):
            fault = self.faults.get(row) if math.isfinite(best[row]) else _NOT_FINITE
            if count is None:
                samples.append(Sample(token, fault=fault))
            else:
                logprob, values, ids = next(reports)
                top = tuple(zip(ids, values, strict=True))[:count]
                samples.append(Sample(token, logprob, top, fault))
        return samples


def report(
    logits: Tensor, tokens: Tensor, counts: Sequence[int | None], faults: dict[int, Fault]
) -> Sampled:
    to_host = partial(Tensor.to, device="cpu", non_blocking=True)
    best = logits.amax(-1)  # A row's maximum is NaN if any of it is.
    sampled = Sampled(counts, faults, to_host(tokens), to_host(best), [])
    if asked := {row: count for row, count in enumerate(counts) if count is not None}:
        if len(asked) < len(counts):
            rows = to_device(np.array(list(asked)), logits.device)
            logits, tokens = logits[rows], tokens[rows]
        logprobs = logits.log_softmax(-1)
        own = logprobs.gather(1, tokens[:, None]).flatten()
        top = logprobs.topk(min(max(asked.values()), logits.shape[1]))
        sampled.logprobs.extend(map(to_host, (own, top.values, top.indices)))
    return sampled


def sample(
    kernels: Kernels, logits: Tensor, params: Sequence[SamplingParams], batch: SamplingBatch
) -> tuple[Tensor, Sampled]:
    """Returns the tokens on the device too, where the next step finds them."""
    processed = logits
    faults: dict[int, Fault] = {}
    processors = {row: one.processor for row, one in enumerate(params) if one.processor}
    if processors:
        processed = logits.clone()
        _edit(processed, processors)
        faults = _mask(processed, processors)
    if any(one.min_p for one in params):
        gaps = [one.temperature * math.log(one.min_p) if one.min_p else -math.inf for one in params]
        floors = processed.amax(-1) + to_device(np.array(gaps, np.float32), logits.device)
        processed = processed.masked_fill(processed < floors[:, None], -torch.inf)
    tokens = kernels.sample(processed, batch)
    return tokens, report(logits, tokens, [one.logprobs for one in params], faults)


def _edit(logits: Tensor, processors: dict[int, LogitsProcessor]) -> None:
    tables = [(row, *processor.edits()) for row, processor in processors.items()]
    places = np.concatenate([row * logits.shape[1] + tokens for row, tokens, _ in tables])
    if len(places):
        index = to_device(places, logits.device)
        edits = to_device(np.concatenate([edits for _, _, edits in tables]), logits.device)
        bias, repetition, penalty = edits.T
        values = logits.view(-1)[index] + bias
        values = torch.where(values > 0, values / repetition, values * repetition)
        logits.view(-1)[index] = (values - penalty).nan_to_num()


def _mask(logits: Tensor, processors: dict[int, LogitsProcessor]) -> dict[int, Fault]:
    masking = {row: one for row, one in processors.items() if one.masks}
    faults: dict[int, Fault] = {}
    if not masking:
        return faults
    vocabulary = logits.shape[1]
    words = np.empty((len(masking), -(-vocabulary // 32)), np.int32)
    for mask, (row, processor) in zip(words, masking.items(), strict=True):
        try:
            processor.fill_mask(mask)
        except ValueError as error:
            mask[:] = -1
            faults[row] = Fault("grammar", str(error))
    bits = to_device(np.uint8(1) << np.arange(8, dtype=np.uint8), logits.device)
    barred = (to_device(words.view(np.uint8), logits.device)[..., None] & bits == 0).flatten(1)
    rows = to_device(np.array(list(masking)), logits.device)
    logits[rows] = logits[rows].masked_fill_(barred[:, :vocabulary], -torch.inf)
    return faults

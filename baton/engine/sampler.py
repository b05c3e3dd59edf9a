"""Sampling as a function of seed, position and logits, and its log-probabilities."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from baton.engine.device import to_device
from baton.kernels.interface import Draws, Kernels
from baton.sampling import Sample, Sampling

_COLDEST = 1e-6  # Below this a temperature is greedy in all but name, and its inverse overflows.


def _scramble(words: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's output function (Steele, Lea and Flood)."""
    words = words + np.uint64(0x9E3779B97F4A7C15)
    words = (words ^ words >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ words >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return words ^ words >> np.uint64(31)


def make_draws(settings: Sequence[Sampling], positions: Sequence[int], vocab_size: int) -> Draws:
    seeds = np.array([one.seed for one in settings], np.uint64)
    keys = _scramble(_scramble(seeds) ^ np.array(positions, np.uint64))
    temperature = np.array([one.temperature for one in settings], np.float32)
    return Draws(
        temperature=np.where(temperature < _COLDEST, np.float32(0), temperature),
        top_k=np.array([min(one.top_k or vocab_size, vocab_size) for one in settings], np.int64),
        top_p=np.array([one.top_p for one in settings], np.float32).clip(min=1e-30),
        keys=keys.view(np.uint32).reshape(-1, 2),
    )


@dataclass(frozen=True, slots=True)
class Sampled:
    """A step's samples, on their way to the host."""

    settings: Sequence[Sampling]
    tensors: Sequence[Tensor]
    """The tokens; then for the rows that asked: log-probabilities, top values and top tokens."""

    def read(self) -> list[Sample]:
        """Call once the device has finished the step."""
        tokens, *columns = (tensor.tolist() for tensor in self.tensors)
        reports = zip(*columns, strict=True)
        samples = []
        for token, settings in zip(tokens, self.settings, strict=True):
            if settings.logprobs is None:
                samples.append(Sample(token))
            else:
                logprob, values, ids = next(reports)
                top = tuple(zip(ids, values, strict=True))[: settings.logprobs]
                samples.append(Sample(token, logprob, top))
        return samples


def sample(
    kernels: Kernels, logits: Tensor, settings: Sequence[Sampling], draws: Draws
) -> tuple[Tensor, Sampled]:
    """Returns the tokens on the device too, where the next step finds them."""
    tokens = kernels.sample(logits, draws)
    results = [tokens]
    if asked := {row: one.logprobs for row, one in enumerate(settings) if one.logprobs is not None}:
        rows = to_device(np.array(list(asked)), logits.device)
        logprobs = logits[rows].log_softmax(-1)
        results.append(logprobs.gather(1, tokens[rows, None])[:, 0])
        results += logprobs.topk(min(max(asked.values()), logits.shape[1]))
    return tokens, Sampled(settings, [result.to("cpu", non_blocking=True) for result in results])

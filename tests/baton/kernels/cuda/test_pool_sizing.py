"""The steps that size a GPU's pools take as much memory for logits as any later one."""

from dataclasses import replace

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

from baton.engine.step import Step
from baton.sampling.logits_processor import LogitsParams, LogitsProcessor, token_mask
from baton.sampling.params import SamplingParams
from tests.baton.kernels.cuda.engines import gpu_engine
from tests.support.engine import Driver
from tests.support.models import tiny
from tests.support.oracle import random_prompt

VOCAB = 1024


class Peak(TorchFunctionMode):
    """The most bytes that results held at once. Only those of a vocabulary's size count."""

    def __init__(self):
        super().__init__()
        self.bytes, self._live = 0, {}

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self._live = {one: size for one, size in self._live.items() if not one.expired()}
        if isinstance(result, torch.Tensor) and result.numel() >= VOCAB:
            storage = result.untyped_storage()
            self._live[StorageWeakRef(storage)] = storage.nbytes()
        self.bytes = max(self.bytes, sum(self._live.values()))
        return result


def record_peaks(monkeypatch, name):
    peaks, method = [], getattr(Step, name)

    def measured(*args):
        with Peak() as peak:
            result = method(*args)
        peaks.append(peak.bytes)
        return result

    monkeypatch.setattr(Step, name, measured)
    return peaks


def test_sizing_leaves_room_for_the_copies_of_the_logits(device, monkeypatch):
    sampling, scoring = (record_peaks(monkeypatch, name) for name in ("choose", "score"))
    folder = tiny("llama", num_hidden_layers=1, head_dim=128, vocab_size=VOCAB)
    edits = LogitsParams(repetition=1.2, allowed=token_mask([3, 5], VOCAB))
    params = SamplingParams(temperature=1.0, min_p=0.2, prompt_logprobs=2, prompt_length=3)
    with gpu_engine(None, False, folder) as engine:
        sized = max(sampling), max(scoring, default=0)
        sampling.clear()
        scoring.clear()
        driver = Driver(engine)
        driver.deliver_scores = lambda scores: None
        for row, logprobs in enumerate([2, 2, None, 2]):
            prompt = random_prompt(3, row)
            own = replace(params, logprobs=logprobs, processor=LogitsProcessor(edits, prompt, None))
            driver.submit(str(row), prompt, 1, own)
        driver.drain()
    copy_bytes = 4 * VOCAB * torch.float32.itemsize
    assert 2 * copy_bytes < max(sampling) <= sized[0]
    assert max(scoring) <= sized[1]

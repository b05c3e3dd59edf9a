"""Checks that a running service is exact, and that its requests really are split."""

import time
from concurrent.futures import ThreadPoolExecutor

from tests.support.oracle import assert_exact, random_prompt

EXACT = ["--dtype", "float32", "--local-prefill-tokens", 0]
COMPUTED = "baton_prompt_tokens_computed_total"
MOVED = "baton_kv_transfer_bytes_total"


def complete(service, prompt):
    options = {"temperature": 0, "logprobs": 0, "ignore_eos": True, "return_token_ids": True}
    (choice,) = service.post("/v1/completions", prompt=prompt, max_tokens=8, **options)["choices"]
    assert len(choice["token_ids"]) == 8
    return choice["token_ids"], choice["logprobs"]["token_logprobs"]


def counters(service):
    time.sleep(1.2)  # Workers' metrics may be a second old.
    return {
        **{role: service.metric(COMPUTED, role=role) for role in ("prefill", "decode")},
        **{kind: service.metric(MOVED, kind=kind) for kind in ("kv", "state")},
    }


def assert_exact_and_split(service, folder, recurrent, seed=0):
    """A seed that the service has seen would be answered from its cache."""
    prompt = random_prompt(50, seed)
    before = counters(service)
    assert_exact(folder, prompt, *complete(service, prompt))
    change = {name: value - before[name] for name, value in counters(service).items()}
    assert (change["prefill"], change["decode"]) == (49, 1)
    assert change["kv"] > 0
    assert (change["state"] > 0) == recurrent


class Exactness:
    """Needs the fixtures `service`, `recurrent` and `folder`, which holds the reference."""

    def test_one_request_is_exact_and_split(self, service, folder, recurrent):
        assert_exact_and_split(service, folder, recurrent)

    def test_twelve_at_a_time_are_exact_and_split(self, service, folder):
        lengths = [2, 3, 15, 16, 17, 18, 31, 33, 48, 65, 90, 130]
        prompts = [random_prompt(length, seed=1) for length in lengths]
        before = counters(service)
        with ThreadPoolExecutor(len(prompts)) as pool:
            answers = list(pool.map(lambda prompt: complete(service, prompt), prompts))
        for prompt, answer in zip(prompts, answers, strict=True):
            assert_exact(folder, prompt, *answer)
        after = counters(service)
        assert after["prefill"] - before["prefill"] == sum(lengths) - 12
        assert after["decode"] - before["decode"] == 12

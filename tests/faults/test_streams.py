"""Decode workers that die or hang under their streams."""

import json
import re

import grpc
import openai
import pytest

from tests.faults import host
from tests.faults.rig import GREEDY, new_prompt
from tests.router.cluster import MODEL, wait_until
from tests.support.oracle import assert_exact, random_prompt

pytestmark = pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning")

WORD = "^[a-z]{4,8}$"
SCHEMA = {
    "type": "array",
    "items": {"type": "string", "pattern": WORD},
    "minItems": 12,
    "maxItems": 12,
}
K = 12
once = pytest.mark.parametrize("shared_rig", ["recurrent-tcp"], indirect=True)


def sample_two(rig, prompt, stop=None, at_token_k=None):
    """Each choice's chunks. `at_token_k` is called when both have that many tokens."""
    choices = ([], [])
    counts = [0, 0]
    for chunk in rig.openai.completions.create(
        model=MODEL, prompt=prompt, max_tokens=300, n=2, stream=True, stop=stop, logprobs=0,
        seed=7, temperature=1, frequency_penalty=0.5,
        extra_body=dict(structured_outputs={"json": SCHEMA}, return_token_ids=True),
    ):  # fmt: skip
        (choice,) = chunk.choices
        choices[choice.index].append(choice)
        counts[choice.index] += len(choice.token_ids)
        if at_token_k and counts == [K, K]:
            at_token_k()
    return choices


def joined(chunks):
    tokens = [token for chunk in chunks for token in chunk.token_ids]
    return "".join(chunk.text for chunk in chunks), tokens, chunks[-1].finish_reason


@pytest.mark.sampled("recurrent")
def test_a_kill_changes_nothing_about_seed_schema_choices_or_a_half_matched_stop(rig):
    prefill, victim, spare = rig.use_workers("prefill", "decode", "decode")
    rig.list(prefill, victim)
    prompt = random_prompt(40)
    _, tokens, _ = joined(sample_two(rig, prompt)[0])
    stop = rig.client.detokenize(tokens[K - 3 : K + 3])
    expected = sample_two(rig, prompt, stop)

    def kill():
        rig.list(prefill, victim, spare)
        victim.kill()

    victim.call(host.lose_output_after, K)
    stopped, whole = sample_two(rig, prompt, stop, kill)
    assert rig.retries("migration") == 2
    assert [joined(stopped), joined(whole)] == [joined(chunks) for chunks in expected]
    assert joined(stopped) == (rig.client.detokenize(tokens[: K - 3]), tokens[: K + 3], "stop")
    words = json.loads(joined(whole)[0])
    assert len(words) == 12
    assert all(re.match(WORD, word) for word in words)
    logprobs = [logprob for chunk in whole for logprob in chunk.logprobs.token_logprobs]
    assert_exact(rig.folder, prompt, joined(whole)[1], logprobs, greedy=False)


@once
def test_a_stream_outlives_a_machine_that_hangs_with_three_workers(rig, pool):
    """They are given up one after another, and only the first may count against the stream."""
    *doomed, survivor = rig.use_workers("decode", "decode", "decode", "decode")
    rig.unlink()
    rig.tune_router(hang_seconds=3, prefill=0)
    rig.list(doomed[0])
    doomed[0].call(host.pause_after, K)
    request = pool.submit(rig.exact, count=100)
    wait_until(lambda: doomed[0].paused)
    for place in (1, 2):
        rig.tune_router(hang_seconds=3 + place / 2, prefill=0)
        rig.link(doomed[place])
        doomed[place].pause()
    rig.tune_router(prefill=0)
    rig.link(survivor)
    request.result()
    for worker in doomed:  # The first still has the request, and must let go of it.
        worker.resume()


@once
def test_with_no_decode_worker_left_a_stream_waits_and_then_fails_clearly(rig):
    (decode,) = rig.use_workers("decode")
    decode.call(host.lose_output_after, 1)
    prompt = new_prompt()
    stream = rig.client.stream(prompt, max_tokens=8, **GREEDY)
    first = next(stream)
    decode.kill()
    (decode,) = rig.use_workers("decode")
    assert len(rig.check(prompt, [first, *stream])) == 8

    rig.tune_router(recovery_seconds=0.2)
    decode.call(host.lose_output_after, 1)
    over_grpc = rig.client.stream(prompt, max_tokens=8, **GREEDY)
    over_http = rig.openai.completions.create(model=MODEL, prompt=prompt, stream=True, seed=0)
    next(over_grpc), next(over_http)
    decode.kill()
    with pytest.raises(openai.APIError, match="no decode worker") as error:
        next(over_http)
    assert error.value.body["type"] == "server_error"
    with pytest.raises(grpc.RpcError, match="no decode worker") as caught:
        next(over_grpc)
    assert caught.value.code() == grpc.StatusCode.UNAVAILABLE
    with pytest.raises(openai.InternalServerError, match=r"503.*no decode worker"):
        rig.openai.completions.create(model=MODEL, prompt=prompt)


@once
@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_worker_that_admits_nothing_is_unhealthy_and_its_request_goes_on(rig, pool, role):
    others = rig.use_workers(*{"prefill", "decode"} - {role})
    barren = rig.add(role, hang_seconds=1)
    barren.call(host.admit_nothing)
    assert barren.call(host.fault) is None
    request = pool.submit(rig.exact)
    wait_until(lambda: barren.call(host.fault))
    assert "none has been admitted" in barren.call(host.fault)
    barren.kill()  # What its host does about that.
    rig.use_workers(*(worker.role for worker in others), role)
    request.result()

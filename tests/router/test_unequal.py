"""Workers of different sizes, and workers that another router keeps busy."""

import json

import pytest

from baton.v1.inference_pb2 import GenerateRequest
from baton.v1.inference_pb2_grpc import InferenceStub
from tests.router.cluster import MAX_MODEL_LEN, wait_until
from tests.support.oracle import assert_exact, random_prompt

PROMPT = random_prompt(40)
GREEDY = dict(temperature=0, logprobs=0, ignore_eos=True, timeout=60)


def finish(folder, pieces):
    """The number of tokens, all of them right, and the finish reason."""
    tokens = [token for piece in pieces for token in piece.token_ids]
    assert_exact(folder, PROMPT, tokens, [e.logprob for piece in pieces for e in piece.logprobs])
    return len(tokens), pieces[-1].finish_reason


@pytest.mark.parametrize(("limit", "length"), [(100, 60), (42, 5)])
def test_a_stream_that_moves_to_a_smaller_worker_ends_at_its_limit(
    new_service, new_worker, new_wire, decode, folder, limit, length
):
    wire, small = new_wire(decode), new_worker("decode", max_model_len=limit)
    service = new_service(wire, prefill=0)
    with decode.gate() as gate:
        gate.release(6)  # The prompt takes two steps, with a checkpoint between.
        stream = service.client.stream(PROMPT, cache_salt=f"cold {limit}", **GREEDY)
        pieces = [next(stream) for _ in range(5)]
        service.set_workers(wire, small)
        wire.cut()
        assert finish(folder, [*pieces, *stream]) == (length, "length")


def test_a_request_goes_to_a_worker_that_fits_or_moves_to_one(new_service, new_worker, folder):
    small, large = new_worker("decode", max_model_len=64), new_worker("decode", max_model_len=128)
    service = new_service(small, prefill=0)  # The first to join wins a tie.
    service.set_workers(small, large)
    assert service.client.get_model().max_model_len == 128
    for _ in range(2):
        answer = service.client.generate(PROMPT, max_tokens=50, **GREEDY)
        assert finish(folder, [answer]) == (50, "length")
    assert small.computed() == 0
    answer = service.client.generate(PROMPT, cache_salt="cold", **GREEDY)
    assert finish(folder, [answer]) == (88, "length")
    assert (small.computed(), service.total("baton_migrations_total")) == (40, 1)


def test_an_agents_limit_beyond_every_context_keeps_no_worker_idle(new_service, new_worker):
    small, large = new_worker("decode", max_model_len=64), new_worker("decode", max_model_len=128)
    service = new_service(small, prefill=0)  # The first to join wins a tie.
    service.set_workers(small, large)
    body = {"input": "Hi", "max_output_tokens": 32_000, "ignore_eos": True}
    assert json.loads(service.http("/v1/responses", body).text)["usage"]["total_tokens"] == 128
    assert small.computed() > 0


def test_a_prefill_worker_that_is_too_small_is_skipped_and_named(
    new_service, new_worker, prefill, decode, caplog
):
    small = new_worker("prefill", max_model_len=None, num_blocks=3)
    service = new_service(small, decode)
    assert f"decode workers {MAX_MODEL_LEN}" in caplog.text
    service.set_workers(small, prefill, decode)
    before = decode.computed()
    for seed in range(4):
        service.client.generate(random_prompt(90, seed), max_tokens=1, cache_salt="too small")
    assert (decode.computed() - before, service.total("baton_handoff_retries_total")) == (4, 0)


@pytest.mark.parametrize("scarce", [dict(max_num_seqs=1), dict(num_blocks=20)], ids=str)
def test_a_worker_that_another_router_has_filled_is_passed_over(
    new_service, new_worker, decode, scarce
):
    full = new_worker("decode", max_model_len=None, hang_seconds=600, **scarce)
    theirs, ours = new_service(full, prefill=0), new_service(full, decode, prefill=0)
    prompt = random_prompt(200, seed=1)
    theirs.client.generate(prompt, max_tokens=1)  # Its cache would now draw that prompt.
    with full.gate():
        request = GenerateRequest(token_ids=random_prompt(250, seed=2), sampling={"max_tokens": 9})
        call = InferenceStub(theirs.channel).Generate(request)
        wait_until(lambda: ours.router.fleet.links[full.address].status.running)
        assert ours.client.generate(prompt, max_tokens=1, timeout=20).finish_reason
        call.cancel()

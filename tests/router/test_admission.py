"""Work is counted in choices, tokens and bytes, and requests share the seats."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from llguidance import LLMatcher

from baton.sampling import grammar
from baton.sampling.logits_processor import LogitsProcessor
from baton.v1.inference_pb2 import GenerateRequest
from baton.v1.inference_pb2_grpc import InferenceStub
from tests.router.cluster import wait_until
from tests.support.oracle import assert_exact, random_prompt

ENDLESS = dict(max_tokens=4000, ignore_eos=True)


@pytest.fixture
def start(cleanup):
    """Starts a call without waiting for it."""

    def start(service, prompt, **sampling):
        request = GenerateRequest(token_ids=prompt, sampling=sampling)
        call = InferenceStub(service.channel).Generate(request)
        cleanup.callback(call.cancel)
        return call

    return start


def waiting(worker):
    return worker.total("baton_num_requests_waiting")


@pytest.mark.parametrize("seats", [dict(max_num_seqs=8), dict(num_state_slots=9)], ids=str)
def test_a_small_request_is_served_beside_one_that_would_fill_every_seat(
    new_service, new_worker, prefill, folder, start, seats
):
    decode = new_worker("decode", **seats)
    service = new_service(prefill, decode)
    start(service, random_prompt(20), n=128, **ENDLESS)
    wait_until(lambda: 128 - 8 <= waiting(decode) <= 128 - 7)
    prompt = random_prompt(30, seed=1)
    answer = service.client.generate(prompt, max_tokens=4, temperature=0, logprobs=0, timeout=20)
    assert_exact(folder, prompt, answer.token_ids, [entry.logprob for entry in answer.logprobs])
    assert waiting(decode) >= 128 - 8


def test_a_moved_stream_goes_before_the_requests_that_wait(
    new_service, new_worker, new_wire, decode, start
):
    wire, busy = new_wire(decode), new_worker("decode", max_num_seqs=1)
    service, others = new_service(wire, prefill=0), new_service(busy, prefill=0)
    running = start(others, [5, 6], **ENDLESS)
    next(running)
    with decode.gate() as gate, busy.gate():
        start(others, [7, 8], **ENDLESS)
        wait_until(lambda: waiting(busy) == 1)
        gate.release(2)
        stream = service.client.stream([3, 4], max_tokens=9, ignore_eos=True, timeout=30)
        next(stream)
        service.set_workers(wire, busy)
        wire.cut()
        wait_until(lambda: waiting(busy) == 2)
        running.cancel()
    assert list(stream)[-1].finish_reason == "length"
    assert busy.total("baton_decode_steps_total") < ENDLESS["max_tokens"]


def test_the_queue_counts_choices_and_one_request_cannot_fill_it(new_service, decode, start):
    service = new_service(decode, prefill=0, max_num_queued_reqs=8)
    with decode.gate():
        for total, n in [(100, 100), (107, 7)]:
            start(service, [3, 4, n], n=n, max_tokens=1)
            wait_until(lambda total=total: len(decode._server.role.links) == total)
        status, text = service.http("/v1/completions", {"prompt": "a"})
    assert (status, "107 choices are already waiting" in text) == (429, True)
    wait_until(lambda: not decode._server.role.links)
    assert service.http("/v1/completions", {"prompt": "a", "n": 7}).status == 200


def test_the_queue_counts_tokens_but_lets_a_short_prompt_in(new_service, decode, monkeypatch):
    monkeypatch.setattr("router.admission.TOKENS_PER_CHOICE", 8)
    service = new_service(decode, prefill=0)
    large = {"prompt": random_prompt(2500), "n": 2, "max_tokens": 1}
    with ThreadPoolExecutor() as pool, decode.gate():
        answers = []
        for total, body in [(2, large), (4, large), (5, {"prompt": "a"})]:
            answers.append(pool.submit(service.http, "/v1/completions", body))
            wait_until(lambda total=total: len(decode._server.role.links) == total)
        status, text = service.http("/v1/completions", large)
    assert (status, "10001 prompt tokens are already waiting" in text) == (429, True)
    assert [answer.result().status for answer in answers] == [200] * 3


def test_a_prompt_is_walked_and_a_schema_compiled_once_for_all_choices(service, monkeypatch):
    walks, compilations = [], []
    walk = LogitsProcessor.__init__
    monkeypatch.setattr(LogitsProcessor, "__init__", lambda *a: walks.append(1) or walk(*a))

    def compile(tokenizer, *arguments, **options):
        compilations.append(tokenizer.vocab_size > 1000)  # The router only checks it, on bytes.
        return LLMatcher(tokenizer, *arguments, **options)

    monkeypatch.setattr(grammar, "LLMatcher", compile)
    body = {"prompt": ["One", "Two"], "n": 20, "repetition_penalty": 1.2}
    body["structured_outputs"] = {"json": {"enum": ["once", "only"]}}
    choices = json.loads(service.http("/v1/completions", body).text)["choices"]
    assert {choice["text"] for choice in choices} == {'"once"', '"only"'}
    assert (len(choices), len(walks), sum(compilations)) == (40, 2, 1)


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        ({"prompt": [[5] * 4000] * 8, "n": 128, "echo": True, "logprobs": 1}, "echoing it"),
        ({"prompt": ["a"] * 1024, "logit_bias": dict.fromkeys(range(4096), 1)}, "for each prompt"),
    ],
    ids=["echo", "biases"],
)
def test_what_would_be_copied_too_often_is_refused_before_any_work(service, decode, body, problem):
    computed = decode.computed()
    status, text = service.http("/v1/completions", body)
    assert (status, problem in text, decode.computed()) == (400, True, computed)


@pytest.mark.parametrize(
    ("limit", "problem"),
    [
        ("router.dispatch.jobs.MAX_REQUEST_TOKENS", "prompt: the prompts' tokens, times n"),
        ("router.api.http_server.MAX_ANSWER_VALUES", "stream: is needed"),
    ],
)
def test_a_request_at_a_limit_is_served_and_one_past_it_is_not(
    service, monkeypatch, limit, problem
):
    monkeypatch.setattr(limit, 12)
    body = {"prompt": [[3, 4, 5]] * 2, "max_tokens": 3, "ignore_eos": True}
    assert service.http("/v1/completions", body | {"n": 2}).status == 200
    status, text = service.http("/v1/completions", body | {"n": 3})
    assert (status, problem in text) == (400, True)

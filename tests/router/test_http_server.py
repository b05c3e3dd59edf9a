import contextlib
import http.client
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from transformers import AutoTokenizer

from router.text.tokenizer import Tokenizer
from tests.router.cluster import MAX_MODEL_LEN, MODEL, PATIENCE_SECONDS, samples, wait_until
from tests.support.oracle import TOLERANCE, assert_exact, random_prompt, reference_logprobs

# The openai package marks its method for /v1/completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning")

MESSAGES = [{"role": "user", "content": "Why is the sky blue?"}]
WITH_IDS = {"return_token_ids": True, "ignore_eos": True}
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"


@pytest.fixture(scope="module")
def tokenizer(folder):
    return AutoTokenizer.from_pretrained(folder)


def complete(service, prompt="Once upon a time", extra=None, **options):
    body = WITH_IDS | (extra or {})
    return service.openai.completions.create(model=MODEL, prompt=prompt, extra_body=body, **options)


def tokens_of(service, **options):
    return complete(service, **options).choices[0].token_ids


def test_a_completion_is_exact(service, folder, tokenizer):
    prompt = tokenizer.encode("Once upon a time")
    answer = complete(service, temperature=0, logprobs=3)
    (choice,) = answer.choices
    assert_exact(folder, prompt, choice.token_ids, choice.logprobs.token_logprobs)
    best = reference_logprobs(folder, prompt, choice.token_ids).topk(3).values.tolist()
    for top, expected in zip(choice.logprobs.top_logprobs, best, strict=True):
        assert list(top.values()) == pytest.approx(expected, abs=TOLERANCE)
    assert choice.text == tokenizer.decode(choice.token_ids, skip_special_tokens=True)
    for token, offset in zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True):
        assert choice.text.startswith(token, offset)
    assert (answer.usage.prompt_tokens, answer.usage.total_tokens) == (4, 4 + 16)


def test_a_chat_is_exact(service, folder, tokenizer):
    prompt = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    parts = [{"role": "user", "content": [{"type": "text", "text": MESSAGES[0]["content"]}]}]
    answer = service.openai.chat.completions.create(
        model=MODEL, messages=parts, temperature=0, max_completion_tokens=9, logprobs=True,
        top_logprobs=2, extra_body=WITH_IDS,
    )  # fmt: skip
    (choice,) = answer.choices
    entries = choice.logprobs.content
    assert_exact(folder, prompt, choice.token_ids, [entry.logprob for entry in entries])
    assert [len(entry.top_logprobs) for entry in entries] == [2] * 9
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == choice.message.content
    assert (choice.message.role, answer.usage.prompt_tokens) == ("assistant", len(prompt))


def test_concurrent_requests_get_their_own_tokens(service, folder):
    prompts = [random_prompt(length) for length in range(1, 60, 5)]
    with ThreadPoolExecutor(len(prompts)) as pool:
        answers = pool.map(lambda p: complete(service, p, temperature=0, logprobs=0), prompts)
    for prompt, answer in zip(prompts, answers, strict=True):
        (choice,) = answer.choices
        assert_exact(folder, prompt, choice.token_ids, choice.logprobs.token_logprobs)


@pytest.mark.parametrize("max_tokens", [1, 2, 17])
def test_ignore_eos_gives_exactly_max_tokens(
    service, new_service, prefill, decode, folder, tmp_path, max_tokens
):
    (first,) = tokens_of(service, temperature=0, max_tokens=1)
    for file in folder.glob("tokenizer*"):
        (tmp_path / file.name).symlink_to(file)
    generation = {"eos_token_id": [2, first], "temperature": 0}
    (tmp_path / "generation_config.json").write_text(json.dumps(generation))
    eager_to_end = new_service(prefill, decode, folder=tmp_path)

    ended = complete(eager_to_end, max_tokens=max_tokens + 1, extra={"ignore_eos": False})
    (choice,) = ended.choices
    assert (choice.text, choice.token_ids, choice.finish_reason) == ("", [first], "stop")
    answer = complete(eager_to_end, max_tokens=max_tokens)
    assert len(answer.choices[0].token_ids) == answer.usage.completion_tokens == max_tokens
    assert answer.choices[0].finish_reason == "length"


def test_a_stream_has_one_finish_reason_per_choice_then_usage_then_done(service):
    body = {"messages": MESSAGES, "max_tokens": 5, "seed": 1, "ignore_eos": True, "n": 3}
    service.http(CHAT, body)  # So that both of the next two find it cached.
    whole = json.loads(service.http(CHAT, body).text)
    _, text = service.http(CHAT, body | {"stream": True, "stream_options": {"include_usage": True}})
    *events, done = [event.removeprefix("data: ") for event in text.strip().split("\n\n")]
    *chunks, usage = map(json.loads, events)
    assert [choice["index"] for choice in whole["choices"]] == [0, 1, 2]
    for expected in whole["choices"]:
        pieces = [
            c for chunk in chunks for c in chunk["choices"] if c["index"] == expected["index"]
        ]
        assert [piece["finish_reason"] for piece in pieces] == [None] * 4 + ["length"]
        assert [piece["delta"].get("role") for piece in pieces] == ["assistant"] + [None] * 4
        content = "".join(piece["delta"]["content"] for piece in pieces)
        assert content == expected["message"]["content"]
    assert (usage["choices"], usage["usage"], done) == ([], whole["usage"], "[DONE]")


def test_continuous_usage_counts_up(service):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = complete(service, max_tokens=3, n=2, stream=True, stream_options=options)
    assert [chunk.usage.completion_tokens for chunk in chunks] == [1, 2, 3, 4, 5, 6, 6]


def test_a_stop_string_across_tokens_ends_the_request(service, prefill, decode):
    plain = complete(service, temperature=0, logprobs=0).choices[0]
    seam = plain.logprobs.text_offset[6]
    stop = plain.text[seam - 2 : seam + 1]
    options = dict(temperature=0, stop=stop, max_tokens=4000)
    (whole,) = complete(service, **options).choices
    assert (whole.text, whole.finish_reason) == (plain.text[: plain.text.index(stop)], "stop")
    pieces = [chunk.choices[0] for chunk in complete(service, stream=True, **options)]
    assert "".join(piece.text for piece in pieces) == whole.text
    assert [token for piece in pieces for token in piece.token_ids] == whole.token_ids
    steps = decode.total("baton_decode_steps_total")
    wait_until(lambda: prefill.held() + decode.held() == 0)
    assert decode.total("baton_decode_steps_total") - steps < 2000


def test_the_seed_decides_the_sample(service):
    assert tokens_of(service, seed=-7) == tokens_of(service, seed=-7) != tokens_of(service, seed=7)
    assert tokens_of(service) != tokens_of(service)


@pytest.mark.parametrize("field", [{"top_k": 1}, {"top_p": 1e-300}, {"temperature": 1e-300}])
def test_the_narrowest_sampling_is_greedy(service, field):
    assert tokens_of(service, extra=field) == tokens_of(service, temperature=0)


def test_the_context_length_is_a_hard_limit(service):
    prompt = random_prompt(MAX_MODEL_LEN - 2)
    assert len(tokens_of(service, prompt=prompt)) == 2
    with pytest.raises(openai.BadRequestError, match=f"max_tokens: .* {MAX_MODEL_LEN} tokens"):
        complete(service, prompt, max_tokens=3, stream=True)
    with pytest.raises(openai.BadRequestError, match=f"prompt: .* {MAX_MODEL_LEN} tokens"):
        complete(service, [*prompt, 5, 5])


@pytest.mark.parametrize(
    "fields",
    [
        {"n": 1, "echo": False, "presence_penalty": 0.0, "logit_bias": {}, "user": "someone"},
        dict.fromkeys(["model", "n", "stop", "seed", "logprobs", "stream", "stream_options"]),
        {"max_tokens": 2.0, "seed": 7.0, "n": 1.0},
        {"prompt": ["one prompt"]},
        {"prompt": [[5, 6]]},
        {"prompt": [49_279]},
        {"prompt": "long enough for a thread " * 50},
        {"prompt": "\0"},
        {"seed": 2**64 - 1, "top_k": 10**30, "temperature": 100, "logprobs": 20},
        {"seed": -(2**63), "top_k": -1, "temperature": 2e-6},
    ],
    ids=lambda fields: str(fields)[:40],
)
def test_unusual_requests_are_served(service, fields):
    body = {"prompt": "Hello", "max_tokens": 2, "ignore_eos": True} | fields
    status, text = service.http(COMPLETIONS, b"\xef\xbb\xbf" + json.dumps(body).encode())
    assert status == 200, text
    assert json.loads(text)["usage"]["completion_tokens"] == 2


BAD_COMPLETION_FIELDS = {
    "prompt": [
        None, "", [], [[]], 5, ["a", ""], ["a", [1]], ["a"] * 1025, [-1], [49_280],
        [10**30], [1.5], [True], [1, "a"], "\ud800", "word " * 5000, "a" * 10**6,
    ],
    "max_tokens": [0, -1, 10**30, 1.5, "3"],
    "temperature": [-1, float("nan"), float("inf"), 1e300, 10**400, "hot"],
    "top_p": [0, 1.5, float("nan")],
    "top_k": [-2, 0.5],
    "seed": [2**64, -(2**63) - 1],
    "stop": ["", [5], "\ud800", "a" * 2000, ["a"] * 300],
    "logprobs": [-1, 21],
    "stream": ["yes"],
    "n": [0, 129],
    "best_of": [2],
    "min_tokens": [-1, 17],
    "min_p": [-0.1, 1.1],
    "presence_penalty": [2.5, 1e300],
    "frequency_penalty": [-2.5],
    "repetition_penalty": [0, 1e-300, 1e300],
    "logit_bias": [
        {"49280": 1}, {"-1": 1}, {"a": 1}, {"9" * 5000: 1}, {"5": 101}, [5],
        dict.fromkeys(range(4097), 1),
    ],
    "stop_token_ids": [[49_280], [-1], [10**30], 5, [5] * 1025],
    "cache_salt": [5, "\ud800", "a" * 1025],
    "tools": [[{"function": {"name": "f"}}]],
    "structured_outputs": [
        {"regex": "("}, {"regex": ""}, {"regex": "a\\"}, {"regex": "\ud800"}, {"regex": "(?=a)"},
        {"choice": []}, {"choice": ["a" * 2**18]}, {"choice": ["a"], "regex": "a"},
        {"json": "{"}, {"grammar": "start: a"}, {"grammar": "root ::= ("},
        {"grammar": 'start: "a"\n}\nb: %lark {\nstart: "b"'},
        {"grammar": 'start: "a"' + " " * 2**14},
        {"structural_tag": "{}"}, {"whitespace_pattern": " ?"},
    ],
    "response_format": [
        "json", {"type": "xml"}, {"type": "json_schema"},
        *({"type": "json_schema", "json_schema": {"schema": schema}} for schema in [
            [], {"type": "integer", "minimum": 3, "maximum": 1}, {"$ref": "#"},
            {"$ref": "other.json"}, {"const": float("nan")}, {"const": "\ud800"},
            json.loads('{"items":' * 65 + "{}" + "}" * 65),
        ]),
    ],
    "typical_p": [0.5],
    "suffix": ["this model has no tokens for it", 5],
    "bad_words": ["word", [""], [" "], ["\ud800"], ["a" * 65], ["a"] * 1025],
    "allowed_token_ids": [[], [-1], [49_280], [10**30]],
    "truncate_prompt_tokens": [0, -2],
    "prompt_logprobs": [-1, 21],
    "guided_regex": ["("],
    "continue_final_message": [True],
}  # fmt: skip
BAD_CHAT_FIELDS = {
    "messages": [
        None, [], "hi", ["hi"], [{"role": "user"}], [{"role": "robot", "content": "hi"}],
        [{"role": "user", "content": "\udfff"}],
        [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}],
        [{"role": "assistant", "content": "", "tool_calls": [{"id": "1"}]}],
        [{"role": "user", "content": "", "tool_calls": [{"function": {"name": "f"}}]}],
    ],
    "max_completion_tokens": [0, MAX_MODEL_LEN],
    "top_logprobs": [2],
    "suffix": ["after"],
    "functions": [[{"name": "a b"}], [{"name": "f"}] * 2],
    "function_call": [{"name": "f"}, "required", 5],
    "documents": [["text"], {}],
    "verbosity": ["loud"],
    "web_search_options": [{}],
    "tools": [
        [{"type": "web_search"}], [{"function": {"name": "a b"}}],
        [{"function": {"name": "f"}}] * 2,
        [{"function": {"name": "f", "strict": True, "parameters": {"properties": 5}}}],
    ],
    "tool_choice": ["required", "any", {"type": "function", "function": {"name": "f"}}],
    "chat_template_kwargs": [[], {"chat_template": "a"}, {"tokenize": True}, {"messages": []}],
}  # fmt: skip


@pytest.mark.parametrize(
    ("path", "valid", "field", "values"),
    [(COMPLETIONS, {"prompt": "Hello"}, *bad) for bad in BAD_COMPLETION_FIELDS.items()]
    + [(CHAT, {"messages": MESSAGES}, *bad) for bad in BAD_CHAT_FIELDS.items()],
    ids=[*BAD_COMPLETION_FIELDS, *BAD_CHAT_FIELDS],
)
def test_a_bad_field_is_named(service, path, valid, field, values):
    for value in values:
        status, text = service.http(path, valid | {field: value})
        assert status == 400, (value, text)
        error = json.loads(text)["error"]
        assert error["type"] == "invalid_request_error"
        assert error["param"].split(".")[0] == field
        assert error["message"].startswith(field)
    assert len(tokens_of(service, max_tokens=1)) == 1


def test_a_bad_body_is_refused(service):
    for body in [b"", b"{", b"[]", b"\xff", b"[" * 10**5, b'{"seed":' + b"9" * 5000 + b"}"]:
        status, text = service.http(COMPLETIONS, body)
        assert (status, json.loads(text)["error"]["param"]) == (400, "body")
    connection = http.client.HTTPConnection("127.0.0.1", service.settings.port)
    with contextlib.closing(connection):
        connection.request("POST", COMPLETIONS, iter([b" " * 2**20] * 33))
        assert connection.getresponse().status == 413
    with contextlib.closing(connection):  # Refused before any of it is sent.
        connection.request("POST", COMPLETIONS, headers={"content-length": 32 * 2**20 + 1})
        assert connection.getresponse().status == 413


def test_unknown_models_and_routes_are_not_found(service):
    with pytest.raises(openai.NotFoundError, match=f"model: .*{MODEL}"):
        service.openai.completions.create(model="other", prompt="Hello")
    with pytest.raises(openai.NotFoundError, match="/v1/embeddings"):
        service.openai.embeddings.create(model=MODEL, input="Hello")
    assert service.http(COMPLETIONS).status == 405


def test_the_model_and_workers_are_listed(service):
    (model,) = service.openai.models.list()
    assert (model.id, model.max_model_len) == (MODEL, MAX_MODEL_LEN)
    assert service.openai.models.retrieve(MODEL) == model
    workers = service.workers()
    assert [(w["role"], w["state"]) for w in workers] == [("prefill", "ready"), ("decode", "ready")]
    assert len({(w["identity"], w["tokenizer"], w["max_model_len"]) for w in workers}) == 1


def test_metrics_cover_the_router_and_both_workers(service):
    expected = [
        ("baton_prompt_tokens_computed_total", {"role": "prefill"}, 39),
        ("baton_prompt_tokens_computed_total", {"role": "decode"}, 1),
        ("baton_prompt_tokens_total", {"role": "router"}, 40),
        ("baton_generation_tokens_total", {"role": "router"}, 5),
        ("baton_time_to_first_token_seconds_count", {}, 1),
        ("baton_inter_token_latency_seconds_count", {}, 4),
        ("baton_e2e_request_latency_seconds_count", {}, 1),
        ("baton_request_success_total", {"finished_reason": "length"}, 1),
        ("baton_slo_requests_total", {"slo": "ttft"}, 1),
        ("baton_slo_requests_total", {"slo": "itl"}, 1),
        ("baton_request_failures_total", {"code": "400"}, 1),
    ]
    before = [service.total(name, **labels) for name, labels, _ in expected]
    complete(service, random_prompt(40), {"cache_salt": "metrics"}, max_tokens=5)
    service.http(COMPLETIONS, {})
    for (name, labels, growth), start in zip(expected, before, strict=True):
        assert service.total(name, **labels) - start == growth, name

    page = service.http("/metrics").text
    assert {sample.labels["model_name"] for sample in samples(page)} == {MODEL}
    assert len({sample.labels["worker"] for sample in samples(page)}) == 3
    headings = [line for line in page.splitlines() if line.startswith("# TYPE")]
    assert len(headings) == len(set(headings))


def test_the_tokenizer_has_routes_in_both_apis(service, tokenizer):
    text = "<|im_start|>Crabs 🦀 " * 100
    tokens = tokenizer.encode(text)
    answer = json.loads(service.http("/tokenize", {"prompt": text, "model": MODEL}).text)
    assert answer == {"tokens": tokens, "count": len(tokens), "max_model_len": MAX_MODEL_LEN}
    assert json.loads(service.http("/detokenize", {"tokens": tokens}).text) == {"prompt": text}
    assert (service.client.tokenize(text), service.client.detokenize(tokens)) == (tokens, text)

    chat = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    assert json.loads(service.http("/tokenize", {"messages": MESSAGES}).text)["tokens"] == chat
    assert service.client.tokenize(MESSAGES) == chat

    info = json.loads(service.http("/tokenizer_info").text)
    model = service.client.get_model()
    assert info == {name: getattr(tokenizer, name) for name in info}
    assert info == {name: getattr(model, name) for name in info}
    assert (model.name, model.max_model_len, model.vocab_size) == (MODEL, MAX_MODEL_LEN, 49_280)

    assert service.http("/tokenize", {}).status == 400
    for bad in (-1, 49_280, 10**30, "a"):
        assert service.http("/detokenize", {"tokens": [bad]}).status == 400


def test_tokenizing_a_long_prompt_stalls_no_other_request(service, monkeypatch):
    entered, released = threading.Event(), threading.Event()
    encode = Tokenizer.encode_prompt

    def held_up(self, text):
        if len(text) > 10_000:
            entered.set()
            assert released.wait(PATIENCE_SECONDS)
        return encode(self, text)

    monkeypatch.setattr(Tokenizer, "encode_prompt", held_up)
    for path in ("/tokenize", COMPLETIONS):
        with ThreadPoolExecutor(1) as pool:
            long = pool.submit(service.http, path, {"prompt": " something" * 1001})
            assert entered.wait(PATIENCE_SECONDS)
            assert len(tokens_of(service, max_tokens=2)) == 2
            assert not long.done()
            released.set()
            assert long.result().status == 200
        entered.clear()
        released.clear()

"""The less common request fields, through real workers."""

import json

import openai
import pytest
import torch
from transformers import NoBadWordsLogitsProcessor

from tests.router.cluster import MAX_MODEL_LEN, MODEL
from tests.router.test_features import SCHEMA, WEATHER, chat, chat_streamed
from tests.router.test_http_server import CHAT, COMPLETIONS, MESSAGES, complete, tokens_of
from tests.support.oracle import TOLERANCE, random_prompt, reference_logits, reference_logprobs

pytestmark = pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning")


def post(service, path, **body):
    status, text = service.http(path, body)
    assert status == 200, text
    return json.loads(text)


def test_fields_that_cannot_change_the_result_do_not(service):
    options = dict(messages=MESSAGES, max_tokens=4, temperature=0)
    harmless = dict(
        reasoning_effort="medium", verbosity="low", prediction={"type": "content", "content": "a"},
        spaces_between_special_tokens=False, include_reasoning=False, add_special_tokens=False,
        bad_words=[], documents=[], functions=[], function_call="none",
    )  # fmt: skip
    answers = [post(service, CHAT, **options, **more)["choices"] for more in ({}, harmless)]
    assert answers[0] == answers[1]


@pytest.mark.parametrize("length", [MAX_MODEL_LEN - 100, MAX_MODEL_LEN, 10**5])
def test_too_long_a_request_has_the_code_that_clients_trim_on(service, length):
    messages = [{"role": "user", "content": "word " * length}]
    with pytest.raises(openai.BadRequestError, match="this model's maximum context") as refusal:
        chat(service, messages, max_tokens=200, stream=True)
    assert refusal.value.code == "context_length_exceeded"


def test_bad_words_ban_what_transformers_bans(service, folder):
    tokenize = service.client.tokenize
    words = [" big red dog", " dog dog", " red red", " cat", " big big", " red big"]
    banned = list(map(tokenize, words))
    prompt = tokenize("A big red")
    bias = {token: 60.0 - 10 * n for n, token in enumerate(tokenize(" cat dog red big"))}
    options = dict(max_tokens=12, temperature=0, logit_bias=bias)
    extra = {"bad_words": [word.strip() for word in words]}
    output = tokens_of(service, prompt=prompt, extra=extra, **options)
    assert output == service.client.generate(prompt, **extra, **options).token_ids
    assert output != tokens_of(service, prompt=prompt, **options)
    for done, logits in enumerate(reference_logits(folder, prompt, output)):
        logits[list(bias)] += torch.tensor(list(bias.values()))
        history = torch.tensor([prompt + output[:done]])
        (logits,) = NoBadWordsLogitsProcessor(banned)(history, logits[None])
        assert logits.max() - logits[output[done]] <= TOLERANCE


def test_only_allowed_tokens_are_sampled(service, folder):
    allowed, prompt = [31, 32, 700, 49_279], random_prompt(9)
    output = tokens_of(service, prompt=prompt, extra={"allowed_token_ids": allowed}, temperature=0)
    best = reference_logits(folder, prompt, output)[:, allowed].argmax(-1)
    assert output == [allowed[place] for place in best]
    options = dict(allowed_token_ids=allowed, temperature=100, max_tokens=80, seed=0)
    assert set(service.client.generate(prompt, **options).token_ids) == set(allowed)


def test_allowed_tokens_narrow_a_grammar(service):
    sevens = service.client.tokenize("7")
    answer = service.client.generate("a", grammar="root ::= [0-9]{3}", allowed_token_ids=sevens)
    assert (answer.text, answer.finish_reason) == ("777", "stop")
    with pytest.raises(openai.BadRequestError, match=r"guided_regex: .*none of allowed_token_ids"):
        complete(service, extra={"guided_regex": "[a-z]", "allowed_token_ids": sevens})


def test_a_truncated_prompt_is_its_last_tokens(service):
    prompt = random_prompt(MAX_MODEL_LEN + 5)
    cut = tokens_of(service, prompt=prompt, extra={"truncate_prompt_tokens": 7}, temperature=0)
    assert cut == tokens_of(service, prompt=prompt[-7:], temperature=0)
    long = dict(prompt="word " * 10**5 + "end", truncate_prompt_tokens=2, echo=True, max_tokens=0)
    assert post(service, COMPLETIONS, **long)["choices"][0]["text"] == " word end"
    fitting = dict(truncate_prompt_tokens=-1, max_tokens=MAX_MODEL_LEN - 9, logit_bias={2: 100})
    assert post(service, COMPLETIONS, prompt=prompt, **fitting)["usage"]["prompt_tokens"] == 9


def test_prompt_logprobs_in_vllms_shape(service, folder):
    prompt = service.client.tokenize(MESSAGES)
    table = reference_logprobs(folder, prompt[:1], prompt[1:])
    options = dict(prompt_logprobs=2, max_tokens=1, return_tokens_as_token_ids=True)
    (choice,) = post(service, COMPLETIONS, prompt=prompt, logprobs=0, **options)["choices"]
    assert [name[:9] for name in choice["logprobs"]["tokens"]] == ["token_id:"]
    in_chat = post(service, CHAT, messages=MESSAGES, n=2, **options)
    for first, *positions in (choice["prompt_logprobs"], in_chat["prompt_logprobs"]):
        assert first is None
        for token, position, row in zip(prompt[1:], positions, table, strict=True):
            ranks = dict(zip(row.topk(2).indices.tolist(), [1, 2], strict=True))
            assert position == {
                str(each): {
                    "logprob": pytest.approx(row[each].item(), abs=TOLERANCE),
                    "rank": rank,
                    "decoded_token": f"token_id:{each}",
                }
                for each, rank in ({token: None} | ranks).items()
            }


def test_a_forced_function_in_the_older_form_whole_and_streamed(service):
    functions = [{"name": "weather", "parameters": SCHEMA}]
    options = dict(functions=functions, function_call=WEATHER["function"], seed=1, max_tokens=200)
    (whole,), (streamed,) = (
        chat(service, **options).choices,
        chat_streamed(service, **options).choices,
    )
    assert whole.finish_reason == streamed.finish_reason == "function_call"
    assert whole.message.function_call.model_dump() == streamed.message.function_call.model_dump()
    assert list(json.loads(whole.message.function_call.arguments)) == ["unit", "hourly"]


def test_a_prefill_is_continued_alike_over_both_apis(service):
    messages = [*MESSAGES, {"role": "assistant", "content": "Because of"}]
    prefill, options = {"continue_final_message": True}, dict(max_tokens=6, temperature=0)
    prompt = post(service, "/tokenize", messages=messages, model=MODEL, **prefill)["tokens"]
    assert prompt == service.client.tokenize(messages, **prefill)
    assert service.client.detokenize(prompt).endswith("assistant\nBecause of")
    expected = service.client.generate(prompt, **options).text
    assert service.client.generate(messages, **prefill, **options).text == expected
    answer = chat(service, messages, extra_body=prefill, **options)
    assert answer.choices[0].message.content == expected

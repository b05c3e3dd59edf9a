import random

import pytest
from transformers import AutoTokenizer

from baton.v1 import worker_pb2 as pb
from router.text.detokenizer import Detokenizer
from router.text.tokenizer import load_tokenizer
from tests.support.models import smollm


@pytest.fixture(scope="module")
def tokenizer():
    return load_tokenizer(smollm())


def detokenize(tokenizer, tokens, stops=(), group=1, reason=pb.LENGTH, **options):
    detokenizer = Detokenizer(tokenizer, stops, **options)
    deltas = []
    for start in range(0, len(tokens), group):
        last = start + group >= len(tokens)
        output = pb.Output(
            token_ids=tokens[start : start + group], finish_reason=reason if last else None
        )
        deltas.append(detokenizer.extend(output))
        if deltas[-1].finish_reason:
            break
    return deltas


def text_of(deltas):
    return "".join(delta.text for delta in deltas)


@pytest.mark.parametrize("group", [1, 2, 7])
def test_split_characters_arrive_whole(tokenizer, group):
    text = "Crabs 🦀, 齉 and naïve ẞ"
    tokens = tokenizer.encode_prompt(text)
    assert any(tokenizer.label(token).startswith("bytes:") for token in tokens)
    assert text_of(detokenize(tokenizer, tokens, group=group)) == text


def test_a_character_cut_short_by_the_limit_is_left_out(tokenizer):
    assert text_of(detokenize(tokenizer, tokenizer.encode_prompt("crab🦀")[:-1])) == "crab"


def test_any_tokens_read_as_transformers_decodes_them(tokenizer):
    reference = AutoTokenizer.from_pretrained(smollm())
    rng = random.Random(0)
    for _ in range(200):
        # The first 300 hold the special tokens and the single bytes.
        tokens = [rng.randrange(rng.choice([300, len(reference)])) for _ in range(20)]
        tokens += tokenizer.encode_prompt(".")
        expected = reference.decode(tokens, skip_special_tokens=True)
        assert text_of(detokenize(tokenizer, tokens)) == expected


@pytest.mark.parametrize("group", [1, 2, 7])
def test_text_ends_before_any_stop_string(tokenizer, group):
    text = "one two two three 🦀 four"
    tokens = tokenizer.encode_prompt(text)
    for start in range(len(text)):
        for end in range(start + 1, len(text) + 1):
            stop = text[start:end]
            deltas = detokenize(tokenizer, tokens, ["absent", stop], group)
            assert text_of(deltas) == text[: text.index(stop)]
            assert deltas[-1].finish_reason == "stop"
            kept = [token for delta in deltas for token in delta.token_ids]
            assert stop in text_of(detokenize(tokenizer, kept))
            assert stop not in text_of(detokenize(tokenizer, kept[:-1]))


def test_only_what_could_become_a_stop_string_is_held_back(tokenizer):
    tokens = tokenizer.encode_prompt("one two three two")
    deltas = detokenize(tokenizer, tokens, ["two four"])
    assert [delta.text for delta in deltas] == ["one", " ", "two three", " two"]
    assert deltas[-1].finish_reason == "length"


@pytest.mark.parametrize("group", [1, 2, 7])
def test_a_stop_string_within_min_tokens_is_passed_over(tokenizer, group):
    tokens = tokenizer.encode_prompt("one two three two three two")
    for min_tokens, text in [
        (2, "one "),
        (3, "one two three "),
        (5, "one two three two three two"),
    ]:
        deltas = detokenize(tokenizer, tokens, ["two t"], group, min_tokens=min_tokens)
        assert text_of(deltas) == text


def test_the_end_token_is_counted_but_adds_no_text(tokenizer):
    tokens = tokenizer.encode_prompt("Yes.")
    (delta,) = detokenize(tokenizer, tokens, group=9, reason=pb.STOP)
    assert (delta.text, delta.token_ids, delta.finish_reason) == ("Yes", tokens, "stop")


def test_tokens_that_the_tokenizer_lacks_add_no_text(tokenizer):
    assert text_of(detokenize(tokenizer, [60_000, *tokenizer.encode_prompt("ok")])) == "ok"
    assert tokenizer.label(60_000) == "token_id:60000"

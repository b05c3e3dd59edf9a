import numpy as np
import pytest
from llguidance import LLMatcher

from baton.errors import SetupError
from baton.sampling.grammar import GrammarError, Grammars
from baton.vocabulary import Vocabulary
from tests.support.models import smollm

PADDED = 49_200
ENDS = [0, 2]


@pytest.fixture(scope="module")
def grammars():
    return Grammars(smollm(), PADDED, trust_remote_code=False)


@pytest.fixture(scope="module")
def vocabulary():
    return Vocabulary(smollm(), trust_remote_code=False)


def allowed(matcher, vocab_size=PADDED):
    mask = np.full(-(-vocab_size // 32), -1, np.int32)
    matcher.fill_mask(mask)
    return set(np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist())


def test_end_tokens_are_allowed_exactly_when_the_grammar_is_satisfied(grammars, vocabulary):
    matcher = grammars.matcher(LLMatcher.grammar_from_regex("[0-9]{2,3}"), ENDS)
    digits = {vocabulary.encode(digit)[0] for digit in "0123456789"}
    for expected in (digits, digits, digits | {*ENDS}):
        assert allowed(matcher) == expected
        assert not matcher.advance(vocabulary.encode("x")[0])
        assert matcher.copy().advance(2) == (2 in expected)
        assert matcher.advance(min(digits))
    assert allowed(matcher) == {*ENDS}
    assert not matcher.advance(min(digits))
    assert matcher.advance(2)
    assert allowed(matcher) == {*ENDS}


def test_nothing_follows_an_end_token_and_a_copy_is_independent(grammars, vocabulary):
    matcher = grammars.matcher(LLMatcher.grammar_from_regex("a*"), ENDS)
    clone = matcher.copy()
    (letter,) = vocabulary.encode("a")
    assert matcher.advance(0)
    assert allowed(matcher) == {*ENDS}
    assert not matcher.advance(letter)
    assert clone.advance(letter)


@pytest.mark.parametrize("vocab_size", [PADDED, 49_152, 1000])
def test_free_text_has_no_special_or_padding_token(vocab_size, vocabulary):
    grammar = LLMatcher.grammar_from_regex("(?s:.+)")
    matcher = Grammars(smollm(), vocab_size, False).matcher(grammar, ENDS)
    tokens = allowed(matcher, vocab_size)
    assert len(tokens) > vocab_size * 0.8
    assert max(tokens) < min(vocab_size, 49_152)
    assert not tokens & vocabulary.special
    assert not matcher.advance(49_160)


def test_what_cannot_work_is_a_grammar_error(grammars):
    with pytest.raises(GrammarError, match="regex"):
        grammars.matcher(LLMatcher.grammar_from_regex("("), ENDS)
    with pytest.raises(GrammarError, match="none of the model's tokens"):
        allowed(grammars.matcher('start: ""', []))


def test_a_tokenizer_that_has_gone_or_changed_is_not_the_grammars_fault(tmp_path):
    with pytest.raises(SetupError, match=r"no tokenizer\.json"):
        Grammars(tmp_path, 1000, False).matcher('start: "a"', ENDS)
    with pytest.raises(SetupError, match="has changed"):
        Grammars(smollm(), PADDED, False, "another hash").matcher('start: "a"', ENDS)

"""Control tokens come from the chat template alone. A client that spells one has written text.

The template's own spellings get a secret prefix before it runs. However it then joins, cuts or
quotes a client's strings, a spelling without the prefix isn't the template's.
"""

import functools
import re
import secrets
from collections import Counter
from collections.abc import Collection

from router.protocol.errors import InvalidRequest
from router.text.tokenizer import Tokenizer

_BRACKETED = re.compile(r"[<\[].+[>\]]")
# As in '<|' + message.role + '|>'. A role is one of a few words, so no client can abuse that.
_BEFORE_A_ROLE = r"""<\|(?=(?:['"]\s*[+~]|\{\{-?)\s*[\w.\['"]*\brole\b)"""


class ControlTokens:
    def __init__(self, tokenizer: Tokenizer, template: str, model_tags: Collection[str]) -> None:
        """The special tokens, and the added ones that a `template`, or a sample of its output, has.

        `model_tags` stand inside a turn, so an answer may be sent back with them.
        """
        self._tokenizer = tokenizer
        self._prefix = f"x{secrets.token_hex(16)}"
        self._spellings = {
            token: text
            for text, token in tokenizer.added.items()
            if token in tokenizer.special
            or (_BRACKETED.fullmatch(text) and text in template and text not in model_tags)
        }
        self._model_tags = model_tags
        self._as_text = functools.cache(self._encode_as_text)
        self.mark = functools.cache(self._mark)

    def mark_model_tags(self, answer: str) -> str:
        for tag in set(self._model_tags):
            answer = answer.replace(tag, self.mark(tag))
        return answer

    def unmark(self, text: str) -> str:
        return text.replace(self._prefix, "")

    def encode(self, marked: str) -> list[int]:
        """Where a client has spelled none, these are the tokenizer's own ids."""
        encoded = self._tokenizer.encode(self.unmark(marked))
        for token, count in Counter(encoded).items():
            if spelling := self._spellings.get(token):
                self._check_pairs(marked, spelling, count)
        tokens, position = [], 0
        for token in encoded:
            if (spelling := self._spellings.get(token)) is None:
                tokens.append(token)
                continue
            start = marked.find(spelling, position)
            if start < 0:
                raise _cannot_be_text(spelling)
            tokens += [token] if marked.endswith(self._prefix, 0, start) else self._as_text(token)
            position = start + len(spelling)
        return tokens

    def _check_pairs(self, marked: str, spelling: str, tokens: int) -> None:
        """A normalizer may pass over a spelling, or make one. Then they can't pair with tokens."""
        spelled = marked.count(spelling)
        if tokens > spelled or (
            tokens < spelled and marked.count(self._prefix + spelling) < spelled
        ):
            raise _cannot_be_text(spelling)

    def _mark(self, trusted: str) -> str:
        """Never give this a client's text."""
        found = [text for text in self._spellings.values() if text in trusted]
        patterns = map(re.escape, sorted(found, key=len, reverse=True))
        return re.sub("|".join([*patterns, _BEFORE_A_ROLE]), rf"{self._prefix}\g<0>", trusted)

    def _encode_as_text(self, token: int) -> list[int]:
        """In two parts. Each follows a line break, since some tokenizers begin with a space."""
        spelling, encode = self._spellings[token], self._tokenizer.encode
        skipped = len(encode("\n"))
        tokens = encode(f"\n{spelling[:1]}")[skipped:] + encode(f"\n{spelling[1:]}")[skipped:]
        spelled = b"".join(map(self._tokenizer.spell, tokens))
        if spelled != spelling.encode() or self._spellings.keys() & tokens:
            raise _cannot_be_text(spelling)
        return tokens


def _cannot_be_text(spelling: str) -> InvalidRequest:
    return InvalidRequest("messages", f"spell {spelling}, which this tokenizer can't take as text")

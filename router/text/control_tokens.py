"""Control tokens come from the chat template alone. A client that spells one has written text.

The template's own spellings get a secret prefix before it runs. However it then joins, cuts or
quotes a client's strings, a spelling without the prefix isn't the template's.
"""

import functools
import itertools
import re
import secrets
from collections import Counter
from collections.abc import Iterable, Set

from router.protocol.errors import InvalidRequest
from router.text.tokenizer import Tokenizer

_BRACKETED = re.compile(r"[<\[].+[>\]]")
_DEEPSEEK_BAR = "\uff5c"
"""DeepSeek spells its control tokens with this, and marks few of them special."""
# As in '<|' + message.role + '|>'. A role is one of a few words, so no client can abuse that.
_BEFORE_A_ROLE = r"""<\|(?=(?:['"]\s*[+~]|\{\{-?)\s*[\w.\['"]*\brole\b)"""


class ControlTokens:
    def __init__(self, tokenizer: Tokenizer, template: str, model_tags: Set[str]) -> None:
        """The special tokens, and the added ones that a `template`, or a sample of its output, has.

        `model_tags` stand inside a turn, so an answer may be sent back with them.
        """
        self._tokenizer = tokenizer
        self._prefix = f"x{secrets.token_hex(16)}"
        self._spellings = {
            token: text
            for text, token in tokenizer.added.items()
            if token in tokenizer.special
            or (_DEEPSEEK_BAR in text and text not in model_tags)
            or (_BRACKETED.fullmatch(text) and text in template and text not in model_tags)
        }
        self._pattern = re.compile(_any_of(self._spellings.values()))
        self._model_tags = model_tags
        self._line_break = tokenizer.encode("\n")
        self.mark = functools.cache(self._mark)

    def mark_model_tags(self, answer: str) -> str:
        for tag in self._model_tags:
            answer = answer.replace(tag, self.mark(tag))
        return answer

    def unmark(self, text: str) -> str:
        return text.replace(self._prefix, "")

    def encode(self, marked: str) -> list[int]:
        """Where a client has spelled none, these are the tokenizer's own ids."""
        trusted: Counter[str] = Counter()
        cuts = []  # The tokenizer sees no spelling that is cut after its first character.
        searched = 0
        while match := self._pattern.search(marked, searched):
            if marked.endswith(self._prefix, 0, match.start()):
                trusted[match.group()] += 1
                searched = match.end()
            else:
                cuts.append(searched := match.start() + 1)  # Another can start inside this one.
        bounds = itertools.pairwise([0, *cuts, len(marked)])
        pieces = (self.unmark(marked[start:end]) for start, end in bounds)
        tokens = self._tokenizer.encode(next(pieces))
        for piece in pieces:
            tokens += self._encode_continuation(piece)
        # A normalizer can make a spelling out of other characters.
        encoded = Counter(filter(None, map(self._spellings.get, tokens)))
        if forged := encoded - trusted:
            raise _cannot_be_text(min(forged))
        return tokens

    def _encode_continuation(self, piece: str) -> list[int]:
        """After a line break, since some tokenizers begin a text with a space."""
        tokens = self._tokenizer.encode(f"\n{piece}")
        skipped = len(self._line_break)
        if tokens[:skipped] != self._line_break:
            raise _cannot_be_text("a control token")
        return tokens[skipped:]

    def _mark(self, trusted: str) -> str:
        """Never give this a client's text."""
        return re.sub(f"{self._pattern.pattern}|{_BEFORE_A_ROLE}", rf"{self._prefix}\g<0>", trusted)


def _cannot_be_text(spelling: str) -> InvalidRequest:
    return InvalidRequest("messages", f"spell {spelling}, which this tokenizer can't take as text")


def _any_of(words: Iterable[str]) -> str:
    """A pattern for the longest of them. It is a trie, since a tokenizer can have thousands."""
    branches = []
    for first, group in itertools.groupby(sorted(words, reverse=True), lambda word: word[:1]):
        rest = _any_of(word[1:] for word in group) if first else ""
        branches.append(re.escape(first) + rest)
    return f"(?:{'|'.join(branches)})" if branches else "(?!)"

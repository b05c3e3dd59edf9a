"""One choice's output tokens, turned into text as they come."""

import codecs
from collections.abc import Sequence

from baton.v1 import worker_pb2 as pb
from router.protocol.request import CallDelta, Delta, FinishReason
from router.text.output_parser import OutputParser
from router.text.scanner import unsettled_from
from router.text.tokenizer import Tokenizer

_REASONS: dict[int, FinishReason] = {pb.STOP: "stop", pb.LENGTH: "length"}


class Detokenizer:
    """The text depends on the tokens alone, never on how they were grouped into outputs."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        stops: Sequence[str],
        min_tokens: int = 0,
        parser: OutputParser | None = None,
        *,
        keep_stop: bool = False,
        keep_special: bool = False,
        starts_text: bool = False,
        lead: str = "",
    ) -> None:
        """With `starts_text`, the output follows no text. The parser reads `lead` before it."""
        self._tokenizer = tokenizer
        self._spell = tokenizer.spell_first if starts_text else tokenizer.spell
        self._stops, self._min_tokens, self._keep_stop = stops, min_tokens, keep_stop
        self._parser = parser
        self._codes = parser.codes if parser else {}
        self._skipped = frozenset() if keep_special else tokenizer.special
        self._early_calls = self._read_lead(parser, lead) if parser and lead else []
        self.length = self.reasoning_tokens = 0
        # It isn't flushed at the end: a character that `max_tokens` cuts short is left out.
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._unsent = ""

    def extend(self, output: pb.Output) -> Delta:
        """Take a worker's output, up to the token that completes a stop string or a lone call."""
        parser = self._parser
        tokens = output.token_ids[:]
        reason = _REASONS.get(output.finish_reason)
        by_end_token = reason == "stop"
        stop = None
        text_tokens = tokens[:-1] if by_end_token and not self._keep_stop else tokens
        for count, token in enumerate(text_tokens, start=1):
            searched = len(self._unsent)
            if token in self._codes:
                self._unsent += self._utf8.decode(b"", final=True) + self._codes[token]
            elif token in self._skipped:
                continue
            else:
                self._unsent += self._utf8.decode(self._spell(token))
                self._spell = self._tokenizer.spell
            may_stop = self._stops and self.length + count > self._min_tokens
            if may_stop and (found := self._find_stop(searched)):
                stop_at, stop = found
                stop_at += len(stop) if self._keep_stop else 0
                self._unsent, tokens = self._unsent[:stop_at], tokens[:count]
                reason, by_end_token = "stop", False
                break
            if parser and self._feed(parser, self.length + count) and parser.ends_at_call:
                self._unsent, tokens = "", tokens[:count]
                reason, by_end_token = "tool_calls", False
                break
        text = self._unsent if reason else self._take_settled()
        self.length += len(tokens)
        delta = Delta(text, tokens, output.logprobs[: len(tokens)], reason, stop_string=stop)
        if parser is not None:
            parser.parse(delta, by_end_token)
        if self._early_calls:
            delta.calls, self._early_calls = [*self._early_calls, *delta.calls], []
        return delta

    def _read_lead(self, parser: OutputParser, lead: str) -> Sequence[CallDelta]:
        """Its text isn't the answer's, but a call that it begins is returned whole."""
        for token, code in self._codes.items():
            lead = lead.replace(self._tokenizer.label(token), code)
        delta = Delta(lead, [], [], None)
        parser.parse(delta, by_end_token=False)
        return delta.calls

    def _feed(self, parser: OutputParser, length: int) -> bool:
        """Token by token, to see which is the reasoning's last. Returns whether a call is whole."""
        before = parser.reasoning_chars
        called = parser.feed(self._take_settled())
        if parser.reasoning_chars > before:
            self.reasoning_tokens = length
        return called

    def _take_settled(self) -> str:
        """The text that can't be the start of a stop string."""
        settled = unsettled_from(self._unsent, self._stops)
        text, self._unsent = self._unsent[:settled], self._unsent[settled:]
        return text

    def _find_stop(self, searched: int) -> tuple[int, str] | None:
        """The first stop string that ends after the first `searched` characters, and its start."""
        text = self._unsent
        hits = [(text.find(s, max(0, searched + 1 - len(s))), s) for s in self._stops if s in text]
        return min((hit for hit in hits if hit[0] >= 0), default=None)

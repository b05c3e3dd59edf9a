"""One request's output tokens, turned into text as they come."""

import codecs
from collections.abc import Sequence

from baton.v1 import worker_pb2 as pb
from router.request import Delta, FinishReason
from router.tokenizer import Tokenizer

_REASONS: dict[int, FinishReason] = {pb.STOP: "stop", pb.LENGTH: "length"}


class Transcript:
    """The text depends on the tokens alone, never on how they were grouped into outputs."""

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str], prompt_tokens: int) -> None:
        self._tokenizer = tokenizer
        self._stops = stops
        self._prompt_tokens = prompt_tokens
        self._completion_tokens = 0
        # It is never flushed: a character that `max_tokens` cuts short is left out.
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._unsent = ""

    def extend(self, output: pb.Output) -> Delta:
        """Take a worker's output, up to the token that completes a stop string."""
        tokens = output.token_ids[:]
        reason = _REASONS.get(output.finish_reason)
        spoken = tokens[:-1] if reason == "stop" else tokens
        for count, token in enumerate(spoken, start=1):
            self._unsent += self._utf8.decode(self._tokenizer.text_bytes(token))
            if (stop_at := self._find_stop()) is not None:
                self._unsent, tokens, reason = self._unsent[:stop_at], tokens[:count], "stop"
                break
        settled = len(self._unsent) if reason else self._find_partial_stop()
        text, self._unsent = self._unsent[:settled], self._unsent[settled:]
        self._completion_tokens += len(tokens)
        logprobs = output.logprobs[: len(tokens)]
        return Delta(text, tokens, logprobs, reason, self._prompt_tokens, self._completion_tokens)

    def _find_stop(self) -> int | None:
        starts = [self._unsent.find(stop) for stop in self._stops if stop in self._unsent]
        return min(starts, default=None)

    def _find_partial_stop(self) -> int:
        """Where the text that could still become a stop string begins."""
        if self._stops:
            for start in range(len(self._unsent)):
                tail = self._unsent[start:]
                if any(stop.startswith(tail) for stop in self._stops):
                    return start
        return len(self._unsent)

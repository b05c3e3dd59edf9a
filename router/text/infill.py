"""The prompt with which a code model fills the gap between two texts."""

from router.protocol.errors import InvalidRequest
from router.text.control_tokens import ControlTokens
from router.text.tokenizer import Tokenizer

_MARKERS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    tuple(f"<\uff5cfim\u2581{word}\uff5c>" for word in ("begin", "hole", "end")),
)
"""Qwen's, StarCoder's and DeepSeek's: before the first text, between the two, and after both."""


class Infill:
    def __init__(self, tokenizer: Tokenizer) -> None:
        known = (each for each in _MARKERS if tokenizer.added.keys() >= set(each))
        self._markers = next(known, ())
        self._controls = ControlTokens(tokenizer, "".join(self._markers), model_tags=set())

    def encode(self, before: str, after: str) -> list[int]:
        """Both are a file's text, in which a control token's spelling stays text."""
        if not self._markers:
            raise InvalidRequest("suffix", "this model has no fill-in-the-middle tokens")
        start, gap, end = map(self._controls.mark, self._markers)
        try:
            return self._controls.encode(start + before + gap + after + end)
        except InvalidRequest as error:
            raise InvalidRequest("suffix", f"it and the prompt {error.problem}") from None

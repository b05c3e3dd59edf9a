"""An answer's text, split as it streams into reasoning, content and tool calls."""

from router.protocol.request import Delta
from router.text.formats.base import AnswerParts, OutputFormat
from router.text.scanner import Scanner
from router.text.tokenizer import Tokenizer


class OutputParser:
    def __init__(self, output_format: OutputFormat, id_stem: str, tokenizer: Tokenizer) -> None:
        tool_format, added = output_format.tool_format, tokenizer.added
        tags = dict.fromkeys(tool_format.tags(output_format))
        self._scanner = Scanner(tag for tag in tags if added.get(tag) in tokenizer.special)
        self.codes = {added[tag]: code for tag, code in self._scanner.codes.items()}
        """What to feed for each special token that is a marker."""
        self.ends_at_call = bool(output_format.functions) and not output_format.parallel_calls
        self._answer = AnswerParts(output_format, id_stem, self._scanner.codes)
        self._steps = tool_format.read(self._scanner, self._answer)

    @property
    def reasoning_chars(self) -> int:
        return self._answer.reasoning.length

    def feed(self, text: str) -> bool:
        """Read ahead of `parse`. Returns whether a call is whole."""
        self._scanner.feed(text)
        next(self._steps, None)
        return self._answer.completed > 0

    def parse(self, delta: Delta, by_end_token: bool) -> None:
        """Move the delta's text to where it belongs."""
        answer = self._answer
        if delta.finish_reason:
            self._scanner.close(cut=not by_end_token)
        self.feed(delta.text)
        delta.reasoning, delta.text = answer.reasoning.read(), answer.content.read()
        delta.calls = answer.read_calls()
        for call in delta.calls:  # A JSON escape can spell half a character.
            call.arguments = call.arguments.encode(errors="replace").decode()
        if delta.finish_reason and not answer.opened:
            delta.text += "".join(answer.content.held)
        if by_end_token and answer.completed == answer.opened > 0:
            delta.finish_reason = "tool_calls"

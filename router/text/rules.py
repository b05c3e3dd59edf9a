"""A grammar in llguidance's Lark syntax, built rule by rule."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from router.protocol.errors import InvalidRequest

MAX_GRAMMAR_BYTES = 256 * 2**10

TAG = re.compile(r"(<[^<>]+>)")
"""A tokenizer may have one token for such a piece of a format."""
PLACEHOLDER = re.compile("(NAME|NUMBER|ARGUMENTS)")
ANYTHING = "(?s:.*)"
_CHARACTER = "(?s:.)"

# With free white space, a weak model can spend all its tokens on it.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class OnlyJson(Exception):
    """A schema that can be enforced only on JSON."""


class Length(NamedTuple):
    least: int
    most: int | None

    def __str__(self) -> str:
        """As a count of repeats."""
        return f"{{{self.least},{'' if self.most is None else self.most}}}"


class Rules:
    """Each method returns an expression, and keeps the rules that it refers to."""

    def __init__(
        self, tokens: Mapping[str, int], field: str, max_bytes: int = MAX_GRAMMAR_BYTES
    ) -> None:
        """`tokens` are the tokenizer's added ones. `field` is at fault if the rules get too big."""
        self.schemas: list[Mapping[str, Any]] = []
        self._tokens, self._field = tokens, field
        self._names: dict[tuple[str, str, str], str] = {}
        self._bytes, self._max_bytes = 0, max_bytes

    def grammar(self, start: str) -> str:
        lines = [f"{name}{options}: {body}" for (body, _, options), name in self._names.items()]
        return "\n".join([f"start: {start}", *lines])

    def rule(self, body: str, stem: str = "rule", options: str = "") -> str:
        key = body, stem, options
        if key not in self._names:
            self._names[key] = f"{stem}_{len(self._names)}"
            self._bytes += len(body)
        if self._bytes > self._max_bytes:
            problem = f"is larger than {self._max_bytes} bytes as a grammar"
            raise InvalidRequest(self._field, problem)
        return self._names[key]

    def lexeme(self, body: str) -> str:
        return self.rule(body, "TEXT")

    def any_of(self, expressions: Iterable[str]) -> str:
        return self.rule(" | ".join(expressions))

    def json(self, schema: Mapping[str, Any]) -> str:
        known = len(self._names)
        name = self.rule("%json " + json.dumps({**schema, "x-guidance": _JSON_STYLE}))
        if len(self._names) > known:
            self.schemas.append(schema)
        return name

    def literal(self, text: str) -> str:
        """llguidance keeps added tokens apart from the text that spells them."""
        pieces, plain = [], ""
        for piece in TAG.split(text):
            if piece in self._tokens:
                pieces += [json.dumps(plain), f"<[{self._tokens[piece]}]>"]
                plain = ""
            else:
                plain += piece
        return " ".join(piece for piece in [*pieces, json.dumps(plain)] if piece != '""')

    def call(self, form: str, name: str, arguments: str) -> str:
        """A form with its placeholders filled in. `arguments` is an expression."""
        filled = {"NUMBER": "/[0-9]{1,4}/", "ARGUMENTS": arguments}
        # The name is one literal with the text around it. Alone, one name could be another's
        # start, and the lexer couldn't tell where it ends.
        parts = PLACEHOLDER.split(form.replace("NAME", "\0"))
        return " ".join(
            filled[part] if part in filled else self.literal(part.replace("\0", name))
            for part in parts
        )

    def without(self, marker: str) -> str:
        """Free text that doesn't spell the marker."""
        return self.lexeme(f"/{ANYTHING}/ & ~/{ANYTHING}{_escape(marker)}{ANYTHING}/")

    def through(self, marker: str) -> str:
        """Free text, up to and including the marker."""
        if marker in self._tokens:
            return f"{self.without(marker)} {self.literal(marker)}"
        return self.rule(f"/{ANYTHING}{_escape(marker)}/", options="[lazy]")

    def closed(self, texts: Iterable[str | Length], marker: str, padding: str = "") -> str:
        """One of the texts, or one of such a length, then the padding and the first marker."""
        if marker in self._tokens:
            options = (json.dumps(t) if isinstance(t, str) else f"/{_CHARACTER}{t}/" for t in texts)
            value = f"({' | '.join(options)}) {self.literal(padding)}"
            return f"{self.lexeme(value)} {self.literal(marker)}"
        # llguidance runs out of fuel where a count meets a negation. So this is lazy instead.
        end = (f"({json.dumps(padding)[1:-1]})?" if padding else "") + _escape(marker)

        def option(text: str | Length) -> str:
            if isinstance(text, str):
                return json.dumps(text + padding + marker)
            if text.least == 0:
                return f"/{_CHARACTER}{text}{end}/"
            if text == Length(1, None):
                return f"/{ANYTHING}{end}/ & ~/{end}{ANYTHING}/"
            raise OnlyJson

        return self.rule(self.lexeme(" | ".join(map(option, texts))), options="[lazy]")

    def text_then(self, marker: str, rest: str) -> str:
        """Free text, in which the marker can only be followed by `rest`."""
        if marker in self._tokens:
            return f"{self.without(marker)} ({self.literal(marker)} {rest})?"
        return f"({self.without(marker)} | {self.through(marker)} {rest})"


def _escape(marker: str) -> str:
    return re.sub(r"[|/]", r"\\\g<0>", marker)

"""A grammar in llguidance's Lark syntax, built rule by rule."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from router.protocol.errors import InvalidRequest

MAX_GRAMMAR_BYTES = 256 * 2**10

TAG = re.compile(r"(<[^<>]+>)")
"""A tokenizer may have one token for such a piece of a format."""
_INNER = re.compile("(\uff5c\\w+\uff5c)")
"""Or it has one for such a piece of a tag."""
PLACEHOLDER = re.compile("(NAME|NUMBER|ARGUMENTS)")
ANYTHING = "(?s:.*)"
_KEY = r"""[^\s"':<>{}\[\],]+( [^\s"':<>{}\[\],]+)*"""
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


class Text(NamedTuple):
    """Those that match an expression of regular expressions."""

    expression: str


class Rules:
    """Each method returns an expression, and keeps the rules that it refers to."""

    def __init__(
        self, tokens: Mapping[str, int], field: str, max_bytes: int = MAX_GRAMMAR_BYTES
    ) -> None:
        """`tokens` are the tokenizer's `markers`. `field` is at fault if the rules get too big."""
        self.schemas: list[Mapping[str, Any]] = []
        self.costly: list[str] | None = []
        """Lexemes that llguidance may give up on. With None, their schemas raise OnlyJson."""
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

    def named(self, name: str, body: str) -> str:
        """A rule that can refer to itself."""
        self._names[body, name, ""] = name
        return name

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
        """With a token for each of the markers that it spells."""
        return " ".join(
            f"<[{self._tokens[piece]}]>" if index % 2 else json.dumps(piece)
            for index, piece in enumerate(self._split(text))
            if piece
        )

    def _split(self, text: str) -> list[str]:
        """Plain text and tokens by turns, with plain text first and last."""
        pieces = [""]
        for tag in TAG.split(text):
            for piece in [tag] if tag in self._tokens else _INNER.split(tag):
                if piece in self._tokens:
                    pieces += [piece, ""]
                else:
                    pieces[-1] += piece
        return pieces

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

    def key(self, form: str, key: str) -> str:
        """The form, with this KEY."""
        return self.literal(form.replace("KEY", key))

    def other_key(self, form: str, keys: Iterable[str]) -> str:
        """The form, with a KEY that is none of these."""
        plain = next(piece for piece in self._split(form) if "KEY" in piece)
        first, _, last = map(self.literal, form.partition(plain))
        before, _, after = map(self.literal, plain.partition("KEY"))
        taken = " | ".join(map(json.dumps, keys))
        key = f"(/{_KEY}/ & ~({taken}))" if taken else f"/{_KEY}/"
        return f"{first} {self.lexeme(f'{before} {key} {after}')} {last}"

    def without(self, marker: str) -> str:
        """Free text that doesn't spell the marker."""
        return self.lexeme(f"/{ANYTHING}/ & ~/{ANYTHING}{_escape(marker)}{ANYTHING}/")

    def through(self, marker: str) -> str:
        """Free text, up to and including the marker."""
        if marker in self._tokens:
            return f"{self.without(marker)} {self.literal(marker)}"
        return self.rule(f"/{ANYTHING}{_escape(marker)}/", options="[lazy]")

    def closed(self, texts: Sequence[str | Length | Text], marker: str, padding: str = "") -> str:
        """One of the texts, or one of such a length, then the padding and the first marker."""

        def value(text: str | Length | Text) -> str:
            if isinstance(text, str):
                return json.dumps(text)
            return f"/{_CHARACTER}{text}/" if isinstance(text, Length) else f"({text.expression})"

        before, *tokens = self._split(marker)
        if tokens:
            # A token that isn't special reads the same when it is spelled.
            free = self.without(marker)
            each = (free if text == Length(0, None) else value(text) for text in texts)
            values = f"({' | '.join(each)}) {self.literal(padding + before)}"
            return f"{self.lexeme(values)} {self.literal(''.join(tokens))}"
        # llguidance can run out of fuel where a count meets a negation. Lazy needs few of those.
        end = (f"({json.dumps(padding)[1:-1]})?" if padding else "") + _escape(marker)

        def option(text: str | Length | Text) -> str:
            if isinstance(text, str):
                return json.dumps(text + padding + marker)
            if isinstance(text, Text):
                unmarked = f"{value(text)} & ~/{ANYTHING}{_escape(marker)}{ANYTHING}/"
                return f"({unmarked}) {json.dumps(padding + marker)}"
            if text.least == 0:
                return f"/{_CHARACTER}{text}{end}/"
            too_short = f"/{_CHARACTER}{Length(0, text.least - 1)}{end}{ANYTHING}/"
            return f"/{_CHARACTER}{text}{end}/ & ~{too_short}"

        body = " | ".join(map(option, texts))
        if any(isinstance(t, Text) or (isinstance(t, Length) and t.least > 1) for t in texts):
            if self.costly is None:
                raise OnlyJson
            self.costly.append(body)
        return self.rule(self.lexeme(body), options="[lazy]")

    def text_then(self, marker: str, rest: str) -> str:
        """Free text, in which the marker can only be followed by `rest`."""
        free, (before, *tokens) = self.without(marker), self._split(marker)
        if marker in self._tokens:
            return f"{free} ({self.literal(marker)} {rest})?"
        if tokens:
            lead = self.lexeme(f"{free} {self.literal(before)}")
            return f"({free} | {lead} {self.literal(''.join(tokens))} {rest})"
        return f"({free} | {self.through(marker)} {rest})"


def _escape(marker: str) -> str:
    return re.sub(r"[|/]", r"\\\g<0>", marker)

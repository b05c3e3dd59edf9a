"""What a request demands of its output, as a grammar in llguidance's Lark syntax."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from llguidance import regex_to_lark

from baton.sampling.grammar import GrammarError, check_grammar
from router.protocol.conversation import Function
from router.protocol.errors import InvalidRequest
from router.protocol.request import Constraint
from router.text.output_parser import OutputFormat, ReasoningMode
from router.text.tool_formats import END_THINK, PLACEHOLDER, TAG, THINK

MAX_GRAMMAR_BYTES = 256 * 2**10
# Compiling can take time and memory by the square of these, and can't be cancelled.
MAX_PATTERN_CHARS = 16_384
MAX_PROPERTIES = 5000

# With free white space, a weak model can spend all its tokens on it.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ANYTHING = "(?s:.*)"


def build_grammar(
    constraint: Constraint | None,
    output_format: OutputFormat | None,
    required: Sequence[Function],
    tokens: Mapping[str, int],
) -> str:
    """Empty if the output is free. `tokens` are the tokenizer's added ones. Blocks."""
    functions = list(output_format.functions.values()) if output_format else []
    if not (constraint or required or any(function.strict for function in functions)):
        return ""
    if constraint and not required:
        shape = {"pattern": constraint.value} if constraint.kind == "regex" else constraint.value
        _check_cost(shape, constraint.field)
        trial = _Rules({})
        _check(trial.grammar(trial.content(constraint)), constraint.field)
    rules = _Rules(tokens)
    if output_format is None:
        assert constraint is not None
        return rules.grammar(rules.content(constraint))
    if functions:
        _check_cost([function.parameters for function in required or functions], "tools")
        trial = _Rules({})
        _check(trial.grammar(trial.calls(output_format, required or functions)), "tools")
    if required:
        answer = rules.calls(output_format, required)
    elif constraint is None:
        answer = rules.text_then_calls(output_format, functions)
    elif functions:
        answer = f"({rules.content(constraint)} | {rules.calls(output_format, functions)})"
    else:
        answer = rules.content(constraint)
    return rules.grammar(f"{rules.reasoning(output_format.reasoning)} {answer}")


def _check_cost(schemas: object, field: str) -> None:
    unseen = [schemas]
    characters = properties = 0
    while unseen:
        node = unseen.pop()
        if isinstance(node, list):
            unseen += node
        elif isinstance(node, dict):
            unseen += node.values()
            patterns = [node.get("pattern"), *_names(node, "patternProperties")]
            characters += sum(len(each) for each in patterns if isinstance(each, str))
            properties += len(_names(node, "properties") | _names(node, "required"))
    if characters > MAX_PATTERN_CHARS:
        raise InvalidRequest(field, f"has more than {MAX_PATTERN_CHARS} characters of patterns")
    if properties > MAX_PROPERTIES:
        raise InvalidRequest(field, f"has more than {MAX_PROPERTIES} properties")


def _names(schema: Mapping[str, Any], keyword: str) -> set[str]:
    names = schema.get(keyword)
    return {n for n in names if isinstance(n, str)} if isinstance(names, dict | list) else set()


def _check(grammar: str, field: str) -> None:
    if len(grammar) > MAX_GRAMMAR_BYTES:
        raise InvalidRequest(field, f"is larger than {MAX_GRAMMAR_BYTES} bytes as a grammar")
    try:
        check_grammar(grammar)
    except GrammarError as error:
        raise InvalidRequest(field, str(error)) from None


class _Rules:
    """Each method returns an expression, and keeps the rules that it refers to."""

    def __init__(self, tokens: Mapping[str, int]) -> None:
        self._tokens = tokens
        self._lines: list[str] = []

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def content(self, constraint: Constraint) -> str:
        match constraint.kind:
            case "json":
                return self._json(constraint.value)
            case "choice":
                return self._rule(" | ".join(map(json.dumps, constraint.value)), "TEXT")
        if (len(constraint.value) - len(constraint.value.rstrip("\\"))) % 2:
            raise InvalidRequest(constraint.field, "ends in the middle of an escape")
        return self._rule(f"/{regex_to_lark(constraint.value, 'dw')}/", "TEXT")

    def reasoning(self, mode: ReasoningMode) -> str:
        if mode == "never":
            return ""
        thought = f'{self._through(END_THINK)} ("\\n" | "\\n\\n")?'
        return thought if mode == "begun" else f"({self._literal(THINK)} {thought})?"

    def calls(self, output_format: OutputFormat, functions: Sequence[Function]) -> str:
        tool_format = output_format.tool_format
        opening = "" if tool_format.bare else self._literal(tool_format.opening)
        return f"{opening} {self._after_opening(output_format, functions)}"

    def text_then_calls(self, output_format: OutputFormat, functions: Sequence[Function]) -> str:
        """Anything, except that a call must fit its schema."""
        opening = output_format.tool_format.opening
        calls = self._after_opening(output_format, functions)
        if output_format.tool_format.bare:
            text = self._rule(rf"/\s*[^\s{{]{_ANYTHING}/", "TEXT")
            return f"({text} | {self._literal(opening)}? {calls})"
        if opening in self._tokens:
            return f"{self._without(opening)} ({self._literal(opening)} {calls})?"
        return f"({self._without(opening)} | {self._through(opening)} {calls})"

    def _after_opening(self, output_format: OutputFormat, functions: Sequence[Function]) -> str:
        tool_format = output_format.tool_format
        call = self._rule(" | ".join(self._call(tool_format.call, each) for each in functions))
        separator = self._literal(tool_format.separator)
        more = f"({separator} {call})*" if output_format.parallel_calls else ""
        start, end = tool_format.brackets
        closing = "" if tool_format.bare else tool_format.closing
        return f"{self._literal(start)} {call} {more} {self._literal(end + closing)}"

    def _call(self, form: str, function: Function) -> str:
        schema = function.parameters or {"properties": {}, "additionalProperties": False}
        rules = {"NUMBER": "/[0-9]{1,4}/", "ARGUMENTS": self._json({"type": "object"} | schema)}
        # The name is one literal with the text around it. Alone, one name could be another's
        # start, and the lexer couldn't tell where it ends.
        parts = PLACEHOLDER.split(form.replace("NAME", "\0"))
        return " ".join(
            rules.get(part) or self._literal(part.replace("\0", function.name)) for part in parts
        )

    def _json(self, schema: dict[str, Any]) -> str:
        return self._rule("%json " + json.dumps(schema | {"x-guidance": _JSON_STYLE}))

    def _through(self, marker: str) -> str:
        """Free text, up to and including the marker."""
        if marker in self._tokens:
            return f"{self._without(marker)} {self._literal(marker)}"
        return self._rule(f"/{_ANYTHING}{_escape(marker)}/", options="[lazy]")

    def _without(self, marker: str) -> str:
        return self._rule(f"/{_ANYTHING}/ & ~/{_ANYTHING}{_escape(marker)}{_ANYTHING}/", "TEXT")

    def _literal(self, text: str) -> str:
        """llguidance keeps added tokens apart from the text that spells them."""
        pieces, plain = [], ""
        for piece in TAG.split(text):
            if piece in self._tokens:
                pieces += [json.dumps(plain), f"<[{self._tokens[piece]}]>"]
                plain = ""
            else:
                plain += piece
        return " ".join(piece for piece in [*pieces, json.dumps(plain)] if piece != '""')

    def _rule(self, body: str, stem: str = "rule", options: str = "") -> str:
        name = f"{stem}_{len(self._lines)}"
        self._lines.append(f"{name}{options}: {body}")
        return name


def _escape(marker: str) -> str:
    return re.sub(r"[|/]", r"\\\g<0>", marker)

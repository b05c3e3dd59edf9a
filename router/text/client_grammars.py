"""Grammars that a client writes, and structural tags, as rules within a request's grammar."""

import json
import re
from typing import Any

from llguidance.gbnf_to_lark import gbnf_to_lark

from baton.sampling.grammar import GrammarError, check_grammar
from router.protocol.errors import InvalidRequest
from router.text.enforceable import exact
from router.text.rules import ANYTHING, TAG, Rules

MAX_TAGS = 256
MAX_TRIGGER_CHARS = 1024
"""Of all the triggers of one text."""

_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+[ \t]*::=", re.MULTILINE)
_NEUTRAL = {"excludes": [], "style": "json", "any_order": False}


def grammar_rule(rules: Rules, text: str, field: str) -> str:
    """`text` is GBNF, or Lark."""
    try:
        lark = gbnf_to_lark(text) if _GBNF_RULE.search(text) else text
    except Exception as error:  # The converter raises bare Exceptions.
        raise InvalidRequest(field, f"isn't valid GBNF: {error}") from None
    try:  # Alone, so that it can't close the braces around it.
        check_grammar(lark)
    except GrammarError as error:
        problem = "can't name special tokens" if "special token" in str(error) else str(error)
        raise InvalidRequest(field, problem) from None
    return rules.rule(f"%lark {{\n{lark}\n}}")


def structural_tag_rule(rules: Rules, tag: dict[str, Any], field: str) -> str:
    """In XGrammar's two shapes: a `format`, or `structures` with `triggers`."""
    match tag:
        case {"format": form}:
            return _Formats(rules, field).rule(form)
        case {"structures": list(structures), "triggers": triggers}:
            form = {"type": "triggered_tags", "triggers": triggers}
            return _Formats(rules, field).rule(form | {"tags": list(map(_as_tag, structures))})
    raise InvalidRequest(field, "needs a format, or structures and triggers")


def _as_tag(structure: object) -> object:
    match structure:
        case {"schema": schema, **rest}:
            return rest | {"content": {"type": "json_schema", "json_schema": schema}}
    return structure


class _Formats:
    def __init__(self, rules: Rules, field: str) -> None:
        self._rules, self._field = rules, field

    def rule(self, form: object) -> str:
        rules = self._rules
        match form:
            case {"type": "const_string", "value": str(text), **rest}:
                expression = rules.literal(text) or '""'
            case {"type": "json_schema", "json_schema": dict(schema), **rest}:
                expression = rules.json(exact(schema))
            case {"type": "sequence", "elements": [_, *_] as parts, **rest}:
                expression = " ".join(map(self.rule, parts))
            case {"type": "or", "elements": [_, *_] as options, **rest}:
                expression = " | ".join(map(self.rule, options))
            case {"type": "tag"}:
                begin, after = self._tag(form)
                return rules.rule(f"{rules.literal(begin)} {after}")
            case {
                "type": "triggered_tags",
                "triggers": [*triggers],
                "tags": [_, *_] as tags,
                **rest,
            }:
                flags = [
                    bool(rest.pop(name, False)) for name in ("at_least_one", "stop_after_first")
                ]
                expression = self._triggered(triggers, tags, *flags)
            case _:
                kinds = "const_string, json_schema, sequence, or, tag and triggered_tags"
                raise self._error(f"has a format that isn't a whole one of {kinds}")
        self._check_rest(rest)
        return rules.rule(expression)

    def _tag(self, tag: object) -> tuple[str, str]:
        """Its beginning, and an expression for what follows that."""
        match tag:
            case {"begin": str(begin), "content": content, "end": str(end), **rest}:
                self._check_rest({key: value for key, value in rest.items() if key != "type"})
            case _:
                raise self._error("has a tag that lacks its begin, its content or its end")
        if content == {"type": "any_text"}:
            self._check_triggers([end])
            return begin, self._text_then(end, end, [end])
        return begin, f"{self.rule(content)} {self._rules.literal(end)}"

    def _triggered(
        self, triggers: list[Any], tags: list[Any], at_least_one: bool, stop_after_first: bool
    ) -> str:
        """Free text, in which a trigger can only be the beginning of a tag."""
        self._check_triggers(triggers)
        if len(tags) > MAX_TAGS:
            raise self._error(f"has more than {MAX_TAGS} tags")
        alone, after_text = [], []
        for begin, after in map(self._tag, tags):
            trigger = next((each for each in triggers if begin.startswith(each)), None)
            if trigger is None:
                raise self._error(f"has a tag that no trigger begins: {begin[:40]!r}")
            alone.append(f"{self._rules.literal(begin)} {after}")
            after_text.append(f"{self._text_then(begin, trigger, triggers)} {after}")
        later, text = self._rules.any_of(after_text), self._without(triggers)
        first = self._rules.any_of(alone) if at_least_one else ""
        if stop_after_first:
            return first or f"{later} | {text}"
        return f"{first} {later}* {text}"

    def _text_then(self, marker: str, trigger: str, triggers: list[str]) -> str:
        """Free text, and then the marker, which the text's first trigger begins."""
        rules, first = self._rules, TAG.match(marker)
        if first and rules.literal(first[0]) != json.dumps(first[0]):
            # It starts with a token, which no free text can hold.
            return f"{self._without(triggers)} {rules.literal(marker)}"
        text = rules.rule(rules.lexeme(f"/{ANYTHING}/ {json.dumps(trigger)}"), options="[lazy]")
        return f"{text} {rules.literal(marker.removeprefix(trigger))}"

    def _without(self, markers: list[str]) -> str:
        any_marker = " | ".join(map(json.dumps, markers))
        return self._rules.lexeme(f"/{ANYTHING}/ & ~(/{ANYTHING}/ ({any_marker}) /{ANYTHING}/)")

    def _check_triggers(self, triggers: list[Any]) -> None:
        if not triggers or not all(isinstance(each, str) and each for each in triggers):
            raise self._error("needs triggers that are strings, and not empty")
        if sum(map(len, triggers)) > MAX_TRIGGER_CHARS:
            raise self._error(f"has more than {MAX_TRIGGER_CHARS} characters of triggers")

    def _check_rest(self, rest: dict[Any, Any]) -> None:
        for key, value in rest.items():
            if value is not None and value != _NEUTRAL.get(key):
                raise self._error(f"has {key[:40]}, which isn't supported")

    def _error(self, problem: str) -> InvalidRequest:
        return InvalidRequest(self._field, problem)

"""Gemma 4's calls: JSON's brackets, with bare keys, and a token for the quotes around a string."""

import contextlib
from dataclasses import dataclass

from router.text.formats import schemas
from router.text.formats.base import Json, Mark, content_before_calls
from router.text.formats.inline import InlineFormat
from router.text.formats.notations import Notation
from router.text.rules import Length, OnlyJson, Rules

QUOTE, CALL, END_CALL = '<|"|>', "<|tool_call>", "<tool_call|>"
_SCALARS = ("boolean", "integer", "null", "number")
_MAX_DEPTH = 32
_ANY: Json = {}


class GemmaNotation(Notation):
    quote = QUOTE

    def _own_rule(self, rules: Rules, schema: Json) -> str:
        return _Values(rules, schema).object(schema, 0)


class _Values:
    """Rules for the parts of one schema. A part that the notation can't express is JSON."""

    def __init__(self, rules: Rules, root: Json) -> None:
        self._rules, self._root = rules, root
        self._known: dict[int, str | None] = {}
        """By a part's identity. None while it is being built, so a cycle ends in JSON."""

    def object(self, schema: Json, depth: int) -> str:
        rules = self._rules
        first = rest = ""  # The members from here on: as the first ones, and after a comma.
        members, others = schemas.members(schema, self._root)
        if others is not None:
            name = rules.other_key("KEY:", [member.key for member in members])
            member = rules.rule(f"{name} {self._value(others, depth + 1)}")
            first, rest = f'({member} ("," {member})*)?', f'("," {member})*'
        # The template sorts keys, so that is the order in which the model writes them.
        members.sort(key=lambda member: member.key.lower())
        for key, value, required in reversed(members):
            member = rules.rule(f"{rules.literal(f'{key}:')} {self._value(value, depth + 1)}")
            if required:
                first, rest = f"{member} {rest}", f'"," {member} {rest}'
            else:
                first = f"{member} {rest} | {first}" if first else f"({member} {rest})?"
                rest = f'("," {member})? {rest}'
            first, rest = rules.rule(first), rules.rule(rest)
        return f'"{{" {first} "}}"'

    def _value(self, schema: Json, depth: int) -> str:
        if id(schema) not in self._known and depth < _MAX_DEPTH:
            self._known[id(schema)] = None
            with contextlib.suppress(OnlyJson):
                self._known[id(schema)] = self._any_of(schema, depth)
        return self._known.get(id(schema)) or self._json(schema)

    def _any_of(self, schema: Json, depth: int) -> str:
        options = schemas.alternatives(schema, self._root)
        scalars = [each for each in options if each.get("type") in _SCALARS]
        own = [self._option(each, depth) for each in options if each.get("type") not in _SCALARS]
        return self._rules.any_of([*own, self._json({"anyOf": scalars})] if scalars else own)

    def _option(self, option: Json, depth: int) -> str:
        match option:
            case {"type": "string"}:
                text = self._rules.closed(schemas.strings(option, QUOTE), QUOTE)
                return f"{self._rules.literal(QUOTE)} {text}"
            case {"type": "object"}:
                return self.object(option, depth)
            case {} if not option:
                return self._anything()
            case {"type": "array", **rest} if isinstance(items := rest.pop("items", _ANY), dict):
                least, most = schemas.length(rest.pop("minItems", 0), rest.pop("maxItems", None))
                if not rest:
                    item = self._value(items, depth + 1)
                    others = Length(max(least - 1, 0), most and most - 1)
                    more = "" if most == 1 else f'("," {item}){others}'
                    return f'"[" ({item} {more}){"" if least else "?"} "]"'
        raise OnlyJson

    def _anything(self) -> str:
        rules, name = self._rules, "any_value"
        member = f"{rules.other_key('KEY:', [])} {name}"
        options = [
            self._option({"type": "string"}, 0),
            self._json({"type": list(_SCALARS)}),
            f'"[" ({name} ("," {name})*)? "]"',
            f'"{{" ({member} ("," {member})*)? "}}"',
        ]
        return rules.named(name, " | ".join(options))

    def _json(self, schema: Json) -> str:
        return self._rules.json(schemas.standalone(schema, self._root))


@dataclass(frozen=True, kw_only=True)
class GemmaFormat(InlineFormat):
    def model_tags(self) -> set[str]:
        """None: its tags also declare tools, and quote their results."""
        return set()

    def arrange(self, turns: list[Json], mark: Mark) -> list[Json]:
        """The template would put a turn's content after the results, and end the turn there."""
        return content_before_calls(turns)

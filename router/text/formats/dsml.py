"""DeepSeek's markup for calls, from V3.2 on. Each tag has one token in it, and text around that."""

import contextlib
import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from router.protocol.conversation import Function
from router.text.formats import schemas
from router.text.formats.base import Json, Mark, OutputFormat
from router.text.formats.inline import InlineFormat
from router.text.formats.notations import TaggedNotation
from router.text.rules import Length, OnlyJson, Rules, Text
from router.text.scanner import unsettled_from

DSML = "\uff5cDSML\uff5c"
_INVOKE, _PARAMETER = f"<{DSML}invoke", f"<{DSML}parameter"
_END_INVOKE, _END_PARAMETER = f"</{DSML}invoke>", f"</{DSML}parameter>"
_FLAG = re.compile(r"""\sstring=["']?(true|false)["']?\s*$""")
_FLAGS = ('" string="true"', '" string="false"')


class DsmlNotation(TaggedNotation):
    """An argument's tag says whether its value is a bare string or JSON."""

    def _key(self, text: str) -> str:
        text = _FLAG.sub("", text)
        return super()._key(text[: unsettled_from(text, _FLAGS)])  # The flag may be cut short.

    def _types(self, text: str, allowed: frozenset[str]) -> frozenset[str]:
        """The schema has the last word on whether 5 is "5"."""
        if "string" not in allowed or not (flag := _FLAG.search(text)):
            return allowed
        return frozenset({"string"}) if flag[1] == "true" else allowed | {"array", "null", "object"}

    def _own_rule(self, rules: Rules, schema: Json) -> str:
        # DeepSeek's encoders differ on whether a call with no arguments has an empty line.
        return super()._own_rule(rules, schema) + ' "\\n"?'

    def _member_rule(
        self, rules: Rules, opening: Callable[[str], str], schema: Json, root: Json
    ) -> str:
        bare, only_bare = [], False
        with contextlib.suppress(OnlyJson):
            options = schemas.alternatives(schema, root)
            texts: list[str | Length | Text] = [Length(0, None)] if {} in options else []
            strings = [option for option in options if option.get("type") == "string"]
            texts += (text for each in strings for text in schemas.strings(each, self.closing))
            if texts:
                bare = [f"{opening(self.opening)} {rules.closed(texts, self.closing)}"]
            only_bare = strings == options
        if only_bare:
            return bare[0]
        form, value = self.opening.replace("true", "false"), schemas.standalone(schema, root)
        return rules.any_of(
            [*bare, f"{opening(form)} {rules.json(value)} {rules.literal(self.closing)}"]
        )


@dataclass(frozen=True, kw_only=True)
class DsmlFormat(InlineFormat):
    def tags(self, output_format: OutputFormat) -> list[str]:
        return super().tags(output_format) + [DSML] * bool(output_format.functions)

    def model_tags(self) -> set[str]:
        """Never the token alone."""
        return {self.opening, self.closing, _INVOKE, _END_INVOKE, _PARAMETER, _END_PARAMETER}

    def calls_rule(self, rules: Rules, functions: Sequence[Function], parallel: bool) -> str:
        """The model writes an empty line before them, even with no content."""
        return '"\\n\\n"? ' + super().calls_rule(rules, functions, parallel)

    def arrange(self, turns: list[Json], mark: Mark) -> list[Json]:
        """The model sees no ids, so only its place says which call a result is for."""
        arranged: list[Json] = []
        for are_results, run in itertools.groupby(turns, lambda turn: turn["role"] == "tool"):
            calls = arranged[-1].get("tool_calls", []) if arranged and are_results else []
            places = {call["id"]: place for place, call in enumerate(calls)}
            if len(places) < len(calls):
                places = {}
            arranged += sorted(run, key=lambda t: places.get(t.get("tool_call_id"), len(places)))
        return arranged


def dsml_format(section: str) -> DsmlFormat:
    """`section` names the tag around the calls."""
    return DsmlFormat(
        template_markers=(DSML, f"{section}>"),
        opening=f"<{DSML}{section}>",
        call=f'{_INVOKE} name="NAME">\nARGUMENTS{_END_INVOKE}\n',
        separator="",
        closing=f"</{DSML}{section}>",
        brackets=("\n", ""),
        before_name=f"{_INVOKE} name=",
        after_name=">",
        notation=DsmlNotation(
            f'{_PARAMETER} name="KEY" string="true">', _END_PARAMETER, _END_INVOKE
        ),
    )

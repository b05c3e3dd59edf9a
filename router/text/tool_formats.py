"""How each family of models writes tool calls and reasoning."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from baton.errors import SetupError

THINK, END_THINK = "<think>", "</think>"
REASONING_PARSERS = ("deepseek_r1", "kimi_k2", "nemotron_v3", "qwen3")
"""vLLM's names for what, in these families, is one format."""

PLACEHOLDER = re.compile("(NAME|NUMBER|ARGUMENTS)")
TAG = re.compile(r"(<[^<>]+>)")
"""A tokenizer may have one token for such a piece of a format."""


@dataclass(frozen=True, slots=True)
class ToolFormat:
    """Calls stand between `opening` and `closing`. This serves to write, force and read them."""

    template_markers: tuple[str, ...]
    """A chat template that has all of these uses this format."""
    opening: str
    call: str
    """With NAME, ARGUMENTS and perhaps NUMBER to fill in."""
    separator: str
    closing: str
    brackets: tuple[str, str] = ("", "")
    before_name: str = ""
    """Empty where each call is a JSON object."""
    after_name: str = ""
    bare: bool = False
    """Calls have no marker that must come first, so they count only as the whole answer."""

    def tags(self) -> list[str]:
        return TAG.findall(self.opening + self.call + self.separator + self.closing)

    def write(self, calls: Iterable[tuple[str, str]]) -> str:
        texts = []
        for number, (name, arguments) in enumerate(calls):
            values = {"NAME": name, "NUMBER": str(number), "ARGUMENTS": arguments}
            texts.append("".join(values.get(part, part) for part in PLACEHOLDER.split(self.call)))
        start, end = self.brackets
        body = start + self.separator.join(texts) + end
        return body if self.bare else self.opening + body + self.closing


def _deepseek(word: str) -> str:
    return "<\uff5c" + word.replace(" ", "\u2581") + "\uff5c>"


_CALLS, _END_CALLS = _deepseek("tool calls begin"), _deepseek("tool calls end")
_CALL, _END_CALL, _SEP = map(_deepseek, ("tool call begin", "tool call end", "tool sep"))

# By vLLM's names. The first whose markers match is taken.
TOOL_FORMATS = {
    "qwen3_coder": ToolFormat(
        template_markers=("<tool_call>", "<function=", "<parameter="),
        opening="<tool_call>",
        # The model writes <parameter> tags. A forced call has JSON, which a schema can constrain.
        call="\n<function=NAME>\nARGUMENTS\n</function>\n",
        separator="</tool_call>\n<tool_call>",
        closing="</tool_call>",
        before_name="<function=",
        after_name=">",
    ),
    "hermes": ToolFormat(
        template_markers=("<tool_call>",),
        opening="<tool_call>",
        call='\n{"name": "NAME", "arguments": ARGUMENTS}\n',
        separator="</tool_call>\n<tool_call>",
        closing="</tool_call>",
    ),
    "nemotron_json": ToolFormat(
        template_markers=("<TOOLCALL>",),
        opening="<TOOLCALL>",
        call='{"name": "NAME", "arguments": ARGUMENTS}',
        separator=", ",
        closing="</TOOLCALL>",
        brackets=("[", "]"),
    ),
    "llama3_json": ToolFormat(
        template_markers=("<|start_header_id|>",),
        opening="<|python_tag|>",
        call='{"name": "NAME", "parameters": ARGUMENTS}',
        separator="; ",
        closing="<|eom_id|>",
        bare=True,
    ),
    "deepseek_v3": ToolFormat(
        template_markers=(_CALLS, "```json"),
        opening=_CALLS,
        call=f"{_CALL}function{_SEP}NAME\n```json\nARGUMENTS\n```{_END_CALL}",
        separator="\n",
        closing=_END_CALLS,
        before_name=_SEP,
        after_name="```json",
    ),
    "deepseek_v31": ToolFormat(
        template_markers=(_CALLS,),
        opening=_CALLS,
        call=f"{_CALL}NAME{_SEP}ARGUMENTS{_END_CALL}",
        separator="",
        closing=_END_CALLS,
        before_name=_CALL,
        after_name=_SEP,
    ),
    "kimi_k2": ToolFormat(
        template_markers=("<|tool_calls_section_begin|>",),
        opening="<|tool_calls_section_begin|>",
        call="<|tool_call_begin|>functions.NAME:NUMBER"
        "<|tool_call_argument_begin|>ARGUMENTS<|tool_call_end|>",
        separator="",
        closing="<|tool_calls_section_end|>",
        before_name="<|tool_call_begin|>",
        after_name="<|tool_call_argument_begin|>",
    ),
}


def pick_tool_format(name: str, template: str) -> ToolFormat:
    """Raises SetupError. A model with no format of its own gets the commonest."""
    if name == "auto":
        for tool_format in TOOL_FORMATS.values():
            if all(marker in template for marker in tool_format.template_markers):
                return tool_format
        return TOOL_FORMATS["hermes"]
    if name not in TOOL_FORMATS:
        names = ", ".join(["auto", *sorted(TOOL_FORMATS)])
        raise SetupError(f"--tool-call-parser {name} is unknown; choose from {names}")
    return TOOL_FORMATS[name]


def parses_reasoning(name: str, template: str) -> bool:
    """Raises SetupError."""
    names = ("auto", "none", *REASONING_PARSERS)
    if name not in names:
        raise SetupError(f"--reasoning-parser {name} is unknown; choose from {', '.join(names)}")
    if name == "auto":
        return THINK in template or END_THINK in template
    return name != "none"

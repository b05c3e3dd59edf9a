"""How each family of models writes tool calls and reasoning."""

from baton.errors import SetupError
from router.text.formats import gemma, glm
from router.text.formats.base import ToolFormat
from router.text.formats.channels import AtemFormat, HarmonyFormat
from router.text.formats.dsml import dsml_format
from router.text.formats.inline import InlineFormat
from router.text.formats.notations import Notation, TaggedNotation

REASONING_PARSERS = (
    "deepseek_r1", "deepseek_v3", "deepseek_v4", "gemma4", "glm45", "glm47", "kimi_k2",
    "minimax_m2", "muse_glimmer", "nemotron_v3", "openai_gptoss", "qwen3",
)  # fmt: skip
"""vLLM's names. Each turns the parsing on, and the tool format has the markers."""


def _deepseek(word: str) -> str:
    return "<\uff5c" + word.replace(" ", "\u2581") + "\uff5c>"


_CALLS, _END_CALLS = _deepseek("tool calls begin"), _deepseek("tool calls end")
_CALL, _END_CALL, _SEP = map(_deepseek, ("tool call begin", "tool call end", "tool sep"))
_ATEM = InlineFormat(
    template_markers=("<atem:invoke",),
    opening="<atem:function_calls>",
    call='<atem:invoke name="NAME">\nARGUMENTS</atem:invoke>\n',
    separator="",
    closing="</atem:function_calls>",
    brackets=("\n", ""),
    before_name="<atem:invoke name=",
    after_name=">",
    notation=TaggedNotation('<atem:parameter name="KEY">', "</atem:parameter>", "</atem:invoke>"),
)

# By vLLM's names. The first whose markers match is taken.
TOOL_FORMATS: dict[str, ToolFormat] = {
    "qwen3_coder": InlineFormat(
        template_markers=("<tool_call>", "<function=", "<parameter="),
        opening="<tool_call>",
        call="\n<function=NAME>\nARGUMENTS</function>\n",
        separator="</tool_call>\n<tool_call>",
        closing="</tool_call>",
        before_name="<function=",
        after_name=">",
        notation=TaggedNotation("<parameter=KEY>", "</parameter>", "</function>", padding="\n"),
    ),
    "glm47": glm.GLM,
    "hermes": InlineFormat(
        template_markers=("<tool_call>",),
        opening="<tool_call>",
        call='\n{"name": "NAME", "arguments": ARGUMENTS}\n',
        separator="</tool_call>\n<tool_call>",
        closing="</tool_call>",
    ),
    "nemotron_json": InlineFormat(
        template_markers=("<TOOLCALL>",),
        opening="<TOOLCALL>",
        call='{"name": "NAME", "arguments": ARGUMENTS}',
        separator=", ",
        closing="</TOOLCALL>",
        brackets=("[", "]"),
    ),
    "llama3_json": InlineFormat(
        template_markers=("<|start_header_id|>",),
        opening="<|python_tag|>",
        call='{"name": "NAME", "parameters": ARGUMENTS}',
        separator="; ",
        closing="<|eom_id|>",
        bare=True,
    ),
    "deepseek_v32": dsml_format("function_calls"),
    "deepseek_v4": dsml_format("tool_calls"),
    "deepseek_v3": InlineFormat(
        template_markers=(_CALLS, "```json"),
        opening=_CALLS,
        call=f"{_CALL}function{_SEP}NAME\n```json\nARGUMENTS\n```{_END_CALL}",
        separator="\n",
        closing=_END_CALLS,
        before_name=_SEP,
        after_name="```json",
    ),
    "deepseek_v31": InlineFormat(
        template_markers=(_CALLS,),
        opening=_CALLS,
        call=f"{_CALL}NAME{_SEP}ARGUMENTS{_END_CALL}",
        separator="",
        closing=_END_CALLS,
        before_name=_CALL,
        after_name=_SEP,
    ),
    "kimi_k2": InlineFormat(
        template_markers=("<|tool_calls_section_begin|>",),
        opening="<|tool_calls_section_begin|>",
        call="<|tool_call_begin|>functions.NAME:NUMBER"
        "<|tool_call_argument_begin|>ARGUMENTS<|tool_call_end|>",
        separator="",
        closing="<|tool_calls_section_end|>",
        before_name="<|tool_call_begin|>",
        after_name="<|tool_call_argument_begin|>",
        end_tokens=("<|im_end|>",),
    ),
    "minimax_m2": InlineFormat(
        template_markers=("<minimax:tool_call>",),
        opening="<minimax:tool_call>",
        call='<invoke name="NAME">\nARGUMENTS</invoke>\n',
        separator="",
        closing="</minimax:tool_call>",
        brackets=("\n", ""),
        before_name="<invoke name=",
        after_name=">",
        notation=TaggedNotation('<parameter name="KEY">', "</parameter>", "</invoke>"),
        end_tokens=("[e~[",),
    ),
    "gemma4": gemma.GemmaFormat(
        template_markers=(gemma.CALL,),
        thought=("<|channel>thought", "<channel|>"),
        opening=gemma.CALL,
        call="call:NAMEARGUMENTS",
        separator=gemma.END_CALL + gemma.CALL,
        closing=gemma.END_CALL,
        before_name="call:",
        after_name="{",
        notation=gemma.GemmaNotation(),
        end_tokens=("<turn|>", "<|tool_response>"),
    ),
    "muse_glimmer": AtemFormat(
        template_markers=("<|message|>", *_ATEM.template_markers),
        thought=(" to=self<|message|>", "<|eom|>"),
        reply=" to=user<|message|>",
        preamble=" to=user<|message|>",
        calls=(" to=NAME<|message|>" + _ATEM.write([("NAME", "ARGUMENTS")]),),
        body=_ATEM,
        call_start=_ATEM.opening,
        notation=_ATEM.notation,
        parallel=True,
        end_tokens=("<|eot|>",),
        efforts=("low", "medium", "high", "xhigh"),
    ),
    "openai": HarmonyFormat(
        template_markers=("<|message|>", "<|channel|>"),
        thought=("<|channel|>analysis<|message|>", "<|end|>"),
        reply="<|channel|>final<|message|>",
        preamble="<|channel|>commentary<|message|>",
        calls=(  # The specification has the first two, and the chat template has the third.
            "<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS",
            "<|channel|>commentary to=functions.NAME<|constrain|>json<|message|>ARGUMENTS",
            " to=functions.NAME<|channel|>commentary json<|message|>ARGUMENTS",
        ),
        notation=Notation(),
        parallel=False,
        end_tokens=("<|return|>", "<|call|>"),
        efforts=("low", "medium", "high"),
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


def parses_reasoning(name: str, template: str, tool_format: ToolFormat) -> bool:
    """Raises SetupError."""
    names = ("auto", "none", *REASONING_PARSERS)
    if name not in names:
        raise SetupError(f"--reasoning-parser {name} is unknown; choose from {', '.join(names)}")
    if name == "auto":
        return any(marker in template for marker in tool_format.thought)
    return name != "none"

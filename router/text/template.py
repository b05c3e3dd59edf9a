"""A conversation, written as the model's prompt. transformers runs the template in a sandbox."""

import contextlib
import inspect
import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from baton.errors import SetupError
from router.protocol.conversation import EFFORTS, Chat, Effort, Message
from router.protocol.errors import InvalidRequest
from router.protocol.schema import check_object
from router.text import template_probes
from router.text.control_tokens import ControlTokens
from router.text.formats.base import END_THINK, THINK, Json, Mark, OutputFormat, ReasoningMode
from router.text.template_probes import CallStyle
from router.text.tokenizer import Tokenizer
from router.text.tool_formats import parses_reasoning, pick_tool_format

_BLANK_FUNCTION = {"description": "", "parameters": {"type": "object", "properties": {}}}


class Rendered(NamedTuple):
    text: str
    marked: str
    """With the template's own control tokens marked."""


class Template:
    def __init__(self, tokenizer: Tokenizer, tool_call_parser: str, reasoning_parser: str) -> None:
        """Raises SetupError."""
        self._loaded = loaded = tokenizer.loaded
        sources = loaded.chat_template or ""
        source = "".join(sources.values()) if isinstance(sources, dict) else sources
        self._tool_format = tool_format = pick_tool_format(tool_call_parser, source)
        self.end_tokens = [
            tokenizer.added[t] for t in tool_format.end_tokens if t in tokenizer.added
        ]
        self._mark: Mark = str  # Until the control tokens are known.
        self._parses_reasoning = parses_reasoning(reasoning_parser, source, tool_format)
        # As variables, these would reach transformers itself: `chat_template` is a program.
        # A tokenizer's own code, as Kimi's, names variables such as `thinking` to pass them on.
        self._reserved = {"self", "messages", "conversations"} | {
            name
            for kind in type(loaded).__mro__
            if "apply_chat_template" in vars(kind) and kind.__module__.startswith("transformers.")
            for name in inspect.signature(vars(kind)["apply_chat_template"]).parameters
            if name != "documents"
        }
        self._shows_tools = template_probes.shows_tools(self._probe)
        self._needs_whole_tools = template_probes.needs_whole_tools(self._probe)
        self._shows_later_system = template_probes.shows_later_system(self._probe)
        self._efforts = [effort for effort in tool_format.efforts if self._takes(effort)]
        self._call_style = template_probes.call_style(self._probe)
        self._find_control_tokens(tokenizer, source)

    def render(self, chat: Chat) -> Rendered:
        if not self._loaded.chat_template:
            problem = "this model has no chat template; serve it with --chat-template"
            raise InvalidRequest("messages", problem)
        if clash := self._reserved & chat.variables.keys():
            raise InvalidRequest("chat_template_kwargs", f"{min(clash)} can't be set here")
        turns = [self._turn(self._marked(each), self._call_style) for each in chat.messages]
        tools = [tool.model_dump(exclude_none=True) for tool in chat.tools]
        if tools and not self._shows_tools:
            turns = self._describe(tools, turns)
            tools = []
        if self._needs_whole_tools:
            tools = [tool | {"function": _BLANK_FUNCTION | tool["function"]} for tool in tools]
        if not self._shows_later_system:
            turns = _with_one_system(turns)
        if self._call_style != "content":
            turns = self._tool_format.arrange(turns, self._mark)
        try:
            marked = self._apply(turns, tools, self._variables(chat), chat.continue_final_message)
        except Exception as error:  # A template is a program, and may raise anything.
            reason = self._controls.unmark(str(error))
            raise InvalidRequest("messages", f"the chat template refused them: {reason}") from None
        return Rendered(self._controls.unmark(marked), marked)

    def encode(self, prompt: Rendered) -> list[int]:
        """The template has written whatever special tokens the model expects."""
        return self._controls.encode(prompt.marked)

    def output_format(self, chat: Chat, prompt: str, constrained: bool) -> OutputFormat | None:
        """None if the answer is all content."""
        ending = prompt[-100:].rstrip()
        opening, closing = self._tool_format.thought
        reasoning: ReasoningMode = "never"
        if self._parses_reasoning and not (chat.continue_final_message or ending.endswith(closing)):
            reasoning = "begun" if ending.endswith(opening) else "maybe"
        functions = {tool.function.name: tool.function for tool in chat.tools}
        earlier = sum(len(message.tool_calls) for message in chat.messages)
        constrained |= bool(chat.required)
        output_format = OutputFormat(
            reasoning, self._tool_format, functions, chat.parallel_calls, constrained, earlier
        )
        return output_format if self._tool_format.tags(output_format) else None

    def _variables(self, chat: Chat) -> Json:
        """Makers have several names for whether to think, and for how hard."""
        variables: Json = {}
        if chat.effort is not None:
            variables["enable_thinking"] = chat.effort != "none"
            if self._efforts:
                effort = _nearest(chat.effort, self._efforts)
                variables |= {"reasoning_effort": effort, "reasoning_strength": effort}
        variables |= chat.variables
        if "enable_thinking" in variables:
            variables.setdefault("thinking", variables["enable_thinking"])
        return variables

    def _apply(
        self,
        turns: Sequence[Json],
        tools: list[Json],
        variables: Mapping[str, Any],
        resume: bool = False,
    ) -> str:
        named = self._loaded.special_tokens_map.items()
        tokens = {name: self._mark(text) for name, text in named if isinstance(text, str)}
        return self._loaded.apply_chat_template(
            turns,
            tools=tools or None,
            chat_template=self._mark(self._loaded.get_chat_template(None, tools or None)),
            add_generation_prompt=not resume,
            continue_final_message=resume,
            tokenize=False,
            **{**tokens, **variables},
        )

    def _probe(self, messages: Sequence[Message], tools: list[Json], style: CallStyle) -> str:
        turns = [self._turn(message, style) for message in messages]
        try:
            return self._apply(turns, tools, {})
        except Exception:
            return ""

    def _takes(self, effort: Effort) -> bool:
        try:
            self._apply([{"role": "user", "content": "Hello"}], [], {"reasoning_effort": effort})
        except Exception:
            return False
        return True

    def _find_control_tokens(self, tokenizer: Tokenizer, source: str) -> None:
        model_tags = {THINK, END_THINK, *self._tool_format.model_tags()}
        sample = template_probes.sample(self._probe, self._call_style)
        self._controls = ControlTokens(tokenizer, source + sample, model_tags)
        self._mark = self._controls.mark
        sample = template_probes.sample(self._probe, self._call_style)
        if self._controls.encode(sample) != tokenizer.encode(self._controls.unmark(sample)):
            raise SetupError(
                "the chat template builds a control token from pieces, so it can't be told from a "
                "client's text; give a --chat-template that spells each one whole"
            )

    def _marked(self, message: Message) -> Message:
        """An answer that is sent back keeps the tags that the model wrote, as tokens."""
        if message.role != "assistant" or not message.content:
            return message
        content = self._controls.mark_model_tags(message.content)
        return message.model_copy(update={"content": content})

    def _turn(self, message: Message, style: CallStyle) -> Json:
        # "developer" is OpenAI's newer name, which few templates know.
        role = "system" if message.role == "developer" else message.role
        turn: Json = {"role": role, "content": message.content or ""}
        if message.name is not None:
            turn["name"] = message.name
        if reasoning := message.reasoning or message.reasoning_content:
            turn["reasoning"] = turn["reasoning_content"] = turn["thinking"] = reasoning
        if role == "tool" and style == "content":
            opening, closing = map(self._mark, ["<tool_response>\n", "\n</tool_response>"])
            return {"role": "user", "content": opening + turn["content"] + closing}
        if message.tool_call_id is not None:
            turn["tool_call_id"] = message.tool_call_id
        if message.tool_calls and style == "content":
            functions = [call.function for call in message.tool_calls]
            calls = [(function.name, function.arguments or "{}") for function in functions]
            turn["content"] += self._tool_format.write(calls, self._mark)
        elif message.tool_calls:
            turn["tool_calls"] = [call.model_dump() for call in message.tool_calls]
            if style == "object":
                for function in (call["function"] for call in turn["tool_calls"]):
                    with contextlib.suppress(ValueError):
                        function["arguments"] = check_object(function["arguments"] or "{}")
        return turn

    def _describe(self, tools: list[Json], turns: list[Json]) -> list[Json]:
        """Put the tools in the system message."""
        listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        example = self._tool_format.write([("tool_name", '{"parameter": "value"}')], self._mark)
        text = f"You can call these tools:\n{listing}\n\nTo call one, write:\n{example}"
        if turns[0]["role"] == "system":
            return [turns[0] | {"content": f"{turns[0]['content']}\n\n{text}"}, *turns[1:]]
        return [{"role": "system", "content": text}, *turns]


def _nearest(effort: Effort, known: Sequence[Effort]) -> Effort:
    """The lowest that is at least as high, or else the highest."""
    return next((each for each in known if each in EFFORTS[EFFORTS.index(effort) :]), known[-1])


def _with_one_system(turns: list[Json]) -> list[Json]:
    """Those at the start are joined. A later one stays in its place, as the user's."""
    leading = list(itertools.takewhile(lambda turn: turn["role"] == "system", turns))
    joined = "\n\n".join(turn["content"] for turn in leading)
    rest = turns[len(leading) :]
    rest = [turn | {"role": "user"} if turn["role"] == "system" else turn for turn in rest]
    return [leading[0] | {"content": joined}, *rest] if leading else rest

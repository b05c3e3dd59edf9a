"""A conversation, written as the model's prompt. transformers runs the template in a sandbox."""

import contextlib
import inspect
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from baton.errors import SetupError
from router.protocol.conversation import EFFORTS, Chat, Effort, Message, Tool
from router.protocol.errors import InvalidRequest
from router.text import template_probes
from router.text.control_tokens import ControlTokens
from router.text.formats.base import END_THINK, THINK, Json, Mark, OutputFormat, ReasoningMode
from router.text.formats.inline import InlineFormat
from router.text.history import Adaptations, History, TemplateInputs
from router.text.tokenizer import Tokenizer
from router.text.tool_formats import parses_reasoning, pick_tool_format

_SOME_TEXT = "."
"""No marker starts with it."""


class Rendered(NamedTuple):
    text: str
    marked: str
    """With the template's own control tokens marked."""
    add_special_tokens: bool = False


class Template:
    def __init__(self, tokenizer: Tokenizer, tool_call_parser: str, reasoning_parser: str) -> None:
        """Raises SetupError."""
        self._tokenizer = tokenizer
        self._loaded = loaded = tokenizer.loaded
        sources = loaded.chat_template or ""
        source = "".join(sources.values()) if isinstance(sources, dict) else sources
        self._tool_format = tool_format = pick_tool_format(tool_call_parser, source)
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
        self._needs = template_probes.find_adaptations(self._probe)
        self._model_tags = {THINK, END_THINK, *tool_format.model_tags()}
        self._efforts = self._find_efforts()
        self._leaves_answer_open = self._after_answer(prompting=True) == ""
        self.end_tokens = self._find_end_tokens(tokenizer)
        self._find_control_tokens(tokenizer, source)

    def render(self, chat: Chat) -> Rendered:
        if not self._loaded.chat_template:
            problem = "this model has no chat template; serve it with --chat-template"
            raise InvalidRequest("messages", problem)
        if clash := self._reserved & chat.variables.keys():
            raise InvalidRequest("chat_template_kwargs", f"{min(clash)} can't be set here")
        if chat.continue_final_message:
            marked = self._continued(chat)
        else:
            marked = self._write(chat, chat.messages, chat.add_generation_prompt)
        return Rendered(self._controls.unmark(marked), marked, chat.add_special_tokens)

    def encode(self, prompt: Rendered) -> list[int]:
        tokens = self._controls.encode(prompt.marked)
        return self._tokenizer.with_special_tokens(tokens) if prompt.add_special_tokens else tokens

    def output_format(self, chat: Chat, prompt: str, constrained: bool) -> OutputFormat | None:
        """None if the answer is all content."""
        functions = {tool.function.name: tool.function for tool in chat.tools}
        earlier = sum(len(message.tool_calls) for message in chat.messages)
        reasoning = self._reasoning_mode(chat, prompt)
        constrained |= bool(chat.required)
        output_format = OutputFormat(
            reasoning, self._tool_format, functions, chat.parallel_calls, constrained, earlier
        )
        return output_format if self._tool_format.tags(output_format) else None

    def lead(self, chat: Chat, prompt: str, has_grammar: bool) -> str:
        """A short text that leaves a parser where the prefill does. Empty with no prefill."""
        if not self.is_prefilled(chat):
            return ""
        tool_format, content = self._tool_format, chat.messages[-1].content or ""
        call = ""
        if chat.tools and isinstance(tool_format, InlineFormat):
            _, opening, rest = content.rpartition(tool_format.opening)
            if opening in self._model_tags and tool_format.closing not in rest:
                call = opening + rest
        # A grammar starts where the output does, so it would write a header or an opening again.
        if has_grammar and (call or not isinstance(tool_format, InlineFormat)):
            problem = "the last one can't be continued under a schema, a grammar or a forced call"
            raise InvalidRequest("messages", problem)
        if self._reasoning_mode(chat, prompt) == "begun":
            return tool_format.thought[0] + _SOME_TEXT
        return "" if has_grammar else call or _SOME_TEXT

    def is_prefilled(self, chat: Chat) -> bool:
        """Some templates take any last message of the assistant's as the start of the answer."""
        last = chat.messages[-1]
        if last.tool_calls:
            return False
        if chat.continue_final_message:
            return bool(last.content or self._open_thought(last))
        return self._leaves_answer_open and last.role == "assistant" and bool(last.content)

    def _reasoning_mode(self, chat: Chat, prompt: str) -> ReasoningMode:
        if not self._parses_reasoning:
            return "never"
        opening, closing = self._tool_format.thought
        prompt, last = prompt.rstrip(), chat.messages[-1]
        if not self.is_prefilled(chat):
            if prompt.endswith(closing):
                return "never"
            return "begun" if prompt.endswith(opening) else "maybe"
        if chat.continue_final_message and self._open_thought(last) is not None:
            return "begun"
        content = (last.content or "").strip()
        begun = prompt.removesuffix(content).rstrip().endswith(opening) and closing not in content
        return "begun" if begun else "never"

    def _open_thought(self, message: Message) -> str | None:
        """The reasoning so far, if the message ends inside it."""
        opening, closing = self._tool_format.thought
        if message.role != "assistant" or not self._parses_reasoning:
            return None
        if not message.content:
            return message.reasoning or message.reasoning_content or None
        before, found, thought = message.content.partition(opening)
        is_open = found in self._model_tags and not before.strip() and closing not in thought
        return thought.lstrip("\n") if is_open else None

    def _continued(self, chat: Chat) -> str:
        """The prompt ends with the last message's own text, white space included."""
        *earlier, last = chat.messages
        if last.tool_calls:
            raise InvalidRequest(
                "messages", "the last one has tool calls, so it can't be continued"
            )
        if (thought := self._open_thought(last)) is not None:
            # Many templates drop reasoning, or close it.
            prompt = self._write(chat, earlier, prompting=True)
            opening = self._tool_format.thought[0]
            if not self._controls.unmark(prompt).rstrip().endswith(opening):
                prompt += self._mark(opening) + "\n" * isinstance(self._tool_format, InlineFormat)
            return prompt + thought
        if last.role == "assistant" and not last.content:
            return self._write(chat, earlier, prompting=True)
        end = f"x{secrets.token_hex(16)}"
        last = last.model_copy(update={"content": (last.content or "") + end})
        prompt, found, _ = self._write(chat, [*earlier, last], prompting=False).rpartition(end)
        if not found:
            problem = "the chat template leaves out the last one, so it can't be continued"
            raise InvalidRequest("messages", problem)
        return prompt

    def _write(self, chat: Chat, messages: Sequence[Message], prompting: bool) -> str:
        """Marked. With `prompting`, it ends with the start of the assistant's turn."""
        history = History(self._needs, self._tool_format, self._mark)
        inputs = history.arrange(list(map(self._marked, messages)), chat.tools, chat.documents)
        try:
            return self._apply(inputs, self._variables(chat), prompting)
        except Exception as error:  # A template is a program, and may raise anything.
            reason = self._controls.unmark(str(error))
            raise InvalidRequest("messages", f"the chat template refused them: {reason}") from None

    def _marked(self, message: Message) -> Message:
        """An answer that is sent back keeps the tags that the model wrote, as tokens."""
        if message.role != "assistant" or not message.content:
            return message
        content = self._controls.mark_model_tags(message.content)
        return message.model_copy(update={"content": content})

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
        self, inputs: TemplateInputs, variables: Mapping[str, Any], prompting: bool = True
    ) -> str:
        named = self._loaded.special_tokens_map.items()
        tokens = {name: self._mark(text) for name, text in named if isinstance(text, str)}
        variables = {**tokens, **variables}
        if inputs.documents:
            variables["documents"] = inputs.documents
        source = self._mark(self._loaded.get_chat_template(None, inputs.tools or None))
        if any(turn["content"] is None for turn in inputs.turns):
            # transformers drops a message's null values, but not a variable's.
            variables["turns_with_nulls"] = inputs.turns
            source = "{% set messages = turns_with_nulls %}\n" + source
        return self._loaded.apply_chat_template(
            inputs.turns,
            tools=inputs.tools or None,
            chat_template=source,
            add_generation_prompt=prompting,
            tokenize=False,
            **variables,
        )

    def _probe(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        needs: Adaptations,
        documents: Sequence[Json] = (),
        prompting: bool = True,
    ) -> str:
        inputs = History(needs, self._tool_format, self._mark).arrange(messages, tools, documents)
        try:
            return self._apply(inputs, {}, prompting)
        except Exception:
            return ""

    def _find_efforts(self) -> list[Effort]:
        """A template can refuse a level that it doesn't know, or take it for its highest."""
        greeting = TemplateInputs([{"role": "user", "content": "Hello"}], [], [])
        prompts: dict[Effort, str] = {}
        for effort in self._tool_format.efforts:
            with contextlib.suppress(Exception):
                prompts[effort] = self._apply(greeting, {"reasoning_effort": effort})
        if len(set(prompts.values())) < 2:
            return list(prompts)
        *lower, highest = prompts
        return [*(effort for effort in lower if prompts[effort] != prompts[highest]), highest]

    def _after_answer(self, prompting: bool) -> str | None:
        """What the template writes after a last message that is the assistant's."""
        text = self._probe(template_probes.ANSWERED, [], self._needs, prompting=prompting)
        _, found, rest = text.rpartition(template_probes.ANSWER)
        return rest.strip() if found else None

    def _find_end_tokens(self, tokenizer: Tokenizer) -> list[int]:
        """The format's, or else the special token with which the template ends an answer."""
        added, ending = tokenizer.added, self._after_answer(prompting=False) or ""
        if named := [added[text] for text in self._tool_format.end_tokens if text in added]:
            return named
        return [
            token
            for text, token in added.items()
            if ending.startswith(text)
            and token in tokenizer.special
            and text not in self._model_tags
        ]

    def _find_control_tokens(self, tokenizer: Tokenizer, source: str) -> None:
        sample = template_probes.sample(self._probe, self._needs)
        self._controls = ControlTokens(tokenizer, source + sample, self._model_tags)
        self._mark = self._controls.mark
        sample = template_probes.sample(self._probe, self._needs)
        if self._controls.encode(sample) != tokenizer.encode(self._controls.unmark(sample)):
            raise SetupError(
                "the chat template builds a control token from pieces, so it can't be told from a "
                "client's text; give a --chat-template that spells each one whole"
            )


def _nearest(effort: Effort, known: Sequence[Effort]) -> Effort:
    """The lowest that is at least as high, or else the highest."""
    return next((each for each in known if each in EFFORTS[EFFORTS.index(effort) :]), known[-1])

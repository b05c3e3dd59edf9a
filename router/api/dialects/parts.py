"""What Responses and Messages share in reading a body: typed parts, made into a chat's turns."""

from collections.abc import Callable, Iterable
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, GetJsonSchemaHandler

from router.api.dialects.base import Json
from router.api.openai_requests import Body
from router.protocol.conversation import Chat, ChatFields
from router.protocol.request import Constraint, GenerationRequest, Salt, Sampling
from router.protocol.schema import JsonObject, Schema

_MEDIA = ("image", "audio", "video", "file", "document")

BY_TYPE = Field(discriminator="type")
FAIL_FAST = Field(fail_fast=True)
Ignored = Annotated[Any, Field(description="Ignored: it can't change the result.")]


class Part(Schema):
    """An item, a block or a tool. Clients keep their own notes on these."""

    model_config = ConfigDict(extra="ignore")


def types(*known: str, default: str | None = None, others: str = "") -> BeforeValidator:
    """Refuses a part of any other type, by name. `others` says why."""

    def check(part: object) -> object:
        if not isinstance(part, dict):
            raise ValueError("must be an object")
        kind = default if part.get("type") is None else part["type"]
        if kind in known:
            return part | {"type": kind}
        if not isinstance(kind, str):
            raise ValueError(f"needs a type: {', '.join(known)}")
        if any(medium in kind for medium in _MEDIA) and not others:
            raise ValueError(f"is of type {kind[:40]!r}, but Baton serves only the model's text")
        reason = f": {others}" if others else ""
        raise ValueError(f"is of type {kind[:40]!r}, not {' or '.join(known)}{reason}")

    return BeforeValidator(check)


class OrString(BeforeValidator):
    """A string is taken too, as short for what the function makes of it."""

    def __init__(self, expand: Callable[[str], object]) -> None:
        super().__init__(lambda given: expand(given) if isinstance(given, str) else given)

    def __get_pydantic_json_schema__(self, schema: Any, handler: GetJsonSchemaHandler) -> Json:
        return {"anyOf": [{"type": "string"}, handler(schema)]}


def text_as(kind: str) -> OrString:
    """A string stands for a list of one part."""
    return OrString(lambda text: [{"type": kind, "text": text}])


def refused(reason: str) -> AfterValidator:
    """For a field that is taken only when it asks for nothing."""

    def check(value: object) -> object:
        if value:
            raise ValueError(f"isn't supported: {reason}")
        return value

    return AfterValidator(check)


def _check_callers(callers: list[str]) -> list[str]:
    if "direct" not in callers:
        raise ValueError("must include direct: Baton runs no program that could call the tool")
    return callers


Callers = Annotated[list[str], FAIL_FAST, AfterValidator(_check_callers)]


class Turns:
    """In chat's shapes. What the assistant did between two other turns is one turn."""

    def __init__(self) -> None:
        self._turns: list[Json] = []

    def say(self, role: str, text: str, join: bool = False) -> None:
        """With `join`, it goes on a last turn of the same role."""
        self._turn(role, join or role == "assistant")["content"].append(text)

    def reason(self, text: str) -> None:
        if text:
            self._turn("assistant").setdefault("reasoning", []).append(text)

    def call(self, call_id: str, name: str, arguments: str) -> None:
        call = {"id": call_id, "function": {"name": name, "arguments": arguments}}
        self._turn("assistant").setdefault("tool_calls", []).append(call)

    def result(self, call_id: str | None, text: str) -> None:
        self._turns.append({"role": "tool", "tool_call_id": call_id, "content": [text]})

    def messages(self) -> list[Json]:
        return [
            turn | {key: _join(turn[key]) for key in ("content", "reasoning") if key in turn}
            for turn in self._turns
        ]

    def _turn(self, role: str, join: bool = True) -> Json:
        if not (join and self._turns and self._turns[-1]["role"] == role):
            self._turns.append({"role": role, "content": []})
        return self._turns[-1]


def _join(texts: Iterable[str]) -> str:
    """By line breaks, as chat's parts are. An answer's text after a call has its own."""
    texts = [text for text in texts if text]
    return "".join([*texts[:1], *("\n" + text.removeprefix("\n") for text in texts[1:])])


class AgentBody(Body, Sampling):
    """It has one answer, and takes Baton's own fields as chat does."""

    n: Literal[1] = 1
    stream: bool = False
    cache_salt: Salt = ""
    chat_template_kwargs: JsonObject = None

    def _chat(self, thinks: bool = False, **fields: Any) -> Chat:
        variables = {"enable_thinking": True} if thinks else {}
        variables |= self.chat_template_kwargs or {}
        return ChatFields.parse(fields | {"chat_template_kwargs": variables}).to_chat()

    def _request(
        self, chat: Chat, constraint: Constraint | None, prompt_field: str, limit_field: str
    ) -> GenerationRequest:
        """Agents send one large limit whatever the prompt, so the context may end an answer."""
        warms_cache = self.max_tokens == 0
        return GenerationRequest(
            model=self.model,
            prompts=[chat],
            sampling=self if warms_cache else self.model_copy(update={"max_tokens": None}),
            default_max_tokens=self.max_tokens,
            echo=warms_cache,
            constraint=constraint,
            cache_salt=self.cache_salt,
            prompt_field=prompt_field,
            max_tokens_field=limit_field,
        )

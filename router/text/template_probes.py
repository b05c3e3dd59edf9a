"""What a chat template does, found by rendering small conversations with it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Protocol

from router.protocol.conversation import Message, Tool
from router.text.history import Adaptations


class Render(Protocol):
    def __call__(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        needs: Adaptations,
        documents: Sequence[dict[str, Any]] = (),
    ) -> str:
        """The text is empty if the template refuses the conversation."""


def _said(role: str, content: str = "Hi") -> Message:
    return Message.parse({"role": role, "content": content})


def _tool_use(
    *ids: str, arguments: str = '{"probe_key": 1}', content: str | None = None
) -> list[Message]:
    """A call and a result for each id."""
    calls = [
        {"id": each, "function": {"name": "probe_tool", "arguments": arguments}} for each in ids
    ]
    results = [{"role": "tool", "tool_call_id": each, "content": "probe_result"} for each in ids]
    answer = Message.parse({"role": "assistant", "content": content, "tool_calls": calls})
    return [_said("user"), answer, *map(Message.parse, results)]


_ID, _OTHER_ID = "012345678", "876543210"
_BARE_TOOL = Tool.parse({"function": {"name": "probe_tool"}})
_PARAMETERS = {"type": "object", "properties": {}}
_TOOL = Tool.parse(
    {"function": {"name": "probe_tool", "description": "A probe.", "parameters": _PARAMETERS}}
)
_DIALOGUE = [_said(role) for role in ("system", "user", "assistant", "user")]
_CALL_CHANGES: list[dict[str, Any]] = [
    {"call_style": "string"},
    {"null_content": True},
    {"call_style": "string", "null_content": True},
    {"call_style": "content"},
]
ANSWER = "probe_answer"
ANSWERED = [_said("user"), _said("assistant", ANSWER)]


def find_adaptations(render: Render) -> Adaptations:
    """The fewest with which the template shows all of each probe."""
    needs = Adaptations()

    def shows(messages: Sequence[Message], *words: str, tools: Sequence[Tool] = ()) -> bool:
        """In this order."""
        rest = render(messages, tools, needs)
        for word in words:
            _, found, rest = rest.partition(word)
            if not found:
                return False
        return True

    def adapt(works: Callable[[], bool], *changes: dict[str, Any]) -> None:
        """Take the first change that makes it work, if it needs one."""
        nonlocal needs
        before = needs
        for change in ({}, *changes):
            needs = replace(before, **change)
            if works():
                return
        needs = before

    def shows_a_call() -> bool:
        text = render(_tool_use(_ID), [_TOOL], needs)
        # An object printed by Python has single quotes.
        return "probe_key" in text and "'probe_key'" not in text and "probe_result" in text

    def calls(messages: list[Message], *words: str) -> Callable[[], bool]:
        return lambda: shows(messages, *words, tools=[_TOOL])

    first, last, note = _said("user", "probe_first"), _said("user", "probe_last"), "probe_note"
    system, greeting = _said("system", note), [_said("user")]
    reply = _said("assistant", "probe_last")
    adapt(lambda: shows([first, last], "probe_first", "probe_last"), {"alternating": True})
    adapt(lambda: shows([system, last], note), {"no_system": True})
    later = [[*_DIALOGUE[:3], last, system], [*_DIALOGUE[:2], reply, system, *greeting]]
    adapt(lambda: all(shows(each, "probe_last", note) for each in later), {"one_system": True})
    adapt(calls(greeting, "probe_tool"), {"tools_in_system": True})
    adapt(lambda: shows(greeting, "probe_tool", tools=[_BARE_TOOL]), {"whole_tools": True})
    document = {"title": "A probe", "text": note}
    adapt(lambda: note in render(greeting, [], needs, [document]), {"documents_in_system": True})
    adapt(shows_a_call, *_CALL_CHANGES)
    adapt(calls(_tool_use("call_1"), "probe_result"), {"short_ids": True})
    adapt(calls(_tool_use(_ID, _OTHER_ID), "probe_key", "probe_key"), {"one_call": True})
    adapt(calls(_tool_use(_ID, content=ANSWER), ANSWER), {"content_apart": True})
    cut = '{"probe_key": "probe_val'
    return replace(needs, object_arguments=not calls(_tool_use(_ID, arguments=cut), cut)())


def sample(render: Render, needs: Adaptations) -> str:
    """Output with a turn of each role."""
    with_system = render(_DIALOGUE, [], needs)
    without_system = render(_DIALOGUE[1:], [], needs)
    return with_system + without_system + render(_tool_use(_ID), [_TOOL], needs)

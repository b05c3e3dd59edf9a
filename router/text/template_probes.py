"""What a chat template does, found by rendering small conversations with it."""

from collections.abc import Callable, Sequence
from typing import Literal

from router.protocol.conversation import Message
from router.text.formats.base import Json

CallStyle = Literal["object", "string", "content"]
"""How a template takes earlier calls' arguments. One that takes none gets them in the content."""
Render = Callable[[Sequence[Message], list[Json], CallStyle], str]
"""Takes messages and tools. The text is empty if the template refuses them."""

_TOOL = {
    "type": "function",
    "function": {
        "name": "probe_tool",
        "description": "A probe.",
        "parameters": {"type": "object", "properties": {}},
    },
}
_CALL = {"id": "012345678", "function": {"name": "probe_tool", "arguments": '{"probe_key": 1}'}}
_TOOL_USE = [
    Message.parse({"role": "user", "content": "Hello"}),
    Message.parse({"role": "assistant", "tool_calls": [_CALL]}),
    Message.parse({"role": "tool", "tool_call_id": "012345678", "content": "probe_result"}),
]
_DIALOGUE = [
    Message.parse({"role": role, "content": "Hi"})
    for role in ("system", "user", "assistant", "user")
]


def shows_tools(render: Render) -> bool:
    """Many templates pass over tools in silence."""
    return "probe_tool" in render(_TOOL_USE[:1], [_TOOL], "content")


def needs_whole_tools(render: Render) -> bool:
    """Some fail on a tool that has no description or no parameters."""
    tool = {"type": "function", "function": {"name": "probe_tool"}}
    return not render(_TOOL_USE[:1], [tool], "content")


def shows_later_system(render: Render) -> bool:
    """Some refuse a system message that isn't the first message, and some pass over it."""
    note = Message.parse({"role": "system", "content": "probe_note"})
    return "probe_note" in render([*_DIALOGUE, note], [], "content")


def call_style(render: Render) -> CallStyle:
    for style in ("object", "string"):
        text = render(_TOOL_USE, [_TOOL], style)
        # An object printed by Python has single quotes.
        if "probe_key" in text and "'probe_key'" not in text and "probe_result" in text:
            return style
    return "content"


def sample(render: Render, style: CallStyle) -> str:
    """Output with a turn of each role."""
    with_system = render(_DIALOGUE, [], style)
    without_system = render(_DIALOGUE[1:], [], style)
    return with_system + without_system + render(_TOOL_USE, [_TOOL], style)

import copy
import json

import pytest

from baton.errors import SetupError
from baton.settings import Settings
from router.protocol.conversation import ChatFields
from router.protocol.errors import InvalidRequest
from router.server import check
from router.text.template import Template
from router.text.tokenizer import load_tokenizer
from router.text.tool_formats import TOOL_FORMATS
from tests.router.test_output_parser import WRITTEN
from tests.support.chat_templates import PUBLISHED, published_template
from tests.support.models import smollm

HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds."}}]
CALL = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
HISTORY = [
    *HELLO,
    {"role": "assistant", "content": None, "tool_calls": [CALL], "refusal": None},
    {"role": "tool", "tool_call_id": "c1", "content": [{"type": "text", "text": "Two"}]},
]
NATIVE = (
    "{{ tools | tojson }}{% for m in messages %}|{{ m.role }}:{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function.name }}ARGUMENTS{% endfor %}{% endfor %}"
)


@pytest.fixture(scope="module")
def template_of():
    tokenizer = load_tokenizer(smollm())

    def make(source=tokenizer.loaded.chat_template, tools="auto", reasoning="auto"):
        changed = copy.copy(tokenizer)
        changed.loaded = copy.copy(tokenizer.loaded)
        changed.loaded.chat_template = source
        return Template(changed, tools, reasoning)

    return make


def chat(messages=HELLO, **fields):
    return ChatFields.parse({"messages": messages, **fields}).to_chat()


@pytest.mark.parametrize(
    "arguments",
    [
        "{{ call.function.arguments | tojson }}",
        "{{ '' + call.function.arguments }}",
        "{{ call.function.arguments }}",
    ],
)
def test_earlier_calls_reach_a_template_in_the_form_that_it_takes(template_of, arguments):
    text = (
        template_of(NATIVE.replace("ARGUMENTS", arguments)).render(chat(HISTORY, tools=TOOLS)).text
    )
    assert text == json.dumps(TOOLS) + '|user:Hello|assistant:add{"a": 1}|tool:Two'


def test_a_template_that_knows_no_tools_still_shows_them_to_the_model(template_of):
    text = template_of().render(chat(HISTORY, tools=TOOLS)).text
    system, _, call, result, _ = text.split("<|im_end|>")
    assert json.dumps(TOOLS[0]["function"]) in system
    assert call.endswith('<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>')
    assert result.endswith("user\n<tool_response>\nTwo\n</tool_response>")
    assert "Adds." not in template_of().render(chat(tools=TOOLS, tool_choice="none")).text


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_template_shows_the_tool_its_call_and_the_result(template_of, name):
    call = CALL | {"function": {"name": "add", "arguments": '{"a": 7654321}'}}
    messages = [*HELLO, {"role": "assistant", "tool_calls": [call]}, HISTORY[-1]]
    tool = {"function": {"name": "add", "description": "Adds.", "parameters": {"type": "object"}}}
    text = template_of(published_template(name)).render(chat(messages, tools=[tool])).text
    assert [part for part in ("Adds.", "7654321", "Two") if part not in text] == []


@pytest.mark.parametrize("name", WRITTEN)
def test_the_format_is_picked_from_the_template_or_by_name(template_of, name):
    example = "<|start_header_id|>" if name == "llama3_json" else WRITTEN[name]
    for template in (template_of(f"{{% raw %}}{example}{{% endraw %}}"), template_of(tools=name)):
        assert (
            template.output_format(chat(tools=TOOLS), "", False).tool_format is TOOL_FORMATS[name]
        )


def test_the_prompts_end_says_whether_reasoning_has_begun(template_of):
    source = "{% if mode == 1 %}<think>\n\n{% elif mode == 2 %}<think></think>\n\n{% endif %}"

    def reasoning(template, mode):
        conversation = chat(chat_template_kwargs={"mode": mode})
        output_format = template.output_format(
            conversation, template.render(conversation).text, False
        )
        return output_format and output_format.reasoning

    assert [reasoning(template_of(source), mode) for mode in range(3)] == ["maybe", "begun", None]
    assert reasoning(template_of(source, reasoning="none"), 1) is None
    assert reasoning(template_of(), 0) is None
    assert reasoning(template_of(reasoning="qwen3"), 0) == "maybe"


def test_neither_of_two_different_reasonings_is_dropped(template_of):
    answer = {"role": "assistant", "reasoning": "So.", "reasoning_content": "So."}
    assert template_of("{{ messages[0].reasoning }}").render(chat([answer])).text == "So."
    with pytest.raises(InvalidRequest, match="reasoning and reasoning_content differ"):
        chat([answer | {"reasoning_content": "Not so."}])


@pytest.mark.parametrize("kind", ["image_url", "input_audio", "video_url", "file"])
def test_a_part_that_is_not_text_is_refused(kind):
    content = [{"type": "text", "text": "See:"}, {"type": kind, kind: {}}]
    with pytest.raises(InvalidRequest, match=f"'{kind}', but Baton serves only the model's text"):
        chat([{"role": "user", "content": content}])


def test_a_template_runs_in_a_sandbox(template_of, tmp_path):
    made = tmp_path / "made"
    for source in [
        f"{{{{ cycler.__init__.__globals__.os.mkdir('{made}') }}}}",
        "{{ messages.__class__.__mro__[-1].__subclasses__() }}",
        "{{ messages.clear() }}",
    ]:
        with pytest.raises(InvalidRequest, match="unsafe"):
            template_of(source).render(chat())
    assert not made.exists()


@pytest.mark.parametrize("setting", ["tool_call_parser", "reasoning_parser"])
def test_an_unknown_parser_is_refused_with_the_known_ones(setting):
    with pytest.raises(SetupError, match=f"^--{setting.replace('_', '-')} other .* kimi_k2"):
        check(smollm(), Settings(model="any", **{setting: "other"}))

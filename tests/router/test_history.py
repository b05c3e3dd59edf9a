"""Earlier turns and prefills: whatever Baton returned can be sent back, under any template."""

import functools
import json
import re

import pytest

from baton.settings import Settings
from baton.v1 import worker_pb2 as pb
from router.api.openai_replies import ChatReply
from router.api.openai_requests import ChatBody
from router.assets import ModelAssets
from router.dispatch.fleet import Limits
from router.pipeline import _OutputProcessor
from router.preparation import prepare
from router.protocol.errors import InvalidRequest
from tests.support.chat_templates import PUBLISHED, published_template, tokenizer_for

LIMITS = Limits(max_model_len=8192, vocab_size=2000)
ASK = {"role": "user", "content": "Tide in Brest?"}
PARAMETERS = {"type": "object", "properties": {"port": {"type": "string"}}}
TIDE = {"name": "get_tide", "description": "Tide height.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": TIDE}]
TURNS = "{% for m in messages %}[{{ m.role }}]{{ m.content }}CALLS{% endfor %}"
TAGGED = TURNS.replace(
    "CALLS",
    "{% for c in m.tool_calls or [] %}<tool_call><function={{ c.function.name }}>"
    "{% for k, v in c.function.arguments|items %}<parameter={{ k }}>{{ v }}</parameter>{% endfor %}"
    "</function></tool_call>{% endfor %}",
)
ONE_CALL = TURNS.replace(
    "CALLS",
    "{% if m.tool_calls %}{% if m.tool_calls|length > 1 %}{{ raise_exception('one call') }}"
    "{% endif %}{{ m.tool_calls[0].function.arguments|tojson }}{% endif %}",
)
NULL_CONTENT = (
    "{% for m in messages %}{% if m.role == 'tool' %}[result]{{ m.content }}"
    "{% elif m.content is none %}{% for c in m.tool_calls %}"
    "[call]{{ c.function.name + c.function.arguments }}{% endfor %}"
    "{% else %}[{{ m.role }}]{{ m.content }}{% endif %}{% endfor %}"
)
SHORT_IDS = TURNS.replace(
    "CALLS",
    "{% for c in m.tool_calls %}{{ raise_exception('nine') if c.id|length != 9 }}"
    "({{ c.id }}){{ c.function.arguments|tojson }}{% endfor %}({{ m.tool_call_id }})",
)
OPEN_THOUGHT = (
    "{% for m in messages if m.role != 'assistant' %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    "[assistant]<think>\n{% if messages[-1].role == 'assistant' %}{{ messages[-1].content }}"
    "{% endif %}"
)


def body_of(messages, **fields):
    return ChatBody.from_json(json.dumps({"messages": messages, **fields}).encode())


def prompt_of(assets, messages, **fields):
    (job,) = prepare(body_of(messages, **fields).to_request(), assets, LIMITS).jobs
    return assets.tokenizer.decode(job.message.prompt)


def reply(assets, output, messages, **fields):
    """The choice that a client gets if the model writes `output`, and then an end token."""
    body, tokenizer = body_of(messages, **fields), assets.tokenizer
    request = body.to_request()
    processor = _OutputProcessor(request, "id", prepare(request, assets, LIMITS), tokenizer)
    tokens = tokenizer.encode(output) if isinstance(output, str) else output
    end = pb.Output(token_ids=[tokenizer.end_token], finish_reason=pb.STOP)
    deltas = []
    for each in [*(pb.Output(token_ids=[token]) for token in tokens), end]:
        if not (deltas and deltas[-1].last):
            deltas.append(processor.extend(0, each))
    (choice,) = ChatReply(body, request, "id", "model", tokenizer).whole(deltas)["choices"]
    return choice


def said(choice):
    return choice["message"].get("reasoning"), choice["message"]["content"]


def tool_use(*arguments, content=None):
    calls = [
        {"id": f"call_{n}", "type": "function", "function": {"name": "get_tide", "arguments": each}}
        for n, each in enumerate(arguments)
    ]
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": f"height{n}"}
        for n, call in enumerate(calls)
    ]
    return [ASK, {"role": "assistant", "content": content, "tool_calls": calls}, *results]


def answered(content, **fields):
    return [ASK, {"role": "assistant", "content": content, **fields}]


@pytest.fixture(scope="module")
def assets_of(tmp_path_factory):
    @functools.cache
    def make(template):
        source = published_template(template) if template in PUBLISHED else template
        folder = tmp_path_factory.mktemp("template")
        tokenizer_for(source, folder, special=True)
        return ModelAssets.load(folder, Settings(model="any"))

    return make


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_template_takes_and_shows_any_answer(assets_of, name):
    def shown(messages):
        prompt = prompt_of(assets_of(name), messages, tools=TOOLS)
        return re.findall(r"(?:port|height|words)\d", prompt)

    odd = ['{"port": "port1', '"port1"', '["port1"]', "port1", '{"port": "port1", "a": NaN}']
    odd += ['{"port1": "\\ud800"}', "[" * 100 + '"port1"', {"port": "port1"}]
    for arguments in odd:
        assert shown(tool_use(arguments)) == ["port1", "height0"], arguments
    for arguments in ["", "null", "[]", "{", " "]:
        assert shown(tool_use(arguments)) == ["height0"], arguments
    several = tool_use('{"port": "port1"}', '{"port": "port2"}', content="words1")
    assert sorted(shown(several)) == ["height0", "height1", "port1", "port2", "words1"]
    assert sorted(shown([*several[:2], ASK])) == ["port1", "port2", "words1"]
    note = {"role": "system", "content": "words2"}
    for content in [None, "", "<think>", "</think>", "<|channel|>final<|message|>"]:
        assert shown([*answered(content, reasoning="Hm."), note, ASK, ASK]) == ["words2"], content


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        ('{"port": "Bre', "<parameter=port>Bre</parameter>"),
        ('{"port": "Brest", "da', "<parameter=port>Brest</parameter>"),
        ("Brest", "<parameter=arguments>Brest</parameter>"),
        ("null", ""),
        ("[]", ""),
    ],
)
def test_a_cut_call_is_shown_as_far_as_it_got(assets_of, arguments, shown):
    prompt = prompt_of(assets_of(TAGGED), tool_use(arguments))
    assert prompt.endswith(f"<function=get_tide>{shown}</function></tool_call>[tool]height0")


def test_a_template_for_one_call_gets_each_with_its_own_result(assets_of):
    ask, turn, first, second = tool_use('{"port": "Brest"}', '{"port": "Vigo"}')
    assert prompt_of(assets_of(ONE_CALL), [ask, turn, second, first]).endswith(
        '[assistant]{"port": "Vigo"}[tool]height1[assistant]{"port": "Brest"}[tool]height0'
    )


@pytest.mark.parametrize(("content", "shown"), [(None, ""), ("", ""), ("So.", "[assistant]So.")])
def test_a_template_that_wants_null_content_beside_calls_gets_it(assets_of, content, shown):
    prompt = prompt_of(assets_of(NULL_CONTENT), tool_use("{}", content=content))
    assert prompt == f"[user]Tide in Brest?{shown}[call]get_tide{{}}[result]height0"


def test_deepseeks_template_writes_a_result_in_its_own_notation(assets_of):
    prompt = prompt_of(assets_of("deepseek_r1_distill"), tool_use("{}"))
    assert re.search(r"tool.output.begin.>height0<.tool.output.end", prompt)


def test_a_template_that_wants_short_ids_gets_matching_ones(assets_of):
    ids = re.findall(r"\((\w{9})\)", prompt_of(assets_of(SHORT_IDS), tool_use("{}", "{}")))
    assert ids[:2] == ids[2:] != ids[1::-1]


def test_bookkeeping_at_any_depth_changes_nothing(assets_of):
    assets = assets_of("{{ tools | tojson }}{{ messages | tojson }}")
    notes = {"cache_control": {"type": "ephemeral"}, "provider_specific_fields": {"refusal": None}}
    plain = tool_use("{}")
    plain[0] = {"role": "user", "content": [{"type": "text", "text": "Hi"}]}
    ask, turn, result = noted = json.loads(json.dumps(plain))
    (call,) = turn["tool_calls"]
    for each in (ask, ask["content"][0], turn, call, call["function"], result):
        each |= notes | {"id": each.get("id", "msg_1"), "index": "0"}
    tools = [{"function": TIDE | notes} | notes]
    assert prompt_of(assets, noted, tools=tools) == prompt_of(assets, plain, tools=TOOLS)


@pytest.mark.parametrize(
    "fields",
    [
        {"functions": [TIDE]},
        {"tools": [TIDE | {"function": {"name": "get_tide"}}]},
        {"tools": [{"function": TIDE | {"parameters": None, "input_schema": PARAMETERS}}]},
        {
            "tools": [*TOOLS, {"function": {"name": "other"}}],
            "tool_choice": {
                "type": "allowed_tools",
                "allowed_tools": {"mode": "auto", "tools": TOOLS},
            },
        },
    ],
)
def test_other_spellings_of_a_tool_reach_the_model(assets_of, fields):
    assets = assets_of("qwen3")
    assert prompt_of(assets, [ASK], **fields) == prompt_of(assets, [ASK], tools=TOOLS)


def test_the_older_form_of_a_call_is_returned_and_taken_back(assets_of):
    assets, arguments = assets_of("qwen3"), '{"port": "Brest"}'
    call = f'<tool_call>\n{{"name": "get_tide", "arguments": {arguments}}}\n</tool_call>'
    choice = reply(assets, f"{call}\n{call}", [ASK], functions=[TIDE])
    assert choice["finish_reason"] == "function_call"
    assert choice["message"]["function_call"] == {"name": "get_tide", "arguments": arguments}
    result = {"role": "function", "name": "get_tide", "content": "height0"}
    prompt = prompt_of(assets, [ASK, choice["message"], result], functions=[TIDE])
    assert prompt == prompt_of(assets, tool_use(arguments), tools=TOOLS)


def test_documents_go_to_the_template_or_else_into_the_system_message(assets_of):
    documents = [{"title": "Tides", "text": "High at <s>noon."}]
    own = assets_of("{% for d in documents %}[{{ d.title }}]{{ d.text }}{% endfor %}")
    assert prompt_of(own, [ASK], documents=documents) == "[Tides]High at <s>noon."
    system, _ = prompt_of(assets_of("qwen3"), [ASK], documents=documents).split("<|im_end|>", 1)
    assert system.endswith(json.dumps(documents[0]))


def test_verbosity_is_a_variable_of_the_template(assets_of):
    assert prompt_of(assets_of("{{ verbosity }}"), [ASK], verbosity="low") == "low"


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_prompt_ends_where_transformers_ends_it(assets_of, name):
    assets, messages = assets_of(name), answered("It is")
    render = functools.partial(assets.tokenizer.loaded.apply_chat_template, tokenize=False)
    continued = render(messages, continue_final_message=True)
    assert prompt_of(assets, messages, continue_final_message=True) == continued
    assert prompt_of(assets, answered("It is", prefix=True)) == continued
    assert prompt_of(assets, answered("It is ", partial=True)) == continued + " "
    assert prompt_of(assets, messages, add_generation_prompt=False) == render(messages)
    assert said(reply(assets, " high.", messages, continue_final_message=True)) == (None, " high.")


@pytest.mark.parametrize("fields", [{}, {"continue_final_message": True}])
def test_a_prefill_that_the_template_puts_inside_the_reasoning(assets_of, fields):
    assets, output = assets_of(OPEN_THOUGHT), " is full.\n</think>\n\nHigh."
    assert said(reply(assets, output, answered("The moon"), **fields)) == (" is full.", "High.")
    assert said(reply(assets, " tide.", answered("Hm.</think>High"), **fields)) == (None, " tide.")


@pytest.mark.parametrize(
    ("name", "turn", "end"),
    [
        ("qwen3", {"content": "<think>\nThe moon"}, "\n</think>\n\n"),
        ("qwen3", {"reasoning": "The moon"}, "\n</think>\n\n"),
        ("deepseek_r1_distill", {"reasoning": "The moon"}, "\n</think>\n\n"),
        ("gemma4_v5", {"reasoning": "The moon"}, "\n<channel|>"),
        (
            "gptoss",
            {"reasoning": "The moon"},
            "<|end|><|start|>assistant<|channel|>final<|message|>",
        ),
    ],
)
def test_reasoning_can_be_continued(assets_of, name, turn, end):
    assets, messages = assets_of(name), [ASK, {"role": "assistant", "prefix": True, **turn}]
    assert re.search(r"(<think>\n|thought\n|<\|message\|>)The moon$", prompt_of(assets, messages))
    assert said(reply(assets, f" is full.{end}High.", messages)) == (" is full.", "High.")


def test_a_call_that_a_prefill_begins_is_returned_whole(assets_of):
    messages = answered('<tool_call>\n{"name": "get_tide", "arguments": {"port": "', prefix=True)
    choice = reply(assets_of("qwen3"), 'Brest"}}\n</tool_call>', messages, tools=TOOLS)
    (call,) = choice["message"]["tool_calls"]
    assert call["function"] == {"name": "get_tide", "arguments": '{"port": "Brest"}'}
    with pytest.raises(InvalidRequest, match="can't be continued under"):
        prompt_of(assets_of("qwen3"), messages, tools=TOOLS, tool_choice="required")


@pytest.mark.parametrize(("fields", "start"), [({}, "messages"), ({"echo": True}, "echo")])
def test_a_prefill_that_each_choice_repeats_is_bounded(assets_of, fields, start):
    """Truncation lets a text of any length past the context's limit."""
    opening = "" if fields else '<tool_call>\n{"name": "get_tide", "arguments": {"port": "'
    messages = answered(opening + "a " * 20_000, prefix=True)
    fields = fields | {"tools": TOOLS, "truncate_prompt_tokens": 4}
    assert prompt_of(assets_of("qwen3"), messages, **fields).endswith(" a ")
    with pytest.raises(InvalidRequest, match=f"^{start}: .*times n"):
        prompt_of(assets_of("qwen3"), messages, n=128, **fields)


def test_echo_and_include_reasoning_shape_the_message(assets_of):
    assets, output = assets_of("qwen3"), "<think>Hm.</think>High."
    assert (
        said(reply(assets, " high.", answered("It is", prefix=True), echo=True))[1] == "It is high."
    )
    assert said(reply(assets, output, [ASK], echo=True)) == ("Hm.", "High.")
    assert said(reply(assets, output, [ASK], include_reasoning=False)) == (None, "High.")


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, "ab stop c"),
        ({"stop": "top"}, "ab s"),
        ({"stop": "top", "include_stop_str_in_output": True}, "ab stop"),
        ({"skip_special_tokens": False}, "a<s>b stop c"),
        ({"skip_special_tokens": False, "stop": "<s>"}, "a"),
        ({"skip_special_tokens": False, "include_stop_str_in_output": True}, "a<s>b stop c</s>"),
    ],
)
def test_stop_strings_and_special_tokens_can_stay_in_the_text(assets_of, fields, expected):
    assert said(reply(assets_of("qwen3"), "a<s>b stop c", [ASK], **fields)) == (None, expected)


@pytest.mark.parametrize(
    ("name", "end"), [("qwen3", "<|im_end|>"), ("llama3_1", "<|eot_id|>"), ("phi3_5", "<|end|>")]
)
def test_the_token_with_which_the_template_ends_an_answer_ends_one(assets_of, name, end):
    assets = assets_of(name)
    assert set(assets.defaults.end_tokens) == set(map(assets.tokenizer.added.get, ["</s>", end]))

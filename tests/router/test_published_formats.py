"""Tool loops under the makers' own chat templates, which also stand for what their models write."""

import functools
import json
import re
import shutil
from typing import NamedTuple

import pytest

from baton.sampling.grammar import Grammars
from baton.settings import Settings
from baton.v1 import inference_pb2 as pb
from baton.v1.inference_pb2_grpc import InferenceStub
from baton.v1.worker_pb2 import Output
from router.assets import ModelAssets
from router.protocol.errors import InvalidRequest
from router.protocol.request import Constraint
from router.text.constraints import build_grammar
from router.text.detokenizer import Detokenizer
from router.text.output_parser import OutputParser
from router.text.template import Template
from tests.router.test_features import FORMAT, TOOLS, calls_of, chat_streamed
from tests.router.test_features import chat as ask
from tests.router.test_output_parser import SCHEMA, accepts, parsed, read
from tests.router.test_template import HELLO, chat
from tests.support.chat_templates import published_template, tokenizer_for

ARGUMENTS = {"city": ' "Oslo",\n{é} ', "zip": "123", "days": [1, 2], "hourly": False}
CALLS = [("weather", ARGUMENTS), ("weather_now", {})]
NO_PARAMETERS = {"type": "object", "properties": {}}
FUNCTIONS = [
    {"type": "function", "function": {"name": name, "description": "", "parameters": schema}}
    for name, schema in [("weather", SCHEMA), ("weather_now", NO_PARAMETERS)]
]
ENDS = {
    "gptoss": ["<|return|>", "<|call|>"],
    "gemma4_v5": ["<turn|>", "<|tool_response>"],
    "muse_glimmer": ["<|eot|>"],
    "qwen2_5": ["<|im_end|>"],
    "qwen3": ["<|im_end|>"],
    "qwen3_5_think": ["<|im_end|>"],
    "qwen3_8": ["<|im_end|>"],
}
THINKS = {"chat_template_kwargs": {"enable_thinking": True}}

# Harmony as its specification has it, which is not always as the template writes it.
NEXT = "<|end|><|start|>assistant"
ANALYSIS = f"<|channel|>analysis<|message|>Hm.{NEXT}"
PREAMBLE = f"<|channel|>commentary<|message|>Let me look.{NEXT}"
FINAL = "<|channel|>final<|message|>"
CALL = '<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city": "Oslo"}'
OSLO = [("weather", '{"city": "Oslo"}')]


class Family(NamedTuple):
    name: str
    tokenizer: object
    template: Template
    grammars: Grammars

    def prompt(self, messages=HELLO, **fields):
        return self.template.render(chat(messages, **fields)).text

    def output_format(self, **fields):
        conversation = chat(**{"tools": FUNCTIONS} | THINKS | fields)
        prompt = self.template.render(conversation).text
        return self.template.output_format(conversation, prompt, False)

    def reference(self, messages, prompting):
        """What `transformers` makes of turns in the maker's shape."""
        return self.tokenizer.loaded.apply_chat_template(
            messages, FUNCTIONS, add_generation_prompt=prompting, tokenize=False,
            enable_thinking=True,
        )  # fmt: skip

    def answer(self, turn):
        """The turn as the model would write it, up to its end token."""
        prompt, whole = self.reference(HELLO, True), self.reference([*HELLO, turn], False)
        assert whole.startswith(prompt)
        return re.split("|".join(map(re.escape, ENDS[self.name])), whole[len(prompt) :])[0]

    def verdicts(self, texts, constraint=None, required=False, **fields):
        output_format = self.output_format(**fields)
        functions = list(output_format.functions.values()) if required else []
        grammar = build_grammar(constraint, output_format, functions, self.tokenizer.added)
        return [accepts(self.grammars, self.tokenizer, grammar, text) for text in texts]


@pytest.fixture(scope="module")
def family_of(tmp_path_factory):
    @functools.cache
    def make(name, special=True):
        folder = tmp_path_factory.mktemp(name)
        tokenizer = tokenizer_for(published_template(name), folder, special, "<|constrain|>")
        grammars = Grammars(folder, tokenizer.size, trust_remote_code=False)
        return Family(name, tokenizer, Template(tokenizer, "auto", "auto"), grammars)

    return make


@pytest.fixture(params=ENDS)
def family(request, family_of):
    return family_of(request.param)


def makers_turn(name, content="", calls=()):
    turn = {"role": "assistant", "content": content}
    if name != "qwen2_5":
        turn["thinking" if name == "gptoss" else "reasoning_content"] = "Hm."
    if calls:
        turn["tool_calls"] = [
            {"id": f"c{n}", "type": "function", "function": {"name": name, "arguments": arguments}}
            for n, (name, arguments) in enumerate(calls)
        ]
    return turn


def sent_back(calls, content=None, reasoning="Hm."):
    """A turn as an OpenAI client has it, and the results."""
    tool_calls = [
        {"id": f"c{n}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for n, (name, arguments) in enumerate(calls)
    ]
    turn = {"role": "assistant", "content": content, "reasoning_content": reasoning}
    results = [{"role": "tool", "tool_call_id": c["id"], "content": c["id"]} for c in tool_calls]
    return [turn | {"tool_calls": tool_calls}, *results]


def test_a_reply_is_read_and_can_be_constrained(family):
    turn = makers_turn(family.name, "Yes.")
    output = family.answer(turn)
    reasoning = "Hm." * (family.name != "qwen2_5")
    assert read(family.tokenizer, output, family.output_format()) == (reasoning, "Yes.", [], "stop")
    yes, texts = Constraint("choice", "choice", ["Yes."]), [output, output.replace("Yes", "No")]
    assert family.verdicts(texts, yes) == family.verdicts(texts, yes, tools=[]) == [True, False]


def test_calls_are_read_forced_and_sent_back(family):
    calls = CALLS[:1] if family.name == "gptoss" else CALLS
    turn = makers_turn(family.name, calls=calls)
    output = family.answer(turn)
    reasoning, text, found, reason = read(family.tokenizer, output, family.output_format())
    assert (text, parsed(found), reason) == ("", calls, "tool_calls")

    texts = [output, output.replace("2]", "7]"), family.answer(makers_turn(family.name, "No."))]
    assert family.verdicts(texts, required=True) == [True, False, False]
    strict = [{"function": each["function"] | {"strict": True}} for each in FUNCTIONS]
    assert family.verdicts(texts, tools=strict) == [True, False, True]
    assert family.verdicts([output], required=True, parallel_tool_calls=False) == [len(calls) == 1]

    history = sent_back(found, reasoning=reasoning)
    prompt = family.prompt([*HELLO, *history], tools=FUNCTIONS, **THINKS)
    assert prompt == family.reference([*HELLO, turn, *history[1:]], True)
    assert output in prompt


def test_a_required_call_is_not_held_back(family_of):
    family = family_of("qwen3")
    for choice, names in [("required", ["weather"]), ("auto", [])]:
        parser = OutputParser(family.output_format(tool_choice=choice), "x", family.tokenizer)
        tokens = family.tokenizer.encode('<tool_call>\n{"name": "weather", "arguments": {"ci')
        delta = Detokenizer(family.tokenizer, (), parser=parser).extend(Output(token_ids=tokens))
        assert [call.name for call in delta.calls] == names


def test_a_cut_answer_has_its_text_and_no_special_token(family):
    tokenizer, output_format = family.tokenizer, family.output_format()
    tokens = tokenizer.encode(family.answer(makers_turn(family.name, calls=CALLS[:1])))
    for end in range(1, len(tokens)):
        reasoning, text, calls, reason = read(tokenizer, tokens[:end], output_format, ended=False)
        returned = reasoning + text + "".join(name + arguments for name, arguments in calls)
        assert (reason, [tag for tag in tokenizer.added if tag in returned]) == ("length", [])
        for word in ("Hm", "city", "Osl", "12", "[1", "hour"):
            assert (word in returned) == (word in tokenizer.decode(tokens[:end]))


@pytest.mark.parametrize(
    ("name", "written", "next_turn"),
    [
        ("gptoss", f"{ANALYSIS}{PREAMBLE} to=functions.weather", "<|end|><|start|>assistant"),
        (
            "muse_glimmer",
            " to=self<|message|>Hm.<|eom|><|start|>assistant to=user<|message|>Let me look.<|eom|>"
            "<|start|>assistant to=weather",
            "<|eot|><|start|>assistant",
        ),
        (
            "gemma4_v5",
            "<|channel>thought\nHm.\n<channel|>Let me look.<|tool_call>call:weather",
            "<tool_response|><|channel>thought\n",
        ),
    ],
)
def test_content_before_a_call_goes_back_where_it_was_written(family_of, name, written, next_turn):
    family = family_of(name)
    history = sent_back(OSLO, "Let me look.")
    rendered = family.template.render(chat([*HELLO, *history], tools=FUNCTIONS, **THINKS))
    first = family.prompt(tools=FUNCTIONS, **THINKS)
    assert rendered.text.startswith(first + written)
    assert rendered.text.endswith(next_turn)
    assert family.template.encode(rendered) == family.tokenizer.encode(rendered.text)

    output = re.split("|".join(map(re.escape, ENDS[name])), rendered.text[len(first) :])[0]
    result = read(family.tokenizer, output, family.output_format())
    assert result == ("Hm.", "Let me look.", OSLO, "tool_calls")
    strict = [{"function": FUNCTIONS[0]["function"] | {"strict": True}}]
    assert family.verdicts([output], tools=strict) == [True]


def test_gemma_goes_on_thinking_after_a_result(family_of):
    family = family_of("gemma4_v5")
    output_format = family.output_format(messages=[*HELLO, *sent_back(OSLO)])
    assert read(family.tokenizer, "So.<channel|>Rain.", output_format)[:2] == ("So.", "Rain.")


def test_harmony_pairs_each_of_several_calls_with_its_result(family_of):
    turn, first, second = sent_back([*OSLO, ("weather_now", "")])
    prompt = family_of("gptoss").prompt([*HELLO, turn, second, first], tools=FUNCTIONS)
    bodies = re.findall(r"functions\.(\w+).*?<\|message\|>(.*?)<", prompt.partition("Hello")[2])
    assert bodies == [("weather_now", "{}"), ("weather_now", '"c1"'), *OSLO, ("weather", '"c0"')]
    assert prompt.count("Hm.") == 1


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize(
    ("output", "expected"),
    [
        (ANALYSIS + PREAMBLE + CALL, ("Hm.", "Let me look.", OSLO, "tool_calls")),
        (CALL.replace(" <", "<"), ("", "", OSLO, "tool_calls")),
        (CALL.replace("commentary", "analysis"), ("", "", OSLO, "tool_calls")),
        (CALL.replace("functions.", ""), ("", "", OSLO, "tool_calls")),
        (CALL + NEXT + CALL, ("", "", OSLO * 2, "tool_calls")),
        (CALL + " So." + NEXT + FINAL + "Done.", ("", "So.\nDone.", OSLO, "tool_calls")),
        (CALL[:-2] + NEXT, ("", 'to=functions.weather {"city": "Oslo', [], "stop")),
        (CALL.replace("{", "{<"), ("", 'to=functions.weather {<"city": "Oslo"}', [], "stop")),
        (ANALYSIS * 2 + FINAL + " Yes. ", ("Hm.\nHm.", " Yes. ", [], "stop")),
        ("<|channel|>final <|constrain|>JSON<|message|>{}<|end|>", ("", "{}", [], "stop")),
        ("<|channel|>analysis to=python code<|message|>1+1", ("to=python 1+1", "", [], "stop")),
        ("<|channel|>analysis<|message|>Hm." + FINAL + "Yes.", ("Hm.", "Yes.", [], "stop")),
        ("<|channel|>final Yes.", ("", "Yes.", [], "stop")),
        (ANALYSIS + "Yes.", ("Hm.", "Yes.", [], "stop")),
        (ANALYSIS + "<|channel|>fin", ("Hm.", "", [], "stop")),
        ("today, yes.", ("", "today, yes.", [], "stop")),
    ],
)
def test_harmony_as_the_model_writes_it_well_or_badly(family_of, special, output, expected):
    family = family_of("gptoss", special)
    assert read(family.tokenizer, output, family.output_format()) == expected


def test_text_that_spells_a_special_marker_is_text(family_of):
    family = family_of("gptoss")
    encode, text = family.tokenizer.encode, f"Write {NEXT}{CALL}"
    tokens = encode(FINAL) + [token for letter in text for token in encode(letter)]
    assert read(family.tokenizer, tokens, family.output_format()) == ("", text, [], "stop")
    stopped = read(family.tokenizer, f"{ANALYSIS}{FINAL}a|b", family.output_format(), ["|"])
    assert stopped == ("Hm.", "a", [], "stop")


def test_headers_are_no_content_even_with_no_tools_and_no_reasoning_parser(family_of):
    family = family_of("gptoss")
    family = family._replace(template=Template(family.tokenizer, "auto", "none"))
    result = read(family.tokenizer, f"{ANALYSIS}{FINAL}Yes.", family.output_format(tools=[]))
    assert result == ("", "Hm.\nYes.", [], "stop")


def test_no_message_and_no_bare_tool_is_left_out(family):
    roles = ["system", "developer", "user", "assistant", "developer", "user"]
    messages = [{"role": role, "content": f"word{n}"} for n, role in enumerate(roles)]
    prompt = family.prompt(messages, tools=[{"function": {"name": "bare_tool"}}])
    assert re.findall(r"word(\d)", prompt) == list("012345")
    assert "bare_tool" in prompt


@pytest.mark.parametrize(
    ("name", "effort", "expected"),
    [
        ("gptoss", "high", "Reasoning: high"),
        ("gptoss", "none", "Reasoning: low"),
        ("gptoss", "xhigh", "Reasoning: high"),
        ("muse_glimmer", "medium", "Reasoning strength: medium"),
        ("gemma4_v5", "low", "<|think|>"),
        ("qwen3", "none", "<think>\n\n</think>"),
        ("qwen3_8", "minimal", "effort is set to low"),
    ],
)
def test_the_reasoning_effort_reaches_each_template_in_its_own_words(
    family_of, name, effort, expected
):
    family = family_of(name)
    assert expected in family.prompt(reasoning_effort=effort)
    assert expected not in family.prompt()


def test_an_effort_that_a_template_refuses_is_rounded_unless_it_is_a_variable(family_of):
    family = family_of("qwen3_8")
    assert "set to xhigh" in family.prompt(reasoning_effort="high")
    with pytest.raises(InvalidRequest, match="Unexpected reasoning effort high"):
        family.prompt(reasoning_effort="low", chat_template_kwargs={"reasoning_effort": "high"})


@pytest.mark.parametrize("name", ["gptoss", "gemma4_v5", "muse_glimmer"])
def test_a_formats_end_tokens_are_added_to_the_checkpoints(name, tmp_path):
    tokenizer = tokenizer_for(published_template(name), tmp_path, special=True)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 0}')
    defaults = ModelAssets.load(tmp_path, Settings(model="any")).defaults
    assert set(defaults.end_tokens) == {0, *map(tokenizer.added.get, ["</s>", *ENDS[name]])}


@pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning")
def test_harmony_over_both_apis_whole_and_streamed(folder, new_worker, new_service, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    tokenizer = tokenizer_for(published_template("gptoss"), tmp_path, True, "<|constrain|>")
    service = new_service(new_worker("decode", tmp_path), folder=tmp_path, prefill=0)
    (an,), (channel,), (end,), (call,) = map(
        tokenizer.encode, ["an", "<|channel|>", "<|end|>", "<|call|>"]
    )
    bias = {an: 6, channel: 50, end: 6, call: 50}  # It thinks, though not for long.
    options = dict(seed=2, max_tokens=400, logit_bias=bias, reasoning_effort="low")

    (whole,) = ask(service, tools=TOOLS, tool_choice="required", **options).choices
    (streamed,) = chat_streamed(service, tools=TOOLS, tool_choice="required", **options).choices
    assert (whole.finish_reason, whole.message.content) == ("tool_calls", None)
    assert whole.message.reasoning == streamed.message.reasoning
    assert calls_of(whole) == calls_of(streamed)
    (only,) = whole.message.tool_calls
    result = {"role": "tool", "tool_call_id": only.id, "content": "Rain."}
    history = [*HELLO, whole.message.model_dump(exclude_none=True), result]
    (reply,) = ask(service, history, response_format=FORMAT, **options).choices
    assert (reply.finish_reason, list(json.loads(reply.message.content))) == (
        "stop", ["unit", "hourly"],
    )  # fmt: skip

    request = pb.GenerateRequest(
        messages=HELLO, tools=[pb.Tool(name="clock")], tool_choice="clock", reasoning_effort="low",
        sampling={"seed": 2, "max_tokens": 400, "logit_bias": bias},
    )  # fmt: skip
    responses = list(InferenceStub(service.channel).Generate(request))
    pieces = [piece for response in responses for piece in response.tool_calls]
    assert (pieces[0].name, "".join(piece.arguments for piece in pieces)) == ("clock", "{}")
    assert not any(response.text for response in responses)
    assert any(response.reasoning for response in responses)
    assert responses[-1].finish_reason == pb.FINISH_REASON_TOOL_CALLS

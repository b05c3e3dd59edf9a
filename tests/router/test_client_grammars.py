"""Grammars and structural tags that clients write."""

import json

import pytest

from baton.sampling.grammar import Grammars
from router.api.openai_requests import CompletionBody
from router.protocol.errors import InvalidRequest
from router.text.constraints import build_grammar
from router.text.formats.base import OutputFormat
from router.text.tool_formats import TOOL_FORMATS
from tests.support.chat_templates import tokenizer_for

END = 2
NUMBER = {"type": "integer"}
NUMBER_FORMAT = {"type": "json_schema", "json_schema": NUMBER}
STRUCTURES = [
    {"begin": "<f=add>", "schema": NUMBER, "end": "</f>"},
    {"begin": "<f=not>", "schema": {"type": "boolean"}, "end": "</f>"},
    {"begin": "<tool_call>[", "schema": NUMBER, "end": "]</tool_call>"},
    {"begin": "a.(b", "schema": NUMBER, "end": ""},
]
TAG = {"type": "structural_tag", "structures": STRUCTURES, "triggers": ["<f=", "<tool_", "a.("]}
TRIGGERED = {
    "type": "triggered_tags",
    "triggers": ["<f="],
    "tags": [{"begin": "<f=add>", "content": NUMBER_FORMAT, "end": "</f>"}],
}
ADD = "<f=add>1</f>"


def formatted(form):
    return {"response_format": {"type": "structural_tag", "format": form}}


@pytest.fixture(scope="module")
def accepted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    tokenizer = tokenizer_for("<think></think><tool_call></tool_call>", folder, special=False)
    grammars = Grammars(folder, tokenizer.size, trust_remote_code=False)

    def among(texts, fields, output_format=None):
        request = CompletionBody.from_json(
            json.dumps({"prompt": "a"} | fields).encode()
        ).to_request()
        grammar = build_grammar(request.constraint, output_format, [], tokenizer.added)
        return [
            text
            for text in texts
            if all(map(grammars.matcher(grammar, [END]).advance, [*tokenizer.encode(text), END]))
        ]

    return among


@pytest.mark.parametrize(
    "fields",
    [
        {"structured_outputs": {"grammar": 'root ::= digit ("+" digit)*\ndigit ::= [0-9]'}},
        {"structured_outputs": {"grammar": 'start: D ("+" D)* // Sums.\nD: /[0-9]/'}},
        {"guided_grammar": 'root ::= "1+2"', "guided_decoding_backend": "xgrammar"},
        {"guided_grammar": '?start: INT "+" INT\n%import common.INT'},
        {"guided_regex": r"\d\+\d"},
        {"guided_choice": ["1+2"]},
    ],
)
def test_a_grammar_holds_alone_and_after_reasoning(accepted, fields):
    assert accepted(["1+2", "1+", "a"], fields) == ["1+2"]
    thinking = OutputFormat("begun", TOOL_FORMATS["hermes"], {})
    texts = ["Hm.</think>1+2", "Hm.</think>a", "1+2"]
    assert accepted(texts, fields, thinking) == texts[:1]


@pytest.mark.parametrize(
    "fields",
    [
        {"guided_json": {"type": "object"}},
        {"guided_json": '{"type": "object"}'},
        {"structured_outputs": {"json_object": True, "disable_any_whitespace": True}},
    ],
)
def test_other_names_for_json(accepted, fields):
    assert accepted(["{}", "[]"], fields) == ["{}"]


@pytest.mark.parametrize(
    "fields",
    [{"response_format": TAG}, {"structured_outputs": {"structural_tag": json.dumps(TAG)}}],
)
def test_a_trigger_in_free_text_must_begin_its_tag(accepted, fields):
    good = ["", "a < f, ab(", ADD, f"So {ADD}<f=not>true</f> <tool_call>[2]</tool_call>.", "a.(b1"]
    bad = ["<f=", "<f=add>true</f>", "<f=mul>1</f>", f"<f=x {ADD}", f"a.( {ADD}", "<tool_call>x"]
    assert accepted(good + bad, fields) == good


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, ["a", ADD, f"a{ADD}", f"{ADD}a{ADD}"]),
        ({"at_least_one": True}, [ADD, f"{ADD}a{ADD}"]),
        ({"stop_after_first": True}, ["a", ADD, f"a{ADD}"]),
        ({"at_least_one": True, "stop_after_first": True}, [ADD]),
    ],
)
def test_how_many_tags_there_may_be(accepted, flags, expected):
    assert accepted(["a", ADD, f"a{ADD}", f"{ADD}a{ADD}"], formatted(TRIGGERED | flags)) == expected


@pytest.mark.parametrize("end", ["</think>", "END"])
def test_formats_nest(accepted, end):
    thought = {"type": "tag", "begin": "<think>", "content": {"type": "any_text"}, "end": end}
    answer = {"type": "or", "elements": [NUMBER_FORMAT, {"type": "const_string", "value": "no"}]}
    good = [f"<think>Hm.{end}12", f"<think>{end}no"]
    bad = ["12", f"<think>Hm.{end}yes", f"<think>{end}{end}no"]
    assert (
        accepted(good + bad, formatted({"type": "sequence", "elements": [thought, answer]})) == good
    )


@pytest.mark.parametrize(
    ("form", "problem"),
    [
        ({"type": "qwen_xml_parameter"}, "isn't a whole one of"),
        (TRIGGERED | {"triggers": ["<g="]}, "no trigger begins: '<f=add>'"),
        (TRIGGERED | {"triggers": [""]}, "not empty"),
        (TRIGGERED | {"excludes": ["a"]}, "has excludes"),
        (TRIGGERED | {"tags": [5]}, "lacks its begin"),
        (NUMBER_FORMAT | {"json_schema": {"$ref": "#/none"}}, "none"),
    ],
)
def test_what_a_tag_cannot_mean_is_refused(accepted, form, problem):
    with pytest.raises(InvalidRequest, match=f"^response_format: .*{problem}"):
        accepted([], formatted(form))

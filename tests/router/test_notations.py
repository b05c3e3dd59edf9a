"""Arguments that aren't written in JSON: typed by their schema, and forced to fit it."""

import itertools
import random

import jsonschema
import pytest

from baton.sampling.grammar import Grammars
from router.protocol.conversation import Function
from router.protocol.errors import InvalidRequest
from router.text.constraints import build_grammar
from router.text.formats.dsml import DSML
from tests.baton.test_grammar import allowed
from tests.router.test_output_parser import END, accepts, format_of, parsed, read
from tests.support.chat_templates import tokenizer_for

TOKENS = f"{DSML}<arg_key></arg_key><arg_value></arg_value>"
TEXT = {"type": "string", "maxLength": 3}
SMALL = {"type": "integer", "minimum": 0, "maximum": 9}
DEFINITIONS = {
    "unit": {"enum": ["5", "true"], "title": "Unit"},
    "node": {
        "type": "object",
        "properties": {"name": TEXT, "next": {"$ref": "#/$defs/node"}},
        "required": ["name"],
        "additionalProperties": False,
    },
}
VALUES = {
    "reference": {"$ref": "#/$defs/unit", "description": "A unit."},
    "nullable": {"type": ["string", "null"], "maxLength": 2},
    "never null": {"type": ["string", "null"], "enum": ["a"]},
    "mixed": {"enum": [1, "1", None]},
    "union": {"anyOf": [TEXT, SMALL, {"type": "array", "items": SMALL, "maxItems": 1}]},
    "flag": {"type": ["boolean", "null"]},
    "closers": {"enum": ['</parameter><|"|>', "a\n"]},
    "bounded": TEXT | {"minLength": 2},
    "constant": {"const": "7"},
    "list": {"type": "array", "items": TEXT, "minItems": 2, "maxItems": 3},
    "short list": {"type": "array", "items": TEXT, "maxItems": 1},
    "recursive": {"$ref": "#/$defs/node"},
    "sibling": {"$ref": "#/properties/Z"},
    "pattern": {"type": "string", "pattern": "^[0-9]{2}$"},
    "date": {"type": "string", "format": "date"},
    "address": {"type": "string", "format": "ipv4"},
    "any part": TEXT | {"pattern": "[ab]"},
    "word or number": {"anyOf": [{"enum": ["auto", "55", "true"]}, SMALL]},
}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("notations")
    tokenizer = tokenizer_for('<|tool_call><|"|><tool_call|>' + TOKENS, folder, special=True)
    return tokenizer, Grammars(folder, tokenizer.size, trust_remote_code=False)


def function_of(value):
    schema = {"properties": {"Z": SMALL, "a": TEXT, "v": value}, "required": ["v"]}
    schema |= {"$defs": DEFINITIONS, "additionalProperties": False}
    return Function(name="f", parameters=schema)


def forcing(name, function, tokenizer):
    output_format = format_of(name, "never", {"f": function}, parallel_calls=False)
    return output_format, build_grammar(None, output_format, [function], tokenizer.added)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *itertools.product(["qwen3_coder", "minimax_m2", "gemma4"], VALUES),
        *itertools.product(["glm47", "deepseek_v4"], sorted(VALUES.keys() - {"closers"})),
    ],
)
def test_whatever_the_grammar_allows_fits_the_schema(checkpoint, name, value):
    tokenizer, grammars = checkpoint
    function, rng = function_of(VALUES[value]), random.Random(value)
    output_format, grammar = forcing(name, function, tokenizer)
    for _ in range(6):
        matcher, tokens = grammars.matcher(grammar, [END]), []
        while END not in (options := allowed(matcher, tokenizer.size)):
            tokens.append(rng.choice(sorted(options)))
            assert matcher.advance(tokens[-1])
        _, text, calls, reason = read(tokenizer, tokens, output_format)
        assert (text, reason) == ("", "tool_calls")
        jsonschema.validate(parsed(calls)[0][1], function.parameters)


@pytest.mark.parametrize(
    ("value", "tagged", "gemmas", "expected"),
    [
        ("reference", "5", "'5'", "5"),
        ("nullable", "12", "'12'", "12"),
        ("nullable", "null", "null", None),
        ("union", "[4]", "[4]", [4]),
        ("list", '["a", "]"]', "['a',']']", ["a", "]"]),
        ("short list", '["a"]', "['a']", ["a"]),
        ("recursive", '{"name": "a"}', "{name:'a'}", {"name": "a"}),
        ("sibling", "4", "4", 4),
        ("bounded", "<b", "'<b'", "<b"),
        ("pattern", "07", "'07'", "07"),
        ("any part", "1b2", "'1b2'", "1b2"),
        ("date", "2028-02-29", "'2028-02-29'", "2028-02-29"),
        ("word or number", "auto", "'auto'", "auto"),
    ],
)
def test_the_models_own_way_is_allowed_and_typed(checkpoint, value, tagged, gemmas, expected):
    tokenizer, grammars = checkpoint
    outputs = {
        "minimax_m2": '<minimax:tool_call>\n<invoke name="f">\n<parameter name="Z">1</parameter>\n'
        f'<parameter name="v">{tagged}</parameter>\n</invoke>\n</minimax:tool_call>',
        "gemma4": f"<|tool_call>call:f{{v:{gemmas},Z:1}}<tool_call|>".replace("'", '<|"|>'),
    }
    for name, output in outputs.items():
        output_format, grammar = forcing(name, function_of(VALUES[value]), tokenizer)
        assert accepts(grammars, tokenizer, grammar, output)
        assert parsed(read(tokenizer, output, output_format)[2]) == [("f", {"Z": 1, "v": expected})]


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        ("{ a : None , 'b':[{c:-1e3}, d]}", '{"a": null, "b": [{"c": -1e3}, "d"]}'),
        ('{"a": "}"}', '{"a": "}"}'),
        ("{a:[1}", None),
        ("{a}", None),
        ("{a:'open}", None),
        ("{a:" + "[" * 2000, None),
    ],
    ids=range(6),
)
def test_gemmas_arguments_loose_or_broken(checkpoint, written, arguments):
    output = f"<|tool_call>call:f{written}<tool_call|>".replace("'", '<|"|>')
    as_text = ("call:f" + written.replace("'", ""), [], "stop")
    expected = ("", [("f", arguments)], "tool_calls") if arguments else as_text
    assert read(checkpoint[0], output, format_of("gemma4"))[1:] == expected


def test_a_definition_that_a_notation_repeats_is_counted_each_time(checkpoint):
    costly = {"type": "string", "pattern": "a" * 9000}
    lists = {
        f"p{n}": {"type": "array", "items": {"$ref": "#/$defs/a"}, "maxItems": n} for n in (1, 2)
    }
    function = Function(name="f", parameters={"properties": lists, "$defs": {"a": costly}})
    with pytest.raises(InvalidRequest, match="tools: has more than 16384 characters of patterns"):
        forcing("minimax_m2", function, checkpoint[0])

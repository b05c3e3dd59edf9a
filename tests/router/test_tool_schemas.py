"""Schemas as tool servers and schema libraries write them."""

import json
import random

import pytest

from baton.sampling.grammar import Grammars
from router.protocol.conversation import Function
from router.protocol.errors import InvalidRequest
from router.protocol.request import Constraint
from router.text.constraints import build_grammar
from router.text.formats.base import OutputFormat
from router.text.tool_formats import TOOL_FORMATS
from tests.baton.test_grammar import allowed
from tests.router.test_malformed_calls import DSML, TAGGED, written
from tests.router.test_output_parser import END, accepts, parsed, read
from tests.support.chat_templates import tokenizer_for

TEXT, NUMBER = {"type": "string"}, {"type": "integer"}
RECORD = {"type": "object", "additionalProperties": TEXT}
OWN_NOTATION = [*TAGGED, "gemma4"]
# Each with a value that fits, and one that doesn't.
ENFORCEABLE = [
    (RECORD | {"propertyNames": TEXT}, {"a": "b"}, {"a": 1}),
    ({"type": "array", "items": NUMBER, "uniqueItems": False}, [1], [0.5]),
    ({"anyOf": [{"not": {}}, NUMBER]}, 1, "a"),
    (NUMBER | {"format": "int32", "enumNames": ["A"], "dependencies": {}}, 1, "a"),
    *[
        (TEXT | {"format": name, "maxLength": 2}, "a", "abc")
        for name in ("path", "json", "binary", "password", "uuid4", "base64", "starts_with")
    ],
]
UNENFORCEABLE = [
    {"type": "array", "items": NUMBER, "uniqueItems": True},
    {"oneOf": [{"type": "array", "maxItems": 1}, {"type": "array", "items": NUMBER}]},
    {"type": "array", "if": {"minItems": 2}, "then": {"contains": NUMBER}, "not": {"const": []}},
    {"type": "array", "items": {"type": ["integer", "string"], "pattern": "^(?!a)"}},
]
INVALID = [{"type": "int"}, {"$ref": "#/nowhere"}, {"type": "object", "required": True}]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("schemas")
    tokenizer = tokenizer_for('<|tool_call><|"|><tool_call|>', folder, special=True)
    return tokenizer, Grammars(folder, tokenizer.size, trust_remote_code=False)


def tool(value, name="tide", strict=False):
    schema = {"$schema": "http://json-schema.org/schema#", "properties": {"format": value}}
    return Function(name=name, parameters=schema | {"required": ["format"]}, strict=strict)


def compiled(checkpoint, name, functions, required):
    output_format = OutputFormat("never", TOOL_FORMATS[name], {f.name: f for f in functions})
    grammar = build_grammar(None, output_format, functions * required, checkpoint[0].added)
    return output_format, grammar


def call(name, arguments):
    """With values nested as the notation nests them."""

    def nested(value):
        if name == "gemma4" and isinstance(value, dict):
            return "{" + ",".join(f"{key}:{nested(each)}" for key, each in value.items()) + "}"
        if name == "gemma4" and isinstance(value, list):
            return f"[{','.join(map(nested, value))}]"
        if isinstance(value, str):
            return f'<|"|>{value}<|"|>' if name == "gemma4" else value
        return json.dumps(value)

    if name in DSML:
        return written(name, arguments)
    if name in TAGGED:
        return written(name, {key: nested(value) for key, value in arguments.items()})
    return written(name, nested(arguments) if name == "gemma4" else arguments)


def verdicts(checkpoint, name, functions, required, *calls):
    """Whether the grammar allows each call in the model's own notation. Those are read back."""
    tokenizer, grammars = checkpoint
    output_format, grammar = compiled(checkpoint, name, functions, required)
    fit = [accepts(grammars, tokenizer, grammar, call(name, each)) for each in calls]
    for arguments in (each for each, fits in zip(calls, fit, strict=True) if fits):
        found = read(tokenizer, call(name, arguments), output_format)[2]
        assert parsed(found) == [("tide", arguments)]
    return fit


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_a_keyword_that_rules_out_nothing_is_passed_over_even_if_strict(checkpoint, name):
    for schema, good, bad in ENFORCEABLE:
        calls = {"format": good}, {"format": bad}
        fit = verdicts(checkpoint, name, [tool(schema, strict=True)], True, *calls)
        assert fit == [True, False], schema


def test_structured_output_passes_over_the_same_and_refuses_the_rest(checkpoint):
    tokenizer, grammars = checkpoint
    for schema, *values in ENFORCEABLE:
        grammar = build_grammar(Constraint("form", "json", schema), None, [], {})
        assert [accepts(grammars, tokenizer, grammar, json.dumps(v)) for v in values] == [1, 0]
    for schema in UNENFORCEABLE + INVALID:
        with pytest.raises(InvalidRequest, match="form: "):
            build_grammar(Constraint("form", "json", schema), None, [], {})


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_a_required_call_is_held_to_what_can_be_enforced(checkpoint, name):
    calls = {"format": [1]}, {"format": 1}
    for schema in UNENFORCEABLE + INVALID:
        fit = verdicts(checkpoint, name, [tool(schema), tool(TEXT, "other")], True, *calls)
        assert fit == [True, schema in INVALID], schema


@pytest.mark.parametrize("schema", UNENFORCEABLE + INVALID)
@pytest.mark.parametrize("required", [True, False])
def test_a_strict_tool_that_cannot_be_enforced_is_refused_by_name(checkpoint, schema, required):
    functions = [tool(TEXT, strict=True), tool(schema, "label", strict=True)]
    with pytest.raises(InvalidRequest, match="tools: label is strict, but can't be enforced: "):
        compiled(checkpoint, "hermes", functions, required)


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_one_strict_tool_leaves_its_neighbours_free(checkpoint, name):
    free = {"z": "a b", "format": [1, 1], "a/b c": {"d": ["e", None]}}
    for schema in (UNENFORCEABLE[0], {"pattern": "a" * 20_000}):
        functions = [tool(NUMBER, "other", strict=True), tool(schema)]
        assert verdicts(checkpoint, name, functions, False, free) == [True]
    functions = [tool(NUMBER, strict=True), tool(UNENFORCEABLE[0], "other")]
    assert verdicts(checkpoint, name, functions, False, {"format": 1}, free) == [True, False]


@pytest.mark.parametrize("name", OWN_NOTATION)
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (TEXT | {"minLength": 1, "maxLength": 2000}, "<b>", ""),
        (TEXT | {"pattern": "^[a-z/]{1,255}$", "maxLength": 100}, "a/b", "A"),
        (TEXT | {"format": "uri", "maxLength": 2000}, "https://example.org/a?b=c#d", "a b"),
        (TEXT | {"format": "date-time"}, "2027-01-31T23:00:00+01:00", "2027-02-30T23:00:00Z"),
        ({"type": ["string", "null"], "format": "email"}, "a.b@example.org", "a@"),
        ({"type": ["string", "array"], "items": NUMBER}, "some words", [0.5]),
        ({"description": "Anything."}, "some words", None),
    ],
)
def test_a_strict_call_can_be_in_the_models_own_notation(checkpoint, name, schema, good, bad):
    calls = {"format": good}, {"format": bad}
    fit = verdicts(checkpoint, name, [tool(schema, strict=True)], False, *calls)
    assert fit == [True, bad is None]


@pytest.mark.parametrize("name", TAGGED)
def test_a_string_that_is_too_costly_between_tags_is_forced_as_json(checkpoint, name):
    tokenizer, grammars = checkpoint
    _, grammar = compiled(checkpoint, name, [tool(TEXT | {"minLength": 2000})], True)
    outputs = [written(name, json.dumps({"format": "a" * length})) for length in (2000, 1999)]
    if name in DSML:  # Only the value has to be JSON.
        quoted = [written(name, {"format": f'"{"a" * length}"'}) for length in (2000, 1999)]
        outputs = [each.replace("true", "false") for each in quoted]
    assert [accepts(grammars, tokenizer, grammar, each) for each in outputs] == [True, False]


@pytest.mark.parametrize("name", OWN_NOTATION)
def test_other_keys_follow_those_that_are_listed(checkpoint, name):
    listed = {"type": "object", "properties": {"a": NUMBER}, "additionalProperties": TEXT}
    schema = {"$ref": "#/$defs/listed", "$defs": {"listed": listed}}
    function = Function(name="tide", parameters=schema, strict=True)
    calls = {"a": 1, "ab": "2", "c": "d"}, {"c": "d"}, {"a": "b"}
    assert verdicts(checkpoint, name, [function], True, *calls) == [True, True, False]


@pytest.mark.parametrize("kind", ["date", "time", "date-time", "uuid", "email", "uri"])
def test_a_bare_string_of_a_format_is_one_that_llguidance_allows_in_json(checkpoint, kind):
    tokenizer, grammars = checkpoint
    function, rng = tool(TEXT | {"format": kind, "maxLength": 40}), random.Random(kind)
    output_format, grammar = compiled(checkpoint, "minimax_m2", [function], True)
    _, in_json = compiled(checkpoint, "hermes", [function], True)
    for _ in range(5):
        matcher, tokens = grammars.matcher(grammar, [END]), []
        while END not in (options := allowed(matcher, tokenizer.size)):
            tokens.append(rng.choice(sorted(options)))
            assert matcher.advance(tokens[-1])
        assert '<parameter name="format">' in tokenizer.decode(tokens)
        for _, arguments in parsed(read(tokenizer, tokens, output_format)[2]):
            assert accepts(grammars, tokenizer, in_json, written("hermes", arguments))

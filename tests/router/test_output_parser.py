"""Each family's reasoning and tool calls: read, written and forced."""

import json
import random
import re

import jsonschema
import numpy as np
import pytest
from transformers import AddedToken

from baton.sampling.grammar import Grammars
from baton.v1 import worker_pb2 as pb
from baton.vocabulary import Vocabulary
from router.protocol.conversation import Function
from router.protocol.request import Constraint
from router.text.constraints import build_grammar
from router.text.formats.base import OutputFormat
from router.text.formats.inline import InlineFormat
from router.text.output_parser import OutputParser
from router.text.tokenizer import load_tokenizer
from router.text.tool_formats import TOOL_FORMATS
from tests.baton.test_grammar import allowed
from tests.router.test_detokenizer import detokenize
from tests.support.models import smollm

END, VOCAB_SIZE = 2, 49_280
INLINE = [name for name, each in TOOL_FORMATS.items() if isinstance(each, InlineFormat)]
SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 30},
        "zip": {"anyOf": [{"type": "string", "maxLength": 5}, {"type": "null"}]},
        "days": {"type": "array", "items": {"$ref": "#/$defs/day"}, "maxItems": 2},
        "hourly": {"type": "boolean"},
    },
    "required": ["city"],
    "additionalProperties": False,
    "$defs": {"day": {"type": "integer", "minimum": 0, "maximum": 6}},
}
FUNCTIONS = {
    "weather": Function(name="weather", parameters=SCHEMA),
    "weather_now": Function(name="weather_now"),
}
ARGUMENTS = {"city": 'a "}</tool_call>\\ 🦀', "zip": "123", "days": [1, 2], "hourly": True}
JSON = json.dumps(ARGUMENTS, ensure_ascii=False)
CALLS = [("weather", ARGUMENTS), ("weather_now", {})]


def deepseek(text):
    return text.replace("|", "\uff5c").replace("~", "\u2581")


def dsml(section, no_arguments):
    parameters = [("city", "true", ARGUMENTS["city"]), ("zip", "true", "123")]
    parameters += [("days", "false", "[1, 2]"), ("hourly", "false", "true")]
    lines = '<|DSML|parameter name="{}" string="{}">{}</|DSML|parameter>\n'
    return deepseek(
        f'<|DSML|{section}>\n<|DSML|invoke name="weather">\n'
        + "".join(lines.format(*each) for each in parameters)
        + f'</|DSML|invoke>\n<|DSML|invoke name="weather_now">\n{no_arguments}</|DSML|invoke>\n'
        f"</|DSML|{section}>"
    )


# As each family's chat template writes the two calls.
WRITTEN = {
    "hermes": f'<tool_call>\n{{"name": "weather", "arguments": {JSON}}}\n</tool_call>\n'
    '<tool_call>\n{"name": "weather_now", "arguments": {}}\n</tool_call>',
    "nemotron_json": f'<TOOLCALL>[{{"name": "weather", "arguments": {JSON}}}, '
    '{"name": "weather_now", "arguments": {}}]</TOOLCALL>',
    "llama3_json": f'{{"name": "weather", "parameters": {JSON}}}; '
    '{"name": "weather_now", "parameters": {}}',
    "deepseek_v3": deepseek(
        f"<|tool~calls~begin|><|tool~call~begin|>function<|tool~sep|>weather\n```json\n{JSON}\n```"
        "<|tool~call~end|>\n<|tool~call~begin|>function<|tool~sep|>weather_now\n```json\n{}\n```"
        "<|tool~call~end|><|tool~calls~end|>"
    ),
    "deepseek_v31": deepseek(
        f"<|tool~calls~begin|><|tool~call~begin|>weather<|tool~sep|>{JSON}<|tool~call~end|>"
        "<|tool~call~begin|>weather_now<|tool~sep|>{}<|tool~call~end|><|tool~calls~end|>"
    ),
    "deepseek_v32": dsml("function_calls", "\n"),
    "deepseek_v4": dsml("tool_calls", ""),
    "glm47": f"<tool_call>weather<arg_key>city</arg_key><arg_value>{ARGUMENTS['city']}</arg_value>"
    "<arg_key>zip</arg_key><arg_value>123</arg_value><arg_key>days</arg_key>"
    "<arg_value>[1, 2]</arg_value><arg_key>hourly</arg_key><arg_value>true</arg_value></tool_call>"
    "<tool_call>weather_now</tool_call>",
    "kimi_k2": "<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:0"
    f"<|tool_call_argument_begin|>{JSON}<|tool_call_end|><|tool_call_begin|>functions.weather_now:1"
    "<|tool_call_argument_begin|>{}<|tool_call_end|><|tool_calls_section_end|>",
    "qwen3_coder": f"<tool_call>\n<function=weather>\n<parameter=city>\n{ARGUMENTS['city']}\n"
    "</parameter>\n<parameter=zip>\n123\n</parameter>\n<parameter=days>\n[1, 2]\n</parameter>\n"
    "<parameter=hourly>\nTrue\n</parameter>\n</function>\n</tool_call>\n"
    "<tool_call>\n<function=weather_now>\n</function>\n</tool_call>",
    "minimax_m2": '<minimax:tool_call>\n<invoke name="weather">\n'
    f'<parameter name="city">{ARGUMENTS["city"]}</parameter>\n'
    '<parameter name="zip">123</parameter>\n<parameter name="days">[1, 2]</parameter>\n'
    '<parameter name="hourly">true</parameter>\n</invoke>\n'
    '<invoke name="weather_now">\n</invoke>\n</minimax:tool_call>',
    "gemma4": f'<|tool_call>call:weather{{city:<|"|>{ARGUMENTS["city"]}<|"|>,days:[1,2],'
    'hourly:true,zip:<|"|>123<|"|>}<tool_call|><|tool_call>call:weather_now{}<tool_call|>',
}
IN_JSON = [name for name in INLINE if JSON in WRITTEN[name]]


def thought(name, text):
    opening, closing = TOOL_FORMATS[name].thought
    return f"{opening}\n{text}\n{closing}\n\n"


def without_special(tokenizer, tokens):
    return b"".join(map(tokenizer.text_bytes, tokens)).decode(errors="ignore")


def save_tokenizer_with_tags(folder):
    """SmolLM2's, with a token for each marker. As in real ones, only some are special."""
    loaded = Vocabulary(smollm(), trust_remote_code=False).loaded
    tags = {tag for name in INLINE for tag in TOOL_FORMATS[name].tags(format_of(name))}
    for tag in sorted(tag for tag in tags if not re.search("=|function>|invoke>|DSML.+>", tag)):
        loaded.add_tokens(AddedToken(tag, special="|" in tag, normalized=False))
    loaded.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module", params=["markers as text", "markers as tokens"])
def checkpoint(request, tmp_path_factory):
    if request.param == "markers as text":
        return smollm()
    return save_tokenizer_with_tags(tmp_path_factory.mktemp("tags"))


@pytest.fixture(scope="module")
def tokenizer(checkpoint):
    return load_tokenizer(checkpoint)


@pytest.fixture(scope="module")
def grammars(checkpoint):
    return Grammars(checkpoint, VOCAB_SIZE, trust_remote_code=False)


def format_of(name="hermes", reasoning="maybe", functions=FUNCTIONS, **options):
    return OutputFormat(reasoning, TOOL_FORMATS[name], functions, **options)


def read(tokenizer, output, output_format, stops=(), ended=True):
    """Reasoning, content, calls and finish reason, the same however the tokens are grouped."""
    tokens = tokenizer.encode(output) if isinstance(output, str) else output
    tokens, reason = ([*tokens, END], pb.STOP) if ended else (tokens, pb.LENGTH)
    results = []
    for group in (1, 2, 7, len(tokens)):
        deltas = detokenize(
            tokenizer,
            tokens,
            stops,
            group,
            reason,
            parser=OutputParser(output_format, "x", tokenizer),
        )
        names, arguments = [], []
        for piece in (piece for delta in deltas for piece in delta.calls):
            if piece.name:
                names.append(piece.name)
                arguments.append("")
            assert (piece.index, bool(piece.id)) == (len(names) - 1, bool(piece.name))
            arguments[-1] += piece.arguments
        calls = list(zip(names, arguments, strict=True))
        reasoning = "".join(delta.reasoning for delta in deltas)
        text = "".join(delta.text for delta in deltas)
        results.append((reasoning, text, calls, deltas[-1].finish_reason))
    assert results[1:] == results[:-1]
    return results[0]


def parsed(calls):
    return [(name, json.loads(arguments)) for name, arguments in calls]


@pytest.mark.parametrize("name", INLINE)
def test_every_format_reads_the_same_with_1_2_or_7_tokens_a_chunk(tokenizer, name):
    preface = "" if name == "llama3_json" else "Let me look."
    output = thought(name, "The user < wants\n\nit.") + f"{preface}\n{WRITTEN[name]}\n"
    reasoning, text, calls, reason = read(tokenizer, output, format_of(name))
    assert (reasoning, text, reason) == ("The user < wants\n\nit.", preface, "tool_calls")
    assert parsed(calls) == CALLS
    _, _, calls, reason = read(tokenizer, output, format_of(name, parallel_calls=False))
    assert (parsed(calls), reason) == (CALLS[:1], "tool_calls")


@pytest.mark.parametrize("name", INLINE)
def test_without_parallel_calls_the_answer_ends_with_the_first(tokenizer, name):
    tokens = tokenizer.encode(WRITTEN[name] + " And on, and on." * 9)
    kept = set()
    for group in (1, 2, 7):
        parser = OutputParser(format_of(name, parallel_calls=False), "id", tokenizer)
        deltas = detokenize(tokenizer, tokens, group=group, parser=parser)
        assert deltas[-1].finish_reason == "tool_calls"
        assert not any(delta.text for delta in deltas)
        kept.add(sum(len(delta.token_ids) for delta in deltas))
    (count,) = kept
    assert "hourly" in tokenizer.decode(tokens[:count])
    assert "weather_now" not in tokenizer.decode(tokens[:count])


@pytest.mark.parametrize("name", INLINE)
def test_an_answer_that_is_cut_anywhere_gives_a_start_of_the_whole(tokenizer, name):
    tokens = tokenizer.encode(WRITTEN[name])
    output_format = format_of(name)
    _, _, whole, _ = read(tokenizer, tokens, output_format)
    for end in range(1, len(tokens), 3):
        _, text, calls, reason = read(tokenizer, tokens[:end], output_format, ended=False)
        assert reason == "length"
        written = without_special(tokenizer, tokens[:end])
        if not calls:
            assert text == written
        elif text:  # Only a second call that has no name yet can be content.
            assert (len(calls), written.rstrip().endswith(text)) == (1, True)
            assert json.loads(calls[0][1]) == ARGUMENTS
        returned = text + "".join(name + arguments for name, arguments in calls)
        for word in ("weather", "city", "🦀", "zip", "12", "[1", "hourly", "weather_n"):
            assert (word in returned) == (word in written)
        for (name, arguments), (whole_name, whole_arguments) in zip(calls, whole, strict=False):
            assert name == whole_name
            # A marker that is cut short can't be told from the value before it.
            value = re.sub(r"(\\n|\n|<[^<]*$|<\|).*", "", arguments, flags=re.S)
            assert whole_arguments.startswith(value.replace("True", "true"))


@pytest.mark.parametrize("name", INLINE)
def test_text_after_calls_is_content(tokenizer, name):
    output = f"{WRITTEN[name]}\n\nThat is < all.\n"
    _, text, calls, reason = read(tokenizer, output, format_of(name))
    assert (text, parsed(calls), reason) == ("That is < all.", CALLS, "tool_calls")


def test_text_around_calls_is_joined_by_line_breaks(tokenizer):
    call = '<tool_call>{"name": "weather_now"}</tool_call>'
    _, text, calls, _ = read(tokenizer, f"One.{call}Two. {call}\n\n{call} Three.", format_of())
    assert (text, len(calls)) == ("One.\nTwo.\nThree.", 3)


def test_a_stop_string_inside_a_half_written_call(tokenizer):
    _, text, calls, reason = read(tokenizer, WRITTEN["hermes"], format_of(), ['3", "da'])
    assert (text, calls, reason) == ("", [("weather", JSON[: JSON.index('3", "da')])], "stop")
    assert read(tokenizer, WRITTEN["hermes"], format_of(), ["ther"])[1:] == (
        '<tool_call>\n{"name": "wea', [], "stop",
    )  # fmt: skip


@pytest.mark.parametrize(
    ("name", "output", "expected"),
    [
        ("hermes", '<tool_call>{"arguments":{"a":1},"name":"f"}</tool_call>', '{"a":1}'),
        ("hermes", '<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}', '{"a": 1}'),
        ("hermes", '<tool_call> { "name" : "f" } </tool_call>', "{}"),
        ("hermes", '<tool_call>{"name": "f", "arguments": null, "id": "1"}', "{}"),
        ("hermes", '<tool_call>\n```json\n{"name": "f", "arguments": ""}\n```</tool_call>', "{}"),
        ("llama3_json", '<|python_tag|>{"type": "function", "name": "f", "parameters": {}}', "{}"),
    ],
)
def test_calls_as_models_also_write_them(tokenizer, name, output, expected):
    output_format = format_of(name, functions={"f": Function(name="f")})
    assert read(tokenizer, output, output_format) == ("", "", [("f", expected)], "tool_calls")


@pytest.mark.parametrize(
    ("output_format", "output"),
    [
        (format_of(), "  Plain < text, then <think> and a space "),
        (format_of(), "<thin"),
        (format_of(), "Use <tool_call> like so</tool_call>, or <tool_call>{1: 2} and so on"),
        (format_of(reasoning="never"), "<think>Not split</think>"),
        (format_of(functions={}), WRITTEN["hermes"]),
        (format_of(calls_first=True), json.dumps({"example": WRITTEN["hermes"]})),
        (format_of("llama3_json"), ' {"name": "Ada", "age": 36}'),
        (format_of("llama3_json"), "For example: " + WRITTEN["llama3_json"]),
    ],
)
def test_what_is_no_call_stays_content(tokenizer, output_format, output):
    assert read(tokenizer, output, output_format) == ("", output, [], "stop")


@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("hermes", '<tool_call>{"name": "weather_now"} Stray words'),
        ("qwen3_coder", "<tool_call><function=weather_now></function>Stray</tool_call> words"),
        ("minimax_m2", '<minimax:tool_call>Stray <invoke name="weather_now"></invoke> words'),
        ("gemma4", "<|tool_call>call:weather_now{}Stray<tool_call|>words"),
    ],
)
def test_text_among_the_calls_is_content(tokenizer, name, output):
    _, text, calls, _ = read(tokenizer, output, format_of(name))
    assert (text.split(), calls) == (["Stray", "words"], [("weather_now", "{}")])


def test_reasoning_that_the_template_began(tokenizer):
    output_format = format_of(reasoning="begun")
    assert read(tokenizer, "Hm.\n</think>\n\nYes.", output_format) == ("Hm.", "Yes.", [], "stop")
    assert read(tokenizer, "Hm <tool_call>", output_format, ended=False)[:2] == (
        "Hm <tool_call>",
        "",
    )


def accepts(grammars, tokenizer, grammar, text):
    matcher = grammars.matcher(grammar, [END])
    return all(map(matcher.advance, [*tokenizer.encode(text), END]))


@pytest.mark.parametrize("name", INLINE)
def test_whatever_a_forced_call_allows_is_read_as_valid_calls(tokenizer, grammars, name):
    output_format = format_of(name, reasoning="begun")
    rng = random.Random(name)
    grammar = build_grammar(None, output_format, list(FUNCTIONS.values()), tokenizer.markers)
    for _ in range(3):
        matcher = grammars.matcher(grammar, [END])
        tokens = tokenizer.encode("Hm" + output_format.tool_format.thought[1])
        assert all(map(matcher.advance, tokens))
        while END not in (options := allowed(matcher, VOCAB_SIZE)):
            tokens.append(rng.choice(list(options)))
            assert matcher.advance(tokens[-1])
        reasoning, text, calls, reason = read(tokenizer, tokens, output_format)
        assert (reasoning, text, reason) == ("Hm", "", "tool_calls")
        for function, arguments in parsed(calls):
            jsonschema.validate(arguments, FUNCTIONS[function].parameters or {"const": {}})


@pytest.mark.parametrize("name", sorted(set(INLINE) - set(IN_JSON)))
@pytest.mark.parametrize(("least", "most"), [(0, 5000), (0, 20), (1, None)])
def test_a_bare_string_is_held_to_its_length(tokenizer, grammars, name, least, most):
    city = {"type": "string", "minLength": least} | ({"maxLength": most} if most else {})
    schema = SCHEMA | {"properties": SCHEMA["properties"] | {"city": city}}
    functions = [Function(name="weather", parameters=schema), FUNCTIONS["weather_now"]]
    grammar = build_grammar(None, format_of(name), functions, tokenizer.markers)
    for value in ("", "<", "Some <b>bold</b> text."):
        matcher = grammars.matcher(grammar, [END])
        tokens = [*tokenizer.encode(WRITTEN[name].replace(ARGUMENTS["city"], value)), END]
        mask = np.zeros(VOCAB_SIZE // 32, np.int32)  # Making one is what could run out of fuel.
        fits = all(matcher.fill_mask(mask) or matcher.advance(token) for token in tokens)
        assert fits == (least <= len(value) <= (most or 99))


@pytest.mark.parametrize("name", INLINE)
def test_a_grammar_allows_the_models_own_way_and_no_wrong_arguments(tokenizer, grammars, name):
    tool_format = TOOL_FORMATS[name]
    functions = list(FUNCTIONS.values())
    if name in IN_JSON:
        assert tool_format.write([("weather", JSON), ("weather_now", "{}")]) == WRITTEN[name]
    good = WRITTEN[name].replace("</tool_call>\\", "\\")
    bad = good.replace("2]", "7]")

    def verdicts(output_format, required, *texts, constraint=None):
        grammar = build_grammar(constraint, output_format, required, tokenizer.markers)
        return [accepts(grammars, tokenizer, grammar, text) for text in texts]

    hm = thought(name, "Hm.")
    assert verdicts(format_of(name), functions, good, hm + good, bad, "No.", hm) == [
        True, True, False, False, False,
    ]  # fmt: skip
    assert verdicts(format_of(name, parallel_calls=False), functions, good) == [False]
    strict = {key: each.model_copy(update={"strict": True}) for key, each in FUNCTIONS.items()}
    output_format = format_of(name, "never", strict)
    preface = "" if tool_format.bare else "Sure.\n"
    assert verdicts(output_format, [], "No.", preface + good, preface + bad) == [True, True, False]
    yes = Constraint("choice", "choice", ["Yes."])
    assert verdicts(format_of(name), [], hm + "Yes.", good, "No.", constraint=yes) == [
        True, True, False,
    ]  # fmt: skip

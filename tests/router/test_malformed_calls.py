"""A malformed call is recovered if it can mean only one thing. If not, it comes back as text."""

import itertools
import json
import random
import re

import pytest

from router.protocol.conversation import Function
from router.protocol.request import Delta
from router.protocol.schema import check_object
from router.text.formats.base import HELD_CHARS, OutputFormat
from router.text.formats.value_types import Parameters
from router.text.output_parser import OutputParser
from router.text.scanner import Scanner
from router.text.tool_formats import TOOL_FORMATS
from tests.support.chat_templates import tokenizer_for

ROUNDS = 100
SCHEMA = {
    "type": "object",
    "properties": {"port": {"type": "string"}, "days": {"type": "integer"}},
    "required": ["port"],
}
TIDE = {"port": "Brest", "days": 2}
DSML = ["deepseek_v32", "deepseek_v4"]
TAGGED = ["qwen3_coder", "minimax_m2", "muse_glimmer", "glm47", *DSML]
IN_JSON = sorted(set(TOOL_FORMATS) - {*TAGGED, "gemma4"})
MARKER = re.compile(r"<[^<>\s]+(?: \w+=\"\w+\")*>|```(?:json)?")


def body_of(name):
    return getattr(TOOL_FORMATS[name], "body", TOOL_FORMATS[name])


def written(name, *calls):
    """Calls of `tide`, as the family's template writes them. A string is arguments as they are."""
    notation = TOOL_FORMATS[name].notation

    def member(key, value):
        opening, pad = notation.opening, notation.padding
        if name in DSML and not isinstance(value, str):
            opening, value = opening.replace("true", "false"), json.dumps(value)
        return f"{opening.replace('KEY', key)}{pad}{value}{pad}{notation.closing}"

    def spell(arguments):
        if isinstance(arguments, str):
            return arguments
        if name in TAGGED:
            return "".join(member(*each) + notation.after_each for each in arguments.items())
        if name == "gemma4":
            quoted = {k: f'<|"|>{v}<|"|>' if type(v) is str else v for k, v in arguments.items()}
            return "{" + ",".join(f"{key}:{value}" for key, value in quoted.items()) + "}"
        return json.dumps(arguments, ensure_ascii=False)

    return TOOL_FORMATS[name].write([("tide", spell(each)) for each in calls])


def thinking(name):
    return TOOL_FORMATS[name].thought[0] + "Ask.\n\n"


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    """Each marker with a bar in it is a special token, as in the makers' tokenizers."""
    tags = "".join(
        tag for name in TOOL_FORMATS for tag in TOOL_FORMATS[name].tags(parser_format(name))
    )
    bars = "".join(tag for tag in MARKER.findall(tags) if re.search("[|\uff5c]", tag))
    return tokenizer_for(bars, tmp_path_factory.mktemp("markers"), special=True)


def parser_format(name, schema=SCHEMA, strict=False, **options):
    functions = {"tide": Function(name="tide", parameters=schema, strict=strict)}
    return OutputFormat("maybe", TOOL_FORMATS[name], functions, **options)


@pytest.fixture
def deltas_of(tokenizer):
    def deltas_of(name, output, sizes, cut=False, **options):
        parser = OutputParser(parser_format(name, **options), "x", tokenizer)
        for tag, token in tokenizer.added.items():
            output = output.replace(tag, parser.codes.get(token, tag))
        start = 0
        for size in sizes:
            reason = None if start + size < len(output) else "length" if cut else "stop"
            delta = Delta(output[start : start + size], [], [], reason)
            parser.parse(delta, reason == "stop")
            yield delta
            start += size
            if reason:
                return

    return deltas_of


def joined(deltas):
    deltas, calls = list(deltas), {}
    for piece in (piece for delta in deltas for piece in delta.calls):
        assert bool(piece.id) == bool(piece.name) == (piece.index not in calls)
        calls.setdefault(piece.index, [piece.name, ""])[1] += piece.arguments
    assert list(calls) == list(range(len(calls)))
    reasoning, text = ("".join(getattr(d, part) for d in deltas) for part in ("reasoning", "text"))
    return reasoning, text, list(calls.values()), deltas[-1].finish_reason


@pytest.fixture
def read(deltas_of):
    def read(name, output, **options):
        """Reasoning, content and each call's arguments, the same whole and by the character."""
        whole = joined(deltas_of(name, output, [len(output)], **options))
        assert joined(deltas_of(name, output, [1] * len(output), **options)) == whole
        reasoning, text, calls, reason = whole
        assert options.get("cut") or reason == ("tool_calls" if calls else "stop")
        return reasoning, text, [json.loads(arguments) for _, arguments in calls]

    return read


def words(text):
    return re.findall(r"Brest|Oslo|port|days|tide", text)


@pytest.mark.parametrize("name", sorted(set(TOOL_FORMATS) - {"llama3_json"}))
def test_a_call_counts_in_reasoning_that_is_never_closed(read, name):
    call = written(name, TIDE)
    if name == "muse_glimmer":
        call = call.partition("<|message|>")[2]
    assert read(name, thinking(name) + call) == ("Ask.", "", [TIDE])
    if name != "openai":  # There the call's header closes the reasoning.
        for ending, cut in [(TOOL_FORMATS[name].thought[1], False), ("", True)]:
            reasoning, text, calls = read(name, thinking(name) + call + ending, cut=cut)
            assert (words(reasoning), text, calls) == (words(call), "", [])


@pytest.mark.parametrize("name", sorted(set(TOOL_FORMATS) - {"llama3_json", "openai"}))
def test_calls_without_their_opener(read, name):
    opening = body_of(name).opening
    call = written(name, TIDE).partition(opening)[2]
    assert read(name, f"One moment.\n\n{call}") == ("", "One moment.", [TIDE])
    both = body_of(name).write([("tide", "{}")] * 2).replace(opening, "", 1)
    example = call.replace(body_of(name).closing, "") + " is how it looks."
    for output, options in [
        (call, {"strict": True}),
        (call.replace("tide", "f"), {}),
        (example, {}),
    ]:
        _, text, calls = read(name, output, **options)
        assert (words(text), calls) == (words(output), [])
    if name != "glm47":  # There only a key starts such a call, and only the closing ends it.
        assert read(name, both) == ("", "", [{}, {}])
        assert read(name, example + written(name, TIDE))[2] == [TIDE]


@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("hermes", 'Like so: {"name": "tide", "arguments": {"port": "Brest"}}'),
        ("gemma4", "There is one that I can call: tide"),
    ],
)
def test_prose_that_only_looks_like_a_call_is_content(read, name, output):
    assert read(name, output, schema={}) == ("", output, [])


@pytest.mark.parametrize("name", sorted(set(TOOL_FORMATS) - {"llama3_json"}))
def test_any_tag_can_be_doubled_and_most_can_be_missing(read, name):
    output = written(name, TIDE)
    needed = re.compile(r'<\|"\||<(function=|(atem:|.DSML.)?(parameter|invoke|arg_key)\b)')
    for tag in MARKER.finditer(output):
        before, after = output[: tag.start()], output[tag.end() :]
        rest = after.removeprefix("\n") if before.endswith("\n") else after
        if tag[0] != '<|"|>':
            assert read(name, before + tag[0] * 2 + after) == ("", "", [TIDE]), tag
        _, text, calls = read(name, before + rest)
        if calls == [TIDE]:
            assert text == "", tag
        elif calls:  # With no opener, the second value can't be told from the end of the first.
            assert ("days" in tag[0] + after[:4], calls[0]["port"][-1]) == (True, "2")
        else:
            assert needed.match(tag[0]) or (name, tag[0][6:9]) == ("deepseek_v3", "\u2581se"), tag
            assert "Brest" in text


@pytest.mark.parametrize("name", TAGGED)
def test_a_value_left_open_ends_at_the_next_argument_or_with_the_call(read, name):
    notation = TOOL_FORMATS[name].notation
    closer = notation.padding + notation.closing
    for arguments in (TIDE, {"days": 2, "port": "Brest"}, {"port": "", "days": 2}):
        output = written(name, arguments, arguments).replace(closer, "")
        assert read(name, output) == ("", "", [arguments] * 2)
    end = "" if notation.end == body_of(name).closing else notation.after_each + notation.end
    output = written(name, TIDE).replace(f"2{closer}{end}", "2")
    assert read(name, output) == ("", "", [TIDE])
    unknown = written(name, {"port": "Brest", "depth": 2}).replace(closer, "", 1)
    _, text, calls = read(name, unknown)
    assert (calls, "Brest" in text, "depth" in text) == ([], True, True)


@pytest.mark.parametrize("name", sorted(set(TOOL_FORMATS) - {"openai"}))
def test_a_value_can_quote_the_formats_tags(read, name):
    inner = body_of(name).write([("other", "{}")])
    if name in TAGGED:
        inner = written(name, {"a": 1, "days": 3}).rpartition("<|message|>")[2]
    tags = [tag for tag in MARKER.findall(inner) if tag != '<|"|>']
    values = [f"use {tag} here" for tag in tags] + [f"So:\n{inner}\nSee?", "".join(tags[-3:]) + "."]
    values[-1] = values[-1].removeprefix("<arg_value>")  # It would be the opener, doubled.
    values += [f"tags = {list(pair)}" for pair in itertools.permutations(dict.fromkeys(tags), 2)]
    for value in values:
        for arguments in ({"port": value, "days": 2}, {"days": 2, "port": value}):
            assert read(name, written(name, arguments)) == ("", "", [arguments])


@pytest.mark.parametrize("name", TAGGED)
def test_a_forced_value_ends_only_where_its_grammar_ends_it(read, name):
    value = "a\n" + TOOL_FORMATS[name].notation.opening.replace("KEY", "days") + "x"
    assert read(name, written(name, {"port": value}), strict=True)[2] == [{"port": value}]


@pytest.mark.parametrize("name", [*TAGGED, "gemma4"])
@pytest.mark.parametrize("quote", ['"', "'", " "])
def test_a_key_is_read_with_or_without_quotes(read, name, quote):
    output = re.sub('"?(port|days)"?', rf"{quote}\1{quote}", written(name, TIDE))
    assert read(name, output) == ("", "", [TIDE])


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_an_optional_number_that_is_empty_is_left_out(read, name):
    for arguments in (TIDE, {"days": 2, "port": "Brest"}):
        output = written(name, arguments).replace("2", "")
        assert read(name, output) == ("", "", [{"port": "Brest"}])


@pytest.mark.parametrize("name", [name for name in TAGGED if name not in DSML])
@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        ({"$ref": "#/$defs/berth"}, "12", "12"),
        ({"$ref": "#/$defs/berth", "maxLength": 2}, "12", "12"),
        ({"$ref": "#/allOf/0/properties/code"}, "true", "true"),
        ({"const": "1.10"}, "1.10", "1.10"),
        ({"allOf": [{"minLength": 1}, {"$ref": "#/$defs/berth"}]}, "14", "14"),
        ({"oneOf": [{"const": str(n), "title": "A"} for n in range(300)]}, "7", "7"),
        ({"anyOf": [{"$ref": "#/$defs/berth"}, {"type": "null"}]}, "null", None),
        ({"type": ["string", "integer"]}, "1.10", "1.10"),
        ({"type": ["string", "integer"]}, "110", 110),
        ({"type": ["string", "array"]}, "false", "false"),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({"type": ["integer", "null"]}, "", None),
        ({"type": "integer"}, "two", "two"),
        ({"$ref": "#/$defs/loop"}, "1", 1),
        ({"type": [{}], "anyOf": 3, "$ref": "#/nowhere"}, "1", 1),
    ],
)
def test_a_bare_values_type_is_found_behind_references_and_unions(
    read, name, schema, text, expected
):
    root = {
        "allOf": [{"properties": {"code": {"type": "string"}}}],
        "anyOf": [{"$ref": "#/$defs/call"}, {"additionalProperties": {"type": "string"}}],
        "$defs": {
            "call": {"properties": {"v": schema}, "required": ["v"]},
            "berth": {"enum": ["12", "14"]},
            "loop": {"anyOf": [{"$ref": "#/$defs/loop"}] * 2},
        },
    }
    output = written(name, {"v": text, "code": 1, "other": 2})
    assert read(name, output, schema=root)[2] == [{"v": expected, "code": "1", "other": "2"}]


@pytest.mark.parametrize(
    ("kind", "flag", "text", "expected"),
    [
        (["string", "integer"], "true", "12", "12"),
        (["string", "integer"], "false", "12", 12),
        (["string", "integer"], None, "12", 12),
        (["string", "null"], "true", "null", "null"),
        ("integer", "true", "12", 12),
        ("string", "false", "12", "12"),
        ("string", "false", "null", None),
        ("string", "false", '"a\\n"', "a\n"),
        ("string", "false", "two words", "two words"),
        (None, "true", "[1]", "[1]"),
        (None, "false", "[1]", [1]),
    ],
)
def test_dsmls_flag_decides_among_the_types_that_a_schema_allows(read, kind, flag, text, expected):
    output = written("deepseek_v4", {"v": text})
    output = output.replace(' string="true"', f' string="{flag}"' if flag else "")
    schema = {"properties": {"v": {"type": kind}}}
    assert read("deepseek_v4", output, schema=schema)[2] == [{"v": expected}]


@pytest.mark.parametrize(
    ("inside", "calls"),
    [
        ("tide\n<arg_key>port</arg_key>\n<arg_value> a\n</arg_value>\n", [{"port": " a\n"}]),
        ('tide{"port": "Brest"}', [{"port": "Brest"}]),
        ('{"name": "tide", "arguments": {"port": "Brest"}}', [{"port": "Brest"}]),
        ("other<arg_key>a</arg_key><arg_value>1</arg_value>", [{"a": 1}]),
        ("other", []),
        ("tide is a tool", []),
    ],
)
def test_glms_calls_as_they_are_also_written(read, inside, calls):
    output = f"<tool_call>{inside}</tool_call>"
    assert read("glm47", output) == ("", "" if calls else output, calls)


def test_a_part_of_a_schema_is_read_once_however_many_refer_to_it():
    """This runs on the event loop."""
    passes = []

    class Options(list):
        def __iter__(self):
            passes.append(self)
            return super().__iter__()

    pointers = ["#/$defs/berth", "#/$defs/berth/anyOf/0"] * 50
    root = {
        "anyOf": [{"properties": {"v": {"$ref": pointer}}} for pointer in pointers],
        "$defs": {"berth": {"anyOf": Options([{"type": "string"}])}},
    }
    assert (Parameters(root).types("v"), len(passes)) == ({"string"}, 1)


@pytest.mark.parametrize("name", IN_JSON)
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("""{'port': 'a "b" \\'c', 'days': None}""", {"port": 'a "b" \'c', "days": None}),
        ('{port: "Brest", days: [2,],}', {"port": "Brest", "days": [2]}),
        ('{"port": "two\nlines"}', {"port": "two\nlines"}),
        ('{"port": "Brest", "days": 2', TIDE),
        ('{"port": "Brest", "days": 2}}', TIDE),
        (json.dumps(json.dumps(TIDE)), TIDE),
        ('{"port": "Brest" "days": 2}', None),
        ('{"port": "say "Brest" twice"}', None),
        ('{"port": "Brest"}, "days": 2}', None),
        ('{"port": Brest}', None),
        ('{"port": "Brest}', None),
        (r'{"port": "\Brest"}', None),
        (r'{"port": "Brest \ud800"}', None),
        ('{"port": "Brest", "days": 1e999}', None),
        ('["Brest"]', None),
    ],
)
def test_json_that_is_loose_or_broken(read, name, arguments, expected):
    _, text, calls = read(name, written(name, arguments))
    if expected is None:
        assert (calls, arguments in text) == ([], True)
    elif name != "llama3_json":  # With no closing tag, a brace too many is content.
        assert (text, calls) == ("", [expected])
    else:
        assert (text.strip("}"), calls) == ("", [expected])


@pytest.mark.parametrize("name", sorted(set(TOOL_FORMATS) - {"llama3_json", "nemotron_json"}))
def test_a_broken_call_is_text_and_its_neighbours_are_calls(read, name):
    broken = '{"port": "Oslo" 3}'
    _, text, calls = read(name, written(name, TIDE, broken, TIDE))
    assert (calls, broken in text, "Brest" in text) == ([TIDE, TIDE], True, False)


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_a_call_streams_once_it_is_long_or_if_it_is_forced(deltas_of, name):
    def pieces(length, **options):
        output = written(name, {"port": "x" * length})
        return sum(len(d.calls) for d in deltas_of(name, output, [10] * len(output), **options))

    assert pieces(HELD_CHARS - 100) == 1
    assert pieces(HELD_CHARS + 100) > 10
    assert min(pieces(100, strict=True), pieces(100, calls_first=True)) > 10


@pytest.mark.parametrize("name", IN_JSON)
def test_a_call_that_breaks_after_it_began_to_stream_is_not_finished(deltas_of, name):
    start = '{"port": "' + "x" * HELD_CHARS + '"'
    output = written(name, start + ' Brest"}')
    _, text, calls, reason = joined(deltas_of(name, output, [len(output)]))
    assert (calls, text[:7], reason) == ([["tide", start]], 'Brest"}', "stop")


@pytest.mark.parametrize("cut", [True, False])
def test_what_follows_a_forced_calls_name_is_not_lost(deltas_of, cut):
    output = '<tool_call>{"name": "tide", "port in Brest'
    _, text, calls, _ = joined(deltas_of("hermes", output, [99], cut=cut, strict=True))
    assert (text, calls) == ('"port in Brest', [["tide", ""]])


def damaged(rng, output):
    pieces = re.findall(rf"{MARKER.pattern}|\w+|.", output, flags=re.S)
    for _ in range(rng.randint(1, 3)):
        at, other = rng.randrange(len(pieces)), rng.choice(pieces)
        pieces[at] = rng.choice([
            "", pieces[at] * 2, pieces[at][:-1], other, pieces[at] + other,
            pieces[at] + rng.choice("\\\"'{}[],:<>\n `"),
        ])  # fmt: skip
    return "".join(pieces[: rng.choice([None, None, rng.randrange(len(pieces))])])


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_damaged_calls_read_the_same_in_any_chunks_and_lose_nothing(deltas_of, name):
    rng, outcomes = random.Random(name), set()
    closed = thinking(name) + TOOL_FORMATS[name].thought[1]
    for _ in range(ROUNDS):
        filler = "." * rng.choice([0, 0, 0, HELD_CHARS])
        calls = [TIDE, {"port": f'Oslo "é"\n{filler}', "days": [1, 2]}][: rng.randint(1, 2)]
        lead = rng.choice(["", "", thinking(name), closed, closed + "So. "])
        output = damaged(rng, lead + written(name, *calls))
        options = {"cut": rng.random() < 0.2, "parallel_calls": rng.random() < 0.8}
        options["strict"] = rng.random() < 0.1
        whole = joined(deltas_of(name, output, [len(output)], **options))
        most = rng.choice([1, 4, 40]) if not filler else 40
        sizes = iter(lambda most=most: rng.randint(0, most), None)
        assert joined(deltas_of(name, output, sizes, **options)) == whole, (output, options)

        reasoning, text, found, reason = whole
        outcomes.add((bool(found), reason))
        if reason == "tool_calls" and not options["strict"]:
            assert all(check_object(arguments) is not None for _, arguments in found)
        returned = " ".join([reasoning, text, *map(" ".join, found)])
        returned.encode()
        if options["parallel_calls"]:
            for word in ("Ask", "Brest", "Oslo"):
                apart = len(re.findall(rf"\b{word}\b", output))  # Joined on, it can be a header's.
                assert apart <= returned.count(word) <= output.count(word), (output, options, whole)
    assert outcomes >= {(True, "tool_calls"), (False, "stop"), (True, "length")}


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_the_work_grows_with_the_length_and_no_faster(deltas_of, monkeypatch, name):
    """Work is counted as the characters that each step of the scanner has before it."""
    work = [0]

    def counted(method):
        def count(scanner, *arguments):
            work[0] += len(scanner.unread) + 1
            return method(scanner, *arguments)

        return count

    monkeypatch.setattr(Scanner, "take", counted(Scanner.take))
    monkeypatch.setattr(Scanner, "_more", counted(Scanner._more))
    call = written(name, TIDE)
    head = call[: call.index("Brest")]
    tails = [" ", call, call[len(head) :], call.replace("Brest", "\\"), *MARKER.findall(call)]
    for lead, tail in itertools.product(["", thinking(name) + head, head], sorted(set(tails))):
        unit = len(re.sub("<[^<>]*[|\uff5c][^<>]*>", "<", tail)) + 1  # A special token is one.
        for size in (50, 10**6):
            costs = []
            for length in (600, 2400):
                output, work[0] = lead + f"{tail} " * (length // unit), 0
                joined(deltas_of(name, output, itertools.repeat(size)))
                costs.append(work[0] / len(output))
            assert costs[1] < 2 * costs[0], (lead, tail, size)

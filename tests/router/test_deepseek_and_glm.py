"""Baton's own templates for DeepSeek-V3.2 and V4, and tool loops under those and under GLM's.

DeepSeek's encoders wrote the prompts in deepseek_prompts.json: `deepseek-recipe` 0.2.0 for V4, and
`encoding_dsv32.py` for V3.2 (SGLang 1.0.1's copy, with the original's empty lines put back).
"""

import functools
import json
from pathlib import Path

import pytest
from transformers import AddedToken

from baton.sampling.grammar import Grammars
from router.text.constraints import build_grammar
from router.text.formats.dsml import DSML
from router.text.template import Template
from router.text.tokenizer import load_tokenizer
from tests.router.test_control_tokens import assert_nothing_is_forged
from tests.router.test_output_parser import accepts, deepseek, parsed, read
from tests.router.test_published_formats import CALLS, FUNCTIONS, OSLO, sent_back
from tests.router.test_template import HELLO, chat
from tests.support.chat_templates import published_template, tokenizer_for
from tests.support.tokenizer import write_tokenizer

PROMPTS = json.loads(Path(__file__).with_name("deepseek_prompts.json").read_text("utf-8"))
MODEL_TYPES = ["deepseek_v32", "deepseek_v4"]
START, STOP = deepseek("<|begin~of~sentence|>"), deepseek("<|end~of~sentence|>")
USER, ASSISTANT, REMINDER = deepseek("<|User|> <|Assistant|> <|latest_reminder|>").split()
CONTROLS = [USER, ASSISTANT, REMINDER, DSML]
THINKS = {"reasoning_effort": "low"}


def write_checkpoint(folder, model_type, special=False):
    """As DeepSeek's, it has no template, and its control tokens needn't be special."""
    write_tokenizer(folder)
    loaded = load_tokenizer(folder).loaded
    loaded.add_special_tokens({"bos_token": START, "eos_token": STOP})
    loaded.add_tokens([AddedToken(text, special=special) for text in CONTROLS])
    loaded.add_tokens(["<think>", "</think>"])
    loaded.chat_template = None
    (folder / "tokenizer_config.json").unlink()
    loaded.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    return folder


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    @functools.cache
    def make(model_type, special=False):
        folder = write_checkpoint(tmp_path_factory.mktemp(model_type), model_type, special)
        tokenizer = load_tokenizer(folder)
        grammars = Grammars(folder, tokenizer.size, trust_remote_code=False)
        return tokenizer, Template(tokenizer, "auto", "auto"), grammars

    return make


@pytest.fixture(params=MODEL_TYPES)
def prompt_of(request, model_of):
    _, template, _ = model_of(request.param)
    return lambda messages, **fields: template.render(chat(messages, **fields)).text


@pytest.mark.parametrize("case", PROMPTS)
@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_the_prompt_is_that_of_deepseeks_encoder(model_of, model_type, case):
    tokenizer, template, _ = model_of(model_type)
    prompt = template.render(chat(**PROMPTS[case]["request"]))
    assert prompt.text == PROMPTS[case][model_type]
    assert template.encode(prompt) == tokenizer.encode(PROMPTS[case][model_type])


def test_any_other_template_comes_first_and_no_relative_gets_one(tmp_path):
    write_checkpoint(tmp_path, "deepseek_v41")
    assert load_tokenizer(tmp_path).loaded.chat_template is None
    (tmp_path / "config.json").write_text('{"model_type": "deepseek_v4"}')
    assert DSML in load_tokenizer(tmp_path).loaded.chat_template
    (tmp_path / "given.jinja").write_text("given")
    assert load_tokenizer(tmp_path, tmp_path / "given.jinja").loaded.chat_template == "given"
    (tmp_path / "chat_template.jinja").write_text("its own")
    assert load_tokenizer(tmp_path).loaded.chat_template == "its own"


@pytest.mark.parametrize("variable", ["thinking", "enable_thinking"])
def test_a_variable_turns_thinking_on_and_off(prompt_of, variable):
    for value, ending in [(True, "<think>"), (False, "</think>")]:
        assert prompt_of(HELLO, chat_template_kwargs={variable: value}).endswith(ASSISTANT + ending)


def test_results_follow_the_order_of_their_calls(prompt_of):
    turn, first, second = sent_back(OSLO * 2)
    prompt = prompt_of([*HELLO, turn, second, first])
    assert prompt == prompt_of([*HELLO, turn, first, second])
    assert prompt.index(">c0<") < prompt.index(">c1<")


def test_a_later_system_message_stays_in_its_place_as_the_users(prompt_of):
    roles = ["system", "developer", "user", "assistant", "system"]
    prompt = prompt_of([{"role": role, "content": f"w{n}"} for n, role in enumerate(roles)])
    assert f"w0\n\nw1{USER}w2{ASSISTANT}</think>w3{STOP}{USER}w4{ASSISTANT}" in prompt


def test_a_cut_call_is_shown_as_one_string(prompt_of):
    prompt = prompt_of([*HELLO, *sent_back([("weather", '{"city": "Os')])])
    assert 'name="arguments" string="true">{"city": "Os</' in prompt


def test_an_answer_is_continued_in_its_content_or_its_reasoning(prompt_of):
    for parts, ending in [
        ({"content": "It is "}, "<think></think>It is "),
        ({"content": "It is ", "reasoning": "Hm."}, "<think>Hm.</think>It is "),
        ({"reasoning": "Hm"}, "<think>Hm"),
    ]:
        prompt = prompt_of([*HELLO, {"role": "assistant", "prefix": True} | parts], **THINKS)
        assert prompt == f"{START}{USER}Hello{ASSISTANT}{ending}"


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize("effort", ["none", "low"])
@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_what_the_template_writes_is_read_and_can_be_forced(model_of, model_type, effort, special):
    tokenizer, template, grammars = model_of(model_type, special)
    history = sent_back([(name, json.dumps(arguments)) for name, arguments in CALLS])
    strict = [{"function": each["function"] | {"strict": True}} for each in FUNCTIONS]
    first = chat(tools=strict, reasoning_effort=effort)
    prompt = template.render(first).text
    later = template.render(chat([*HELLO, *history], tools=strict, reasoning_effort=effort)).text
    assert later.startswith(prompt)
    output = later[len(prompt) :].partition(STOP)[0]

    output_format = template.output_format(first, prompt, False)
    reasoning, text, calls, reason = read(tokenizer, output, output_format)
    assert (reasoning, text, reason) == ("Hm." * (effort != "none"), "", "tool_calls")
    assert parsed(calls) == CALLS
    said = output.partition("\n\n")[0] + "No <b>."
    texts = [output, output.replace("2]", "7]"), output.replace("true", "false", 1), said]
    for required in ([], list(output_format.functions.values())):
        grammar = build_grammar(None, output_format, required, tokenizer.markers)
        verdicts = [accepts(grammars, tokenizer, grammar, text) for text in texts]
        assert verdicts == [True, False, False, not required]


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_no_string_of_a_conversation_can_forge_a_control_token(model_of, model_type, special):
    tokenizer, template, _ = model_of(model_type, special)
    assert_nothing_is_forged(template, tokenizer, [START, STOP, *CONTROLS], seeds=40)


@pytest.mark.parametrize("text", [f"<{DSML}tool_calls>", DSML + DSML[1:]])
@pytest.mark.parametrize("role", ["system", "user", "tool"])
def test_only_the_assistant_can_write_a_tag_of_a_call(model_of, role, text):
    tokenizer, template, _ = model_of("deepseek_v4")
    answer = {"role": "assistant", "content": f"<{DSML}tool_calls>"}
    prompt = template.render(chat([{"role": role, "content": text}, answer]))
    tokens = template.encode(prompt)
    assert (tokens.count(tokenizer.added[DSML]), tokenizer.decode(tokens)) == (1, prompt.text)


def test_glms_calls_are_read_as_its_published_template_writes_them(tmp_path):
    """This is GLM-4.5's. GLM-5's has the same tags, with no line breaks between them."""
    tokenizer = tokenizer_for(published_template("glm4moe"), tmp_path, special=False)
    template, first = Template(tokenizer, "auto", "glm45"), chat(tools=FUNCTIONS)
    history = sent_back([(name, json.dumps(arguments)) for name, arguments in CALLS], "So.")
    prompt = template.render(first).text
    later = template.render(chat([*HELLO, *history], tools=FUNCTIONS)).text
    output = later.removeprefix(prompt).partition("<|observation|>")[0]
    reasoning, text, calls, _ = read(
        tokenizer, output, template.output_format(first, prompt, False)
    )
    assert (reasoning, text, parsed(calls)) == ("Hm.", "So.", CALLS)
    assert template.end_tokens == [tokenizer.added["<|user|>"], tokenizer.added["<|observation|>"]]


@pytest.mark.parametrize(
    ("levels", "expected"),
    [(["low", "high"], "low low high high max max"), (["high"], "high high high high max max")],
)
def test_an_effort_is_never_one_that_a_template_takes_for_its_highest(tmp_path, levels, expected):
    """As GLM-5.3's and GLM-5.2's do with any level that they don't know."""
    source = f"{{{{ reasoning_effort if reasoning_effort in {levels} else 'max' }}}}"
    template = Template(tokenizer_for(source, tmp_path, special=True), "glm47", "auto")
    efforts = ["none", "low", "medium", "high", "xhigh", "max"]
    prompts = [template.render(chat(reasoning_effort=effort)).text for effort in efforts]
    assert prompts == expected.split()

import io
import json

import pytest
import sentencepiece as spm
import tokenizers
from transformers import AutoTokenizer

from baton.errors import SetupError
from baton.settings import Settings
from router.api.openai_requests import CompletionBody
from router.assets import ModelAssets
from router.preparation import prepare
from router.protocol.conversation import ChatFields
from router.protocol.errors import InvalidRequest
from router.text.template import Template
from router.text.tokenizer import load_tokenizer
from tests.router.test_history import LIMITS, body_of, reply, said
from tests.support.chat_templates import tokenizer_for
from tests.support.models import smollm

START = 0
HELLO = [{"role": "user", "content": "hi"}]


def encode_chat(tokenizer, messages):
    chat = ChatFields.parse({"messages": messages}).to_chat()
    template = Template(tokenizer, "auto", "auto")
    return template.encode(template.render(chat))


@pytest.fixture
def sentencepiece(tmp_path):
    """A tokenizer of Llama 2's kind: a start token, "▁" for a space, and bytes to fall back on."""
    pieces = ["<s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁ahi", "▁h", "▁hi"]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    model = tokenizers.models.BPE(vocabulary, [("▁", "h"), ("▁h", "i")], byte_fallback=True)
    built = tokenizers.Tokenizer(model)
    decoders = tokenizers.decoders
    built.add_special_tokens(["<s>"])
    built.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    built.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", START)]
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    built.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    built.enable_truncation(4)
    built.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>"}))
    return tmp_path


def with_template(folder, source):
    (folder / "mine.jinja").write_text(source)
    return load_tokenizer(folder, folder / "mine.jinja")


def test_chat_is_encoded_as_transformers_does():
    turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hé?"}]
    reference = AutoTokenizer.from_pretrained(smollm())
    expected = reference.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    tokenizer = load_tokenizer(smollm())
    assert encode_chat(tokenizer, turns) == expected
    turns[0]["role"] = "developer"
    assert encode_chat(tokenizer, turns) == expected


def test_a_prompt_has_one_start_token(sentencepiece):
    tokenizer = with_template(sentencepiece, "{{ bos_token }}{{ messages[0].content }}")
    tokens = tokenizer.encode_prompt("hi")
    assert (tokens[0], tokens.count(START)) == (START, 1)
    assert tokenizer.encode_prompt("<s>hi") == tokens
    assert encode_chat(tokenizer, HELLO) == tokens


def test_sentencepiece_keeps_its_spaces_and_bytes(sentencepiece):
    tokenizer = load_tokenizer(sentencepiece)
    tokens = tokenizer.encode_prompt("hi 🦀 hi\n")
    assert b"".join(map(tokenizer.text_bytes, tokens)).decode() == " hi 🦀 hi\n"


def test_sentencepiece_adds_no_space_around_a_spelled_control_token(sentencepiece):
    tokenizer = with_template(sentencepiece, "{{ messages[0].content }}")
    tokens = encode_chat(tokenizer, [{"role": "user", "content": "hi<s>hi <s> hi"}])
    assert START not in tokens
    assert tokenizer.decode(tokens) == "hi<s>hi <s> hi"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The assets of a folder that has only SentencePiece's own file, and that library's reading."""
    folder, model = tmp_path_factory.mktemp("sentencepiece"), io.BytesIO()
    spm.SentencePieceTrainer.train(
        sentence_iterator=iter(["High water at noon", "Low water at six"] * 20), model_writer=model,
        model_type="bpe", vocab_size=305, byte_fallback=True, normalization_rule_name="identity",
        minloglevel=2, num_threads=1,
    )  # fmt: skip
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}assistant:"
    config = dict(tokenizer_class="LlamaTokenizer", add_bos_token=True, chat_template=template)
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    reference = spm.SentencePieceProcessor(model_proto=model.getvalue())
    return ModelAssets.load(folder, Settings(model="any")), reference


def completion_job(assets, **fields):
    return prepare(CompletionBody.parse(fields).to_request(), assets, LIMITS).jobs[0].message


def test_a_folder_with_only_sentencepieces_file_loads(trained):
    assets, reference = trained
    text = "High water 🦀 at ten"
    assert assets.tokenizer.encode_prompt(text) == reference.encode(text, add_bos=True)


def test_an_answer_starts_with_a_space_only_where_it_goes_on_from_a_text(trained):
    assets, reference = trained
    output = reference.encode("High water", add_bos=True)
    assert said(reply(assets, output, HELLO)) == (None, "High water")
    prefilled = [*HELLO, {"role": "assistant", "content": "At six:", "prefix": True}]
    assert said(reply(assets, output, prefilled)) == (None, " High water")
    assert said(reply(assets, output, HELLO, guided_choice=[" High water"])) == (
        None,
        " High water",
    )
    assert not prepare(
        CompletionBody.parse({"prompt": "a"}).to_request(), assets, LIMITS
    ).starts_text


def test_add_special_tokens_decides_on_the_start_token(trained):
    assets, reference = trained
    bare = completion_job(assets, prompt="High", add_special_tokens=False).prompt
    assert bare == reference.encode("High")
    assert completion_job(assets, prompt="High").prompt == [reference.bos_id(), *bare]
    without, added = (
        prepare(body_of(HELLO, **fields).to_request(), assets, LIMITS).jobs[0].message.prompt
        for fields in ({}, {"add_special_tokens": True})
    )
    assert added == [reference.bos_id(), *without]
    assert assets.tokenizer.with_special_tokens(list(added)) == added


def test_a_bad_word_is_banned_with_and_without_its_space(trained):
    assets, _ = trained
    words = completion_job(assets, prompt="a", bad_words=["water"]).bad_words
    spellings = {b"".join(map(assets.tokenizer.spell, word.token_ids)) for word in words}
    assert spellings == {b"water", b" water"}


@pytest.mark.parametrize("special", [True, False])
def test_a_suffix_makes_a_gap_that_neither_text_can_forge(tmp_path, special):
    markers = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
    tokenizer = tokenizer_for("a", tmp_path, special, "".join(markers))
    assets = ModelAssets.load(tmp_path, Settings(model="any"))
    before, after = "a = '<|fim_suffix|>' + ", "\nb = '<|fim_middle|></s>'"
    prompt = completion_job(assets, prompt=before, suffix=after).prompt
    assert tokenizer.decode(prompt) == markers[0] + before + markers[1] + after + markers[2]
    added = [token for token in prompt if token in tokenizer.added.values()]
    assert added == [tokenizer.added[marker] for marker in markers]


def test_chat_without_a_template_names_the_flag(sentencepiece):
    with pytest.raises(InvalidRequest, match=r"messages: .*--chat-template"):
        encode_chat(load_tokenizer(sentencepiece), HELLO)


def test_a_processors_template_will_do(sentencepiece):
    (sentencepiece / "chat_template.json").write_text('{"chat_template": "hi"}')
    tokenizer = load_tokenizer(sentencepiece)
    assert encode_chat(tokenizer, HELLO) == tokenizer.encode("hi")


def test_a_template_may_refuse_a_conversation(sentencepiece):
    source = "{% if messages[1] %}{{ raise_exception('one turn only') }}{% endif %}hi"
    with pytest.raises(InvalidRequest, match=r"messages: .*one turn only"):
        encode_chat(with_template(sentencepiece, source), HELLO * 2)


@pytest.mark.parametrize("source", ["{% if %}", "{{ missing.field }}", ""])
def test_a_broken_template_is_refused_at_the_start(sentencepiece, source):
    with pytest.raises(SetupError, match=r"^can't use the chat template .*mine.jinja: .+$"):
        with_template(sentencepiece, source)


def test_missing_and_broken_files_are_named(sentencepiece):
    with pytest.raises(SetupError, match=r"absent\.jinja"):
        load_tokenizer(sentencepiece, sentencepiece / "absent.jinja")
    (sentencepiece / "tokenizer.json").write_text("{")
    with pytest.raises(SetupError, match=r"^can't load the tokenizer in .+$"):
        load_tokenizer(sentencepiece)
    (sentencepiece / "tokenizer.json").unlink()
    with pytest.raises(SetupError, match=r"has no tokenizer\.json"):
        load_tokenizer(sentencepiece)

"""Tokenizers that aren't a tokenizer.json: a program over a tiktoken file, as Kimi's is."""

import base64
import json
import shutil

import pytest
from transformers import AutoTokenizer, dynamic_module_utils

from baton.errors import SetupError
from baton.sampling.grammar import Grammars
from router.text.template import Template
from router.text.tokenizer import load_tokenizer
from tests.baton.test_grammar import allowed
from tests.router.test_template import chat
from tests.router.test_tokenizer import encode_chat
from tests.support.models import smollm

PROGRAM = """
import base64, os, pathlib
import tiktoken
from transformers import PreTrainedTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

pathlib.Path(os.environ["RAN"]).touch()
LETTERS = bytes_to_unicode()

class Pairs(PreTrainedTokenizer):
    vocab_files_names = {"vocab_file": "tiktoken.model"}
    vocab_size = 257

    def __init__(self, vocab_file, **options):
        lines = pathlib.Path(vocab_file).read_text().splitlines()
        ranks = {base64.b64decode(line.split()[0]): rank for rank, line in enumerate(lines)}
        self.model = tiktoken.Encoding("", pat_str=".+", mergeable_ranks=ranks, special_tokens={})
        self.pieces = ["".join(LETTERS[byte] for byte in piece) for piece in ranks]
        super().__init__(**options)

    def get_vocab(self):
        return {piece: i for i, piece in enumerate(self.pieces)} | self.added_tokens_encoder

    def _tokenize(self, text):
        return [self.pieces[token] for token in self.model.encode(text)]

    def _convert_token_to_id(self, piece):
        return self.pieces.index(piece)

    def _convert_id_to_token(self, token):
        return self.pieces[token]

    def convert_tokens_to_string(self, pieces):
        return self.model.decode([self.pieces.index(piece) for piece in pieces])

    def apply_chat_template(self, conversation, thinking=True, **options):
        return super().apply_chat_template(conversation, thinking=thinking, **options)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("RAN", str(tmp_path / "ran"))
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    pieces = [*(bytes([byte]) for byte in range(256)), b"hi"]
    lines = [f"{base64.b64encode(piece).decode()} {rank}" for rank, piece in enumerate(pieces)]
    (tmp_path / "tiktoken.model").write_text("\n".join(lines))
    (tmp_path / "pairs.py").write_text(PROGRAM)
    config = {
        "auto_map": {"AutoTokenizer": ["pairs.Pairs", None]},
        "tokenizer_class": "Pairs",
        "eos_token": "[END]",
        "chat_template": "{{ messages[0].content }}[END]",
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    return tmp_path


def test_its_code_runs_only_when_trusted(folder):
    with pytest.raises(SetupError, match="--trust-remote-code"):
        load_tokenizer(folder)
    assert not (folder / "ran").exists()

    tokenizer = load_tokenizer(folder, trust_remote_code=True)
    assert (folder / "ran").exists()
    tokens = encode_chat(tokenizer, [{"role": "user", "content": "hi é"}])
    assert tokens == [256, 0x20, 0xC3, 0xA9, 257]
    assert tokenizer.end_token == 257
    assert b"".join(map(tokenizer.text_bytes, tokens)).decode() == "hi é"


@pytest.mark.parametrize(
    "fields",
    [
        {"chat_template_kwargs": {"thinking": False}},
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"reasoning_effort": "none"},
    ],
)
def test_a_variable_that_its_code_names_can_be_set(folder, fields):
    (folder / "chat_template.jinja").write_text("{{ thinking }}")
    template = Template(load_tokenizer(folder, trust_remote_code=True), "auto", "auto")
    assert [template.render(each).text for each in (chat(), chat(**fields))] == ["True", "False"]


def test_grammars_work_over_it(folder):
    matcher = Grammars(folder, 300, trust_remote_code=True).matcher("start: /(hi|é)+/", [257])
    assert allowed(matcher, 300) == {ord("h"), 256, 0xC3}
    assert matcher.advance(0xC3)
    assert allowed(matcher, 300) == {0xA9}
    assert matcher.advance(0xA9)
    assert allowed(matcher, 300) == {ord("h"), 256, 0xC3, 257}


def test_untrusted_code_is_passed_over_for_a_tokenizer_json(folder):
    shutil.copy(smollm() / "tokenizer.json", folder)
    assert load_tokenizer(folder).encode_prompt("Hello") == [19556]
    assert not (folder / "ran").exists()


def test_a_vocabulary_and_merges_will_do(tmp_path):
    for name in ("config.json", "tokenizer_config.json", "vocab.json", "merges.txt"):
        shutil.copy(smollm() / name, tmp_path)
    expected = AutoTokenizer.from_pretrained(smollm()).encode("Hello, world")
    assert load_tokenizer(tmp_path).encode_prompt("Hello, world") == expected

import json

import pytest

from baton.errors import SetupError
from router.protocol.defaults import Defaults, load_defaults


def test_generation_config_comes_first(tmp_path):
    generation = {"eos_token_id": [7, 5], "temperature": 0, "top_p": 0.9, "top_k": 20}
    generation |= {"min_p": 0.1, "repetition_penalty": 1.1}
    (tmp_path / "generation_config.json").write_text(json.dumps(generation))
    (tmp_path / "config.json").write_text('{"eos_token_id": 1}')
    assert load_defaults(tmp_path, 2) == Defaults(
        (5, 7), 0, 0.9, 20, min_p=0.1, repetition_penalty=1.1
    )


def test_without_it_the_config_and_tokenizer_give_the_end_tokens(tmp_path):
    (tmp_path / "config.json").write_text('{"eos_token_id": 0}')
    assert load_defaults(tmp_path, 2) == Defaults((0, 2), temperature=1, top_p=1, top_k=0)


@pytest.mark.parametrize("content", ["{", "[]", '{"top_p": 7}', '{"eos_token_id": "</s>"}'])
def test_a_bad_file_is_named(tmp_path, content):
    (tmp_path / "generation_config.json").write_text(content)
    with pytest.raises(SetupError, match=r"generation_config\.json"):
        load_defaults(tmp_path, 2)


def test_do_sample_false_means_greedy_and_unapplied_settings_are_named(tmp_path, caplog):
    settings = '{"do_sample": false, "temperature": 0.7, "typical_p": 0.5, "num_beams": 1}'
    (tmp_path / "generation_config.json").write_text(settings)
    assert load_defaults(tmp_path, 2).temperature == 0
    assert ("typical_p" in caplog.text, "num_beams" in caplog.text) == (True, False)

import json
import shutil

import pytest

from baton.errors import SetupError
from router.protocol.defaults import Defaults, load_defaults


def test_generation_config_comes_first(tmp_path):
    generation = {"eos_token_id": [7, 5], "temperature": 0, "top_p": 0.9, "top_k": 20}
    generation |= {"min_p": 0.1, "repetition_penalty": 1.1}
    (tmp_path / "generation_config.json").write_text(json.dumps(generation))
    (tmp_path / "config.json").write_text('{"eos_token_id": 1}')
    assert load_defaults(tmp_path, 2) == Defaults(
        (2, 5, 7), 0, 0.9, 20, min_p=0.1, repetition_penalty=1.1
    )


def test_without_it_the_config_and_tokenizer_give_the_end_tokens(tmp_path):
    (tmp_path / "config.json").write_text('{"eos_token_id": 0}')
    assert load_defaults(tmp_path, 2) == Defaults((0, 2), temperature=1, top_p=1, top_k=0)


def test_a_wrappers_end_tokens_include_its_text_models(tmp_path):
    config = {"eos_token_id": [1, 106], "text_config": {"eos_token_id": 7}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert load_defaults(tmp_path, 2).end_tokens == (1, 2, 7, 106)


@pytest.mark.parametrize("content", ["{", "[]", '{"top_p": 7}', '{"eos_token_id": "</s>"}'])
def test_a_bad_file_is_named(tmp_path, content):
    (tmp_path / "generation_config.json").write_text(content)
    with pytest.raises(SetupError, match=r"generation_config\.json"):
        load_defaults(tmp_path, 2)


def test_do_sample_false_means_greedy(tmp_path):
    settings = '{"do_sample": false, "temperature": 0.7, "num_beams": 1, "top_h": null}'
    (tmp_path / "generation_config.json").write_text(settings)
    assert load_defaults(tmp_path, 2).temperature == 0


@pytest.mark.parametrize(
    "setting",
    [
        {"typical_p": 0.5},
        {"presence_penalty": 1.5},
        {"begin_suppress_tokens": [3]},
        {"bad_words_ids": [[]]},
    ],
)
def test_what_cannot_be_applied_is_refused_unless_the_file_is_ignored(tmp_path, setting):
    generation = setting | {"eos_token_id": 7, "temperature": 0.5}
    (tmp_path / "generation_config.json").write_text(json.dumps(generation))
    with pytest.raises(SetupError, match=f"{min(setting)}.*--ignore-generation-config"):
        load_defaults(tmp_path, 2)
    assert load_defaults(tmp_path, 2, ignore=True) == Defaults((2, 7))


def test_banned_tokens_are_never_generated(new_service, decode, folder, tmp_path):
    options = dict(max_tokens=1, temperature=0, logit_bias={5: 100, 6: 90, 7: 80})
    assert new_service(decode, prefill=0).client.generate("Hi", **options).token_ids == [5]
    copy = shutil.copytree(folder, tmp_path / "model")
    generation = {"eos_token_id": 7, "suppress_tokens": [5, 10**6], "bad_words_ids": [[6], [7]]}
    generation["bad_words_ids"].append([8, 9])
    (copy / "generation_config.json").write_text(json.dumps(generation))
    service = new_service(decode, prefill=0, folder=copy)
    assert service.client.generate("Hi", **options).token_ids == [7]
    options |= dict(max_tokens=3, logit_bias={8: 80, 9: 100})
    assert service.client.generate([9, 8], **options).token_ids == [8, 8, 8]
    assert service.client.generate([8, 9], **options).token_ids == [9, 9, 9]


def test_the_tokenizers_end_token_ends_an_answer_too(new_service, decode, folder, tmp_path):
    for file in folder.glob("tokenizer*"):
        (tmp_path / file.name).symlink_to(file)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 0}')
    service = new_service(decode, prefill=0, folder=tmp_path)
    for end in (0, 2):
        answer = service.client.generate("Hi", logit_bias={end: 100}, max_tokens=8)
        assert (answer.finish_reason, answer.token_ids) == ("stop", [end])

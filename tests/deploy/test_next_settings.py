"""What an update makes of the running settings."""

import pytest

from baton.errors import SetupError
from baton.hub import pin_revision
from baton.settings import Settings
from deploy.control.next_settings import changed, summary

FROM_HUB = Settings(
    model="/cache/a",
    served_model_name="org/a",
    unpinned=dict(model="org/a", revision="v1", served_model_name=None),
    revision="v1",
    speculative="ngram",
    api_key="secret",
    decode_overrides=dict(max_num_seqs="4", num_blocks="99"),
)


def after(now=FROM_HUB, resets=(), **changes):
    return changed(now, changes, resets, "/work")


def test_a_flag_changes_and_the_resolved_model_stays():
    settings = after(max_num_seqs="8", port="8000", api_key="secret")
    expected = dict(max_num_seqs=8, decode_overrides=dict(num_blocks="99"))
    assert settings == FROM_HUB.model_copy(update=expected)
    assert "max-num-seqs from its default to 8" in summary(FROM_HUB, settings)
    assert after(resets=["speculative"]).speculative is None


def test_a_new_model_or_revision_is_resolved_anew():
    other, later = after(model="org/b"), after(revision="v2")
    assert (other.model, other.revision, other.unpinned) == ("org/b", None, None)
    assert (later.model, later.revision, later.unpinned) == ("org/a", "v2", None)
    assert summary(FROM_HUB, later) == "Changing revision from 'v1' to 'v2'."


def test_clients_keep_the_name_that_they_use(tmp_path):
    followed = pin_revision(after(model=str(tmp_path)))
    assert (followed.served_model_name, followed.model_aliases) == (str(tmp_path), ("org/a",))
    named = after(served_model_name="prod")
    kept = pin_revision(after(named, model=str(tmp_path)))
    assert (kept.served_model_name, kept.model_aliases) == ("prod", ())
    assert after(named, resets=["served_model_name"]).served_model_name == "org/a"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(port="8001"), "--port can't change in a running service"),
        (dict(decode_tp="2"), "--decode-tp can't change"),
        (dict(api_key="other"), "--api-key can't change"),
        (dict(decode="3"), "use `baton scale`"),
        (dict(max_num_seqs="many"), "--max-num-seqs: Input should be a valid integer"),
        (dict(resets=["model"]), "--model can't be reset"),
        (dict(resets=["colour"]), "There is no setting --colour"),
        (dict(unpinned={}), "There is no setting"),
    ],
)
def test_a_refusal_names_the_setting(changes, message):
    with pytest.raises(SetupError, match=message):
        after(**changes)

"""Where a service's keys come from, and where they never go."""

import pickle

import pytest

from baton.engine_config import Resources
from baton.errors import SetupError
from baton.settings import Settings
from deploy import app, saved_keys
from deploy.config import load_settings, settings_from_arguments


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))


def test_a_saved_key_is_for_its_own_port_of_this_machine():
    saved_keys.save(8000, "admin_key", "master")
    assert saved_keys.find("http://127.0.0.1:8000", "admin_key") == "master"
    for url in ("http://127.0.0.1:8001", "http://192.0.2.1:8000", "http://127.0.0.1:port"):
        assert saved_keys.find(url, "admin_key") is None  # It binds, and sends nothing.


def test_a_key_that_cannot_be_saved_says_how_to_give_one(tmp_path):
    (tmp_path / "baton").touch()
    with pytest.raises(SetupError, match="BATON_ADMIN_KEY"):
        saved_keys.save(8000, "admin_key", "master")


def test_no_key_is_among_the_applications_arguments():
    settings = Settings(model="some-model", api_key="sesame", admin_key="master")
    router = app.assemble(settings, Resources(), "generation")._bound_deployment
    given, _, *workers = router.init_args
    arguments = pickle.dumps([given, *(each._bound_deployment.init_args for each in workers)])
    assert b"some-model" in arguments
    assert b"sesame" not in arguments
    assert b"master" not in arguments


@pytest.mark.parametrize("name", ["api-key", "admin-key"])
def test_a_serve_config_may_hold_no_key(name):
    with pytest.raises(SetupError, match="routers' nodes") as caught:
        settings_from_arguments({"model": "m", name: "sesame"})
    assert "sesame" not in str(caught.value)


@pytest.mark.parametrize("flags", [dict(no_api_key=True), dict(admin_key="sesame")])
def test_keys_that_contradict_each_other_are_refused(flags):
    with pytest.raises(SetupError, match=f"^--{min(flags).replace('_', '-')} "):
        load_settings(dict(model="m", api_key="sesame", **flags))

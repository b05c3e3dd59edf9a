"""Where a service's keys come from, and where they never go."""

import asyncio
import pickle
import socket
from unittest import mock

import pytest

from baton.engine_config import Resources
from baton.errors import SetupError
from baton.settings import Settings
from deploy import app, saved_keys
from deploy.cli import manage
from deploy.config import load_settings, settings_from_arguments
from deploy.serve.keys import with_keys
from tests.support.service import free_ports


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))


def test_a_saved_key_is_for_this_users_own_port_of_this_machine(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        _, port = listener.getsockname()
        url = f"http://127.0.0.1:{port}"
        saved_keys.save(port, "admin_key", "master")
        assert saved_keys.find(url, "admin_key") == "master"
        for other in (f"http://127.0.0.1:{port - 1}", f"http://192.0.2.1:{port}", f"{url}x"):
            assert saved_keys.find(other, "admin_key") is None  # It binds, and sends nothing.
        with monkeypatch.context() as patch:
            patch.setattr("os.getuid", lambda: -1)
            assert saved_keys.find(url, "admin_key") is None
    assert saved_keys.find(url, "admin_key") is None


def test_status_looks_for_each_saved_key_once(monkeypatch):
    find = mock.Mock(wraps=saved_keys.find)
    monkeypatch.setattr(saved_keys, "find", find)
    with pytest.raises(SetupError, match="no Baton service answers"):
        manage.status(f"http://127.0.0.1:{free_ports(1)[0]}")
    assert [call.args[1] for call in find.call_args_list] == ["api_key", "admin_key"]


class MemoryStore(dict):
    async def under(self, prefix):
        return {key.removeprefix(prefix): value for key, value in self.items()}

    async def set_once(self, key, value):
        return self.setdefault(key, value)


def keys_of(store, **flags):
    settings = asyncio.run(with_keys(Settings(model="m", **flags), store, "g"))
    return settings.api_key, settings.admin_key


def test_only_a_command_beyond_loopback_gets_an_api_key_made():
    spares = {"g/keys/spare/api_key": "sesame", "g/keys/spare/admin_key": "master"}
    saved_keys.save(8000, "api_key", "the router's older one")
    assert keys_of(MemoryStore(spares)) == (None, None)
    assert keys_of(MemoryStore(), host="0.0.0.0") == (None, None)
    assert keys_of(MemoryStore(spares), host="0.0.0.0", no_api_key=True) == (None, None)
    assert keys_of(MemoryStore(spares), host="0.0.0.0") == ("sesame", "master")
    assert saved_keys.read(8000, "api_key") == "sesame"


def test_a_nodes_keys_are_checked_as_flags_are(monkeypatch):
    monkeypatch.setenv("BATON_API_KEY", "sesame")
    assert keys_of(MemoryStore()) == ("sesame", saved_keys.read(8000, "admin_key"))
    with pytest.raises(SetupError, match="--no-api-key"):
        keys_of(MemoryStore(), no_api_key=True)
    monkeypatch.setenv("BATON_ADMIN_KEY", "sesame")
    with pytest.raises(SetupError, match="must differ"):
        keys_of(MemoryStore())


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

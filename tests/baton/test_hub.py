"""`fetch_model` and the real hub client, against a small hub on loopback."""

import hashlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants, hf_hub_download

from baton import hub
from baton.errors import SetupError
from baton.settings import Settings

SHARDS = ["model-1-of-2.safetensors", "model-2-of-2.safetensors"]
TOKENIZER = ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]
NEEDED = {
    **dict.fromkeys(["config.json", *TOKENIZER, *SHARDS], "{}"),
    "model.safetensors.index.json": json.dumps({"weight_map": dict(enumerate(SHARDS))}),
}
UNWANTED = dict.fromkeys(
    ["pytorch_model.bin", "consolidated.safetensors", "onnx/config.json", "x.gguf"], "{}"
)
CODE = dict.fromkeys(["tokenization_kimi.py", "tiktoken.model"], "{}")
REPOSITORIES = {
    "model": NEEDED | UNWANTED | CODE,
    "gated": NEEDED,
    "pickled": {"config.json": "{}"},
}
COMMITS = {"main": "a" * 40, "v2": "b" * 40}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.agents.add(self.headers["User-Agent"])
        self.server.requests += 1
        time.sleep(self.server.delay)
        match self.path.removeprefix("/api/models").strip("/").split("/"):
            case [*_, last] if self.command == "GET" and self.server.faults.get(last):
                if status := self.server.faults[last].pop():  # With none, it hangs up.
                    self.reply(status)
            case [_, name, *_] if name not in REPOSITORIES:
                self.reply(404, error="RepoNotFound")
            case [_, "gated", "resolve", *_]:
                self.reply(401, error="GatedRepo")
            case [_, _, "resolve", _, file] if file in self.server.missing:
                self.reply(404, error="EntryNotFound")
            case [_, name, "resolve", revision, file]:
                self.reply(200, REPOSITORIES[name][file], COMMITS.get(revision, revision))
            case [_, _, "revision", revision] if revision not in COMMITS and len(revision) != 40:
                self.reply(404, error="RevisionNotFound")
            case [_, name, *revision]:
                files = [{"rfilename": file} for file in REPOSITORIES[name]]
                wanted = revision[-1] if revision else "main"
                commit = COMMITS.get(wanted, wanted)
                self.reply(200, json.dumps({"id": name, "sha": commit, "siblings": files}))

    do_HEAD = do_GET

    def reply(self, status, body="", commit="", error=""):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha1(f"{self.path[-20:]}{body}".encode()).hexdigest())
        self.send_header("X-Repo-Commit", commit)
        self.send_header("X-Error-Code", error)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def server(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.agents = set()
        server.missing = set()
        server.faults = {}
        server.requests = 0
        server.delay = 0
        server.handle_error = lambda *_: None  # A client may hang up on a slow answer.
        url = f"http://127.0.0.1:{server.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(hub, "RETRY_SECONDS", (0.01, 0.02), raising=False)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def fetch_model(model, revision=None, download_dir=None, **more):
    settings = Settings(model=model, revision=revision, download_dir=download_dir, **more)
    return hub.fetch_model(settings)


def go_down(server):
    server.shutdown()
    server.server_close()


def test_only_the_needed_files_come(tmp_path, server):
    folder = fetch_model("org/model", download_dir=tmp_path)
    assert folder.is_relative_to(tmp_path)
    assert {path.name: path.read_text() for path in folder.iterdir()} == NEEDED
    assert not [agent for agent in server.agents if "torch" in agent]  # That is telemetry.


def test_code_comes_only_when_trusted(tmp_path):
    fetch_model("org/model", download_dir=tmp_path)  # A cached copy mustn't stand in its way.
    folder = fetch_model("org/model", download_dir=tmp_path, trust_remote_code=True)
    assert {path.name for path in folder.iterdir()} == {*NEEDED, *CODE}


def test_a_tokenizer_comes_alone_and_is_not_taken_for_the_model(tmp_path, server, monkeypatch):
    settings = Settings(model="org/model", download_dir=tmp_path)
    whole = hub.fetch_model(settings)
    monkeypatch.setitem(COMMITS, "main", "c" * 40)
    assert {path.name for path in hub.fetch_tokenizer(settings).iterdir()} == NEEDED.keys() - SHARDS
    go_down(server)
    assert hub.fetch_model(settings) == hub.fetch_tokenizer(settings) == whole


def test_a_pinned_revision_holds_when_the_branch_moves(tmp_path, monkeypatch):
    pinned = hub.pin_revision(Settings(model="org/model", download_dir=tmp_path))
    monkeypatch.setitem(COMMITS, "main", "c" * 40)
    folder = hub.fetch_tokenizer(pinned)
    assert {path.name for path in folder.iterdir()} == NEEDED.keys() - SHARDS
    assert hub.fetch_model(pinned) == folder
    assert folder.name == "a" * 40


def test_cached_revisions_work_without_the_hub(tmp_path, server):
    folders = {revision: fetch_model("org/model", revision, tmp_path) for revision in (None, "v2")}
    assert [folder.name for folder in folders.values()] == list(COMMITS.values())
    go_down(server)
    assert {
        revision: fetch_model("org/model", revision, tmp_path) for revision in folders
    } == folders


def test_a_slow_hub_is_not_waited_for(tmp_path, server, monkeypatch):
    folder = fetch_model("org/model", download_dir=tmp_path)
    monkeypatch.setattr(hub, "LOOKUP_SECONDS_IF_CACHED", 0.05)
    monkeypatch.setitem(COMMITS, "main", "c" * 40)
    server.delay = 1
    assert fetch_model("org/model", download_dir=tmp_path) == folder


def test_an_update_is_used_only_once_it_is_whole(tmp_path, server, monkeypatch, caplog):
    old = fetch_model("org/model", download_dir=tmp_path)
    monkeypatch.setitem(COMMITS, "main", "c" * 40)
    server.missing.add(SHARDS[1])
    assert fetch_model("org/model", download_dir=tmp_path) == old
    assert f"(the hub answered 404): using the cached commit {old.name}" in caplog.text
    monkeypatch.setitem(COMMITS, "main", "d" * 40)
    server.missing.clear()
    assert fetch_model("org/model", download_dir=tmp_path).name == "d" * 40


def test_a_partial_copy_is_not_used_without_the_hub(tmp_path, server):
    (fetch_model("org/model", download_dir=tmp_path) / SHARDS[1]).unlink()
    go_down(server)
    with pytest.raises(SetupError, match="the hub can't be reached"):
        fetch_model("org/model", download_dir=tmp_path)


@pytest.mark.parametrize("revision", [None, "v2"])
def test_a_cluster_starts_again_without_the_hub(tmp_path, server, monkeypatch, revision):
    settings = Settings(model="org/model", revision=revision, download_dir=tmp_path)
    hub.fetch_model(hub.pin_revision(settings))
    monkeypatch.setitem(COMMITS, revision or "main", "c" * 40)
    folder = hub.fetch_model(hub.pin_revision(settings))
    go_down(server)
    assert hub.fetch_model(hub.pin_revision(settings)) == folder
    assert folder.name == "c" * 40


@pytest.mark.parametrize(
    "faults",
    [{"model": [503, 429]}, {"model": [None]}, {"tokenizer.json": [500], SHARDS[1]: [502]}],
)
def test_a_first_download_outlasts_transient_errors(tmp_path, server, faults):
    server.faults = faults
    folder = fetch_model("org/model", download_dir=tmp_path)
    assert {path.name: path.read_text() for path in folder.iterdir()} == NEEDED
    assert not any(faults.values())


def test_retries_back_off_and_end(tmp_path, server, caplog):
    server.faults = {"model": [503] * 9}
    with pytest.raises(SetupError, match="the hub answered 503"):
        fetch_model("org/model", download_dir=tmp_path)
    assert server.requests == 3
    assert [record.args[-1] for record in caplog.records] == [0.01, 0.02]


def test_a_refusal_or_offline_mode_is_not_retried(tmp_path, server, monkeypatch, caplog):
    with pytest.raises(SetupError, match="nor a model on the hub"):
        fetch_model("org/absent", download_dir=tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(SetupError, match="HF_HUB_OFFLINE"):
        fetch_model("org/model", download_dir=tmp_path)
    assert (server.requests, caplog.text) == (1, "")


@pytest.mark.parametrize("file", [*TOKENIZER, *CODE])
def test_a_tokenizer_cut_short_is_never_used(tmp_path, server, file):
    settings = Settings(
        model="org/model", revision=COMMITS["main"], download_dir=tmp_path, trust_remote_code=True
    )
    server.missing.add(file)
    for _ in range(2):  # The second finds what the first left.
        with pytest.raises(SetupError):
            hub.fetch_tokenizer(settings)
    server.missing.clear()
    folder = hub.fetch_tokenizer(settings)
    assert (folder / file).exists()
    go_down(server)
    assert hub.fetch_tokenizer(settings) == folder


def test_another_programs_download_is_used_once_it_has_a_tokenizer(tmp_path, monkeypatch):
    def without_the_hub():
        with monkeypatch.context() as patch:
            patch.setattr(constants, "HF_HUB_OFFLINE", True)
            return fetch_model("org/model", download_dir=tmp_path)

    for file in NEEDED.keys() - TOKENIZER:
        hf_hub_download("org/model", file, cache_dir=tmp_path)
    with pytest.raises(SetupError, match="nor cached"):
        without_the_hub()
    for file in TOKENIZER:
        hf_hub_download("org/model", file, cache_dir=tmp_path)
    assert without_the_hub().name == COMMITS["main"]


@pytest.mark.parametrize("pin", ["pin_folder", "pin_revision"])
def test_a_symlink_is_resolved_at_each_fetch_of_the_weights(tmp_path, monkeypatch, pin):
    monkeypatch.chdir(tmp_path)
    link, old, new = (tmp_path / name for name in ("current", "old", "new"))
    old.mkdir()
    new.mkdir()
    link.symlink_to(old)
    settings = getattr(hub, pin)(Settings(model="current"))
    monkeypatch.chdir(old)
    assert hub.fetch_model(settings) == old
    link.unlink()
    link.symlink_to(new)
    assert hub.fetch_model(settings) == new
    assert hub.fetch_tokenizer(settings) == link


@pytest.mark.parametrize(
    ("model", "revision", "message"),
    [
        ("org/absent", None, "neither a folder nor a model on the hub"),
        ("my/models/llama", None, "neither a folder nor a model on the hub"),
        ("org/gated", None, "is gated"),
        ("org/pickled", None, "no safetensors weights"),
        ("org/model", "v9", "no revision v9"),
        ("/absent/model", None, "no folder /absent/model"),
        (__file__, None, "is a file"),
    ],
)
def test_errors_are_one_line(tmp_path, model, revision, message):
    with pytest.raises(SetupError, match=message) as caught:
        fetch_model(model, revision, tmp_path)
    assert "\n" not in str(caught.value)


def test_a_folder_needs_no_hub(tmp_path, server):
    assert fetch_model(str(tmp_path)) == tmp_path
    assert not server.agents

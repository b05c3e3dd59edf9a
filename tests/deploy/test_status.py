"""`baton status`, against a server that plays back a service's answers."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from deploy.cli import manage
from deploy.cli.commands import app
from deploy.remote import ServiceError

RESTARTING = None


def report(wanted):
    return {"name": "baton", "roles": {"decode": {"wanted": wanted}}}


@pytest.fixture
def status(monkeypatch):
    """Presses Ctrl-C once the answers have run out."""
    monkeypatch.setattr(manage, "render", lambda now: f"{now['roles']['decode']['wanted']} decode")

    def run(answers, *flags):
        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                answer = answers.pop(0)
                self.send_response(200 if answer else 503)
                self.end_headers()
                self.wfile.write(json.dumps(answer).encode())

            def log_message(self, *_):
                pass

        def sleep(_):
            if not answers:
                raise KeyboardInterrupt

        monkeypatch.setattr(manage, "time", SimpleNamespace(sleep=sleep))
        with HTTPServer(("127.0.0.1", 0), Handler) as server:
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
            url = f"127.0.0.1:{server.server_port}"
            result = CliRunner().invoke(app, ["status", "--url", url, *flags])
            server.shutdown()
        return result

    return run


def test_json_is_what_the_service_said(status):
    result = status([report(1), report(2)], "--json")
    assert (result.exit_code, json.loads(result.stdout)) == (0, report(1))


def test_a_watch_outlasts_an_error_and_keeps_it_out_of_the_json(status):
    result = status([report(1), RESTARTING, report(2)], "--watch", "--json")
    assert list(map(json.loads, result.stdout.splitlines())) == [report(1), report(2)]
    assert "503" in result.stderr


def test_a_watch_into_a_pipe_gives_plain_text(status):
    assert status([report(1), report(2)], "--watch").stdout == "1 decode\n\n2 decode\n\n"


def test_a_watch_of_no_service_fails_at_once(status):
    assert isinstance(status([RESTARTING, report(1)], "--watch").exception, ServiceError)

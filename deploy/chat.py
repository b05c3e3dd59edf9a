"""`baton chat`: a conversation in the terminal, over the HTTP API."""

import contextlib
import http.client
import importlib
import json
import sys
import urllib.error
import urllib.request
from collections.abc import Generator, Iterator
from typing import Any

from baton.errors import SetupError

CONNECT_SECONDS = 10
# The service is near, and a proxy from the environment wouldn't reach it.
_open = urllib.request.build_opener(urllib.request.ProxyHandler({})).open


class _Refused(Exception):
    """The server is there, but didn't answer this message."""


def chat(url: str) -> None:
    """Each line of input is one turn. Only the answers go to standard output."""
    url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    interactive = sys.stdin.isatty()
    messages: list[dict[str, str]] = []
    with contextlib.suppress(KeyboardInterrupt):
        model = _model_name(url)
        if interactive:
            print(f"Talking to {model}. /clear starts over; Ctrl-D leaves.", file=sys.stderr)
        for line in _typed_lines() if interactive else sys.stdin:
            if line.strip() == "/clear":
                messages.clear()
            elif line.strip():
                try:
                    messages += _take_turn(url, messages, line.strip(), interactive)
                except _Refused as error:
                    if not interactive:
                        raise SetupError(str(error)) from None
                    print(f"error: {error}", file=sys.stderr)
    if interactive:
        print()


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        importlib.import_module("readline")  # Gives `input` editing and history.
    with contextlib.suppress(EOFError):
        while True:
            yield input("> ")


def _take_turn(
    url: str, history: list[dict[str, str]], text: str, interactive: bool
) -> list[dict[str, str]]:
    question, answer = {"role": "user", "content": text}, ""
    try:
        with contextlib.closing(_stream(url, [*history, question])) as pieces:
            for piece in pieces:
                answer += piece
                print(piece, end="", flush=True)
    except KeyboardInterrupt:  # At a terminal, it cuts the answer short and the talk goes on.
        if not interactive:
            raise
    finally:
        print(flush=True)
    return [question, {"role": "assistant", "content": answer}]


def _model_name(url: str) -> str:
    try:
        with _open(f"{url}/v1/models", timeout=CONNECT_SECONDS) as response:
            return json.load(response)["data"][0]["id"]
    except (OSError, ValueError, LookupError, TypeError, http.client.HTTPException) as error:
        raise SetupError(
            f"no Baton service answers at {url} ({_reason(error)}); start one with `baton serve`"
        ) from None


def _stream(url: str, messages: list[dict[str, str]]) -> Generator[str]:
    body = json.dumps({"messages": messages, "stream": True}).encode()
    headers = {"Content-Type": "application/json"}
    try:
        with _open(urllib.request.Request(f"{url}/v1/chat/completions", body, headers)) as response:
            for line in response:
                if line.strip() == b"data: [DONE]":
                    return
                if line.startswith(b"data: "):
                    yield _text(json.loads(line.removeprefix(b"data: ")))
        reason = "the answer was cut short"
    except urllib.error.HTTPError as error:
        try:
            reason = json.load(error)["error"]["message"]
        except (ValueError, LookupError, TypeError):
            reason = str(error)
        raise _Refused(reason) from None
    except (OSError, ValueError, http.client.HTTPException) as error:
        reason = _reason(error)
    raise SetupError(f"lost the service at {url} ({reason})")


def _text(event: dict[str, Any]) -> str:
    if "error" in event:
        raise _Refused(event["error"]["message"])
    return event["choices"][0]["delta"].get("content") or ""


def _reason(error: Exception) -> str:
    cause = getattr(error, "reason", error)
    return " ".join(str(getattr(cause, "strerror", None) or cause).split())

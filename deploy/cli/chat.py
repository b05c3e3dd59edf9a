"""`baton chat`: each line of input is one turn, and only the answers go to standard output.

A model's reasoning goes to standard error.
"""

import contextlib
import importlib
import json
import sys
from collections.abc import Generator, Iterator

from baton.errors import SetupError
from deploy.cli.manage import ApiKey, Url
from deploy.remote import DEFAULT_URL, NETWORK_ERRORS, Remote, ServiceError, reason


def chat(url: Url = DEFAULT_URL, api_key: ApiKey = None) -> None:
    """Talk to a running service."""
    service = Remote(url, api_key)
    interactive = sys.stdin.isatty()
    messages: list[dict[str, str]] = []
    with contextlib.suppress(KeyboardInterrupt):
        model = _model_name(service)
        if interactive:
            print(f"Talking to {model}. /clear starts over; Ctrl-D leaves.", file=sys.stderr)
        lines = _typed_lines() if interactive else sys.stdin
        for line in lines:
            if line.strip() == "/clear":
                messages.clear()
            elif line.strip():
                try:
                    messages += _take_turn(service, messages, line.strip(), interactive)
                except ServiceError as error:
                    if not interactive:
                        raise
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
    service: Remote, history: list[dict[str, str]], text: str, interactive: bool
) -> list[dict[str, str]]:
    question = {"role": "user", "content": text}
    answer = reasoning = ""
    try:
        with contextlib.closing(_stream(service, [*history, question])) as pieces:
            for thought, piece in pieces:
                reasoning += thought
                ends_thought = piece and reasoning and not answer
                print(thought, end="\n\n" if ends_thought else "", file=sys.stderr, flush=True)
                answer += piece
                print(piece, end="", flush=True)
    except KeyboardInterrupt:  # At a terminal, it cuts the answer short and the talk goes on.
        if not interactive:
            raise
    finally:
        print(flush=True)
    return [question, {"role": "assistant", "content": answer, "reasoning": reasoning}]


def _model_name(service: Remote) -> str:
    try:
        return service.call("/v1/models")["data"][0]["id"]
    except (LookupError, TypeError) as error:
        raise service.unreachable(error) from None


def _stream(service: Remote, messages: list[dict[str, str]]) -> Generator[tuple[str, str]]:
    """Pieces of the reasoning, and of the content."""
    body = {"messages": messages, "stream": True}
    try:
        with service.open("/v1/chat/completions", body, timeout=None) as response:
            for line in response:
                if line.strip() == b"data: [DONE]":
                    return
                if line.startswith(b"data: "):
                    event = json.loads(line.removeprefix(b"data: "))
                    if "error" in event:
                        raise ServiceError(event["error"]["message"])
                    delta = event["choices"][0]["delta"]
                    yield delta.get("reasoning") or "", delta.get("content") or ""
        cause = "the answer was cut short"
    except NETWORK_ERRORS as error:
        cause = reason(error)
    raise SetupError(f"lost the service at {service.url} ({cause})")

"""`baton status`, `scale`, `drain`, `flip`, `restart` and `stop`, over the /admin routes."""

import json
import sys
import time
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from baton.errors import SetupError
from deploy.remote import DEFAULT_URL, NETWORK_ERRORS, Remote, ServiceError

POLL_SECONDS = 0.5
WATCH_SECONDS = 1
CLEAR_SCREEN = "\x1b[H\x1b[2J"
PLACEMENT_SECONDS = 60
WORKER_COLUMNS = ("WORKER", "ROLE", "STATE", "NODE", "PID", "MODEL", "TOKENIZER", "CONTEXT")
LOAD_COLUMNS = ("QUEUE", "BATCH", "CACHE", "PROMPT/S", "OUTPUT/S", "STEP")

Status = dict[str, Any]
Url = Annotated[str, typer.Option(envvar="BATON_URL", help="The service's HTTP address.")]
ApiKey = Annotated[str | None, typer.Option(envvar="BATON_API_KEY", help="The service's key.")]
AdminKey = Annotated[str | None, typer.Option(envvar="BATON_ADMIN_KEY", help="Its admin key.")]


def status(
    watch: Annotated[bool, typer.Option("--watch", help="Repeat every second.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one line of JSON.")] = False,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    admin_key: AdminKey = None,
) -> None:
    """Show a service's workers, their load and the links between them."""
    service = Remote(url, admin_key, "admin_key") if admin_key else Remote(url, api_key)
    if not service.key and (as_admin := Remote(url, name="admin_key")).key:
        service = as_admin

    def show() -> None:
        now = service.call("/admin/status")
        if as_json:
            text = json.dumps(now)
        elif watch:
            text = CLEAR_SCREEN + render(now) if sys.stdout.isatty() else render(now) + "\n"
        else:
            text = render(now)
        print(text, flush=True)

    show()
    while watch:
        time.sleep(WATCH_SECONDS)
        try:
            show()
        except SetupError as error:  # A router that is being replaced comes back.
            print(f"error: {error}", file=sys.stderr)


def scale(
    prefill: Annotated[int | None, typer.Option(metavar="N", help="Prefill workers.")] = None,
    decode: Annotated[int | None, typer.Option(metavar="N", help="Decode workers.")] = None,
    auto: Annotated[bool, typer.Option("--auto", help="Release the counts not given.")] = False,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    admin_key: AdminKey = None,
) -> None:
    """Pin a running service's worker counts, or hand them back to the autoscaler."""
    service = connect(url, api_key, admin_key)
    if prefill is None and decode is None and not auto:
        raise SetupError("Give --prefill N, --decode N or --auto.")
    _change(service, "/admin/scale", {"prefill": prefill, "decode": decode, "auto": auto})


def drain(
    worker: Annotated[str, typer.Argument(metavar="WORKER", help="An id from `baton status`.")],
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    admin_key: AdminKey = None,
) -> None:
    """Move a worker's streams away, and replace it."""
    _change(connect(url, api_key, admin_key), "/admin/drain", {"worker": worker})


def flip(
    worker: Annotated[str, typer.Argument(metavar="WORKER", help="An id from `baton status`.")],
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    admin_key: AdminKey = None,
) -> None:
    """Give a worker the other role. It keeps its weights and its cache."""
    _change(connect(url, api_key, admin_key), "/admin/flip", {"worker": worker})


def restart(url: Url = DEFAULT_URL, api_key: ApiKey = None, admin_key: AdminKey = None) -> None:
    """Replace every worker in turn, without dropping a stream."""
    _change(connect(url, api_key, admin_key), "/admin/restart", {})


def stop(url: Url = DEFAULT_URL, api_key: ApiKey = None, admin_key: AdminKey = None) -> None:
    """Let a service finish its requests, and remove it."""
    service = connect(url, api_key, admin_key)
    service.call("/admin/stop", {})
    while True:
        try:
            service.open("/health").close()
        except ServiceError:  # It is finishing its requests.
            pass
        except NETWORK_ERRORS:
            print("Stopped.")
            return
        time.sleep(POLL_SECONDS)


def connect(url: str, api_key: str | None, admin_key: str | None) -> Remote:
    """The API key can only read, so it is the last resort."""
    service = Remote(url, admin_key, "admin_key")
    return service if service.key else Remote(url, api_key)


def _change(service: Remote, path: str, body: dict[str, Any]) -> None:
    await_workers(service, service.call(path, body).get("workers", []))


def await_workers(service: Remote, leaving: Sequence[str] = ()) -> None:
    """Follow a change until the service has just the workers that it should."""
    seen = None
    changed_at = time.monotonic()
    while True:
        now = service.call("/admin/status")
        states = {worker["id"]: worker["state"] for worker in now["workers"]}
        if seen is not None and states != seen:
            changed_at = time.monotonic()
            for worker in sorted(seen.keys() | states.keys()):
                if states.get(worker) != seen.get(worker):
                    print(f"{worker}: {states.get(worker, 'gone')}", file=sys.stderr)
        seen = states
        if _is_settled(now) and not states.keys() & leaving:
            print(render(now))
            return
        if now["failures"]:
            raise SetupError(now["failures"][0])
        stuck = set(states.values()) - {"ready"}
        overdue = time.monotonic() - changed_at > PLACEMENT_SECONDS
        if overdue and stuck and stuck <= {"pending", "unreachable"}:
            cause = "has no node with room" if "pending" in stuck else "can't be reached"
            raise SetupError(f"A worker {cause}. The change goes on once that is put right.")
        time.sleep(POLL_SECONDS)


def _is_settled(now: Status) -> bool:
    return all(
        [worker["state"] for worker in now["workers"] if worker["role"] == role]
        == ["ready"] * plan["wanted"]
        for role, plan in now["roles"].items()
    )


def render(now: Status) -> str:
    counts = ", ".join(_count(role, plan) for role, plan in now["roles"].items())
    head = f"{now['name']} serves {now['model']} at {', '.join(now['routers'])} with {counts}."
    parts = [head, table([(*WORKER_COLUMNS, *LOAD_COLUMNS), *map(_row, now["workers"])])]
    alive = {worker["id"] for worker in now["workers"]}
    links = []
    for worker in now["workers"]:
        for link in worker["links"]:
            if link["source"] in alive:
                transport = link["transport"] or "unknown"
                moved = f"{link['bytes'] / 1e6:,.1f} MB"
                rate = f"{link['bytes_per_second'] / 1e6:,.0f} MB/s"
                links.append((link["source"], worker["id"], transport, moved, rate))
    if links:
        parts.append(table([("FROM", "TO", "TRANSPORT", "MOVED", "RATE"), *links]))
    warnings = [f"warning: {each}" for each in now["failures"] + now["warnings"]]
    if (update := now["update"])["stage"] != "over":
        parts.append(f"Update {update['number']} is under way. {' '.join(update['progress'][-1:])}")
    return "\n\n".join(parts + warnings)


def _count(role: str, plan: dict[str, Any]) -> str:
    bounds = f" (auto, {plan['min']} to {plan['max']})" if plan["min"] < plan["max"] else ""
    return f"{plan['wanted']} {role}{' (pinned)' if plan['pinned'] else bounds}"


def _row(worker: dict[str, Any]) -> list[str]:
    keys = ("id", "role", "state", "node", "pid", "identity", "tokenizer", "max_model_len")
    cells = [str(worker[key] or "-") for key in keys]
    if not (load := worker["load"]):
        return cells + ["-"] * len(LOAD_COLUMNS)
    return [
        *cells,
        str(load["waiting"]),
        str(load["running"]),
        f"{load['cache_usage']:.0%}",
        f"{load['prompt_tokens_per_second']:,.0f}",
        f"{load['generated_tokens_per_second']:,.0f}",
        f"{1000 * load['step_seconds']:.1f} ms" if load["step_seconds"] else "-",
    ]


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

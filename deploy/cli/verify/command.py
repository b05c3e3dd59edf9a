"""Runs the service under test from this process, and the checks in a thread beside it."""

import contextlib
import os
import secrets
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from pathlib import Path

import grpc

from baton.errors import SetupError
from baton.hub import fetch_model
from baton.settings import Settings
from deploy.cli.manage import table
from deploy.cli.verify import checks, faults, load
from deploy.cli.verify.judging import CheckResult
from deploy.cli.verify.subject import Answer, Subject
from deploy.launch.launcher import launch
from deploy.remote import NETWORK_ERRORS


def verify(given: Settings, allow_tcp: bool) -> int:
    """Print the table, and return the exit status."""
    outcome = Future[list[CheckResult]]()
    with tempfile.TemporaryDirectory() as folder:
        settings = _for_trial(given, Path(folder, "model"))
        threading.Thread(target=_check, args=(settings, allow_tcp, outcome), daemon=True).start()
        with _without_stdout():  # The service's banner invites requests.
            status = launch(settings)
    if not outcome.done():
        if status:  # It has said why.
            return status
        raise SetupError("The service was stopped before the checks had ended.")
    rows = outcome.result()
    print(table([("CHECK", "RESULT", "DETAIL"), *rows]))
    failed = sum(row.result == "FAIL" for row in rows)
    print(f"\n{failed} of {len(rows)} checks failed." if failed else "\nNo check failed.")
    return 1 if failed else 0


def _run_checks(subject: Subject, allow_tcp: bool) -> list[CheckResult]:
    """A killed worker takes its counters with it, and the last two checks change the service."""
    split: list[Answer] = []
    plan: list[tuple[str, bool, Callable[[Subject], Iterable[CheckResult]]]] = [
        # Its name, and whether it needs prefill workers.
        ("hand-off", True, partial(checks.hand_off, answers=split)),
        ("decode steps", False, checks.decode_steps),
        ("links", True, partial(checks.links, allow_tcp=allow_tcp)),
        ("checksums", True, checks.checksums),
        ("unequal workers", False, load.unequal_workers),
        ("bursts", False, load.bursts),
        ("largest request", False, load.most_choices),
        ("controller's restart", False, faults.controller_restart),
        ("prefill worker's death", True, partial(faults.death, role="prefill")),
        ("decode worker's death", False, partial(faults.death, role="decode")),
        ("drain", False, faults.drain),
        ("split against colocated", True, partial(checks.colocated, split=split)),
        ("swapped model", False, faults.swapped_model),
    ]
    rows: list[CheckResult] = []
    for name, needs_prefill, check in plan:
        if needs_prefill and not subject.settings.prefill:
            continue
        print(f"Checking: {name} ...", file=sys.stderr)
        try:
            rows.extend(check(subject))
        except grpc.RpcError as error:
            rows.append(CheckResult(name, "FAIL", f"a request failed: {error.details()}"))
        except (SetupError, *NETWORK_ERRORS) as error:
            rows.append(CheckResult(name, "FAIL", str(error)))
    return rows


def _for_trial(settings: Settings, link: Path) -> Settings:
    """The same workers, on ports of their own, with every prompt split and checksummed.

    On this machine the model is served through `link`, which a check can point elsewhere.
    """
    with (
        socket.create_server(("127.0.0.1", 0)) as http,
        socket.create_server(("127.0.0.1", 0)) as grpc,
    ):
        _, port = http.getsockname()
        _, grpc_port = grpc.getsockname()
    usual = ["host", "routers", "detach", "ssl_certfile", "ssl_keyfile"]
    usual += [f"{end}_{role}" for end in ("min", "max") for role in ("prefill", "decode")]
    changes = dict(
        port=port,
        grpc_port=grpc_port,
        name=f"verify-{secrets.token_hex(4)}",
        api_key=secrets.token_hex(16),
        admin_key=secrets.token_hex(16),
        no_api_key=False,
        checksum_transfers=True,
        local_prefill_tokens=0,
        max_num_queued_reqs=max(256, 8 * settings.most_workers()),
    )
    if not settings.address:
        link.symlink_to(fetch_model(settings))
        name = settings.model_name
        changes |= dict(model=str(link), served_model_name=name, revision=None, download_dir=None)
    kept = settings.model_dump(exclude=set(usual))
    return Settings.model_validate(kept | settings.worker_counts() | changes)


def _check(settings: Settings, allow_tcp: bool, outcome: Future[list[CheckResult]]) -> None:
    try:
        with contextlib.closing(Subject(settings)) as subject:
            subject.await_start()
            rows = _run_checks(subject, allow_tcp)
        outcome.set_result(rows)
    except Exception as error:
        outcome.set_exception(error)
    # To the launcher, this is Ctrl-C.
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


@contextlib.contextmanager
def _without_stdout() -> Iterator[None]:
    sys.stdout.flush()
    saved = os.dup(1)
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)
    try:
        yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)

"""Runs the service under test from this process, and the checks in a thread beside it."""

import contextlib
import os
import secrets
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Future

from baton.errors import SetupError
from baton.settings import Settings
from deploy.cli.manage import table
from deploy.cli.verify.checks import CheckResult, run_checks
from deploy.cli.verify.subject import Subject
from deploy.launch.launcher import launch


def verify(given: Settings, allow_tcp: bool) -> int:
    """Print the table, and return the exit status."""
    settings = _for_trial(given)
    outcome = Future[list[CheckResult]]()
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


def _for_trial(settings: Settings) -> Settings:
    """The same workers, on ports of their own, with every prompt split and checksummed."""
    with (
        socket.create_server(("127.0.0.1", 0)) as http,
        socket.create_server(("127.0.0.1", 0)) as grpc,
    ):
        _, port = http.getsockname()
        _, grpc_port = grpc.getsockname()
    usual = ["host", "routers", "detach", "ssl_certfile", "ssl_keyfile", "max_num_queued_reqs"]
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
    )
    kept = settings.model_dump(exclude=set(usual))
    return Settings.model_validate(kept | settings.worker_counts() | changes)


def _check(settings: Settings, allow_tcp: bool, outcome: Future[list[CheckResult]]) -> None:
    try:
        with contextlib.closing(Subject(settings)) as subject:
            subject.await_start()
            rows = run_checks(subject, allow_tcp)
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

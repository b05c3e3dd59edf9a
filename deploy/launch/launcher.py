"""`baton serve`.

    launcher (this process) -> supervisor -> driver -> Ray -> the router and the workers

The launcher holds one end of a pipe, and the service runs while it stays open. So Ctrl-C, SIGTERM
and SIGKILL all stop it the same way.
"""

import errno
import os
import signal
import socket
import subprocess
import sys
import tempfile

from baton.errors import SetupError
from baton.network import family
from baton.settings import Settings
from deploy.config import flag
from deploy.saved_keys import config_home

GRACE_SECONDS = 15  # What a stop may take beyond the drain.


def launch(settings: Settings) -> int:
    """Serve until told to stop, and return the exit status."""
    _on_stop(signal.default_int_handler)
    try:
        if not settings.address:
            check_routers(settings)
            check_ports(settings)
        return _run(with_fixed_paths(settings, on_one_machine=not settings.address))
    except KeyboardInterrupt:
        return 0


def _run(settings: Settings) -> int:
    # -P keeps the working directory, where a user may have a router.py, off the import path. In a
    # session of its own, nothing below the supervisor gets the terminal's Ctrl-C.
    python = [sys.executable, "-P", "-m"]
    grace = str(settings.drain_seconds + GRACE_SECONDS)
    supervisor = subprocess.Popen(
        [*python, "deploy.launch.supervisor", grace, *python, "deploy.launch.driver"],
        # TMPDIR moves, where `--address auto` would look for a cluster, and so may HOME.
        env={"RAY_TMPDIR": tempfile.gettempdir(), **os.environ, "XDG_CONFIG_HOME": config_home()},
        stdin=subprocess.PIPE,
        bufsize=0,
        start_new_session=True,
    )
    assert supervisor.stdin is not None
    try:
        supervisor.stdin.write(settings.model_dump_json().encode() + b"\n")
        return supervisor.wait()
    finally:
        _on_stop(lambda *_: supervisor.terminate())  # A second Ctrl-C skips the grace period.
        supervisor.stdin.close()
        supervisor.wait()


def _on_stop(handler: "signal._HANDLER") -> None:
    signal.signal(signal.SIGINT, handler)
    signal.signal(signal.SIGTERM, handler)


def check_routers(settings: Settings) -> None:
    if settings.routers > 1 and not settings.address:
        raise SetupError("--routers needs --address, since each router takes a node.")


def check_ports(settings: Settings) -> None:
    _check_port(settings.host, settings.port, "--port")
    _check_port(settings.host, settings.grpc_port, "--grpc-port")


def _check_port(host: str, port: int, option: str) -> None:
    try:
        socket.create_server((host, port), family=family(host)).close()
    except (OSError, TypeError) as error:  # TypeError: a name that can't be encoded.
        reasons = {
            errno.EADDRINUSE: f"Port {port} is in use: choose another with {option}.",
            errno.EACCES: f"Port {port} needs privileges: choose another with {option}.",
        }
        otherwise = f"--host {host} isn't an address of this machine."
        raise SetupError(reasons.get(getattr(error, "errno", 0), otherwise)) from None


def with_fixed_paths(settings: Settings, on_one_machine: bool) -> Settings:
    """Paths that hold in any working directory. On a cluster, each node reads its own files."""
    from baton.hub import pin_folder, pin_revision

    paths = {}
    for name in ("chat_template", "ssl_certfile", "ssl_keyfile", "download_dir"):
        if given := getattr(settings, name):
            paths[name] = given.expanduser().absolute()
            if on_one_machine and name != "download_dir" and not paths[name].is_file():
                raise SetupError(f"{flag(name)}: there is no file {given}.")
    settings = settings.model_copy(update=paths)
    if settings.unpinned:  # An update that keeps the model doesn't follow the hub's branch.
        return settings
    return pin_folder(settings) if on_one_machine else pin_revision(settings)

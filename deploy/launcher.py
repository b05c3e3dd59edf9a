"""`baton serve` on this machine.

    launcher (this process) -> keeper -> driver -> Ray -> the router and the workers

The launcher holds one end of a pipe, and the service runs while it stays open. So Ctrl-C, SIGTERM
and SIGKILL all stop it the same way.
"""

import errno
import signal
import socket
import subprocess
import sys

from baton.errors import SetupError
from baton.settings import Settings
from deploy.config import flag


def launch(settings: Settings) -> int:
    """Serve until told to stop, and return the exit status."""
    _on_stop(signal.default_int_handler)
    try:
        _check_port(settings.host, settings.port, "--port")
        _check_port(settings.host, settings.grpc_port, "--grpc-port")
        return _run(_with_local_paths(settings))
    except KeyboardInterrupt:
        return 0


def _run(settings: Settings) -> int:
    # -P keeps the working directory, where a user may have a router.py, off the import path. In a
    # session of its own, nothing below the keeper gets the terminal's Ctrl-C.
    python = [sys.executable, "-P", "-m"]
    command = [*python, "deploy.keeper", *python, "deploy.driver"]
    keeper = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, start_new_session=True)
    assert keeper.stdin is not None
    try:
        keeper.stdin.write(settings.model_dump_json().encode() + b"\n")
        return keeper.wait()
    finally:
        _on_stop(lambda *_: keeper.terminate())  # A second Ctrl-C skips the grace period.
        keeper.stdin.close()
        keeper.wait()


def _on_stop(handler: "signal._HANDLER") -> None:
    signal.signal(signal.SIGINT, handler)
    signal.signal(signal.SIGTERM, handler)


def _check_port(host: str, port: int, option: str) -> None:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family).close()
    except (OSError, TypeError) as error:  # TypeError: a name that can't be encoded.
        reasons = {
            errno.EADDRINUSE: f"Port {port} is in use: choose another with {option}.",
            errno.EACCES: f"Port {port} needs privileges: choose another with {option}.",
        }
        otherwise = f"--host {host} isn't an address of this machine."
        raise SetupError(reasons.get(getattr(error, "errno", 0), otherwise)) from None


def _with_local_paths(settings: Settings) -> Settings:
    """Download once, here, and give the service paths that hold in any working directory."""
    from baton.hub import fetch_model

    paths = {}
    for name in ("chat_template", "ssl_certfile", "ssl_keyfile"):
        if given := getattr(settings, name):
            paths[name] = given.expanduser().absolute()
            if not paths[name].is_file():
                raise SetupError(f"{flag(name)}: there is no file {given}.")
    name = settings.served_model_name or settings.model
    model = {"model": str(fetch_model(settings)), "served_model_name": name}
    return settings.model_copy(update=paths | model)

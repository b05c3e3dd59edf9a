"""The keys that Baton has made for a port of this machine, in files that only their user reads."""

import os
import secrets
import socket
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from baton.errors import SetupError
from baton.settings import KeyName
from deploy.config import flag, variable


def config_home() -> str:
    return os.environ.get("XDG_CONFIG_HOME") or str(Path.home() / ".config")


def path(port: int, name: KeyName) -> Path:
    return Path(config_home(), "baton", str(port), name.replace("_", "-"))


def read(port: int, name: KeyName) -> str | None:
    try:
        return path(port, name).read_text().strip()
    except OSError:
        return None


def save(port: int, name: KeyName, key: str) -> Path:
    file = path(port, name)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.parent.chmod(0o700)
        file.touch(0o600)
        if read(port, name) != key:  # A router and its command may both be saving it.
            file.write_text(key)
    except OSError as error:
        problem = f"can't save a key in {file}: {error.strerror}"
        raise SetupError(f"{problem}; give one with {flag(name)} or {variable(name)}") from None
    return file


def earlier_or_new(port: int, name: KeyName) -> str:
    """Clients keep a key across restarts."""
    return read(port, name) or secrets.token_hex(24)


def find(url: str, name: KeyName) -> str | None:
    """None unless the URL is a port of this machine, on which only this user listens."""
    try:
        parts = urlsplit(url)
        port = parts.port or (443 if parts.scheme == "https" else 80)
        if (key := read(port, name)) is None:
            return None
        for family, *_, address in socket.getaddrinfo(parts.hostname, 0):
            with socket.socket(family) as probe:
                probe.bind(address)
        return key if _listeners(port) == {os.getuid()} else None
    except (OSError, ValueError, psutil.Error):
        return None


def _listeners(port: int) -> set[int | None]:
    """Their user ids. Another user's process may be hidden."""
    sockets = [each for each in psutil.net_connections() if each.status == psutil.CONN_LISTEN]
    pids = [each.pid for each in sockets if each.laddr.port == port]
    return {pid and psutil.Process(pid).uids().real for pid in pids}

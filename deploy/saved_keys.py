"""The keys that Baton has made for a port of this machine, in files that only their user reads."""

import os
import socket
from pathlib import Path
from urllib.parse import urlsplit

from baton.errors import SetupError
from baton.settings import KeyName
from deploy.config import flag


def path(port: int, name: KeyName) -> Path:
    config = os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"
    return Path(config, "baton", str(port), name.replace("_", "-"))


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
        raise SetupError(f"{problem}; give one with {flag(name)} or BATON_{name.upper()}") from None
    return file


def find(url: str, name: KeyName) -> str | None:
    """None unless the URL is on this machine, so that a saved key goes to no other."""
    try:
        parts = urlsplit(url)
        for family, *_, address in socket.getaddrinfo(parts.hostname, 0):
            with socket.socket(family) as probe:
                probe.bind(address)
        return read(parts.port or (443 if parts.scheme == "https" else 80), name)
    except (OSError, ValueError):
        return None

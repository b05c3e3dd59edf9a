"""A running service's HTTP API, as the commands that talk to one reach it."""

import http.client
import json
import ssl
from typing import Any
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

from baton.errors import SetupError
from baton.settings import KeyName
from deploy import saved_keys
from deploy.config import flag, variable

DEFAULT_URL = "http://127.0.0.1:8000"
WILDCARDS = {"0.0.0.0": "127.0.0.1", "::": "::1"}
NETWORK_ERRORS = (OSError, ValueError, http.client.HTTPException)


class ServiceError(SetupError):
    """The service answered with an error."""


class Remote:
    def __init__(self, url: str, key: str | None = None, name: KeyName = "api_key") -> None:
        """Certificates are checked against the system's, or those in SSL_CERT_FILE."""
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        self.key = key or saved_keys.find(self.url, name)
        self._advice = f"use {flag(name)} or {variable(name)}"
        if self.key and not (self.key.isascii() and self.key.isprintable()):
            raise SetupError("A key must be printable ASCII.")
        # The service is near, and a proxy from the environment wouldn't reach it.
        self._opener = build_opener(ProxyHandler({}))

    def open(self, path: str, body: Any = None, timeout: float | None = 30) -> Any:
        """A GET, or with `body` a POST. Raises ServiceError, or one of NETWORK_ERRORS."""
        data = None if body is None else json.dumps(body).encode()
        request = Request(self.url + path, data, {"Content-Type": "application/json"})
        if self.key:  # It is for this address alone.
            request.add_unredirected_header("Authorization", f"Bearer {self.key}")
        try:
            return self._opener.open(request, timeout=timeout)
        except HTTPError as error:
            try:
                message = json.load(error)["error"]["message"]
            except (*NETWORK_ERRORS, LookupError, TypeError):
                message = f"{self.url}{path} answered {error.code} {error.reason}"
            if error.code == 401:
                message = f"the service needs its key: {self._advice}"
            raise ServiceError(message) from None

    def call(self, path: str, body: Any = None) -> Any:
        """The JSON answer. Raises SetupError."""
        try:
            with self.open(path, body) as response:
                return json.load(response)
        except NETWORK_ERRORS as error:
            raise self.unreachable(error) from None

    def unreachable(self, error: Exception) -> SetupError:
        untrusted = isinstance(getattr(error, "reason", None), ssl.SSLCertVerificationError)
        advice = "name its issuer in SSL_CERT_FILE" if untrusted else "start one with `baton serve`"
        return SetupError(f"no Baton service answers at {self.url} ({reason(error)}); {advice}")


def reason(error: Exception) -> str:
    cause = getattr(error, "reason", error)
    return " ".join(str(getattr(cause, "strerror", None) or cause).split())

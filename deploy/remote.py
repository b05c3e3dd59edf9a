"""A running service's HTTP API, as the commands that talk to one reach it."""

import http.client
import json
import ssl
from typing import Any
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

from baton.errors import SetupError

DEFAULT_URL = "http://127.0.0.1:8000"
WILDCARDS = {"0.0.0.0": "127.0.0.1", "::": "::1"}
NETWORK_ERRORS = (OSError, ValueError, http.client.HTTPException)


class ServiceError(SetupError):
    """The service answered with an error."""


class Remote:
    def __init__(self, url: str, api_key: str | None = None) -> None:
        """Certificates are checked against the system's, or those in SSL_CERT_FILE."""
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise SetupError("The API key must be printable ASCII.")
        self._api_key = api_key
        # The service is near, and a proxy from the environment wouldn't reach it.
        self._opener = build_opener(ProxyHandler({}))

    def open(self, path: str, body: Any = None, timeout: float | None = 30) -> Any:
        """A GET, or with `body` a POST. Raises ServiceError, or one of NETWORK_ERRORS."""
        data = None if body is None else json.dumps(body).encode()
        request = Request(self.url + path, data, {"Content-Type": "application/json"})
        if self._api_key:  # It is for this address alone.
            request.add_unredirected_header("Authorization", f"Bearer {self._api_key}")
        try:
            return self._opener.open(request, timeout=timeout)
        except HTTPError as error:
            try:
                message = json.load(error)["error"]["message"]
            except (*NETWORK_ERRORS, LookupError, TypeError):
                message = f"{self.url}{path} answered {error.code} {error.reason}"
            if error.code == 401:
                message = "the service needs its key: use --api-key or BATON_API_KEY"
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


def endpoint(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def reason(error: Exception) -> str:
    cause = getattr(error, "reason", error)
    return " ".join(str(getattr(cause, "strerror", None) or cause).split())

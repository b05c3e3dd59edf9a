"""A running service's HTTP API, as the commands that talk to one reach it."""

import http.client
import json
import ssl
import urllib.error
import urllib.request
from typing import Any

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
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            if not (api_key.isascii() and api_key.isprintable()):
                raise SetupError("The API key must be printable ASCII.")
            self._headers["Authorization"] = f"Bearer {api_key}"
        # The service is near, and a proxy from the environment wouldn't reach it.
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def open(self, path: str, body: Any = None, timeout: float | None = 30) -> Any:
        """A GET, or with `body` a POST. Raises ServiceError, or one of NETWORK_ERRORS."""
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data)
        for name, value in self._headers.items():
            request.add_unredirected_header(name, value)  # The key is for this address alone.
        try:
            return self._opener.open(request, timeout=timeout)
        except urllib.error.HTTPError as error:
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

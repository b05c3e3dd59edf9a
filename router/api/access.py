"""Who may call: keys, origins and TLS."""

import hmac
import ssl
from collections.abc import Mapping
from dataclasses import dataclass

from cryptography import x509
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from baton.errors import SetupError
from baton.settings import Settings
from router.protocol.errors import Forbidden, Unauthenticated

_OPEN_PATHS = ("/health", "/-/healthz", "/metrics")


def check_key(key: str | None, authorization: bytes) -> None:
    """Raises Unauthenticated. HTTP and gRPC take the same header."""
    if key and not _bears(authorization, key):
        problem = (
            "the API key is wrong" if b" " in authorization else "this service needs an API key"
        )
        raise Unauthenticated(f"{problem}; send it as 'Authorization: Bearer KEY'")


class HttpAccess:
    def __init__(self, settings: Settings, on_loopback: bool, update_key: str | None) -> None:
        self._update_key = update_key
        self._api_key, self._admin_key = settings.api_key, settings.admin_key
        self._on_loopback = on_loopback
        listed = (settings.allowed_origins or "").lower().replace(",", " ").split()
        self._origins = {origin.rstrip("/").encode() for origin in listed}

    def check(self, method: str, path: str, headers: Mapping[bytes, bytes]) -> None:
        """Raises Unauthenticated or Forbidden."""
        authorization = headers.get(b"authorization", b"")
        admin = path.startswith("/admin/")
        if path in _OPEN_PATHS or (
            admin and _bears(authorization, self._admin_key or self._update_key)
        ):
            return
        # Anthropic's clients send the key in a header of their own, and some send both.
        if b"x-api-key" in headers and not _bears(authorization, self._api_key):
            authorization = b"Bearer " + headers[b"x-api-key"]
        check_key(self._api_key, authorization)
        # Any web page can make its visitor's browser post to loopback.
        if b"origin" in headers and not self._api_key:
            if admin:
                raise Forbidden("/admin doesn't answer web pages")
            if not self._origins & {b"*", headers[b"origin"]}:
                raise Forbidden("a web page needs an API key, or its origin in --allowed-origins")
        loads_code = path.startswith("/admin/update")
        if loads_code or (admin and not self._opens_admin(reading=method in ("GET", "HEAD"))):
            raise Forbidden("this needs the admin key: use --admin-key or BATON_ADMIN_KEY")

    def with_cors(self, app: ASGIApp) -> ASGIApp:
        """Lets the allowed pages read its answers, except /admin's. A preflight bears no key."""
        if not self._origins:
            return app
        shared = CORSMiddleware(
            app,
            allow_origins=[origin.decode() for origin in self._origins],
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=["x-request-id", "request-id", "retry-after"],
        )

        async def serve(scope: Scope, receive: Receive, send: Send) -> None:
            await (app if scope["path"].startswith("/admin") else shared)(scope, receive, send)

        return serve

    def _opens_admin(self, reading: bool) -> bool:
        """To a caller who has passed the API key's check, and has no admin key."""
        if self._api_key:
            return reading
        return self._on_loopback and (reading or not self._admin_key)


def _bears(authorization: bytes, key: str | None) -> bool:
    scheme, _, given = authorization.partition(b" ")
    if key is None or scheme.lower() != b"bearer":
        return False
    return hmac.compare_digest(given.strip(), key.encode())


@dataclass(frozen=True, slots=True)
class Certificate:
    """In both forms: HTTP takes the context, and gRPC the PEM texts."""

    context: ssl.SSLContext
    chain: bytes
    key: bytes
    expires_at: float
    """The Unix time at which the first of the chain's certificates expires."""


def load_certificate(settings: Settings) -> Certificate | None:
    """Raises SetupError."""
    if (chain := settings.ssl_certfile) is None:
        return None
    key = settings.ssl_keyfile or chain
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)

    def refuse_password() -> str:  # OpenSSL would ask at the terminal.
        raise SetupError(f"the private key in {key} is encrypted; give it without a password")

    try:
        chain_pem, key_pem = chain.read_bytes(), key.read_bytes()
        context.load_cert_chain(chain, key, refuse_password)
        ends = [each.not_valid_after_utc for each in x509.load_pem_x509_certificates(chain_pem)]
    except (ssl.SSLError, ValueError):
        raise SetupError(
            f"can't use TLS: --ssl-certfile {chain} must hold a PEM certificate, "
            f"and --ssl-keyfile {key} the private key that matches it"
        ) from None
    except OSError as error:
        raise SetupError(f"can't read {error.filename} for TLS: {error.strerror}") from None
    return Certificate(context, chain_pem, key_pem, min(ends).timestamp())

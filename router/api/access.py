"""API keys and TLS."""

import hmac
import ssl
from dataclasses import dataclass

from baton.errors import SetupError
from baton.settings import Settings
from router.protocol.errors import Unauthenticated


def check_key(key: str | None, authorization: bytes) -> None:
    """Raises Unauthenticated. HTTP and gRPC take the same header."""
    scheme, _, given = authorization.partition(b" ")
    is_bearer = scheme.lower() == b"bearer"
    if key and not (is_bearer and hmac.compare_digest(given.strip(), key.encode())):
        problem = "the API key is wrong" if given else "this service needs an API key"
        raise Unauthenticated(f"{problem}; send it as 'Authorization: Bearer KEY'")


@dataclass(frozen=True, slots=True)
class Certificate:
    """In both forms: HTTP takes the context, and gRPC the PEM texts."""

    context: ssl.SSLContext
    chain: bytes
    key: bytes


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
    except ssl.SSLError:
        raise SetupError(
            f"can't use TLS: --ssl-certfile {chain} must hold a PEM certificate, "
            f"and --ssl-keyfile {key} the private key that matches it"
        ) from None
    except OSError as error:
        raise SetupError(f"can't read {error.filename} for TLS: {error.strerror}") from None
    return Certificate(context, chain_pem, key_pem)

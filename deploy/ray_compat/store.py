"""What a service's replicas share, in Ray's own store: it outlives them, and needs Ray's token.

    secret                       What the workers ask of their callers.
    worker/ID                    A worker's address, and the model that it holds.
    gang/ID                      The replicas that are a worker's ranks, if it has several.
    rendezvous/ID                Where its first rank waits for the others, and the folder it loads.
    version/ID                   The version of the settings that it loads.
    waiting/ID                   Set if it began during an update, and had to be told that.
    replace/ID                   "soon" once that is asked for, then "now".
    GENERATION/keys/given/KEY    The API key or admin key that the command was given.
    GENERATION/keys/spare/KEY    What the command has for a router that finds none.
    GENERATION/keys/made/KEY     What the first such router took.
    GENERATION/keys/update       The admin key of a service that needs one only for updates.
    GENERATION/up                Set once every worker first came up.
    GENERATION/pinned/POOL       The size that `baton scale` left.
    GENERATION/auto/POOL         The autoscaler's size.
    GENERATION/flipped           The workers that decode has gained by flips, and the latest named.
    GENERATION/update            The latest update, and how far it is.
    GENERATION/request/N         What update N was asked to do.
    GENERATION/cancel/N          Set by a rollback while it runs.
    GENERATION/settings/N        Version N, resolved.
    GENERATION/failure/N         Why a worker or router couldn't load it.
    GENERATION/report/N/ROUTER   The versions that a router serves during it, and their requests.

Each deployment of a service is a new generation, so it starts from its own settings.
"""

import asyncio
import secrets
from typing import Any

from ray.experimental.internal_kv import internal_kv_get_gcs_client

TIMEOUT_SECONDS = 10


def key_prefix(generation: str) -> str:
    return f"{generation}/keys/"


class Store:
    def __init__(self, service: str) -> None:
        self._gcs = internal_kv_get_gcs_client()
        self._options = {"namespace": b"baton", "timeout": TIMEOUT_SECONDS}
        self._prefix = service.encode().hex().encode() + b"/"
        self.dirty = False
        """Set by each write through this object."""

    async def secret(self) -> str:
        return await self.set_once("secret", secrets.token_hex(32))

    async def set_once(self, key: str, value: str) -> str:
        """The value of the first replica to ask."""
        await self.put(key, value, overwrite=False)
        first = await self.get(key)
        assert first
        return first

    async def get(self, key: str) -> str | None:
        value = await self._call("get", self._full(key))
        return None if value is None else value.decode()

    async def under(self, prefix: str = "") -> dict[str, str]:
        """The values whose keys start with `prefix`, by the rest of the key."""
        start = self._full(prefix)
        keys = await self._call("keys", start)
        found = await self._call("multi_get", keys) if keys else {}
        return {key.removeprefix(start).decode(): value.decode() for key, value in found.items()}

    async def put(self, key: str, value: object, overwrite: bool = True) -> None:
        await self._call("put", self._full(key), str(value).encode(), overwrite)
        self.dirty = True

    async def delete(self, key: str) -> None:
        """A key that ends in a slash stands for all that are under it."""
        await self._call("del", self._full(key), key.endswith("/"))
        self.dirty = True

    async def _call(self, verb: str, *arguments: object) -> Any:
        method = getattr(self._gcs, f"async_internal_kv_{verb}")
        # Ray prints an AssertionError when the answer to a cancelled call arrives.
        return await asyncio.shield(method(*arguments, **self._options))

    def _full(self, key: str) -> bytes:
        return self._prefix + key.encode()

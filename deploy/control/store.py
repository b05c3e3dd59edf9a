"""What a service's replicas share, in Ray's own store: it outlives them, and needs Ray's token.

    secret                     What the workers ask of their callers.
    worker/ID                  A worker's address, and the model that it holds.
    gang/ID                    The replicas that are a worker's ranks, if it has several.
    muster/ID                  Where its first rank waits for the others.
    replace/ID                 "soon" once that is asked for, then "now".
    GENERATION/up              Set once every worker first came up.
    GENERATION/pinned/ROLE     The count from `baton scale`.
    GENERATION/auto/ROLE       The autoscaler's count.

Each deployment of a service is a new generation, so it starts from its own settings.
"""

import secrets

from ray.experimental.internal_kv import internal_kv_get_gcs_client

TIMEOUT_SECONDS = 10


class Store:
    def __init__(self, service: str) -> None:
        self._gcs = internal_kv_get_gcs_client()
        self._options = {"namespace": b"baton", "timeout": TIMEOUT_SECONDS}
        self._prefix = service.encode().hex().encode() + b"/"

    async def secret(self) -> str:
        """The first replica to ask makes it."""
        await self.put("secret", secrets.token_hex(32), overwrite=False)
        secret = await self.get("secret")
        assert secret
        return secret

    async def get(self, key: str) -> str | None:
        value = await self._gcs.async_internal_kv_get(self._full(key), **self._options)
        return None if value is None else value.decode()

    async def under(self, folder: str) -> dict[str, str]:
        """The values whose keys start with `folder/`, by the rest of the key."""
        prefix = self._full(f"{folder}/")
        keys = await self._gcs.async_internal_kv_keys(prefix, **self._options)
        found = await self._gcs.async_internal_kv_multi_get(keys, **self._options) if keys else {}
        return {key.removeprefix(prefix).decode(): value.decode() for key, value in found.items()}

    async def put(self, key: str, value: object, overwrite: bool = True) -> None:
        data = str(value).encode()
        await self._gcs.async_internal_kv_put(self._full(key), data, overwrite, **self._options)

    async def delete(self, key: str) -> None:
        await self._gcs.async_internal_kv_del(self._full(key), False, **self._options)

    def _full(self, key: str) -> bytes:
        return self._prefix + key.encode()

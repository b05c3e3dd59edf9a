"""How a router comes by its keys. They are never its arguments, which Serve logs and shows."""

import os
import secrets

from baton.settings import KeyName, Settings
from deploy import saved_keys
from deploy.ray_compat.store import Store
from router.api.access import is_loopback


async def with_keys(settings: Settings, store: Store, generation: str) -> Settings:
    """Each key is the command's, or this node's, or one that the first router makes."""

    async def key(name: KeyName, make: bool) -> str | None:
        given = await store.get(f"{generation}/given/{name}")
        given = given or os.environ.get(f"BATON_{name.upper()}")
        if given or not make:
            return given or None
        earlier = saved_keys.read(settings.port, name)  # Clients keep it across restarts.
        made = await store.set_once(f"{generation}/made/{name}", earlier or secrets.token_hex(24))
        saved_keys.save(settings.port, name, made)
        return made

    # Nobody would learn of an API key that was made for a Serve config.
    has_command = await store.get(f"{generation}/command") is not None
    needs_key = not (settings.no_api_key or is_loopback(settings.host))
    api_key = await key("api_key", make=needs_key and has_command)
    admin_key = await key("admin_key", make=api_key is not None)
    return settings.model_copy(update={"api_key": api_key, "admin_key": admin_key})

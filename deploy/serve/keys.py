"""How a router comes by its keys. They are never its arguments, which Serve logs and shows."""

import asyncio
import contextlib
import ipaddress
import logging
import os
import socket

from ray.exceptions import RayError

from baton.errors import SetupError
from baton.settings import KeyName, Settings
from deploy import saved_keys
from deploy.config import validated, variable
from deploy.ray_compat.controller import TIMEOUT_SECONDS, Controller
from deploy.ray_compat.store import Store, key_prefix

logger = logging.getLogger(__name__)


async def with_keys(settings: Settings, store: Store, generation: str) -> Settings:
    """Each key was given to the command, or to this node, or else is made. Raises SetupError."""
    folder = key_prefix(generation)
    stored = await store.under(folder)

    async def key(name: KeyName, make: bool) -> str | None:
        given = stored.get(f"given/{name}") or os.environ.get(variable(name))
        if given or not make:
            return given or None
        spare = stored.get(f"spare/{name}") or saved_keys.earlier_or_new(settings.port, name)
        made = await store.set_once(f"{folder}made/{name}", spare)
        saved_keys.save(settings.port, name, made)
        return made

    # Only a command leaves a spare. Nobody would learn of an API key made for a Serve config.
    may_make = "spare/api_key" in stored and not settings.no_api_key
    api_key = await key("api_key", make=may_make and is_beyond_loopback(settings.host))
    admin_key = await key("admin_key", make=api_key is not None)
    values = settings.model_dump() | {"api_key": api_key, "admin_key": admin_key}
    return validated(values, (), "this node")


async def update_key(settings: Settings, store: Store, generation: str) -> str | None:
    """An update can load code, so a service with no admin key gets one for that alone."""
    if settings.admin_key:
        return None
    folder = key_prefix(generation)
    spare = await store.get(f"{folder}spare/admin_key")
    spare = spare or saved_keys.earlier_or_new(settings.port, "admin_key")
    key = await store.set_once(f"{folder}update", spare)
    try:
        saved_keys.save(settings.port, "admin_key", key)
    except SetupError as error:
        logger.warning("`baton update` won't work: %s", error)
    return key


async def delete_keys_if_ended(controller: Controller, store: Store, generation: str) -> None:
    """For a router that is stopping. After `serve shutdown`, nobody else is left to do it."""
    with contextlib.suppress(RayError, TimeoutError):
        status = await asyncio.wait_for(asyncio.to_thread(controller.status), TIMEOUT_SECONDS)
        if status.ended:
            await store.delete(key_prefix(generation))


def is_beyond_loopback(host: str) -> bool:
    try:
        found = socket.getaddrinfo(host, None)
    except (OSError, UnicodeError):
        return False  # The router says why it can't listen, or that it has no key.
    return not all(ipaddress.ip_address(ip).is_loopback for *_, (ip, *_) in found)

"""Which settings a service runs, as Ray's store has it. Only the leader writes the `Update`."""

import asyncio
import json
from typing import Literal

from pydantic import BaseModel

from baton.settings import RoleName, Settings
from deploy.ray_compat.store import Store

POLL_SECONDS = 0.25


def worker_entry(settings: Settings, generation: str, address: str) -> str:
    return json.dumps({"address": address, "generation": generation, "model": model_of(settings)})


def model_of(settings: Settings) -> str:
    return f"{settings.model}@{settings.revision}"


class UpdateRequest(BaseModel):
    id: str
    settings: Settings
    directory: str | None
    """That relative paths start from."""
    summary: str
    dry_run: bool
    spares: bool


class Update(BaseModel):
    """The latest update. A service starts with version 0, and update N makes version N."""

    number: int = 0
    stage: Literal["checking", "replacing", "over"] = "over"
    version: int = 0
    """That the workers should have. After a failure it is the old one again."""
    leaving: int | None = None
    """The version whose workers are being replaced."""
    previous: int | None = None
    """What a rollback returns to."""
    open: list[int] = [0]
    """The versions that take new requests."""
    spares: dict[RoleName, int] = {}
    """For each pool. Negative if not all of its own workers have a node."""
    assigned: list[str] = []
    """The workers that were told to load `version`."""
    proven: list[str] = []
    failure: str | None = None
    stranded: bool = False
    """Going back has failed too."""
    progress: list[str] = []
    outcomes: dict[str, int] = {"done": 0, "failed": 0}
    """Of all updates so far."""


class RouterReport(BaseModel):
    open: list[int]
    requests: dict[int, int]
    """By version."""


class UpdateStore:
    def __init__(self, store: Store, generation: str, first: Settings) -> None:
        self.store, self.generation = store, generation
        self._prefix, self._first = f"{generation}/", first

    async def get(self, key: str) -> str | None:
        return await self.store.get(self._prefix + key)

    async def put(self, key: str, value: BaseModel) -> None:
        await self.store.put(self._prefix + key, value.model_dump_json())

    async def set_once(self, key: str, value: str) -> str:
        return await self.store.set_once(self._prefix + key, value)

    async def latest(self) -> Update:
        return Update.model_validate_json(await self.get("update") or "{}")

    async def settings(self, version: int) -> Settings:
        """Without the keys."""
        stored = version and await self.get(f"settings/{version}")
        return Settings.model_validate_json(stored) if stored else self._first

    async def version_of(self, worker: str) -> int:
        """For a worker that is starting. During an update it waits to be told."""
        while (version := await self.store.get(f"version/{worker}")) is None:
            update = await self.latest()
            if update.leaving is None:
                await self.store.put(f"version/{worker}", update.version, overwrite=False)
            else:
                await self.store.put(f"waiting/{worker}", "", overwrite=False)
                await asyncio.sleep(POLL_SECONDS)
        return int(version)

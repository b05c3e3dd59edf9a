"""Every router's part in an update: it reads the new tokenizer, and serves the open versions."""

import asyncio

from baton.hub import fetch_tokenizer
from deploy.control.update_state import RouterReport, Update, UpdateStore
from deploy.failures import one_line
from router.server import Router


class UpdateFollower:
    def __init__(self, router: Router, router_id: str, updates: UpdateStore) -> None:
        self._router, self._id, self._updates = router, router_id, updates
        self._loading: dict[int, asyncio.Task[None]] = {}
        self.is_current = True

    async def follow(self, update: Update) -> None:
        versions = self._router.versions
        needed = {update.version, *update.open}
        for version in needed - versions.loaders.keys() - self._loading.keys():
            self._loading[version] = asyncio.create_task(self._load(version))
        self.is_current = needed <= versions.loaders.keys()
        updating = update.leaving is not None
        if set(update.open) <= versions.loaders.keys():  # Until then, it serves as before.
            main = (
                update.version if update.version in update.open else max(update.open, default=None)
            )
            versions.serve(versions.main if main is None else main, update.open, updating)
        if updating:
            report = RouterReport(open=versions.open, requests=self._router.fleet.requests_of)
            await self._updates.put(f"report/{update.number}/{self._id}", report)

    async def _load(self, version: int) -> None:
        try:
            keys = self._router.fleet.settings.secrets()
            settings = (await self._updates.settings(version)).model_copy(update=keys)
            folder = await asyncio.to_thread(fetch_tokenizer, settings)
            await self._router.versions.load(version, folder, settings)
        except Exception as error:
            cause = f"{self._id} can't serve it: {one_line(error)}"
            await self._updates.set_once(f"failure/{version}", cause)
        finally:
            del self._loading[version]

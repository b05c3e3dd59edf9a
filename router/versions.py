"""The versions of the service's settings that this router serves: one, or two during an update."""

import asyncio
from collections.abc import Collection
from pathlib import Path

from baton.settings import Settings
from router.assets import AssetLoader, ModelAssets
from router.dispatch.fleet import Fleet
from router.protocol.errors import UnknownModel


class Versions:
    def __init__(self, fleet: Fleet) -> None:
        self.loaders: dict[int, AssetLoader] = {}
        self.open: list[int] = []
        """Those that take new requests."""
        self._fleet = fleet
        self._updating = False

    async def load(self, version: int, folder: Path, settings: Settings) -> None:
        """Raises SetupError."""
        assets = await asyncio.to_thread(ModelAssets.load, folder, settings, version)
        self.loaders[version] = AssetLoader(folder, settings, assets, self._fleet, self._announce)

    def serve(self, main: int, open_versions: Collection[int], updating: bool) -> None:
        """`main` names the model. Outside an update, the other versions are dropped."""
        self.main, self._updating = main, updating
        self.open = sorted(open_versions)
        self._fleet.settings = self._main.settings
        if not updating:
            for version in self.loaders.keys() - {main}:
                self.loaders.pop(version).close()
        self._announce()

    def close(self) -> None:
        for loader in self.loaders.values():
            loader.close()

    @property
    def _main(self) -> AssetLoader:
        return self.loaders[self.main]

    @property
    def latest(self) -> ModelAssets:
        """The main version's."""
        return self._main.latest

    def named(self, model: str | None) -> list[AssetLoader]:
        """The open versions that answer to it. Raises UnknownModel."""
        loaders = [self.loaders[version] for version in self.open]
        known = {name for each in (self._main, *loaders) for name in each.latest.names}
        if model and model not in known:
            problem = f"the model served here is {self.latest.names[0]!r}, not {model!r}"
            raise UnknownModel("model", problem)
        return [each for each in loaders if not model or model in each.latest.names]

    async def current(self, model: str | None) -> ModelAssets:
        """For a new request, which keeps them to its end. Raises UnknownModel."""
        if self._updating:
            await self._fleet.until(lambda: not self._updating or bool(self._able(model)))
            if able := self._able(model):
                return await min(able, key=self._load).current()
        self.named(model)
        return await self._main.current()

    def _able(self, model: str | None) -> list[AssetLoader]:
        return [each for each in self.named(model) if self._fleet.decoders_of(each.latest.source)]

    def _load(self, loader: AssetLoader) -> tuple[float, bool]:
        """Requests for each decode worker. The main version wins a tie."""
        links = self._fleet.decoders_of(source := loader.latest.source)
        return self._fleet.requests_of[source.version] / len(links), loader is not self._main

    def _announce(self) -> None:
        sources = [self.loaders[version].latest.source for version in self.open]
        self._fleet.set_sources(sources, self._updating)

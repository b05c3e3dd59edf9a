"""The parts of a checkpoint that the router reads, kept in step with its workers' model."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from baton.errors import SetupError
from baton.settings import Settings
from baton.vocabulary import vocabulary_hash
from router.dispatch.fleet import Fleet
from router.dispatch.selection import PromptSource
from router.protocol.defaults import Defaults, load_defaults
from router.text.infill import Infill
from router.text.template import Template
from router.text.tokenizer import Tokenizer, load_tokenizer

logger = logging.getLogger(__name__)

RETRY_SECONDS = 2.0


@dataclass(frozen=True, slots=True)
class ModelAssets:
    tokenizer: Tokenizer
    source: PromptSource
    names: tuple[str, ...]
    """That clients may ask for. Answers have the first."""
    template: Template
    infill: Infill
    defaults: Defaults

    @classmethod
    def load(cls, folder: Path, settings: Settings, version: int = 0) -> Self:
        """Blocks. Raises SetupError."""
        folder = folder.resolve()  # Once, since it may be a link that is about to move.
        tokenizer_hash = vocabulary_hash(folder)
        tokenizer = load_tokenizer(folder, settings.chat_template, settings.trust_remote_code)
        template = Template(tokenizer, settings.tool_call_parser, settings.reasoning_parser)
        defaults = load_defaults(
            folder, tokenizer.end_token, settings.ignore_generation_config, template.end_tokens
        )
        if vocabulary_hash(folder) != tokenizer_hash:
            raise SetupError(f"the tokenizer in {folder} changed while it was being read")
        names = (settings.model_name, *settings.model_aliases)
        source = PromptSource(tokenizer_hash, version)
        return cls(tokenizer, source, names, template, Infill(tokenizer), defaults)


class AssetLoader:
    """Reads the folder again when all of a version's decode workers have another model."""

    def __init__(
        self,
        folder: Path,
        settings: Settings,
        assets: ModelAssets,
        fleet: Fleet,
        on_reload: Callable[[], None],
    ) -> None:
        self.settings, self.latest = settings, assets
        self._folder, self._fleet, self._on_reload = folder, fleet, on_reload
        self._version = assets.source.version
        self._model: tuple[str, str] | None = None
        self._due, self._fresh = asyncio.Event(), asyncio.Event()
        self._fresh.set()
        self._running = asyncio.create_task(self._run())
        fleet.watchers.append(self._follow)
        self._follow()

    def close(self) -> None:
        self._fleet.watchers.remove(self._follow)
        self._running.cancel()
        self._fresh.set()

    async def current(self) -> ModelAssets:
        """For a new request, which keeps them to its end."""
        await self._fresh.wait()
        return self.latest

    async def _run(self) -> None:
        reported = None
        while await self._due.wait():
            self._due.clear()
            try:
                self.latest = await asyncio.to_thread(self._load)
                self._on_reload()
                reported = None
            except (SetupError, OSError) as error:  # The folder may be on its way.
                if reported != (reported := str(error)):
                    logger.warning("Can't read the workers' model yet: %s", error)
                asyncio.get_running_loop().call_later(RETRY_SECONDS, self._due.set)
            if not self._due.is_set():
                self._fresh.set()

    def _load(self) -> ModelAssets:
        assert self._model is not None
        _, tokenizer = self._model
        if tokenizer not in ("", vocabulary_hash(self._folder)):
            raise SetupError(f"{self._folder} has another tokenizer")
        return ModelAssets.load(self._folder, self.settings, self._version)

    def _follow(self) -> None:
        workers = [link.worker for link in self._fleet.in_service_of(self._version)]
        models = {(worker.identity, worker.tokenizer) for worker in workers}
        if len(models) != 1 or self._model in models:
            return
        earlier, (self._model,) = self._model, models
        if earlier or workers[0].tokenizer not in ("", self.latest.source.tokenizer):
            self._due.set()
            self._fresh.clear()

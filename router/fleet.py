"""Which workers are in service, and which of them gets the next request."""

import asyncio
import itertools
import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from baton.settings import RoleName
from router.errors import Unavailable
from router.link import Link

logger = logging.getLogger(__name__)

SILENCE_SECONDS = 10.0
"""How long an unlisted worker may say nothing before its requests are given up. A machine that
loses power closes no connection."""


@dataclass(slots=True)
class Member:
    link: Link
    task: asyncio.Task[None]
    in_service: bool = True
    last_turn: int = 0


class Fleet:
    def __init__(self, prefill: int, decode: int) -> None:
        self.changed = asyncio.Event()
        self._expected: dict[RoleName, int] = {"prefill": prefill, "decode": decode}
        self._came_up = False
        self._members: dict[str, Member] = {}
        self._turns = itertools.count(1)
        self._updating = asyncio.Lock()

    @property
    def ready(self) -> bool:
        return self._came_up and self.has("decode")

    @property
    def members(self) -> list[Member]:
        return list(self._members.values())

    def has(self, role: RoleName) -> bool:
        return bool(self._serving(role))

    def limits(self) -> tuple[int, int]:
        """The context length and vocabulary size that hold on every decode worker."""
        workers = [member.link.worker for member in self._decoders()]
        return min(w.max_model_len for w in workers), min(w.vocab_size for w in workers)

    def pick_decode(self) -> Link:
        """A decode step's cost follows its rows first, and their lengths second."""
        return self._pick(self._decoders(), lambda link: (link.requests, link.prompt_tokens))

    def pick_prefill(self) -> Link | None:
        members = self._serving("prefill")
        return self._pick(members, lambda link: (link.prompt_tokens,)) if members else None

    async def set_workers(self, addresses: Iterable[str]) -> None:
        """Link the new workers. An unlisted one takes no more requests, but may finish its own."""
        listed = set(addresses)
        async with self._updating:
            for address, member in self._members.items():
                member.in_service = address in listed
                silent = time.monotonic() - member.link.heard_at > SILENCE_SECONDS
                if member.in_service:
                    member.link.heard_at = time.monotonic()
                elif silent or not member.link.requests:
                    member.task.cancel()
            await asyncio.gather(*map(self._join, listed - self._members.keys()))
            self._came_up |= all(
                len(self._serving(role)) >= count for role, count in self._expected.items()
            )
            self.changed.set()

    async def close(self) -> None:
        async with self._updating:
            tasks = [member.task for member in self._members.values()]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _join(self, address: str) -> None:
        link = await Link.connect(address)
        if link is None:
            return

        def leave() -> None:
            if self._members.pop(address).in_service and not task.cancelling():
                logger.warning("Lost the link to %s worker %s", link.worker.role, link.worker.id)
            self.changed.set()

        task = asyncio.create_task(link.run(on_break=leave))
        self._members[address] = Member(link, task)

    def _serving(self, role: RoleName) -> list[Member]:
        return [m for m in self._members.values() if m.in_service and m.link.worker.role == role]

    def _decoders(self) -> list[Member]:
        if members := self._serving("decode"):
            return members
        raise Unavailable("no decode worker is in service")

    def _pick(self, members: list[Member], load: Callable[[Link], tuple[int, ...]]) -> Link:
        chosen = min(members, key=lambda member: (load(member.link), member.last_turn))
        chosen.last_turn = next(self._turns)
        return chosen.link

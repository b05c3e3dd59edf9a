"""The leader's part in an update: it checks the settings, and carries out each step of the plan."""

import asyncio
import json
import logging
import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from typing import Any

from baton.errors import SetupError
from baton.settings import Settings
from deploy.control.snapshot import PoolMember, Snapshot
from deploy.control.update_plan import OldVersion, UpdateStep, describe_cost, next_update_step
from deploy.control.update_state import RouterReport, Update, UpdateRequest, UpdateStore
from deploy.ray_compat.controller import Controller, spare_workers
from router.dispatch.trial import try_workers
from router.server import Router

logger = logging.getLogger(__name__)
PLACEMENT_SECONDS = 60
_TRIAL_TEXT = "Is this worker well?"
_TRIAL_TOKENS = 48  # More than a decode worker would compute for itself.


class Updater:
    def __init__(self, router: Router, updates: UpdateStore, controller: Controller) -> None:
        self._router, self._fleet = router, router.fleet
        self._store, self._updates, self._controller = updates.store, updates, controller
        self._job: tuple[object, asyncio.Task[Any]] | None = None
        self._old_idle_since = 0.0
        self._pending_since: dict[str, float] = {}

    async def advance(self, snapshot: Snapshot) -> bool:
        """Returns whether an update has the workers to itself."""
        update = snapshot.update.model_copy(deep=True)
        next_request = f"{self._updates.generation}/request/{update.number + 1}"
        if update.stage == "over" and next_request in snapshot.stored:
            update = Update(
                number=update.number + 1,
                stage="checking",
                **update.model_dump(include={"version", "previous", "open", "outcomes"}),
            )
        if update.stage == "checking":
            await self._check(update, snapshot)
        elif update.stage == "replacing":
            await self._replace(update, snapshot)
        if update != snapshot.update:
            await self._updates.put("update", update)
        return "replacing" in (update.stage, snapshot.update.stage)

    async def _check(self, update: Update, snapshot: Snapshot) -> None:
        stored = await self._updates.get(f"request/{update.number}")
        request = UpdateRequest.model_validate_json(stored or "")
        _say(update, request.summary, "Checking the settings, and fetching the model if need be.")
        try:
            if reason := await self._updates.get(f"cancel/{update.number}"):
                raise SetupError(reason)
            if not (job := self._run_once(update.number, lambda: _check_settings(request))):
                return
            settings, room = job.result()
        except (SetupError, OSError) as error:
            update.failure = str(error)
            self._end(update, None if request.dry_run else "failed")
            return
        most = snapshot.sizes if request.spares else dict.fromkeys(snapshot.sizes, 0)
        spares = await asyncio.to_thread(spare_workers, snapshot.pools, most, room)
        _say(update, describe_cost(snapshot.sizes, spares))
        if request.dry_run:
            self._end(update, None)
            return
        await self._updates.put(f"settings/{update.number}", settings)
        update.stage, update.spares = "replacing", spares
        update.version, update.leaving = update.number, update.version

    async def _replace(self, update: Update, snapshot: Snapshot) -> None:
        members = snapshot.members(self._fleet)
        await self._meet_failure(update, members)
        if update.version != snapshot.update.version:
            self._drop_job()
            return
        self._forgo_unplaced(update, snapshot)
        use = await self._old_version(update, snapshot)
        step = next_update_step(update, members, snapshot.sizes, use)
        if step.finish and not (update.failure or update.proven):
            go_back(update, "No node has room for a new worker.")
            return
        for pool, deployment in snapshot.pools.items():
            count = snapshot.sizes[pool] + (0 if step.finish else update.spares.get(pool, 0))
            if count != deployment.target:
                await self._controller.scale(pool, count * deployment.ranks)
        await self._take(step, update)
        if step.close and use.has_requests and not use.is_open:
            _say(update, "Waiting for the requests that began on the old workers.")
        # A spare that still waits would begin to load.
        if step.finish and (update.failure or len(members) <= sum(snapshot.sizes.values())):
            if not update.failure:
                update.previous = update.leaving
            update.leaving, update.open = None, [update.version]
            await self._store.delete(f"{self._updates.generation}/report/")
            self._end(update, "failed" if update.failure else "done")

    async def _take(self, step: UpdateStep, update: Update) -> None:
        for worker, version in step.assign.items():
            await self._store.put(f"version/{worker}", version, overwrite=False)
            _say(update, f"Starting {worker} with version {version}.")
            if version == update.version:
                update.assigned.append(worker)
        if step.flip_to_decode:
            _say(update, f"{step.flip_to_decode} decodes for now.")
            await self._fleet.flip(step.flip_to_decode, "decode")
        if step.prove:
            self._prove(update, step.prove)
        for worker in step.retire:
            _say(update, f"Draining {worker}.")
            await self._store.put(f"replace/{worker}", "now")
        if step.close:
            update.open = [version for version in update.open if version != update.leaving]

    def _prove(self, update: Update, workers: Sequence[str]) -> None:
        if not (loader := self._router.versions.loaders.get(update.version)):
            return
        tokens = loader.latest.tokenizer.encode_prompt(_TRIAL_TEXT)
        length = loader.settings.local_prefill_tokens + _TRIAL_TOKENS
        trial = partial(try_workers, self._fleet, update.version, workers, tokens, length)
        if not (job := self._run_once((update.version, *workers), trial)):
            return
        if error := job.exception():
            go_back(update, f"The new workers failed a trial request: {error}.")
            return
        _say(update, f"A trial request passed on {', '.join(workers)}.")
        update.proven += workers
        update.open = sorted({*update.open, update.version})

    async def _meet_failure(self, update: Update, members: Sequence[PoolMember]) -> None:
        alive = {each.id for each in members}
        lost = set(update.assigned) - alive - set(update.proven)
        cause = await self._updates.get(f"failure/{update.version}")
        if lost:
            cause = cause or f"{min(lost)} died while starting: it crashed, or ran out of memory."
        if not update.failure:
            if reason := await self._updates.get(f"cancel/{update.number}") or cause:
                go_back(update, reason)
        elif lost:  # Neither version starts. The one with more workers left stays.
            serving = Counter(each.version for each in members if each.state == "serving")
            if not update.stranded:
                update.failure += f" Nor does version {update.version} start again: {cause}"
            update.stranded, update.assigned = True, []
            if serving[update.leaving] > serving[update.version]:
                go_back(update, update.failure)
            elif self._fleet.in_service_of(update.version):
                update.open = [update.version]

    def _forgo_unplaced(self, update: Update, snapshot: Snapshot) -> None:
        """Room that is lost, or never was there, mustn't hold the update for ever."""
        now = time.monotonic()
        for pool, deployment in snapshot.pools.items():
            if not deployment.ids("pending"):
                self._pending_since.pop(pool, None)
            elif now - self._pending_since.setdefault(pool, now) > PLACEMENT_SECONDS:
                del self._pending_since[pool]
                placed = sum(each.state != "pending" for each in deployment.replicas)
                update.spares[pool] = placed - snapshot.sizes[pool]
                _say(update, f"No node has room for another {pool} worker: going on with {placed}.")

    async def _old_version(self, update: Update, snapshot: Snapshot) -> OldVersion:
        assert update.leaving is not None
        is_open, requests = update.leaving in update.open, 0
        for router in snapshot.routers.ids("running"):
            if stored := await self._updates.get(f"report/{update.number}/{router}"):
                report = RouterReport.model_validate_json(stored)
                requests += report.requests.get(update.leaving, 0)
            is_open |= not stored or update.leaving in report.open
        # A client that has stopped reading holds no worker, and mustn't hold the update for ever.
        links = self._fleet.in_service_of(update.leaving)
        busy = any(link.status.waiting + link.status.running for link in links)
        if is_open or busy or not links or not self._old_idle_since:
            self._old_idle_since = time.monotonic()
        stalled = time.monotonic() - self._old_idle_since > self._fleet.settings.drain_seconds
        return OldVersion(is_open, has_requests=requests > 0 and not stalled)

    def _run_once(
        self, key: object, work: Callable[[], Coroutine[Any, Any, Any]]
    ) -> asyncio.Task[Any] | None:
        """Slow work runs beside the leader's loop. Returns its task once that is done."""
        if self._job is None or self._job[0] != key:
            self._drop_job()
            self._job = key, asyncio.create_task(work())
        if not (task := self._job[1]).done():
            return None
        self._job = None
        return task

    def _drop_job(self) -> None:
        if self._job:
            self._job[1].cancel()
        self._job = None

    def _end(self, update: Update, outcome: str | None) -> None:
        self._drop_job()
        update.stage = "over"
        if outcome:
            update.outcomes[outcome] += 1
        logger.info("Update %d is over: %s", update.number, update.failure or "it is done.")


def go_back(update: Update, reason: str) -> None:
    """The same plan, with the two versions exchanged."""
    assert update.leaving is not None
    update.version, update.leaving = update.leaving, update.version
    update.failure, update.assigned = reason, []
    update.open = sorted({*update.open, update.version})
    _say(update, f"Going back to version {update.version}.")


def _say(update: Update, *lines: str) -> None:
    for line in lines:
        if line not in update.progress:
            logger.info("Update %d: %s", update.number, line)
            update.progress.append(line)


async def _check_settings(request: UpdateRequest) -> tuple[Settings, int | None]:
    """The resolved settings, and for how many spare workers a CPU has memory, if that is known."""
    directory = request.directory if os.path.isdir(request.directory or "") else None
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "deploy.launch.check_update"),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        cwd=directory,
    )
    try:
        output, _ = await process.communicate(request.settings.model_dump_json().encode())
    finally:
        if process.returncode is None:
            process.kill()
    if process.returncode:
        raise SetupError("The check of the settings crashed, or ran out of memory.")
    answer = json.loads(output.splitlines()[-1])
    if "error" in answer:
        raise SetupError(answer["error"])
    return Settings(**answer["settings"]), answer["room"]

"""Telling a worker that is stuck from one that is only busy. Routers notice one that is silent."""

import asyncio
import itertools
import math
from collections.abc import Callable

import psutil

from baton.engine.engine import Engine
from baton.engine.executor import Executor, RankLost
from baton.engine.lockstep import Heartbeat
from baton.worker.loop import StepLoop
from baton.worker.wire import HEARTBEAT_SECONDS

_LONGEST_STEP = 60
"""In multiples of the patience. Past this even a step that computes is taken to be looping."""


class Stuck(RuntimeError):
    pass


def _step_seconds(engine: Engine) -> list[float]:
    """A group's step waits while another group computes."""
    beats = engine.lockstep.beats if engine.lockstep and engine.model.expert_counts else []
    return [engine.step_thread_seconds(), *(beat.step_thread_seconds for beat in beats)]


async def watch(loop: StepLoop, patience_seconds: float) -> None:
    """Raises Stuck. Time is counted in beats, so that a pause of the whole process isn't blamed."""
    in_step = motionless = barred = 0.0
    # A GPU works on while the thread that feeds it is idle, so there a long step shows no motion.
    step_patience = patience_seconds * (1 if loop.engine.config.gpu is None else 6)
    while True:
        steps = loop.stats.steps
        worked = _step_seconds(loop.engine)
        await asyncio.sleep(HEARTBEAT_SECONDS)
        same_step = steps == loop.stats.steps
        in_step = in_step + HEARTBEAT_SECONDS if loop.in_flight and same_step else 0
        computed = worked != _step_seconds(loop.engine)
        motionless = motionless + HEARTBEAT_SECONDS if in_step and not computed else 0
        if motionless > step_patience and psutil.Process().children():  # It is compiling.
            motionless = 0
        if motionless > step_patience or in_step > _LONGEST_STEP * patience_seconds:
            raise Stuck(f"a step has been stuck for {in_step:.0f} s")

        now = loop.scheduler.gauges()
        idle = same_step and not (now.active or loop.in_flight)
        barred = barred + HEARTBEAT_SECONDS if idle and now.waiting else 0
        # Longer, since it may be a hung peer's transfer that holds the pages, until that is killed.
        if barred > 3 * patience_seconds:
            raise Stuck(f"requests wait, and none has been admitted for {barred:.0f} s")


async def watch_ranks(
    executor: Executor, patience_seconds: float, is_drained: Callable[[], bool]
) -> None:
    """Raises RankLost when another rank of this worker has died, or has stopped answering."""
    while executor.first.config.ranks > 1 and not is_drained():
        asking = asyncio.ensure_future(asyncio.to_thread(executor.everywhere, "any", id))
        asking.add_done_callback(lambda done: done.cancelled() or done.exception())  # If we end.
        for _ in range(math.ceil(patience_seconds / HEARTBEAT_SECONDS)):
            await asyncio.sleep(HEARTBEAT_SECONDS)
            if asking.done():
                break
        else:
            executor.give_up(RankLost(f"a rank has been silent for {patience_seconds:g} s"))
        if not is_drained():
            await asking


async def watch_groups(
    engine: Engine, patience_seconds: float, is_drained: Callable[[], bool]
) -> None:
    """Raises RankLost when another attention group ends or falls silent, unless ours is done."""
    if (lockstep := engine.lockstep) is None:
        return
    heard: dict[int, tuple[int, int]] = {}  # Each group's latest beat, and ours when it came.
    for number in itertools.count(1):
        lockstep.beat(Heartbeat(number, engine.step_thread_seconds(), is_drained()))
        await asyncio.sleep(HEARTBEAT_SECONDS)
        for group, beat in enumerate(lockstep.beats):
            theirs, ours = heard.get(group, (0, number))
            if beat.number > theirs:
                heard[group] = beat.number, number
            elif (number - ours) * HEARTBEAT_SECONDS > patience_seconds:
                silence = f"attention group {group} has been silent for {patience_seconds:g} s"
                engine.executor.give_up(RankLost(silence))
        if engine.executor.lost.done() and not is_drained():
            engine.executor.lost.result()

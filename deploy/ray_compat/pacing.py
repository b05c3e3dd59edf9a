"""Runs in a private Ray's Serve controller, and rests its loop while every replica is healthy.

Serve's own setting would slow starts and replacements too, which take several turns each.
"""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any

from ray.serve._private.application_state import ApplicationState
from ray.serve._private.controller import ServeController
from ray.serve._private.deployment_state import DeploymentState

REST_SECONDS = 5


def install() -> None:
    """A rest ends early at a new target, or when a health check ends, as it does at a death."""
    loop = asyncio.get_running_loop()
    woken = asyncio.Event()
    step = ServeController.run_control_loop_step

    def waking(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            woken.set()
            return method(*arguments, **options)

        return call

    async def step_and_rest(self: ServeController, *arguments: Any) -> None:
        woken.clear()
        await step(self, *arguments)
        checks = _open_checks(self)
        for check in checks:
            check.future().add_done_callback(lambda _: loop.call_soon_threadsafe(woken.set))
        if checks:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(woken.wait(), REST_SECONDS)

    for actor in ServeController.__subclasses__():  # Ray runs one, with copies of the methods.
        actor.run_control_loop_step = step_and_rest  # type: ignore[assignment, method-assign]
    for state in (ApplicationState, DeploymentState):
        state._set_target_state = waking(state._set_target_state)  # type: ignore[method-assign]


def _open_checks(controller: ServeController) -> list[Any]:
    """Each replica's, if all is well and each has one. Otherwise none."""
    manager = controller.deployment_state_manager
    apps = controller.application_state_manager.list_app_statuses().values()
    if not manager._all_deployments_healthy or any(app.status != "RUNNING" for app in apps):
        return []
    checks = [
        replica._actor._probe_ref
        for deployment in manager._deployment_states.values()
        for replica in deployment._replicas.get()
    ]
    return checks if all(check is not None for check in checks) else []

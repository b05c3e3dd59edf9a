"""Resolves and checks an update's settings, in a process of its own, since that imports torch.

It reads the settings from stdin, and its last line of output is JSON.
"""

import json
import sys

import psutil

from baton.settings import Settings
from deploy.failures import one_line
from deploy.launch.check import check
from deploy.launch.launcher import with_fixed_paths
from deploy.preflight import check_without_weights
from deploy.ray_compat.cluster import leave_private_environment


def main() -> None:
    try:
        answer = _checked(Settings.model_validate_json(sys.stdin.read()))
    except Exception as error:
        answer = {"error": one_line(error)}
    print(f"\n{json.dumps(answer)}")


def _checked(settings: Settings) -> dict[str, object]:
    on_one_machine = leave_private_environment()
    settings = with_fixed_paths(settings, on_one_machine)
    room = None  # For how many more workers the memory suffices, where Ray can't tell.
    if on_one_machine:
        checked = check(settings)
        if checked.resources.gpu is None:
            room = psutil.virtual_memory().available // checked.worker_bytes
    else:
        check_without_weights(settings)
    return {"settings": settings.model_dump(mode="json"), "room": room}


if __name__ == "__main__":
    main()

"""`baton update`: ask a running service for new settings, and follow it there."""

import os
import sys
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from baton.errors import SetupError
from deploy.cli.manage import POLL_SECONDS, Url, await_workers, connect
from deploy.config import given_settings, variable
from deploy.remote import DEFAULT_URL, Remote

SILENCE_SECONDS = 120
"""A router or Serve's controller may restart in the middle of an update."""


def update(
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A YAML file of settings. Flags win.")
    ] = None,
    rollback: Annotated[
        bool, typer.Option("--rollback", help="Return to the last settings, or call an update off.")
    ] = False,
    reset: Annotated[
        list[str] | None, typer.Option(metavar="FLAG", help="Give a setting its default again.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check the settings, and say what it would cost.")
    ] = False,
    no_spares: Annotated[
        bool, typer.Option("--no-spares", help="Replace one worker at a time, also with room.")
    ] = False,
    url: Url = DEFAULT_URL,
    **flags: Any,
) -> None:
    """Change a running service's model or settings, without dropping a request."""
    settings = given_settings(flags, config)
    in_file = settings.pop("admin_key", None)
    admin_key = flags["admin_key"] or os.environ.get(variable("admin_key")) or in_file
    service = connect(
        url, settings.get("api_key") or os.environ.get(variable("api_key")), admin_key
    )
    body = {
        "settings": settings,
        "reset": [name.lstrip("-").replace("-", "_") for name in reset or ()],
        "directory": os.getcwd(),
        "rollback": rollback,
        "dry_run": dry_run,
        "spares": not no_spares,
    }
    answer = service.call("/admin/update", body)
    outcome = _follow(service, answer["number"])
    if outcome["failure"] and not answer.get("calls_off"):
        raise SetupError(
            f"{outcome['failure']} The service goes on with version {outcome['version']}."
        )
    if answer.get("calls_off") and not outcome["failure"]:
        raise SetupError("The update ended before it could be called off: roll back again.")
    if not dry_run:
        await_workers(service)


def _follow(service: Remote, number: int) -> dict[str, Any]:
    shown, heard_at = 0, time.monotonic()
    while True:
        try:
            now = service.call("/admin/status")["update"]
        except SetupError:
            if time.monotonic() - heard_at > SILENCE_SECONDS:
                raise
        else:
            heard_at = time.monotonic()
            if now["number"] > number:
                raise SetupError(
                    "Another update has begun since: `baton status` shows the service."
                )
            if now["number"] == number:
                for line in now["progress"][shown:]:
                    print(line, file=sys.stderr)
                shown = len(now["progress"])
                if now["stage"] == "over":
                    return now
        time.sleep(POLL_SECONDS)

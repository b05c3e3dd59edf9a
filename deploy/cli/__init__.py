"""The `baton` command."""

from deploy.cli.commands import main

__all__ = ["main"]

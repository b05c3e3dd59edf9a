"""The `baton` command. What is slow to import waits for its subcommand, so `--help` is instant."""

import inspect
import sys
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

from baton.errors import SetupError
from baton.settings import Settings
from deploy.cli import chat, manage
from deploy.config import OVERRIDES, flag, load_settings

Config = Annotated[
    Path | None, typer.Option(metavar="FILE", help="A YAML file of these settings. Flags win.")
]

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


@app.callback(invoke_without_command=True)
def baton(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version and exit.")] = False,
) -> None:
    """Serve language models with prefill and decode on separate workers."""
    if version:
        print(f"baton {metadata.version('baton-serve')}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())


def serve(
    config: Config = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Read only the config, and print what it would take.")
    ] = False,
    gpu_memory: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="With --dry-run: suppose GPUs of 80GiB, 141GB, ..."),
    ] = None,
    **flags: str | bool | None,
) -> None:
    """Serve a model on this machine, or on a Ray cluster."""
    settings = load_settings(flags, config)
    if gpu_memory is not None and not dry_run:
        raise SetupError("--gpu-memory needs --dry-run. To use less, set --gpu-memory-utilization.")
    if dry_run:
        from deploy.cli.dry_run import report

        print(report(settings, gpu_memory))
        return
    from deploy.launch.launcher import launch

    raise typer.Exit(launch(settings))


def verify(
    config: Config = None,
    allow_tcp: Annotated[
        bool, typer.Option("--allow-tcp", help="Pass a link that moves GPU memory over TCP.")
    ] = False,
    **flags: str | bool | None,
) -> None:
    """Start what `baton serve` would, and check that it keeps its tokens and its streams."""
    settings = load_settings(flags, config)
    from deploy.cli.verify import command

    raise typer.Exit(command.verify(settings, allow_tcp))


def _parameter(name: str, field: FieldInfo) -> inspect.Parameter:
    """A field as a flag. Values pass through as text: Settings alone parses and checks them."""
    kind: Any = str | None
    if field.is_required():
        option = typer.Argument(metavar=name.upper(), help=field.description)
    elif field.annotation is bool:
        kind = bool | None
        both = f"{flag(name)}/{flag('no_' + name)}"
        spelling = flag(name) if name.startswith("no_") else both
        option = typer.Option(spelling, help=field.description, show_default=False)
    else:
        default = "" if field.default is None else f"  [default: {field.default}]"
        text = f"{field.description}{default}"
        option = typer.Option(flag(name), metavar=_metavar(field.annotation), help=text)
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind, option]
    )


def _metavar(annotation: Any) -> str:
    if get_origin(annotation) is Literal:
        return "|".join(get_args(annotation))
    kind, *_ = get_args(annotation) or [annotation]
    return {int: "N", float: "X", Path: "PATH"}.get(kind, "TEXT")


_FIELDS = Settings.model_fields.items()
_FLAGS = [_parameter(name, field) for name, field in _FIELDS if name not in OVERRIDES]
for _command in (serve, verify):
    *_own, _kwargs = inspect.signature(_command).parameters.values()
    _command.__signature__ = inspect.Signature([*_own, *_FLAGS])  # type: ignore[union-attr]
    app.command()(_command)
for _client in (chat.chat, manage.status, manage.scale, manage.drain, manage.restart, manage.stop):
    app.command()(_client)


def main() -> None:
    try:
        sys.exit(app(prog_name="baton", standalone_mode=False))
    except SetupError as error:
        sys.exit(f"error: {error}")
    except typer.TyperException as error:
        sys.exit(f"error: {error.format_message()}")

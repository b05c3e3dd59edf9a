"""The `baton` command. What is slow to import waits for its subcommand, so `--help` is instant."""

import functools
import inspect
import os
import sys
from importlib import metadata
from itertools import takewhile
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

from baton.errors import SetupError
from baton.settings import Settings
from deploy.cli import chat, manage, update
from deploy.config import NOT_FLAGS, announce, flag, load_settings, suggestion
from deploy.vllm_flags import argv

TAKE_SETTINGS = ("serve", "verify", "update")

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
        bool, typer.Option("--dry-run", help="Check all but the weights, and print sizes.")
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
    elif get_origin(field.annotation) is tuple:
        kind = list[str] | None
        option = typer.Option(flag(name), metavar="TEXT...", help=field.description)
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
    return {int: "N", float: "X", Path: "PATH", dict: "JSON"}.get(get_origin(kind) or kind, "TEXT")


_FIELDS = Settings.model_fields.items()
_FLAGS = [_parameter(name, field) for name, field in _FIELDS if name not in NOT_FLAGS]
for _command in (serve, verify, update.update):
    *_own, _kwargs = inspect.signature(_command).parameters.values()
    _command.__signature__ = inspect.Signature([*_own, *_FLAGS])  # type: ignore[union-attr]
    app.command()(_command)
for _client in (
    chat.chat,
    manage.status,
    manage.scale,
    manage.drain,
    manage.flip,
    manage.restart,
    manage.stop,
):
    app.command()(_client)


def translated(words: list[str]) -> list[str]:
    """The command line, with vLLM's spellings as Baton's. Raises SetupError."""
    name, *rest = words or [""]
    if name not in TAKE_SETTINGS or name not in (commands := _commands()):
        return words
    own = {
        spelling: not parameter.is_flag
        for parameter in commands[name].params
        if parameter.param_type_name == "option"
        for spelling in parameter.opts + parameter.secondary_opts
    }
    rest, notices = argv.translate(rest, own, needs_model=name != "update")
    for word in takewhile(lambda word: word not in ("--", "--help"), rest):
        if (spelling := word.partition("=")[0]) not in own:
            advice = suggestion(spelling, own) or f" `baton {name} --help` lists Baton's."
            raise SetupError(f"No such option: {spelling}.{advice}")
    if os.environ.get("VLLM_API_KEY"):
        notices.append("ignoring VLLM_API_KEY: Baton reads BATON_API_KEY.")
    announce(notices)
    return [name, *rest]


@functools.cache
def _commands() -> dict[str, Any]:
    return dict(typer.main.get_group(app).commands)


def main() -> None:
    try:
        sys.exit(app(translated(sys.argv[1:]), prog_name="baton", standalone_mode=False))
    except SetupError as error:
        sys.exit(f"error: {error}")
    except typer.TyperException as error:
        sys.exit(f"error: {error.format_message()}")

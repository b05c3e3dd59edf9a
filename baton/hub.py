"""From a name on the Hugging Face hub, or a folder, to a folder that holds the model."""

import contextlib
import json
import logging
import os
import time
import uuid
from collections.abc import Collection
from fnmatch import fnmatch
from pathlib import Path
from typing import Literal

import httpx2
from huggingface_hub import HfApi, constants, errors, hf_hub_download, try_to_load_from_cache
from huggingface_hub.utils import close_session, disable_progress_bars

from baton.errors import SetupError
from baton.settings import Settings

logger = logging.getLogger(__name__)

CONFIG = "config.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
SMALL_FILES = (
    CONFIG, "hf_quant_config.json", "generation_config.json", INDEX,
    "tokenizer.json", TOKENIZER_CONFIG, "special_tokens_map.json", "added_tokens.json",
    "vocab.json", "merges.txt", "*.model", "chat_template.jinja", "chat_template.json",
)  # fmt: skip
CODE_FILES = ("*.py", "tiktoken.model", "*.tiktoken")
LOOKUP_SECONDS = 20
LOOKUP_SECONDS_IF_CACHED = 3
RETRY_SECONDS = (1, 2, 4, 8)
HUB_ERRORS = (OSError, httpx2.HTTPError, errors.HFValidationError)

Part = Literal["tokenizer", "weights"]
"""How much of a model to fetch. Each part includes those before it."""


def fetch_model(settings: Settings) -> Path:
    """The model's folder, downloaded if need be. Without the hub, a cached copy will do.

    Symlinks are resolved, so that the caller reads one model even if a link changes meanwhile.
    """
    return _fetch(settings, "weights").resolve()


def fetch_tokenizer(settings: Settings) -> Path:
    """Likewise, but the folder may lack the weights, and symlinks stay."""
    return _fetch(settings, "tokenizer")


def pin_folder(settings: Settings) -> Settings:
    """Settings that name a folder of this machine. Symlinks stay, for each worker to resolve."""
    return _pinned(settings, model=str(_fetch(settings, "weights")))


def pin_revision(settings: Settings) -> Settings:
    """Settings that give every node the same files, however the hub's branch moves later."""
    if is_folder(settings.model):  # Only the nodes that load it need to have it.
        return _pinned(settings, model=str(_absolute(settings.model)))
    folder = fetch_tokenizer(settings)
    _record_ref(folder, settings.revision)  # The nodes ask by commit, which records no branch.
    return _pinned(settings, revision=folder.name)


def _pinned(settings: Settings, **changes: str) -> Settings:
    name = settings.model_name
    given = settings.model_dump(include={"model", "revision", "served_model_name"})
    if is_folder(settings.model):
        given["model"] = str(_absolute(settings.model))
    return settings.model_copy(update=changes | {"served_model_name": name, "unpinned": given})


def is_folder(model: str) -> bool:
    return model.startswith((".", "/", "~")) or os.path.isdir(model)


def _absolute(model: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(model)))


def _fetch(settings: Settings, part: Part) -> Path:
    model = settings.model
    path = _absolute(model)
    if path.is_dir():
        return path
    if path.exists():
        raise SetupError(f"{model} is a file: give the folder that holds {CONFIG} and the weights.")
    if is_folder(model):
        raise SetupError(f"There is no folder {model}.")

    # The library reads the variable on import, and its native downloader when it starts.
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    constants.HF_HUB_DISABLE_TELEMETRY = True
    try:
        cached = _cached(settings, part)
        return _update(settings, part, cached) if cached else _download_with_retries(settings, part)
    except HUB_ERRORS as error:
        raise SetupError(_explain(error, model, settings.revision)) from error
    finally:
        close_session()  # Or its connection stays open for as long as the service runs.


def _cached(settings: Settings, part: Part) -> Path | None:
    """The cached snapshot, unless it lacks a file of this part."""
    config = try_to_load_from_cache(settings.model, CONFIG, _cache(settings), settings.revision)
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    try:
        files = json.loads(_listing(folder).read_bytes())
    except (OSError, ValueError):  # Another program downloaded it.
        files = [*os.listdir(folder), TOKENIZER_CONFIG]

    def has(needed: list[str]) -> bool:
        return bool(needed) and all((folder / file).exists() for file in needed)

    if not has(_small_files(settings, files)):
        return None
    return folder if part != "weights" or has(_weights(folder, files)) else None


def _update(settings: Settings, part: Part, cached: Path) -> Path:
    """One try, since there is a whole snapshot to fall back on."""
    try:
        return _download(settings, part, LOOKUP_SECONDS_IF_CACHED)
    except HUB_ERRORS as error:
        if cached.name != settings.revision and not constants.HF_HUB_OFFLINE:
            message = "Can't update %s (%s): using the cached commit %s."
            logger.warning(message, settings.model, _cause(error), cached.name)
        return cached


def _download_with_retries(settings: Settings, part: Part) -> Path:
    for seconds in RETRY_SECONDS:
        try:
            return _download(settings, part, LOOKUP_SECONDS)
        except HUB_ERRORS as error:
            if not _is_transient(error):
                raise
            message = "Can't download %s (%s): trying again in %g s."
            logger.warning(message, settings.model, _cause(error), seconds)
        time.sleep(seconds)
    return _download(settings, part, LOOKUP_SECONDS)


def _download(settings: Settings, part: Part, lookup_seconds: float) -> Path:
    name = settings.model
    info = HfApi().model_info(name, revision=settings.revision, timeout=lookup_seconds)
    files = [entry.rfilename for entry in info.siblings or () if "/" not in entry.rfilename]
    if CONFIG not in files:
        raise SetupError(f"{name} has no {CONFIG}, so it isn't a model that Baton can load.")
    if not any(file.endswith(".safetensors") for file in files):
        raise SetupError(f"{name} has no safetensors weights, and Baton loads no other format.")

    def download(file: str) -> Path:
        return Path(hf_hub_download(name, file, revision=info.sha, cache_dir=_cache(settings)))

    with disable_progress_bars():
        folder = download(CONFIG).parent
        _record(_listing(folder), json.dumps(files))
        for file in _small_files(settings, files):
            download(file)
    if part != "weights":
        return folder
    missing = [file for file in _weights(folder, files) if not (folder / file).exists()]
    if missing:
        print(f"Downloading {name} ...", flush=True)  # The bars show on a terminal only.
    # One at a time on this thread, so that Ctrl-C stops it at once and leaves no partial file.
    for file in missing:
        download(file)
    # This comes last, so that an older, whole snapshot stays in use until this one is whole.
    _record_ref(folder, settings.revision)
    return folder


def _cache(settings: Settings) -> Path | None:
    return settings.download_dir and settings.download_dir.expanduser().resolve()


def _listing(snapshot: Path) -> Path:
    """Where a commit's file names are kept. Without the hub, they show if a snapshot is whole."""
    return snapshot.parents[1] / "baton" / f"{snapshot.name}.json"


def _record_ref(snapshot: Path, revision: str | None) -> None:
    """Where a branch or tag points, for a start without the hub."""
    if revision != snapshot.name:
        ref = revision or constants.DEFAULT_REVISION
        _record(snapshot.parents[1] / "refs" / ref, snapshot.name)


def _record(file: Path, text: str) -> None:
    """Atomic, since workers share a cache."""
    with contextlib.suppress(OSError):  # The cache may be read-only.
        file.parent.mkdir(parents=True, exist_ok=True)
        draft = file.with_name(uuid.uuid4().hex)
        draft.write_text(text)
        draft.replace(file)


def _small_files(settings: Settings, files: Collection[str]) -> list[str]:
    def is_wanted(file: str) -> bool:
        if any(fnmatch(file, pattern) for pattern in CODE_FILES):
            return settings.trust_remote_code
        return any(fnmatch(file, pattern) for pattern in SMALL_FILES)

    return list(filter(is_wanted, files))


def _weights(folder: Path, files: Collection[str]) -> list[str]:
    """One copy of the weights: some repositories hold a second under other names."""
    if INDEX in files:
        try:
            return sorted(set(json.loads((folder / INDEX).read_bytes())["weight_map"].values()))
        except (ValueError, KeyError) as error:
            raise SetupError(f"{folder / INDEX} isn't a safetensors index.") from error
    if WEIGHTS in files:
        return [WEIGHTS]
    return [file for file in files if file.endswith(".safetensors")]


def _is_transient(error: BaseException) -> bool:
    match error:
        case errors.LocalEntryNotFoundError(__cause__=Exception() as cause):
            return _is_transient(cause)
        case errors.HfHubHTTPError():
            return error.response.status_code in (408, 429) or error.response.is_server_error
        case errors.OfflineModeIsEnabled():
            return False
        case OSError():  # With a number it is the disk's. Without, a file came cut short.
            return error.errno is None
    return isinstance(error, httpx2.TransportError)


def _cause(error: Exception) -> str:
    if isinstance(error, errors.HfHubHTTPError):
        return f"the hub answered {error.response.status_code}"
    return " ".join(str(error.__cause__ or error).split()) or type(error).__name__


def _explain(error: Exception, name: str, revision: str | None) -> str:
    match error:
        case errors.GatedRepoError():
            return (
                f"{name} is gated: ask for access at https://huggingface.co/{name}, "
                "then run `hf auth login` or set HF_TOKEN."
            )
        case errors.RepositoryNotFoundError() | errors.HFValidationError():
            return (
                f"{name} is neither a folder nor a model on the hub. "
                "For a private model, run `hf auth login` or set HF_TOKEN."
            )
        case errors.RevisionNotFoundError():
            return f"{name} has no revision {revision}."
        case errors.HfHubHTTPError():
            return f"{name} isn't a folder, and the hub answered {error.response.status_code}."
        case errors.OfflineModeIsEnabled():
            return f"{name} is neither a folder nor cached, and HF_HUB_OFFLINE is set."
        case httpx2.HTTPError() | errors.LocalEntryNotFoundError():
            return f"{name} is neither a folder nor cached, and the hub can't be reached."
    return f"{name} can't be downloaded: {' '.join(str(error).split())}"

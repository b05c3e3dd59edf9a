"""From a name on the Hugging Face hub, or a folder, to a folder that holds the model."""

import json
import os
from collections.abc import Callable, Collection
from fnmatch import fnmatch
from pathlib import Path

import httpx2
from huggingface_hub import HfApi, constants, errors, hf_hub_download, try_to_load_from_cache
from huggingface_hub.utils import close_session, disable_progress_bars

from baton.errors import SetupError
from baton.settings import Settings

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
CONFIG_FILES = (CONFIG, "hf_quant_config.json")
SMALL_FILES = (
    *CONFIG_FILES, "generation_config.json", INDEX,
    "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
    "vocab.json", "merges.txt", "*.model", "chat_template.jinja", "chat_template.json",
)  # fmt: skip
CODE_FILES = ("*.py", "tiktoken.model", "*.tiktoken")
LOOKUP_SECONDS = 20
LOOKUP_SECONDS_IF_CACHED = 3


def fetch_model(settings: Settings) -> Path:
    """The model's folder, downloaded if need be. Without the hub, a cached copy will do."""
    return _fetch(settings, _small_files(settings), whole=True)


def fetch_tokenizer(settings: Settings) -> Path:
    """Likewise, but the folder may lack the weights."""
    return _fetch(settings, _small_files(settings), whole=False)


def fetch_config(settings: Settings) -> Path:
    """Likewise, but the folder may hold no more than the config."""
    return _fetch(settings, lambda file: file in CONFIG_FILES, whole=False)


def pin_revision(settings: Settings) -> Settings:
    """Settings that give every node the same files, however the hub's branch moves later."""
    changes = {"served_model_name": settings.served_model_name or settings.model}
    if _is_folder(settings.model):  # Only the nodes that load it need to have it.
        changes["model"] = os.path.abspath(os.path.expanduser(settings.model))
    else:
        changes["revision"] = fetch_config(settings).name
    return settings.model_copy(update=changes)


def _is_folder(model: str) -> bool:
    return model.startswith((".", "/", "~")) or os.path.isdir(model)


def _small_files(settings: Settings) -> Callable[[str], bool]:
    def is_wanted(file: str) -> bool:
        if any(fnmatch(file, pattern) for pattern in CODE_FILES):
            return settings.trust_remote_code
        return any(fnmatch(file, pattern) for pattern in SMALL_FILES)

    return is_wanted


def _fetch(settings: Settings, is_wanted: Callable[[str], bool], whole: bool) -> Path:
    model, revision, download_dir = settings.model, settings.revision, settings.download_dir
    path = Path(model).expanduser()
    if path.is_dir():
        return path.resolve()
    if path.exists():
        raise SetupError(f"{model} is a file: give the folder that holds {CONFIG} and the weights.")
    if _is_folder(model):
        raise SetupError(f"There is no folder {model}.")

    # The library reads the variable on import, and its native downloader when it starts.
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    constants.HF_HUB_DISABLE_TELEMETRY = True
    cache = download_dir and download_dir.expanduser().resolve()
    cached = None
    try:
        cached = _cached(model, revision, cache, whole)
        return _download(settings, cache, cached, is_wanted, whole)
    except (OSError, httpx2.HTTPError, errors.HFValidationError) as error:
        if cached:
            return cached
        raise SetupError(_explain(error, model, revision)) from error
    finally:
        close_session()  # Or its connection stays open for as long as the service runs.


def _cached(name: str, revision: str | None, cache: Path | None, whole: bool) -> Path | None:
    """The cached snapshot, unless an interrupted download left it short of weights."""
    config = try_to_load_from_cache(name, CONFIG, cache_dir=cache, revision=revision)
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    if not whole:
        return folder
    weights = _weights(folder, os.listdir(folder))
    return folder if weights and all((folder / file).exists() for file in weights) else None


def _download(
    settings: Settings,
    cache: Path | None,
    cached: Path | None,
    is_wanted: Callable[[str], bool],
    whole: bool,
) -> Path:
    name, revision = settings.model, settings.revision
    timeout = LOOKUP_SECONDS_IF_CACHED if cached else LOOKUP_SECONDS
    info = HfApi().model_info(name, revision=revision, timeout=timeout)
    files = [entry.rfilename for entry in info.siblings or () if "/" not in entry.rfilename]
    if CONFIG not in files:
        raise SetupError(f"{name} has no {CONFIG}, so it isn't a model that Baton can load.")
    if not any(file.endswith(".safetensors") for file in files):
        raise SetupError(f"{name} has no safetensors weights, and Baton loads no other format.")

    def download(file: str, version: str | None = info.sha) -> Path:
        return Path(hf_hub_download(name, file, revision=version, cache_dir=cache))

    with disable_progress_bars():
        folder = download(CONFIG).parent
        for file in files:
            if is_wanted(file):
                download(file)
    if not whole:
        return folder
    missing = [file for file in _weights(folder, files) if not (folder / file).exists()]
    if missing:
        print(f"Downloading {name} ...", flush=True)  # The bars show on a terminal only.
    # One at a time on this thread, so that Ctrl-C stops it at once and leaves no partial file.
    for file in missing:
        download(file)
    if folder != cached:
        # Asking by branch records where it points, for a start without the hub. It comes last so
        # that an older, complete snapshot stays in use until this one is whole.
        download(CONFIG, revision)
    return folder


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

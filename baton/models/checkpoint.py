"""The safetensors files of a model's folder."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from baton.errors import SetupError
from baton.models.config import Config, read_json

_INDEX = "model.safetensors.index.json"
_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


@dataclass(frozen=True, slots=True)
class _Entry:
    file: Path
    shape: tuple[int, ...]
    dtype: str


def _files(folder: Path) -> list[Path]:
    if (folder / _INDEX).exists():
        shards = Config(read_json(folder / _INDEX), _INDEX).section("weight_map").values.values()
        return [folder / name for name in sorted(set(map(str, shards)))]
    if (folder / "model.safetensors").exists():
        return [folder / "model.safetensors"]
    if any(path.suffix in (".bin", ".pt", ".pth", ".ckpt") for path in folder.iterdir()):
        raise SetupError(
            f"{folder} has only pickled weights, which can run code when they are read; "
            "Baton reads safetensors"
        )
    raise SetupError(f"{folder} has no weights: neither model.safetensors nor {_INDEX}")


def _open(file: Path) -> Any:
    if not file.exists():
        raise SetupError(f"{file} is missing, though {_INDEX} lists it")
    try:
        return safe_open(file, framework="pt")
    except (SafetensorError, OSError) as error:
        raise SetupError(f"{file} is truncated or damaged ({error})") from None


def _some(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self._entries: dict[str, _Entry] = {}
        self._open: tuple[Path, Any] | None = None
        for file in _files(folder):
            shard = _open(file)
            for name in shard.keys():  # noqa: SIM118 (It isn't a dict.)
                header = shard.get_slice(name)
                self._entries[name] = _Entry(file, tuple(header.get_shape()), header.get_dtype())

    def check(self, shapes: Mapping[str, tuple[int, ...]], spare: Callable[[str], bool]) -> None:
        """Refuse anything but these tensors, and those that `spare` says may go unused."""
        if missing := [name for name in shapes if name not in self._entries]:
            raise SetupError(f"the checkpoint lacks {_some(missing)}, which config.json calls for")
        for name, shape in shapes.items():
            entry = self._entries[name]
            if entry.dtype not in _DTYPES:
                raise SetupError(f"{name} is {entry.dtype}; Baton reads {', '.join(_DTYPES)}")
            if entry.shape != shape:
                raise SetupError(
                    f"{name} has shape {list(entry.shape)}, but config.json implies {list(shape)}"
                )
        if extra := [name for name in self._entries if name not in shapes and not spare(name)]:
            raise SetupError(f"the checkpoint has {_some(extra)}, which config.json has no use for")

    def dtype(self, name: str) -> torch.dtype:
        return _DTYPES[self._entries[name].dtype]

    def read(self, name: str) -> Tensor:
        """The result may be a view of the mapped file. Only one file is kept mapped."""
        file = self._entries[name].file
        if self._open is None or self._open[0] != file:
            self._open = (file, _open(file))
        return self._open[1].get_tensor(name)

    def close(self) -> None:
        """Unmap the file, whose pages would otherwise count as a second copy of the weights."""
        self._open = None

"""Where each tensor is in a folder's safetensors files, and how a part of one is read."""

import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from baton.errors import SetupError
from baton.model_config import ModelConfig
from baton.parallel import Shard, Size

_INDEX = "model.safetensors.index.json"
_DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "U8": torch.uint8,
    "I32": torch.int32,
    "I64": torch.int64,
}
FLOATS = ("BF16", "F16", "F32")
INTEGERS = ("I32", "I64")

Shape = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Entry:
    file: Path
    key: str
    shape: Shape
    dtype: str
    span: range
    """Its bytes in the file."""

    @property
    def torch_dtype(self) -> torch.dtype:
        return _DTYPES[self.dtype]

    def read(self, shape: Sequence[Size] = ()) -> Tensor:
        """Only the ranges of the axis that is a rank's shard. safetensors would read it all."""
        for axis, shard in enumerate(map(Shard.of, shape)):
            if shard != Shard.of(shard.total):
                return self._read_shard(axis, shard)
        return self._read_shard(0, Shard.of(self.shape[0] if self.shape else 1))

    def finite(self, scales: Tensor) -> Tensor:
        if not scales.float().isfinite().all():
            raise SetupError(f"{self.key} gives a scale that isn't finite")
        return scales

    def _read_shard(self, axis: int, shard: Shard) -> Tensor:
        """Its ranges, in the shard's order."""
        before, after, dtype = self.shape[:axis], self.shape[axis + 1 :], self.torch_dtype
        line = shard * (math.prod(after) * dtype.itemsize)
        tensor = torch.empty(*before, shard.size, *after, dtype=dtype)
        rest = tensor.view(-1).view(torch.uint8).numpy().data
        with self.file.open("rb", buffering=0) as file:
            for start in self.span[:: line.total]:
                for run in line.ranges:
                    while run:  # One read gives at most 2 GiB.
                        count = os.preadv(file.fileno(), [rest[: len(run)]], start + run.start)
                        if not count:
                            raise SetupError(f"{self.file} was truncated while it was being read")
                        rest, run = rest[count:], run[count:]
        return tensor


def mismatch(
    entries: Mapping[str, Entry], name: str, dtypes: Sequence[str], shapes: Sequence[Shape]
) -> str | None:
    """Why the tensor isn't as expected, if it isn't."""
    if (entry := entries.get(name)) is None:
        return f"the checkpoint lacks {name}"
    if entry.shape not in shapes:
        expected = " or ".join(str(list(shape)) for shape in shapes)
        return f"{name} has shape {list(entry.shape)}, but config.json implies {expected}"
    if entry.dtype not in dtypes:
        return f"{name} is {entry.dtype}, where Baton reads {', '.join(dtypes)}"
    return None


def weight_files(folder: Path) -> list[Path]:
    if (folder / _INDEX).exists():
        shards = ModelConfig.optional(folder / _INDEX).section("weight_map").values.values()
        return [folder / name for name in sorted(set(map(str, shards)))]
    if (folder / "model.safetensors").exists():
        return [folder / "model.safetensors"]
    if any(path.suffix in (".bin", ".pt", ".pth", ".ckpt") for path in folder.iterdir()):
        raise SetupError(
            f"{folder} has only pickled weights, which can run code when they are read; "
            "Baton reads safetensors"
        )
    raise SetupError(f"{folder} has no weights: neither model.safetensors nor {_INDEX}")


def entries_of(file: Path) -> Iterator[Entry]:
    if not file.exists():
        raise SetupError(f"{file} is missing, though {_INDEX} lists it")
    try:
        safe_open(file, framework="pt", backend="pread")  # This checks the header.
    except (SafetensorError, OSError) as error:
        raise SetupError(f"{file} is truncated or damaged ({error})") from None
    with file.open("rb") as stream:
        header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        start = stream.tell()
    header.pop("__metadata__", None)
    for key, tensor in header.items():
        first, end = tensor["data_offsets"]
        span = range(start + first, start + end)
        yield Entry(file, key, tuple(tensor["shape"]), tensor["dtype"], span)

"""The safetensors files of a model's folder."""

import hashlib
import json
import math
import mmap
import os
import re
import zlib
from collections.abc import Container, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from baton.errors import SetupError
from baton.kernels.interface import Quantized
from baton.model_config import ModelConfig
from baton.models.quantization import SCALE_SUFFIX, BlockSize, scale_shape, with_scales
from baton.models.tensor_names import is_of_a_tower, plain_name, stacked_names
from baton.parallel import Shard, Size

_INDEX = "model.safetensors.index.json"
_HEAD = "lm_head.weight"
_SAMPLED_BYTES = 4096
_CHUNK_BYTES = 2**22
_READERS = 8
_FP8 = "F8_E4M3"
_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_LAYER = re.compile(r"model\.layers\.(?P<index>\d+)\.")

Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True, slots=True)
class _Entry:
    file: Path
    key: str
    shape: tuple[int, ...]
    dtype: str
    span: range
    """Its bytes in the file."""


def _files(folder: Path) -> list[Path]:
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


def _entries(file: Path) -> Iterator[_Entry]:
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
        yield _Entry(file, key, tuple(tensor["shape"]), tensor["dtype"], span)


def _unstacked(name: str, entry: _Entry, block: BlockSize | None) -> dict[str, _Entry]:
    """A tensor of all experts as each one's matrices, which are runs of its bytes."""
    names = stacked_names(name, entry.shape[0]) if len(entry.shape) == 3 else []
    if not names:
        return {name: entry}
    experts, rows, columns = entry.shape
    matrices = len(names) // experts
    unit = block[0] if block and entry.dtype == _FP8 and matrices > 1 else 1
    if rows % (matrices * unit):
        raise SetupError(
            f"{entry.key} has {rows} rows, which don't halve into whole rows or blocks"
        )
    shape, size = (rows // matrices, columns), len(entry.span) // len(names)
    return {
        part: replace(entry, shape=shape, span=entry.span[index * size :][:size])
        for index, part in enumerate(names)
    }


def _read_shard(entry: _Entry, axis: int, shard: Shard) -> Tensor:
    """Its ranges, in the shard's order. safetensors would read the whole tensor first."""
    dtype = _DTYPES.get(entry.dtype, torch.float8_e4m3fn)
    line = shard * (math.prod(entry.shape[axis + 1 :]) * dtype.itemsize)
    tensor = torch.empty(*entry.shape[:axis], shard.size, *entry.shape[axis + 1 :], dtype=dtype)
    rest = tensor.view(-1).view(torch.uint8).numpy().data
    with entry.file.open("rb", buffering=0) as file:
        for start in entry.span[:: line.total]:
            for run in line.ranges:
                while run:  # One read gives at most 2 GiB.
                    count = os.preadv(file.fileno(), [rest[: len(run)]], start + run.start)
                    if not count:
                        raise SetupError(f"{entry.file} was truncated while it was being read")
                    rest, run = rest[count:], run[count:]
    return tensor


def _version(file: Path) -> tuple[int, int, int] | None:
    stat = file.stat() if file.exists() else None
    return stat and (stat.st_ino, stat.st_size, stat.st_mtime_ns)


def _checksum(entries: Sequence[tuple[str, _Entry]]) -> int:
    chunk = memoryview(mmap.mmap(-1, _CHUNK_BYTES, mmap.MAP_PRIVATE))  # malloc would keep it.
    total = 0
    for name, entry in entries:
        crc = 0
        with entry.file.open("rb", buffering=0) as file:
            for start in entry.span[::_CHUNK_BYTES]:
                count = os.preadv(file.fileno(), [chunk[: entry.span.stop - start]], start)
                crc = zlib.crc32(chunk[:count], crc)
        total += int.from_bytes(hashlib.sha256(f"{name} {crc}".encode()).digest())
    return total


def _some(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")


class Checkpoint:
    def __init__(self, folder: Path, fp8_block: BlockSize | None, wanted: Container[str]) -> None:
        """Stacked experts are seen one by one, unless the stack itself is `wanted`."""
        self._block = fp8_block
        self._entries: dict[str, _Entry] = {}
        self._versions = {file: _version(file) for file in _files(folder)}
        for entry in chain.from_iterable(map(_entries, self._versions)):
            if is_of_a_tower(entry.key):
                continue
            name = plain_name(entry.key)
            whole = name.removesuffix(SCALE_SUFFIX) in wanted
            parts = {name: entry} if whole else _unstacked(name, entry, fp8_block)
            for name, part in parts.items():
                if name in self._entries:
                    first = self._entries[name].file
                    raise SetupError(f"{name} is in both {first} and {entry.file}")
                self._entries[name] = part

    def check(self, shapes: Shapes, config: ModelConfig) -> None:
        """Refuse anything but these tensors. The first of them is the embedding."""
        self._check_present(shapes)
        scales = {
            name + SCALE_SUFFIX: scale_shape(shape, self._block)
            for name, shape in shapes.items()
            if self._block and self._entries[name].dtype == _FP8
        }
        self._check_present(scales)
        unused = [name for name in self._entries if name not in shapes and name not in scales]
        if _HEAD in unused:
            embedding = next(iter(shapes))
            self._check_present({_HEAD: shapes[embedding]})
            if not torch.equal(self._read(_HEAD), self._read(embedding)):
                raise config.error("tie_word_embeddings", f"{_HEAD} differs from the embedding")
        extra = [self._entries[name].key for name in unused if not self._is_ignorable(name, config)]
        if extra := list(dict.fromkeys(extra)):
            raise SetupError(f"the checkpoint has {_some(extra)}, which config.json has no use for")

    def dtype(self, name: str) -> torch.dtype:
        """The narrowest that holds the tensor's values exactly."""
        return _DTYPES.get(self._entries[name].dtype, torch.float32)

    def is_fp8(self, name: str) -> bool:
        return self._entries[name].dtype == _FP8

    def read(self, name: str, shape: Sequence[Size]) -> Tensor | Quantized:
        """Only the ranges of the axis that is a rank's shard."""
        tensor = self._read(name, shape)
        if self._block is None or not self.is_fp8(name):
            return tensor
        scale = self._read(name + SCALE_SUFFIX)
        rows, columns = map(Shard.of, shape[-2:])
        if len(shape) == 3:
            (experts,) = Shard.of(shape[0]).ranges
            scale = scale[list(experts)]
        return with_scales(tensor, scale, self._block, rows, columns)

    def _read(self, name: str, shape: Sequence[Size] = ()) -> Tensor:
        entry = self._entries[name]
        for axis, shard in enumerate(map(Shard.of, shape)):
            if shard != Shard.of(shard.total):
                return _read_shard(entry, axis, shard)
        return _read_shard(entry, 0, Shard.of(entry.shape[0]))

    def checksum(self, part: int, parts: int) -> int:
        """Of every byte of some tensors. The sum over the parts doesn't depend on their number."""
        own = sorted(self._entries.items())[part::parts]
        with ThreadPoolExecutor(_READERS) as threads:
            return sum(threads.map(_checksum, (own[n::_READERS] for n in range(_READERS))))

    def check_unchanged(self) -> None:
        for file, version in self._versions.items():
            if _version(file) != version:
                raise SetupError(f"{file} changed while the weights were being read")

    def fingerprint(self) -> str:
        """A hash of each tensor's start, middle and end, which is quick for every rank to take."""
        digest = hashlib.sha256()
        for name, entry in sorted(self._entries.items()):
            digest.update(name.encode())
            span = entry.span
            size = min(_SAMPLED_BYTES, len(entry.span))
            with entry.file.open("rb", buffering=0) as file:
                for place in (span.start, (span.start + span.stop - size) // 2, span.stop - size):
                    digest.update(os.pread(file.fileno(), size, place))
        return digest.hexdigest()

    def _check_present(self, shapes: Shapes) -> None:
        if missing := [name for name in shapes if name not in self._entries]:
            raise SetupError(f"the checkpoint lacks {_some(missing)}, which config.json calls for")
        for name, shape in shapes.items():
            entry = self._entries[name]
            if entry.dtype not in _DTYPES and not (self._block and entry.dtype == _FP8):
                raise SetupError(
                    f"{name} is {entry.dtype}; Baton reads {', '.join(_DTYPES)}, and {_FP8} "
                    "where config.json's quantization_config gives its blocks"
                )
            if entry.shape != shape:
                raise SetupError(
                    f"{name} has shape {list(entry.shape)}, but config.json implies {list(shape)}"
                )

    def _is_ignorable(self, name: str, config: ModelConfig) -> bool:
        """A stored copy of something derived, or part of a multi-token prediction (MTP) layer."""
        if name == _HEAD or name.endswith("rotary_emb.inv_freq") or name.startswith("mtp."):
            return True
        if not (layer := _LAYER.match(name)):
            return False
        past_end = int(layer["index"]) - config.size("num_hidden_layers", 0, least=0)
        declared = config.size(config.spelling("num_nextn_predict_layers", "num_mtp_layers"), 0, 0)
        has_mtp_weights = f"{layer.group()}eh_proj.weight" in self._entries
        return past_end >= 0 and (past_end < declared or has_mtp_weights)

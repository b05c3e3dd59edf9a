"""A folder's weights, checked against what its config calls for."""

import hashlib
import mmap
import os
import re
import zlib
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import chain
from pathlib import Path

import torch

from baton.errors import SetupError
from baton.kernels.quantized import Encoding, Weight
from baton.layers.builder import Use
from baton.model_config import ModelConfig
from baton.models.quantization.weight_format import WeightFormat
from baton.models.tensor_files import (
    FLOATS,
    INTEGERS,
    Entry,
    Shape,
    entries_of,
    mismatch,
    weight_files,
)
from baton.models.tensor_names import (
    KEY_SCALES,
    VALUE_SCALES,
    is_activation_scale,
    is_of_a_tower,
    plain_name,
    stacked_names,
)
from baton.parallel import Size

_HEAD = "lm_head.weight"
_SAMPLED_BYTES = 4096
_CHUNK_BYTES = 2**22
_READERS = 8
_LAYER = re.compile(r"model\.layers\.(?P<index>\d+)\.")
_UNSUPPORTED = {
    "_zero_point": "zero points",
    "_g_idx": "reordered inputs",
    "pre_quant_scale": "scaled inputs",
}


def _unstacked(name: str, entry: Entry, block_rows: int) -> dict[str, Entry]:
    """A tensor of all experts as each one's matrices, which are runs of its bytes."""
    names = stacked_names(name, entry.shape[0]) if len(entry.shape) == 3 else []
    if not names:
        return {name: entry}
    experts, rows, columns = entry.shape
    matrices = len(names) // experts
    unit = block_rows if entry.dtype == "F8_E4M3" and matrices > 1 else 1
    if rows % (matrices * unit):
        raise SetupError(
            f"{entry.key} has {rows} rows, which don't halve into whole rows or blocks"
        )
    shape, size = (rows // matrices, columns), len(entry.span) // len(names)
    return {
        part: replace(entry, shape=shape, span=entry.span[index * size :][:size])
        for index, part in enumerate(names)
    }


def _version(file: Path) -> tuple[int, int, int] | None:
    stat = file.stat() if file.exists() else None
    return stat and (stat.st_ino, stat.st_size, stat.st_mtime_ns)


def _checksum(entries: Sequence[tuple[str, Entry]]) -> int:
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
    def __init__(
        self,
        folder: Path,
        candidates: Sequence[WeightFormat],
        wanted: Mapping[str, tuple[object, Use]],
    ) -> None:
        """Stacked experts are seen one by one, unless the stack itself is `wanted`."""
        self.formats: dict[str, WeightFormat] = {}
        """Of the quantized matrices, once they are checked."""
        self._candidates = candidates
        self._dtypes = {name: INTEGERS for name, (_, use) in wanted.items() if use == "indices"}
        self._entries: dict[str, Entry] = {}
        self._versions = {file: _version(file) for file in weight_files(folder)}
        block_rows = max(form.block_rows for form in candidates)
        for entry in chain.from_iterable(map(entries_of, self._versions)):
            if is_of_a_tower(entry.key):
                continue
            name = plain_name(entry.key)
            whole = name.removesuffix("_scale_inv") in wanted
            parts = {name: entry} if whole else _unstacked(name, entry, block_rows)
            for name, part in parts.items():
                if name in self._entries:
                    first = self._entries[name].file
                    raise SetupError(f"{name} is in both {first} and {entry.file}")
                self._entries[name] = part

    def check(self, shapes: Mapping[str, Shape], config: ModelConfig) -> None:
        """Refuse anything but these tensors. The first of them is the embedding."""
        used = self._find(shapes)
        unused = [name for name in self._entries if name not in used]
        if _HEAD in unused:
            embedding = next(iter(shapes))
            if fault := mismatch(self._entries, _HEAD, FLOATS, [shapes[embedding]]):
                raise SetupError(fault)
            if not torch.equal(self._entries[_HEAD].read(), self._entries[embedding].read()):
                raise config.error("tie_word_embeddings", f"{_HEAD} differs from the embedding")
        extra = [self._entries[name].key for name in unused if not self._is_ignorable(name, config)]
        for suffix, feature in _UNSUPPORTED.items():
            if found := [key for key in extra if key.endswith(suffix)]:
                raise SetupError(
                    f"the checkpoint has {_some(found)}, but Baton reads no format with {feature}"
                )
        if extra := list(dict.fromkeys(extra)):
            raise SetupError(f"the checkpoint has {_some(extra)}, which config.json has no use for")

    def stored_as(self, name: str) -> Encoding | torch.dtype:
        if form := self.formats.get(name):
            return form.held_as(self._entries, name)
        return self._entries[name].torch_dtype

    def read(self, name: str, shape: Sequence[Size]) -> Weight:
        """This rank's shard of it."""
        if form := self.formats.get(name):
            return form.read(self._entries, name, shape)
        return self._entries[name].read(shape)

    def kv_scales(self, attention: str, heads: int) -> tuple[float, float] | None:
        """For the keys and the values of the layer with this prefix, if the checkpoint has any."""
        key, value = (self._scale(attention, names, heads) for names in (KEY_SCALES, VALUE_SCALES))
        if (key is None) != (value is None):
            missing = "k_scale" if key is None else "v_scale"
            raise SetupError(
                f"the checkpoint has one cache scale in {attention}*, but no {missing}"
            )
        return None if key is None or value is None else (key, value)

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

    def _find(self, shapes: Mapping[str, Shape]) -> set[str]:
        """The names of the tensors that hold these weights."""
        used: set[str] = set()
        missing = []
        for name, shape in shapes.items():
            if form := self._format_of(name, shape):
                self.formats[name] = form
                used.update(form.parts(name, shape), [name + (form.shape_record or form.codes)])
            elif name not in self._entries:
                missing.append(name)
            elif fault := mismatch(self._entries, name, self._dtypes.get(name, FLOATS), [shape]):
                raise SetupError(fault)
            else:
                used.add(name)
        if missing:
            raise SetupError(f"the checkpoint lacks {_some(missing)}, which config.json calls for")
        return used

    def _format_of(self, name: str, shape: Shape) -> WeightFormat | None:
        """None if it has no format's codes. If the rest don't fit, the nearest format says why."""
        failures = []
        for form in self._candidates if len(shape) > 1 else ():
            codes = self._entries.get(name + form.codes)
            if codes and codes.dtype == form.codes_dtype:
                if not (faults := form.faults(self._entries, name, shape)):
                    return form
                failures.append([f"{fault}, for {form.name}" for fault in faults])
        if failures:
            raise SetupError(min(failures, key=len)[0])
        return None

    def _scale(self, prefix: str, names: Sequence[str], heads: int) -> float | None:
        """Where each head has its own, the largest serves: FP8's precision is relative."""
        for name in names:
            if entry := self._entries.get(prefix + name):
                axes = [size for size in entry.shape if size != 1]
                if entry.dtype not in FLOATS or axes not in ([], [heads]):
                    raise SetupError(
                        f"{entry.key} is {entry.dtype} {list(entry.shape)}, but a cache scale is "
                        f"one float, or one for each of {heads} heads"
                    )
                # Below the least normal number, its inverse would overflow.
                if (scales := entry.finite(entry.read())).float().min() < torch.finfo().tiny:
                    raise SetupError(f"{entry.key} gives a scale that isn't positive")
                return float(scales.max())
        return None

    def _is_ignorable(self, name: str, config: ModelConfig) -> bool:
        """A stored copy of something derived, or part of a multi-token prediction (MTP) layer."""
        if name == _HEAD or name.endswith("rotary_emb.inv_freq") or name.startswith("mtp."):
            return True
        if is_activation_scale(name):
            return True
        if not (layer := _LAYER.match(name)):
            return False
        past_end = int(layer["index"]) - config.size("num_hidden_layers", 0, least=0)
        declared = config.size(config.spelling("num_nextn_predict_layers", "num_mtp_layers"), 0, 0)
        has_mtp_weights = f"{layer.group()}eh_proj.weight" in self._entries
        return past_end >= 0 and (past_end < declared or has_mtp_weights)

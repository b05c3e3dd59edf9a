"""What an engine is asked for. None and "auto" leave the choice to `sizing`."""

from dataclasses import dataclass
from typing import Any, Literal

DtypeName = Literal["auto", "bfloat16", "float16", "float32"]
CacheDtypeName = Literal[DtypeName, "fp8", "fp8_e4m3"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Resources:
    """One process's part of a machine."""

    gpu: int | None = None
    """The CUDA device's ordinal, or None for the CPU."""
    gpu_bytes: int | None = None
    """The memory of a GPU that is only supposed. None asks the device."""
    threads: int = 1
    cores: int | None = None
    """Of all the workers on this machine, if they lend each other those that are idle."""
    sharers: int = 1
    """How many processes, this one included, divide the device's memory."""


@dataclass(frozen=True, slots=True, kw_only=True)
class EngineConfig(Resources):
    kernels: Literal["tuned", "reference"] = "tuned"
    ranks: int = 1
    """How many processes, each with a device, make an attention group."""
    groups: int = 1
    group: int = 0
    """The worker's attention groups, and which of them this engine is."""

    # These are `baton serve`'s settings of the same names, which take their defaults from here.
    hf_overrides: dict[str, Any] | None = None
    dtype: DtypeName = "auto"
    kv_cache_dtype: CacheDtypeName = "auto"
    quantization: Literal["int8"] | None = None
    enforce_eager: bool = False
    gpu_memory_utilization: float = 0.9
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    block_size: int = 16
    num_blocks: int | None = None
    num_window_blocks: int | None = None
    num_state_slots: int | None = None
    host_blocks: int = 0
    enable_prefix_caching: bool = True
    local_prefill_tokens: int = 16
    speculative: Literal["ngram", "mtp"] | None = None
    num_speculative_tokens: int | None = None

    @property
    def width(self) -> int:
        """Tokens in a decode row that has drafts."""
        if self.speculative is None:
            return 1
        drafts = self.num_speculative_tokens or (3 if self.speculative == "mtp" else 5)
        return min(1 + drafts, self.token_budget)

    @property
    def drafting_rows(self) -> int:
        """In a larger batch no drafts are tried, since they would take other rows' arithmetic."""
        most = min(8 if self.gpu is None else 32, self.max_rows, self.token_budget // self.width)
        return most if self.width > 1 else 0

    @property
    def max_rows(self) -> int:
        """At most the token budget, so that every running request decodes in every step."""
        return min(self.max_num_seqs or (64 if self.gpu is None else 256), self.token_budget)

    @property
    def token_budget(self) -> int:
        # A rank's experts see every attention group's tokens, and need memory for them all.
        usual = 512 if self.gpu is None else max(512, 8192 // self.groups)
        return self.max_num_batched_tokens or max(usual, self.max_num_seqs or 0)

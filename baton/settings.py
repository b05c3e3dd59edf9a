"""The one class behind `baton serve`'s flags, `--config` files and the Serve application."""

import json
import re
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from baton.engine_config import CacheDtypeName, DtypeName, EngineConfig

RoleName = Literal["prefill", "decode"]
KeyName = Literal["api_key", "admin_key"]
KEYS: tuple[KeyName, ...] = ("api_key", "admin_key")
_ENGINE = EngineConfig()
_OTLP_URL = r"((https?|grpcs?)://)?([\w.-]+|\[[\da-fA-F:.]+\])(:\d+)?(/\S*)?"

# What one role may set for itself. The rest describes the service, or must agree for a hand-off.
PER_ROLE = (
    "gpu_memory_utilization",
    "host_blocks",
    "max_num_batched_tokens",
    "max_num_seqs",
    "num_blocks",
    "num_window_blocks",
    "num_state_slots",
)


class Settings(BaseModel):
    # An error mustn't repeat its input, which holds the keys.
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, hide_input_in_errors=True
    )

    model: str = Field(min_length=1, description="A name on the Hugging Face hub, or a folder.")
    revision: str | None = Field(None, description="The hub branch, tag or commit.")
    download_dir: Path | None = Field(None, description="Where downloaded models are kept.")
    served_model_name: str | None = Field(None, description="The model's name in the API.")
    model_aliases: tuple[str, ...] = Field((), description="More names that requests may use.")
    hf_overrides: dict[str, Any] | None = Field(
        None, description="Keys to change in the model's config.json."
    )
    chat_template: Path | None = Field(None, description="A Jinja file to replace the model's own.")
    trust_remote_code: bool = Field(False, description="Run a tokenizer that comes as a program.")
    ignore_generation_config: bool = Field(
        False, description="Take only the end tokens from the model's generation_config.json."
    )
    tool_call_parser: str = Field(
        "auto", description="The format of the model's tool calls. auto follows the model."
    )
    reasoning_parser: str = Field(
        "auto", description="The format of the model's reasoning. auto follows the model."
    )

    prefill: int = Field(1, ge=0, description="Prefill workers. With 0, decode workers do both.")
    decode: int = Field(1, ge=1, description="Decode workers.")
    host: str = Field("127.0.0.1", min_length=1, description="Where HTTP and gRPC listen.")
    port: int = Field(8000, ge=1, le=65535, description="The HTTP port.")
    grpc_port: int = Field(9000, ge=1, le=65535, description="The gRPC port.")
    api_key: str | None = Field(
        None, min_length=1, repr=False, description="The key that clients need, or BATON_API_KEY."
    )
    no_api_key: bool = Field(False, description="Serve beyond loopback with no key, for a proxy.")
    admin_key: str | None = Field(
        None, min_length=1, repr=False, description="The key for changes, or BATON_ADMIN_KEY."
    )
    allowed_origins: str | None = Field(
        None, description="The web pages that may call, by CORS: origins with commas, or *."
    )
    keep_alive_seconds: float = Field(
        75.0, gt=0, description="How long a connection may idle, or take to send a request."
    )
    ssl_certfile: Path | None = Field(None, description="A PEM certificate chain, to turn on TLS.")
    ssl_keyfile: Path | None = Field(None, description="The certificate's private key.")

    address: str | None = Field(
        None, min_length=1, description="A running Ray cluster to join: auto, or its HOST:PORT."
    )
    name: str = Field(
        "baton", pattern=r"^\w[\w.-]{0,62}$", description="The service's name on that cluster."
    )
    detach: bool = Field(False, description="Return once it serves, and leave it on that cluster.")
    routers: int = Field(1, ge=1, description="Routers. One is on the head; more take a node each.")

    device: Literal["auto", "cpu", "cuda"] = Field("auto", description="auto is cuda if present.")
    gpus_per_worker: float | None = Field(
        None, gt=0, le=1, description="A worker's share of a GPU. By default, as much as there is."
    )
    gpu_memory_utilization: float = Field(
        _ENGINE.gpu_memory_utilization,
        gt=0,
        le=1,
        description="The part of each GPU's memory that its workers may use.",
    )
    dtype: DtypeName = Field(
        _ENGINE.dtype, description="auto is the fast choice, float32 the exact one."
    )
    kv_cache_dtype: CacheDtypeName = Field(
        _ENGINE.kv_cache_dtype, description="auto follows --dtype. fp8 halves a 16-bit cache."
    )
    quantization: Literal["int8"] | None = Field(
        None, description="Round a 16-bit model's weights as they load. Others need no flag."
    )
    enforce_eager: bool = Field(
        _ENGINE.enforce_eager, description="Decode without padding or CUDA graphs."
    )

    speculative: Literal["ngram", "mtp"] | None = Field(
        None, description="Draft from a request's own tokens, or with the model's MTP layer."
    )
    num_speculative_tokens: int | None = Field(
        None, ge=1, le=15, description="Drafts in a step. By default 5 for ngram and 3 for mtp."
    )
    tensor_parallel_size: int = Field(1, ge=1, description="Devices that divide a worker's model.")
    prefill_tp: int | None = Field(None, ge=1, description="The same, for prefill workers alone.")
    decode_tp: int | None = Field(None, ge=1, description="The same, for decode workers alone.")
    data_parallel_size: int = Field(
        1, ge=1, description="A worker's attention groups, each with its own requests."
    )
    prefill_dp: int | None = Field(None, ge=1, description="The same, for prefill workers alone.")
    decode_dp: int | None = Field(None, ge=1, description="The same, for decode workers alone.")
    enable_expert_parallel: bool = Field(
        True, description="Always so: a worker's experts are spread over all of its ranks."
    )

    max_model_len: int | None = Field(
        None, ge=2, description="The most tokens in a request. By default, as many as fit."
    )
    max_num_seqs: int | None = Field(None, ge=1, description="The most requests a worker runs.")
    max_num_batched_tokens: int | None = Field(None, ge=1, description="The most tokens in a step.")
    block_size: int = Field(_ENGINE.block_size, ge=1, description="Tokens in a KV page.")
    num_blocks: int | None = Field(None, ge=2, description="KV pages, one of them scratch.")
    num_window_blocks: int | None = Field(
        None, ge=2, description="Pages for sliding-window layers, one of them scratch."
    )
    num_state_slots: int | None = Field(
        None, ge=2, description="Slots for recurrent state, one of them scratch."
    )
    max_num_queued_reqs: int = Field(
        1024, ge=1, description="The most choices that a router lets wait for a first token."
    )
    enable_prefix_caching: bool = Field(
        _ENGINE.enable_prefix_caching, description="Reuse the cache of shared prefixes."
    )
    host_blocks: int = Field(
        _ENGINE.host_blocks, ge=0, description="KV pages in host memory, as a second tier."
    )
    local_prefill_tokens: int = Field(
        _ENGINE.local_prefill_tokens,
        ge=0,
        description="Prompts with at most this many uncached tokens aren't split.",
    )
    lease_seconds: float = Field(
        30.0, gt=0, description="How long a prefill worker keeps a prompt's cache for its reader."
    )
    checksum_transfers: bool = Field(False, description="Compare every transfer at both ends.")
    nixl_backend: Literal["ucx", "libfabric"] = Field(
        "ucx", description="What moves the cache. libfabric is for AWS's EFA."
    )
    hang_seconds: float = Field(
        10.0, ge=1, description="How long a worker may be silent, or stuck, before it is replaced."
    )
    recovery_seconds: float = Field(
        300.0, ge=0, description="How long a stream waits for a decode worker when none is left."
    )
    drain_seconds: float = Field(
        60.0, ge=0, description="How long a stopping worker or router may take to finish requests."
    )

    min_prefill: int | None = Field(None, ge=1, description="The fewest prefill workers.")
    max_prefill: int | None = Field(None, ge=1, description="The most prefill workers.")
    min_decode: int | None = Field(None, ge=1, description="The fewest decode workers.")
    max_decode: int | None = Field(None, ge=1, description="The most decode workers.")
    ttft_slo_ms: float = Field(2000.0, gt=0, description="The target time to a first token.")
    itl_slo_ms: float = Field(100.0, gt=0, description="The target time between tokens.")
    otlp_traces_endpoint: str | None = Field(
        None, description="An OpenTelemetry receiver's URL, to send it a trace of each request."
    )
    flip_roles: bool = Field(False, description="Move workers to the role that misses its target.")

    unpinned: dict[str, str | None] | None = None
    """Not a setting: the model, revision and name as they were given, once those are resolved."""

    prefill_overrides: dict[str, Any] = Field(default_factory=dict)
    decode_overrides: dict[str, Any] = Field(default_factory=dict)

    @field_validator("hf_overrides", mode="before")
    @classmethod
    def _from_json(cls, value: object) -> object:
        return json.loads(value) if isinstance(value, str) else value

    @field_validator("model_aliases", mode="before")
    @classmethod
    def _from_one_name(cls, value: object) -> object:
        return [value] if isinstance(value, str) else value

    @field_validator("max_model_len", mode="before")
    @classmethod
    def _from_auto(cls, value: object) -> object:
        return None if value == "auto" else value

    @field_validator("prefill_overrides", "decode_overrides")
    @classmethod
    def _check_overrides(cls, overrides: dict[str, Any]) -> dict[str, Any]:
        for name in overrides:
            if name not in PER_ROLE:
                raise ValueError(f"{name} can't be set for one role; {', '.join(PER_ROLE)} can")
        try:
            cls(model="any", **overrides)
        except ValidationError as error:
            problem = error.errors()[0]
            raise ValueError(f"{problem['loc'][0]}: {problem['msg']}") from None
        return overrides

    @field_validator("otlp_traces_endpoint")
    @classmethod
    def _check_endpoint(cls, url: str | None) -> str | None:
        if url is not None and not re.fullmatch(_OTLP_URL, url):
            raise ValueError("must be like http://HOST:4317, or http://HOST:4318/v1/traces")
        return url

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.port == self.grpc_port:
            raise ValueError(f"--port and --grpc-port must differ, but both are {self.port}")
        if self.no_api_key and self.api_key:
            raise ValueError("--no-api-key can't be combined with --api-key or BATON_API_KEY")
        if self.admin_key and self.admin_key == self.api_key:
            raise ValueError("--admin-key must differ from the API key, which every client has")
        if self.ssl_keyfile and not self.ssl_certfile:
            raise ValueError("--ssl-keyfile needs --ssl-certfile")
        if not self.address and self.detach:
            raise ValueError("--detach needs --address, a Ray cluster to leave the service on")
        if self.address == "local" or "://" in (self.address or ""):
            raise ValueError("--address must be auto, or the HOST:PORT of a Ray cluster's head")
        if not self.enable_expert_parallel:
            raise ValueError(
                "--enable-expert-parallel can't be turned off: a rank holds whole experts"
            )
        if self.num_speculative_tokens and not self.speculative:
            raise ValueError("--num-speculative-tokens needs --speculative")
        return self

    @model_validator(mode="after")
    def _check_step(self) -> Self:
        """Every running request decodes in every step, so a step must have room for them all."""
        for role, own in {
            "prefill": self.prefill_overrides,
            "decode": self.decode_overrides,
        }.items():
            budget = own.get("max_num_batched_tokens", self.max_num_batched_tokens)
            seats = own.get("max_num_seqs", self.max_num_seqs)
            if budget and seats and int(seats) > int(budget):
                limit = f"a {role} worker's --max-num-batched-tokens, which is {budget}"
                raise ValueError(f"--max-num-seqs is {seats}, but can't exceed {limit}")
        budget = self.decode_overrides.get("max_num_batched_tokens", self.max_num_batched_tokens)
        if budget and (self.num_speculative_tokens or 0) >= int(budget):
            raise ValueError("--num-speculative-tokens must be below --max-num-batched-tokens")
        return self

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        if not self.prefill and (self.min_prefill or self.max_prefill):
            raise ValueError("--min-prefill and --max-prefill can't be combined with --prefill 0")
        if not self.prefill and self.flip_roles:
            raise ValueError("--flip-roles can't be combined with --prefill 0")
        for role in self.worker_counts():
            for name in (role, f"min_{role}"):
                count, most = getattr(self, name), getattr(self, f"max_{role}")
                if count and most and count > most:
                    flag = name.replace("_", "-")
                    raise ValueError(f"--{flag} is {count}, but --max-{role} is {most}")
        return self

    @property
    def model_name(self) -> str:
        """In the API."""
        return self.served_model_name or self.model

    def secrets(self) -> dict[str, str | None]:
        return {name: getattr(self, name) for name in KEYS}

    def tensor_ranks(self, role: RoleName) -> int:
        """How many processes an attention group has."""
        own = self.prefill_tp if role == "prefill" else self.decode_tp
        return own or self.tensor_parallel_size

    def groups(self, role: RoleName) -> int:
        own = self.prefill_dp if role == "prefill" else self.decode_dp
        return own or self.data_parallel_size

    def ranks(self, role: RoleName) -> int:
        """How many processes a worker has."""
        return self.groups(role) * self.tensor_ranks(role)

    def worker_counts(self) -> dict[RoleName, int]:
        """The roles that have workers, and how many each starts with."""
        counts: dict[RoleName, int] = {
            "prefill": max(self.prefill, self.min_prefill or 0),
            "decode": max(self.decode, self.min_decode or 0),
        }
        return {role: count for role, count in counts.items() if count}

    def worker_bounds(self, role: RoleName) -> tuple[int, int]:
        """The autoscaler's range. An end that isn't given is the starting count."""
        count = self.worker_counts()[role]
        return getattr(self, f"min_{role}") or count, getattr(self, f"max_{role}") or count

    def most_workers(self, role: RoleName | None = None) -> int:
        """Of one role, or of all."""
        roles = [role] if role else self.worker_counts()
        return sum(most for _, most in map(self.worker_bounds, roles))

    def most_ranks(self, role: RoleName | None = None) -> int:
        """The processes of that many workers."""
        roles = [role] if role else self.worker_counts()
        return sum(self.most_workers(each) * self.ranks(each) for each in roles)

    def for_role(self, role: RoleName) -> "Settings":
        """These settings with one role's overrides applied."""
        overrides = self.prefill_overrides if role == "prefill" else self.decode_overrides
        return Settings(**self.model_dump() | overrides)

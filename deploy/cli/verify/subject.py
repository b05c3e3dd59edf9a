"""The service under test, as the checks handle it."""

import contextlib
import functools
import random
import secrets
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import psutil
from prometheus_client.parser import text_string_to_metric_families

from baton.client import Client
from baton.engine_config import EngineConfig
from baton.errors import SetupError
from baton.settings import RoleName, Settings
from deploy.launch.check import count_gpus
from deploy.ray_compat import cluster
from deploy.remote import NETWORK_ERRORS, Remote, ServiceError

POLL_SECONDS = 0.25
STALE_SECONDS = 1.2
"""The most by which a worker's metrics and status lag."""
REQUEST_SECONDS = 600
"""What one may take, beyond a recovery."""
CANDIDATES = 20
COUNT = 8
"""Tokens in a short answer."""
# Prompts are drawn from these tokens: a model's rarest ones can have any numerics.
WORDS = (
    "In 1873 the harbour town had two bakers, one doctor and a ferry that left at dawn. Nobody "
    "knew why the old clock ran fast, but children said it wanted winter to end. Write down what "
    "you see: red boats, 45 gulls, wet rope, and a long road going north through the hills."
)


@dataclass(slots=True)
class Answer:
    prompt: Sequence[int]
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    candidates: list[dict[int, float]] = field(default_factory=list)


class Subject:
    """No request shares a salt with another, so no cache can hide a hand-off."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.remote = Remote(f"http://127.0.0.1:{settings.port}", settings.admin_key, "admin_key")
        self.api = Remote(self.remote.url, settings.api_key)
        self._client = Client(f"127.0.0.1:{settings.grpc_port}", api_key=settings.api_key)
        self.timeout = settings.recovery_seconds + REQUEST_SECONDS
        self._random = random.Random(0)

    def close(self) -> None:
        self._client.close()

    def await_start(self) -> None:
        print(
            f"Starting {self.settings.model_name} ...",
            file=sys.stderr,
        )
        while True:
            try:
                self.remote.open("/health").close()
                break
            except (ServiceError, *NETWORK_ERRORS):
                time.sleep(POLL_SECONDS)
        self.context = self._client.get_model().max_model_len
        self.longest_prompt = max(1, self.context - COUNT - 1)
        """The longest whose short answer can be scored."""
        self.identity = self.remote.call("/admin/workers")[-1]["identity"]
        self._words = self._client.tokenize(WORDS, add_special_tokens=False)
        if self.settings.address:
            self._cluster_gpus = cluster.join(self.settings.address)

    @functools.cached_property
    def on_gpu(self) -> bool:
        if self.settings.device != "auto":
            return self.settings.device == "cuda"
        return (self._cluster_gpus if self.settings.address else count_gpus(self.settings)) > 0

    @property
    def chunk(self) -> int:
        """The most prompt tokens in a step."""
        own = self.settings.for_role("prefill")
        limits = own.model_dump(include={"max_num_batched_tokens", "max_num_seqs"})
        return EngineConfig(gpu=0 if self.on_gpu else None, **limits).token_budget

    def prompt(self, length: int) -> list[int]:
        return self._random.choices(self._words, k=length)

    def ask(
        self, prompt: Sequence[int], count: int, on_token: Callable[[], None] = lambda: None
    ) -> Answer:
        answer = Answer(prompt)
        for piece in self._client.stream(prompt, logprobs=CANDIDATES, **self._options(count)):
            answer.tokens += piece.token_ids
            for entry in piece.logprobs:
                answer.logprobs.append(entry.logprob)
                answer.candidates.append({each.token_id: each.logprob for each in entry.top})
            on_token()
        if len(answer.tokens) != count:
            raise SetupError(f"a request for {count} tokens got {len(answer.tokens)}")
        return answer

    def ask_together(self, prompts: Sequence[Sequence[int]], count: int) -> list[Answer]:
        with ThreadPoolExecutor(len(prompts)) as pool:
            return list(pool.map(lambda prompt: self.ask(prompt, count), prompts))

    def score(self, answer: Answer) -> list[float]:
        """Its tokens' log-probabilities as part of a prompt: eager, and from no cache."""
        whole = [*answer.prompt, *answer.tokens]
        scores = self._client.generate(whole, prompt_logprobs=0, **self._options(1)).prompt_logprobs
        return [entry.logprob for entry in scores[-len(answer.tokens) :]]

    def counters(self) -> Callable[..., int]:
        """The metrics as they are now. The result sums a series, given its name and any labels."""
        time.sleep(STALE_SECONDS)
        with self.remote.open("/metrics") as response:
            families = list(text_string_to_metric_families(response.read().decode()))
        return lambda name, **labels: sum(
            int(sample.value)
            for family in families
            for sample in family.samples
            if sample.name == f"baton_{name}_total" and labels.items() <= sample.labels.items()
        )

    def status(self) -> dict[str, Any]:
        return self.remote.call("/admin/status")

    def links(self) -> dict[tuple[str, str], dict[str, Any]]:
        """Those that have been used, by source and reader."""
        time.sleep(2 * STALE_SECONDS)  # The worker's lag, and then the router's.
        workers = self.status()["workers"]
        return {(link["source"], each["id"]): link for each in workers for link in each["links"]}

    def workers(self, role: RoleName) -> dict[str, int]:
        """The process of each one in service."""
        rows = self.remote.call("/admin/workers")
        return {r["id"]: r["pid"] for r in rows if (r["role"], r["state"]) == (role, "ready")}

    def await_workers(self, role: RoleName, count: int, without: str = "") -> None:
        deadline = time.monotonic() + self.timeout
        while True:
            now = self.workers(role)
            if len(now) == count and without not in now:
                return
            if time.monotonic() > deadline:
                raise SetupError(f"{len(now)} {role} workers are in service, not {count}")
            time.sleep(POLL_SECONDS)

    def await_replacement(self, role: RoleName, worker: str) -> float:
        """Returns the seconds that it took."""
        began = time.monotonic()
        self.await_workers(role, self.settings.worker_counts()[role], without=worker)
        return time.monotonic() - began

    def restart_controller(self) -> None:
        """Kills that of our private Ray, and returns when its successor manages the workers."""
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                if " ".join(process.cmdline()).startswith("ray::ServeController"):
                    process.kill()
                    break
        else:
            raise SetupError("Serve's controller isn't a process that this command started")
        deadline = time.monotonic() + self.timeout
        while time.monotonic() < deadline:
            time.sleep(STALE_SECONDS)
            with contextlib.suppress(ServiceError):
                if all(worker["pid"] for worker in self.status()["workers"]):
                    return
        raise SetupError("Serve's controller didn't come back")

    def pick_victim(self, role: RoleName) -> tuple[str, Callable[[], None]]:
        """One of this service's workers, and what kills it at once."""
        worker, pid = min(self.workers(role).items())
        if self.settings.address:
            from deploy.ray_compat.replica import replica_killer

            return worker, replica_killer(self.settings.name, role, worker)
        for process in psutil.Process().children(recursive=True):
            if process.pid == pid:
                return worker, process.kill
        raise SetupError(f"{worker} isn't a process that this command started")

    def _options(self, count: int) -> dict[str, Any]:
        greedy = dict(temperature=0, repetition_penalty=1, ignore_eos=True, max_tokens=count)
        return dict(greedy, cache_salt=secrets.token_hex(8), timeout=self.timeout)

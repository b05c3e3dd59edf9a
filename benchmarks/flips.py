"""Flipping roles against every fixed split of the same workers, on a load that swings.

A simulation: the workers are a cost model, and the meters and the policy are the service's own.
"""

import random
from collections import Counter, deque
from dataclasses import dataclass, field

from baton.settings import RoleName, Settings
from baton.v1 import worker_pb2 as pb
from deploy.control.autoscale import RoleLoad
from deploy.control.flips import OTHER, role_to_grow
from deploy.control.meter import Meter, load_of

WORKERS = 6
SETTINGS = Settings(model="any", ttft_slo_ms=3000, itl_slo_ms=40, flip_roles=True)
PROMPT_TOKENS_PER_SECOND = 8000
STEP_SECONDS, ROW_SECONDS = 0.015, 0.0005
CACHE_TOKENS = 400_000
FLIP_SECONDS = 1.0
TICKS_PER_SECOND = 10


@dataclass(frozen=True, slots=True)
class Phase:
    seconds: int
    requests_per_second: float
    prompt_tokens: int
    output_tokens: int


LONG_PROMPTS = Phase(300, 3.0, 8000, 100)
LONG_OUTPUTS = Phase(300, 4.0, 400, 1000)


@dataclass(slots=True, eq=False)
class Stream:
    arrived_at: float
    prompt_tokens: int
    output_tokens: int
    to_compute: float
    generated: float = 0
    first_token_at: float | None = None


@dataclass(slots=True, eq=False)
class Worker:
    role: RoleName
    streams: deque[Stream] = field(default_factory=deque)
    meter: Meter = field(default_factory=Meter)
    totals: Counter[str] = field(default_factory=Counter)
    flips_at: float | None = None

    def work(self, seconds: float) -> list[Stream]:
        """Returns the streams that it has finished its part of."""
        if self.role == "prefill":
            budget = seconds * PROMPT_TOKENS_PER_SECOND
            for stream in self.streams:
                tokens = min(budget, stream.to_compute)
                stream.to_compute, budget = stream.to_compute - tokens, budget - tokens
                self.totals.update(prompt_tokens=tokens, busy=tokens / PROMPT_TOKENS_PER_SECOND)
            done = [stream for stream in self.streams if stream.to_compute <= 0]
        else:
            steps = seconds / (STEP_SECONDS + ROW_SECONDS * len(self.streams))
            for stream in self.streams:
                stream.generated += steps
            if self.streams:
                self.totals.update(steps=steps, busy=seconds)
            done = [stream for stream in self.streams if stream.generated >= stream.output_tokens]
        for stream in done:
            self.streams.remove(stream)
        return done

    def status(self) -> pb.Status:
        held = sum(stream.prompt_tokens + stream.generated for stream in self.streams)
        return pb.Status(
            running=len(self.streams),
            cache_usage=min(1, held / CACHE_TOKENS),
            queued_tokens=int(sum(stream.to_compute for stream in self.streams)),
            prompt_tokens=int(self.totals["prompt_tokens"]),
            steps=int(self.totals["steps"]),
            busy_seconds=self.totals["busy"],
        )


class Simulation:
    def __init__(self, prefill: int, flipping: bool) -> None:
        roles: list[RoleName] = ["prefill"] * prefill + ["decode"] * (WORKERS - prefill)
        self.workers = [Worker(role) for role in roles]
        self.flipping, self.flips = flipping, 0
        self.sent = self.met = 0
        self._counts = Counter(roles)
        self._histories: dict[RoleName, list[RoleLoad]] = {"prefill": [], "decode": []}
        self._now = 0.0

    def run(self, phases: list[Phase], seed: int = 0) -> float:
        """The share of requests that met both targets."""
        rng = random.Random(seed)
        for phase in [*phases, Phase(60, 1e-9, 1, 1)]:  # The last lets the streams end.
            arrival = self._now + rng.expovariate(phase.requests_per_second)
            for tick in range(phase.seconds * TICKS_PER_SECOND):
                self._now += 1 / TICKS_PER_SECOND
                while arrival < self._now:
                    prompt = int(phase.prompt_tokens * rng.uniform(0.5, 1.5))
                    output = int(phase.output_tokens * rng.uniform(0.5, 1.5))
                    self._place(Stream(arrival, prompt, output, prompt), "prefill")
                    self.sent += 1
                    arrival += rng.expovariate(phase.requests_per_second)
                self._step()
                if self.flipping and tick % TICKS_PER_SECOND == 0:
                    self._control()
        return self.met / self.sent

    def _serving(self, role: RoleName) -> list[Worker]:
        return [each for each in self.workers if each.role == role and each.flips_at is None]

    def _place(self, stream: Stream, role: RoleName) -> None:
        def load(worker: Worker) -> float:
            return sum(each.to_compute or 1 for each in worker.streams)

        min(self._serving(role), key=load).streams.append(stream)

    def _step(self) -> None:
        for worker in self.workers:
            for stream in worker.work(1 / TICKS_PER_SECOND):
                if worker.role == "prefill":
                    stream.first_token_at = stream.first_token_at or self._now
                    self._place(stream, "decode")
                else:
                    self._score(stream)
            if worker.flips_at and worker.flips_at <= self._now and not worker.streams:
                worker.role, worker.flips_at = OTHER[worker.role], None

    def _score(self, stream: Stream) -> None:
        assert stream.first_token_at is not None
        ttft_ms = 1000 * (stream.first_token_at - stream.arrived_at)
        itl_ms = 1000 * (self._now - stream.first_token_at) / stream.output_tokens
        self.met += ttft_ms <= SETTINGS.ttft_slo_ms and itl_ms <= SETTINGS.itl_slo_ms

    def _control(self) -> None:
        for worker in self.workers:
            worker.meter.read(self._now, worker.status())
        starved = False
        for role, history in self._histories.items():
            load = load_of([[each.meter] for each in self._serving(role)], starved)
            starved = load.requests > load.workers
            if history and history[-1].workers != load.workers:
                history.clear()
            history.append(load)
        if role := role_to_grow(self._counts, self._histories, SETTINGS):
            self._flip(min(self._serving(OTHER[role]), key=lambda each: len(each.streams)))

    def _flip(self, worker: Worker) -> None:
        self.flips += 1
        self._counts.update({worker.role: -1, OTHER[worker.role]: 1})
        worker.flips_at = self._now + FLIP_SECONDS
        while worker.role == "decode" and worker.streams:  # A stream that moves is computed again.
            stream = worker.streams.pop()
            stream.to_compute = stream.prompt_tokens + stream.generated
            self._place(stream, "prefill")


def main() -> None:
    phases = [LONG_PROMPTS, LONG_OUTPUTS] * 3
    for prefill in range(1, WORKERS):
        share = Simulation(prefill, flipping=False).run(phases)
        print(f"{prefill} prefill, {WORKERS - prefill} decode: {share:.1%} met both targets")
    simulation = Simulation(WORKERS // 2, flipping=True)
    print(f"flipping: {simulation.run(phases):.1%}, with {simulation.flips} flips")


if __name__ == "__main__":
    main()

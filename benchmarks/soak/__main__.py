"""Disturb a real `baton serve` under load, in every way that it should survive.

Run `python -m benchmarks.soak` from a checkout. The seed fixes the requests, the cancels and the
faults; where each fault finds the requests is up to the machine. It exits with 1 if a promise was
broken. Times are reported, not judged.
"""

import argparse
import asyncio
import itertools
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from benchmarks.soak.faults import CYCLE, Faults
from benchmarks.soak.traffic import Request
from benchmarks.soak.trial import Trial, make_model
from tests.support.service import Service

# The prefix cache fills whatever pools it has, so they are pinned.
CONFIG = """
prefill: 2
decode: 2
dtype: float32
device: cpu
num-blocks: 512
num-state-slots: 32
max-num-seqs: 8
max-num-batched-tokens: 48
max-num-queued-reqs: 24
lease-seconds: 1
prefill_overrides: {num-blocks: 64}
"""


async def under_faults(faults: Faults, requests: int, count: int) -> None:
    """One worker of each role is never ended, so that its memory can be followed throughout."""
    trial = faults.trial
    spared = {row["role"]: row["pid"] for row in await trial.workers()}
    faults.spared, faults.share = set(spared.values()), -(-requests // count)
    watched = {"router": trial.router()} | {r: trial.process(pid) for r, pid in spared.items()}
    memory: dict[str, list[float]] = {name: [] for name in watched}
    plan = []
    while len(plan) < count:
        plan += faults.rng.sample(CYCLE, len(CYCLE))[: count - len(plan)]
    for number, (how, *arguments) in enumerate(plan, 1):
        print(time.strftime("%X"), f"fault {number}:", how, *arguments, file=sys.stderr, flush=True)
        await getattr(faults, how)(*arguments)
        for name, process in watched.items():
            memory[name].append(process.memory_info().rss / 2**20)

    trial.report("Faults", dict(Counter(how for how, *_ in plan)))
    trial.report("Requests and choices", dict(Counter(each.outcome for each in trial.sent)))
    failed = sum(
        each.outcome not in ("finished", "cancelled")
        and not (each.outcome == "refused" and place in faults.refusable)
        for place, each in enumerate(trial.sent)
    )
    trial.report("Failed streams", failed, not failed)
    for name in ("migrations", "handoff_retries"):
        trial.report(f"baton_{name}_total", await trial.total(name))
    await trial.report_idle()
    for name, sizes in memory.items():
        quarters = [sizes[(len(sizes) - 1) * part // 4] for part in range(5)]
        flat = sizes[-1] <= 1.05 * quarters[2]
        trial.report(f"MiB of {name}, by quarter", " ".join(f"{q:.0f}" for q in quarters), flat)
    faults.spared, faults.share = set(), 0


async def resumption(faults: Faults, kills: int) -> None:
    """The longest silence of any stream, from just before each kill to the stream's end."""
    gaps, whole = [], True
    for _ in range(kills):
        async with faults.long_streams(400) as streams:
            await faults.kill("decode")
        whole &= all(stream.outcome == "finished" for stream in streams)
        gaps.append(max(b - a for s in streams for a, b in itertools.pairwise(s.times)))
    faults.trial.report("Seconds to resume after a kill", " ".join(f"{g:.2f}" for g in gaps), whole)


async def router_death(faults: Faults) -> None:
    """Workers that ran its streams to their end would be idle too, so count their steps."""
    trial, length = faults.trial, 1900

    async def steps() -> int:
        await asyncio.sleep(1.2)
        return await trial.total("decode_steps")

    rows, router, before = await trial.workers(), trial.router(), await steps()
    async with faults.long_streams(length) as streams:
        router.kill()
        killed_at = time.monotonic()
    told = all(stream.outcome.startswith("UNAVAILABLE") for stream in streams)
    trial.report("Router killed: its clients got UNAVAILABLE", "yes" if told else "no", told)
    same = await trial.workers() == rows
    trial.report("Seconds until it was back", f"{time.monotonic() - killed_at:.0f}", same)
    await trial.report_idle()
    spent = await steps() - before
    trial.report(f"Decode steps spent on its {length}-token streams", spent, spent < length)
    await trial.client.close()  # Its channel is backing off.
    trial.client = trial.connect()


async def loss_of_a_model(faults: Faults) -> None:
    """The weights change, and every decode worker that has the old ones dies."""
    trial = faults.trial
    victims = [trial.process(r["pid"]) for r in await trial.workers() if r["role"] == "decode"]
    with faults.swapped():
        async with faults.long_streams(1900) as streams:
            for victim in victims:
                victim.kill()
    told = all("the model was replaced" in stream.outcome for stream in streams)
    trial.report("Streams of a model that is gone were told so", "yes" if told else "no", told)
    await trial.send(last := Request([3, 4, 5], 8))
    trial.report("The next request", last.outcome, last.outcome == "finished")


async def run(service: Service, options: argparse.Namespace, link: Path, other: Path) -> Trial:
    trial = Trial(service)
    faults = Faults(trial, options.seed, link, other)
    if options.faults:
        await under_faults(faults, options.requests, options.faults)
    await resumption(faults, options.timed_kills)
    await router_death(faults)
    await loss_of_a_model(faults)
    await trial.client.close()
    return trial


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000, help="beside those of the faults")
    parser.add_argument("--faults", type=int, default=200, help="0 leaves out the long phase")
    parser.add_argument("--timed-kills", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    model, other = (make_model(seed=seed, max_position_embeddings=2048) for seed in range(2))
    with tempfile.TemporaryDirectory() as folder:
        link, config = Path(folder, "model"), Path(folder, "soak.yaml")
        link.symlink_to(model)
        config.write_text(CONFIG)
        with Service(link, "--config", config) as service:
            service.wait_ready()
            try:
                trial = asyncio.run(run(service, options, link, other))
            finally:
                print(service.output, file=sys.stderr)
    trial.check_tokens(model, other)
    sys.exit(bool(trial.broken))


if __name__ == "__main__":
    main()

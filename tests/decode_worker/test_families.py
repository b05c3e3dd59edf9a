"""The families that no test serves through Ray, split over NIXL."""

import pytest

from tests.support.checkpoints import EVERY_FAMILY, FAMILIES, WINDOW
from tests.support.fleet import cluster
from tests.support.models import tiny
from tests.support.mtp import with_mtp
from tests.support.oracle import random_prompt

pytestmark = pytest.mark.anyio

PAGE, CHUNK = 16, 40
# The prefill worker stops a token short, so each edge matters for the next length too.
EDGES = [1, PAGE, WINDOW, CHUNK, 3 * PAGE]
LENGTHS = [edge + shift for edge in EDGES for shift in range(3)] + [2 * CHUNK + 2]
OPTIONS = dict(max_num_batched_tokens=CHUNK, checksum_transfers=True)
OTHERS = [name for name in EVERY_FAMILY if name not in FAMILIES and not name.endswith("_text")]


async def check_cold_and_warm(service, salt):
    for length in LENGTHS:  # Alone, so that the chunks end where the budget does.
        service.salt = f"{salt} {length}".encode()
        answers = [await service.exact(random_prompt(length), 3) for _ in range(2)]
        assert [answer.cached_tokens for answer in answers] == [0, (length - 1) // PAGE * PAGE]


@pytest.mark.parametrize("family", OTHERS)
async def test_exact_around_pages_chunks_and_windows(family):
    async with cluster(tiny(family), **OPTIONS) as service:
        await check_cold_and_warm(service, "one rank")
        assert service.metric("kv_transfer_checked_bytes_total") > 0
        assert not service.fleet.retries


@pytest.mark.parametrize("family", OTHERS)
@pytest.mark.sampled("deepseek_v4")
async def test_exact_with_two_ranks(family):
    async with cluster(tiny(family), **OPTIONS) as service:
        prefill_1, decode_1 = service.servers
        prefill_2, decode_2 = [
            await service.add(role, tensor_parallel_size=2) for role in ("prefill", "decode")
        ]
        await service.fleet.set_workers([prefill_2.address, decode_2.address])
        await check_cold_and_warm(service, "two ranks")
        for turn, pair in enumerate([(prefill_2, decode_1), (prefill_1, decode_2)]):
            await service.fleet.set_workers(server.address for server in pair)
            service.salt = bytes([turn])
            await service.exact(random_prompt(LENGTHS[-1]), 3)
        assert service.metric("kv_transfer_checked_bytes_total") > 0
        assert not service.fleet.retries
        await service.until_idle()


@pytest.mark.parametrize("family", ["qwen3_5", "deepseek_v3"])
async def test_as_many_mtp_drafts_are_accepted_split_as_colocated(family):
    counts = []
    for prefill in (1, 0):
        options = dict(speculative="mtp", max_num_batched_tokens=CHUNK)
        async with cluster(with_mtp(family, damping=0.05), prefill, **options) as service:
            for engine in (server.role.loop.engine for server in service.servers):
                for pool in engine.pools.tensors.values():
                    pool[1:] = float("nan")  # So that a layer that is left behind shows.
            await service.exact(random_prompt(90), 60)
            counts.append([service.metric(f"{n}draft_tokens_total") for n in ("accepted_", "")])
    split, colocated = counts
    assert split == colocated
    assert 0 < split[0] < split[1]

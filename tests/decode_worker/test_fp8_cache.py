"""An FP8 cache, split over NIXL."""

import asyncio
import contextlib

import pytest

from tests.support.engine import generate, make_engine
from tests.support.fleet import cluster, job
from tests.support.fp8_cache import scales_of, with_scales
from tests.support.models import tiny
from tests.support.oracle import TOLERANCE, random_prompt

pytestmark = pytest.mark.anyio
KINDS = ("kv", "window", "state")


@pytest.mark.parametrize("family", ["gpt_oss", "kimi_linear"])
async def test_split_equals_colocated_and_moves_half_the_bytes(family, tmp_path):
    """Between them they have keys and values, a window, latents and recurrent state."""
    folder = with_scales(tiny(family), tmp_path / "scaled")
    cold = random_prompt(33)
    prompts = [cold, cold + random_prompt(20)]
    with contextlib.closing(make_engine(folder, kv_cache_dtype="float16")) as engine:
        wide = {kind: engine.pools.layout.entry_bytes(kind) for kind in KINDS}
    with contextlib.closing(make_engine(folder, kv_cache_dtype="fp8")) as engine:
        expected = await asyncio.to_thread(generate, engine, prompts, 5)
    halved = dict(kv=wide["kv"] // 2, window=wide["window"] // 2, state=wide["state"])

    async with cluster(folder, kv_cache_dtype="fp8", checksum_transfers=True) as service:
        prefill, decode = service.servers
        pools = decode.role.loop.engine.pools.tensors
        assert halved == {
            kind: sum(pool[0].nbytes for field, pool in pools.items() if field.group.kind == kind)
            for kind in KINDS
        }
        gang = await service.add("decode", tensor_parallel_size=2)
        for salt, worker in [(b"one", decode), (b"two", gang)]:
            await service.fleet.set_workers([prefill.address, worker.address])
            for prompt, (tokens, logprobs) in zip(prompts, expected, strict=True):
                (answer,) = await service.run(job(prompt, 5, cache_salt=salt))
                assert answer.tokens == tokens
                assert answer.logprobs == pytest.approx(logprobs, abs=TOLERANCE)
                assert answer.cached_tokens == (0 if prompt is cold else 32)
                if prompt is cold and worker is decode:
                    moved = {k: service.metric("kv_transfer_bytes_total", kind=k) for k in KINDS}
                    assert moved["kv"] == 2 * halved["kv"]
                    assert moved["state"] == halved["state"]
                    assert moved["window"] == 2 * halved["window"]
        assert service.computed("decode") == 4
        assert not service.fleet.retries


def test_the_scales_are_part_of_the_identity(tmp_path):
    def one_differs(layer):
        return (1.0, 1.0) if layer == 1 else scales_of(layer)

    identities = []
    for number, scales in enumerate([scales_of, scales_of, one_differs]):
        folder = with_scales(tiny("llama"), tmp_path / str(number), scales)
        with contextlib.closing(make_engine(folder, kv_cache_dtype="fp8")) as engine:
            identities.append(engine.identity)
    assert identities[0] == identities[1] != identities[2]

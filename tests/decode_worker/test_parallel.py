"""Workers of several ranks: real processes, gloo and NIXL."""

import asyncio
import os
import signal

import psutil
import pytest
import torch

from baton.engine.load_plan import LoadPlan
from baton.engine_config import EngineConfig
from baton.errors import SetupError
from baton.kernels.cpu import CpuKernels
from baton.models.checkpoint import Checkpoint
from baton.parallel import Group, Mesh
from tests.support.checkpoints import quantize
from tests.support.fleet import cluster, job, until
from tests.support.models import tiny
from tests.support.mtp import with_mtp
from tests.support.oracle import assert_exact, random_prompt

pytestmark = pytest.mark.anyio

FAMILIES = ["llama", "deepseek_v3", "nemotron_h", "kimi_linear"]


async def check_a_conversation(service, requests):
    """Concurrent requests; then a follow-up turn, which pulls the other way."""
    prompts = [random_prompt(1 + index * 40 // requests) for index in range(requests)]
    await asyncio.gather(*(service.exact(prompt, 3) for prompt in prompts))
    history = random_prompt(20, seed=1)
    history += (await service.exact(history, 30)).tokens
    assert (await service.exact(history + random_prompt(20))).cached_tokens == 48
    assert service.metric("kv_transfer_bytes_total", "prefill") > 0
    assert service.metric("kv_transfer_failures_total") == 0
    await service.until_idle()


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.sampled("nemotron_h")
async def test_two_to_one_one_to_two_and_two_to_two_are_exact(family):
    async with cluster(tiny(family), prefill=0, decode=1, checksum_transfers=True) as service:
        (decode_1,) = service.servers
        prefill_1 = await service.add("prefill")
        prefill_2, decode_2 = [
            await service.add(role, tensor_parallel_size=2) for role in ("prefill", "decode")
        ]
        for turn, pair in enumerate(
            [(prefill_2, decode_1), (prefill_1, decode_2), (prefill_2, decode_2)]
        ):
            await service.fleet.set_workers(server.address for server in pair)
            service.salt = bytes([turn])
            moved = service.metric("kv_transfer_checked_bytes_total")
            await check_a_conversation(service, requests=32 if family == "nemotron_h" else 6)
            assert service.metric("kv_transfer_checked_bytes_total") > moved


@pytest.mark.parametrize(
    ("family", "sizes", "changes"),
    [
        ("granitemoehybrid", (2, 1), dict(mamba_proj_bias=True, vocab_size=1001)),
        ("qwen3", (4, 2), dict(attention_bias=True, vocab_size=1002)),
        ("deepseek_v2", (1, 2), dict(n_routed_experts=7)),
        ("nemotron_h", (1, 4), dict(moe_latent_size=48, mlp_bias=True)),
    ],
)
@pytest.mark.sampled("granite|deepseek_v2")
async def test_heads_that_ranks_share_and_sizes_that_do_not_divide(family, sizes, changes):
    options = dict(prefill_tp=sizes[0], decode_tp=sizes[1])
    async with cluster(tiny(family, **changes), **options) as service:
        await check_a_conversation(service, requests=4)


async def test_fp8_blocks_may_be_divided(tmp_path):
    folder = tiny.__wrapped__("deepseek_v3")
    wide = tmp_path / "wide"
    quantize(folder, wide)
    async with cluster(folder, prefill_tp=2) as service:
        (answer,) = await service.run(job(prompt := random_prompt(40), 5))
    assert_exact(wide, prompt, answer.tokens, answer.logprobs)


async def test_every_other_feature_works_on_several_ranks():
    folder = with_mtp("nemotron_h", damping=0.015)
    options = dict(speculative="mtp", num_blocks=20, host_blocks=100, tensor_parallel_size=2)
    async with cluster(folder, **options) as service:
        await asyncio.gather(*(service.exact(random_prompt(20, seed), 70) for seed in range(4)))
        assert service.metric("retractions_total") > 0
        assert service.metric("accepted_draft_tokens_total") > 50
        prompt = random_prompt(30)
        penalized = dict(temperature=1, presence_penalty=1, prompt_logprobs=0)
        for answer in await service.run(
            *(job(prompt, 9, seed=seed, **penalized) for seed in range(2))
        ):
            assert_exact(folder, prompt, answer.tokens, answer.logprobs, greedy=False)
            scores = [entry.logprob for entry in answer.scores]
            assert_exact(folder, prompt[:1], prompt[1:], scores, greedy=False)
        await service.until_idle()


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP])
async def test_a_lost_rank_fails_its_worker_and_the_stream_moves(blow):
    prompt = random_prompt(20)
    async with cluster(tiny("nemotron_h"), prefill=0) as service:
        (spare,) = service.servers
        gang = await service.add("decode", decode_tp=2, hang_seconds=2)
        await service.fleet.set_workers([gang.address])
        (follower,) = gang.followers

        async def inject_fault(answers):
            if len(answers[0].tokens) == 5:
                os.kill(follower.pid, blow)
                await service.fleet.set_workers([gang.address, spare.address])

        try:
            (answer,) = await service.run(job(prompt, 200), after_output=inject_fault)
        finally:
            follower.kill()
        assert_exact(service.folder, prompt, answer.tokens, answer.logprobs)
        assert service.fleet.retries["migration"] == 1
        with pytest.raises(RuntimeError, match="has stopped"):
            gang.check_health()


async def test_an_idle_worker_notices_a_lost_rank_and_the_others_leave():
    async with cluster(tiny("llama"), prefill=0, decode_tp=4) as service:
        (gang,) = service.servers
        gang.followers[1].kill()
        await until(lambda: not service.fleet.links.values())
        with pytest.raises(RuntimeError, match="rank 2 is gone"):
            gang.check_health()
        await until(lambda: not any(follower.is_alive() for follower in gang.followers))


@pytest.mark.parametrize(
    ("family", "ranks", "sizes"), [("llama", 3, "1, 2, 4"), ("granitemoehybrid", 4, "1, 2")]
)
def test_a_size_that_the_model_cannot_take_is_refused(family, ranks, sizes):
    with pytest.raises(SetupError, match=f"among {ranks} ranks.* are {sizes}$"):
        LoadPlan.read(tiny(family), EngineConfig(ranks=ranks))


@pytest.mark.parametrize("family", [*FAMILIES, "granitemoehybrid", "qwen3", "deepseek_v2"])
def test_a_rank_of_two_reads_and_holds_only_its_share(family, monkeypatch):
    """The embeddings aside, and the MLA projections that every rank needs."""
    aside = ("embed", "lm_head", "kv_a_", "q_a_")
    sizes = {}
    read = Checkpoint.read

    def counting(checkpoint, name, shape):
        before = psutil.Process().io_counters().read_chars
        tensor = read(checkpoint, name, shape)
        if not any(part in name for part in aside):
            from_disk = psutil.Process().io_counters().read_chars - before
            sizes[group] += torch.tensor([tensor.untyped_storage().nbytes(), from_disk])
        return tensor

    monkeypatch.setattr(Checkpoint, "read", counting)
    load_plan = LoadPlan.read(tiny(family), EngineConfig(ranks=2))
    for group in (Group(), Group(0, 2), Group(1, 2)):
        sizes[group] = torch.zeros(2)
        load_plan.load(CpuKernels(1), Mesh(group))
    whole, *halves = sizes.values()
    assert all((half <= 0.6 * whole).all() for half in halves)

"""Quantized checkpoints, split over NIXL."""

import shutil

import pytest

from tests.support.checkpoints import edit_config
from tests.support.fleet import cluster, job
from tests.support.formats import CONFIGS, WRITERS, write_mixed
from tests.support.models import tiny, tiny_in_format
from tests.support.oracle import assert_exact, random_prompt

pytestmark = pytest.mark.anyio


@pytest.fixture
def every_makers_format(tmp_path):
    """Each has a layer of its own, with experts."""
    layers = len(WRITERS)
    folder = shutil.copytree(tiny("qwen3_moe", num_hidden_layers=layers), tmp_path / "mixed")
    patterns = [rf"layers\.{layer}\..*_proj\.weight" for layer in range(layers)]
    write_mixed(folder, tmp_path / "twin", dict(zip(patterns, WRITERS.values(), strict=True)))
    edit_config(folder, quantization_config=CONFIGS["compressed_int4"])
    return folder, tmp_path / "twin"


@pytest.fixture
def mxfp4():
    return tiny_in_format("gpt_oss", "mxfp4")


@pytest.mark.parametrize("checkpoint", ["every_makers_format", "mxfp4"])
async def test_exact_with_one_rank_and_two(checkpoint, request):
    folder, twin = request.getfixturevalue(checkpoint)
    async with cluster(folder) as service:
        prefill, decode = service.servers
        gang = await service.add("decode", tensor_parallel_size=2)
        for seed, worker in enumerate([decode, gang]):
            await service.fleet.set_workers([prefill.address, worker.address])
            prompt = random_prompt(50, seed)
            (answer,) = await service.run(job(prompt, 5))
            assert_exact(twin, prompt, answer.tokens, answer.logprobs)
        assert service.metric("kv_transfer_bytes_total", kind="kv") > 0
        assert not service.fleet.retries

"""The main job, without Ray: the router, and workers that are processes on one card.

In 16 bits, only the same steps give the same numbers. So the prompts end one token after a whole
chunk, nothing is cached between requests, and answers are compared only if each ran alone.
"""

import contextlib
import json
import math
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from packaging.version import Version

from tests.baton.kernels.cuda.engines import FAMILIES, assert_same
from tests.faults import host
from tests.faults.rig import GREEDY, Platform, Rig, new_prompt
from tests.router.cluster import MODEL, Loop, wait_until
from tests.support.checkpoints import make_checkpoint
from tests.support.oracle import assert_exact
from tests.support.tokenizer import write_tokenizer

CHUNK, OUTPUT_TOKENS, KILLED_AT = 64, 24, 16
POOL_BYTES = 4 * 2**30
"""Of the prefill worker on a GPU: far more than the rest of its process holds there."""
# The family, and the bytes of a page in 16 bits.
MODELS = {"mla": ("deepseek_v3", 2 * 16 * 576 * 2), "recurrent": ("nemotron_h", 16 * 512 * 2)}
MOVED, STEPS = "baton_kv_transfer_bytes_total", "baton_decode_steps_total"


@pytest.fixture(scope="module", params=MODELS)
def model(request):
    return request.param


@pytest.fixture(scope="module")
def rig(model, on_gpu, pytestconfig, tmp_path_factory):
    family, page_bytes = MODELS[model]
    folder = tmp_path_factory.mktemp(model)
    make_checkpoint(family, folder, tokenizer=None, **FAMILIES[family])
    write_tokenizer(folder)
    settings = dict(max_num_batched_tokens=CHUNK, num_blocks=400, num_state_slots=20)
    settings |= dict(enable_prefix_caching=False)
    if on_gpu:
        settings |= dict(device="cuda", dtype="bfloat16")
        settings |= dict(prefill_overrides=dict(num_blocks=POOL_BYTES // page_bytes))
        platform = Platform(gpu=0, tune=pytestconfig.getoption("tune"), start_method="spawn")
    else:
        platform = Platform(kernels="reference", start_method="spawn")
    with contextlib.closing(Loop()) as loop:
        rig = Rig(loop, folder, platform, **settings)
        try:
            rig.use_workers(
                "prefill", "decode", "decode"
            )  # All at once, since a start takes a while.
            yield rig
        finally:
            rig.reset(keep=False)
            rig.stop()


@pytest.fixture
def workers(rig):
    return rig.use_workers("prefill", "decode")


def result(pieces):
    """The tokens, and their log-probabilities."""
    tokens = [token for piece in pieces for token in piece.token_ids]
    logprobs = [entry.logprob for piece in pieces for entry in piece.logprobs]
    assert all(map(math.isfinite, logprobs))
    return tokens, logprobs


def over_grpc(rig, prompt, count=OUTPUT_TOKENS):
    tokens, logprobs = result(list(rig.client.stream(prompt, max_tokens=count, **GREEDY)))
    assert len(tokens) == len(logprobs) == count
    return tokens, logprobs


def post(rig, path, **body):
    status, text = rig.http(path, dict(model=MODEL) | body)
    assert status == 200, text
    return text


def over_http(rig, prompt, count=OUTPUT_TOKENS):
    options = dict(max_tokens=count, return_token_ids=True) | GREEDY
    (choice,) = json.loads(post(rig, "/v1/completions", prompt=prompt, **options))["choices"]
    assert len(choice["token_ids"]) == count
    return choice["token_ids"], choice["logprobs"]["token_logprobs"]


def test_prefill_computes_all_but_one_token_and_nixl_moves_them(
    rig, workers, model, on_gpu, record_property
):
    prefill, decode = workers
    before = prefill.computed(), decode.computed(), decode.total(MOVED, kind="kv")
    over_grpc(rig, new_prompt(2 * CHUNK + 1))
    after = prefill.computed(), decode.computed(), decode.total(MOVED, kind="kv")
    _, page_bytes = MODELS[model]
    kv_bytes = 2 * CHUNK // 16 * page_bytes * (1 if on_gpu else 2)
    assert [new - old for old, new in zip(before, after, strict=True)] == [2 * CHUNK, 1, kv_bytes]
    assert (decode.total(MOVED, kind="state") > 0) == (model == "recurrent")
    for worker in workers:
        assert worker.call(host.pool_devices) == {"cuda:0" if on_gpu else "cpu"}

    link = decode.call(host.link_to, prefill.name)
    record_property(f"{model}, first hand-off", f"{link.bytes:,} bytes, {link.transport}")
    assert link.transport == "local", "tcp is the fall-back, and no name means that nothing counts"


def test_decode_takes_the_static_path(rig, workers, on_gpu):
    """That is a graph on a GPU, unless attention has fallen back from FlashInfer."""
    _, decode = workers
    mode = "graph" if on_gpu else "static"
    before = decode.total(STEPS, mode=mode)
    over_grpc(rig, new_prompt(CHUNK + 1))
    assert decode.total(STEPS, mode=mode) - before == OUTPUT_TOKENS
    assert decode.total(STEPS) == decode.total(STEPS, mode=mode)


def test_each_decode_step_replays_flashinfer_in_a_graph(gpu, rig, workers, model, record_property):
    _, decode = workers
    decode.call(host.count_replays)
    started = time.perf_counter()
    over_grpc(rig, new_prompt(CHUNK + 1), count=200)
    record_property(f"{model}, one stream", f"{200 / (time.perf_counter() - started):.0f} tokens/s")
    assert decode.call(host.replays) == 200
    wrapper = "BatchMLAPagedAttention" if model == "mla" else "BatchPrefillWithPagedKVCache"
    assert decode.call(host.graph_wrappers) == {f"{wrapper}Wrapper"}


def test_split_equals_unsplit(rig, workers, on_gpu, model):
    _, decode = workers
    prompts = [new_prompt(chunks * CHUNK + 1) for chunks in (1, 2, 5)]
    split = [over_grpc(rig, prompt) for prompt in prompts]
    rig.list(decode)
    computed = decode.computed()
    unsplit = [over_grpc(rig, prompt) for prompt in prompts]
    assert decode.computed() - computed == sum(map(len, prompts))
    assert_same(split, unsplit)
    # The oracle is in 32 bits, and older releases of it get Nemotron wrong.
    if not on_gpu and (model == "mla" or Version(transformers.__version__) >= Version("5.27.1")):
        for prompt, answer in zip(prompts, split, strict=True):
            assert_exact(rig.folder, prompt, *answer)


def test_that_comparison_notices_a_lost_read(rig, workers):
    _, decode = workers
    prompt = new_prompt(CHUNK + 1)
    decode.call(host.skip_next_read)
    spoiled = over_grpc(rig, prompt)
    sound = over_grpc(rig, prompt)
    with pytest.raises(AssertionError):
        assert_same([spoiled], [sound])


def test_http_answers_as_grpc_does(rig, workers):
    prompt = new_prompt(CHUNK + 1)
    assert_same([over_http(rig, prompt)], [over_grpc(rig, prompt)])

    chat = dict(messages=[{"role": "user", "content": "Hello"}], max_tokens=OUTPUT_TOKENS)
    chat |= dict(temperature=0, ignore_eos=True)
    whole = json.loads(post(rig, "/v1/chat/completions", **chat))["choices"][0]["message"]
    *events, done = post(rig, "/v1/chat/completions", stream=True, **chat).strip().split("\n\n")
    deltas = [json.loads(event.removeprefix("data: "))["choices"][0]["delta"] for event in events]
    assert done == "data: [DONE]"
    assert "".join(delta.get("content") or "" for delta in deltas) == whole["content"] != ""


def test_a_burst_over_both_protocols_is_split_and_leaves_nothing_held(rig, workers):
    prefill, decode = workers
    prompts = [new_prompt(2 + 13 * index) for index in range(16)]
    before = prefill.computed(), decode.computed()
    with ThreadPoolExecutor(len(prompts)) as pool:
        clients = [over_grpc, over_http] * 8
        list(pool.map(lambda ask, prompt: ask(rig, prompt), clients, prompts))
    after = prefill.computed(), decode.computed()
    computed = [new - old for old, new in zip(before, after, strict=True)]
    assert computed == [sum(map(len, prompts)) - 16, 16]
    rig.until_idle()


def test_a_stream_survives_a_killed_decode_worker(rig, model, record_property):
    """It goes on as a new request for its tokens so far would."""
    prefill, victim, spare = rig.use_workers("prefill", "decode", "decode")
    rig.list(prefill, victim)
    prompt = new_prompt(CHUNK + 1)
    tokens, logprobs = over_grpc(rig, prompt, KILLED_AT)
    more_tokens, more_logprobs = over_grpc(rig, prompt + tokens, OUTPUT_TOKENS)

    victim.call(host.lose_output_after, KILLED_AT)
    stream = rig.client.stream(prompt, max_tokens=KILLED_AT + OUTPUT_TOKENS, **GREEDY)
    pieces = []
    while sum(len(piece.token_ids) for piece in pieces) < KILLED_AT:
        pieces.append(next(stream))
    rig.list(prefill, victim, spare)
    killed_at = time.perf_counter()
    victim.kill()
    pieces.append(next(stream))
    record_property(f"{model}, gap at a kill", f"{time.perf_counter() - killed_at:.2f} s")
    assert_same([result([*pieces, *stream])], [(tokens + more_tokens, logprobs + more_logprobs)])
    assert rig.retries("migration") == 1


def test_a_killed_prefill_worker_leaves_no_link_and_no_pool(rig, workers, on_gpu):
    prefill, decode = workers
    prompt = new_prompt(CHUNK + 1)
    expected = over_grpc(rig, prompt)
    assert decode.call(host.peers) == ({prefill.name},) * 2
    free_bytes = torch.cuda.mem_get_info(0)[0] if on_gpu else None
    prefill.kill()
    wait_until(lambda: decode.call(host.peers) == (set(), set()))
    if on_gpu:
        wait_until(lambda: torch.cuda.mem_get_info(0)[0] - free_bytes >= POOL_BYTES)
    assert_same([over_grpc(rig, prompt)], [expected])

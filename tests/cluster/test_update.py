"""Updates and flips, in order, on one service with two workers of each role."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from baton.errors import SetupError
from deploy.remote import Remote
from tests.support.checkpoints import edit_tensors, make_checkpoint, quantize
from tests.support.exactness import EXACT, assert_exact_and_split, complete
from tests.support.models import smollm
from tests.support.operations import ids, run
from tests.support.oracle import assert_exact, random_prompt
from tests.support.service import Service, wait_until
from tests.support.traffic import Traffic

POOLS = ["--num-blocks", 24, "--host-blocks", 64, "--max-model-len", 160, "--max-num-seqs", 4]
LIGHT = dict(clients=2, max_tokens=30, pause=1)
WARM = random_prompt(100)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Two block-FP8 models, a and b, each with a twin in fp32."""
    root = tmp_path_factory.mktemp("models")
    for seed, name in enumerate("ab"):
        make_checkpoint("qwen3", root / name, seed=seed, tokenizer=smollm())
        quantize(root / name, root / f"{name}-twin")
    return root


@pytest.fixture(scope="module")
def service(root):
    with Service(root / "a", *EXACT, *POOLS, "--prefill", 2, "--decode", 2) as service:
        yield service.wait_ready()


def status(service):
    return json.loads(service.get("/admin/status"))


def cached_tokens(service, prompt):
    answer = service.post("/v1/completions", prompt=prompt, max_tokens=1)
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_only_the_admin_key_updates_also_on_loopback(service):
    with pytest.raises(SetupError, match="needs the admin key"):
        Remote(service.url).call("/admin/update", {})
    assert Remote(service.url).call("/admin/scale", {"auto": True}) == {}


def test_a_flip_moves_the_streams_and_leaves_no_role_empty(service, root):
    pids = {worker["pid"] for worker in service.workers()}
    first, second = sorted(ids(service, "decode"))
    with Traffic(service, clients=4, max_tokens=60) as traffic:
        assert "3 prefill, 1 decode" in run(service, "flip", first)
        assert "is the only decode worker" in service.command("flip", second).stderr
        run(service, "flip", first)
    traffic.assert_exact(root / "a-twin")
    assert {worker["pid"] for worker in service.workers()} == pids
    assert service.metric("baton_role_flips_total") == 2


def test_bad_updates_name_their_cause_and_the_old_model_goes_on(service, root):
    before = service.workers()
    cut, unsound = (shutil.copytree(root / "b", root / name) for name in ("cut", "unsound"))
    shard = max(cut.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-1000])
    edit_tensors(
        unsound,
        lambda shard: {
            name: t * torch.nan if "model.norm" in name else t for name, t in shard.items()
        },
    )
    with Traffic(service, **LIGHT) as traffic:
        for arguments, cause in [
            (["--port", 1], "--port can't change"),
            (["--rollback"], "no other settings"),
            ([cut], shard.name),
            ([unsound], "failed a trial request"),
        ]:
            result = service.command("update", *arguments)
            assert result.returncode == 1
            assert cause in result.stderr.splitlines()[-1]
    traffic.assert_exact(root / "a-twin")
    assert service.workers() == before
    # The metrics follow on the manager's next tick.
    wait_until(lambda: service.metric("baton_updates_total", outcome="failed") == 2, 30)


def test_an_update_mixes_no_answer_though_a_decode_worker_dies_in_it(service, root):
    first_answer = complete(service, WARM)
    for seed in range(12):  # They push it to the host tier.
        complete(service, random_prompt(100, seed + 1))
    assert service.metric("baton_host_pages_cached") > 0
    assert cached_tokens(service, WARM) > 0

    def last_old_decoder():
        workers = [
            w for w in status(service)["workers"] if (w["role"], w["version"]) == ("decode", 0)
        ]
        return len(workers) == 1 and workers[0]

    with Traffic(service, **LIGHT) as traffic, ThreadPoolExecutor() as pool:
        updating = pool.submit(service.command, "update", "b", cwd=root)
        victim = psutil.Process(wait_until(last_old_decoder, 300)["pid"])
        victim.suspend()  # Until it has a stream.
        old_requests = [pool.submit(complete, service, random_prompt(30, n)) for n in range(4)]
        assert "an update is under way" in service.command("restart").stderr
        victim.kill()
        result = updating.result()
    assert result.returncode == 0, result.stderr
    assert "There is room for spare workers" in result.stderr
    traffic.answers += [
        (random_prompt(30, n), *each.result()) for n, each in enumerate(old_requests)
    ]
    assert all(traffic.count_exact(root / "a-twin", root / "b-twin"))
    assert service.metric("baton_migrations_total") > 0

    assert cached_tokens(service, WARM) == 0
    assert complete(service, WARM) != first_answer
    assert_exact(root / "b-twin", WARM, *complete(service, WARM))
    assert_exact_and_split(service, root / "b-twin", recurrent=False)
    names = [model["id"] for model in json.loads(service.get("/v1/models"))["data"]]
    assert names == ["b", service.model]


def test_a_rollback_with_no_spare_keeps_serving_and_ends_as_a_fresh_start(service, root):
    run(service, "scale", "--prefill", 1, "--decode", 1)
    with Traffic(service, **LIGHT) as traffic:
        result = service.command("update", "--rollback", "--no-spares")
    assert result.returncode == 0, result.stderr
    assert result.stderr.index("one at a time") < result.stderr.index("Draining")
    assert all(traffic.count_exact(root / "a-twin", root / "b-twin"))
    assert_exact_and_split(service, root / "a-twin", recurrent=False, seed=1)
    assert [worker["id"].partition("-")[0] for worker in service.workers()] == ["prefill", "decode"]
    assert "Traceback" not in service.output

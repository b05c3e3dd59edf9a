"""deploy/cluster/local.yaml under the real `ray up`, on two hosts. The tests run in order."""

import json
import os
import secrets
import shlex
import shutil
import subprocess
import sys

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.cluster.hosts import ROOT, network
from tests.support.models import SMOLLM, tiny
from tests.support.oracle import assert_exact, random_prompt
from tests.support.service import wait_until

NEEDS = "root, sshd, rsync and ip (Debian: openssh-server rsync iproute2)"


class Cluster:
    def __init__(self, folder, operator, head, worker):
        self.folder, self.operator, self.head, self.worker = folder, operator, head, worker
        self.model = shutil.copytree(tiny("nemotron_h", text=True), folder / "model")
        self.file = folder / "local.yaml"
        text = (ROOT / "deploy/cluster/local.yaml").read_text()
        for old, new in {
            "ssh_user: ubuntu": "ssh_user: root",
            "~/.ssh/id_ed25519": f"{folder}/key",
            "make -C ~/baton install": f"ln -sfn {sys.prefix} ~/baton/.venv",  # No network here.
            SMOLLM: f"{self.model} --dtype float32 --local-prefill-tokens 0",
        }.items():
            assert old in text
            text = text.replace(old, new)
        self.file.write_text(text)
        # For the second router, which a Serve config gives no key.
        (head.home / "baton-key").write_text(key := secrets.token_hex(16))
        with (worker.home / ".bashrc").open("a") as bashrc:
            bashrc.write(f"export BATON_API_KEY={key}\n")

    def ray(self, command):
        return self.operator.run(f"cd {ROOT}; ray {command} -y {self.file}", 600)

    def serve_deploy(self, **changes):
        config = yaml.safe_load((ROOT / "deploy/cluster/serve.yaml").read_text())
        ours = {"model": str(self.model), "dtype": "float32"}
        ours["drain-seconds"] = 240  # Enough for a loaded machine.
        config["applications"][0]["args"] |= ours | changes
        (self.folder / "serve.yaml").write_text(yaml.safe_dump(config))
        self.head.run(f"serve deploy {self.folder}/serve.yaml")
        wait_until(lambda: "status: RUNNING" in self.head.run("sleep 3; serve status"), 300)

    @property
    def key(self):
        return (self.head.home / "baton-key").read_text()

    def get(self, path, address="10.0.0.1:8000"):
        code = "import sys; from deploy.remote import Remote; url, key, path = sys.argv[1:]; "
        code += "print(Remote(url, key).open(path).read().decode())"
        return self.operator.run(shlex.join(["python", "-c", code, address, self.key, path]))

    def workers(self, address="10.0.0.1:8000"):
        return json.loads(self.get("/admin/workers", address))

    def metric(self, name, **labels):
        return sum(
            sample.value
            for family in text_string_to_metric_families(self.get("/metrics"))
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )

    def send(self, prompts, max_tokens, address="10.0.0.1:9000"):
        arguments = [address, self.key, str(max_tokens), json.dumps(prompts)]
        command = shlex.join(["python", "-m", "tests.cluster.client", *arguments])
        return self.operator.start(command, stdout=subprocess.PIPE)

    def assert_exact(self, client, prompts, max_tokens):
        output = client.stdout.read()
        assert client.wait() == 0
        answers = json.loads(output.splitlines()[-1])
        for prompt, (tokens, logprobs) in zip(prompts, answers, strict=True):
            assert len(tokens) == max_tokens
            assert_exact(self.model, prompt, tokens, logprobs)

    def assert_exact_and_split(self, seed):
        prompts = [random_prompt(length, seed) for length in (2, 17, 50, 130)]
        before = self.moved()
        self.assert_exact(self.send(prompts, 8), prompts, 8)
        wait_until(
            lambda: all(new > old for new, old in zip(self.moved(), before, strict=True)), 10
        )

    def moved(self):
        return [self.metric("baton_kv_transfer_bytes_total", kind=kind) for kind in ("kv", "state")]


@pytest.fixture(scope="module")
def cluster():
    assert os.geteuid() == 0, NEEDS
    assert all(map(shutil.which, ("/usr/sbin/sshd", "rsync", "ip"))), NEEDS
    with network() as parts:
        cluster = Cluster(*parts)
        cluster.output = cluster.ray("up --no-config-cache")
        yield cluster


def test_ray_up_ends_with_each_role_serving_on_its_own_host(cluster):
    assert "http://10.0.0.1:8000/v1" in cluster.output
    assert cluster.key not in cluster.output
    places = [(worker["role"], worker["node"], worker["state"]) for worker in cluster.workers()]
    assert places == [("prefill", "10.0.0.1", "ready"), ("decode", "10.0.0.2", "ready")]


def test_ray_refuses_a_caller_without_its_token(cluster):
    code = "from ray._raylet import GcsClient; GcsClient('10.0.0.1:6379').internal_kv_keys(b'')"
    assert cluster.worker.run(f"python -c {shlex.quote(code)}") == ""
    assert "uthentication" in cluster.operator.run(f"! python -c {shlex.quote(code)}")
    assert (cluster.worker.home / "baton/ray-token").stat().st_mode & 0o777 == 0o600


def test_the_command_makes_a_key_for_a_service_beyond_loopback(cluster):
    operator = cluster.operator
    serving = operator.start(f"baton serve {cluster.model} --prefill 0 --host 0.0.0.0 > log 2>&1")
    file = operator.home / ".config/baton/8000/api-key"
    wait_until(lambda: file.exists() and "Try it" in (operator.home / "log").read_text(), 300)
    assert f"API key     in {file}" in (operator.home / "log").read_text()
    status = f"baton status --url {operator.address}:8000"
    assert "needs its key" in cluster.head.run(f"! BATON_API_KEY= {status}")
    assert "1 decode" in cluster.head.run(f"BATON_API_KEY={file.read_text()} {status}")
    operator.run("baton stop")
    assert serving.wait(60) == 0


def test_requests_are_exact_across_the_hosts(cluster):
    cluster.assert_exact_and_split(seed=0)


def test_status_shows_that_the_link_is_tcp(cluster):
    wait_until(lambda: "TRANSPORT" in cluster.head.run("baton status"), 10)
    source, target, transport, *_ = cluster.head.run("baton status").splitlines()[-1].split()
    assert [source, target] == [worker["id"] for worker in cluster.workers()]
    assert transport == "tcp"


def test_a_cut_link_gives_no_wrong_token(cluster):
    prompts = [random_prompt(20 + 30 * index, seed=1) for index in range(6)]
    client = cluster.send(prompts, 400)
    assert client.stdout.readline() == "streaming\n"
    cluster.operator.ip("link", "set", "dev", "worker", "down")
    wait_until(lambda: [worker["role"] for worker in cluster.workers()] == ["prefill"], 60)
    assert client.poll() is None
    cluster.operator.ip("link", "set", "dev", "worker", "up")
    cluster.assert_exact(client, prompts, 400)
    assert cluster.metric("baton_migrations_total") > 0
    cluster.assert_exact_and_split(seed=2)


def test_a_node_that_cannot_read_the_model_says_so(cluster):
    cluster.head.run(f"cp -r {cluster.model} /tmp/model")
    flags = "--address auto --name other --detach --prefill 0 --port 8001 --grpc-port 9001"
    *_, error = cluster.head.run(f"! baton serve /tmp/model {flags}").splitlines()
    assert error.startswith("error: On 10.0.0.2, decode-")
    assert error.endswith("There is no folder /tmp/model.")


def test_serve_deploy_with_a_router_on_each_host(cluster):
    cluster.head.run("baton stop")
    wait_until(lambda: "applications: {}" in cluster.head.run("serve status"), 60)
    cluster.serve_deploy(routers=2)

    routers = ["10.0.0.1:8000", "10.0.0.2:8000"]
    wait_until(lambda: all(len(cluster.workers(router)) == 2 for router in routers), 30)
    assert cluster.workers(routers[0]) == cluster.workers(routers[1])
    for seed, host in enumerate((cluster.head, cluster.worker), start=3):
        prompts = [random_prompt(40, seed)]
        cluster.assert_exact(cluster.send(prompts, 8, f"{host.address}:9000"), prompts, 8)
    targets = json.loads(cluster.get("/admin/targets"))
    assert sorted(router for target in targets for router in target["targets"]) == routers
    assert sorted(target["labels"]["leader"] for target in targets) == ["false", "true"]


def test_an_update_reaches_both_routers_and_fails_no_stream(cluster):
    prompts = [random_prompt(30, seed=7)]
    client = cluster.send(prompts, 1000, "10.0.0.2:9000")
    assert client.stdout.readline() == "streaming\n"
    cluster.head.run("baton update --max-model-len 3000", 600)
    cluster.assert_exact(client, prompts, 1000)
    for router in ("10.0.0.1:8000", "10.0.0.2:8000"):
        assert json.loads(cluster.get("/v1/models", router))["data"][0]["max_model_len"] == 3000


def test_a_changed_serve_config_finishes_the_streams_and_replaces_the_workers(cluster):
    old = cluster.workers()
    prompts = [random_prompt(30, seed=5)]
    client = cluster.send(prompts, 1000)
    assert client.stdout.readline() == "streaming\n"
    cluster.serve_deploy(routers=2, max_model_len=2000)
    cluster.assert_exact(client, prompts, 1000)
    assert json.loads(cluster.get("/v1/models"))["data"][0]["max_model_len"] == 2000
    assert len({worker["id"] for worker in [*old, *cluster.workers()]}) == 4
    cluster.assert_exact_and_split(seed=6)


def test_ray_down_after_baton_stop_leaves_no_replica(cluster):
    cluster.head.run("baton stop")
    for host in (cluster.head, cluster.worker):
        wait_until(lambda host=host: "ServeReplica" not in host.run("ps -eo args"), 60)
    cluster.ray("down")
    assert "gcs_server" not in cluster.head.run("ps -eo comm")

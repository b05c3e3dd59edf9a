"""What users may depend on: the names in public_names.yaml, and the tokens that a seed gives."""

import asyncio
import contextlib
import hashlib
import importlib
import io
import json
import math
import pkgutil
import re
import runpy
import sys
import tomllib
from pathlib import Path
from unittest import mock

import grpc
import numpy as np
import pytest
import yaml
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from prometheus_client.parser import text_string_to_metric_families
from safetensors.numpy import save_file

import baton
import router.server
from baton.errors import SetupError
from baton.models.loader import FAMILIES
from baton.v1 import inference_pb2, inference_pb2_grpc
from deploy.config import load_settings
from deploy.control.routes import control_routes
from deploy.remote import Remote
from tests.router.cluster import Loop, Service, Worker
from tests.support.tokenizer import write_tokenizer

ROOT = Path(__file__).parents[1]
PUBLIC = yaml.safe_load(Path(__file__).with_name("public_names.yaml").read_text())
HIDDEN, VOCAB, LAYERS = 64, 935, 2

PROMPT = list(range(300, 340))
# Commit 6df6c0e gave these tokens. The seeds meet no near-tie: noise of 0.01 in every logit, far
# more than any CPU's rounding in float32, changes none of them.
SEEDED_ANSWERS = [
    (
        dict(seed=2, temperature=1.0),
        [
            [569, 205, 358, 504, 217, 908, 687, 453, 906, 579, 333, 44],
            [704, 456, 677, 800, 638, 837, 213, 881, 833, 860, 866, 58],
        ],
    ),
    (
        dict(seed=1, temperature=0.8, top_k=20, top_p=0.9, repetition_penalty=1.2),
        [[738, 815, 205, 187, 270, 115, 164, 838, 527, 111, 615, 907]],
    ),
]


def write_model(folder):
    """A Llama whose weights come from a hash, since torch's random numbers vary with the CPU."""
    shapes = {
        "model.embed_tokens": (VOCAB, HIDDEN),
        "model.norm": (HIDDEN,),
        "lm_head": (VOCAB, HIDDEN),
    }
    for index in range(LAYERS):
        layer = f"model.layers.{index}"
        for norm in ("input_layernorm", "post_attention_layernorm"):
            shapes[f"{layer}.{norm}"] = (HIDDEN,)
        for matrix in ("q", "k", "v", "o"):
            shapes[f"{layer}.self_attn.{matrix}_proj"] = (HIDDEN, HIDDEN)
        for matrix in ("gate", "up", "down"):
            shapes[f"{layer}.mlp.{matrix}_proj"] = (HIDDEN, HIDDEN)
    tensors = {}
    for name, shape in shapes.items():
        digest = hashlib.shake_128(name.encode()).digest(math.prod(shape))
        values = np.frombuffer(digest, np.int8).reshape(shape).astype(np.float32) / 256
        tensors[f"{name}.weight"] = 1 + values if name.endswith("norm") else values
    save_file(tensors, folder / "model.safetensors")
    config = dict(
        model_type="llama", vocab_size=VOCAB, hidden_size=HIDDEN, intermediate_size=HIDDEN,
        num_hidden_layers=LAYERS, num_attention_heads=2, num_key_value_heads=2, hidden_act="silu",
        rms_norm_eps=1e-6, rope_theta=10000.0, max_position_embeddings=4096, eos_token_id=2,
        tie_word_embeddings=False,
    )  # fmt: skip
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_model(folder := tmp_path_factory.mktemp("model"))
    return folder


class SilentManager:
    """As if Serve's controller didn't answer."""

    def __getattr__(self, name):
        raise TimeoutError


@pytest.fixture(scope="module")
def workers(folder):
    with contextlib.ExitStack() as stack:
        loop = stack.enter_context(contextlib.closing(Loop()))
        started = []
        for role in ("prefill", "decode"):
            started.append(Worker(loop, role, folder))
            stack.callback(started[-1].stop)
        yield loop, started


@contextlib.contextmanager
def serving(workers, folder, **settings):
    """A router with the routes that its Serve replica adds."""
    loop, started = workers
    own_routes = router.server.worker_routes

    def all_routes(fleet):
        return own_routes(fleet) + control_routes(SilentManager())

    with mock.patch.object(router.server, "worker_routes", all_routes):
        service = Service(loop, folder, **settings)
    try:
        service.set_workers(*started)
        yield service
    finally:
        service.stop()


@pytest.fixture(scope="module")
def service(workers, folder):
    with serving(workers, folder) as service:
        yield service


def output_of(program, *arguments):
    """Runs a program's entry point in this process, which has paid for the imports."""
    output = io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["program", *arguments]),
        contextlib.redirect_stdout(output),
        pytest.raises(SystemExit) as ended,
    ):
        program()
    assert not ended.value.code
    return output.getvalue()


def run_baton(*arguments):
    return output_of(pkgutil.resolve_name("deploy.cli:main"), *arguments)


def flags_in(help_text):
    """Those that start an entry, and not those that a description mentions."""
    entries = re.findall(r"^  (-.*?)(?:  |$)", help_text, re.MULTILINE)
    return set(re.findall(r"--[a-z-]+", " ".join(entries)))


def test_entry_points():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert project["scripts"]["baton"] == "deploy.cli:main"
    assert "dev" in project["optional-dependencies"]
    assert run_baton("--version").startswith("baton ")
    with pytest.raises(SetupError, match="name a model"):
        pkgutil.resolve_name("deploy.app:build")({})


@pytest.mark.parametrize("command", PUBLIC["commands"])
def test_commands_and_flags(command):
    flags = set(PUBLIC["commands"][command])
    if command in ("serve", "verify"):
        flags |= {f"--{name}" for name in PUBLIC["settings"]}
    assert flags - flags_in(run_baton(command, "--help")) == set()


@pytest.mark.parametrize("separator", ["-", "_"])
def test_config_keys(separator, tmp_path, monkeypatch):
    def spelled(names):
        return {name.replace("-", separator): PUBLIC["settings"][name] for name in names}

    monkeypatch.delenv("BATON_API_KEY", raising=False)
    config = {"model": "tiny"} | spelled(PUBLIC["settings"])
    config |= {block: spelled(PUBLIC["override_keys"]) for block in PUBLIC["override_blocks"]}
    (file := tmp_path / "config.yaml").write_text(json.dumps(config))
    loaded = load_settings({}, file).model_dump(mode="json")
    assert {name: loaded[name.replace("-", "_")] for name in PUBLIC["settings"]} == PUBLIC[
        "settings"
    ]


def test_values_of_settings(folder):
    for name, values in PUBLIC["choices"].items():
        for value in values:
            router.server.check(folder, load_settings({"model": "tiny", name: value}))
    assert set(PUBLIC["model_types"]) - FAMILIES.keys() == set()


def test_environment_variables_and_the_node_label(workers, folder, monkeypatch):
    """The docs' other variables are read by libraries: HF_*, UCX_*, SSL_CERT_FILE, CUDA_HOME."""
    assert pkgutil.resolve_name("deploy.app:ROLE_LABEL") == "baton-role"
    monkeypatch.setenv("BATON_API_KEY", "secret")
    monkeypatch.setenv("BATON_ADMIN_KEY", "another")
    settings = load_settings({"model": "tiny"})
    assert (settings.api_key, settings.admin_key) == ("secret", "another")
    with serving(workers, folder, api_key="secret") as service:
        assert service.client.get_model().name == "tiny"
        monkeypatch.setenv("BATON_URL", service.url)
        monkeypatch.setattr(sys, "stdin", io.StringIO("/clear\n"))
        assert run_baton("chat") == ""


def test_make_targets():
    makefile = (ROOT / "Makefile").read_text()
    targets = re.findall(r"^([\w-]+):", makefile, re.MULTILINE)
    variables = re.findall(r"\$\((\w+)\)", makefile)
    assert set(PUBLIC["make_targets"]) - set(targets) == set()
    assert set(PUBLIC["make_variables"]) - set(variables) == set()


@pytest.mark.parametrize("name", PUBLIC["modules"])
def test_modules(name):
    module = importlib.import_module(name)
    file = Path(module.__file__)
    script = file.with_name("__main__.py") if file.name == "__init__.py" else file
    assert 'if __name__ == "__main__":' in script.read_text()
    if flags := set(PUBLIC["modules"][name]):
        help_text = output_of(lambda: runpy.run_path(str(script), run_name="__main__"), "--help")
        assert flags - flags_in(help_text) == set()


def test_files():
    for path, names in PUBLIC["files"].items():
        words = re.findall(r"\w[\w.:-]*\w", (ROOT / path).read_text())
        assert set(names) - set(words) == set(), path


def test_http_routes(service):
    for route in PUBLIC["routes"]:
        status, text = service.http(route["path"], route.get("body"))
        assert status == route.get("status", 200), (route, text)
        assert set(route.get("keys", [])) - set(re.findall(r'"(\w+)":', text)) == set(), route


def test_request_ids(service):
    with Remote(service.url).open("/health") as response:
        assert response.headers["x-request-id"]
    request = inference_pb2.GenerateRequest(prompt="Hi", sampling={"max_tokens": 1})
    call = inference_pb2_grpc.InferenceStub(service.channel).Generate(request)
    assert list(call)
    assert dict(call.trailing_metadata())["x-request-id"]


def declarations(file: FileDescriptorProto):
    """Each method, field and enum value, much as a .proto file would spell it."""
    for service in file.service:
        for method in service.method:
            stream = "stream " if method.server_streaming else ""
            yield service.name, f"{method.name}({method.input_type}) {stream}{method.output_type}"
    for enum in file.enum_type:
        for value in enum.value:
            yield enum.name, f"{value.name} = {value.number}"
    messages = list(file.message_type)
    messages += [entry for message in file.message_type for entry in message.nested_type]
    for message in messages:
        for field in message.field:
            scalar = FieldDescriptorProto.Type.Name(field.type).removeprefix("TYPE_").lower()
            kind = field.type_name or scalar
            if field.label == field.LABEL_REPEATED:
                kind = f"repeated {kind}"
            elif field.proto3_optional:
                kind = f"optional {kind}"
            yield message.name, f"{kind} {field.name} = {field.number}"


def test_grpc_services_methods_and_fields(service):
    reflection = ProtoReflectionDescriptorDatabase(service.channel)
    assert set(PUBLIC["grpc_services"]) - set(reflection.get_services()) == set()
    file = reflection.FindFileContainingSymbol("baton.v1.Inference")
    served = {(owner, line.replace(".baton.v1.", "")) for owner, line in declarations(file)}
    public = {(owner, line) for owner, lines in PUBLIC["baton.v1"].items() for line in lines}
    assert public - served == set()


@pytest.mark.parametrize("role", PUBLIC["metrics"])
def test_metrics(service, role):
    series = {}
    for family in text_string_to_metric_families(service.http("/metrics")[1]):
        name = f"{family.name}_total" if family.type == "counter" else family.name
        labels = [sample.labels for sample in family.samples if sample.labels["role"] == role]
        if labels:
            series[name] = family.type, labels
    assert PUBLIC["metrics"][role].keys() - series.keys() == set()
    for name, expected in PUBLIC["metrics"][role].items():
        kind, labels = series[name]
        assert kind == expected["type"], name
        assert all({"model_name", "worker"} <= each.keys() for each in labels), name
        for label in expected.keys() - {"type"}:
            assert set(expected[label]) <= {each.get(label) for each in labels}, (name, label)


def test_python_clients(service):
    assert set(PUBLIC["exports"]) <= set(baton.__all__)
    for name in PUBLIC["exports"]:
        assert set(PUBLIC["client_methods"]) - set(dir(getattr(baton, name))) == set(), name

    async def generate():
        async with baton.AsyncClient(service.address, api_key="unused", tls=False) as client:
            return await client.generate("Hi", **PUBLIC["sampling"])

    with baton.Client(service.address, api_key="unused", tls=False) as client:
        answers = [client.generate("Hi", timeout=60, logprobs=1, **PUBLIC["sampling"])]
        answers += client.sample("Hi", 2, choices=[" Yes", " No"])
        answers += client.stream([{"role": "user", "content": "Hi"}], max_tokens=1, regex="a+")
        answers.append(client.generate("Hi", max_tokens=1, json_schema={"type": "object"}))
        assert client.detokenize(client.tokenize("Hi")) == "Hi"
        with pytest.raises(grpc.RpcError):
            client.generate("Hi", temperature=-1)
    for answer in [*answers, asyncio.run(generate())]:
        assert set(PUBLIC["answer_attributes"]) - set(dir(answer)) == set()
    assert answers[0].usage.completion_tokens == 3


@pytest.mark.parametrize(("sampling", "choices"), SEEDED_ANSWERS)
def test_a_seed_gives_the_tokens_that_it_always_gave(service, sampling, choices):
    options = dict(max_tokens=12, ignore_eos=True) | sampling
    answers = service.client.sample(PROMPT, len(choices), **options)
    assert [answer.token_ids for answer in answers] == choices

    body = dict(prompt=PROMPT, n=len(choices), return_token_ids=True) | options
    reply = json.loads(service.http("/v1/completions", body)[1])
    assert [choice["token_ids"] for choice in reply["choices"]] == choices

"""The files under deploy/cluster, against Ray's own schemas and our settings."""

import shlex
from pathlib import Path

import pytest
import yaml
from ray.autoscaler._private.kuberay.autoscaling_config import (
    _derive_autoscaling_config_from_ray_cr,
)
from ray.autoscaler._private.util import prepare_config, validate_config
from ray.serve.schema import ServeDeploySchema
from typer.main import get_command

from deploy.app import STOP_SECONDS
from deploy.cli.commands import app
from deploy.config import load_settings, settings_from_arguments
from deploy.resources import ROLE_LABEL

FOLDER = Path(__file__).parents[2] / "deploy/cluster"


def read(name):
    return next(yaml.safe_load_all((FOLDER / name).read_text()))


def labels(config):
    types = config["available_node_types"].values()
    return [node_type["labels"][ROLE_LABEL] for node_type in types]


@pytest.mark.parametrize("name", ["local.yaml", "aws.yaml"])
def test_a_ray_up_file_is_valid_and_ends_by_serving(name):
    validate_config(prepare_config(read(name)))
    baton, serve, *arguments = shlex.split(read(name)["head_start_ray_commands"][-1])
    assert (baton, serve) == ("baton", "serve")
    parsed = get_command(app).commands["serve"].make_context("serve", arguments).params
    settings = load_settings({key: value for key, value in parsed.items() if value})
    assert settings.detach


@pytest.mark.parametrize("name", ["local.yaml", "aws.yaml"])
@pytest.mark.parametrize("node", ["head", "worker"])
def test_no_node_starts_ray_without_its_token(name, node):
    config = read(name)
    (start,) = (line for line in config[f"{node}_start_ray_commands"] if "ray start" in line)
    assert "RAY_AUTH_MODE=token" in " ".join([*config["setup_commands"], start])


def test_aws_has_a_node_type_for_each_role():
    assert labels(read("aws.yaml")) == ["router", "prefill", "decode"]


def test_the_kuberay_cluster_is_valid_and_has_a_group_for_each_role():
    spec = read("kuberay.yaml")["spec"]["rayClusterConfig"]
    resource = {"metadata": {"name": "baton", "namespace": "default"}, "spec": spec}
    config = _derive_autoscaling_config_from_ray_cr(resource)  # This validates it.
    assert labels(config) == ["router", "prefill", "decode"]


@pytest.mark.parametrize(
    "config", [read("serve.yaml"), yaml.safe_load(read("kuberay.yaml")["spec"]["serveConfigV2"])]
)
def test_a_serve_config_is_valid(config):
    (application,) = ServeDeploySchema.model_validate(config).applications
    assert application.external_scaler_enabled
    assert application.route_prefix is None
    assert settings_from_arguments(application.args).worker_bounds("decode")[1] > 1


def test_every_pod_has_time_to_drain_and_shares_the_hub_cache():
    service, claim, _ = yaml.safe_load_all((FOLDER / "kuberay.yaml").read_text())
    (application,) = yaml.safe_load(service["spec"]["serveConfigV2"])["applications"]
    replica_seconds = settings_from_arguments(application["args"]).drain_seconds + STOP_SECONDS
    cluster = service["spec"]["rayClusterConfig"]
    for group in cluster["headGroupSpec"], *cluster["workerGroupSpecs"]:
        pod = group["template"]["spec"]
        (container,), (volume,) = pod["containers"], pod["volumes"]
        env = {each["name"]: each.get("value") for each in container["env"]}
        node_seconds = float(env["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"])
        assert replica_seconds <= node_seconds < pod["terminationGracePeriodSeconds"]
        assert container["volumeMounts"] == [{"name": volume["name"], "mountPath": env["HF_HOME"]}]
        assert volume["persistentVolumeClaim"]["claimName"] == claim["metadata"]["name"]
        assert "HF_TOKEN" in env

"""The Ray Serve application: the routers, and a deployment for each role of worker.

Serve starts, places and restarts the replicas. Requests don't pass through it, so run this with the
proxy disabled and no route prefix, and with the external scaler enabled.
"""

import os
import secrets
from typing import Any

import ray
from ray import serve
from ray.serve.config import GangSchedulingConfig

from baton.engine_config import Resources
from baton.errors import SetupError
from baton.hub import pin_revision
from baton.settings import KEYS, RoleName, Settings
from deploy.config import settings_from_arguments, variable
from deploy.preflight import check_without_weights
from deploy.ray_compat.replica import ENVIRONMENT, ON_THE_HEAD
from deploy.resources import ROLE_LABEL, divide_cluster, gpu_fraction
from deploy.serve.keys import is_beyond_loopback
from deploy.serve.replicas import HEALTH_HOLD_SECONDS, RouterReplica, WorkerReplica

STOP_SECONDS = 10  # What a replica may take beyond its drain.


def build(arguments: dict[str, Any]) -> serve.Application:
    """For a Serve config, whose `args` are the settings as a --config file spells them."""
    settings = pin_revision(settings_from_arguments(arguments))
    # While this fails, Serve leaves the running replicas alone.
    on_head = ray.remote(num_cpus=0, max_calls=1, resources=ON_THE_HEAD["resources"])
    ray.get(on_head(check_on_head).remote(settings))
    resources = divide_cluster(settings, int(ray.cluster_resources().get("GPU", 0)))
    return assemble(settings, resources, generation=secrets.token_hex(8))


def check_on_head(settings: Settings) -> None:
    """A lone router runs there, with that node's files and environment."""
    has_key = settings.no_api_key or os.environ.get(variable("api_key"))
    if settings.routers == 1 and not has_key and is_beyond_loopback(settings.host):
        raise SetupError(
            f"anyone who can reach {settings.host} would be served: set BATON_API_KEY on the "
            "head, or no-api-key if a proxy checks the callers"
        )
    check_without_weights(settings)


def assemble(settings: Settings, resources: Resources, generation: str) -> serve.Application:
    settings = settings.model_copy(update=dict.fromkeys(KEYS))  # Serve logs and shows arguments.
    workers = [
        _workers(role, settings, resources).bind(role, settings, resources, generation)
        for role in settings.worker_counts()
    ]
    return _routers(settings).bind(settings, generation, *workers)


def _workers(role: RoleName, settings: Settings, resources: Resources) -> serve.Deployment:
    gpus = gpu_fraction(resources)
    ranks = settings.ranks(role)
    count = settings.worker_counts()[role] * ranks
    actor = {"num_gpus": gpus}
    if ranks == 1:
        actor |= _placed(role, {ROLE_LABEL: "!in(prefill,decode,router)"})
        return _deployment(WorkerReplica, role, count, settings, actor)
    return _deployment(WorkerReplica, role, count, settings, actor).options(
        gang_scheduling_config=GangSchedulingConfig(gang_size=ranks),
        # Ray refuses a bundle that reserves nothing.
        placement_group_bundles=[{"GPU": gpus} if gpus else {"CPU": 0.001}],
        placement_group_bundle_label_selector=[{ROLE_LABEL: _gang_nodes(role)}],
    )


def _gang_nodes(role: RoleName) -> str:
    """Ray ignores a gang's fallback, so choose now. Nodes that join with the label always count."""
    if any(node["Alive"] and node["Labels"].get(ROLE_LABEL) == role for node in ray.nodes()):
        return role
    return f"!in({'decode' if role == 'prefill' else 'prefill'},router)"


def _routers(settings: Settings) -> serve.Deployment:
    actor = ON_THE_HEAD if settings.routers == 1 else _placed("router", {})
    # One to a node also makes a new router wait until the old one has given up the ports.
    routers = _deployment(RouterReplica, "router", settings.routers, settings, actor)
    return routers.options(max_replicas_per_node=1)


def _placed(label: str, otherwise: dict[str, str]) -> dict[str, Any]:
    """On nodes with this label. `otherwise` holds only while the cluster has none."""
    return {
        "label_selector": {ROLE_LABEL: label},
        "fallback_strategy": [{"label_selector": otherwise}],
    }


def _deployment(
    replica: type, name: str, count: int, settings: Settings, actor: dict[str, Any]
) -> serve.Deployment:
    return serve.deployment(
        replica,
        name=name,
        num_replicas=count,
        # Thread counts divide the cores. Reserving them too would strand workers on a small host.
        ray_actor_options={"num_cpus": 0, "runtime_env": {"env_vars": ENVIRONMENT}} | actor,
        # This is how Serve learns of a death. A hung replica is ended by its own watchdog.
        health_check_period_s=1,
        health_check_timeout_s=HEALTH_HOLD_SECONDS + max(30, settings.hang_seconds),
        graceful_shutdown_wait_loop_s=0.1,
        graceful_shutdown_timeout_s=settings.drain_seconds + STOP_SECONDS,
    )

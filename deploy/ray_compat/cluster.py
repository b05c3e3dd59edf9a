"""Starting a private Ray cluster, or joining one. Importing this doesn't import Ray."""

import functools
import logging
import os
import site
import socket
from pathlib import Path

from baton.errors import SetupError
from deploy.remote import reason

ENVIRONMENT = {
    # The node is 127.0.0.1. By default Ray finds its address by routing to a public DNS server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    "UCX_NET_DEVICES": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "no_grpc_proxy": "127.0.0.1",
    # Under `uv run`, Ray would package the working directory and build an environment from it.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    # Replicas need processes of their own, so a spare one per core would only slow the start.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    # Ray's workers normally yield the CPU to everything else, and export metrics that we don't use.
    "RAY_worker_niceness": "0",
    "RAY_enable_metrics_collection": "0",
    # Replicas' warnings reach the terminal as they were written.
    "RAY_DISABLE_WORKER_LOG_PREFIX": "1",
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",
    "RAY_DEDUP_LOGS": "0",
}
# Ray shares the workers' cores, and each of its timers stalls a step when it fires.
QUIET = {
    # Serve's controller would go over every replica ten times a second.
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
    # Events and the node's statistics are for the dashboard.
    "RAY_task_events_report_interval_ms": "0",
    "REPORTER_UPDATE_INTERVAL_MS": "3600000",
    "SCAN_EVENT_DIR_INTERVAL_SECONDS": "3600",
    # Backlogs and loads are for the autoscaler.
    "RAY_report_worker_backlog_interval_ms": "60000",
    "RAY_gcs_pull_resource_loads_period_milliseconds": "60000",
    # There is no other node to tell of free resources, or to pull objects from.
    "RAY_raylet_report_resources_period_milliseconds": "500",
    "RAY_object_manager_timer_freq_ms": "10000",
    # The object store stays empty, so nothing needs collecting or spilling.
    "RAY_raylet_check_gc_period_milliseconds": "10000",
    "RAY_local_fs_monitor_interval_ms": "10000",
    # No process is ever spare.
    "RAY_kill_idle_workers_interval_ms": "10000",
    # Look for new log files twice a second, not at every read of the known ones.
    "RAY_LOG_MONITOR_MANY_FILES_THRESHOLD": "0",
}
_USERS_HUB_OFFLINE = "BATON_PRIVATE_RAY_HUB_OFFLINE"


def prepare_environment() -> None:
    """Call this before importing Ray, which reads most of it then."""
    # The user's own settings describe some other cluster.
    for name in [name for name in os.environ if name.startswith("RAY_")]:
        del os.environ[name]
    os.environ[_USERS_HUB_OFFLINE] = os.environ.get("HF_HUB_OFFLINE", "")
    os.environ.update(ENVIRONMENT | QUIET)
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    # Serve's controller warns about its own use of Ray.
    filters = [os.environ.get("PYTHONWARNINGS"), "ignore:This API is deprecated"]
    os.environ["PYTHONWARNINGS"] = ",".join(filter(None, filters))


def leave_private_environment() -> bool:
    """Let this process reach the hub as the user could. Returns whether Ray is a private one."""
    if (offline := os.environ.get(_USERS_HUB_OFFLINE)) is not None:
        os.environ["HF_HUB_OFFLINE"] = offline
    return offline is not None


def start_private(folder: Path, cores: int, gpus: int) -> None:
    """One node, which keeps to loopback and to `folder`."""
    import ray
    from ray._private import node, parameter, ray_constants, worker
    from ray.experimental.internal_kv import _internal_kv_put

    from deploy.ray_compat.session import keep_from_cleaners

    if ray_constants.ENABLE_RAY_CLUSTER:
        raise RuntimeError("Ray was imported before prepare_environment()")

    keep_from_cleaners(folder)
    # Ray asks the cloud metadata addresses where it is unless this file is in its home. So its
    # daemons get a home of their own, which takes their token too. Replicas get the real one back,
    # for their caches.
    real_home = str(Path.home())
    (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    os.environ.update(
        HOME=str(folder),
        PYTHONUSERBASE=site.getuserbase(),
        RAY_AUTH_TOKEN_PATH=str(folder / "token"),
    )
    (folder / "token").write_text(os.urandom(32).hex())

    # ray.init has no arguments for these: no autoscaler, and no fixed port that another Ray needs.
    parameter.RayParams = functools.partial(  # type: ignore[assignment, misc]
        parameter.RayParams, no_monitor=True, dashboard_agent_listen_port=0
    )
    # With no dashboard, this process would still start, only to gather usage statistics.
    node.Node.start_api_server = lambda *_, **__: None  # type: ignore[method-assign]
    # Ray prints a paragraph of ids when a process dies. The driver says it in a line.
    worker.listen_error_messages = lambda *_: None
    ray.init(
        address="local",
        num_cpus=cores,
        num_gpus=gpus,
        object_store_memory=ray_constants.OBJECT_STORE_MINIMUM_MEMORY_BYTES,
        include_dashboard=False,
        logging_level=logging.ERROR,
        runtime_env={"env_vars": {"HOME": real_home}},
        _temp_dir=str(folder),
    )
    # Ray's agent logs an error each second until it has a dashboard's address. This has no host.
    _internal_kv_put(
        ray_constants.DASHBOARD_ADDRESS, "http://", namespace=ray_constants.KV_NAMESPACE_DASHBOARD
    )


def join(address: str) -> int:
    """Returns how many GPUs the cluster has so far."""
    os.environ["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"
    import ray
    from ray._private.services import canonicalize_bootstrap_address_or_die

    try:
        head = canonicalize_bootstrap_address_or_die(address)
        host, _, port = head.rpartition(":")
        socket.create_connection((host.strip("[]"), int(port)), 10).close()  # Ray takes minutes.
        # Ray would send us the output of every service on the cluster, or of none.
        ray.init(head, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise SetupError(f"can't join Ray at {address}: {reason(error)}") from None
    return int(ray.cluster_resources().get("GPU", 0))

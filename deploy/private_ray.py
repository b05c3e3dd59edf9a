"""A Ray cluster of one node that keeps to loopback and to one folder."""

import functools
import logging
import os
import site
from pathlib import Path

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


def prepare_environment() -> None:
    """Call this before importing Ray, which reads most of it then."""
    # The user's own settings describe some other cluster.
    for name in [name for name in os.environ if name.startswith("RAY_")]:
        del os.environ[name]
    os.environ.update(ENVIRONMENT)
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    # Serve's controller warns about its own use of Ray.
    filters = [os.environ.get("PYTHONWARNINGS"), "ignore:This API is deprecated"]
    os.environ["PYTHONWARNINGS"] = ",".join(filter(None, filters))


def start(folder: Path, cores: int, gpus: int) -> None:
    import ray
    from ray._private import parameter, ray_constants, worker

    if ray_constants.ENABLE_RAY_CLUSTER:
        raise RuntimeError("Ray was imported before prepare_environment()")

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

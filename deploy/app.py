"""The Ray Serve application: a router, and a deployment for each role of worker.

Serve starts, places and restarts the replicas. Requests don't pass through it, so run this with the
proxy disabled and no route prefix.
"""

import secrets

import ray
from ray import serve

from baton.settings import Settings
from deploy.replicas import RouterReplica, WorkerReplica
from deploy.seats import divide

THREAD_POOLS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS")


def build(settings: Settings) -> serve.Application:
    # Ray may put all the workers on one host, so they divide the smallest host's cores.
    cores = [node["Resources"].get("CPU", 0) for node in ray.nodes() if node["Alive"]]
    gpus = ray.cluster_resources().get("GPU", 0)
    share = divide(settings, int(min(filter(None, cores), default=1)), int(gpus))
    secret = secrets.token_hex(32)
    workers = [
        _deployment(WorkerReplica, role, count, share.threads, share.gpus).bind(
            role, settings, share, secret
        )
        for role, count in settings.worker_counts().items()
    ]
    return _deployment(RouterReplica, "router", 1, threads=1, gpus=0).bind(
        settings, secret, *workers
    )


def _deployment(
    replica: type, name: str, count: int, threads: int, gpus: float
) -> serve.Deployment:
    environment = dict.fromkeys(THREAD_POOLS, str(threads)) | {
        # Serve runs a grpc.aio server on each replica's main loop, and grpc.aio doesn't work from
        # two loops in one process. So our servers run on that loop too.
        "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
        "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
        # With the other GPUs hidden, UCX can't copy from them directly.
        "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
    }
    return serve.deployment(
        replica,
        name=name,
        num_replicas=count,
        # Thread counts divide the cores. Reserving them too would strand workers on a small host.
        ray_actor_options={
            "num_cpus": 0,
            "num_gpus": gpus,
            "runtime_env": {"env_vars": environment},
        },
        health_check_period_s=1,
        graceful_shutdown_wait_loop_s=0.1,
    )

"""Child processes that start at once, from a parent that has already imported the workers."""

import multiprocessing

forks = multiprocessing.get_context("forkserver")
forks.set_forkserver_preload(
    ["baton.kernels.cpu", "baton.worker.server", "decode_worker.role", "prefill_worker.role"]
)

"""What runs in a worker's process. A test can call these functions there, to set a trap."""

import asyncio
import contextlib
import gc
import os
import signal
import socket
import threading
import time
import traceback
from collections import Counter
from dataclasses import replace

import psutil
import torch

from baton.engine_config import Resources
from baton.worker import server as worker_server
from baton.worker.link import RouterLink
from baton.worker.server import WorkerServer
from baton.worker.spec import WorkerSpec
from tests.support.workers import ROLES, SECRET

_gate = threading.Event()
_replayed = []


def main(pipe, role, name, folder, settings, platform):
    """Serve, and run the functions that come down the pipe, until it closes."""
    if platform.transports:
        os.environ["UCX_TLS"] = platform.transports
    if platform.gpu is not None:
        from tests.gpu.tuning import set_tuning  # It needs Triton.

        set_tuning(platform.tune)
    configure = worker_server.engine_config
    worker_server.engine_config = lambda *args: replace(configure(*args), kernels=platform.kernels)

    async def serve():
        resources = Resources(sharers=2, gpu=platform.gpu)
        spec = WorkerSpec(worker_id=name, ip="127.0.0.1", secret=SECRET, resources=resources)
        server = await WorkerServer.start(role, ROLES, folder, settings, spec)
        pipe.send(server.address)
        while True:
            function, arguments = await asyncio.to_thread(pipe.recv)
            pipe.send(function(server, *arguments))

    try:
        asyncio.run(serve())
    except EOFError:
        pass
    except Exception as error:
        traceback.print_exc()
        pipe.send(RuntimeError(f"the {role} worker raised {error!r}"))
    os._exit(0)


def requests(server):
    return len(server.role.links)


def peers(server):
    """Those that it has a link to, and those that its NIXL agent is connected to."""
    agent = server.role.loop.engine.executor.first.agent
    return set(server.role.transfers.traffic.peers), set(agent._remotes)


def link_to(server, peer):
    return server.role.transfers.traffic.peers[peer]


def pool_devices(server):
    return {str(pool.device) for pool in server.role.loop.engine.pools.tensors.values()}


def count_replays(_):
    replay = torch.cuda.CUDAGraph.replay

    def counting(graph):
        _replayed.append(graph)
        replay(graph)

    torch.cuda.CUDAGraph.replay = counting


def replays(_):
    return len(_replayed)


def graph_wrappers(_):
    """The kinds of FlashInfer wrapper that the graphs were captured with."""
    from baton.kernels.cuda.attention import PlannedAttention

    gc.unfreeze()
    planners = [each for each in gc.get_objects() if issubclass(type(each), PlannedAttention)]
    return {type(wrapper).__name__ for each in planners for wrapper in each._static.values()}


def is_reading(server):
    return any(job.pull and job.pull.writing for job in server.role._jobs.values())


def fault(server):
    try:
        server.check_health()
    except RuntimeError as error:
        return str(error)
    return None


def set_lease_seconds(server, seconds):
    server.role.transfers.leases.seconds = seconds


def _before_next_read(server, action):
    agents = server.role.transfers.agents

    def read(*arguments):
        del agents.read
        action()
        return agents.read(*arguments)

    agents.read = read


def _signal(pid, number):
    if pid == os.getpid():  # Sent to the process, it might stop this thread only later.
        signal.raise_signal(number)
        return
    os.kill(pid, number)
    with contextlib.suppress(psutil.NoSuchProcess):
        while psutil.Process(pid).status() not in ("stopped", "zombie", "dead"):
            time.sleep(0.001)


def signal_at_next_read(server, pid, number):
    """The signal has taken effect when the read begins."""
    _before_next_read(server, lambda: _signal(pid, number))


def kill_after_next_read(server, pid):
    """Every byte has come by then, and the lease is still to confirm."""
    agents = server.role.transfers.agents

    def sees_lease(*arguments):
        del agents.sees_lease
        _signal(pid, signal.SIGKILL)
        return agents.sees_lease(*arguments)

    agents.sees_lease = sees_lease


def skip_next_read(server):
    """It reports success."""
    agents = server.role.transfers.agents

    def read(*_):
        del agents.read
        return "tcp"

    agents.read = read


def hold_next_read(server):
    """As a slow network would: the worker itself goes on."""
    _gate.clear()
    _before_next_read(server, _gate.wait)


def let_read_go(_):
    _gate.set()


def lose_output_after(_, tokens):
    """Each request's later tokens never leave, so a kill finds its client at exactly that one."""
    sent = Counter()
    send = RouterLink.send

    def lossy(link, update):
        if sent[update.request_id] < tokens:
            sent[update.request_id] += len(update.output.token_ids)
            send(link, update)

    RouterLink.send = lossy


def pause_after(_, tokens):
    """Once, in the middle of a stream."""
    send = RouterLink.send

    def counting(link, update):
        nonlocal tokens
        send(link, update)
        if (tokens := tokens - len(update.output.token_ids)) <= 0:
            RouterLink.send = send
            os.kill(os.getpid(), signal.SIGSTOP)

    RouterLink.send = counting


def cut_connections(_):
    """Break every TCP connection of this process: gRPC's, and NIXL's too."""
    for each in psutil.Process().net_connections("tcp"):
        if each.status == psutil.CONN_ESTABLISHED:
            with (
                contextlib.suppress(OSError),
                socket.fromfd(each.fd, each.family, each.type) as connection,
            ):
                connection.shutdown(socket.SHUT_RDWR)


def admit_nothing(server):
    req_indices = server.role.loop.scheduler._state.free_req_indices
    req_indices.take(req_indices.available)

"""Workers that are processes, under a real router, without Ray."""

import itertools
import multiprocessing
import os
import signal
import uuid
from dataclasses import dataclass

import psutil

from tests.faults import host
from tests.router import cluster
from tests.router.cluster import Service, open_channel, wait_until
from tests.support.oracle import assert_exact, random_prompt
from tests.support.service import START_SECONDS

# Small pools are soon reused. Nobody is taken for hung, unless a test lowers that limit.
SETTINGS = dict(max_model_len=512, num_blocks=80, num_state_slots=9, hang_seconds=120)
GREEDY = dict(temperature=0, logprobs=0, ignore_eos=True)

multiprocessing.set_forkserver_preload([host.__name__, "baton.kernels.cpu"])
_numbers = itertools.count()


@dataclass(frozen=True)
class Platform:
    """What the workers run on."""

    gpu: int | None = None
    kernels: str = "tuned"
    tune: bool = False
    transports: str | None = None
    """For UCX_TLS."""
    start_method: str = "forkserver"


def new_prompt(length=40):
    """One that no worker has cached."""
    return random_prompt(length, seed=uuid.uuid4())


class Worker(cluster.Worker):
    """Starts at once. Call `connect` before using it."""

    def __init__(self, role, folder, platform, settings):
        self.role, self.settings = role, settings
        context = multiprocessing.get_context(platform.start_method)
        self._pipe, theirs = context.Pipe()
        self.name = f"{role}-{next(_numbers)}"
        arguments = theirs, role, self.name, folder, settings, platform
        self._process = context.Process(target=host.main, args=arguments, daemon=True)
        self._process.start()
        theirs.close()
        self.pid, self._channel = self._process.pid, None

    def connect(self):
        self.address = self._answer()
        self._channel = open_channel(self.address)

    def call(self, function, *arguments):
        self._pipe.send((function, arguments))
        return self._answer()

    def _answer(self):
        assert self._pipe.poll(START_SECONDS), f"the {self.role} worker doesn't answer"
        try:
            answer = self._pipe.recv()
        except EOFError:
            self._process.join()
            raise EOFError(f"the {self.role} worker ended with {self._process.exitcode}") from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    @property
    def alive(self):
        return self._process.is_alive()

    @property
    def paused(self):
        return psutil.Process(self.pid).status() == psutil.STATUS_STOPPED

    def pause(self):
        os.kill(self.pid, signal.SIGSTOP)
        wait_until(lambda: self.paused)

    def resume(self):
        os.kill(self.pid, signal.SIGCONT)

    def kill(self):
        self._process.kill()
        self._process.join()

    def stop(self):
        self.kill()
        self._pipe.close()
        if self._channel:
            self._channel.close()


class Rig(Service):
    """Workers that a test leaves alive are kept for the next, since a start takes a while."""

    def __init__(self, loop, folder, platform, **changes):
        super().__init__(loop, folder, **SETTINGS | changes)
        self.folder, self.platform = folder, platform
        self._started = []

    def use_workers(self, *roles):
        """Put just these workers in service, and return them."""
        spare = [worker for worker in self._started if worker.alive]
        chosen, new = [], []
        for role in roles:
            if found := next((w for w in spare if w.role == role and w not in chosen), None):
                chosen.append(found)
            else:
                new.append(self._start(role))
                chosen.append(new[-1])
        for worker in new:
            worker.connect()
        self.list(*chosen)
        return chosen

    def add(self, role, **changes):
        worker = self._start(role, **changes)
        worker.connect()
        self.link(worker)
        return worker

    def link(self, worker):
        """Beside those that are linked now."""
        linked = {row["pid"] for row in self.workers()}
        self.set_workers(worker, *(each for each in self._started if each.pid in linked))

    def unlink(self):
        self.list()
        wait_until(lambda: not self.workers())

    def list(self, *workers):
        """As the router's host does, again and again: this also mends a link that broke."""

        def linked():
            self.set_workers(*workers)
            ready = {row["pid"] for row in self.workers() if row["state"] == "ready"}
            return ready == {worker.pid for worker in workers}

        wait_until(linked)

    def tune_router(self, **changes):
        """Links take `hang_seconds` when they are made."""
        self.router.fleet.settings = self.settings.model_copy(update=changes)

    def retries(self, stage):
        return self.router.fleet.retries[stage]

    def check(self, prompt, pieces):
        tokens = [token for piece in pieces for token in piece.token_ids]
        logprobs = [entry.logprob for piece in pieces for entry in piece.logprobs]
        assert_exact(self.folder, prompt, tokens, logprobs)
        return tokens

    def ask(self, prompt, count=4):
        return self.client.generate(prompt, max_tokens=count, timeout=120, **GREEDY)

    def exact(self, prompt=None, count=4):
        prompt = prompt or new_prompt()
        assert len(self.check(prompt, [self.ask(prompt, count)])) == count

    def until_idle(self):
        wait_until(lambda: not any(worker.held() for worker in self._started if worker.alive))

    def reset(self, keep):
        for worker in list(self._started):
            if worker.settings != self.settings or not (keep and worker.alive):
                self._started.remove(worker)
                worker.stop()
        self.unlink()
        self.tune_router()
        self.router.fleet.retries.clear()

    def _start(self, role, **changes):
        settings = self.settings.model_copy(update=changes)
        self._started.append(worker := Worker(role, self.folder, self.platform, settings))
        return worker

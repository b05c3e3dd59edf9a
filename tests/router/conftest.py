import contextlib
import logging

import pytest

from tests.router.cluster import Loop, Service, Wire, Worker
from tests.support.models import tiny


@pytest.fixture(scope="package")
def folder():
    """A recurrent model, so that requests hold pages and slots. Its vocabulary is padded."""
    small = dict(hidden_size=32, mamba_num_heads=2, ssm_state_size=16, chunk_size=16)
    return tiny("nemotron_h", text=True, vocab_size=49_280, **small)


@pytest.fixture(scope="package")
def loop():
    with contextlib.closing(Loop()) as loop:
        yield loop


@pytest.fixture(scope="package")
def prefill(loop, folder):
    worker = Worker(loop, "prefill", folder)
    yield worker
    worker.stop()


@pytest.fixture(scope="package")
def decode(loop, folder):
    worker = Worker(loop, "decode", folder)
    yield worker
    worker.stop()


@pytest.fixture(scope="package")
def service(loop, folder, prefill, decode):
    service = Service(loop, folder)
    service.set_workers(prefill, decode)
    yield service
    service.stop()


@pytest.fixture
def cleanup():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def new_service(loop, folder, cleanup):
    """For a test that needs a router of its own."""

    def start(*workers, folder=folder, **settings):
        service = Service(loop, folder, **settings)
        cleanup.callback(service.stop)
        service.set_workers(*workers)
        return service

    return start


@pytest.fixture
def new_worker(loop, folder, cleanup):
    def start(role, folder=folder, **settings):
        worker = Worker(loop, role, folder, **settings)
        cleanup.callback(worker.stop)
        return worker

    return start


@pytest.fixture
def new_wire(loop, cleanup):
    def start(worker):
        wire = Wire(loop, worker)
        cleanup.callback(wire.cut)
        return wire

    return start


@pytest.fixture(autouse=True)
def no_logged_errors(caplog):
    yield
    assert not [r for r in caplog.get_records("call") if r.levelno >= logging.ERROR or r.exc_info]

"""These take the place of the folder, the workers and the service of the tests above."""

import pytest

from tests.router.cluster import MAX_MODEL_LEN, Service, Worker
from tests.router.dialects.scripted import Script, write_checkpoint


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("scripted"), MAX_MODEL_LEN)


@pytest.fixture(scope="package")
def shared_script(folder):
    return Script(folder)


@pytest.fixture(autouse=True)
def script(shared_script):
    shared_script.reset()
    yield shared_script
    assert shared_script.forbidden == []


@pytest.fixture(scope="package")
def prefill(loop, folder):
    worker = Worker(loop, "prefill", folder)
    yield worker
    worker.stop()


@pytest.fixture(scope="package")
def decode(loop, folder, shared_script):
    worker = shared_script.start_decode(loop, folder)
    yield worker
    worker.stop()


@pytest.fixture(scope="package")
def service(loop, folder, prefill, decode):
    service = Service(loop, folder)
    service.set_workers(prefill, decode)
    yield service
    service.stop()

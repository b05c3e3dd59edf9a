import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.faults.rig import Platform, Rig
from tests.router.cluster import Loop
from tests.support.models import tiny

# Each model takes one transport. UCX's default between two processes is a copy by the kernel.
SETUPS = {
    "mla": ("all", "deepseek_v3", dict(num_attention_heads=2, num_key_value_heads=2)),
    "recurrent-tcp": ("tcp", "nemotron_h", dict(mamba_num_heads=2, chunk_size=16)),
}


@pytest.fixture(scope="package")
def loop():
    with contextlib.closing(Loop()) as loop:
        yield loop


@pytest.fixture(scope="package", params=SETUPS)
def shared_rig(request, loop):
    transports, family, sizes = SETUPS[request.param]
    folder = tiny(family, text=True, hidden_size=32, **sizes)
    rig = Rig(loop, folder, Platform(transports=transports))
    yield rig
    rig.reset(keep=False)
    rig.stop()


@pytest.fixture
def pool():
    pool = ThreadPoolExecutor(8)
    yield pool
    pool.shutdown(wait=False)  # After a failure, a request may never end.


@pytest.fixture
def rig(request, shared_rig):
    """Every test must leave its workers idle. Leases outlast it, so they were released."""
    failures = request.session.testsfailed
    yield shared_rig
    keep = False
    try:
        if request.session.testsfailed == failures:
            shared_rig.until_idle()
            keep = True
    finally:
        shared_rig.reset(keep)

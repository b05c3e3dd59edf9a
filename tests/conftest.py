import os

import pytest

# The models are tiny, and threads that poll for each other crawl on a machine that is busy.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"

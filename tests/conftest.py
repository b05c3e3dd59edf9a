import gc
import os
import re

import pytest

# The models are tiny, and threads that poll for each other crawl on a machine that is busy.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module", autouse=True)
def collect_servers():
    """A worker or a router freezes all objects when it starts. Here they add up to gigabytes."""
    thresholds = gc.get_threshold()
    yield
    gc.set_threshold(*thresholds)
    if gc.get_freeze_count():
        gc.unfreeze()
        gc.collect()


def pytest_addoption(parser):
    parser.addoption("--every-case", action="store_true", help="ignore the `sampled` marker")


def pytest_collection_modifyitems(config, items):
    def is_left_out(item):
        marker = item.get_closest_marker("sampled")
        return marker and not re.search(marker.args[0], item.callspec.id)

    if not config.getoption("--every-case"):
        config.hook.pytest_deselected(items=list(filter(is_left_out, items)))
        items[:] = [item for item in items if not is_left_out(item)]

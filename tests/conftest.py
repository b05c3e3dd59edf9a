import os
import re

import pytest

# The models are tiny, and threads that poll for each other crawl on a machine that is busy.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


def pytest_addoption(parser):
    parser.addoption("--every-case", action="store_true", help="ignore the `sampled` marker")


def pytest_collection_modifyitems(config, items):
    def is_left_out(item):
        marker = item.get_closest_marker("sampled")
        return marker and not re.search(marker.args[0], item.callspec.id)

    if not config.getoption("--every-case"):
        config.hook.pytest_deselected(items=list(filter(is_left_out, items)))
        items[:] = [item for item in items if not is_left_out(item)]

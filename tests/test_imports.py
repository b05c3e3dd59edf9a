import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("modules", "absent"),
    [
        ("baton, baton.scheduler.scheduler", "torch grpc ray nixl"),
        (
            "baton.worker.loop, kv_transfer.pull",
            "ray grpc google.protobuf pydantic numba prometheus_client",
        ),
    ],
)
def test_imports_stay_light(modules, absent):
    code = f"import sys, {modules}; print([m for m in {absent.split()} if m in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"

"""A service that Serve removes, with no `baton` command involved."""

import os
import subprocess
import sys

from tests.support.models import tiny
from tests.support.service import Service

SHUT_DOWN = """
import asyncio, sys
from ray import serve
from deploy.ray_compat import cluster
from deploy.ray_compat.store import Store

def holds_the_key():
    return "sesame" in asyncio.run(Store("baton").under()).values()

cluster.join(sys.argv[1])
before = holds_the_key()
serve.shutdown()
print(before, holds_the_key())
"""


def test_serve_shutdown_leaves_no_key_in_rays_store():
    with Service(tiny("llama", text=True), "--prefill", 0, api_key="sesame") as service:
        (_, address), env = service.wait_ready().join_flags()
        (driver,) = (
            each for each in service.processes() if each.cmdline()[3:] == ["deploy.launch.driver"]
        )
        driver.suspend()  # As if detached: it would take the private Ray away.
        try:
            command = [sys.executable, "-c", SHUT_DOWN, address]
            output = subprocess.check_output(command, env=os.environ | env, text=True, timeout=240)
        finally:
            driver.kill()
    assert output.splitlines()[-1] == "True False"

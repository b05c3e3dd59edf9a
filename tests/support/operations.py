"""What the tests of a running service do to it, and ask of it."""

import ipaddress
import signal
from pathlib import Path

import psutil

from tests.support.service import wait_until


def find(service, name):
    """The service's process with this name, once there is one."""
    named = wait_until(lambda: [p for p in service.processes() if p.name() == name], 120)
    return named[0]


def assert_stops_cleanly(service, number):
    folder = Path(find(service, "gcs_server").cwd())
    started = psutil.Process(service.process.pid).children(recursive=True)
    assert folder.name.startswith("baton-")
    status = service.stop(number)
    if number == signal.SIGKILL:
        wait_until(lambda: not service.processes(), 30)
    else:
        assert status == 0
        assert not [process for process in started if process.is_running()]
    assert not service.processes()
    assert not folder.exists()
    assert "Traceback" not in service.output, service.output


def ids(service, role):
    return {worker["id"] for worker in service.workers() if worker["role"] == role}


def ranks(service, role):
    """The processes of a role's workers."""
    return [each for each in service.processes() if f":{role}" in "".join(each.cmdline()[:1])]


def healthy(service):
    try:
        service.get("/health")
    except OSError:
        return False
    return True


def run(service, *arguments):
    result = service.command(*arguments)
    assert result.returncode == 0, result.stderr + service.output
    return result.stdout


def long_request(service, pool, max_tokens):
    """Returns once it is being decoded."""
    before = service.metric("baton_generation_tokens_total")
    options = dict(prompt="Hello", max_tokens=max_tokens, ignore_eos=True)
    answer = pool.submit(service.post, "/v1/completions", **options)
    wait_until(lambda: service.metric("baton_generation_tokens_total") > before, 60)
    return answer


def assert_on_loopback(service):
    sockets = [each for process in service.processes() for each in process.net_connections()]
    listening = {each.laddr.port for each in sockets if each.status == psutil.CONN_LISTEN}
    assert {service.port, service.grpc_port} < listening
    addresses = {end.ip for each in sockets for end in (each.laddr, each.raddr) if end}
    for address in addresses:
        assert ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback

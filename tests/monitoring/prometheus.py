"""A real Prometheus on our own files."""

import contextlib
import json
import os
import shutil
import subprocess
import threading
import urllib.error
import urllib.parse
import urllib.request
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import yaml

from tests.router.cluster import PATIENCE_SECONDS, free_ports

ROOT = Path(__file__).parents[2]
FILES = ROOT / "deploy" / "monitoring"
INTERVAL = "1s"


def read_yaml(path):
    return yaml.safe_load((FILES / path).read_text())


def alerts():
    return [rule for group in read_yaml("alerts.yml")["groups"] for rule in group["rules"]]


def program(name):
    if path := shutil.which(name):
        return path
    stop = pytest.fail if os.environ.get("REQUIRE_PROMETHEUS") else pytest.skip
    return stop(f"{name} isn't installed; Debian's package `prometheus` has it")


def promtool(*arguments, text=None):
    command = [program("promtool"), *arguments]
    done = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


@contextlib.contextmanager
def discovery(targets):
    """Stands for /admin/targets, which needs Ray. Gives its address."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path == "/admin/targets" else 404)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(targets).encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


class Prometheus:
    def __init__(self, folder, service_address, issuer):
        """Only the service's address and the intervals differ from what a user runs."""
        config = read_yaml("prometheus.yml")
        config["global"] |= {"scrape_interval": INTERVAL, "evaluation_interval": INTERVAL}
        [source] = config["scrape_configs"][0]["http_sd_configs"]
        source["url"] = (
            urllib.parse.urlsplit(source["url"])._replace(netloc=service_address).geturl()
        )
        (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
        shutil.copy(FILES / "alerts.yml", folder)
        self._address = f"127.0.0.1:{free_ports(1)[0]}"
        self._process = subprocess.Popen(
            [
                program("prometheus"),
                f"--config.file={folder}/prometheus.yml",
                f"--storage.tsdb.path={folder}/data",
                f"--web.listen-address={self._address}",
            ],
            env=os.environ | {"SSL_CERT_FILE": str(issuer)},
        )

    def query(self, expression):
        """Each series' labels and present value. Nothing while Prometheus starts."""
        assert self._process.poll() is None, "Prometheus has ended"
        url = f"http://{self._address}/api/v1/query?query={urllib.parse.quote(expression)}"
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(url, timeout=PATIENCE_SECONDS) as response:
                found = json.load(response)["data"]["result"]
        except urllib.error.HTTPError as error:
            assert error.code == 503, f"{expression}: {error.read().decode()}"  # noqa: PT017
            return []
        except urllib.error.URLError:
            return []
        series = []
        for each in found:
            _timestamp, value = each["value"]
            series.append((each["metric"], float(value)))
        return series

    def values(self, expression):
        return [value for _, value in self.query(expression)]

    def close(self):
        self._process.kill()
        self._process.wait()

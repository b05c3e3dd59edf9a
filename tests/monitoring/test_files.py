"""What can be checked without a service."""

import re
from pathlib import Path

from deploy.monitoring import dashboards
from tests.monitoring.prometheus import FILES, ROOT, alerts, promtool, read_yaml

ALERT_TESTS = Path(__file__).with_name("alerts_test.yml")


def test_the_committed_dashboards_are_current():
    committed = {path: path.read_text() for path in dashboards.FOLDER.iterdir()}
    assert committed == dashboards.build(), "run `python -m deploy.monitoring.dashboards`"


def test_alerts_fire_when_they_should_and_only_then():
    promtool("test", "rules", ALERT_TESTS)


def test_every_alert_is_tested_and_explained():
    names = {rule["alert"] for rule in alerts()}
    for path in ALERT_TESTS, ROOT / "docs" / "monitoring.md":
        assert set(re.findall(r"Baton[A-Z]\w+", path.read_text())) == names, path


def test_compose_connects_the_files():
    prometheus, grafana = read_yaml("compose.yaml")["services"].values()
    flags = dict(flag.split("=") for flag in prometheus["command"])

    def outside(service, path):
        mounts = [volume.split(":")[:2] for volume in service["volumes"]]
        [found] = [
            FILES / source / Path(path).relative_to(target)
            for source, target in mounts
            if Path(path).is_relative_to(target)
        ]
        return found

    provisioning = outside(grafana, "/etc/grafana/provisioning")
    [source] = read_yaml(provisioning / "datasources" / "prometheus.yaml")["datasources"]
    [provider] = read_yaml(provisioning / "dashboards" / "baton.yaml")["providers"]
    config = read_yaml(outside(prometheus, flags["--config.file"]))
    home = grafana["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"]

    assert source["url"] == f"http://{flags['--web.listen-address']}"
    assert source["jsonData"]["timeInterval"] == config["global"]["scrape_interval"]
    assert outside(grafana, provider["options"]["path"]) == dashboards.FOLDER
    assert outside(grafana, home) in dashboards.build()

"""The wheel, and the first step of `make install`."""

import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PACKAGES = PROJECT["tool"]["importlinter"]["root_packages"]


def test_the_wheel_holds_every_file_of_the_packages_and_no_key(tmp_path):
    left_out = shutil.ignore_patterns("__pycache__", ".*", "Dockerfile*", "api-key", "*.pem")
    for package in PACKAGES:
        shutil.copytree(ROOT / package, tmp_path / package, ignore=left_out)
    expected = {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*") if path.is_file()}
    for name in "pyproject.toml", "README.md":
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "deploy/monitoring/api-key").write_text("secret")

    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, check=True)

    (path,) = (tmp_path / "dist").iterdir()
    with zipfile.ZipFile(path) as wheel:
        held = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert held == expected
    assert {"baton/py.typed", "deploy/cluster/kuberay.yaml", "deploy/monitoring/alerts.yml"} <= held


def test_protobuf_must_be_as_new_as_the_generated_code():
    code = (ROOT / "baton/v1/inference_pb2.py").read_text()
    (version,) = re.findall(r"Protobuf Python Version: (\S+)", code)
    assert f"protobuf>={version}" in PROJECT["project"]["dependencies"]


def test_a_half_made_venv_is_removed(tmp_path):
    """Debian's Python fails so without python3-venv."""
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\n"{sys.executable}" "$@" --without-pip\nexit 1\n')
    python.chmod(0o755)
    make = ["make", "-f", ROOT / "Makefile", f"PYTHON={python}", ".venv/bin/python"]
    done = subprocess.run([*make, "--silent"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode
    assert "install python3-venv" in done.stdout
    assert not (tmp_path / ".venv").exists()

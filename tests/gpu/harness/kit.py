"""The kit, as an offline host uses it. This needs only the standard library.

As a program, it runs Python on its arguments, with the kit's packages if there is a kit.
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
KIT = ROOT / ".gpu-kit"
BUILD = ROOT / "build"
PACKAGES, MODULES, MANIFEST = "packages.tar.xz", "modules", "manifest.json"
CAPABILITY = "9.0"
"""Of the cards that the prebuilt modules run on."""


def manifest(kit=KIT):
    """None if there is no kit."""
    file = kit / MANIFEST
    return json.loads(file.read_text()) if file.exists() else None


def commit():
    command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    return _output(command) or "unknown"


def environment(kit=KIT, site=BUILD / "gpu-site"):
    """This process's, for a child that may use a GPU. A kit, if any, is unpacked in `site`."""
    variables = dict(FLASHINFER_NO_DOWNLOAD="1", HF_HUB_OFFLINE="1", UCX_NET_DEVICES="lo")
    variables |= toolkit_variables()
    contents = manifest(kit) if kit else None
    if contents is None:
        return variables | os.environ

    _unpack(kit, site)
    prebuilt = site / "flashinfer/data/aot"
    prebuilt.unlink(missing_ok=True)
    if _capabilities() <= {CAPABILITY}:  # FlashInfer would load them on any card.
        prebuilt.symlink_to(kit / MODULES)
        if not contents["left_out"]:  # A miss is then an error, not minutes of compiling.
            variables["FLASHINFER_DISABLE_JIT"] = "1"
    variables |= os.environ | build_variables(site)
    return variables | {"PYTHONPATH": _joined(site, os.environ.get("PYTHONPATH"))}


def toolkit_variables():
    """FlashInfer takes nvcc's folder for the toolkit's, though nvcc is often only a link."""
    usual = Path("/usr/local/cuda")
    is_named = "CUDA_HOME" in os.environ or "CUDA_PATH" in os.environ
    return {"CUDA_HOME": str(usual)} if (usual / "bin/nvcc").exists() and not is_named else {}


def build_variables(site):
    """For what FlashInfer's builds need and toolkits lack: ninja, cuRAND's headers and libcuda."""
    folders = dict(PATH="bin", CPATH="curand-include", LIBRARY_PATH="stubs")
    return {name: _joined(os.environ.get(name), site / folder) for name, folder in folders.items()}


def _unpack(kit, site):
    unpacked = site / MANIFEST
    if unpacked.exists() and unpacked.read_bytes() == (kit / MANIFEST).read_bytes():
        return
    shutil.rmtree(site, ignore_errors=True)
    with tarfile.open(kit / PACKAGES, "r|xz") as archive:
        archive.extractall(site, filter="data")
    shutil.copy(kit / MANIFEST, unpacked)


def _capabilities():
    return set(_output(["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]).split())


def _output(command):
    """Nothing, if the command is missing or fails."""
    try:
        text = subprocess.check_output(command, cwd=ROOT, stderr=subprocess.DEVNULL, timeout=20)
    except (OSError, subprocess.SubprocessError):
        return ""
    return text.decode().strip()


def _joined(*paths):
    return os.pathsep.join(str(path) for path in paths if path)


if __name__ == "__main__":
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], environment())

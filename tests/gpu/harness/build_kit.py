"""Pack what an offline GPU host lacks. It takes no GPU, but nvcc and a C++ compiler."""

import argparse
import hashlib
import json
import os
import shutil
import subprocess
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor

from baton.kernels.toolchain import missing_tools
from tests.gpu.harness import kit, wheels

SCRATCH = kit.BUILD / "gpu-kit"
MIB = 2**20
LIMIT_BYTES = 64 * MIB
"""For the tree and the kit together."""
MARGIN_BYTES = 2 * MIB
"""Left for the tree to grow."""


def tree_bytes():
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(command, cwd=kit.ROOT, text=True).split("\0")
    return sum(file.stat().st_size for name in names if (file := kit.ROOT / name).is_file())


def folder_bytes(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def install_packages(site, python_version):
    """Returns each package's version."""
    requirements = kit.ROOT / "requirements/gpu-kit.txt"
    downloaded = wheels.download(requirements, python_version, SCRATCH / "wheels")
    return dict(wheels.unpack(wheel, site) for wheel in downloaded)


def write_libcuda_stub(site):
    """FlashInfer links with -lcuda, but these modules call nothing in it."""
    (site / "stubs").mkdir()
    command = ["c++", "-shared", "-x", "c", os.devnull, "-Wl,-soname,libcuda.so.1"]
    subprocess.run([*command, "-o", site / "stubs/libcuda.so"], check=True)


def compress(site, file):
    with tarfile.open(file, "w:xz") as archive:
        archive.add(site, ".")


def prebuild(site):
    """With the kit's own FlashInfer, which shows that it is whole. Returns the modules' folders."""
    path, built = SCRATCH / "builder", SCRATCH / "modules"
    for folder in (path, built):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
    (path / "flashinfer").symlink_to(site / "flashinfer")  # The rest may be for another Python.
    variables = {"MAX_JOBS": str(len(os.sched_getaffinity(0)))} | os.environ
    variables |= dict(
        PYTHONPATH=str(path),
        FLASHINFER_CUDA_ARCH_LIST=f"{kit.CAPABILITY}a",
        FLASHINFER_NO_DOWNLOAD="1",
        FLASHINFER_WORKSPACE_BASE=str(SCRATCH / "workspace"),
    )
    command = [sys.executable, "-B", "-m", "tests.gpu.harness.prebuild", built]
    names = subprocess.check_output(command, cwd=kit.ROOT, env=variables, text=True).split()
    return [built / name for name in names]


def add_modules(modules, folder, room_bytes):
    """Copies them in order while they fit. Returns the names of those kept, and of the rest."""
    folder.mkdir()
    kept, left_out = [], []
    for module in modules:
        if not left_out and folder_bytes(folder) + folder_bytes(module) <= room_bytes:
            shutil.copytree(module, folder / module.name)
            kept.append(module.name)
        else:
            left_out.append(module.name)
    return kept, left_out


def main():
    parser = argparse.ArgumentParser("make gpu-kit", description=__doc__)
    parser.add_argument("--python-version", default="3.12", help="the host's (default: 3.12)")
    python_version = parser.parse_args().python_version
    site, new_kit = SCRATCH / "site", SCRATCH / "kit"
    for folder in (site, new_kit):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)

    versions = install_packages(site, python_version)
    os.environ |= kit.toolkit_variables() | kit.build_variables(site)
    if shutil.which("c++"):
        write_libcuda_stub(site)
    if missing := missing_tools(flashinfer=True, hopper=True):
        sys.exit(f"Building the kit needs {'; '.join(missing)}.")
    with ThreadPoolExecutor(1) as thread:
        compressing = thread.submit(compress, site, new_kit / kit.PACKAGES)
        modules = prebuild(site)
    compressing.result()

    room_bytes = LIMIT_BYTES - MARGIN_BYTES - tree_bytes() - folder_bytes(new_kit)
    if room_bytes < 0:
        sys.exit(f"The tree and the packages alone are {-room_bytes / MIB:.1f} MiB too large.")
    kept, left_out = add_modules(modules, new_kit / kit.MODULES, room_bytes)
    digest = hashlib.sha256((new_kit / kit.PACKAGES).read_bytes()).hexdigest()
    manifest = dict(python=python_version, commit=kit.commit(), sha256=digest, packages=versions)
    manifest |= dict(modules=kept, left_out=left_out)
    (new_kit / kit.MANIFEST).write_text(json.dumps(manifest, indent=2))
    shutil.rmtree(kit.KIT, ignore_errors=True)
    shutil.move(new_kit, kit.KIT)
    print(
        f"{kit.KIT.name} takes {folder_bytes(kit.KIT) / MIB:.1f} MiB, and the tree "
        f"{tree_bytes() / MIB:.1f}. It has {len(kept)} of {len(modules)} FlashInfer modules."
    )


if __name__ == "__main__":
    main()

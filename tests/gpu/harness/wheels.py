"""Downloads the kit's wheels, and unpacks only what Baton uses of them."""

import os
import re
import shutil
import subprocess
import sys
from zipfile import ZipFile

PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{n}_x86_64" for n in range(17, 36))]
MODIFIED_AT = 1_700_000_000
"""Of every file, so that ninja rebuilds nothing after the wheels are unpacked again."""

# FlashInfer keeps its attention and dense NVFP4 kernels, their headers, and the Python it imports.
# NIXL keeps its UCX back end.
UNUSED = {
    "flashinfer_python": [
        r"^b12x/",
        r"^flashinfer/(moe_ep|attention/prims_ts)/",
        r"^flashinfer/experimental/(?!.*cake_nvfp4_per_token).*/",
        r"^flashinfer/data/csrc/(?!blackwell_bf16_fp4/|cake_device_helpers/).*(/|cake|alphamoe)",
        r"^flashinfer/(?!data/).*(?<!\.py)(?<!\.json)$",
    ],
    "nixl_cu13": [
        r"^nixl_ep|^nixl_cu13\.scripts|\.data/(headers|scripts)|perftest",
        r"libplugin_(?!UCX)|lib(aws|azure|s2n|xml2|curl|gusli)",
    ],
    "nvidia_curand": [r"^nvidia/.*(?<!\.h)$"],
}
MOVED = {
    r"^[^/]+\.data/scripts/": "bin/",
    r"^[^/]+\.data/(purelib|platlib)/": "",
    r"^nvidia/.*/include/": "curand-include/",  # `nvidia` would hide the host's own.
    r"^nvidia_curand-[^/]+\.dist-info/": "curand-include/licence/",
}


def download(requirements, python_version, folder):
    shutil.rmtree(folder, ignore_errors=True)
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
    command += ["--only-binary=:all:", f"--python-version={python_version}"]
    command += [f"--platform={platform}" for platform in PLATFORMS]
    subprocess.run([*command, "--dest", folder, "--requirement", requirements], check=True)
    return sorted(folder.glob("*.whl"))


def unpack(wheel, site):
    """Installs the wheel in `site`. Returns its name and its version."""
    package, version = wheel.name.split("-")[:2]
    unused = UNUSED.get(package, [])
    with ZipFile(wheel) as archive:
        for entry in archive.infolist():
            name = entry.filename
            if entry.is_dir() or any(re.search(pattern, name) for pattern in unused):
                continue
            for pattern, place in MOVED.items():
                name = re.sub(pattern, place, name)
            file = site / name
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(archive.read(entry))
            file.chmod(0o755 if name.startswith("bin/") else 0o644)
            os.utime(file, (MODIFIED_AT, MODIFIED_AT))
    return package, version

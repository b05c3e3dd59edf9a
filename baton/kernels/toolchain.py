"""The programs, headers and libraries with which Triton and FlashInfer build their kernels."""

import os
import shlex
import shutil
import sysconfig
from pathlib import Path

SYSTEM_PREFIXES = (Path("/usr"), Path("/usr/local"))


def missing_tools(flashinfer: bool, hopper: bool) -> list[str]:
    """With `flashinfer`, also what its builds need, unless they are turned off."""
    if shutil.which("ninja") is None:  # It is beside Python, in an environment not activated.
        os.environ["PATH"] += os.pathsep + sysconfig.get_path("scripts")
    python_header = Path(sysconfig.get_path("include"), "Python.h")
    found = {
        "a C compiler (gcc, clang or CC)": _has_program("CC", "gcc", "clang"),
        f"Python's headers ({python_header})": python_header.exists(),
    }
    if flashinfer and not os.environ.get("FLASHINFER_DISABLE_JIT"):
        found |= _flashinfer_tools(_cuda_home(), hopper)
    return [tool for tool, present in found.items() if not present]


def _flashinfer_tools(home: Path, hopper: bool) -> dict[str, bool]:
    libraries = [home / "lib64", home / "lib64/stubs"]
    libraries += _folders("LIBRARY_PATH", "FLASHINFER_EXTRA_LDFLAGS", "-L")
    headers = [home / "include", *_folders("CPATH", "FLASHINFER_EXTRA_CUDAFLAGS", "-I")]
    for prefix in SYSTEM_PREFIXES:
        libraries += [*prefix.glob("lib*"), *prefix.glob("lib/*-linux-gnu")]
        headers.append(prefix / "include")
    found = {
        f"nvcc (in {home}/bin: set CUDA_HOME)": _has_program("FLASHINFER_NVCC", f"{home}/bin/nvcc"),
        "a C++ compiler (c++ or CXX)": _has_program("CXX", "c++"),
        "ninja": shutil.which("ninja") is not None,
        f"libcudart.so (in {home}/lib64: set CUDA_HOME)": _holds(libraries, "libcudart.so"),
        f"libcuda.so (in {home}/lib64/stubs or LIBRARY_PATH)": _holds(libraries, "libcuda.so"),
    }
    if hopper:  # Only fa3's prefill includes them.
        found[f"cuRAND's headers (in {home}/include or CPATH)"] = _holds(headers, "curand_kernel.h")
    return found


def _cuda_home() -> Path:
    """Where FlashInfer will look."""
    if home := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        return Path(home)
    nvcc = shutil.which("nvcc")
    return Path(nvcc).parent.parent if nvcc else Path("/usr/local/cuda")


def _has_program(variable: str, *defaults: str) -> bool:
    names = shlex.split(os.environ.get(variable, ""))[:1] or defaults
    return any(shutil.which(name) for name in names)


def _folders(path_variable: str, flags_variable: str, flag: str) -> list[Path]:
    folders = os.environ.get(path_variable, "").split(os.pathsep)
    folders += [word.removeprefix(flag) for word in shlex.split(os.environ.get(flags_variable, ""))]
    return [Path(folder) for folder in folders if folder]


def _holds(folders: list[Path], name: str) -> bool:
    return any(os.path.exists(folder / name) for folder in folders)

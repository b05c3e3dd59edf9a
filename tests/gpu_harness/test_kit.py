import json
import subprocess
import sys

import pytest
import torch

from tests.gpu.harness import build_kit, kit


def make_modules(folder, sizes):
    for name, size in sizes.items():
        (folder / name).mkdir(parents=True)
        (folder / name / f"{name}.so").write_bytes(bytes(size))
    return [folder / name for name in sizes]


@pytest.mark.parametrize(("room", "count"), [(99, 0), (100, 1), (599, 1), (600, 2), (610, 3)])
def test_modules_are_kept_in_order_while_they_fit(tmp_path, room, count):
    sizes = dict(mla=100, decode=500, prefill=10)
    modules = make_modules(tmp_path / "built", sizes)
    kept, left_out = build_kit.add_modules(modules, tmp_path / "kit", room)
    assert (kept, left_out) == (list(sizes)[:count], list(sizes)[count:])
    assert build_kit.folder_bytes(tmp_path / "kit") == sum(sizes[name] for name in kept)


@pytest.mark.parametrize(("cards", "prebuilt"), [({"9.0"}, True), ({"8.0"}, False)])
def test_a_kit_comes_before_the_hosts_packages(tmp_path, monkeypatch, cards, prebuilt):
    folder, packages, site = tmp_path / "kit", tmp_path / "packages", tmp_path / "site"
    make_modules(folder / kit.MODULES, dict(mla=1))
    (packages / "flashinfer/data").mkdir(parents=True)
    monkeypatch.setattr(kit, "_capabilities", lambda: cards)
    monkeypatch.delenv("FLASHINFER_DISABLE_JIT", raising=False)
    for edition in ("first", "second"):
        (packages / "pydantic.py").write_text(f"print('{edition}')")
        build_kit.compress(packages, folder / kit.PACKAGES)
        (folder / kit.MANIFEST).write_text(json.dumps(dict(sha256=edition, left_out=[])))
        variables = kit.environment(folder, site)
        output = subprocess.check_output([sys.executable, "-c", "import pydantic"], env=variables)
        assert output.decode().strip() == edition
    assert (site / "flashinfer/data/aot/mla/mla.so").exists() == prebuilt
    assert ("FLASHINFER_DISABLE_JIT" in variables) == prebuilt


def test_the_prebuilt_modules_are_those_that_the_back_end_loads(monkeypatch):
    monkeypatch.setenv("FLASHINFER_NO_DOWNLOAD", "1")
    from flashinfer import prefill
    from flashinfer.mla._batch_mla._backends import _fa_common

    from baton.kernels.cuda import CudaKernels
    from baton.kernels.interface import AttentionShape, LatentShape
    from tests.baton.kernels.cuda import simulator
    from tests.gpu.harness import prebuild

    simulator.install(monkeypatch, simulator.HOPPER)
    loaded = set()

    def spy(module, name):
        generate = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a: loaded.add((name, a)) or generate(*a))
        monkeypatch.setattr(prebuild, name, lambda *a: (name, a))

    spy(_fa_common, "gen_batch_mla_module")
    spy(prefill, "gen_batch_prefill_module")
    spy(prefill, "_gen_batch_prefill_primary_module")
    kernels = CudaKernels(torch.device("cpu"), torch.bfloat16)
    for cache in (torch.bfloat16, torch.float8_e4m3fn):
        for window in (None, 8):
            kernels.attention(AttentionShape(4, 2, 128, 1.0, 16, cache, window))
        kernels.mla(LatentShape(8, 512, 64, True, 1.0, 16, cache, 64), 128, 128)
    for _, head_dim, windowed in prebuild.PAGED:
        window = 8 if windowed else None
        kernels.attention(AttentionShape(4, 2, head_dim, 1.0, 16, torch.bfloat16, window))
    assert loaded == set(prebuild.modules())

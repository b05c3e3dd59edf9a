"""A new Ray may change its internals, and only deploy/ray_compat should need a second look."""

import re
from pathlib import Path

DEPLOY = Path(__file__).parents[2] / "deploy"
INTERNAL = re.compile(
    r"\bray(\.\w+)*\.(_|experimental)|from ray\b.* import .*\b_|\bRAY_(?!TMPDIR|RESOURCE_UNITS)"
    r"|__internal|SERVE_REPLICA"
)


def test_only_ray_compat_names_rays_internals():
    files = [file for file in DEPLOY.rglob("*.py") if INTERNAL.search(file.read_text())]
    assert {file.parent for file in files} == {DEPLOY / "ray_compat"}, files

"""Rules for the source tree that the import contracts can't state."""

import ast
import tomllib
from collections import Counter, defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[1]
MOST_FILES = 20
GENERATED = Path("baton/v1")
RAY_COMPAT = Path("deploy/ray_compat")


def source_files():
    config = tomllib.loads((ROOT / "pyproject.toml").read_text())
    for package in config["tool"]["importlinter"]["root_packages"]:
        for path in sorted((ROOT / package).rglob("*")):
            if path.is_file() and path.parent.name != "__pycache__":
                yield path.relative_to(ROOT)


def syntax_nodes():
    for path in source_files():
        if path.suffix == ".py" and not path.is_relative_to(GENERATED):
            for node in ast.walk(ast.parse((ROOT / path).read_text())):
                yield path, node


def dotted_names(node):
    """What an import brings in, or what a chain of attributes spells."""
    match node:
        case ast.Import(names):
            return [alias.name for alias in names]
        case ast.ImportFrom(module, names):
            return [f"{module}.{alias.name}" for alias in names]
        case ast.Attribute():
            return [ast.unparse(node)]
    return []


def is_private_to_ray(name):
    package, *parts = name.split(".")
    return package == "ray" and any(
        part.startswith(("_", "internal")) and not part.endswith("__") for part in parts
    )


def test_no_folder_is_a_heap():
    counts = Counter(str(path.parent) for path in source_files())
    assert {folder: count for folder, count in counts.items() if count > MOST_FILES} == {}


def test_no_public_class_name_is_defined_twice():
    places = defaultdict(list)
    for path, node in syntax_nodes():
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
            places[node.name].append(f"{path}:{node.lineno}")
    assert {name: found for name, found in places.items() if len(found) > 1} == {}


def test_only_ray_compat_uses_rays_private_modules():
    uses = [
        (path, name)
        for path, node in syntax_nodes()
        for name in dotted_names(node)
        if is_private_to_ray(name)
    ]
    assert uses, "if Baton needs none any more, delete this test and the folder"
    assert [f"{path}: {name}" for path, name in uses if not path.is_relative_to(RAY_COMPAT)] == []

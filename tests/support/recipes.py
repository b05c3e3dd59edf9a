"""The command lines of vLLM's recipes, and `baton` run in this process."""

import contextlib
import io
import shlex
import sys
from pathlib import Path
from unittest import mock

import yaml

from deploy.cli import main

_FILES = yaml.safe_load((Path(__file__).parents[1] / "deploy/vllm_recipes.yaml").read_text())
RECIPES = {
    f"{heading.split()[0]}#{number}": recipe
    for heading, recipes in _FILES.items()
    for number, recipe in enumerate(recipes, 1)
}


def words_of(recipe, folder):
    """Its --config file, if it has one, is written to the folder."""
    words = shlex.split(recipe["line"])
    if "file" in recipe:
        at = words.index("--config") + 1
        words[at] = str(folder / words[at])
        Path(words[at]).write_text(recipe["file"])
    return words


def run_baton(*words):
    """Its output, and its error or None."""
    output = io.StringIO()
    with mock.patch.object(sys, "argv", ["baton", *words]), contextlib.redirect_stdout(output):
        try:
            main()
        except SystemExit as ended:
            return output.getvalue(), ended.code or None

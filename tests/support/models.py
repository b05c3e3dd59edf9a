"""The checkpoints that tests share, each made once in a test run."""

import atexit
import functools
import shutil
import tempfile
from pathlib import Path

from baton.hub import fetch_model
from baton.settings import Settings
from tests.support.checkpoints import TOKENIZER, make_checkpoint
from tests.support.formats import write_format
from tests.support.smollm_as_mla import convert

SMOLLM = TOKENIZER


def _new_folder():
    folder = Path(tempfile.mkdtemp(prefix="baton-model-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


@functools.cache
def smollm():
    return fetch_model(Settings(model=SMOLLM))


@functools.cache
def smollm_mla():
    folder = _new_folder()
    convert(folder)
    return folder


@functools.cache
def tiny(family, text=False, **options):
    """A tiny checkpoint. With `text` it has SmolLM2's tokenizer; without, 1,000 tokens and none."""
    folder = _new_folder()
    make_checkpoint(family, folder, tokenizer=smollm() if text else None, **options)
    return folder


@functools.cache
def tiny_in_format(family, name, **options):
    """A tiny quantized checkpoint, and its twin in fp32."""
    root = _new_folder()
    folder = shutil.copytree(tiny(family, **options), root / name)
    write_format(folder, root / "twin", name)
    return folder, root / "twin"

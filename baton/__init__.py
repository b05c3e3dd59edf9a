"""Baton serves language models with prefill and decode on separate workers."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from baton.client import AsyncClient, Client

__all__ = ["AsyncClient", "Client"]


def __getattr__(name: str) -> Any:
    # The clients need gRPC, and the engine must import on hosts that lack it.
    if name in __all__:
        return getattr(importlib.import_module("baton.client"), name)
    raise AttributeError(f"module 'baton' has no attribute {name!r}")

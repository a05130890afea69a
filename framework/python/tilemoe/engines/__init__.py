"""tilemoe inside serving engines. This folder holds what they share, and a folder for each."""

import importlib
from typing import Any

from tilemoe.engines.experts import calls
from tilemoe.errors import UnavailableError

__all__ = ["calls", "start"]

# The plugins replace private methods, so they serve only releases that they were tested in.
RELEASES = {"vllm": ("0.33", "0.36"), "sglang": ("1.0",)}


def start(engine: str, *arguments: Any) -> None:
    """Called in each of the engine's workers that has the flag, before it builds its model."""
    version = importlib.import_module(engine).__version__
    if ".".join(version.split(".")[:2]) not in RELEASES[engine]:
        raise UnavailableError(
            f"tilemoe does not know the hooks of {engine} {version}, "
            f"only those of {', '.join(RELEASES[engine])}"
        )
    importlib.import_module(f"{__name__}.{engine}").start(*arguments)

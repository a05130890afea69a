"""Keeps the module paths of earlier releases importable after their code has moved."""

import functools
import importlib
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

# A module that is gone, and those that hold its names. A package that is gone needs a row too.
MOVED: dict[str, list[str]] = {
    "tilemoe.job": ["tilemoe.run.exchange"],
    "tilemoe.layer.job": ["tilemoe.run.layer"],
    "tilemoe.local": ["tilemoe.group.local"],
    "tilemoe.low_latency": ["tilemoe.group"],
    "tilemoe.nodes": [],
    "tilemoe.nodes.by_expert": ["tilemoe.group.normal"],
    "tilemoe.nodes.census": ["tilemoe.group.topology"],
    "tilemoe.nodes.checks": ["tilemoe.compat.deep_ep._dry_run"],
    "tilemoe.nodes.flat": ["tilemoe.run.flat"],
    "tilemoe.nodes.job": ["tilemoe.run.nodes"],
    "tilemoe.nodes.launch": ["tilemoe.run.launch"],
    "tilemoe.nodes.low_latency": ["tilemoe.group.low_latency"],
    "tilemoe.nodes.normal": ["tilemoe.group.normal"],
    "tilemoe.nodes.rail": ["tilemoe.group.gloo"],
    "tilemoe.nodes.span": ["tilemoe.group.exchange", "tilemoe.run.flat"],
    "tilemoe.nodes.warden": [],
    "tilemoe.results": ["tilemoe.group.results"],
    "tilemoe.settings": ["tilemoe.group.settings"],
}

# For a module of MOVED, the names that changed on the way: old to new.
RENAMED: dict[str, dict[str, str]] = {
    "tilemoe.low_latency": {"LowLatency": "Group"},
    "tilemoe.nodes.by_expert": {"dispatch": "dispatch_by_expert", "combine": "combine_by_expert"},
    "tilemoe.nodes.census": {"Census": "Topology"},
    "tilemoe.nodes.low_latency": {"SpanHandle": "LowLatencyHandle"},
    "tilemoe.nodes.normal": {"SpanHandle": "Handle"},
    "tilemoe.nodes.rail": {"Rail": "GlooTransport"},
    "tilemoe.nodes.span": {"Span": "Exchange"},
}


class _Importer(MetaPathFinder, Loader):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in MOVED:
            return None
        return ModuleSpec(name, self, is_package=name in map(_parent, MOVED))

    def exec_module(self, module: ModuleType) -> None:
        names = vars(module)
        for new in map(importlib.import_module, MOVED[module.__name__]):
            names.update({name: value for name, value in vars(new).items() if name[0] != "_"})
        names.update({old: names[new] for old, new in RENAMED.get(module.__name__, {}).items()})
        _offer_submodules(module)


def _parent(path: str) -> str:
    return path.rpartition(".")[0]


def _submodule(package: str, name: str) -> ModuleType:
    if f"{package}.{name}" not in MOVED:
        raise AttributeError(f"module {package!r} has no attribute {name!r}")
    return importlib.import_module(f"{package}.{name}")


def _offer_submodules(package: ModuleType) -> None:
    """Lets `tilemoe.old` be reached as an attribute, without an import of its own."""
    vars(package)["__getattr__"] = functools.partial(_submodule, package.__name__)


def install() -> None:
    sys.meta_path.insert(0, _Importer())
    for package in sys.modules.keys() & map(_parent, MOVED):
        _offer_submodules(sys.modules[package])

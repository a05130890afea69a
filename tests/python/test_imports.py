"""The package's imports run one way, those in functions and for type checking too."""

import ast
import graphlib
from importlib.util import resolve_name
from pathlib import Path

import tilemoe

ROOT = Path(tilemoe.__file__).parent

# A folder may import from the rows above its own. "" is the package's other files.
FOLDERS = [
    {""},
    {"group", "quantization", "routing"},
    {"layer"},
    {"compat", "engines", "integrations", "run", "st"},
    {"__init__.py"},
    {"benchmarks"},
    {"cli"},
    {"__main__.py"},
]


def name_of(path):
    return ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__")


# The shim is a package of its own, deep_ep.
MODULES = {name_of(path): path for path in ROOT.rglob("*.py") if "shim" not in path.parts}


def imported_by(path):
    names = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), name_of(path.parent))
            inner = (f"{module}.{alias.name}" for alias in node.names)
            names |= {name if name in MODULES else module for name in inner}
    return names & MODULES.keys()


IMPORTS = {name: imported_by(path) for name, path in MODULES.items()}


def folder_of(name):
    folder, *inside = MODULES[name].relative_to(ROOT).parts
    return folder if inside or folder.startswith("__") else ""


def row_of(name):
    (row,) = (row for row, folders in enumerate(FOLDERS) if folder_of(name) in folders)
    return row


def test_there_is_no_circle():
    assert len(list(graphlib.TopologicalSorter(IMPORTS).static_order())) == len(MODULES) > 50


def test_no_folder_imports_upward():
    upward = [
        f"{name} imports {other}"
        for name, others in IMPORTS.items()
        for other in sorted(others)
        if folder_of(other) != folder_of(name) and row_of(other) >= row_of(name)
    ]
    assert upward == []

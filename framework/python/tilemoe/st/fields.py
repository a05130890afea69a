"""Checked values from the mappings of a case file."""

import importlib.util
import inspect
import re
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import torch

from tilemoe._files import brief, legible, suggest
from tilemoe.definitions import DTYPES_BY_NAME
from tilemoe.st.document import Fields

T = TypeVar("T")

# msopst's other names for them.
_DTYPES = DTYPES_BY_NAME | {
    "float": torch.float32,
    "fp32": torch.float32,
    "half": torch.float16,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def check_keys(fields: Fields, known: Collection[str]) -> None:
    for key in fields:
        if key not in known:
            raise fields.error(key, f"unknown key {brief(key)}; {suggest(key, known)}")


def get(fields: Fields, key: str, parse: Callable[[Any], T], default: Any = None) -> T:
    """`parse` raises a ValueError that says what is wrong with a value."""
    if fields.get(key) is None:
        return default  # type: ignore[no-any-return]
    try:
        return parse(fields[key])
    except (ValueError, OverflowError) as error:
        raise fields.error(key, f"{key}: {error}") from None


def require(fields: Fields, key: str, parse: Callable[[Any], T]) -> T:
    if fields.get(key) is None:
        raise fields.error(key, f"{key} is missing")
    return get(fields, key, parse)


def _of_type(kind: type[T], description: str) -> Callable[[Any], T]:
    def parse(value: Any) -> T:
        if not isinstance(value, kind):
            raise ValueError(f"{brief(value)} is not {description}")
        return value

    return parse


text = _of_type(str, "a string")
flag = _of_type(bool, "true or false")
mapping = _of_type(Fields, "a mapping")


def identifier(value: Any) -> str:
    """Text that is handed to the library."""
    if legible(text(value)) != value:
        raise ValueError(f"{brief(value)} holds what is not text")
    return str(value)


def number(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise ValueError(f"{brief(value)} is not a number")
    return float(value)


def integer(value: Any, low: int = -(2**63), high: int = 2**63 - 1) -> int:
    if not number(value).is_integer():
        raise ValueError(f"{brief(value)} is not an integer")
    if not low <= value <= high:
        raise ValueError(f"{brief(value)} is outside {low} to {high}")
    return int(value)


def within(low: int, high: int) -> Callable[[Any], int]:
    return lambda value: integer(value, low, high)


def pair(value: Any) -> tuple[float, float]:
    if not isinstance(value, list) or len(value) != 2:
        raise ValueError(f"{brief(value)} is not a pair of numbers")
    return number(value[0]), number(value[1])


def list_of(parse: Callable[[Any], T]) -> Callable[[Any], list[T]]:
    return lambda value: [parse(item) for item in _of_type(list, "a list")(value)]


def one_or_more(parse: Callable[[Any], T], *, of_lists: bool = False) -> Callable[[Any], list[T]]:
    """A list-valued field. With `of_lists`, a single value is itself a list."""

    def parse_all(value: Any) -> list[T]:
        several = isinstance(value, list) and len(value) > 0
        if several and (not of_lists or isinstance(value[0], list)):
            return [parse(item) for item in value]
        return [parse(value)]

    return parse_all


def named(known: Collection[str]) -> Callable[[Any], str]:
    """One of `known`, in snake_case or CamelCase."""

    def letters(name: str) -> str:
        return re.sub("[_ ]", "", name).lower()

    def parse(value: Any) -> str:
        matches = [name for name in known if letters(name) == letters(text(value))]
        if not matches:
            raise ValueError(f"{brief(value)} is unknown; {suggest(value, known)}")
        return value if value in matches else matches[0]

    return parse


def dtype(value: Any) -> torch.dtype:
    return _DTYPES[named(_DTYPES)(text(value).lower().removeprefix("dt_"))]


_MODULES: dict[tuple[Path, int], ModuleType] = {}


def _import(path: Path) -> ModuleType:
    """The file may import its neighbours."""
    key = (path, path.stat().st_mtime_ns)
    if key not in _MODULES:
        spec = importlib.util.spec_from_file_location(f"tilemoe_st_{len(_MODULES)}", path)
        if spec is None or spec.loader is None:
            raise ImportError("it is not a Python file")
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        sys.path.insert(0, str(path.parent))
        try:
            spec.loader.exec_module(module)
        finally:
            sys.path.remove(str(path.parent))
        _MODULES[key] = module
    return _MODULES[key]


def find_file(name: str, case_file: Path) -> Path:
    """Beside the case file, or else in the working directory."""
    relative = name.replace("\\", "/")
    for path in (case_file.parent / relative, Path(relative)):
        try:
            if path.is_file():
                return path.resolve()
        except OSError:  # The name is too long.
            break
    raise ValueError(f"there is no file {brief(name)} in {case_file.parent.resolve()}")


@dataclass(frozen=True)
class Function:
    """A case's own code, written `file.py:function`."""

    path: Path
    name: str

    @staticmethod
    def of(fields: Fields, key: str, default_name: str) -> "Function | None":
        def parse(value: Any) -> Function | None:
            file, _, name = map(str.strip, text(value).partition(":"))
            return Function(find_file(file, fields.path), name or default_name) if value else None

        return get(fields, key, parse)

    def __str__(self) -> str:
        return f"{self.path.name}:{self.name}"

    def __call__(self, arguments: Mapping[str, Any], extras: Mapping[str, Any]) -> Any:
        """It gets the values that it names, and with `**` all of `arguments` too."""
        function = getattr(_import(self.path), self.name)
        parameters = inspect.signature(function).parameters
        given = {
            name: value for name, value in {**extras, **arguments}.items() if name in parameters
        }
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            given |= arguments
        return function(**given)

"""The op definitions that the library embeds, and their shape inference over symbolic sizes."""

import ctypes
import functools
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from types import CodeType, SimpleNamespace
from typing import Any

import torch

from tilemoe import _native

DTYPES_BY_NAME = {str(dtype).removeprefix("torch."): dtype for dtype in _native.DTYPES}

# What a group attribute adds to an op's names.
GROUP_SYMBOLS = (
    "rank",
    "rank_size",
    "max_tokens",
    "max_row_bytes",
    "max_topk",
    "max_scales",
    "ll_max_tokens",
)

NO_GROUP = SimpleNamespace(**dict.fromkeys(GROUP_SYMBOLS, 0) | {"rank_size": 1})

_BUILTINS: dict[str, Any] = {
    "__builtins__": {},
    "min": torch.sym_min,
    "max": torch.sym_max,
    "ceil_div": lambda a, b: (a + b - 1) // b,
    "round_up": lambda a, b: (a + b - 1) // b * b,
    "itemsize": lambda dtype: dtype.itemsize,
    "has": lambda tensor: tensor is not None,
    **DTYPES_BY_NAME,
}


@functools.cache
def _compiled(expression: str) -> CodeType:
    return compile(expression, "<op definition>", "eval")


def evaluate(expression: str, names: Mapping[str, Any]) -> Any:
    """The expression is a definition's, whose grammar is a small subset of Python's."""
    return eval(_compiled(expression), _BUILTINS, names)


def free_names(expression: str) -> set[str]:
    return set(_compiled(expression).co_names).difference(_BUILTINS)


@dataclass(frozen=True)
class TensorSpec:
    shape: tuple[Any, ...]  # Integers, or PyTorch's symbolic ones.
    dtype: torch.dtype


@dataclass(frozen=True)
class Definition:
    """One op, as op_host/defs/<name>.yaml declares it."""

    name: str
    summary: str
    doc: str
    version: int
    types: dict[str, list[str]]
    let: dict[str, str]
    inputs: list[dict[str, Any]]
    attrs: list[dict[str, Any]]
    outputs: list[dict[str, Any]]
    require: list[dict[str, str]]
    keys: list[dict[str, Any]]
    parameters: list[str]  # The inputs and attributes, version after version.
    gradient: dict[str, Any] | None = None

    @classmethod
    def from_json(cls, op: dict[str, Any]) -> "Definition":
        for kind, later in op.pop("later").items():
            op[kind] += later
        ordered = sorted(op["inputs"] + op["attrs"], key=lambda argument: argument["since"])
        return cls(**op, parameters=[argument["name"] for argument in ordered])

    @property
    def c_name(self) -> bytes:
        """The name under which the C API takes every argument."""
        return f"{self.name}.v{self.version}".encode()

    @property
    def returned(self) -> list[str]:
        """The outputs that a call returns. Those of later versions are written only if given."""
        return [output["name"] for output in self.outputs if output["since"] == 1]

    @property
    def defaults(self) -> dict[str, Any]:
        values: dict[str, Any] = {t["name"]: None for t in self.inputs if t["optional"]}
        for attr in self.attrs:
            if (value := attr["default"]) is not None:
                values[attr["name"]] = DTYPES_BY_NAME[value] if attr["type"] == "dtype" else value
        return values

    @property
    def gradient_ops(self) -> list[str]:
        """Those that autograd calls for it."""
        calls = self.gradient["forward"] + self.gradient["backward"] if self.gradient else []
        return list(dict.fromkeys(call["op"] for call in calls))

    @property
    def is_collective(self) -> bool:
        return any(attr["type"] == "group" for attr in self.attrs)

    @property
    def needs_group(self) -> bool:
        return any(attr["type"] == "group" and attr["default"] is None for attr in self.attrs)

    @property
    def is_low_latency(self) -> bool:
        return self.is_collective and any("ll_max_tokens" in rule["that"] for rule in self.require)

    def formulas(self, name: str) -> list[str]:
        """What the requirements that end in `name == …` would have it be."""
        ending = re.compile(rf"(?:^| or ){name} == ((?:[\w +*/-]|\([\w +*/-]*\))+)$")
        return [found[1] for rule in self.require if (found := ending.search(rule["that"]))]

    def native_attrs(self, values: Mapping[str, Any]) -> Any:
        """As the C API takes them. A group is its pointer."""
        attrs = (_native.Attr * (len(self.attrs) + 1))()
        for attr, native in zip(self.attrs, attrs, strict=False):
            if attr["type"] == "group":
                native.group = values.get(attr["name"]) or None
                continue
            value = values[attr["name"]]
            if attr["type"] == "float":
                native.f = value
            elif attr["choices"]:
                native.s = value.encode(errors="replace")
            else:
                native.i = _native.dtype_code(value) if attr["type"] == "dtype" else value
        return attrs

    def bind(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """The value of every name in the definition. A group is an object with GROUP_SYMBOLS.

        Nothing is checked here: the library does that when the op runs.
        """
        names = dict(arguments)
        for attr in self.attrs:
            if attr["type"] == "group":
                names |= {key: getattr(arguments[attr["name"]], key) for key in GROUP_SYMBOLS}
        # Present inputs first: the first to name a size or a type decides it.
        for tensor in sorted(self.inputs, key=lambda tensor: arguments[tensor["name"]] is None):
            value = arguments[tensor["name"]]
            if tensor["transposable"]:  # It steers only the tiling.
                names.setdefault(f"{tensor['name']}_transposed", False)
            if value is not None and tensor["dtype"] in self.types:
                names.setdefault(tensor["dtype"], value.dtype)
            for axis, dim in enumerate(tensor["dims"]):
                if dim["binds"]:
                    names.setdefault(dim["size"], 0 if value is None else value.shape[axis])
        for name, allowed in self.types.items():
            names.setdefault(name, DTYPES_BY_NAME[allowed[0]])
        for name, expression in self.let.items():
            names[name] = evaluate(expression, names)
        return names

    def infer(self, arguments: Mapping[str, Any]) -> list[TensorSpec | None]:
        """Each output's shape and dtype; None for one that this call lacks."""
        names = self.bind(arguments)
        return [
            TensorSpec(
                tuple(evaluate(dim["size"], names) for dim in output["dims"]),
                evaluate(output["dtype"], names),
            )
            if output["when"] is None or evaluate(output["when"], names)
            else None
            for output in self.outputs
        ]


def _load() -> dict[str, Definition]:
    text = ctypes.c_char_p()
    _native.check(_native.lib.tilemoeDescribeOps(ctypes.byref(text)))
    return {op["name"]: Definition.from_json(op) for op in json.loads(text.value or b"")}


DEFINITIONS = _load()

"""A call of an op, made from words such as `T=4096`, `Row=float16` and `x=int8[128,7168]`."""

import contextlib
import ctypes
import json
import math
import re
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch

from tilemoe import _native
from tilemoe._files import suggest
from tilemoe.definitions import (
    DTYPES_BY_NAME,
    GROUP_SYMBOLS,
    NO_GROUP,
    Definition,
    TensorSpec,
    evaluate,
)
from tilemoe.errors import InvalidArgumentError
from tilemoe.platforms import Platform

_DEFAULT_RANKS = 8
_GROUP_OPTIONS = "node_size", "frame_bytes"
_TENSOR = re.compile(r"(?:(\w+)(?=\[))?\[?([\d,x× ]*)\]?")


def _integer(text: str, bits: int = 64) -> int:
    if not re.fullmatch(r"-?\d{1,20}", text) or abs(int(text)) >> (bits - 1):
        raise ValueError(f"it is not an integer of {bits} bits")
    return int(text)


def _one_of(text: str, known: dict[str, Any]) -> Any:
    if text not in known:
        raise ValueError(suggest(text, known))
    return known[text]


class CallSpec:
    def __init__(self, op: Definition, words: Sequence[str]) -> None:
        self.op = op
        self._inputs = {tensor["name"]: tensor for tensor in op.inputs}
        self._sizes = {t["name"]: [d["size"] for d in t["dims"] if d["binds"]] for t in op.inputs}
        self._values: dict[str, Any] = {}  # Sizes, type variables, attributes, the group's symbols.
        self._given: dict[str, tuple[torch.dtype | None, list[int] | None]] = {}
        self._omitted: set[str] = set()
        self._named = {word.partition("=")[0] for word in words}
        for word in words:
            try:
                self._read(word)
            except ValueError as error:
                raise InvalidArgumentError(f"{op.name}: {word}: {error}") from None
        names_group = op.is_collective and not self._named.isdisjoint(GROUP_SYMBOLS)
        self._has_group = op.needs_group or names_group
        self._complete()

    def _read(self, word: str) -> None:
        name, _, text = word.partition("=")
        attrs = {attr["name"]: attr for attr in self.op.attrs if attr["type"] != "group"}
        symbols = (*GROUP_SYMBOLS, *_GROUP_OPTIONS) if self.op.is_collective else ()
        sizes = dict.fromkeys(size for sizes in self._sizes.values() for size in sizes)
        if name in self._inputs:
            self._read_tensor(self._inputs[name], text)
        elif name in self.op.types or (name in attrs and attrs[name]["type"] == "dtype"):
            self._values[name] = _one_of(text, DTYPES_BY_NAME)
        elif name in attrs:
            flags = {"true": True, "false": False, "1": True, "0": False}
            parsers = {"int": _integer, "float": float, "bool": lambda t: _one_of(t.lower(), flags)}
            self._values[name] = parsers.get(attrs[name]["type"], str)(text)  # type: ignore[operator]
        elif name in sizes or name in symbols or name in self._stands_for_size():
            self._values[name] = _integer(text, 32 if name in symbols else 64)
        else:
            known = [
                *sizes,
                *self._stands_for_size(),
                *self.op.types,
                *attrs,
                *symbols,
                *self._inputs,
            ]
            raise ValueError(f"{name} is unknown; {suggest(name, known)}")

    def _stands_for_size(self) -> list[str]:
        """A `let` that is spelt as a size may be given in place of the size that it comes from."""
        return [name for name in self.op.let if name.isupper()]

    def _read_tensor(self, tensor: dict[str, Any], text: str) -> None:
        if text == "none" and tensor["optional"]:
            self._omitted.add(tensor["name"])
            return
        if not text:
            self._given[tensor["name"]] = None, None
            return
        if not (found := _TENSOR.fullmatch(text)):
            raise ValueError("a tensor is written as int32[128,8] or 128x8")
        dtype = _one_of(found[1], DTYPES_BY_NAME) if found[1] else None
        shape = [_integer(size) for size in re.findall(r"\d+", found[2])]
        if len(shape) != len(tensor["dims"]):
            raise ValueError(f"it must be {tensor['type']}")
        self._given[tensor["name"]] = dtype, shape
        for dim, size in zip(tensor["dims"], shape, strict=True):
            if dim["binds"]:
                self._values.setdefault(dim["size"], size)
        if dtype and tensor["dtype"] in self.op.types:
            self._values.setdefault(tensor["dtype"], dtype)

    def _complete(self) -> None:
        op, values, given = self.op, self._values, self._given
        # A size or a type that only optional inputs have brings in the first of them.
        unused = set(self._named)
        for tensor in sorted(op.inputs, key=lambda tensor: tensor["optional"]):
            name = tensor["name"]
            uses = {*self._sizes[name], tensor["dtype"]}
            if name not in self._omitted and (not tensor["optional"] or uses & unused):
                given.setdefault(name, (None, None))
                unused -= uses

        for attr in op.attrs:
            if (default := attr["default"]) is not None and attr["type"] != "group":
                is_dtype = attr["type"] == "dtype"
                values.setdefault(attr["name"], DTYPES_BY_NAME[default] if is_dtype else default)
        chosen: dict[str, torch.dtype] = {}  # Types of one default follow the first of them.
        for name, allowed in op.types.items():
            dtypes = [DTYPES_BY_NAME[dtype] for dtype in allowed]
            like = chosen.get(allowed[0])
            chosen.setdefault(
                allowed[0], values.setdefault(name, like if like in dtypes else dtypes[0])
            )
        if not self._has_group:
            values |= vars(NO_GROUP) if op.is_collective else {}
        else:
            row = evaluate(op.inputs[0]["dtype"], values).itemsize
            defaults = {
                "rank": 0,
                "rank_size": _DEFAULT_RANKS,
                "max_tokens": max(values.get("T", 1), 1),
                "max_row_bytes": max(values.get("H", 1), 1) * row,
                "ll_max_tokens": max(values.get("T", 1), 1) if op.is_low_latency else 0,
                "max_topk": 32,
                "max_scales": max(values.get("S") or -(-values.get("H", 1) // 128), 1),
            }
            values |= defaults | values

        needed = [size for name in given for size in self._sizes[name]]
        needed += [attr["name"] for attr in op.attrs if attr["type"] != "group"]
        for name in needed:
            if name not in values:
                self._derive(name)
        if missing := [name for name in dict.fromkeys(needed) if name not in values]:
            inputs = ", ".join(f"{name} is {self._inputs[name]['type']}" for name in given)
            wanted = " ".join(f"{name}=…" for name in missing)
            raise InvalidArgumentError(f"{op.name} also needs {wanted}; {inputs}")
        for name in self._named.intersection(self._stands_for_size()):
            with contextlib.suppress(NameError, ArithmeticError):
                if (value := evaluate(op.let[name], self._names())) != values[name]:
                    raise InvalidArgumentError(
                        f"{op.name}: {name} is {values[name]}, but the other sizes make it {value}"
                    )

    def _names(self) -> dict[str, Any]:
        """Every name of the definition that can be known so far."""
        names = {name: self._given.get(name) for name in self._inputs} | self._values
        for name, expression in self.op.let.items():
            try:
                names.setdefault(name, evaluate(expression, names))
            except (NameError, ArithmeticError):
                continue
        return names

    def _derive(self, name: str) -> None:
        for formula in self.op.formulas(name):
            with contextlib.suppress(NameError, ArithmeticError):
                self._values[name] = int(evaluate(formula, self._names()))

    def tensors(self) -> dict[str, TensorSpec | None]:
        absent = {size: 0 for sizes in self._sizes.values() for size in sizes}
        self._values = absent | self._values
        names, specs = self._names(), dict[str, TensorSpec | None].fromkeys(self._inputs)
        for name, (dtype, shape) in self._given.items():
            tensor = self._inputs[name]
            try:
                shape = shape or [evaluate(dim["size"], names) for dim in tensor["dims"]]
            except (NameError, ArithmeticError):  # The op will say what is wrong.
                shape = [0] * len(tensor["dims"])
            specs[name] = TensorSpec(tuple(shape), dtype or evaluate(tensor["dtype"], names))
        return specs

    def plan(self, platform: Platform, key: int = -1) -> dict[str, Any]:
        """The key, launches, workspace and tiling struct; with the inputs and outputs."""
        op, values, specs = self.op, self._values, self.tensors()
        target = _native.Target(_native.PLATFORMS.index(platform.vendor), platform.to_native())
        if self._has_group:
            target.rank, target.rank_size = values["rank"], values["rank_size"]
            target.group = _native.GroupConfig(
                dtype=_native.dtype_code(torch.uint8),
                hidden=values["max_row_bytes"],
                **{name: values[name] for name in ("max_tokens", "max_topk", "max_scales")},
                ll_max_tokens=values["ll_max_tokens"],
                ll_combine_rows=values.get("G", 0) * values.get("C", 0),
            )

        def native(spec: TensorSpec) -> _native.Tensor:
            sizes = [max(size, 1) for size in spec.shape]
            strides = [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
            return _native.describe_tensor(spec.dtype, spec.shape, strides)

        attrs = {attr["name"]: values.get(attr["name"]) for attr in op.attrs}
        options = {name: values.get(name, 0) for name in _GROUP_OPTIONS}
        text = ctypes.c_char_p()
        _native.check(
            _native.lib.tilemoeDescribeTilingV2(
                op.c_name,
                _native.tensor_pointers([native(s) if s else None for s in specs.values()]),
                op.native_attrs(attrs),
                ctypes.byref(target),
                _native.group_options(options),
                key,
                ctypes.byref(text),
            )
        )
        plan: dict[str, Any] = json.loads(text.value or b"")
        group = SimpleNamespace(**plan["group"]) if self._has_group else NO_GROUP
        arguments = specs | {name: group if v is None else v for name, v in attrs.items()}
        outputs = dict(zip((t["name"] for t in op.outputs), op.infer(arguments), strict=True))

        def shown(tensors: dict[str, TensorSpec | None]) -> dict[str, str]:
            return {name: f"{_word(t.dtype)}{list(t.shape)}" for name, t in tensors.items() if t}

        return {
            "inputs": shown(specs),
            "attrs": {name: _word(value) for name, value in attrs.items() if value is not None},
            "outputs": shown(outputs),
            **plan,
        }


def _word(value: Any) -> Any:
    return str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else value

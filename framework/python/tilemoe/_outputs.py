"""The outputs that a call has, from real or symbolic arguments."""

import collections
import operator
from collections.abc import Sequence
from typing import Any

import torch

from tilemoe._window import group_info
from tilemoe.definitions import GROUP_SYMBOLS, NO_GROUP, Definition, TensorSpec

Outputs = list[torch.Tensor | None]

_GroupShape = collections.namedtuple("_GroupShape", GROUP_SYMBOLS)  # type: ignore[misc]
_group_symbols = operator.attrgetter(*GROUP_SYMBOLS)

# Eager calls repeat their shapes, and inferring takes Python longer than all the rest of a call.
_inferred: dict[tuple[Any, ...], list[TensorSpec | None]] = {}
_MAX_INFERRED = 1024
_PLAIN = {type(None), int, str, bool}  # Quicker to recognise than a tensor is to rule out.


def with_group_shape(op: Definition, arguments: Sequence[Any]) -> list[Any]:
    """The arguments, in the order of the op's parameters, with a group's symbols for its name."""
    values = list(arguments)
    for attr in op.attrs:
        if attr["type"] == "group":
            index = op.parameters.index(attr["name"])
            left_out = values[index] == attr["default"]
            group = NO_GROUP if left_out else group_info(values[index])
            values[index] = _GroupShape._make(_group_symbols(group))
    return values


def infer(op: Definition, arguments: Sequence[Any], remember: bool) -> list[TensorSpec | None]:
    """`arguments` are in the order of the op's parameters."""
    values = with_group_shape(op, arguments)
    if not remember:
        return op.infer(dict(zip(op.parameters, values, strict=True)))

    key = (op.name, *[v if type(v) in _PLAIN else _kind_of(v) for v in values])
    if (specs := _inferred.get(key)) is None:
        if len(_inferred) >= _MAX_INFERRED:
            _inferred.clear()
        specs = _inferred[key] = infer(op, arguments, remember=False)
    return specs


def _kind_of(value: Any) -> Any:
    return (value.shape, value.dtype) if isinstance(value, torch.Tensor) else value


def allocate(op: Definition, arguments: Sequence[Any], given: Outputs) -> Outputs:
    """The op's first outputs: those given, and new tensors for the rest that the call has."""
    like: Any = next((given for given in arguments if isinstance(given, torch.Tensor)), None)
    # Sizes that are being traced may be symbolic.
    eager = type(like) is torch.Tensor and not torch.compiler.is_dynamo_compiling()
    return [
        like.new_empty(spec.shape, dtype=spec.dtype) if spec and tensor is None else tensor
        for tensor, spec in zip(given, infer(op, arguments, remember=eager), strict=False)
    ]

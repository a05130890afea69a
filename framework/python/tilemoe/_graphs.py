"""What PyTorch's tracers must know of an op: its shapes, writes and order."""

import functools
import itertools
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch._higher_order_ops import effects
from torch._ops import OpOverload
from torch._subclasses.functional_tensor import FunctionalTensorMode

from tilemoe import _autograd
from tilemoe._outputs import allocate
from tilemoe.definitions import Definition
from tilemoe.errors import InvalidArgumentError

# Ops that only graphs call. They are written in Python, and have no definition.
LIBRARY = torch.library.Library("tilemoe_graph", "FRAGMENT")
_DEFINED = {
    name: torch.library.Library(name, "FRAGMENT") for name in ("tilemoe", "tilemoe_partial")
}


def partial_overload(op: Definition) -> Any:
    """What fills the outputs that it is given, and returns the rest. Only some ops have one."""
    has_one = len(op.outputs) > len(op.returned)
    return getattr(torch.ops.tilemoe_partial, op.name).default if has_one else None


def register(op: Definition) -> None:
    overloads = getattr(torch.ops.tilemoe, op.name)
    defaults = op.defaults

    def make_outputs(overload: OpOverload, *arguments: Any) -> Any:
        _refuse_partly_meta(op.name, overload, arguments)
        if not overload._schema.returns:
            return None
        # The dispatcher leaves out trailing arguments that have their default.
        named = zip(overload._schema.arguments, arguments, strict=False)
        values = defaults | {a.name: value for a, value in named if value is not None}
        given = [values.get(name) for name in op.returned]
        outputs = allocate(op, [values[name] for name in op.parameters], given)
        made = [new if old is None else None for old, new in zip(given, outputs, strict=True)]
        return made[0] if len(made) == 1 else tuple(made)

    for overload in filter(None, (overloads.default, overloads.out, partial_overload(op))):
        library = _DEFINED[overload.namespace]
        fake = functools.partial(make_outputs, overload)
        torch.library.register_fake(overload, fake, lib=library)
        _autograd.register(op, overload, library)
        if overload._schema.is_mutable:
            _count_writes(overload, library)
        if op.is_collective:
            keep_in_order(overload)
        elif overload is overloads.default and overload._schema.is_mutable:
            _run_on_copies(overload)


def _count_writes(overload: OpOverload, library: torch.library.Library) -> None:
    """By its version, autograd learns that a tensor which it has saved was overwritten."""
    writes = [argument.is_write for argument in overload._schema.arguments]

    def in_place(keys: Any, *arguments: Any) -> Any:
        with torch._C._AutoDispatchBelowADInplaceOrView():
            result = overload.redispatch(keys & torch._C._after_ADInplaceOrView_keyset, *arguments)
        written = itertools.compress(arguments, writes)
        torch.autograd.graph.increment_version(t for t in written if t is not None)
        return result

    library.impl(overload, in_place, "ADInplaceOrView", with_keyset=True)


def _refuse_partly_meta(op: str, overload: OpOverload, arguments: Sequence[Any]) -> None:
    """One meta tensor sends a call to the fake kernel, whose outputs nothing would fill."""
    named = zip(overload._schema.arguments, arguments, strict=False)
    devices = {a.name: t.device for a, t in named if isinstance(t, torch.Tensor)}
    empty = [name for name, device in devices.items() if device.type == "meta"]
    for name, device in devices.items():
        if empty and device.type != "meta":
            raise InvalidArgumentError(f"{op}: {empty[0]} is on meta, but {name} is on {device}")


def define(schema: str, function: Any, fake: Any) -> Any:
    """An op of LIBRARY that runs Python. It may make collectives, and so keeps its order."""
    overload = getattr(torch.ops.tilemoe_graph, LIBRARY.define(schema)).default
    LIBRARY.impl(overload, function, "CompositeExplicitAutograd")
    torch.library.register_fake(overload, fake, lib=LIBRARY)
    keep_in_order(overload)
    return overload


def keep_in_order(overload: OpOverload) -> None:
    """Graphs thread one token through all such calls, so that none is moved or dropped."""
    torch.fx.node.has_side_effect(overload)
    if overload._schema.is_mutable:  # Only an op that writes to no argument can take the token.
        overload = _run_on_copies(overload)
    effects._register_effectful_op(overload, effects._EffectType.ORDERED)


def _run_on_copies(overload: OpOverload) -> OpOverload:
    """Makes the functional form that graphs call instead. It writes to copies, and returns them."""
    schema = overload._schema
    name = (
        f"{overload._opname}_{overload._overloadname}{overload.namespace.removeprefix('tilemoe')}"
    )
    written = [i for i, argument in enumerate(schema.arguments) if argument.is_write]
    parameters = re.sub(r"Tensor\([^)]*\)", "Tensor", str(schema)).partition("(")[2]
    returns = [
        str(value.type) for value in (*schema.returns, *(schema.arguments[i] for i in written))
    ]
    returns = ["Tensor" if kind == "Tensor" else "Tensor?" for kind in returns]
    LIBRARY.define(f"{name}({parameters.rpartition(' -> ')[0]} -> ({', '.join(returns)})")
    functional: OpOverload = getattr(torch.ops.tilemoe_graph, name).default

    def padded(arguments: Sequence[Any]) -> list[Any]:
        return [*arguments, *(left.default_value for left in schema.arguments[len(arguments) :])]

    def as_list(values: Any, count: int) -> list[Any]:
        return [values] if count == 1 else list(values or ())

    def as_returned(values: Sequence[Any]) -> Any:
        return values[0] if len(values) == 1 else tuple(values) or None

    def on_copies(*given: Any) -> Any:
        arguments = padded(given)
        for i in written:
            if arguments[i] is not None:
                arguments[i] = arguments[i].clone(memory_format=torch.contiguous_format)
        outputs = as_list(overload(*arguments), len(schema.returns))
        return as_returned(outputs + [arguments[i] for i in written])

    def rewrite(mode: Any, _op: Any, _types: Any, given: Any, _keywords: Any) -> Any:
        arguments = padded(given)
        with mode:
            results = as_list(functional(*arguments), len(returns))
            for i, copy in zip(written, results[len(schema.returns) :], strict=True):
                if copy is not None:
                    arguments[i].copy_(copy)
        return as_returned(results[: len(schema.returns)])

    LIBRARY.impl(name, on_copies, "CompositeExplicitAutograd")
    torch.library.register_fake(functional, on_copies, lib=LIBRARY)
    torch.library.register_torch_dispatch(
        overload, FunctionalTensorMode, rewrite, lib=_DEFINED[overload.namespace]
    )
    return functional


def refuse_gradient(overload: OpOverload, name: str, library: torch.library.Library) -> None:
    """For an op of LIBRARY that returns a tensor or a list of them, and writes to none."""
    single = str(overload._schema.returns[0].type) == "Tensor"

    def autograd(keys: Any, *arguments: Any) -> Any:
        def run() -> dict[str, Any]:
            with torch._C._AutoDispatchBelowAutograd():
                made = overload.redispatch(keys & torch._C._after_autograd_keyset, *arguments)
            return {str(i): tensor for i, tensor in enumerate([made] if single else made)}

        wanted = [a for a in arguments if getattr(a, "requires_grad", False)]
        results = _autograd.refusing(_autograd.no_gradient(name), wanted, run)
        return results["0"] if single else list(results.values())

    library.impl(overload, autograd, "Autograd", with_keyset=True)

"""Autograd for every op, from the `gradient` in its definition, as docs/adding-an-op.md describes.

Before a call runs, its backward pass is cut down to the calls that the wanted gradients need. Their
arguments are worked out when the forward pass ends, so only the tensors among those are saved.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.autograd import forward_ad

from tilemoe._outputs import with_group_shape
from tilemoe._window import is_in_a_window, note_overwritten
from tilemoe.definitions import DEFINITIONS, GROUP_SYMBOLS, Definition, evaluate, free_names
from tilemoe.errors import Error, InvalidArgumentError, MismatchError, RankTimeoutError

Names = dict[str, Any]

FUNCTIONS: dict[str, Callable[..., Any]] = {}  # tilemoe.ops puts its own here.
_LIBRARY = torch.library.Library("tilemoe_graph", "FRAGMENT")
_IN_BACKWARD = "Every rank must run each backward pass, in one order and for the same gradients"


class _Call(NamedTuple):
    """One that a gradient lists, with the source of each argument that has one."""

    op: Definition
    when: str | None
    early: dict[str, str]  # Expressions of the forward pass's names.
    late: dict[str, str]  # The names of gradients, and of other results of the backward pass.
    results: dict[str, str]

    def applies(self, names: Names) -> bool:
        return self.when is None or bool(evaluate(self.when, names))

    def early_arguments(self, names: Names) -> Names:
        return {parameter: evaluate(text, names) for parameter, text in self.early.items()}

    def run(self, arguments: Names) -> Names:
        made = FUNCTIONS[self.op.name](**arguments)
        if self.op.is_collective:
            note_overwritten(arguments["group"])
        outputs = {self.op.returned[0]: made} if len(self.op.returned) == 1 else made._asdict()
        return {name: outputs[output] for output, name in self.results.items()}


def _resolve(op: Definition, listed: Names, early: set[str], late: set[str]) -> _Call:
    def require(holds: object, cause: str) -> None:
        if not holds:
            raise Error(f"{op.name}.yaml: its gradient calls {listed['op']}, {cause}")

    require(listed["op"] in DEFINITIONS, "which is no op")
    callee = DEFINITIONS[listed["op"]]
    sources = {name: name for name in callee.parameters if name in early | late} | listed["with"]
    results = listed["gives"] or {name: name for name in callee.returned}
    for name in sources:
        require(name in (*callee.parameters, "tiling_key"), f"which has no argument {name}")
    for name in callee.parameters:
        require(name in sources or name in callee.defaults, f"whose {name} has no value")
    for name in results:
        require(name in callee.returned, f"which does not return {name}")
    now = {name: text for name, text in sources.items() if text not in late}
    for text in (*now.values(), listed["when"] or "True"):
        unknown = sorted(free_names(text) - early)
        require(not unknown, f"but the forward pass has no {', '.join(unknown)}")
    later = {name: text for name, text in sources.items() if text in late}
    return _Call(callee, listed["when"], now, later, results)


class Gradient:
    """What an op's definition says of its gradient."""

    def __init__(self, op: Definition) -> None:
        self._op, listed = op, op.gradient or {}
        self._constant, self._rules = listed.get("constant", []), listed.get("require", [])
        self._outputs = [output["name"] for output in op.outputs]
        sizes = (dim["size"] for tensor in op.inputs for dim in tensor["dims"] if dim["binds"])
        early = {*op.parameters, *op.types, *op.let, *sizes, *self._outputs, "tiling_key"}
        early.update(f"wants_{tensor['name']}" for tensor in op.inputs)
        early.update(GROUP_SYMBOLS if op.is_collective else ())
        self._forward: list[_Call] = []
        for call in listed.get("forward", ()):
            self._forward.append(_resolve(op, call, early, set()))
            early.update(self._forward[-1].results.values())
        self._backward: list[_Call] = []
        late = {f"grad_{name}" for name in op.returned}
        for call in listed.get("backward", ()):
            self._backward.append(_resolve(op, call, early, late))
            late.update(self._backward[-1].results.values())

    def record(self, arguments: Mapping[str, Any], run: Callable[[], Names]) -> Names:
        """Makes a call, and tells autograd of it. `run` gives the op's own outputs, by name."""
        op, given = self._op, _completed(self._op, arguments)
        tensors = {t["name"]: given[t["name"]] for t in op.inputs}
        wanted = {
            name: tensor
            for name, tensor in tensors.items()
            if tensor is not None and tensor.requires_grad and name not in self._constant
        }
        if not wanted:
            return run()
        if op.gradient is None:
            return refusing(no_gradient(op.name), wanted.values(), run)
        try:
            values = with_group_shape(op, [given[name] for name in op.parameters])
            names = op.bind(dict(zip(op.parameters, values, strict=True))) | given
        except (ArithmeticError, LookupError):
            run()  # The op names the bad argument.
            raise
        names |= dict.fromkeys(self._outputs) | {f"wants_{t}": t in wanted for t in tensors}
        for rule in self._rules:
            if not evaluate(rule["that"], names):
                cause = re.sub("{(.*?)}", lambda found: _word(found[1], names), rule["else"])
                return refusing(f"{op.name} has no gradient here: {cause}", wanted.values(), run)

        if self._forward:
            run = functools.partial(self._run_forward, names)
        if not self._backward:
            return run()
        calls, needed = self._needed_for(wanted, names)
        given_by_calls = {name for call in calls for name in call.results.values()}
        if lacking := [name for name in wanted if f"grad_{name}" not in given_by_calls]:
            return refusing(f"{op.name} has no gradient for {lacking[0]}", wanted.values(), run)
        outputs = [name for name in op.returned if f"grad_{name}" in needed]
        results: Names = {}
        node = _Node(calls, list(wanted), outputs)
        tracked = _Recorded.apply(node, names, run, results, *wanted.values())
        return results | dict(zip(outputs, tracked, strict=True))

    def _run_forward(self, names: Names) -> Names:
        made: Names = {}
        for call in self._forward:
            if call.applies(known := names | made):
                made |= call.run(call.early_arguments(known))
        return made

    def _needed_for(self, wanted: Names, names: Names) -> tuple[list[_Call], set[str]]:
        """The calls that lead to these inputs' gradients, and the names of all that they take."""
        calls: list[_Call] = []
        needed = {f"grad_{name}" for name in wanted}
        for call in reversed(self._backward):
            if not needed.isdisjoint(call.results.values()) and call.applies(names):
                calls.insert(0, call)
                needed.update(call.late.values())
        return calls, needed


@functools.cache
def gradient_of(op: str) -> Gradient:
    return Gradient(DEFINITIONS[op])


def _completed(op: Definition, arguments: Mapping[str, Any]) -> Names:
    given = {name: arguments[name] for name in op.parameters if arguments.get(name) is not None}
    return op.defaults | given | {"tiling_key": arguments.get("tiling_key", -1)}


def _word(expression: str, names: Names) -> str:
    return str(evaluate(expression, names)).removeprefix("torch.")


class _Node(NamedTuple):
    calls: list[_Call]
    inputs: list[str]  # Those whose gradients are wanted,
    outputs: list[str]  # and those whose gradients the calls take.


class _Saved(NamedTuple):
    """Stands for one of `ctx.saved_tensors`."""

    place: int


def save(ctx: Any, tensors: Sequence[Tensor]) -> None:
    """`ctx.save_for_backward`, with copies of what the next exchange would overwrite. PyTorch
    cannot save an inference tensor, which is an error only if the backward pass is run."""
    ctx.unsaved = next((f"{t.dtype} {list(t.shape)}" for t in tensors if t.is_inference()), None)
    if ctx.unsaved is None:
        ctx.save_for_backward(*(t.clone() if is_in_a_window(t) else t for t in tensors))


def saved_in(ctx: Any) -> Sequence[Tensor]:
    if ctx.unsaved is not None:
        raise InvalidArgumentError(
            f"the backward pass needs a tensor of {ctx.unsaved} that was made in inference_mode; "
            "give the forward pass a clone of it"
        )
    tensors: Sequence[Tensor] = ctx.saved_tensors
    return tensors


@contextlib.contextmanager
def advising(advice: str) -> Iterator[None]:
    """Adds to a group's fault, which names only the collectives in which the ranks differ."""
    try:
        yield
    except (MismatchError, RankTimeoutError) as error:
        error.args = (f"{error}. {advice}",)
        raise


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, node: _Node, names: Names, run: Any, results: Names, *_: Tensor) -> Any:
        results.update(run())
        saved: dict[int, tuple[_Saved, Tensor]] = {}

        def kept(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            return saved.setdefault(id(value), (_Saved(len(saved)), value))[0]

        arguments = [call.early_arguments(names | results) for call in node.calls]
        ctx.listed = node, [{name: kept(v) for name, v in each.items()} for each in arguments]
        save(ctx, [tensor for _, tensor in saved.values()])
        return tuple(results[name] for name in node.outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        (node, arguments), saved = ctx.listed, saved_in(ctx)
        late = {f"grad_{name}": g for name, g in zip(node.outputs, gradients, strict=True)}
        for call, early in zip(node.calls, arguments, strict=True):
            given = {name: saved[v.place] if type(v) is _Saved else v for name, v in early.items()}
            given |= {name: late[source] for name, source in call.late.items()}
            with advising(_IN_BACKWARD) if call.op.is_collective else contextlib.nullcontext():
                late |= call.run(given)
        return None, None, None, None, *(late[f"grad_{name}"] for name in node.inputs)


def no_gradient(name: str) -> str:
    cause = (
        "there are no second derivatives" if name.endswith("backward") else "it is for inference"
    )
    return f"{name} has no gradient: {cause}"


def _refuse_tangents(name: str, values: Iterable[Any]) -> None:
    """Forward-mode differentiation would take the outputs' tangents for zeros."""
    reals = (value for value in values if isinstance(value, Tensor) and value.is_floating_point())
    if any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in reals):
        raise InvalidArgumentError(f"{name} has no forward-mode derivative, such as jvp takes")


def _raise(_of: Tensor, _shape: Any, _dtype: torch.dtype, message: str) -> None:
    raise InvalidArgumentError(message)


# An op, so that a backward pass can be traced beside a forward one, and fails only if it is run.
_LIBRARY.define("gradient(Tensor of, SymInt[] shape, ScalarType dtype, str message) -> Tensor")
_LIBRARY.impl("gradient", _raise, "CompositeExplicitAutograd")
torch.library.register_fake(
    "tilemoe_graph::gradient",
    lambda of, shape, dtype, _message: of.new_empty(shape, dtype=dtype),
    lib=_LIBRARY,
)


class _Refused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, message: str, run: Any, results: Names, *inputs: Tensor) -> Any:
        ctx.message, ctx.specs = message, [(tensor.shape, tensor.dtype) for tensor in inputs]
        results.update(run())
        return tuple(_floats(results).values())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        refuse = torch.ops.tilemoe_graph.gradient
        return None, None, None, *(refuse(gradients[0], *spec, ctx.message) for spec in ctx.specs)


def _floats(results: Names) -> Names:
    return {name: t for name, t in results.items() if t is not None and t.is_floating_point()}


def refusing(message: str, wanted: Iterable[Tensor], run: Callable[[], Names]) -> Names:
    """Runs a call whose backward pass raises. PyTorch would only warn, and take zeros."""
    results: Names = {}
    tracked = _Refused.apply(message, run, results, *wanted)
    return results | dict(zip(_floats(results), tracked, strict=True))


def register(op: Definition, overload: OpOverload, library: torch.library.Library) -> None:
    schema, gradient = overload._schema, gradient_of(op.name)
    parameters = [argument.name for argument in schema.arguments]
    written = [argument.name for argument in schema.arguments if argument.is_write]
    returned = op.returned[: len(schema.returns)]

    def kernel(keys: Any, *values: Any) -> Any:
        def call() -> Any:
            with torch._C._AutoDispatchBelowAutograd():
                return overload.redispatch(keys & torch._C._after_autograd_keyset, *values)

        if forward_ad._current_level >= 0:
            _refuse_tangents(op.name, values)
        if not (torch.is_grad_enabled() and torch._C._any_requires_grad(*values)):
            return call()
        # The dispatcher leaves out trailing arguments that have their default.
        arguments = dict(zip(parameters, values, strict=False))
        filled = {name: arguments[name] for name in written if arguments.get(name) is not None}
        # What it writes would not know that it came from this call. Integers have no gradient.
        if _floats(filled) or (filled and not returned):
            raise InvalidArgumentError(
                f"{op.name} has no gradient when it writes to {', '.join(filled)}; "
                "call it under torch.no_grad()"
            )

        def run() -> Names:
            made: Sequence[Any] = [call()] if len(returned) == 1 else call()
            return dict(zip(returned, made, strict=True)) | filled

        results = gradient.record(arguments, run)
        outputs = tuple(None if name in filled else results[name] for name in returned)
        return outputs[0] if len(outputs) == 1 else outputs

    library.impl(overload, kernel, "Autograd", with_keyset=True)

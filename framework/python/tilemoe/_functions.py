"""Makes each op's Python function from its definition."""

import collections
import functools
import operator
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from tilemoe import _native, onnx
from tilemoe._arguments import require_tensor
from tilemoe._graphs import partial_overload
from tilemoe._outputs import Outputs, allocate
from tilemoe.definitions import DTYPES_BY_NAME, Definition
from tilemoe.errors import InvalidArgumentError

# Written out for each op, so that Python itself binds the arguments, at no cost of ours. The last
# form is the usual one. It skips the autograd kernel, which is Python and would only pass it on.
# The guard holds while it lives; a `with` would double its cost.
_TEMPLATE = """
def {name}({signature}, *, out=None, tiling_key=-1):
    try:
        if _compiling() or {requires_grad} or _forward_ad._current_level >= 0:
            return _trace(({traced},), tiling_key, out)
        if out is not None:{later_alone}
            return _fill(({arguments},), tiling_key, out)
        guard = _BelowAutograd()
        try:
            return {wrap}(_returning({returning}))
        finally:
            del guard
    except RuntimeError as error:
        raise _typed(error, ({arguments},), out) from None
"""

# For `out={"dispatch_id": ...}`, which every dispatch of a Group gives. `_fill` takes 4 µs longer.
_LATER_ALONE = """
            if type(out) is dict and len(out) == 1 and (_later := out.get({name!r})) is not None:
                with _BelowCounting():
                    made = _make(_partial({arguments}))
                _count_writes((_later,))
                return made"""


class _Required:
    """The default of a required argument that follows an optional one."""

    def __repr__(self) -> str:
        return "<required>"


_REQUIRED = _Required()


class _Default(float):
    """It is traced as a literal. With dynamic=True, torch.compile would take a plain float for an
    input, find that the op needs a constant, and start again."""


def _in_order(op: Definition, out: Any) -> Outputs:
    """With None for each output that was left out."""
    if isinstance(out, torch.Tensor):
        given: Outputs = [out]
    elif isinstance(out, Mapping):
        names = [output["name"] for output in op.outputs]
        if unknown := sorted(set(out) - set(names)):
            raise InvalidArgumentError(f"{op.name}: out names {unknown}, but outputs are {names}")
        return [out.get(name) for name in names]
    else:
        if not isinstance(out, Sequence):
            require_tensor(op.name, "out", out)
        given = list(out)
    if len(given) == len(op.outputs):
        return given
    if len(given) != len(op.returned):
        raise InvalidArgumentError(
            f"{op.name}: out has {len(given)} tensors, for outputs {op.returned}"
        )
    return given + [None] * (len(op.outputs) - len(given))


def _places(op: Definition, overload: Any) -> list[int]:
    """Where each argument of a schema lies among the parameters, the tiling key and the outputs."""
    names = [*op.parameters, "tiling_key", *(output["name"] for output in op.outputs)]
    return [names.index(argument.name) for argument in overload._schema.arguments]


def _may_be_real(op: Definition, dtype: str) -> bool:
    """Integers cannot require a gradient, and asking a tensor takes 0.1 µs."""
    known = [DTYPES_BY_NAME.get(name) for name in op.types.get(dtype, [dtype])]
    return any(each is None or each.is_floating_point for each in known)


def describe(op: Definition) -> str:
    """The op's docstring."""

    def entry(name: str, kind: str, doc: str) -> str:
        line = f"{name}: {kind}. {doc}".rstrip()
        return textwrap.fill(line, 96, initial_indent="  ", subsequent_indent="      ")

    def tensor(t: dict[str, Any]) -> str:
        optional = ", optional" if t["optional"] else ""
        when = f", if {t['when']}" if t["when"] else ""
        asked = ", only if given in out" if t["written"] and t["since"] > 1 else ""
        return entry(t["name"], t["type"] + optional + when + asked, t["doc"])

    def attr(a: dict[str, Any]) -> str:
        default = "" if a["default"] is None else f" = {a['default']}"
        return entry(a["name"], (" | ".join(a["choices"]) or a["type"]) + default, a["doc"])

    def key(k: dict[str, Any]) -> str:
        return entry(
            str(k["key"]), k["name"] + (f", if {k['when']}" if k["when"] else ""), k["doc"]
        )

    sections = {
        "Inputs": [tensor(t) for t in op.inputs],
        "Attributes": [attr(a) for a in op.attrs],
        "Outputs": [tensor(t) for t in op.outputs],
        "Where": [f"  {name} is one of {', '.join(dtypes)}" for name, dtypes in op.types.items()]
        + [f"  {name} = {value}" for name, value in op.let.items()],
        "Tiling keys": [key(k) for k in op.keys],
        "Gradient": [f"  by {', '.join(op.gradient_ops)}"] if op.gradient else [],
    }
    blocks = [op.summary, textwrap.fill(op.doc, 96)]
    blocks += ["\n".join([f"{title}:", *lines]) for title, lines in sections.items() if lines]
    return "\n\n".join(filter(None, blocks))


def make_function(op: Definition) -> Callable[..., Any]:
    overloads = getattr(torch.ops.tilemoe, op.name)
    returned = len(op.returned)
    single = returned == 1
    result: Any = collections.namedtuple(op.name, op.returned)  # type: ignore[misc]
    returning, filling = _places(op, overloads.default), _places(op, overloads.out)
    partial = partial_overload(op)
    filler = partial or overloads.out
    launch, arrange = getattr(filler, "_op", filler), operator.itemgetter(*filling)
    inputs = [op.parameters.index(tensor["name"]) for tensor in op.inputs if tensor["written"]]

    def in_order(places: list[int], *values: Any) -> list[Any]:
        return [values[place] for place in places]

    def complete(arguments: tuple[Any, ...], tiling_key: int, outputs: Outputs) -> None:
        """Allocates those that the call returns, and the caller left out."""
        if any(output is None for output in outputs[:returned]):
            try:
                outputs[:returned] = allocate(op, arguments, outputs[:returned])
            except (ArithmeticError, AttributeError, LookupError, TypeError, RuntimeError):
                # The op names the bad argument.
                overloads.default(*in_order(returning, *arguments, tiling_key))
                raise

    def gathered(outputs: Outputs, made: Any) -> Any:
        """The result, from the outputs that were given and any that the overload has `made`."""
        if single:
            return outputs[0] if made is None else made
        for index, tensor in enumerate(made or ()):
            if tensor is not None:
                outputs[index] = tensor
        return result._make(outputs[:returned])

    def fill(arguments: tuple[Any, ...], tiling_key: int, out: Any) -> Any:
        outputs = _in_order(op, out)
        written = [output for output in outputs if output is not None]
        if partial is None and len(written) < len(outputs):
            complete(arguments, tiling_key, outputs)
        # This skips the Python kernel that would count the writes.
        with torch._C._AutoDispatchBelowADInplaceOrView():
            made = launch(*arrange((*arguments, tiling_key, *outputs)))
        for index in inputs:
            if arguments[index] is not None:
                written.append(arguments[index])
        torch._C._increment_version(written)
        return gathered(outputs, made)

    def trace(arguments: tuple[Any, ...], tiling_key: int, out: Any) -> Any:
        if onnx.is_exporting():
            given = _in_order(op, {} if out is None else out)
            later = any(output is not None for output in given[returned:])
            pairs = zip(given, onnx.add_node(op, arguments, tiling_key, later), strict=False)
            outputs = [new if old is None or new is None else old.copy_(new) for old, new in pairs]
            return outputs[0] if single else result._make(outputs[:returned])
        if out is not None:
            outputs = _in_order(op, out)
            if partial is None:
                complete(arguments, tiling_key, outputs)
            return gathered(outputs, filler(*in_order(filling, *arguments, tiling_key, *outputs)))
        made = overloads.default(*in_order(returning, *arguments, tiling_key))
        return made if single else result._make(made)

    def typed(error: RuntimeError, arguments: tuple[Any, ...], out: Any) -> BaseException:
        for name, argument in zip(op.parameters, arguments, strict=True):
            if argument is _REQUIRED:
                return TypeError(f"{op.name}() is missing the argument {name!r}")
            if name in optional:
                require_tensor(op.name, name, argument, optional=optional[name])
            if name in kinds and not isinstance(argument, kinds[name]):
                wanted = "a string" if kinds[name] is str else "a torch.dtype"
                return InvalidArgumentError(f"{op.name}: {name} is {argument!r}, not {wanted}")
        outputs = _in_order(op, {} if out is None else out)
        for output, given in zip(op.outputs, outputs, strict=True):
            require_tensor(op.name, f"{output['name']} in out", given, optional=True)
        ours = str(_native.last_error())
        return _native.to_raise() if ours and str(error).startswith(ours) else error

    defaults = op.defaults
    for name in op.parameters[
        min(map(op.parameters.index, defaults), default=len(op.parameters)) :
    ]:
        defaults.setdefault(name, _REQUIRED)
    optional = {tensor["name"]: tensor["optional"] for tensor in op.inputs}
    groups = {attr["name"] for attr in op.attrs if attr["type"] == "group"}
    # Those that are easily mixed up. To PyTorch's own message, a dtype is an int.
    kinds: dict[str, type] = {attr["name"]: str for attr in op.attrs if attr["choices"]}
    kinds |= {attr["name"]: torch.dtype for attr in op.attrs if attr["type"] == "dtype"}
    passed = {p: f"getattr({p}, 'name', {p})" if p in groups else p for p in op.parameters}
    passed |= {p: f"({passed[p]} or '')" for p in groups if p in op.defaults}
    floats = {name: value for name, value in defaults.items() if isinstance(value, float)}
    literals = {p: f"float('{v!r}') if type({p}) is _Default else {p}" for p, v in floats.items()}
    defaults |= {name: _Default(value) for name, value in floats.items()}
    real = [tensor["name"] for tensor in op.inputs if _may_be_real(op, tensor["dtype"])]
    later_alone = ""
    if partial is not None and not single and not inputs:
        values = [*passed.values(), "tiling_key", *["None"] * (len(op.outputs) - 1), "_later"]
        given = ", ".join(arrange(values))
        later_alone = _LATER_ALONE.format(name=op.outputs[-1]["name"], arguments=given)
    source = _TEMPLATE.format(
        later_alone=later_alone,
        name=op.name,
        signature=", ".join(f"{p}=_defaults['{p}']" if p in defaults else p for p in op.parameters),
        arguments=", ".join(passed.values()),
        traced=", ".join((passed | literals).values()),
        requires_grad=" or ".join(f"getattr({t}, 'requires_grad', 0)" for t in real) or "False",
        returning=", ".join([*passed.values(), "tiling_key"][i] for i in returning),
        wrap="" if single else "_make",
    )
    # It has no __name__, or PyTorch 2.11 would look for all this in the module of that name.
    scope: dict[str, Any] = {
        "_defaults": defaults,
        "_Default": _Default,
        # These two save a Python frame each. torch.compile cannot follow them.
        "_returning": getattr(overloads.default, "_op", overloads.default),
        "_make": functools.partial(tuple.__new__, result),
        "_compiling": torch.compiler.is_compiling,
        "_forward_ad": forward_ad,
        "_BelowAutograd": torch._C._AutoDispatchBelowAutograd,
        "_partial": launch,
        "_BelowCounting": torch._C._AutoDispatchBelowADInplaceOrView,
        "_count_writes": torch._C._increment_version,
        "_fill": fill,
        "_trace": trace,
        "_typed": typed,
    }
    exec(source, scope)
    function: Callable[..., Any] = scope[op.name]
    function.__module__, function.__doc__ = "tilemoe.ops", describe(op)

    def by_name(named: dict[str, Any]) -> Any:
        """An eager call of an op with one result. PyTorch fills in the defaults, which takes 10 µs
        less than converting moe_layer's sixty arguments. A group is given by its name."""
        wanted = torch.is_grad_enabled() and torch._C._any_requires_grad(*named.values())
        if wanted or forward_ad._current_level >= 0:
            return function(**named)
        guard = torch._C._AutoDispatchBelowAutograd()
        try:
            return scope["_returning"](**named)
        except RuntimeError as error:
            arguments = tuple(named.get(p, defaults.get(p, _REQUIRED)) for p in op.parameters)
            raise typed(error, arguments, None) from None
        finally:
            del guard

    vars(function)["_by_name"] = by_name
    return function

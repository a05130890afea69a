"""Drafts cases from a definition: one for each tiling key, and more until every dtype is used."""

import contextlib
import functools
import itertools
import json
import random
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tilemoe import platforms
from tilemoe._call_spec import CallSpec
from tilemoe.definitions import DTYPES_BY_NAME, NO_GROUP, Definition, evaluate
from tilemoe.errors import InvalidArgumentError
from tilemoe.st.fields import dtype_name

_SIZES = (16, 8, 4, 2, 1, 0, 32, 64, 128, 256, 512, *range(3, 200))
_STEPS = 400
_MOST_WEIGHT = 16
_RANKS = 2
_MOST_OPTIONAL_INPUTS = 16  # A draft has all of them, or of more, only those that it needs.

Choice = dict[str, Any]  # Sizes, type variables, attributes, and whether each optional is present.


@dataclass(frozen=True)
class _Group:
    rank: int = 0
    rank_size: int = _RANKS
    max_topk: int = 32
    ll_max_tokens: int = 1

    def __getattr__(self, limit: str) -> int:
        return 1 << 20  # The runner makes a group that is large enough.


@dataclass(frozen=True)
class _Tensor:
    shape: list[int]
    dtype: Any


def _transposable(op: Definition) -> dict[str, str]:
    """The name that says so, and the dtype, of each input that may be transposed."""
    return {f"{t['name']}_transposed": t["dtype"] for t in op.inputs if t["transposable"]}


def _options(op: Definition) -> dict[str, list[Any]]:
    """What can be chosen, the preferred value first."""
    options: dict[str, list[Any]] = {}
    few = sum(tensor["optional"] for tensor in op.inputs) <= _MOST_OPTIONAL_INPUTS
    for tensor in op.inputs:
        options |= {dim["size"]: list(_SIZES) for dim in tensor["dims"] if dim["binds"]}
        options[tensor["name"]] = [few, not few] if tensor["optional"] else [True]
    options |= {name: [False, True] for name in _transposable(op)}
    options |= {name: [DTYPES_BY_NAME[d] for d in dtypes] for name, dtypes in op.types.items()}
    kinds: dict[str, list[Any]] = {
        "int": list(_SIZES),
        "float": [1.0, 0.5, 0.0],
        "bool": [False, True],
        "dtype": list(DTYPES_BY_NAME.values()),
        "group": [_Group()],
    }
    for attr in op.attrs:
        default = (
            DTYPES_BY_NAME.get(attr["default"]) if attr["type"] == "dtype" else attr["default"]
        )
        others = attr["choices"] or kinds[attr["type"]]
        options[attr["name"]] = others if default is None else [default, *others]
        if attr["type"] == "group" and default is not None:
            options[attr["name"]] = [NO_GROUP]
    return options


def _bind(op: Definition, choice: Choice) -> dict[str, Any]:
    arguments = {attr["name"]: choice[attr["name"]] for attr in op.attrs}
    arguments |= {name: choice[name] for name in _transposable(op)}
    if op.is_low_latency:  # Shapes depend on this bound, which the runner sets to the tokens.
        arguments["group"] = _Group(ll_max_tokens=choice["T"])
    for tensor in op.inputs:
        shape = [choice[dim["size"]] if dim["binds"] else 0 for dim in tensor["dims"]]
        present = _Tensor(shape, choice.get(tensor["dtype"]))
        arguments[tensor["name"]] = present if choice[tensor["name"]] else None
    return op.bind(arguments)


def _unmet(op: Definition, choice: Choice, conditions: list[str]) -> list[str]:
    try:
        names = _bind(op, choice)
        return [condition for condition in conditions if not evaluate(condition, names)]
    except ArithmeticError:
        return conditions


def _names_in(op: Definition, conditions: list[str]) -> set[str]:
    """All that they may depend on. A size or a type can be missing with its tensor."""
    names = set(re.findall(r"\w+", " ".join(conditions)))
    for name, expression in reversed(op.let.items()):
        if name in names:
            names |= set(re.findall(r"\w+", expression))
    return names | {tensor["name"] for tensor in op.inputs}


def _by_formula(op: Definition, choice: Choice, sizes: list[str]) -> Iterator[Choice]:
    """With one size as a requirement states it."""
    with contextlib.suppress(ArithmeticError):
        names = _bind(op, choice)
        for size in sizes:
            yield from (choice | {size: evaluate(formula, names)} for formula in op.formulas(size))


def _solve(op: Definition, goal: str | None) -> Choice | None:
    """Changes one value at a time for the better.

    When stuck it makes what is unmet count for more, and failing that starts again from elsewhere.
    """
    conditions = [rule["that"] for rule in op.require] + ([goal] if goal else [])
    conditions += [
        f"not {name} or itemsize({dtype}) == 2" for name, dtype in _transposable(op).items()
    ]
    weights = dict.fromkeys(conditions, 1)
    options, rng = _options(op), random.Random(0)
    choice = {name: values[0] for name, values in options.items()}
    sizes = [name for name, values in options.items() if values == list(_SIZES)]
    # The first place to start again from has round sizes, and no optional input.
    absent = {tensor["name"]: False for tensor in op.inputs if tensor["optional"]}
    starts = [choice | dict.fromkeys(sizes, 64) | absent]

    def badness(choice: Choice) -> int:
        return sum(weights[condition] for condition in _unmet(op, choice, conditions))

    for _ in range(_STEPS):
        if not (unmet := _unmet(op, choice, conditions)):
            for name, values in options.items():  # Back to what is preferred, where that will do.
                if not badness(choice | {name: values[0]}):
                    choice[name] = values[0]
            return choice
        names, now = _names_in(op, unmet), badness(choice)
        changes = (choice | {n: v} for n, values in options.items() if n in names for v in values)
        steps = itertools.chain(_by_formula(op, choice, sizes), changes)
        if better := next((step for step in steps if badness(step) < now), None):
            choice = better
        elif max(weights.values()) < _MOST_WEIGHT:
            weights |= {condition: 4 * weights[condition] for condition in unmet}
        else:
            weights |= dict.fromkeys(conditions, 1)
            drawn = {name: rng.choice(values[:4]) for name, values in options.items()}
            choice = starts.pop() if starts else drawn
    return None


def _value_range(name: str, dtype: Any, names: dict[str, Any]) -> list[int]:
    """Integers index things, so a draft keeps to those that are always valid."""
    if name in ("layer_id", "dispatch_id"):  # Ranks compare them.
        return [1, 1]
    if dtype.is_floating_point:
        return [-1, 1]
    if name.endswith("_slots"):
        return [-1, -1]
    return [0, names.get("num_experts", 1) if name.endswith("_ids") else 1]


def _case(op: Definition, choice: Choice) -> dict[str, Any]:
    names = _bind(op, choice)

    def desc(tensor: dict[str, Any]) -> dict[str, Any]:
        return {
            "name": tensor["name"],
            "format": ["ND"],
            "type": [dtype_name(evaluate(tensor["dtype"], names))],
            "shape": [evaluate(dim["size"], names) for dim in tensor["dims"]],
        }

    def data(tensor: dict[str, Any]) -> dict[str, Any]:
        bounds = _value_range(tensor["name"], evaluate(tensor["dtype"], names), names)
        # Repeated ids could overflow a layout that has a row for each token and expert.
        distinct = op.needs_group and bounds[1] >= desc(tensor)["shape"][-1] > 1
        drawn = {
            "data_distribute": ["distinct" if distinct else "uniform"],
            "value_range": [bounds],
        }
        return drawn | ({"transposed": True} if choice.get(f"{tensor['name']}_transposed") else {})

    def attr(declared: dict[str, Any]) -> dict[str, Any]:
        value = choice[declared["name"]]
        return {
            "name": declared["name"],
            "type": "string" if declared["choices"] else declared["type"],
            "value": dtype_name(value) if declared["type"] == "dtype" else value,
        }

    return ({"rank_size": _RANKS} if op.needs_group else {}) | {
        "input_desc": [desc(t) | data(t) for t in op.inputs if choice[t["name"]]],
        # A size that depends on the group is left to inference.
        "output_desc": [
            {"name": t["name"]} if op.needs_group else desc(t)
            for t in op.outputs
            if evaluate(t["when"] or "True", names)
        ],
        "attr": [attr(declared) for declared in op.attrs if declared["type"] != "group"],
    }


def _can_be_planned(op: Definition, case: dict[str, Any]) -> bool:
    """An op that calls others is also held to their requirements, which its definition lacks."""
    words = [f"{t['name']}={t['type'][0]}{t['shape']}" for t in case["input_desc"]]
    words += [f"{attr['name']}={attr['value']}" for attr in case["attr"]]
    try:
        CallSpec(op, words).plan(platforms.MODELS["cpu32"])
    except InvalidArgumentError:
        return False
    return True


def _cases(op: Definition) -> Iterator[tuple[str, dict[str, Any]]]:
    solved, solve = [], functools.cache(functools.partial(_solve, op))
    for key in op.keys:
        if choice := solve(key["when"]):
            solved.append(_bind(op, choice))
            yield key["name"], _case(op, choice) | {"tiling_key": key["key"]}
    some_key = " or ".join(f"({key['when'] or True})" for key in op.keys)
    for variable, dtypes in op.types.items():
        for dtype in dtypes:
            goal = f"{variable} == {dtype} and ({some_key})"
            if not any(evaluate(goal, names) for names in solved) and (choice := solve(goal)):
                solved.append(_bind(op, choice))
                if op.needs_group or _can_be_planned(op, _case(op, choice)):
                    yield f"{variable}_{dtype}", _case(op, choice)


def draft(op: Definition) -> str:
    """As JSON, with a line for each tensor and attribute."""

    def entry(key: str, value: Any) -> str:
        if isinstance(value, list) and value:
            items = ",\n".join(f"      {json.dumps(item)}" for item in value)
            return f'    "{key}": [\n{items}\n    ]'
        return f'    "{key}": {json.dumps(value)}'

    kind = op.name.title().replace("_", "")
    cases = [
        {"case_name": f"Test_{kind}_{name}", "op": kind, "calc_expect_func_file": ""} | case
        for name, case in _cases(op)
    ]
    blocks = ["  {\n" + ",\n".join(entry(*pair) for pair in c.items()) + "\n  }" for c in cases]
    return "[\n" + ",\n".join(blocks) + "\n]"

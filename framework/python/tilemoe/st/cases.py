"""Case files: checked, and expanded into sub-cases that each describe one call."""

import dataclasses
import itertools
import math
import random
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tilemoe import _native
from tilemoe._files import FileError, brief, suggest
from tilemoe.definitions import DEFINITIONS, Definition
from tilemoe.group import Settings
from tilemoe.st import document, tensors
from tilemoe.st import fields as f
from tilemoe.st.document import Fields
from tilemoe.st.tensors import MAX_SUB_CASES, TensorDesc

MAX_CASES = 20_000  # In a file, once expanded.
ALL_KEYS = "all"

_KEYS = (
    # msopst's
    *("case_name", "op", "input_desc", "output_desc", "attr", "calc_expect_func_file"),
    *("error_threshold", "expect", "fuzz_impl", "fuzz_case_num"),
    *("st_mode", "run_torch_api", "compile_flag"),  # These choose a front end, and are ignored.
    *("gui_calc_expect_func_file", "user_fuzz_impl"),  # MindStudio's notes to itself.
    # Ours
    *("expect_message", "calc_input_func_file", "params", "tiling_key", "equal_nan", "seed"),
    *("platforms", "rank_size", "group", "phases"),
)


@dataclass(frozen=True)
class Call:
    """One rank's part of a case."""

    inputs: dict[str, TensorDesc]
    outputs: dict[str, TensorDesc | None]  # Those described; None is omitted on purpose.
    attrs: dict[str, Any]


@dataclass(frozen=True)
class Case:
    name: str
    path: Path
    line: int
    op: Definition
    calls: list[Call]  # One for each rank.
    golden: f.Function | None
    make_inputs: f.Function | None
    params: dict[str, Any]
    threshold: tuple[float, float] | None
    equal_nan: bool
    expects_failure: bool
    message: str | None
    keys: list[int] | str | None  # To force in turn, or ALL_KEYS.
    platforms: list[str]
    group: dict[str, Any] | None  # Its settings, if the call has one.
    phases: list[str]
    seed: int


def load(path: Path) -> list[Case]:
    content = document.read(path)
    entries = [content] if isinstance(content, Fields) else content
    if not isinstance(entries, list) or not entries:
        raise FileError(path, None, f"must be a list of cases, but is {brief(content)}")
    cases: list[Case] = []
    lines: dict[str, int] = {}
    for entry in entries:
        if not isinstance(entry, Fields):
            raise FileError(path, None, f"a case must be a mapping, not {brief(entry)}")
        f.check_keys(entry, _KEYS)
        if set(entry) == {"compile_flag"}:  # msopst keeps this in an entry of its own.
            continue
        name = f.require(entry, "case_name", f.text)
        if name in lines:
            raise entry.error("case_name", f"the case on line {lines[name]} is also {name!r}")
        lines[name] = entry.line
        cases += _expand(entry, name)
        if len(cases) > MAX_CASES:
            raise entry.error(None, f"the file expands to over {MAX_CASES} cases")
    return cases


def tiling_keys(op: Definition, value: Any) -> list[int] | str:
    """Numbers or names of keys, or ALL_KEYS."""
    numbers = {key["name"]: key["key"] for key in op.keys}

    def one(key: Any) -> int:
        if isinstance(key, str) and not key.isdecimal():
            return int(numbers[f.named(numbers)(key)])
        number = f.integer(int(key) if isinstance(key, str) else key)
        if number not in numbers.values():
            raise ValueError(f"{op.name} has no key {number}, only {list(numbers.values())}")
        return number

    return ALL_KEYS if value == ALL_KEYS else f.one_or_more(one)(value)


def _expand(entry: Fields, name: str) -> list[Case]:
    op = DEFINITIONS[f.require(entry, "op", f.named(DEFINITIONS))]
    for key in ("rank_size", "group", "phases"):
        if key in entry and not op.is_collective:
            raise entry.error(key, f"{key} is for collective ops, which {op.name} is not")
    has_group = op.needs_group or "rank_size" in entry or "group" in entry
    ranks = f.get(entry, "rank_size", f.within(1, _native.MAX_RANKS), 2 if has_group else 1)
    seed = f.get(entry, "seed", f.within(0, 2**32 - 1), zlib.crc32(name.encode(errors="replace")))
    expects_failure = f.get(entry, "expect", f.named(("success", "failed"))) == "failed"
    if "expect_message" in entry and not expects_failure:
        raise entry.error("expect_message", 'expect_message needs "expect": "failed"')

    case = Case(
        name=name,
        path=entry.path,
        line=entry.line,
        op=op,
        calls=[],
        golden=f.Function.of(entry, "calc_expect_func_file", op.name),
        make_inputs=f.Function.of(entry, "calc_input_func_file", "inputs"),
        params=f.get(entry, "params", f.mapping, {}),
        threshold=f.get(entry, "error_threshold", tensors.threshold),
        equal_nan=f.get(entry, "equal_nan", f.flag, False),
        expects_failure=expects_failure,
        message=f.get(entry, "expect_message", f.text) or None,
        keys=f.get(entry, "tiling_key", lambda value: tiling_keys(op, value)),
        platforms=f.get(entry, "platforms", f.one_or_more(f.named(_native.PLATFORMS)), []),
        group=_group(entry) if has_group else None,
        phases=f.get(entry, "phases", f.list_of(f.text), []),
        seed=seed,
    )
    subs = []
    for drawn in _fuzzed(entry, op, seed):
        by_rank = [_calls(drawn, op, rank, ranks) for rank in range(ranks)]
        subs += _paired(entry, dict(enumerate(by_rank)), "rank ")
        if len(subs) > MAX_SUB_CASES:
            raise entry.error(None, f"{name} expands to over {MAX_SUB_CASES} sub-cases")
    return [
        dataclasses.replace(
            case,
            name=name if len(subs) == 1 else f"{name}_case_{i + 1:03}",
            calls=list(calls.values()),
            seed=seed + i,
        )
        for i, calls in enumerate(subs)
    ]


def _group(entry: Fields) -> dict[str, Any]:
    given: Fields = f.get(entry, "group", f.mapping, Fields(entry.path, entry.line))
    f.check_keys(given, [s.name for s in dataclasses.fields(Settings) if s.name != "device"])
    parsers: dict[str, Any] = {"dtype": f.dtype, "timeout_s": f.number, "name": f.identifier}
    return {key: f.require(given, key, parsers.get(key, f.integer)) for key in given}


def _paired(entry: Fields, lists: dict[Any, list[Any]], label: str = "") -> list[dict[Any, Any]]:
    """Entry i of every list. A list of one goes with all."""
    count = max(map(len, lists.values()), default=1)
    if any(len(items) not in (1, count) for items in lists.values()):
        counts = ", ".join(f"{label}{name} has {len(items)}" for name, items in lists.items())
        raise entry.error(None, f"sub-cases are paired by position, but {counts}")
    return [{name: items[i % len(items)] for name, items in lists.items()} for i in range(count)]


def _descs(entry: Fields, key: str, declared: list[dict[str, Any]]) -> dict[str, Fields]:
    """By the definition's names. Those that have no name go by position."""
    names = [tensor["name"] for tensor in declared]
    found: dict[str, Fields] = {}
    for position, desc in enumerate(f.get(entry, key, f.list_of(f.mapping), [])):
        name = f.get(desc, "name", f.named(names))
        if name is None and position >= len(names):
            raise desc.error(None, f"{key} has more tensors than {', '.join(names)}")
        if (name := name or names[position]) in found:
            raise desc.error("name", f"{name} is described twice")
        found[name] = desc
    return found


def _attrs(entry: Fields, op: Definition) -> dict[str, Fields]:
    """msopst's list of name, type and value; or a mapping of names to values."""
    listed = []
    if isinstance(given := entry.get("attr"), Fields):
        for name, value in given.items():
            short = Fields(given.path, given.lines[name])
            listed.append(short.replacing({"name": name, "value": value}))
    else:
        listed = f.get(entry, "attr", f.list_of(f.mapping), [])
    found: dict[str, Fields] = {}
    for attr in listed:
        f.check_keys(attr, ("name", "type", "value", "per_rank"))
        if (name := f.require(attr, "name", f.named([a["name"] for a in op.attrs]))) in found:
            raise attr.error("name", f"{name} is given twice")
        found[name] = attr
    return found


def _on_rank(fields: Fields, rank: int, ranks: int, parse: Callable[[Any], Any]) -> Any:
    values = f.get(fields, "per_rank", f.list_of(parse))
    if values is not None and len(values) != ranks:
        raise fields.error("per_rank", f"per_rank has {len(values)} entries for {ranks} ranks")
    return None if values is None else values[rank]


def _calls(entry: Fields, op: Definition, rank: int, ranks: int) -> list[Call]:
    """Tensors are paired by position, and then crossed with attributes that are lists."""
    variants = {}
    for key, declared in (("input_desc", op.inputs), ("output_desc", op.outputs)):
        for name, desc in _descs(entry, key, declared).items():
            own = desc.replacing(_on_rank(desc, rank, ranks, f.mapping) or {})
            variants[name] = tensors.variants(own, is_input=key == "input_desc")

    parsers: dict[str, Any] = {
        "int": f.integer,
        "float": f.number,
        "bool": f.flag,
        "dtype": f.dtype,
    }
    given, values = _attrs(entry, op), {}
    for attr in (attr for attr in op.attrs if attr["type"] != "group"):
        name, parse = attr["name"], parsers.get(attr["type"], f.text)
        if name not in given:
            if attr["default"] is None:
                raise entry.error("attr", f"{op.name} needs the attribute {name}")
            values[name] = [parse(attr["default"])]
        elif (own := _on_rank(given[name], rank, ranks, parse)) is not None:
            values[name] = [own]
        else:
            values[name] = f.require(given[name], "value", f.one_or_more(parse))

    columns = _paired(entry, variants)
    if len(columns) * math.prod(map(len, values.values())) > MAX_SUB_CASES:
        raise entry.error(None, f"its lists cross to over {MAX_SUB_CASES} sub-cases")
    inputs = [tensor["name"] for tensor in op.inputs]
    return [
        Call(
            {name: desc for name, desc in column.items() if name in inputs and desc},
            {name: desc for name, desc in column.items() if name not in inputs},
            dict(zip(values, chosen, strict=True)),
        )
        for column in columns
        for chosen in itertools.product(*values.values())
    ]


def _fuzzed(entry: Fields, op: Definition, seed: int) -> Iterator[Fields]:
    """The case with each "fuzz" replaced by what fuzz_impl returns, once for each draw."""
    if (fuzz := f.Function.of(entry, "fuzz_impl", "fuzz_branch")) is None:
        yield entry
        return
    sections = {
        "input_desc": _descs(entry, "input_desc", op.inputs),
        "output_desc": _descs(entry, "output_desc", op.outputs),
        "attr": _attrs(entry, op),
    }

    def filled(desc: Fields, section: str, name: str, drawn: Any) -> Fields:
        changes = {"name": name}
        for key in (key for key, value in desc.items() if value in ("fuzz", ["fuzz"])):
            known = drawn.get(section, {})
            value = known.get(desc.get("name"), known.get(name))
            if section != "attr" or isinstance(value, dict):
                value = (value or {}).get(key)
            if value is None:
                cause = f"{fuzz} returned no {key} for {name}; {suggest(name, known)}"
                raise desc.error(key, cause)
            changes[key] = np.array(value).tolist()
        return desc.replacing(changes)

    # msopst's generators draw from the global ones.
    random.seed(seed)
    np.random.seed(seed)
    for _ in range(f.get(entry, "fuzz_case_num", f.within(1, MAX_SUB_CASES), 1)):
        try:
            drawn = fuzz({}, {})
            changes = {
                section: [filled(desc, section, name, drawn) for name, desc in descs.items()]
                for section, descs in sections.items()
            }
        except FileError:
            raise
        except Exception as error:
            raise entry.error(
                "fuzz_impl", f"{fuzz} failed: {type(error).__name__}: {error}"
            ) from None
        yield entry.replacing(changes)

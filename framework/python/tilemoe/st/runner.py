"""Runs one case, and judges it."""

import contextlib
import math
import time
import traceback
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from tilemoe import _memory, devices
from tilemoe._defaults import plain_torch
from tilemoe.errors import Error, InvalidArgumentError
from tilemoe.group import LocalGroup
from tilemoe.st.cases import ALL_KEYS, Case
from tilemoe.st.compare import Expected, compare, compare_bits
from tilemoe.st.fields import Function, dtype_name
from tilemoe.st.harness import Harness
from tilemoe.st.tensors import TensorDesc, to_numpy, to_torch

# A launch for each. No value survives both, so an element that is never written always shows.
_POISONS = (0x7F, 0xFF)

Tensors = dict[str, torch.Tensor]


@dataclass
class Result:
    case: Case
    problems: list[str] = field(default_factory=list)  # Why the case did not pass.
    error: str | None = None  # What the op refused or reported, expected or not.
    skipped: str | None = None
    keys: list[int] = field(default_factory=list)  # Those that ran.
    compared: bool = False
    seconds: float = 0
    too_large: bool = False  # Whether it did not fit in memory.

    @property
    def verdict(self) -> str:
        return "failed" if self.problems else "skipped" if self.skipped else "passed"


class _BrokenCaseError(Exception):
    """The case's own data or code failed, which is never the failure that it expects."""


def run(case: Case, device: torch.device) -> Result:
    result, start = Result(case), time.perf_counter()
    if case.platforms and devices.platform_of(device) not in case.platforms:
        result.skipped = f"it is for {', '.join(case.platforms)}"
        return result
    try:
        with plain_torch(), _memory.reporting_failures(), contextlib.ExitStack() as cleanup:
            _Run(case, device, result, cleanup).all_keys()
    except _BrokenCaseError as error:
        result.problems.append(str(error))
    except _memory.OutOfMemoryError as error:
        result.problems.append(str(error))
        result.too_large = True
    except Error as error:
        result.error = str(error)
    except RuntimeError as error:  # From PyTorch, such as a device fault.
        result.problems.append(f"{type(error).__name__}: {error}")

    if not case.expects_failure:
        result.problems += [result.error] if result.error else []
    elif result.error is None:
        if not result.skipped and not result.too_large:
            result.problems.append("the op was expected to fail, but reported no error")
    elif (case.message or "") not in result.error:
        result.problems.append(f"expected a failure with {case.message!r}, but got: {result.error}")
    result.seconds = time.perf_counter() - start
    return result


def _require_memory(case: Case) -> None:
    """Each input is kept as it was made and between guards, and is drawn in float64."""
    descs = [desc for call in case.calls for desc in call.inputs.values()]
    counts = [math.prod(desc.shape or ()) for desc in descs]
    kept = sum(n * desc.dtype.itemsize for n, desc in zip(counts, descs, strict=True) if desc.dtype)
    _memory.require(max(2 * kept, 16 * max(counts, default=0)), torch.device("cpu"), "the inputs")


class _Run:
    def __init__(
        self, case: Case, device: torch.device, result: Result, cleanup: contextlib.ExitStack
    ) -> None:
        self.case, self.device, self.result = case, device, result
        self.ranks: LocalGroup | None = None
        _require_memory(case)
        self.inputs = [self._generate(rank) for rank in range(len(case.calls))]
        if case.make_inputs:
            self._replace_inputs(case.make_inputs)
        self.expected: list[dict[str, Expected]] = []

        if case.group is not None:
            self.ranks = cleanup.enter_context(self._make_group(case.group))
        self.harnesses: list[Harness] = []
        for rank, call in enumerate(case.calls):
            attrs = dict(call.attrs)
            for attr in (attr for attr in case.op.attrs if attr["type"] == "group"):
                attrs[attr["name"]] = self.ranks[rank]._window.pointer if self.ranks else None
            self.harnesses.append(Harness(case.op, call, self.inputs[rank], attrs, device))
            cleanup.callback(self.harnesses[-1].close)

    def _generate(self, rank: int) -> Tensors:
        data = {}
        for index, (name, desc) in enumerate(self.case.calls[rank].inputs.items()):
            try:
                data[name] = desc.generate(np.random.default_rng([self.case.seed, rank, index]))
            except (ValueError, OverflowError, OSError) as error:
                raise _BrokenCaseError(f"{name}: {error}") from None
        return data

    def _make_group(self, given: dict[str, Any]) -> LocalGroup:
        def largest(symbol: str) -> int:
            sizes = [
                size
                for inputs in self.inputs
                for tensor in self.case.op.inputs
                if tensor["name"] in inputs
                for dim, size in zip(tensor["dims"], inputs[tensor["name"]].shape, strict=False)
                if dim["size"] == symbol
            ]
            return max([*sizes, 1])

        settings = {
            "num_experts": max(self.case.calls[0].attrs.get("num_experts", 1), 1),
            "hidden": largest("H"),
            "dtype": torch.float32,
            "max_tokens": largest("T"),
            "max_scales": max(largest("S"), -(-largest("H") // 128)),
            "timeout_s": 30,
        }
        if self.case.op.is_low_latency:
            settings["ll_max_tokens"] = largest("T")
        return LocalGroup(len(self.inputs), device=self.device, **(settings | given))

    def _call_on_each_rank(self, function: Function, written: list[Tensors]) -> list[Any]:
        """Calls the case's own code with arguments as msopst gives them."""
        case, everyone = self.case, []
        for call, inputs, outputs in zip(case.calls, self.inputs, written, strict=True):
            arguments: dict[str, Any] = {t["name"]: None for t in case.op.inputs + case.op.outputs}
            for name, tensor in (outputs | inputs).items():
                desc = call.inputs.get(name) or call.outputs.get(name) or TensorDesc()
                arguments[name] = {
                    "name": name,
                    "shape": list(tensor.shape),
                    "dtype": dtype_name(tensor.dtype),
                    "format": desc.format,
                } | ({"value": to_numpy(tensor).copy()} if name in inputs else {})
            for name, value in call.attrs.items():
                arguments[name] = dtype_name(value) if isinstance(value, torch.dtype) else value
            everyone.append(case.params | arguments)

        group = self.ranks[0].settings if self.ranks else None
        shared = {"peers": everyone, "rank_size": len(everyone), "group": group}
        try:
            return [
                function(own, shared | {"rank": rank, "rng": np.random.default_rng(case.seed)})
                for rank, own in enumerate(everyone)
            ]
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            lines = [frame.lineno for frame in frames if frame.filename == str(function.path)]
            where = f" on line {lines[-1]}" if lines else ""
            cause = f"{type(error).__name__}: {error}"
            raise _BrokenCaseError(f"{function} failed{where}: {cause}") from None

    def _replace_inputs(self, function: Function) -> None:
        made = self._call_on_each_rank(function, [{} for _ in self.inputs])
        for inputs, arrays in zip(self.inputs, made, strict=True):
            if not isinstance(arrays, Mapping) or not set(arrays) <= set(inputs):
                raise _BrokenCaseError(f"{function} must return a dict with some of {list(inputs)}")
            for name, array in arrays.items():
                try:
                    inputs[name] = to_torch(array, inputs[name].dtype)
                except (ValueError, TypeError) as error:
                    raise _BrokenCaseError(f"{name} from {function}: {error}") from None

    def _by_name(self, returned: Any, written: Tensors) -> dict[str, Any]:
        declared = [output["name"] for output in self.case.op.outputs]
        present = [name for name in declared if name in written]
        if not isinstance(returned, Mapping):
            arrays = returned if isinstance(returned, list | tuple) else [returned]
            whole = len(arrays) in (len(declared), len(self.case.op.returned))
            names = declared[: len(arrays)] if whole else present
            if len(arrays) != len(names):
                count = len(arrays)
                raise _BrokenCaseError(f"{self.case.golden} returned {count} arrays for {present}")
            returned = dict(zip(names, arrays, strict=True))
        tensors = declared + [tensor["name"] for tensor in self.case.op.inputs if tensor["written"]]
        if unknown := [name for name in returned if name not in tensors]:
            raise _BrokenCaseError(f"{self.case.golden} returned {unknown}, not among {tensors}")
        if missing := [name for name in present if returned.get(name) is None]:
            raise _BrokenCaseError(f"{self.case.golden} returned nothing for {missing}")
        return {name: returned[name] for name in written if returned.get(name) is not None}

    def _find_expected(self, written: list[Tensors]) -> None:
        golden = self.case.golden
        returned = self._call_on_each_rank(golden, written) if golden else None
        for rank, (call, tensors) in enumerate(zip(self.case.calls, written, strict=True)):
            arrays = self._by_name(returned[rank], tensors) if returned else {}
            self.expected.append({})
            for name, like in tensors.items():
                try:
                    if (desc := call.outputs.get(name)) and desc.value is not None:
                        arrays[name] = desc.literal(tuple(like.shape), like.dtype)
                    if name in arrays:
                        self.expected[rank][name] = Expected.of(arrays[name], like)
                except (ValueError, TypeError, OSError) as error:
                    raise _BrokenCaseError(f"the expected {name}: {error}") from None

    def all_keys(self) -> None:
        case = self.case
        available = devices.tiling_keys(self.device, case.op.name)
        for harness in self.harnesses:  # Bad arguments are refused whatever the key.
            harness.plan(None, case.phases)
        wanted: Any = available if case.keys == ALL_KEYS else case.keys or [None]
        for key in (key for key in wanted if key is None or key in available):
            try:
                chosen = {harness.plan(key, case.phases) for harness in self.harnesses}
            except InvalidArgumentError:
                if case.keys == ALL_KEYS:
                    continue
                raise
            self.result.keys += sorted(chosen)
            self._check(f"key {', '.join(map(str, sorted(chosen)))}")
        if not self.result.keys:
            self.result.skipped = f"{devices.name_of(self.device)} has no kernel for {wanted}"

    def _launch(self, poison: int, label: str) -> list[Tensors]:
        for harness in self.harnesses:
            harness.prepare(poison)
        written = []
        try:
            for phase in range(len(self.harnesses[0].executors)):
                self._launch_phase(phase)
        finally:  # An op that reports a fault must keep within bounds too.
            for rank, harness in enumerate(self.harnesses):
                tensors, damage = harness.collect(poison)
                written.append(tensors)
                self.result.problems += [f"{self._place(label, rank)}: {text}" for text in damage]
        return written

    def _launch_phase(self, phase: int) -> None:
        if self.ranks is None:
            self.harnesses[0].launch(phase)
        else:
            self.ranks.each(lambda group: self.harnesses[group.rank].launch(phase))
            self.ranks.check()

    def _place(self, label: str, rank: int) -> str:
        return label if self.ranks is None else f"{label}, rank {rank}"

    def _check(self, label: str) -> None:
        case = self.case
        first, second = (self._launch(poison, label) for poison in _POISONS)
        if case.expects_failure:
            return
        if not self.expected:
            self._find_expected(first)
        for rank, expected in enumerate(self.expected):
            for name, wanted in expected.items():
                own = (case.calls[rank].outputs.get(name) or TensorDesc()).threshold
                actual = first[rank][name]
                problem = compare(
                    actual,
                    wanted,
                    poison=_POISONS[0],
                    threshold=own or case.threshold,
                    equal_nan=case.equal_nan,
                ) or compare_bits(actual, second[rank][name], wanted.specified)
                self.result.compared = True
                if problem:
                    self.result.problems.append(f"{self._place(label, rank)}: {name}: {problem}")

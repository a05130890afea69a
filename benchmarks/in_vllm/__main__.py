"""Times vLLM's steps on one GPU, stock and with tilemoe. All engines start at once, and are then
timed in turn. Together they take about 70 GB; --cases runs fewer."""

import argparse
import contextlib
import itertools
import json
import multiprocessing
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from tilemoe import UnavailableError, devices

from . import checkpoints, engine

CASES = ("bf16", "fp8", "bf16-invariant", "fp8-invariant", "mxfp4")
_ROUNDS = 2
_MOST_DIFFERENCE = 0.1  # The median over log-probabilities, whose own spread is 1.

_FLAGS: dict[str, dict[str, Any]] = {
    "tilemoe": {"additional_config": {"tilemoe": True}},
    "marlin": {"moe_backend": "marlin"},
}
_ENVIRONMENT = {
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}


class FailedError(Exception):
    pass


class Side:
    """An engine's process."""

    def __init__(self, case: str, name: str, logs: Path, environment: dict[str, str]) -> None:
        self.name, self.log = name, logs / f"{case}.{name}.log"
        invariant = {"VLLM_BATCH_INVARIANT": str(int(case.endswith("-invariant")))}
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        arguments = theirs, self.log, _ENVIRONMENT | invariant | environment
        self._process = context.Process(target=engine.serve, args=arguments)
        self._process.start()

    def ask(self, message: Any) -> None:
        with contextlib.suppress(ConnectionError):  # `answer` says why.
            self._pipe.send(message)

    def answer(self) -> Any:
        try:
            return self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join(5)  # Its last words come after its end of the pipe has closed.
            last = self.log.read_text().strip().rpartition("\n")[2]
            raise FailedError(f"{last} (see {self.log})") from None

    def stop(self) -> None:
        self._process.kill()
        self._process.join()


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(f"python -m {__package__}", description=__doc__)
    add = parser.add_argument
    add("--cases", nargs="+", choices=CASES, default=CASES)
    add("--logs", type=Path, default=Path("vllm-logs"), help="a folder (default: %(default)s)")
    add("--tuned", metavar="FOLDER", help="also run stock with these MoE configs; the best counts")
    add("--vllm", type=json.loads, default={}, metavar="JSON", help="more arguments for vllm.LLM")
    add("--json", action="store_true")
    return parser.parse_args()


def _start(case: str, args: argparse.Namespace, scratch: Path) -> list[Side]:
    """Ours is first. Of the others, the fastest at each step counts as stock."""
    sides: dict[str, dict[str, str]] = {"tilemoe": {}, "stock": {}}
    if args.tuned and case in ("bf16", "fp8"):  # The others read no such config.
        sides["tuned"] = {"VLLM_TUNED_CONFIG_FOLDER": args.tuned}
    if case == "mxfp4":
        sides["marlin"] = {}
    return [
        Side(case, name, args.logs, own | {"VLLM_CACHE_ROOT": str(scratch / f"{case}.{name}")})
        for name, own in sides.items()
    ]


def _verify(sides: list[Side]) -> float:
    """Waits for all to be ready, and drops those that failed. Only right results are timed."""
    answers = {}
    for side in sides.copy():
        try:
            answers[side.name] = side.answer()
        except FailedError as error:
            print(f"{side.log.stem} failed: {error}", file=sys.stderr, flush=True)
            sides.remove(side)
    if "tilemoe" not in answers or len(answers) < 2:
        raise FailedError("there is nothing to compare")
    ours, stock, *_ = answers.values()
    if "tilemoe computes model.layers" not in sides[0].log.read_text():
        raise FailedError(f"the layers are not tilemoe's (see {sides[0].log})")
    differences = {
        way: statistics.median(abs(a - b) for a, b in zip(ours[way], stock[way], strict=True))
        for way in ours
    }
    for way, difference in differences.items():
        if not difference < _MOST_DIFFERENCE:
            raise FailedError(f"with {way}, results differ from stock's by {difference:.3f}")
    return float(max(differences.values()))


def _time(sides: list[Side]) -> dict[str, dict[str, float]]:
    """The sides take turns, so that a change of clocks falls on all."""
    best: dict[str, dict[str, float]] = {}
    for side in sides * _ROUNDS:
        side.ask(True)
        for step, us in side.answer().items():
            times = best.setdefault(step, {})
            times[side.name] = min(us, times.get(side.name, us))
    return best


def _print(case: str, times: dict[str, dict[str, float]], difference: float) -> None:
    print(f"{case}: log-probabilities differ by {difference:.3f}")
    for step, sides in times.items():
        ours = sides["tilemoe"]
        stock, best = min((us, name) for name, us in sides.items() if name != "tilemoe")
        print(f"  {step:14} {stock:9.1f} {ours:9.1f} {ours / stock:6.3f}  {best}", flush=True)


def _prepare(
    cases: dict[str, list[Side]], args: argparse.Namespace, scratch: Path
) -> dict[str, float]:
    """Gives the cases that started and are right, with how far their results are from stock's."""
    for case, sides in cases.items():
        weights = case.removesuffix("-invariant")
        if not (model := scratch / weights).exists():
            checkpoints.write(model, checkpoints.CONFIGS[weights], torch.device("cuda"))
            torch.cuda.empty_cache()
        for side in sides:
            side.ask({"model": str(model)} | _FLAGS.get(side.name, {}) | args.vllm)
    differences = {}
    for case, sides in cases.items():
        try:
            differences[case] = _verify(sides)
        except FailedError as error:
            print(f"{case} failed: {error}", file=sys.stderr, flush=True)
            for side in sides:
                side.stop()
    return differences


def main() -> int:
    args = _arguments()
    try:
        device = devices.resolve(devices.GPU_PLATFORM)
    except UnavailableError as error:
        print(f"this benchmark needs a GPU, and {error}", file=sys.stderr)
        return 2
    args.logs.mkdir(parents=True, exist_ok=True)
    if not args.json:
        print(f"{devices.name_of(device)}; us of stock and of tilemoe, and their ratio", flush=True)
    results = {}
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        cases = {case: _start(case, args, scratch) for case in args.cases}
        for side in itertools.chain(*cases.values()):
            stack.callback(side.stop)
        for case, difference in _prepare(cases, args, scratch).items():
            results[case] = _time(cases[case])
            if not args.json:
                _print(case, results[case], difference)
    if args.json:
        print(json.dumps(results, indent=2))
    return int(len(results) < len(cases))


if __name__ == "__main__":
    sys.exit(main())

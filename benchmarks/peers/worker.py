"""A peer's process: `python -m tilemoe.benchmarks.peers.worker SOCKET DEVICE MODULE`."""

import contextlib
import importlib
import pickle
import socket
import sys
import traceback
from collections.abc import Mapping

import torch

from tilemoe.timing import Turn, steady, take_turns

from ..experts_case import TRAIN, Case, Expected, Experts, Function, on_each


def _describe(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} at {frame.filename}:{frame.lineno}: {error}"


class Worker:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._loaded: object = None
        self._functions: Mapping[str, Function] = {}
        self._best: Turn | None = None

    def warm(self, module: str, case: Case, share: slice) -> None:
        """Runs some settings once. `prepare` meets any failure again, and reports it."""
        with contextlib.suppress(Exception):
            self._load(module, case)
            inputs = case.inputs(self._device)[0]
            for function in list(self._functions.values())[share]:
                with contextlib.suppress(Exception):
                    function(*inputs)

    def prepare(self, module: str, case: Case, expected: Expected) -> tuple[str | None, list[str]]:
        """Keeps the fastest right setting for `turn`. Returns it, and how the others failed."""
        self._best = None
        self._load(module, case)
        self._inputs = inputs = case.inputs(self._device)  # A graph does not keep them alive.
        turns, failures = {}, []
        for name, function in self._functions.items():
            try:
                if expected.matches(function(*inputs[0])):
                    turns[name] = steady(on_each(function, inputs), self._device, len(inputs))
                else:
                    failures.append(f"{name} gave a wrong result")
            except Exception as error:
                failures.append(f"{name} raised {_describe(error)}")
        best = next(iter(turns), None)
        if len(turns) > 1:
            times = take_turns(turns, rounds=3, seconds=0.02)
            best = min(times, key=times.__getitem__)
        self._best = turns[best] if best else None
        return best, failures

    def turn(self, seconds: float) -> float | None:
        return self._best(seconds) if self._best else None

    def _load(self, module: str, case: Case) -> None:
        if self._loaded != (wanted := (module, case.model, case.form)):
            self._loaded, self._functions = None, {}
            torch.cuda.empty_cache()
            peer = importlib.import_module(module)
            load = peer.load_training if case.form == TRAIN else peer.load
            self._functions = load(Experts(case.model, case.form, self._device))
            self._loaded = wanted


def _serve(connection: socket.socket, device: torch.device) -> None:
    worker, requests = Worker(device), connection.makefile("rb")
    while requests.peek():
        method, arguments = pickle.load(requests)
        value, failure = None, None
        try:
            value = getattr(worker, method)(*arguments)
        except Exception as error:
            failure = _describe(error)
        if device.type != "cpu" and method != "turn":
            # After a kernel's fault this raises, so that a new process takes this one's place.
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
        connection.sendall(pickle.dumps((value, failure)))


def main() -> None:
    connection, device = socket.socket(fileno=int(sys.argv[1])), torch.device(sys.argv[2])
    connection.set_inheritable(False)  # Or a compiler would hold it open after this process died.
    if device.type != "cpu":
        torch.cuda.set_device(device)
    with contextlib.suppress(Exception):  # `prepare` meets a failure again, and reports it.
        importlib.import_module(sys.argv[3])
    _serve(connection, device)


if __name__ == "__main__":
    main()

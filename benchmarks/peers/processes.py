"""Runs each peer in a process of its own, so that no fault or hang of a peer ends the benchmark.

The benchmark sends a pickled call of a `Worker` method over a socket pair, and waits for the value
or the failure. Apart from warming, only one process works at a time.
"""

import contextlib
import itertools
import os
import pickle
import queue
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from tilemoe.timing import Turn

from ..experts_case import Case, Expected
from . import Peer

COMPILE_SECONDS = 300.0  # The longest wait for one case's kernels,
TURN_SECONDS = 30.0  # and for one turn.
_CONTEXT_BYTES = 1 << 30


class _PeerError(Exception):
    pass


class _Process:
    def __init__(self, device: torch.device, module: str) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            arguments = str(theirs.fileno()), str(device), module
            self._child = subprocess.Popen(
                [sys.executable, "-m", f"{__package__}.worker", *arguments],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                stdin=subprocess.DEVNULL,
                stdout=2,  # What a peer prints must stay out of the JSON.
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # So that its compilers can be ended with it.
            )

    @property
    def ended(self) -> bool:
        return self._child.returncode is not None

    def call(self, seconds: float, method: str, *arguments: object) -> Any:
        """Raises TimeoutError or _PeerError."""
        try:
            self._socket.settimeout(seconds)
            self._socket.sendall(pickle.dumps((method, arguments)))
            with self._socket.makefile("rb") as replies:
                value, failure = pickle.load(replies)
        except TimeoutError:
            self.end()
            raise
        except (EOFError, OSError, pickle.UnpicklingError):
            self.end()
            raise _PeerError(f"its process ended with status {self._child.returncode}") from None
        if failure:
            raise _PeerError(failure)
        return value

    def end(self) -> None:
        if not self.ended:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._child.pid, signal.SIGKILL)
            self._child.wait()
            self._socket.close()


def _room_for(jobs: Sequence[tuple[Peer, Case]], device: torch.device) -> int:
    """How many of the largest jobs the device can hold at once."""

    def bytes_of(peer: Peer, case: Case) -> int:
        model = case.model
        route_bytes = 2 * (2 * model.hidden + model.first_rows + model.intermediate)
        weight_bytes = peer.copies * model.experts * case.expert_bytes
        return _CONTEXT_BYTES + weight_bytes + case.routes.topk_ids.numel() * route_bytes

    if device.type == "cpu":
        return len(jobs)
    free = torch.cuda.mem_get_info(device)[0] // 2  # The rest is for what a peer needs besides.
    totals = itertools.accumulate(sorted(itertools.starmap(bytes_of, jobs), reverse=True))
    return max(sum(total <= free for total in totals), 1)


def _report(name: str, case: Case, failure: str) -> None:
    print(f"bench: the peer {name} failed on {case.name}: {failure}", file=sys.stderr, flush=True)


class Peers(contextlib.AbstractContextManager["Peers"]):
    """A peer that fails is left out of that case, and one that hangs out of all that follow."""

    def __init__(
        self, peers: Mapping[str, Peer], device: torch.device, cases: Sequence[Case]
    ) -> None:
        self._peers = {name: peer for name, peer in peers.items() if any(map(peer.takes, cases))}
        self._device, self._cases = device, cases
        self._hung: set[str] = set()
        self._processes: dict[str | int, _Process] = {}  # By peer, or by number while warming.

    def __enter__(self) -> "Peers":
        try:
            for name in self._peers:
                self._process(name, name)  # All import their libraries at the same time.
            self._warm()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._hung.update(self._peers)  # No call starts a process from now on.
        for process in list(self._processes.values()):
            process.end()

    def prepare(self, case: Case, expected: Expected) -> dict[str, str]:
        """Returns the fastest right setting of each peer that is ready for turns on the case."""
        self._case, settings = case, {}
        for name, peer in self._peers.items():
            request = "prepare", peer.module, case, expected
            if peer.takes(case) and (
                reply := self._call(name, name, case, COMPILE_SECONDS, request)
            ):
                best, failures = reply
                for failure in failures:
                    _report(name, case, failure)
                if best:
                    settings[name] = best
        return settings

    def turn(self, name: str) -> Turn:
        return lambda seconds: self._call(name, name, self._case, TURN_SECONDS, ("turn", seconds))

    def _process(self, key: str | int, name: str) -> _Process:
        if key not in self._processes or self._processes[key].ended:
            self._processes[key] = _Process(self._device, self._peers[name].module)
        return self._processes[key]

    def _call(
        self, key: str | int, name: str, case: Case, seconds: float, request: tuple[Any, ...]
    ) -> Any:
        """None if the peer fails."""
        try:
            if name not in self._hung:
                return self._process(key, name).call(seconds, *request)
        except TimeoutError:
            self._hung.add(name)
            _report(name, case, f"no answer in {seconds:g} s, so it is left out from here on")
        except _PeerError as error:
            _report(name, case, str(error))
        return None

    def _warm(self) -> None:
        """Fills the peers' caches on disk. Jobs go by size, so neighbours share no kernel."""
        by_size = sorted(self._cases, key=lambda case: len(case.routes.topk_ids))
        warmed = {name: peer for name, peer in self._peers.items() if peer.warms}
        pairs = [(name, case) for case in by_size for name in warmed if warmed[name].takes(case)]
        if not pairs:
            return
        cores = len(os.sched_getaffinity(0))
        jobs = []
        for name, case in pairs:
            shares = min(max(cores // len(pairs), 1), warmed[name].settings)
            jobs += [(name, case, slice(first, None, shares)) for first in range(shares)]
        count = min(
            cores, _room_for([(warmed[name], case) for name, case, _ in jobs], self._device)
        )
        print(f"bench: warming {', '.join(warmed)} in {count} processes", file=sys.stderr)
        idle: queue.SimpleQueue[int] = queue.SimpleQueue()
        for number in range(count):
            idle.put(number)

        def warm(name: str, case: Case, share: slice) -> None:
            number, request = idle.get(), ("warm", warmed[name].module, case, share)
            try:
                self._call(number, name, case, COMPILE_SECONDS, request)
            finally:
                idle.put(number)

        threads = ThreadPoolExecutor(count)
        try:
            list(threads.map(warm, *zip(*jobs, strict=True)))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)  # An interrupt must not wait.
        for key in self._processes.keys() - self._peers.keys():
            self._processes.pop(key).end()

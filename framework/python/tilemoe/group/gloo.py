"""The twin's transport between nodes: the library's tilemoeTransport, over gloo.

gloo can only wait for a message, and the library wants to poll. So a thread does the waiting.
"""

import contextlib
import ctypes
import queue
import threading
import time
import weakref
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from tilemoe import _interrupts, _native
from tilemoe.group import waiting
from tilemoe.group.rendezvous import LEAST_STEP_S, Rendezvous

_FRAMES, _FAREWELL, _UNUSED = range(3)  # gloo's tags.
_POLL_S = 0.01
_FAREWELL_S = 2.0
_NEVER = timedelta(days=365)  # The library keeps the deadline.


@dataclass
class _Swap:
    messages: list[tuple[int, bool, int, int]]  # Node, whether to send, address, bytes.
    awaited: int  # A node, or -1 once all have arrived.
    ended: threading.Event = field(default_factory=threading.Event)


def _post(backend: Any, node: int, sends: bool, data: torch.Tensor, tag: int) -> Any:
    """The work, or None. The other peers are still served, so that none blames this rank."""
    with contextlib.suppress(RuntimeError):
        return (backend.send if sends else backend.recv)([data], node, tag)
    return None


def _bytes_at(address: int, size: int) -> torch.Tensor:
    return torch.frombuffer((ctypes.c_uint8 * size).from_address(address), dtype=torch.uint8)


def _move(backend: Any, swap: _Swap) -> None:
    works = [
        (node, _post(backend, node, sends, _bytes_at(address, size), _FRAMES))
        for node, sends, address, size in swap.messages
    ]
    with contextlib.suppress(RuntimeError):
        for swap.awaited, work in works:
            if work is None:
                return
            work.wait(_NEVER)
        swap.awaited = -1


def _serve(backend: Any, swaps: "queue.SimpleQueue[_Swap | None]") -> None:
    while (swap := swaps.get()) is not None:
        try:
            _move(backend, swap)
        finally:
            swap.ended.set()


class GlooTransport:
    """It makes a backend of its own for the rail, and only if the ranks are on several nodes."""

    def __init__(self, rendezvous: Rendezvous, timeout_s: float) -> None:
        self._rendezvous, self._connect_s = rendezvous, max(timeout_s, LEAST_STEP_S)
        self._backend: Any = None
        self._others: list[int] = []  # Nodes.
        self._node_size = self._local_rank = 0
        self._swaps: queue.SimpleQueue[_Swap | None] = queue.SimpleQueue()
        self._swap: _Swap | None = None
        self.failure: BaseException | None = None  # Why it could not connect.
        weakref.finalize(self, self._swaps.put, None)

    def table(self) -> _native.Transport:
        """It must be kept for as long as the group may launch."""
        calls: Any = self._connect, self._start, self._poll, self._abort
        kinds: Any = (kind for _, kind in _native.Transport._fields_)
        return _native.Transport(*(kind(call) for kind, call in zip(kinds, calls, strict=False)))

    def _connect(self, node_size: int, _user: int) -> int:
        try:
            node, self._local_rank = divmod(self._rendezvous.rank, node_size)
            nodes, self._node_size = self._rendezvous.ranks // node_size, node_size
            self._others = [other for other in range(nodes) if other != node]
            # `new_group` would need the ranks outside the group to call too.
            place = self._rendezvous.store_for(f"rail {self._local_rank}"), node, nodes
            limit = timedelta(seconds=self._connect_s)
            self._backend = waiting.at_most(
                self._connect_s + 1, lambda: dist.ProcessGroupGloo(*place, limit)
            )
            served = self._backend, self._swaps
            threading.Thread(target=_serve, args=served, name="tilemoe-rail", daemon=True).start()
        except BaseException as error:  # It cannot pass through C.
            self.failure = error
        return int(self.failure is not None)

    def _start(self, messages: Any, count: int, _user: int) -> int:
        try:
            parts = [(m.peer // self._node_size, m.send, m.data, m.bytes) for m in messages[:count]]
            self._swap = _Swap(parts, parts[0][0])
            self._swaps.put(self._swap)
        except BaseException as error:  # A signal handler's.
            _interrupts.hold(error)
        return 0

    def _poll(self, awaited: Any, _user: int) -> int:
        if (swap := self._swap) is None:
            return 1
        try:
            ended = swap.ended.wait(_POLL_S)
            node = swap.awaited
            if node >= 0:
                awaited[0] = node * self._node_size + self._local_rank
                return int(ended)
            self._swap, awaited[0] = None, -1
        except BaseException as error:  # A signal handler's.
            _interrupts.hold(error)
        return 0

    def _abort(self, _user: int | None = None) -> None:
        """gloo closes all its links when a wait times out, and so ends the peers' waits too."""
        backend, self._backend = self._backend, None
        for node in self._others if backend else ():
            with contextlib.suppress(RuntimeError):
                backend.recv([_byte()], node, _UNUSED).wait(timedelta(milliseconds=1))
        if self._swap is not None:
            self._swap.ended.wait(_FAREWELL_S)
        self._swaps.put(None)

    def close(self, *, healthy: bool) -> None:
        """Closing a socket discards what it has not yet sent, so peers first say they are done."""
        if self._backend is None:
            return
        pairs = [(node, sends) for node in self._others for sends in (False, True)]
        works = [_post(self._backend, *pair, _byte(), _FAREWELL) for pair in pairs]
        deadline = time.monotonic() + (_FAREWELL_S if healthy else _FAREWELL_S / 8)
        with contextlib.suppress(RuntimeError):
            for work in filter(None, works):  # A wait of 0 ms would be for ever.
                work.wait(timedelta(seconds=max(deadline - time.monotonic(), 0.002)))
        self._backend = None
        self._swaps.put(None)


def _byte() -> torch.Tensor:
    return torch.zeros(1, dtype=torch.uint8, device="cpu")

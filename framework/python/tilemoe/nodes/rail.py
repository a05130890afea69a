"""The network: ranks of one local rank, one on each node, joined by torch.distributed."""

import contextlib
import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from tilemoe.errors import RankTimeoutError, UnavailableError
from tilemoe.nodes.census import Census

# PyTorch's own deadline covers connecting, and must come after ours.
_GRACE = timedelta(seconds=100)

Message = tuple[int, torch.Tensor]  # A node, and what goes to it or comes from it.


class Transfer(NamedTuple):
    works: list[tuple[Any, list[int]]]  # Each with the nodes that it depends on.
    messages: list[Message]  # They must outlive it.


@contextlib.contextmanager
def _no_watchdog() -> Iterator[None]:
    """For a backend made within. After an error, PyTorch's watchdog would hold up its calls for a
    minute and then end the process. Only this variable turns it off."""
    name = "TORCH_NCCL_BLOCKING_WAIT"
    before, os.environ[name] = os.environ.get(name), "1"
    try:
        yield
    finally:
        del os.environ[name]
        if before is not None:
            os.environ[name] = before


def _connect(census: Census, nodes: int, timeout: timedelta) -> Any:
    """A backend of its own. `new_group` would need the ranks outside the group to call too."""
    prefix = f"tilemoe/{census.key}/{census.local_rank}"
    shared = census.process_group.get_group_store()
    store = dist.PrefixStore(prefix, shared)  # type: ignore[attr-defined]
    if census.device.type == "cpu":
        return dist.ProcessGroupGloo(store, census.node, nodes, timeout)
    if not dist.is_nccl_available():
        raise UnavailableError("group: GPUs on several nodes need a PyTorch with NCCL or RCCL")
    nccl: Any = dist.ProcessGroupNCCL
    options = nccl.Options()
    options.is_high_priority_stream, options._timeout = True, timeout
    # PyTorch's rewritten backend is bound to a device when it is made; the older one, at first use.
    where = [census.device] if nccl.__name__ == "ProcessGroupNCCL2" else []
    with _no_watchdog():
        return nccl(store, census.node, nodes, options, *where)


class _Warden:
    """Aborts NCCL when a transfer is overdue. Its kernel spins until then, and meanwhile the
    caller's thread may be stuck in CUDA: loading a kernel, for one, waits for all that run."""

    def __init__(self, backend: Any, timeout_s: float) -> None:
        self._backend, self._timeout_s = backend, timeout_s
        self._due: dict[Any, tuple[float, Sequence[int]]] = {}
        self.dismissed = threading.Event()
        self.gave_up_on: Sequence[int] = ()
        threading.Thread(target=self._watch, name="tilemoe-warden", daemon=True).start()

    def expect(self, work: Any, nodes: Sequence[int]) -> None:
        self._due[work] = time.monotonic() + self._timeout_s, nodes

    def forget(self, work: Any) -> None:
        self._due.pop(work, None)

    def _watch(self) -> None:
        while not self.dismissed.wait(min(self._timeout_s / 8, 1)):
            for work, (deadline, nodes) in list(self._due.items()):
                if time.monotonic() < deadline:
                    break
                try:
                    _poll(self._backend, work, deadline)
                    self.forget(work)
                except (RuntimeError, TimeoutError):
                    self.gave_up_on = nodes
                    with contextlib.suppress(RuntimeError):
                        self._backend.abort()
                    return


class Rail:
    def __init__(self, census: Census, timeout_s: float) -> None:
        self._census, self._timeout_s = census, timeout_s
        self._nodes = census.ranks // census.node_size
        self._backend = _connect(census, self._nodes, timedelta(seconds=timeout_s) + _GRACE)
        self._on_gpu, self._is_open = census.device.type != "cpu", True
        self._awaited: tuple[float, Sequence[int]] = (0.0, ())  # Since when, and which nodes.
        self.bytes_sent = 0
        self._warden = _Warden(self._backend, timeout_s) if self._on_gpu else None
        if self._warden:
            weakref.finalize(self, self._warden.dismissed.set)

    def post(self, sends: Iterable[Message], receives: Iterable[Message]) -> Transfer:
        """Starts them after the current stream's work. Both ends know every size."""
        backend = self._backend
        outgoing, incoming = _as_bytes(sends), _as_bytes(receives)
        calls = [(backend.recv, *message) for message in incoming]
        calls += [(backend.send, *message) for message in outgoing]
        self.bytes_sent += sum(tensor.nbytes for _, tensor in outgoing)
        if self._warden and calls:
            works = [(_started(self._together, calls), sorted({node for _, node, _ in calls}))]
            if not isinstance(works[0][0], RuntimeError):
                self._warden.expect(*works[0])
        else:
            works = [(_started(call, [tensor], node, 0), [node]) for call, node, tensor in calls]
        return Transfer(works, outgoing + incoming)

    def _together(self, calls: list[tuple[Any, int, torch.Tensor]]) -> Any:
        """One kernel of NCCL's, or two peers could each wait for the other to receive."""
        with torch.cuda.device(self._census.device):
            self._backend._start_coalescing()
            for call, node, tensor in calls:
                call([tensor], node, 0)
            return self._backend._end_coalescing()

    def wait(self, transfer: Transfer, timeout_s: float = math.inf) -> None:
        """On the host, which alone can keep a deadline and survive it."""
        start = time.monotonic()
        deadline = start + min(timeout_s, self._timeout_s)
        for work, nodes in transfer.works:
            self._awaited = start, nodes
            try:
                if isinstance(work, RuntimeError):
                    raise work
                if self._warden:
                    _poll(self._backend, work, deadline)
                    self._warden.forget(work)
                    if self._warden.gave_up_on:  # An aborted transfer ends as if all had arrived.
                        raise TimeoutError
                else:  # Whole milliseconds, of which 0 would mean for ever.
                    work.wait(timedelta(seconds=max(deadline - time.monotonic(), 0) + 0.002))
            except (RuntimeError, TimeoutError) as error:
                raise self._lost(nodes, late=time.monotonic() >= deadline) from error
        self._awaited = start, ()

    def swap(self, mine: torch.Tensor, timeout_s: float = math.inf) -> torch.Tensor:
        """An all-gather, by node."""
        table = mine.expand(self._nodes, -1).contiguous()
        others = [node for node in range(self._nodes) if node != self._census.node]
        posted = self.post([(n, mine) for n in others], [(n, table[n]) for n in others])
        self.wait(posted, timeout_s)
        return table

    def awaited(self) -> list[int]:
        since, nodes = self._awaited
        return [self._rank_on(node) for node in nodes if time.monotonic() - since > 1e-3]

    def close(self) -> None:
        was_open, self._is_open = self._is_open, False
        if not self._warden:
            self._backend = None
        elif was_open and not self._warden.gave_up_on:
            self._warden.dismissed.set()
            with contextlib.suppress(RuntimeError):
                self._backend.abort()  # Unlike a shutdown, this waits for no peer.

    def _rank_on(self, node: int) -> int:
        return node * self._census.node_size + self._census.local_rank

    def _lost(self, nodes: Sequence[int], *, late: bool) -> RankTimeoutError:
        if self._warden and self._warden.gave_up_on:
            nodes, late = self._warden.gave_up_on, True
        self._awaited = 0.0, nodes
        if self._on_gpu:  # Or its kernel would spin for ever.
            self.close()
        peers = " or ".join(f"rank {self._rank_on(node)} on node {node}" for node in nodes)
        what = f"timed out after {self._timeout_s:g} s waiting for" if late else "lost its link to"
        return RankTimeoutError(f"rank {self._census.rank} {what} {peers}")


def _started(start: Callable[..., Any], *arguments: Any) -> Any:
    """The work, or its error. The other peers are still served, so that none blames this rank."""
    try:
        return start(*arguments)
    except RuntimeError as error:
        return error


def _as_bytes(messages: Iterable[Message]) -> list[Message]:
    return [(node, t.view(-1).view(torch.uint8)) for node, t in messages if t.numel() > 0]


def _poll(backend: Any, work: Any, deadline: float) -> None:
    """NCCL's own wait with a timeout sleeps for longer than a small transfer takes."""
    while not work.is_completed():
        if time.monotonic() >= deadline:
            raise TimeoutError
        time.sleep(0)
    work.wait()
    # If PyTorch's watchdog has aborted the transfer, the work ends as if all had arrived.
    if (error := backend.get_error().name) != "SUCCESS":
        raise RuntimeError(f"NCCL's state is {error}")

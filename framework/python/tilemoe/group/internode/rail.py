"""The network: ranks of one local rank, one on each node, joined by torch.distributed."""

import contextlib
import math
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from tilemoe.errors import Error, RankTimeoutError, UnavailableError
from tilemoe.group import waiting
from tilemoe.group.internode.watchdog import Watchdog, no_watchdog
from tilemoe.group.rendezvous import LEAST_STEP_S
from tilemoe.group.topology import Topology

# PyTorch's own deadline for NCCL must come after ours.
_GRACE = timedelta(seconds=100)
_UNUSED_TAG = 1

Message = tuple[int, torch.Tensor]  # A node, and what goes to it or comes from it.


class Transfer(NamedTuple):
    works: list[tuple[Any, list[int]]]  # Each with the nodes that it depends on.
    messages: list[Message]  # They must outlive it.


def _connect(topology: Topology, nodes: int, timeout: timedelta) -> Any:
    """A backend of its own. `new_group` would need the ranks outside the group to call too."""
    prefix = f"tilemoe/{topology.key}/{topology.local_rank}"
    shared = topology.rendezvous.process_group.get_group_store()
    store = dist.PrefixStore(prefix, shared)  # type: ignore[attr-defined]
    if topology.device.type == "cpu":
        return dist.ProcessGroupGloo(store, topology.node, nodes, timeout)
    if not dist.is_nccl_available():
        raise UnavailableError("group: GPUs on several nodes need a PyTorch with NCCL or RCCL")
    nccl: Any = dist.ProcessGroupNCCL
    options = nccl.Options()
    options.is_high_priority_stream, options._timeout = True, timeout + _GRACE
    # PyTorch's rewritten backend is bound to a device when it is made; the older one, at first use.
    where = [topology.device] if nccl.__name__ == "ProcessGroupNCCL2" else []
    with no_watchdog():
        return nccl(store, topology.node, nodes, options, *where)


class Rail:
    def __init__(self, topology: Topology, timeout_s: float) -> None:
        self._topology, self._timeout_s = topology, timeout_s
        self._nodes = topology.ranks // topology.node_size
        self._backend = _connect(
            topology, self._nodes, timedelta(seconds=max(timeout_s, LEAST_STEP_S))
        )
        self._awaited: tuple[float, Sequence[int]] = (0.0, ())  # Since when, and which nodes.
        self.bytes_sent = 0
        self._watchdog = (
            None
            if topology.device.type == "cpu"
            else Watchdog(self._backend, topology.device, timeout_s)
        )
        if self._watchdog:
            weakref.finalize(self, self._watchdog.dismissed.set)

    def post(self, sends: Iterable[Message], receives: Iterable[Message]) -> Transfer:
        """Starts them after the current stream's work. Both ends know every size."""
        backend = self._backend
        outgoing, incoming = _as_bytes(sends), _as_bytes(receives)
        calls = [(backend.recv, *message) for message in incoming]
        calls += [(backend.send, *message) for message in outgoing]
        self.bytes_sent += sum(tensor.nbytes for _, tensor in outgoing)
        if self._watchdog and calls:
            works = [(_started(self._together, calls), sorted({node for _, node, _ in calls}))]
            if not isinstance(works[0][0], RuntimeError):
                self._watchdog.expect(*works[0])
        else:
            works = [(_started(call, [tensor], node, 0), [node]) for call, node, tensor in calls]
        return Transfer(works, outgoing + incoming)

    def _together(self, calls: list[tuple[Any, int, torch.Tensor]]) -> Any:
        """One kernel of NCCL's, or two peers could each wait for the other to receive."""
        with torch.cuda.device(self._topology.device):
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
                if self._watchdog:
                    self._watchdog.wait(work, deadline)
                else:
                    _wait_for_gloo(work, deadline)
            except (RuntimeError, TimeoutError) as error:
                raise self._lost(nodes, late=time.monotonic() >= deadline) from error
        self._awaited = start, ()

    def swap(self, mine: torch.Tensor, timeout_s: float = math.inf) -> torch.Tensor:
        """An all-gather, by node."""
        table = mine.expand(self._nodes, -1).contiguous()
        others = [node for node in range(self._nodes) if node != self._topology.node]
        posted = self.post([(n, mine) for n in others], [(n, table[n]) for n in others])
        self.wait(posted, timeout_s)
        return table

    def awaited(self) -> list[int]:
        since, nodes = self._awaited
        return [self._rank_on(node) for node in nodes if time.monotonic() - since > 1e-3]

    def abort(self) -> None:
        """Ends this rank's transfers, and so its peers' waits for them."""
        if self._watchdog:
            self._watchdog.abort()
        elif self._backend is not None:  # gloo closes all its links when a wait times out.
            for node in set(range(self._nodes)) - {self._topology.node}:
                with contextlib.suppress(RuntimeError):
                    nothing = torch.empty(1, dtype=torch.uint8, device="cpu")
                    self._backend.recv([nothing], node, _UNUSED_TAG).wait(timedelta(milliseconds=1))

    def close(self) -> None:
        if self._watchdog:
            self._watchdog.abort()
        else:
            self._backend = None

    def _rank_on(self, node: int) -> int:
        return node * self._topology.node_size + self._topology.local_rank

    def _lost(self, nodes: Sequence[int], *, late: bool) -> RankTimeoutError:
        if self._watchdog and self._watchdog.gave_up_on:
            nodes, late = self._watchdog.gave_up_on, True
        self._awaited = 0.0, nodes
        if self._watchdog:  # Or its kernel would spin for ever.
            self.close()
        peers = " or ".join(f"rank {self._rank_on(node)} on node {node}" for node in nodes)
        what = f"timed out after {self._timeout_s:g} s waiting for" if late else "lost its link to"
        return RankTimeoutError(f"rank {self._topology.rank} {what} {peers}")


def connect(topology: Topology, timeout_s: float) -> Rail:
    """Collective on the rail. NCCL connects at first use, so that is here too."""
    device, seconds = topology.device, max(timeout_s, LEAST_STEP_S)

    def work() -> Rail:
        if device.type != "cpu":
            torch.cuda.set_device(device)  # A new thread would start a context on GPU 0.
        rail = Rail(topology, timeout_s)
        rail.swap(torch.zeros(1, dtype=torch.int32, device=device))
        return rail

    try:
        return waiting.at_most(seconds + 1, work)
    except Error:
        raise
    except (RuntimeError, TimeoutError) as error:
        rail = range(topology.local_rank, topology.ranks, topology.node_size)
        peers = " or ".join(f"rank {rank}" for rank in rail if rank != topology.rank)
        raise RankTimeoutError(
            f"group: rank {topology.rank} could not connect to {peers}: {error}"
        ) from None


def _wait_for_gloo(work: Any, deadline: float) -> None:
    """gloo's wait cannot be cut into short ones, between which Ctrl-C could get through."""
    seconds = max(deadline - time.monotonic(), 0) + 0.002  # 0 ms would mean for ever.
    waiting.at_most(seconds + 1, lambda: work.wait(timedelta(seconds=seconds)))


def _started(start: Callable[..., Any], *arguments: Any) -> Any:
    """The work, or its error. The other peers are still served, so that none blames this rank."""
    try:
        return start(*arguments)
    except RuntimeError as error:
        return error


def _as_bytes(messages: Iterable[Message]) -> list[Message]:
    """A lone element may have any stride, which the new last dimension makes harmless."""
    return [(node, t.view(-1)[:, None].view(torch.uint8)) for node, t in messages if t.numel() > 0]

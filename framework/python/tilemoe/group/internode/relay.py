"""What every call between nodes stands on: the agreement, the two ways across, and faults."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from tilemoe import ops
from tilemoe._native import Fault
from tilemoe._window import SPANNING, is_open
from tilemoe.errors import (
    Error,
    InvalidArgumentError,
    MismatchError,
    RankTimeoutError,
)
from tilemoe.group import faults
from tilemoe.group.buffers import Buffers
from tilemoe.group.interface import Receive
from tilemoe.group.internode.checks import Checks
from tilemoe.group.internode.rail import Transfer, connect
from tilemoe.group.internode.signature import CallSignature, closing, first_difference
from tilemoe.group.intranode.exchange import IntraNode
from tilemoe.group.modes import may_finish_writing
from tilemoe.group.results import GroupStatus
from tilemoe.group.settings import Settings
from tilemoe.group.topology import Topology

T = TypeVar("T")

_SIGNATURE_WORDS = len(CallSignature._fields)
_FIXED_WORDS = _SIGNATURE_WORDS + 2  # With the remark.
_NOTIFY_WORDS = 128 << 10  # The most in one notify_dispatch.
_MAX_EXPERTS = 8192
_FAREWELL_S = 2.0


class Relay:
    """One rank of a group on several nodes."""

    def __init__(self, topology: Topology, settings: Settings) -> None:
        if settings.num_experts > _MAX_EXPERTS:
            raise InvalidArgumentError(
                f"group: num_experts is {settings.num_experts}, outside 1 to {_MAX_EXPERTS}"
            )
        self.settings, self.device = settings, topology.device
        self.rank, self.ranks = topology.rank, topology.ranks
        self.node, self.nodes = topology.node, topology.ranks // topology.node_size
        self.local_rank, self.node_size = topology.local_rank, topology.node_size
        self.experts_per_rank = settings.experts_per_rank(self.ranks)
        self.experts_per_node = self.experts_per_rank * self.node_size
        self.max_scales = settings.scales_a_row()

        within = dataclasses.replace(
            settings,
            num_experts=self.experts_per_node,
            max_scales=self.max_scales + 1,  # A row's origin goes with them.
            hidden=max(settings.hidden, self.max_scales + 1),
            ll_combine_rows=settings.combine_rows(self.ranks) or None,
            name=None,
        )
        alone = dataclasses.replace(settings, max_tokens=1, ll_combine_rows=1, name=None)

        self.local, self.encoder = _join_node(topology, within, alone)
        self.window = self.local.window
        self.name = settings.name or f"{self.local.name}.nodes"  # No op may take it for a node's.
        if self.name in SPANNING or is_open(self.name):
            raise InvalidArgumentError(
                f"a group named {self.name!r} already exists in this process"
            )
        self.buffers = Buffers(functools.partial(_buffer, self.local, self.ranks, settings))
        self.op: str | None = None
        self.calls = 0
        self._deferred = False
        # A kept exception would hold the tensors of every call that it ended.
        self._poison: tuple[type[Error], str] | None = None
        self._bad_data: Fault | None = None
        self._header_words = _FIXED_WORDS + self.ranks + self.nodes
        self._checks = Checks(
            settings, self.device, self.rank, self.ranks, self.window.info.max_blocks
        )
        topology.gather(None)  # No rank connects to one that has failed by now.
        self.rail = connect(topology, self.window.info.timeout_s)
        SPANNING[self.name] = self

    @property
    def network_bytes(self) -> int:
        return self.rail.bytes_sent

    # A call.

    def admit(self, op: str, **arguments: Any) -> None:
        """Raises what must stop a call before anything is sent. The arguments are the op's."""
        on_gpu = self.device.type != "cpu"
        if torch.compiler.is_compiling() or (on_gpu and torch.cuda.is_current_stream_capturing()):
            raise InvalidArgumentError(
                f"{op}: a group that spans nodes waits on the host, so it cannot be in a graph"
            )
        self._checks(op, **arguments)
        faults.admit(self.check, op)
        if self._deferred:
            raise InvalidArgumentError(f"{op}: the deferred {self.op} still needs its receive()")

    @contextlib.contextmanager
    def committed(self, op: str) -> Iterator[None]:
        """Peers now count on every step, so whatever interrupts one poisons the group."""
        self.op = op
        try:
            yield
            self.settle()
        except BaseException as error:
            if self._poison is not None:
                raise
            ours = isinstance(error, RankTimeoutError | MismatchError)
            cause = str(error) if ours else f"rank {self.rank} broke off with {error!r}"
            kind = MismatchError if isinstance(error, MismatchError) else RankTimeoutError
            message = f"{op}: {cause} (call {self.calls}; the group is poisoned)"
            self._poison = kind, message
            if ours:
                raise kind(message) from error.__cause__
            self.abort()
            raise

    def second_half(self, receive: Receive, defer: bool) -> Receive | None:
        """Runs it, or with `defer` returns it. No other call may start until it has run."""
        self._deferred = True

        def finish() -> None:
            self._refuse_if_poisoned()
            self._deferred = False
            with self.committed(str(self.op)), torch.no_grad():
                receive()

        if defer:
            return may_finish_writing(finish)
        finish()
        return None

    def agree(
        self, signature: CallSignature, *counts: Tensor, remark: tuple[int, int] = (0, 0)
    ) -> tuple[Tensor, list[list[int]]]:
        """Checks that all ranks make the same call. Gives their counts, [R, counts], and remarks.

        Neither gloo nor NCCL survives a message of another size than expected. A header has one
        size in every call, and after it all other sizes are known.
        """
        self.calls += 1
        headers = self.rail.swap(self._header(signature, remark, *counts))
        heard = self.gather_within(headers[:, :_FIXED_WORDS]).tolist()
        self._compare([words[:_SIGNATURE_WORDS] for words in heard])
        table = self.gather_within(headers[:, _FIXED_WORDS:][:, : sum(map(len, counts))])
        return table, [words[_SIGNATURE_WORDS:] for words in heard]

    def _compare(self, signatures: list[list[int]]) -> None:
        if gone := closing(signatures):
            raise RankTimeoutError(f"rank {gone[0]} has closed the group")
        if (fault := first_difference(signatures)) is None:
            return
        if fault.field == b"invariant":
            raise MismatchError(f"ranks {fault.reporter} and {fault.peer} disagree on invariant")
        raise self.poison(fault)

    def blocks(self, wanted: int) -> int:
        return int(wanted or self.window.info.blocks)

    def _header(self, signature: CallSignature, remark: tuple[int, int], *counts: Tensor) -> Tensor:
        fixed = torch.tensor([*signature.encode(), *remark], dtype=torch.int32, device=self.device)
        header = torch.cat([fixed, *counts])
        return torch.nn.functional.pad(header, (0, self._header_words - len(header)))

    def all_to_all(self, words: Tensor) -> Tensor:
        """Row r of the words goes to rank r, where it is this rank's row."""
        parts = [[part] for part in words.reshape(self.nodes, 1, -1)]
        heard = dict(self.send_to_nodes(parts, [1] * self.nodes))
        for_node = self.gather_within(torch.cat([heard[node][0] for node in range(self.nodes)]))
        return for_node.view(self.ranks, self.node_size, -1)[:, self.local_rank]

    def gather_within(self, by_node: Tensor) -> Tensor:
        """From the words that each rank of this node has heard on its rail, those of all ranks."""
        if by_node.shape[1] == 0:
            return by_node.new_empty(self.ranks, 0)
        parts = []
        for part in by_node.split(_NOTIFY_WORDS // self.ranks, 1):
            copies = part.repeat(self.node_size, 1).view(-1)
            heard = self.within(ops.notify_dispatch, copies, group=self.local).recv_data
            parts.append(heard.view(self.node_size, self.nodes, -1).transpose(0, 1))
        self.settle()  # They will be sizes.
        return torch.cat(parts, 2).view(self.ranks, -1)

    # The two ways across. Each step pairs every node with another, so no link is crowded.

    def send_to_nodes(
        self, parts: Sequence[Sequence[Tensor]], rows: Sequence[int]
    ) -> Iterator[tuple[int, Sequence[Tensor]]]:
        """Starts sending parts[n] to node n, and receiving like tensors of rows[n] rows from it.

        The result gives each node's as they arrive, this node's first. So the work on one
        overlaps the transfer of the rest.
        """
        steps: list[tuple[int, Sequence[Tensor], Transfer]]
        steps = [(self.node, parts[self.node], Transfer([], []))]
        for step in range(1, self.nodes):
            to, source = (self.node + step) % self.nodes, (self.node - step) % self.nodes
            room = [part.new_empty(rows[source], *part.shape[1:]) for part in parts[to]]
            posted = self.rail.post([(to, t) for t in parts[to]], [(source, t) for t in room])
            steps.append((source, room, posted))

        def arrivals() -> Iterator[tuple[int, Sequence[Tensor]]]:
            for source, room, posted in steps:
                self.rail.wait(posted)
                yield source, room

        return arrivals()

    def reduce_from_nodes(
        self, reduce: Callable[[int, Tensor], None], rows: Sequence[int], landings: Sequence[Tensor]
    ) -> list[Transfer]:
        """`reduce(n, out)` fills rows[n] rows for node n. What node n makes goes to landings[n].

        Each node's rows travel while the next's are made, and this node's own are made last.
        """
        transfers = []
        for step in range(1, self.nodes):
            to, source = (self.node - step) % self.nodes, (self.node + step) % self.nodes
            out = landings[source].new_empty(rows[to], landings[source].shape[1])
            reduce(to, out)
            self.settle()  # Or another node could take a failed sum for a good one.
            transfers.append(self.rail.post([(to, out)], [(source, landings[source])]))
        reduce(self.node, landings[self.node])
        return transfers

    # Routes.

    def ranks_of(self, node: int) -> slice:
        return slice(node * self.node_size, (node + 1) * self.node_size)

    def screen(self, ids: Tensor) -> tuple[Tensor, Callable[[], None]]:
        """The ids as int32, less those out of range, and a function that reports those."""
        experts = self.settings.num_experts
        bad = (ids < -1) | (ids >= experts)

        def report() -> None:
            for token, k in bad.nonzero()[:1].tolist():
                self.warn(Fault(b"bad_id", index=token, value=int(ids[token, k]), limit=experts))

        return ids.masked_fill(bad, -1).int(), report

    def nodes_of(self, ids: Tensor) -> Tensor:
        return ids.div(self.experts_per_node, rounding_mode="floor")

    def on_node(self, ids: Tensor, node: int | Tensor) -> Tensor:
        """The ids as that node's group knows them."""
        return torch.where(self.nodes_of(ids) == node, ids % self.experts_per_node, -1)

    # Faults.

    def within(self, call: Callable[..., T], *arguments: Any, **keywords: Any) -> T:
        """A call of this node's group. A relay's bad data is not its own: the origin is told."""
        try:
            return faults.despite_bad_data(lambda _: None, call, *arguments, **keywords)
        except (RankTimeoutError, MismatchError):
            fault, first = faults.last_fault(), self.node * self.node_size
            fault.reporter += first
            fault.peer += first
            raise self.poison(fault) from None

    def settle(self) -> None:
        """Waits for the device, and raises a poisoning."""
        if self.device.type != "cpu":
            torch.cuda.current_stream(self.device).synchronize()
        self.within(self.local.check)

    def _of_this_call(self, fault: Fault) -> Fault:
        fault.op, fault.epoch = str(self.op).encode(), self.calls
        return fault

    def poison(self, fault: Fault) -> Error:
        error = faults.error_of(self._of_this_call(fault))
        self._poison = type(error), str(error)
        return error

    def warn(self, fault: Fault) -> None:
        fault.reporter = self.rank
        self._bad_data = self._bad_data or self._of_this_call(fault)

    def warn_of_dropped(self, local_ids: Tensor, regrouped: Any) -> bool:
        """Takes the ids and the outputs of convert_dispatch_output. Gives whether any were."""
        if not int(regrouped.dropped):
            return False
        routes = torch.bincount(local_ids.flatten() + 1, minlength=self.experts_per_rank + 1)[1:]
        expert = int((routes > regrouped.count).nonzero()[0])
        arrived, room = int(routes[expert]), int(regrouped.count[expert])
        self.warn(Fault(b"overflow", index=expert, value=arrived, limit=room))
        return True

    def _refuse_if_poisoned(self) -> None:
        if self._poison is not None:
            kind, message = self._poison
            raise kind(message)

    def check(self) -> None:
        self._refuse_if_poisoned()
        found, self._bad_data = self._bad_data, None
        if found is not None:
            raise faults.error_of(found)

    def status(self) -> GroupStatus:
        near = [self.node * self.node_size + rank for rank in self.local.status().awaited]
        awaited = tuple(sorted(near + self.rail.awaited()))
        return GroupStatus(self.op, self.calls, awaited, self._poison is not None)

    def abort(self) -> None:
        self.local.abort()
        self.rail.abort()

    def close(self) -> None:
        """Closing a socket discards what it has not yet sent, so peers first say they are done."""
        SPANNING.pop(self.name, None)
        try:
            if self._poison is None and not self._deferred:
                with contextlib.suppress(RankTimeoutError):
                    self.rail.swap(self._header(CallSignature("close"), (0, 0)), _FAREWELL_S)
        finally:
            self.rail.close()
            self.local.close()
            if self.encoder is not None:
                self.encoder.close()


def _join_node(
    topology: Topology, within: Settings, alone: Settings
) -> tuple[IntraNode, IntraNode | None]:
    """Also a group of this rank alone, whose ll_dispatch encodes tokens just as one node does."""
    try:
        size, rank = topology.node_size, topology.local_rank
        local = IntraNode.join(size, rank, topology.gather_on_node, within)
        if within.ll_max_tokens is None:
            return local, None
        return local, IntraNode.join(1, 0, lambda mine: [mine], alone)
    except Error as error:
        if topology.rendezvous.failed:
            raise
        raise type(error)(f"{error} (on node {topology.node}, by its local ranks)") from None


def _buffer(local: IntraNode, ranks: int, settings: Settings, name: str) -> Tensor:
    """A relay's rows are copied out of the window and into it, so only one buffer is shared."""
    if name == "ll_combine_x":
        return local.buffers.bytes(name)
    if name != "combine_x":
        raise InvalidArgumentError(f"a group that spans nodes has no buffer {name!r}")
    size = ranks * settings.max_tokens * settings.hidden * settings.dtype.itemsize
    return torch.empty(size, dtype=torch.uint8, device=local.window.device)


def first_of_each(nodes: Tensor) -> Tensor:
    """In each row, -1 for a value that stands further left too."""
    return nodes.masked_fill((nodes[:, :, None] == nodes[:, None, :]).tril(-1).any(2), -1)

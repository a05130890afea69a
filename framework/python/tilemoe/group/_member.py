"""A rank's place in a group: its window, its faults and its recovery."""

import ctypes
import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import torch

from tilemoe import _native
from tilemoe._arguments import takes_tensors
from tilemoe._window import SPANNING, Window, is_open
from tilemoe.errors import InvalidArgumentError, InvalidDataError
from tilemoe.group.settings import Settings

if TYPE_CHECKING:
    from tilemoe.group.internode.relay import Relay

T = TypeVar("T")
_BY_NAME: weakref.WeakValueDictionary[str, "Member"] = weakref.WeakValueDictionary()


def find_group(name: str) -> Any:
    """The Group of that name, which is all that a graph holds of it."""
    if (group := _BY_NAME.get(name)) is None:
        raise InvalidArgumentError(f"there is no open group named {name!r}")
    return group


def despite_bad_data(
    keep: Callable[[str], None], call: Callable[..., T], /, *arguments: Any, **keywords: Any
) -> T:
    """A collective that peers count on. Earlier bad data, which would refuse it, goes to `keep`."""
    while True:
        try:
            return call(*arguments, **keywords)
        except InvalidDataError as error:
            keep(str(error).partition(". This ")[0])  # Without the advice to call it again.


@dataclass(frozen=True)
class GroupStatus:
    op: str | None  # The latest call to start on the device,
    epoch: int  # its number,
    awaited: tuple[int, ...]  # and the ranks that it has awaited for over 1 ms, or gave up on.
    poisoned: bool


class Member:
    """What both modes of the exchange stand on."""

    def _attach(self, window: Window, settings: Settings, relay: "Relay | None" = None) -> None:
        """With a `span`, the window is shared with that one node alone."""
        self._open: Window | None = window
        self._across = relay
        self._buffers: dict[str, torch.Tensor] = {}
        self._views: dict[str, torch.Tensor] = {}  # The latest of each buffer.
        self._deferred: Callable[[], object] | None = None  # The receive that is due.
        self._bad_data: str | None = None  # What `_despite_bad_data` has held back.
        self.settings = settings
        self.device = window.device
        self.name: str = window.name
        if relay is not None:  # An op must not take the window's name for the whole group's.
            self.name = settings.name or f"{window.name}.nodes"
        if self.name in SPANNING or (relay and is_open(self.name)):
            raise InvalidArgumentError(
                f"a group named {self.name!r} already exists in this process"
            )
        if relay is not None:
            SPANNING[self.name] = relay
        _BY_NAME[self.name] = self
        self.rank: int = window.info.rank if relay is None else relay.rank
        self.rank_size: int = window.info.rank_size if relay is None else relay.ranks
        self.local_rank: int = window.info.rank
        self.local_rank_size: int = window.info.rank_size
        self.nodes = self.rank_size // self.local_rank_size
        self.max_rows: int = self.rank_size * settings.max_tokens  # The most a rank can receive.
        self.blocks: int = window.info.blocks
        self.max_blocks: int = window.info.max_blocks
        self.window_bytes: int = window.info.window_bytes
        self.experts_per_rank = -(-settings.num_experts // self.rank_size)
        self.failed_ranks = tuple(r for r in range(self.rank_size) if window.info.failed[r])

    @property
    def _window(self) -> Window:
        if self._open is None:
            raise InvalidArgumentError(f"group {self.name!r} is closed")
        return self._open

    @property
    def _span(self) -> "Relay | None":
        """None on one node. A closed group raises."""
        return self._across if self._window else None

    @property
    def network_bytes(self) -> int:
        """All that this rank has sent to other nodes."""
        return 0 if self._across is None else self._across.rail.bytes_sent

    def buffer(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """A view of "combine_x", or of the buffer for one of dispatch's "recv_" outputs.

        With "ll_" before them, the names are those of the low-latency mode's buffers.
        """
        view = self._view(name, shape, dtype)
        if view is None:
            room = self._bytes(name).numel()
            setting = "ll_max_tokens" if name.startswith("ll_") else "max_tokens"
            setting = "ll_combine_rows" if name == "ll_combine_x" else setting
            raise InvalidArgumentError(
                f"{dtype} {list(shape)} does not fit {name}'s {room} bytes; "
                f"the group's {setting} sets its rows"
            )
        return view

    def _bytes(self, name: str) -> torch.Tensor:
        window = self._window
        if name not in self._buffers:
            self._buffers[name] = (self._across or window).buffer(name)
        return self._buffers[name]

    def _view(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor | None:
        """None if it does not fit. For an output, the op will then name the argument at fault."""
        memory = self._bytes(name)
        latest = self._views.get(name)
        if latest is None or latest.shape != shape or latest.dtype != dtype:
            size = math.prod(shape) * dtype.itemsize
            if min(shape, default=0) < 0 or size > memory.numel():
                return None
            latest = self._views[name] = memory[:size].view(dtype).view(shape)
        return latest.detach()  # A new tensor object, which the caller may reshape in place.

    def check(self) -> None:
        """Raises what finished calls have found on the device. It does not synchronise."""
        if relay := self._span:
            relay.check()
        _native.check(_native.lib.tilemoeGroupCheck(self._window.pointer))
        found, self._bad_data = self._bad_data, None
        if found is not None:
            raise InvalidDataError(found)

    def _admit(self, call: str) -> None:
        """Begins a call of several collectives. Only now can it be refused and then repeated."""
        try:
            self.check()
        except InvalidDataError as error:
            advice = f"This {call} was not launched; call it again"
            raise InvalidDataError(f"{error}. {advice}") from None

    def _despite_bad_data(self, call: Callable[..., T], *arguments: Any, **keywords: Any) -> T:
        """One of those collectives. What would refuse it is kept for the next `check`."""
        return despite_bad_data(self._hold_back, call, *arguments, **keywords)

    def _hold_back(self, cause: str) -> None:
        self._bad_data = self._bad_data or cause

    def status(self) -> GroupStatus:
        """What the device is doing. Any thread may ask, while kernels run and graphs replay."""
        if relay := self._span:
            return relay.status()
        status = _native.GroupStatus()
        _native.check(_native.lib.tilemoeGroupGetStatus(self._window.pointer, ctypes.byref(status)))
        awaited = tuple(status.awaited[: status.awaited_count])
        return GroupStatus(status.op.decode() or None, status.epoch, awaited, status.poisoned)

    def recover(self, wait_s: float | None = None) -> tuple[int, ...]:
        """Goes on after a fault, without the ranks that have failed, and returns all of those.

        Every rank that can calls this. Those that do within `wait_s` of the first (default: the
        group's timeout) move to fresh windows; a later one gets RankTimeoutError. Ranks and experts
        keep their numbers, and a failed rank's experts contribute zero. Earlier handles and views
        are void, and graphs must be captured again.
        """
        if self._span:
            raise InvalidArgumentError("group: one that spans nodes cannot recover; make a new one")
        if wait_s is not None and not wait_s > 0:
            raise InvalidArgumentError(f"group: wait_s is {wait_s}, not positive")
        if self.device.type != "cpu":
            torch.cuda.current_stream(self.device).synchronize()
        fresh = ctypes.c_void_p()
        _native.check(
            _native.lib.tilemoeGroupRecover(self._window.pointer, wait_s or 0, ctypes.byref(fresh))
        )
        self._attach(Window(fresh.value or 0, self.device), self.settings)
        return self.failed_ranks

    @takes_tensors
    def affected_tokens(self, topk_ids: torch.Tensor) -> torch.Tensor:
        """Whether each token has a route to a failed rank, and so lacks part of its sum."""
        owners = topk_ids.div(self.experts_per_rank, rounding_mode="floor")
        affected = owners.new_zeros(len(owners), dtype=torch.bool)
        for rank in self.failed_ranks:
            affected |= (owners == rank).any(1)
        return affected

    def close(self) -> None:
        """Leaves the group. The name is free at once, and the window with the last view of it.

        A graph that holds the group's calls must not be replayed afterwards.
        """
        if self._open is not None and self._across is not None:
            SPANNING.pop(self.name, None)
            self._across.close()
        elif self._open is not None:
            self._open.withdraw()
        self._open = self._deferred = None
        self._buffers.clear()
        self._views.clear()

    def __getstate__(self) -> NoReturn:
        raise InvalidArgumentError(
            f"group {self.name!r} cannot be copied or pickled; of a layer, save the state_dict()"
        )

    def __enter__(self: T) -> T:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

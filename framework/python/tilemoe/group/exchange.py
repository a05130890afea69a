"""A rank's exchange: its calls, and how a rank joins, recovers and leaves."""

import ctypes

import torch

from tilemoe import _native, devices
from tilemoe._window import Window
from tilemoe.errors import InvalidArgumentError
from tilemoe.group import low_latency, normal
from tilemoe.group.endpoint import Endpoint
from tilemoe.group.gloo import GlooTransport
from tilemoe.group.rendezvous import Rendezvous
from tilemoe.group.settings import Settings, timeout_of


class Exchange(Endpoint):
    count = normal.count
    dispatch = normal.dispatch
    combine = normal.combine
    dispatch_by_expert = normal.dispatch_by_expert
    combine_by_expert = normal.combine_by_expert
    ll_dispatch = low_latency.dispatch
    ll_combine = low_latency.combine

    _gloo: GlooTransport | None = None

    @classmethod
    def join(cls, rendezvous: Rendezvous, settings: Settings) -> "Exchange":
        """Collective."""
        rank, ranks, timeout_s = rendezvous.rank, rendezvous.ranks, timeout_of(settings.timeout_s)
        failures: list[BaseException] = []

        def all_gather(mine: int, everyone: int, size: int, _user: int) -> int:
            try:
                parts = rendezvous.gather(ctypes.string_at(mine, size), timeout_s)
                ctypes.memmove(everyone, b"".join(parts), size * ranks)
            except BaseException as error:  # It cannot pass through C.
                failures.append(error)
            return len(failures)

        device = devices.resolve(settings.device)
        config, pointer = settings.to_native(device, settings.name, ranks), ctypes.c_void_p()
        gloo = GlooTransport(rendezvous, timeout_s)
        table = gloo.table()
        status = _native.lib.tilemoeGroupCreateV2(
            ctypes.byref(config),
            settings.native_options(table if device.type == "cpu" else None),
            rank,
            ranks,
            _native.AllGather(all_gather),
            None,
            ctypes.byref(pointer),
        )
        if gloo.failure is not None and not isinstance(gloo.failure, Exception):
            raise gloo.failure
        if failures:
            raise failures.pop()
        if status != 0:
            raise _native.to_raise() from gloo.failure
        exchange = cls(Window(pointer.value or 0, device), settings)
        exchange._gloo, exchange.window.callbacks = gloo, table
        return exchange

    def recover(self, wait_s: float | None) -> "Exchange":
        if wait_s is not None and not wait_s > 0:
            raise InvalidArgumentError(f"group: wait_s is {wait_s}, not positive")
        device, fresh = self.window.device, ctypes.c_void_p()
        if device.type != "cpu":
            torch.cuda.current_stream(device).synchronize()
        _native.check(
            _native.lib.tilemoeGroupRecover(self.window.pointer, wait_s or 0, ctypes.byref(fresh))
        )
        return Exchange(Window(fresh.value or 0, device), self.settings)

    def close(self) -> None:
        self.window.withdraw()
        if self._gloo is not None:
            self._gloo.close(healthy=not self.status().poisoned)

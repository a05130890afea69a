"""The exchange on one node: its calls, and how a rank joins, recovers and leaves."""

import ctypes

import torch

from tilemoe import _native, devices
from tilemoe._window import Window
from tilemoe.errors import InvalidArgumentError
from tilemoe.group.intranode import low_latency, normal
from tilemoe.group.intranode.endpoint import Endpoint
from tilemoe.group.settings import Settings
from tilemoe.group.topology import Gather


class IntraNode(Endpoint):
    count = normal.count
    dispatch = normal.dispatch
    combine = normal.combine
    dispatch_by_expert = normal.dispatch_by_expert
    combine_by_expert = normal.combine_by_expert
    ll_dispatch = low_latency.dispatch
    ll_combine = low_latency.combine

    @classmethod
    def join(cls, ranks: int, rank: int, gather: Gather, settings: Settings) -> "IntraNode":
        """Collective, through `gather`."""
        failures: list[BaseException] = []

        def all_gather(mine: int, everyone: int, size: int, _user: int) -> int:
            try:
                parts = gather(ctypes.string_at(mine, size))
                ctypes.memmove(everyone, b"".join(parts), size * ranks)
            except BaseException as error:  # It cannot pass through C.
                failures.append(error)
            return len(failures)

        device = devices.resolve(settings.device)
        config, pointer = settings.to_native(device, settings.name, ranks), ctypes.c_void_p()
        status = _native.lib.tilemoeGroupCreateV2(
            ctypes.byref(config),
            settings.native_options(),
            rank,
            ranks,
            _native.AllGather(all_gather),
            None,
            ctypes.byref(pointer),
        )
        if failures:
            raise failures.pop()
        _native.check(status)
        return cls(Window(pointer.value or 0, device), settings)

    def recover(self, wait_s: float | None) -> "IntraNode":
        if wait_s is not None and not wait_s > 0:
            raise InvalidArgumentError(f"group: wait_s is {wait_s}, not positive")
        device, fresh = self.window.device, ctypes.c_void_p()
        if device.type != "cpu":
            torch.cuda.current_stream(device).synchronize()
        _native.check(
            _native.lib.tilemoeGroupRecover(self.window.pointer, wait_s or 0, ctypes.byref(fresh))
        )
        return IntraNode(Window(fresh.value or 0, device), self.settings)

    def close(self) -> None:
        self.window.withdraw()

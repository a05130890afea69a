"""DeepEP 2.1's ElasticBuffer, which 2.5 calls EPBuffer: its settings, size hints and end."""

from typing import Any, NoReturn

import torch
import torch.distributed as dist

from tilemoe.compat.deep_ep import _config
from tilemoe.compat.deep_ep._checks import refuse, require
from tilemoe.compat.deep_ep._elastic_calls import NUM_SMS, ElasticCalls
from tilemoe.compat.deep_ep._expanded import round_up
from tilemoe.compat.deep_ep._member import synchronize
from tilemoe.compat.deep_ep._streams import EventHandle
from tilemoe.group.rendezvous import Rendezvous, require_equal
from tilemoe.group.settings import timeout_of
from tilemoe.group.topology import Topology
from tilemoe.group.turns import exclusive

_SIZE_STEP = 2 << 20  # Of DeepEP's sizes in bytes.
_DEFAULT_TIMEOUT_S = 100
_OTHER_COLLECTIVES = ("engram_", "pp_", "agrs_", "lb_", "all_gather")


class ElasticBuffer(ElasticCalls):
    """One rank's end of the exchange. docs/deep_ep.md lists where it differs from DeepEP's.

    Making it is collective over `group`. So is the first dispatch, which makes the window, and
    therefore cannot be captured.
    """

    def __init__(
        self,
        group: Any,
        num_bytes: int | None = None,
        num_cpu_bytes: int = 0,
        num_max_tokens_per_rank: int = 0,
        hidden: int = 0,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        deterministic: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
        prefer_overlap_with_compute: bool = True,
        sl_idx: int | None = 3,
        num_allocated_qps: int = 0,
        num_cpu_timeout_secs: int = 300,
        num_gpu_timeout_secs: float = _DEFAULT_TIMEOUT_S,
        explicitly_destroy: bool = False,
    ) -> None:
        call, most = type(self).__name__, num_max_tokens_per_rank
        timeout_s = None if num_gpu_timeout_secs == _DEFAULT_TIMEOUT_S else num_gpu_timeout_secs
        with Rendezvous(call, group) as rendezvous:
            refuse(call, num_cpu_bytes=num_cpu_bytes != 0)
            if num_bytes is None:
                problem = "it needs num_bytes, or else num_max_tokens_per_rank and hidden"
                require(call, most > 0 and hidden > 0, problem)
                num_bytes = self.get_buffer_size_hint(rendezvous.process_group, most, hidden)
            topology = Topology(rendezvous, timeout_of(timeout_s))
            shared = {
                "hidden": hidden,
                "num_bytes": num_bytes,
                "allow_multiple_reduction": bool(allow_multiple_reduction),
            }
            require_equal(call, topology.gather(shared))
        super().__init__(group, num_bytes, timeout_s)
        self.rank_idx, self.num_ranks = self.rank, self.group_size
        self.num_bytes, self.num_max_tokens_per_rank = num_bytes, most
        self.deterministic = deterministic
        self.allow_hybrid_mode = allow_hybrid_mode
        self.allow_multiple_reduction = allow_multiple_reduction
        self.prefer_overlap_with_compute = prefer_overlap_with_compute
        self.num_allocated_qps = num_allocated_qps
        self.explicitly_destroy = explicitly_destroy

        self.num_nvlink_ranks = topology.node_size
        self.num_rdma_ranks = self.num_ranks // topology.node_size
        self.num_scaleup_ranks = topology.node_size if allow_hybrid_mode else self.num_ranks
        self.num_scaleout_ranks = self.num_ranks // self.num_scaleup_ranks
        self.scaleout_rank_idx, self.scaleup_rank_idx = divmod(self.rank, self.num_scaleup_ranks)
        self._hidden, self._dropped = hidden, {}

    @exclusive
    def destroy(self) -> None:
        self._close()

    @exclusive
    def barrier(
        self, use_comm_stream: bool = True, with_cpu_sync: bool = False, sequential: bool = True
    ) -> None:
        """It runs on the device, after this buffer's calls. Before the first, the hosts meet."""
        self._begin("barrier")
        group = next(iter(self._normal_groups.values()), None)
        if group is None:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            with Rendezvous("barrier", self.group) as rendezvous:
                rendezvous.gather(None, timeout_of(self._timeout_s))
            return

        def work() -> None:
            sizes = group.settings.num_experts, self.num_ranks
            zeros = (torch.zeros(n, dtype=torch.int32, device=group.device) for n in sizes)
            group._despite_bad_data(group.count, *zeros, 0)

        self._side_stream(group.device).run(work, None, None, asynchronous=False)
        if with_cpu_sync:
            synchronize([group])
            group.check()

    @staticmethod
    def capture() -> EventHandle:
        return EventHandle()

    @staticmethod
    def get_buffer_size_hint(
        group: Any,
        num_max_tokens_per_rank: int,
        hidden: int,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
    ) -> int:
        sizes = num_max_tokens_per_rank, _config.row_bytes(hidden), dist.get_world_size(group)
        return round_up(_config.normal_window_bytes(*sizes), _SIZE_STEP)

    def get_theoretical_num_sms(self, num_experts: int, num_topk: int, *_: Any, **__: Any) -> int:
        """The most blocks that a call takes by default."""
        return NUM_SMS

    def get_theoretical_num_qps(self, num_sms: int) -> int:
        return 0

    def get_physical_domain_size(self) -> tuple[int, int]:
        return self.num_rdma_ranks, self.num_nvlink_ranks

    def get_logical_domain_size(self) -> tuple[int, int]:
        return self.num_scaleout_ranks, self.num_scaleup_ranks

    def __getattr__(self, name: str) -> NoReturn:
        lacking = any(part in name for part in _OTHER_COLLECTIVES)
        cause = "tilemoe does not support" if lacking else "it has no attribute"
        raise AttributeError(f"{type(self).__name__}: {cause} {name}")


class EPBuffer(ElasticBuffer):
    """The same, in 2.5's order: it lacks num_cpu_bytes and previous_event_before_epilogue."""

    def __init__(
        self,
        group: Any,
        num_bytes: int | None = None,
        num_max_tokens_per_rank: int = 0,
        hidden: int = 0,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        lb_allocation_plan_or_num_bytes: Any = 0,
        *later: Any,
        **keywords: Any,
    ) -> None:
        refuse("EPBuffer", lb_allocation_plan_or_num_bytes=lb_allocation_plan_or_num_bytes != 0)
        sizes = num_max_tokens_per_rank, hidden, num_topk, use_fp8_dispatch
        super().__init__(
            group, num_bytes, keywords.pop("num_cpu_bytes", 0), *sizes, *later, **keywords
        )

    def dispatch(self, *arguments: Any, **keywords: Any) -> Any:
        return super().dispatch(*_with_none_at(10, arguments), **keywords)

    def combine(self, *arguments: Any, **keywords: Any) -> Any:
        return super().combine(*_with_none_at(7, arguments), **keywords)


def _with_none_at(position: int, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    if len(arguments) <= position:
        return arguments
    return *arguments[:position], None, *arguments[position:]

"""Buffer's normal mode: DeepEP's arguments, checked and passed to _normal.py."""

from typing import Any

import torch
from torch import Tensor

from tilemoe import ops
from tilemoe._arguments import takes_tensors
from tilemoe.compat.deep_ep import _normal
from tilemoe.compat.deep_ep._base import Base
from tilemoe.compat.deep_ep._checks import biases_of, check_returning_weights, check_shape, require
from tilemoe.compat.deep_ep._config import Config
from tilemoe.compat.deep_ep._dry_run import Checks
from tilemoe.compat.deep_ep._member import Rows, as_given, with_biases
from tilemoe.compat.deep_ep._streams import EventOverlap
from tilemoe.errors import InvalidArgumentError
from tilemoe.group import Group
from tilemoe.group.turns import exclusive


class NormalCalls(Base):
    @takes_tensors
    def get_dispatch_layout(
        self,
        topk_idx: Tensor,
        num_experts: int,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, None, Tensor, Tensor, EventOverlap]:
        layout, event = self._side_stream(topk_idx.device).run(
            lambda: ops.dispatch_layout(topk_idx, num_experts, self.group_size),
            topk_idx,
            previous_event,
            async_finish,
        )
        return (
            layout.tokens_per_rank,
            None,
            layout.tokens_per_expert,
            layout.is_token_in_rank,
            event,
        )

    @exclusive
    def dispatch(
        self,
        x: Rows,
        handle: Any = None,
        num_tokens_per_rank: Tensor | None = None,
        num_tokens_per_rdma_rank: Tensor | None = None,
        is_token_in_rank: Tensor | None = None,
        num_tokens_per_expert: Tensor | None = None,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        expert_alignment: int = 1,
        num_worst_tokens: int = 0,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Rows, Tensor | None, Tensor | None, list[int] | None, Any, EventOverlap]:
        call = "dispatch"
        self._begin(call)
        rows, scales = x if isinstance(x, tuple) else (x, None)
        check_shape(call, "x", rows, "T" if handle is None else _routing(call, handle).tokens, "H")
        for name, given in (
            ("scales", scales),
            ("topk_idx", topk_idx),
            ("topk_weights", topk_weights),
        ):
            if given is not None:
                check_shape(call, name, given, len(rows), "any")
        side = self._side_stream(rows.device)

        if handle is not None:
            alone = topk_idx is None and topk_weights is None
            require(call, alone, "topk_idx and topk_weights cannot go with a handle")
            blocks = self._blocks(handle.group, config)
            handle.group._admit(call)
            out, event = side.run(
                lambda: _normal.replay(handle, (rows, scales, None, None), blocks),
                x,
                previous_event,
                async_finish,
            )
            return as_given(*out[:2]), None, None, None, None, event

        per_rank, per_expert, in_rank = num_tokens_per_rank, num_tokens_per_expert, is_token_in_rank
        if per_rank is None or per_expert is None or in_rank is None:
            raise InvalidArgumentError(
                "dispatch: without a handle it needs num_tokens_per_rank, is_token_in_rank and "
                "num_tokens_per_expert, from get_dispatch_layout"
            )
        check_shape(call, "is_token_in_rank", in_rank, len(rows), self.group_size)
        check_shape(call, "num_tokens_per_expert", per_expert, "E")
        require(call, expert_alignment >= 1, f"expert_alignment is {expert_alignment}")
        require(call, num_worst_tokens >= 0, f"num_worst_tokens is {num_worst_tokens}")
        require(call, topk_idx is not None or topk_weights is None, "topk_weights needs topk_idx")
        require(call, self.num_nvl_bytes > 0, "the Buffer has no num_nvl_bytes")
        group = self._normal_group(rows, len(per_expert))
        blocks = self._blocks(group, config)
        self._check_form(group, x=rows, scales=scales, topk_ids=topk_idx, topk_weights=topk_weights)
        group._admit(call)

        def work() -> tuple[_normal.Payload, _normal.Routing, list[int]]:
            ids = topk_idx
            if ids is None:  # Each rank's first expert stands for it.
                firsts = torch.arange(self.group_size, device=rows.device) * group.experts_per_rank
                ids = torch.where(in_rank, firsts, -1)
            payload = rows, scales, ids, topk_weights
            if num_worst_tokens > 0:
                return *_normal.dispatch_worst_case(group, payload, num_worst_tokens, blocks), []
            return _normal.dispatch(group, payload, per_rank, per_expert, blocks)

        inputs = x, topk_idx, topk_weights, per_rank, per_expert, in_rank
        (out, handle, counts), event = side.run(work, inputs, previous_event, async_finish)
        counts = [-(-count // expert_alignment) * expert_alignment for count in counts]
        recv_ids = None if topk_idx is None else out[2]
        return as_given(*out[:2]), recv_ids, out[3], counts, handle, event

    @exclusive
    def combine(
        self,
        x: Tensor,
        handle: Any,
        topk_weights: Tensor | None = None,
        bias: Tensor | tuple[Tensor | None, Tensor | None] | None = None,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        call = "combine"
        self._begin(call)
        routing = _routing(call, handle)
        check_shape(call, "x", x, routing.rows, "H")
        if topk_weights is not None:
            check_shape(call, "topk_weights", topk_weights, routing.rows, "K")
            check_returning_weights(topk_weights, x)
        biases = biases_of(bias, routing.tokens, x)
        blocks = self._blocks(routing.group, config)
        routing.group._admit(call)

        def work() -> tuple[Tensor, Tensor | None]:
            y = with_biases(_normal.combine(routing, x, blocks), biases)
            if topk_weights is None:
                return y, None
            return y, _normal.combine(routing, topk_weights, blocks)

        side, inputs = self._side_stream(x.device), (x, topk_weights, bias)
        (y, weights), event = side.run(work, inputs, previous_event, async_finish)
        return y, weights, event

    def _check_form(self, group: Group, **given: Tensor | None) -> None:
        """Refuses now what the op would refuse only after the counts have been exchanged."""
        tensors = {name: tensor for name, tensor in given.items() if tensor is not None}
        form = group.name, *[(name, t.dtype, t.shape[1], t.device) for name, t in tensors.items()]
        if form not in self._sound_forms:
            where = group.device, group.rank, group.rank_size, group.max_blocks
            few = {name: t[: group.settings.max_tokens] for name, t in tensors.items()}
            few.setdefault("topk_ids", few["x"].new_empty(len(few["x"]), 1, dtype=torch.int32))
            Checks(group.settings, *where)("dispatch", out=None, key=-1, **few)
            self._sound_forms.add(form)

    def _blocks(self, group: Group, config: Config | None) -> int:
        return min((config or self).num_sms, group.max_blocks)


def _routing(call: str, handle: object) -> _normal.Routing:
    if not isinstance(handle, _normal.Routing):
        raise InvalidArgumentError(f"{call}: handle is a {type(handle).__name__}, not dispatch's")
    return handle

"""The groups that an engine's layers share, and the check that ends each of its steps."""

from typing import Any

import torch

from tilemoe import devices
from tilemoe.engines.report import Declined
from tilemoe.errors import UnavailableError
from tilemoe.group import Group

LOW_LATENCY_TOKENS = 128  # Steps in which no rank has more take the low-latency exchange.

_GROUPS: dict[tuple[Any, ...], Group | str] = {}  # Or why there can be none.


def group_for(
    process_group: Any,
    *,
    device: Any,
    num_experts: int,
    hidden: int,
    dtype: torch.dtype,
    topk: int,
    max_tokens: int,
    ll_max_tokens: int = LOW_LATENCY_TOKENS,
) -> Group:
    """Collective. Call it while the model loads, so that the engine sees the memory as taken."""
    ranks, ll_max_tokens = process_group.size(), min(ll_max_tokens, max_tokens)
    if num_experts % ranks:
        raise Declined(f"{ranks} ranks do not divide {num_experts} experts")
    key = process_group, num_experts, hidden, dtype, topk, max_tokens
    if key not in _GROUPS:
        try:
            _GROUPS[key] = Group(
                process_group,
                device=devices.resolve(device),
                num_experts=num_experts,
                hidden=hidden,
                dtype=dtype,
                max_topk=topk,
                max_tokens=max_tokens,
                ll_max_tokens=ll_max_tokens,
                ll_combine_rows=ranks * ll_max_tokens * topk,
            )
        except UnavailableError as error:
            _GROUPS[key] = str(error)
    if isinstance(found := _GROUPS[key], str):
        raise Declined(found)
    return found


def described(group: Group) -> str:
    nodes = f" on {group.nodes} nodes" if group.nodes > 1 else ""
    return f"our exchange between {group.rank_size} ranks{nodes}"


def check() -> None:
    """Raises if an exchange has failed on the device. It reads host memory, and never waits.

    A replayed graph runs no Python, and a poisoned group's kernels return at once with rows that
    mean nothing. So call this once a step's results have reached the host, before they are used.
    """
    for group in _GROUPS.values():
        if isinstance(group, Group):
            group.check()

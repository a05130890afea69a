"""The normal mode: counts first, then rows by rank.

DeepEP streams any number of tokens through a buffer of fixed size. So a batch that is larger than
the window goes in rounds, in each of which every rank sends its next max_tokens.
"""

import functools
import itertools
from dataclasses import dataclass

import torch
from torch import Tensor

from tilemoe.compat.deep_ep._config import normal_window_bytes
from tilemoe.errors import InvalidArgumentError
from tilemoe.group import Group, Handle

# Rows, scales, ids and weights.
Payload = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]


@dataclass(frozen=True)
class Round:
    handle: Handle
    tokens: slice
    runs: list[slice]  # Where its rows lie among all that were received.

    @property
    def rows(self) -> int:
        return sum(run.stop - run.start for run in self.runs)


@dataclass(frozen=True)
class Routing:
    """The handle. Of DeepEP's tuple it has only the first item."""

    group: Group
    tokens: int
    rows: int
    rounds: list[Round]

    def __getitem__(self, index: int) -> Tensor:
        """The matrix whose [s][d] counts the rows that rank d receives from ranks 0 to s."""
        if index != 0:
            raise IndexError(f"the handle has only item 0, the ranks' prefix sums, and not {index}")
        counts = torch.stack([each.handle.rank_counts for each in self.rounds]).sum(0)
        return counts.cumsum(0, dtype=torch.int32)


def _send(
    group: Group,
    payload: Payload,
    handle: Handle | None,
    rows: int | None,
    blocks: int,
    copy: bool,
    exact: bool = True,
) -> tuple[Payload, Handle]:
    x, scales, ids, weights = payload
    options = {"handle": handle, "capacity": rows, "copy": copy, "blocks": blocks, "exact": exact}
    got = group._despite_bad_data(group.dispatch, x, ids, weights, scales=scales, **options)
    return (got.x, got.scales, got.topk_ids, got.topk_weights), got.handle


def _part(payload: Payload, rows: slice) -> Payload:
    x, scales, ids, weights = (t if t is None else t[rows] for t in payload)
    assert x is not None
    return x, scales, ids, weights


def _room(payload: Payload, rows: int) -> Payload:
    x, scales, ids, weights = (t if t is None else t.new_empty(rows, *t.shape[1:]) for t in payload)
    assert x is not None
    return x, scales, ids, weights


def _place(arrived: Payload, runs: list[slice], out: Payload) -> None:
    for tensor, whole in zip(arrived, out, strict=True):
        if tensor is not None and whole is not None:
            parts = tensor.split([run.stop - run.start for run in runs])
            for part, run in zip(parts, runs, strict=True):
                whole[run] = part


def _in_one_round(
    group: Group, payload: Payload, rows: int, blocks: int, *, exact: bool
) -> tuple[Payload, Routing]:
    fitting, tokens = min(rows, group.max_rows), len(payload[0])
    out, handle = _send(group, payload, None, fitting, blocks, copy=fitting == rows, exact=exact)
    only = Round(handle, slice(0, tokens), [slice(0, fitting)])
    if fitting < rows:  # A worst case that the window could not even hold.
        arrived, out = out, _room(payload, rows)
        _place(arrived, only.runs, out)
        for tensor, nothing in zip(out[2:], (-1, 0), strict=True):
            if tensor is not None:
                tensor[fitting:] = nothing
    return out, Routing(group, tokens, rows, [only])


def dispatch_worst_case(
    group: Group, payload: Payload, rows: int, blocks: int
) -> tuple[Payload, Routing]:
    """The host learns nothing, so it cannot know that a peer needs a second round."""
    tokens, settings = len(payload[0]), group.settings
    if tokens > settings.max_tokens:
        row_bytes = settings.hidden * settings.dtype.itemsize
        raise InvalidArgumentError(
            f"dispatch: with num_worst_tokens, num_nvl_bytes holds {settings.max_tokens} tokens; "
            f"{tokens} need {normal_window_bytes(tokens, row_bytes, group.rank_size)} bytes"
        )
    return _in_one_round(group, payload, rows, blocks, exact=False)


def dispatch(
    group: Group, payload: Payload, per_rank: Tensor, per_expert: Tensor, blocks: int
) -> tuple[Payload, Routing, list[int]]:
    """Also gives the local experts' counts. With one round, the host waits for counts alone."""
    tokens, step = len(payload[0]), group.settings.max_tokens
    heard = group._despite_bad_data(group.count, per_expert, per_rank, tokens)
    counts, batches = heard.routes.cpu(), heard.tokens.cpu()
    if group.status().poisoned:
        group.check()
    starts = [0, *itertools.accumulate(row[group.rank] for row in heard.rank_counts.tolist())]
    rows, longest, by_expert = starts[-1], int(batches.max()), counts.sum(0).tolist()
    if longest <= step:
        return *_in_one_round(group, payload, rows, blocks, exact=True), by_expert

    out, rounds, cursors = _room(payload, rows), [], starts[:-1]
    for first in range(0, longest, step):
        mine = slice(first, first + step)
        arrived, handle = _send(group, _part(payload, mine), None, None, blocks, copy=False)
        sizes = handle.rank_counts[:, group.rank].tolist()
        runs = [slice(at, at + size) for at, size in zip(cursors, sizes, strict=True)]
        rounds.append(Round(handle, mine, runs))
        cursors = [run.stop for run in runs]
        if max(cursors) <= rows:
            _place(arrived, runs, out)
    if cursors != starts[1:]:
        raise InvalidArgumentError(
            f"dispatch: by num_tokens_per_rank the sources' rows end at {starts[1:]}, "
            f"but by their routes at {cursors}"
        )
    return out, Routing(group, tokens, rows, rounds), by_expert


def replay(routing: Routing, payload: Payload, blocks: int) -> Payload:
    group, first = routing.group, routing.rounds[0]
    if len(routing.rounds) == 1 and first.rows == routing.rows:
        return _send(group, payload, first.handle, first.rows, blocks, True, first.handle.exact)[0]
    out = _room(payload, routing.rows)
    for each in routing.rounds:
        part = _part(payload, each.tokens)
        _place(_send(group, part, each.handle, each.rows, blocks, copy=False)[0], each.runs, out)
    return out


def combine(routing: Routing, x: Tensor, blocks: int) -> Tensor:
    group = routing.group
    combine = functools.partial(group._despite_bad_data, group.combine, blocks=blocks)
    if len(routing.rounds) == 1:
        return combine(x, routing.rounds[0].handle)
    y = x.new_empty(routing.tokens, x.shape[1])
    for each in routing.rounds:
        rows = group.buffer("combine_x", (each.rows, x.shape[1]), x.dtype)
        torch.cat([x[run] for run in each.runs], out=rows)
        combine(rows, each.handle, out=y[each.tokens])
    return y

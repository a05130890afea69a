"""The exchange in both modes: 8 ranks as streams of one device, timed together."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from tilemoe import ops, routing
from tilemoe.group import Group, LocalGroup, Received
from tilemoe.timing import time_us

from .. import by_expert, low_latency
from ..bench import Bench, Row, verify
from ..rotation import EXPERTS, RANKS, TOPK, Rotation
from ..traffic import gather_rows, marked, sum_rows


@dataclass(frozen=True)
class Form:
    """One way to call an op."""

    op: str
    suffix: str = ""
    copy: bool = False  # The caller's tensors, not views of the window.
    push: bool = False
    blocks: int = 0


_PLAIN = [Form("dispatch"), Form("combine")]
_OTHER_FORMS = [
    Form("dispatch", "-copying", copy=True),
    Form("combine", "-copying", copy=True),
    Form("combine", "-push", copy=True, push=True),
]


def _with_blocks(counts: list[int]) -> list[Form]:
    return [Form(form.op, f"-blocks{n}", blocks=n) for form in _PLAIN for n in counts]


class Exchange(Rotation):
    def dispatch(self, form: Form, group: Group, copy: int) -> Received:
        inputs = self.traffic[copy].of_rank(group.rank)
        return group.dispatch(*inputs, capacity=group.max_rows, copy=form.copy, blocks=form.blocks)

    def time_dispatch(self, case: str, form: Form) -> float:
        call = functools.partial(self.dispatch, form)
        for group in self.groups[0]:
            group.buffer("recv_x", group.combine_buffer().shape, torch.bfloat16).zero_()
        for rank, received in enumerate(self.once(call)):
            for traffic, got in zip(self.traffic, received, strict=True):
                verify(case, torch.equal(got.x[: int(got.rows)], traffic.rows_of_rank(rank)))
        return self.time(call)

    def time_combine(self, case: str, form: Form) -> float:
        received = self.once(functools.partial(self.dispatch, _PLAIN[0]))

        def returned(group: Group, got: Received) -> torch.Tensor:
            home = got.x if form.copy else group.combine_buffer()
            return home.copy_(marked(got.x, group.rank))

        inputs = [
            [returned(ranks[rank], got) for ranks, got in zip(self.groups, of_rank, strict=True)]
            for rank, of_rank in enumerate(received)
        ]

        def call(group: Group, copy: int) -> torch.Tensor:
            x, handle = inputs[group.rank][copy], received[group.rank][copy].handle
            return group.combine(x, handle, push=form.push, blocks=form.blocks)

        for traffic, sums in zip(self.traffic, zip(*self.once(call), strict=True), strict=True):
            verify(case, torch.equal(torch.cat(sums), traffic.sums()))
        return self.time(call)

    def time_torch(self, op: str) -> float:
        function: Callable[..., torch.Tensor] = gather_rows if op == "dispatch" else sum_rows
        if self.bench.on_gpu:
            function = torch.compile(function, dynamic=False)
        arguments = []
        for traffic in self.traffic:
            if op == "dispatch":
                arguments.append((traffic.x, traffic.token_of_row))
                expected = traffic.x[traffic.token_of_row]
            else:
                arguments.append((traffic.returned_rows(), traffic.rows_of_token.contiguous()))
                expected = traffic.sums()
            verify("PyTorch", torch.equal(function(*arguments[-1]), expected))

        def rotate() -> None:
            results: list[Any] = [None] * len(arguments)
            for i in range(self.calls):
                results[i % len(arguments)] = function(*arguments[i % len(arguments)])

        return time_us(rotate, self.bench.device, self.calls)


def _problem(
    bench: Bench, label: str, routes: routing.Routing, hidden: int, forms: list[Form]
) -> Iterator[Row]:
    cases = {f"{form.op}-{label}{form.suffix}": form for form in forms}
    if not any(map(bench.wants, cases)):
        return
    with contextlib.closing(Exchange(bench, routes, hidden)) as exchange:
        group = exchange.groups[0][0]
        for case, form in cases.items():
            if not bench.wants(case) or form.blocks > group.max_blocks:
                continue
            time = exchange.time_dispatch if form.op == "dispatch" else exchange.time_combine
            us = time(case, form)
            peers = {"torch": functools.partial(exchange.time_torch, form.op)}
            notes: dict[str, float] = {"blocks": form.blocks or group.blocks}
            if form == _PLAIN[0]:
                notes["window_bytes"] = group.window_bytes
                notes["window_ratio"] = round(group.window_bytes / group.combine_buffer().nbytes, 2)
            floor = bench.floor_us(exchange.traffic[0].least_bytes)
            times = bench.time_peers(peers) if form in _PLAIN else {}
            yield Row("exchange", case, bench.device_name, us, floor, times, notes)


def _notify_dispatch(bench: Bench) -> Row:
    """Its floor is the same exchange with nothing to send: a launch and a round of flags."""
    device, calls = bench.device, 200 if bench.on_gpu else 1
    counts = torch.randint(1000, (RANKS, EXPERTS), dtype=torch.int32, device=device)
    rows = torch.randint(1000, (RANKS, RANKS), dtype=torch.int32, device=device)
    triples = counts.new_empty(RANKS, 3 * EXPERTS)

    def full(group: Group) -> Any:
        rank = group.rank
        return ops.notify_dispatch(triples[rank], counts[rank], rows[rank], group, 1000)

    def empty(group: Group) -> Any:
        return ops.notify_dispatch(triples[group.rank, :0], group=group)

    def transposed() -> torch.Tensor:
        offsets = counts.cumsum(1, dtype=torch.int32) - counts
        sent = torch.stack([counts, offsets, torch.full_like(counts, 1000)], 2)
        return sent.view(RANKS, RANKS, -1).transpose(0, 1).reshape(RANKS, -1)

    with LocalGroup(RANKS, num_experts=EXPERTS, hidden=1, max_tokens=1, device=device) as ranks:

        def time(call: Callable[[Group], Any]) -> float:
            us = time_us(
                lambda: ranks.each(lambda g: [call(g) for _ in range(calls)]), device, calls
            )
            ranks.check()
            return us

        received = torch.stack([out.recv_data for out in ranks.each(full)])
        verify("notify_dispatch", torch.equal(received, transposed()))
        us, floor = time(full), time(empty)
    peers = {"torch": lambda: time_us(lambda: [transposed() for _ in range(calls)], device, calls)}
    return Row("exchange", "notify_dispatch", bench.device_name, us, floor, bench.time_peers(peers))


def run(bench: Bench) -> Iterator[Row]:
    # The twin shows that the suite works, on narrower rows and fewer of them.
    hidden, large = (7168, 4096) if bench.on_gpu else (64, 256)

    def made(tokens: int, skew: float = 0) -> routing.Routing:
        return routing.generate(RANKS * tokens, EXPERTS, TOPK, skew=skew, seed=tokens)

    if bench.wants("notify_dispatch"):
        yield _notify_dispatch(bench)
    forms = _PLAIN + _OTHER_FORMS
    yield from _problem(bench, str(large), made(large), hidden, forms + _with_blocks([1, 2, 4, 8]))
    yield from _problem(bench, "128", made(128), hidden, forms)
    yield from _problem(bench, f"{large}-skewed", made(large, skew=1), hidden, _PLAIN)
    for tokens in (large // 4, 10 * large // 4):
        yield from _problem(bench, str(tokens), made(tokens), hidden, _PLAIN)
    for tokens in (16, 128):
        yield from low_latency.rows(bench, made(tokens), hidden)
    for tokens in (128, large):
        yield from by_expert.rows(bench, made(tokens), hidden)
    if bench.routing:
        routes = routing.load(bench.routing, layer=bench.layer)
        yield from _problem(bench, "recorded", routes, 2048, _PLAIN)

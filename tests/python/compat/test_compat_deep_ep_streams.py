"""DeepEP's interface on streams and in graphs."""

import types

import pytest
import torch
import torch.distributed as dist
from deep_ep_support import (
    EXPERTS,
    MOST,
    RANKS,
    batch,
    check_by_rank,
    experts_by_expert,
    layer_output,
    layout_of,
    low_latency_buffer,
    refused,
    same,
)
from processes import exit_codes

from tilemoe.compat import deep_ep
from tilemoe.compat.deep_ep import Buffer, _streams
from tilemoe.compat.deep_ep._low_latency import Hook


def _busy_and_deterministic(rank, device):
    """In this mode PyTorch fills new tensors with NaN, which must not land after the results."""
    torch.use_deterministic_algorithms(True)
    buffer, tokens = low_latency_buffer(), batch(0)
    x, ids, weights = tokens.of(rank, device)
    routes = {"topk_idx": ids, "topk_weights": weights, **layout_of(buffer, ids)}
    for _ in range(3):
        ready = Buffer.capture()
        torch.cuda._sleep(200_000_000)
        *got, _, event = buffer.dispatch(x, previous_event=ready, async_finish=True, **routes)
        event.current_stream_wait()
        check_by_rank(tokens, rank, *got)
    dist.barrier()


def _graphs(rank, device):
    buffer = low_latency_buffer()
    x, ids, weights = batch(0).of(rank, device)

    def both_modes():
        rows, _, handle, _, hook = buffer.low_latency_dispatch(
            x, ids, MOST, EXPERTS, use_fp8=False, return_recv_hook=True
        )
        hook()
        y, event, _ = buffer.low_latency_combine(
            experts_by_expert(rows, rank), ids, weights, handle, async_finish=True
        )
        event.current_stream_wait()
        layout = layout_of(buffer, ids)
        rows, *_, handle, _ = buffer.dispatch(x, topk_idx=ids, num_worst_tokens=12, **layout)
        return y, buffer.combine(rows, handle)[0]

    both_modes()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        decoded, summed = both_modes()
        with refused("run these sizes once before capturing them"):
            buffer.low_latency_dispatch(x, ids, MOST + 1, EXPERTS)
    for seed in range(1, 4):
        tokens = batch(seed)
        for tensor, fresh in zip((x, ids, weights), tokens.of(rank, device), strict=True):
            tensor.copy_(fresh)
        graph.replay()
        assert same(decoded, layer_output(tokens, rank))
        assert same(summed, tokens.sums(rank))
        both_modes()
    torch.cuda.synchronize()
    dist.barrier()


@pytest.mark.parametrize("calls", [_busy_and_deterministic, _graphs], ids=lambda c: c.__name__[1:])
def test_streams(calls, gpu, tmp_path):
    assert exit_codes(calls, RANKS, gpu, tmp_path) == [0] * RANKS


@pytest.fixture
def launch(monkeypatch):
    """Makes the streams of torch.cpu track order. `launch(name)` gives the work before it."""

    class Stream:
        def __init__(self, priority=0):
            self.done = set()

        def wait_stream(self, other):
            self.done |= other.done

    class Event:
        def record(self, stream):
            self.done = set(stream.done)

        def wait(self, stream):
            stream.wait_stream(self)

    def on_current_stream(name):
        done = torch.cpu.current_stream().done
        before = set(done)
        done.add(name)
        return before

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.cpu, "Stream", Stream)
    monkeypatch.setattr(torch.cpu, "Event", Event)
    with torch.cpu.stream(Stream()):
        yield on_current_stream


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("has_event", [False, True])
def test_a_call_waits_and_is_awaited_as_in_deep_ep(launch, has_event, asynchronous):
    launch("early")
    previous = Buffer.capture() if has_event else deep_ep.EventOverlap()
    launch("late")
    side = _streams.SideStream(torch.device("cpu"))
    before, event = side.run(lambda: launch("exchange"), (), previous, asynchronous)
    assert before == ({"early"} if has_event else {"early", "late"})
    with event:
        assert ("exchange" in launch("compute")) != asynchronous
    assert "exchange" in launch("use")


def test_a_hook_orders_whichever_stream_calls_it(launch):
    receives = []
    group = types.SimpleNamespace(
        device=torch.device("cpu"), receive=lambda: receives.append(launch("receive"))
    )
    launch("send")
    hook = Hook(group, None)
    for _ in range(2):
        with torch.cpu.stream(torch.cpu.Stream()):
            hook()
            assert launch("use") >= {"send", "receive"}
    assert receives == [{"send"}]

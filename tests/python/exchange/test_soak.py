"""Ranks that run freely through random sizes, modes, delays and, on a GPU, graph replays.

A round is a round trip of the exchange, or a whole layer. They share the buffers of one group.
TILEMOE_SOAK_ROUNDS sets the length.
"""

import os
import random
import time

import pytest
import torch
from layer_trips import LayerTrip, settings
from round_trips import MODES, Trip

from tilemoe import LocalGroup

RANKS = 4


def _captured(trip, wrong):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        wrong += trip.run()
    return graph


@pytest.mark.parametrize(
    ("exchanges", "layers", "twin_rounds"), [(40, 0, 150), (5, 18, 30)], ids=["exchanges", "layers"]
)
def test_no_wrong_element_and_no_hang(device, exchanges, layers, twin_rounds):
    on_gpu = device.type != "cpu"
    rounds = int(os.environ.get("TILEMOE_SOAK_ROUNDS", 5000 if on_gpu else twin_rounds))
    with LocalGroup(RANKS, **settings(device)) as ranks:
        trips = [
            [Trip(group, seed, MODES[seed % len(MODES)]) for seed in range(exchanges)]
            + [LayerTrip(group, seed) for seed in range(layers)]
            for group in ranks
        ]
        wrong = [torch.zeros((), dtype=torch.int64, device=device) for _ in ranks]

        # On a GPU this loads PyTorch's kernels, which cannot be done while a rank waits.
        for same in zip(*trips, strict=True):
            for steps in zip(*(trip.steps for trip in same), strict=True):
                ranks.each(lambda g, steps=steps: steps[g.rank]())
                ranks.check()
            for rank, trip in enumerate(same):
                wrong[rank] += trip.wrong()
        graphs = [[_captured(t, wrong[r]) for t in trips[r] if on_gpu] for r in range(RANKS)]
        if on_gpu:
            torch.cuda._sleep(1)

        def soak(group):
            shared, own = random.Random(0), random.Random(group.rank + 1)

            def pause():
                if own.random() < 0.05:
                    delay = own.random()
                    torch.cuda._sleep(int(delay * 2e5)) if on_gpu else time.sleep(delay * 5e-3)

            for done in range(rounds):
                if on_gpu and done % 16 == 0:  # A launch into a full queue could block a peer's.
                    torch.cuda.current_stream().synchronize()
                trip = shared.randrange(exchanges + layers)
                if on_gpu and own.random() < 0.9:
                    pause()
                    graphs[group.rank][trip].replay()
                else:
                    wrong[group.rank] += trips[group.rank][trip].run(pause)

        ranks.each(soak)
        ranks.check()
        assert [int(count) for count in wrong] == [0] * RANKS
        assert ranks[0].status().epoch >= 2 * rounds

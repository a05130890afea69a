"""A peer that misbehaves as the batch's size says."""

import os
import time
from pathlib import Path

from tilemoe.benchmarks.peers import pytorch

RAISES, DIES, HANGS, DIES_IN_A_TURN = 2, 4, 8, 32


def load(experts):
    [right] = pytorch.load(experts).values()
    calls = 0

    def quick(x, ids, weights):
        nonlocal calls
        print("chatter", flush=True)
        with Path(os.environ["FAKE_PEER_LOG"]).open("a") as log:
            print(os.getpid(), file=log)
        calls += len(x) == DIES_IN_A_TURN
        if len(x) == RAISES:
            raise ValueError("too few tokens")
        if len(x) == DIES or calls > 3:  # The check makes one call, and `steady` two.
            os._exit(7)
        if len(x) == HANGS:
            time.sleep(600)
        return right(x, ids, weights)

    def slow(x, ids, weights):
        if len(x) != 1:
            raise ValueError("only one token")
        time.sleep(0.5)
        return right(x, ids, weights)

    return {"wrong": lambda x, ids, weights: x, "slow": slow, "quick": quick}

"""One rank of vLLM: vllm_rank.py MODEL SETTINGS RESULTS [die]"""

import json
import os
import signal
import sys
from collections import Counter
from pathlib import Path

import vllm_eplb
from checkpoints import LONG_PROMPT, PROMPTS
from vllm_on_cpu import engine, sequences

from tilemoe import RankTimeoutError, ops
from tilemoe.engines import calls
from tilemoe.group import find_group

exchanges = Counter()


def count_exchanges():
    """By the last collective of each layer."""
    stock = ops.moe_layer

    def layer(*arguments, group, **keywords):
        y = stock(*arguments, group=group, **keywords)
        exchanges[find_group(group).status().op] += 1
        return y

    ops.moe_layer = layer


def die_before_the_last_layer():
    """Its peer makes no further call in that step, as it would make none in a replayed graph."""
    stock, layers = ops.moe_layer, iter([0, 1])

    def layer(*arguments, **keywords):
        if next(layers) == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return stock(*arguments, **keywords)

    ops.moe_layer = layer


def main(folder, settings, results, die=False):
    rank, settings = int(os.environ["RANK"]), json.loads(settings)
    apart = rank >= settings.get("tensor_parallel_size", 1)  # It is not of the first replica.
    result = Path(results, f"{rank}.json")
    count_exchanges()
    if "enable_eplb" in settings:
        vllm_eplb.install()
    with engine(folder, distributed_executor_backend="external_launcher", **settings) as llm:
        calls.clear()
        exchanges.clear()
        found = sequences(llm, PROMPTS[1:2] if apart else [LONG_PROMPT, *PROMPTS])
        report = {"sequences": found, "calls": dict(calls), "exchanges": dict(exchanges)}
        report["placements"] = len(vllm_eplb.placements)
        result.write_text(json.dumps(report))
        if die:
            if rank == 1:
                die_before_the_last_layer()
            try:
                report["survivor"] = f"sampled {sequences(llm, PROMPTS[:1], 1)[0][0]}"
            except RankTimeoutError as error:
                report["survivor"] = str(error)
            result.write_text(json.dumps(report))
        os._exit(0)  # vLLM's own exit would wait for the peer.


main(*sys.argv[1:])

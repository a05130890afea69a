"""One of two ranks of vLLM: vllm_rank.py FOLDER SETTINGS RESULT [die]"""

import json
import os
import signal
import sys
from collections import Counter
from pathlib import Path

from checkpoints import LONG_PROMPT, PROMPTS
from vllm_on_cpu import engine, sequences

from tilemoe import Group, RankTimeoutError
from tilemoe.engines import calls

exchanges = Counter()


def count(name):
    stock = getattr(Group, name)

    def counted(*arguments, **keywords):
        exchanges[name] += 1
        return stock(*arguments, **keywords)

    setattr(Group, name, counted)


def die_before_the_last_combine():
    """Its peer makes no further call in that step, as it would make none in a replayed graph."""
    stock, layers = Group.ll_combine, iter([0, 1])

    def combine(*arguments, **keywords):
        if next(layers) == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return stock(*arguments, **keywords)

    Group.ll_combine = combine


def main(folder, settings, result, die=False):
    rank, settings = int(os.environ["RANK"]), json.loads(settings)
    apart = rank == 1 and "data_parallel_size" in settings
    count("dispatch")
    count("ll_dispatch")
    with engine(folder, distributed_executor_backend="external_launcher", **settings) as llm:
        calls.clear()
        exchanges.clear()
        found = sequences(llm, PROMPTS[1:2] if apart else [LONG_PROMPT, *PROMPTS])
        report = {"sequences": found, "calls": dict(calls), "exchanges": dict(exchanges)}
        Path(result).write_text(json.dumps(report))
        if die:
            if rank == 1:
                die_before_the_last_combine()
            try:
                report["survivor"] = f"sampled {sequences(llm, PROMPTS[:1], 1)[0][0]}"
            except RankTimeoutError as error:
                report["survivor"] = str(error)
            Path(result).write_text(json.dumps(report))
        os._exit(0)  # vLLM's own exit would wait for the peer.


main(*sys.argv[1:])

"""One vLLM, in a process of its own. It starts beside the others, and is timed alone."""

import contextlib
import importlib
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from .checkpoints import VOCABULARY

DECODE = (1, 8, 33, 128)  # Tokens a step.
PREFILL = (8, 1024)  # Requests, and the tokens of each.
_CONTEXT = 16  # Tokens before those of a decode.
_STEPS, _PREFILLS = 48, 7
_CYCLES_A_MILLISECOND = 2_000_000

_SETTINGS = {
    "skip_tokenizer_init": True,
    "enable_prefix_caching": False,
    "max_model_len": 2 * PREFILL[1],
    "max_num_batched_tokens": PREFILL[0] * PREFILL[1],
    "max_num_seqs": max(DECODE),
    "kv_cache_memory_bytes": 1 << 28,
    "gpu_memory_utilization": 0.02,  # It is only compared with what is free.
    "compilation_config": {"cudagraph_capture_sizes": [1, 8, 64, 128]},
}


def serve(parent: Connection, log: Path, environment: dict[str, str]) -> None:
    """Gets vLLM's arguments and answers with log-probabilities, and from then on with times."""
    os.environ.update(environment)
    with log.open("w") as file:
        for stream in 1, 2:
            os.dup2(file.fileno(), stream)
    vllm = importlib.import_module("vllm")
    make = vllm.LLM  # This import takes a while, during which the checkpoints are written.
    engine = _Engine(vllm, make(**(_SETTINGS | parent.recv())))
    engine.warm_up()
    parent.send(engine.logprobs())
    while parent.recv():
        parent.send(engine.times())
    os._exit(0)


class _Spans:
    """Device times. The device is held up first, so that it never waits for the host."""

    def __init__(self) -> None:
        self._events: list[torch.cuda.Event] = []

    def start(self, milliseconds: int) -> None:
        torch.cuda._sleep(milliseconds * _CYCLES_A_MILLISECOND)
        self.stop()

    def stop(self) -> None:
        self._events.append(torch.cuda.Event(enable_timing=True))
        self._events[-1].record()

    def __len__(self) -> int:
        return len(self._events) // 2

    def median_us(self) -> float:
        torch.cuda.synchronize()
        spans = zip(self._events[::2], self._events[1::2], strict=True)
        return 1e3 * float(statistics.median(start.elapsed_time(stop) for start, stop in spans))


class _Engine:
    def __init__(self, vllm: Any, llm: Any) -> None:
        self._vllm, self._llm = vllm, llm

    def _greedy(self, tokens: int, **asked: Any) -> Any:
        return self._vllm.SamplingParams(
            max_tokens=tokens, temperature=0, ignore_eos=True, detokenize=False, **asked
        )

    def _repeating(self, prompts: list[list[int]], tokens: int, **asked: Any) -> Any:
        """A bias, which does not enter the log-probability, has each repeat its first token. Left
        to choose, two engines would soon decode other tokens, and read other numbers of experts."""
        sampling = [self._greedy(tokens, logit_bias={p[0]: 100}, **asked) for p in prompts]
        return self._generate(prompts, sampling)

    def _generate(self, prompts: list[list[int]], sampling: Any) -> Any:
        requests = [{"prompt_token_ids": prompt} for prompt in prompts]
        return self._llm.generate(requests, sampling, use_tqdm=False)

    def warm_up(self) -> None:
        """Triton compiles each kernel at its first use."""
        for tokens in DECODE:
            self._repeating(_prompts(tokens, _CONTEXT), 3)
        self._generate(_prompts(*PREFILL), self._greedy(1))

    def logprobs(self) -> dict[str, list[float]]:
        """Of given tokens, by each way that a step can take."""
        prompts = _prompts(33, _CONTEXT)
        return {
            "the graph of one token": [self._decoded([prompt])[0] for prompt in prompts],
            "a padded graph": self._decoded(prompts),
            "piecewise graphs": self._prefilled(33),
            "no graph": self._prefilled(512),
        }

    def _decoded(self, prompts: list[list[int]]) -> list[float]:
        results = zip(prompts, self._repeating(prompts, 2, logprobs=0), strict=True)
        return [result.outputs[0].logprobs[1][prompt[0]].logprob for prompt, result in results]

    def _prefilled(self, tokens: int) -> list[float]:
        [prompt] = _prompts(1, tokens)
        [result] = self._generate([prompt], self._greedy(1, prompt_logprobs=0))
        rows = zip(prompt[1:], result.prompt_logprobs[1:], strict=True)
        return [row[token].logprob for token, row in rows]

    def times(self) -> dict[str, float]:
        times = {f"decode {tokens}": self._decode_us(tokens) for tokens in DECODE}
        prompts, walls = _prompts(*PREFILL), []
        with self._forward_passes() as spans:
            for _ in range(_PREFILLS):
                self._generate(prompts, self._greedy(1))
        for _ in range(_PREFILLS):
            start = time.perf_counter()
            self._generate(prompts, self._greedy(1))
            walls.append(1e6 * (time.perf_counter() - start))
        return times | {"prefill": spans.median_us(), "prefill, wall": statistics.median(walls)}

    def _decode_us(self, tokens: int) -> float:
        graphs: dict[int, _Spans] = defaultdict(_Spans)
        stock = torch.cuda.CUDAGraph.replay

        def replay(graph: torch.cuda.CUDAGraph) -> None:
            graphs[id(graph)].start(1)
            stock(graph)
            graphs[id(graph)].stop()

        with mock.patch.object(torch.cuda.CUDAGraph, "replay", replay):
            self._repeating(_prompts(tokens, _CONTEXT), _STEPS)
        steps = [spans for spans in graphs.values() if len(spans) > _STEPS // 2]
        if len(steps) != 1:
            raise RuntimeError(f"a decode step replays {len(steps)} graphs, and not one")
        return steps[0].median_us()

    @contextlib.contextmanager
    def _forward_passes(self) -> Iterator[_Spans]:
        spans, [model] = _Spans(), self._llm.apply_model(lambda model: model)
        with (
            model.register_forward_pre_hook(lambda *_: spans.start(20)),
            model.register_forward_hook(lambda *_: spans.stop()),
        ):
            yield spans


def _prompts(requests: int, tokens: int) -> list[list[int]]:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(VOCABULARY, (requests, tokens), generator=generator).tolist()

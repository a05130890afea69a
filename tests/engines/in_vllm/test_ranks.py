"""Two ranks of vLLM, each a process."""

import contextlib
import json
import signal

import pytest
from checkpoints import CLOSE, CLOSE_IN_FP8
from launching import PATIENCE_S, free_port, python
from vllm_on_cpu import LAYER_CALLS

DATA, TENSOR = {"data_parallel_size": 2}, {"tensor_parallel_size": 2}
EXPERT = {"enable_expert_parallel": True}


def run(model, folder, settings, die=False):
    """Each rank's report, with its log."""
    world = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    command = "-m", "vllm_rank", model.folder, json.dumps(settings)
    with contextlib.ExitStack() as stack:
        ranks = [
            stack.enter_context(
                python(
                    folder / f"{rank}.log",
                    *(*command, folder / f"{rank}.json", *["die"] * die),
                    RANK=rank,
                    LOCAL_RANK=rank,
                    TILEMOE_TIMEOUT_S=15 if die else 100,
                    **world,
                )
            )
            for rank in range(2)
        ]
        assert [rank.wait(PATIENCE_S) for rank in ranks] == [0, -signal.SIGKILL if die else 0]
    return [
        json.loads((folder / f"{rank}.json").read_text())
        | {"log": (folder / f"{rank}.log").read_text()}
        for rank in range(2)
    ]


def test_expert_parallel_ranks_use_our_exchange_and_fail_the_step_if_one_dies(checkpoint, tmp_path):
    model = checkpoint("deepseek_v3", "fp8_by_block")
    reports = run(model, tmp_path, DATA | EXPERT, die=True)
    for report in reports:
        assert "silu; our router; our exchange between 2 ranks" in report["log"]
        assert report["calls"] == {"exchanged": LAYER_CALLS}
        # Rank 0's long prompt puts both on the normal exchange for one step.
        assert report["exchanges"] == {"combine": 2, "ll_combine": LAYER_CALLS - 2}
    model.verify(reports[0]["sequences"] + reports[1]["sequences"], CLOSE_IN_FP8)
    assert "ll_dispatch_by_expert" in reports[0]["survivor"]
    assert "rank 1" in reports[0]["survivor"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings", "way", "line"),
    [
        ("gpt_oss", TENSOR, "from_logits", "our router\n"),
        ("deepseek_v3", TENSOR | EXPERT, "from_logits", "our router\n"),
        ("qwen3_moe", DATA, "local", "vLLM's all-gather\n"),
        (
            "qwen2_moe",
            DATA | EXPERT,
            "local",
            "all-gather, because 2 ranks do not divide 7 experts",
        ),
        ("gpt_oss", DATA | EXPERT, "exchanged", "our exchange between 2 ranks"),
        ("llama4_text", DATA | EXPERT, "exchanged", "our exchange between 2 ranks"),
    ],
)
def test_each_kind_of_parallelism(checkpoint, tmp_path, family, settings, way, line):
    model = checkpoint(family)
    reports = run(model, tmp_path, settings)
    assert line in reports[0]["log"]
    assert [report["calls"] for report in reports] == [{way: LAYER_CALLS}] * 2
    model.verify(reports[0]["sequences"] + reports[1]["sequences"], CLOSE)

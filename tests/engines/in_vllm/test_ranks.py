"""Ranks of vLLM, each a process."""

import json
import signal

import pytest
import vllm
from checkpoints import CLOSE, CLOSE_IN_FP8
from launching import on_ranks
from vllm_on_cpu import LAYER_CALLS

DATA, TENSOR = {"data_parallel_size": 2}, {"tensor_parallel_size": 2}
EXPERT = {"enable_expert_parallel": True}
LOCAL = {"router": LAYER_CALLS, "local": LAYER_CALLS}
EXCHANGED = {"router": LAYER_CALLS, "exchanged": LAYER_CALLS}


def run(model, folder, settings, die=False, nodes=1, ranks=2):
    """Each rank's report, with its log."""
    logs = on_ranks(
        folder,
        *("-m", "vllm_rank", model.folder, json.dumps(settings), folder, *["die"] * die),
        statuses=(0, -signal.SIGKILL) if die else (0,) * ranks,
        nodes=nodes,
        TILEMOE_TIMEOUT_S=15 if die else 100,
    )
    return [
        json.loads((folder / f"{rank}.json").read_text()) | {"log": log}
        for rank, log in enumerate(logs)
    ]


def test_expert_parallel_ranks_use_our_exchange_and_fail_the_step_if_one_dies(checkpoint, tmp_path):
    model = checkpoint("deepseek_v3", "fp8_by_block")
    reports = run(model, tmp_path, DATA | EXPERT, die=True)
    for report in reports:
        assert "silu; our router; our exchange between 2 ranks" in report["log"]
        assert report["calls"] == EXCHANGED
        # Rank 0's long prompt puts both on the normal exchange for one step.
        assert report["exchanges"] == {"combine": 2, "ll_combine": LAYER_CALLS - 2}
    model.verify(reports[0]["sequences"] + reports[1]["sequences"], CLOSE_IN_FP8)
    assert "ll_dispatch_by_expert" in reports[0]["survivor"]
    assert "rank 1" in reports[0]["survivor"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings", "calls", "line"),
    [
        ("gpt_oss", TENSOR, LOCAL, "our router\n"),
        ("deepseek_v3", TENSOR | EXPERT, LOCAL, "our router\n"),
        ("qwen3_moe", DATA, LOCAL, "vLLM's all-gather\n"),
        (
            "qwen2_moe",
            DATA | EXPERT,
            LOCAL,
            "all-gather, because 2 ranks do not divide 7 experts",
        ),
        ("gpt_oss", DATA | EXPERT, EXCHANGED, "our exchange between 2 ranks"),
        ("llama4_text", DATA | EXPERT, {"exchanged": LAYER_CALLS}, "our exchange between 2 ranks"),
    ],
)
def test_each_kind_of_parallelism(checkpoint, tmp_path, family, settings, calls, line):
    model = checkpoint(family)
    reports = run(model, tmp_path, settings)
    assert line in reports[0]["log"]
    assert [report["calls"] for report in reports] == [calls] * 2
    model.verify(reports[0]["sequences"] + reports[1]["sequences"], CLOSE)


@pytest.mark.slow
def test_sequence_parallel_ranks_use_our_exchange(checkpoint, tmp_path):
    model = checkpoint("deepseek_v3")
    reports = run(model, tmp_path, DATA | TENSOR | EXPERT, ranks=4)
    assert "our exchange between 4 ranks" in reports[0]["log"]
    assert [report["calls"] for report in reports] == [EXCHANGED] * 4
    model.verify(reports[0]["sequences"] + reports[3]["sequences"], CLOSE)


@pytest.mark.slow
def test_expert_parallel_ranks_on_two_nodes(checkpoint, tmp_path):
    model = checkpoint("deepseek_v3")
    reports = run(model, tmp_path, DATA | EXPERT, nodes=2)
    assert "our exchange between 2 ranks on 2 nodes" in reports[0]["log"]
    assert [report["calls"] for report in reports] == [EXCHANGED] * 2
    model.verify(reports[0]["sequences"] + reports[1]["sequences"], CLOSE)


@pytest.mark.slow
@pytest.mark.skipif(not vllm.__version__.startswith("0.33."), reason="it needs the first runner")
@pytest.mark.parametrize(("scheme", "bound"), [("fp8_by_tensor", CLOSE_IN_FP8), ("awq", CLOSE)])
def test_eplb_moves_experts_between_ranks(checkpoint, tmp_path, scheme, bound):
    model = checkpoint("qwen3_moe", scheme)
    every_step = {"window_size": 1, "step_interval": 1, "use_async": False}
    eplb = {"enable_eplb": True, "eplb_config": every_step | {"num_redundant_experts": 2}}
    reports = run(model, tmp_path, DATA | EXPERT | eplb)
    assert [report["calls"] for report in reports] == [EXCHANGED] * 2
    assert reports[0]["placements"] > 2
    model.verify(reports[0]["sequences"] + reports[1]["sequences"], bound)


@pytest.mark.slow
def test_deepep_v2_runs_on_the_shim(tmp_path):
    # With no device visible, vLLM leaves Triton on, and its interpreter runs the kernels.
    on_ranks(tmp_path, "-m", "deepep_v2_rank", "vllm", CUDA_VISIBLE_DEVICES="")

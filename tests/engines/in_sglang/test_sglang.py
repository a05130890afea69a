"""SGLang with the one flag, beside transformers."""

import json

import pytest
from checkpoints import CLOSE, CLOSE_IN_FP8
from launching import PATIENCE_S, free_port, on_ranks, python

LAYER_CALLS = 2 * 3 * 3  # Layers, prompts and steps.
ON_CPU = """
    --device cpu --attention-backend torch_native --sampling-backend pytorch --grammar-backend none
    --disable-decode-cuda-graph --disable-prefill-cuda-graph --disable-overlap-schedule
    --disable-radix-cache --disable-hybrid-swa-memory --skip-tokenizer-init
    --max-total-tokens 512 --context-length 128 --chunked-prefill-size 128 --mem-fraction-static 0.9
    --host 127.0.0.1 --moe-runner-backend tilemoe
"""


def served(model, folder, flags=""):
    """The sequences, each rank's count of our calls, and the log."""
    result, log = folder / "result", folder / "log"
    flags = f"{ON_CPU} {flags} --nccl-port {free_port()}".split()
    ranks = {"SGLANG_NCCL_SO_PATH": folder / "none", "SGLANG_CPU_OMP_THREADS_BIND": "0|1"}
    ranks = ranks if "--tp-size" in flags else {}
    command = "-m", "sglang_client", result, "--model-path", model.folder, *flags
    family = model.reference.config.model_type
    with python(log, *command, PROBE=folder, FAMILY=family, **ranks) as client:
        assert client.wait(PATIENCE_S) == 0
    calls = [json.loads(file.read_text()) for file in sorted(folder.glob("?.json"))]
    return json.loads(result.read_text()), calls, log.read_text()


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("family", "scheme", "line"),
    [
        ("glm4_moe", "fp8_by_block", "fp8, silu"),
        slow("qwen3_moe", None, "16-bit, silu"),
        slow("qwen3_moe", "fp8_by_tensor", "fp8, silu"),
        slow("qwen3_moe", "fp8_by_row", "fp8, silu"),
        slow("glm4_moe", "int4", "int4 in groups of 32, silu"),
        slow("qwen3_moe", "uint4", "uint4 in groups of 32, silu"),
        slow("qwen3_moe", "gptq", "int4 in groups of 32, silu"),
        slow("qwen3_moe", "awq", "uint4 in groups of 32, silu"),
        slow("glm4_moe", "nvfp4_modelopt", "nvfp4, silu"),
        slow("qwen3_moe", "nvfp4_compressed", "nvfp4, silu"),
        slow("gpt_oss", "mxfp4", "mxfp4, clamped_swiglu"),
        slow("gpt_oss", None, "16-bit, clamped_swiglu"),
    ],
)
def test_a_model_gives_what_transformers_does(checkpoint, tmp_path, family, scheme, line):
    plain_attention = {"sinks": False, "sliding_window": 128} if family == "gpt_oss" else {}
    model = checkpoint(family, scheme, **plain_attention)
    found, calls, log = served(model, tmp_path)
    assert f"tilemoe computes model.layers.{{0-1}}.mlp.experts: {line}; SGLang's router" in log
    assert calls == [{"local": LAYER_CALLS}]
    in_place = scheme in (None, "fp8_by_block", "fp8_by_row")
    # An update that meets the last request's end cannot flush SGLang's cache, and says so.
    updated = "Succeeded to update" in log or "Weights were updated" in log
    assert (updated, "tilemoe has rearranged" in log) == (in_place, not in_place)
    model.verify(found, CLOSE_IN_FP8 if "fp8" in line else CLOSE)


@pytest.mark.slow
def test_what_the_op_refuses_goes_back_to_sglang(checkpoint, tmp_path):
    model = checkpoint("qwen3_moe")
    found, calls, log = served(model, tmp_path, "--dtype float32")
    assert "mlp.experts to SGLang, because fused_experts: x is float32" in log
    assert calls == [{}]
    model.verify(found, CLOSE)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "way"),
    [("", "local"), ("--ep-size 2", "local"), ("--moe-a2a-backend deepep", "exchanged")],
)
def test_two_ranks(checkpoint, tmp_path, flags, way):
    model = checkpoint("glm4_moe")
    found, calls, _ = served(model, tmp_path, f"--tp-size 2 {flags}")
    assert calls == [{way: LAYER_CALLS}] * 2
    model.verify(found, CLOSE)


@pytest.mark.slow
def test_two_nodes(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("NODE_FOR_EACH_RANK", "1")
    model = checkpoint("glm4_moe")
    found, calls, log = served(model, tmp_path, "--tp-size 2 --moe-a2a-backend deepep")
    assert "our exchange between 2 ranks on 2 nodes" in log
    assert calls == [{"exchanged": LAYER_CALLS}] * 2
    model.verify(found, CLOSE)


@pytest.mark.slow
def test_eplb_moves_packed_experts_between_ranks(checkpoint, tmp_path):
    model = checkpoint("qwen3_moe", "int4")
    flags = """--tp-size 2 --moe-a2a-backend deepep --enable-eplb
        --ep-num-redundant-experts 2 --eplb-rebalance-num-iterations 2"""
    found, calls, _ = served(model, tmp_path, flags)
    assert calls == [{"exchanged": LAYER_CALLS}] * 2
    assert len(set((tmp_path / "0.slots").read_text().splitlines())) > 2
    model.verify(found, CLOSE)


@pytest.mark.slow
def test_deepep_v2_runs_on_the_shim(tmp_path):
    on_ranks(tmp_path, "-m", "deepep_v2_rank", "sglang")

"""The settings that a process reads once, when it opens a device."""

import os
import subprocess
import sys
from pathlib import Path

from tilemoe.definitions import DEFINITIONS

CASES = Path(__file__).parents[2] / "st"
EXPERT_OPS = [name for name, op in DEFINITIONS.items() if op.keys[0]["key"] == 500]


def python(folder, settings, *arguments):
    result = subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | settings,
        cwd=folder,
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_experts_pass_with_amds_fragments(tmp_path):
    files = [CASES / f"{name}.yaml" for name in EXPERT_OPS]
    settings = {"TILEMOE_TWIN_WAVE": "64", "TILEMOE_TWIN_SEED": "1"}
    assert "wave 64" in python(tmp_path, settings, "-m", "tilemoe", "st", "--device", "cpu", *files)


AS_A_GPU = """
import os, sys, pytest, torch, tilemoe
from tilemoe import cli

for name, bad, good in [
    ("TILEMOE_TWIN_SIZE", ["132", "0x128", "8x96", "8x384", "8x2048", "8x128x2"], "132x1024"),
    ("TILEMOE_EARLY_STARTS", ["off"], "0"),
]:
    for value in bad:
        os.environ[name] = value
        with pytest.raises(tilemoe.InvalidArgumentError, match=f"{name} is '{value}'"):
            tilemoe.ops.moe_sum(torch.ones(1, 1, 1))
    os.environ[name] = good
os.environ["TILEMOE_TWIN_SEED"] = "1"
with tilemoe.LocalGroup(2, num_experts=2, hidden=8, max_tokens=4, blocks=64, device="cpu") as ranks:
    x, ids = torch.ones(4, 8, dtype=torch.bfloat16), torch.tensor([[0, 1]] * 4)

    def round_trip(group):
        got = group.dispatch(x, ids)
        return group.combine(got.x, got.handle)

    assert all(torch.equal(y, 2 * x) for y in ranks.each(round_trip))
del os.environ["TILEMOE_TWIN_SEED"]
cli.main(["info"])
sys.exit(cli.main(["st", "--device", "cpu", *sys.argv[1:]]))
"""


def test_tiling_for_a_gpus_cores_and_threads(tmp_path):
    files = [*CASES.glob("convert_*"), CASES / "linear.yaml", CASES / "fused_topk_experts.yaml"]
    assert "132 cores" in python(tmp_path, {}, "-c", AS_A_GPU, *files)

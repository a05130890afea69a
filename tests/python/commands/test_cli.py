import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tilemoe import Group, devices, ops


def loads(ids, experts, ranks):
    owners = ids // -(-experts // ranks)
    per_rank = [int((owners == rank).any(1).sum()) for rank in range(ranks)]
    return per_rank, torch.bincount(ids[ids >= 0], minlength=experts).tolist()


def test_run_reports_the_loads_of_a_file(run, device, tmp_path):
    ids = torch.randint(-1, 10, (50, 3), generator=torch.Generator().manual_seed(0))
    save_file({"topk_ids": ids}, tmp_path / "r.safetensors", {"num_experts": "11"})
    options = ["--ranks", 4, "--hidden", 36, "--device", devices.platform_of(device), "--json"]
    report = run("run", "--routing", tmp_path / "r.safetensors", *options)
    assert (report["ok"], report["tokens"]) == (True, 50)
    assert (report["rows_per_rank"], report["rows_per_expert"]) == loads(ids, 11, 4)
    stages = ["dispatch_layout", "notify_dispatch", "dispatch", "combine"]
    assert [stage["name"] for stage in report["stages"] if stage["gb_per_s"] > 0] == stages


def test_run_on_recorded_routing(run, device):
    if "TILEMOE_ROUTING_DIR" not in os.environ:
        pytest.skip("TILEMOE_ROUTING_DIR does not name a folder of recorded routing")
    files = sorted(Path(os.environ["TILEMOE_ROUTING_DIR"]).glob("*.safetensors"))
    assert files
    for file in files:
        report = run("run", "--routing", file, "--device", devices.platform_of(device), "--json")
        expected = loads(load_file(file)["topk_ids"], report["experts"], 8)
        assert report["ok"]
        assert (report["rows_per_rank"], report["rows_per_expert"]) == expected


@pytest.mark.parametrize(
    "options",
    [
        "--tokens 3",
        "--tokens 40 --dtype float16 --combine push --ranks 3 --experts 2",
        "--tokens 40 --dtype float32 --ranks 1 --blocks 2",
    ],
)
def test_run_makes_its_own_routing(run, device, options):
    text = run("run", "--hidden", 7, "--device", devices.platform_of(device), *options.split())
    assert "ok: every row matches" in text


@pytest.mark.parametrize(
    ("options", "experts", "topk", "exchange"),
    [
        ("--preset deepseek-v3 --tokens 9 --experts 32", 32, 8, "low-latency"),
        ("--preset qwen3 --tokens 3", 128, 8, "low-latency"),
        ("--preset mixtral --tokens 260", 8, 2, "normal"),
        ("--preset mixtral --tokens 260 --invariant", 8, 2, "low-latency"),
    ],
)
def test_run_takes_a_preset(run, device, options, experts, topk, exchange):
    sizes = ["--hidden", 24, "--intermediate", 16, "--ranks", 2]
    report = run("run", *options.split(), *sizes, "--device", devices.platform_of(device), "--json")
    assert (report["ok"], report["experts"], report["topk"]) == (True, experts, topk)
    assert sum(report["rows_per_expert"]) == report["tokens"] * topk
    assert (report["layer"]["exchange"], report["layer"]["intermediate"]) == (exchange, 16)
    assert 0 < report["layer"]["error"] < 0.005


def test_run_notices_one_wrong_expert(run, monkeypatch):
    options = ["--tokens", 16, "--experts", 4, "--topk", 1, "--ranks", 1, "--device", "cpu"]
    loads = run("run", *options, "--json")["rows_per_expert"]
    op, order = ops.moe_layer, list(range(4))
    order[loads.index(max(loads))] -= 1
    monkeypatch.setattr(ops, "moe_layer", lambda x, w2, **rest: op(x, w2=w2[order], **rest))
    [problem] = run("run", *options, "--json", code=1)["problems"]
    assert problem.startswith(f"{max(loads)} tokens left the layer wrong")


def test_made_routing_is_skewed(run):
    routes = run("run", "--hidden", 8, "--device", "cpu", "--json")["rows_per_expert"]
    assert max(routes) > 2.5 * sum(routes) / len(routes)


def test_run_notices_one_misrouted_token(run, monkeypatch):
    combine = Group.combine

    def swapping(self, x, handle, **options):
        slots = handle.token_slots.clone()
        if self.rank == 1:
            slots[0] = slots[1]
        return combine(self, x, handle._replace(token_slots=slots), **options)

    monkeypatch.setattr(Group, "combine", swapping)
    text = run("run", "--tokens", 64, "--hidden", 16, "--device", "cpu", code=1)
    assert "1 tokens came back wrong, the first being token 8" in text


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (None, "cannot be read as safetensors"),
        ({"ids": torch.zeros(2, 2)}, "has no tensor topk_ids"),
        ({"topk_ids": torch.zeros(2)}, "not integers"),
        ({"topk_ids": torch.tensor([[0, 9]])}, "token 0 has expert 9, outside -1 to 7"),
        ({"topk_ids": torch.tensor([[0]]), "topk_weights": torch.ones(2)}, "topk_weights"),
    ],
)
def test_a_bad_file_gets_a_message(run, tmp_path, tensors, message):
    path = tmp_path / "r.safetensors"
    path.write_text("truncated") if tensors is None else save_file(tensors, path)
    assert message in run("run", "--routing", path, "--experts", 8, "--device", "cpu", code=2)


def test_a_seed_too_large_gets_a_message(run):
    assert "does not fit 64 bits" in run("run", "--seed", 2**64, code=2)


def test_run_plots_what_it_reports(run, tmp_path, monkeypatch):
    from matplotlib.figure import Figure

    drawn, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda f, path: (drawn.append(f), save(f, path)))
    options = ["--tokens", 90, "--hidden", 8, "--ranks", 3, "--experts", 10, "--device", "cpu"]
    report = run("run", *options, "--plot", tmp_path / "p.png", "--json")
    bars, traffic = drawn[0].axes[:2]
    assert [bar.get_height() for bar in bars.patches] == report["rows_per_expert"]
    assert traffic.images[0].get_array().tolist() == report["rank_counts"]
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")
    assert "no folder" in run("run", *options, "--plot", tmp_path / "no" / "p.png", code=2)


def test_info_says_what_is_there_and_why_not(run, twin_size):
    info = run("info", "--json")
    assert set(info["built"]) <= {"cpu32", "cpu64", "cuda", "rocm"}
    assert info["platforms"]["cpu"]["available"]
    assert info["platforms"]["cpu"]["devices"][0]["cores"] == twin_size[0]
    other = "cuda" if devices.GPU_PLATFORM == "rocm" else "rocm"
    assert not info["platforms"][other]["available"]
    assert f"not available: {info['platforms'][other]['reason']}" in run("info")


def test_a_missing_platform_says_why(run):
    other = "cuda" if devices.GPU_PLATFORM == "rocm" else "rocm"
    assert re.search(f"{other} is not available: .+", run("run", "--device", other, code=2))


def test_ops_lists_and_describes(run):
    keys = {op["name"]: op["tiling_keys"] for op in run("ops", "--json")}
    assert keys["notify_dispatch"] == [20, 21, 22, 23]
    assert "token_slots: int32[T, K, 2]" in run("ops", "combine")
    assert "dispatch_layout" in run("ops")


def test_bench_times_checked_cases(run):
    cases = "notify_dispatch|^(dispatch|combine)-128(-push)?$"
    rows = run("bench", "exchange", "--device", "cpu", "--filter", cases, "--json")
    assert [row["case"] for row in rows] == [
        "notify_dispatch",
        "dispatch-128",
        "combine-128",
        "combine-128-push",
    ]
    assert all(row["us"] > 0 and row["floor_us"] > 0 for row in rows)
    assert rows[1]["peers"]["torch"] > 0
    assert "no case matches" in run(
        "bench", "exchange", "--device", "cpu", "--filter", "^$", code=2
    )


def test_bench_times_the_low_latency_mode_and_the_links(run):
    rows = run("bench", "exchange", "--device", "cpu", "--filter", "ll-(disp|comb).*-16$", "--json")
    assert [row["case"].removesuffix("-16") for row in rows] == [
        "ll-dispatch",
        "ll-combine",
        "ll-dispatch-fp8-by-expert",
        "ll-combine-by-expert",
    ]
    rows += run("bench", "links", "--device", "cpu", "--json")
    assert [row["notes"]["ranks"] for row in rows[4:]] == [2] * 6
    assert all(row["us"] > 0 and row["floor_us"] > 0 for row in rows)


def test_bench_times_the_host(run):
    rows = run("bench", "host", "--device", "cpu", "--filter", "layout|notify", "--json")
    assert [row["case"] for row in rows] == ["eager-dispatch_layout", "eager-notify_dispatch"]
    assert all(row["us"] > 0 and row["floor_us"] > 0 and len(row["peers"]) == 2 for row in rows)


def test_bench_times_the_layer(run):
    pytest.importorskip("transformers")
    rows = run(
        "bench", "layer", "--device", "cpu", "--filter", "v3-(16|8x4)|scale|transformers", "--json"
    )
    assert len(rows) == 16
    assert all(row["us"] > 0 and row["floor_us"] > 0 for row in rows)
    assert set(rows[0]["notes"]) == {"router_us", "experts_us", "rest_us"}
    model = rows[7]["notes"]
    assert rows[7]["us"] == pytest.approx(model["overlapped_us"] + model["link_us"], abs=0.2)
    assert all(row["peers"]["transformers"] > 0 for row in rows[8:])


def test_a_reader_that_leaves_early_gets_no_traceback():
    command = [sys.executable, "-u", "-m", "tilemoe", "ops"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 1)

"""What crosses between nodes, many ranks, and `tilemoe run --nodes`."""

import functools
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from exchange_golden import Tokens
from processes import exit_codes
from spanning import group_in_nodes_of
from tilemoe.benchmarks import nodes_model

from tilemoe import LayerConfig, LocalGroup, MoELayer, ops, routing

CPU = torch.device("cpu")


def _counted(routes, size, rank, device):
    ranks, hidden = dist.get_world_size(), 2048
    ids, weights = (t.tensor_split(ranks)[rank] for t in (routes.topk_ids, routes.topk_weights))
    sizes = {"num_experts": routes.num_experts, "hidden": hidden, "device": device}
    nodes = ids // (routes.num_experts * size // ranks)
    copies = sum(len(set(row) - {rank // size}) for row in nodes.tolist())
    with group_in_nodes_of(size, **sizes, max_tokens=len(routes.topk_ids) // ranks + 1) as group:
        start = group.network_bytes
        got = group.dispatch(torch.zeros(len(ids), hidden, dtype=torch.bfloat16), ids, weights)
        between = group.network_bytes
        group.combine(got.x, got.handle)
        totals = torch.tensor([copies * hidden * 2, between - start, group.network_bytes - between])
        dist.all_reduce(totals)
    least, there, back = totals.tolist()
    assert least <= min(there, back) <= max(there, back) <= 1.05 * least


def test_a_token_crosses_to_a_node_once(tmp_path):
    work = functools.partial(_counted, routing.generate(96, 64, 6, skew=0.8, seed=0), 2)
    assert exit_codes(work, 4, CPU, tmp_path) == [0] * 4


@pytest.mark.parametrize("size", [2, 4])
def test_so_it_does_in_recorded_routing(size, tmp_path):
    if "TILEMOE_ROUTING_DIR" not in os.environ:
        pytest.skip("TILEMOE_ROUTING_DIR does not name a folder of recorded routing")
    files = sorted(Path(os.environ["TILEMOE_ROUTING_DIR"]).glob("*.safetensors"))
    assert files
    for file in files:
        (tmp_path / file.stem).mkdir()
        work = functools.partial(_counted, routing.load(file), size)
        assert exit_codes(work, 8, CPU, tmp_path / file.stem) == [0] * 8


def test_64_ranks():
    tokens = Tokens([rank % 3 for rank in range(64)], experts=250, topk=8, hidden=8)

    def round_trip(group):
        got = group.dispatch(*tokens.of(group.rank, CPU))
        tokens.check_received(group.rank, got)
        y = group.combine(got.x * (group.rank % 3), got.handle)
        assert torch.equal(y, tokens.sums(group.rank, lambda r: r % 3))

    with LocalGroup(64, **tokens.settings(CPU, blocks=1, timeout_s=100, node_size=8)) as ranks:
        ranks.each(round_trip)


def test_whole_frames_have_the_bytes_that_the_plan_counts():
    tokens = Tokens([5, 2, 0, 1], topk=3, hidden=64)
    with LocalGroup(4, **tokens.settings(CPU, node_size=2)) as ranks:
        ranks.each(lambda g: g.dispatch(*tokens.of(g.rank, CPU), capacity=g.max_rows))
        planned = nodes_model.plan(
            "dispatch", T=5, K=3, H=64, num_experts=8, rank_size=4, node_size=2
        )
        assert {group.network_bytes for group in ranks} == {nodes_model.sent_bytes(planned)}


def test_a_layer_sends_whole_frames_only_for_a_bound():
    config = LayerConfig(hidden=1024, intermediate=16, num_experts=4, topk=2)
    x = torch.randn(2, config.hidden).bfloat16()

    def sent(group, bound):
        before = group.network_bytes
        y = MoELayer.from_seed(config, group=group)(x, bound)
        return y, group.network_bytes - before

    with LocalGroup(2, num_experts=4, hidden=1024, max_tokens=64, device=CPU, node_size=1) as ranks:
        for (y, exact), (same, whole) in ranks.each(lambda g: (sent(g, None), sent(g, 64))):
            assert torch.equal(y, same)
            assert exact < 3 * x.nbytes < 2 * 64 * x[0].nbytes < whole


def test_the_layouts_of_384_ranks():
    tokens = Tokens([2] * 384, experts=1152, topk=8, hidden=4)
    layout = ops.dispatch_layout(tokens.ids, 1152, 384)
    assert layout.tokens_per_rank.tolist() == [int(tokens.sent_to(r).sum()) for r in range(384)]

    local = tokens.ids % 16  # Three of them are this rank's.
    src = torch.arange(768, dtype=torch.int32)
    got = ops.convert_dispatch_output(tokens.x, None, local, src, None, 3, 384, 2, "packed")
    rows = torch.cat([(local == expert).nonzero()[:, 0] for expert in range(3)])
    assert torch.equal(got.packed_x[0, : len(rows)], tokens.x[rows])
    counts = torch.stack([(local == expert).view(384, -1).sum(1) for expert in range(3)])
    assert torch.equal(got.layout_range & 0xFFFFFFFF, counts)


def test_the_local_ops_can_be_tiled_at_384_ranks():
    rows = {"H": 7168, "K": 8, "max_tokens": 4096}
    for op, sizes in [
        ("dispatch_layout", {"T": 4096, "K": 8, "num_experts": 8192, "rank_size": 384}),
        ("convert_dispatch_output", rows | {"N": 4096, "experts_per_rank": 48, "rank_size": 1}),
        ("convert_dispatch_output", rows | {"N": 49152, "experts_per_rank": 22, "rank_size": 384}),
    ]:
        launches = nodes_model.plan(op, **sizes)["launches"]
        assert 0 < max(launch["shared_bytes"] for launch in launches) <= 227 << 10


def test_the_docs_show_the_model():
    page = (Path(__file__).parents[3] / "docs/nodes.md").read_text()
    for table in nodes_model.tables().split("\n\n"):
        assert table in page


SMALL = ["run", "--nodes", "2", "--tokens", "9", "--experts", "8", "--topk", "3", "--hidden", "64"]
SMALL += ["--intermediate", "8", "--device", "cpu", "--json"]


def test_run_on_nodes(run):
    report, alone = run(*SMALL, "--ranks", 4), run(*SMALL[:1], *SMALL[3:], "--ranks", 4)
    assert (report["ok"], report["nodes"]) == (True, 2)
    for name in "rows_per_rank", "rows_per_expert", "rank_counts":
        assert report[name] == alone[name]

    counts, row_bytes = torch.tensor(report["rank_counts"]), 128
    far = int(counts[:2, 2:].sum() + counts[2:, :2].sum())
    traffic = {stage["name"]: stage for stage in report["traffic"]}
    assert traffic["flat combine"]["between_nodes"] == row_bytes * far
    assert traffic["flat combine"]["within_nodes"] == row_bytes * (
        counts.sum() - far - counts.trace()
    )
    relayed = counts[::2, 1::2].sum() + counts[1::2, ::2].sum()
    assert traffic["dispatch"]["within_nodes"] == row_bytes * relayed
    # Each rank sends two headers and its row of counts, and each row has an entry of three routes.
    rows = report["least_between_nodes"] // row_bytes
    assert traffic["combine"]["between_nodes"] == rows * (row_bytes + 48) + 4 * (2 * 256 + 16)
    assert "do not divide among 2 nodes" in run(*SMALL[:-1], "--ranks", 3, code=2)


def _under_torchrun(*words):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", *words]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_run_under_torchrun():
    report = _under_torchrun("-m", "tilemoe", *SMALL)
    assert (report["ok"], report["nodes"], report["ranks"]) == (True, 2, 2)


@pytest.mark.slow
def test_bench_links_under_torchrun():
    bench = f"TILEMOE_NODE=$RANK exec {sys.executable} -m tilemoe bench links --device cpu --json"
    rows = _under_torchrun("--no-python", "sh", "-c", bench)
    assert [row["notes"]["nodes"] for row in rows] == [2] * 6
    assert all(row["notes"]["network_bytes"] and row["peers"]["all_to_all"] > 0 for row in rows)

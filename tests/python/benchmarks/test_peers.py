"""The experts beside their peers: taking turns, and peers that misbehave."""

import json
import os
from pathlib import Path

import pytest
import torch
from fake_peer import DIES, DIES_IN_A_TURN, HANGS, RAISES
from tilemoe.benchmarks import PEERS
from tilemoe.benchmarks.experts_case import TRAIN, Case, Experts, Model
from tilemoe.benchmarks.peers import Peer, processes, pytorch

from tilemoe import cli, routing, timing

CPU = torch.device("cpu")
MODEL = Model(4, 2, 128, 128)
FAKE = Peer("fake_peer", "torch", ("bf16",), ("cpu",))


@pytest.fixture
def pids(tmp_path, monkeypatch):
    """The processes in which the fake peer has run. None may be left at the end."""
    monkeypatch.setenv("FAKE_PEER_LOG", str(log := tmp_path / "pids"))

    def read():
        return set(map(int, log.read_text().split()))

    yield read
    assert not any(Path(f"/proc/{pid}").exists() for pid in read())


def case_of(tokens):
    return Case(f"case-{tokens}", MODEL, "bf16", routing.generate(tokens, 4, 2, skew=0, seed=0))


def prepare(peers, tokens):
    case = case_of(tokens)
    return peers.prepare(case, Experts(MODEL, "bf16", CPU).expected(case.inputs(CPU)[0]))


def test_contenders_take_turns_and_the_first_round_only_heats():
    order = []

    def contender(name, times):
        def turn(seconds):
            order.append((name, seconds))
            return times.pop(0)

        return turn

    times = {"a": [0, 5, 1, 4, 2, 3], "fails": [1, 1, None], "b": [99, 7, 7, 8, 9, 9]}
    medians = timing.take_turns({name: contender(name, times[name]) for name in times})
    assert medians == {"a": 3, "b": 8}
    assert order == [(name, 0.1) for name in ["a", "fails", "b"] * 3 + ["a", "b"] * 3]


def test_a_turn_lasts_as_long_as_asked(monkeypatch):
    calls = []
    monkeypatch.setattr(timing.time, "perf_counter", lambda: 0.004 * len(calls))
    turn = timing.steady(lambda: calls.append(1), CPU, calls=2)
    before = len(calls)
    assert turn(0.1) == pytest.approx(2000)
    assert len(calls) - before == 25


def test_a_row_holds_the_fastest_right_setting_of_a_warmed_peer(pids, monkeypatch, capfd):
    monkeypatch.setitem(PEERS, "fake", Peer("fake_peer", "torch", ("bf16",), ("cpu",), warms=True))
    words = ["shapes", "--device", "cpu", "--filter", "granite-.*-1$", "--peers", "fake", "--json"]
    assert cli.main(["bench", *words]) == 0
    out, errors = capfd.readouterr()
    beside, alone = json.loads(out)
    assert (beside["steady"], beside["settings"]) == (True, {"fake": "quick"})
    assert 0 < beside["peers"]["fake"] < 0.5e6
    assert (alone["case"], alone["steady"], alone["peers"]) == ("granite-fp8-1", False, {})
    assert "the peer fake failed on granite-bf16-1: wrong gave a wrong result" in errors
    assert len(pids() - {os.getpid()}) == 2  # One warmed, and one was timed.


@pytest.mark.slow
def test_a_peer_that_raises_dies_or_hangs_is_left_out(pids, monkeypatch, capfd):
    with processes.Peers({"fake": FAKE}, CPU, [case_of(1)]) as peers:
        assert prepare(peers, RAISES) == {}
        assert "ValueError" in (errors := capfd.readouterr().err)
        assert "too few tokens" in errors

        assert prepare(peers, DIES_IN_A_TURN) == {"fake": "quick"}
        assert timing.take_turns({"fake": peers.turn("fake")}) == {}
        assert "case-32: its process ended with status 7" in capfd.readouterr().err
        assert prepare(peers, DIES) == {}
        assert prepare(peers, 16) == {"fake": "quick"}
        assert len(pids()) == 3

        monkeypatch.setattr(processes, "COMPILE_SECONDS", 1)
        assert prepare(peers, HANGS) == {}
        assert "case-8: no answer in 1 s" in capfd.readouterr().err
        assert prepare(peers, 16) == {}


def test_with_no_peers_every_row_is_of_bursts(run):
    words = ["--device", "cpu", "--no-peers", "--json", "--filter", "fine-bf16-1$|ungated"]
    rows = run("bench", "experts", *words)
    assert [(row["case"], row["steady"], row["peers"]) for row in rows] == [
        ("fine-bf16-1", False, {}),
        ("ungated-bf16-16", False, {}),
    ]


def test_shapes_are_timed_alone_and_under_every_key(run):
    words = ["--device", "cpu", "--every-key", "--json", "--filter", "qwen3next-bf16-2$"]
    [row] = run("bench", "shapes", *words)
    assert (row["suite"], row["steady"], row["peers"]) == ("shapes", False, {})
    assert min(row["notes"]["narrow"], row["notes"]["medium"], row["us"]) > 0


def test_training_is_checked_and_timed_beside_pytorch(run):
    [row] = run("bench", "training", "--device", "cpu", "--json", "--filter", "olmoe")
    assert (row["case"], row["settings"]) == ("olmoe-train-16", {"torch": "eager"})
    assert min(row["us"], row["floor_us"], row["peers"]["torch"]) > 0


def test_any_wrong_gradient_fails_the_check_of_training():
    case = Case("", Model(4, 2, 64, 32), TRAIN, routing.generate(20, 4, 2, skew=0, seed=0))
    experts, [inputs] = Experts(case.model, TRAIN, CPU), case.inputs(CPU)
    expected, results = experts.expected(inputs), pytorch.load_training(experts)["eager"](*inputs)
    assert expected.matches(results)
    for i, tensor in enumerate(results):
        assert not expected.matches([*results[:i], tensor * 1.02, *results[i + 1 :]])


def test_every_format_is_checked_and_timed(run):
    rows = run(
        "bench", "formats", "--device", "cpu", "--json", "--filter", "(gptoss|kimi|qwen3)-.*-16$"
    )
    forms = ["int4", "uint4", "int8a16", "fp8a16", "mxfp8"]
    assert {row["case"].removesuffix("-16") for row in rows} >= {
        *("gptoss-mxfp4", "gptoss-nvfp4", "kimi-int4", *(f"qwen3-{form}" for form in forms)),
        *("gptoss-portable-mxfp4", "qwen3-portable-int4"),
    }
    assert rows[-1]["us"] == pytest.approx(min(rows[-1]["notes"].values()), abs=0.1)
    assert not any(name.startswith("hopper") for name in rows[-1]["notes"])


@pytest.mark.parametrize(
    ("name", "message"),
    [("liger", "'liger', which is none of deep_gemm, "), ("sonic", "it does not run on cpu")],
)
def test_a_named_peer_must_be_there(name, message, capsys):
    assert cli.main(["bench", "experts", "--device", "cpu", "--peers", name]) != 0
    assert message in capsys.readouterr().err

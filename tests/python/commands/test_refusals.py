"""Sizes past a limit or past memory, odd names, and PyTorch's defaults, in every command."""

import contextlib
import io
import json
import resource
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch

import tilemoe.run
from tilemoe import MoELayer, _memory, cli, routing


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--experts 1000000000", "1000000000 experts, outside 1 to 8192"),
        ("--intermediate 2097152", "2097152, outside 1 to 1048576"),
        ("--hidden 2097152", "2097152, outside 1 to 1048576"),
        ("--topk 33", "33, outside 1 to 32"),
        ("--tokens 1000000000 --nodes 2", "more than 16777216"),
        (f"--tokens {10**30}", "not an integer of 64 bits"),
        (f"--ranks {10**30}", "ranks are more than"),
        (
            "--experts 8192 --hidden 65536 --intermediate 65536",
            "out of memory: 512 tokens and 8192",
        ),
        ("--tokens 100000000 --experts 8192 --nodes 2", "would take at least"),
    ],
)
def test_run_refuses_sizes_before_it_makes_weights(run, monkeypatch, options, message):
    monkeypatch.setattr(MoELayer, "from_seed", lambda *_, **__: pytest.fail("weights were made"))
    assert message in run("run", "--device", "cpu", *options.split(), code=2)


@pytest.mark.parametrize("allocate", [torch.empty, np.empty, bytearray])
def test_a_failed_allocation_is_no_failed_check(run, monkeypatch, allocate):
    monkeypatch.setattr(MoELayer, "from_seed", lambda *_, **__: allocate(1 << 58))
    assert "out of memory" in run("run", "--device", "cpu", code=2)


def test_bench_refuses_a_recording_past_memory(run, tmp_path, monkeypatch):
    monkeypatch.setattr(_memory, "_host_bytes", lambda: 1 << 30)
    np.save(tmp_path / "r.npy", np.zeros((1 << 17, 1), np.uint8))
    text = run("bench", "--routing", tmp_path / "r.npy", "--device", "cpu", code=2)
    assert "131072 recorded tokens would take at least 1.5 GiB, but cpu has 1.0" in text


def case(name, shape=(1, 2, 2), layout=None, **rest):
    desc = {"type": "float32", "shape": shape} | (layout or {})
    return {"case_name": name, "op": "MoeSum", "input_desc": [desc], **rest}


def st(folder, *cases):
    (folder / "cases.json").write_text(json.dumps(cases))
    return "st", str(folder / "cases.json"), "--device", "cpu", "--out", str(folder)


def test_a_case_past_memory_is_not_the_failure_that_it_expects(run, tmp_path, monkeypatch):
    monkeypatch.setattr(_memory, "_host_bytes", lambda: 1 << 30)
    many = case("many", (1 << 20, 16, 16), expect="failed")
    padded = case("padded", (1 << 18, 1, 1), {"row_padding": 4096})
    report = run(*st(tmp_path, many, padded, case("small")), "--json", code=2)["report_list"]
    assert [entry["verdict"] for entry in report] == ["failed", "failed", "passed"]
    for entry in report[:2]:
        [problem] = entry["trace_detail"]["problems"]
        assert problem.startswith("out of memory")


def test_a_window_past_memory_is_no_failed_check(run, tmp_path):
    [draft, *_] = json.loads(run("st", "--create", "dispatch"))
    command = st(tmp_path, draft | {"group": {"max_tokens": 1 << 20, "hidden": 1 << 12}})
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (mapped + (4 << 30), limits[1]))
    try:
        assert "out of memory: group: cannot map" in run(*command, code=2)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


@pytest.mark.parametrize("command", [["st", "cases.json"], ["bench"]])
def test_a_filter_past_the_limits_of_a_regex(run, command):
    assert "is not a regex" in run(*command, "--filter", "a{99999999999}", code=2)


def test_names_stay_text_in_the_reports(tmp_path, monkeypatch):
    shown = {
        "a\ufffe\uffff": r"a\ufffe\uffff",
        "half \ud83d": r"half \ud83d",
        "\x1b[2J\0": r"\x1b[2J\x00",
        '<é & "😀">\n]]>': '<é & "😀">\n]]>',
    }
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(printed := io.BytesIO(), "ascii"))
    assert cli.main(st(tmp_path, *map(case, shown))) == 0
    sys.stdout.flush()
    lines = printed.getvalue().decode().splitlines()
    assert [line.isprintable() for line in lines] == [True] * 5
    suite = ElementTree.parse(tmp_path / "st_report.xml")
    assert [element.get("name") for element in suite.iter("testcase")] == [*shown.values()]
    entries = json.loads((tmp_path / "st_report.json").read_text())["report_list"]
    kept = [name.replace("\ud83d", r"\ud83d") for name in shown]
    assert [entry["case_name"] for entry in entries] == kept


def test_a_column_s_name_cannot_drive_the_terminal(run, tmp_path):
    (tmp_path / "r.csv").write_text("e0,\x1b[2J\n1,2\n")
    text = run("run", "--routing", tmp_path / "r.csv", "--ranks", 1, "--device", "cpu")
    assert r"ignored the columns \x1b[2J" in text


def test_reports_go_where_they_were_asked_though_a_case_changes_directory(
    run, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "code.py").write_text("import os\ninputs = lambda: os.chdir('elsewhere') or {}")
    run(*st(tmp_path, case("moves", calc_input_func_file="code.py"))[:-2])
    assert json.loads((tmp_path / "st_report.json").read_text())["success count"] == 1


@contextlib.contextmanager
def odd_defaults():
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"), torch.autocast("cpu"):
            yield
            assert (torch.empty(0).dtype, torch.empty(0).device.type) == (torch.float64, "meta")
    finally:
        torch.set_default_dtype(torch.float32)


def test_pytorch_s_defaults_change_no_result(run, tmp_path):
    def results():
        report = run(
            "run", "--tokens", 16, "--hidden", 8, "--ranks", 2, "--device", "cpu", "--json"
        )
        made = routing.generate(8, 16, 2, skew=1, seed=0)
        run(*st(tmp_path, case("plain")))
        return report["rows_per_expert"], report["layer"]["error"], made.topk_weights.tolist()

    expected = results()
    with odd_defaults():
        assert results() == expected


def test_a_plot_says_how_to_get_matplotlib(run, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    monkeypatch.delitem(sys.modules, "tilemoe.run.plot", raising=False)
    monkeypatch.delattr(tilemoe.run, "plot", raising=False)
    assert "pip install matplotlib" in run("run", "--plot", tmp_path / "p.png", code=2)

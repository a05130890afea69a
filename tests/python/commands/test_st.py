"""tilemoe st itself: that it reads what msopst reads, and fails when it should."""

import copy
import ctypes
import json
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
import yaml

from tilemoe import InvalidArgumentError, st
from tilemoe.definitions import DEFINITIONS
from tilemoe.st.compare import Expected, compare
from tilemoe.st.harness import Harness

CODE = """
import random
import numpy as np

def counts(topk_ids, num_experts, **others):
    hidden = {name: np.ma.masked_all(others[name]["shape"]) for name in OUTPUTS}
    ids = topk_ids["value"].ravel()
    return hidden | {"tokens_per_expert": np.bincount(ids, minlength=num_experts)}

def wrong(**arguments):
    expected = counts(**arguments)
    expected["tokens_per_expert"][2] += 1
    return expected

def partial(**arguments):
    return {"tokens_per_expert": counts(**arguments)["tokens_per_expert"]}

def broken():
    return 1 / 0

def fuzz_branch():
    shape = [random.randint(1, 50), 2]
    return {"input_desc": {"topk_ids": {"shape": shape}}, "attr": {"rank_size": shape[0]}}

OUTPUTS = ["tokens_per_rank", "is_token_in_rank", "token_slots"]
"""

IDS = {"name": "topk_ids", "format": ["ND"], "type": ["int32"], "shape": [3, 2]}
CASE = {
    "case_name": "Test_001",
    "op": "DispatchLayout",
    "calc_expect_func_file": "code.py:counts",
    "input_desc": [IDS | {"value": [0, 1, 2, 3, 2, 1]}],
    "attr": [
        {"name": "num_experts", "type": "int", "value": 4},
        {"name": "rank_size", "type": "int", "value": 2},
    ],
}
TEXT = json.dumps([CASE], indent=1)
CPU = torch.device("cpu")


@pytest.fixture
def write(tmp_path):
    (tmp_path / "code.py").write_text(CODE)

    def to_file(content, name="cases.json"):
        content = json.dumps(content) if isinstance(content, list) else content
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return to_file


@pytest.fixture
def problems(write):
    def of(**changes):
        (case,) = st.load(write([CASE | changes]))
        return "\n".join(st.run(case, CPU).problems)

    return of


def test_the_command_shows_progress_and_writes_reports(run, write, tmp_path):
    wrong = {"case_name": "Test_wrong", "calc_expect_func_file": "code.py:wrong"}
    refused = {"case_name": "Test_refused", "attr": {"num_experts": 0, "rank_size": 1}}
    elsewhere = {"case_name": "Test_elsewhere", "platforms": ["rocm"]}
    path = write([CASE, CASE | wrong, CASE | refused | {"expect": "failed"}, CASE | elsewhere])
    command = ["st", path, "--device", "cpu", "--out", tmp_path / "out"]
    text = run(*command, code=1)
    assert "[2/4] dispatch_layout Test_wrong ... FAILED" in text
    assert "tokens_per_expert: 1 of 4 elements differ: [2] is 2, expected 3" in text

    report = json.loads((tmp_path / "out" / "st_report.json").read_text())
    assert [report[f"{kind} count"] for kind in ("test case", "success", "failed")] == [4, 2, 1]
    assert [(entry["status"], entry["expect"]) for entry in report["report_list"]] == [
        ("success", "success"),
        ("failed", "success"),
        ("failed", "failed"),
        ("skipped", "success"),
    ]
    suite = ElementTree.parse(tmp_path / "out" / "st_report.xml").find("testsuite")
    assert [[child.tag for child in case] for case in suite] == [[], ["failure"], [], ["skipped"]]

    report = run(*command, "--filter", "001$", "--tiling-key", "many_blocks", "--json")
    assert [entry["trace_detail"]["tiling_keys"] for entry in report["report_list"]] == [[11]]
    assert "no case matches" in run(*command, "--filter", "nothing", code=2)


def overwrite(name, offset, value=lambda: 1):
    def fault(harness):
        guarded = harness.workspace if name == "workspace" else harness.tensors[name]
        ctypes.memset(guarded.address + offset, value(), 1)

    return fault


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (
            overwrite("tokens_per_expert", 16),
            "1 guard bytes were overwritten, the first at byte 16",
        ),
        (overwrite("token_slots", -1), "token_slots: 1 guard bytes"),
        (overwrite("workspace", 0), "the workspace: 1 guard bytes"),
        (overwrite("topk_ids", 8), "topk_ids: 1 guard bytes"),  # Between two rows.
        (overwrite("topk_ids", 0), "topk_ids: this input was overwritten"),
        (overwrite("tokens_per_expert", 0, iter([1, 9]).__next__), "changed in a second launch"),
    ],
)
def test_a_misbehaving_op_is_caught(problems, monkeypatch, fault, message):
    padded = [CASE["input_desc"][0] | {"row_padding": 1}]
    assert problems(input_desc=padded) == ""
    launch = Harness.launch
    monkeypatch.setattr(Harness, "launch", lambda self, phase: (launch(self, phase), fault(self)))
    assert message in problems(input_desc=padded)


def test_an_unwritten_output_is_caught(problems, monkeypatch):
    monkeypatch.setattr(Harness, "launch", lambda self, phase: None)
    assert "[0] is unwritten, expected 1" in problems()


def test_an_expected_failure_must_be_that_one(problems):
    refused = {"attr": {"num_experts": 0, "rank_size": 1}, "expect": "failed"}
    assert problems(**refused, expect_message="num_experts is 0") == ""
    assert "but got: dispatch_layout: num_experts" in problems(**refused, expect_message="rank_")
    assert "num_experts is 0" in problems(attr=refused["attr"])
    assert "reported no error" in problems(expect="failed", calc_expect_func_file="code.py:wrong")
    assert "value is [2]" in problems(expect="failed", input_desc=[IDS | {"value": [1, 2]}])


def test_a_faulty_case_fails(problems):
    assert "broken failed on line 19: ZeroDivision" in problems(
        calc_expect_func_file="code.py:broken"
    )
    assert "returned nothing for" in problems(calc_expect_func_file="code.py:partial")
    assert "must be int32[rank_size]" in problems(output_desc=[{"type": "int32", "shape": [3]}])
    assert "1.5 is not a value of int32" in problems(input_desc=[IDS | {"value": 1.5}])


@pytest.mark.parametrize(
    ("actual", "expected", "options", "agrees"),
    [
        ([2**24 + 1], [2**24], {"threshold": (0.5, 1)}, False),
        ([1.000001, 0.0], [1.0, 1e-7], {}, True),
        ([1.0001], [1.0], {}, False),
        ([1.000001], [1.0], {"threshold": (0, 0)}, False),
        ([1.0] * 999 + [1.05], [1.0] * 1000, {"threshold": (0.01, 0)}, False),
        ([1.0] * 999 + [1.05], [1.0] * 1000, {"threshold": (0.01, 0.05)}, True),
        ([1.0] * 999 + [1.5], [1.0] * 1000, {"threshold": (0.01, 0.05)}, False),
        ([1.0] * 999 + [np.nan], [1.0] * 1000, {"threshold": (0.01, 0.05)}, False),
        ([np.nan], [np.nan], {}, False),
        ([np.nan], [np.nan], {"equal_nan": True}, True),
        ([1.0], [np.nan], {"equal_nan": True}, False),
        ([np.inf], [np.inf], {}, True),
        ([3e38], [np.inf], {}, False),
    ],
)
def test_the_comparator(actual, expected, options, agrees):
    actual = torch.tensor(actual)
    assert (
        compare(actual, Expected.of(expected, actual), poison=0x7F, **options) is None
    ) == agrees


def test_a_mismatch_shows_where_and_by_how_much():
    actual = torch.tensor([[1.0, 2.5], [3.0, 8.0]])
    text = compare(actual, Expected.of([[1, 2], [3, 4]], actual), poison=0x7F)
    assert text.startswith("2 of 4 elements differ: [0, 1] is 2.5, expected 2.0; [1, 1] is 8.0")
    assert text.endswith("the largest error is 4 (relative 1) at [1, 1]")


def test_lists_are_crossed_in_a_tensor_and_paired_across_them(write):
    x = {"type": ["fp16", "float"], "shape": [[1, 8], [2, 8]]}
    ids = {"type": "DT_INT32", "shape": [-1, 2], "typical_shape": [[1, 2]] * 2 + [[2, 2]] * 2}
    case = {"case_name": "T", "op": "Dispatch", "input_desc": [x, ids], "attr": {"num_experts": 2}}
    calls = [case.calls[0].inputs for case in st.load(write([case]))]
    assert [(c["x"].dtype, c["x"].shape[0], c["topk_ids"].shape[0]) for c in calls] == [
        (dtype, tokens, tokens) for tokens in (1, 2) for dtype in (torch.float16, torch.float32)
    ]
    ids["typical_shape"].pop()
    with pytest.raises(InvalidArgumentError, match="x has 4, topk_ids has 3"):
        st.load(write([case]))


def test_what_ascends_own_tools_write_is_read(write):
    x = {"type": "float", "shape": [3, 8], "typical_shape": [1, 1], "param_type": "input"}
    omitted = {"name": "scales", "format": ["UNDEFINED"], "type": ["UNDEFINED"], "shape": []}
    notes = dict.fromkeys(("gui_calc_expect_func_file", "fuzz_impl", "user_fuzz_impl"), "")
    entry = {"case_name": "T", "op": "Dispatch", "input_desc": [x, IDS, omitted], **notes}
    entry |= {"attr": {"num_experts": 4}, "calc_expect_func_file": "code.py: counts"}
    (case,) = st.load(write([{"compile_flag": "1"}, entry]))
    shapes = {name: desc.shape for name, desc in case.calls[0].inputs.items()}
    assert (shapes, case.golden.name) == ({"x": (3, 8), "topk_ids": (3, 2)}, "counts")


@pytest.mark.parametrize(
    ("name", "bounds", "mean", "deviation"),
    [
        ("uniform", [1, 3], 2, 0.577),
        ("normal", [1, 3], 1, 3),
        ("laplace", [1, 3], 1, 4.243),
        ("beta", [1, 3], 0.25, 0.194),
        ("triangular", [2, 2], 2, 0),
        ("relu", [-1, 1], 0.25, 0.323),
        ("sigmoid", [1, 1], 0.731, 0),
        ("tanh", [1, 1], 0.762, 0),
        ("softmax", [1, 1], 1e-5, 0),
    ],
)
def test_distributions(write, name, bounds, mean, deviation):
    desc = {"type": "float", "shape": [100_000], "data_distribute": name, "value_range": bounds}
    (case,) = st.load(write([CASE | {"input_desc": [desc]}]))
    data = case.calls[0].inputs["topk_ids"].generate(np.random.default_rng(0)).double()
    assert [data.mean(), data.std()] == pytest.approx([mean, deviation], rel=0.04, abs=1e-9)


def test_values_come_from_a_file_of_bytes(problems, write):
    write(np.array([3, 3, 3, 0, 3, 3], np.int32).tobytes(), "ids.bin")
    outputs = [{"name": "tokens_per_expert", "value": [1, 0, 0, 5]}]
    assert problems(input_desc=[IDS | {"value": "ids.bin"}], output_desc=outputs) == ""
    assert "expected 5" in problems(output_desc=outputs, input_desc=[IDS | {"value": 0}])


def test_fuzzed_fields_are_drawn_for_each_sub_case(write):
    case = copy.deepcopy(CASE) | {"fuzz_impl": "code.py:fuzz_branch", "fuzz_case_num": 5}
    case["input_desc"], case["attr"][1]["value"] = [IDS | {"shape": "fuzz"}], "fuzz"
    cases = st.load(write([case]))
    drawn = [(c.calls[0].inputs["topk_ids"].shape[0], c.calls[0].attrs["rank_size"]) for c in cases]
    assert len(set(drawn)) > 2
    assert all(tokens == ranks for tokens, ranks in drawn)
    assert [st.run(case, CPU).verdict for case in cases] == ["passed"] * 5


ALIASED = """
- &base
  case_name: Test_000
  op: dispatch_layout
  input_desc: [{type: int32, value: [[0, 1], [2, 3], [2, 1]]}]
  attr: {num_experts: 4, rank_size: 2}
  error_threshold: [1e-3, 0]
- <<: *base
  case_name: Test_001
  calc_expect_func_file: code.py:counts
"""
UNTIDY = {
    "bom-crlf.json": "\ufeff" + TEXT.replace("\n", "\r\n\r\n"),
    "utf16.json": TEXT.encode("utf-16"),
    "title.json": "Cases for dispatch_layout\n// draft [2]\n" + TEXT,
    "floats.json": json.dumps(json.loads(TEXT, parse_int=float)),
    "clean.yaml": yaml.safe_dump([CASE]),
    "bom-crlf.yml": "\ufeff" + yaml.safe_dump([CASE]).replace("\n", "\r\n"),
    "aliased.yaml": ALIASED,
}


@pytest.mark.parametrize("name", UNTIDY)
def test_an_untidy_file_gives_the_same_case(write, name):
    case = st.load(write(UNTIDY[name], name))[-1]
    data = case.calls[0].inputs["topk_ids"].generate(None)
    assert (data.dtype, data.tolist()) == (torch.int32, [[0, 1], [2, 3], [2, 1]])
    result = st.run(case, CPU)
    assert (case.name, result.verdict, result.compared) == ("Test_001", "passed", True)


LAUGHS = "- &a0 [x, x]\n" + "".join(f"- &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(12))
BAD = {
    "cut.json": (TEXT[:200], "the JSON ends early; is the file truncated?"),
    "key.json": (TEXT.replace("shape", "shpae"), "line 15: unknown key 'shpae'; did you mean 'sh"),
    "op.json": (TEXT.replace("DispatchL", "DispachL"), "line 4: op: 'DispachLayout' is unknown"),
    "type.json": (TEXT.replace("int32", "int23"), "line 12: type: 'int23' is unknown"),
    "twice.json": (TEXT.replace('"op"', '"case_name"'), "line 4: 'case_name' is given twice"),
    "golden.json": (
        TEXT.replace("code.py", "cod.py"),
        "line 5: calc_expect_func_file: there is no",
    ),
    "attr.json": ([CASE | {"attr": []}], "dispatch_layout needs the attribute num_experts"),
    "ragged.json": ([CASE | {"input_desc": [IDS | {"value": [[1], []]}]}], "rows of equal length"),
    "huge.json": ([CASE | {"input_desc": [IDS | {"shape": [2**20] * 2}]}], "over the limit"),
    "many.json": ([CASE | {"attr": {"num_experts": [1] * 99, "rank_size": [1] * 99}}], "over 2000"),
    "forced.json": ([CASE | {"tiling_key": 12}], "dispatch_layout has no key 12"),
    "deep.json": ("[" * 100_000, "nested over the limit of 32"),
    "large.json": (" " * (9 << 20), "over the limit of 8 MiB"),
    "empty.yaml": ("", "must be a list of cases"),
    "key.yaml": (ALIASED.replace("attr", "atr"), "line 6: unknown key 'atr'; did you mean 'attr'?"),
    "cut.yaml": (ALIASED[:100], "line 5: not YAML"),
    "deep.yaml": ("[" * 100_000, "nested over the limit of 32"),
    "laughs.yaml": (LAUGHS, "line 7: aliases expand past 1000000 values"),
    "loop.yaml": ("- &a [*a]", "line 1: the alias *a contains itself"),
    "code.yaml": ("- !!python/name:os.getcwd", "line 1: not YAML"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_gets_the_line_and_the_cause(run, write, name):
    content, message = BAD[name]
    assert message in run("st", write(content, name), "--device", "cpu", code=2)


def test_no_misplaced_value_gives_a_traceback(write):
    def places(node):
        for key in list(node) if isinstance(node, dict) else range(len(node)):
            yield node, key
            if isinstance(node[key], dict | list):
                yield from places(node[key])

    case, verdicts = copy.deepcopy(CASE) | {"output_desc": [{"type": "int32", "shape": [2]}]}, set()
    for node, key in list(places(case)):
        original = node[key]
        for node[key] in (None, -1, 1e300, 10**400, "", "x:y", [], [[]], [-1, -1], {}, True):
            try:
                verdicts |= {st.run(sub, CPU).verdict for sub in st.load(write([case]))}
            except InvalidArgumentError:
                verdicts.add("refused")
        node[key] = original
    assert verdicts == {"passed", "failed", "refused"}


# A draft of the experts takes ten seconds, so fused_experts stands for its other forms.
@pytest.mark.parametrize(
    "op",
    [
        pytest.param(
            op, marks=[pytest.mark.slow] * (op.startswith("fused_") and op != "fused_experts")
        )
        for op in DEFINITIONS
    ],
)
def test_a_draft_runs_and_names_every_key(run, write, op):
    cases = st.load(write(run("st", "--create", op)))
    assert {case.keys[0] for case in cases if case.keys} == {k["key"] for k in DEFINITIONS[op].keys}
    assert [st.run(case, CPU).problems for case in cases] == [[]] * len(cases)

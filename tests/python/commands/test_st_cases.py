"""Runs tests/st. For one op: pytest tests/python/commands/test_st_cases.py -k OP."""

from pathlib import Path

import pytest

from tilemoe import devices, st
from tilemoe.definitions import DEFINITIONS

FOLDER = Path(__file__).parents[2] / "st"


def files_of(op):
    return [path for suffix in ("json", "yaml") for path in FOLDER.glob(f"{op}.{suffix}")]


@pytest.mark.parametrize("op", DEFINITIONS)
def test_the_cases_pass_and_reach_every_key(op, device):
    cases = [case for path in files_of(op) for case in st.load(path)]
    assert cases, f"{op} needs cases in tests/st/{op}.json"
    results = [st.run(case, device) for case in cases]
    assert {r.case.name: r.problems for r in results if r.problems} == {}

    ran = [r for r in results if not r.skipped]
    unchecked = [r.case.name for r in ran if not (r.compared or r.case.message)]
    assert unchecked == [], "a case needs a golden, or the message of its failure"
    reached = {key for r in ran if r.compared and r.case.op.name == op for key in r.keys}
    assert set(devices.tiling_keys(device, op)) - reached == set(), "no case reaches these keys"


def test_every_case_file_is_named_after_an_op():
    found = {path for path in FOLDER.iterdir() if path.is_file()}
    assert found == {path for op in DEFINITIONS for path in files_of(op)}

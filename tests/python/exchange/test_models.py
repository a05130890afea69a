"""Spin's exhaustive checks of tests/model, and that each fails once a guard is taken away."""

import re
import subprocess
from pathlib import Path

import pytest

MODELS = Path(__file__).parents[2] / "model"


def first_error(folder, model, switches, optimise=False):
    """None if a complete search finds none."""

    def run(*command):
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run("spin", *(f"-D{switch}" for switch in switches.split()), "-a", MODELS / f"{model}.pml")
    run("gcc", "-Og" if optimise else "-O0", "-w", "-DSAFETY", "-DNOFAIR", "pan.c", "-o", "pan")
    report = run("./pan", "-m500000", "-w22", "-n")
    if error := re.search(r"^pan:1: (.*)", report, re.MULTILINE):
        return error[1]
    assert "errors: 0" in report, report
    assert not re.search("depth too small|not completed", report), report
    return None


@pytest.mark.parametrize(
    ("model", "switches"),
    [
        ("exchange", "RANKS=2 BLOCKS=2"),
        pytest.param("exchange", "RANKS=2 BLOCKS=2 APART", marks=pytest.mark.slow),
        ("exchange", "RANKS=3 BLOCKS=1"),
        ("rendezvous", "RANKS=3 ROUNDS=2"),
        ("rendezvous", "RANKS=2 ROUNDS=4"),
    ],
)
def test_the_protocol_holds(tmp_path, model, switches):
    assert first_error(tmp_path, model, switches, optimise=True) is None


@pytest.mark.parametrize(
    ("switch", "error"),
    [
        ("NO_SLOT_GUARD", r"assertion violated \(slots\."),
        ("ONE_MAILBOX", r"assertion violated \(mailbox\["),
        ("ONE_INBOX", r"assertion violated \(inbox\["),
        ("ONE_OUTBOX", r"assertion violated \(outbox\["),
        ("ONE_LANDING", r"assertion violated \(ll_landing\["),
        ("ROUTES_AT_ANY_TIME", r"assertion violated \((landing|(ll_)?combine_x)\."),
        ("NO_WAIT_FOR_ROUTES", r"assertion violated \(landing\."),
        ("PARTS_AT_ANY_TIME", r"assertion violated \(recv_x\."),
        ("NO_WAIT_FOR_PART", r"assertion violated \(late_rows\."),
        ("EXACT_FLAGS", "invalid end state"),  # A deadlock.
    ],
)
def test_the_exchange_needs_each_guard(tmp_path, switch, error):
    assert re.match(error, first_error(tmp_path, "exchange", f"RANKS=2 BLOCKS=1 {switch}") or "")


def test_the_rendezvous_needs_its_second_look(tmp_path):
    error = first_error(tmp_path, "rendezvous", "RANKS=2 ROUNDS=4 NO_SECOND_LOOK")
    assert re.match(r"assertion violated .*absent==left_out", error or "")

"""SPIN explores every interleaving of protocol.pml."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

MODEL = Path(__file__).with_name("protocol.pml")

pytestmark = pytest.mark.skipif(
    not shutil.which("spin") and os.environ.get("CI") != "true", reason="spin is not installed (apt-get install spin)"
)

pytestmark = pytest.mark.cpu_only


def explore(folder, attention, ffn, depth, busy, without=0):
    definitions = [f"-DA={attention}", f"-DF={ffn}", f"-DDEPTH={depth}", f"-DBUSY={busy}", f"-DWITHOUT={without}"]
    for command in (
        ["spin", *definitions, "-a", MODEL],
        ["gcc", "-O0" if without else "-O1", "-w", "-DSAFETY", "-DNOFAIR", "-o", "pan", "pan.c"],
        ["./pan", "-n", "-w22"],
    ):
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=200)
        assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


# At depth 2, rows between all pairs of ranks make tens of millions of states.
@pytest.mark.parametrize(("depth", "busy"), [(1, 2), (2, 1)])
@pytest.mark.parametrize(("attention", "ffn"), [(2, 1), (1, 2)])
def test_no_overwrite_stale_read_or_deadlock(tmp_path, attention, ffn, depth, busy):
    report = explore(tmp_path, attention, ffn, depth, busy)
    assert "errors: 0" in report, report
    assert "Search not completed" not in report and "too small" not in report, report


# At depth 1 the spare slot keeps a route until its reply has gone, so rule 3 matters from depth 2.
@pytest.mark.parametrize(("without", "depth"), [(1, 1), (1, 2), (2, 1), (2, 2), (3, 2), (4, 1), (4, 2)])
def test_it_fails_without_a_rule_or_the_spare_slot(tmp_path, without, depth):
    report = explore(tmp_path, 1, 2, depth, 1, without)
    assert "pan:1: assertion violated" in report, report

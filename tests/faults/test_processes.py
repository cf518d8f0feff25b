"""Faults that end a process, each in a launch of its own."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import rig as rigs

from afdep_jax.launch import visible_gpus

HERE = Path(__file__).resolve().parent
SOAK = HERE.parents[1] / "bench/soak.py"
ON_GPU = bool(visible_gpus())

pytestmark = [pytest.mark.cuda] * ON_GPU


def run(folder, script, *arguments, ranks=None, grace=2):
    launcher = ["-m", "afdep_jax.launch", "-n", str(ranks), "--grace", str(grace)] if ranks else []
    paths = [str(HERE.parent), *map(os.path.abspath, filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)))]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    environment |= {"XLA_FLAGS": "--xla_gpu_autotune_level=0 --xla_gpu_shard_autotuning=false"}
    environment |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} if ranks else {"JAX_PLATFORMS": "cpu"}
    command = [sys.executable, *launcher, script, *map(str, arguments)]
    options = {"cwd": folder, "env": environment, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, **options) as process:
        try:
            output, _ = process.communicate(timeout=200)
        finally:
            process.terminate()  # the launcher then ends its ranks
    print(output)
    return process.returncode, output


@pytest.mark.parametrize("ranks", [pytest.param(None, marks=pytest.mark.cpu_only), 2])
def test_an_uncaught_route_error_is_exit_status_1(tmp_path, ranks):
    status, output = run(tmp_path, HERE / "uncaught_route.py", ranks=ranks)
    assert status == 1
    assert "RouteError: attention rank 0, token 2 has expert id 12" in output


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    folder, named = tmp_path_factory.mktemp("deaths"), set(os.listdir("/dev/shm"))
    status, output = run(folder, HERE / "dying_ranks.py", folder, ranks=5, grace=90)
    found = {path.name: pickle.loads(path.read_bytes()) for path in folder.iterdir()}
    return found | {"status": status, "output": output, "left": set(os.listdir("/dev/shm")) - named}


@pytest.mark.parametrize(
    ("role", "rank", "victim", "survivors"), [("ffn", 1, 4, [0, 1, 2]), ("attention", 0, 0, [1, 2, 3])]
)
def test_a_dead_peer_is_named_within_5_s_and_there_is_no_partial_sum(reports, role, rank, victim, survivors):
    seen = [reports[f"{role}-{process}"] for process in survivors]
    rigs.assert_blame(seen, role, rank, "died")
    assert all(one.error_at - reports[f"{role}-death-{victim}"] < 5 for one in seen)
    rigs.assert_right(seen, 0, senders=1 + (role == "ffn"))
    rigs.assert_nan(seen, 1, rigs.LOST[role])


def test_a_peer_that_dies_while_the_exchange_opens(reports):
    for error, at in (reports["opening-1"], reports["opening-2"]):
        assert "process 3 died" in str(error) and at - reports["opening-death-3"] < 5


def test_the_survivors_make_a_new_exchange(reports):
    assert reports["recovered-1"] and reports["recovered-2"]


def test_the_launcher_names_the_first_to_die(reports):
    assert reports["status"] == (9 if ON_GPU else 137)
    assert "rank 4 failed" in reports["output"]


def test_a_crash_leaves_no_shared_memory(reports):
    assert reports["shared-1"] == reports["shared-2"] == 0
    assert not [name for name in reports["left"] if "afd" in name]


def test_a_short_soak(tmp_path):
    status, output = run(tmp_path, SOAK, "--exchanges=4000", "--settings=2", "--unroll=12", ranks=4 if ON_GPU else None)
    assert status == 0
    assert output.count(" 0 wrong rows") == (2 if ON_GPU else 1)


@pytest.mark.cpu_only
def test_the_soak_fails_on_a_wrong_output(tmp_path):
    flags = "--exchanges=100", "--settings=1", "--unroll=6", "--seed=2", "--attention-ranks=1", "--spoil"
    status, output = run(tmp_path, SOAK, *flags)
    assert status == 1 and "WRONG" in output

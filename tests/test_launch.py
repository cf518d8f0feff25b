"""The launcher, on CPU. Where it needs a GPU it is told that there is one, and given a stand-in for MPS."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

pytestmark = pytest.mark.cpu_only

LAUNCHER = ["-m", "afdep_jax.launch"]
WITH_ONE_GPU = [
    "-c",
    "import sys, afdep_jax.launch.__main__ as m; m.visible_gpus = lambda: ['a GPU']; sys.exit(m.main())",
]
PRELUDE = """
import json, os, subprocess, sys, time, pathlib, jax
rank = jax.process_index()
def note(name, pid=os.getpid()):
    pathlib.Path(f"{name}.draft").write_text(str(pid))
    os.rename(f"{name}.draft", f"{name}.pid")
"""
SLEEPERS = """
note(f"child{rank}", subprocess.Popen(["sleep", "100"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL).pid)
try:
    note(f"rank{rank}")
    time.sleep(100)
except KeyboardInterrupt:
    print("interrupted", rank)
    raise
"""
FAKE_MPS = """
import os, pathlib, sys, time
pipes = pathlib.Path(os.environ["CUDA_MPS_PIPE_DIRECTORY"])
if sys.argv[1:] == ["-f"]:
    if "MPS_IS_BROKEN" in os.environ:
        sys.exit("no driver here")
    pathlib.Path("mps.pid").write_text(str(os.getpid()))
    (pipes / "control").touch()
    while not pathlib.Path("mps.commands").exists():
        time.sleep(0.02)
else:
    pathlib.Path("mps.commands").write_text(sys.stdin.read())
"""


class Launches:
    def __init__(self, folder, environment):
        self.folder, self.processes = folder, []
        (folder / "tmp").mkdir()
        self.environment = environment | {"TMPDIR": str(folder / "tmp")}

    def start(self, script, *args, options=("-n", "2"), launcher=LAUNCHER):
        (self.folder / "script.py").write_text(PRELUDE + textwrap.dedent(script))
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        command = [sys.executable, *launcher, *options, "script.py", *args]
        self.processes.append(subprocess.Popen(command, cwd=self.folder, env=self.environment, text=True, **pipes))
        return self.processes[-1]

    def run(self, *args, stdin="", **kwargs):
        process = self.start(*args, **kwargs)
        out, err = process.communicate(stdin, timeout=90)
        return process.returncode, out, err

    def install_mps(self):
        control = self.folder / "nvidia-cuda-mps-control"
        control.write_text(f"#!{sys.executable}{FAKE_MPS}")
        control.chmod(0o755)
        self.environment["PATH"] = f"{self.folder}{os.pathsep}{self.environment['PATH']}"

    def pids(self):
        return [int(path.read_text()) for path in self.folder.glob("*.pid")]

    def assert_nothing_is_left(self, started):
        assert len(self.pids()) == started
        wait_until(lambda: not any(map(is_running, self.pids())), 10)
        wait_until(lambda: not list((self.folder / "tmp").iterdir()), 10)


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] not in "ZX"
    except (FileNotFoundError, ProcessLookupError):
        return False


@pytest.fixture
def launches(tmp_path, cpu_environment):
    launches = Launches(tmp_path, cpu_environment)
    yield launches
    for process in launches.processes:
        process.kill()
        process.wait()
    for pid in filter(is_running, launches.pids()):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def test_each_rank_runs_the_script_as_python_would(launches):
    (launches.folder / "neighbour.py").write_text("VALUE = 5")
    script = """
        import neighbour
        print(json.dumps([rank, jax.device_count(), __name__, sys.argv, neighbour.VALUE, sys.stdin.read()]))
        print("complaint", rank, file=sys.stderr)
        time.sleep(rank)  # longer than the grace, which is only for failures
        note(f"rank{rank}")
        sys.exit(0)
    """
    args = ["--", "-n", "7", "--help", "two words"]
    status, out, err = launches.run(script, *args, options=["-n", "2", "--grace", "0.1"], stdin="typed")
    assert status == 0, err
    reports = sorted(json.loads(line) for line in out.splitlines() if line.startswith(("[0, ", "[1, ")))
    assert reports == [[rank, 2, "__main__", ["script.py", *args], 5, ["typed", ""][rank]] for rank in range(2)]
    assert "complaint 0\n" in err and "complaint 1\n" in err
    launches.assert_nothing_is_left(2)


@pytest.mark.parametrize(
    ("options", "message"),
    [([], "required: -n"), (["-n", "0"], "-n must be from 1 to 128, got 0"), (["-n", "1", "no.py"], "no file no.py")],
)
def test_bad_arguments(launches, options, message):
    status, _, err = launches.run("", options=options)
    assert status == 2 and message in err


@pytest.mark.parametrize(
    ("rank", "failure", "status", "cause"),
    [
        (1, "raise KeyError('lost')", 1, "KeyError: 'lost'"),
        (0, "sys.exit(7)", 7, "exit status 7"),
        (1, "os.kill(os.getpid(), 9)", 137, "killed by signal 9"),
    ],
)
def test_a_failing_rank_ends_the_others(launches, rank, failure, status, cause):
    script = f"""
if rank == {rank}:
    while not os.path.exists("rank{1 - rank}.pid"):
        time.sleep(0.02)
    {failure}
{SLEEPERS}"""
    result, _, err = launches.run(script, options=["-n", "2", "--grace", "0.1"])
    assert result == status and f"afdep_jax.launch: rank {rank} failed: {cause}" in err
    assert ("Traceback" in err) == failure.startswith("raise")
    launches.assert_nothing_is_left(2)


def test_the_first_cause_is_reported_rather_than_a_peers_error(launches):
    script = """
        import afdep_jax as afd
        if rank == 0:
            raise afd.PeerError("the other one failed")
        time.sleep(0.5)
        sys.exit("out of tea")
    """
    status, _, err = launches.run(script, options=["-n", "2", "--grace", "30"])
    assert status == 1 and "rank 1 failed: out of tea" in err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["ctrl_c", "term"])
def test_signals_are_passed_on(launches, number):
    process = launches.start(SLEEPERS)
    wait_until(lambda: len(launches.pids()) == 4)
    process.send_signal(number)
    out, err = process.communicate(timeout=30)
    assert process.returncode == 128 + number and "Traceback" not in err
    assert out.count("interrupted") == (2 if number == signal.SIGINT else 0)
    launches.assert_nothing_is_left(4)


def test_ranks_and_mps_do_not_outlive_a_killed_launcher(launches):
    launches.install_mps()
    process = launches.start("note(f'rank{rank}'); time.sleep(100)", launcher=WITH_ONE_GPU)
    wait_until(lambda: len(launches.pids()) == 3)
    process.kill()
    wait_until(lambda: not any(map(is_running, launches.pids())), 10)


SHOW_MPS = """
    pipes = os.environ.get("CUDA_MPS_PIPE_DIRECTORY")
    private = pipes and os.stat(pipes).st_mode & 0o077 == 0 and os.path.exists(pipes + "/control")
    print("MPS", private, os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE"), os.environ.get("CUDA_VISIBLE_DEVICES"))
"""


def test_ranks_that_outnumber_the_gpus_get_a_private_mps_daemon(launches):
    launches.install_mps()
    launches.environment["CUDA_VISIBLE_DEVICES"] = "3"
    status, out, err = launches.run(SHOW_MPS, launcher=WITH_ONE_GPU)
    assert status == 0 and out.count("MPS True false None") == 2, err
    assert (launches.folder / "mps.commands").read_text() == "quit\n"
    launches.assert_nothing_is_left(1)


def test_a_rank_with_its_own_gpu_needs_no_mps(launches):
    launches.install_mps()
    status, out, err = launches.run(SHOW_MPS, options=["-n", "1"], launcher=WITH_ONE_GPU)
    assert status == 0 and "MPS None" in out, err
    launches.assert_nothing_is_left(0)


def test_without_mps_it_warns_and_goes_on(launches):
    launches.environment["PATH"] = str(launches.folder)
    status, out, err = launches.run(SHOW_MPS, launcher=WITH_ONE_GPU)
    assert status == 0 and out.count("MPS None false") == 2
    assert "nvidia-cuda-mps-control is not on PATH" in err


def test_a_daemon_that_does_not_start_is_an_error(launches):
    launches.install_mps()
    launches.environment["MPS_IS_BROKEN"] = "1"
    status, _, err = launches.run("note(f'rank{rank}')", launcher=WITH_ONE_GPU)
    assert status == 1 and "the MPS daemon did not start: no driver here" in err
    launches.assert_nothing_is_left(0)

"""Runs a script with one process for each rank, under jax.distributed on this host.

Each rank gets one GPU, or one CPU device if there are none. Ranks that outnumber the GPUs share them through MPS.
"""

import argparse
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from afdep_jax import _internals, _settings
from afdep_jax.launch import _children, _mps, visible_gpus

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m afdep_jax.launch", description=__doc__)
    parser.add_argument("-n", "--ranks", type=int, required=True, metavar="N", help="the number of processes")
    parser.add_argument(
        "--grace",
        type=float,
        default=2,
        metavar="SECONDS",
        help="how long the other ranks may go on after one has failed, or after Ctrl-C (default: %(default)s)",
    )
    parser.add_argument("script", help="the Python file to run")
    parser.add_argument("args", nargs=argparse.REMAINDER, help="its arguments")
    arguments = parser.parse_args()
    if not 1 <= arguments.ranks <= 128:
        parser.error(f"-n must be from 1 to 128, got {arguments.ranks}")
    if not Path(arguments.script).is_file():
        parser.error(f"there is no file {arguments.script}")
    # argparse drops a "--" from the script's own arguments.
    extra = len(arguments.args) + (sys.argv[-len(arguments.args) - 1] == "--")
    arguments.args = sys.argv[len(sys.argv) - extra :]
    return arguments


class Job:
    """The ranks' processes. A rank that fails leaves a report in `folder`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.processes: list[subprocess.Popen[bytes]] = []
        self.failures: dict[int, tuple[int, str]] = {}  # exit status and cause, in the order seen
        self.signal = 0
        self.service: Any = None

    def start(self, arguments: argparse.Namespace, gpus: int, environment: dict[str, str]) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        for rank in range(arguments.ranks):
            setup = {
                "address": address,
                "ranks": arguments.ranks,
                "rank": rank,
                "gpu": rank % gpus if gpus else None,
                "report": str(self.folder / f"{rank}.json"),
            }
            command = [sys.executable, "-m", "afdep_jax.launch._rank", json.dumps(setup), arguments.script]
            stdin = subprocess.DEVNULL if rank else None
            self.processes.append(_children.start([*command, *arguments.args], env=environment, stdin=stdin))
        # Here rather than in rank 0, whose exit would then abort the others. One rank may finish long before another.
        self.service = _internals.start_coordination_service(address, arguments.ranks, _settings.MAX_TIMEOUT)

    def pass_on(self, number: int, frame: object) -> None:
        self.signal = number
        for process in self.processes:
            process.send_signal(number)

    def running(self) -> bool:
        """Whether a rank is still at work. Notes those that have failed."""
        for rank, process in enumerate(self.processes):
            status, report = process.poll(), self.folder / f"{rank}.json"
            if report.exists():
                self.failures.setdefault(rank, tuple(json.loads(report.read_text())))
            elif status and status < 0:
                self.failures.setdefault(
                    rank, (128 - status, f"killed by signal {-status} ({signal.strsignal(-status)})")
                )
            elif status:
                self.failures.setdefault(rank, (status, f"exit status {status}"))
        return any(p.returncode is None and rank not in self.failures for rank, p in enumerate(self.processes))

    def wait(self, grace: float) -> int:
        while self.running() and not self.failures and not self.signal:
            time.sleep(0.02)
        deadline = time.monotonic() + grace
        while self.running() and time.monotonic() < deadline:
            time.sleep(0.02)
        if self.signal:
            return 128 + self.signal
        if not self.failures:
            return 0
        # A PeerError only says that another rank failed first.
        rank, (status, cause) = min(self.failures.items(), key=lambda item: item[1][1].startswith("PeerError"))
        print(f"afdep_jax.launch: rank {rank} failed: {cause}", file=sys.stderr)
        return status

    def stop(self) -> None:
        _children.stop(self.processes)
        if self.service:
            self.service.shutdown()


def main() -> int:
    arguments = parse_arguments()
    gpus = len(visible_gpus())
    environment = dict(os.environ)
    if environment.keys() & {"grpc_proxy", "https_proxy", "http_proxy"}:  # gRPC would use them for loopback too
        environment["no_grpc_proxy"] = "127.0.0.1"
    with contextlib.ExitStack() as stack:
        job = Job(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="afdep_jax-"))))
        for number in STOP_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # respect nohup
                signal.signal(number, job.pass_on)
        if not gpus:
            environment["JAX_PLATFORMS"] = environment.get("JAX_PLATFORMS") or "cpu"
        elif arguments.ranks > gpus:
            environment.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
            environment = stack.enter_context(_mps.daemon(job.folder, environment))
        stack.callback(job.stop)
        job.start(arguments, gpus, environment)
        return job.wait(arguments.grace)


if __name__ == "__main__":
    sys.exit(main())

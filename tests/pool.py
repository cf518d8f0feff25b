"""Long-lived rank processes that run the functions they are sent, since a launch costs more than most tests.

    results = pool.run(function, *args, **kwargs)    # one for each process, in rank order

The function must be at the top level of a module, and its arguments and result must pickle. Every process runs it, so
every process constructs each Exchange; one with no device in it gets `roles == ()`. If it raises in any process, the
test fails with their tracebacks, and the next call starts new processes.
"""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import Connection, wait
from pathlib import Path

import jax
import pytest

RANKS = 6
START_SECONDS = 120
DEADLINE_SECONDS = 90
STRAGGLER_SECONDS = 5  # how long the others get to say what they saw, once one process has failed


class InProcess:
    """The same interface, in the test's own process, on virtual CPU devices."""

    on_gpu = False
    ranks = 128

    def run(self, function, *args, deadline=None, **kwargs):
        return [function(*args, **kwargs)]


class Pool:
    """A process for each of `ranks`, from the launcher. With `launched=False`, one process that has all the GPUs."""

    def __init__(self, on_gpu, ranks=RANKS, launched=True):
        self.on_gpu, self.ranks, self._launched = on_gpu, ranks, launched
        self._connections = []
        self._resources = contextlib.ExitStack()

    def run(self, function, *args, deadline=DEADLINE_SECONDS, **kwargs):
        __tracebackhide__ = True
        try:
            if not self._connections:
                self._start()
            printed = self._log.stat().st_size
            for connection in self._connections:
                connection.send(sys.path)
                connection.send((function, args, kwargs))
            results, errors = self._collect(deadline)
            print(self._log.read_bytes()[printed:].decode(errors="replace"), end="")
            if errors:
                pytest.fail("\n".join(f"Process {rank}: {error}" for rank, error in errors.items()), pytrace=False)
        except BaseException:
            self.stop()
            raise
        return [results[rank] for rank in sorted(results)]

    def stop(self):
        self._resources.close()
        self._connections = []

    def _start(self):
        folder = Path(self._resources.enter_context(tempfile.TemporaryDirectory(prefix="pool-")))
        self._log, address = folder / "log", str(folder / "socket")
        server = self._resources.enter_context(socket.create_server(address, family=socket.AF_UNIX))
        server.settimeout(0.1)
        launcher = ["-m", "afdep_jax.launch", "-n", str(self.ranks)] if self._launched else []
        with self._log.open("wb") as log:
            process = subprocess.Popen(
                [sys.executable, *launcher, __file__, address],
                cwd=folder,
                env=self._environment(),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self._resources.callback(_end, process)
        connections, deadline = {}, time.monotonic() + START_SECONDS
        while len(connections) < (self.ranks if self._launched else 1):
            if process.poll() is not None or time.monotonic() > deadline:
                pytest.fail(f"The pool did not start:\n{self._log.read_text(errors='replace')}", pytrace=False)
            with contextlib.suppress(TimeoutError):
                connection = self._resources.enter_context(Connection(server.accept()[0].detach()))
                rank, platform = connection.recv()
                assert platform == ("gpu" if self.on_gpu else "cpu")
                connections[rank] = connection
        self._connections = [connections[rank] for rank in sorted(connections)]

    def _environment(self):
        if not self.on_gpu:
            return os.environ | {"JAX_PLATFORMS": "cpu"}
        # Autotuning only slows these programs' compiles. And short programs should be captured in graphs too.
        flags = "--xla_gpu_autotune_level=0 --xla_gpu_shard_autotuning=false --xla_gpu_graph_min_graph_size=1"
        flags = f"{flags} {os.environ.get('XLA_FLAGS', '')}".strip()
        return os.environ | {"XLA_FLAGS": flags, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}

    def _collect(self, seconds):
        waiting = {connection: rank for rank, connection in enumerate(self._connections)}
        results, errors, deadline = {}, {}, time.monotonic() + seconds
        while waiting and (ready := wait(list(waiting), max(0, deadline - time.monotonic()))):
            for connection in ready:
                try:
                    succeeded, value = connection.recv()
                except (EOFError, ConnectionError):
                    succeeded, value = False, "it died"
                (results if succeeded else errors)[waiting.pop(connection)] = value
            if errors:
                deadline = min(deadline, time.monotonic() + STRAGGLER_SECONDS)
        return results, errors | dict.fromkeys(waiting.values(), "no answer by the deadline")


def _end(process):
    """Idle ranks have left by themselves, on seeing their connections close."""
    for signal_it, seconds in ((lambda: None, 5), (process.terminate, 30), (process.kill, None)):
        signal_it()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(seconds)


def _serve(address):
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(address)
        connection = Connection(client.detach())
    connection.send((jax.process_index(), jax.default_backend()))
    while True:
        try:
            sys.path[:] = connection.recv()
        except (EOFError, ConnectionError):
            return
        try:
            function, args, kwargs = connection.recv()
            connection.send((True, function(*args, **kwargs)))
        except BaseException:
            connection.send((False, traceback.format_exc()))


if __name__ == "__main__":
    _serve(sys.argv[1])

"""Child processes that never outlive the launcher."""

import contextlib
import ctypes
import os
import signal
import subprocess
import time
from typing import Any

PR_SET_PDEATHSIG = 1
TERM_SECONDS = 3


def start(command: list[str], last_signal: int = signal.SIGKILL, **options: Any) -> subprocess.Popen[bytes]:
    """In a session of its own, so that it hears Ctrl-C once, and its own children can be found.

    It gets `last_signal` if the launcher is killed.
    """
    prctl = ctypes.CDLL(None).prctl
    return subprocess.Popen(
        command,
        start_new_session=True,
        preexec_fn=lambda: prctl(PR_SET_PDEATHSIG, int(last_signal)),
        **options,
    )


def stop(processes: list[subprocess.Popen[bytes]]) -> None:
    """Ends the processes and whatever they started."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        for process in processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, number)
        deadline = time.monotonic() + TERM_SECONDS
        for process in processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(deadline - time.monotonic())

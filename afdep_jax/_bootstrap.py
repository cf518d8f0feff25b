"""How processes talk before there are windows: through the store of `jax.distributed`."""

import builtins
import contextlib
import itertools
import json
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax

from afdep_jax import _internals
from afdep_jax._errors import ExchangeError

PATIENCE_SECONDS = 600
_POLL_MS = 500  # Ctrl-C is heard between polls

_gathers = itertools.count()


def gather(
    value: Any, key: str | None = None, processes: Sequence[int] | None = None, pids: dict[int, int] | None = None
) -> list[Any]:
    """Posts a JSON value, and waits for that of each of `processes` (by default, of all), or for its pid to end."""
    store, text = _internals.store(), json.dumps(value)
    if store is None:
        return [json.loads(text)]
    key = key or f"gather {next(_gathers)}"
    store.key_value_set(f"afdep_jax/{key}/{_internals.process_id()}", text)
    deadline = time.monotonic() + PATIENCE_SECONDS
    everyone = range(_internals.process_count()) if processes is None else processes
    return [json.loads(_await(store, key, process, (pids or {}).get(process), deadline)) for process in everyone]


@contextlib.contextmanager
def sharing_errors(key: str) -> Iterator[None]:
    """Posts an exception, so that processes that wait in `together` raise it too."""
    try:
        yield
    except Exception as error:
        gather(_error_post(error), key, [])
        raise


def together(key: str, processes: Sequence[int], step: Callable[[], Any], pids: dict[int, int]) -> dict[int, Any]:
    """Each process's result of `step`. If it raises in one process, it raises in all."""
    try:
        result = step()
    except Exception as error:
        # The others' steps may still need what this process is about to free, and would fail for the wrong reason.
        gather(_error_post(error), key, processes, pids)
        raise
    posts = dict(zip(processes, gather({"result": result}, key, processes, pids), strict=True))
    for process, post in posts.items():
        if "error" in post:
            name, message = post["error"]
            kind = getattr(builtins, name) if name in ("ValueError", "TypeError") else ExchangeError
            raise kind(f"in process {process}: {message}")
    return {process: post["result"] for process, post in posts.items()}


def is_running(pid: int) -> bool:
    try:
        status = Path(f"/proc/{pid}/stat").read_bytes()
    except (FileNotFoundError, ProcessLookupError):
        return False
    return status.rpartition(b") ")[2][:1] not in (b"Z", b"X")


def _error_post(error: Exception) -> dict[str, list[str]]:
    return {"error": [type(error).__name__, str(error)]}


def _await(store: Any, key: str, process: int, pid: int | None, deadline: float) -> str:
    while time.monotonic() < deadline:
        died = pid is not None and not is_running(pid)  # before the look, since it may have posted first
        try:
            return store.blocking_key_value_get(f"afdep_jax/{key}/{process}", _POLL_MS)
        except jax.errors.JaxRuntimeError as error:
            if "DEADLINE_EXCEEDED" not in str(error):
                raise
        if died:
            raise ExchangeError(f"process {process} died before it reached '{key}'")
    raise ExchangeError(
        f"process {process} did not reach '{key}' within {PATIENCE_SECONDS} s. "
        "Every process must construct every Exchange, in the same order"
    )

"""What runs in each rank's process: it joins jax.distributed, and then runs the user's script."""

import io
import json
import os
import runpy
import sys
import traceback
from pathlib import Path
from typing import Any, NoReturn

import jax

from afdep_jax import _exchange, _internals
from afdep_jax.launch._envoy import publish


def join(setup: dict[str, Any]) -> None:
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow the launcher's SIGTERM
    jax.distributed.initialize(
        setup["address"],
        setup["ranks"],
        setup["rank"],
        local_device_ids=setup["gpu"],
        cluster_detection_method="deactivate",
        coordinator_bind_address="127.0.0.1:0",  # rank 0 insists on a service of its own, which no one uses
    )
    _internals.pin_gloo(setup["own_ip"])


def fail(setup: dict[str, Any], error: BaseException) -> NoReturn:
    """Leaves without jax.distributed's shutdown, which would wait for the other ranks."""
    status, cause = 1, f"{type(error).__name__}: {error}"
    if isinstance(error, SystemExit) and isinstance(error.code, int):
        status, cause = error.code % 256 or 1, f"exit status {error.code}"
    elif isinstance(error, SystemExit):
        cause = str(error.code)
    elif not isinstance(error, KeyboardInterrupt):
        sys.stderr.write(f"In rank {setup['rank']}:\n{''.join(traceback.format_exception(error))}")
    try:
        _exchange.close_all(error)
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        publish(Path(setup["report"]), [status, cause])
        os._exit(status)


def main() -> None:
    setup, sys.argv = json.loads(sys.argv[1]), sys.argv[2:]
    sys.path[0] = str(Path(sys.argv[0]).resolve().parent)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # whole lines, so that ranks do not cut into each other's
            stream.reconfigure(line_buffering=True, write_through=False)
    try:
        join(setup)
        runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as error:
        if error.code:
            fail(setup, error)
    except BaseException as error:
        fail(setup, error)


if __name__ == "__main__":
    main()

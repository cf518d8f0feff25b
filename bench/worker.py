"""One rank of one set of processes: measures the cells of a job file, which runner.py writes.

Rank 0 appends a line of JSON to the job's result file after each step, so a crash loses only that step.
"""

import importlib.metadata
import json
import platform
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import measure
from options import Options

type Cells = list[tuple[Options, int]]


def _machine() -> dict[str, Any]:
    device = jax.local_devices()[0]
    packages = {name: importlib.metadata.version(name) for name in ("jax", "jaxlib", "numpy")}
    runtime = " ".join(device.client.platform_version.split())
    return {
        "platform": device.platform,
        "device": device.device_kind,
        "versions": {"python": platform.python_version(), **packages, "runtime": runtime},
    }


def _xla_results(cells: Cells) -> Iterator[dict[str, Any]]:
    import xla_arm

    if not cells[0][0].hosts:
        jax.config.update("jax_num_cpu_devices", cells[0][0].ranks)
    yield {"setup": _machine()}
    for options, tokens in cells:
        yield {"cell": measure.measure(xla_arm.rank(options), options, tokens)}


def _library_results(cells: Cells, with_copy_rate: bool) -> Iterator[dict[str, Any]]:
    import library_arm

    library_arm.meshes(cells[0][0])  # It may make the devices, so nothing else may touch them first.
    yield {"setup": _machine() | library_arm.source()}
    for options, tokens in cells:
        with library_arm.connect(options, tokens) as (rank, facts):
            cell = measure.measure(rank, options, tokens) | facts
            if options.hosts and "errors" not in cell:
                cell |= library_arm.network(rank, options, cell["iterations"])
            yield {"cell": cell}
    if with_copy_rate:
        with library_arm.connect(*cells[0]) as (rank, _):
            yield {"copy_rate": library_arm.copy_rate(rank)}


def main(job_file: str) -> None:
    job = json.loads(Path(job_file).read_text())
    cells = [(Options(**options), tokens) for options, tokens in job["cells"]]
    library = cells[0][0].uses_library
    for result in _library_results(cells, job["copy_rate"]) if library else _xla_results(cells):
        if jax.process_index() == 0:
            with open(job["results"], "a") as file:
                file.write(json.dumps(result) + "\n")


if __name__ == "__main__":
    main(sys.argv[1])

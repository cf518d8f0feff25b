"""The stored record of a screen, and the statistics in it.

Version 1. T is a string where it is a key, as JSON requires. Fields are only ever added within a version, and an
option that a record lacks had its default.

    version, created, hardware, versions, shared_gpu, tokens
    passthrough     the flags that every arm starts from
    arms[name]      label, options, checkout; for the library also library_path, native_source_sha256,
                    python_source_sha256, window_bytes (by role), num_sms, shares_gpu, and copy_rate on one
                    host or transport across hosts
    processes[]     one a repeat: order, median_us[arm][T], native_source_sha256[arm], and
                    cells[arm][T] (blocks_us, round_trips, iterations, xla_kernels; for the library across hosts also
                    bare_us, bare_blocks_us and wire_bytes, which is one round trip's over all ranks)
    table[]         one a T: tokens, and by arm median_us, paired_change_pct (one a repeat, against the first
                    arm), geomean_change_pct, repeats_faster; for the library also bytes, gb_s and floor_us;
                    across hosts also bare_us and wire_bytes, and if an arm has the same options on one host,
                    single_host_us, bound_us and bound_share
    failures[]      arm, repeat, error
    refused         null, or why the screen is void; its table is then empty
"""

import dataclasses
import datetime
import json
import os
import platform
import re
import statistics
from pathlib import Path
from typing import Any

import arms
import floor
from arms import Arm
from options import Options, UsageError
from runner import Run

VERSION = 1
BARE_SLACK = 1.5  # The bound across hosts is this many times bare puts, plus the time on one host.
CELL_KEYS = ("blocks_us", "round_trips", "iterations", "xla_kernels", "bare_us", "bare_blocks_us", "wire_bytes")
type Record = dict[str, Any]


def header(gpus: int) -> Record:
    """What every stored result starts with."""
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return {
        "version": VERSION,
        "created": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "hardware": {"cpu": model[1] if model else platform.machine(), "cores": cores, "gpus": gpus},
        "versions": {},
    }


def note_machine(record: Record, run: Run) -> None:
    """Adds what only a process with a JAX backend can know."""
    if run.setup and not record["versions"]:
        record["versions"] = run.setup["versions"]
        record["hardware"] |= {key: run.setup[key] for key in ("platform", "device")}


def new(screened: list[Arm], tokens: list[int], passthrough: list[str], gpus: int) -> Record:
    return header(gpus) | {
        "shared_gpu": any(0 < gpus < arm.options.ranks for arm in screened),
        "tokens": tokens,
        "passthrough": passthrough,
        "arms": {
            arm.name: {
                "label": arm.label,
                "options": dataclasses.asdict(arm.options),
                "checkout": arm.checkout and str(arm.checkout),
            }
            for arm in screened
        },
        "processes": [],
        "table": [],
        "failures": [],
        "refused": None,
    }


def start_repeat(record: Record) -> list[str]:
    """Opens the next repeat and returns its arms, rotated so that none always runs on a cold machine."""
    names = list(record["arms"])
    first = len(record["processes"]) % len(names)
    failed = {failure["arm"] for failure in record["failures"]}
    order = [name for name in names[first:] + names[:first] if name not in failed]
    record["processes"].append({"order": order, "median_us": {}, "native_source_sha256": {}, "cells": {}})
    return order


def add(record: Record, name: str, run: Run) -> None:
    """Adds one arm's run to the open repeat."""
    process, arm = record["processes"][-1], record["arms"][name]
    note_machine(record, run)
    errors = [run.error] if run.error else []
    medians, cells = {}, {}
    for tokens, cell in zip(record["tokens"], run.cells, strict=False):
        arm |= {key: cell[key] for key in ("window_bytes", "num_sms", "shares_gpu", "transport") if key in cell}
        if "errors" in cell:
            errors += [f"T={tokens}: {error}" for error in cell["errors"]]
            continue
        medians[str(tokens)] = cell["median_us"]
        cells[str(tokens)] = {key: cell[key] for key in CELL_KEYS if key in cell}
    process["median_us"][name], process["cells"][name] = medians, cells
    process["native_source_sha256"][name] = run.setup.get("native_source_sha256")
    if errors:
        repeat = len(record["processes"]) - 1
        record["failures"].append({"arm": name, "repeat": repeat, "error": "\n".join(errors)})
    if run.copy_rate:
        arm["copy_rate"] = run.copy_rate
    try:
        _check_sources(record, name, run)
    except UsageError as error:
        record["refused"] = str(error)
    record["table"] = [] if record["refused"] else [_row(record, tokens) for tokens in record["tokens"]]


def _check_sources(record: Record, name: str, run: Run) -> None:
    if "library_path" not in run.setup:
        return
    for key in ("native_source_sha256", "python_source_sha256", "library_path"):
        if record["arms"][name].setdefault(key, run.setup[key]) != run.setup[key]:
            raise UsageError(f"the code of arm {name!r} changed between repeats")
    identities = {}
    for other, arm in record["arms"].items():
        if "num_sms" in arm:  # Only a running exchange knows what the default is.
            options = Options(**arm["options"] | {"num_sms": arm["num_sms"]})
            code = arm["native_source_sha256"], arm["python_source_sha256"]
            identities[other] = arms.identity(options, code, record["hardware"]["gpus"] > 0)
    arms.refuse_twins(identities)


def _row(record: Record, tokens: int) -> dict[str, Any]:
    def times(name: str) -> list[float | None]:
        return [process["median_us"].get(name, {}).get(str(tokens)) for process in record["processes"]]

    row: dict[str, Any] = {"tokens": tokens}
    control = times(next(iter(record["arms"])))
    for name, arm in record["arms"].items():
        if not (finished := [us for us in times(name) if us]):
            continue
        # Pairing within a repeat cancels the machine's drift from one repeat to the next.
        ratios = [us / base for us, base in zip(times(name), control, strict=True) if us and base]
        row[name] = entry = {
            "median_us": (median := statistics.median(finished)),
            "paired_change_pct": [100 * (ratio - 1) for ratio in ratios],
            "geomean_change_pct": 100 * (statistics.geometric_mean(ratios) - 1) if ratios else None,
            "repeats_faster": sum(ratio < 1 for ratio in ratios),
        }
        if (options := Options(**arm["options"])).uses_library:
            entry |= floor.figures(options, tokens, median, arm.get("copy_rate"))
    for name in row.keys() - {"tokens"}:
        row[name] |= _network(record, row, name)
    return row


def single_host_arm(record: Record, name: str) -> str | None:
    """The arm that runs what `name` runs, but on one host."""

    def identity(arm: dict[str, Any], options: Options) -> tuple[Any, ...]:
        return arms.identity(options, arm["checkout"], record["hardware"]["gpus"] > 0)

    wanted = identity(record["arms"][name], Options(**record["arms"][name]["options"]).on_one_host)
    same = (other for other, arm in record["arms"].items() if identity(arm, Options(**arm["options"])) == wanted)
    return next(same, None)


def _network(record: Record, row: dict[str, Any], name: str) -> dict[str, Any]:
    cells = [process["cells"].get(name, {}).get(str(row["tokens"]), {}) for process in record["processes"]]
    if not (cells := [cell for cell in cells if "bare_us" in cell]):
        return {}
    entry = {"bare_us": statistics.median(cell["bare_us"] for cell in cells), "wire_bytes": cells[0]["wire_bytes"]}
    if single := row.get(single_host_arm(record, name) or ""):
        bound = BARE_SLACK * entry["bare_us"] + single["median_us"]
        entry |= {"single_host_us": single["median_us"], "bound_us": bound}
        entry["bound_share"] = row[name]["median_us"] / bound
    return entry


def read(path: Path) -> Record:
    """A stored screen, whole."""
    try:
        record = json.loads(path.read_text())
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {path}: {error}") from None
    if not isinstance(record, dict) or not record.keys() >= {"version", "arms", "table"}:
        raise UsageError(f"{path} is not the record of a screen")
    if record["version"] != VERSION:
        raise UsageError(f"{path} has version {record['version']}, and this code reads version {VERSION}")
    return record


def write(record: Record, path: Path) -> None:
    """Replaces the file in one step, so that an interrupt never leaves half a record."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(path.name + ".part")
    draft.write_text(json.dumps(record, indent=1) + "\n")
    draft.replace(path)

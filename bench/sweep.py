"""Looks for cliffs: varies one thing at a time from a base shape, and holds each cell against a bound.

The bound is 1.5 x (8 us + the cell's bytes at the measured copy rate); a ratio above 1 is a cliff. The 8 us
are a GPU's, so on CPU only the large cells mean much. Cells with the same ranks run in one set of processes.
"""

import argparse
import dataclasses
import sys
from typing import Any

import floor
import options
import record as records
import report
import runner
from options import Options
from tqdm import tqdm

SLACK, FIXED_US = 1.5, 8.0
BASE_TOKENS = [3, 50, 300, 1000, 8192]
VARIED_TOKENS = [3, 50, 1000]
VARIATIONS: dict[str, dict[str, Any]] = {
    "base": {},
    **{f"hidden-{n}": {"hidden": n} for n in (1024, 2880, 4096, 7168)},
    **{f"experts-{n}": {"experts": n} for n in (32, 384)},
    **{f"top-k-{n}": {"top_k": n} for n in (2, 16)},
    "token": {"layout": "token"},
    "token-4096": {"layout": "token", "hidden": 4096},
    "fp8": {"payload": "fp8"},
    "fp8-given": {"payload": "fp8", "prequantized": True},
    "other-reply": {"other_reply": True},
    "skew": {"routing": "skew"},
    "receive-8192": {"receive_tokens": 8192},
    **{f"{a}A{f}F": {"attention_ranks": a, "ffn_ranks": f} for a, f in ((3, 1), (1, 3), (5, 1), (4, 4))},
    "same-mesh": {"same_mesh": True, "attention_ranks": 1},
}
type Cell = tuple[str, Options, int]


def plan(base: Options, only: list[str] | None, tokens: list[int] | None) -> dict[str, list[Cell]]:
    """The cells whose names start with any of `only`, by their layout of ranks."""
    starts = tuple(start.lower() for start in only or [""])
    for start in starts:
        if not any(name.lower().startswith(start) for name in VARIATIONS):
            raise options.UsageError(f"--only {start} matches none of {', '.join(VARIATIONS)}")
    sets: dict[str, list[Cell]] = {}
    for name, overrides in VARIATIONS.items():
        if name.lower().startswith(starts):
            for count in tokens or (VARIED_TOKENS if overrides else BASE_TOKENS):
                try:
                    varied = base.resolve(overrides, [count])
                except options.UsageError as error:
                    raise options.UsageError(f"{name}: {error}") from None
                sets.setdefault(report.ranks(varied), []).append((name, varied, count))
    return sets


def _entry(cell: Cell, result: dict[str, Any], copy_rate: dict[str, float] | None) -> dict[str, Any]:
    name, varied, tokens = cell
    entry = {"name": name, "tokens": tokens, "options": dataclasses.asdict(varied), **result}
    if "median_us" in result:
        entry |= floor.figures(varied, tokens, result["median_us"], copy_rate)
    if entry.get("floor_us"):
        entry["bound_us"] = SLACK * (FIXED_US + entry["floor_us"])
        entry["ratio"] = entry["median_us"] / entry["bound_us"]
    return entry


def _table(entries: list[dict[str, Any]]) -> str:
    rows = [["cell", "T", "us", "MB", "GB/s", "bound us", "ratio", ""]]
    for entry in entries:
        figures = [entry.get("median_us"), entry.get("bytes", 0) / 1e6 or None, entry.get("gb_s")]
        verdict = "WRONG" if "errors" in entry else "cliff" if entry.get("ratio", 0) > 1 else ""
        bound, ratio = report.number(entry.get("bound_us")), report.number(entry.get("ratio"), ".2f")
        rows.append([entry["name"], str(entry["tokens"]), *map(report.number, figures), bound, ratio, verdict])
    return report.columns(rows, left=1)


def _run_set(record: records.Record, ranks: str, cells: list[Cell], bar: Any) -> str:
    """Adds one set of processes to the record, and returns its part of the report."""
    run = runner.run([cell[1:] for cell in cells], copy_rate=True, on_cell=bar.update)
    entries = [_entry(cell, result, run.copy_rate) for cell, result in zip(cells, run.cells, strict=False)]
    errors = [f"{e['name']}, T={e['tokens']}: {error}" for e in entries for error in e.get("errors", [])]
    errors += [run.error] if run.error else []
    records.note_machine(record, run)
    record["native_source_sha256"][ranks] = run.setup.get("native_source_sha256")
    record["copy_rate"][ranks] = run.copy_rate
    record["cells"] += entries
    record["failures"] += [{"ranks": ranks, "error": error} for error in errors]
    rate = f": {report.copy_rate(run.copy_rate)}" if run.copy_rate else ""
    return "\n".join([f"{ranks} on {report.machine(record)}{rate}", _table(entries), *errors, ""])


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--only",
        nargs="+",
        action=options.comma_list(str),
        metavar="NAME",
        help=f"the variations that start with any of these, among {', '.join(VARIATIONS)}",
    )
    options.add_tokens(parser, None, f"{BASE_TOKENS} for the base, {VARIED_TOKENS} for the others")
    options.add_output(parser, "sweep.json")
    options.add_flags(parser)
    args = parser.parse_args(argv)
    try:
        sets = plan(options.from_flags(args), args.only, args.tokens)
    except options.UsageError as error:
        parser.error(str(error))

    record = records.header(len(runner.visible_gpus()))
    record |= {"native_source_sha256": {}, "copy_rate": {}, "cells": [], "failures": []}
    with tqdm(total=sum(map(len, sets.values())), unit="cell", leave=False, disable=None) as bar:
        for ranks, cells in sets.items():
            bar.set_description(ranks)
            bar.write(_run_set(record, ranks, cells, bar))
            sys.stdout.flush()
            records.write(record, args.output)
    within = sum(entry.get("ratio", 2) <= 1 for entry in record["cells"])
    print(f"{within} of {bar.total} cells are within the bound. Record: {args.output}")
    return int(bool(record["failures"]))


if __name__ == "__main__":
    runner.exit_with(main)

"""Projects the round trip to InfiniBand with GPUDirect, from a screen over emulated hosts. RDMA has not been run.

    round trip = one host + relay + network

one host   the record's single-host arm, as a line in the bytes that a rank reads and writes
relay      what the multi-host arm took at its smallest T beyond one host and bare puts, plus a gateway's pass over
           its parcels and boxes at the single-host rate
network    the latency each way, plus the bytes of a rank's wires at the bandwidth of its own card

The three are added, as if nothing overlapped. Left out are NVLink's hops, congestion, skewed routes, and any cost that
grows with the number of wires rather than with bytes. The record needs --gpu-direct on, so that parcels stay in GPU
memory and all travel by put, as they would with RDMA:

  python bench/screen.py --hosts 0,0,1,1 --arms '{"one": {"hosts": null}, "hosts": {"gpu_direct": "on"}}'

With --relay, a record of staged parcels serves too.
"""

import argparse
import dataclasses
import math
from pathlib import Path
from typing import NamedTuple

import floor
import numpy as np
import record as records
import report
from options import Options, UsageError

# From Zhao et al., "Insights into DeepSeek-V3" (arXiv:2505.09343), on 400 Gb/s InfiniBand with a card for each GPU:
LATENCY_US = 3.7  # Table 5: 64 bytes from CPU to CPU, across leaf switches.
BANDWIDTH_GB_S = 40.0  # Figure 7: MoE dispatch and combine reach over 40, of a line rate of 50.

# Published by afdEP, the PyTorch original, for two hosts on InfiniBand. The shape is that of `Options()`.
AFDEP_US = {
    "direct": {1: 91.8, 8: 95.8, 32: 97.2, 128: 131, 512: 272},
    "hybrid": {1: 70.1, 8: 78.2, 32: 81.3, 128: 103, 512: 200},
}
MODES = ("direct", "hybrid")
PLACEMENTS = ((2, 2), (16, 8))  # Ranks a role, and ranks a host. A host has one role, so all cards carry the same.
RECORD_ALIGN = 128


class Line(NamedTuple):
    fixed_us: float
    us_a_mb: float

    def __call__(self, size: float) -> float:
        return self.fixed_us + self.us_a_mb * size / 1e6

    def __str__(self) -> str:
        return f"{self.fixed_us:.1f} us + {self.us_a_mb:.1f} us a MB"


def fit(sizes: list[float], times: list[float]) -> Line:
    """Least squares in shares of each time, so that small T counts as much as large."""
    return Line(*map(float, np.polyfit(np.divide(sizes, 1e6), times, 1, w=np.reciprocal(times))[::-1]))


def destinations(shape: Options, ranks_a_wire: int) -> float:
    """How many wires a token takes on average, if its experts are drawn at random."""
    step = ranks_a_wire * shape.local_experts
    behind = [min(step, shape.experts - first) for first in range(0, shape.experts, step)]
    return sum(1 - math.comb(shape.experts - n, shape.top_k) / math.comb(shape.experts, shape.top_k) for n in behind)


def wire_bytes(shape: Options, tokens: int, ranks_a_wire: int) -> float:
    """On one attention rank's wires: a record with the row and its route on the way out, and a row back."""
    sizes = (floor.row_bytes(shape) + 8 * shape.top_k, 2 * shape.hidden)
    return tokens * destinations(shape, ranks_a_wire) * sum(-(-size // RECORD_ALIGN) * RECORD_ALIGN for size in sizes)


def memory_bytes(shape: Options, tokens: int) -> float:
    return float(np.mean(floor.rank_bytes(shape, tokens)))


@dataclasses.dataclass
class Model:
    shape: Options
    one_host: Line
    relay: Line
    network: Line

    def parts(self, shape: Options, tokens: int, mode: str, ranks_a_host: int) -> tuple[float, float, float]:
        wires, boxes = wire_bytes(shape, tokens, ranks_a_host if mode == "hybrid" else 1), wire_bytes(shape, tokens, 1)
        return self.one_host(memory_bytes(shape, tokens)), self.relay(wires + boxes), self.network(wires)


def model(record: records.Record, latency_us: float, bandwidth_gb_s: float, relay_us: float | None = None) -> Model:
    for name, arm in record["arms"].items():
        cells = {row["tokens"]: row[name] for row in record["table"] if "bound_us" in row.get(name, {})}
        if len(cells) > 1 and (arm["options"]["gpu_direct"] == "on" or relay_us is not None):
            break
    else:
        raise UsageError(
            "the record needs an arm with --gpu-direct on (with --relay, any across hosts) and its single-host twin, "
            "at two T or more"
        )
    shape, least = Options(**arm["options"]).on_one_host, cells[min(cells)]
    one_host = fit([memory_bytes(shape, t) for t in cells], [cell["single_host_us"] for cell in cells.values()])
    if relay_us is None:
        relay_us = max(0, least["median_us"] - least["single_host_us"] - least["bare_us"])
    return Model(shape, one_host, Line(relay_us, one_host.us_a_mb), Line(2 * latency_us, 1e3 / bandwidth_gb_s))


def _projection(fitted: Model, tokens: list[int], ranks: int, ranks_a_host: int) -> list[str]:
    shape = dataclasses.replace(fitted.shape, attention_ranks=ranks, ffn_ranks=ranks, same_mesh=False, routing="random")
    rows = [["T", "mode", "projected us", "one host", "relay", "network"]]
    for count in tokens:
        for index, mode in enumerate(MODES):
            parts = fitted.parts(shape, count, mode, ranks_a_host)
            rows.append(["" if index else str(count), mode, *map(report.number, (sum(parts), *parts))])
    direct, hybrid = destinations(shape, 1), destinations(shape, ranks_a_host)
    return [
        f"\nProjection for {2 * ranks // ranks_a_host} hosts of {ranks_a_host} ranks: {report.shape(shape)}",
        f"A token takes {direct:.2f} wires if direct, and {hybrid:.2f} if hybrid.",
        report.columns(rows, left=2),
    ]


def _check(fitted: Model) -> list[str]:
    rows, notes = [["T", "mode", "projected us", "afdEP us", "ratio"]], []
    for mode, published in AFDEP_US.items():
        ours = {count: sum(fitted.parts(Options(), count, mode, 2)) for count in published}
        network = [fitted.parts(Options(), count, mode, 2)[2] for count in (1, 512)]
        ratios = {count: ours[count] / us for count, us in published.items()}
        rows += [[str(t), mode, f"{ours[t]:.1f}", f"{us:.1f}", f"{ratios[t]:.2f}"] for t, us in published.items()]
        growth, their_growth = ours[512] - ours[1], published[512] - published[1]
        notes.append(
            f"{mode}: the projection is {min(ratios.values()):.2f} to {max(ratios.values()):.2f} times afdEP's time.\n"
            f"    From T=1 to 512 it grows by {growth:.0f} us ({network[1] - network[0]:.0f} of them on the network), "
            f"and afdEP by {their_growth:.0f}."
        )
    return [
        f"\nCheck against afdEP's published figures for two hosts on InfiniBand:\n{report.shape(Options())}",
        report.columns(rows, left=2),
        *notes,
        "afdEP's placement (a host for each role) and its network's speed are assumed. It is other code, with fixed",
        "costs of its own, so only the growth tests the model, and a ratio below 1 is not a measured speed-up.",
    ]


def describe(record: records.Record, fitted: Model) -> str:
    transports = sorted({arm["transport"] for arm in record["arms"].values() if "transport" in arm})
    lines = [
        "A projection, not a measurement: RDMA has not been run.",
        f"Fitted on {report.machine(record)} over {', '.join(transports)}: {report.shape(fitted.shape)}",
        f"    one host: {fitted.one_host} that a rank reads or writes",
        f"    relay:    {fitted.relay} of parcels and boxes",
        f"Assumed: {fitted.network.fixed_us / 2:g} us each way, and {1e3 / fitted.network.us_a_mb:g} GB/s a rank.",
    ]
    lines += [report.SHARED_GPU] if record["shared_gpu"] else []
    lines += [] if record["hardware"]["gpus"] else ["The record is from CPUs, so this says little about GPUs."]
    lines += report.crowding(record)
    for ranks, ranks_a_host in PLACEMENTS:
        lines += _projection(fitted, record["tokens"], ranks, ranks_a_host)
    return "\n".join(lines + _check(fitted))


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("record", type=Path, nargs="?", default="build/bench/screen.json", help="default: %(default)s")
    parser.add_argument("--latency", type=float, default=LATENCY_US, help="us, one way (default: %(default)s)")
    parser.add_argument("--bandwidth", type=float, default=BANDWIDTH_GB_S, help="GB/s a rank (default: %(default)s)")
    parser.add_argument("--relay", type=float, help="us, the relay's fixed part (default: from the record)")
    args = parser.parse_args(argv)
    if not (all(0 <= us < math.inf for us in (args.latency, args.relay or 0)) and 0 < args.bandwidth < math.inf):
        parser.error("--latency and --relay must be at least 0, and --bandwidth above 0")
    try:
        record = records.read(args.record)
        print(describe(record, model(record, args.latency, args.bandwidth, args.relay)))
    except UsageError as error:
        parser.error(str(error))
    return 0


if __name__ == "__main__":
    raise SystemExit(main())

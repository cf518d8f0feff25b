"""Host time of a jitted call that holds a round trip, against a trivial call with the same arguments.

It runs both roles on one device, and times queueing the calls, not finishing them. On CPU a small program
runs inside the call, so there the figure includes the round trip itself.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import library_arm
import numpy as np
import options
import reference
import report
from measure import Rank

CALLS, BLOCKS = 200, 15
SHAPE = options.Options(hidden=128, experts=8, top_k=2, attention_ranks=1, same_mesh=True).resolve({}, [1])


def _timer(rank: Rank, trip: Callable[..., Any], arguments: int) -> Callable[[], float]:
    """A function that runs one block of calls and returns the host's microseconds for each."""

    def program(link: Any, x: Any, total: Any, inputs: Any, extras: Any) -> Any:
        # Both programs use every argument, as a model does its weights: jit prunes unused ones.
        return *trip(link, inputs._replace(x=x)), sum(extras, total)

    jitted = rank.jit(program, donate=(0, 1, 2))
    data = reference.inputs(SHAPE, 1, [0], step=0)
    inputs = jax.tree.map(rank.put, data)
    x, total = rank.put(data.x.copy()), rank.put(np.zeros(8, np.float32))
    extras = [rank.put(np.zeros(8, np.float32)) for _ in range(arguments)]

    def block() -> float:
        nonlocal x, total
        start = time.perf_counter()
        for _ in range(CALLS):
            rank.link, x, total = jitted(rank.link, x, total, inputs, extras)
        seconds = time.perf_counter() - start
        jax.block_until_ready((rank.link, x, total))
        return 1e6 * seconds / CALLS

    return block


def host_us(rank: Rank, arguments: int) -> list[float]:
    """Microseconds for the trivial call, and for the one with the exchange."""

    def trivial(link: Any, inputs: Any) -> Any:
        return link, jnp.where(jnp.all(inputs.weights < inputs.expert_ids), inputs.x, 0)

    def exchange(link: Any, inputs: Any) -> Any:
        return rank.trip(link, inputs, lambda batch: batch.x)[:2]

    timers = [_timer(rank, trip, arguments) for trip in (trivial, exchange)]
    # Alternating, so that drift falls on both. The first block compiles.
    blocks = [[timer() for timer in timers] for _ in range(1 + BLOCKS)][1:]
    return [statistics.median(times) for times in zip(*blocks, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--arguments",
        nargs="+",
        action=options.comma_list(options.positive),
        default=[1, 500],
        metavar="N",
        help="arrays to pass besides the link, tokens and routes (default: 1,500)",
    )
    args = parser.parse_args()
    rows = [["arguments", "trivial us", "exchange us", "extra us"]]
    with library_arm.connect(SHAPE, 1) as (rank, _):
        for arguments in args.arguments:
            trivial, exchange = host_us(rank, arguments)
            rows.append([str(arguments), *map(report.number, (trivial, exchange, exchange - trivial))])
    print(f"Host time of one jitted call on {jax.devices()[0].device_kind}\n{report.columns(rows)}")


if __name__ == "__main__":
    main()

"""Decode tokens a second, and the exchange's share of a step.

Every sequence decodes until its KV cache is full. A step reads the whole cache, so all steps cost the same. The
exchange's time is that of a step's exchanges with the model taken out: the same sizes and order, and random routes.
"""

import argparse
import dataclasses
import functools
import itertools
import statistics
import time
from collections.abc import Iterator
from typing import Any

import cli
import disaggregated
import jax
import numpy as np
import sequences
from checkpoint import Config
from jax.sharding import NamedSharding
from model import Routed

import afdep_jax as afd

BLOCKS = 8  # of steps. The first one compiles, and is not counted.


def step_times(steps: Iterator[Any], count: int) -> list[float]:
    """Seconds a step in each block. Steps are queued without waiting, as a server would."""
    times, block = [], count // BLOCKS
    for _ in range(BLOCKS):
        start = time.perf_counter()
        *_, last = itertools.islice(steps, block)
        jax.block_until_ready(last)
        times.append((time.perf_counter() - start) / block)
    return times[1:]


def exchange_times(config: Config, args: argparse.Namespace, depth: int) -> list[float] | None:
    """Seconds for one step's exchanges alone, with `depth` of them in flight."""
    tokens, count = args.sequences // args.microbatches, config.num_hidden_layers * args.microbatches
    attention_mesh, ffn_mesh = afd.split_devices(args.attention_ranks, args.ffn_ranks)

    def send(link: afd.Link, routed: Routed) -> afd.Link:
        for i in range(count + depth):
            if i >= depth:
                link, _ = afd.combine(link)
            if i < count:
                link = afd.dispatch(link, *routed)
        return link

    def echo(link: afd.Link, y: jax.Array) -> afd.Link:
        for _ in range(count):
            link = afd.reply(afd.receive(link, tokens=tokens)[0], y)
        return link

    def repeat(step: Any, mesh: Any, data: Any, link: afd.Link) -> list[float]:
        sharding = NamedSharding(mesh, link.spec)
        data = jax.tree.map(lambda a: jax.make_array_from_callback(a.shape, sharding, a.__getitem__), data)
        program = disaggregated.program(step, mesh, link.spec, link.spec)
        links = itertools.accumulate(itertools.repeat(data), program, initial=link)
        return step_times(itertools.islice(links, 1, None), args.context)

    rng, total, top_k = np.random.default_rng(0), args.attention_ranks * tokens, config.num_experts_per_tok
    routed = (
        rng.normal(size=(total, config.hidden_size)).astype(args.dtype),
        rng.random((total, config.num_local_experts)).argsort()[:, :top_k].astype(np.int32),
        rng.random((total, top_k), np.float32),
    )
    rows = total * min(top_k, -(-config.num_local_experts // args.ffn_ranks))
    y = rng.normal(size=(args.ffn_ranks * rows, config.hidden_size)).astype(args.dtype)
    with disaggregated.connect(config, attention_mesh, ffn_mesh, tokens, args.dtype, args.fp8, depth) as exchange:
        return exchange.run(
            attention=functools.partial(repeat, send, attention_mesh, routed),
            ffn=functools.partial(repeat, echo, ffn_mesh, y),
        )[0]


def report(name: str, times: list[float], note: str) -> None:
    low, middle, high = (1e3 * f(times) for f in (min, statistics.median, max))
    print(f"{name}: {middle:.3f} ms ({low:.3f} to {high:.3f}), {note}", flush=True)


def main() -> None:
    parser = cli.parser(__doc__)
    parser.add_argument("--sequences", type=cli.positive, default=32, help="on each attention rank (default: 32)")
    parser.add_argument("--context", type=cli.positive, default=512, help="columns of the KV cache (default: 512)")
    args = parser.parse_args()
    if args.sequences % args.microbatches or args.context <= BLOCKS:
        parser.error(f"--sequences must be a multiple of --microbatches, and --context more than {BLOCKS}")
    source, run = cli.set_up(args)
    source.config = config = dataclasses.replace(source.config, eos_token_id=-1)  # no sequence ends

    total = args.attention_ranks * args.sequences  # one device takes them all
    prompts = np.random.default_rng(0).integers(config.vocab_size, size=(total, 1)).tolist()
    plan = sequences.plan(prompts, args.context - 1, chunk=1)
    if first := jax.process_index() == 0:
        layout = "one device" if args.one_device else f"{args.attention_ranks}A{args.ffn_ranks}F"
        print(f"{jax.devices()[0].device_kind}, {layout}, {args.dtype}, {total} sequences, context {args.context}")

    times = run(source, plan, lambda steps: step_times(steps, len(plan.widths)))
    if first:
        report("step", times, f"{total / statistics.median(times):.0f} tokens/s")
    for depth in [] if args.one_device else sorted({args.microbatches, 1}, reverse=True):
        if (alone := exchange_times(config, args, depth)) and first:
            share = statistics.median(alone) / statistics.median(times)
            report(f"its exchanges alone, {depth} in flight", alone, f"{share:.1%} of a step")


if __name__ == "__main__":
    cli.exit_with(main)

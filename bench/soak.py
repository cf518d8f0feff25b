"""Runs millions of exchanges with random sizes, routes, depths, layouts and delays, and checks every output.

    python bench/soak.py --exchanges 1000000                             # one process
    python -m afdep_jax.launch -n 4 bench/soak.py --exchanges 10000000   # a process for each rank

With a process for each rank, the senders of one exchange differ in T too. The exit status is 1 if an output is wrong.
"""

import argparse
import functools
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import soak_data as data
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from soak_plan import Program, Setting, draw_settings

import afdep_jax as afd

WIDE_SHARE = 0.08  # of the calls. Large exchanges take ten times as long as the others
NAP_SHARE, NAP_SECONDS = 0.002, 0.003  # a host falls behind
CALLS_A_LOOK = 256  # between looks for faults

type State = dict[str, jax.Array]  # one word a rank of each: rank, call, spoiled (a call), wrong, first_wrong, noise


def delay(link: afd.Link, state: State, position: int) -> tuple[afd.Link, State]:
    """Holds this rank up between two calls, for a random time."""
    trips = data.mix(state["call"][0], state["rank"][0], position) % 8

    def spin(noise: jax.Array) -> jax.Array:
        return jax.lax.fori_loop(jnp.zeros_like(trips), trips, lambda _, n: data.mix(n, jnp.arange(8192)).max(), noise)

    link, noise = afd.overlap(link, spin, state["noise"][0])
    return link, state | {"noise": noise[None]}


def attend(setting: Setting, program: Program, sender: int, link: afd.Link, state: State) -> tuple[afd.Link, State]:
    tokens, outputs = [step.tokens[sender] for step in program.steps], []
    seed = data.mix(setting.seed, state["call"][0], state["rank"][0])
    for position, (starts, number) in enumerate(program.order):
        if position in program.delays:
            link, state = delay(link, state, position)
        if starts:
            link = afd.dispatch(link, *data.inputs(setting, seed, number, jnp.arange(tokens[number])), tag=number)
        else:
            link, y = afd.combine(link)
            outputs.append(y)

    # All outputs at once, since a kernel for each would take as long as its exchange.
    numbers, places = np.repeat(np.arange(len(tokens)), tokens), np.concatenate([np.arange(t) for t in tokens])
    y = jax.lax.optimization_barrier(jnp.concatenate(outputs))
    expected = data.expected(setting, *data.inputs(setting, seed, numbers[:, None], places))
    wrong = jnp.any(y.astype(jnp.float32) != expected, axis=1).sum(dtype=jnp.uint32)
    first_wrong = jnp.where(state["wrong"] == 0, state["call"], state["first_wrong"])
    return link, state | {"call": state["call"] + 1, "wrong": state["wrong"] + wrong, "first_wrong": first_wrong}


def serve(setting: Setting, program: Program, link: afd.Link, state: State) -> tuple[afd.Link, State]:
    batches = []
    for position, (starts, number) in enumerate(program.order):
        if position in program.delays:
            link, state = delay(link, state, position)
        if starts:
            step = program.steps[number]
            link, batch = afd.receive(link, tokens=step.bound, layout=step.layout, align=step.align, tag=number)
            batches.append(batch)
        else:
            spoil = state["call"][0] == state["spoiled"][0]
            link = afd.reply(link, data.experts(setting, batches[number], state["rank"][0], spoil))
    return link, state | {"call": state["call"] + 1}


class Side:
    """This process's ranks of one role."""

    def __init__(self, exchange: afd.Exchange, mesh: Mesh, bodies: list[Callable[..., Any]]) -> None:
        self.exchange, self.mesh, self.spec = exchange, mesh, P(mesh.axis_names[0])
        mapped = [jax.shard_map(body, mesh=mesh, in_specs=self.spec, out_specs=self.spec) for body in bodies]
        self.programs = [jax.jit(program, donate_argnums=(0, 1)) for program in mapped]

    def run(self, link: afd.Link, calls: list[int], first: int, spoiled: int) -> tuple[int, int]:
        """The rows that were wrong, and the first call that had one."""
        words = {"rank": np.arange(self.mesh.size), "call": first, "spoiled": spoiled}
        state = {name: self._put(value) for name, value in (words | {"wrong": 0, "first_wrong": 0, "noise": 0}).items()}
        naps = np.random.default_rng([first, jax.process_index(), self.mesh.devices.flat[0].id]).random(len(calls))
        for count, (call, nap) in enumerate(zip(calls, naps, strict=True)):
            link, state = self.programs[call](link, state)
            if nap < NAP_SHARE:
                jax.block_until_ready(state)
                time.sleep(NAP_SECONDS)
            if count % CALLS_A_LOOK == 0:
                self.exchange.check()
        wrong, at = (
            [int(np.asarray(s.data)[0]) for s in state[n].addressable_shards] for n in ("wrong", "first_wrong")
        )
        return sum(wrong), min((call for call, rows in zip(at, wrong, strict=True) if rows), default=-1)

    def _put(self, value: Any) -> jax.Array:
        words = np.broadcast_to(np.asarray(value, np.uint32), self.mesh.size)
        return jax.make_array_from_callback(words.shape, NamedSharding(self.mesh, self.spec), lambda i: words[i].copy())


def soak(meshes: tuple[Mesh, Mesh], setting: Setting, exchanges: int, spoil: bool) -> tuple[int, int]:
    """The exchanges made, and the output rows of this process that were wrong."""
    random, calls = np.random.default_rng(setting.seed), []
    while exchanges > 0:
        calls.append(int(random.random() < WIDE_SHARE))
        exchanges -= len(setting.programs[calls[-1]].steps)
    local = [rank for rank, device in enumerate(meshes[0].devices.flat) if device.process_index == jax.process_index()]

    with afd.Exchange(*meshes, **setting.options()) as exchange:
        if not exchange.roles:
            return 0, 0
        sender = min(local, default=0)
        attention = Side(exchange, meshes[0], [functools.partial(attend, setting, p, sender) for p in setting.programs])
        ffn = Side(exchange, meshes[1], [functools.partial(serve, setting, p) for p in setting.programs])

        def run(calls: list[int], first: int, spoiled: int) -> tuple[int, int]:
            return exchange.run(
                attention=lambda link: attention.run(link, calls, first, spoiled),
                ffn=lambda link: ffn.run(link, calls, first, spoiled),
            )[0] or (0, -1)

        for program in range(len(setting.programs)):
            if not run([program], first=0, spoiled=0)[0] and local:
                sys.exit(f"the check missed a column that the experts spoiled on purpose: {setting}")
        before, start = exchange.stats()[0].exchanges, time.monotonic()
        wrong, first_wrong = run(calls, first=1, spoiled=1 + len(calls) // 2 if spoil else 0)
        made, seconds = exchange.stats()[0].exchanges - before, time.monotonic() - start

    if wrong:
        print(f"WRONG: {wrong} rows at attention ranks {local}, first in call {first_wrong}: {setting}", flush=True)
    elif 0 in local:
        print(f"{made} exchanges in {seconds:.1f} s, {seconds / made * 1e6:.1f} us each: {setting}", flush=True)
    return made, wrong


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--exchanges", type=int, default=100_000, help="at least this many (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--settings", type=int, default=4, help="Exchanges to spread them over (default: %(default)s)")
    parser.add_argument("--unroll", type=int, default=64, help="exchanges in one program (default: %(default)s)")
    parser.add_argument("--attention-ranks", type=int, default=2)
    parser.add_argument("--ffn-ranks", type=int, default=2)
    parser.add_argument("--spoil", action="store_true", help="have the experts spoil one call, to see the soak fail")
    flags = parser.parse_args()
    if min(flags.exchanges, flags.settings, flags.unroll) < 1 or flags.seed < 0:
        parser.error("--exchanges, --settings and --unroll must be positive, and --seed must not be negative")

    # Tuning would only lengthen the compiles, which differ from process to process.
    tuning = "--xla_gpu_autotune_level=0 --xla_gpu_shard_autotuning=false"
    os.environ["XLA_FLAGS"] = f"{tuning} {os.environ.get('XLA_FLAGS', '')}"
    meshes = afd.split_devices(flags.attention_ranks, flags.ffn_ranks)
    on_gpu, start = meshes[0].devices.flat[0].platform == "gpu", time.monotonic()
    settings = draw_settings(flags.seed, flags.settings, flags.attention_ranks, flags.ffn_ranks, flags.unroll, on_gpu)
    share = -(-flags.exchanges // len(settings))
    made, wrong = np.sum([soak(meshes, setting, share, flags.spoil) for setting in settings], axis=0)
    if meshes[0].local_devices:
        print(f"process {jax.process_index()}: {made} exchanges, {wrong} wrong rows, {time.monotonic() - start:.0f} s")
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())

"""Checks and times one cell (one set of options at one T) inside a rank, for any kind of arm."""

import dataclasses
import math
import re
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import floor
import jax
import jax.numpy as jnp
import numpy as np
import reference
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from options import Options

BLOCK_SECONDS = 0.04
type Serve = Callable[[Any], jax.Array]  # From a received batch to the rows of its reply.


@dataclasses.dataclass
class Rank:
    """This process's share of a round trip."""

    mesh: Mesh
    link: Any
    # (link, inputs, serve) -> (link, y, the rows served), per device; None for what a role does not have.
    trip: Callable[[Any, Any, Serve], tuple[Any, Any, Any]]
    sources: Sequence[int]  # Whose inputs its devices hold. Those past the attention ranks only fill a shape.
    experts: np.ndarray  # The ids of the experts that its devices hold.
    gather: Callable[[Any], list[Any]]
    exchange: Any = None  # If it uses the library.

    def jit(self, function: Callable[..., Any], donate: tuple[int, ...]) -> Any:
        spec = P(self.mesh.axis_names[0])
        mapped = jax.shard_map(function, mesh=self.mesh, in_specs=spec, out_specs=spec)
        return jax.jit(mapped, donate_argnums=donate)

    def put(self, local: np.ndarray) -> jax.Array:
        """Shards this process's rows. `device_put` would run a collective, which a shared GPU cannot."""
        processes = self.mesh.size // len(self.mesh.local_devices)
        shape = (processes * len(local), *local.shape[1:])
        sharding = NamedSharding(self.mesh, P(self.mesh.axis_names[0]))
        return jax.make_array_from_callback(shape, sharding, lambda at: local if processes > 1 else local[at])


def _local_rows(array: jax.Array) -> np.ndarray:
    shards = sorted(array.addressable_shards, key=lambda shard: shard.index[0].start or 0)
    return np.concatenate([np.asarray(shard.data) for shard in shards])


def apply_experts(options: Options, batch: Any, gains: jax.Array) -> jax.Array:
    """The experts of `reference.gains`, on a batch of either layout."""
    x = batch.x.astype(jnp.float32)
    if options.payload == "fp8":
        x *= jnp.repeat(batch.scales, floor.SCALE_COLUMNS, axis=1)[:, : options.hidden]
    if options.layout == "token":
        factors = jnp.sum(batch.weights[..., None] * gains[batch.expert_ids], axis=1)
    else:
        row = jnp.arange(len(x))[:, None]
        factors = gains[jnp.sum(row >= jnp.cumsum(batch.group_sizes)[None, :-1], axis=1)]
    return (x * jnp.tile(factors, (1, options.hidden // reference.PERIOD))).astype(jnp.bfloat16)


def default_round_trips(options: Options, tokens: int, platform: str) -> int:
    """Enough to hide the cost of a call. Odd, so that a chain's output differs from its input."""
    # A round trip in plain XLA is ten kernels, which take long to compile and hide a call's cost sooner.
    most = 99 if platform != "cpu" and options.uses_library else 15
    bytes_a_call = 1e9 if platform == "cpu" else 2e10
    if options.hosts:  # The network is slower than either memory.
        bytes_a_call = 3e8
    return int(np.clip(bytes_a_call / sum(floor.rank_bytes(options, tokens)), 3, most)) | 1


def time_calls(call: Callable[[], Any], calls: int) -> float:
    """Seconds for `calls` calls, queued back to back with one wait at the end."""
    result, start = None, time.perf_counter()
    for _ in range(calls):
        result = call()
    jax.block_until_ready(result)
    return time.perf_counter() - start


class Cell:
    """The two programs of a cell: one round trip through real experts, and many through none."""

    def __init__(self, rank: Rank, options: Options, tokens: int) -> None:
        self.rank, self.options, self.tokens = rank, options, tokens
        self.round_trips = options.round_trips or default_round_trips(options, tokens, jax.default_backend())
        self.errors: list[str] = []
        self._gains = rank.put(reference.gains(rank.experts)) if len(rank.experts) else None
        self._checked = rank.jit(self._checked_program, donate=(0,))
        self._timed = rank.jit(self._timed_program, donate=(0, 1))
        self._calls = 0

    def _checked_program(self, link: Any, inputs: Any, gains: jax.Array) -> tuple[Any, Any, Any]:
        link, y, rows = self.rank.trip(link, inputs, lambda batch: apply_experts(self.options, batch, gains))
        # An FP8 batch cannot go back as it is, and converting it would be timed: these rows go instead.
        return link, y, None if self.options.echoes else rows

    def _timed_program(self, link: Any, y: Any, inputs: Any, ready: Any) -> tuple[Any, Any]:
        @jax.jit  # Traced once, however often it is unrolled.
        def trip(link: Any, y: Any, inputs: Any, ready: Any) -> tuple[Any, Any]:
            if inputs is not None:
                # The token layout returns rows unweighted, so a chain would overflow, and y is not FP8. Those send x
                # again, and the barrier keeps y in use, without which its buffer would not be donated.
                chained = self.options.layout == "expert" and not self.options.prequantized
                inputs = inputs._replace(x=y if chained else jax.lax.optimization_barrier((inputs.x, y))[0])
            return self.rank.trip(link, inputs, lambda batch: batch.x if ready is None else ready)[:2]

        for _ in range(self.round_trips):
            link, y = trip(link, y, inputs, ready)
        return link, y

    def _compare(self, what: str, y: Any, data: reference.Inputs, factors: np.ndarray) -> None:
        live = self.tokens * sum(source < self.options.attention_ranks for source in self.rank.sources)
        if error := reference.mismatch(_local_rows(y)[:live], data.x[:live], factors[:live]):
            self.errors.append(f"wrong output in process {jax.process_index()}, {what}: {error}")

    def check(self, what: str, step: int) -> tuple[Any, Any, Any]:
        """Sends fresh data through the experts. Returns it, on the host and on the device, and the reply."""
        rank = self.rank
        data = reference.inputs(self.options, self.tokens, rank.sources, step) if rank.sources else None
        given = reference.prequantized(data, floor.SCALE_COLUMNS) if data and self.options.prequantized else data
        inputs = jax.tree.map(rank.put, given)
        rank.link, y, ready = jax.block_until_ready(self._checked(rank.link, inputs, self._gains))
        if data:
            self._compare(what, y, data, reference.through_experts(data))
        return data, inputs, ready

    def load(self, data: Any, inputs: Any, ready: Any) -> None:
        """Gives the timed program what `check` returned."""
        self._data, self._arguments = data, (inputs, ready)
        self._y = self.rank.put(data.x.copy()) if data else None

    def call(self) -> Any:
        self.rank.link, self._y = state = self._timed(self.rank.link, self._y, *self._arguments)
        self._calls += 1
        return state

    def check_timed(self, what: str) -> None:
        if not (data := self._data):
            return
        if not self.options.echoes:
            factors = reference.through_experts(data)
        elif self.options.layout == "token":
            factors = np.count_nonzero(reference.destinations(self.options, data.expert_ids), axis=1)[:, None]
        else:  # The weights sum to -1, so a stale reply anywhere in the chain flips a sign.
            factors = np.array([[(-1) ** (self._calls * self.round_trips)]])
        self._compare(what, self._y, data, factors)

    def xla_kernels(self) -> int:
        """How many kernels of XLA's own the timed program holds."""
        text = self._timed.lower(self.rank.link, self._y, *self._arguments).compile().as_text()
        return len(re.findall(r" (?:fusion|copy|sort)\(", text))


def measure(rank: Rank, options: Options, tokens: int) -> dict[str, Any]:
    """Runs one cell in step with the other ranks. Gives `errors` and no time if any output is wrong."""
    cell = Cell(rank, options, tokens)
    cell.load(*cell.check("before timing", step=0))
    time_calls(cell.call, 1)
    cell.check_timed("first call of the timed program")
    time_calls(cell.call, 2 if options.warmup is None else math.ceil(options.warmup / cell.round_trips))
    if options.iterations:
        calls = math.ceil(options.iterations / cell.round_trips)
    else:
        calls = math.ceil(BLOCK_SECONDS / min(rank.gather(time_calls(cell.call, 1))))
    # Ranks leave a host barrier milliseconds apart, but a round trip within microseconds.
    time_calls(cell.call, 1)
    iterations = calls * cell.round_trips
    means = [1e6 * time_calls(cell.call, calls) / iterations for _ in range(options.blocks)]
    cell.check_timed("last call of the timed program")
    cell.check("after timing", step=1)

    attends = any(source < options.attention_ranks for source in rank.sources)
    reports = rank.gather([means if attends else None, cell.errors, cell.xla_kernels()])
    if errors := [error for _, errors, _ in reports for error in errors]:
        return {"errors": errors}
    blocks = [max(block) for block in zip(*(means for means, _, _ in reports if means), strict=True)]
    return {
        "median_us": statistics.median(blocks),
        "blocks_us": blocks,
        "round_trips": cell.round_trips,
        "iterations": iterations,
        "xla_kernels": max(kernels for _, _, kernels in reports),
    }

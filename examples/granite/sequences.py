"""A batch of sequences: how prompts of different lengths are laid out, and what a device keeps between steps.

Prompts are padded on the left, so that all end in the same column and a step handles the same columns of every row:

    PAD PAD  a   b  | OPEN OPEN
     c   d   e   f  | OPEN OPEN
    PAD PAD PAD PAD | PAD  PAD       a row that only fills the batch
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from checkpoint import Config
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

PAD = -1  # no token: nothing attends to it, and it goes to no expert
OPEN = -2  # to be generated

type Cache = tuple[jax.Array, jax.Array]  # keys and values, each [rows, kv heads, columns, head size]


class Plan(NamedTuple):
    tokens: np.ndarray  # [prompts, columns]
    widths: list[int]  # the columns that each step handles: chunks of the prompts, and then 1 at a time
    first_new: int  # the column after the prompts


class State(NamedTuple):
    """One microbatch. A step replaces every field in place, so a CUDA graph sees the same addresses each time."""

    tokens: jax.Array  # [rows, columns]
    column: jax.Array  # [rows], all equal: the first that the next step handles
    logits: jax.Array  # [rows, vocabulary], after each row's latest token
    caches: list[Cache]  # for each layer


def plan(prompts: Sequence[Sequence[int]], new_tokens: int, chunk: int = 32) -> Plan:
    """Prefill goes in chunks of one width, so prompts of any length need one program."""
    if not prompts or not all(prompts) or min(new_tokens, chunk) < 1:
        raise ValueError("there must be a prompt, a token in each prompt, a new token and a column in a chunk")
    chunks = -(-max(map(len, prompts)) // chunk)
    first_new = chunks * chunk
    tokens = np.full((len(prompts), first_new + new_tokens), PAD, np.int32)
    for row, prompt in zip(tokens, prompts, strict=True):
        row[first_new - len(prompt) :] = [*prompt, *[OPEN] * new_tokens]
    return Plan(tokens, [chunk] * chunks + [1] * (new_tokens - 1), first_new)


def start(config: Config, tokens: np.ndarray, mesh: Mesh, dtype: DTypeLike, microbatches: int = 1) -> list[State]:
    """Deals the rows out to the microbatches, and splits each microbatch over `mesh`."""
    tokens = np.pad(tokens, ((0, -len(tokens) % (mesh.size * microbatches)), (0, 0)), constant_values=PAD)
    rows, columns = len(tokens) // microbatches, tokens.shape[1]
    sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names))

    def put(array: np.ndarray) -> jax.Array:
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

    def cache() -> jax.Array:
        return jnp.zeros((rows, config.num_key_value_heads, columns, config.head_size), dtype, device=sharding)

    return [
        State(
            put(tokens[m::microbatches].copy()),
            put(np.zeros(rows, np.int32)),
            put(np.zeros((rows, config.vocab_size), np.float32)),
            [(cache(), cache()) for _ in range(config.num_hidden_layers)],
        )
        for m in range(microbatches)
    ]


def fetch(states: list[State], field: str) -> dict[int, np.ndarray]:
    """Copies of this process's rows of "tokens" or "logits", by the number of their prompt."""
    rows = {}
    for m, state in enumerate(states):
        for shard in getattr(state, field).addressable_shards:
            for i, row in enumerate(np.array(shard.data), shard.index[0].start or 0):
                rows[i * len(states) + m] = row
    return dict(sorted(rows.items()))


def new_tokens(plan: Plan, states: list[State]) -> dict[int, list[int]]:
    """What has been generated for this process's prompts."""
    rows = {i: row[plan.first_new :] for i, row in fetch(states, "tokens").items() if i < len(plan.tokens)}
    return {i: row[row >= 0].tolist() for i, row in rows.items()}

"""The soak's inputs, experts and reference, all made on the device.

Numbers have so few bits that every product and float32 sum is exact, in FP8 too. So outputs must equal the reference.
Loops are over Python ranges, which lets XLA make one kernel of each array.
"""

from typing import Any

import jax
import jax.numpy as jnp
from soak_plan import Setting

import afdep_jax as afd

WEIGHT_SETS = 7  # in one call. More than any ring has slots, and sharing them saves most steps a kernel


def mix(*numbers: Any) -> jax.Array:
    """A hash of integers, which broadcast."""
    state = jnp.uint32(0x9E3779B9)
    for number in numbers:
        state = (state ^ jnp.asarray(number).astype(jnp.uint32)) * jnp.uint32(0x85EBCA6B)
        state ^= state >> 15
    return state * jnp.uint32(0xC2B2AE35) >> 8


def inputs(setting: Setting, seed: jax.Array, step: Any, tokens: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
    """x, expert ids and weights for `tokens [T]` of `step`, which is a number or `[T, 1]`."""
    token, slot, column = tokens[:, None], jnp.arange(setting.top_k), jnp.arange(setting.hidden)
    row = mix(seed, step, token)
    # The 448 in each block makes its FP8 scale a power of two.
    whole = jnp.where(column % 128 == 0, 448, (mix(row, column) % 15).astype(jnp.int32) - 7)
    x = (whole << (row % 4).astype(jnp.int32)).astype(jnp.float32) / 8
    weights = (1 + mix(seed, step % WEIGHT_SETS, token, slot) % 4).astype(jnp.float32) / 8
    return x.astype(setting.dtype), _routes(setting, mix(seed, step), row, slot), weights


def _routes(setting: Setting, step: jax.Array, row: jax.Array, slot: jax.Array) -> jax.Array:
    """In one step of 16 each: no slot used, most tokens unused, or all to one FFN rank. In 4, some slots unused."""
    style, local = step % 16, setting.local_experts
    # An odd stride repeats no local expert, since their number is a power of two, and top_k is at most twice that.
    index = (mix(row, 1) + slot.astype(jnp.uint32) * (mix(row, 2) | 1)) % local
    rank = jnp.where(style == 0, step >> 4, mix(row, 3, index) + (slot >= local)) % setting.ffn_ranks
    unused = (style == 1) | (style == 2) & (mix(row, 4) % 4 > 0) | (style >= 12) & (mix(row, 5, slot) % 2 == 0)
    return jnp.where(unused | (style == 0) & (slot >= local), -1, (rank * local + index).astype(jnp.int32))


def _gain(expert: jax.Array) -> jax.Array:
    return (expert % 31 + 1).astype(jnp.float32)


def experts(setting: Setting, batch: afd.Batch, rank: jax.Array, spoil: jax.Array) -> jax.Array:
    """Multiplies each row by its expert's gain. If `spoil`, the last column comes out wrong."""
    x, first = batch.x.astype(jnp.float32), rank.astype(jnp.int32) * setting.local_experts
    if setting.fp8:
        x *= jnp.repeat(batch.scales, 128, axis=1)[:, : setting.hidden]
    gain: Any
    if batch.group_sizes is None:
        gain = sum(batch.weights[:, k] * _gain(first + batch.expert_ids[:, k]) for k in range(setting.top_k))
    else:
        expert, beyond = first, jnp.arange(len(x))
        for group in range(setting.local_experts):
            beyond -= batch.group_sizes[group]
            expert += (beyond >= 0).astype(jnp.int32)
        gain = jnp.where(beyond < 0, _gain(expert), jnp.nan)
    spoiled = spoil & (jnp.arange(setting.hidden) == setting.hidden - 1)
    return (jnp.where(spoiled, x + 1, x) * gain[:, None]).astype(setting.dtype)


def expected(setting: Setting, x: jax.Array, ids: jax.Array, weights: jax.Array) -> jax.Array:
    def rounded(value: Any) -> jax.Array:  # XLA may skip a pair of casts
        return jax.lax.reduce_precision(value, 8, jnp.finfo(setting.dtype).nmant)

    terms, owners = weights * _gain(ids), ids // setting.local_experts
    gains = [jnp.where(owners == rank, terms, 0).sum(axis=1, keepdims=True) for rank in range(setting.ffn_ranks)]
    return rounded(sum(rounded(x.astype(jnp.float32) * gain) for gain in gains))

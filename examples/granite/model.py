"""Granite MoE, cut where tokens leave for the experts. Nothing here knows where the experts run.

A step is `embed`, then `attend`, `run_experts` and `add_experts` in each layer, and then `choose`.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from checkpoint import Config
from grouped_matmul import grouped_matmul
from sequences import OPEN, PAD, Cache, State
from weights import Experts, Layer, Trunk


class Window(NamedTuple):
    """The columns that a step handles."""

    column: jax.Array  # the first of them
    live: jax.Array  # [rows, width]: not padding
    visible: jax.Array  # [rows, width, columns]: what each may attend to
    cos: jax.Array  # [rows, 1, width, head size / 2]
    sin: jax.Array


class Routed(NamedTuple):
    """Tokens on their way to the experts, as `afdep_jax.dispatch` takes them."""

    x: jax.Array  # [rows * width, hidden]
    expert_ids: jax.Array  # [rows * width, top k], -1 for padding
    weights: jax.Array  # [rows * width, top k]


def embed(config: Config, trunk: Trunk, state: State, width: int) -> tuple[jax.Array, Window]:
    """The residual stream `[rows, width, hidden]` of the next `width` columns."""
    column, present = state.column[0], state.tokens != PAD
    tokens = jax.lax.dynamic_slice_in_dim(state.tokens, column, width, axis=1)
    columns = column + jnp.arange(width)
    visible = present[:, None, :] & (jnp.arange(present.shape[1])[None, :] <= columns[:, None])[None]
    positions = columns[None, :] - jnp.argmax(present, axis=1)[:, None]
    frequencies = 1 / config.rope_theta ** (jnp.arange(0, config.head_size, 2, dtype=jnp.float32) / config.head_size)
    angles = positions.astype(jnp.float32)[:, None, :, None] * frequencies[None, None, None]
    h = trunk.embedding[jnp.maximum(tokens, 0)] * config.embedding_multiplier
    return h, Window(column, tokens != PAD, visible, jnp.cos(angles), jnp.sin(angles))


@functools.partial(jax.jit, static_argnums=0)  # so that it is traced once, not once a layer
def attend(config: Config, layer: Layer, window: Window, cache: Cache, h: jax.Array) -> tuple[jax.Array, Cache, Routed]:
    """A layer's attention and router."""
    rows, width, hidden = h.shape
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    qkv = _norm(config, h, layer.attention_norm) @ layer.qkv.T
    q, k, v = jnp.split(qkv.reshape(rows, width, -1, config.head_size).swapaxes(1, 2), [heads, heads + kv_heads], 1)
    keys = jax.lax.dynamic_update_slice_in_dim(cache[0], _rotate(k, window), window.column, axis=2)
    values = jax.lax.dynamic_update_slice_in_dim(cache[1], v, window.column, axis=2)

    q = _rotate(q, window).reshape(rows, kv_heads, -1, width, config.head_size)
    scores = jnp.einsum("bkgqd,bkcd->bkgqc", q, keys, preferred_element_type=jnp.float32)
    # Finite, because padding sees nothing.
    scores = jnp.where(window.visible[:, None, None], scores * config.attention_multiplier, -1e30)
    mixed = jnp.einsum("bkgqc,bkcd->bqkgd", jax.nn.softmax(scores).astype(h.dtype), values)
    h += mixed.reshape(h.shape) @ layer.out.T * config.residual_multiplier

    x = _norm(config, h, layer.expert_norm).reshape(-1, hidden)
    best, ids = jax.lax.top_k(_logits(x, layer.router), config.num_experts_per_tok)
    return h, (keys, values), Routed(x, jnp.where(window.live.reshape(-1, 1), ids, -1), jax.nn.softmax(best))


@jax.jit
def run_experts(experts: Experts, x: jax.Array, group_sizes: jax.Array) -> jax.Array:
    """`x [rows, hidden]` is sorted by expert. Rows past the last group may hold anything, going in and coming out."""
    gate, up = jnp.split(grouped_matmul(x, experts.gate_up, group_sizes), 2, axis=1)
    return grouped_matmul(jax.nn.silu(gate) * up, experts.down, group_sizes)


def add_experts(config: Config, h: jax.Array, y: jax.Array) -> jax.Array:
    """`y [rows * width, hidden]` has each token's weighted sum over its experts."""
    return h + y.reshape(h.shape) * config.residual_multiplier


def choose(config: Config, trunk: Trunk, window: Window, state: State, h: jax.Array) -> State:
    """Puts the likeliest token in the next column, where that is open. From its end on, a sequence is padding."""
    live, column = window.live[:, -1], window.column + h.shape[1]
    logits = _logits(_norm(config, h[:, -1], trunk.norm), trunk.embedding) / config.logits_scaling
    best, given = jnp.argmax(logits, axis=1).astype(jnp.int32), state.tokens[:, column]
    token = jnp.where(given != OPEN, given, jnp.where(live & (best != config.eos_token_id), best, PAD))
    return state._replace(
        tokens=jax.lax.dynamic_update_index_in_dim(state.tokens, token, column, axis=1),
        column=state.column + h.shape[1],
        logits=jnp.where(live[:, None], logits, state.logits),
    )


def _logits(x: jax.Array, matrix: jax.Array) -> jax.Array:
    return jnp.matmul(x, matrix.T, preferred_element_type=jnp.float32)


def _norm(config: Config, h: jax.Array, scale: jax.Array) -> jax.Array:
    x = h.astype(jnp.float32)
    x *= jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + config.rms_norm_eps)
    return x.astype(h.dtype) * jnp.broadcast_to(scale, h.shape)


def _rotate(x: jax.Array, window: Window) -> jax.Array:
    a, b = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([a * window.cos - b * window.sin, b * window.cos + a * window.sin], -1).astype(x.dtype)

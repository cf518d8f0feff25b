"""The whole model on one device, with no exchange: the reference for results and for speed."""

import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import model
import numpy as np
import sequences
import weights
from checkpoint import Config, Source
from jax.sharding import Mesh
from jax.typing import DTypeLike
from sequences import Plan, State
from weights import Experts, Trunk


def mixture(experts: Experts, routed: model.Routed) -> jax.Array:
    """Sorts the tokens by expert, runs the experts, and sums each token's weighted rows."""
    x, ids, gates = routed
    count, used = len(experts.down), ids >= 0
    slots = jnp.where(used, ids, count).ravel()
    order = jnp.argsort(slots)
    sizes = jnp.sum(slots[:, None] == jnp.arange(count)[None], axis=0, dtype=jnp.int32)
    y = model.run_experts(experts, x[order // ids.shape[1]], sizes)
    place = jnp.zeros_like(order).at[order].set(jnp.arange(len(order)), unique_indices=True)
    terms = y[place.reshape(ids.shape)].astype(jnp.float32) * gates[..., None]
    return jnp.sum(terms, axis=1, where=used[..., None]).astype(x.dtype)


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=4)
def step(config: Config, width: int, trunk: Trunk, experts: list[Experts], state: State) -> State:
    h, window = model.embed(config, trunk, state, width)
    for i, layer in enumerate(trunk.layers):
        h, state.caches[i], routed = model.attend(config, layer, window, state.caches[i], h)
        h = model.add_experts(config, h, mixture(experts[i], routed))
    return model.choose(config, trunk, window, state, h)


def run[T](source: Source, plan: Plan, follow: Callable[[Iterator[list[State]]], T], *, dtype: DTypeLike) -> T:
    """Gives `follow` an iterator that queues a step and yields the state after it, and returns its result."""
    mesh = Mesh(np.array(jax.local_devices()[:1]), ("device",))
    trunk, experts = weights.load_trunk(source, mesh, dtype), weights.load_experts(source, mesh, dtype)

    def steps() -> Iterator[list[State]]:
        (state,) = sequences.start(source.config, plan.tokens, mesh, dtype)
        for width in plan.widths:
            state = step(source.config, width, trunk, experts, state)
            yield [state]

    return follow(steps())

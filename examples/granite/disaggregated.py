"""The model on two meshes: attention, router and KV cache on one, and the experts on the other."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import model
import sequences
import weights
from checkpoint import Config, Source
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike
from sequences import Plan, State
from weights import Experts, Trunk

import afdep_jax as afd


def attention_step(
    config: Config, width: int, link: afd.Link, states: list[State], trunk: Trunk
) -> tuple[afd.Link, list[State]]:
    """One attention rank's step. While the experts work on one microbatch, it attends to the next."""
    streams, windows = map(list, zip(*(model.embed(config, trunk, state, width) for state in states), strict=True))
    for i, layer in enumerate(trunk.layers):
        for m, state in enumerate(states):
            if i > 0:
                link, y = afd.combine(link)  # the oldest in flight: this microbatch, in the layer before
                streams[m] = model.add_experts(config, streams[m], y)
            attend = functools.partial(model.attend, config, layer, windows[m], state.caches[i])
            link, (streams[m], state.caches[i], routed) = afd.overlap(link, attend, streams[m])
            link = afd.dispatch(link, *routed, tag=i)
    for m, state in enumerate(states):
        link, y = afd.combine(link)
        states[m] = model.choose(config, trunk, windows[m], state, model.add_experts(config, streams[m], y))
    return link, states


def ffn_step(tokens: int, microbatches: int, link: afd.Link, layers: list[Experts]) -> afd.Link:
    """One FFN rank's step. If the two sides ever disagree on the layer, the tag makes that an error."""
    for i, experts in enumerate(layers):
        for _ in range(microbatches):
            link, batch = afd.receive(link, tokens=tokens, tag=i)
            x = batch.x if batch.scales is None else dequantize(batch.x, batch.scales).astype(experts.down.dtype)
            link = afd.reply(link, model.run_experts(experts, x, batch.group_sizes))
    return link


def dequantize(x: jax.Array, scales: jax.Array) -> jax.Array:
    return x.astype(jnp.float32) * jnp.repeat(scales, 128, axis=1)[:, : x.shape[1]]


def program(step: Callable[..., Any], mesh: Mesh, *specs: P) -> Callable[..., Any]:
    """Compiles `step` for every rank of `mesh`. It donates all arguments but the last, the weights."""
    # Pallas kernels do not say how their results vary over the mesh.
    per_rank = jax.shard_map(step, mesh=mesh, in_specs=specs, out_specs=specs[0], check_vma=False)
    return jax.jit(per_rank, donate_argnums=range(len(specs) - 1))


def connect(
    config: Config, attention_mesh: Mesh, ffn_mesh: Mesh, capacity: int, dtype: DTypeLike, fp8: bool, depth: int
) -> afd.Exchange:
    return afd.Exchange(
        attention_mesh,
        ffn_mesh,
        hidden=config.hidden_size,
        num_experts=config.num_local_experts,
        top_k=config.num_experts_per_tok,
        capacity=capacity,
        dtype=dtype,
        payload=jnp.float8_e4m3fn if fp8 else None,
        depth=depth,
    )


def run[T](
    source: Source,
    plan: Plan,
    follow: Callable[[Iterator[list[State]]], T],
    *,
    dtype: DTypeLike,
    attention: int = 2,
    ffn: int = 2,
    microbatches: int = 2,
    fp8: bool = False,
) -> T | None:
    """Gives `follow` an iterator that queues a step and yields the state after it, and returns its result.

    Every process calls it. One with no attention rank serves its experts, and returns None.
    """
    config = source.config
    attention_mesh, ffn_mesh = afd.split_devices(attention, ffn)
    rows = -(-len(plan.tokens) // (attention * microbatches))  # of a microbatch, on one rank

    def steps(link: afd.Link) -> Iterator[list[State]]:
        trunk = weights.load_trunk(source, attention_mesh, dtype)
        states = sequences.start(config, plan.tokens, attention_mesh, dtype, microbatches)
        programs = {
            width: program(functools.partial(attention_step, config, width), attention_mesh, link.spec, link.spec, P())
            for width in set(plan.widths)
        }
        for width in plan.widths:
            exchange.begin(tokens=rows * width, tag=microbatches)
            link, states = programs[width](link, states, trunk)
            yield states

    def serve(link: afd.Link) -> None:
        layers = weights.load_experts(source, ffn_mesh, dtype)
        programs = {}
        for request in exchange.requests():  # it knows nothing of the prompts
            if request not in programs:
                step = functools.partial(ffn_step, request.tokens, request.tag)
                programs[request] = program(step, ffn_mesh, link.spec, link.spec)
            link = programs[request](link, layers)

    with connect(config, attention_mesh, ffn_mesh, rows * max(plan.widths), dtype, fp8, microbatches) as exchange:
        result, _ = exchange.run(attention=lambda link: follow(steps(link)), ffn=serve)
    return result

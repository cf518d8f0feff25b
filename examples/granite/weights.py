"""Puts each role's weights on its own mesh. Matrices keep the checkpoint's order, [out, in]."""

from typing import NamedTuple

import jax
import numpy as np
from checkpoint import Source
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike


class Layer(NamedTuple):
    attention_norm: jax.Array  # [hidden]
    qkv: jax.Array  # [(heads + 2 * kv heads) * head size, hidden]
    out: jax.Array  # [hidden, hidden]
    expert_norm: jax.Array  # [hidden]
    router: jax.Array  # [experts, hidden]


class Trunk(NamedTuple):
    """All but the experts."""

    embedding: jax.Array  # [vocabulary, hidden], also the output matrix
    layers: list[Layer]
    norm: jax.Array  # [hidden]


class Experts(NamedTuple):
    """Those of one layer."""

    gate_up: jax.Array  # [experts, 2 * intermediate, hidden]
    down: jax.Array  # [experts, hidden, intermediate]


def load_trunk(source: Source, mesh: Mesh, dtype: DTypeLike) -> Trunk:
    """A copy for every device of `mesh`."""
    config = source.config
    hidden, kv = config.hidden_size, config.num_key_value_heads * config.head_size

    def read(name: str, *shape: int) -> np.ndarray:
        return source.read(f"model.{name}.weight", shape).astype(dtype)

    def layer(name: str) -> list[np.ndarray]:
        qkv = [read(f"{name}.self_attn.{x}_proj", rows, hidden) for x, rows in (("q", hidden), ("k", kv), ("v", kv))]
        return [
            read(f"{name}.input_layernorm", hidden),
            np.concatenate(qkv),
            read(f"{name}.self_attn.o_proj", hidden, hidden),
            read(f"{name}.post_attention_layernorm", hidden),
            read(f"{name}.block_sparse_moe.router.layer", config.num_local_experts, hidden),
        ]

    def put(array: np.ndarray) -> jax.Array:
        # Not device_put, which compares the processes' copies with a collective.
        return jax.make_array_from_callback(array.shape, NamedSharding(mesh, PartitionSpec()), array.__getitem__)

    layers = [Layer(*map(put, layer(f"layers.{i}"))) for i in range(config.num_hidden_layers)]
    return Trunk(put(read("embed_tokens", config.vocab_size, hidden)), layers, put(read("norm", hidden)))


def load_experts(source: Source, mesh: Mesh, dtype: DTypeLike) -> list[Experts]:
    """Each device of `mesh` gets its own experts, and a process reads only those of its devices."""
    config = source.config
    count, hidden, inner = config.num_local_experts, config.hidden_size, config.intermediate_size
    padded = count + -count % mesh.size  # the exchange sends nothing to the extra ones

    def load(layer: int, part: str, *shape: int) -> jax.Array:
        name = f"model.layers.{layer}.block_sparse_moe.{part}.weight"

        def shard(index: tuple[slice, ...] | None) -> np.ndarray:
            own = range(padded)[index[0] if index else slice(None)]
            array = np.zeros((len(own), *shape), dtype)
            for expert in range(own.start, min(own.stop, count)):
                array[expert - own.start] = source.read(name, (count, *shape), expert)
            return array

        sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
        return jax.make_array_from_callback((padded, *shape), sharding, shard)

    return [
        Experts(load(i, "input_linear", 2 * inner, hidden), load(i, "output_linear", hidden, inner))
        for i in range(config.num_hidden_layers)
    ]

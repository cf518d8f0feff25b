"""`dispatch` and `combine` on global arrays. Each token goes to one rank, whatever the mesh is used for."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from afdep_jax._link import Link, Sent


def dispatch(per_rank: Callable[..., Link], link: Link, arrays: list[jax.Array], tag: Any) -> Link:
    """`arrays` are x, expert_ids, weights and perhaps scales."""
    mesh = link._channel.meshes["attention"]
    whole = len(arrays[0]), jax.typeof(arrays[0]).sharding.spec
    # No rank's share is empty, since jax 0.11.2 crashes while compiling a shard_map that has an empty argument.
    padding = -whole[0] % mesh.size if whole[0] else mesh.size
    if padding:
        if not jnp.issubdtype(arrays[1].dtype, jnp.signedinteger):
            arrays[1] = _signed(arrays[1])
        arrays = [
            jnp.pad(_reshard(array, mesh), ((0, padding), (0, 0)), constant_values=fill)
            for array, fill in zip(arrays, (0, -1, 0, 0), strict=False)
        ]
    traced_tag = [tag] if isinstance(tag, jax.Array) else []

    @jax.shard_map(mesh=mesh, in_specs=(link.spec, link.spec, PartitionSpec()), out_specs=link.spec)
    def send(link: Link, arrays: list[jax.Array], traced_tag: list[jax.Array]) -> Link:
        arrays = arrays if whole[0] else [array[:0] for array in arrays]
        scales = arrays[3] if arrays[3:] else None
        return per_rank(link, *arrays[:3], scales=scales, tag=traced_tag[0] if traced_tag else tag)

    after = send(link._newest(), [_reshard(array, mesh, mesh.axis_names) for array in arrays], traced_tag)
    sent = *link._sent, Sent(after._sent[-1].tokens, whole)
    return link._then(after._order, _tickets=after._tickets, _sent=sent, _unreceived=after._unreceived)


def combine(per_rank: Callable[[Link], tuple[Link, jax.Array]], link: Link) -> tuple[Link, jax.Array]:
    mesh, whole = link._channel.meshes["attention"], link._sent[0].whole
    after, y = jax.shard_map(per_rank, mesh=mesh, in_specs=(link.spec,), out_specs=link.spec)(link._newest())
    link = link._then(after._order, _tickets=after._tickets, _sent=after._sent)
    if whole is None:
        return link, y
    tokens, spec = whole
    if tokens != len(y):
        y = _reshard(y, mesh)[:tokens]
    return link, _reshard(y, mesh, *spec)


def _signed(ids: jax.Array) -> jax.Array:
    """Makes room for the -1 of padding. Ids that are too large stay too large."""
    return jnp.minimum(ids, min(jnp.iinfo(ids.dtype).max, 2**31 - 1)).astype(jnp.int32)


def _reshard(array: jax.Array, mesh: Mesh, *spec: Any) -> jax.Array:
    """Explicit axes must be told. Auto axes find their own way."""
    explicit = [name for name, kind in zip(mesh.axis_names, mesh.axis_types, strict=True) if kind == AxisType.Explicit]
    if not explicit:
        return array
    parts = [tuple(name for name in jax.tree.leaves(part) if name in explicit) or None for part in spec]
    return jax.sharding.reshard(array, NamedSharding(mesh, PartitionSpec(*parts)))

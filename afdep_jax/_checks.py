"""The checks that the calls make while tracing."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from afdep_jax._errors import ExchangeError
from afdep_jax._link import Link
from afdep_jax._settings import INT32_MAX, Role, whole_number


def check_link(call: str, link: Any, role: Role | None = None) -> None:
    if not isinstance(link, Link):
        raise TypeError(f"{call}: link must be a Link, from exchange.link() or the last call; got {type(link)}")
    if link._channel.closed:
        raise ExchangeError(f"{call}: the link's exchange is closed")
    if role not in (None, link._role) and not link._channel.same_mesh:
        raise ValueError(f"{call} is a call of the {role} role, but it was given a link of the {link._role} role")


def inside_shard_map() -> bool:
    return bool(jax.sharding.get_abstract_mesh().manual_axes)


def check_rank_view(call: str, link: Link) -> None:
    """That the call sees one rank's share of everything, on the link's own mesh."""
    mesh, here = link._channel.meshes[link._role], jax.sharding.get_abstract_mesh()
    if not inside_shard_map():
        raise ValueError(f"{call} must be called inside jax.shard_map, over the {link._role} mesh")
    if here.shape_tuple != mesh.shape_tuple:
        raise ValueError(
            f"{call}: expected a shard_map over the {link._role} mesh {dict(mesh.shape)}, got {dict(here.shape)}"
        )
    if set(here.manual_axes) != set(mesh.axis_names):
        raise ValueError(f"{call}: expected a shard_map over all of the axes {mesh.axis_names}, got {here.manual_axes}")
    if link._order.shape != (1,):
        raise ValueError(f"{call}: the link must be an argument of shard_map, with link.spec ({link.spec})")


def array(call: str, name: str, value: Any, shape: tuple[int | None, ...], *dtypes: Any) -> jax.Array:
    """`value` as an array of `shape`, where None is any number of tokens, and of one of `dtypes` or their kinds."""
    if not isinstance(value, jax.Array | np.ndarray):
        raise TypeError(f"{call}: {name} must be an array, got {type(value)}")
    if len(value.shape) != len(shape) or any(n not in (None, m) for n, m in zip(shape, value.shape, strict=True)):
        expected = ", ".join("tokens" if n is None else str(n) for n in shape)
        raise ValueError(f"{call}: {name} must have shape [{expected}], got {list(value.shape)}")
    if not any(jnp.issubdtype(value.dtype, dtype) for dtype in dtypes):
        expected = " or ".join(dtype.name if isinstance(dtype, np.dtype) else dtype.__name__ for dtype in dtypes)
        raise TypeError(f"{call}: {name} must have dtype {expected}, got {value.dtype}")
    return jnp.asarray(value)


def tag_number(call: str, tag: Any) -> int:
    return whole_number(f"{call}: tag", tag, -INT32_MAX - 1, INT32_MAX)


def tag_arguments(call: str, tag: Any, optional: bool = False) -> tuple[list[jax.Array], dict[str, Any]]:
    """A tag as operands and attributes. One that is known now costs the kernel no load."""
    if tag is None and optional:
        return [], {"traced_tag": False}
    if tag is None or isinstance(tag, numbers.Number):
        return [], {"traced_tag": False, "tag": tag_number(call, tag)}
    return [array(call, "tag", tag, (), jnp.integer).astype(jnp.int32)], {"traced_tag": True}

"""Two calls that only the benchmark uses."""

import jax

from afdep_jax import _checks
from afdep_jax._link import Link
from afdep_jax._primitives import call


def barrier(link: Link) -> Link:
    """Waits until every rank of both roles has come to its barrier of the same number."""
    _checks.check_link("barrier", link)
    if link._channel.same_mesh:
        raise ValueError("barrier needs disjoint meshes")
    (order,) = call("barrier", link, link._role, [])
    return link._then(order)


def copy(link: Link, x: jax.Array) -> tuple[Link, jax.Array]:
    """Copies `x` with no more than the rank's own SMs."""
    _checks.check_link("copy", link)
    if x.size * x.dtype.itemsize % 16:
        raise ValueError(f"copy: x must be a whole number of 16-byte vectors, got {x.dtype}{list(x.shape)}")
    order, y = call("copy", link, link._role, [x], [(x.shape, x.dtype)])
    return link._then(order), y

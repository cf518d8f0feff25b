"""A grouped matmul for each kind of device. `jax.lax.ragged_dot` is slow on both CPU and Hopper."""

import jax
import jax.numpy as jnp

BLOCK = 64  # Hopper's matmul instruction takes 64 rows


def grouped_matmul(x: jax.Array, w: jax.Array, group_sizes: jax.Array) -> jax.Array:
    """Multiplies each group of rows of `x [rows, in]` by its matrix of `w [groups, out, in]`.

    Rows past the last group are unspecified.
    """
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        return _tile_by_tile(x, w, group_sizes)
    hopper = getattr(device, "compute_capability", None) == "9.0"
    if hopper and x.dtype.itemsize == 2 and w.shape[1] % BLOCK == w.shape[2] % BLOCK == 0:
        return _hopper(x, w, group_sizes)
    return jax.lax.ragged_dot(x, w.swapaxes(1, 2), group_sizes)


def _hopper(x: jax.Array, w: jax.Array, group_sizes: jax.Array) -> jax.Array:
    from jax.experimental.pallas.ops.gpu.ragged_dot_mgpu import ragged_dot  # slow to import, and needs absl-py

    return ragged_dot(
        jnp.pad(x, ((0, -len(x) % BLOCK), (0, 0))),
        w,
        group_sizes=group_sizes,
        transpose_rhs=True,
        block_m=BLOCK,
        block_n=BLOCK,
        block_k=BLOCK,
        max_concurrent_steps=6,
        grid_block_n=1,
    )[: len(x)]


def _tile_by_tile(x: jax.Array, w: jax.Array, group_sizes: jax.Array) -> jax.Array:
    """Visits only the tiles that have live rows, and so reads only the matrices that are needed."""
    rows = len(x)
    tile = min(max(rows // len(w), 4), 64)
    tiles = (group_sizes + tile - 1) // tile
    first_row, first_tile = jnp.cumsum(group_sizes) - group_sizes, jnp.cumsum(tiles) - tiles
    x = jnp.pad(x, ((0, tile), (0, 0)))

    def multiply(i: jax.Array, y: jax.Array) -> jax.Array:
        # A group's last tile runs over into the next group, whose own tiles then overwrite those rows.
        group = jnp.sum(first_tile <= i) - 1
        row = first_row[group] + (i - first_tile[group]) * tile
        product = jax.lax.dynamic_slice_in_dim(x, row, tile) @ w[group].T
        return jax.lax.dynamic_update_slice_in_dim(y, product, row, axis=0)

    return jax.lax.fori_loop(0, tiles.sum(), multiply, jnp.zeros_like(x, shape=(len(x), w.shape[1])))[:rows]

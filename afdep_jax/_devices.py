"""Making the two meshes, and refusing pairs that cannot work."""

import functools
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from afdep_jax import _internals
from afdep_jax._native import cpu
from afdep_jax._settings import whole_number


def split_devices(attention: int, ffn: int) -> tuple[Mesh, Mesh]:
    """An attention mesh with axis "attn", and an FFN mesh with axis "ffn", on different devices.

    Attention gets the first devices. In a lone process with no GPU, it makes virtual CPU devices.
    """
    attention = whole_number("attention", attention, 1, cpu.MAX_RANKS)
    ffn = whole_number("ffn", ffn, 1, cpu.MAX_RANKS)
    ranks = attention + ffn
    if jax.default_backend() == "cpu" and jax.process_count() == 1:
        devices = _virtual_devices(attention, ffn)
    else:
        devices = sorted(jax.devices(), key=lambda device: (device.process_index, device.id))
    if len(devices) < ranks:
        raise ValueError(
            f"{attention} attention and {ffn} FFN ranks need {ranks} devices, but JAX sees {len(devices)} "
            f"({jax.default_backend()}). Run `python -m afdep_jax.launch -n {ranks} script.py`, which gives each "
            "rank a process and lets ranks share a GPU, or set JAX_PLATFORMS=cpu"
        )
    return Mesh(np.array(devices[:attention]), ("attn",)), Mesh(np.array(devices[attention:ranks]), ("ffn",))


@functools.cache
def _virtual_devices(attention: int, ffn: int) -> list[jax.Device]:
    # A CPU client runs one multi-device program at a time, so each role has its own. A client has a thread for
    # each device, and the spare devices leave some free while the others wait.
    count = 2 * max(attention, ffn)
    return _internals.new_cpu_devices(count)[:attention] + _internals.new_cpu_devices(count)[-ffn:]


def check_meshes(attention: Any, ffn: Any) -> bool:
    """Whether one mesh has both roles."""
    for name, mesh in (("attention_mesh", attention), ("ffn_mesh", ffn)):
        if not isinstance(mesh, Mesh) or not mesh.axis_names:
            raise TypeError(f"{name} must be a jax.sharding.Mesh with at least one axis, got {mesh!r}")
    if attention == ffn:
        return True
    ours, theirs = set(attention.devices.flat), set(ffn.devices.flat)
    if len(platforms := {device.platform for device in ours | theirs}) > 1:
        raise ValueError(f"both meshes must have one kind of device, got {sorted(platforms)}")
    if ours & theirs:
        raise ValueError(
            "the meshes must be disjoint, or one mesh with the same axes and order; "
            f"these differ and share {sorted(ours & theirs, key=str)}"
        )
    clients = [{(device.client, device.process_index) for device in side} for side in (ours, theirs)]
    if platforms == {"cpu"} and min(len(ours), len(theirs)) > 1 and clients[0] & clients[1]:
        raise ValueError(
            "these meshes would deadlock: a CPU client runs one multi-device program at a time, and both have "
            "devices of the same client. Use afdep_jax.split_devices, or give each rank its own process"
        )
    return False

"""The limits of an exchange, and the meshes that it takes."""

import re

import arrays
import jax
import jax.numpy as jnp
import pytest
from jax.sharding import Mesh

import afdep_jax as afd

SETTINGS = {"hidden": 8, "num_experts": 4, "top_k": 2, "capacity": 4}


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"hidden": 12}, ValueError, "hidden must be a multiple of 8, got 12"),
        ({"hidden": 0}, ValueError, "hidden must be from 8 to 32768, got 0"),
        ({"hidden": 32776}, ValueError, "hidden must be from 8 to 32768, got 32776"),
        ({"hidden": 8.0}, TypeError, "hidden must be a Python integer, got 8.0"),
        ({"num_experts": 4097}, ValueError, "num_experts must be from 1 to 4096, got 4097"),
        ({"top_k": 33}, ValueError, "top_k must be from 1 to 32, got 33"),
        ({"top_k": True}, TypeError, "top_k must be a Python integer, got True"),
        ({"capacity": 0}, ValueError, "capacity must be from 1 to"),
        ({"capacity": 2**29}, ValueError, "attention ranks x capacity x top_k must fit in int32, got 2147483648"),
        ({"capacity": 2**28, "hidden": 32768}, ValueError, "lower capacity or depth"),
        ({"depth": 65}, ValueError, "depth must be from 1 to 64, got 65"),
        ({"num_sms": 0}, ValueError, "num_sms must be from 1 to"),
        ({"dtype": jnp.int8}, ValueError, "dtype must be bfloat16, float16 or float32, got int8"),
        ({"dtype": "half an int"}, TypeError, "dtype must be a dtype, got 'half an int'"),
        (
            {"payload": jnp.float8_e5m2},
            ValueError,
            "payload must be float8_e4m3fn or dtype (bfloat16), got float8_e5m2",
        ),
        ({"timeout": 0}, ValueError, "timeout must be more than 0"),
        ({"timeout": float("nan")}, ValueError, "timeout must be more than 0"),
        ({"timeout": None}, ValueError, "timeout must be more than 0"),
    ],
)
def test_limits(changes, kind, message):
    with pytest.raises(kind, match=re.escape(message)):
        afd.Exchange(*afd.split_devices(2, 2), **SETTINGS | changes)


def test_split_devices():
    attention, ffn = afd.split_devices(attention=3, ffn=2)
    assert (dict(attention.shape), dict(ffn.shape)) == ({"attn": 3}, {"ffn": 2})
    assert not set(attention.devices) & set(ffn.devices)
    assert afd.split_devices(3, 2) == (attention, ffn)
    with pytest.raises(ValueError, match="ffn must be from 1 to 64, got 65"):
        afd.split_devices(1, 65)


def test_meshes_that_cannot_work():
    devices = afd.split_devices(4, 1)[0].devices
    first, middle, last = (Mesh(devices[start : start + 2], ("x",)) for start in range(3))
    with pytest.raises(TypeError, match=r"ffn_mesh must be a jax\.sharding\.Mesh"):
        afd.Exchange(first, list(devices), **SETTINGS)
    with pytest.raises(ValueError, match="must be disjoint, or one mesh"):
        afd.Exchange(first, middle, **SETTINGS)
    with pytest.raises(ValueError, match=r"would deadlock.*split_devices"):
        afd.Exchange(first, last, **SETTINGS)


def too_few_devices():
    with pytest.raises(ValueError) as caught:
        afd.split_devices(4, 4)
    return str(caught.value)


def test_too_few_devices_names_the_launcher(pool):
    assert all("python -m afdep_jax.launch -n 8" in message for message in pool.run(too_few_devices))


def construct(changes_in_process_1):
    changes = changes_in_process_1 if jax.process_index() == 1 else {}
    try:
        with afd.Exchange(*arrays.meshes("2A2F"), **SETTINGS | changes) as exchange:
            return exchange.roles
    except ValueError as error:
        return str(error)


def test_each_process_has_the_role_of_its_device(pool):
    assert pool.run(construct, {}) == [("attention",)] * 2 + [("ffn",)] * 2 + [()] * 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"top_k": 3}, "top_k differs between processes: process 0 has 2, process 1 has 3"),
        ({"hidden": 12}, "hidden must be a multiple of 8, got 12"),
    ],
)
def test_one_process_with_other_settings_is_an_error_in_all(pool, changes, message):
    assert all(message in result for result in pool.run(construct, changes)[:4])

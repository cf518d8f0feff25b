"""An exchange that cannot work is refused quickly, with its reason, in every process."""

import contextlib
import time
from unittest import mock

import arrays
import cases
import jax
import numpy as np
import pytest
import rig as rigs
from jax.sharding import Mesh

import afdep_jax as afd
from afdep_jax import _internals, _native, _windows


def _refusal_scene(settings, odd_process=None, ranks="2A2F", patch=None):
    """`settings`, `ranks` and `patch` are those of `odd_process` alone, if it is given."""
    odd = odd_process in (None, jax.process_index())
    meshes = arrays.meshes(ranks if odd else "2A2F")
    patches = {
        "build": mock.patch.object(_native, "SOURCE_SHA256", "0" * 64),
        "allocate": mock.patch.object(_windows.Windows, "_allocate", side_effect=RuntimeError("no room")),
        "connect": mock.patch.object(_native.backend(jax.default_backend()).Rank, "connect", _no_peer_access),
    }
    rigs.meet()
    start = time.monotonic()
    try:
        with patches[patch] if odd and patch else contextlib.nullcontext():
            afd.Exchange(*meshes, **rigs.SETTINGS | (settings if odd else {})).close()
    except Exception as error:
        return error, time.monotonic() - start
    return None, 0


def _no_peer_access(*_):
    raise RuntimeError("GPU 0 has no peer access to GPU 1")


def _assert_refused(results, words, kind=Exception):
    for error, seconds in results:
        assert isinstance(error, kind) and words in str(error), error
        assert seconds < 10


@pytest.mark.parametrize(
    "setting",
    [
        {"hidden": 144},
        {"num_experts": 13},
        {"top_k": 2},
        {"capacity": 8},
        {"dtype": "float16"},
        {"payload": "float8_e4m3fn"},
        {"depth": 2},
        {"timeout": 5},
        {"num_sms": 4},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_a_setting_that_differs(pool, setting):
    results = pool.run(_refusal_scene, setting, odd_process=2)
    _assert_refused(results, f"{next(iter(setting))} differs between processes", ValueError)


@pytest.mark.parametrize("ranks", ["3A1F", "1A1F"])
def test_meshes_that_differ(pool, ranks):
    """With 1A1F, the odd process thinks that it has no part."""
    _assert_refused(pool.run(_refusal_scene, {}, odd_process=3, ranks=ranks), "attention differs", ValueError)


def test_a_build_that_differs(pool):
    _assert_refused(pool.run(_refusal_scene, {}, odd_process=1, patch="build"), "the afdep_jax build differs")


@pytest.mark.parametrize("process", [0, 3])
@pytest.mark.parametrize(("patch", "words"), [("allocate", "no room"), ("connect", "no peer access")])
def test_every_process_hears_why_one_could_not_open(pool, patch, words, process):
    _assert_refused(pool.run(_refusal_scene, {}, odd_process=process, patch=patch), words)


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ({"hidden": 32776}, "hidden must be from 8 to 32768"),
        ({"hidden": 100}, "hidden must be a multiple of 8"),
        ({"top_k": 33}, "top_k must be from 1 to 32"),
        ({"num_experts": 4097}, "num_experts must be from 1 to 4096"),
        ({"capacity": 2**30}, "must fit in int32"),
        ({"depth": 65}, "depth must be from 1 to 64"),
        ({"num_sms": 257}, "num_sms must be from 1 to 256"),
        ({"timeout": 0}, "timeout must be more than 0"),
    ],
)
def test_a_limit_passed_in_one_process(pool, setting, words):
    _assert_refused(pool.run(_refusal_scene, setting, odd_process=1), words, ValueError)


def test_a_window_that_does_not_fit(world):
    cases.require(world, "2A2F")
    _assert_refused(world.run(_refusal_scene, {"hidden": 32768, "capacity": 2**26}), "lower capacity or depth")
    assert all(world.run(rigs.works))


@pytest.mark.cuda
def test_more_sms_than_a_ranks_share(pool):
    _assert_refused(pool.run(_refusal_scene, {"num_sms": 256}), "num_sms must be at most", ValueError)


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("attention", "ffn", "words"), [([0, 1], [2, 3], "would deadlock.*split_devices"), ([0, 1], [1, 0], "disjoint")]
)
def test_meshes_that_cannot_work(attention, ffn, words):
    devices = np.array(_internals.new_cpu_devices(4))
    with pytest.raises(ValueError, match=words):
        afd.Exchange(Mesh(devices[attention], ("a",)), Mesh(devices[ffn], ("f",)), **rigs.SETTINGS)

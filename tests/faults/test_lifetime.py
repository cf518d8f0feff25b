"""What an exchange holds, that it gives it all back, and what is left to use after close."""

import functools
import gc
import os
import stat
import threading
from pathlib import Path

import arrays
import cases
import jax
import numpy as np
import pytest
import rig as rigs
from rig import Rig

import afdep_jax as afd

# The windows of 200 such exchanges would overflow a GPU, even those of one role.
BIG = {"hidden": 2048, "capacity": 16384}


def _shared_files():
    links = [path for path in Path("/proc/self/fd").iterdir() if path.exists()]
    return [path for path in links if "memfd:afdep_jax" in os.readlink(path)]


def _holdings():
    gc.collect()
    return {
        "shared files": len(_shared_files()),
        "shared mappings": Path("/proc/self/maps").read_text().count("memfd:afdep_jax"),
        "python threads": threading.active_count(),
        "threads": len(os.listdir("/proc/self/task")),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "resident KiB": int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") // 1024,
    }


def _leak_scene():
    assert rigs.works(**BIG)
    for _ in range(10):
        Rig(**BIG).exchange.close()
    before = _holdings()
    for _ in range(200):
        Rig(**BIG).exchange.close()
    after = _holdings()
    assert rigs.works(**BIG)
    return before, after, _holdings()


def test_200_exchanges_leak_nothing(world):
    cases.require(world, "2A2F")
    for before, after, after_use in world.run(_leak_scene):
        for name in ("shared files", "shared mappings", "python threads"):
            assert max(after[name], after_use[name]) <= before[name], name
        # gRPC and XLA grow their pools now and then. A leak would add 200, or a control block's 41 KiB each time.
        for name, slack in (("threads", 16), ("descriptors", 16), ("resident KiB", 6000)):
            assert after[name] <= before[name] + slack, name


def _privacy_scene():
    named = set(os.listdir("/dev/shm"))
    with Rig().exchange:
        files = [(stat.S_IMODE(path.stat().st_mode), path.stat().st_nlink) for path in _shared_files()]
        return files, [name for name in set(os.listdir("/dev/shm")) - named if "afd" in name]


def test_shared_memory_has_no_name_and_one_user(world):
    cases.require(world, "2A2F")
    files, named = zip(*world.run(_privacy_scene), strict=True)
    assert {file for process in files for file in process} == {(0o600, 0)}
    assert not any(named)


def _after_close_scene():
    rig, errors = Rig("1both"), {}
    exchange, mesh = rig.exchange, rig.meshes["attention"]
    if not exchange.roles:
        exchange.close()
        return errors, rigs.works("1A1F")

    def layer(link, x, ids, weights, first):
        return afd.combine(rigs.answer(afd.dispatch(link, x, ids, weights), first))[1]

    link, given = exchange.link("attention"), (*rig.inputs(0), rig.first_experts)
    jitted, compiled = arrays.per_rank(layer, mesh), rig.compile("attention", layer, *given)
    leaves, structure = jax.tree.flatten(link)
    # This one never looks at the link again, so only the handlers or the kernels can turn it away.
    hidden = jax.jit(lambda leaves, *given: jitted(jax.tree.unflatten(structure, leaves), *given))
    uses = {
        "jitted": lambda: jitted(link, *given),
        "compiled": lambda: compiled(link, *given),
        "hidden": lambda: hidden(leaves, *given),
    }
    for use in [*uses.values()] * 3:
        np.testing.assert_array_equal(use(), rigs.right(*rigs.tokens(0, 0)))
    exchange.close()
    exchange.close()
    uses |= {
        "link": lambda: exchange.link("ffn"),
        "run": lambda: exchange.run(attention=print),
        "begin": lambda: exchange.begin(tokens=1),
        "requests": lambda: next(exchange.requests()),
        "check": exchange.check,
        "stats": exchange.stats,
    }
    for name, use in uses.items():
        try:
            errors[name] = "NaN" if np.isnan(use()).all() else "numbers"
        except Exception as error:
            errors[name] = str(error)
    return errors, rigs.works("1A1F")


@functools.cache
def _after_close(backend):
    return backend.run(_after_close_scene)[0]


@pytest.mark.parametrize("use", ["jitted", "compiled", "hidden", "link", "run", "begin", "requests", "check", "stats"])
def test_use_after_close_is_a_clear_error(backend, use):
    errors, recovered = _after_close(backend)
    # A replayed graph runs no host code that could raise.
    assert "closed" in errors[use] or (use, errors[use], backend.on_gpu) == ("hidden", "NaN", True), errors[use]
    assert recovered

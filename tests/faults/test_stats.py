"""`exchange.stats()` finds a hot expert and a straggler."""

import time

import numpy as np
import pytest
import rig as rigs
from rig import LARGE, SMALL, Rig

STEPS, NAP = 3, 0.3


def _stats_scene(count, layout, late):
    rig = Rig()
    steps = {"attention": rig.attention(count), "ffn": rig.ffn(tokens=count, layout=layout)}

    def program(role):
        def function(link):
            for step in range(STEPS):
                time.sleep(NAP * (late == role and rig.has(role, 1)))
                link = steps[role](link, step)

        return function

    with rig.exchange as exchange:
        fresh = exchange.stats()
        rigs.meet()
        exchange.run(**{role: program(role) for role in steps})
        return fresh, exchange.stats()


def _stats(world, *arguments):
    fresh, used = (
        [one for process in part for one in process] for part in zip(*world.run(_stats_scene, *arguments), strict=True)
    )
    assert not any(one.exchanges or any(one.wait_seconds) or any(one.tokens_per_expert.values()) for one in fresh)
    assert [(one.role, one.rank, one.exchanges) for one in used] == [
        (role, rank, STEPS) for role in ("attention", "ffn") for rank in range(2)
    ]
    return used


@pytest.mark.parametrize("layout", ["expert", "token"])
@pytest.mark.parametrize("count", [SMALL, LARGE])
def test_tokens_per_expert(backend, count, layout):
    ids = np.ravel([rigs.tokens(step, rank, count)[1] for step in range(STEPS) for rank in range(2)])
    wanted = list(enumerate(np.bincount(ids, minlength=12)))
    got = [one.tokens_per_expert for one in _stats(backend, count, layout, None)]
    assert got == [{}, {}, dict(wanted[:6]), dict(wanted[6:])]


@pytest.mark.parametrize(("late", "count"), [("attention", SMALL), ("attention", LARGE), ("ffn", SMALL)])
def test_a_straggler_stands_out(pool, late, count):
    for one in _stats(pool, count, "expert", late):
        if one.role != late:
            prompt, straggler = one.wait_seconds
            assert prompt < STEPS * NAP / 2 < straggler < STEPS * NAP + 5, one

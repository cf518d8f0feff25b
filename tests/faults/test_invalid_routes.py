"""An invalid route costs its own token, and nothing else."""

import functools
import time

import arrays
import cases
import jax
import numpy as np
import pytest
import rig as rigs
from rig import LARGE, SMALL, Rig

import afdep_jax as afd

IDS = {"dummy": 12, "duplicate": None, "negative": -2, "wide": 2**32}
REPEATS = 4  # of each input in the same buffers, so that a GPU replays its graph


def _places(count):
    """Rank, token and slot; and None for an exchange with valid routes."""
    return [None, (0, 0, 0), (1, count - 1, 2), (1, count // 2, 1), None]


def _tokens(kind, count, step, rank):
    x, ids, weights = rigs.tokens(step, rank, count)
    ids, place = ids.astype(np.int64 if kind == "wide" else np.int32), _places(count)[step]
    if place and place[0] == rank:
        _, token, slot = place
        ids[token, slot] = IDS[kind] or ids[token, slot - 1]
    return x, ids, weights


def _route_scene(kind, count, graphs):
    rig, steps, errors, replayed = Rig(), range(len(_places(count))), {}, set()
    mesh, answer = rig.meshes["attention"], rig.ffn(tokens=count)

    def attention(link):
        options = {} if graphs or jax.default_backend() == "cpu" else rigs.GRAPHS_OFF
        program = arrays.per_rank(rigs.round_trip, mesh, donate_argnums=0, compiler_options=options)
        with jax.enable_x64(kind == "wide"):
            for step in steps:
                given = arrays.put(mesh, functools.partial(_tokens, kind, count, step))
                for repeat in range(REPEATS):
                    calls = rigs.handler_calls()
                    link, y = program(link, *given)
                    rig.record((step, repeat), y)
                    del y
                    if rigs.handler_calls() == calls:
                        replayed.add(step)
                    try:
                        rig.exchange.check()
                    except afd.RouteError as error:
                        errors[step, repeat] = error

    def ffn(link):
        for _ in range(len(steps) * REPEATS):
            link = answer(link)

    return rig.play(attention, ffn), errors, replayed


@pytest.mark.parametrize(
    ("count", "graphs"),
    [(SMALL, False), (LARGE, False), *(pytest.param(count, True, marks=pytest.mark.cuda) for count in (SMALL, LARGE))],
)
@pytest.mark.parametrize("kind", IDS)
def test_that_row_is_nan_and_the_exchange_goes_on(backend, kind, count, graphs):
    seen, errors, replayed = zip(*backend.run(_route_scene, kind, count, graphs), strict=True)
    assert [one.error for one in seen] == [None] * len(seen)
    for step, place in enumerate(_places(count)):
        for repeat in range(REPEATS):
            got = rigs.outputs(seen, (step, repeat))
            wanted = [rigs.right(*_tokens(kind, count, step, rank)) for rank in range(2)]
            raised = [process[step, repeat] for process in errors if (step, repeat) in process]
            assert len(raised) == bool(place)
            if place:
                rank, token, slot = place
                wanted[rank][token] = np.nan
                expert_id = _tokens(kind, count, step, rank)[1][token, slot]
                assert (raised[0].rank, raised[0].token, raised[0].expert_id) == (rank, token, expert_id)
                assert f"attention rank {rank}, token {token} has expert id {expert_id}," in str(raised[0])
            np.testing.assert_array_equal([got[0], got[1]], wanted)
        if place:
            assert any(step in process for process in replayed[:2]) == graphs


def _unnoticed_scene(noticed_by):
    """Both senders have an invalid route, and nothing calls `check`."""
    rig, raised = Rig(), []
    exchange, attend, answer = rig.exchange, rig.attention(), rig.ffn()

    def invalid(rank):
        x, ids, weights = rigs.tokens(0, rank)
        return x, np.full_like(ids, 99), weights

    def attention(link):
        mesh = rig.meshes["attention"]
        jax.block_until_ready(arrays.per_rank(rigs.round_trip, mesh)(link, *arrays.put(mesh, invalid)))
        if noticed_by == "begin":
            with pytest.raises(afd.RouteError) as caught:
                exchange.begin(tokens=1)
            raised.append(caught.value)

    with exchange:
        try:
            exchange.run(attention=attention, ffn=answer)
        except afd.RouteError as error:
            raised.append(error)
        exchange.run(attention=attend, ffn=answer)
    return rig.seen, len(raised)


@pytest.mark.parametrize("noticed_by", ["run", "begin"])
def test_it_is_raised_once_and_the_next_run_is_right(world, noticed_by):
    cases.require(world, "2A2F")
    seen, raised = zip(*world.run(_unnoticed_scene, noticed_by), strict=True)
    assert list(raised) == [int(any(role == "attention" for role, _ in one.ranks)) for one in seen]
    rigs.assert_right(seen, 0)


@pytest.mark.cpu_only
def test_it_is_logged_at_once_and_raised_by_close(caplog):
    rig = Rig("1both")
    mesh = rig.meshes["attention"]

    def layer(link, x, ids, weights, first):
        return afd.combine(rigs.answer(afd.dispatch(link, x, ids.at[3, 0].set(-7), weights), first))

    with jax.set_mesh(mesh):
        arrays.per_rank(layer, mesh)(rig.exchange.link("attention"), *rig.inputs(0), rig.first_experts)
    deadline = time.monotonic() + 10
    while not caplog.text and time.monotonic() < deadline:
        time.sleep(0.02)
    assert "token 3 has expert id -7" in caplog.text
    with pytest.raises(afd.RouteError, match="token 3"):
        rig.exchange.close()

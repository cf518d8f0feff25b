"""Peers that raise, close early, freeze, dawdle or are interrupted. Those that die are in test_processes.py."""

import asyncio
import os
import signal
import threading
import time

import arrays
import cases
import jax
import pytest
import rig as rigs
from rig import Rig

import afdep_jax as afd
from afdep_jax import _bootstrap

CULPRITS = [("attention", 1), ("ffn", 1)]


def _second_step_scene(role, rank, deed, timeout=3600, nap=0):
    """One good exchange; then the culprit does its deed while the others start a second."""
    rig = Rig(timeout=timeout)
    steps = {"attention": rig.attention(), "ffn": rig.ffn(tokens=rigs.SMALL)}
    rigs.meet()
    rig.exchange.run(**steps)

    def program(own_role):
        def function(link):
            _bootstrap.gather(None, f"all inside run, {rig.exchange._channel}", range(4))
            if own_role == role and rig.has(role, rank):
                rig.seen.fault_at = time.monotonic()
                if deed == "raise":
                    raise ZeroDivisionError("on purpose")
                if deed == "leave":
                    return
                if deed == "freeze" and jax.process_count() > 1 and jax.default_backend() == "cpu":
                    _stop_for(nap)
                else:
                    time.sleep(nap)
            steps[own_role](link, 1)

        return function

    seen = rig.play(program("attention"), program("ffn"))
    seen.recovered = rigs.works()
    return seen


def _stop_for(seconds):
    """Every thread stops, the exchange's own too."""
    waker = os.spawnlp(
        os.P_NOWAIT, "sh", "sh", "-c", f"kill -STOP {os.getpid()}; sleep {seconds}; kill -CONT {os.getpid()}"
    )
    os.waitpid(waker, 0)


def _split(seen):
    """The culprit, and those that depend on it. An FFN rank never waits for another, and may have closed by then."""
    (culprit,) = [one for one in seen if one.fault_at]
    others = [one for one in rigs.members(seen) if one is not culprit]
    return culprit, [one for one in others if "attention" in (one.ranks[0][0], culprit.ranks[0][0])]


@pytest.mark.parametrize(("role", "rank"), CULPRITS)
def test_a_peer_that_raises(world, role, rank):
    cases.require(world, "2A2F")
    seen = world.run(_second_step_scene, role, rank, "raise")
    culprit, others = _split(seen)
    assert isinstance(culprit.error, ZeroDivisionError)
    if others:
        rigs.assert_blame(others, role, rank, "raised ZeroDivisionError: on purpose")
    assert all(one.error_at - culprit.fault_at < 5 and one.recovered for one in rigs.members(seen))
    rigs.assert_right(seen, 0)
    if role == "ffn":
        rigs.assert_nan(seen, 1, rigs.LOST[role])


@pytest.mark.parametrize(("role", "rank"), CULPRITS)
def test_a_peer_that_closes_early(pool, role, rank):
    seen = pool.run(_second_step_scene, role, rank, "leave")
    culprit, others = _split(seen)
    rigs.assert_blame(others, role, rank, "closed early")
    assert all(one.error_at - culprit.fault_at < 5 and one.recovered for one in rigs.members(seen))
    rigs.assert_nan(seen, 1, rigs.LOST[role])


@pytest.mark.cpu_only
@pytest.mark.parametrize("role", ["attention", "ffn"])
def test_a_role_that_returns_early_in_one_process(role):
    seen = _second_step_scene(role, 0, "leave", timeout=30)
    rigs.assert_blame([seen], role, 0, "finished or closed early")
    assert seen.error_at - seen.fault_at < 5 and seen.recovered


@pytest.mark.cpu_only
@pytest.mark.parametrize("role", ["attention", "ffn"])
def test_close_frees_a_program_whose_peer_never_ran(role):
    rig = Rig(timeout=30)
    function, arguments = (
        (rigs.round_trip, rig.inputs(0)) if role == "attention" else (rigs.answer, [rig.first_experts])
    )
    rig.compile(role, function, *arguments)(rig.exchange.link(role), *arguments)
    with pytest.raises(afd.PeerError, match="closed early"):
        rig.exchange.close()


@pytest.mark.parametrize(("role", "rank"), CULPRITS)
def test_a_frozen_peer_is_named_at_the_timeout(pool, role, rank):
    seen = pool.run(_second_step_scene, role, rank, "freeze", timeout=1.5, nap=3)
    culprit, others = _split(seen)
    rigs.assert_blame(others, role, rank, "did not answer within timeout=1.5 s")
    assert all(1 < one.error_at - culprit.fault_at < 3 for one in others)
    assert all(one.recovered for one in seen)
    rigs.assert_nan(others, 1, rigs.LOST[role])


def test_a_slow_peer_is_no_fault(pool):
    """It takes longer than a dead one takes to be noticed."""
    seen = pool.run(_second_step_scene, "ffn", 1, "dawdle", nap=5.5)
    assert [one.error for one in seen] == [None] * len(seen)
    rigs.assert_right(seen, 1)


def _interrupt_scene(role, inside_run):
    """The role's first rank waits for peers that never send, until Ctrl-C."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    rig = Rig("1A1F", timeout=30)
    asyncio.run(asyncio.sleep(0))  # which sets a handler of its own, and then restores Python's
    step = rig.attention() if role == "attention" else rig.ffn()

    def press():
        rig.seen.fault_at = time.monotonic()
        os.kill(os.getpid(), signal.SIGINT)

    def idle(link):
        while True:
            rig.exchange.check()
            time.sleep(0.01)

    rigs.meet()
    try:
        with rig.exchange:
            if step:
                threading.Timer(0.5, press).start()
            if step and not inside_run:
                step(rig.exchange.link(role))
                time.sleep(10)
            rig.exchange.run(**{"attention": idle, "ffn": idle} | {role: step})
    except (KeyboardInterrupt, afd.PeerError) as error:
        rig.seen.error, rig.seen.error_at = error, time.monotonic()
    finally:
        signal.signal(signal.SIGINT, before)
    rig.seen.recovered = rigs.works("1A1F")
    return rig.seen


@pytest.mark.parametrize("inside_run", [True, False], ids=["run", "bare"])
@pytest.mark.parametrize("role", ["attention", "ffn"])
def test_ctrl_c_frees_a_waiting_rank(world, role, inside_run):
    seen = world.run(_interrupt_scene, role, inside_run)
    culprit, others = _split(seen)
    assert isinstance(culprit.error, KeyboardInterrupt)
    assert culprit.error_at - culprit.fault_at < 2
    if others:
        rigs.assert_blame(others, role, 0, "Ctrl-C")
    assert all(one.recovered for one in seen)


def _last_reply_scene(count):
    rig = Rig()
    mesh = rig.meshes["attention"]

    def attention(link):
        link = arrays.per_rank(afd.dispatch, mesh)(link, *rig.inputs(0, count))
        while not all(map(rig.exchange._windows.board.closed, (2, 3))):
            time.sleep(0.01)
        time.sleep(0.3)
        rig.record(0, arrays.per_rank(afd.combine, mesh)(link)[1])

    return rig.play(attention, rig.ffn())


@pytest.mark.parametrize("count", [rigs.SMALL, rigs.LARGE])
def test_closing_right_after_the_last_reply_is_no_fault(pool, count):
    seen = pool.run(_last_reply_scene, count)
    assert [one.error for one in seen] == [None] * len(seen)
    rigs.assert_right(seen, 0)

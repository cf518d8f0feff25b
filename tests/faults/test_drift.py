"""Programs that disagree with each other: too many tokens or rows, the wrong tags, and stale links."""

import arrays
import cases
import jax
import numpy as np
import pytest
import rig as rigs
from rig import LARGE, SMALL, Rig

import afdep_jax as afd


def _receive_scene(count, tag, options):
    rig = Rig()
    attend, mesh, sizes = rig.attention(count, tag), rig.meshes["ffn"], []

    def layer(link, first):
        link, batch = afd.receive(link, **options)
        return afd.reply(link, rigs.experts(batch, first)), batch.count if batch.counts is None else batch.group_sizes

    def ffn(link):
        _, live = arrays.per_rank(layer, mesh)(link, rig.first_experts)
        sizes.extend(int(arrays.share(live, mesh, rank).sum()) for rank in arrays.local_ranks(mesh))

    return rig.play(attend, ffn), sizes


# That nothing is written out of bounds is for the sanitizers, in tests/native.
@pytest.mark.parametrize(
    ("count", "options", "role", "words"),
    [
        (5, {"tokens": 4}, "attention", "sent 5 tokens in exchange 0, but FFN rank"),
        (LARGE, {"tokens": 1, "layout": "token"}, "attention", "receive(tokens=1)"),
        (LARGE, {"tokens": LARGE - 1}, "attention", f"receive(tokens={LARGE - 1})"),
        (SMALL, {"tokens": SMALL, "rows": 2}, "ffn", "called receive(rows=2)"),
        (SMALL, {"tokens": SMALL, "rows": 32, "align": 32}, "ffn", "called receive(rows=32)"),
        (LARGE, {"rows": LARGE, "layout": "token"}, "ffn", f"called receive(rows={LARGE})"),
        (SMALL, {"tokens": SMALL, "tag": -4}, "attention", "sent tag 3 in exchange 0"),
        (LARGE, {"tag": 0}, "attention", "called receive(tag=0)"),
    ],
)
def test_a_receive_that_does_not_suit_its_senders(backend, count, options, role, words):
    seen, sizes = zip(*backend.run(_receive_scene, count, 3, options), strict=True)
    for one in rigs.members(seen):
        assert isinstance(one.error, afd.PeerError) and one.error.role == role and words in str(one.error), one.error
    assert [size for process in sizes for size in process] == [0, 0]
    rigs.assert_nan(seen, 0)


def _tags_scene():
    rig = Rig()
    mesh = rig.meshes["attention"]

    def attention(link):
        program = arrays.per_rank(lambda link, tag, *given: rigs.round_trip(link, *given, tag[0]), mesh)
        for step, tags in enumerate([(7, 7), (8, 9), (10, 10)]):
            link, y = program(link, arrays.put(mesh, lambda rank, tags=tags: np.int32([tags[rank]])), *rig.inputs(step))
            rig.record(step, y)

    answer = rig.ffn(tokens=SMALL)
    return rig.play(attention, lambda link: answer(answer(answer(link))))


def test_senders_whose_tags_differ_and_the_exchange_stays_failed(world):
    cases.require(world, "2A2F")
    seen = world.run(_tags_scene)
    rigs.assert_blame(rigs.members(seen), "attention", 1, "sent tag 9 in exchange 1, but attention rank 0 sent tag 8")
    rigs.assert_nan(seen, 1)
    rigs.assert_nan(seen, 2)
    rigs.assert_nan(seen, 0, lost_experts=[])  # a failure may overtake an earlier exchange


def _ping_pong_scene(ffn_layers):
    rig = Rig(depth=2)
    mesh = rig.meshes["attention"]

    def two_layers(link, *given):
        outputs = []
        for layer in range(2):
            for microbatch in range(2):
                link = afd.dispatch(link, *given[2 * layer + microbatch], tag=layer)
            for _ in range(2):
                link, y = afd.combine(link)
                outputs.append(y)
        return outputs

    def attention(link):
        for step, y in enumerate(arrays.per_rank(two_layers, mesh)(link, *map(rig.inputs, range(4)))):
            rig.record(step, y)

    answers = [rig.ffn(tokens=SMALL, tag=layer) for layer in range(2)]

    def ffn(link):
        for layer in ffn_layers:
            link = answers[layer](link)

    return rig.play(attention, ffn)


def test_ping_pong_against_an_ffn_that_takes_one_microbatch_after_the_other(backend):
    seen = backend.run(_ping_pong_scene, [0, 1, 0, 1])
    for one in rigs.members(seen):
        assert isinstance(one.error, afd.PeerError) and "called receive(tag=1)" in str(one.error), one.error
    rigs.assert_nan(seen, 0, lost_experts=[])  # a failure may overtake an earlier exchange
    for step in (1, 2, 3):
        rigs.assert_nan(seen, step)


def test_ping_pong_against_an_ffn_in_step(backend):
    seen = backend.run(_ping_pong_scene, [0, 0, 1, 1])
    assert not any(one.error for one in seen)
    for step in range(4):
        rigs.assert_right(seen, step)


def _stale_scene(call):
    """Makes `call` twice with the same link."""
    rig = Rig("1A1F")

    def program(function, role):
        return arrays.per_rank(function, rig.meshes[role])

    def attention(link):
        if call == "dispatch":
            jax.block_until_ready(program(afd.dispatch, "attention")(link, *rig.inputs(1)))
        sent = program(afd.dispatch, "attention")(link, *rig.inputs(0))
        link, y = program(afd.combine, "attention")(sent)
        rig.record(0, y)
        if call == "combine":
            rig.record(1, program(afd.combine, "attention")(sent)[1])
        else:
            rig.record(1, program(rigs.round_trip, "attention")(link, *rig.inputs(1))[1])

    def receive(link, first):
        link, batch = afd.receive(link, tokens=SMALL)
        return link, rigs.experts(batch, first)

    def ffn(link):
        if call == "receive":
            jax.block_until_ready(program(receive, "ffn")(link, rig.first_experts))
        received = program(receive, "ffn")(link, rig.first_experts)
        for _ in range(1 + (call == "reply")):
            link = program(afd.reply, "ffn")(*received)
        program(receive, "ffn")(link, rig.first_experts)

    return rig.play(attention, ffn)


@pytest.mark.parametrize(
    ("call", "role"), [("dispatch", "attention"), ("combine", "attention"), ("receive", "ffn"), ("reply", "ffn")]
)
def test_a_stale_link(backend, call, role):
    seen = backend.run(_stale_scene, call)
    rigs.assert_blame(rigs.members(seen), role, 0, "stale link")
    rigs.assert_nan(seen, 0, lost_experts=[])  # a failure may overtake an earlier exchange
    rigs.assert_nan(seen, 1)

"""Links through JAX's transformations. Each function here returns the number of attention ranks that it checked."""

import dataclasses
import functools
import sys

import arrays
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import toy
from cases import Step, require
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P

import afdep_jax as afd

LAYERS = 3


def in_jit(step, state):
    for _ in range(LAYERS):
        state = jax.jit(step)(state)
    return state


def in_scan(step, state):
    return jax.lax.scan(lambda state, _: (step(state), None), state, length=LAYERS)[0]


def in_while_loop(step, state):
    return jax.lax.while_loop(lambda s: s[0] < LAYERS, lambda s: (s[0] + 1, step(s[1])), (0, state))[1]


def in_cond(step, state):
    """The branch that is not taken must send nothing."""
    return jax.lax.fori_loop(0, 2 * LAYERS, lambda i, s: jax.lax.cond(i % 2 == 0, step, lambda s: s, s), state)


def unrolled(step, state):
    for _ in range(LAYERS):
        state = step(state)
    return state


def in_flight_across(repeat):
    case = toy.case()
    exchange, attention_mesh, ffn_mesh = case.open()

    def attention(link, x, ids, weights):
        link = afd.dispatch(link, x, ids, weights)
        return afd.combine(repeat(lambda link: afd.dispatch(*afd.combine(link), ids, weights), link))

    def ffn(link):
        def answer(state):
            return afd.reply(state[0], toy.experts(state[1]))

        return answer(repeat(lambda state: afd.receive(answer(state)), afd.receive(link)))

    with exchange:
        result, _ = exchange.run(
            attention=lambda link: arrays.per_rank(attention, attention_mesh)(link, *toy.tokens(case, attention_mesh)),
            ffn=arrays.per_rank(ffn, ffn_mesh),
        )
    return toy.assert_output(case, attention_mesh, result and result[1], LAYERS + 1)


@pytest.mark.parametrize("repeat", [in_jit, in_scan, in_while_loop, in_cond])
def test_exchanges_in_flight_pass_through(backend, repeat):
    assert sum(backend.run(in_flight_across, repeat)) == 2


def call_by_call(wrap, ranks):
    """Two microbatches in flight, from each program to the next."""
    case = toy.case(ranks, depth=2)
    exchange, attention_mesh, ffn_mesh = case.open()
    dispatch, combine = wrap(afd.dispatch, attention_mesh), wrap(afd.combine, attention_mesh)

    def attention(link):
        for number in range(2):
            link = dispatch(link, *toy.tokens(case, attention_mesh, number))
        link, first = combine(link)
        return first, combine(link)[1]

    def receive(link):
        link, batch = afd.receive(link)
        return link, toy.experts(batch)

    def ffn(link):
        link, first = wrap(receive, ffn_mesh)(link)
        link, second = wrap(receive, ffn_mesh)(link)
        reply = wrap(afd.reply, ffn_mesh)
        return reply(reply(link, first), second)

    with exchange:
        outputs, _ = exchange.run(attention=attention, ffn=ffn)
    return sum(toy.assert_output(case, attention_mesh, y, number=n) for n, y in enumerate(outputs or ())) // 2


def donating(function, mesh):
    return arrays.per_rank(function, mesh, donate_argnums=0)


def without_jit(function, mesh):
    return jax.shard_map(function, mesh=mesh, in_specs=P(mesh.axis_names), out_specs=P(mesh.axis_names))


def without_check_vma(function, mesh):
    spec = P(mesh.axis_names)
    return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False))


@pytest.mark.parametrize("wrap", [donating, without_jit, without_check_vma])
def test_a_program_for_each_call(backend, wrap):
    assert sum(backend.run(call_by_call, wrap, "2A2F")) == 2


def takes_the_slow_path(program, *args):
    seen = []
    sys.setprofile(lambda frame, event, arg: seen.append(frame.f_code.co_name))
    try:
        program(*args)
    finally:
        sys.setprofile(None)
    return "cache_miss" in seen


def dropping_the_link(repeat):
    """The FFN program returns nothing, and one link serves again and again."""
    case = toy.case()
    exchange, attention_mesh, ffn_mesh = case.open()

    def layers(link, x, ids, weights):
        return repeat(lambda state: toy.attention_layer(*state, ids, weights), (link, x))[1]

    def attention(link):
        tokens = toy.tokens(case, attention_mesh)
        arrays.per_rank(lambda *args: (layers(*args), None)[1], attention_mesh)(link, *tokens)
        return arrays.per_rank(layers, attention_mesh)(link, *tokens)

    def ffn(link):
        program = arrays.per_rank(lambda link: (repeat(toy.ffn_layer, link), None)[1], ffn_mesh)
        return [takes_the_slow_path(program, link) for _ in range(2)]

    with exchange:
        y, slow = exchange.run(attention=attention, ffn=ffn)
        assert all(rank.exchanges == 2 * LAYERS for rank in exchange.stats())
    return toy.assert_output(case, attention_mesh, y, LAYERS), slow


@pytest.mark.parametrize("repeat", [unrolled, in_jit, in_scan, in_while_loop, in_cond])
def test_calls_run_when_their_results_are_dropped(backend, repeat):
    checked, slow = zip(*backend.run(dropping_the_link, repeat), strict=True)
    assert sum(checked) == 2
    if repeat is not in_while_loop or jax.__version_info__ >= (0, 12):  # before, JAX did not look inside one
        assert {tuple(calls) for calls in slow if calls} == {(True, False)}, "only the first call may be slow"


def on_several_axes(axis_type):
    """Ranks follow the order of the mesh, which here is not that of the devices."""
    case = toy.case("4A2F")
    attention_devices, ffn_devices = (mesh.devices for mesh in arrays.meshes(case.ranks))
    attention_mesh = Mesh(attention_devices.reshape(2, 2).T, ("data", "tensor"), axis_types=(axis_type,) * 2)
    ffn_mesh = Mesh(ffn_devices[::-1].reshape(2, 1), ("x", "y"), axis_types=(axis_type,) * 2)

    def attention(link):
        assert link.spec == P(("data", "tensor"))
        return arrays.per_rank(toy.attention_layer, attention_mesh)(link, *toy.tokens(case, attention_mesh))[1]

    def ffn(link):
        link, batch = afd.receive(link)
        return afd.reply(link, toy.experts(batch)), batch.x

    with afd.Exchange(attention_mesh, ffn_mesh, **case.settings) as exchange:
        y, result = exchange.run(attention=attention, ffn=arrays.per_rank(ffn, ffn_mesh))
    for rank in arrays.local_ranks(ffn_mesh):
        wanted = case.batch(0, rank)[0]["x"]
        np.testing.assert_array_equal(arrays.share(result[1], ffn_mesh, rank)[: len(wanted)], wanted)
    return toy.assert_output(case, attention_mesh, y)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_meshes_with_several_axes(world, axis_type):
    require(world, "4A2F")
    assert sum(world.run(on_several_axes, axis_type)) == 4


def one_link_twice(spread):
    """The first dispatch has slow inputs and the second has none, so XLA would like to swap them."""
    case = toy.case()
    exchange, attention_mesh, ffn_mesh = case.open()

    def attention(link, first, second):
        x = functools.reduce(lambda x, _: jnp.dot(x, jnp.eye(case.hidden), precision="highest"), range(20), first[0])
        _, y = afd.combine(afd.dispatch(link, x, *first[1:], tag=0))
        _, z = afd.combine(afd.dispatch(link, *second, tag=1))
        return y, z

    program = jax.jit(attention) if spread else arrays.per_rank(attention, attention_mesh)
    ffn = arrays.per_rank(lambda link: toy.ffn_layer(toy.ffn_layer(link, tag=0), tag=1), ffn_mesh)
    with exchange:
        ys, _ = exchange.run(
            attention=lambda link: program(link, *(toy.tokens(case, attention_mesh, n) for n in (0, 1))), ffn=ffn
        )
    return sum(toy.assert_output(case, attention_mesh, y, number=n) for n, y in enumerate(ys or ()))


@pytest.mark.parametrize("spread", [False, True])
def test_a_link_used_twice_in_one_program_keeps_the_programs_order(backend, spread):
    assert sum(backend.run(one_link_twice, spread)) == 4


def sliced_and_stacked(unroll):
    """Slices of whole 256-byte lines are the ones that XLA on a GPU would fuse into a second copy of the call."""
    case = toy.case(steps=3, tokens=64)
    exchange, attention_mesh, ffn_mesh = case.open()

    def attention(link, *steps):
        stacked = jax.tree.map(lambda *parts: jnp.stack(parts), *steps)
        stacked = jax.lax.optimization_barrier(stacked)  # or XLA would cancel the slices
        link, ys = jax.lax.scan(lambda link, step: toy.attention_layer(link, *step), link, stacked, unroll=unroll)
        return tuple(ys)

    def ffn(link):
        def layer(link, _):
            link, batch = afd.receive(link)
            return afd.reply(link, jnp.tile(toy.experts(batch), (2, 1))[len(batch.x) :]), batch.x

        return jax.lax.scan(layer, link, length=3, unroll=unroll)

    def send(link):
        return arrays.per_rank(attention, attention_mesh)(
            link, *(toy.tokens(case, attention_mesh, n) for n in range(3))
        )

    with exchange:
        ys, _ = exchange.run(attention=send, ffn=arrays.per_rank(ffn, ffn_mesh))
        assert all(stats.exchanges == 3 for stats in exchange.stats())
    return sum(toy.assert_output(case, attention_mesh, y, number=n) for n, y in enumerate(ys or ()))


@pytest.mark.parametrize("unroll", [False, True])
def test_calls_on_slices_run_once(backend, unroll):
    assert sum(backend.run(sliced_and_stacked, unroll)) == 6


TAGS = np.int32([7, -1, 2**31 - 1, -(2**31), 0])


def traced_tags():
    case = toy.case()
    exchange, attention_mesh, ffn_mesh = case.open()

    def attention(link, *tokens):
        return jax.lax.scan(lambda link, tag: afd.combine(afd.dispatch(link, *tokens, tag=tag)), link, TAGS)

    def ffn(link):
        def layer(link, tag):
            link, batch = afd.receive(link, tag=tag)
            return afd.reply(link, batch.x), batch.tag

        link, demanded = jax.lax.scan(layer, link, TAGS)
        link, accepted = jax.lax.scan(layer, link, None, length=len(TAGS))
        return jnp.stack([demanded, accepted])

    def twice(link):
        program = arrays.per_rank(attention, attention_mesh)
        return [program(link, *toy.tokens(case, attention_mesh)) for _ in range(2)]

    with exchange:
        _, seen = exchange.run(attention=twice, ffn=arrays.per_rank(ffn, ffn_mesh))
    return [arrays.share(seen, ffn_mesh, rank).tolist() for rank in arrays.local_ranks(ffn_mesh)]


def test_traced_tags_arrive(backend):
    assert [tags for process in backend.run(traced_tags) for tags in process] == [[TAGS.tolist()] * 2] * 2


def typed_routes(x64):
    case = dataclasses.replace(toy.case("1both"), steps=[Step(4)])
    exchange, mesh, _ = case.open()
    names = ["int64", "uint64"] if x64 else ["int4", "uint4", "int8", "uint8", "int16", "uint16", "uint32"]

    def program(link, x, ids, weights):
        outputs = []
        for name in names:
            link = afd.dispatch(link, x, ids.astype(name), weights.astype(float))
            link, y = afd.combine(toy.ffn_layer(link))
            outputs.append(y)
        return outputs

    with exchange, jax.enable_x64(x64):
        outputs, _ = exchange.run(attention=lambda link: arrays.per_rank(program, mesh)(link, *toy.tokens(case, mesh)))
    return sum(toy.assert_output(case, mesh, y) for y in outputs or ()) // len(names)


@pytest.mark.parametrize("x64", [False, True])
def test_ids_of_any_integer_type(backend, x64):
    assert sum(backend.run(typed_routes, x64)) == 1


def two_exchanges():
    """One jitted function serves two open exchanges of the same shape."""
    case = toy.case("2both")
    (first, mesh, _), (second, _, _) = case.open(), case.open()
    start = arrays.per_rank(afd.dispatch, mesh)
    finish = arrays.per_rank(lambda link: afd.combine(toy.ffn_layer(link))[1], mesh)
    with first, second:
        if not first.roles:
            return 0
        with jax.set_mesh(mesh):
            links = [start(e.link("ffn"), *toy.tokens(case, mesh, n)) for n, e in enumerate((first, second))]
            check = functools.partial(toy.assert_output, case, mesh)
            return min(check(finish(links[1]), number=1), check(finish(links[0]), number=0))


def test_two_exchanges_are_not_mixed_up(backend):
    assert sum(backend.run(two_exchanges)) == 2

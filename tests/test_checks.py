"""Misuse is an error while tracing, and the message says what to change."""

import re

import arrays
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from expected import FP8
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import afdep_jax as afd

SETTINGS = {"hidden": 136, "num_experts": 6, "top_k": 2, "capacity": 4, "depth": 2}


def opened(ranks, **settings):
    meshes = arrays.meshes(ranks)
    with afd.Exchange(*meshes, **SETTINGS | settings) as exchange:
        yield exchange, dict(zip(("attention", "ffn"), meshes, strict=True))


@pytest.fixture(scope="module")
def apart():
    yield from opened("3A2F")


@pytest.fixture(scope="module")
def together():
    yield from opened("2both", payload=FP8)


def trace(setup, role, program):
    exchange, meshes = setup
    return arrays.per_rank(program, meshes[role]).trace(exchange.link(role))


def raises(kind, message):
    return pytest.raises(kind, match=re.escape(message))


def send(link, tokens=3, **changes):
    x, ids = jnp.zeros((tokens, 136), jnp.bfloat16), jnp.zeros((tokens, 2), int)
    return afd.dispatch(link, **{"x": x, "expert_ids": ids, "weights": jnp.ones((tokens, 2))} | changes)


def take(link):
    return afd.receive(link)[0]


def answer(link):
    link, batch = afd.receive(link)
    return afd.reply(link, batch.x.astype(jnp.bfloat16))


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"tokens": 5}, ValueError, "x must have at most capacity=4 tokens a rank, got 5"),
        ({"x": [[0.0]]}, TypeError, "x must be an array, got <class 'list'>"),
        ({"x": np.zeros((3, 128))}, ValueError, "x must have shape [tokens, 136], got [3, 128]"),
        ({"x": np.zeros((1, 3, 136))}, ValueError, "x must have shape [tokens, 136], got [1, 3, 136]"),
        ({"x": np.zeros((3, 136), np.float32)}, TypeError, "x must have dtype bfloat16, got float32"),
        ({"x": np.zeros((3, 136), FP8)}, TypeError, "x must have dtype bfloat16, got float8_e4m3fn"),
        ({"expert_ids": np.zeros((2, 2), int)}, ValueError, "expert_ids must have shape [3, 2], got [2, 2]"),
        ({"expert_ids": np.zeros((3, 2))}, TypeError, "expert_ids must have dtype integer, got float64"),
        ({"expert_ids": np.zeros((3, 2), bool)}, TypeError, "expert_ids must have dtype integer, got bool"),
        ({"weights": np.zeros(3)}, ValueError, "weights must have shape [3, 2], got [3]"),
        ({"weights": np.zeros((3, 2), complex)}, TypeError, "weights must have dtype floating or integer, got complex"),
        ({"scales": np.ones((3, 2), np.float32)}, ValueError, "scales go with FP8 x only, but x has dtype bfloat16"),
        ({"tag": 2**31}, ValueError, "tag must be from -2147483648 to 2147483647, got 2147483648"),
        ({"tag": 1.5}, TypeError, "tag must be a Python integer, got 1.5"),
        ({"tag": None}, TypeError, "tag must be a Python integer, got None"),
        ({"tag": np.zeros(1, int)}, ValueError, "tag must have shape [], got [1]"),
        ({"tag": np.zeros((), np.float32)}, TypeError, "tag must have dtype integer, got float32"),
    ],
)
def test_arguments_of_dispatch(apart, changes, kind, message):
    with raises(kind, f"dispatch: {message}"):
        trace(apart, "attention", lambda link: send(link, **changes))


@pytest.mark.parametrize(
    ("scales", "kind", "message"),
    [
        (None, ValueError, "FP8 x needs scales. Or give x in bfloat16"),
        (np.ones((3, 1), np.float32), ValueError, "scales must have shape [3, 2], got [3, 1]"),
        (np.ones((3, 2), np.float16), TypeError, "scales must have dtype float32, got float16"),
    ],
)
def test_scales(together, scales, kind, message):
    with raises(kind, f"dispatch: {message}"):
        trace(together, "attention", lambda link: send(link, x=np.zeros((3, 136), FP8), scales=scales))


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"tokens": 5}, ValueError, "tokens must be from 0 to 4, got 5"),
        ({"tokens": 2.0}, TypeError, "tokens must be a Python integer, got 2.0"),
        ({"layout": "rows"}, ValueError, "layout must be 'expert' or 'token', got 'rows'"),
        ({"align": 0}, ValueError, "align must be from 1 to"),
        ({"align": 8, "layout": "token"}, ValueError, "align is for the expert layout"),
        ({"align": 2**30}, ValueError, "the batch's rows must fit in int32"),
        ({"rows": -1}, ValueError, "rows must be from 0 to"),
        ({"tag": "one"}, TypeError, "tag must be an array, got <class 'str'>"),
    ],
)
def test_arguments_of_receive(apart, options, kind, message):
    with raises(kind, f"receive: {message}"):
        trace(apart, "ffn", lambda link: afd.receive(link, **options)[0])


def test_arguments_of_reply(apart):
    with raises(ValueError, "reply: y must have shape [24, 136], got [4, 136]"):
        trace(apart, "ffn", lambda link: afd.reply(take(link), jnp.zeros((4, 136), jnp.bfloat16)))
    with raises(TypeError, "reply: y must have dtype bfloat16, got float32"):
        trace(apart, "ffn", lambda link: afd.reply(take(link), jnp.zeros((24, 136))))


@pytest.mark.parametrize(
    ("options", "rows"),
    [({}, 24), ({"tokens": 1}, 6), ({"tokens": 0}, 0), ({"layout": "token"}, 12), ({"align": 8}, 40), ({"rows": 5}, 5)],
)
def test_the_batch_is_sized_for_the_worst_routing(apart, options, rows):
    assert trace(apart, "ffn", lambda link: afd.receive(link, **options)[1].x).out_info.shape == (2 * rows, 136)


@pytest.mark.parametrize(
    ("role", "program", "message"),
    [
        ("attention", afd.combine, "combine has nothing in flight"),
        ("ffn", lambda link: afd.reply(link, None), "reply has nothing to answer"),
        ("attention", lambda link: send(send(send(link))), "dispatch would put 3 exchanges in flight, but depth=2"),
        ("ffn", lambda link: take(take(take(link))), "receive would put 3 exchanges in flight, but depth=2"),
        ("ffn", send, "dispatch is a call of the attention role, but it was given a link of the ffn role"),
        ("ffn", afd.combine, "combine is a call of the attention role"),
        ("attention", take, "receive is a call of the ffn role"),
        ("attention", lambda link: afd.reply(link, None), "reply is a call of the ffn role"),
    ],
)
def test_calls_out_of_order(apart, role, program, message):
    with raises(ValueError, message):
        trace(apart, role, program)


@pytest.mark.parametrize(
    ("call", "program"),
    [
        ("receive", take),
        ("receive", lambda link: take(answer(send(link)))),
        ("combine", lambda link: afd.combine(send(link))),
        ("combine", lambda link: afd.combine(take(send(link)))),
        ("combine", lambda link: afd.combine(afd.combine(answer(send(send(link))))[0])),
    ],
)
def test_on_one_mesh_a_call_may_not_wait_for_itself(together, call, program):
    with raises(ValueError, f"{call} would wait for ever"):
        trace(together, "attention", program)


@pytest.mark.parametrize("call", [send, take, afd.combine, lambda link: afd.overlap(link, abs, 1)])
def test_a_link_must_be_a_link(apart, call):
    with raises(TypeError, "link must be a Link, from exchange.link() or the last call; got <class 'tuple'>"):
        call((apart[0].link("attention"), None))


def test_a_loop_may_not_pile_up_exchanges(apart):
    with raises(TypeError, "pytree structure"):
        trace(apart, "attention", lambda link: jax.lax.fori_loop(0, 2, lambda _, link: send(link), link))


def test_calls_need_the_links_own_mesh(apart):
    exchange, meshes = apart
    link, mesh = exchange.link("ffn"), meshes["ffn"]
    with raises(ValueError, "receive must be called inside jax.shard_map, over the ffn mesh"):
        jax.jit(take).trace(link)
    with raises(ValueError, "receive: expected a shard_map over the ffn mesh {'ffn': 2}, got {'other': 2}"):
        arrays.per_rank(take, Mesh(mesh.devices, ("other",))).trace(link)
    with raises(ValueError, "receive: the link must be an argument of shard_map, with link.spec"):
        jax.jit(jax.shard_map(take, mesh=mesh, in_specs=P(), out_specs=P())).trace(link)


def test_calls_need_all_axes_of_the_mesh():
    mesh = Mesh(arrays.meshes("4both")[0].devices.reshape(2, 2), ("a", "b"))
    program = jax.jit(jax.shard_map(send, mesh=mesh, in_specs=P("a"), out_specs=P("a"), axis_names={"a"}))
    with afd.Exchange(mesh, mesh, **SETTINGS) as exchange, raises(ValueError, "over all of the axes ('a', 'b')"):
        program.trace(exchange.link("attention"))


def test_global_tokens_must_fit_once_spread(apart):
    with raises(ValueError, "at most capacity=4 tokens a rank, got 5"):
        jax.jit(lambda link: send(link, tokens=13)).trace(apart[0].link("attention"))


def test_results_vary_over_the_mesh(together):
    def program(link):
        link, batch = afd.receive(send(link))
        link, y = afd.combine(afd.reply(link, batch.x.astype(jnp.bfloat16)))
        return batch.x, batch.group_sizes, y

    exchange, meshes = together
    for index in range(3):
        replicated = jax.shard_map(
            lambda link, i=index: program(link)[i], mesh=meshes["ffn"], in_specs=P("experts"), out_specs=P()
        )
        with raises(ValueError, "require replication"):
            jax.jit(replicated).trace(exchange.link("ffn"))


@pytest.mark.parametrize(
    ("transform", "message"), [(jax.grad, "has no gradient"), (jax.vmap, "cannot be vmapped: fold that axis")]
)
def test_grad_and_vmap_say_why_they_fail(apart, transform, message):
    def through_dispatch(link, weight):
        return afd.combine(send(link, weights=jnp.full((3, 2), weight.sum())))[1].sum()

    def through_reply(link, value):
        afd.reply(take(link), jnp.full((24, 136), value.sum(), jnp.bfloat16))
        return value.sum()

    for role, call, loss in (("attention", "dispatch", through_dispatch), ("ffn", "reply", through_reply)):
        with raises(NotImplementedError, f"afdep_jax.{call} {message}"):
            trace(apart, role, lambda link, loss=loss: transform(lambda value: loss(link, value))(jnp.ones(2)))


def test_a_link_describes_itself(apart):
    exchange, _ = apart
    assert exchange.roles == ("attention", "ffn")
    assert exchange.link("ffn").spec == P("ffn")
    assert re.fullmatch(r"Link\(ffn, exchange \d+, 0 in flight\)", repr(exchange.link("ffn")))
    with raises(ValueError, "link: role must be 'attention' or 'ffn', got 'attn'"):
        exchange.link("attn")

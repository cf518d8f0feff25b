"""`dispatch` and `combine` outside `shard_map`."""

import collections
import dataclasses

import arrays
import jax
import numpy as np
import pytest
import toy
from cases import Step
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import afdep_jax as afd

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
KINDS = {"auto": (AUTO, AUTO), "explicit": (EXPLICIT, EXPLICIT), "mixed": (EXPLICIT, AUTO)}


def jitted(link, x, ids, weights, scales):
    return jax.jit(eager)(link, x, ids, weights, scales)


def eager(link, x, ids, weights, scales):
    _, y = afd.combine(afd.dispatch(link, x, ids, weights, scales=scales, tag=3))
    assert jax.typeof(y).sharding.spec == jax.typeof(x).sharding.spec
    return y


def with_unsigned_ids_and_a_traced_tag(link, x, ids, weights, scales):
    @jax.jit
    def layer(link, x, ids, weights, tag):
        return afd.combine(afd.dispatch(link, x, ids.astype(np.uint8), weights, tag=tag))[1]

    return layer(link, x, ids, weights, 3)


def in_flight_through_scan(link, x, ids, weights, scales):
    @jax.jit
    def layers(link, x, *routes):
        def layer(link, _):
            link, y = afd.combine(link)
            link, zero = afd.overlap(link, lambda y: 0 * y, y)
            return afd.dispatch(link, x + zero, *routes, tag=3), None

        return afd.combine(jax.lax.scan(layer, afd.dispatch(link, x, *routes, tag=3), length=2)[0])[1]

    return layers(link, x, ids, weights)


def in_a_flax_module(link, x, ids, weights, scales):
    from flax import nnx

    class Layer(nnx.Module):
        def __init__(self):
            self.gain = nnx.Param(np.float32(1))

        def __call__(self, link, x, ids, weights):
            return afd.combine(afd.dispatch(link, x * self.gain[...], ids, weights, tag=3))

    return nnx.jit(Layer.__call__)(Layer(), link, x, ids, weights)[1]


def round_trip(layer, shape, kind, tokens, spec, fp8=None, exchanges=1):
    """Gives the number of local shards of y that it checked, and the tokens that the local experts saw."""
    ranks = int(np.prod(shape))
    case = dataclasses.replace(toy.case(f"{ranks}A2F", fp8=fp8), steps=[Step(tokens)])
    devices, ffn_mesh = arrays.meshes(case.ranks)
    mesh = Mesh(devices.devices.reshape(shape), ("data", "tensor"), axis_types=KINDS[kind])

    def put(array, spec):
        return jax.make_array_from_callback(array.shape, NamedSharding(mesh, spec), lambda at: array[at])

    def attention(link):
        given = case.given(0, 0)
        x, routes = put(given.x, spec), jax.tree.map(lambda array: put(array, P(*spec[:1])), given[1:])
        return layer(link, x, *routes)

    def ffn(_, link):
        link, batch = afd.receive(link, tag=3)
        rows = batch.x.astype(np.float32) * (1 if batch.scales is None else batch.scales)
        return afd.reply(link, toy.experts(dataclasses.replace(batch, x=jax.lax.optimization_barrier(rows))))

    with afd.Exchange(mesh, ffn_mesh, **case.settings | {"capacity": max(1, -(-tokens // ranks))}) as exchange:
        layers = arrays.per_rank(lambda link: jax.lax.fori_loop(0, exchanges, ffn, link), ffn_mesh)
        y, _ = exchange.run(attention=attention, ffn=layers)
        seen = {expert: count for rank in exchange.stats() for expert, count in rank.tokens_per_expert.items()}
    shards, wanted = [] if y is None else y.addressable_shards, case.output(0, 0)
    for shard in shards:
        assert y.shape == wanted.shape
        np.testing.assert_array_equal(shard.data, wanted[shard.index])
    routed = collections.Counter(case.given(0, 0).ids.ravel().tolist())
    assert seen == {expert: exchanges * routed[expert] for expert in seen}, "a token must cross once"
    return len(shards), len(seen)


def check(place, layer, shape, *args, **kwargs):
    shards, experts = zip(*place.run(round_trip, layer, shape, *args, **kwargs), strict=True)
    assert (sum(shards), sum(experts)) == (np.prod(shape), 6)


@pytest.mark.cpu_only
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("tokens", "spec"), [(8, P("data")), (6, P("data", "tensor")), (7, P()), (1, P(None, "tensor")), (0, P("data"))]
)
def test_data_by_tensor_mesh(in_process, kind, tokens, spec):
    check(in_process, jitted, (2, 2), kind, tokens, spec)


@pytest.mark.cpu_only
@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize("layer", [eager, with_unsigned_ids_and_a_traced_tag])
def test_ways_to_call(in_process, layer, kind):
    check(in_process, layer, (2, 2), kind, 6, P("data"))


@pytest.mark.cpu_only
@pytest.mark.parametrize("kind", KINDS)
def test_an_exchange_in_flight_passes_through_scan(in_process, kind):
    check(in_process, in_flight_through_scan, (2, 2), kind, 6, P("data"), exchanges=3)


@pytest.mark.cpu_only
def test_fp8_scales_are_spread_with_their_tokens(in_process):
    check(in_process, jitted, (2, 2), "explicit", 6, P("data"), fp8="given")


# XLA's collectives cannot run between ranks that share a GPU, and these need none.
@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize(("shape", "tokens"), [((1, 1), 7), ((2, 2), 8)])
def test_a_process_for_each_rank(pool, kind, shape, tokens):
    check(pool, jitted, shape, kind, tokens, P(("data", "tensor")))


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_a_flax_module(backend, kind):
    pytest.importorskip("flax.nnx", exc_type=ImportError)  # a Flax release may lag behind jax
    check(backend, in_a_flax_module, (1, 1) if backend.on_gpu else (2, 2), kind, 6, P("data"))

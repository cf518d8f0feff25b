"""A small exchange with real experts, for tests of the programs around the calls."""

import arrays
import expected
import jax
import jax.numpy as jnp
import numpy as np
from cases import Case, Step

import afdep_jax as afd


def case(ranks="2A2F", steps=3, tokens=4, **settings):
    return Case(
        [Step(tokens, "some_unused")] * steps, ranks, hidden=16, experts=6, top_k=3, dtype="float32", **settings
    )


def tokens(case, mesh, number=0):
    """x, ids and weights."""
    return arrays.put(mesh, lambda rank: case.given(number, rank)[:3])


def experts(batch):
    """Expert e multiplies by e + 1."""
    rank = jax.lax.axis_index(jax.sharding.get_abstract_mesh().axis_names)
    local = (jnp.arange(len(batch.x))[:, None] >= jnp.cumsum(batch.group_sizes)).sum(axis=1)
    return batch.x * (rank * len(batch.group_sizes) + local + 1)[:, None].astype(batch.x.dtype)


def attention_layer(link, x, ids, weights):
    return afd.combine(afd.dispatch(link, x, ids, weights))


def ffn_layer(link, **options):
    link, batch = afd.receive(link, **options)
    return afd.reply(link, experts(batch))


def after_layers(case, rank, layers, number=0):
    """The output of the last of several round trips, each of which sends the output of the one before."""
    given = case.given(number, rank)
    for _ in range(layers):
        given = given._replace(x=expected.output(given, case.local_experts, np.float32))
    return given.x


def assert_output(case, mesh, y, layers=1, number=0):
    """Returns the number of ranks that it checked."""
    for rank in arrays.local_ranks(mesh):
        np.testing.assert_array_equal(arrays.share(y, mesh, rank), after_layers(case, rank, layers, number))
    return len(arrays.local_ranks(mesh))

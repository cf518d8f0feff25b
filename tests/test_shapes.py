"""Shapes at the limits, and at the points where the GPU kernels change their ways."""

import arrays
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import Case, Step, check

import afdep_jax as afd


def twice(*steps):
    """A second step of each size has other data and routes, and finds the boxes used."""
    return [*steps, *(Step(step.tokens, "some_unused", bound=step.bound) for step in steps)]


CASES = {
    "hidden_8_top_1": Case(twice(Step(1), Step(300)), hidden=8, top_k=1),
    "hidden_2880_top_12": Case(twice(Step(3), Step(40)), hidden=2880, experts=32, top_k=12),
    "hidden_3584_top_22": Case(twice(Step(2), Step(16)), hidden=3584, experts=50, top_k=22),
    "hidden_16384_top_1": Case(twice(Step(1), Step(33), Step(65)), hidden=16384, top_k=1),
    "widest_rows": Case(twice(Step(2), Step(17)), "1A2F", hidden=32768, dtype="float32", top_k=2),
    "most_experts_top_32": Case(twice(Step(7), Step(260)), "2A1F", hidden=24, experts=4096, top_k=32),
    "top_32_on_five_ranks": Case(twice(Step(9), Step(260)), "1A5F", hidden=264, experts=64, top_k=32),
    "one_expert": Case(twice(Step(4), Step(300)), "1A3F", experts=1, top_k=1),
    "ranks_with_no_expert": Case(twice(Step(4), Step(300)), "2A4F", experts=5, top_k=3),
    "more_slots_than_experts": Case(twice(Step(4), Step(300)), experts=3, top_k=7),
    "pieces_of_each_size": Case(twice(Step(1), Step(12), Step(30), Step(100)), hidden=1096, num_sms=4),
    "around_the_small_limit_in_tokens": Case([Step(t, bound=257) for t in (128, 129, 256, 257, 128)], hidden=72),
    "around_the_small_limit_in_bytes": Case([Step(t) for t in (64, 65, 127, 128)], "1A2F", hidden=8192, top_k=2),
    "waves": Case(twice(Step(1031)), hidden=1032, top_k=3),
    "waves_fp8": Case(twice(Step(1031)), hidden=1032, top_k=3, fp8="quantized", layout="token"),
    "four_waves": Case(twice(Step(2051)), hidden=1032, top_k=3),
    "four_waves_fp8": Case(twice(Step(2051)), hidden=1032, top_k=3, fp8="quantized", layout="token"),
    "thousands_of_tokens": Case(twice(Step(9001)), hidden=128, top_k=3, experts=100),
    "all_to_two_experts": Case([Step(2304, "first_experts")], top_k=2),
    "one_sm": Case(twice(Step(1), Step(100), Step(1500)), num_sms=1),
    "two_sms_fp8": Case(twice(Step(100), Step(1500)), num_sms=2, fp8="given", align=8),
    "three_sms_waves": Case(twice(Step(100), Step(2101)), hidden=520, num_sms=3, layout="token"),
    "bound_far_above_t": Case([Step(t, bound=3000) for t in (1, 0, 70, 300, 1)], hidden=40),
    "bound_far_above_t_by_token": Case([Step(t, bound=3000) for t in (1, 0, 300)], hidden=40, layout="token"),
    "fp8_given_2176": Case(twice(Step(6), Step(270)), hidden=2176, fp8="given", top_k=2),
    "fp8_given_half_vector": Case(twice(Step(6), Step(270)), hidden=1032, fp8="given", top_k=2),
    "fp8_whole_vectors": Case(
        twice(Step(1), Step(12), Step(30)), hidden=2064, experts=32, top_k=12, num_sms=4, fp8="quantized"
    ),
    "fp8_whole_vectors_by_token": Case(twice(Step(1), Step(40)), hidden=1040, fp8="given", layout="token"),
    "fp8_whole_vectors_aligned": Case(twice(Step(1), Step(5)), hidden=1040, fp8="quantized", align=16),
    "fp8_one_short_block": Case(twice(Step(6), Step(270)), hidden=8, fp8="quantized"),
    "fp8_wide": Case(twice(Step(1), Step(74)), "1A2F", hidden=7176, fp8="quantized", top_k=2),
    "align_3": Case(twice(Step(5), Step(300)), align=3),
    "align_128": Case([Step(0), *twice(Step(1), Step(300)), Step(1, "unused")], align=128),
    "align_fp8": Case(twice(Step(5), Step(300)), align=16, fp8="quantized", hidden=264),
    "rows_just_enough": Case([Step(5, "last_slot"), Step(300, "last_slot")], rows=600),
    "rows_just_enough_aligned": Case([Step(5, "last_slot"), Step(9, "last_slot")], rows=24, align=8),
    "rows_just_enough_by_token": Case([Step(300, "one_idle_source")], rows=300, layout="token"),
    "no_rows": Case([Step(5, "unused"), Step(300, "unused")], rows=0),
}


@pytest.mark.parametrize("name", CASES)
def test_shape(backend, name):
    check(backend, CASES[name])


@pytest.mark.parametrize(("layout", "fp8"), [("expert", None), ("expert", "quantized"), ("token", "given")])
def test_senders_of_different_sizes_in_one_exchange(pool, layout, fp8):
    """Each process has its own program, so each has its own T."""
    sizes = [(1, 300, 0), (1100, 1, 300), (0, 0, 1), (300, 1100, 1100), (1, 1, 300)]
    steps = [Step(tokens, bound=1100) for tokens in sizes] + [Step((1, 0, 20)), Step((20, 1, 0))]
    check(pool, Case(steps, "3A2F", hidden=1024, top_k=2, layout=layout, fp8=fp8))


@pytest.mark.parametrize("fp8", [None, "given", "quantized"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_zeros_infinities_and_nans(backend, dtype, fp8):
    check(backend, Case([Step(t, values="special") for t in (7, 270)], "1A2F", hidden=264, dtype=dtype, fp8=fp8))


@pytest.mark.parametrize(("dtype", "num_sms"), [("bfloat16", None), ("float16", 1), ("float32", 3)])
def test_quantizing_a_few_tokens(backend, dtype, num_sms):
    """A GPU cuts up to 96 blocks of columns finer than more, or 6 for each of its SMs."""
    steps = [Step(tokens, values=values) for tokens in (2, 32, 33) for values in ("all_ones", "special", "random")]
    check(backend, Case(steps, "1A2F", hidden=264, dtype=dtype, fp8="quantized", num_sms=num_sms))


def huge_batch():
    """Every token goes to all 32 experts, with weights that sum to one, and the experts change nothing."""
    tokens, hidden, experts = 2056, 32768, 32
    attention_mesh, ffn_mesh = arrays.meshes("1A1F")
    ends = np.random.default_rng(0).integers(-100, 100, (2, hidden)).astype(jnp.bfloat16)

    def attention(link, ends):
        x = jnp.repeat(ends, tokens // 2, axis=0)
        ids = jnp.broadcast_to(jnp.arange(experts), (tokens, experts))
        link, y = afd.combine(afd.dispatch(link, x, ids, jnp.full(ids.shape, 1 / experts)))
        return link, jnp.stack([y[0], y[-1]])

    def ffn(link):
        link, batch = afd.receive(link)
        assert batch.x.size > 2**31
        return afd.reply(link, batch.x), jax.lax.slice(batch.x, (0, 0), batch.x.shape, (len(batch.x) - 1, 1))

    settings = {"hidden": hidden, "num_experts": experts, "top_k": experts, "capacity": tokens, "timeout": 40}
    with afd.Exchange(attention_mesh, ffn_mesh, **settings) as exchange:
        results = exchange.run(
            attention=lambda link: arrays.per_rank(attention, attention_mesh)(
                link, arrays.put(attention_mesh, lambda rank: ends)
            ),
            ffn=arrays.per_rank(ffn, ffn_mesh),
        )
    return [arrays.difference("the first and last rows", np.asarray(result[1]), ends) for result in results if result]


@pytest.mark.cuda
def test_more_than_2_to_the_31_elements_in_a_batch(pool):
    assert [differences for process in pool.run(huge_batch) for differences in process] == [[], []]

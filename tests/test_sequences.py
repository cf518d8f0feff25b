"""What one exchange leaves in the boxes must not show in the next."""

import time

import arrays
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import Case, Step, check

import afdep_jax as afd


def test_sources_fall_idle_and_return_with_one_rank_late(world):
    check(world, Case([Step((4, 0)), Step((0, 0), bound=4), Step((4, 4))], late=1))


def test_unused_slots_after_a_full_step(backend):
    routes = "random", "unused", "last_slot"
    check(backend, Case([Step(tokens, route) for tokens in (8, 300) for route in routes], top_k=2))


@pytest.mark.parametrize("fp8", [None, "given"])
def test_an_ordinary_token_after_nans_with_every_bit_set(backend, fp8):
    steps = [Step(16, values="all_ones"), Step(1), Step(300, values="all_ones"), Step(1)] * 2
    check(backend, Case(steps, fp8=fp8, align=4))


@pytest.mark.parametrize("bits", [16, 30, 31, 32])
def test_sequence_numbers_near_a_wrap(backend, bits):
    steps = [Step(3), Step(300)] * 6
    check(backend, Case(steps, depth=2, together=2, first_sequence=2**bits - 5))


def test_programs_of_different_sizes_alternate(world):
    check(world, Case([Step(tokens) for tokens in (1, 128, 2, 64)] * 4))


@pytest.mark.parametrize("bound", [None, 400], ids=["tight", "loose"])
@pytest.mark.parametrize("depth", [1, 2, 3])
def test_t_shrinks_and_grows(backend, depth, bound):
    """Seven exchanges a program, so that each size meets each place in the rings."""
    sizes = (100, 2, 400, 0, 2, 100, 400) * 4
    check(backend, Case([Step(t, "some_unused", bound=bound) for t in sizes], depth=depth, together=7))


@pytest.mark.parametrize("ranks", ["2A2F", "2both"])
def test_three_microbatches_in_flight(world, ranks):
    check(world, Case([Step(4), Step(4), Step(300)] * 3, ranks, depth=3, together=3))


def test_the_deepest_queue(backend):
    check(backend, Case([Step(2)] * 66, "1A1F", hidden=8, depth=64, together=66))


def steps_beside_other_work(steps):
    """Each round trip adds one to every element, while the last process keeps its device busy with matmuls."""
    attention_mesh, ffn_mesh = arrays.meshes("2A2F")
    ids, weights = np.int32([[0, 3], [2, 1]]), np.full((2, 2), 0.5, np.float32)
    start = np.arange(2 * 136, dtype=np.float32).reshape(2, 136)

    def attention(link, x):
        def step(_, state):
            return afd.combine(afd.dispatch(*state, ids, weights))

        return jax.lax.fori_loop(0, steps, step, (link, x))

    def ffn(link):
        def step(_, link):
            link, batch = afd.receive(link)
            return afd.reply(link, batch.x + 1)

        return jax.lax.fori_loop(0, steps, step, link)

    busy = jax.process_index() == jax.process_count() - 1
    size = 8192 if jax.default_backend() == "gpu" else 256
    if busy:
        square = jax.jit(lambda a: a @ a)
        matrix = square(jnp.zeros((size, size), jnp.bfloat16)).block_until_ready()
    settings = {"hidden": 136, "num_experts": 4, "top_k": 2, "capacity": 2, "dtype": jnp.float32, "timeout": 40}
    with afd.Exchange(attention_mesh, ffn_mesh, **settings) as exchange:
        # The others need about a second on a GPU. Two matmuls are queued at all times.
        until = time.monotonic() + 3
        while busy and time.monotonic() < until:
            matrix, previous = square(matrix), matrix
            previous.block_until_ready()
        result, _ = exchange.run(
            attention=lambda link: arrays.per_rank(attention, attention_mesh)(
                link, arrays.put(attention_mesh, lambda rank: start * (rank + 1))
            ),
            ffn=arrays.per_rank(ffn, ffn_mesh),
        )
    return [
        arrays.difference("x", arrays.share(result[1], attention_mesh, rank), start * (rank + 1) + steps)
        for rank in arrays.local_ranks(attention_mesh)
    ]


def test_ten_thousand_steps_while_other_work_holds_the_device(pool):
    assert [differences for process in pool.run(steps_beside_other_work, 10_000) for differences in process] == [[], []]

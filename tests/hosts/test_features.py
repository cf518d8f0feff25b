"""What works within a host works across hosts. Compiles take the time, so most cases hold several features."""

import dataclasses
import functools
import time

import arrays
import cases
import hypothesis.strategies as st
import jax
import numpy as np
import pytest
import rig
import test_worker_loop as worker_loop
import toy
from cases import Case, Step, check, check_drawn
from emulated import MODES, Hosts
from faults import test_invalid_routes as invalid_routes
from inputs import ROUTES

pytestmark = pytest.mark.usefixtures("ucx")

APART = {"ranks": "2A2F", "hosts": "0011"}  # in hybrid mode, each FFN rank is a gateway for the other
MIXED = {"ranks": "2A3F", "hosts": "01011"}  # wires within a host, to a lone FFN rank, and to a gateway for two

FEATURES = {
    "three_in_flight_with_receive_far_above_t": Case(
        [Step(tokens, "some_unused", bound=400) for tokens in (100, 2, 400, 0)] * 4,  # each size meets each slot
        **MIXED,
        dtype="float16",
        depth=3,
        together=4,
    ),
    "senders_differ_and_one_is_late": Case(
        [Step(tokens, bound=300) for tokens in ((4, 0), (0, 0), (4, 4), (300, 4), (4, 300))], **APART, late=1
    ),
    "sizes_alternate_with_a_late_gateway": Case(
        [Step(tokens) for tokens in (1, 128, 2, 64)] * 3, **MIXED, depth=2, together=2, late=3, layout="token"
    ),
    "narrow_top_1_with_align_and_rows": Case(
        [Step(300, route) for route in ROUTES[:5]], **APART, hidden=8, top_k=1, dtype="float32", align=16, rows=704
    ),
    "wide_top_22": Case([Step(24), Step(24, "some_unused")], **MIXED, hidden=2888, experts=64, top_k=22),
    "special_values": Case(
        [Step(tokens, values=values) for tokens in (16, 300) for values in ("all_ones", "random", "special")], **APART
    ),
    "fp8_bit_for_bit": Case(
        [Step(tokens, values=values) for tokens in (5, 250) for values in ("all_ones", "special")],
        **APART,
        hidden=2176,
        top_k=2,
        fp8="given",
    ),
    # On a GPU: one, two and three waves, in parcels that are small, large, or might have been either.
    "parcels_are_read_as_they_come": Case(
        [Step(*step) for step in [(16,), (17,), (32,), (130, "some_unused"), (300,), (300, "one_small_source")]]
        + [Step(tokens, bound=300) for tokens in (130, 257)],
        **APART,
        hidden=2048,
        depth=2,
        together=2,
    ),
    "2304_tokens_to_two_experts": Case([Step(2304, "first_experts")] * 2, **APART, top_k=2),
    "one_host_has_a_rank_of_each_role": Case([Step(64)] * 3, "3A3F", hosts="011011"),
}


@MODES
@pytest.mark.parametrize("name", FEATURES)
def test_feature(pool, name, hybrid):
    check(pool, dataclasses.replace(FEATURES[name], hybrid=hybrid))


@pytest.mark.parametrize(
    ("bits", "hybrid"),
    [
        (29, True),  # where a mark's stamp wraps
        (32, True),
        *(pytest.param(bits, bits == 30, marks=pytest.mark.cpu_only) for bits in (16, 29, 30, 31)),
    ],
)
def test_sequence_numbers_near_a_wrap(pool, bits, hybrid):
    steps = [Step(3), Step(300)] * 6
    check(pool, Case(steps, **APART, hybrid=hybrid, depth=2, together=2, first_sequence=2**bits - 5))


@pytest.mark.cuda
@pytest.mark.parametrize(
    "settings",
    [
        MIXED | {"graphs": False},
        MIXED | {"gpu_direct": True},
        {"ranks": "2A4F", "hosts": "001111", "hybrid": False, "num_sms": 1},  # four wires for each sender
        {"ranks": "4A2F", "hosts": "010011", "num_sms": 2},  # three wires for the first gateway
    ],
    ids=["graphs_off", "gpu_direct", "one_sm", "two_sms"],
)
def test_gpu_settings(pool, settings):
    check(pool, Case([Step(5), Step(300, "some_unused")] * 4, depth=2, together=2, **settings))


def _output_bytes(*variants):
    runs = [cases._run(case, functools.cache(case.batch))[0] for case in variants]
    return [{key: np.where(np.isnan(y), np.nan, y).tobytes() for key, y in outputs.items()} for outputs in runs]


def test_direct_mode_gives_the_bits_of_one_host(pool):
    """With the signs of zeros, which the comparisons with the reference pass over."""
    case = Case([Step(40), Step(40, "some_unused", "special")], MIXED["ranks"], hybrid=False)
    seen = pool.run(_output_bytes, case, dataclasses.replace(case, **MIXED))
    assert sum(len(one_host) for one_host, _ in seen) == 4
    assert all(one_host == across for one_host, across in seen)


@st.composite
def placed_cases(draw):
    attention = draw(st.integers(1, 4))
    ffn = draw(st.integers(2, 6 - attention))
    labels = st.lists(st.sampled_from("012"), min_size=attention + ffn, max_size=attention + ffn)
    tokens = draw(st.tuples(st.integers(0, 20), st.integers(1, 400)))
    return Case(
        [Step(tokens, route) for route in ("random", draw(st.sampled_from(ROUTES)), "random")],
        f"{attention}A{ffn}F",
        hosts="".join(draw(labels.filter(lambda hosts: len(set(hosts)) > 1))),
        hybrid=draw(st.booleans()),
        hidden=8 * draw(st.integers(1, 64)),
        experts=draw(st.integers(1, 64)),
        top_k=draw(st.integers(1, 8)),
        fp8=draw(st.sampled_from([None, "given", "quantized"])),
        layout=draw(st.sampled_from(["expert", "token"])),
        depth=draw(st.integers(1, 2)),
    )


@pytest.mark.cpu_only
def test_any_placement_matches_the_reference(pool):
    check_drawn(pool, placed_cases(), seed=0, examples=5)


@pytest.mark.parametrize(
    ("kind", "count", "hybrid"), [("dummy", 300, True), pytest.param("duplicate", 5, False, marks=pytest.mark.cpu_only)]
)
def test_an_invalid_route_costs_one_row(pool, kind, count, hybrid):
    invalid_routes.test_that_row_is_nan_and_the_exchange_goes_on(Hosts(pool, "0011", hybrid), kind, count, pool.on_gpu)


def test_a_worker_picks_its_program(pool):
    worker_loop.test_a_worker_picks_its_program_by_bucket_and_tag_in_each_of_several_runs(Hosts(pool, "0011"))


@pytest.mark.cpu_only
def test_a_worker_gets_more_steps_than_the_queue_holds_and_stops_when_attention_closes(pool):
    worker_loop.test_a_worker_outside_run_gets_every_step_and_stops_when_attention_closes(Hosts(pool, "0101"))


@pytest.mark.cpu_only
def test_attention_processes_must_begin_the_same_steps(pool):
    message = "attention rank 1 began a step with tag 2, but rank 0 with 1"
    worker_loop.test_attention_processes_must_begin_the_same_steps(Hosts(pool, "0112"), [[1], [2]], message)


def _idle_scene(timeout, seconds):
    """Gives the outputs checked, and the share of a core that the whole process took while it was idle."""
    case = toy.case(**APART)
    exchange, attention_mesh, ffn_mesh = case.open(timeout=timeout)
    programs = {}
    for role in exchange.roles:
        layer, mesh = (toy.ffn_layer, ffn_mesh) if role == "ffn" else (toy.attention_layer, attention_mesh)
        given = () if role == "ffn" else toy.tokens(case, mesh)
        programs[role] = arrays.per_rank(layer, mesh).lower(exchange.link(role), *given).compile()
    rig.meet()
    moments = []

    def attention(link):
        for pause in (0, seconds):
            time.sleep(pause)
            moments.append(time.process_time())
            exchange.begin(tokens=4)
            link, y = jax.block_until_ready(programs["attention"](link, *given))
            moments.append(time.process_time())
        return y

    def ffn(link):
        for _ in exchange.requests():
            moments.append(time.process_time())
            link = jax.block_until_ready(programs["ffn"](link))
            moments.append(time.process_time())

    with exchange:
        y, _ = exchange.run(attention=attention, ffn=ffn)
    return toy.assert_output(case, attention_mesh, y), (moments[2] - moments[1]) / seconds if moments else 0


@pytest.mark.cpu_only
def test_a_worker_sleeps_through_more_than_the_timeout(pool):
    checked, shares = zip(*pool.run(_idle_scene, timeout=2, seconds=3), strict=True)
    assert sum(checked) == 2
    assert max(shares) < 0.15

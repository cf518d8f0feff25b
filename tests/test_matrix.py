"""Every layout of ranks, with each payload and size, over every kind of route."""

import pytest
from cases import Case, Step, check
from inputs import ROUTES

LAYOUTS = ["1A1F", "2A2F", "3A1F", "1A3F", "2A1F", "4A2F", "5A1F", "1both", "3both"]
SMALL, LARGE = 5, 300  # on a GPU, rows that mark their own arrival, and rows with flags


def every_route(tokens):
    return [Step(tokens, route) for route in (*ROUTES, "random")]


@pytest.mark.parametrize("fp8", [None, "quantized"], ids=["bfloat16", "fp8"])
@pytest.mark.parametrize("ranks", LAYOUTS)
def test_every_route_small_and_large(world, ranks, fp8):
    check(world, Case([*every_route(SMALL), Step(0), *every_route(LARGE)], ranks, fp8=fp8))


@pytest.mark.parametrize("fp8", [None, "given"], ids=["bfloat16", "fp8"])
@pytest.mark.parametrize("ranks", ["2A2F", "1A3F", "4A2F", "3both"])
def test_token_layout(world, ranks, fp8):
    check(world, Case([*every_route(SMALL), Step(0), *every_route(LARGE)], ranks, fp8=fp8, layout="token"))


@pytest.mark.parametrize("fp8", [None, "quantized"], ids=["plain", "fp8"])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_other_dtypes(world, dtype, fp8):
    check(world, Case([*every_route(SMALL), *every_route(LARGE)], "2A3F", dtype=dtype, fp8=fp8))


@pytest.mark.cuda
@pytest.mark.parametrize("fp8", [None, "quantized"], ids=["bfloat16", "fp8"])
@pytest.mark.parametrize("ranks", ["2A2F", "1A3F", "5A1F", "3both"])
def test_graphs_off(pool, ranks, fp8):
    check(pool, Case([*every_route(SMALL), Step(0), *every_route(LARGE)], ranks, fp8=fp8, graphs=False))


@pytest.mark.parametrize("fp8", [None, "given"], ids=["bfloat16", "fp8"])
@pytest.mark.parametrize("late", [1, 3], ids=["attention", "ffn"])
def test_a_late_rank(world, late, fp8):
    steps = [Step(tokens, route) for route in ROUTES[:4] for tokens in (SMALL, LARGE)]
    check(world, Case(steps, fp8=fp8, late=late, depth=2, together=2))


@pytest.mark.cpu_only
def test_many_ranks_in_one_process(in_process):
    check(in_process, Case(every_route(SMALL), "8A8F", experts=30))

"""`begin` and `requests`."""

import functools
import time

import arrays
import jax
import pytest
import toy
from cases import Case, Step

import afdep_jax as afd


def bucket(tokens):
    return 4 if tokens <= 4 else 300


def serve(runs):
    """A step's tag is its number of layers. Neither side waits for its programs."""
    steps = [step for run in runs for step in run]
    case = Case([Step(tokens, bound=300) for tokens, _ in steps], hidden=16, experts=6, top_k=3, dtype="float32")
    exchange, attention_mesh, ffn_mesh = case.open()
    numbers, outputs, served = iter(range(len(steps))), [], []

    @functools.cache
    def attention_program(layers):
        def program(link, x, ids, weights):
            for _ in range(layers):
                link, x = toy.attention_layer(link, x, ids, weights)
            return link, x

        return arrays.per_rank(program, attention_mesh, donate_argnums=0)

    @functools.cache
    def ffn_program(tokens, layers):
        def program(link):
            return jax.lax.fori_loop(0, layers, lambda _, link: toy.ffn_layer(link, tokens=tokens), link)

        return arrays.per_rank(program, ffn_mesh, donate_argnums=0)

    def attention(run, link):
        for (_, layers), number in zip(run, numbers, strict=False):
            mine = max(case.steps[number].tokens_of(rank) for rank in arrays.local_ranks(attention_mesh))
            exchange.begin(tokens=mine, tag=layers)
            link, y = attention_program(layers)(link, *toy.tokens(case, attention_mesh, number))
            outputs.append(y)

    def ffn(link):
        served.append([])
        for request in exchange.requests():
            served[-1].append(request)
            link = ffn_program(bucket(request.tokens), request.tag)(link)

    with exchange:
        for run in runs:
            exchange.run(attention=functools.partial(attention, run), ffn=ffn)
    return served, sum(toy.assert_output(case, attention_mesh, y, steps[n][1], n) for n, y in enumerate(outputs))


def test_a_worker_picks_its_program_by_bucket_and_tag_in_each_of_several_runs(world):
    runs = [[((3, 3), 1), ((3, 280), 2), ((0, 0), 1), ((280, 3), 2)] * 10, [], [((3, 0), 1)]]
    served, checked = zip(*world.run(serve, runs), strict=True)
    wanted = [[afd.Request(max(tokens), tag) for tokens, tag in run] for run in runs]
    assert any(served) and all(requests == wanted for requests in served if requests)
    assert sum(checked) == 2 * 41


def test_a_route_error_reaches_the_sender_and_spares_a_worker_in_its_process():
    case = toy.case()
    exchange, attention_mesh, ffn_mesh = case.open()
    x, ids, weights = toy.tokens(case, attention_mesh)
    attention_layer = arrays.per_rank(toy.attention_layer, attention_mesh)

    def attention(link):
        exchange.begin(tokens=4)
        link, _ = jax.block_until_ready(attention_layer(link, x, ids * 0 - 2, weights))
        time.sleep(0.5)  # the idle worker looks for faults meanwhile
        with pytest.raises(afd.RouteError):
            exchange.begin(tokens=4)
        exchange.begin(tokens=4)
        return attention_layer(link, x, ids, weights)[1]

    def ffn(link):
        for _ in exchange.requests():
            link = arrays.per_rank(toy.ffn_layer, ffn_mesh)(link)

    with exchange:
        y, _ = exchange.run(attention=attention, ffn=ffn)
    assert toy.assert_output(case, attention_mesh, y) == 2


def idle(timeout, seconds):
    case = toy.case()
    exchange, attention_mesh, ffn_mesh = case.open(timeout=timeout)

    def attention(link):
        tokens = toy.tokens(case, attention_mesh)
        program = arrays.per_rank(toy.attention_layer, attention_mesh).lower(link, *tokens).compile()
        exchange.begin(tokens=0, tag=1)
        time.sleep(seconds)
        exchange.begin(tokens=4)
        return program(link, *tokens)[1]

    def ffn(link):
        program, requests = arrays.per_rank(toy.ffn_layer, ffn_mesh).lower(link).compile(), exchange.requests()
        assert next(requests) == (0, 1)
        before = time.thread_time()
        assert next(requests) == (4, 0)
        busy = time.thread_time() - before
        program(link)
        assert list(requests) == []
        return busy

    with exchange:
        y, busy = exchange.run(attention=attention, ffn=ffn)
    return toy.assert_output(case, attention_mesh, y), busy


def test_a_worker_sleeps_through_more_than_the_timeout(backend):
    checked, busy = zip(*backend.run(idle, timeout=2, seconds=3), strict=True)
    assert sum(checked) == 2
    assert max(seconds for seconds in busy if seconds is not None) < 0.3


def announce_without_run(steps):
    """More steps than the queue holds, so `begin` has to wait for the slower worker. Closing ends the loop."""
    exchange, _, _ = toy.case().open()
    with exchange:
        if "attention" in exchange.roles:
            for tag in range(steps):
                exchange.begin(tokens=tag % 5, tag=tag)
        elif exchange.roles:
            time.sleep(0.1 * (jax.process_index() % 2))
            return list(exchange.requests())


def test_a_worker_outside_run_gets_every_step_and_stops_when_attention_closes(pool):
    assert pool.run(announce_without_run, 600)[2:4] == [[(tag % 5, tag) for tag in range(600)]] * 2


def disagree(steps_by_rank):
    exchange, _, _ = toy.case().open()

    def attention(link):
        for tag in steps_by_rank[jax.process_index()]:
            exchange.begin(tokens=1, tag=tag)

    try:
        with exchange:
            exchange.run(attention=attention, ffn=lambda link: list(exchange.requests()))
    except afd.PeerError as error:
        return str(error)


@pytest.mark.parametrize(
    ("steps_by_rank", "message"),
    [
        ([[1], [2]], "attention rank 1 began a step with tag 2, but rank 0 with 1"),
        ([[1, 1], [1]], "attention rank 1 finished, but rank 0 began a step"),
    ],
)
def test_attention_processes_must_begin_the_same_steps(pool, steps_by_rank, message):
    errors = pool.run(disagree, steps_by_rank)
    assert message in errors[2] and message in errors[3]


def test_begin_gives_up_when_no_one_takes_its_steps():
    with toy.case().open(timeout=0.1)[0] as exchange, pytest.raises(TimeoutError, match=r"exchange\.requests\(\)"):
        for _ in range(10_000):
            exchange.begin(tokens=1)


def test_begin_checks_its_arguments():
    with toy.case().open()[0] as exchange:
        with pytest.raises(ValueError, match="begin: tokens must be from 0 to 4, got 5"):
            exchange.begin(tokens=5)
        with pytest.raises(TypeError, match="begin: tag must be a Python integer, got 'decode'"):
            exchange.begin(tokens=1, tag="decode")

"""A graph that holds communication can pass its first replay and go wrong later."""

import hashlib

import arrays
import expected
import jax
import jax.numpy as jnp
import numpy as np
import rig as rigs
from rig import Rig

import afdep_jax as afd

EXCHANGES, TOKENS, HIDDEN, SETS, REPLAYS = 98, 8, 3072, 32, 4


def _tokens(number, rank):
    _, ids, weights = rigs.tokens(number, rank, EXCHANGES * TOKENS, 8)
    # Random bits, from 0.5 to 2 in size and of either sign.
    bits = np.random.default_rng([number, rank]).integers(2**16, size=(len(ids), HIDDEN), dtype=np.uint16)
    return expected.Tokens((bits & 0x80FF | 0x3F00).view(jnp.bfloat16), ids, weights)


def _attention(link, ys, tokens):
    """`ys` is donated, so that every address is the same on the next call."""
    gathered = jnp.zeros(1, jnp.uint32)
    for first in range(0, EXCHANGES * TOKENS, TOKENS):
        link, y = rigs.round_trip(link, *(array[first : first + TOKENS] for array in tokens[:3]), tag=first)
        ys = jax.lax.dynamic_update_slice(ys, y, (first, 0))
        if jax.default_backend() == "cpu" and first < (EXCHANGES - 1) * TOKENS:
            link, everyones = afd.overlap(link, lambda y: jax.lax.all_gather(y.view(jnp.uint16), "attn"), y)
            gathered += everyones.sum(dtype=jnp.uint32)
    return link, ys, jax.lax.psum(gathered, "attn") if jax.default_backend() == "cpu" else gathered


def _ffn(link, first_experts):
    for first in range(0, EXCHANGES * TOKENS, TOKENS):
        link = rigs.answer(link, first_experts, tokens=TOKENS, tag=first)
    return link


def _gate_scene():
    """By (graphs, set, replay): the handlers called, and each attention rank's digest of its outputs."""
    rig, calls, digests, faults = Rig(hidden=HIDDEN, dtype="bfloat16", capacity=TOKENS), {}, {}, []
    runs = [(False, 0), *((True, replay) for replay in range(REPLAYS))]

    def programs(function, role, donated):
        graphs = arrays.per_rank(function, rig.meshes[role], donate_argnums=donated)
        if jax.default_backend() == "cpu":
            return {True: graphs, False: graphs}
        off = arrays.per_rank(function, rig.meshes[role], donate_argnums=donated, compiler_options=rigs.GRAPHS_OFF)
        return {True: graphs, False: off}

    def attention(link):
        mesh, program = rig.meshes["attention"], programs(_attention, "attention", (0, 1))
        spoil = arrays.per_rank(jnp.negative, mesh, donate_argnums=0)  # or the last outputs would pass for the next
        ys = arrays.put(mesh, lambda rank: _tokens(0, rank).x)
        for number in range(SETS):
            tokens = arrays.put(mesh, lambda rank, number=number: _tokens(number, rank))
            for graphs, replay in runs:
                before = rigs.handler_calls()
                link, ys, total = jax.block_until_ready(program[graphs](link, spoil(ys), tokens))
                calls[graphs, number, replay] = rigs.handler_calls() - before
                for rank in arrays.local_ranks(mesh):
                    y, digest = arrays.share(ys, mesh, rank), hashlib.sha1(arrays.share(total, mesh, rank))
                    digest.update(y.view(np.uint16))
                    digests[graphs, number, replay, rank] = digest.hexdigest()
                    if (number, replay) == (SETS - 1, REPLAYS - 1):
                        faults.extend(
                            arrays.difference("y", y, expected.output(_tokens(number, rank), 6, y.dtype), False)
                        )
                del y, total

    def ffn(link):
        program = programs(_ffn, "ffn", 0)
        for number in range(SETS):
            for graphs, replay in runs:
                before = rigs.handler_calls()
                link = jax.block_until_ready(program[graphs](link, rig.first_experts))
                calls[graphs, number, replay] = rigs.handler_calls() - before

    with rig.exchange:
        rig.exchange.run(attention=attention, ffn=ffn)
    return calls, digests, faults


def test_replays_match_a_run_with_graphs_off_byte_for_byte(backend):
    calls, digests, faults = zip(*backend.run(_gate_scene, deadline=200), strict=True)
    digests = {key: digest for process in digests for key, digest in process.items()}
    assert not any(faults), faults
    assert len(digests) == SETS * (1 + REPLAYS) * 2 and len(set(digests.values())) == SETS * 2
    assert [key for key, digest in digests.items() if digest != digests[False, key[1], 0, key[3]]] == []
    if backend.on_gpu:
        for process in calls[:4]:
            assert [process[False, number, 0] for number in range(SETS)] == [2 * EXCHANGES] * SETS
            # A replay calls no handler.
            assert [min(process[True, n, r] for r in range(REPLAYS)) for n in range(SETS)] == [0] * SETS, process

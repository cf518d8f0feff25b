"""Named kinds of routes and of values."""

import numpy as np
from expected import BLOCK, FP8, Tokens


def make_tokens(case, step, rank, seed):
    """What one attention rank sends in one step. Unused slots have NaN weights."""
    rng, count = np.random.default_rng(seed), step.tokens_of(rank)
    ids = _ids(case, step.route, rank, count, rng)
    weights = np.where(ids < 0, np.nan, rng.uniform(-1, 1, ids.shape)).astype(np.float32)
    blocks = count, -(-case.hidden // BLOCK)
    x = rng.random((count, case.hidden), np.float32) * 4 - 2
    if case.fp8:
        x *= np.repeat(rng.uniform(0.1, 2, blocks).astype(np.float32), BLOCK, axis=1)[:, : case.hidden]
    x, scales = x.astype(FP8 if case.fp8 == "given" else case.dtype), None
    if case.fp8 == "given":
        scales = rng.uniform(0.5, 2, blocks).astype(np.float32)
    if step.values == "all_ones":
        for array in (x, weights, scales):
            if array is not None:
                array.view(np.uint8)[:] = 0xFF
    elif step.values == "special":
        x[::3, :BLOCK] = 0
        odd = rng.random(x.shape) < 0.05
        odd[::6] = False
        x[odd] = rng.choice(np.float32([-0.0, np.inf, -np.inf, np.nan, 2**-20, 300]), odd.sum()).astype(x.dtype)
    return Tokens(x, ids, weights, scales)


def _ids(case, route, rank, count, rng):
    def distinct(first, end):
        order = first + np.argsort(rng.random((count, end - first)), axis=1)[:, : case.top_k]
        return np.pad(order, ((0, 0), (0, case.top_k - order.shape[1])), constant_values=-1).astype(np.int32)

    ids = distinct(0, case.experts)
    if route == "one_ffn_rank":
        ids = distinct((case.experts - 1) // case.local_experts * case.local_experts, case.experts)
    elif route == "first_experts":
        ids = distinct(0, min(case.top_k, case.experts))
    elif route == "some_unused":
        ids[rng.random(ids.shape) < 0.4] = -1
    elif route == "last_slot":
        ids[:, :-1], ids[:, -1] = -1, 3 % case.experts
    elif route == "one_idle_source":
        ids[: count * (rank == 0)] = -1
    elif route == "one_small_source":
        ids[1 if rank == 0 else count :] = -1
    elif route == "unused":
        ids[:] = -1
    elif route != "random":
        raise ValueError(f"there is no route {route}")
    return ids


ROUTES = (
    "random",
    "one_ffn_rank",
    "one_idle_source",
    "unused",
    "some_unused",
    "one_small_source",
    "first_experts",
    "last_slot",
)

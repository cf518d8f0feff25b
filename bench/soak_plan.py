"""What the soak fixes before compiling: settings, sizes and the order of the calls. Every process draws the same."""

import dataclasses
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np

GPU_HIDDEN = (2048, 1024, 2880, 4096)
CPU_HIDDEN = (128, 72, 136, 264)  # a CPU sends rows of all sizes in one way, so narrow ones lose nothing
NARROW_TOKENS = (0, 1, 1, 1, 2, 2, 3, 4, 8)
SMALL_TOKENS, SMALL_BYTES, WAVE_BYTES = 256, 1 << 20, 2 << 20  # where a GPU changes its way of sending


class Step(NamedTuple):
    """One exchange."""

    tokens: list[int]  # of each sender
    bound: int
    layout: Literal["expert", "token"]
    align: int


class Program(NamedTuple):
    steps: list[Step]
    order: list[tuple[bool, int]]  # whether a call starts or finishes, and which step
    delays: set[int]  # positions in `order`


@dataclasses.dataclass(frozen=True)
class Setting:
    """One Exchange."""

    seed: int
    hidden: int
    ffn_ranks: int
    local_experts: int
    top_k: int
    capacity: int
    depth: int
    dtype: str
    fp8: bool
    programs: tuple[Program, Program] = dataclasses.field(repr=False)  # of a few tokens, and of any number

    @property
    def num_experts(self) -> int:
        return self.ffn_ranks * self.local_experts

    def options(self) -> dict[str, Any]:
        names = "hidden", "num_experts", "top_k", "capacity", "depth", "dtype"
        return {name: getattr(self, name) for name in names} | {"payload": jnp.float8_e4m3fn if self.fp8 else None}


def draw_settings(seed: int, count: int, senders: int, ffn_ranks: int, unroll: int, on_gpu: bool) -> list[Setting]:
    """Any four in a row have depths 1 to 4, and both payloads."""
    random, settings = np.random.default_rng(seed), []
    for index in range(seed, seed + count):
        hidden, depth = (GPU_HIDDEN if on_gpu else CPU_HIDDEN)[(index + index // 4) % 4], 1 + index % 4
        dtype = str(random.choice(["bfloat16", "bfloat16", "float16", "float32"]))
        row_bytes = hidden * jnp.dtype(dtype).itemsize
        edges = [min(SMALL_TOKENS, SMALL_BYTES // row_bytes)]
        edges += [-(-WAVE_BYTES // row_bytes) - 1] * on_gpu
        capacity = max(edges) + int(random.integers(2, 64))
        wide = [*edges, *(edge + 1 for edge in edges), capacity, 0, 1]
        wide += np.geomspace(2, capacity, 100).astype(int)[random.integers(100, size=8)].tolist()
        programs = (
            _draw_program(random, NARROW_TOKENS, senders, unroll, depth, delays=0),
            _draw_program(random, wide, senders, -(-unroll // 3), depth, delays=3),
        )
        local = int(random.choice([4, 8]))
        top_k = int(random.integers(2, min(8, ffn_ranks * local) + 1))
        fp8 = index % 4 in (1, 2) if index // 4 % 2 == 0 else index % 4 in (0, 3)
        drawn = int(random.integers(2**31))
        settings.append(Setting(drawn, hidden, ffn_ranks, local, top_k, capacity, depth, dtype, fp8, programs))
    return settings


def _draw_program(random: Any, sizes: Any, senders: int, length: int, depth: int, delays: int) -> Program:
    columns = [np.resize(random.permutation(sizes), length) for _ in range(senders)]  # each size, if there is room
    steps = []
    for tokens in np.maximum(np.stack(columns, axis=1), np.arange(length)[:, None] == 0).tolist():
        bound = max(sizes) if random.random() < 0.1 else max(tokens)
        layout, align = [("expert", 1), ("expert", 1), ("expert", 8), ("token", 1), ("token", 1)][random.integers(5)]
        steps.append(Step(tokens, bound, "token" if layout == "token" else "expert", align))

    order, started, finished = [], 0, 0
    while finished < length:
        starts = started == finished or (started < min(length, finished + depth) and random.random() < 0.75)
        order.append((starts, started if starts else finished))
        started, finished = started + starts, finished + (not starts)
    return Program(steps, order, set(random.integers(len(order), size=delays).tolist()))

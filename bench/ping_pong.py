"""Throughput of two microbatches at depth 2 against depth 1, with attention and expert work of equal length.

The work is a delay: one thread block that watches the GPU's clock, or a sleep on CPU. So ranks that share a device do
not compete for it, as they would not on a device each. Each delay records when it ran, which gives the timeline.
"""

import argparse
import functools
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import options
import report
from jax.sharding import Mesh, NamedSharding

import afdep_jax as afd
from afdep_jax import _bootstrap, launch

RANKS, HIDDEN, EXPERTS, TOP_K = 2, 2048, 128, 8  # ranks of each role
MICROBATCHES, WARM_UP = 2, 3
DEPTHS = 1, 2
LAYERS_DRAWN = 3


@jax.jit
def work(x: jax.Array, delay: jax.Array, span: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Waits for `delay`, and gives rows that depend on `x`, as a layer's would, but whose values mean nothing.

    It also gives the clock before and after, in place of `span`. All times are int32 nanoseconds.
    """
    # The old span must be used for its buffer to be donated. If the kernel read it, XLA would add a timed copy.
    delay, _ = jax.lax.optimization_barrier((delay, span))
    results = tuple(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in (x, span))
    return jax.pure_callback(_sleep, results, x, delay) if jax.default_backend() == "cpu" else _spin(results, x, delay)


def _sleep(x: Any, delay: Any) -> tuple[Any, np.ndarray]:
    start = time.monotonic_ns()
    time.sleep(np.asarray(delay)[0] / 1e9)
    return x, np.array([start, time.monotonic_ns()]).astype(np.int32)


def _spin(results: Any, x: jax.Array, delay: jax.Array) -> tuple[jax.Array, jax.Array]:
    from jax.experimental.mosaic import gpu as mgpu
    from jax.experimental.pallas import mosaic_gpu as plgpu

    @plgpu.inline_mgpu(return_type=plgpu.ShapeDtypeStruct((), np.dtype("int32"), layout=plgpu.Layout.WG_SPLAT(())))
    def now(_: Any) -> Any:
        return mgpu.FragmentedArray.splat(mgpu.utils.globaltimer("low"), (), is_signed=True)

    def kernel(x: Any, delay: Any, y: Any, span: Any) -> None:
        start, length = now(), delay[0]
        end = jax.lax.while_loop(lambda t: t - start < length, lambda _: now(), start)
        span[0], span[1] = start, end
        y[0, 0] = x[0, 0]

    params = plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane)
    return plgpu.kernel(kernel, out_type=results, compiler_params=params)(x, delay)


def attention_step(depth: int, link: afd.Link, spans: list[jax.Array], delay: jax.Array, routed: Any) -> Any:
    x, expert_ids, weights = routed
    for i in range(len(spans)):
        if i >= depth:
            link, x = afd.combine(link)
        link, (x, spans[i]) = afd.overlap(link, work, x, delay, spans[i])
        link = afd.dispatch(link, x, expert_ids, weights)
    for _ in range(depth):
        link, _ = afd.combine(link)
    return link, spans


def ffn_step(link: afd.Link, spans: list[jax.Array], delay: jax.Array, _: None) -> Any:
    for i in range(len(spans)):
        link, batch = afd.receive(link)
        y, spans[i] = work(batch.x, delay, spans[i])
        link = afd.reply(link, y)
    return link, spans


def measure(args: argparse.Namespace, step: Any, mesh: Mesh, data: Any, link: afd.Link) -> list[dict[str, Any]]:
    """For each length of work: the host's microseconds a step, and the clock readings of the last step."""

    def put(array: np.ndarray) -> jax.Array:
        return jax.make_array_from_callback(array.shape, NamedSharding(mesh, link.spec), array.__getitem__)

    per_rank = jax.shard_map(step, mesh=mesh, in_specs=link.spec, out_specs=link.spec, check_vma=False)
    program = jax.jit(per_rank, donate_argnums=(0, 1))
    data, results = jax.tree.map(put, data), []
    for microseconds in args.work:
        delay = put(np.full(RANKS, 1000 * microseconds, np.int32))
        spans = [put(np.zeros(2 * RANKS, np.int32)) for _ in range(args.layers * MICROBATCHES)]
        for steps in (WARM_UP, args.steps):
            start = time.perf_counter()
            for _ in range(steps):
                link, spans = program(link, spans, delay, data)
            jax.block_until_ready((link, spans))
        step_us = 1e6 * (time.perf_counter() - start) / args.steps
        results.append({"step_us": step_us, "clock": [span.addressable_data(0).tolist() for span in spans]})
    return results


def run(args: argparse.Namespace, depth: int) -> list[dict[str, Any]]:
    """For each length of work: microseconds a step, and when each role's first rank worked, from the step's start."""
    rng, total = np.random.default_rng(0), RANKS * args.tokens
    routed = (
        rng.normal(size=(total, HIDDEN)).astype(jnp.bfloat16),
        rng.random((total, EXPERTS)).argsort()[:, :TOP_K].astype(np.int32),
        np.full((total, TOP_K), 1 / TOP_K, np.float32),
    )
    meshes = afd.split_devices(RANKS, RANKS)
    shape = {"hidden": HIDDEN, "num_experts": EXPERTS, "top_k": TOP_K, "capacity": args.tokens}
    with afd.Exchange(*meshes, **shape, depth=depth, timeout=120) as exchange:  # type: ignore[arg-type]
        local = exchange.run(
            attention=functools.partial(measure, args, functools.partial(attention_step, depth), meshes[0], routed),
            ffn=functools.partial(measure, args, ffn_step, meshes[1], None),
        )
    firsts = [next(filter(None, role)) for role in zip(*_bootstrap.gather(local), strict=True)]
    results = []
    for attention, ffn in zip(*firsts, strict=True):
        clock = np.array([attention["clock"], ffn["clock"]], np.int32)  # differences are right when it wraps
        results.append({"step_us": attention["step_us"], "spans_us": ((clock - clock[0, 0, 0]) / 1e3).tolist()})
    return results


def in_order(spans: np.ndarray, depth: int) -> bool:
    """Whether each delay ran between the calls that it stands between. If not, the figures would mean nothing."""
    (attention_start, attention_end), (ffn_start, ffn_end) = spans.transpose(0, 2, 1)
    return bool(np.all(attention_end <= ffn_start) and np.all(ffn_end[:-depth] <= attention_start[depth:]))


def draw(record: dict[str, Any], path: Path) -> None:
    """The first layers of the last step, for the first length of work."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.2), layout="constrained")
    for axes, depth in zip(figure.subplots(len(DEPTHS), sharex=True), DEPTHS, strict=True):
        result = record["depths"][str(depth)][0]
        for lane, spans in enumerate(result["spans_us"]):
            for i, (start, end) in enumerate(spans[: LAYERS_DRAWN * MICROBATCHES]):
                layer, m = divmod(i, MICROBATCHES)
                label = None if lane or layer or depth > 1 else f"microbatch {m}"
                axes.barh(lane, end - start, 0.7, start, color=f"C{m}", label=label)
                axes.text((start + end) / 2, lane, f"L{layer}", ha="center", va="center", color="white")
        axes.set_yticks([0, 1], ["attention", "FFN"])
        axes.invert_yaxis()
        axes.set_title(f"depth {depth}: {result['step_us'] / record['layers']:.0f} µs a layer", loc="left", size=10)
    axes.set_xlabel(f"µs from the start of a step ({record['device']}, {record['work_us'][0]} µs of work)")
    figure.legend(loc="outside upper right", ncols=MICROBATCHES, frameon=False)
    figure.savefig(path, dpi=120)


def main() -> int:
    gpus = len(launch.visible_gpus())
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    lengths = options.comma_list(options.positive)
    default = [100, 20, 50, 200] if gpus else [2000]
    parser.add_argument(
        "--work", nargs="+", action=lengths, default=default, metavar="US", help=f"(default: {default})"
    )
    parser.add_argument("--tokens", type=options.positive, default=32, help="a rank, in a microbatch (default: 32)")
    parser.add_argument("--layers", type=options.positive, default=24, help="in a step (default: 24)")
    parser.add_argument("--steps", type=options.positive, default=50 if gpus else 5, help="to time")
    parser.add_argument("--output", type=Path, metavar="JSON", help="write the times here")
    parser.add_argument("--figure", type=Path, metavar="PNG", help="draw the timeline of the first --work here")
    args = parser.parse_args()
    if max(args.work) * args.layers > 400_000:
        parser.error("--work times --layers must be at most 400000, for a step to fit the 32-bit clock")
    if 0 < gpus < 2 * RANKS and not jax.distributed.is_initialized():
        os.execv(sys.executable, [sys.executable, "-m", "afdep_jax.launch", "-n", str(2 * RANKS), *sys.argv])

    depths = {str(depth): run(args, depth) for depth in DEPTHS}
    if jax.process_index() > 0:
        return 0
    device = jax.devices()[0].device_kind
    record = {"device": device, "tokens": args.tokens, "layers": args.layers, "work_us": args.work, "depths": depths}
    rows = [["work us", "depth 1 us", "depth 2 us", "speed-up"]]
    for microseconds, *results in zip(args.work, *depths.values(), strict=True):
        one, two = (result["step_us"] / args.layers for result in results)
        rows.append([str(microseconds), report.number(one), report.number(two), f"{one / two:.2f}"])
    print(f"A layer of two microbatches on {device}, {RANKS}A{RANKS}F, T={args.tokens}\n{report.columns(rows)}")
    if args.output:
        args.output.write_text(json.dumps(record))
    if args.figure:
        draw(record, args.figure)
    # The clocks of different GPUs do not agree.
    ordered = all(in_order(np.array(result["spans_us"]), depth) for depth in DEPTHS for result in depths[str(depth)])
    if gpus <= 1 and not ordered:
        print("error: XLA moved work across a call, so these figures are void", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())

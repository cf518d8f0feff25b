"""The options that the scripts share, and starting the launcher when ranks outnumber GPUs."""

import argparse
import functools
import os
import sys
from collections.abc import Callable
from typing import Any

import checkpoint
import disaggregated
import jax
import one_device

from afdep_jax import launch


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1, got {text!r}")
    return int(text)


def parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--model", help=f"a folder, or a name on the Hugging Face hub (default: {checkpoint.DEFAULT_MODEL})")
    add("--random-weights", action="store_true", help="of the model's shapes; the default model's need no network")
    add("--attention-ranks", type=positive, default=2, metavar="A", help="(default: 2)")
    add("--ffn-ranks", type=positive, default=2, metavar="F", help="(default: 2)")
    add("--microbatches", type=positive, default=2, metavar="N", help="in flight at once (default: 2)")
    add("--dtype", choices=["bfloat16", "float32"], help="(default: bfloat16 on GPU, float32 on CPU)")
    layout = parser.add_mutually_exclusive_group()
    layout.add_argument("--fp8", action="store_true", help="send tokens to the experts as FP8")
    layout.add_argument("--one-device", action="store_true", help="run the whole model on one device")
    return parser


def set_up(args: argparse.Namespace) -> tuple[checkpoint.Source, Callable[..., Any]]:
    """The weights, and a `run(source, plan, follow)`. It may start the script again, under the launcher."""
    source: checkpoint.Source
    if args.random_weights and not args.model:
        source = checkpoint.RandomCheckpoint(checkpoint.Config())
    else:
        args.model = checkpoint.find(args.model or checkpoint.DEFAULT_MODEL, weights=not args.random_weights)
        config = checkpoint.Config.read(args.model)
        source = checkpoint.RandomCheckpoint(config) if args.random_weights else checkpoint.Checkpoint(args.model)

    gpus, ranks = len(launch.visible_gpus()), args.attention_ranks + args.ffn_ranks
    args.dtype = args.dtype or ("bfloat16" if gpus else "float32")
    if args.one_device:
        return source, functools.partial(one_device.run, dtype=args.dtype)
    if 0 < gpus < ranks and not jax.distributed.is_initialized():
        found = ["--model", str(args.model)] if args.model else []
        os.execv(sys.executable, [sys.executable, "-m", "afdep_jax.launch", "-n", str(ranks), *sys.argv, *found])
    layout = {"attention": args.attention_ranks, "ffn": args.ffn_ranks, "microbatches": args.microbatches}
    return source, functools.partial(disaggregated.run, dtype=args.dtype, fp8=args.fp8, **layout)


def exit_with(main: Callable[[], int | None]) -> None:
    """Reports a bad checkpoint in one line."""
    try:
        sys.exit(main())
    except checkpoint.CheckpointError as error:
        sys.exit(f"error: {error}")

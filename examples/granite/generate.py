"""Generates text with Granite MoE, with attention and experts on different devices."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cli
import jax
import sequences
from checkpoint import CheckpointError
from prompts import CHAT, PROMPTS
from tokenizers import Tokenizer
from tqdm import tqdm


def read_tokenizer(folder: Path) -> Any:
    try:
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    except Exception as error:  # it raises nothing narrower
        raise CheckpointError(f"cannot read {folder / 'tokenizer.json'}: {error}") from error
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # from tokenizers 1.0 on


def main() -> None:
    parser = cli.parser(__doc__)
    parser.add_argument("prompts", nargs="*", default=PROMPTS, metavar="PROMPT", help="(default: four questions)")
    parser.add_argument("--new-tokens", type=cli.positive, default=48, metavar="N", help="at most (default: 48)")
    args = parser.parse_args()
    if not all(prompt.strip() for prompt in args.prompts):
        parser.error("a prompt is empty")
    source, run = cli.set_up(args)

    tokenizer = None if args.random_weights else read_tokenizer(args.model)
    if tokenizer:
        prompts = [tokenizer.encode(CHAT.format(prompt)).ids for prompt in args.prompts]
    else:
        prompts = [[byte % source.config.vocab_size for byte in prompt.encode()] for prompt in args.prompts]
    plan = sequences.plan(prompts, args.new_tokens)

    def follow(steps: Iterator[list[sequences.State]]) -> dict[int, list[int]]:
        # Ranks go in lockstep, so all take every step. A sequence that has ended sends nothing.
        with tqdm(total=len(plan.widths), unit="step", disable=jax.process_index() > 0) as bar:
            for i, width in enumerate(plan.widths):
                first = "" if width in plan.widths[:i] else " (compiling)" if i else " (loading, compiling)"
                bar.set_description(("prefill" if width > 1 else "decode") + first, refresh=bool(first))
                states = jax.block_until_ready(next(steps))
                bar.update()
        return sequences.new_tokens(plan, states)

    for i, tokens in (run(source, plan, follow) or {}).items():
        sys.stdout.write(f"\n[{i}] {args.prompts[i]}\n{tokenizer.decode(tokens) if tokenizer else tokens}\n")


if __name__ == "__main__":
    cli.exit_with(main)

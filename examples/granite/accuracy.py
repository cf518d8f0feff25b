"""Checks greedy tokens against Hugging Face transformers', and measures what FP8 does to the next-token distribution.

It runs 2A2F in float32 on CPU. The FP8 run is fed the first run's tokens, so both predict from the same text.
"""

import argparse
import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path

import checkpoint
import cli
import disaggregated
import jax
import numpy as np
import sequences
from tqdm import tqdm


def decode(source: checkpoint.Source, plan: sequences.Plan, fp8: bool) -> np.ndarray:
    """The log-probabilities `[prompts, new tokens, vocabulary]` from which each new token was chosen."""

    def follow(steps: Iterator[list[sequences.State]]) -> np.ndarray:
        bar = tqdm(steps, "FP8" if fp8 else "float32", len(plan.widths), unit="step")
        return np.stack([list(sequences.fetch(states, "logits").values()) for states in bar], axis=1)

    logits = disaggregated.run(source, plan, follow, dtype="float32", fp8=fp8)
    logits = np.asarray(logits, np.float64)[: len(plan.tokens), plan.first_new - plan.tokens.shape[1] :]
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=checkpoint.DEFAULT_MODEL, help="a folder or a hub name")
    default = Path(__file__).with_name("reference.json")
    parser.add_argument("--reference", type=Path, default=default, help="from transformers_reference.py")
    args = parser.parse_args()
    if not args.reference.is_file():
        parser.error(f"there is no file {args.reference}; transformers_reference.py writes one")
    jax.config.update("jax_platforms", "cpu")
    reference = json.loads(args.reference.read_text())
    expected = np.array(reference["tokens"])
    source = checkpoint.Checkpoint(checkpoint.find(args.model))
    source.config = dataclasses.replace(source.config, eos_token_id=-1)  # no sequence ends

    plan = sequences.plan(reference["prompts"], expected.shape[1])
    exact = decode(source, plan, fp8=False)
    tokens = exact.argmax(-1)
    print(f"{np.sum(tokens == expected)} of {expected.size} greedy tokens equal those of {reference['made_by']}")

    plan.tokens[:, plan.first_new :] = tokens
    rounded = decode(source, plan, fp8=True)
    kl = np.sum(np.exp(exact) * (exact - rounded), axis=-1)
    print(f"FP8: the same top token at {np.sum(rounded.argmax(-1) == tokens)} of {tokens.size} positions")
    print(f"FP8: KL(float32 || FP8) in nats: mean {kl.mean():.2g}, median {np.median(kl):.2g}, largest {kl.max():.2g}")
    return int(np.any(tokens != expected))


if __name__ == "__main__":
    cli.exit_with(main)

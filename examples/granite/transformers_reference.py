"""Writes reference.json: the greedy tokens of Hugging Face transformers in float32. It needs torch, and no JAX."""

import argparse
import json
from pathlib import Path

import torch
import transformers
from prompts import CHAT, PROMPTS

NEW_TOKENS = 32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="a folder or a hub name")
    parser.add_argument("--output", type=Path, default=Path(__file__).with_name("reference.json"))
    args = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    model.generation_config.eos_token_id = None  # so that every prompt gets all its tokens
    prompts = [tokenizer(CHAT.format(text), return_tensors="pt") for text in PROMPTS]
    outputs = [model.generate(**prompt, max_new_tokens=NEW_TOKENS, do_sample=False)[0] for prompt in prompts]
    record = {
        "made_by": f"{args.model}, transformers {transformers.__version__}, torch {torch.__version__}",
        "prompts": [output[:-NEW_TOKENS].tolist() for output in outputs],
        "tokens": [output[-NEW_TOKENS:].tolist() for output in outputs],
    }
    lines = [f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in record.items()]
    args.output.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()

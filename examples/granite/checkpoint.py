"""Where the weights come from: the Hugging Face hub, a local folder, or a random number generator."""

import dataclasses
import functools
import json
import zlib
from pathlib import Path
from typing import Self

import huggingface_hub
import jax.numpy as jnp
import numpy as np
import safetensors

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
# What model.py implements. A config.json that says otherwise is refused.
SUPPORTED = {"hidden_act": "silu", "tie_word_embeddings": True, "attention_bias": False, "rope_scaling": None}


class CheckpointError(ValueError):
    """The model is missing, damaged or of another kind."""


@dataclasses.dataclass(frozen=True)
class Config:
    """Fields of config.json. The defaults are those of DEFAULT_MODEL."""

    vocab_size: int = 49155
    hidden_size: int = 1024
    intermediate_size: int = 512
    num_hidden_layers: int = 24
    num_attention_heads: int = 16
    num_key_value_heads: int = 8
    num_local_experts: int = 32
    num_experts_per_tok: int = 8
    embedding_multiplier: float = 12.0
    attention_multiplier: float = 0.015625
    residual_multiplier: float = 0.22
    logits_scaling: float = 6.0
    rms_norm_eps: float = 1e-6
    rope_theta: float = 1.5e6
    eos_token_id: int = 0

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_attention_heads

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / "config.json"
        try:
            given = json.loads(path.read_text())
        except (OSError, ValueError) as error:
            raise CheckpointError(f"cannot read {path}: {error}") from error
        given |= given.get("rope_parameters") or {}  # where transformers 5 saves rope_theta
        for key, wanted in {"model_type": "granitemoe", "rope_type": "default", **SUPPORTED}.items():
            if given.get(key, wanted) != wanted:
                raise CheckpointError(f"{path}: {key} must be {wanted!r}, got {given[key]!r}")
        names = [field.name for field in dataclasses.fields(cls)]
        if missing := [name for name in names if name not in given]:
            raise CheckpointError(f"{path} lacks {', '.join(missing)}")
        return cls(**{name: given[name] for name in names})


def find(model: str, *, weights: bool = True) -> Path:
    """The folder `model`, or else that of the hub's model of this name, downloaded if need be."""
    if Path(model).is_dir():
        return Path(model)
    patterns = ["config.json", *(["tokenizer.json", "*.safetensors"] if weights else [])]
    try:
        return Path(huggingface_hub.snapshot_download(model, allow_patterns=patterns))
    except (OSError, ValueError) as error:
        raise CheckpointError(f"{model} is not a folder, and the hub did not provide it: {error}") from error


class Checkpoint:
    """The safetensors files of a folder. Only the parts that are asked for are read."""

    def __init__(self, folder: Path) -> None:
        self.config = Config.read(folder)
        try:
            files = [safetensors.safe_open(path, "numpy") for path in sorted(folder.glob("*.safetensors"))]
        except safetensors.SafetensorError as error:
            raise CheckpointError(f"{folder} has a damaged safetensors file: {error}") from error
        if not files:
            raise CheckpointError(f"{folder} has no *.safetensors file")
        self._files = {name: file for file in files for name in file.keys()}  # noqa: SIM118 (it is no dict)

    def read(self, name: str, shape: tuple[int, ...], expert: int | None = None) -> np.ndarray:
        """The tensor `name`, or one expert's part of it."""
        if name not in self._files:
            raise CheckpointError(f"the checkpoint has no tensor {name}")
        tensor = self._files[name].get_slice(name)
        if tuple(tensor.get_shape()) != shape:
            raise CheckpointError(f"by config.json, {name} must have shape {list(shape)}, got {tensor.get_shape()}")
        return tensor[:] if expert is None else tensor[expert]


@dataclasses.dataclass
class RandomCheckpoint:
    """Random weights of the shapes in `config`, the same in every process."""

    config: Config

    def read(self, name: str, shape: tuple[int, ...], expert: int | None = None) -> np.ndarray:
        if len(shape) == 1:
            return np.ones(shape, jnp.bfloat16)
        # Rotations of one pool, since drawing a billion numbers would take longer than the run.
        pool = np.roll(_pool(shape[-1]), zlib.crc32(f"{name} {expert}".encode()))
        return np.resize(pool, shape[-2:]).view(jnp.bfloat16)


Source = Checkpoint | RandomCheckpoint


@functools.cache
def _pool(fan_in: int) -> np.ndarray:
    prime = 1_048_583  # so that no two rows are equal
    return np.random.default_rng(0).normal(0, fan_in**-0.5, prime).astype(jnp.bfloat16).view(np.uint16)

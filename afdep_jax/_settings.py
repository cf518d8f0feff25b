"""An exchange's settings, checked against their limits."""

import dataclasses
import math
import numbers
import operator
from typing import Any, Literal, Self

import jax.numpy as jnp
import numpy as np

from afdep_jax._native import cpu

type Role = Literal["attention", "ffn"]
ROLES: tuple[Role, Role] = ("attention", "ffn")
FP8 = jnp.dtype(jnp.float8_e4m3fn)
INT32_MAX = 2**31 - 1
MAX_TIMEOUT = 30 * 24 * 3600  # kernels keep time in 32 bits of milliseconds


def whole_number(name: str, value: Any, low: int, high: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a Python integer, got {value!r}")
    if not low <= operator.index(value) <= high:
        raise ValueError(f"{name} must be from {low} to {high}, got {value}")
    return operator.index(value)


def switch(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def _dtype_name(name: str, value: Any) -> str:
    try:
        return jnp.dtype(value).name
    except TypeError as error:
        raise TypeError(f"{name} must be a dtype, got {value!r}") from error


@dataclasses.dataclass(frozen=True)
class Hardware:
    """How one process uses its network. Processes may differ in this."""

    interface: str | None
    gpu_direct: bool | None

    @classmethod
    def checked(cls, interface: Any, gpu_direct: Any) -> Self:
        if not isinstance(interface, str | None):
            raise TypeError(f"interface must be a name such as 'eth0' or 'mlx5_0:1', got {interface!r}")
        names = interface and ",".join(filter(None, map(str.strip, interface.split(","))))
        return cls(names or None, None if gpu_direct is None else switch("gpu_direct", gpu_direct))


@dataclasses.dataclass(frozen=True)
class Settings:
    """All that the processes of an exchange must agree on. Ranks are numbered through both roles, attention first."""

    attention: int
    ffn: int
    hidden: int
    num_experts: int
    top_k: int
    capacity: int
    dtype: np.dtype
    payload: np.dtype
    depth: int
    timeout: float
    num_sms: int | None
    hybrid: bool

    @classmethod
    def checked(cls, **given: Any) -> Self:
        dtype = _dtype_name("dtype", given["dtype"])
        if dtype not in cpu.Dtype.__members__:
            raise ValueError(f"dtype must be bfloat16, float16 or float32, got {dtype}")
        payload = dtype if given["payload"] is None else _dtype_name("payload", given["payload"])
        if payload not in (dtype, FP8.name):
            raise ValueError(f"payload must be {FP8.name} or dtype ({dtype}), got {payload}")
        timeout, num_sms = given["timeout"], given["num_sms"]
        if not isinstance(timeout, numbers.Real) or not 0 < float(timeout) <= MAX_TIMEOUT:
            raise ValueError(f"timeout must be more than 0 and at most {MAX_TIMEOUT} seconds, got {timeout!r}")
        self = cls(
            attention=whole_number("the number of attention ranks", given["attention"], 1, cpu.MAX_RANKS),
            ffn=whole_number("the number of FFN ranks", given["ffn"], 1, cpu.MAX_RANKS),
            hidden=whole_number("hidden", given["hidden"], 8, cpu.MAX_HIDDEN),
            num_experts=whole_number("num_experts", given["num_experts"], 1, cpu.MAX_EXPERTS),
            top_k=whole_number("top_k", given["top_k"], 1, cpu.MAX_TOP_K),
            capacity=whole_number("capacity", given["capacity"], 1, INT32_MAX),
            dtype=jnp.dtype(dtype),
            payload=jnp.dtype(payload),
            depth=whole_number("depth", given["depth"], 1, cpu.MAX_DEPTH),
            timeout=float(timeout),
            num_sms=None if num_sms is None else whole_number("num_sms", num_sms, 1, cpu.MAX_SMS),
            hybrid=switch("hybrid", given["hybrid"]),
        )
        if self.hidden % 8:
            raise ValueError(f"hidden must be a multiple of 8, got {self.hidden}")
        if (slots := self.attention * self.capacity * self.top_k) > INT32_MAX:
            raise ValueError(f"attention ranks x capacity x top_k must fit in int32, got {slots}")
        return self

    @property
    def local_experts(self) -> int:
        return math.ceil(self.num_experts / self.ffn)

    @property
    def fp8(self) -> bool:
        return self.payload == FP8

    @property
    def scale_columns(self) -> int:
        return math.ceil(self.hidden / cpu.SCALE_COLUMNS) if self.fp8 else 0

    def native(self) -> Any:
        sizes = self.attention, self.ffn, self.hidden, self.num_experts, self.top_k, self.capacity, self.depth
        return cpu.Shape(*sizes, cpu.Dtype[self.dtype.name], self.fp8)

    def place(self, rank: int) -> tuple[Role, int]:
        """A rank's role, and its number within that role."""
        return ("attention", rank) if rank < self.attention else ("ffn", rank - self.attention)

    def name(self, rank: int) -> str:
        role, index = self.place(rank)
        return f"{'FFN' if role == 'ffn' else role} rank {index}"

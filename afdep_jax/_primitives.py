"""The JAX primitives behind the calls. Each lowers to one custom call."""

from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import ad, batching, mlir
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from afdep_jax import _internals, _native
from afdep_jax._link import Link
from afdep_jax._settings import Role

type Result = tuple[tuple[int, ...], DTypeLike]


def _abstract_eval(order: Any, *operands: Any, results: Sequence[Result], **attributes: Any) -> Any:
    # Made from the link's type, so that results vary over the mesh as it does.
    sharding = order.sharding.update(spec=PartitionSpec())
    types = [order.update(shape=shape, dtype=dtype, sharding=sharding) for shape, dtype in results]
    return [order, *types], {_internals.COMMUNICATION}


def _behind_barrier(value: Any) -> Any:
    return stablehlo.OptimizationBarrierOp([value]).results[0]


def _define(name: str) -> Primitive:
    def lower(ctx: Any, *operands: Any, results: Sequence[Result], **attributes: Any) -> Any:
        return jax.ffi.ffi_lowering(_native.target(name), has_side_effect=True)(ctx, *operands, **attributes)

    def lower_between_barriers(ctx: Any, order: Any, *operands: Any, **params: Any) -> Any:
        # On a GPU, XLA fuses a custom call with the slice that feeds it or the update that takes its result. It then
        # keeps the original too, for its side effect, and the call runs twice. Barriers hide the slices from it.
        order, *results = lower(ctx, order, *map(_behind_barrier, operands), **params)
        return [order, *map(_behind_barrier, results)]

    def no_gradient(*args: Any, **params: Any) -> NoReturn:
        raise NotImplementedError(f"afdep_jax.{name} has no gradient: the exchange is for inference")

    def no_batching(*args: Any, **params: Any) -> NoReturn:
        raise NotImplementedError(f"afdep_jax.{name} cannot be vmapped: fold that axis into the tokens instead")

    primitive = Primitive(f"afd_{name}")
    primitive.multiple_results = True
    primitive.def_effectful_abstract_eval(_abstract_eval)
    _internals.keep_alive(primitive)
    mlir.register_lowering(primitive, lower, platform="cpu")
    mlir.register_lowering(primitive, lower_between_barriers, platform="cuda")
    ad.primitive_jvps[primitive] = no_gradient
    batching.primitive_batchers[primitive] = no_batching
    return primitive


_PRIMITIVES = {name: _define(name) for name in _native.cpu.handlers()}


def call(
    name: str,
    link: Link,
    role: Role,
    operands: Sequence[Any],
    results: Sequence[Result] = (),
    **attributes: Any,
) -> list[jax.Array]:
    """The link's next order word, and then the results. ffi/handlers.h lists each call's buffers."""
    return _PRIMITIVES[name].bind(
        link._newest()._order,
        # jax 0.11.2 crashes while compiling a shard_map that uses an empty argument. This leaves such a one unused.
        *(operand if operand.size else jnp.zeros(operand.shape, operand.dtype) for operand in operands),
        results=tuple((shape, np.dtype(dtype)) for shape, dtype in results),
        exchange=link._channel.number,
        ffn=role == "ffn",
        **attributes,
    )

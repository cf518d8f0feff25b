"""The four calls, and `overlap`. Shapes are those of one rank, as seen inside `shard_map`."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from afdep_jax import _checks, _spread
from afdep_jax._link import Link, Received, Sent
from afdep_jax._native import cpu
from afdep_jax._primitives import Result, call
from afdep_jax._settings import INT32_MAX, Settings, whole_number


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Batch:
    """What `receive` gives an FFN rank. Fields that its layout or payload does not have are None.

    Attributes:
        x: `[rows, hidden]`. Rows past the live ones are unspecified.
        tag: the senders' tag, an int32 scalar.
        scales: `[rows, ceil(hidden / 128)]` float32, with an FP8 payload.
        group_sizes: `[local experts]` int32, padding included. Expert layout.
        counts: `[local experts]` int32, without padding. Expert layout.
        expert_ids: `[rows, top_k]` int32: local ids, and -1 elsewhere. Token layout.
        weights: `[rows, top_k]` float32, and 0 elsewhere. Token layout.
        count: `[1]` int32, the number of live rows. Token layout.
    """

    x: jax.Array
    tag: jax.Array
    scales: Any = None
    group_sizes: Any = None
    counts: Any = None
    expert_ids: Any = None
    weights: Any = None
    count: Any = None


def dispatch(
    link: Link,
    x: ArrayLike,
    expert_ids: ArrayLike,
    weights: ArrayLike,
    *,
    scales: ArrayLike | None = None,
    tag: ArrayLike = 0,
) -> Link:
    """Sends each token to the FFN ranks that hold its experts. It never waits.

    Outside `shard_map` it takes global arrays, and spreads their tokens over the whole attention mesh.

    Args:
        link: the attention link.
        x: `[T, hidden]` in the exchange's `dtype`, or in FP8 with `scales`. T is from 0 to `capacity`.
        expert_ids: `[T, top_k]` integers, with -1 in unused slots.
        weights: `[T, top_k]`, used as float32.
        scales: `[T, ceil(hidden / 128)]` float32, with FP8 `x` only.
        tag: an int32, traced or not, on which all senders must agree.
    """
    _checks.check_link("dispatch", link, "attention")
    settings = link._channel.settings
    arrays = _dispatch_arrays(settings, x, expert_ids, weights, scales)
    if not _checks.inside_shard_map():
        return _spread.dispatch(dispatch, link, arrays, tag)
    _checks.check_rank_view("dispatch", link)
    _check_depth("dispatch", len(link._sent), settings, "combine")
    tokens = len(arrays[0])
    if tokens > settings.capacity:
        raise ValueError(f"dispatch: x must have at most capacity={settings.capacity} tokens a rank, got {tokens}")

    tag_operands, tag_attributes = _checks.tag_arguments("dispatch", tag)
    order, ticket = call(
        "dispatch",
        link,
        "attention",
        [*arrays, *tag_operands],
        [_opaque(cpu.ticket_bytes(tokens))],
        signed_ids=bool(jnp.issubdtype(arrays[1].dtype, jnp.signedinteger)),
        **tag_attributes,
    )
    return link._then(
        order,
        _tickets=(*link._tickets, ticket),
        _sent=(*link._sent, Sent(tokens)),
        _unreceived=link._unreceived + link._channel.same_mesh,
    )


def receive(
    link: Link,
    *,
    tokens: int | None = None,
    layout: Literal["expert", "token"] = "expert",
    align: int = 1,
    rows: int | None = None,
    tag: ArrayLike | None = None,
) -> tuple[Link, Batch]:
    """Waits for every attention rank's next dispatch, and gives this rank's rows.

    The expert layout has one row for each (token, local expert), sorted by (expert, source rank, token). If rank 0
    sends a to experts 0 and 2 and b to expert 2, and rank 1 sends c to expert 0, then a rank that holds experts
    0 to 2 gets `x = [a, c, a, b, ...]` and `group_sizes = [2, 0, 2]`. The token layout has one row for each token
    with an expert here, `x = [a, b, c, ...]`, and the caller replies with each row's weighted sum.

    Args:
        link: the FFN link.
        tokens: a bound on every sender's T, which sizes the batch for the worst routing. By default `capacity`.
        layout: "expert" or "token".
        align: pads each expert's group with zero rows to a multiple of this.
        rows: the size of the batch, in place of the worst case. To overflow it is a fault.
        tag: the tag that the senders must have given.
    """
    _checks.check_link("receive", link, "ffn")
    _checks.check_rank_view("receive", link)
    settings = link._channel.settings
    _check_depth("receive", len(link._received), settings, "reply")
    if link._channel.same_mesh and not link._unreceived:
        raise ValueError("receive would wait for ever: on one mesh, a dispatch on the same link must come first")
    received = _batch_size(settings, tokens, layout, align, rows)
    tokens, rows, by_token = received

    groups = (1 if by_token else settings.local_experts,)
    routes = (rows if by_token else 0, settings.top_k)
    tag_operands, tag_attributes = _checks.tag_arguments("receive", tag, optional=True)
    order, plan, x, scales, group_sizes, counts, expert_ids, weights, sent_tag = call(
        "receive",
        link,
        "ffn",
        tag_operands,
        [
            _opaque(cpu.plan_bytes(settings.native(), tokens, by_token)),
            ((rows, settings.hidden), settings.payload),
            ((rows, settings.scale_columns), jnp.float32),
            (groups, jnp.int32),
            (groups, jnp.int32),
            (routes, jnp.int32),
            (routes, jnp.float32),
            ((), jnp.int32),
        ],
        tokens=tokens,
        align=int(align),
        by_token=by_token,
        **tag_attributes,
    )
    link = link._then(
        order,
        _plans=(*link._plans, plan),
        _received=(*link._received, received),
        _unreceived=link._unreceived - link._channel.same_mesh,
    )
    batch = Batch(x, sent_tag, scales if settings.fp8 else None)
    if by_token:
        return link, dataclasses.replace(batch, expert_ids=expert_ids, weights=weights, count=counts)
    return link, dataclasses.replace(batch, group_sizes=group_sizes, counts=counts)


def reply(link: Link, y: ArrayLike) -> Link:
    """Answers the oldest `receive`: sums each token's weighted rows, and sends the sums back. It never waits.

    Args:
        link: the FFN link.
        y: the experts' outputs, with the shape of `batch.x`, row for row, in the exchange's `dtype`.
    """
    _checks.check_link("reply", link, "ffn")
    _checks.check_rank_view("reply", link)
    if not link._received:
        raise ValueError("reply has nothing to answer: it needs the link that receive returned")
    settings, received = link._channel.settings, link._received[0]
    y = _checks.array("reply", "y", y, (received.rows, settings.hidden), settings.dtype)
    (order,) = call("reply", link, "ffn", [link._plans[0], y], tokens=received.tokens, by_token=received.by_token)
    return link._then(order, _plans=link._plans[1:], _received=link._received[1:])


def combine(link: Link) -> tuple[Link, jax.Array]:
    """Waits for the replies to the oldest `dispatch`, and gives `y [T, hidden]`.

    `y[t]` is the sum over used slots k of `weights[t, k]` times expert `expert_ids[t, k]`'s row for token t.
    """
    _checks.check_link("combine", link, "attention")
    if not link._sent:
        raise ValueError("combine has nothing in flight: it needs the link that dispatch returned")
    if not _checks.inside_shard_map():
        return _spread.combine(combine, link)
    _checks.check_rank_view("combine", link)
    if len(link._sent) == link._unreceived + len(link._received):
        raise ValueError("combine would wait for ever: on one mesh, receive and reply must come first")
    settings = link._channel.settings
    result = (link._sent[0].tokens, settings.hidden), settings.dtype
    order, y = call("combine", link, "attention", [link._tickets[0]], [result])
    return link._then(order, _tickets=link._tickets[1:], _sent=link._sent[1:]), y


def overlap[T](link: Link, fn: Callable[..., T], *args: Any) -> tuple[Link, T]:
    """Runs `fn(*args)` after the link's last call and before its next. Otherwise XLA may move it ahead of a send.

    Only work that depends on the arrays in `args` is held back, so pass `fn` its inputs rather than closing over them.
    """
    _checks.check_link("overlap", link)
    link, args = _tie(link, args)
    return _tie(link, fn(*args))


def _tie[T](link: Link, tree: T) -> tuple[Link, T]:
    leaves, structure = jax.tree.flatten(tree)
    arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.Array) and leaf.size}
    order, arrays = jax.lax.optimization_barrier((link._newest()._order, arrays))
    tied = [arrays.get(i, leaf) for i, leaf in enumerate(leaves)]
    return link._then(order), jax.tree.unflatten(structure, tied)


def _opaque(size: int) -> Result:
    return (size // 4,), jnp.uint32


def _check_depth(name: str, in_flight: int, settings: Settings, finisher: str) -> None:
    if in_flight == settings.depth:
        raise ValueError(
            f"{name} would put {in_flight + 1} exchanges in flight, but depth={settings.depth}: "
            f"{finisher} first, or make the Exchange deeper"
        )


def _dispatch_arrays(settings: Settings, x: Any, expert_ids: Any, weights: Any, scales: Any) -> list[jax.Array]:
    x = _checks.array("dispatch", "x", x, (None, settings.hidden), *dict.fromkeys([settings.dtype, settings.payload]))
    slots = len(x), settings.top_k
    expert_ids = _checks.array("dispatch", "expert_ids", expert_ids, slots, jnp.integer)
    if jnp.iinfo(expert_ids.dtype).bits < 8:  # XLA packs these
        expert_ids = expert_ids.astype(jnp.int8)
    weights = _checks.array("dispatch", "weights", weights, slots, jnp.floating, jnp.integer)
    arrays = [x, expert_ids, weights.astype(jnp.float32)]
    if x.dtype == settings.dtype:
        if scales is not None:
            raise ValueError(f"dispatch: scales go with FP8 x only, but x has dtype {x.dtype}")
        return arrays
    if scales is None:
        raise ValueError(f"dispatch: FP8 x needs scales. Or give x in {settings.dtype}, and dispatch quantizes it")
    return [
        *arrays,
        _checks.array("dispatch", "scales", scales, (len(x), settings.scale_columns), jnp.float32),
    ]


def _batch_size(settings: Settings, tokens: int | None, layout: str, align: int, rows: int | None) -> Received:
    if layout not in ("expert", "token"):
        raise ValueError(f"receive: layout must be 'expert' or 'token', got {layout!r}")
    tokens = whole_number("receive: tokens", settings.capacity if tokens is None else tokens, 0, settings.capacity)
    align = whole_number("receive: align", align, 1, INT32_MAX)
    if layout == "token" and align != 1:
        raise ValueError(f"receive: align is for the expert layout, got align={align} with layout='token'")
    live = settings.attention * tokens * (1 if layout == "token" else min(settings.top_k, settings.local_experts))
    # Each group that has a row may need align - 1 more, and the sum is a multiple of align.
    worst = (live + min(live, settings.local_experts) * (align - 1)) // align * align
    if worst > INT32_MAX:
        raise ValueError(f"receive: the batch's rows must fit in int32, but align={align} could make {worst}")
    rows = worst if rows is None else whole_number("receive: rows", rows, 0, INT32_MAX)
    return Received(tokens, rows, layout == "token")

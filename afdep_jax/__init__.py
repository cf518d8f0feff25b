"""The dispatch and combine exchange for Attention-FFN disaggregated mixture-of-experts models."""

from afdep_jax._agenda import Request
from afdep_jax._calls import Batch, combine, dispatch, overlap, receive, reply
from afdep_jax._devices import split_devices
from afdep_jax._errors import ExchangeError, PeerError, RouteError
from afdep_jax._exchange import Exchange, RankStats
from afdep_jax._link import Link
from afdep_jax._version import __version__

__all__ = [
    "Batch",
    "Exchange",
    "ExchangeError",
    "Link",
    "PeerError",
    "RankStats",
    "Request",
    "RouteError",
    "__version__",
    "combine",
    "dispatch",
    "overlap",
    "receive",
    "reply",
    "split_devices",
]

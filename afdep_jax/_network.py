"""A process's connections to the others of an exchange that spans hosts."""

import logging
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

from afdep_jax import _internals, _ucx
from afdep_jax._errors import ExchangeError
from afdep_jax._hosts import Pairing

logger = logging.getLogger("afdep_jax")

HANDSHAKE_SECONDS = 30
LINGER_SECONDS = 2

# UCX's settings, without the UCX_.
COMMON_SETTINGS = {
    # Otherwise UCX emulates puts over TCP, and aborts the process when it acknowledges one whose sender has gone.
    "RNDV_THRESH": "inf",
    "TCP_SYN_CNT": "3",  # 15 s for a peer behind a firewall, not two minutes that Ctrl-C cannot end
    "TCP_TX_MAX_BUFS": "-1",  # the default, which UCX 1.13 loses when TCP_SYN_CNT is set, and then cannot start
    "WARN_INVALID_CONFIG": "n",  # a UCX with no CUDA would warn of the transports that are ruled out below
}
PARCEL_SETTINGS = {"TCP_TX_SEG_SIZE": "256k", "TCP_RX_SEG_SIZE": "256k"}  # four times the bandwidth of the default
# With UCX 1.22 these find a cut link in 12 s. A frozen process keeps its connections: its kernel answers for it.
NEWS_SETTINGS = {
    "KEEPALIVE_INTERVAL": "2s",
    "TCP_KEEPIDLE": "2s",
    "TCP_KEEPINTVL": "2s",
    "TCP_KEEPCNT": "4",
    "TCP_USER_TIMEOUT": "10s",
}


class Network:
    """A courier for each local rank with a wire to another host, and a post for messages between processes.

    It opens in steps, and every process must have finished one before any starts the next.
    """

    def __init__(self, pairings: Sequence[Pairing], local: Sequence[int], name: Callable[[int], str]) -> None:
        self._native, self._name = _ucx.net(), name
        ends = [(wire.attention, wire.gateway) for wire in pairings if not wire.near]
        self._peers = {rank: [a + b - rank for a, b in ends if rank in (a, b)] for rank in local}
        self.couriers: dict[int, Any] = {}
        self.post: Any = None
        self.transport = ""
        self._started = False

    def listen(self, interface: str | None, emulated: bool, may_use_gpu: bool) -> dict[str, Any]:
        """Gives this process's addresses."""
        interface = interface or os.environ.get("UCX_NET_DEVICES") or ("lo" if emulated else "all")
        self._on_loopback = interface == "lo"

        def make(kind: Any, settings: dict[str, str], uses_gpu: bool) -> Any:
            # Never shared memory, even between emulated hosts. With "self", UCX would start on no interface at all.
            settings = settings | {"TLS": "^sm,cuda_ipc" if uses_gpu else "^sm,cuda,self", "NET_DEVICES": interface}
            if self._native.ucx_version() >= (1, 19):
                settings["FENCE_MODE"] = "ep_based"  # the default waits for every peer
            try:
                with _ucx.settings(**COMMON_SETTINGS, **settings):
                    return kind()
            except RuntimeError as error:
                raise ExchangeError(
                    f"{error}, on interface {interface!r}. `ucx_info -d` lists those there are"
                ) from None

        self.post = make(self._native.Post, NEWS_SETTINGS, False)
        for rank in filter(self._peers.get, self._peers):
            self.couriers[rank] = make(self._native.Courier, PARCEL_SETTINGS, may_use_gpu)
        return {"post": self.post.address().hex()} | {str(r): c.address().hex() for r, c in self.couriers.items()}

    def connect(self, addresses: dict[int, dict[str, str]], process_of: Sequence[int]) -> None:
        """`addresses` has what `listen` gave in each process."""

        def reach(worker: Any, key: int, rank: int, address: str) -> None:
            try:
                worker.connect(key, bytes.fromhex(addresses[process_of[rank]][address]))
            except RuntimeError as error:
                if self._on_loopback and self._native.ucx_version()[:2] == (1, 20):  # openucx/ucx#11202
                    raise ExchangeError(
                        "UCX 1.20 cannot connect over loopback. Use another version, or another interface="
                    ) from None
                raise _unreachable(self._name(rank), str(error)) from None

        # The post knows a process by its first rank.
        for process in addresses.keys() - {_internals.process_id()}:
            reach(self.post, process_of.index(process), process_of.index(process), "post")
        for rank, courier in self.couriers.items():
            for peer in self._peers[rank]:
                reach(courier, peer, peer, str(peer))
        ways = sorted({way for worker in self.couriers.values() or [self.post] for way in worker.ways()})
        self.transport = ", ".join("/".join(way) for way in ways) or "unnamed"
        logger.info("The exchange spans hosts, over %s", self.transport)
        cards = _ucx.rdma_cards()
        if cards and ways and not self._on_loopback and all(transport == "tcp" for transport, _ in ways):
            logger.warning(
                "This host has RDMA cards (%s), but the exchange goes over %s. Use a UCX that was built with RDMA "
                "(the system's or conda-forge's, not PyPI's), and check interface=",
                ", ".join(cards),
                self.transport,
            )

    def reaches_gpu(self, rank: int) -> bool:
        """Whether the rank's network cards can read and write GPU memory."""
        ways = self.couriers[rank].ways() if rank in self.couriers else []
        return bool(ways) and all(self._native.registers_gpu_memory(device) for _, device in set(ways))

    def expose(self, ranks: dict[int, Any]) -> dict[str, str]:
        """Registers the ranks' docks. Gives the berth in them of each wire, by its two ends."""
        return {
            f"{peer} to {rank}": berth.hex()
            for rank, courier in self.couriers.items()
            for peer, berth in courier.expose(ranks[rank].dock()).items()
        }

    def start(self, berths: dict[str, str], spare_cores: bool) -> None:
        """`berths` has what `expose` gave in all processes."""
        for rank, courier in self.couriers.items():
            for peer in self._peers[rank]:
                courier.aim(peer, bytes.fromhex(berths[f"{rank} to {peer}"]))
        for courier in self.couriers.values():
            courier.start(spare_cores)
        self._started = True

    def shake_hands(self) -> None:
        """So that a peer out of reach is an error now, and not a timeout later. The post must be waited on."""
        answered = drain([self.post, *self.couriers.values()], HANDSHAKE_SECONDS, lambda: bool(self.lost()))
        if lost := self.lost():
            raise _unreachable(self._name(lost[0]), "the connection failed")
        if not answered:
            raise _unreachable("a peer", f"no answer in {HANDSHAKE_SECONDS} s")

    def lost(self) -> list[int]:
        """Ranks to which a connection has failed."""
        return [rank for worker in [self.post, *self.couriers.values()] for rank in worker.lost()]

    def rouse(self) -> None:
        """Parcels are about to come."""
        for courier in self.couriers.values():
            courier.rouse()

    def deliver(self, seconds: float, give_up: Callable[[], bool]) -> None:
        """Waits until every parcel has arrived."""
        if self._started:
            drain(list(self.couriers.values()), seconds, give_up)

    def close(self) -> None:
        for courier in self.couriers.values():
            courier.close(LINGER_SECONDS)
        self.couriers, self.post, self._started = {}, None, False


def drain(workers: Sequence[Any], seconds: float, give_up: Callable[[], bool] = lambda: False) -> bool:
    """Whether all that they have sent arrived, or was lost, in time."""
    deadline = time.monotonic() + seconds
    for worker in workers:
        worker.drain()
    while not all(worker.drained() for worker in workers):
        if time.monotonic() > deadline or give_up():
            return False
        time.sleep(0.001)
    return True


def _unreachable(who: str, why: str) -> ExchangeError:
    return ExchangeError(
        f"could not reach {who} ({why}). Give Exchange an interface= on which the hosts see each other"
    )

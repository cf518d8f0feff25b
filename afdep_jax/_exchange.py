"""The exchange: the windows of all ranks, and the host's part in using them."""

import atexit
import contextlib
import itertools
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.typing import DTypeLike

from afdep_jax import _bootstrap, _checks, _windows
from afdep_jax._agenda import Agenda, Request
from afdep_jax._devices import check_meshes
from afdep_jax._errors import ExchangeError, PeerError
from afdep_jax._link import Channel, Link, link_spec
from afdep_jax._monitor import Monitor
from afdep_jax._settings import ROLES, Hardware, Role, Settings, whole_number

type Program = Callable[[Link], Any]

_numbers = itertools.count()
_open: set["Exchange"] = set()


class RankStats(NamedTuple):
    """One rank's totals since its exchange opened."""

    role: Role
    rank: int
    exchanges: int  # that have reached combine or reply
    wait_seconds: list[float]  # for each rank of the other role to start sending
    tokens_per_expert: dict[int, int]  # of an FFN rank's own experts, by global id
    wire_bytes: int  # sent to other hosts


class Exchange:
    """Allocates and connects the windows of an attention mesh and an FFN mesh. Every process constructs it.

    Args:
        attention_mesh: each of its devices is one attention rank, in mesh order.
        ffn_mesh: disjoint from `attention_mesh`, or the same. FFN rank f owns experts `[f * L, (f + 1) * L)`,
            where `L = ceil(num_experts / ffn_mesh.size)`.
        hidden: the width of a token, a multiple of 8.
        num_experts: over all FFN ranks.
        top_k: the slots in a token's route.
        capacity: the most tokens that one attention rank sends in one exchange.
        dtype: of tokens and replies: bfloat16, float16 or float32.
        payload: `jnp.float8_e4m3fn` makes tokens travel as FP8. Replies stay in `dtype`.
        depth: how many exchanges may be in flight.
        timeout: the seconds that a call waits for a peer, whose first compile counts too.
        num_sms: the most SMs that a kernel uses on a GPU. By default 64, or the rank's share of a shared GPU.
        hybrid: across hosts, a token crosses once for each host of its experts, and their sum comes back with one
            more rounding. If False it crosses once for each FFN rank, and results are those of one host, bit for bit.
        interface: this process's network devices, such as "eth0" or "mlx5_0:1,mlx5_1:1". By default UCX chooses.
        gpu_direct: whether the network reads and writes GPU memory itself. By default it does where it can.
    """

    def __init__(
        self,
        attention_mesh: Mesh,
        ffn_mesh: Mesh,
        *,
        hidden: int,
        num_experts: int,
        top_k: int,
        capacity: int,
        dtype: DTypeLike = jnp.bfloat16,
        payload: DTypeLike | None = None,
        depth: int = 1,
        timeout: float = 600,
        num_sms: int | None = None,
        hybrid: bool = True,
        interface: str | None = None,
        gpu_direct: bool | None = None,
    ) -> None:
        number = next(_numbers)
        with _bootstrap.sharing_errors(_windows.stage_key(number, "settings")):
            same_mesh = check_meshes(attention_mesh, ffn_mesh)
            settings = Settings.checked(
                attention=attention_mesh.size,
                ffn=ffn_mesh.size,
                hidden=hidden,
                num_experts=num_experts,
                top_k=top_k,
                capacity=capacity,
                dtype=dtype,
                payload=payload,
                depth=depth,
                timeout=timeout,
                num_sms=num_sms,
                hybrid=hybrid,
            )
            hardware = Hardware.checked(interface, gpu_direct)
        self._windows = _windows.Windows(
            number, settings, hardware, [*attention_mesh.devices.flat, *ffn_mesh.devices.flat]
        )
        meshes: dict[Role, Mesh] = {"attention": attention_mesh, "ffn": ffn_mesh}
        self._channel = Channel(number, settings, meshes, same_mesh, bool(self._windows.roll.pairings))
        self._first_rank = {settings.place(rank)[0]: rank for rank in reversed(self._windows.ranks)}
        self._agenda = Agenda(self._windows)
        self._monitor = Monitor(self._windows) if self._windows.ranks else None
        _open.add(self)

    @property
    def roles(self) -> tuple[Role, ...]:
        """The roles that have a device in this process."""
        return tuple(role for role in ROLES if role in self._first_rank)

    @property
    def window_bytes(self) -> dict[Role, int]:
        """The most memory that one rank of each role holds."""
        return dict(self._windows.roll.bytes)

    @property
    def num_sms(self) -> int | None:
        """The most SMs that a kernel uses. None on CPUs."""
        return self._windows.roll.num_sms

    @property
    def shares_gpu(self) -> bool:
        """Whether two ranks are on one GPU."""
        return self._windows.roll.shares_gpu

    @property
    def transport(self) -> str | None:
        """What UCX chose for this process, such as "tcp/eth0". None within one host."""
        return self._windows.network.transport if self._windows.network else None

    def link(self, role: Role) -> Link:
        """A link with nothing in flight. Where one mesh has both roles, either role's link serves all four calls."""
        self._require("link", role)
        return Link(self._order_words(role), (), (), self._channel, "attention" if self._channel.same_mesh else role)

    def run(self, *, attention: Program | None = None, ffn: Program | None = None) -> tuple[Any, Any]:
        """Calls each local role's function with a fresh link, under its mesh, and waits for its programs.

        Returns both results, with None for a role that has no device here. If one function raises, the exchange
        fails, which frees the other, and that exception is raised.
        """
        self._require("run")
        self.check()
        programs = {role: f for role, f in zip(ROLES, (attention, ffn), strict=True) if f and role in self.roles}
        results: dict[Role, Any] = {}
        errors: list[BaseException] = []

        def serve(role: Role) -> None:
            try:
                with jax.set_mesh(self._channel.meshes[role]):
                    results[role] = programs[role](self.link(role))
                    if role == "attention":
                        self._agenda.finish_announcing()
                    self._last_program(role).block_until_ready()
                arrays = [leaf for leaf in jax.tree.leaves(results[role]) if isinstance(leaf, jax.Array)]
                jax.block_until_ready([array for array in arrays if not array.is_deleted()])
            except BaseException as error:
                errors.append(error)
                self._fail(error, role)

        with self._agenda.run():
            if len(programs) == 2 and not self._channel.same_mesh:
                self._in_threads(serve)
            else:
                for role in programs:
                    serve(role)
        if errors:
            raise errors[0]
        self.check()
        return results.get("attention"), results.get("ffn")

    def begin(self, *, tokens: int, tag: int = 0) -> None:
        """Announces a step to the FFN side's `requests`. Every attention process calls it before each step.

        Args:
            tokens: the most that a rank of this process will send in one exchange of the step.
            tag: picks the FFN side's program. All attention processes must give the same.
        """
        self._require("begin", "attention")
        tokens = whole_number("begin: tokens", tokens, 0, self._channel.settings.capacity)
        self._agenda.announce(tokens, _checks.tag_number("begin", tag), self.check)

    def requests(self) -> Iterator[Request]:
        """Yields once for each step that the attention side begins. It waits with no device and no deadline.

        It ends when the attention side has closed the exchange or, within `run`, has returned from its function.
        """
        self._require("requests", "ffn")
        try:
            yield from self._agenda.requests(self._check_peers)
        except PeerError as error:
            self._fail(error, "ffn")  # the attention side would wait for this step
            raise

    def check(self) -> None:
        """Raises the pending fault, if any. It reads host memory only, and waits for no program."""
        self._require("check")
        if self._monitor:
            self._monitor.check()

    def stats(self) -> list[RankStats]:
        """The totals of this process's ranks. It waits for no program."""
        self._require("stats")
        settings, stats = self._channel.settings, []
        for rank, native in self._windows.ranks.items():
            role, index = settings.place(rank)
            sequence, waited_ns, tokens = native.stats()
            experts = range(index * settings.local_experts, settings.num_experts) if role == "ffn" else ()
            waited, per_expert = [ns / 1e9 for ns in waited_ns], dict(zip(experts, tokens, strict=False))
            exchanges, sent = sequence - _windows.FIRST_SEQUENCE, self._windows.wire_bytes(rank)
            stats.append(RankStats(role, index, exchanges, waited, per_expert, sent))
        return stats

    def close(self) -> None:
        """Waits for this process's queued programs, frees its windows, and raises any fault not yet raised."""
        if self._channel.closed:
            return
        try:
            self._drain()
        except BaseException as error:
            self._fail(error)
            raise
        finally:
            self._channel.closed = True
            _open.discard(self)
            fault = self._monitor.stop() if self._monitor else None
            self._monitor = None
            self._windows.disconnect()
            self._windows.free()
        if fault:
            raise fault

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if isinstance(error, Exception | KeyboardInterrupt) or (isinstance(error, SystemExit) and error.code):
            self._fail(error)
        self.close()

    def _require(self, name: str, role: Any = None) -> None:
        if self._channel.closed:
            raise ExchangeError(f"{name}: the exchange is closed")
        if role is not None and role not in ROLES:
            raise ValueError(f"{name}: role must be 'attention' or 'ffn', got {role!r}")
        if role is not None and role not in self.roles:
            raise ValueError(f"{name}: this process has no {role} device; exchange.roles is {self.roles}")

    def _check_peers(self) -> None:
        """A RouteError is for the sender to catch. It must not end a worker that shares the sender's process."""
        self._require("requests")
        if self._monitor:
            self._monitor.check_peers()

    def _fail(self, error: BaseException, role: Role | None = None) -> None:
        if self._monitor:
            self._monitor.fail(error, self._first_rank[role or self.roles[0]])

    def _order_words(self, role: Role) -> jax.Array:
        mesh = self._channel.meshes[role]
        sharding = NamedSharding(mesh, link_spec(mesh))
        with jax.set_mesh(mesh):
            return jax.make_array_from_callback((mesh.size,), sharding, lambda _: np.zeros(1, np.uint32))

    def _last_program(self, role: Role) -> jax.Array:
        """A device runs its programs in order, so this one ends after all that are queued, results or none."""
        with jax.set_mesh(self._channel.meshes[role]):
            return jnp.invert(self._order_words(role))

    def _drain(self) -> None:
        """Of both roles at once, since either may be waiting for the other."""
        busy: dict[Role, Any] = {role: self._last_program(role) for role in self.roles}
        while len(busy) > 1:
            for role in [role for role, last in busy.items() if last.is_ready()]:
                self._windows.set_finished(role, True)
                del busy[role]
            time.sleep(0.001)
        jax.block_until_ready(busy)

    def _in_threads(self, serve: Callable[[Role], None]) -> None:
        def work(role: Role) -> None:
            serve(role)
            self._windows.set_finished(role, True)

        threads = [threading.Thread(target=work, args=[role], name=f"afdep_jax {role}", daemon=True) for role in ROLES]
        try:
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
        except BaseException as error:
            self._fail(error)
            raise
        for role in ROLES:
            self._windows.set_finished(role, False)


@atexit.register
def close_all(error: BaseException | None = None) -> None:
    """Closes what a program left open. Their faults have been logged."""
    for exchange in list(_open):
        with contextlib.suppress(ExchangeError):
            exchange.__exit__(None, error or getattr(sys, "last_value", None), None)

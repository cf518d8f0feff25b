"""Opening and closing the ranks of this process: agreeing with the others, and mapping their windows."""

import collections
import dataclasses
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from afdep_jax import _bootstrap, _internals, _native
from afdep_jax._errors import ExchangeError
from afdep_jax._settings import ROLES, Role, Settings
from afdep_jax._version import __version__

# More than these add no bandwidth on an H100, and they leave the rest of the GPU to other streams.
DEFAULT_SMS = 64
LINGER_SECONDS = 2
FIRST_SEQUENCE = 0  # tests start just below the points where counters wrap

_unfreed: list["Windows"] = []


class Windows:
    """The native ranks of this process, connected to all the others."""

    def __init__(self, number: int, settings: Settings, devices: list[jax.Device]) -> None:
        """`devices` has one for each rank."""
        self.settings = settings
        self.ranks: dict[int, Any] = {}
        self.board: Any = None
        self.agenda: Any = None
        self._number, self._devices = number, devices
        self._local = [rank for rank, device in enumerate(devices) if device.process_index == _internals.process_id()]
        self._processes = sorted({device.process_index for device in devices})
        self._pid_of: dict[int, int] = {}
        try:
            self._open()
        except BaseException:
            self.disconnect()
            self._free()
            raise

    def disconnect(self) -> None:
        """Tells the peers that this process's ranks will neither send nor touch a window again."""
        for rank, native in self.ranks.items():
            native.disconnect()
            self.board.close(rank, True)

    def set_finished(self, role: Role, finished: bool) -> None:
        """Where all ranks are in this process, a wait for a role that will send no more can fail at once."""
        if len(self.ranks) == len(self._devices):
            for rank in self.ranks:
                if self.settings.place(rank)[0] == role:
                    self.board.close(rank, finished)

    def free(self) -> None:
        """CUDA forbids freeing a window that a peer has mapped. If a peer is slow, a later exchange frees it."""
        deadline = time.monotonic() + LINGER_SECONDS
        while self._in_use() and time.monotonic() < deadline:
            time.sleep(0.002)
        _unfreed.append(self)
        _free_unused()

    def processes_of(self, role: Role) -> dict[int, int]:
        """Each process that has a rank of the role, and its first such rank."""
        first: dict[int, int] = {}
        for rank, device in enumerate(self._devices):
            if self.settings.place(rank)[0] == role:
                first.setdefault(device.process_index, rank)
        return first

    def dead_ranks(self) -> list[int]:
        """Those whose process ended without closing."""
        dead = {pid for pid in set(self._pids) if not _bootstrap.is_running(pid)}
        return [rank for rank, pid in enumerate(self._pids) if pid in dead and not self.board.closed(rank)]

    def _in_use(self) -> bool:
        if not self.ranks or self._devices[0].platform == "cpu":
            return False
        return any(not self.board.closed(rank) and _bootstrap.is_running(pid) for rank, pid in enumerate(self._pids))

    def _free(self) -> None:
        for native in self.ranks.values():
            native.free()
        self.ranks, self.board, self.agenda = {}, None, None

    def _together(self, stage: str, step: Callable[[], Any]) -> dict[int, Any]:
        return _bootstrap.together(stage_key(self._number, stage), self._processes, step, self._pid_of)

    def _open(self) -> None:
        hellos = self._together("settings", self._introduce)
        # A process may be alone in thinking that it has no rank.
        _check_agreement({**hellos, _internals.process_id(): self._hello})
        self._pid_of = {process: hello["pid"] for process, hello in hellos.items()}
        self._pids = [self._pid_of[device.process_index] for device in self._devices]
        self._choose_sms([gpu for hello in hellos.values() for gpu in hello["gpus"]])
        _free_unused()
        posts = self._together("windows", lambda: self._allocate(*hellos[self._processes[0]]["paths"]))
        handles = [bytes.fromhex(posts[device.process_index][str(rank)]) for rank, device in enumerate(self._devices)]
        self._together("mapped", lambda: [native.connect(handles) for native in self.ranks.values()])

    def _introduce(self) -> dict[str, Any]:
        self._backend = _native.backend(self._devices[0].platform)
        self.bytes = {role: self._backend.window_bytes(self.settings.native(), role == "ffn") for role in ROLES}
        gpus = []
        if self._devices[0].platform == "cpu":
            self._check_host_memory()
        else:
            for device in {self._devices[rank] for rank in self._local}:
                _, uuid, sms = self._backend.device_info(device.local_hardware_id)
                # Under this setting CUDA reports the process's own share.
                gpus.append([uuid.hex(), sms, "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE" in os.environ])
        if _internals.process_id() == self._processes[0]:
            self.board, self.agenda = _native.cpu.Board(), _native.cpu.Agenda()
        self._hello = {
            "agreed": {
                "the afdep_jax build": f"{__version__} ({_native.SOURCE_SHA256[:12]})",
                **{name: str(value) for name, value in dataclasses.asdict(self.settings).items()},
                "the list of device ids": [device.id for device in self._devices],
            },
            "host": Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/pid"),
            "pid": os.getpid(),
            "gpus": gpus,
            "paths": self.board and [self.board.path(), self.agenda.path()],
        }
        return self._hello

    def _check_host_memory(self) -> None:
        needed = self.settings.attention * self.bytes["attention"] + self.settings.ffn * self.bytes["ffn"]
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        if needed > memory:
            raise ValueError(f"the windows need {needed} bytes, and this host has {memory}: lower capacity or depth")

    def _choose_sms(self, gpus: list[list[Any]]) -> None:
        sharers = collections.Counter(uuid for uuid, _, _ in gpus)
        self.shares_gpu = any(count > 1 for count in sharers.values())
        self.num_sms: int | None = None
        if not gpus:
            return
        share = max(1, min(sms if divided else sms // sharers[uuid] for uuid, sms, divided in gpus))
        self.num_sms = self.settings.num_sms or min(DEFAULT_SMS, share - share % 4 or share)
        if self.num_sms > share:
            raise ValueError(
                f"num_sms must be at most {share}, a rank's share of its GPU, or waiting kernels could keep "
                f"a sender off the GPU; got {self.num_sms}"
            )

    def _allocate(self, board_path: str, agenda_path: str) -> dict[int, str]:
        if not self._local:
            return {}
        self.board = self.board or _native.cpu.Board(board_path)
        self.agenda = self.agenda or _native.cpu.Agenda(agenda_path)
        for rank in self._local:
            device = self._devices[rank]
            options = _native.cpu.RankOptions(
                self.settings.native(),
                rank,
                device.id if device.platform == "cpu" else device.local_hardware_id,  # as XLA tells its handlers
                self.num_sms or 1,
                self.settings.timeout,
                FIRST_SEQUENCE,
                board_path,
            )
            self.ranks[rank] = self._backend.Rank(options, self._number)
        return {rank: native.handle().hex() for rank, native in self.ranks.items()}


def stage_key(number: int, stage: str) -> str:
    return f"exchange {number}, {stage}"


def _check_agreement(hellos: dict[int, Any]) -> None:
    (first, theirs), *others = hellos.items()
    for process, hello in others:
        for name, value in hello["agreed"].items():
            if value != (expected := theirs["agreed"].get(name)):
                raise ValueError(
                    f"{name} differs between processes: process {first} has {expected}, process {process} has {value}"
                )
        if hello["host"] != theirs["host"]:
            raise ExchangeError(
                f"processes {first} and {process} are on different hosts, or in containers that cannot see each "
                "other's processes. All ranks of an exchange must share one host"
            )


def _free_unused() -> None:
    for windows in [windows for windows in _unfreed if not windows._in_use()]:
        _unfreed.remove(windows)
        windows._free()

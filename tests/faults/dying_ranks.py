"""Run by test_processes.py with 5 ranks. Three die, one after another, and each time the survivors go on."""

import contextlib
import os
import pickle
import signal
import sys
import time
from pathlib import Path
from unittest import mock

import arrays
import jax
import numpy as np
import rig as rigs
from jax.sharding import Mesh

import afdep_jax as afd
from afdep_jax import _bootstrap, _windows

FOLDER, PROCESS = Path(sys.argv[1]), jax.process_index()


def report(name, value):
    (FOLDER / f"{name}-{PROCESS}").write_bytes(pickle.dumps(value))


def die(name):
    report(f"{name}-death", time.monotonic())
    if jax.default_backend() == "cpu":
        os.kill(os.getpid(), signal.SIGKILL)
    os._exit(9)  # with no kernel in flight: a kill could take the other clients of a shared GPU down


def meshes(attention, ffn):
    devices = np.array(sorted(jax.devices(), key=lambda device: device.process_index))
    return Mesh(devices[attention], ("attn",)), Mesh(devices[ffn], ("ffn",))


def lose_one(name, attention, ffn, victim):
    """One good exchange. In the second, an attention rank dies before its dispatch, or an FFN rank before its reply."""
    rig = rigs.Rig(meshes(attention, ffn), timeout=3600)
    steps = {"attention": rig.attention(), "ffn": rig.ffn()}
    try:
        with rig.exchange as exchange:
            exchange.run(**steps)
            _bootstrap.gather(None, name, attention + ffn)
            if victim == PROCESS:
                if victim in ffn:
                    receive = arrays.per_rank(lambda link: afd.receive(link)[0], rig.meshes["ffn"])
                    exchange.run(ffn=receive)
                die(name)
            for role in exchange.roles:
                steps[role](exchange.link(role), 1)
            deadline = time.monotonic() + 30
            while exchange.roles and time.monotonic() < deadline:
                exchange.check()
                time.sleep(0.01)
    except afd.PeerError as error:
        rig.seen.error, rig.seen.error_at = error, time.monotonic()
    report(name, rig.seen)


lose_one("ffn", [0, 1], [2, 4], victim=4)
lose_one("attention", [0, 1], [2, 3], victim=0)
try:
    with (
        mock.patch.object(_windows.Windows, "_allocate", lambda *_: die("opening"))
        if PROCESS == 3
        else contextlib.nullcontext()
    ):
        rigs.Rig(meshes([1], [2, 3]))
except afd.ExchangeError as error:
    report("opening", (error, time.monotonic()))
report("recovered", rigs.works(meshes([1], [2])))
report("shared", Path("/proc/self/maps").read_text().count("memfd:afdep_jax"))
_bootstrap.gather(None, "end", [1, 2])
os._exit(0)  # jax.distributed's shutdown would wait for the dead

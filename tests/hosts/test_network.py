"""What goes on the wire, what an exchange says of its network, and what it leaves behind."""

import ctypes
import functools
import importlib.util
import logging
import os
from unittest import mock

import arrays
import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest
import rig as rigs
from emulated import Hosts, tcp
from faults import test_lifetime as lifetime
from rig import Rig

import afdep_jax as afd
from afdep_jax import _hosts, _network, _ucx

HIDDEN, TOKENS = 1024, 64
TOP_8 = {"hidden": HIDDEN, "num_experts": 64, "top_k": 8}


@hypothesis.seed(0)
@hypothesis.settings(max_examples=200, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck))
@hypothesis.given(*[st.lists(st.integers(0, 3), min_size=1, max_size=10)] * 2, st.booleans())
def test_wires_join_each_pair_of_ranks_once(attention, ffn, hybrid):
    hosts = attention + ffn
    wires = _hosts.pairings(hosts, len(attention), hybrid)
    if len(set(hosts)) == 1:
        assert wires == []
        return
    for sender, home in enumerate(attention):
        own = [wire for wire in wires if wire.attention == sender]
        assert sorted(member for wire in own for member in wire.members) == list(range(len(attention), len(hosts)))
        assert [wire.members for wire in own] == sorted(wire.members for wire in own)  # the order of the sums
        remote = [host for host in ffn if host != home]
        assert sum(not wire.near for wire in own) == len(set(remote) if hybrid else remote)
        for wire in own:
            assert wire.gateway in wire.members and len({hosts[member] for member in wire.members}) == 1
            assert wire.near == (hosts[wire.gateway] == home)


def test_a_hosts_ffn_ranks_take_the_senders_in_turn():
    assert [wire.gateway for wire in _hosts.pairings("000011", 4, True)] == [4, 5, 4, 5]


def _routes(step):
    """Random ones; then all but three tokens are unused."""
    x, ids, weights = rigs.tokens(step, 0, TOKENS, HIDDEN)
    ids[3 if step else TOKENS :] = -1
    return x, ids, weights


@mock.patch.dict(rigs.SETTINGS, TOP_8)
def _traffic_scene():
    """The transport, and the bytes that this process sent in each of two exchanges."""
    rig, totals = Rig("1A4F"), [0]
    mesh, answer = rig.meshes["attention"], rig.ffn(tokens=TOKENS)
    program = arrays.per_rank(rigs.round_trip, mesh)
    with rig.exchange as exchange:
        for step in range(2):
            given = arrays.put(mesh, lambda _, step=step: _routes(step)) if "attention" in exchange.roles else ()
            exchange.run(attention=lambda link, given=given: program(link, *given), ffn=answer)
            rigs.meet()
            totals.append(sum(rank.wire_bytes for rank in exchange.stats()))
            rigs.meet()
        return exchange.transport, np.diff(totals)


@functools.cache
def _traffic(pool, hosts, hybrid):
    transports, sent = zip(*Hosts(pool, hosts, hybrid).run(_traffic_scene)[:5], strict=True)
    return transports, np.array(sent)


@pytest.mark.parametrize(
    ("hosts", "hybrid", "wires"),
    [("01111", False, [[0], [1], [2], [3]]), ("01111", True, [[0, 1, 2, 3]]), ("00101", True, [[1, 3]])],
    ids=["direct", "hybrid", "two_at_home"],
)
def test_only_live_rows_travel_and_only_between_hosts(ucx, pool, hosts, hybrid, wires):
    transports, sent = _traffic(pool, hosts, hybrid)
    assert set(transports) == {tcp(ucx, "lo")}
    for step in range(2):
        with mock.patch.dict(rigs.SETTINGS, TOP_8):
            owners = _routes(step)[1] // 16
        rows = np.zeros(5, int)  # from each process
        for members in wires:
            rows[[0, 1 + members[0]]] += np.isin(owners, members).any(axis=1).sum()
        overhead = sent[:, step] - rows * HIDDEN * 4
        # A line for each route, and for each wire a line of header and a few marks.
        assert (overhead >= 0).all() and (overhead <= rows * 128 + len(wires) * (128 + 32)).all(), (rows, overhead)
    gateways = {1 + members[0] for members in wires}
    assert not any(sent[process].any() for process in {1, 2, 3, 4} - gateways)


def test_hybrid_saves_nearly_four_times_for_top_8_onto_four_ranks(ucx, pool):
    direct, hybrid = (_traffic(pool, "01111", mode)[1][:, 0] for mode in (False, True))
    assert 3.5 < direct[0] / hybrid[0] <= 4 and 3.5 < direct[1:].sum() / hybrid[1:].sum() <= 4


def _refusal_scene(lack):
    """Only the FFN rank's process has the lack."""
    find_spec, guilty = importlib.util.find_spec, jax.process_index() == 1
    missing = {"module": "afdep_jax._net", "library": "libucx"}.get(lack) if guilty else None
    with (
        mock.patch.object(_ucx, "net", _ucx.net.__wrapped__),  # past its cache
        mock.patch("importlib.util.find_spec", lambda name: None if name == missing else find_spec(name)),
        mock.patch("ctypes.CDLL", mock.Mock(side_effect=OSError("no such file")) if missing else ctypes.CDLL),
        pytest.raises(afd.ExchangeError) as caught,
    ):
        Rig("1A1F", interface="nonesuch0" if guilty and lack == "interface" else None)
    return str(caught.value), rigs.works("1A1F")


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("lack", "words"),
    [
        ("module", ["on several hosts", "built without UCX", _ucx.INSTALL]),
        ("library", ["on several hosts", "UCX could not be loaded (no such file)", _ucx.INSTALL]),
        ("interface", ["'nonesuch0'"]),
    ],
)
def test_what_one_process_lacks_is_an_error_in_all(ucx, pool, lack, words):
    for message, recovered in Hosts(pool, "01").run(_refusal_scene, lack):
        assert all(word in message for word in words) and recovered, message


def _connect_a_double(interface, version, **methods):
    worker = mock.Mock(address=bytes, **methods)
    net = mock.Mock(Post=lambda: worker, Courier=lambda: worker, ucx_version=lambda: version)
    with mock.patch.object(_ucx, "net", lambda: net):
        network = _network.Network(_hosts.pairings("01", 1, True), [0], str)
    network.connect({0: network.listen(interface, False, False), 1: {"post": "", "1": ""}}, [0, 1])
    return network


@pytest.mark.parametrize(
    ("interface", "version", "cause"),
    [
        ("lo", (1, 20, 1), "UCX 1.20 cannot connect over loopback"),
        ("lo", (1, 21, 0), "could not reach 1 .unreachable"),
        ("eth0", (1, 20, 1), "could not reach 1 .unreachable"),
    ],
)
def test_ucx_1_20_is_blamed_only_for_loopback(interface, version, cause):
    with pytest.raises(afd.ExchangeError, match=cause):
        _connect_a_double(interface, version, connect=mock.Mock(side_effect=RuntimeError("unreachable")))


@pytest.mark.parametrize(
    ("cards", "interface", "way", "warns"),
    [
        (["mlx5_0"], "eth0", ("tcp", "eth0"), True),
        (["mlx5_0"], "mlx5_0:1", ("rc_mlx5", "mlx5_0:1"), False),
        (["mlx5_0"], "lo", ("tcp", "lo"), False),
        ([], "eth0", ("tcp", "eth0"), False),
    ],
)
def test_tcp_beside_an_rdma_card_is_a_warning(tmp_path, monkeypatch, caplog, cards, interface, way, warns):
    for card in cards:
        (tmp_path / card).mkdir()
    monkeypatch.setattr(_ucx, "RDMA_CARDS", tmp_path)
    network = _connect_a_double(interface, (1, 22, 0), ways=lambda: [way])
    warnings = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
    assert network.transport == "/".join(way)
    assert len(warnings) == warns and all("(mlx5_0), but the exchange goes over tcp/eth0" in w for w in warnings)


def _leak_scene(cycles):
    def cycle(count):
        for _ in range(count):
            Rig().exchange.close()
        rigs.meet()
        return lifetime._holdings()

    assert rigs.works()
    before, after = cycle(5), cycle(cycles)
    assert rigs.works()
    return before, after, cycle(0)


def test_many_exchanges_leak_nothing(ucx, pool):
    cycles = 10 if pool.on_gpu else 40
    for before, after, after_use in Hosts(pool, "0011").run(_leak_scene, cycles):
        for name in ("shared files", "shared mappings", "python threads"):
            assert max(after[name], after_use[name]) <= before[name], name
        # gRPC and XLA grow their pools now and then. A leak would add one for each cycle, or UCX's buffers.
        for name, slack in (("threads", 8), ("descriptors", 8), ("resident KiB", 8000)):
            assert after[name] <= before[name] + slack, name


def test_pypis_ucx_yields_to_the_systems_only_where_there_is_an_rdma_card(monkeypatch, tmp_path):
    wheel = pytest.importorskip("libucx").__path__[0]
    monkeypatch.setattr(_ucx, "RDMA_CARDS", tmp_path)

    def first_to_load():
        return next(path for path, mode in _ucx._candidates() if mode != os.RTLD_NOLOAD)

    assert first_to_load().startswith(wheel)
    (tmp_path / "mlx5_0").mkdir()
    assert first_to_load() == "libucp.so.0"

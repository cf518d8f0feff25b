"""The benchmarks: their reference, statistics and flags in this process, and whole runs on CPU in others."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import numpy as np
import pytest

BENCH = Path(__file__).resolve().parents[1] / "bench"
sys.path.insert(0, str(BENCH))

import arms  # noqa: E402
import floor  # noqa: E402
import projection  # noqa: E402
import record as records  # noqa: E402
import reference  # noqa: E402
import report  # noqa: E402
import screen  # noqa: E402
import sweep  # noqa: E402
from options import Options, UsageError  # noqa: E402
from runner import Run  # noqa: E402

SMALL = ["--hidden", "136", "--experts", "7", "--top-k", "3", "--capacity", "16"]
SMALL += ["--round-trips", "3", "--iterations", "5", "--blocks", "2"]
PAIR = ["--attention-ranks", "1", "--ffn-ranks", "1"]
MODES = '{"one": {"hosts": null}, "direct": {"hybrid": false}, "hybrid": {"gpu_direct": "on"}}'

pytestmark = pytest.mark.cpu_only


def bench(script, *flags):
    command = [sys.executable, BENCH / script, *flags]
    env = os.environ | {"JAX_PLATFORMS": "cpu"}
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=200)


def run_screen(folder, screened, *flags):
    output = folder / "screen.json"
    done = bench("screen.py", *SMALL, "--repeats", "1", "--output", output, "--arms", screened, *flags)
    assert output.exists(), done.stderr
    return done, json.loads(output.read_text())


def new_record(*words, gpus=0, tokens=(4,), **base):
    return records.new(arms.parse(list(words), Options(**base), list(tokens), gpus), list(tokens), [], gpus)


def finished(us, source="a", num_sms=32):
    """What the library's processes report for one cell."""
    setup = {"platform": "cpu", "device": "cpu", "versions": {"jax": "0"}, "library_path": "lib"}
    setup |= {"native_source_sha256": source, "python_source_sha256": "p"}
    cell = {"median_us": us, "blocks_us": [us], "round_trips": 1, "iterations": 1, "xla_kernels": 0}
    return Run(setup, [cell | {"num_sms": num_sms}])


@pytest.mark.parametrize("routing", ["random", "strided", "skew"])
@pytest.mark.parametrize("experts", [20, 128])
def test_routes_are_valid_and_only_skew_leaves_a_rank_idle(routing, experts):
    options = Options(routing=routing, experts=experts)
    ids = reference.routes(options, 64, source=0)
    assert all(len(set(row)) == 8 for row in ids) and ids.min() >= 0 and ids.max() < experts
    assert reference.destinations(options, ids).any(axis=0).tolist() == [True, routing != "skew"]
    assert not np.array_equal(ids, reference.routes(options, 64, source=1))


def test_the_check_sees_one_slot_of_32_sent_to_a_neighbour_and_stale_or_swapped_rows():
    options = Options(hidden=64, experts=4096, top_k=32)
    data = reference.inputs(options, 5, [0, 1], step=0)
    factors = reference.through_experts(data)

    def output(data):
        gains = np.tile(reference.gains(data.expert_ids), 8)
        return np.einsum("th,tk,tkh->th", data.x.astype(float), data.weights, gains).astype(data.x.dtype)

    assert reference.mismatch(output(data), data.x, factors) is None
    ids = data.expert_ids.copy()
    ids[7, data.weights[7].argmax()] ^= 1
    assert reference.mismatch(output(data._replace(expert_ids=ids)), data.x, factors).startswith("y[7, ")
    assert reference.mismatch(output(reference.inputs(options, 5, [0, 1], step=1)), data.x, factors)
    assert reference.mismatch(output(reference.inputs(options, 5, [1, 0], step=0)), data.x, factors)


def test_the_check_stays_exact_when_a_hosts_replies_are_rounded_again():
    options = Options(hidden=8, experts=64, top_k=32, ffn_ranks=8)
    data = reference.inputs(options, 500, [0], step=0)
    terms = data.x.astype(np.float32)[:, None] * data.weights[..., None] * reference.gains(data.expert_ids)
    rows = [(terms * (data.expert_ids // 8 == rank)[..., None]).sum(1).astype(data.x.dtype) for rank in range(8)]

    def add(rows):
        return np.sum(rows, axis=0, dtype=np.float32).astype(data.x.dtype)

    assert reference.mismatch(add([add(rows[:5]), add(rows[5:])]), data.x, reference.through_experts(data)) is None


def test_bytes_and_floor():
    assert sum(floor.rank_bytes(Options(), 2048)) == pytest.approx(436e6, rel=0.005)
    skew, row = Options(routing="skew"), 4096
    assert floor.rank_bytes(skew, 1) == [4 * row, 4 * row, 2 * (2 + 16) * row, 0]
    assert floor.rank_bytes(Options(routing="skew", layout="token"), 1)[2] == 2 * (2 + 2) * row
    assert floor.rank_bytes(Options(routing="skew", payload="fp8"), 1)[0] == 3 * row + 2048 + 4 * 16
    for joint, expected in [(4, 36 * row / 1e3), (1, 44 * row / 1e3)]:  # The busiest rank binds; then all do.
        rate = {"solo_gb_s": 1, "joint_gb_s": joint}
        assert floor.figures(skew, 1, 10.0, rate)["floor_us"] == pytest.approx(expected)


def test_arms_rotate_and_pair_within_a_repeat():
    record = new_record("afd,masked")
    for times in [{"afd": 10, "masked": 20}, {"afd": 40, "masked": 20}, {"afd": 20, "masked": 160}]:
        for name in records.start_repeat(record):
            records.add(record, name, finished(times[name]))
    assert [process["order"][0] for process in record["processes"]] == ["afd", "masked", "afd"]
    masked = record["table"][0]["masked"]
    assert masked["median_us"] == 20 and masked["repeats_faster"] == 1
    assert masked["paired_change_pct"] == [100, -50, 700]
    assert masked["geomean_change_pct"] == pytest.approx(100)


def test_a_failed_control_is_reported_and_the_other_arm_kept():
    record = new_record("xla", "afd")
    records.start_repeat(record)
    records.add(record, "xla", Run(error="out of memory"))
    records.add(record, "afd", finished(10))
    assert records.start_repeat(record) == ["afd"]
    assert record["table"][0]["afd"]["median_us"] == 10
    assert record["table"][0]["afd"]["geomean_change_pct"] is None
    assert "out of memory" in report.screen(record)


def test_arms_that_turn_out_the_same_void_the_screen():
    record = new_record('{"default": {}, "explicit": {"num_sms": 32}}')
    for name in records.start_repeat(record):
        records.add(record, name, finished(10, num_sms=32))
    assert "same code" in record["refused"] and record["table"] == []


def test_a_rebuild_between_repeats_voids_the_screen():
    record = new_record("afd")
    for source in "ab":
        records.add(record, *records.start_repeat(record), finished(10, source))
    assert "changed between repeats" in record["refused"]


def test_xla_runs_without_communication_only_on_a_shared_gpu():
    kinds = [new_record("xla", gpus=gpus)["arms"]["xla"]["options"]["kind"] for gpus in (0, 1, 4)]
    assert kinds == ["xla", "xla_local", "xla"]
    assert "no communication" in new_record("xla", gpus=1)["arms"]["xla"]["label"]
    with pytest.raises(UsageError, match="same code"):
        new_record("xla", "xla_local", gpus=1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tokens 1,x", "expected a positive integer, got 'x'"),
        ("--tokens 8 64 --capacity 32", "--capacity must be at least 64"),
        ("--tokens 8 --receive-tokens 4", "--receive-tokens must be at least"),
        ("--hidden 100", "multiple of 8"),
        ("--blocks 0", "--blocks must be an integer of at least 1"),
        ("--routing skew --experts 8", "which holds 4"),
        ("--output results", "a .json file"),
        ("--arms masked --same-mesh", "needs disjoint meshes"),
        ("--arms masked --hosts 0,0,1,1", "does not reach across hosts"),
        ("--hosts 0,1", "one label for each of the 4 ranks"),
        ("--hosts 0,,1,1", "one label for each of the 4 ranks"),
        ('--arms {"a":{"hosts":2}}', "one label for each of the 4 ranks"),
        ('--arms {"a":{"hybrid":1}}', "--hybrid must be one of on, off"),
        ('--arms {"a":{},"b":{"hybrid":"off"}}', "same code with the same options"),
        ('--arms {"a":{},"b":{"hybrid":"off"}} --hosts 0,1,0,1', "same code with the same options"),
        ('--arms {"a":{},"b":{"hosts":["x","x","y","y"]}} --hosts 1, 1, 0, 0', "same code with the same options"),
        ("--arms deepep", "one of afd, masked"),
        ("--arms afd afd", "'afd' twice"),
        ('--arms {"a":', "not valid JSON"),
        ('--arms {"a":3}', "map names to overrides"),
        ('--arms {"a":{"sms":3}}', "unknown option 'sms'"),
        ('--arms {"a":{"hidden":"8"}}', "--hidden must be an integer"),
        ('--arms {"a":{"checkout":"nowhere"}}', "not a checkout"),
        ('--arms {"a":{},"b":{"hidden":2048,"blocks":9}}', "same code with the same options"),
    ],
)
def test_bad_flags(flags, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        screen.main(flags.split())
    assert message in capsys.readouterr().err


def test_xla_takes_hosts_only_on_cpu():
    found = [new_record("xla", gpus=gpus, hosts="0,0,1,1")["arms"]["xla"] for gpus in (0, 1, 4)]
    assert [arm["options"]["hosts"] for arm in found] == ["0,0,1,1", None, None]
    assert "Gloo" in found[0]["label"] and all("ignores --hosts" in arm["label"] for arm in found[1:])


def test_a_record_from_before_there_were_hosts_opens_whole(tmp_path):
    stored = Path(__file__).with_name("screen_v1.json")
    record = records.read(stored)
    assert record == json.loads(stored.read_text())
    assert f"{record['table'][0]['afd']['median_us']:.1f}" in report.screen(record)
    assert [records._row(record, tokens) for tokens in record["tokens"]] == record["table"]
    records.write(record | {"version": 2}, tmp_path / "newer.json")
    with pytest.raises(UsageError, match="has version 2"):
        records.read(tmp_path / "newer.json")


def record_across_hosts(screened=MODES):
    """One host takes 8 us + 1 a MB, bare puts 30 + 200 a MB, and the library 20 (hybrid: 25) + 10 a MB more."""
    record = new_record(screened, gpus=1, tokens=[1, 32, 512], hosts="0,0,1,1")
    for name in records.start_repeat(record):
        options, run = Options(**record["arms"][name]["options"]), Run(finished(0).setup)
        for tokens in record["tokens"]:
            us, network = 8 + projection.memory_bytes(options, tokens) / 1e6, {}
            if options.hosts:
                hybrid = options.hybrid == "on"
                size = projection.wire_bytes(options, tokens, 1 + hybrid)
                network = {"bare_us": 30 + 200e-6 * size, "wire_bytes": 2 * size, "transport": "tcp/lo"}
                us += network["bare_us"] + 20 + 5 * hybrid + 10e-6 * size
            run.cells.append(finished(us).cells[0] | network)
        records.add(record, name, run)
    return record


def test_the_bound_needs_a_single_host_arm_of_the_same_options():
    record = record_across_hosts('{"direct": {"hybrid": "off"}, "fp8": {"payload": "fp8"}, "one": {"hosts": null}}')
    row = record["table"][1]
    assert row["direct"]["bound_us"] == pytest.approx(1.5 * row["direct"]["bare_us"] + row["one"]["median_us"])
    assert row["direct"]["bound_share"] == pytest.approx(row["direct"]["median_us"] / row["direct"]["bound_us"])
    assert "bare_us" in row["fp8"] and "bound_us" not in row["fp8"] and "bare_us" not in row["one"]
    assert f"{row['direct']['bound_us']:.1f}" in report.screen(record) and "tcp/lo" in report.screen(record)


@pytest.mark.parametrize(("experts", "ranks_a_wire"), [(128, 1), (128, 8), (40, 4)])
def test_the_projection_expects_the_destinations_that_random_routes_have(experts, ranks_a_wire):
    options = Options(ffn_ranks=16, experts=experts)
    slots = reference.destinations(options, reference.routes(options, 4000, source=0))
    wires = np.count_nonzero(slots.reshape(4000, -1, ranks_a_wire).sum(axis=2), axis=1)
    assert projection.destinations(options, ranks_a_wire) == pytest.approx(wires.mean(), rel=0.01)


def test_the_projection_recovers_the_overhead_and_swaps_the_network(tmp_path, capsys):
    record = record_across_hosts()
    fitted = projection.model(record, latency_us=2, bandwidth_gb_s=50)
    wire = 4224 + 4096
    assert fitted.one_host == pytest.approx((8, 1)) and fitted.relay == pytest.approx((25 + 10e-6 * wire, 1))
    _, relay, network = fitted.parts(Options(), 512, "hybrid", 2)
    assert network == pytest.approx(4 + 512 * wire / 50e3)
    assert relay == pytest.approx(25 + 3 * 512 * wire / 1e6, rel=0.01)  # one parcel, and boxes for two ranks
    staged = record_across_hosts('{"one": {"hosts": null}, "hosts": {}}')
    assert projection.model(staged, 2, 50, relay_us=29).relay == pytest.approx((29, 1))
    with pytest.raises(UsageError, match="--gpu-direct on"):
        projection.model(staged, 2, 50)

    records.write(record, tmp_path / "screen.json")
    assert projection.main([str(tmp_path / "screen.json")]) == 0
    out = capsys.readouterr().out
    assert out.startswith("A projection, not a measurement") and "4 hosts of 8 ranks: 16A16F" in out
    assert "afdEP" in out and "272.0" in out and "assumed" in out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["screen_v1.json"], "needs an arm with --gpu-direct on"),
        (["missing.json"], "cannot read"),
        (["screen_v1.json", "--bandwidth", "0"], "above 0"),
    ],
)
def test_the_projection_refuses(flags, message, capsys, monkeypatch):
    monkeypatch.chdir(Path(__file__).parent)
    with pytest.raises(SystemExit, match="2"):
        projection.main(flags)
    assert message in capsys.readouterr().err


def test_the_sweep_varies_one_thing_at_a_time_and_groups_by_ranks():
    sets = sweep.plan(Options(), None, None)
    assert list(sets) == ["2A2F", "3A1F", "1A3F", "5A1F", "4A4F", "same mesh of 1"]
    cells = sweep.plan(Options(), ["hidden", "skew"], [3])["2A2F"]
    assert [(options.hidden, options.routing) for _, options, _ in cells] == [
        (1024, "random"),
        (2880, "random"),
        (4096, "random"),
        (7168, "random"),
        (2048, "skew"),
    ]
    with pytest.raises(UsageError, match="matches none"):
        sweep.plan(Options(), ["hiden"], None)


def test_a_screen_of_the_library_against_xla(tmp_path):
    done, record = run_screen(tmp_path, "xla,xla_local,afd", "--tokens", "1,5")
    assert done.returncode == 0, done.stdout
    assert record["version"] == 1 and not record["shared_gpu"] and record["hardware"]["platform"] == "cpu"
    assert record["passthrough"] == SMALL
    (process,) = record["processes"]
    assert len(process["native_source_sha256"]["afd"]) == 64
    assert record["arms"]["afd"]["window_bytes"].keys() == {"attention", "ffn"}
    assert [row["tokens"] for row in record["table"]] == [1, 5]
    for row in record["table"]:
        cells = {name: cells[str(row["tokens"])] for name, cells in process["cells"].items()}
        assert cells["afd"]["iterations"] == 6 and cells["afd"]["xla_kernels"] == 0
        assert cells["xla"]["xla_kernels"] > 0
        assert row["afd"]["median_us"] == np.median(cells["afd"]["blocks_us"]) > row["afd"]["floor_us"] > 0
        assert f"{row['afd']['median_us']:.1f}" in done.stdout
    assert (tmp_path / "screen.png").read_bytes().startswith(b"\x89PNG")


def test_the_ablations_and_the_other_options(tmp_path):
    screened = {
        "masked": {"payload": "fp8", "receive_tokens": 16},
        "afd_allrank": {"layout": "token", "ffn_ranks": 2},
        "given": {"payload": "fp8", "prequantized": True},
        "afd": {"same_mesh": True, "attention_ranks": 2, "routing": "strided"},
        "xla": {"payload": "fp8", "routing": "skew", "ffn_ranks": 2},
        "xla_permute": {"attention_ranks": 2, "ffn_ranks": 3},
    }
    done, record = run_screen(tmp_path, json.dumps(screened), "--tokens", "5", *PAIR)
    assert done.returncode == 0, done.stdout
    assert record["table"][0].keys() == {"tokens", *screened}
    assert done.stdout.count("not DeepEP") == 2


@pytest.mark.skipif(not importlib.util.find_spec("afdep_jax._net"), reason="built without UCX")
def test_a_screen_across_hosts_feeds_the_projection(tmp_path):
    done, record = run_screen(tmp_path, MODES, "--tokens", "1,16", "--attention-ranks", "1", "--hosts", "0,1,1")
    assert done.returncode == 0, done.stdout
    row = record["table"][1]
    for name, ranks_a_wire in [("direct", 1), ("hybrid", 2)]:
        assert record["arms"][name]["transport"] == "tcp/lo"
        assert row[name]["bound_us"] > row[name]["bare_us"] > 0 and f"{row[name]['bare_us']:.1f}" in done.stdout
        expected = projection.wire_bytes(Options(**record["arms"][name]["options"]), 16, ranks_a_wire)
        assert row[name]["wire_bytes"] == pytest.approx(expected, rel=0.15 if name == "direct" else 0.02)
    assert "transport" not in record["arms"]["one"]
    assert projection.main([str(tmp_path / "screen.json")]) == 0


def test_xla_over_gloo(tmp_path):
    screened = {"xla": {}, "xla_permute": {"payload": "fp8", "attention_ranks": 2, "hosts": "0,0,1"}}
    done, record = run_screen(tmp_path, json.dumps(screened), "--tokens", "5", "--hosts", "0,1", *PAIR)
    assert done.returncode == 0 and done.stdout.count("over Gloo") == 2, done.stdout
    assert record["table"][0].keys() == {"tokens", *screened}


def test_a_checkout_that_misroutes_is_caught(tmp_path):
    import afdep_jax
    from afdep_jax import _native

    package = tmp_path / "afdep_jax"
    for folder in {Path(module.__file__).parent for module in (afdep_jax, _native.cpu)}:
        shutil.copytree(folder, package, dirs_exist_ok=True)
    with open(package / "__init__.py", "a") as file:
        file.write("\ndispatch = lambda l, x, ids, w, send=dispatch, **k: send(l, x, (ids + 1) % 7, w, **k)\n")
    venv.create(tmp_path / ".venv", symlinks=True)
    (packages,) = tmp_path.glob(".venv/lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    screened = {"xla_local": {}, "broken": {"checkout": str(tmp_path)}}
    done, record = run_screen(tmp_path, json.dumps(screened), "--tokens", "5", *PAIR)
    assert done.returncode == 1 and "wrong output in process 0, before timing" in done.stdout
    assert [failure["arm"] for failure in record["failures"]] == ["broken"]
    assert record["table"][0].keys() == {"tokens", "xla_local"}


def test_a_sweep_runs_exchanges_of_different_shapes_in_one_set_of_processes(tmp_path):
    output = tmp_path / "sweep.json"
    done = bench("sweep.py", *SMALL, *PAIR, "--only", "base,experts-32", "--tokens", "3", "--output", output)
    assert done.returncode == 0, done.stdout + done.stderr
    cells = json.loads(output.read_text())["cells"]
    assert [cell["options"]["experts"] for cell in cells] == [7, 32]
    for cell in cells:
        assert cell["ratio"] == pytest.approx(cell["median_us"] / (1.5 * (8 + cell["floor_us"])))


def test_host_time():
    done = bench("host_time.py", "--arguments", "3")
    assert done.returncode == 0, done.stderr
    arguments, trivial, exchange, extra = map(float, done.stdout.splitlines()[-1].split())
    assert arguments == 3 and trivial > 0 and extra == pytest.approx(exchange - trivial, abs=0.11)

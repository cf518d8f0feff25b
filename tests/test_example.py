"""The Granite example on a tiny random model, and the ping-pong benchmark. Nothing here uses the network."""

import dataclasses
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
import tokenizers

ROOT = Path(__file__).resolve().parents[1]
EXAMPLE = ROOT / "examples" / "granite"
sys.path.insert(0, str(EXAMPLE))

import checkpoint  # noqa: E402
import disaggregated  # noqa: E402
import generate  # noqa: E402
import one_device  # noqa: E402
import sequences  # noqa: E402
from grouped_matmul import grouped_matmul  # noqa: E402

CONFIG = checkpoint.Config(
    vocab_size=256,
    hidden_size=160,  # so that FP8 has a short block
    intermediate_size=24,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    num_local_experts=6,
    num_experts_per_tok=3,
    embedding_multiplier=1.5,
    attention_multiplier=0.2,
    residual_multiplier=0.8,
    rope_theta=100.0,
    eos_token_id=-1,
)
NEW_TOKENS = 6
PROMPTS = [np.random.default_rng(length).integers(256, size=length).tolist() for length in (1, 11, 4, 8, 3)]
PLAN = sequences.plan(PROMPTS, NEW_TOKENS, chunk=4)
TEXTS = ["Hi", "A longer prompt", "Third one"]


def random_tensors():
    hidden, inner, experts = CONFIG.hidden_size, CONFIG.intermediate_size, CONFIG.num_local_experts
    layer = {
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        **{f"self_attn.{x}_proj": (hidden, hidden) for x in "qo"},
        **{f"self_attn.{x}_proj": (CONFIG.num_key_value_heads * CONFIG.head_size, hidden) for x in "kv"},
        "block_sparse_moe.router.layer": (experts, hidden),
        "block_sparse_moe.input_linear": (experts, 2 * inner, hidden),
        "block_sparse_moe.output_linear": (experts, hidden, inner),
    }
    shapes = {"embed_tokens": (CONFIG.vocab_size, hidden), "norm": (hidden,)}
    shapes |= {f"layers.{i}.{name}": shape for i in range(CONFIG.num_hidden_layers) for name, shape in layer.items()}
    rng = np.random.default_rng(0)
    return {
        f"model.{name}.weight": rng.normal(len(shape) == 1, shape[-1] ** -0.5, shape).astype(jnp.bfloat16)
        for name, shape in shapes.items()
    }


TENSORS = random_tensors()


def plain_logits(tokens):
    """After one sequence, with no cache, padding or grouping."""

    def weight(name):
        return TENSORS[f"model.{name}.weight"].astype(np.float64)

    def norm(h, name):
        return h / np.sqrt(np.mean(h * h, -1, keepdims=True) + CONFIG.rms_norm_eps) * weight(name)

    def softmax(x):
        return np.exp(x) / np.exp(x).sum(-1, keepdims=True)

    def rotate(x):
        z = (x[..., :half] + 1j * x[..., half:]) * np.exp(1j * angles[:, None])
        return np.concatenate([z.real, z.imag], -1)

    length, half = len(tokens), CONFIG.head_size // 2
    angles = np.arange(length)[:, None] * CONFIG.rope_theta ** -(np.arange(half) / half)
    h = weight("embed_tokens")[tokens] * CONFIG.embedding_multiplier
    for layer in (f"layers.{i}" for i in range(CONFIG.num_hidden_layers)):
        x = norm(h, f"{layer}.input_layernorm")
        q, k, v = ((x @ weight(f"{layer}.self_attn.{p}_proj").T).reshape(length, -1, 2 * half) for p in "qkv")
        k, v = (a.repeat(CONFIG.num_attention_heads // CONFIG.num_key_value_heads, axis=1) for a in (k, v))
        scores = np.einsum("qhd,khd->hqk", rotate(q), rotate(k)) * CONFIG.attention_multiplier
        mixed = np.einsum("hqk,khd->qhd", softmax(np.where(np.tri(length), scores, -np.inf)), v)
        h += mixed.reshape(h.shape) @ weight(f"{layer}.self_attn.o_proj").T * CONFIG.residual_multiplier
        router, first, second = (
            weight(f"{layer}.block_sparse_moe.{name}") for name in ("router.layer", "input_linear", "output_linear")
        )
        for t, x in enumerate(norm(h, f"{layer}.post_attention_layernorm")):
            ids = np.argsort(router @ x)[-CONFIG.num_experts_per_tok :]
            for expert, share in zip(ids, softmax(router[ids] @ x), strict=True):
                gate, up = np.split(first[expert] @ x, 2)
                h[t] += share * second[expert] @ (gate / (1 + np.exp(-gate)) * up) * CONFIG.residual_multiplier
    return weight("embed_tokens") @ norm(h[-1], "norm") / CONFIG.logits_scaling


def decode(run, source, plan=PLAN, **options):
    """Each prompt's new tokens, and the logits from which its last was chosen."""

    def follow(steps):
        *_, states = steps
        return list(sequences.new_tokens(plan, states).values()), list(sequences.fetch(states, "logits").values())

    tokens, logits = run(source, plan, follow, **{"dtype": "float32", **options})
    return tokens, np.stack(logits[: len(tokens)])


def python(environment, *arguments):
    command = [sys.executable, *map(str, arguments)]
    environment = environment | {"HF_HUB_OFFLINE": "1"}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    (folder / "config.json").write_text(json.dumps(dataclasses.asdict(CONFIG)))
    for half in (0, 1):
        safetensors.numpy.save_file(dict(list(TENSORS.items())[half::2]), folder / f"model-{half}.safetensors")
    letters = {chr(32 + i if i < 95 else 0x400 + i): i for i in range(CONFIG.vocab_size)}
    tokenizers.Tokenizer(tokenizers.models.BPE(letters, [])).save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def source(folder):
    return checkpoint.Checkpoint(folder)


@pytest.fixture(scope="module")
def expected(source):
    return decode(one_device.run, source)


@pytest.fixture(scope="module")
def answers(folder, source):
    """What generate.py prints for each of TEXTS."""
    tokenizer = generate.read_tokenizer(folder)
    plan = sequences.plan([tokenizer.encode(generate.CHAT.format(text)).ids for text in TEXTS], NEW_TOKENS)
    tokens, _ = decode(one_device.run, source, plan)
    return [f"[{i}] {text}\n{tokenizer.decode(tokens[i])}\n" for i, text in enumerate(TEXTS)]


def test_one_device_equals_a_plain_model(expected):
    for prompt, tokens, logits in zip(PROMPTS, *expected, strict=True):
        plain = [plain_logits(prompt + tokens[:i]) for i in range(NEW_TOKENS)]
        assert tokens == np.argmax(plain, axis=1).tolist()
        np.testing.assert_allclose(logits, plain[-1], atol=1e-5)


# 1A4F has an FFN rank with no expert, and 4A1F an attention rank with no prompt.
@pytest.mark.parametrize(("attention", "ffn", "microbatches"), [(2, 2, 2), (1, 4, 1), (4, 1, 3)])
def test_disaggregated_equals_one_device(source, expected, attention, ffn, microbatches):
    tokens, logits = decode(disaggregated.run, source, attention=attention, ffn=ffn, microbatches=microbatches)
    assert tokens == expected[0]
    np.testing.assert_allclose(logits, expected[1], atol=1e-5)


@pytest.mark.parametrize("options", [{"fp8": True}, {"dtype": "bfloat16"}], ids=["fp8", "bfloat16"])
def test_rounding_changes_the_logits_a_little(source, expected, options):
    plan = PLAN._replace(tokens=np.concatenate([PLAN.tokens[:, : PLAN.first_new], expected[0]], 1, dtype=np.int32))
    _, logits = decode(disaggregated.run, source, plan, **options)
    errors = np.linalg.norm(logits - expected[1], axis=1) / np.linalg.norm(expected[1], axis=1)
    assert 1e-4 < np.median(errors) < 0.05  # the median, since rounding may change a token's experts


def test_a_sequence_ends_and_the_others_go_on(folder, expected):
    source, end = checkpoint.Checkpoint(folder), expected[0][1][2]
    source.config = dataclasses.replace(CONFIG, eos_token_id=end)
    tokens, _ = decode(disaggregated.run, source)
    assert tokens == [row[: [*row, end].index(end)] for row in expected[0]]
    assert len(tokens[1]) <= 2 and max(map(len, tokens)) == NEW_TOKENS


def test_grouped_matmul_ignores_dead_rows():
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=(40, 8)).astype(np.float32), rng.normal(size=(5, 3, 8)).astype(np.float32)
    for sizes in ([0, 0, 0, 0, 0], [0, 17, 0, 1, 8], [0, 0, 0, 0, 40], [39, 1, 0, 0, 0]):
        groups = np.repeat(np.arange(5), sizes)
        live = len(groups)
        y = grouped_matmul(np.where(np.arange(40)[:, None] < live, x, np.nan), jnp.asarray(w), jnp.asarray(sizes))
        np.testing.assert_allclose(y[:live], np.einsum("ri,roi->ro", x[:live], w[groups]), atol=1e-5)


def test_with_a_process_a_rank_each_reads_only_its_own_weights(folder, answers, tmp_path, cpu_environment):
    script = tmp_path / "script.py"
    script.write_text(f"""
import sys
sys.path.insert(0, {str(EXAMPLE)!r})
import checkpoint, generate, jax

read, experts = checkpoint.Checkpoint.read, set()
def spy(self, name, shape, expert=None):
    experts.add(expert)
    return read(self, name, shape, expert)
checkpoint.Checkpoint.read = spy
generate.main()
print(f"rank {{jax.process_index()}} read {{sorted(experts)}}")
""")
    arguments = ["--model", folder, "--new-tokens", NEW_TOKENS, *TEXTS]
    done = python(cpu_environment, "-m", "afdep_jax.launch", "-n", 4, script, *arguments)
    assert done.returncode == 0, done.stderr
    reads = [f"rank {rank} read {own}" for rank, own in enumerate([[None], [None], [0, 1, 2], [3, 4, 5]])]
    for text in [*answers, *reads]:
        assert done.stdout.count(text) == 1


@pytest.mark.cuda
def test_one_command_serves_on_a_gpu(folder, answers):
    arguments = ["--model", folder, "--dtype", "float32", "--new-tokens", NEW_TOKENS, *TEXTS]
    done = python(os.environ | {"JAX_DEFAULT_MATMUL_PRECISION": "highest"}, EXAMPLE / "generate.py", *arguments)
    assert done.returncode == 0, done.stderr
    for text in answers:
        assert done.stdout.count(text) == 1


@pytest.mark.cuda
def test_grouped_matmul_in_bfloat16_on_a_gpu():
    script = f"""
import sys
sys.path.insert(0, {str(EXAMPLE)!r})
import jax, numpy as np
from grouped_matmul import grouped_matmul

rng, sizes = np.random.default_rng(0), np.array([0, 70, 1, 0, 9], np.int32)
x, w = (rng.normal(size=shape).astype("bfloat16") for shape in [(100, 128), (5, 192, 128)])
x[80:] = np.nan
y = np.asarray(jax.jit(grouped_matmul)(x, w, sizes), np.float32)
expected = np.einsum("ri,roi->ro", np.float32(x[:80]), np.float32(w).repeat(sizes, axis=0))
np.testing.assert_allclose(y[:80], expected, rtol=0.01, atol=0.01)
"""
    done = python(os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}, "-c", script)
    assert done.returncode == 0, done.stderr


def test_speed_runs_on_random_weights(folder, cpu_environment):
    arguments = ["--model", folder, "--random-weights", "--sequences", 4, "--context", 16]
    done = python(cpu_environment, EXAMPLE / "speed.py", *arguments)
    assert done.returncode == 0, done.stderr
    assert "tokens/s" in done.stdout and done.stdout.count("of a step") == 2


def test_ping_pong_overlaps_the_roles_only_at_depth_two(tmp_path, cpu_environment):
    output, figure = tmp_path / "times.json", tmp_path / "timeline.png"
    arguments = ["--work", 20000, "--layers", 3, "--steps", 1, "--output", output, "--figure", figure]
    done = python(cpu_environment, ROOT / "bench" / "ping_pong.py", *arguments)
    assert done.returncode == 0, done.stderr
    for depth, (result,) in json.loads(output.read_text())["depths"].items():
        attention, ffn = result["spans_us"]
        assert any(max(a[0], f[0]) < min(a[1], f[1]) for a in attention for f in ffn) == (depth == "2")
    assert figure.stat().st_size


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "llama"}, "model_type must be 'granitemoe', got 'llama'"),
        ({"rope_scaling": {"factor": 2}}, "rope_scaling must be None"),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2"),
        ({"num_local_experts": 4}, r"must have shape \[4, 160\], got \[6, 160\]"),
        ("config.json", "cannot read .*config.json"),
        ("model-0.safetensors", "damaged safetensors file"),
        ("tokenizer.json", "cannot read .*tokenizer.json"),
    ],
)
def test_a_bad_checkpoint_is_named(folder, tmp_path, change, message):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    if isinstance(change, dict):
        (tmp_path / "config.json").write_text(json.dumps(dataclasses.asdict(CONFIG) | change))
    else:
        (tmp_path / change).write_text("damaged")
    with pytest.raises(checkpoint.CheckpointError, match=message):
        generate.read_tokenizer(tmp_path)
        decode(one_device.run, checkpoint.Checkpoint(tmp_path))


def test_a_missing_model_is_one_line(tmp_path, cpu_environment):
    done = python(cpu_environment, EXAMPLE / "generate.py", "--model", tmp_path / "nowhere")
    assert done.returncode == 1
    assert "nowhere is not a folder" in done.stderr and "Traceback" not in done.stderr

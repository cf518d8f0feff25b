"""The README's example runs as it stands, both ways that the README says."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import GPUS

README = Path(__file__).parents[1] / "README.md"
LAUNCHER = ["-m", "afdep_jax.launch", "-n", "4"]

CHECK = """
if attended:
    expected = np.einsum("th,tkhg,tk->tg", x.astype("f"), w[expert_ids].astype("f"), weights)
    for shard in y.addressable_shards:
        np.testing.assert_allclose(np.asarray(shard.data).astype("f"), expected[shard.index], atol=0.1)
        print("right on", shard.device.platform)
"""


@pytest.mark.parametrize(
    ("launcher", "platform"),
    [
        pytest.param([], "cpu", marks=pytest.mark.cpu_only, id="alone"),
        pytest.param(LAUNCHER, "cpu", marks=pytest.mark.cpu_only, id="launched"),
        pytest.param(LAUNCHER, "gpu", marks=pytest.mark.cuda, id="launched_on_gpu"),
        pytest.param(
            [], "gpu", marks=[pytest.mark.cuda, pytest.mark.skipif(GPUS < 4, reason="needs 4 GPUs")], id="gpus"
        ),
    ],
)
def test_the_example(launcher, platform, tmp_path, cpu_environment):
    (example,) = re.findall(r"```python\n(.*?)```", README.read_text(encoding="utf-8"), re.DOTALL)
    (tmp_path / "example.py").write_text(example + CHECK, encoding="utf-8")
    environment = cpu_environment if platform == "cpu" else None
    command = [sys.executable, *launcher, "example.py"]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    assert "(32, 256) bfloat16" in result.stdout
    assert result.stdout.count(f"right on {platform}") == 2

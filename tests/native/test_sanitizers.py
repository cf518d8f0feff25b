"""Builds threads.cc against each backend, and runs it under that backend's sanitizers."""

import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent
FFI = HERE.parents[1] / "ffi"


def run(*command, **environment):
    done = subprocess.run(command, capture_output=True, text=True, timeout=280, env=os.environ | environment)
    assert done.returncode == 0, (done.stdout + done.stderr)[-6000:]
    return done.stdout


def tool(name):
    path = shutil.which(name) or shutil.which(name, path=f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin")
    if not path:
        (pytest.fail if os.environ.get("CI") == "true" and name == "g++" else pytest.skip)(f"{name} is not installed")
    return path


def build(folder, compiler, sources):
    objects = {source: folder / f"{source.name}.o" for source in [*sources, HERE / "threads.cc"]}
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(lambda s: run(*compiler, "-std=c++20", f"-I{FFI}", "-c", s, "-o", objects[s]), objects))
    run(*compiler, *objects.values(), "-o", folder / "threads")
    return folder / "threads"


@pytest.mark.cpu_only
@pytest.mark.parametrize("sanitizers", ["thread", "address,undefined"])
def test_cpu_backend(tmp_path, sanitizers):
    flags = ["-O1", "-g1", "-pthread", "-DAFD_SANITIZE", "-fopenmp-simd", "-fno-strict-aliasing"]
    flags += [f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all"]
    program = build(tmp_path, [tool("g++"), *flags], (FFI / "cpu").glob("*.cc"))
    assert "all right" in run(program, "6", TSAN_OPTIONS="halt_on_error=1")


@pytest.fixture(scope="module")
def cuda_program(tmp_path_factory):
    compiler = [tool("nvcc"), "-O2", "-arch=native", "-lineinfo", "-DAFD_TEST_CUDA"]
    return build(tmp_path_factory.mktemp("cuda"), compiler, [*(FFI / "cuda").glob("*.cu"), FFI / "cuda/rank.cc"])


@pytest.mark.cuda
def test_cuda_ranks_as_threads_and_streams_of_one_process(cuda_program):
    assert "all right" in run(cuda_program, "18")


@pytest.mark.cuda
@pytest.mark.parametrize("checker", ["memcheck", "racecheck"])
def test_cuda_kernels(cuda_program, checker):
    output = run(tool("compute-sanitizer"), f"--tool={checker}", "--error-exitcode=1", cuda_program, "6", "serial")
    assert "all right" in output

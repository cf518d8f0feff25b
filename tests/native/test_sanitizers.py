"""Builds threads.cc against each backend, and runs it under that backend's sanitizers."""

import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent
FFI = HERE.parents[1] / "ffi"
PLACES = pytest.mark.parametrize("places", [[], ["hosts"]], ids=["one_host", "across_hosts"])


def run(*command, succeeds=True, **environment):
    done = subprocess.run(command, capture_output=True, text=True, timeout=280, env=os.environ | environment)
    assert (done.returncode == 0) == succeeds, (done.stdout + done.stderr)[-6000:]
    return done.stdout + done.stderr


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


@pytest.fixture(scope="module", params=["thread", "address,undefined"])
def cpu_program(request, tmp_path_factory):
    flags = ["-O1", "-g1", "-pthread", "-DAFD_SANITIZE", "-fopenmp-simd", "-fno-strict-aliasing"]
    flags += [f"-fsanitize={request.param}", "-fno-sanitize-recover=all"]
    return build(tmp_path_factory.mktemp("cpu"), [tool("g++"), *flags], (FFI / "cpu").glob("*.cc"))


@pytest.mark.cpu_only
@PLACES
def test_cpu_backend(cpu_program, places):
    assert "all right" in run(cpu_program, "6", *places, TSAN_OPTIONS="halt_on_error=1")


@pytest.mark.cpu_only
def test_a_transport_that_ignores_fences_is_caught(cpu_program):
    output = run(cpu_program, "40", "unfenced", succeeds=False, TSAN_OPTIONS="halt_on_error=1")
    assert "wrong: " in output or "data race" in output, output


@pytest.mark.cuda
def test_quantizing_divides_exactly(tmp_path):
    run(tool("nvcc"), "-std=c++20", "-arch=native", f"-I{FFI}", HERE / "divisions.cu", "-o", tmp_path / "divisions")
    assert run(tmp_path / "divisions") == "0 wrong\n"


@pytest.fixture(scope="module")
def cuda_program(tmp_path_factory):
    compiler = [tool("nvcc"), "-O2", "-arch=native", "-lineinfo", "-DAFD_TEST_CUDA"]
    return build(tmp_path_factory.mktemp("cuda"), compiler, [*(FFI / "cuda").glob("*.cu"), FFI / "cuda/rank.cc"])


@pytest.mark.cuda
@PLACES
def test_cuda_ranks_as_threads_and_streams_of_one_process(cuda_program, places):
    assert "all right" in run(cuda_program, "18", *places)


@pytest.mark.cuda
@PLACES
@pytest.mark.parametrize("checker", ["memcheck", "racecheck"])
def test_cuda_kernels(cuda_program, checker, places):
    sanitizer = [tool("compute-sanitizer"), f"--tool={checker}", "--error-exitcode=1"]
    assert "all right" in run(*sanitizer, cuda_program, "6", "serial", *places)

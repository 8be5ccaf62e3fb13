"""Finds the compilers, and chooses the flags that every native library is built with."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from parity.core.arch import ARCHS, nearest_row
from parity.core.errors import SetupError

INCLUDE = Path(__file__).parent / "include"
# Contraction is off on both sides: a fused multiply-add happens only where the source says so.
_HOST_FLAGS = ["-O3", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math", "-pthread"]
_DEVICE_FLAGS = ["-O3", "--fmad=false"]
_VECTOR_FLAGS = {
    "AVX2": ["-mavx2", "-mfma"],
    "AVX512": ["-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl", "-mfma"],
}


def host_compiler() -> Path:
    name = os.environ.get("CXX", "c++")
    if found := shutil.which(name):
        return Path(found)
    raise SetupError(
        f"the C++ compiler {name!r} was not found. Install one (apt install g++), or set CXX."
    )


def nvcc() -> Path:
    """Looks where torch.utils.cpp_extension does."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    places = [f"{home}/bin/nvcc"] if home else ["nvcc", "/usr/local/cuda/bin/nvcc"]
    if found := next(filter(None, map(shutil.which, places)), None):
        return Path(found)
    raise SetupError(
        f"nvcc was not found (tried {', '.join(places)}). Install the CUDA toolkit and set "
        "CUDA_HOME, or pass --device cpu."
    )


def host_flags() -> list[str]:
    return _HOST_FLAGS + _VECTOR_FLAGS.get(torch.backends.cpu.get_cpu_capability(), [])


def device_flags(capability: tuple[int, int]) -> list[str]:
    number = 10 * capability[0] + capability[1]
    if f"sm{number}" not in ARCHS:  # nvcc may not know it either, but the driver can compile PTX
        older = min(number, int(nearest_row(number).name[2:]))
        return [*_DEVICE_FLAGS, f"-gencode=arch=compute_{older},code=compute_{older}"]
    # wgmma exists only in Hopper's own target.
    target = "90a" if capability == (9, 0) else "{}{}".format(*capability)
    return [*_DEVICE_FLAGS, f"-gencode=arch=compute_{target},code=sm_{target}"]


def parallel_flags(nvcc: Path) -> list[str]:
    """From CUDA 12.1, the kernels of one file can be compiled on all cores."""
    usage = subprocess.run([nvcc, "--help"], capture_output=True, text=True, timeout=120).stdout
    return ["--split-compile=0"] if "--split-compile" in usage else []


def language_standard(compiler: Path, suffix: str) -> str:
    """C++20 where this compiler accepts it for files with this suffix, else C++17."""
    if sys.platform == "win32":
        return "-std=c++17"
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, f"probe{suffix}")
        source.write_text("static_assert(__cplusplus > 201703L);\n")
        command = [str(compiler), "-std=c++20", "-c", source.name]
        probe = subprocess.run(command, cwd=folder, capture_output=True, timeout=120)
    return "-std=c++20" if probe.returncode == 0 else "-std=c++17"

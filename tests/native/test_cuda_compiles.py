"""The CUDA sources compile for each target. CUDA_HOME and NVCC_CCBIN choose the toolchain.

Optimising takes most of nvcc's time, so only the test of the optimiser's report asks for it.
`pytest --optimise-cuda` compiles every target as a real build does.
"""

import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from parity.core.arch import ARCHS
from parity.native import toolchain

pytestmark = pytest.mark.nvcc

PACKAGE = Path(__file__).parents[2] / "parity"
HOPPER_SOURCES = [PACKAGE / "kernel/csrc" / name for name in ("wgmma.cu", "wgmma_fp8.cu")]
# worker/sketch.cu is in no library: NVRTC compiles it, with names that its caller defines.
DEVICE_SOURCES = sorted(PACKAGE.glob("*/csrc/*.cu"))
# The host files of the libraries that have device code.
HOST_SOURCES = sorted({path for each in DEVICE_SOURCES for path in each.parent.glob("*.cpp")})
# torch.utils.cpp_extension adds these to every device build.
TORCH_FLAGS = [
    "--expt-relaxed-constexpr",
    "-D__CUDA_NO_HALF_OPERATORS__",
    "-D__CUDA_NO_HALF_CONVERSIONS__",
    "-D__CUDA_NO_HALF2_OPERATORS__",
    "-D__CUDA_NO_BFLOAT16_CONVERSIONS__",
]


def nvcc(source, *flags):
    command = [toolchain.nvcc(), f"-I{toolchain.INCLUDE}", *flags, source]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, f"{source.name}: {done.stdout}{done.stderr}"
    return done.stdout + done.stderr


def compile_all(sources, folder, *flags):
    def compile_one(source):
        output = folder / f"{source.parents[1].name}-{source.stem}.o"
        return nvcc(source, *flags, "-o", output)

    assert sources
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return dict(zip(sources, pool.map(compile_one, sources), strict=True))


def device_flags(arch):
    return [*TORCH_FLAGS, *toolchain.device_flags(ARCHS[arch].capability)]


@pytest.mark.parametrize(
    ("arch", "standard"),
    [
        ("sm75", 17),
        *((arch, 20) for arch in ("sm80", "sm90", "sm100")),
        *(pytest.param(arch, 20, marks=pytest.mark.long) for arch in ("sm89", "sm120")),
    ],
)
def test_device_code_compiles(arch, standard, tmp_path, pytestconfig):
    """Each target's code goes through the assembler, which refuses an instruction that it lacks."""
    if pytestconfig.getoption("optimise_cuda"):
        depth = ["-c"]
    else:
        # The launchers are the same for every target, so each standard compiles them once.
        depth = ["--Ofast-compile=max", "-c" if arch in ("sm75", "sm100") else "-cubin"]
    compile_all(DEVICE_SOURCES, tmp_path, *device_flags(arch), f"-std=c++{standard}", *depth)


@pytest.mark.long
def test_hoppers_kernels_neither_spill_nor_serialise(tmp_path):
    flags = *device_flags("sm90"), "-std=c++20", "-Xptxas=-v", "-cubin"
    for report in compile_all(HOPPER_SOURCES, tmp_path, *flags).values():
        assert set(re.findall(r"(\d+) bytes spill", report)) == {"0"}
        assert "serialized" not in report
        assert "setmaxnreg" not in report  # the assembler names it only when it ignores it


@pytest.mark.parametrize("source", HOPPER_SOURCES, ids=lambda path: path.name)
def test_hopper_uses_wgmma_and_tma(source, tmp_path):
    ptx = tmp_path / "wgmma.ptx"
    nvcc(source, *device_flags("sm90"), "-std=c++17", "--Ofast-compile=max", "-ptx", "-o", ptx)
    assert "wgmma.mma_async" in ptx.read_text()
    assert "cp.async.bulk.tensor" in ptx.read_text()


@pytest.mark.parametrize("standard", [17, 20])
def test_host_code_compiles(standard, tmp_path):
    # Given a .cpp file, nvcc only calls its host compiler, with the toolkit's include paths.
    compile_all(HOST_SOURCES, tmp_path, f"-std=c++{standard}", "-Xcompiler=-fsyntax-only", "-c")

"""What `make setup` would install. Nothing is installed here."""

import os
import shutil
import subprocess
import sys

import pytest
import torch
from choose_build import Machine, NoBuild, ask_driver, choose
from program import ROOT

from parity.core.arch import ARCHS, parse_arch
from parity.worker import driver

DRIVERS = ((12, 0), (12, 4), (12, 6), (12, 8), (12, 9), (13, 0), (13, 3), (14, 0))
BUILDS = {  # for each of DRIVERS; `-` where that driver is older than the GPU
    "v100": "126 126 126 126 126 126 126 126",
    "t4": "126 126 126 126 129 130 130 130",
    "a100": "126 126 126 126 129 130 130 130",
    "l40s": "126 126 126 126 129 130 130 130",
    "h100": "126 126 126 126 129 130 130 130",
    "b200": "- - - 129 129 130 130 130",
    "rtx5090": "- - - 129 129 130 130 130",
    "b300": "- - - - 129 130 130 130",
}


@pytest.mark.parametrize("gpu", BUILDS)
def test_the_build_fits_the_driver_and_the_gpu(gpu):
    for version, build in zip(DRIVERS, BUILDS[gpu].split(), strict=True):
        if build != "-":
            assert choose(Machine(version, parse_arch(gpu).capability)) == f"cu{build}", version


def test_every_known_gpu_has_a_build():
    assert all(choose(Machine((13, 0), arch.capability)) != "cpu" for arch in ARCHS.values())


@pytest.mark.parametrize(
    ("machine", "processor", "reason"),
    [
        (Machine((11, 8), (8, 0)), "x86_64", "supports CUDA 11.8.*Update the driver"),
        (Machine((12, 6), (6, 1)), "x86_64", "kernels for this GPU, sm61"),
        (Machine((14, 0), (13, 0)), "x86_64", "kernels for this GPU, sm130"),
        (Machine((13, 0), (12, 1)), "aarch64", "aarch64.*PARITY_PADDLE_PYTHON"),
    ],
)
def test_where_none_fits_the_reason_is_given(machine, processor, reason):
    with pytest.raises(NoBuild, match=reason):
        choose(machine, processor)


def test_an_arm_machine_with_its_own_paddle_needs_only_pytorch():
    assert choose(Machine((13, 0), (9, 0)), "aarch64", has_paddle=True) == "cu130"


@pytest.mark.gpu
def test_the_driver_answers_as_it_does_to_pytorch():
    machine = ask_driver()
    assert machine.gpu == torch.cuda.get_device_capability(0)
    assert "CUDA {}.{}".format(*machine.driver) == driver.version()


@pytest.fixture
def dry_run(tmp_path):
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    shutil.copytree(ROOT / "tools", tmp_path / "tools")

    def dry_run(*settings, status=0):
        command = ["make", "--dry-run", "setup", f"PYTHON={sys.executable}", *settings]
        env = {"PATH": os.environ["PATH"], "CUDA_VISIBLE_DEVICES": ""}
        ran = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert ran.returncode == status, ran.stderr
        return ran.stdout + ran.stderr

    return dry_run


def test_with_no_gpu_both_come_from_the_usual_index(dry_run):
    installs = [line.strip() for line in dry_run().splitlines() if "pip install" in line]
    assert installs == [
        ".venv/bin/pip install 'torch==2.13.0'",
        ".venv/bin/pip install -e '.[dev,cpu]'",
    ]
    assert "'torch==2.13.0' --index-url mirror" in dry_run("TORCH_INDEX=mirror")


def test_with_a_gpu_both_are_the_chosen_build(dry_run):
    steps = dry_run("CUDA_BUILD=cu129")
    assert "'torch==2.13.0+cu129' --index-url https://download.pytorch.org/whl/cu129" in steps
    assert "stable/cu129/" in steps and "'.[dev]'" in steps
    assert "stable/cu126/" in dry_run("CUDA_BUILD=cu129", "PADDLE_CUDA=cu126")
    assert "paddlepaddle" not in dry_run("CUDA_BUILD=cu129", "PARITY_PADDLE_PYTHON=/my/python")


def test_another_build_is_installed_over_the_last(dry_run, tmp_path):
    (tmp_path / ".venv/paddle").mkdir(parents=True)
    for name in (".venv/installed-cu126", ".venv/paddle/installed-cu126"):
        (tmp_path / name).touch()
    assert "pip install" not in dry_run("CUDA_BUILD=cu126")
    assert dry_run("CUDA_BUILD=cu129").count("pip install") == 3


def test_a_reason_in_place_of_a_build_stops_make(dry_run):
    output = dry_run("CUDA_BUILD=Update the driver.", status=2)
    assert "Update the driver. To choose yourself" in output and "pip" not in output

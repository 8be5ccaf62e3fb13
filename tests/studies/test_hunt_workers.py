"""A hunt's workers: further ones for a backend, lost ones, and studies that take turns."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from random import Random

import psutil
import pytest

import parity
from parity.audit.rounds import Volley, probe_of, run_rounds
from parity.backends import Pool, find_target
from parity.core.config import BackendSpec
from parity.core.formats import FP32
from parity.ops import parse_case
from parity.ops.matmul.case import Matmul
from parity.studies.hunt import run as hunting
from parity.studies.hunt.trials import Bench
from parity.studies.hunt.turns import take_turns

KERNELS = """
import os, pathlib

def sound(a, b):
    return a @ b

def odd_rows(a, b):
    return a @ b + a.shape[-2] % 2

def wrong_and_crashes_twice(a, b):
    calls = pathlib.Path(__file__).with_suffix(".calls")
    seen = calls.read_bytes() if calls.exists() else b""
    mine = bytes(a.flatten().sign().add(1).byte().tolist())
    if not seen or seen == mine:
        calls.write_bytes(mine if not seen else b"done")
        os._exit(1)
    return a @ b + 1

def crashes_once(a, b):
    mark = pathlib.Path(__file__).with_suffix(".crashed")
    if a.shape[0] == 7 and not mark.exists():
        mark.touch()
        os._exit(1)
    return a @ b
"""


@pytest.fixture
def kernels(tmp_path):
    (path := tmp_path / "kernels.py").write_text(KERNELS)
    return path


def specs_of(kernels, *names):
    return [BackendSpec(name, "python", function=f"{kernels}:{name}") for name in names]


def states(pool, name, *rows):
    probes = [probe_of(Matmul(m, 8, 8, FP32, FP32)) for m in rows]
    rounds = [probe.covering_rounds(Random(0), 1)[0] for probe in probes]
    return {each.case.m: each.state for each in run_rounds(pool, [name], rounds)[name]}


def test_further_workers_leave_no_rows_and_no_processes(kernels, monkeypatch, tmp_path):
    def one_more(specs, _):
        return {spec.name: [replace(spec, name=f"{spec.name} (2)")] for spec in specs}

    monkeypatch.setattr(hunting, "further_workers", one_more)
    before = psutil.Process().children()
    config = {
        "backends": {"mine": {"function": f"{kernels}:odd_rows"}},
        "sweeps": [{"shapes": ["1x1x1", "9x9x9"], "dtype": "fp32"}],
    }
    run = parity.hunt(config, seconds=0.5, out=tmp_path / "run", device="cpu")
    assert list(run.info.backends) == ["mine"] and set(run.results["backend"]) == {"mine"}
    assert run.results["verdict"][0] == "wrong"
    assert set(psutil.Process().children()) <= set(before)


def test_another_study_goes_on_while_a_lost_worker_is_replaced(kernels):
    times = []

    def crashing():
        assert states(pool, "crashes_once", 7) == {7: "crash"}
        times.append("lost")
        assert states(pool, "crashes_once", 7) == {7: "right"}
        times.append("replaced")

    def sound():
        deadline = time.monotonic() + 60
        while "replaced" not in times and time.monotonic() < deadline:
            states(pool, "sound", 8)
            times.append("starting" if pool.backends["crashes_once"]._opened is None else "")

    with ThreadPoolExecutor(2) as threads, Pool(find_target(None, "cpu"), 60) as pool:
        pool.start(specs_of(kernels, "crashes_once", "sound"))
        take_turns([crashing, sound], pool, threads)
    assert "starting" in times[times.index("lost") : times.index("replaced")]


@pytest.mark.parametrize("grace", [0, 600])
def test_a_study_may_be_given_back_the_time_that_a_new_worker_took(kernels, grace):
    with Pool(find_target(None, "cpu"), 60) as pool:
        pool.start(specs_of(kernels, "crashes_once"))
        bench = Bench(pool, "crashes_once", Random(0), grace=grace).lasting(5)
        assert states(pool, "crashes_once", 7, 8) == {7: "crash", 8: "right"}
        lost = pool.restart_seconds("crashes_once")
        assert lost > 0 and bench.due == bench.deadline + lost * bool(grace)
        later = bench.lasting(5)
        assert later.due == later.deadline


def test_a_known_wrong_result_does_not_stand_in_for_a_crash(kernels):
    config = {
        "backends": {"mine": {"function": f"{kernels}:wrong_and_crashes_twice"}},
        "sweeps": [{"shapes": "7x8x8", "dtype": "fp32"}],
        "known": [{"case": "*", "backend": "mine", "finding": "wrong", "reason": "reported"}],
    }
    run = parity.hunt(config, seconds=0.1, device="cpu")
    assert "crash" in set(run.results["status"]) and not run.ok


@pytest.mark.gpu
def test_a_crash_that_does_not_come_back_is_kept_and_spoils_no_other_call(kernels):
    with Pool(find_target(None, "cuda"), 60) as pool:
        pool.start(specs_of(kernels, "crashes_once"))
        assert states(pool, "crashes_once", 6, 7, 8) == {6: "right", 7: "crash", 8: "right"}


@pytest.mark.gpu
def test_a_late_fault_that_does_not_come_back_is_laid_on_its_own_call(monkeypatch):
    """Only its first run has the real fault: PyTorch's int4 kernel on a misaligned A."""
    names = [
        f"scaled_mm/2x432x192/bf16/nt/{x}b_dtype=int4/scales=1x32" for x in ("", "a_offset=1/")
    ]
    sound, faulty = (probe_of(parse_case(x)).covering_rounds(Random(0), 1)[0] for x in names)
    first, second = (Volley([sound, x, *[sound] * 20], "cuda").batch for x in (faulty, sound))
    with Pool(find_target(None, "cuda"), 60) as pool:
        pool.start([BackendSpec("torch", "torch")])
        backend, wait = pool.backends["torch"], pool.submit_batch(first, "torch")
        submit = backend.submit_batch
        monkeypatch.setattr(backend, "submit_batch", lambda _, **how: submit(second, **how))
        crashed = [index for index, each in wait().outcomes.items() if each.status == "crash"]
    if not crashed:
        pytest.skip("this PyTorch takes a misaligned A")
    assert crashed == [1]

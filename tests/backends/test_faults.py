"""A fault costs one row, a killed run loses no finished case, and nothing is left behind."""

import functools
import random
import resource
import signal
import subprocess
import time

import psutil
import pytest
from program import COMMAND, call, environment

import parity

FAULTY = """
import ctypes, os, signal, sys, time

def matmul(a, b):
    match len(a):
        case 2: ctypes.string_at(0)
        case 4: time.sleep(600)
        case 6: a.new_empty(2**50)
        case 8: os.kill(os.getpid(), signal.SIGKILL)  # as the kernel does when memory runs out
        case 10:
            for _ in range(200): print("x" * 2**20); os.write(2, bytes(2**16))
        case 12: sys.exit("giving up")
        case 14: return (a @ b).double()
        case 16: return (a @ b).T
        case 18: return a.mul_(2) @ b / 2
        case 20: return None
        case 21: return a.t_().T @ b
        case 22: raise NotImplementedError("odd sizes only")
    return a @ b
"""
EXPECTED = {
    2: ("crash", "", "worker died (Segmentation fault)"),
    4: ("timeout", "", "no answer"),
    6: ("error", "", "RuntimeError"),
    8: ("crash", "", "worker died (Killed)"),
    12: ("crash", "", "worker died (exited with status 1): giving up"),
    14: ("ok", "wrong", "another format"),
    16: ("ok", "wrong", "another shape"),
    18: ("ok", "wrong", "operand changed"),
    20: ("error", "", "TypeError"),
    21: ("ok", "wrong", "operand changed"),
    22: ("unsupported", "", "the function declined"),
}


def test_each_fault_costs_one_row(tmp_path):
    (tmp_path / "faulty.py").write_text(FAULTY)
    mine = {"kind": "python", "function": f"{tmp_path}/faulty.py:matmul"}
    sweep = {"shapes": {"m": list(range(1, 24)), "n": 5, "k": 7}}
    config = {"backends": {"mine": mine, "torch": {}}, "timeout": 5, "sweeps": [sweep]}
    run = parity.run(config, device="cpu")
    assert not psutil.Process().children(recursive=True)
    healthy = run.results[run.results["backend"] == "torch"].set_index("m")
    assert set(healthy["status"]) == {"ok"}
    for row in run.results[run.results["backend"] == "mine"].itertuples():
        if row.m in EXPECTED:
            status, verdict, detail = EXPECTED[row.m]
            assert (row.status, row.verdict, row.detail[: len(detail)]) == (status, verdict, detail)
        else:
            assert (row.status, row.output_hash) == ("ok", healthy["output_hash"][row.m])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def other(): pass", r"no function named matmul\.\n"),
        ("def mat_mul(a, b): pass", r"no function named matmul\. Did you mean mat_mul\?\n"),
        ("import nowhere", "nowhere"),
    ],
)
def test_a_function_that_cannot_load_is_a_broken_set_up(tmp_path, source, message):
    (tmp_path / "f.py").write_text(source)
    mine = {"kind": "python", "function": f"{tmp_path}/f.py:matmul"}
    with pytest.raises(RuntimeError, match=message):
        parity.run({"backends": {"mine": mine}, "sweeps": [{"shapes": "1x1x1"}]}, device="cpu")


@pytest.fixture(scope="module")
def night(tmp_path_factory):
    """The arguments of a run, and the files of an undisturbed one."""
    folder = tmp_path_factory.mktemp("night")
    (folder / "c.yaml").write_text(
        "backends: [kernel, torch]\n"
        "sweeps: [{random: {count: 400, m: [1, 64], n: [1, 64], k: [1, 600]}}]\n"
    )
    arguments = ["run", folder / "c.yaml", "--device", "cpu", "--resume", "--out"]
    call(*arguments, folder / "whole")
    return arguments, tables(folder / "whole")


def tables(folder):
    return [(folder / name).read_bytes() for name in ("results.csv", "pairs.csv")]


def start(*arguments):
    command = [*COMMAND, *map(str, arguments)]
    # A shell's background job inherits an ignored Ctrl-C.
    heed = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    options = {"stderr": subprocess.PIPE, "text": True, "preexec_fn": heed}
    return subprocess.Popen(command, env=environment(), **options)


def wait_for(condition, process=None):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline and (process is None or process.poll() is None)
        time.sleep(0.002)


def stop(process, how):
    workers = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(how)
    errors = process.communicate()[1]
    assert workers

    def is_gone(worker):
        try:
            return worker.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_for(lambda: all(map(is_gone, workers)))
    return errors


def test_a_run_killed_at_random_moments_resumes_to_the_same_rows(night, tmp_path):
    arguments, whole = night
    results = tmp_path / "results.csv"
    sizes = sorted(random.Random(0).sample(range(2000, len(whole[0]) // 2), 3))
    for size, how in zip(sizes, (signal.SIGKILL, signal.SIGINT, signal.SIGKILL), strict=True):
        process = start(*arguments, tmp_path)
        target = max(size, results.stat().st_size + 3000) if results.exists() else size
        wait_for(lambda t=target: results.exists() and results.stat().st_size > t, process)
        errors = stop(process, how)
        if how == signal.SIGINT:
            assert process.returncode == 130 and "--resume" in errors and "Traceback" not in errors
        assert not parity.read_run(tmp_path).complete
    call(*arguments, tmp_path)
    assert tables(tmp_path) == whole


def test_a_full_disk_keeps_the_finished_rows(night, tmp_path):
    arguments, whole = night
    # A limit on file size is set once the run is going, because it covers shared memory too.
    process = start(*arguments, tmp_path)
    results = tmp_path / "results.csv"
    wait_for(lambda: results.exists() and results.stat().st_size > 3000, process)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (len(whole[0]) * 3 // 4,) * 2)
    errors = process.communicate()[1]
    assert process.returncode == 3 and "--resume" in errors and "Traceback" not in errors
    call(*arguments, tmp_path)
    assert tables(tmp_path) == whole


def test_a_hung_worker_does_not_outlive_a_killed_run(tmp_path):
    (tmp_path / "f.py").write_text(
        f"import time\ndef f(a, b):\n    open({str(tmp_path / 'hung')!r}, 'w')\n    time.sleep(900)"
    )
    (tmp_path / "c.yaml").write_text(
        "backends: {f: {kind: python, function: 'f.py:f'}}\nsweeps: [{shapes: 1x1x1}]"
    )
    arguments = "run", tmp_path / "c.yaml", "--device", "cpu", "--out", tmp_path / "run"
    process = start(*arguments)
    wait_for((tmp_path / "hung").exists, process)
    assert "another run is writing" in call(*arguments, "--resume", status=2)
    stop(process, signal.SIGKILL)

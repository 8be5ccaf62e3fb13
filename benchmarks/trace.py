"""What a trace costs beside the script alone, and how `align` fares on faults in a real port.

    python benchmarks/trace.py [--steps 1,10] [--model NAME] [--keep DIR] [cost] [faults]

CPU seconds and memory count the script's process and parity's together.
"""

import argparse
import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from trials import ports

import parity
from parity.tracing.unmatched import Unmatched


def measure(command):
    """Seconds, CPU seconds, and the most MiB that were resident at once."""
    before, start, peak = psutil.Process().cpu_times(), time.perf_counter(), 0
    process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            peak = max(peak, sum(x.memory_info().rss for x in (process, *process.children())))
        time.sleep(0.1)
    assert process.returncode == 0, command
    after = psutil.Process().cpu_times()
    cpu = sum(after[2:4]) - sum(before[2:4])
    return f"{time.perf_counter() - start:6.1f} {cpu:6.1f} {peak / 2**20:6.0f}"


def cost(folder, options):
    print(f"{'':18}{'alone':^21} {'traced':^21}")
    print(f"{'script':12}{'calls':>6}", *["     s  CPU s    MiB"] * 2, "KiB a call")
    for script in ("original.py", "port.py"):
        for steps in options.steps.split(","):
            command = [ports.EXAMPLE / script, "--model", options.model, "--steps", steps]
            out = folder / f"{script}-{steps}"
            alone = measure([sys.executable, *command])
            traced = measure([sys.executable, "-m", "parity", "trace", "--out", out, *command])
            calls = len(parity.read_run(out).results)
            size = sum(path.stat().st_size for path in out.iterdir()) / calls / 1024
            print(f"{script:12}{calls:6} {alone} {traced} {size:10.0f}", flush=True)


def faults(folder, options):
    """`margin` is an operand's distance over what earlier differences account for: 1 is a fault."""
    missing = [name for name in ports.VERSIONS if not (folder / name).exists()]
    command = [sys.executable, ports.__file__, folder, options.model, *missing]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    print(f"{'version':22}exit blamed {'first':10}{'layer':32}{'distance':>9}{'margin':>9}")
    for name in list(ports.VERSIONS)[1:]:
        version = ports.VERSIONS[name]
        other = "healthy" if version.script == "original.py" else "original"
        alignment = parity.align(folder / other, folder / name)
        notable = [x for x in alignment.rulings if x.origin == "call" and not x.is_rounding]
        closest = max(alignment.rulings, key=lambda x: x.operand_distance / x.allowed)
        first = [*alignment.failing, *notable, closest][0]
        start = f"{name:22}{alignment.exit_status():4}{len(alignment.faults):7}"
        if isinstance(first, Unmatched):
            print(f"{start} unmatched {first.call.layer}")
            continue
        layer = first.pairing.b.layer + " (backward)" * first.pairing.b.backward
        print(
            f"{start} {first.origin:10}"
            f"{layer:32}{first.operand_distance:8.1e}"
            f"{first.operand_distance / first.allowed:9.2g}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["cost", "faults"])
    parser.add_argument("--steps", default="1,10")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--keep", type=Path, help="keep the traces here, and reuse the faults'")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for part in options.parts:
            {"cost": cost, "faults": faults}[part](options.keep or Path(scratch), options)


if __name__ == "__main__":
    main()

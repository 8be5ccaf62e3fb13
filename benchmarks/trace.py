"""What a trace costs beside the script alone, and how `align` fares on faults in real ports.

    python benchmarks/trace.py [--steps 1,10] [--model NAME] [--keep DIR] [STUDY]...

cost     the distilgpt2 example. CPU seconds and memory count the script and parity together.
faults   faults planted in that example
llama    mistakes planted in a port of Llama, and healthy pairs over seeds and formats
growth   the time and memory of `trace` and `align`, by the number of steps
step     a Llama's training step: alone, judged and with --no-judge. It is small on a CPU.
"""

import argparse
import contextlib
import cProfile
import json
import pstats
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from trials import llama, ports

import parity

STEP = Path(__file__).with_name("llama_step.py")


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


def show_first(name, alignment):
    """`margin` is a distance over what its inputs account for: past 1, it is a fault."""
    layers, first = alignment.layers, alignment.first
    if first is None:
        forward = layers[(layers["phase"] == "forward") & (layers["origin"] != "none")]
        margin = (forward["distance"] / forward["allowed"]).max()
        print(f"{name:58}{alignment.exit_status():4}  margin {margin:.2f} at most", flush=True)
        return
    margin = f"{first['distance'] / first['allowed']:.2g}" if first.get("allowed") else ""
    where = f"{first['layer_b'] or first['layer_a']}, {first.get('value', 'call')}"
    print(
        f"{name:22}{alignment.exit_status():4}  {first['origin']:10}"
        f"{first['step']} {first['phase']:9}{where:38}{margin:>8}",
        flush=True,
    )


def faults(folder, options):
    missing = [name for name in ports.VERSIONS if not (folder / name).exists()]
    command = [sys.executable, ports.__file__, folder, options.model, *missing]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    for name in list(ports.VERSIONS)[1:]:
        other = "healthy" if ports.VERSIONS[name].script == "original.py" else "original"
        show_first(name, parity.align(folder / other, folder / name))


def llama_port(folder, options):
    pairs = {name: ("torch", f"paddle,mistake={name}") for name in llama.MISTAKES}
    for seed in range(4):
        for a, b in llama.HEALTHY:
            pairs[f"{a} {b} {seed}"] = f"{a},seed={seed}", f"{b},seed={seed}"
    missing = {x for pair in pairs.values() for x in pair if not (folder / x).exists()}
    command = [sys.executable, llama.__file__, folder, *sorted(missing)]
    subprocess.run(command, check=True, capture_output=True)
    for name, (a, b) in pairs.items():
        show_first(name, parity.align(folder / a, folder / b))


def growth(folder, options):
    print(f"{'steps':>5}{'trace':^24}{'align':^19}\n     ", *["     s  CPU s    MiB"] * 2)
    parity_command = [sys.executable, "-m", "parity"]
    for steps in options.steps.split(","):
        out, script = folder / f"growth-{steps}", [STEP, "--steps", steps]
        traced = measure([*parity_command, "trace", "--no-judge", "--out", out, *script])
        aligned = measure([*parity_command, "align", out, out, "--out", folder / "aligned"])
        print(f"{steps:>5} {traced} {aligned}", flush=True)


def step(folder, options):
    """The first step warms up. The script gets at most a batch or two ahead of the judge."""
    alone = None
    for name, flags in {"alone": None, "--no-judge": ["--no-judge"], "judged": []}.items():
        tracing = [__file__, "profiled", folder / "judge.profile", "trace", "--out", folder / name]
        tracing = [] if flags is None else [*tracing, *flags]
        command = [sys.executable, *tracing, STEP, "--steps", "5", "--times", folder / "times.json"]
        ran = subprocess.run(command, capture_output=True, text=True)
        assert ran.returncode == 0, ran.stdout + ran.stderr
        seconds = statistics.median(json.loads((folder / "times.json").read_text())[1:-1])
        alone = alone or seconds
        print(f"{name}: {seconds:.3f} s a step, {seconds / alone:.1f} times", flush=True)
        if flags is not None:
            print(ran.stdout.splitlines()[0])
            show_profile("the script's main thread, in the last step", folder / "times.profile")
            show_profile("parity's process, from the last step on", folder / "judge.profile")


def show_profile(title, path):
    print(f"  Seconds and calls in {title}")
    rows = sorted(pstats.Stats(str(path)).stats.items(), key=lambda row: -row[1][3])
    ours = [row for row in rows if "/parity/" in row[0][0] or row[0][0] == "~"]
    for (file, _, function), (_, calls, _, seconds, _) in ours[:22]:
        print(f"  {seconds:8.3f}{calls:8}  {Path(file).stem.strip('~')} {function}"[:100])


def profiled(path, *arguments):
    """The command itself. Its profile starts at the fifth step, so that it slows no timed one."""
    from parity.cli import main
    from parity.tracing.values import ValueWriter

    profile, next_step = cProfile.Profile(), ValueWriter.next_step

    def watched(writer):
        if (number := next_step(writer)) == 4:
            ValueWriter.next_step = next_step
            profile.enable()
        return number

    ValueWriter.next_step, sys.argv[1:] = watched, arguments
    try:
        main()
    finally:
        profile.dump_stats(path)


STUDIES = {"cost": cost, "faults": faults, "llama": llama_port, "growth": growth, "step": step}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["cost", "faults"])
    parser.add_argument("--steps", default="1,10")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--keep", type=Path, help="keep the traces here, and reuse the faults'")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for part in options.parts:
            STUDIES[part](options.keep or Path(scratch), options)


if __name__ == "__main__":
    if sys.argv[1:2] == ["profiled"]:
        profiled(*sys.argv[2:])
    else:
        main()

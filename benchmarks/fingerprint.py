"""Shows that two versions of parity have the same case names, operands and kernel bits.

    PYTHONPATH=OLD python benchmarks/fingerprint.py old.json
    PYTHONPATH=NEW python benchmarks/fingerprint.py new.json --against old.json

It covers every shipped config, on the GPU if there is one. Cases past --work multiply-adds give
only their names. It exits 1 if a case of the old version is missing or differs.
"""

import argparse
import json
import sys
from pathlib import Path

import parity
from parity.audit.budget import cpu_work
from parity.audit.jobs import make_job
from parity.backends import find_target
from parity.backends.own_kernel import KernelBackend
from parity.core.config import BackendSpec
from parity.numerics.metrics import tensor_hash
from parity.sweep import load_config

CONFIGS = Path(parity.__file__).parents[1] / "configs"
USUAL_WORK = {"cpu": 2**26, "cuda": 2**37}


def fingerprints(path, device, most_work):
    config = load_config(str(path), needs_cases=False)
    target = find_target(config.arch, device)
    kernel = KernelBackend(BackendSpec("kernel", "kernel"), target)
    for case in config.cases:
        hashes = []
        if cpu_work(case) <= (most_work or USUAL_WORK[target.device]):
            job = make_job(case, config, target.device)
            kernel.submit(job)
            outcome = kernel.collect()
            output = outcome.status if outcome.output is None else tensor_hash(outcome.output)
            hashes = [tensor_hash(*job.buffers.values()), output]
        yield f"{path.stem}: {case.name}", hashes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--against", type=Path)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--work", type=int)
    options = parser.parse_args()
    new = {}
    for path in sorted(CONFIGS.rglob("*.yaml")):
        new |= fingerprints(path, options.device, options.work)
    options.out.write_text(json.dumps(new, indent=0))
    print(f"{CONFIGS.parent}: {len(new):,} names, {sum(map(bool, new.values())):,} with hashes")
    if options.against:
        old = json.loads(options.against.read_text())
        differing = [name for name in old if new.get(name) != old[name]]
        print(f"{len(differing):,} of {len(old):,} old cases differ", *differing[:20], sep="\n")
        sys.exit(bool(differing))


if __name__ == "__main__":
    main()

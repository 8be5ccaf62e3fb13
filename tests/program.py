"""Drives the real program."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
COMMAND = [sys.executable, "-m", "parity"]


def environment(**changes):
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return {**os.environ, "PYTHONPATH": paths, "COLUMNS": "80", **changes}


def call(*arguments, status=0, cwd=None, env=None, **options):
    """The output with its lines joined, since Rich wraps them."""
    ran = subprocess.run(
        [*COMMAND, *map(str, arguments)],
        cwd=cwd,
        env=environment(**(env or {})),
        capture_output=True,
        text=True,
        timeout=400,
        **options,
    )
    output = ran.stdout + ran.stderr
    assert ran.returncode == status, output
    assert "Traceback" not in output
    return " ".join(output.split())

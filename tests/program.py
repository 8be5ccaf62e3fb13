"""Drives the real program."""

import os
import subprocess
import sys
from pathlib import Path

import warm

ROOT = Path(__file__).parents[1]
COMMAND = [sys.executable, "-m", "parity"]
_INHERITED = os.environ.get("PYTHONPATH", "").split(os.pathsep)
PYTHONPATH = os.pathsep.join(dict.fromkeys(filter(None, [str(ROOT), *_INHERITED])))


def environment(**changes):
    return {**os.environ, "PYTHONPATH": PYTHONPATH, "COLUMNS": "80", **changes}


def call(*arguments, status=0, cwd=None, env=None, fresh=False, **options):
    """The output with its lines joined, since Rich wraps them.

    The program and its workers are forks (see `warm`), unless the test needs `fresh` interpreters.
    """
    python = sys.executable if fresh or "preexec_fn" in options else warm.python("parity")
    ran = subprocess.run(
        [python, "-m", "parity", *map(str, arguments)],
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

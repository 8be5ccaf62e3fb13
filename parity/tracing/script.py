"""Checks the script to trace and its interpreter. With no heavy import, a typo fails fast."""

import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from parity.core.errors import InputError


def check_script(script: Path) -> None:
    if not script.is_file():
        raise InputError(f"{script} is not a file. Name the Python script to run, then its flags.")
    if script.suffix == ".ipynb":  # its JSON would run as Python, and do nothing
        raise InputError(f"{script} is a notebook. In its cell, use `with parity.trace(DIR):`.")


def find_interpreter(python: str | None) -> str:
    if python is None:
        return sys.executable
    if not (path := shutil.which(os.path.expanduser(python))):  # noqa: PTH111
        raise InputError(f"--python: {python} is not a program. Name one like .venv/bin/python.")
    asking = [path, "-c", "import sys, numpy; print(sys.version_info >= (3, 9))"]
    with suppress(OSError):
        answer = subprocess.run(asking, stdin=subprocess.DEVNULL, capture_output=True).stdout
        if answer.strip().endswith(b"True"):
            return path
    raise InputError(f"--python: {python} is not Python 3.9 or later with NumPy. Name one that is.")

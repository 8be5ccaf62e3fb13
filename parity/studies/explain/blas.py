"""The BLAS library that a framework brings for the CPU.

It is asked for only here, because a new fact in run.json would keep older runs from resuming.
"""

import re
import subprocess
from functools import cache

from parity.backends import launch
from parity.core.config import BackendSpec

# Runs under the framework's interpreter. NumPy loads a BLAS of its own, so only libraries in the
# framework's folder are asked. Some are loaded by the first product.
_QUESTION = """
import ctypes, importlib, os, sys
framework = importlib.import_module(sys.argv[1])
framework.matmul(framework.ones([64, 64]), framework.ones([64, 64]))
home = os.path.realpath(os.path.dirname(framework.__file__))
paths = {line.split(maxsplit=5)[-1].strip() for line in open("/proc/self/maps")}
for path in sorted(path for path in paths if path.startswith(home) and ".so" in path):
    library, text = ctypes.CDLL(path), ctypes.create_string_buffer(256)
    if hasattr(library, "MKL_Get_Version_String"):
        library.MKL_Get_Version_String(text, len(text))
        print("BLAS:", text.value.decode())
    if hasattr(library, "openblas_get_config"):
        library.openblas_get_config.restype = ctypes.c_char_p
        print("BLAS:", library.openblas_get_config().decode())
"""
_SECONDS = 120
_NAMES = {
    r"Math Kernel Library Version (\d[\d.]*)": "Intel MKL",
    r"OpenBLAS (\d[\d.]*)": "OpenBLAS",
}


def blas_of(spec: BackendSpec) -> str:
    """Its name and version. Empty if unknown, as for a user's function, which may call anything."""
    return _ask(launch.interpreter(spec), spec.kind) if spec.traits.is_framework else ""


@cache
def _ask(python: str, module: str) -> str:
    command = [python, "-c", _QUESTION, module]
    try:
        said = subprocess.run(command, capture_output=True, text=True, timeout=_SECONDS).stdout
    except subprocess.TimeoutExpired:
        return ""
    found = ((name, re.search(pattern, said)) for pattern, name in _NAMES.items())
    return " and ".join(f"{name} {match[1]}" for name, match in found if match)

"""Started by path, as start.py is, to run a script under the recorders."""

import importlib
import sys
from pathlib import Path
from types import ModuleType

if __name__ == "__main__":
    folder = Path(__file__).resolve().parent
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != folder]
    package = sys.modules["parity_worker"] = ModuleType("parity_worker")
    package.__path__ = [str(folder)]
    importlib.import_module("parity_worker.watching").run_script(*sys.argv[1:])

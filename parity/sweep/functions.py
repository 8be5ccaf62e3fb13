"""The ways to name a user's function: a file, a module, or the function itself."""

import inspect
import sys
import sysconfig
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from parity.core.config import IN_MEMORY
from parity.core.errors import InputError
from parity.sweep.files import existing_file


class Pickled(str):
    """Stands in `BackendSpec.function` for a callable. Only its text ever reaches a run folder."""

    code: bytes


def parse_function(text: str, folder: Path) -> str:
    if isinstance(text, Pickled):
        return text
    home, _, name = text.strip().rpartition(":")
    if _is_dotted(name) and home.endswith(".py"):
        return f"{existing_file(home, folder).absolute()}:{name}"
    if _is_dotted(name) and _is_dotted(home):
        return f"{home}:{name}"
    raise InputError(
        f"{text[:80]!r} does not name a function. Write it like gemm.py:matmul or numpy:matmul."
    )


def _is_dotted(text: str) -> bool:
    return all(part.isidentifier() for part in text.split("."))


def name_of(function: str | Callable[..., Any]) -> str:
    """The name of the backend that a bare function stands for."""
    if isinstance(function, str):
        return function.strip().rpartition(":")[2]
    return str(getattr(function, "__name__", "function")).strip("<>")


def with_pickled_functions(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """A backend may be a callable, or have one as its `function`."""
    if not isinstance(config.get("backends"), Mapping):
        return config
    backends = {}
    for name, backend in config["backends"].items():
        settings = {"function": backend} if callable(backend) else backend
        if isinstance(settings, Mapping) and callable(settings.get("function")):
            settings = {
                "kind": "python",
                **settings,
                "function": _pickle(settings["function"], name),
            }
        backends[name] = settings
    return {**config, "backends": backends}


def _pickle(function: Callable[..., Any], name: str) -> Pickled:
    import cloudpickle  # type: ignore[import-untyped]

    # The worker may be unable to import the user's module, such as a test's, so it travels whole.
    # Triton kernels and the like cannot travel, and for those the worker imports the module.
    module = inspect.getmodule(getattr(function, "func", function))
    installed = tuple(sysconfig.get_path(each) for each in ("stdlib", "purelib", "platlib"))
    own = module and not str(getattr(module, "__file__", installed[0])).startswith(installed)
    pickled = Pickled(f"{IN_MEMORY}:{name}")
    for by_value in (True, False) if own and module in sys.modules.values() else (False,):
        if by_value:
            cloudpickle.register_pickle_by_value(module)
        try:
            pickled.code = cloudpickle.dumps(function)
            return pickled
        except Exception as error:  # any object's own code may refuse
            why = f"{type(error).__name__}: {error}"
        finally:
            if by_value:
                cloudpickle.unregister_pickle_by_value(module)
    raise InputError(
        f"backend {name!r} cannot be sent to a worker ({why[:200]}). Put it in a file, and name it "
        "like gemm.py:matmul."
    )

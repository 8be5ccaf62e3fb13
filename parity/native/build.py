"""Compiles a library on first use, and loads it from the cache after that."""

import contextlib
import ctypes
import hashlib
import json
import os
import platform
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil
import torch
from filelock import FileLock
from rich.console import Console

from parity.core.errors import SetupError
from parity.native import toolchain

BUILD_SECONDS = 900
_COMPILE = (
    "import gc; gc.disable();"  # collections would take a quarter of torch's import
    "import json, sys, torch.utils.cpp_extension as extension;"
    "extension.load(**json.loads(sys.argv[1]), is_python_module=False)"
)


def cache_folder() -> Path:
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("PARITY_CACHE") or root / "parity").absolute()


def load(name: str, sources: Sequence[Path]) -> ctypes.CDLL:
    """The library of these sources' `extern "C"` functions; `.cu` files target the attached GPU."""
    compilers = {".cpp": toolchain.host_compiler()}
    flags = {".cpp": toolchain.host_flags()}
    if any(source.suffix == ".cu" for source in sources):
        compilers[".cu"] = toolchain.nvcc()
        flags[".cu"] = toolchain.device_flags(torch.cuda.get_device_capability())
    library = cache_folder() / f"{name}-{_fingerprint(sources, compilers, flags)}.so"
    try:
        with contextlib.nullcontext() if library.exists() else _taking_turns(library):
            if not library.exists():
                if (console := Console(stderr=True)).is_terminal:
                    console.print(f"Building {name}, which is done only once...", highlight=False)
                for suffix, compiler in compilers.items():
                    flags[suffix].append(toolchain.language_standard(compiler, suffix))
                if ".cu" in compilers:
                    flags[".cu"] += toolchain.parallel_flags(compilers[".cu"])
                _build(library, sources, flags)
        return ctypes.CDLL(str(library))
    except subprocess.TimeoutExpired as error:
        raise SetupError(
            f"building {name} was stopped after {error.timeout:.0f} s. Check that "
            f"{' and '.join(map(str, compilers.values()))} can compile."
        ) from None
    except OSError as error:
        raise SetupError(
            f"cannot build or load {name}: {error}. Set PARITY_CACHE to a folder that you can "
            f"write, or delete {library} if it is there."
        ) from None


@contextlib.contextmanager
def _taking_turns(library: Path) -> Iterator[None]:
    """So that a machine's ranks share one build. The lock only saves work, so it may fail."""
    library.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        # The system frees it when its holder dies. By host, since a shared disk's locks may not be.
        path = library.with_suffix(f".{platform.node()}.lock")
        with contextlib.suppress(OSError, NotImplementedError):
            stack.enter_context(FileLock(path, timeout=BUILD_SECONDS))
        yield
        path.unlink(missing_ok=True)  # now that the library is there, nobody needs a turn


def _fingerprint(
    sources: Sequence[Path], compilers: dict[str, Path], flags: dict[str, list[str]]
) -> str:
    # A compiler is known by its file, so that a warm start runs none.
    stamps = [(str(path.resolve()), path.stat().st_mtime) for path in compilers.values()]
    names = [source.name for source in sources]
    digest = hashlib.sha256(repr((names, stamps, flags, torch.__version__)).encode())
    folders = {toolchain.INCLUDE, *(source.parent for source in sources)}
    headers = [path for folder in folders for path in folder.glob("*.*h")]
    for path in sorted([*sources, *headers]):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _build(library: Path, sources: Sequence[Path], flags: dict[str, list[str]]) -> None:
    # Each build has a folder of its own and ends in a rename, so a killed build leaves nothing
    # that a later one reads.
    library.parent.mkdir(parents=True, exist_ok=True)
    log = library.with_suffix(".log")
    with tempfile.TemporaryDirectory(prefix="build-", dir=library.parent) as folder:
        arguments = {
            "name": "library",
            "sources": list(map(str, sources)),
            "extra_include_paths": [str(toolchain.INCLUDE)],
            "extra_cflags": flags[".cpp"],
            "extra_cuda_cflags": flags.get(".cu"),
            "build_directory": folder,
        }
        # ninja is installed beside the interpreter, which need not be on PATH.
        path = os.pathsep.join([os.environ.get("PATH", ""), sysconfig.get_path("scripts")])
        with log.open("wb") as output:
            process = subprocess.Popen(
                [sys.executable, "-c", _COMPILE, json.dumps(arguments)],
                cwd=folder,
                env={**os.environ, "PATH": path},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        try:
            failed = process.wait(BUILD_SECONDS)
        finally:
            if process.poll() is None:
                _kill_with_descendants(process.pid)
        if failed:
            raise SetupError(
                f"the build failed: {_first_error(log)}\nThe compiler's output is in {log}. "
                "`parity doctor` checks the toolchain; CXX and CUDA_HOME choose another."
            )
        Path(folder, "library.so").replace(library)
    log.unlink(missing_ok=True)


def _kill_with_descendants(pid: int) -> None:
    # ninja gives each compiler a process group of its own.
    root = psutil.Process(pid)
    for each in [root, *root.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            each.kill()


def _first_error(log: Path) -> str:
    lines = log.read_text(errors="replace").strip().splitlines() or ["no output"]
    marks = ("error:", "fatal", "cannot find")
    return next((line for line in lines if any(mark in line for mark in marks)), lines[-1])[:300]

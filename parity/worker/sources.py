"""The code that a user's function runs, as digests that show when it has changed.

Imports are read from the source too, because one inside a function has not happened yet.
"""

from __future__ import annotations

import ast
import contextlib
import hashlib
import importlib.util
import os.path
import pkgutil
import re
import sys
import sysconfig
from collections.abc import Collection, Iterable, Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

_NATIVE = (".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".ptx")
_BUILT = (".so", ".cubin")
_SUFFIXES = "|".join(map(re.escape, (".py", *_NATIVE, *_BUILT)))
_QUOTED_FILE = re.compile(rf"""["'}}]([\w./+-]+(?:{_SUFFIXES}))["']""")


def sources_of(function: str, loaded: Collection[str]) -> dict[str, str]:
    """By a name that is the same in every checkout. `loaded` names the modules that it brought."""
    home = function.rpartition(":")[0]
    is_file = home.endswith(".py")
    # Where the function's own package is installed, it is still read file by file.
    walk = _Walk(own="" if is_file or home not in loaded else home.partition(".")[0])
    if is_file:
        walk.add_file(Path(home), Path(home).name, "")
    else:
        walk.add_module(home)
    for name in sorted(loaded):
        # Which libraries were loaded on the way can depend on the state of their caches.
        walk.add_module(name, with_libraries=False)
    return walk.digests()


def digest(chunks: Iterable[bytes | memoryview]) -> str:
    hashed = hashlib.sha256()
    for chunk in chunks:
        hashed.update(chunk)
    return hashed.hexdigest()[:16]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return digest(iter(lambda: file.read(2**20), b""))


class _Walk:
    def __init__(self, own: str) -> None:
        self.own = own
        self.files: dict[Path, str] = {}  # and their names
        self.modules: set[Path] = set()
        self.libraries: dict[str, str] = {}  # and their digests
        self.unread: list[tuple[Path, str]] = []  # and the package of each

    def digests(self) -> dict[str, str]:
        while self.unread:
            path, package = self.unread.pop()
            source = path.read_bytes()
            for name in _imports(source, package) if path.suffix == ".py" else ():
                self.add_module(name)
            for name in _QUOTED_FILE.findall(source.decode(errors="replace")):
                for named in _files_named(name.lstrip("/"), path.parent) or _existing([Path(name)]):
                    self.add_file(named, name, "")
        found = dict(self.libraries)
        # Two builds need not give the same bytes, so a binary's source stands in for it.
        builds = any(path.suffix in _NATIVE for path in self.files)
        for path, name in self.files.items():
            if not (builds and name.endswith(_BUILT) and path not in self.modules):
                found[name] = digest([found.get(name, "").encode(), file_digest(path).encode()])
        return dict(sorted(found.items()))

    def add_file(self, path: Path, name: str, package: str) -> None:
        if path.is_file() and (path := path.resolve()) not in self.files:
            self.files[path] = name
            if path.suffix not in _BUILT:
                self.unread.append((path, package))

    def add_module(self, name: str, with_libraries: bool = True) -> None:
        """With the packages above it, since an import runs those too."""
        top = name.partition(".")[0]
        if top == "torch" or top in self.libraries:  # PyTorch's version is recorded anyway
            return
        for spec in _find_specs(name):
            if not spec.origin or not spec.has_location:
                continue
            path = Path(spec.origin)
            site = next((each for each in path.parents if each.name.endswith("-packages")), None)
            if not site and path.is_relative_to(sysconfig.get_path("stdlib")):
                return
            if site and top != self.own and not with_libraries:
                return
            if site and top != self.own and (installed := _installed(site, path)):
                self.libraries[top] = digest(installed)
                return
            self.modules.add(path.resolve())
            depth = spec.name.count(".") + 1 + (spec.submodule_search_locations is not None)
            self.add_file(path, "/".join(path.parts[-depth:]), spec.parent or "")


def _imports(source: bytes, package: str) -> Iterator[str]:
    """In `from a import b`, b may or may not be a module."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            with contextlib.suppress(ImportError):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{base}.{each.name}" for each in node.names)
        elif isinstance(node, ast.Call):
            called = getattr(node.func, "attr", getattr(node.func, "id", ""))
            if called == "import_module" and node.args and isinstance(node.args[0], ast.Constant):
                yield str(node.args[0].value)


def _find_specs(name: str) -> Iterator[ModuleSpec]:
    """As far down a dotted name as there are modules. `importlib` would run each package."""
    prefix, *parts = name.split(".")
    # The path comes first, since a library's own finder may import things.
    hooks: list[Any] = [PathFinder, *sys.meta_path]
    specs = (hook.find_spec(prefix, None) for hook in hooks if hasattr(hook, "find_spec"))
    while spec := next(filter(None, specs), None):
        yield spec
        if not parts:
            return
        prefix += f".{parts.pop(0)}"
        finders = map(pkgutil.get_importer, spec.submodule_search_locations or ())
        specs = (finder.find_spec(prefix) for finder in finders if finder)


def _installed(site: Path, module: Path) -> list[bytes]:
    """The installer's own hashes of a library's files, which spare reading gigabytes."""
    root, *below = module.relative_to(site).parts
    start = (root + ("/" if below else ",")).encode()
    return sorted(
        line
        for record in site.glob("*.dist-info/RECORD")
        for line in record.read_bytes().splitlines()
        if line.startswith(start) and b".pyc," not in line
    )


def _files_named(name: str, folder: Path) -> list[Path]:
    """Beside the file that names it, or one folder down, as in `here / "csrc" / "gemm.cu"`."""
    return _existing([folder / name]) or _existing(sorted(folder.glob(f"*/{name}")))


def _existing(paths: Iterable[Path]) -> list[Path]:
    return list(filter(os.path.isfile, paths))

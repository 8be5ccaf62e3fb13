"""A build is cached, and one that fails or is killed never blocks the next."""

import contextlib
import shutil
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from parity.core.errors import SetupError
from parity.native import build, toolchain


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv("PARITY_CACHE", str(tmp_path / "cache"))
    path = tmp_path / "answer.cpp"
    path.write_text('extern "C" long standard() { return __cplusplus; }\n')
    return path


def wrap_compiler(folder, monkeypatch, script):
    compiler = folder / "wrapped-g++"
    compiler.write_text(f'#!/bin/sh\n{script}\nexec {shutil.which("c++")} "$@"\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))


def test_a_warm_start_runs_no_compiler_and_an_edit_rebuilds(source, tmp_path, monkeypatch):
    calls = tmp_path / "calls"
    wrap_compiler(tmp_path, monkeypatch, f'echo "$@" >> {calls}')
    with ThreadPoolExecutor(2) as ranks:  # which share one build
        libraries = list(ranks.map(build.load, ["answer"] * 2, [[source]] * 2))
    assert all(library.standard() > 201703 for library in libraries)
    assert calls.read_text().count("answer.cpp") == 1
    calls.unlink()
    build.load("answer", [source])
    assert not calls.exists()
    source.write_text('extern "C" long standard() { return 7; }\n')
    assert build.load("answer", [source]).standard() == 7


def test_a_compiler_without_cpp20_gets_cpp17(tmp_path, monkeypatch):
    wrap_compiler(tmp_path, monkeypatch, 'case "$*" in *c++20*) exit 1;; esac')
    assert toolchain.language_standard(toolchain.host_compiler(), ".cpp") == "-std=c++17"


def test_a_failed_build_quotes_the_compiler(source):
    source.write_text("int broken() { return nothing; }\n")
    with pytest.raises(SetupError, match=r"(?s)error: .*nothing.*output is in"):
        build.load("answer", [source])


def test_a_missing_compiler_names_the_fix(source, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(SetupError, match="set CXX"):
        build.load("answer", [source])


def test_a_hung_or_killed_build_does_not_block_the_next(source, tmp_path, monkeypatch):
    order = tmp_path / "order"
    wrap_compiler(tmp_path, monkeypatch, f'case "$*" in *answer.cpp*) . {order};; esac')
    hung = tmp_path / "hung"
    order.write_text(f"echo $$ > {hung}; exec sleep 600")
    with monkeypatch.context() as patch, pytest.raises(SetupError, match="was stopped"):
        patch.setattr(build, "BUILD_SECONDS", 8)
        build.load("answer", [source])
    order.write_text("kill -9 $PPID")
    with pytest.raises(SetupError, match="build failed"):
        build.load("answer", [source])
    order.write_text(":")
    assert build.load("answer", [source]).standard() > 201703
    assert [path.suffix for path in build.cache_folder().iterdir()] == [".so"]
    if hung.exists():  # on a slow machine the build is stopped before it reaches the compiler
        with contextlib.suppress(psutil.NoSuchProcess):
            assert psutil.Process(int(hung.read_text())).status() == psutil.STATUS_ZOMBIE

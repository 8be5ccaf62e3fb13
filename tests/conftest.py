import contextlib
import os
from unittest import mock

import pytest
import warm
from program import PYTHONPATH

# torch is imported late here, so that the process that only hands out tests does without it.

# These start first, so that no worker is left with a long file when the other has finished.
LONGEST_FIRST = (
    "test_faults.py",
    "test_hunt.py",
    "test_cuda_compiles.py",
    "test_install.py",
    "test_decision.py",
    "test_explain.py",
    "test_build.py",
    "test_promises.py",
    "test_run.py",
    "test_twin.py",
)


def pytest_addoption(parser):
    parser.addoption(
        "--optimise-cuda", action="store_true", help="Compile for every GPU as a real build does."
    )


def pytest_configure(config):
    config.option.loadscopereorder = False  # else xdist starts with the files of the most tests
    # Idle threads sleep instead of spinning on the cores that other tests need.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    if not hasattr(config, "workerinput"):  # xdist's workers share their controller's servers
        servers = contextlib.ExitStack()
        servers.enter_context(warm.serving(PYTHONPATH=PYTHONPATH))
        config.add_cleanup(servers.close)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    places = {name: place for place, name in enumerate(LONGEST_FIRST)}
    items.sort(key=lambda item: places.get(item.path.name, len(places)))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    with mock.patch.dict(os.environ):  # as `_restore_environment`, for a test file's own imports
        return (yield)


def pytest_collection_finish():
    warm.share_work()


def pytest_runtest_setup(item):
    import torch

    from parity.core.errors import SetupError
    from parity.native import toolchain

    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU and a CUDA build of PyTorch")
    if item.get_closest_marker("nvcc"):
        try:
            toolchain.nvcc()
        except SetupError:
            pytest.skip("needs nvcc")


@pytest.fixture(autouse=True, scope="module")
def _restore_environment():
    """Some imports set variables, after which no process could be a fork (see `warm`)."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param

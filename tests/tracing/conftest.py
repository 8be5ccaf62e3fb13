import itertools

import pytest

import parity


@pytest.fixture
def traced(tmp_path):
    numbers = itertools.count()

    def trace(program, judge=False):
        with parity.trace(folder := tmp_path / str(next(numbers)), judge=judge):
            program()
        return folder

    return trace


@pytest.fixture
def aligned(traced):
    return lambda a, b: parity.align(traced(a), traced(b))

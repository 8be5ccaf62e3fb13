"""`doctor` gives only advice that it has seen take effect."""

import pytest
from program import call

from parity.backends import find_target, launch
from parity.core.errors import SetupError
from parity.studies.doctor import advise, settings_under

LARGE, SMALL = 32768, 8320  # KiB
FLAG, VARIABLE = "FLAGS_use_legacy_gemm", "CUBLAS_WORKSPACE_CONFIG"


def obeys(default, variables):
    return int(variables[VARIABLE].split(":")[1]) if VARIABLE in variables else default


def ignores(default, variables):
    return default


def needs_flag(default, variables):
    return obeys(default, variables) if FLAG in variables else default


@pytest.mark.parametrize(
    ("first", "second", "advice"),
    [
        ((obeys, LARGE), (obeys, SMALL), f"Set {VARIABLE}=:32768:1 for both"),
        ((obeys, SMALL), (needs_flag, LARGE), f"Set {VARIABLE}=:32768:1 for both"),
        ((obeys, LARGE), (needs_flag, SMALL), f"Set {VARIABLE}=:8320:1 for both"),
        ((ignores, LARGE), (needs_flag, SMALL), f"Set {VARIABLE}=:32768:1 {FLAG}=1 for both"),
        ((ignores, LARGE), (ignores, SMALL), "Nothing that was tried makes them agree"),
    ],
)
def test_the_advice_follows_the_measurements(first, second, advice):
    def measure(variables):
        sizes = [rule(default, variables) for rule, default in (first, second)]
        return [{"workspace": size * 1024, FLAG: FLAG in variables} for size in sizes]

    [check] = advise(*measure({}), measure)
    assert advice in check.text


def test_linear_with_a_bias_has_a_remedy_of_its_own():
    def measure(variables):
        sizes = int(variables.get("CUBLASLT_WORKSPACE_SIZE", LARGE)), 1024
        return [{"workspace": LARGE * 1024, "bias_workspace": size * 1024} for size in sizes]

    [check] = advise(*measure({}), measure)
    assert "Set CUBLASLT_WORKSPACE_SIZE=1024 for both (ran it: both have 1 MiB)" in check.text


def test_a_remedy_that_cannot_be_measured_is_not_advised():
    def cannot_start(variables):
        raise SetupError("cannot start")

    for measure in (cannot_start, lambda variables: [{}, {}]):
        [check] = advise({"tf32": False}, {"tf32": True}, measure)
        assert "Nothing that was tried" in check.text


def test_a_trial_reaches_the_installed_paddle():
    _, paddle = settings_under(find_target(None, "cpu"), {FLAG: "1"})
    if FLAG not in paddle:
        pytest.skip(f"this Paddle has no {FLAG}")
    assert paddle[FLAG] is True and not launch.workspace_flags(paddle)
    assert launch.workspace_flags(paddle | {FLAG: False}) == {FLAG: "1"}


@pytest.mark.gpu
def test_a_variable_that_the_two_read_differently_is_mended():
    output = call("doctor", env={VARIABLE: ":4096:2"})
    assert f"Set {VARIABLE}=" in output and "ran it: both have" in output

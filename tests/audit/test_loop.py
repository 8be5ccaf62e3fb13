"""The run loop."""

from parity.audit.loop import Options, run_config
from parity.core.config import BackendSpec, Config
from parity.core.formats import FP32
from parity.ops.matmul.case import Matmul


def test_a_finished_case_keeps_nothing_that_was_cached_for_it(tmp_path):
    """A nightly run holds 100,000 cases, so anything kept for each adds up."""
    cases = tuple(Matmul(2, 3, k, FP32, FP32) for k in range(1, 41))
    config = Config("small", cases, (BackendSpec("kernel", "kernel"),))
    run = run_config(config, Options(device="cpu", out=tmp_path))
    assert {(case._name, case._roles) for case in cases} == {("", None)}
    assert not hasattr(cases[0], "__dict__")
    assert list(run.results["case"]) == [case.name for case in cases]

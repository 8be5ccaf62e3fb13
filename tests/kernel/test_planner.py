import itertools
import subprocess
import sys

import pytest

from parity.core.arch import ARCHS, LARGE_WORKSPACE, SMALL_WORKSPACE
from parity.core.formats import BF16, FORMATS, FP32, FP64
from parity.core.plan import Plan
from parity.kernel.planner import choose_plan, workspace_needed
from parity.kernel.tiles import BLOCK_K, choose_tile

SIDES = (0, 1, 100, 768, 4096)
DEPTHS = (0, 1, 511, 1000, 4096, 65537)


@pytest.mark.parametrize("arch", ARCHS.values(), ids=str)
def test_plans_fit_their_workspace(arch):
    for batch, m, n, k, dtype in itertools.product((1, 3), SIDES, SIDES, DEPTHS, FORMATS.values()):
        shape = (batch, m, n)
        assert choose_plan(shape, k, dtype, arch, 0) == Plan()
        for workspace in (1000, SMALL_WORKSPACE, LARGE_WORKSPACE):
            plan = choose_plan(shape, k, dtype, arch, workspace)
            assert workspace_needed(shape, k, dtype, plan) <= workspace
            assert plan == Plan(plan.width)
            assert plan.width % BLOCK_K == 0
            assert (plan.splits(k) > 1) == (plan.width > 0)


@pytest.mark.parametrize("arch", ["sm90", "sm100"])
def test_a_larger_workspace_gives_long_sums_more_slices(arch):
    small, large = (
        choose_plan((1, 768, 768), 32768, BF16, ARCHS[arch], workspace).splits(32768)
        for workspace in (SMALL_WORKSPACE, LARGE_WORKSPACE)
    )
    assert 1 < small < large


@pytest.mark.parametrize("dtype", FORMATS.values(), ids=str)
def test_only_small_outputs_are_split(dtype):
    assert choose_plan((1, 64, 64), 16384, dtype, ARCHS["sm90"], LARGE_WORKSPACE).width
    assert not choose_plan((1, 4096, 4096), 16384, dtype, ARCHS["sm90"], 2**40).width


def test_workspace_holds_one_accumulator_for_each_slice_and_element():
    assert workspace_needed((2, 3, 5), 100, BF16, Plan(width=40)) == 3 * 30 * 4
    assert workspace_needed((2, 3, 5), 100, FP64, Plan(width=40)) == 3 * 30 * 8
    assert workspace_needed((2, 3, 5), 100, FP32, Plan(width=100)) == 0


def test_tiles_follow_the_output():
    assert choose_tile("wgmma", (1, 8192, 8192), 8192, BF16, 1, 132).n == 256
    assert choose_tile("wgmma", (1, 1, 4096), 4096, BF16, 1, 132).m == 64


def test_planning_does_not_import_torch():
    script = "import sys, parity.kernel.planner; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0

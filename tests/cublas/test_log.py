"""Against log lines and result bits that were recorded on an H100 with cuBLAS 13.1."""

import json
from pathlib import Path

import pytest

from parity.core.arch import ARCHS
from parity.cublas.log import read_gemms, read_workspace_limit
from parity.kernel import twin
from parity.ops import parse_case
from parity.ops.matmul.lowering import make_part

LINES = (Path(__file__).parents[1] / "data/h100_cublas.jsonl").read_text().splitlines()
RECORDED = [json.loads(line) for line in LINES]
PLANNED = [row for row in RECORDED if "numSplitsK=-1" not in row["log"]]


@pytest.mark.parametrize("row", PLANNED, ids=lambda row: row["case"])
def test_the_twin_gives_cublas_bits_under_the_logged_plan(row):
    (seen,) = read_gemms(row["log"])
    case = parse_case(row["case"])
    product = make_part(case, 0, [[0], [0], range(len(row["first_row"]))])
    ours = twin.gemm(product, seen.plan, ARCHS["sm90"].tensor_core)
    assert ours[0, 0].tolist() == row["first_row"]
    assert seen.splits == seen.plan.splits(case.k) > 1


def test_slices_chosen_tile_by_tile_are_not_counted():
    (seen,) = read_gemms(next(row["log"] for row in RECORDED if row not in PLANNED))
    assert (seen.splits, seen.plan, seen.compute_type) == (None, None, "32F_FAST_TF32")


def test_empty_slices_are_not_counted():
    line = (
        "[Trace] Adesc=[type=R_16BF rows=8 cols=2048] computeType=COMPUTE_32F algo=[algoId=23 "
        "stages=MATMUL_STAGES_64x3 reductionScheme=REDUCTION_SCHEME_OUTPUT_TYPE numSplitsK=132] "
        "workSpaceSizeInBytes=102400"
    )
    (seen,) = read_gemms(line)
    assert (seen.splits, seen.merge, seen.workspace_used) == (32, "narrow", 102400)


@pytest.mark.parametrize(
    "damage", [("algoId", "algorithm"), ("numSplitsK=", "numSplitsK=x"), ("[Trace]", "[Api]")]
)
def test_a_log_of_another_form_gives_nothing(damage):
    assert read_gemms(RECORDED[0]["log"].replace(*damage)) == []
    assert read_workspace_limit(RECORDED[0]["log"]) is None

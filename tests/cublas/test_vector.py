"""Against one log line and corner for each kind of order, recorded on an H100 with cuBLAS 13.1."""

import json
from pathlib import Path

import pytest
import torch

from parity.backends import Target
from parity.core.arch import ARCHS
from parity.core.formats import FP32
from parity.core.plan import Plan
from parity.cublas import vector
from parity.cublas.log import read_gemms
from parity.kernel import twin
from parity.kernel.planner import simplest
from parity.numerics.tensors import torch_dtype
from parity.ops import parse_case
from parity.ops.matmul.lowering import make_part
from parity.studies.explain.plans import reproduce

LINES = (Path(__file__).parents[1] / "data/h100_vector_kernels.jsonl").read_text().splitlines()
RECORDED = [json.loads(line) for line in LINES]
HOPPER = ARCHS["sm90"]


def corner(row):
    case = parse_case(row["case"])
    saved = torch.tensor([row["corner"]], dtype=torch_dtype(case.out_dtype))
    return make_part(case, row["seed"], [[0], *map(range, saved.shape[1:])]), saved


@pytest.mark.parametrize("row", RECORDED, ids=lambda row: row["case"])
def test_the_twin_gives_cublas_bits_under_the_logged_plan(row):
    (seen,), (product, saved) = read_gemms(row["log"]), corner(row)
    assert seen.plan.lanes
    assert torch.equal(twin.gemm(product, seen.plan, HOPPER.tensor_core), saved)


@pytest.mark.parametrize("algorithm", ["11", "13", "14"])
def test_the_search_finds_that_plan_with_no_log(algorithm):
    own = [
        row for row in RECORDED if f"algoId={algorithm}" in row["log"] and "fp32/" in row["case"]
    ]
    row = min(own, key=lambda row: abs(parse_case(row["case"]).k - 2000))
    product, saved = corner(row)
    found = reproduce(product, saved, Target(HOPPER, None), None)
    assert found.plans == (simplest(read_gemms(row["log"])[0].plan, product),)


def test_the_search_also_splits_the_order_of_option_11():
    assert Plan(3079, lanes=16, chunk=32) in vector.split_plans(24627, FP32)


def test_an_option_that_is_not_known_has_no_plan():
    line = next(row["log"] for row in RECORDED if "algoId=13 customOption" in row["log"])
    (seen,) = read_gemms(line.replace("customOption=", "customOption=77"))
    assert (seen.plan, seen.splits) == (None, 1)

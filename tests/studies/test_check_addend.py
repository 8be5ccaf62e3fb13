"""`check` on alpha * a @ b + beta * c, for every shape that matmul and broadcasting allow."""

import pytest
import torch
from program import call

import parity

K = 96
# The shapes of a, b and the addend, and the op that takes them.
SHAPES = [
    ((20, K), (K, 24), (24,), "addmm"),
    ((20, K), (K, 24), (20, 1), "addmm"),
    ((20, K), (K, 24), (), "addmm"),
    ((3, 20, K), (3, K, 24), (3, 1, 24), "baddbmm"),
    ((2, 3, 20, K), (K, 24), (24,), "linear"),
    ((K,), (K, 24), (24,), "linear"),
    ((3, 20, K), (K, 24), (3, 20, 24), "baddbmm"),
    ((2, 1, 20, K), (3, K, 24), (2, 1, 1, 24), "baddbmm"),
    ((1, 20, K), (3, K, 24), (20, 24), "baddbmm"),
    ((20, K), (K,), (20,), "addmm"),
    ((K,), (3, K, 24), (3, 1), "baddbmm"),
    ((K,), (K,), (), "addmm"),
]


def draw(*shapes, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def passes(run):
    return list(run.results["verdict"].isin(["exact", "rounding"]))


@pytest.mark.parametrize(("alpha", "beta"), [(1, 1), (0.3, -2)])
@pytest.mark.parametrize("shapes", SHAPES, ids=str)
def test_every_shape_is_judged_and_indexed_as_it_was_given(shapes, alpha, beta, device):
    a, b, c = (each.to(device) for each in draw(*shapes[:3]))
    right = alpha * (a @ b) + beta * c
    stray, place = right.clone(), [size - 1 - (size > 2) for size in right.shape]
    stray[tuple(place)] += 50
    results = {"right": right, "no addend": alpha * (a @ b), "stray": stray, "more": right[None]}
    run = parity.check(a, b, results, addend=c, alpha=alpha, beta=beta)
    assert passes(run) == [True, False, False, False]
    assert run.results["worst_index"][2] == str(place)
    assert f"not {list(right.shape)}" in run.results["detail"][3]
    assert alpha != 1 or run.results["op"][0] == shapes[3]


def test_a_result_with_its_batch_flattened_is_wrong():
    a, b, c = draw((2, 3, 4, K), (2, 3, K, 5), (5,))
    assert not parity.check(a, b, {"flat": (a @ b + c).flatten(0, 1)}, addend=c).ok


@pytest.mark.parametrize("shapes", [((20, K), (K, 24)), ((2, 3, 20, K), (K,)), ((K,), (K,))])
def test_alpha_needs_no_addend(shapes):
    a, b = draw(*shapes)
    run = parity.check(a, b, {"scaled": a @ b / 8, "plain": a @ b}, alpha=torch.tensor(0.125))
    assert passes(run) == [True, False]


@pytest.mark.parametrize("shapes", [((2, 3, 4, 0), (0, 5)), ((2, 0, 4, K), (K, 5))])
def test_empty_sides_work(shapes):
    a, b, c = draw(*shapes, (5,))
    parity.assert_matmul(a @ b + 2 * c, a, b, "exact", addend=c, beta=2)


def test_a_zero_beta_ignores_the_addend():
    a, b = draw((20, K), (K, 24))
    parity.assert_matmul(a @ b, a, b, addend=torch.full([24], torch.nan), beta=0)
    parity.assert_matmul(a @ b, a, b, beta=0)


def test_an_addend_is_taken_in_any_format_that_loses_nothing():
    a, b, c = draw((20, K), (K, 24), (24,), dtype=torch.bfloat16)
    wide = a.float() @ b.float() + c.float()
    parity.assert_matmul(wide, a, b, addend=c)
    parity.assert_matmul(wide.bfloat16(), a, b, addend=c.double())
    with pytest.raises(ValueError, match="addend is fp32, and has values that do not fit bf16"):
        parity.assert_matmul(wide.bfloat16(), a, b, addend=c.float() / 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"beta": 2}, "there is none"),
        ({"addend": torch.ones(20)}, r"save it as \[20, 1\]"),
        ({"addend": torch.ones(2, 20, 24)}, r"\[2, 20, 24\] does not broadcast .* \[20, 24\]"),
        ({"alpha": float("nan")}, "must be finite"),
        ({"alpha": torch.ones(24)}, "alpha must be one number"),
    ],
)
def test_bad_addends_and_scalars_get_a_clear_error(options, message):
    a, b = draw((20, K), (K, 24))
    with pytest.raises(ValueError, match=message):
        parity.check(a, b, {"c": a @ b}, **options)


def test_the_backends_compute_a_broadcast_batch_with_an_addend():
    a, b, c = draw((2, 3, 20, K), (24, K), (24,))
    run = parity.check(a, b.T, addend=c, alpha=0.5, beta=2)
    assert passes(run) == [True] * 3, list(run.results["detail"])


def test_the_command_takes_them_and_names_its_results(tmp_path):
    a, b, c = draw((20, K), (K, 24), (24,))
    tensors = {"a": a, "b": b, "c": c, "new": torch.addmm(c, a, b, alpha=0.5, beta=-2)}
    torch.save(tensors | {"old": a @ b}, tmp_path / "x.pt")
    arguments = "x.pt:a x.pt:b mine=x.pt:new x.pt:old --addend x.pt:c --alpha 0.5 --beta -2"
    call("check", *arguments.split(), "--out", "run", status=1, cwd=tmp_path)
    run = parity.read_run(tmp_path / "run")
    assert list(run.results["backend"]) == ["mine", "x"]
    assert passes(run) == [True, False] and not run.ok

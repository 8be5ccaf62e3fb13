"""A tiny GPT-2 in PyTorch against its port to Paddle, healthy and with planted faults.

tests/test_docs.py traces the real distilgpt2.
"""

import subprocess
import sys

import pandas as pd
import pytest
from program import call, environment
from trials import ports

import parity

ALL_FAULTS = ports.FAULTS | ports.MORE_FAULTS | ports.BLIND_FAULTS


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ports")
    command = [sys.executable, ports.__file__, folder, "tiny", *ports.VERSIONS]
    ran = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    return folder


def test_each_call_meets_its_own_layer(tiny):
    alignment = parity.align(tiny / "original", tiny / "healthy")
    calls = alignment.calls
    assert alignment.ok and "unmatched" not in set(calls["origin"])
    assert calls["output_distance"].max() < 1e-5
    partners = calls.groupby("layer_a")["layer_b"].agg(set)
    assert partners["transformer.h.1.attn.c_attn"] == {f"blocks.1.attention.{x}" for x in "qkv"}
    assert partners["transformer.h.0.mlp.c_proj"] == {"blocks.0.down"}
    assert (calls["layer_b"] == "blocks.0.down").sum() == 3  # forward, and two gradients
    assert parity.align(tiny / "healthy", tiny / "original").ok


@pytest.mark.parametrize(
    ("name", "side"), [*((name, "b") for name in ALL_FAULTS), ("not transposed", "a")]
)
def test_a_fault_is_blamed_once_at_the_first_call_that_shows_it(tiny, name, side):
    folders = tiny / "original", tiny / name
    alignment = parity.align(*(folders if side == "b" else folders[::-1]))
    calls, fault = alignment.calls, ALL_FAULTS[name]
    blamed = calls[calls["origin"].isin(["weights", "between", "arguments"])]
    layers = dict.fromkeys(fault.layer.format(last=1, each=block) for block in (0, 1))
    expected = [[fault.origin, layer] for layer in layers]
    assert blamed[["origin", f"layer_{side}"]].to_numpy().tolist() == expected
    assert alignment.exit_status() == 1
    unmatched = calls.loc[calls["origin"] == "unmatched", "layer_a"]
    assert len(unmatched) == (18 if name == "last block left out" else 0)
    assert unmatched.str.startswith("transformer.h.1.").all()


def test_a_narrower_layer_is_a_call_and_no_fault(tiny):
    alignment = parity.align(tiny / "narrow layer", tiny / "healthy")
    calls = alignment.calls
    narrow = calls[calls["layer_b"] == "blocks.1.up"]
    assert set(narrow["origin"]) == {"call"} and "bf16" in narrow["detail"].iloc[0]
    assert (alignment.exit_status(), alignment.exit_status("different")) == (0, 1)


def test_the_command_leads_with_the_place_and_a_proven_hint(tiny, tmp_path):
    output = call("align", "original", "not transposed", "--out", tmp_path, cwd=tiny, status=1)
    assert output.startswith(
        "The traces part at a parameter. Nothing was judged in trace A or trace B. "
        "trace A: call 6 in transformer.h.1.attn.c_attn "
        "trace B: call 9 in blocks.1.attention.k"
    )
    assert "the weight in trace B is the transpose of that in trace A" in output
    saved = pd.read_csv(tmp_path / "calls.csv")
    calls = parity.align(tiny / "original", tiny / "not transposed").calls
    columns = list(calls.columns[:7])
    pd.testing.assert_frame_equal(
        saved[columns].fillna(""), calls[columns], check_dtype=False, atol=0
    )
    assert (tmp_path / "report.html").read_text().count("<polyline") == 3
    assert "upstream" in set(pd.read_csv(tmp_path / "layers.csv")["origin"])

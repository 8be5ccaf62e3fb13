"""The same tokens, run whole on one side and in pieces on the other."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from trials import llama
from trials.layers import Function, X, network, place, replaced, said

import parity
from parity.worker import recorder


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def decode(model, tokens, prompt, late=0):
    step = model(tokens[:, :prompt], use_cache=True)
    for number in range(prompt, tokens.shape[1]):
        more = {"past_key_values": step.past_key_values}
        step = model(tokens[:, number, None], position_ids=torch.tensor([[number + late]]), **more)


def by_hooks(model, program):
    outputs = {}

    def keep(name, module, inputs, output):
        outputs.setdefault(name, []).append(output[0] if isinstance(output, tuple) else output)

    leaves = [(name, x) for name, x in model.named_modules() if not list(x.children())]
    hooks = [x.register_forward_hook(partial(keep, name)) for name, x in leaves]
    program()
    for hook in hooks:
        hook.remove()
    return {name: torch.cat(each, 1) for name, each in outputs.items()}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_prefill_against_decoding(traced, device, dtype):
    model, tokens = llama.original(0).to(device, dtype), torch.randint(50, (1, 12), device=device)
    prefill, decoding = partial(model, tokens), partial(decode, model, tokens, 10)
    with torch.no_grad(), torch.device(device):
        whole, pieces, late = map(traced, (prefill, decoding, partial(decoding, late=1)))
        x, y = by_hooks(model, prefill), by_hooks(model, decoding)
    name = next((name for name in x if not torch.equal(x[name], y[name])), None)
    for alignment in (parity.align(whole, pieces), parity.align(pieces, whole)):
        assert alignment.ok
        if name:
            token = int((x[name] != y[name]).any(2)[0].nonzero()[0])
            assert f"whose bits differ is {name}, at token {token}." in said(alignment)
        else:
            assert "whose bits differ" not in said(alignment)
    assert place(parity.align(whole, late))[2] == "model.rotary_emb"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_prefill_against_decoding_several_sequences_at_once(traced, dtype):
    model, tokens = llama.original(0).to(dtype), torch.randint(50, (3, 12))
    prefill, decoding = partial(model, tokens), partial(decode, model, tokens, 10)
    with torch.no_grad():
        whole, pieces, late = map(traced, (prefill, decoding, partial(decoding, late=1)))
    assert parity.align(whole, pieces).ok and parity.align(pieces, whole).ok
    assert place(parity.align(whole, late))[2] == "model.rotary_emb"


def test_a_decoded_token_is_counted_through_its_batch(aligned):
    x = torch.randn(3, 4, 32)
    x[1, 2, 0] = 7
    layers = (Function(lambda x, by=by: x + by * (x == 7)) for by in (0, 1e-6))
    whole, steps = (nn.Sequential(layer) for layer in layers)
    alignment = aligned(partial(whole, x), lambda: [steps(each) for each in x.split(1, 1)])
    assert "at token 6." in said(alignment)


@pytest.mark.parametrize("is_flat", [False, True])
@pytest.mark.parametrize("sequences", [1, 3, 4])
@pytest.mark.parametrize("limit", [400, 2000])
def test_a_long_decode_aligns_up_to_a_limit_and_is_never_blamed_past_it(
    traced, monkeypatch, sequences, is_flat, limit
):
    def run(model, sizes):
        for piece in x.split(sizes, 1):
            model(piece.flatten(0, 1) if is_flat else piece)

    monkeypatch.setattr(recorder, "MOST_TOKENS", limit)
    model, x = network(), torch.randn(sequences, 430, 32)
    odd = replaced(model, _2=Function(lambda x: F.gelu(x) if x.numel() > 200 else F.relu(x)))
    with torch.no_grad():
        whole = traced(partial(run, model, 430))
        healthy, faulty = (traced(partial(run, each, [428, 1, 1])) for each in (model, odd))
    for alignment in (parity.align(whole, healthy), parity.align(healthy, whole)):
        assert alignment.exit_status() == (0 if limit > 1720 else 3)
        assert alignment.ok or "tokens are kept apart only" in said(alignment)
    assert parity.align(whole, faulty).exit_status() == (1 if limit > 1720 else 3)


def test_a_sequence_is_found_anywhere_in_a_batch(aligned):
    model, batch = network(), X.view(8, 3, 32)
    assert aligned(partial(model, batch[4:5]), partial(model, batch)).ok
    other = nn.Sequential(*model, Function(lambda x: x - x.mean(0)))
    alone, together = (partial(other, x) for x in (batch[4:5], batch))
    assert place(aligned(alone, together))[2:] == ["4", "output"]


def test_other_bits_from_identical_inputs_lead_to_the_question_of_invariance(aligned):
    layer, x = nn.Linear(2048, 24), torch.randn(6, 2048)
    with torch.no_grad():
        if torch.equal(layer(x)[5:], layer(x[5:])):
            pytest.skip("this library's rows do not depend on their batch")
        text = said(aligned(partial(layer, x), lambda: [layer(rows) for rows in x.split(5)]))
    assert "Its inputs are still identical" in text
    assert text.endswith("parity invariance --n 24 --k 2048 --dtype fp32")

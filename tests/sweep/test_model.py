import json

import pytest

import parity
from parity.core.errors import InputError
from parity.sweep import load_config
from parity.sweep.model import Model

DENSE = {"hidden_size": 64, "num_attention_heads": 8, "intermediate_size": 176, "vocab_size": 999}
LLAMA = DENSE | {"model_type": "llama", "num_hidden_layers": 1}
ATTENTION_AND_HEAD = {(16, 64, 64), (16, 999, 64)}


@pytest.fixture
def cases(tmp_path):
    def cases(keys, **sweep):
        path = tmp_path / "config.json"
        path.write_text(keys if isinstance(keys, str) else json.dumps(keys))
        return load_config({"sweeps": {"model": path, "tokens": 16, **sweep}}).cases

    return cases


@pytest.fixture
def notes(tmp_path):
    def notes(keys):
        (tmp_path / "config.json").write_text(json.dumps(keys))
        return " ".join(Model(tmp_path / "config.json").layers()[1])

    return notes


def test_layers_in_fp8_are_scaled_products_with_no_gradients(cases):
    found = cases(LLAMA, dtype="e4m3", scales="1x128:128x128")
    assert {(case.op, case.scales, case.grad) for case in found} == {
        ("scaled_mm", "1x128:128x128", "")
    }


def mlp(tokens, width):
    return {(tokens, width, 64), (tokens, 64, width)}


@pytest.mark.parametrize(
    ("keys", "shapes"),
    [
        ({}, mlp(16, 176)),
        ({"num_key_value_heads": 2}, {(16, 16, 64), *mlp(16, 176)}),
        ({"num_local_experts": 6, "num_experts_per_tok": 2}, {(16, 6, 64), *mlp(6, 176)}),
        (
            {
                "num_experts": 8,
                "num_experts_per_tok": 2,
                "moe_intermediate_size": 24,
                "shared_expert_intermediate_size": 40,
            },
            {(16, 8, 64), *mlp(4, 24), *mlp(16, 40), (16, 1, 64)},
        ),
        (
            {
                "n_routed_experts": 8,
                "num_experts_per_tok": 2,
                "moe_intermediate_size": 24,
                "n_shared_experts": 2,
                "first_k_dense_replace": 1,
            },
            {(16, 8, 64), *mlp(4, 24), *mlp(16, 48), *mlp(16, 176)},
        ),
    ],
    ids=["dense", "grouped-query", "mixtral", "qwen-moe", "deepseek-moe"],
)
def test_projections_from_the_general_keys(cases, keys, shapes):
    assert {(x.m, x.n, x.k) for x in cases(DENSE | keys)} == shapes | ATTENTION_AND_HEAD


def test_head_width_and_latent_attention(cases):
    assert {(128, 64), (64, 128)} <= {(x.n, x.k) for x in cases(DENSE | {"head_dim": 16})}
    latent = {"kv_lora_rank": 20, "q_lora_rank": 30, "v_head_dim": 5}
    latent |= {"qk_nope_head_dim": 4, "qk_rope_head_dim": 2}
    found = [(x.n, x.k) for x in cases(DENSE | latent, grad="none")]
    assert found[:5] == [(30, 64), (48, 30), (22, 64), (72, 20), (64, 40)]


def test_gpt2_fuses_qkv_and_stores_weights_in_out(cases):
    keys = {"model_type": "gpt2", "n_embd": 64, "n_head": 8, "n_inner": None, "vocab_size": 999}
    assert cases({key: keys[key] for key in keys if key != "model_type"}) == cases(keys)
    assert [case.name for case in cases(keys, grad="none")] == [
        "linear/16x192x64/fp32/nn/addend=192",
        "linear/16x64x64/fp32/nn/addend=64",
        "linear/16x256x64/fp32/nn/addend=256",
        "linear/16x64x256/fp32/nn/addend=64",
        "linear/16x999x64/fp32/nt",
    ]


@pytest.mark.parametrize(
    ("keys", "note"),
    [
        ({}, "has no `model_type`"),
        ({"model_type": ["llama"]}, "has no `model_type`"),
        ({"model_type": "novel"}, "does not know the type 'novel'"),
        ({"model_type": "llama", "hidden_act": "novel"}, "cannot build it (KeyError: 'novel')"),
    ],
)
def test_a_guess_says_so(cases, notes, keys, note):
    assert cases(DENSE | keys) == cases(LLAMA)
    assert note in notes(DENSE | keys) and "guessed" in notes(DENSE | keys)


def test_what_is_left_out_is_named(notes):
    assert notes(LLAMA) == ""
    assert "only the text model" in notes({"model_type": "llava", "text_config": LLAMA})
    assert "mixer.A_log" in notes({"model_type": "mamba", "num_hidden_layers": 1})


def test_a_nested_config_has_its_familys_defaults(cases):
    """As Gemma 3 4B's file, which leaves out its heads, their width and the vocabulary."""
    text = {"model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240}
    found = cases({"model_type": "gemma3", "text_config": text | {"num_hidden_layers": 1}})
    assert {(x.n, x.k) for x in found} == {
        *((n, 2560) for n in (2048, 1024, 10240, 262208)),
        *((2560, k) for k in (2048, 10240)),
    }


@pytest.mark.parametrize("wrapper", ["qwen2_5_vl", "novel"])
def test_a_wrapper_gives_its_text_model_and_head(cases, wrapper):
    text = LLAMA | {"model_type": "qwen2", "num_key_value_heads": 2}
    nested = {"model_type": wrapper, "text_config": text, "vision_config": {"depth": 1}}
    assert cases(nested) == cases(text)


def test_the_named_class_decides_the_head(cases):
    keys = LLAMA | {"architectures": ["LlamaForSequenceClassification"], "num_labels": 3}
    assert cases(keys, grad="none")[-1].name == "linear/16x3x64/fp32/nt"
    assert cases(LLAMA | {"architectures": ["pipeline", "BertModel", "Novel"]}) == cases(LLAMA)


def test_an_expert_sees_its_share_of_the_tokens(cases):
    keys = LLAMA | {"model_type": "mixtral", "num_local_experts": 6, "num_experts_per_tok": 2}
    experts = {(16, 6, 64), (6, 352, 64), (6, 64, 176)}
    assert {(x.m, x.n, x.k) for x in cases(keys)} == experts | ATTENTION_AND_HEAD


def test_no_code_that_a_file_names_is_run(cases, notes, tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    names = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    names |= {"attn_implementation": "someone/kernel", "trust_remote_code": True}
    assert cases(LLAMA | names) == cases(DENSE | names | {"model_type": "own"}) == cases(LLAMA)
    assert notes(LLAMA | names) == "" and not (tmp_path / "ran").exists()


def test_forward_and_backward_with_the_bias_where_there_is_one(cases):
    assert {case.grad for case in cases(DENSE)} == {"", "a", "b"}
    assert {case.grad for case in cases(DENSE | {"model_type": "bert"})} == {"", "a", "b", "c"}
    assert {case.grad for case in cases(DENSE, dtype="bf16", out_dtype="fp32")} == {""}


def test_the_dtype_is_the_files_unless_the_sweep_says(cases):
    keys = {"torch_dtype": "bfloat16", "hidden_size": 1, "text_config": DENSE}
    assert cases(keys) == cases(DENSE, dtype="bf16")
    assert cases(keys | {"torch_dtype": "float8_e4m3fn"}, dtype="fp32") == cases(DENSE)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("{", "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ("[]", "no JSON object"),
        ({}, "`hidden_size` is missing"),
        (DENSE | {"hidden_size": True}, "`hidden_size` is True"),
        (DENSE | {"hidden_size": float("nan")}, "`hidden_size` is nan"),
        (DENSE | {"vocab_size": 10**400}, "`vocab_size` is past the limit"),
        (DENSE | {"intermediate_size": None}, "`intermediate_size` is missing"),
        (DENSE | {"num_attention_heads": 7}, "do not divide"),
        (DENSE | {"num_experts": 4}, "`num_experts_per_tok` is missing"),
        (DENSE | {"dtype": "int4"}, "Add `dtype` to the sweep"),
        (LLAMA | {"hidden_size": "64"}, "`hidden_size` is '64'"),
        (LLAMA | {"hidden_size": -64}, "`hidden_size` is -64"),
        (LLAMA | {"num_hidden_layers": 2**31}, "`num_hidden_layers` is past the limit"),
        ({"text_config": LLAMA | {"num_labels": 2**31}}, "`num_labels` is past the limit"),
        ({"model_type": "novel"}, "is missing.*does not know the type 'novel'"),
    ],
    ids=range(16),
)
def test_a_bad_file_is_named(cases, keys, message):
    with pytest.raises(InputError, match=rf"sweeps\.model: .*config\.json.*{message}"):
        cases(keys)


def test_a_models_notes_reach_the_run(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(DENSE))
    sweeps = {"model": tmp_path, "tokens": 1, "grad": "none"}
    run = parity.run({"backends": ["kernel"], "sweeps": sweeps}, device="cpu")
    assert any("config.json: it has no `model_type`" in note for note in run.info.notes)


@pytest.mark.parametrize(
    "edit", [{"model_type": " Phi3"}, {"hidden_size": 64.0, "num_hidden_layers": 1.0}]
)
def test_a_file_that_an_editor_respelt_keeps_its_fused_layers(cases, notes, edit):
    phi = LLAMA | {"model_type": "phi3", "pad_token_id": 0, "rope_theta": 10000.0}
    assert cases(phi | edit) == cases(phi) and not notes(phi | edit)
    assert 3 * 64 in {case.n for case in cases(phi)}


def test_a_shipped_model_is_found_by_its_name_and_its_cases_name_their_layers():
    config = load_config({"sweeps": [{"model": "deepseek-v2-lite", "tokens": 64, "grad": "none"}]})
    layers = {use.layer: case.named_shape for case, uses in config.layers.items() for use in uses}
    assert layers["lm_head"] == (64, 102400, 2048)
    assert layers["mlp.gate_proj, mlp.up_proj"] == (64, 10944, 2048)
    assert layers["experts.down_proj"] == (6, 2048, 1408)
    assert layers["shared_experts.down_proj"] == (64, 2048, 2816)

"""The cases of a config.json, against the products that a small model of its family makes."""

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from parity.sweep import load_config

SMALL = {
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
    "vocab_size": 99,
    "pad_token_id": 0,
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 16}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 28}
LOCAL = GROUPED | {"num_local_experts": 6, "num_experts_per_tok": 2}
QWEN = GROUPED | EXPERTS | {"num_experts": 6, "shared_expert_intermediate_size": 36}
ROUTED = EXPERTS | {"n_routed_experts": 6, "n_group": 1, "topk_group": 1}
LATENT = {"kv_lora_rank": 20, "q_lora_rank": 30, "v_head_dim": 10, "num_key_value_heads": 4}
LATENT |= {"qk_nope_head_dim": 6, "qk_rope_head_dim": 4, "first_k_dense_replace": 1}
FAMILIES = {
    **{name: {} for name in ("bert", "roberta", "distilbert", "modernbert", "opt", "bloom", "mpt")},
    **{name: {} for name in ("gpt2", "gpt_bigcode", "gpt_neox", "falcon", "phi", "mamba")},
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "phi3", "gemma2", "glm4"), GROUPED),
    **dict.fromkeys(("mixtral", "gpt_oss", "granitemoe", "llama4_text"), LOCAL),
    "gemma3_text": GROUPED,
    "gptj": {"rotary_dim": 4},
    "t5": {"d_ff": 80, "d_kv": 10, "num_decoder_layers": 1},
    "switch_transformers": {"d_ff": 80, "num_sparse_encoder_layers": 1, "num_decoder_layers": 3},
    "mamba2": {"num_heads": 8, "head_dim": 12, "n_groups": 1, "state_size": 8, "chunk_size": 4},
    "jamba": QWEN | {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "qwen2_moe": QWEN,
    "qwen3_moe": QWEN,
    "qwen3_next": QWEN | {"layer_types": ["linear_attention", "full_attention"]},
    "deepseek_v3": ROUTED | LATENT,
    "glm4_moe": ROUTED | GROUPED,
    "ernie4_5_moe": GROUPED | {"moe_num_experts": 6, "moe_k": 2, "moe_intermediate_size": 28},
    "jetmoe": LOCAL,
    "dbrx": {
        "d_model": 48,
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8},
        "ffn_config": {"ffn_hidden_size": 80, "moe_num_experts": 6, "moe_top_k": 2},
    },
}


class WeightsUsed(TorchDispatchMode):
    """The N, K and layout of each product that has a parameter as an operand."""

    def __init__(self, model):
        super().__init__()
        self.storages = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
        self.seen = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket.__name__ in ("mm", "addmm", "bmm", "baddbmm"):
            for weight in (args[-1], args[-2].mT):  # as K x N, whichever side it is on
                if weight.untyped_storage().data_ptr() in self.storages:
                    k, n = weight.shape[-2:]
                    self.seen.add((n, k, "nt" if weight.stride(-2) == 1 else "nn"))
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("family", FAMILIES)
def test_the_cases_are_the_models_own_products(family, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    config = transformers.AutoConfig.for_model(family, **SMALL | FAMILIES[family])
    tokens = {"input_ids": torch.arange(1, 7)[None]}
    kind = transformers.AutoModelForCausalLM
    if getattr(config, "is_encoder_decoder", False):
        kind, tokens["decoder_input_ids"] = transformers.AutoModelForSeq2SeqLM, tokens["input_ids"]
    elif "bert" in family:
        kind = transformers.AutoModelForMaskedLM
    model = kind.from_config(config, attn_implementation="eager", experts_implementation="eager")
    with torch.no_grad(), WeightsUsed(model) as used:
        model.eval()(**tokens)

    config.save_pretrained(tmp_path)
    cases = load_config({"sweeps": {"model": tmp_path, "tokens": 6}}).cases
    assert {(case.n, case.k, case.layout) for case in cases} == used.seen


@pytest.mark.parametrize("family", ["mixtral", "qwen2_moe", "ernie4_5_moe", "jetmoe", "dbrx"])
def test_only_the_experts_see_a_share_of_the_tokens(family, tmp_path):
    """Each token goes to 2 of 6 experts, and through the router, whose N is 6."""
    transformers.AutoConfig.for_model(family, **SMALL | FAMILIES[family]).save_pretrained(tmp_path)
    cases = load_config({"sweeps": {"model": tmp_path, "tokens": 600}}).cases
    assert {case.m for case in cases} == {200, 600}
    assert {case.m for case in cases if case.n == 6} == {600}

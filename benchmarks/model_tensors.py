"""Saves the operands of some of a trained model's matmuls, for `verdicts.py --tensors FILE`.

python benchmarks/model_tensors.py FILE [--model distilbert/distilgpt2]    (any GPT-2)
"""

import argparse
from pathlib import Path

import torch
import transformers

TEXT = Path(__file__).parents[1] / "LICENSE"
TOKENS, SIDE = 512, 100


def record(name: str) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, attn_implementation="eager")
    tokens = transformers.AutoTokenizer.from_pretrained(name)(" ".join(TEXT.read_text().split()))
    ids = torch.tensor([tokens.input_ids[:TOKENS]])
    block, seen = model.requires_grad_(False).transformer.h[2], {}
    layers = {"qkv": block.attn.c_attn, "up": block.mlp.c_fc, "down": block.mlp.c_proj}
    for key, layer in layers.items():
        layer.register_forward_hook(lambda _, x, y, key=key: seen.update({key: (x[0][0], y)}))
    block.mlp.c_proj.weight.requires_grad_(True)
    output = model(ids, labels=ids, output_attentions=True, output_hidden_states=True)
    gradient = torch.autograd.grad(output.loss, seen["down"][1])[0][0]

    queries, keys, values = (each[:, :64] for each in seen["qkv"][1][0].chunk(3, 1))
    pairs = {key: (seen[key][0], layer.weight) for key, layer in layers.items()} | {
        "scores": (queries, keys.T),
        "attention": (output.attentions[2][0, 0, -SIDE:], values),
        "logits": (output.hidden_states[-1][0], model.lm_head.weight.T),
        "weight gradient": (seen["down"][0].T, gradient),
    }
    return {
        f"the model's {key}": (a[:SIDE].detach().clone(), b[:, :SIDE].detach().clone())
        for key, (a, b) in pairs.items()
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    options = parser.parse_args()
    torch.save(record(options.model), options.file)

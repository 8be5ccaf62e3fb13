"""distilgpt2 ported to Paddle: one forward and one backward pass.

    python port.py [--model NAME_OR_FOLDER] [--steps N]

As in most ports, the names are new, and Q, K and V are three layers where the original has one.
"""

import json
from pathlib import Path

import numpy as np
import paddle
import paddle.nn.functional as F
from inputs import model_file, parse_arguments, read_tokens
from paddle import nn
from safetensors.numpy import load_file


class Attention(nn.Layer):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))

    def forward(self, x):
        batch, length, width = x.shape
        q, k, v = (
            layer(x).reshape([batch, length, self.heads, -1]).transpose([0, 2, 1, 3])
            for layer in (self.q, self.k, self.v)
        )
        scores = paddle.matmul(q, k, transpose_y=True) / (width // self.heads) ** 0.5
        mask = paddle.triu(paddle.full([length, length], -np.inf), diagonal=1)
        mixed = F.softmax(scores + mask) @ v
        return self.out(mixed.transpose([0, 2, 1, 3]).reshape([batch, length, width]))


class Block(nn.Layer):
    def __init__(self, width, heads):
        super().__init__()
        self.norm1 = nn.LayerNorm(width, epsilon=1e-5)
        self.attention = Attention(width, heads)
        self.norm2 = nn.LayerNorm(width, epsilon=1e-5)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)
        self.dropout = nn.Dropout(0.1)

    def forward(self, x):
        x = x + self.dropout(self.attention(self.norm1(x)))
        return x + self.dropout(self.down(F.gelu(self.up(self.norm2(x)), approximate=True)))


class GPT2(nn.Layer):
    def __init__(self, config):
        super().__init__()
        width, heads = config["n_embd"], config["n_head"]
        self.tokens = nn.Embedding(config["vocab_size"], width)
        self.positions = nn.Embedding(config["n_positions"], width)
        self.blocks = nn.LayerList(Block(width, heads) for _ in range(config["n_layer"]))
        self.norm = nn.LayerNorm(width, epsilon=1e-5)

    def forward(self, tokens):
        x = self.tokens(tokens) + self.positions(paddle.arange(tokens.shape[1]))
        for block in self.blocks:
            x = block(x)
        return paddle.matmul(self.norm(x), self.tokens.weight, transpose_y=True)


def convert(weights, depth):
    """From the original's names to ours."""
    weights = {name.removeprefix("transformer."): x for name, x in weights.items()}
    ours = {"tokens.weight": weights["wte.weight"], "positions.weight": weights["wpe.weight"]}
    names = {"ln_1": "norm1", "ln_2": "norm2", "attn.c_proj": "attention.out"}
    names |= {"mlp.c_fc": "up", "mlp.c_proj": "down"}
    for kind in ("weight", "bias"):
        ours[f"norm.{kind}"] = weights[f"ln_f.{kind}"]
        for i in range(depth):
            for old, new in names.items():
                ours[f"blocks.{i}.{new}.{kind}"] = weights[f"h.{i}.{old}.{kind}"]
            fused = np.split(weights[f"h.{i}.attn.c_attn.{kind}"], 3, axis=-1)
            for new, part in zip("qkv", fused, strict=True):
                ours[f"blocks.{i}.attention.{new}.{kind}"] = part
    return ours


def main(arguments):
    config = json.loads(Path(model_file(arguments.model, "config.json")).read_text())
    weights = convert(
        load_file(model_file(arguments.model, "model.safetensors")), config["n_layer"]
    )
    model = GPT2(config)
    model.set_state_dict(weights)
    model.eval()
    for step in range(arguments.steps):
        tokens = paddle.to_tensor(read_tokens(arguments.model, step))
        loss = F.cross_entropy(model(tokens)[:, :-1], tokens[:, 1:])
        loss.backward()
        print(f"loss {loss.item():.6f}")


if __name__ == "__main__":
    main(parse_arguments())

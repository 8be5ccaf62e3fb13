"""A small Llama in PyTorch or Paddle, with mistakes that ports are known for (model-labelled).

    python llama.py FOLDER VERSION...

traces each into FOLDER/VERSION, such as `paddle,seed=1,dtype=bfloat16,mistake=theta`. PyTorch runs
Hugging Face's model. Paddle runs a port with other names, fused projections and fewer layers.
"""

import sys
from pathlib import Path

import numpy as np

WIDTH, HEADS, KV_HEADS, HIDDEN, DEPTH, WORDS = 64, 4, 2, 96, 2, 50
HEAD = WIDTH // HEADS
# Each with the port's layer that shows it first, and the phase.
ATTENTION = "blocks.0.attention.(attention)"
MISTAKES = {
    "theta": (ATTENTION, "forward"),  # 10,000 for 500,000
    "interleaved": (ATTENTION, "forward"),  # rotates neighbours, not halves
    "tiled_heads": (ATTENTION, "forward"),  # K and V are tiled, not repeated
    "unrotated_k": (ATTENTION, "forward"),
    "centred_norm": ("blocks.0.norm1", "forward"),  # subtracts the mean
    "epsilon_outside": ("blocks.0.norm1", "forward"),  # of the root
    "gate_swapped": ("blocks.0.down", "forward"),
    "residual_after_norm": ("blocks.0.norm2", "forward"),
    "detached_norm": ("blocks.1.down", "backward"),  # no gradient through the last norm's RMS
    "no_clipping": ("blocks.0.attention.qkv", "update"),
}
HEALTHY = [
    ("torch", "paddle"),
    ("torch,dtype=float64", "paddle"),
    ("torch,attention=eager", "torch"),
    ("torch,dtype=bfloat16", "paddle"),
    ("torch,dtype=bfloat16", "torch,dtype=bfloat16,attention=eager"),
    ("torch,autocast=float16", "torch,autocast=bfloat16"),
]


def original(seed):
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(seed)
    sizes = {"hidden_size": WIDTH, "intermediate_size": HIDDEN, "num_hidden_layers": DEPTH}
    heads = {"num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS}
    rope = {"rope_type": "default", "rope_theta": 5e5}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=WORDS, **sizes, **heads, rope_parameters=rope))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.08 * torch.randn_like(parameter)
    return model


def train_original(model, batches, dtype="float32", attention="sdpa", autocast=""):
    import torch

    model.to(getattr(torch, dtype)).set_attn_implementation(attention)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=0.1)
    for tokens in map(torch.from_numpy, batches):
        with torch.autocast("cpu", getattr(torch, autocast or "bfloat16"), bool(autocast)):
            model(tokens, labels=tokens, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


def make_port(mistake):
    import paddle
    import paddle.nn.functional as F
    from paddle import nn

    def linear(*sizes):
        return nn.Linear(*sizes, bias_attr=False)

    def rotate(x):
        rates = (1e4 if mistake == "theta" else 5e5) ** -(np.arange(0, HEAD, 2) / HEAD)
        angles = paddle.to_tensor(np.outer(np.arange(x.shape[2]), rates), "float32")
        cos, sin = angles.cos().astype(x.dtype), angles.sin().astype(x.dtype)
        a, b = (x[..., ::2], x[..., 1::2]) if mistake == "interleaved" else x.chunk(2, -1)
        return paddle.concat([a * cos - b * sin, b * cos + a * sin], -1)

    def repeat(x):
        times = HEADS // KV_HEADS
        return (
            x.tile([1, times, 1, 1]) if mistake == "tiled_heads" else x.repeat_interleave(times, 1)
        )

    class Norm(nn.Layer):
        def __init__(self, is_last=False):
            super().__init__()
            self.scale, self.is_last = self.create_parameter([WIDTH]), is_last

        def forward(self, x):
            x = x - x.mean(-1, True) if mistake == "centred_norm" else x
            power = x.square().mean(-1, True)
            rms = power.sqrt() + 1e-6 if mistake == "epsilon_outside" else (power + 1e-6).sqrt()
            is_detached = mistake == "detached_norm" and self.is_last
            return self.scale * x / (rms.detach() if is_detached else rms)

    class Attention(nn.Layer):
        def __init__(self):
            super().__init__()
            self.qkv, self.out = linear(WIDTH, WIDTH + 2 * KV_HEADS * HEAD), linear(WIDTH, WIDTH)

        def forward(self, x):
            heads = self.qkv(x).reshape([*x.shape[:2], -1, HEAD]).transpose([0, 2, 1, 3])
            q, k, v = heads.split([HEADS, KV_HEADS, KV_HEADS], 1)
            k = k if mistake == "unrotated_k" else rotate(k)
            scores = paddle.matmul(rotate(q), repeat(k), transpose_y=True) * HEAD**-0.5
            mask = paddle.triu(paddle.full(scores.shape[-2:], -np.inf, x.dtype), 1)
            mixed = F.softmax(scores + mask) @ repeat(v)
            return self.out(mixed.transpose([0, 2, 1, 3]).flatten(2))

    class Block(nn.Layer):
        def __init__(self):
            super().__init__()
            self.norm1, self.attention, self.norm2 = Norm(), Attention(), Norm()
            self.up, self.down = linear(WIDTH, 2 * HIDDEN), linear(HIDDEN, WIDTH)

        def forward(self, x):
            normed = self.norm1(x)
            x = (normed if mistake == "residual_after_norm" else x) + self.attention(normed)
            gate, up = self.up(self.norm2(x)).chunk(2, -1)[
                :: -1 if mistake == "gate_swapped" else 1
            ]
            return x + self.down(F.silu(gate) * up)

    class Port(nn.Layer):
        def __init__(self):
            super().__init__()
            self.tokens = nn.Embedding(WORDS, WIDTH)
            self.blocks = nn.Sequential(*(Block() for _ in range(DEPTH)))
            self.norm, self.head = Norm(is_last=True), linear(WIDTH, WORDS)

        def forward(self, tokens):
            return self.head(self.norm(self.blocks(self.tokens(tokens))))

    return Port()


def convert(model):
    weights = {name.removeprefix("model."): x.numpy() for name, x in model.state_dict().items()}

    def fused(*names):
        return np.concatenate([weights[f"{name}.weight"] for name in names]).T.copy()

    ours = {"tokens.weight": weights["embed_tokens.weight"], "head.weight": fused("lm_head")}
    ours["norm.scale"] = fused("norm")
    sources = {
        "norm1.scale": ["input_layernorm"],
        "norm2.scale": ["post_attention_layernorm"],
        "attention.qkv.weight": [f"self_attn.{each}_proj" for each in "qkv"],
        "attention.out.weight": ["self_attn.o_proj"],
        "up.weight": ["mlp.gate_proj", "mlp.up_proj"],
        "down.weight": ["mlp.down_proj"],
    }
    for i in range(DEPTH):
        for name, parts in sources.items():
            ours[f"blocks.{i}.{name}"] = fused(*(f"layers.{i}.{part}" for part in parts))
    return ours


def train_port(model, batches, dtype="float32", mistake=""):
    import paddle

    port = make_port(mistake)
    port.set_state_dict(convert(model))
    port.to(dtype=dtype)
    clip = None if mistake == "no_clipping" else paddle.nn.ClipGradByGlobalNorm(1.0)
    optimizer = paddle.optimizer.AdamW(
        1e-3, parameters=port.parameters(), weight_decay=0.1, grad_clip=clip
    )
    for tokens in map(paddle.to_tensor, batches):
        paddle.nn.functional.cross_entropy(port(tokens)[:, :-1], tokens[:, 1:]).backward()
        optimizer.step()
        optimizer.clear_grad()


def trace_version(folder, version):
    import parity

    framework, *rest = version.split(",")
    settings = dict(each.split("=") for each in rest)
    seed, steps = int(settings.pop("seed", 0)), int(settings.pop("steps", 2))
    model, batches = original(seed), np.random.default_rng(seed).integers(0, WORDS, (steps, 2, 12))
    with parity.trace(folder / version, judge=False):
        (train_original if framework == "torch" else train_port)(model, batches, **settings)


if __name__ == "__main__":
    for each in sys.argv[2:]:
        trace_version(Path(sys.argv[1]), each)

"""Training steps of a Llama, for benchmarks/trace.py. On a CPU the model is small."""

import argparse
import cProfile
import json
import time
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=1)
parser.add_argument("--times", type=Path, help="for each step's seconds, and the last's profile")
options = parser.parse_args()

has_gpu = torch.cuda.is_available()
depth, width, length, words = (8, 2048, 2048, 32000) if has_gpu else (2, 128, 64, 256)
config = LlamaConfig(
    vocab_size=words,
    hidden_size=width,
    intermediate_size=width * 11 // 4,
    num_hidden_layers=depth,
    num_attention_heads=16,
    num_key_value_heads=4,
)
torch.manual_seed(0)
with torch.device("cuda" if has_gpu else "cpu"):
    model = LlamaForCausalLM(config).to(torch.bfloat16 if has_gpu else torch.float32)
    batches = torch.randint(words, (options.steps, 1, length))
optimizer, times, profile = torch.optim.AdamW(model.parameters(), 1e-4), [], cProfile.Profile()
for number, tokens in enumerate(batches, 1):
    if options.times and number == options.steps:
        profile.enable()
    start = time.perf_counter()
    loss = model(tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    loss.item()  # which waits for the GPU
    times.append(time.perf_counter() - start)
if options.times:
    profile.dump_stats(options.times.with_suffix(".profile"))
    options.times.write_text(json.dumps(times))

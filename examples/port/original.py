"""distilgpt2 in PyTorch: one forward and one backward pass.

python original.py [--model NAME_OR_FOLDER] [--steps N]
"""

import torch
from inputs import parse_arguments, read_tokens
from transformers import GPT2LMHeadModel

arguments = parse_arguments()
# Written out, as the port's is, so that their scores are compared too.
model = GPT2LMHeadModel.from_pretrained(arguments.model, attn_implementation="eager").eval()
for step in range(arguments.steps):
    tokens = torch.from_numpy(read_tokens(arguments.model, step))
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    print(f"loss {loss.item():.6f}")

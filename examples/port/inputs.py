"""What the original and the port share: their flags, the model's files and the text."""

import argparse
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

TEXT = """A matrix product looks like the simplest thing that a computer can be asked to do, and yet
two libraries seldom agree on its last bits. When a model is moved from one framework to another,
those small differences hide the large ones: a weight that was not transposed, or a missing bias."""


def parse_arguments():
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name, or a folder")
    parser.add_argument("--steps", type=int, default=1)
    return parser.parse_args()


def model_file(model, name):
    return str(Path(model, name)) if Path(model).is_dir() else hf_hub_download(model, name)


def read_tokens(model, step):
    """Two rows of 16 tokens, from further into the text at each step."""
    tokens = Tokenizer.from_file(model_file(model, "tokenizer.json")).encode(TEXT).ids
    return np.roll(tokens, -step)[:32].reshape(2, 16)

"""Small networks to trace, and what their alignment says."""

import copy

import torch
from torch import nn

from parity.report.align import summarize_alignment


class Function(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def network():
    return nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 32))


def replaced(model, **layers):
    other = copy.deepcopy(model)
    for name, layer in layers.items():
        other[int(name[1:])] = layer
    return other


def place(alignment):
    return alignment.first[["step", "phase", "layer_b", "value"]].tolist()


def blamed(alignment):
    return alignment.layers.query("origin == 'layer'")["layer_b"].tolist()


def said(alignment):
    summary = summarize_alignment(alignment)
    return " ".join([*summary.conclusion, *summary.context, summary.command])


X = torch.randn(24, 32, generator=torch.Generator().manual_seed(1))

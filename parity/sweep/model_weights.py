"""Finds the linear layers of a built model, by how each module stores its weights."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from parity.sweep.layer import Layer
from parity.sweep.model_build import Built, CannotBuild

_NOT_MATMULS = (nn.Embedding, nn.EmbeddingBag, nn.modules.conv._ConvNd, nn.LayerNorm)
# What modules and configs call the number of experts that each token goes to.
_CHOSEN = ("top_k", "num_experts_per_tok", "top_k_experts", "moe_top_k", "moe_topk", "moe_k")
_NAMES_SHOWN = 4


def read_layers(built: Built) -> tuple[list[Layer], list[str]]:
    """The layers, and notes on what was left out."""
    layers: list[Layer] = []
    unread: dict[str, None] = {}  # a set that keeps its order
    for path, module in _walk(built, "", built.model):
        matrices = {name: p.shape for name, p in module.named_parameters(recurse=False)}
        matrices = {n: s for n, s in matrices.items() if len(s) > 1 and not n.endswith("bias")}
        if not matrices or isinstance(module, _NOT_MATMULS):
            continue
        found = list(_layers(module, matrices, built.config))
        share, parts = _share(built, path), [x for x in path.split(".") if not x.isdigit()]
        for layer in (each for each in found if each.inputs * each.outputs):
            layers.append(
                replace(layer, share=share, name=".".join([*parts, layer.name]).strip("."))
            )
        if not found:
            unread |= {f"{path.rpartition('.')[2]}.{name}".lstrip("."): None for name in matrices}
    if not layers:
        raise CannotBuild(f"transformers' {type(built.model).__name__} has no linear layer")
    notes = ["only the text model's layers were taken."] if built.is_nested else []
    if unread:
        names = ", ".join([*unread][:_NAMES_SHOWN]) + (
            ", ..." if len(unread) > _NAMES_SHOWN else ""
        )
        notes.append(f"these weights are in no linear layer, and give no case: {names}.")
    return layers, notes


def _walk(built: Built, path: str, module: Any, is_text: bool = True) -> Iterator[tuple[str, Any]]:
    """Each module of the text model."""
    if built.is_nested and isinstance(module, PreTrainedModel):
        is_text = isinstance(module.config, type(built.config))
    if is_text or module is built.model.get_output_embeddings():
        yield path, module
    for name, child in module.named_children():
        yield from _walk(built, f"{path}.{name}".lstrip("."), child, is_text)


def _share(built: Built, path: str) -> tuple[int, int]:
    """The fraction of the tokens that this module sees: all, unless it is or lies in an expert."""
    lineage = [built.model]
    for name in filter(None, path.split(".")):
        lineage.append(lineage[-1].get_submodule(name))
        if experts := _expert_count(name, lineage[-1]):
            # The number chosen is kept near the experts, as by their router, or in the config.
            near = [each for block in reversed(lineage[-3:]) for each in block.modules()]
            values = (getattr(each, key, 0) for each in (*near, built.config) for key in _CHOSEN)
            chosen = next((value for value in values if isinstance(value, int) and value > 0), 1)
            return min(chosen, experts), experts
    return 1, 1


def _expert_count(name: str, module: Any) -> int:
    """How many experts this module holds, as a list or in weights of its own. Else 0."""
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        children = module.children() if name == "experts" else ()
        return sum(bool(list(child.parameters())) for child in children)  # one may be a dropout
    ranks = {weight.ndim for weight in module.parameters(recurse=False)}
    key = "num_experts" if 3 in ranks else "moe_num_experts"
    return int(getattr(module, key, 0)) if ranks and not _is_router(module) else 0


def _layers(module: Any, matrices: dict[str, Any], config: Any) -> Iterator[Layer]:
    """Yields nothing for weights that are stored in none of the known ways."""
    shapes = list(matrices.values())
    has_bias = isinstance(getattr(module, "bias", None), nn.Parameter)
    hidden = getattr(config, "hidden_size", None)
    if isinstance(module, Conv1D):  # a linear layer that stores its weight as inputs x outputs
        inputs, outputs = module.weight.shape
        yield Layer(inputs, outputs, has_bias, "nn")
    elif isinstance(module, nn.Linear) or (
        _is_router(module) and len(matrices.get("weight", ())) == 2
    ):
        outputs, inputs = module.weight.shape
        yield Layer(inputs, outputs, has_bias)
    elif isinstance(module, nn.MultiheadAttention):
        for name, (n, k) in matrices.items():
            yield Layer(k, n, module.in_proj_bias is not None, name=name)
    elif all(len(shape) == 3 and shape[0] == getattr(module, "num_experts", 0) for shape in shapes):
        # Where the module does not say which side is the input, the hidden size shows it: that
        # goes into the first weight, and comes out of the last.
        first, last = shapes[0], shapes[-1]
        inputs_first = first[1] == last[2] == hidden and not first[2] == last[1] == hidden
        inputs_first = getattr(module, "is_transposed", inputs_first)
        for name, (_, rows, columns) in matrices.items():
            bias = isinstance(getattr(module, f"{name}_bias", None), nn.Parameter)
            sides = (rows, columns) if inputs_first else (columns, rows)
            yield Layer(*sides, bias, "nn" if inputs_first else "nt", name=name)
    elif experts := getattr(module, "moe_num_experts", 0):
        # The experts lie one below another, each as width x hidden, in the last weight too.
        rows, columns = shapes[0]
        yield Layer(columns, rows // experts, name="up")
        yield Layer(rows // experts, columns, layout="nn", name="down")


def _is_router(module: Any) -> bool:
    """A module that scores the experts multiplies by its own weight, as a linear layer would."""
    name = type(module).__name__
    return name.endswith(("Router", "Gate"))

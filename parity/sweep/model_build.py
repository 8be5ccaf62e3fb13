"""Builds a model with transformers on the meta device, where weights have shapes and no memory."""

import itertools
import json
import logging
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
import transformers
from torch.nn.modules.module import register_module_module_registration_hook

from parity.core.values import plain_characters

MAX_MODULES = 200_000
# The kinds of whole model, in order of preference, for a file that names no class.
_WITH_HEADS = (
    transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING,
    transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    transformers.MODEL_FOR_MASKED_LM_MAPPING,
    transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
)
# These keys can name code to download, or need a library. None changes a layer's shape.
_IGNORED = ("auto_map", "quantization_config", "dtype", "torch_dtype")
_IMPLEMENTATIONS = ("attn_implementation", "experts_implementation")


class CannotBuild(Exception):
    """Its text is a clause that gives the reason."""


@dataclass(frozen=True, slots=True)
class Built:
    model: Any
    config: Any  # of the text model, where the file nests one
    is_nested: bool


def build(candidates: Iterable[dict[str, Any]]) -> Built:
    """The first of these readings of a file that transformers can build with its own code."""
    reasons, types = [], {name.lower(): name for name in transformers.CONFIG_MAPPING}
    for keys in candidates:
        model_type = keys.get("model_type")
        if not isinstance(model_type, str):
            reasons.append("it has no `model_type`")
        elif not (known := types.get(plain_characters(model_type).lower())):
            version = transformers.__version__
            reasons.append(f"transformers {version} does not know the type {model_type[:40]!r}")
        else:
            try:
                with _contained():
                    return _build(_config(known, keys | {"model_type": known}))
            except Exception as error:  # each family checks its keys in its own way
                said = " ".join(str(error).split())[:200].rstrip(".")
                reasons.append(f"transformers cannot build it ({type(error).__name__}: {said})")
    raise CannotBuild(reasons[0])


def _config(model_type: str, keys: dict[str, Any]) -> Any:
    # Through a file, since only that reader knows how transformers spells an infinity in JSON.
    with tempfile.NamedTemporaryFile("w") as file:
        json.dump(_plain(keys), file)
        file.flush()
        return transformers.CONFIG_MAPPING[model_type].from_json_file(file.name)


def _build(config: Any) -> Built:
    text = getattr(config, "text_config", None)
    if not isinstance(text, transformers.PreTrainedConfig):
        return Built(_instance(config), config, is_nested=False)
    # Alone where it can be, since a vision or audio model may need further libraries.
    alone = any(type(text) in mapping for mapping in _WITH_HEADS)
    return Built(_instance(text if alone else config), text, is_nested=True)


def _instance(config: Any) -> Any:
    named = [getattr(transformers, name, None) for name in config.architectures or ()]
    classes: list[Any] = [
        each for each in named if getattr(each, "config_class", None) is type(config)
    ]
    for mapping in (*_WITH_HEADS, transformers.MODEL_MAPPING):
        classes += [mapping[type(config)]] if type(config) in mapping else []
    if not classes:
        raise LookupError(f"no model goes with {type(config).__name__}")
    config._attn_implementation = config._experts_implementation = "eager"
    return classes[0](config)


def _plain(keys: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _plain(value) if isinstance(value, dict) else value
        for key, value in keys.items()
        if key not in _IGNORED and not any(word in key for word in _IMPLEMENTATIONS)
    }


@contextmanager
def _contained() -> Iterator[None]:
    """Offline, quiet and of bounded size. The caller's own settings come back afterwards."""
    modules = itertools.count()

    def count(*_: object) -> None:
        if next(modules) > MAX_MODULES:
            raise OverflowError(f"it has more than {MAX_MODULES:,} modules")

    silenced = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with (
            # Merely importing some families would download attention kernels.
            patch("huggingface_hub.constants.HF_HUB_OFFLINE", True),
            register_module_module_registration_hook(count),
            warnings.catch_warnings(),
            torch.device("meta"),
        ):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(silenced)

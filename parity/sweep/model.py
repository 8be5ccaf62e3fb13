"""The linear layers of a model, from its Hugging Face config.json."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from parity.core.errors import InputError
from parity.core.formats import OPERAND_FORMATS, Format, parse_format
from parity.sweep.files import read_bytes
from parity.sweep.layer import Layer
from parity.sweep.model_keys import GeneralKeys

MAX_BYTES = 4 * 2**20
# By the key's name. transformers makes lists of some of these lengths as it reads a config.
_LIMITS = {
    re.compile(r"(layers?|_blocks|depths?)$"): 2**10,
    re.compile(r"(_experts|heads?)$"): 2**16,
    re.compile(r"(num_labels|hidden_size|d_model|n_embd|_dim|_rank)$"): 2**20,
    re.compile(r"(vocab_size|intermediate_size|n_inner|d_ff)$"): 2**24,
}
_SIZE = re.compile(r"^(n|num|d)_|(size|dim|rank|heads?|layers?|experts|embeddings|window)$")


@cache
def shipped_models() -> dict[str, dict[str, Any]]:
    return dict(yaml.safe_load(Path(__file__).with_name("models.yaml").read_text()))


def shipped_model(text: str) -> str | None:
    """The name as it is listed, or None."""
    names = {name.lower(): name for name in shipped_models()}
    return names.get(text.strip().lower())


class Model:
    def __init__(self, source: Path | str) -> None:
        """From a config.json, or by the name of a shipped model."""
        self.path = Path(source)
        self.outer = _read_json(source) if isinstance(source, Path) else shipped_models()[source]
        self._check_limits()
        nested = self.outer.get("text_config")
        self.keys: dict[str, Any] = nested if isinstance(nested, dict) else self.outer

    def dtype(self) -> Format:
        names = [
            keys.get(key) for keys in (self.keys, self.outer) for key in ("dtype", "torch_dtype")
        ]
        name = str(next(filter(None, names), "float32"))
        with suppress(InputError):
            if (format := parse_format(name)).name in OPERAND_FORMATS:
                return format
        raise InputError(
            f"{self.path}: its dtype {name[:40]!r} is not audited. Add `dtype` to the sweep."
        )

    def layers(self) -> tuple[list[Layer], list[str]]:
        """Each distinct layer, and notes on what was guessed or left out."""
        # These import torch and transformers, which takes seconds.
        from parity.sweep.model_build import CannotBuild, build
        from parity.sweep.model_weights import read_layers

        try:
            layers, notes = read_layers(build(self._candidates()))
        except CannotBuild as why:
            layers, notes = self._guess(str(why))
        return _distinct(layers), [f"{self.path}: {note}" for note in notes]

    def _candidates(self) -> Iterator[dict[str, Any]]:
        yield self.outer
        if self.keys is not self.outer:  # a wrapper with its own code may hold a known text model
            yield self.keys
        if "n_embd" in self.keys:  # GPT-2's first files are older than `model_type`
            yield {"model_type": "gpt2", **self.keys}

    def _guess(self, why: str) -> tuple[list[Layer], list[str]]:
        try:
            layers = GeneralKeys(self.path, self.keys).layers()
        except InputError as error:
            raise InputError(f"{error} Its keys were read because {why}.") from None
        return layers, [
            f"{why}, so its shapes were guessed from the usual keys. Fused layers, biases and "
            "unusual layers may be missed."
        ]

    def _check_limits(self) -> None:
        objects = [self.outer]
        while objects:
            for key, value in objects.pop().items():
                if isinstance(value, dict):
                    objects.append(value)
                sizes = value if isinstance(value, list) and key.endswith("depths") else [value]
                largest = max((each for each in sizes if isinstance(each, int)), default=0)
                for name, limit in _LIMITS.items():
                    if largest > limit and name.search(key):
                        raise InputError(
                            f"{self.path}: `{key[:40]}` is past the limit of {limit:,}. Lower it."
                        )


def _distinct(layers: list[Layer]) -> list[Layer]:
    """Layers that are alike become one, named by the shortest ends that tell their paths apart."""
    paths: dict[Layer, dict[str, None]] = defaultdict(dict)
    for layer in layers:
        paths[layer][layer.name] = None

    def shortest(path: str, own: Layer) -> str:
        others = [f".{each}" for layer in paths if layer != own for each in paths[layer]]
        parts = path.split(".")
        ends = (".".join(parts[start:]) for start in reversed(range(len(parts))))
        return next((x for x in ends if not any(y.endswith(f".{x}") for y in others)), path)

    return [
        replace(layer, name=", ".join(dict.fromkeys(shortest(path, layer) for path in own)))
        for layer, own in paths.items()
    ]


def _tidied(keys: dict[str, Any]) -> dict[str, Any]:
    """A script may write a size as `2048.0`, which transformers would refuse."""
    for key, value in keys.items():
        if isinstance(value, float) and value.is_integer() and _SIZE.search(key):
            keys[key] = int(value)
    return keys


def _read_json(path: Path) -> dict[str, Any]:
    data = read_bytes(path, MAX_BYTES)
    try:
        keys = json.loads(data, object_hook=_tidied)
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}). Use the model's own file.") from None
    if not isinstance(keys, dict):
        raise InputError(f"{path} holds no JSON object. Use the model's own config.json.")
    return keys

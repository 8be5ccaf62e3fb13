"""The linear layers of a transformer, from its Hugging Face config.json."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from parity.core.errors import InputError
from parity.core.formats import Format, parse_format
from parity.sweep.axes import Settings
from parity.sweep.files import read_bytes

MAX_BYTES = 4 * 2**20
MAX_SIZE = 2**31

# What a config.json leaves to the model's code, by `model_type`.
_FUSED_QKV = ("gpt2", "gpt_bigcode", "gpt_neox", "bloom", "falcon", "phi3")
_FUSED_GATE = ("phi3",)
_FOUR_TIMES_WIDER = ("gpt2", "gpt_bigcode", "gptj", "gpt_neo", "bloom", "falcon")
_IN_OUT_WEIGHTS = ("gpt2",)  # Conv1D, where the others have nn.Linear
_ENCODERS = ("bert", "roberta", "xlm-roberta", "distilbert", "electra", "ernie", "vit")
_BIASED = (*_ENCODERS, "gpt2", "gpt_bigcode", "gpt_neox", "bloom", "opt", "bart", "phi", "whisper")
_BIASED_HEAD = (*_ENCODERS, "phi", "gptj")
_BIASED_QKV = ("qwen2", "qwen2_moe", "qwen2_vl", "qwen2_5_vl")

_HIDDEN = ("hidden_size", "n_embd", "n_embed", "d_model", "dim")
_HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "encoder_attention_heads")
_WIDTH = ("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size", "d_ff", "hidden_dim")
_EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")


@dataclass(frozen=True, slots=True)
class Layer:
    inputs: int
    outputs: int
    bias: bool = False
    layout: str = "nt"
    share: tuple[int, int] = (1, 1)  # the fraction of the tokens that it sees

    def settings(self, tokens: int) -> Settings:
        rows = -(-tokens * self.share[0] // self.share[1])
        shape = {"m": rows, "n": self.outputs, "k": self.inputs}
        return {"op": "linear", **shape, "bias": self.bias, "layout": self.layout}


class Model:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.outer = _read_json(path)
        nested = self.outer.get("text_config")
        self.keys: dict[str, Any] = nested if isinstance(nested, dict) else self.outer
        family = self.keys.get("model_type", "gpt2" if "n_embd" in self.keys else "")
        self.family = str(family).removesuffix("_text")
        self.hidden = self._size(*_HIDDEN)

    def dtype(self) -> Format:
        names = [
            keys.get(key) for keys in (self.keys, self.outer) for key in ("dtype", "torch_dtype")
        ]
        name = str(next(filter(None, names), "float32"))
        try:
            return parse_format(name)
        except InputError:
            raise InputError(
                f"{self.path}: its dtype {name[:40]!r} is not audited. Add `dtype` to the sweep."
            ) from None

    def layers(self) -> list[Layer]:
        layers = [*self._attention(), *self._feed_forward()]
        if vocabulary := self._optional("vocab_size"):
            layers.append(Layer(self.hidden, vocabulary, bias=self.family in _BIASED_HEAD))
        return list(dict.fromkeys(layers))

    def _attention(self) -> Iterator[Layer]:
        heads = self._size(*_HEADS)
        if self._optional("kv_lora_rank"):
            yield from self._latent_attention(heads)
            return
        head = self._optional("head_dim", "d_kv")
        if not head and self.hidden % heads:
            raise InputError(
                f"{self.path}: {heads} heads do not divide a hidden size of {self.hidden}. "
                "Add `head_dim` to the file."
            )
        head = head or self.hidden // heads
        kv_heads = self._optional("num_key_value_heads", "num_kv_heads") or heads
        if self.keys.get("multi_query") and not self.keys.get("new_decoder_architecture"):
            kv_heads = 1
        queries, keys = heads * head, kv_heads * head
        bias = self._bias("attention_bias")
        for outputs in [queries + 2 * keys] if self.family in _FUSED_QKV else [queries, keys]:
            yield Layer(self.hidden, outputs, bias or self.family in _BIASED_QKV, self._layout)
        yield Layer(queries, self.hidden, bias, self._layout)

    def _latent_attention(self, heads: int) -> Iterator[Layer]:
        """DeepSeek's: queries, keys and values pass through narrow layers."""
        plain, rotary = self._size("qk_nope_head_dim"), self._size("qk_rope_head_dim")
        value, rank = self._size("v_head_dim"), self._size("kv_lora_rank")
        if query_rank := self._optional("q_lora_rank"):
            yield Layer(self.hidden, query_rank)
        yield Layer(query_rank or self.hidden, heads * (plain + rotary))
        yield Layer(self.hidden, rank + rotary)
        yield Layer(rank, heads * (plain + value))
        yield Layer(heads * value, self.hidden)

    def _feed_forward(self) -> Iterator[Layer]:
        experts = self._optional(*_EXPERTS)
        if experts < 2:
            yield from self._mlp(self._width())
            return
        width = self._optional("moe_intermediate_size") or self._width()
        yield Layer(self.hidden, experts)  # the router
        yield from self._mlp(width, share=(self._size("num_experts_per_tok", "moe_k"), experts))
        if shared := self._optional("shared_expert_intermediate_size"):
            yield from self._mlp(shared)
            yield Layer(self.hidden, 1)  # its gate
        if shared := self._optional("n_shared_experts", "moe_num_shared_experts"):
            yield from self._mlp(shared * width)
        dense_layers = ("first_k_dense_replace", "mlp_only_layers", "moe_layer_start_index")
        if any(map(self.keys.get, dense_layers)) or self._optional("decoder_sparse_step") > 1:
            yield from self._mlp(self._width())

    def _mlp(self, width: int, share: tuple[int, int] = (1, 1)) -> Iterator[Layer]:
        bias = self._bias("mlp_bias")
        up = width * (2 if self.family in _FUSED_GATE else 1)
        yield Layer(self.hidden, up, bias, self._layout, share)
        yield Layer(width, self.hidden, bias, self._layout, share)

    def _width(self) -> int:
        if self.family in _FOUR_TIMES_WIDER:
            return self._optional(*_WIDTH) or 4 * self.hidden
        return self._size(*_WIDTH, "encoder_ffn_dim")

    @property
    def _layout(self) -> str:
        return "nn" if self.family in _IN_OUT_WEIGHTS else "nt"

    def _bias(self, key: str) -> bool:
        return bool(self.keys.get(key, self.keys.get("use_bias", self.family in _BIASED)))

    def _size(self, *names: str) -> int:
        if size := self._optional(*names):
            return size
        raise InputError(
            f"{self.path}: `{names[0]}` is missing or 0. Add it, or list the model's `shapes`."
        )

    def _optional(self, *names: str) -> int:
        """The first of these keys that has a value, else 0."""
        for name in names:
            if (value := self.keys.get(name)) is None:
                continue
            if type(value) not in (int, float) or not 0 <= value <= MAX_SIZE or value % 1:
                raise InputError(
                    f"{self.path}: `{name}` is {repr(value)[:40]}. "
                    "Make it one whole number, from 0 to 2^31, without quotes."
                )
            return int(value)
        return 0


def _read_json(path: Path) -> dict[str, Any]:
    data = read_bytes(path, MAX_BYTES)
    try:
        keys = json.loads(data)
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}). Use the model's own file.") from None
    if not isinstance(keys, dict):
        raise InputError(f"{path} holds no JSON object. Use the model's own config.json.")
    return keys

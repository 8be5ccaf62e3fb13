"""A transformer's linear layers, guessed from the keys that most config.json files share.

This serves only the files that `transformers` cannot build.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from parity.core.errors import InputError
from parity.sweep.layer import Layer

MAX_SIZE = 2**31

_HIDDEN = ("hidden_size", "n_embd", "n_embed", "d_model", "dim")
_HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "encoder_attention_heads")
_WIDTH = ("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size", "d_ff", "hidden_dim")
_EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")


class GeneralKeys:
    def __init__(self, path: Path, keys: dict[str, Any]) -> None:
        self.path, self.keys = path, keys
        self.hidden = self._size(*_HIDDEN)

    def layers(self) -> list[Layer]:
        layers = [*self._attention(), *self._feed_forward()]
        if vocabulary := self._optional("vocab_size"):
            layers.append(Layer(self.hidden, vocabulary, name="lm_head"))
        return layers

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
        for name, outputs in {"q_proj": queries, "k_proj": keys, "v_proj": keys}.items():
            yield Layer(self.hidden, outputs, bias, name=name)
        yield Layer(queries, self.hidden, bias, name="o_proj")

    def _latent_attention(self, heads: int) -> Iterator[Layer]:
        """DeepSeek's: queries, keys and values pass through narrow layers."""
        plain, rotary = self._size("qk_nope_head_dim"), self._size("qk_rope_head_dim")
        value, rank = self._size("v_head_dim"), self._size("kv_lora_rank")
        if query_rank := self._optional("q_lora_rank"):
            yield Layer(self.hidden, query_rank, name="q_a_proj")
        yield Layer(query_rank or self.hidden, heads * (plain + rotary), name="q_proj")
        yield Layer(self.hidden, rank + rotary, name="kv_a_proj")
        yield Layer(rank, heads * (plain + value), name="kv_b_proj")
        yield Layer(heads * value, self.hidden, name="o_proj")

    def _feed_forward(self) -> Iterator[Layer]:
        experts = self._optional(*_EXPERTS)
        if experts < 2:
            yield from self._mlp(self._width())
            return
        width = self._optional("moe_intermediate_size") or self._width()
        yield Layer(self.hidden, experts, name="router")
        chosen = self._size("num_experts_per_tok", "moe_k")
        yield from self._mlp(width, "experts", (chosen, experts))
        if shared := self._optional("shared_expert_intermediate_size"):
            yield from self._mlp(shared, "shared_expert")
            yield Layer(self.hidden, 1, name="shared_expert_gate")
        if shared := self._optional("n_shared_experts", "moe_num_shared_experts"):
            yield from self._mlp(shared * width, "shared_experts")
        dense_layers = ("first_k_dense_replace", "mlp_only_layers", "moe_layer_start_index")
        if any(map(self.keys.get, dense_layers)) or self._optional("decoder_sparse_step") > 1:
            yield from self._mlp(self._width())

    def _mlp(
        self, width: int, owner: str = "mlp", share: tuple[int, int] = (1, 1)
    ) -> Iterator[Layer]:
        bias = self._bias("mlp_bias")
        yield Layer(self.hidden, width, bias, share=share, name=f"{owner}.up_proj")
        yield Layer(width, self.hidden, bias, share=share, name=f"{owner}.down_proj")

    def _width(self) -> int:
        return self._size(*_WIDTH, "encoder_ffn_dim")

    def _bias(self, key: str) -> bool:
        return bool(self.keys.get(key, self.keys.get("use_bias")))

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

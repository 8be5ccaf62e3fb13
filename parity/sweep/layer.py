"""A linear layer of a model, however its shape was found."""

from dataclasses import dataclass, field

from parity.ops.op import Settings


@dataclass(frozen=True, slots=True)
class Layer:
    inputs: int
    outputs: int
    bias: bool = False
    layout: str = "nt"
    share: tuple[int, int] = (1, 1)  # the fraction of the tokens that it sees
    name: str = field(default="", compare=False)  # of all the model's layers that are like it

    def settings(self, tokens: int) -> Settings:
        rows = -(-tokens * self.share[0] // self.share[1])
        shape = {"m": rows, "n": self.outputs, "k": self.inputs}
        return {"op": "linear", **shape, "bias": self.bias, "layout": self.layout}

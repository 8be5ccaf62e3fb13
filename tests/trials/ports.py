"""The example port with faults planted in it, as edits to its source.

    python ports.py FOLDER MODEL NAME...

traces each named version into FOLDER/NAME. One process does them all, since imports cost seconds.
"""

import sys
from pathlib import Path
from typing import NamedTuple

EXAMPLE = Path(__file__).parents[2] / "examples/port"


class Version(NamedTuple):
    old: str = ""
    new: str = ""
    origin: str = ""  # of the first fault
    layer: str = ""  # the port's, at the first call that can show it
    script: str = "port.py"
    after_loading: str = ""  # a line that changes `model`


def after_loading(line, origin, layer):
    return Version(origin=origin, layer=layer, after_loading=line)


def converted(name, expression, layer):
    line = f"    weights['{name}'] = (lambda w: {expression})(weights['{name}']).copy()\n"
    return Version("    model = GPT2(", f"{line}    model = GPT2(", "weights", layer)


ATTENTION = "blocks.0.attention"
FAULTS = {
    "not transposed": converted("blocks.1.attention.k.weight", "w.T", "blocks.1.attention.k"),
    "no bias": after_loading("model.blocks[1].up.bias = None", "arguments", "blocks.1.up"),
    "other GELU": Version("approximate=True", "approximate=False", "between", "blocks.0.down"),
    "epsilon": after_loading("model.blocks[0].norm1._epsilon = 1e-6", "between", f"{ATTENTION}.q"),
    "no scale": Version(
        " / (width // self.heads) ** 0.5", "", "between", "blocks.{each}.attention"
    ),
    "dropout on": Version("model.eval()", "model.train()", "between", "blocks.0.up"),
}
# More mistakes that ports are known for. They were chosen after the rules, as a check on them.
MORE_FAULTS = {
    "mask off by one": Version("diagonal=1", "diagonal=2", "between", ATTENTION),
    "positions from 1": Version(
        "arange(tokens.shape[1])", "arange(tokens.shape[1]) + 1", "between", f"{ATTENTION}.q"
    ),
    "heads not merged back": Version(
        "mixed.transpose([0, 2, 1, 3])", "mixed", "between", f"{ATTENTION}.out"
    ),
    "checkpoint in fp16": converted(
        "blocks.1.down.weight", "w.astype('float16').astype('float32')", "blocks.1.down"
    ),
    "K detached in part": Version(
        "matmul(q, k,",
        "matmul(q, k / 2 + k.detach() / 2,",
        "between",
        "blocks.{last}.attention.k",
    ),
}
# Five that were written down without a look at the rules.
BLIND_FAULTS = {
    "unbiased variance": after_loading(
        "norm = model.blocks[-1].norm2; norm.forward = lambda x: norm.bias + norm.weight * "
        "(x - x.mean(-1, True)) / (x.var(-1, keepdim=True) + 1e-5).sqrt()",
        "between",
        "blocks.{last}.up",
    ),
    "Q and K swapped": Version('zip("qkv"', 'zip("kqv"', "between", "blocks.{each}.attention"),
    "last block left out": Version("in self.blocks:", "in self.blocks[:-1]:", "between", ""),
    "loss over 32, not 30": Version("[:, 1:])", '[:, 1:], reduction="sum") / 32', "between", ""),
    "softmax in fp16": Version(
        "softmax(scores + mask)",
        "softmax(scores + mask).astype(getattr(self, 'format', x.dtype)).astype(x.dtype)",
        "between",
        "blocks.{last}.attention",
        after_loading="model.blocks[-1].attention.format = 'float16'",
    ),
}
VERSIONS = {
    "original": Version(script="original.py"),
    "healthy": Version(),
    "narrow layer": Version(
        "for step in",
        "layer = model.transformer.h[1].mlp.c_fc\n"
        "narrow = torch.autocast('cpu', torch.bfloat16)(layer.forward)\n"
        "layer.forward = lambda x: narrow(x).float()\n"
        "for step in",
        script="original.py",
    ),
    **FAULTS,
    **MORE_FAULTS,
    **BLIND_FAULTS,
}


def make_tiny_model(folder):
    """Random weights, large enough for each layer to matter."""
    import torch
    from inputs import TEXT
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import GPT2Config, GPT2LMHeadModel

    words = {word: number for number, word in enumerate(sorted(set(TEXT.split())))}
    tokenizer = Tokenizer(models.WordLevel(words))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    torch.manual_seed(0)
    sizes = {"n_embd": 32, "n_head": 4, "n_layer": 2, "n_positions": 32, "vocab_size": len(words)}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))


def trace_versions(folder, model, names):
    import parity

    for name in names:
        version = VERSIONS[name]
        source = (EXAMPLE / version.script).read_text()
        assert version.old in source, name
        source = source.replace(version.old, version.new, 1)
        source = source.replace("    for step in", f"    {version.after_loading}\n    for step in")
        sys.argv = [version.script, "--model", model]
        with parity.trace(folder / name, judge=False):
            exec(source, {"__name__": "__main__"})


if __name__ == "__main__":
    sys.path.insert(0, str(EXAMPLE))
    folder, model, *names = sys.argv[1:]
    if model == "tiny":
        make_tiny_model(Path(model := f"{folder}/tiny"))
    trace_versions(Path(folder), model, names)

"""What the verdict, the probe and the hunt are worth on attention.

    python benchmarks/attention.py alarms [--kernel flash] [--cases 2000] [--seed 0]
    python benchmarks/attention.py model FILE [--kernel flash]
    python benchmarks/attention.py tolerances
    python benchmarks/attention.py planted [--seconds 20] [--seed 0]
    python benchmarks/attention.py speed

`alarms` audits one of PyTorch's kernels, with the probe, on cases as a hunt draws them, and lists
all that do not pass. `model` judges it with no probe on each head of distilgpt2, whose tensors it
keeps in FILE. `tolerances` holds the planted faults to the usual tests, on ordinary inputs, and
`planted` hunts each. `speed` times the verdict on 32 heads of 4,096 x 4,096 x 128.
"""

import argparse
import math
import statistics
import time
from collections import Counter
from itertools import product, takewhile
from pathlib import Path
from random import Random

import attention_bugs as planted
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import parity
from parity.audit.auditor import auditing
from parity.backends import Job, find_target
from parity.backends.calls import source_of
from parity.core.config import ATTENTION_KERNELS, BackendSpec, Config
from parity.numerics.operands import make_operands
from parity.ops.attention import ATTENTION
from parity.ops.attention.case import FAMILIES
from parity.studies.hunt.guide import Guide
from parity.studies.hunt.space import Space
from parity.sweep import load_config

SDPA = torch.nn.functional.scaled_dot_product_attention
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
USUAL = {"op": "attention", "batch": 2, "heads": 4, "queries": 200, "keys": 200, "head_dim": 64}


def alarms(options):
    random, counts = Random(options.seed), Counter()
    guide = Guide(Space((), (), DEVICE, every_call=True, ops=[ATTENTION]), random)
    until = time.time() + (options.seconds or math.inf)

    def cases():
        while True:
            for each in guide.fresh(100):
                declines = each.case.mask not in ("", "causal") or each.case.dtype.size == 4
                if not (declines and (options.kernel, DEVICE) == ("flash", "cuda")):
                    yield each.case.changed(inputs=random.choice(("normal",) * 4 + FAMILIES))

    def goes_on(_):
        return counts.total() - counts["unsupported", ""] < options.cases and time.time() < until

    spec = BackendSpec(options.kernel, "torch", attention=options.kernel)
    config = Config("alarms", (), (spec,), pairs=(), seed=options.seed, cpu_budget=2**33)
    with auditing(config, find_target(None)) as auditor:
        for (row,), _ in auditor.audit_each(takewhile(goes_on, cases())):
            counts[row.verdict or row.status, row.evidence] += 1
            if row.failed or row.verdict == "reduced":
                print(row.case.name, row.detail, row.region, flush=True)
    print(options.kernel, dict(counts))


def record_model(path):
    """Q, K, V and the output's gradient in each layer, on 256 tokens of the licence."""
    import transformers

    name, seen = "distilbert/distilgpt2", []
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    text = " ".join((Path(__file__).parents[1] / "LICENSE").read_text().split())
    ids = torch.tensor([transformers.AutoTokenizer.from_pretrained(name)(text).input_ids[:256]])
    for block in model.transformer.h:
        block.attn.c_attn.register_forward_hook(lambda _, x, y: seen.append(y))
        block.attn.c_proj.register_forward_hook(lambda _, x, y: seen.append(x[0]))
    gradients = torch.autograd.grad(model(ids, labels=ids).loss * 1024, seen[1::2])
    layers = [torch.cat(each, 2) for each in zip(seen[::2], gradients, strict=True)]
    torch.save(torch.cat(layers).detach().half().unflatten(2, (4, 12, 64)), path)


def model(options):
    if not options.file.exists():
        record_model(options.file)
    layers, counts = torch.load(options.file).to(DEVICE), Counter()
    kernel = getattr(SDPBackend, ATTENTION_KERNELS[options.kernel][1])
    has_fp32 = DEVICE == "cpu" or options.kernel in ("efficient", "math")
    dtypes = (torch.bfloat16, torch.float16, *[torch.float32] * has_fp32)
    for layer, head, dtype in product(range(len(layers)), range(12), dtypes):
        *qkv, g = layers[layer, None, None, :, :, head].to(dtype).unbind(3)
        q, k, v = (each.contiguous().requires_grad_() for each in qkv)
        with sdpa_kernel(kernel):
            out = SDPA(q, k, v, is_causal=True)
        grads = torch.autograd.grad(out, (q, k, v), g.contiguous())
        try:
            parity.assert_attention(out, q, k, v, is_causal=True, grad_output=g, grads=grads)
            counts["passed"] += 1
        except AssertionError as error:
            counts["failed"] += 1
            print(layer, head, dtype, error, flush=True)
    print(options.kernel, dict(counts), "heads, each with its output and three gradients")


def called(function, job, dtype=None):
    """The output, and the keywords and tensors of the call."""
    names, seen = {"torch": torch}, {}
    for role, operand in job.case.roles.items():
        flat = job.buffers[role]
        flat = flat.to(dtype) if dtype and flat.is_floating_point() else flat
        names[role] = flat.as_strided(*operand.stored, operand.offset)

    def recording(q, k, v, **keywords):
        seen.update(keywords, q=q, k=k, v=v, result=function(q, k, v, **keywords))
        return seen["result"]

    source_of(job.case, BackendSpec("f", "python"), DEVICE).run(
        names := names | {"function": recording}
    )
    if grad := job.case.grad:
        seen |= {
            "grad_output": names["g"],
            "grads": [names["result"] if x == grad else None for x in "qkv"],
        }
    return names["result"].detach().double(), seen


def written_out(q, k, v, attn_mask=None, is_causal=False, scale=None, enable_gqa=False):
    """In the operands' format, as FlashAttention's tests take PyTorch's own error."""
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    scores = q * (scale or q.shape[3] ** -0.5) @ k.mT
    mask = torch.ones_like(scores, dtype=torch.bool).tril() if is_causal else attn_mask
    if mask is not None:
        scores = scores + mask if mask.is_floating_point() else scores.where(mask, -math.inf)
    return scores.softmax(-1) @ v


def tolerances(options):
    totals = Counter()
    for fault, changes in {**planted.FAULTS, "healthy": {}}.items():
        (case,) = load_config({"sweeps": [{**USUAL, "dtype": "bf16", **changes}]}).cases
        job = Job.of(case, make_operands(case, options.seed, DEVICE))
        got, call = called(getattr(planted, fault), job)
        exact, usual = called(SDPA, job, torch.float64)[0], called(written_out, job)[0]
        caught = {
            "allclose": not torch.allclose(got, exact, 1e-2, 1e-2),
            "FlashAttention's rule": not (got - exact).abs().max()
            <= 2 * (usual - exact).abs().max(),
            "assert_attention": False,
        }
        try:
            parity.assert_attention(**call, allow="reduced")
        except AssertionError:
            caught["assert_attention"] = True
        print(f"{fault:24}", *filter(caught.get, caught), sep="  ")
        totals.update(name for name in caught if caught[name] and fault in planted.FAULTS)
    print(f"Of {len(planted.FAULTS)} faults:", dict(totals))


def hunt_planted(options):
    found = 0
    for fault in (*planted.FAULTS, "healthy"):
        config = {"backends": {fault: {"function": f"{planted.__file__}:{fault}"}}}
        rows = parity.hunt(config, options.seconds or 20, options.seed, op="attention").results
        wrong = rows[rows["verdict"] == "wrong"]
        found += len(wrong) > 0 and fault in planted.FAULTS
        print(f"{fault:24}", *(wrong["case"] + ": " + wrong["detail"])[:3], sep="\n  ", flush=True)
    print(f"Found {found} of {len(planted.FAULTS)}.")


def speed(options):
    q, k, v = torch.randn(3, 1, 32, 4096, 128, device=DEVICE, dtype=torch.bfloat16)
    out, times = SDPA(q, k, v), []
    for _ in range(6):
        start = time.perf_counter()
        parity.assert_attention(out, q, k, v)
        times.append(time.perf_counter() - start)
    print(f"assert_attention: a median of {statistics.median(times[1:]):.3f} s")


if __name__ == "__main__":
    studies = {each.__name__: each for each in (alarms, model, tolerances, speed)}
    studies["planted"] = hunt_planted
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=studies)
    parser.add_argument("file", type=Path, nargs="?")
    parser.add_argument("--kernel", default="flash", choices=ATTENTION_KERNELS)
    parser.add_argument("--cases", type=int, default=2000)
    parser.add_argument("--seconds", type=float)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    studies[arguments.study](arguments)

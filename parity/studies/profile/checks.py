"""Does the twin, under the plan that cuBLAS logged, give the bits of the real call?"""

from collections.abc import Sequence
from functools import lru_cache

import torch

from parity.core.arch import Arch
from parity.core.case import Case
from parity.core.labels import Detail
from parity.core.plan import Plan
from parity.cublas.log import Observed
from parity.cublas.profile import NOT_REPRODUCED, RECORDED_WRONG, Check
from parity.kernel import twin
from parity.numerics.metrics import tensor_hash
from parity.numerics.product import Product
from parity.studies.profile.trials import Sampled
from parity.verdict.decision import judge

_faults: dict[tuple[Sampled, str], str] = {}  # by the samples' hash, which many cases share


def check_hash(
    case: Case, seen: Observed | None, sample_hash: str, arch: Arch, device: str = "cpu"
) -> Check:
    # An empty product never reaches cuBLAS, and has no order.
    plan = seen.plan if seen else None if case.multiply_adds else Plan()
    if plan and _twin_hash(Sampled.of(case), plan, arch, device) == sample_hash:
        return Check(sample_hash, plan)
    if seen is None:
        why = "cuBLAS logged no product for this call"
    elif plan is None:
        why = f"the order of cuBLAS's algorithm {seen.algorithm} is not known here"
    else:
        why = f"the twin's model of algorithm {seen.algorithm} gave other bits"
    return Check(sample_hash, why_not=Detail(NOT_REPRODUCED, why))


def check_samples(
    case: Case, seen: Observed | None, samples: Sequence[torch.Tensor], arch: Arch, device: str
) -> Check:
    """With the values at hand, a miss can also be judged."""
    check = check_hash(case, seen, tensor_hash(*samples), arch, device)
    if check.plan or seen is None:
        return check
    key = Sampled.of(case), check.sample_hash
    if key not in _faults:
        _faults[key] = _fault(key[0].products(device), samples)
    fault = _faults[key]
    return Check(check.sample_hash, why_not=Detail(RECORDED_WRONG, fault)) if fault else check


def _fault(products: Sequence[Product], samples: Sequence[torch.Tensor]) -> str:
    """The label of the first wrong sample, if there is one."""
    judgements = (judge(x, [sample])[0] for x, sample in zip(products, samples, strict=True))
    return next((str(x.detail.label) for x in judgements if x.verdict == "wrong"), "")


@lru_cache(maxsize=2**16)
def _twin_hash(sampled: Sampled, plan: Plan, arch: Arch, device: str) -> str:
    products = sampled.products(device)
    return tensor_hash(*(twin.gemm(product, plan, arch.tensor_core) for product in products))

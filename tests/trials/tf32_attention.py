"""An fp32 attention or its gradient, with the errors of PyTorch's efficient kernel on Hopper."""

from parity.numerics.tensors import cut_to_tf32


def _in_three_tf32_passes(a, b):
    """Each step of eight terms truncates the sum."""
    a_high, b_high = (cut_to_tf32(x.contiguous(), "zero") for x in (a, b))
    a_low, b_low = cut_to_tf32(a - a_high, "away"), cut_to_tf32(b - b_high, "away")
    total = 0
    for k in range(0, a.shape[-1], 8):
        for x, y in (a_low, b_high), (a_high, b_low), (a_high, b_high):
            exact = total + x[..., k : k + 8].double() @ y[..., k : k + 8, :].double()
            total = exact.float()
            total = total.nextafter(0 * total).where(total.abs() > exact.abs(), total)
    return total


def on_tensor_cores(problem):
    case, product = problem.case, _in_three_tf32_passes
    scores = problem.masked(product(problem.q, problem.k.mT) * case.factor)
    weights = (scores - scores.logsumexp(3, keepdim=True)).exp()
    if case.grad == "v":
        return product(weights.mT, problem.g)
    output = product(weights, problem.v)
    if not case.grad:
        return output
    total = (problem.g * output).sum(3, keepdim=True)
    slopes = weights * (product(problem.g, problem.v.mT) - total) * case.factor
    return product(slopes, problem.k) if case.grad == "q" else product(slopes.mT, problem.q)

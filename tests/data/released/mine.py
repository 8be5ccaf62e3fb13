import torch


def matmul(a, b, c=None, alpha=1, beta=1, out_dtype=None, out=None):
    if out_dtype:
        raise NotImplementedError
    result = a @ b if c is None else alpha * (a @ b) + beta * c
    return result if out is None else torch.add(result, 0, out=out)

"""The parity script that people write: NumPy inputs, three products, and maxima against fp64.

It is the baseline of benchmarks/audit.py. PyTorch makes all three products, each with its own
transfers, so that one environment is enough to run it.
"""

import numpy as np
import torch


def compare(m, n, k, dtype=torch.bfloat16):
    random = np.random.default_rng(0)
    a, b = (torch.from_numpy(random.standard_normal(s)).to(dtype) for s in ((m, k), (k, n)))
    results = [(a.cuda() @ b.cuda()).float().cpu().numpy() for _ in range(3)]
    reference = a.double().numpy() @ b.double().numpy()
    pairs = [(x, reference) for x in results]
    pairs += [(results[i], results[j]) for i, j in ((0, 1), (0, 2), (1, 2))]
    return [maxima(x, y) for x, y in pairs]


def maxima(x, y):
    error = np.abs(x - y)
    ulps = np.abs((x.view(np.int32) >> 16) - (y.astype(np.float32).view(np.int32) >> 16))
    return ulps.max(), error.max(), (error / np.maximum(np.abs(y), 1e-30)).max()


if __name__ == "__main__":
    print(*compare(4096, 4096, 4096), sep="\n")

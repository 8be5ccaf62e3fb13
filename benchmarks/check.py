"""`parity.check` and `parity.assert_matmul` once warm, beside the usual test with a tolerance."""

import statistics
import time
from functools import partial

import torch

import parity

CASES = {
    "cpu": [(64, torch.float32), (64, torch.bfloat16), (1024, torch.float32)],
    "cuda": [(64, torch.bfloat16), (4096, torch.bfloat16), (4096, torch.float32)],
}


def milliseconds(call):
    """The median of 21 calls. Each ends by reading its answer, so a GPU has finished."""
    call()
    times = []
    for _ in range(21):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def with_tolerance(result, a, b):
    torch.testing.assert_close(result.double(), a.double() @ b.double(), rtol=0.01, atol=0.01)


def main():
    torch.manual_seed(0)
    devices = {"cpu": f"CPU, {torch.get_num_threads()} threads"}
    if torch.cuda.is_available():
        devices["cuda"] = torch.cuda.get_device_name()
    print(f"{'Milliseconds':<26}{'check':>10}{'assert_matmul':>16}{'assert_close in fp64':>23}")
    for device, title in devices.items():
        print(title)
        for side, dtype in CASES[device]:
            a, b = torch.randn(2, side, side, device=device).to(dtype)
            result = a @ b
            check = milliseconds(partial(parity.check, a, b, {"result": result}))
            assertion = milliseconds(partial(parity.assert_matmul, result, a, b))
            usual = milliseconds(partial(with_tolerance, result, a, b))
            name = f"  {side}^3 {str(dtype).removeprefix('torch.')}"
            print(f"{name:<26}{check:>10.1f}{assertion:>16.1f}{usual:>23.1f}", flush=True)


if __name__ == "__main__":
    main()

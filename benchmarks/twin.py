"""The twin against `mmasim` (pip install mmasim), an independent simulator, on one core."""

import timeit

import torch
from mmasim.nv_ptx.sim import WGMMA

from parity.core.arch import ARCHS
from parity.core.arithmetic import arithmetic_of
from parity.core.formats import BF16, FP16, FP32, FP64
from parity.core.plan import Plan
from parity.kernel import twin
from parity.numerics.product import Product
from parity.numerics.tensors import bits, torch_dtype

HOPPER = ARCHS["sm90"].tensor_core


def random_product(m, n, k, dtype):
    a, b = (torch.randn(1, *shape).to(torch_dtype(dtype)) for shape in ((m, k), (k, n)))
    return Product(a, b, arithmetic_of(dtype).accumulator)


def seconds(call, number=1):
    call()
    return min(timeit.repeat(call, number=number, repeat=5)) / number


def twin_seconds(product, number=1):
    return seconds(lambda: twin.gemm(product, Plan(), HOPPER), number)


def simulate(product):
    instruction = WGMMA("Hopper", "m64n256k16.f32.bf16.bf16")
    sums = torch.zeros(product.shape[1:])
    for k in range(0, product.k, 16):
        sums = instruction(product.a[0, :, k : k + 16], product.b[0, k : k + 16], sums)
    return sums


def main():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print(f"One core, {torch.backends.cpu.get_cpu_capability()}; G multiply-adds a second")
    product, work = random_product(64, 256, 512, BF16), 64 * 256 * 512 / 1e9
    if not torch.equal(bits(twin.gemm(product, Plan(), HOPPER)[0]), bits(simulate(product))):
        raise SystemExit("The twin and mmasim give different bits.")
    ours, theirs = work / twin_seconds(product), work / seconds(lambda: simulate(product))
    print(f"64x256x512 bf16: twin {ours:.2f}, mmasim {theirs:.4f}, {ours / theirs:.0f}x, same bits")
    for dtype in BF16, FP16, FP32, FP64:
        rate = 512**3 / 1e9 / twin_seconds(random_product(512, 512, 512, dtype))
        print(f"512x512x512 {dtype}: twin {rate:.2f}")
    small = twin_seconds(random_product(16, 16, 64, BF16), number=1000)
    print(f"16x16x64 bf16: {small * 1e6:.1f} microseconds a call")


if __name__ == "__main__":
    main()

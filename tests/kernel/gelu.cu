// Holds the fp32 estimate of GELU against the fp64 value, for all 2^32 arguments.
#include "../../parity/kernel/csrc/bracket.cuh"

namespace parity {

// Leaves the number of misses, and the bits of one of them. With none, those bits are 1.
__global__ void try_every_argument(Activation activation, uint32_t* misses) {
  const uint32_t first = (blockIdx.x * blockDim.x + threadIdx.x) << 8;
  if (first == 0) atomicMax(misses + 1, 1);
  for (uint32_t i = 0; i < 256; ++i) {
    const float x = __uint_as_float(first + i), exact = activate(activation, x);
    const auto [inner, outer] = bracket_gelu(activation == Activation::gelu_tanh, x);
    const bool lies_between = fminf(inner, outer) <= exact && exact <= fmaxf(inner, outer);
    if (isnan(exact) ? isnan(outer) : lies_between && signbit(outer) == signbit(exact)) continue;
    atomicAdd(misses, 1);
    atomicMax(misses + 1, first + i);
  }
}

extern "C" void count_misses(int activation, uint32_t* misses) {
  try_every_argument<<<1 << 16, 256>>>(Activation(activation), misses);
}

}  // namespace parity

// A pass visits each element once and folds what it sees into a small summary. It is written once:
// cpu.cpp runs it on threads, and gpu.cu as a kernel.
#pragma once

#include "formats.h"

namespace parity {

struct Context {
  int64_t threads;
  void* stream;
  const char* error;  // set when the pass could not run
};

struct NoSummary {
  int unused = 0;
  HOST_DEVICE void merge(const NoSummary&) {}
};

// Counters that one CPU task or one CUDA block shares.
struct Histogram {
  uint32_t* bins;
  HOST_DEVICE void count(int bin) const {
#ifdef __CUDA_ARCH__
    atomicAdd(bins + bin, 1u);
#else
    ++bins[bin];
#endif
  }
};

struct Pass {
  using Summary = NoSummary;
  static constexpr int bins = 0;
  int64_t cost() const { return 1; }  // of one element, to decide whether threads pay
};

template <class P>
typename P::Summary run(Context& context, int64_t count, const P& pass, int64_t* bins = nullptr);

// The finaliser of SplitMix64. Operands and hashes in stored runs depend on it.
HOST_DEVICE uint64_t mix(uint64_t x) {
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
  x = (x ^ x >> 27) * 0x94D049BB133111EB;
  return x ^ x >> 31;
}

HOST_DEVICE uint64_t random_bits(uint64_t key, uint64_t counter) {
  return mix(key + (counter + 1) * 0x9E3779B97F4A7C15);
}

HOST_DEVICE bool finite(double x) { return fabs(x) <= 0x1.fffffffffffffp1023; }

template <class T>
HOST_DEVICE T larger(T x, T y) {
  return x > y ? x : y;
}

template <class T>
HOST_DEVICE T smaller(T x, T y) {
  return x < y ? x : y;
}

}  // namespace parity

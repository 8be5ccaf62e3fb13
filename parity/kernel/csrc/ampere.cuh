// PTX for the general tensor-core path: asynchronous copies, ldmatrix and mma.sync (sm80 onward).
#pragma once

#include "grid.cuh"

namespace parity {

DEVICE void copy_16_bytes_async(void* shared, const void* global) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(shared)),
               "l"(__cvta_generic_to_global(global))
               : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int Pending>
DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

// Four matrices of 8 rows by 16 bytes. Lane i points at row i % 8 of matrix i / 8.
DEVICE void load_matrices(uint32_t (&into)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(into[0]), "=r"(into[1]), "=r"(into[2]), "=r"(into[3])
               : "r"(shared_address(row))
               : "memory");
}

DEVICE void load_matrices_transposed(uint32_t (&into)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(into[0]), "=r"(into[1]), "=r"(into[2]), "=r"(into[3])
               : "r"(shared_address(row))
               : "memory");
}

// A 16 x 8 result over 32 bytes of k: a0, a1 and b0 hold the first half, the others the second.
// fp32 operands are read as TF32.
template <Format F>
DEVICE void mma(float (&d)[4], uint32_t a0, uint32_t a1, uint32_t a2, uint32_t a3, uint32_t b0,
                uint32_t b1) {
#define PARITY_MMA(shape, type)                                                \
  asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type ".f32 " \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                \
               : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1))
  if constexpr (F == Format::fp16) PARITY_MMA("m16n8k16", "f16");
  if constexpr (F == Format::bf16) PARITY_MMA("m16n8k16", "bf16");
  if constexpr (F == Format::fp32) PARITY_MMA("m16n8k8", "tf32");
#undef PARITY_MMA
}

// The same for int8. The sums wrap.
template <Format F>
DEVICE void mma(uint32_t (&d)[4], uint32_t a0, uint32_t a1, uint32_t a2, uint32_t a3, uint32_t b0,
                uint32_t b1) {
  static_assert(F == Format::int8);
  asm volatile(
      "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

// The same for fp64, on sm90. It is a chain of fused multiply-adds, in rising k. Each value has
// its low word in the first half of the registers, and its high word in the second.
template <Format F>
DEVICE void mma(double (&d)[4], uint32_t a0, uint32_t a1, uint32_t a2, uint32_t a3, uint32_t b0,
                uint32_t b1) {
  static_assert(F == Format::fp64);
  asm volatile(
      "mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 "
      "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+d"(d[0]), "+d"(d[1]), "+d"(d[2]), "+d"(d[3])
      : "d"(__hiloint2double(a2, a0)), "d"(__hiloint2double(a3, a1)),
        "d"(__hiloint2double(b1, b0)));
}

}  // namespace parity

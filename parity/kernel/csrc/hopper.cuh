// PTX for Hopper's data movement: mbarriers, clusters and TMA. Addresses are in shared memory.
#pragma once

#include "grid.cuh"

namespace parity {

// The shuffle tells the compiler that the whole warp agrees on it.
DEVICE int warp_index() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

// A whole warpgroup gives registers back, or waits to take those that another has given.
template <int PerThread>
DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(PerThread));
}
template <int PerThread>
DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(PerThread));
}

// Warpgroups 0 and 1 take turns, through hardware barriers 1 and 2.
DEVICE void wait_for_turn(uint32_t own) {
  asm volatile("bar.sync %0, 256;" ::"r"(1 + own) : "memory");
}
DEVICE void pass_turn(uint32_t own) {
  asm volatile("bar.arrive %0, 256;" ::"r"(2 - own) : "memory");
}

// True in one lane of a whole warp.
DEVICE bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

// Orders only what `publish_barriers` has released, which saves a fence across the whole GPU.
DEVICE void sync_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::
                   : "memory");
}

// Shows this thread's ordinary writes to TMA.
DEVICE void fence_for_tma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE void init_barrier(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

DEVICE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  fence_for_tma();
}

// At the same barrier in the cluster's block number `rank`.
DEVICE void arrive_at(uint32_t barrier, uint32_t rank) {
  asm volatile(
      "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
      "  mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(barrier),
      "r"(rank)
      : "memory");
}

DEVICE void arrive_expecting(uint32_t barrier, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

DEVICE void copy_float_async(uint32_t place, const float* global) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(place),
               "l"(__cvta_generic_to_global(global))
               : "memory");
}

// Arrives once this thread's asynchronous copies have landed, and does not wait for them.
DEVICE void arrive_after_copies(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

DEVICE void wait_for_all_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Whether the phase of this parity is over. A fresh barrier counts as having finished parity 1.
DEVICE bool try_wait(uint32_t barrier, uint32_t parity) {
  uint32_t over;
  asm volatile(
      "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
      "  selp.u32 %0, 1, 0, p; }"
      : "=r"(over)
      : "r"(barrier), "r"(parity)
      : "memory");
  return over;
}

DEVICE void wait(uint32_t barrier, uint32_t parity) {
  while (!try_wait(barrier, parity)) {}
}

// Turns a stall of some 20 seconds into a CUDA error.
DEVICE void wait_or_trap(uint32_t barrier, uint32_t parity) {
  if (try_wait(barrier, parity)) return;
  const long long began = clock64();
  while (!try_wait(barrier, parity)) {
    if (clock64() - began > 1ll << 35) __trap();
  }
}

DEVICE void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// What lies outside the tensor arrives as zeros, and counts toward the barrier's bytes.
DEVICE void load_box(uint32_t place, const CUtensorMap& map, int x, int y, int z,
                     uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(place),
      "l"(&map), "r"(x), "r"(y), "r"(z), "r"(barrier)
      : "memory");
}

// To the same place and barrier in both blocks of a cluster.
DEVICE void load_box_for_pair(uint32_t place, const CUtensorMap& map, int x, int y, int z,
                              uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(place),
      "l"(&map), "r"(x), "r"(y), "r"(z), "r"(barrier), "h"(uint16_t(0b11))
      : "memory");
}

// What lies outside the tensor is dropped.
DEVICE void store_box(uint32_t place, const CUtensorMap& map, int x, int y, int z) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%1, {%2, %3, %4}], [%0];"
      "cp.async.bulk.commit_group;" ::"r"(place),
      "l"(&map), "r"(x), "r"(y), "r"(z)
      : "memory");
}

// Until all but the last `Pending` of this thread's stores have read their boxes.
template <int Pending>
DEVICE void wait_for_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
}

// Four matrices of 8 rows by 16 bytes. Lane i points at row i % 8 of matrix i / 8.
DEVICE void store_matrices(uint32_t row, const uint32_t* from) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
               : "memory");
}

DEVICE void store_pair(uint32_t place, float first, float second) {
  asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(place), "f"(first), "f"(second) : "memory");
}

DEVICE float load_float(uint32_t place) {
  float value;
  asm volatile("ld.shared.f32 %0, [%1];" : "=f"(value) : "r"(place) : "memory");
  return value;
}

DEVICE float2 load_pair(uint32_t place) {
  float2 pair;
  asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];"
               : "=f"(pair.x), "=f"(pair.y)
               : "r"(place)
               : "memory");
  return pair;
}

DEVICE void store_half(uint32_t place, uint16_t bits) {
  asm volatile("st.shared.u16 [%0], %1;" ::"r"(place), "h"(bits) : "memory");
}

// It takes -0 to be less than +0.
DEVICE float max_or_nan(float x, float y) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

// Within one ULP.
DEVICE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// `narrow` for two neighbours at once.
template <Format F>
DEVICE uint32_t narrow_pair(float first, float second) {
  uint32_t pair;
  if constexpr (F == Format::fp16) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  }
  return pair;
}

}  // namespace parity

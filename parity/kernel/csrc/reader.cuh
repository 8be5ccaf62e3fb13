// Reads an operand of any strides and alignment, in runs of 16 bytes.
#pragma once

#include "grid.cuh"

namespace parity {

template <class T>
struct alignas(16) Run {
  static constexpr int length = 16 / sizeof(T);
  T values[length];
};

// One thread's share of each block of `Lines` (rows of A, or columns of B) by `Depth` values of k.
// Runs lie along whichever side is nearer to contiguous; "inner" is that side.
template <class T, int Lines, int Depth, int Threads>
class Reader {
 public:
  static constexpr int length = Run<T>::length;
  static constexpr int runs = Lines * Depth / length / Threads;
  static_assert(runs * length * Threads == Lines * Depth);
  static_assert(Threads % (Lines / length) == 0 && Threads % (Depth / length) == 0,
                "a thread's runs differ only in their outer index");

  DEVICE Reader(const Matrix& matrix, int64_t batch, int64_t line, int64_t all_lines, int64_t k)
      : matrix_(matrix),
        lines_(min(all_lines - line, int64_t(Lines))),
        along_k_(matrix.column_stride == 1 || matrix.column_stride < matrix.row_stride) {
    const T* corner = matrix.at<T>(batch, line, k);
    next_ = corner + outer(0) * outer_stride() + inner() * inner_stride();
    jump_ = (outer(1) - outer(0)) * outer_stride();
    plain_ = lines_ == Lines && inner_stride() == 1 && outer_stride() % length == 0;
  }

  DEVICE bool along_k() const { return along_k_; }
  DEVICE int inner() const {
    return (along_k() ? threadIdx.x % (Depth / length) : threadIdx.x % (Lines / length)) * length;
  }
  DEVICE int outer(int run) const {
    const unsigned index = threadIdx.x + run * Threads;
    return along_k() ? index / (Depth / length) : index / (Lines / length);
  }

  DEVICE const T* source(int run) const { return next_ + run * jump_; }
  DEVICE void advance(int depth) { next_ += depth * matrix_.column_stride; }

  // Whether every run of a full block can be moved by one instruction. It stays so while the
  // reader advances by full blocks.
  DEVICE bool plain() const { return plain_ && aligned(next_); }

  // The same for one run, in a block that has only `depth` values of k.
  DEVICE bool plain(int run, int depth) const {
    return count(run, depth) >= length && inner_stride() == 1 && aligned(source(run));
  }

  DEVICE Run<T> load(int run) const {
    uint4 words;
    asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "l"(source(run))
                 : "memory");
    return bit_cast<Run<T>>(words);
  }

  // Element by element. What lies outside the operand is not read.
  DEVICE Run<T> gather(int run, int depth, T padding) const {
    const int valid = count(run, depth);
    Run<T> gathered;
#pragma unroll
    for (int i = 0; i < length; ++i) {
      gathered.values[i] = i < valid ? source(run)[i * inner_stride()] : padding;
    }
    return gathered;
  }

 private:
  static DEVICE bool aligned(const T* pointer) { return uintptr_t(pointer) % 16 == 0; }

  DEVICE int64_t inner_stride() const {
    return along_k() ? matrix_.column_stride : matrix_.row_stride;
  }
  DEVICE int64_t outer_stride() const {
    return along_k() ? matrix_.row_stride : matrix_.column_stride;
  }
  DEVICE int count(int run, int depth) const {
    const int outers = along_k() ? lines_ : depth, inners = along_k() ? depth : lines_;
    return outer(run) < outers ? inners - inner() : 0;
  }

  const Matrix& matrix_;
  const int lines_;
  const bool along_k_;
  const T* next_;
  int64_t jump_;
  bool plain_;
};

}  // namespace parity

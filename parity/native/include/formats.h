// Number formats as raw bits, with conversions that give the same result on a CPU and a GPU.
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#ifdef __CUDACC__
#define HOST_DEVICE __host__ __device__ __forceinline__
#else
#define HOST_DEVICE inline __attribute__((always_inline))
#endif

namespace parity {

// `Format.code` in core/formats.py.
enum class Format : int32_t { fp64, fp32, fp16, bf16, e4m3, e5m2, int8, int32 };

template <class To, class From>
HOST_DEVICE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

HOST_DEVICE int bit_length(uint64_t x) {
#ifdef __CUDA_ARCH__
  return 64 - __clzll(x);
#else
  return x ? 64 - __builtin_clzll(x) : 0;
#endif
}

// For exponents of normal doubles.
HOST_DEVICE double power_of_two(int exponent) {
  return bit_cast<double>(uint64_t(exponent + 1023) << 52);
}

template <class Storage, int Precision, int MaxExponent>
struct Binary {
  using Bits = Storage;
  static constexpr int precision = Precision;
  static constexpr int max_exponent = MaxExponent;
  static constexpr int min_exponent = 1 - MaxExponent;
  static constexpr int least_exponent = min_exponent - Precision + 1;  // of a subnormal's last bit
  static constexpr Bits sign = Bits(1) << (8 * sizeof(Bits) - 1);
  static constexpr Bits infinity = Bits(2 * MaxExponent + 1) << (Precision - 1);
  static constexpr Bits nan = sign - 1;  // the one that NVIDIA's GPUs produce

  static HOST_DEVICE Bits magnitude(Bits x) { return x & (sign - 1); }
  static HOST_DEVICE bool is_nan(Bits x) { return magnitude(x) > infinity; }
  static HOST_DEVICE bool is_finite(Bits x) { return magnitude(x) < infinity; }
  static HOST_DEVICE Bits canonical(Bits x) { return is_nan(x) ? nan : x; }

  static HOST_DEVICE double widen(Bits x) {
    if constexpr (Precision == 53) {
      return bit_cast<double>(x);
    } else if constexpr (MaxExponent == 127) {
      return bit_cast<float>(uint32_t(x) << (24 - Precision));
    } else {
      static_assert(MaxExponent == 15);
      const uint32_t moved = uint32_t(x & sign) << (32 - 8 * sizeof(Bits)) |
                             uint32_t(magnitude(x)) << (24 - Precision);
      return is_finite(x) ? bit_cast<float>(moved) * 0x1p112f : bit_cast<float>(moved | 0x7F800000);
    }
  }

  // One rounding, to nearest with ties to even. Going through float would round twice.
  static HOST_DEVICE Bits round(double x) {
    if (x != x) return nan;
    if constexpr (Precision == 53) {
      return bit_cast<Bits>(x);
    } else if constexpr (Precision == 24) {
      return bit_cast<Bits>(float(x));
    } else {
#if __CUDA_ARCH__ >= 900  // one instruction does it
      if constexpr (sizeof(Bits) == 2) {
        Bits bits;
        if constexpr (Precision == 11) {
          asm("cvt.rn.f16.f64 %0, %1;" : "=h"(bits) : "d"(x));
        } else {
          asm("cvt.rn.bf16.f64 %0, %1;" : "=h"(bits) : "d"(x));
        }
        return bits;
      }
#endif
      const uint64_t wide = bit_cast<uint64_t>(x);
      const Bits negative = wide >> 63 ? sign : 0;
      int exponent = int(wide >> 52 & 0x7FF) - 1023;
      if (exponent > MaxExponent) return negative | infinity;
      if (exponent < min_exponent) exponent = min_exponent;
      // A significand that rounds up to the next power of two carries into the exponent.
      const int significand = int(rint(fabs(x) * power_of_two(Precision - 1 - exponent)));
      return negative | Bits(((exponent - min_exponent) << (Precision - 1)) + significand);
    }
  }
};

using Fp64 = Binary<uint64_t, 53, 1023>;
using Fp32 = Binary<uint32_t, 24, 127>;
using Fp16 = Binary<uint16_t, 11, 15>;
using Bf16 = Binary<uint16_t, 8, 127>;
using E5m2 = Binary<uint8_t, 3, 15>;

// It has no infinity: its top exponent holds numbers up to 448, and then one NaN.
struct E4m3 {
  using Bits = uint8_t;
  static constexpr int precision = 4, max_exponent = 8, min_exponent = -6, least_exponent = -9;
  static constexpr Bits sign = 0x80, nan = 0x7F;

  static HOST_DEVICE Bits magnitude(Bits x) { return x & (sign - 1); }
  static HOST_DEVICE bool is_nan(Bits x) { return magnitude(x) == nan; }
  static HOST_DEVICE bool is_finite(Bits x) { return !is_nan(x); }
  static HOST_DEVICE Bits canonical(Bits x) { return is_nan(x) ? nan : x; }

  static HOST_DEVICE double widen(Bits x) {
    const uint32_t moved = uint32_t(x & sign) << 24 | uint32_t(magnitude(x)) << 20;
    return is_nan(x) ? bit_cast<float>(0x7FFFFFFF) : bit_cast<float>(moved) * 0x1p120f;
  }

  static HOST_DEVICE Bits round(double x) {
    if (!(fabs(x) <= 464)) return nan;  // 464 is a tie, which goes down to 448
    const uint64_t wide = bit_cast<uint64_t>(x);
    int exponent = int(wide >> 52 & 0x7FF) - 1023;
    if (exponent < min_exponent) exponent = min_exponent;
    const int significand = int(rint(fabs(x) * power_of_two(precision - 1 - exponent)));
    return (wide >> 63 ? sign : 0) | Bits((exponent - min_exponent) * 8 + significand);
  }
};

template <class Storage, class Signed>
struct Integer {
  using Bits = Storage;
  static constexpr int precision = 8 * sizeof(Bits) - 1;
  static constexpr Bits sign = Bits(1) << precision;

  static HOST_DEVICE bool is_finite(Bits) { return true; }
  static HOST_DEVICE Bits canonical(Bits x) { return x; }
  static HOST_DEVICE double widen(Bits x) { return Signed(x); }
  static HOST_DEVICE Bits round(double x) {
    return Bits(Signed(rint(fmin(fmax(x, -double(sign)), double(sign) - 1))));
  }
};

using Int8 = Integer<uint8_t, int8_t>;
using Int32 = Integer<uint32_t, int32_t>;

template <class F>
constexpr bool is_integer = false;
template <class Storage, class Signed>
constexpr bool is_integer<Integer<Storage, Signed>> = true;

// Calls `body` with a value whose type is the format's, which must be one of the first four.
template <class Body>
auto with_format(Format format, Body body) {
  switch (format) {
    case Format::fp64: return body(Fp64{});
    case Format::fp32: return body(Fp32{});
    case Format::fp16: return body(Fp16{});
    default: return body(Bf16{});
  }
}

template <class Body>
auto with_any_format(Format format, Body body) {
  switch (format) {
    case Format::e4m3: return body(E4m3{});
    case Format::e5m2: return body(E5m2{});
    case Format::int8: return body(Int8{});
    case Format::int32: return body(Int32{});
    default: return with_format(format, body);
  }
}

}  // namespace parity

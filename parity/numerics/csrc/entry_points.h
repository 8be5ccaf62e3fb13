// What passes.py calls. Every argument is a pointer, a 64-bit integer or a double.
#pragma once

#include "compare.h"
#include "estimate.h"
#include "generate.h"
#include "probe.h"
#include "round.h"
#include "scan.h"
#include "settle.h"
#include "sizes.h"

namespace parity {

template <class F>
typename F::Bits* as_bits(F, void* pointer) {
  return static_cast<typename F::Bits*>(pointer);
}

extern "C" {

void parity_generate(Context* context, int64_t format, int64_t count, void* out,
                     const int64_t* line_ids, int64_t lines, int64_t length, uint64_t key,
                     Family family, Role role, int64_t range) {
  with_any_format(Format(format), [&](auto f) {
    run(*context, count,
        Generate<decltype(f)>{
            {}, as_bits(f, out), line_ids, lines, length, key, family, role, int(range)});
  });
}

void parity_hash(Context* context, int64_t format, int64_t count, void* values, uint64_t* sum) {
  with_any_format(Format(format), [&](auto f) {
    *sum = run(*context, count, Hash<decltype(f)>{{}, as_bits(f, values)}).sum;
  });
}

void parity_compare(Context* context, int64_t format, int64_t count, void* values, void* others,
                    int64_t others_are_reference, uint64_t window_start, int64_t window_shift,
                    Distance* distance, int64_t* bins) {
  with_any_format(Format(format), [&](auto f) {
    const Compare<decltype(f)> pass{{}, as_bits(f, values), as_bits(f, others),
                                    others_are_reference != 0, window_start, int(window_shift)};
    *distance = run(*context, count, pass, bins);
  });
}

void parity_round(Context* context, int64_t format, int64_t count, const double* values,
                  void* rounded) {
  with_any_format(Format(format), [&](auto f) {
    run(*context, count, Round<decltype(f)>{{}, values, as_bits(f, rounded)});
  });
}

void parity_round_exactly(Context* context, int64_t format, int64_t, const Block* block,
                          void* rounded) {
  with_format(Format(format), [&](auto f) {
    using F = decltype(f);
    if constexpr (Settle<F>::estimated) {
      run(*context, block->strips, RoundEstimate<F>{{}, *block, as_bits(f, rounded)});
    }
    run(*context, block->strips, Settle<F>{{}, *block, as_bits(f, rounded)});
  });
}

void parity_sizes(Context* context, int64_t count, const double* values, double least,
                  double* sizes, double* live) {
  run(*context, count, Sizes{{}, values, least, sizes, live});
}

void parity_scan(Context* context, int64_t format, int64_t count, const Yardstick* stick,
                 void* results, void* rounded, Findings* findings) {
  with_format(Format(format), [&](auto f) {
    const Scan<decltype(f)> pass{{}, *stick, as_bits(f, results), as_bits(f, rounded)};
    *findings = run(*context, count, pass);
  });
}

void parity_fill_probe(Context* context, int64_t runs, const int64_t* table, int64_t records,
                       int64_t run_length, char* base) {
  run(*context, runs, FillProbe{{{}, table, records, run_length, base}});
}

void parity_check_probe(Context* context, int64_t runs, const int64_t* table, int64_t records,
                        int64_t run_length, char* base, int64_t* wrong) {
  run(*context, runs, CheckProbe{{{}, table, records, run_length, base}}, wrong);
}

}  // extern "C"
}  // namespace parity

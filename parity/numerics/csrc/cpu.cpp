// Runs passes on CPU threads.
#include <array>

#include "entry_points.h"
#include "parallel.h"

namespace parity {

template <class P>
typename P::Summary run(Context& context, int64_t count, const P& pass, int64_t* bins) {
  // Tasks are cut the same way for any number of threads, so sums are added in one order.
  const int64_t task_size = std::max<int64_t>(1, (1 << 15) / pass.cost());
  const int64_t tasks = (count + task_size - 1) / task_size;
  std::vector<typename P::Summary> summaries(tasks);
  parallel_for(tasks, context.threads, [&](int64_t task) {
    typename P::Summary summary;
    std::array<uint32_t, P::bins> counts{};
    const P local = pass;  // a copy cannot alias the output, so its fields stay in registers
    const int64_t end = std::min(count, (task + 1) * task_size);
    for (int64_t i = task * task_size; i < end; ++i) local.visit(i, summary, {counts.data()});
    summaries[task] = summary;
    for (int bin = 0; bin < P::bins; ++bin) {
      if (counts[bin]) __atomic_fetch_add(bins + bin, counts[bin], __ATOMIC_RELAXED);
    }
  });
  typename P::Summary total;
  for (const auto& summary : summaries) total.merge(summary);
  return total;
}

}  // namespace parity

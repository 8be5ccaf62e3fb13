// Host threads for one call. None is left spinning to compete with the backends' own pools.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

namespace parity {

// Calls `body(task)` for each task below `tasks`, on at most `threads` threads.
template <class Body>
void parallel_for(int64_t tasks, int64_t threads, Body body) {
  std::atomic<int64_t> next{0};
  auto work = [&] {
    for (int64_t task = next++; task < tasks; task = next++) body(task);
  };
  std::vector<std::thread> helpers;
  for (int64_t i = 1; i < std::min(tasks, threads); ++i) helpers.emplace_back(work);
  work();
  for (auto& helper : helpers) helper.join();
}

}  // namespace parity

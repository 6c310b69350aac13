// Sharing a loop among threads.

#pragma once

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <vector>

// Each thread has a run of the indices, so that from kernel to kernel a token stays with one core
// and far from the other cores' tokens. A thread that has finished its own helps with the others'.
class Shares {
  struct alignas(128) Share {
    std::atomic<int64_t> next;
    int64_t end;
  };
  std::vector<Share> shares;
  int64_t turn;  // Sixteen for each thread, so that none waits long for a slower one.

 public:
  Shares(int threads, int64_t count) : shares(threads), turn((count - 1) / threads / 16 + 1) {
    for (int at = 0; at < threads; at++)
      shares[at].next = count * at / threads, shares[at].end = count * (at + 1) / threads;
  }

  // Every thread of a parallel region calls this.
  template <class Work>
  void work_through(Work work) {
    for (size_t visit = 0; visit < shares.size(); visit++) {
      Share& share = shares[(omp_get_thread_num() + visit) % shares.size()];
      for (int64_t first; (first = share.next.fetch_add(turn)) < share.end;)
        for (int64_t at = first; at < std::min(first + turn, share.end); at++) work(at);
    }
  }
};

template <class Work>
void for_each(int threads, int64_t count, Work work) {
  Shares shares(threads, count);
#pragma omp parallel num_threads(threads)
  shares.work_through(work);
}

// An allocator for PyTorch's large CPU tensors: best fit, in one range of addresses.
// In glibc's heap, small blocks come to lie between them, so that the gaps cannot be used again.

#include <c10/core/CPUAllocator.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <map>
#include <mutex>
#include <set>

namespace {

constexpr size_t SMALLEST = 32 << 10, ALIGNMENT = 64;
constexpr size_t STAGGER = 5 * ALIGNMENT;  // Or tensors of round sizes would share cache sets.

class Arena {
  char *begin, *end;
  std::map<char*, size_t> taken, gaps;
  std::set<std::pair<size_t, char*>> gaps_by_size;

  void add_gap(char* start, size_t size) { gaps[start] = size, gaps_by_size.insert({size, start}); }

  size_t remove_gap(char* start) {
    auto gap = gaps.extract(start);
    if (gap) gaps_by_size.erase({gap.mapped(), start});
    return gap ? gap.mapped() : 0;
  }

 public:
  std::mutex mutex;

  Arena(char* begin, size_t size) : begin(begin), end(begin + size) { add_gap(begin, size); }

  bool holds(void* data) const { return begin <= data && data < end; }

  // Null if no gap is large enough.
  void* take(size_t bytes) {
    size_t size = (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT + STAGGER;
    std::lock_guard lock(mutex);
    auto best = gaps_by_size.lower_bound({size, nullptr});
    if (size < bytes || best == gaps_by_size.end()) return nullptr;
    char* start = best->second;
    if (size_t rest = remove_gap(start) - size) add_gap(start + size, rest);
    taken[start] = size;
    return start;
  }

  void give_back(char* start) {
    std::lock_guard lock(mutex);
    size_t size = taken.extract(start).mapped();
    size += remove_gap(start + size);
    if (auto before = gaps.lower_bound(start); before != gaps.begin())
      if (--before; before->first + before->second == start)
        start = before->first, size += remove_gap(start);
    add_gap(start, size);
  }

  void trim() {
    std::lock_guard lock(mutex);
    size_t page = getpagesize();
    for (auto [start, size] : gaps)
      if (size_t skipped = -uintptr_t(start) % page; size >= skipped + page)
        madvise(start + skipped, (size - skipped) / page * page, MADV_DONTNEED);
  }
};

Arena* arena;  // Never destroyed: tensors are still freed while the process exits.

c10::Allocator* earlier;  // It serves whatever the arena does not.
std::atomic<bool> is_open;

// oneDNN frees through whichever allocator is current, so this one stays when the arena closes.
void release(void* data) {
  if (!arena->holds(data)) return earlier->raw_deallocate(data);
  c10::profiledCPUMemoryReporter().Delete(data);
  arena->give_back(static_cast<char*>(data));
}

struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* data = is_open && bytes >= SMALLEST ? arena->take(bytes) : nullptr;
    if (!data) return earlier->allocate(bytes);
    c10::profiledCPUMemoryReporter().New(data, bytes);
    return {data, data, release, c10::Device(c10::DeviceType::CPU)};
  }
  c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

}  // namespace

// Reserves addresses only; pages come as they are touched. Where that is refused, nothing changes.
extern "C" void open_arena(size_t size) {
  is_open = true;
  if (arena) return;
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* range = mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (range == MAP_FAILED) return;
  madvise(range, size, MADV_HUGEPAGE);  // Strided reads would look up a page for every row.
  arena = new Arena(static_cast<char*>(range), size);
  auto unlock = [] { arena->mutex.unlock(); };
  pthread_atfork([] { arena->mutex.lock(); }, unlock, unlock);
  earlier = c10::GetCPUAllocator();
  c10::SetCPUAllocator(new Allocator);
}

extern "C" void close_arena() { is_open = false; }

extern "C" void trim() {
  if (arena) arena->trim();
}

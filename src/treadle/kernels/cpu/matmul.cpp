// out = left @ right + addend, summed in fp32 and blocked as in Goto and van de Geijn (2008).
// A narrow model's products wait for memory and for the slowest core. So operands are fetched while
// earlier ones are multiplied, and a thread that has finished its part helps with the others'.
// Every sum is taken in one order, so the threads do not affect the result.

#include <omp.h>
#include <unistd.h>

#include <atomic>
#include <memory>
#include <thread>
#include <vector>

#include "packing.h"

constexpr int GROUP = 64;  // Columns are shared out in multiples of this.

// The size of even pieces of at most about `most`, in whole units.
static int64_t even_piece(int64_t size, int64_t most, int64_t unit) {
  return pieces(pieces(size, pieces(size, most)), unit) * unit;
}

// A packed block of the right side stays in the second cache, beside the next and what passes by.
// Where that is small, overflowing it costs less than reading the left side more often.
static int64_t widest_block(int64_t words) {
  long bytes = 0;
#ifdef _SC_LEVEL2_CACHE_SIZE
  static const long known = sysconf(_SC_LEVEL2_CACHE_SIZE);
  bytes = known;
#endif
  int64_t room = std::clamp(bytes, 1280L << 10, 2048L << 10) / 3 / sizeof(float);
  return room / words / GROUP * GROUP;
}

// One thread's share of the result. A task is one layer of the sums of a band of rows in a block of
// columns. The band changes fastest, so that a packed layer of the right side serves many tasks.
struct alignas(64) Part {
  View left, right, addend, sums, out;  // `sums` takes every layer but the last.
  int64_t depth, width, bands, layers, tasks;
  std::atomic<int64_t> next_task{0};
  std::vector<std::atomic<int64_t>> layers_done;

  void divide() {
    depth = even_piece(left.columns, DEEPEST * PER_WORD, TURN * PER_WORD);
    layers = pieces(left.columns, depth);
    width = even_piece(std::max<int64_t>(1, out.columns), widest_block(depth / PER_WORD), GROUP);
    bands = pieces(out.rows, BAND), tasks = bands * layers * pieces(out.columns, width);
    layers_done = std::vector<std::atomic<int64_t>>(tasks / layers);
  }

  View left_of(int64_t task) const {
    return left.block(task % bands * BAND, task / bands % layers * depth, BAND, depth);
  }
  int64_t column_of(int64_t task) const { return task / bands / layers * width; }
  View right_of(int64_t task) const {
    return right.block(task / bands % layers * depth, column_of(task), depth, width);
  }
};

static void finish_row(const float* sums, const float* addend, const View& out) {
  for (int64_t c = 0; c < out.columns; c += LANES) {
    Floats total = load(sums + c, LANES);
    if (addend) total += load(addend + c, out.columns - c);
    if (out.is_float()) store(out.at<float>(0, c), total, out.columns - c);
    else store(out.at<Stored>(0, c), total, out.columns - c);
  }
}

template <bool IsLeftTransposed>
class Worker {
  static constexpr int WORD_STRIDE = IsLeftTransposed ? TALL : 0;
  static constexpr int MOST_RUNS = DEEPEST / WORDS_PER_RUN, RIGHT_RUNS = 8;  // For one patch.

  Part& part;
  PackedBand band, next_band;
  Floats* packed_right;
  int64_t held_block = -1, last_task = -2;
  Runs next_right;

 public:
  Worker(Part& part, std::vector<Floats>& scratch) : part(part) {
    constexpr int64_t band_vectors = PackedBand::WORDS / LANES;
    size_t vectors = 2 * band_vectors + part.depth / PER_WORD * part.width / LANES;
    if (scratch.size() < vectors) scratch.resize(vectors);
    band.data = reinterpret_cast<float*>(&scratch[0]);
    next_band.data = reinterpret_cast<float*>(&scratch[band_vectors]);
    packed_right = &scratch[2 * band_vectors];
  }

  void work() {
    for (int64_t task; (task = part.next_task++) < part.tasks;) {
      int64_t block = task / part.bands, layer = block % part.layers;
      if (block != held_block) {
        auto pack = part.right.is_float() ? pack_right<float> : pack_right<Stored>;
        pack(part.right_of(task), packed_right);
        held_block = block, next_right = Runs(part.right_of(task + part.bands));
      }
      auto& done = part.layers_done[block / part.layers * part.bands + task % part.bands];
      while (done.load(std::memory_order_acquire) != layer) std::this_thread::yield();
      multiply_band(task, layer ? part.sums : part.addend,
                    layer + 1 < part.layers ? part.sums : part.out);
      done.store(layer + 1, std::memory_order_release);
    }
  }

 private:
  void multiply_band(int64_t task, View addend, View out) {
    const View left = part.left_of(task), next_left = part.left_of(task + 1);
    int64_t row = task % part.bands * BAND, column = part.column_of(task), depth = left.columns;
    out = out.block(row, column, BAND, part.width);
    addend = addend.block(row, column, BAND, part.width);
    int64_t panels = pieces(out.columns, PANEL), words = pieces(depth, PER_WORD);
    int64_t most_runs = words / WORDS_PER_RUN, fetched_terms = 0;

    Runs ahead(next_left);
    int64_t left_runs = pieces(ahead.count(), pieces(out.rows, TALL) * panels);
    if (IsLeftTransposed) {
      std::swap(band, next_band);
      if (task != last_task + 1) band.source = left, band.words = 0;
      band.fill_to(depth), last_task = task;
      next_band.source = next_left, next_band.words = 0;
    }

    for (int64_t r = 0, tall; r < out.rows; r += tall) {
      tall = out.rows - r >= TALL ? TALL : out.rows - r >= 4 ? 4 : 1;
      if (!IsLeftTransposed) {
        bool is_last = r + tall == out.rows;
        ahead = Runs((is_last ? next_left : left).block(is_last ? 0 : r + tall, 0, TALL, depth));
        left_runs = pieces(ahead.count(), panels);
      }
      // Fetched any sooner, the next block would have left the cache again.
      int64_t later_patches = (part.out.rows - row - r - tall) / TALL * panels;
      int64_t right_runs = later_patches * RIGHT_RUNS < next_right.count() ? RIGHT_RUNS : 0;

      for (int64_t c = 0; c < out.columns; c += PANEL) {
        if (IsLeftTransposed) {  // What was asked for two patches ago has arrived.
          next_band.fill_to(fetched_terms);
          fetched_terms = next_left.columns - ahead.rows;
        }
        const char* runs[2 * TALL + MOST_RUNS];
        Wanted wanted{runs, runs};
        for (const View* each : {&out, &addend})
          if (each->data && each->bytes(c) % RUN == 0 && (each == &out || addend.data != out.data))
            for (int i = 0; i < tall; i++) *wanted.end++ = each->at(r + i, c);
        ahead.take(std::min(left_runs, most_runs), wanted);
        next_right.take(std::min(right_runs, most_runs - (wanted.end - runs)), wanted);

        Operands in{IsLeftTransposed ? band.from_row(r) : left.at<Stored>(r, 0),
                    left.row_stride, packed_right + c / LANES * words, depth};
        auto multiply = tall == TALL ? patch<TALL, WORD_STRIDE>
                        : tall == 4  ? patch<4, WORD_STRIDE>
                                     : patch<1, WORD_STRIDE>;
        if (c + PANEL <= out.columns) {
          Results to{addend.at<float>(r, c), addend.row_stride, out.at(r, c), out.row_stride,
                     out.is_float()};
          multiply(in, to, wanted);
          continue;
        }
        float sums[TALL][PANEL];  // This patch overhangs the result's edge.
        multiply(in, {nullptr, 0, sums, PANEL, true}, wanted);
        for (int i = 0; i < tall; i++)
          finish_row(sums[i], addend.at<float>(r + i, c), out.block(r + i, c, 1, PANEL));
      }
    }
  }
};

// Into how many parts to cut the rows.
// A part packs its right side once, and reads its left side for each block. Cores also fetch past
// a part's edges, and so take lines from those beside it, which is slow unless they share a cache.
static int row_parts(const View& out, int threads) {
  auto reading = [&](int parts) {
    int64_t height = pieces(out.rows, parts * BAND) * BAND;
    int64_t width = pieces(out.columns, threads / parts * GROUP) * GROUP;
    int edges = parts < threads ? 2 : 0;
    return 2 * width + height * (pieces(width, widest_block(DEEPEST)) + edges);
  };
  int best = threads;
  for (int parts = 1; parts < threads; parts++)
    if (threads % parts == 0 && reading(parts) < reading(best)) best = parts;
  return best;
}

// bf16 is served only where the processor multiplies it.
extern "C" int is_served() { return sizeof(Stored) * PER_WORD == sizeof(float); }

// No size is 0, and `left` is Stored. The addend is float, and may be absent or `out` itself.
// Both of those have a column stride of 1.
extern "C" void matmul(int threads, const View& left, const View& right, const View& addend,
                       const View& out) {
  int down = row_parts(out, threads), across = threads / down;
  int64_t height = pieces(out.rows, down * BAND) * BAND;
  int64_t width = pieces(out.columns, across * GROUP) * GROUP;
  View sums = out;
  std::unique_ptr<float[]> unrounded;
  if (!out.is_float() && left.columns > DEEPEST * PER_WORD) {
    unrounded.reset(new float[out.rows * out.columns]);
    sums = {(char*)unrounded.get(), out.rows, out.columns, out.columns, 1, sizeof(float)};
  }
  std::vector<Part> parts(threads);
  for (int index = 0; index < threads; index++) {
    int64_t row = index / across * height, column = index % across * width;
    Part& part = parts[index];
    part.left = left.block(row, 0, height, left.columns);
    part.right = right.block(0, column, right.rows, width);
    part.addend = addend.block(row, column, height, width);
    part.sums = sums.block(row, column, height, width);
    part.out = out.block(row, column, height, width);
    part.divide();
  }
#pragma omp parallel num_threads(threads)
  {
    static thread_local std::vector<Floats> scratch;
    for (int turn = 0; turn < threads; turn++) {
      Part& part = parts[(omp_get_thread_num() + turn) % threads];
      if (left.column_stride == 1) Worker<false>(part, scratch).work();
      else Worker<true>(part, scratch).work();
    }
  }
}

// out = left @ right + addend in fp32, blocked as in Goto and van de Geijn (2008).
// A narrow model's products wait for memory and for the slowest core. So operands are fetched while
// earlier ones are multiplied, and a thread that has finished its part helps with the others'.
// Every sum is taken in one order, so the threads do not affect the result.

#include <omp.h>
#include <unistd.h>

#include <atomic>
#include <thread>
#include <vector>

#include "packing.h"

// The size of even pieces of at most about `most`, in whole units.
static int64_t even_piece(int64_t size, int64_t most, int64_t unit) {
  return pieces(pieces(size, pieces(size, most)), unit) * unit;
}

// A packed block of the right side stays in the second cache, beside the next and what passes by.
// Where that is small, overflowing it costs less than reading the left side more often.
static int64_t widest_block(int64_t depth) {
  long bytes = 0;
#ifdef _SC_LEVEL2_CACHE_SIZE
  static const long known = sysconf(_SC_LEVEL2_CACHE_SIZE);
  bytes = known;
#endif
  int64_t floats = std::clamp(bytes, 1280L << 10, 2048L << 10) / 3 / sizeof(float);
  return floats / depth / RUN * RUN;
}

// One thread's share of the result. A task is one layer of the sums of a band of rows in a block of
// columns. The band changes fastest, so that a packed layer of the right side serves many tasks.
struct alignas(64) Part {
  View left, right, addend, out;
  int64_t depth, width, bands, layers, tasks;
  std::atomic<int64_t> next_task{0};
  std::vector<std::atomic<int64_t>> layers_done;

  void divide() {
    depth = even_piece(left.columns, DEEPEST, TURN), layers = pieces(left.columns, depth);
    width = even_piece(std::max<int64_t>(1, out.columns), widest_block(depth), RUN);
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

template <bool IsLeftTransposed>
class Worker {
  static constexpr int TERM_STRIDE = IsLeftTransposed ? TALL : 0;
  static constexpr int MOST_RUNS = DEEPEST / TURN, RIGHT_RUNS = 8;  // For one patch.

  Part& part;
  PackedBand band, next_band;
  Floats* packed_right;
  int64_t held_block = -1, last_task = -2;
  Runs next_right;

 public:
  Worker(Part& part, std::vector<Floats>& scratch) : part(part) {
    constexpr int64_t band_vectors = PackedBand::FLOATS / LANES;
    size_t vectors = 2 * band_vectors + part.depth * part.width / LANES;
    if (scratch.size() < vectors) scratch.resize(vectors);
    band.data = reinterpret_cast<float*>(&scratch[0]);
    next_band.data = reinterpret_cast<float*>(&scratch[band_vectors]);
    packed_right = &scratch[2 * band_vectors];
  }

  void work() {
    for (int64_t task; (task = part.next_task++) < part.tasks;) {
      int64_t block = task / part.bands, layer = block % part.layers;
      if (block != held_block) {
        pack_right(part.right_of(task), packed_right);
        held_block = block, next_right = Runs(part.right_of(task + part.bands));
      }
      auto& done = part.layers_done[block / part.layers * part.bands + task % part.bands];
      while (done.load(std::memory_order_acquire) != layer) std::this_thread::yield();
      multiply_band(task, layer ? part.out : part.addend);
      done.store(layer + 1, std::memory_order_release);
    }
  }

 private:
  void multiply_band(int64_t task, View addend) {
    const View left = part.left_of(task), next_left = part.left_of(task + 1);
    int64_t row = task % part.bands * BAND, column = part.column_of(task), depth = left.columns;
    View out = part.out.block(row, column, BAND, part.width);
    addend = addend.block(row, column, BAND, part.width);
    int64_t panels = pieces(out.columns, PANEL), turns = depth / TURN, fetched_terms = 0;

    Runs ahead(next_left);
    int64_t left_runs = pieces(ahead.count(), pieces(out.rows, TALL) * panels);
    if (IsLeftTransposed) {
      std::swap(band, next_band);
      if (task != last_task + 1) band.source = left, band.terms = 0;
      band.fill_to(depth), last_task = task;
      next_band.source = next_left, next_band.terms = 0;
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
          fetched_terms = next_left.columns - ahead.rest.rows;
        }
        float* to = out.data + r * out.row_stride + c;
        const float *earlier = addend.at(r, c), *runs[2 * TALL + MOST_RUNS];
        Wanted wanted{runs, runs};
        for (int i = 0; i < tall && c % RUN == 0; i++) {
          *wanted.end++ = to + i * out.row_stride;
          if (earlier && earlier != to) *wanted.end++ = earlier + i * addend.row_stride;
        }
        ahead.take(std::min(left_runs, turns), wanted);
        next_right.take(std::min(right_runs, turns - (wanted.end - runs)), wanted);

        Operands in{IsLeftTransposed ? band.from_row(r) : left.data + r * left.row_stride,
                    left.row_stride, packed_right + c / LANES * depth, depth};
        auto multiply = tall == TALL ? patch<TALL, TERM_STRIDE>
                        : tall == 4  ? patch<4, TERM_STRIDE>
                                     : patch<1, TERM_STRIDE>;
        if (c + PANEL <= out.columns) {
          multiply(in, earlier, addend.row_stride, to, out.row_stride, wanted);
          continue;
        }
        float sums[TALL][PANEL];  // This patch overhangs the result's edge.
        multiply(in, nullptr, 0, sums[0], PANEL, wanted);
        for (int i = 0; i < tall; i++)
          for (int j = 0; j < out.columns - c; j++)
            to[i * out.row_stride + j] =
                earlier ? sums[i][j] + earlier[i * addend.row_stride + j] : sums[i][j];
      }
    }
  }
};

// Into how many parts to cut the rows.
// A part packs its right side once, and reads its left side for each block.
static int row_parts(const View& out, int threads) {
  auto reading = [&](int parts) {
    int64_t height = pieces(out.rows, parts * BAND) * BAND;
    int64_t width = pieces(out.columns, threads / parts * RUN) * RUN;
    return 2 * width + height * pieces(width, widest_block(DEEPEST));
  };
  int best = threads;
  for (int parts = 1; parts < threads; parts++)
    if (threads % parts == 0 && reading(parts) < reading(best)) best = parts;
  return best;
}

// No size is 0. The addend may be absent or `out` itself; both have a column stride of 1.
extern "C" void matmul(int threads, const View& left, const View& right, const View& addend,
                       const View& out) {
  int down = row_parts(out, threads), across = threads / down;
  int64_t height = pieces(out.rows, down * BAND) * BAND;
  int64_t width = pieces(out.columns, across * RUN) * RUN;
  std::vector<Part> parts(threads);
  for (int index = 0; index < threads; index++) {
    int64_t row = index / across * height, column = index % across * width;
    Part& part = parts[index];
    part.left = left.block(row, 0, height, left.columns);
    part.right = right.block(0, column, right.rows, width);
    part.addend = addend.block(row, column, height, width);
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

// Products of tiles of words: on Intel's matrix unit (AMX) where there is one, else in vectors.

#include "tiles.h"

#if defined(__AMX_BF16__) && defined(__AVX512BF16__) && defined(__linux__)
#define MAY_HAVE_MATRIX_UNIT
#include <sys/syscall.h>
#include <unistd.h>
#endif

enum Result { SET, ADD };

// The rows of up to six later tiles. They lie too far apart for the processor's own fetching.
class Upcoming {
  struct Rows {
    const Stored* first;
    int64_t stride, count;
  } wanted[6];
  int tiles = 0;

 public:
  void clear() { tiles = 0; }
  void add(Rows rows) { wanted[tiles++] = rows; }

  // A few at a time, because asking for all at once would stall the product.
  __attribute__((always_inline)) void fetch_some() {
    for (int n = 0; n < 2 && tiles > 0; n++) {
      Rows& rows = wanted[tiles - 1];
#pragma GCC unroll 16
      for (size_t d = 0; d < HEAD_DIM; d += CACHE_LINE / sizeof(Stored))
        __builtin_prefetch(rows.first + d, 0, 2);
      rows.first += rows.stride;
      if (--rows.count == 0) tiles--;
    }
  }
};

// Not `multiply_add`, whose fixed order makes attention 6% slower on AVX2.
inline Floats add_product(Floats sum, Floats left, Floats right) {
#ifdef __AVX512BF16__
  if constexpr (PER_WORD == 2) return _mm512_dpbf16_ps(sum, (__m512bh)left, (__m512bh)right);
#endif
  return sum + left * right;
}

template <Result Writing, int Tall, int Wide, int Rows, int Inner, int Columns>
__attribute__((always_inline)) inline void multiply_patch(
    const Tile<Rows, Inner>& left, const Tile<Inner, Columns>& right, Tile<Rows, Columns>& out,
    int r, int v) {
  Floats sums[Tall][Wide];
#pragma GCC unroll 16
  for (int n = 0; n < Tall * Wide; n++)
    sums[n / Wide][n % Wide] = Writing == ADD ? out.at[r + n / Wide][v + n % Wide] : Floats{};
#pragma GCC unroll 8
  for (int k = 0; k < Inner; k++)
#pragma GCC unroll 16
    for (int n = 0; n < Tall * Wide; n++) {
      int i = n / Wide, j = n % Wide;
      Integers repeated = *reinterpret_cast<const int32_t*>(left.row(r + i) + k) + Integers{};
      sums[i][j] = add_product(sums[i][j], (Floats)repeated, right.at[k][v + j]);
    }
#pragma GCC unroll 16
  for (int n = 0; n < Tall * Wide; n++)
    out.at[r + n / Wide][v + n % Wide] = sums[n / Wide][n % Wide];
}

// A patch of registers at a time. With fewer than 12 sums, each would wait for its last term.
template <Result Writing, int Rows, int Inner, int Columns>
__attribute__((noinline)) void multiply_in_vectors(
    const Tile<Rows, Inner>& left, const Tile<Inner, Columns>& right, Tile<Rows, Columns>& out,
    Upcoming& upcoming) {
  constexpr int vectors = Columns / LANES, widest = ACCUMULATORS / 4;
  constexpr int wide = vectors % widest == 0 ? widest : vectors % 2 == 0 ? 2 : 1;
  constexpr int tall = std::max(ACCUMULATORS, 12) / wide, rest = Rows % tall;
  for (int v = 0; v < vectors; v += wide) {
    for (int r = 0; r < Rows - rest; r += tall) {
      upcoming.fetch_some();
      multiply_patch<Writing, tall, wide>(left, right, out, r, v);
    }
    if constexpr (rest > 0) multiply_patch<Writing, rest, wide>(left, right, out, Rows - rest, v);
  }
}

#ifdef MAY_HAVE_MATRIX_UNIT
// Linux lends the unit only to a process that asks.
constexpr int ASK_PERMISSION = 0x1023, TILE_DATA = 18;
static const bool has_matrix_unit =
    PER_WORD == 2 && syscall(SYS_arch_prctl, ASK_PERMISSION, TILE_DATA) == 0;

// While one exists, its thread's eight matrix registers each hold 16 x 16 words.
struct MatrixRegisters {
  MatrixRegisters() {
    alignas(64) static const struct {
      uint8_t palette[16] = {1};
      uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    } sizes;
    if (has_matrix_unit) asm volatile("ldtilecfg %0" ::"m"(sizes));
  }
  ~MatrixRegisters() {
    if (has_matrix_unit) _tile_release();
  }
};

// Registers 0 to 3 hold a patch of 32 x 32 sums, 4 and 5 the left side, and 6 and 7 the right.
template <Result Writing, int Rows, int Inner, int Columns>
void multiply_in_matrix_unit(
    const Tile<Rows, Inner>& left, const Tile<Inner, Columns>& right, Tile<Rows, Columns>& out) {
  constexpr long left_bytes = 4 * Inner, bytes = 4 * Columns;
  asm volatile("" ::: "memory");  // GCC does not know that these instructions touch memory.
  for (int r = 0; r < Rows; r += 32)
    for (int c = 0; c < Columns; c += 32) {
      float *upper = out.row(r) + c, *lower = out.row(r + 16) + c;
      if constexpr (Writing == ADD) {
        _tile_loadd(0, upper, bytes);
        _tile_loadd(1, upper + 16, bytes);
        _tile_loadd(2, lower, bytes);
        _tile_loadd(3, lower + 16, bytes);
      } else {
        _tile_zero(0);
        _tile_zero(1);
        _tile_zero(2);
        _tile_zero(3);
      }
      for (int k = 0; k < Inner; k += 16) {
        _tile_loadd(4, left.row(r) + k, left_bytes);
        _tile_loadd(6, right.row(k) + c, bytes);
        _tile_dpbf16ps(0, 4, 6);
        _tile_loadd(7, right.row(k) + c + 16, bytes);
        _tile_dpbf16ps(1, 4, 7);
        _tile_loadd(5, left.row(r + 16) + k, left_bytes);
        _tile_dpbf16ps(2, 5, 6);
        _tile_dpbf16ps(3, 5, 7);
      }
      _tile_stored(0, upper, bytes);
      _tile_stored(1, upper + 16, bytes);
      _tile_stored(2, lower, bytes);
      _tile_stored(3, lower + 16, bytes);
    }
  asm volatile("" ::: "memory");
}
#else
struct MatrixRegisters {};
#endif

// The thread must hold `MatrixRegisters`.
template <Result Writing, int Rows, int Inner, int Columns>
void multiply(const Tile<Rows, Inner>& left, const Tile<Inner, Columns>& right,
              Tile<Rows, Columns>& out, Upcoming& upcoming) {
#ifdef MAY_HAVE_MATRIX_UNIT
  if (has_matrix_unit) return multiply_in_matrix_unit<Writing>(left, right, out);
#endif
  multiply_in_vectors<Writing>(left, right, out, upcoming);
}

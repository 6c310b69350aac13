// Parts of a product's operands: how they are named, fetched, and copied for a patch to read.

#pragma once

#include "patch.h"

constexpr int BAND = 64;  // The rows of the left side that are taken together.
constexpr int DEEPEST = 320;  // The words of one layer of the sums. Changing it changes rounding.

constexpr int64_t pieces(int64_t size, int64_t piece) { return (size + piece - 1) / piece; }

struct View {  // Of float or Stored. One of the two strides is 1.
  char* data;
  int64_t rows, columns, row_stride, column_stride, item_bytes;

  bool is_float() const { return PER_WORD == 1 || item_bytes == sizeof(float); }
  int64_t bytes(int64_t items) const { return items * item_bytes; }
  template <class Item = char>
  Item* at(int64_t row, int64_t column) const {
    char* place = data ? data + bytes(row * row_stride + column * column_stride) : nullptr;
    return reinterpret_cast<Item*>(place);
  }
  View block(int64_t row, int64_t column, int64_t height, int64_t width) const {
    return {at(row, column), std::clamp<int64_t>(rows - row, 0, height),
            std::clamp<int64_t>(columns - column, 0, width), row_stride, column_stride, item_bytes};
  }
  View transposed() const { return {data, columns, rows, column_stride, row_stride, item_bytes}; }
};

// Walks over a matrix in the order of its memory.
struct Runs {
  const char* row = nullptr;
  int64_t rows = 0, row_bytes = 0, stride = 0, offset = 0;

  Runs() = default;
  explicit Runs(View m) {
    if (m.column_stride != 1) m = m.transposed();
    row = m.data, rows = m.columns ? m.rows : 0;
    row_bytes = m.bytes(m.columns), stride = m.bytes(m.row_stride);
  }

  int64_t count() const { return rows * pieces(row_bytes, RUN); }

  void take(int64_t most, Wanted& wanted) {
    for (; most > 0 && rows > 0; most--) {
      *wanted.end++ = row + offset;
      if ((offset += RUN) >= row_bytes) offset = 0, row += stride, rows--;
    }
  }
};

// The words of `count` numbers that follow one another, and then zeros.
template <class Item>
__attribute__((always_inline)) inline Floats words_along(const Item* from, int64_t count) {
  if (sizeof(Item) < sizeof(float) && count >= LANES * PER_WORD)
    return load(reinterpret_cast<const float*>(from), LANES);
  Floats second = PER_WORD > 1 ? load(from + LANES, count - LANES) : Floats{};
  return one_after_other(load(from, count), second);
}

// The words of `count` numbers, each with the one below it if there is a row below.
template <class Item>
__attribute__((always_inline)) inline Floats words_across(
    const Item* from, int64_t count, const Item* below) {
  Floats first = load(from, count), second = PER_WORD > 1 && below ? load(below, count) : Floats{};
  if (sizeof(Item) < sizeof(float)) return (Floats)((Bits)first >> 16 | (Bits)second);
  return side_by_side(first, second);
}

// To [panel][word][PANEL], with zeros in the last panel's spare columns.
template <class Item>
inline void pack_right(const View m, Floats* packed) {
  const Item* data = m.at<Item>(0, 0);
  int64_t columns = pieces(m.columns, PANEL) * PANEL, words = pieces(m.rows, PER_WORD);
  auto place = [&](int64_t word, int64_t column) {
    return packed + (column / PANEL * words + word) * WIDE + column % PANEL / LANES;
  };
  if (m.column_stride == 1) {
    for (int64_t row = 0; row < m.rows; row += PER_WORD)
      for (int64_t column = 0; column < columns; column += PANEL)
#pragma GCC unroll 4
        for (int j = 0; j < WIDE; j++) {
          int64_t c = column + j * LANES;
          const Item* from = data + row * m.row_stride + c;
          place(row / PER_WORD, column)[j] =
              words_across(from, m.columns - c, row + 1 < m.rows ? from + m.row_stride : nullptr);
        }
    return;
  }
  constexpr int TERMS = LANES * PER_WORD;
  for (int64_t c = 0; c < columns; c += LANES)
    for (int64_t row = 0; row < m.rows; row += TERMS) {
      auto move_square = [&](int64_t height, int64_t width) __attribute__((always_inline)) {
        Floats square[LANES], *to = place(row / PER_WORD, c);
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++)
          square[i] = words_along(data + (c + i) * m.column_stride + row, i < width ? height : 0);
        transpose_square(square);
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++)
          if (i * PER_WORD < height) to[i * WIDE] = square[i];
      };
      bool is_whole = row + TERMS <= m.rows && c + LANES <= m.columns;
      is_whole ? move_square(TERMS, LANES) : move_square(m.rows - row, m.columns - c);
    }
}

// A copy of a transposed band, as [strip][word][TALL], so that a patch's rows lie together.
struct PackedBand {
  static constexpr int MOVED = 8;  // One move is quicker. The next word overwrites the excess.
  static constexpr int STRIP = DEEPEST * TALL + 16, WORDS = pieces(BAND, TALL) * STRIP;

  float* data;
  View source = {};
  int64_t words = 0;

  const Stored* from_row(int64_t row) const {
    return reinterpret_cast<const Stored*>(data + row / TALL * STRIP + row % TALL);
  }

  void fill_to(int64_t terms) {
    const View m = source;
    const int64_t count = pieces(terms, PER_WORD);
    for (int64_t word = words; word < count; word++) {
      const Stored* from = m.at<Stored>(0, 0) + word * PER_WORD * m.column_stride;
      float* to = data + word * TALL;
      int64_t to_second = word * PER_WORD + 1 < m.columns ? m.column_stride : 0;
      auto copy = [&](int64_t rows) __attribute__((always_inline)) {
#pragma GCC unroll 16
        for (int64_t row = 0; row < rows; row += TALL, to += STRIP)
          move(from + row, to_second, std::min<int64_t>(MOVED, rows - row), to);
      };
      m.rows == BAND ? copy(BAND) : copy(m.rows);
    }
    words = count;
  }

 private:
  // A last term with no second one to pair with is repeated, but a patch reads only the first.
  __attribute__((always_inline)) static void move(
      const Stored* from, int64_t to_second, int64_t count, float* to) {
#ifdef __AVX512BF16__
    if constexpr (PER_WORD == 2) {
      auto widened = [&](const Stored* terms) {
        return _mm256_cvtepu16_epi32(_mm_maskz_loadu_epi16((1 << count) - 1, terms));
      };
      __m256i pairs = widened(from) | _mm256_slli_epi32(widened(from + to_second), 16);
      return _mm256_storeu_epi32(to, pairs);
    }
#endif
    std::memcpy(to, from, count * sizeof(Stored));
  }
};

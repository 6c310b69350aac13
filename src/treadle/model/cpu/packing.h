// Parts of a product's operands: how they are named, fetched, and copied for a patch to read.

#pragma once

#include "patch.h"

constexpr int BAND = 64;  // The rows of the left side that are taken together.
constexpr int DEEPEST = 320;  // The terms of one layer of the sums. Changing it changes rounding.

constexpr int64_t pieces(int64_t size, int64_t piece) { return (size + piece - 1) / piece; }

struct View {  // One of the two strides is 1.
  float* data;
  int64_t rows, columns, row_stride, column_stride;

  float* at(int64_t row, int64_t column) const {
    return data ? data + row * row_stride + column * column_stride : nullptr;
  }
  View block(int64_t row, int64_t column, int64_t height, int64_t width) const {
    return {at(row, column), std::clamp<int64_t>(rows - row, 0, height),
            std::clamp<int64_t>(columns - column, 0, width), row_stride, column_stride};
  }
  View transposed() const { return {data, columns, rows, column_stride, row_stride}; }
};

// Walks over a matrix in the order of its memory.
struct Runs {
  View rest = {};
  int64_t column = 0;

  Runs() = default;
  explicit Runs(View m) : rest(m.column_stride == 1 ? m : m.transposed()) {
    if (rest.columns == 0) rest.rows = 0;
  }

  int64_t count() const { return rest.rows * pieces(rest.columns, RUN); }

  void take(int64_t most, Wanted& wanted) {
    for (; most > 0 && rest.rows > 0; most--) {
      *wanted.end++ = rest.data + column;
      if ((column += RUN) >= rest.columns) column = 0, rest.data += rest.row_stride, rest.rows--;
    }
  }
};

// To [panel][row][PANEL], with zeros in the last panel's spare columns.
inline void pack_right(const View m, Floats* packed) {
  int64_t columns = pieces(m.columns, PANEL) * PANEL;
  auto place = [&](int64_t row, int64_t column) {
    return packed + (column / PANEL * m.rows + row) * WIDE + column % PANEL / LANES;
  };
  if (m.column_stride == 1) {
    for (int64_t row = 0; row < m.rows; row++)
      for (int64_t column = 0; column < columns; column += PANEL)
#pragma GCC unroll 4
        for (int j = 0; j < WIDE; j++) {
          int64_t c = column + j * LANES;
          place(row, column)[j] = load(m.data + row * m.row_stride + c, m.columns - c);
        }
    return;
  }
  for (int64_t c = 0; c < columns; c += LANES)
    for (int64_t row = 0; row < m.rows; row += LANES) {
      auto move_square = [&](int64_t height, int64_t width) __attribute__((always_inline)) {
        Floats square[LANES], *to = place(row, c);
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++)
          square[i] = load(m.data + (c + i) * m.column_stride + row, i < width ? height : 0);
        transpose_square(square);
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++)
          if (i < height) to[i * WIDE] = square[i];
      };
      bool is_whole = row + LANES <= m.rows && c + LANES <= m.columns;
      is_whole ? move_square(LANES, LANES) : move_square(m.rows - row, m.columns - c);
    }
}

// A copy of a transposed band, as [strip][term][TALL], so that a patch's rows lie together.
struct PackedBand {
  static constexpr int MOVED = 8;  // One move is quicker. The next term overwrites the excess.
  static constexpr int STRIP = DEEPEST * TALL + 16, FLOATS = pieces(BAND, TALL) * STRIP;

  float* data;
  View source = {};
  int64_t terms = 0;

  const float* from_row(int64_t row) const { return data + row / TALL * STRIP + row % TALL; }

  void fill_to(int64_t count) {
    const View m = source;
    for (int64_t term = terms; term < count; term++) {
      const float* from = m.data + term * m.column_stride;
      float* to = data + term * TALL;
      auto copy = [&](int64_t rows) __attribute__((always_inline)) {
#pragma GCC unroll 16
        for (int64_t row = 0; row < rows; row += TALL, to += STRIP)
          std::memcpy(to, from + row, std::min<int64_t>(MOVED, rows - row) * sizeof(float));
      };
      m.rows == BAND ? copy(BAND) : copy(m.rows);
    }
    terms = count;
  }
};
